"""Exact search among names: bound every row's similarity, and work it out only where the bound reaches the floor.

Rows are bounded a block at a time first. A search is given `ceilings`, whose [i, b] bounds the cosine of the meanings
of its i-th name and any row of block b. A search returns after about _WORK, so that it can be cancelled, and says how
many of its names it finished.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.codes import encode_queries
from weproxy.kernels.dots import TILE, dot_block, rows_reaching
from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import Coded, dot
from weproxy.kernels.simd import BLOCK, block_maximum
from weproxy.kernels.similarity import similarity, upper_bound
from weproxy.kernels.terms import Postings, Spellings, add_trigram_cosines

_WORK = 20_000_000  # rows bounded and pairs of letters compared, each roughly a nanosecond


class Mode(IntEnum):
    FIND = 0
    TRY = 1  # gives a name up if its likeliest block has no match
    CLAIM = 2  # each name then holds its match


class Corpus(NamedTuple):
    spellings: Spellings
    postings: Postings
    meanings: Floats  # (names, d): unit vectors, or zero


class Matches(NamedTuple):
    """The row that each name matches, or the name that holds each row. -1 is none."""

    partners: Rows
    scores: Floats


@kernel
def add_meanings(units: Floats, total: Floats) -> int:
    """Add the vectors to `total`. Returns how many are not zero."""
    known = 0
    for row in range(len(units)):
        known += int(dot(units[row], units[row]) > 0)
        for j in range(len(total)):
            total[j] += units[row, j]
    return known


@kernel
def centre_meanings(units: Floats, mean: Floats, out: Floats) -> None:
    """Set out[r] to the unit vector from the mean to units[r]. Zero stays zero."""
    for row in range(len(units)):
        for j in range(len(mean)):
            out[row, j] = units[row, j] - mean[j]
        is_known = dot(units[row], units[row]) > 0
        scale = np.float32(is_known / np.sqrt(max(float(dot(out[row], out[row])), 1e-30)))
        for j in range(len(mean)):
            out[row, j] *= scale


@kernel
def meaning_ceilings(coded: Coded, queries: Floats, out: Floats) -> None:
    """Set out[i, b] to an upper bound on queries[i] . units[r] for the rows r of block b."""
    weights, terms = encode_queries(coded, queries, -(-len(queries) // TILE) * TILE)
    sums, ones = np.empty((TILE, BLOCK), np.int32), np.ones(BLOCK, np.float32)
    _fill_ceilings(coded, weights, terms, sums, ones, np.empty(BLOCK, np.float32), out)


@leaf
def _fill_ceilings(
    coded: Coded,
    weights: NDArray[np.int8],
    terms: Floats,
    sums: NDArray[np.int32],
    ones: Floats,
    of_rows: Floats,
    out: Floats,
) -> None:
    for block in range(out.shape[1]):
        for q in range(len(out)):
            if q % TILE == 0:
                dot_block(coded.codes, block, weights, q, TILE, sums)
            rows_reaching(sums[q % TILE], coded.code_terms[block], ones, terms[q], ones[0], of_rows)
            out[q, block] = block_maximum(of_rows, 0)


@kernel
def match_names(
    corpus: Corpus, names: Rows, ceilings: Floats, floor: float, held: Matches, mode: Mode, out: Matches, room: Floats
) -> int:
    """Set out[name] to the first of the most similar rows that reach `floor` and that no better name holds.

    The rows are those of `held`. Of equally similar names, the first is the better.
    room: (3, n), where n is at least the rows in whole blocks, and the words of two names.
    """
    rows, work = len(held.scores), 0
    cosines, bounds = room[0], room[1, : -(-rows // BLOCK)]
    for i in range(len(names)):
        name, best, best_row = names[i], floor, rows
        work += _bound_blocks(corpus, name, rows, ceilings[i], cosines, bounds)
        # The block with the highest bound goes first, as it is likely to rule out most others.
        first = _highest(bounds)
        for turn in range(len(bounds)):
            block = first if turn == 0 else turn - (turn <= first)
            if turn == 1 and mode == Mode.TRY and best_row == rows:
                break
            if bounds[block] < best:
                continue
            for row in range(block * BLOCK, min(block * BLOCK + BLOCK, rows)):
                bound = upper_bound(cosines[row], ceilings[i, block])
                if bound < held.scores[row] or not _beats(float(bound), row, best, best_row):
                    continue
                meaning = dot(corpus.meanings[name], corpus.meanings[row])
                work += corpus.meanings.shape[1] // 4
                if upper_bound(cosines[row], meaning) >= max(best, held.scores[row]):
                    score = float(similarity(corpus.spellings, name, row, cosines[row], meaning, room[2]))
                    work += _letters(corpus, name) * _letters(corpus, row)
                    is_free = _beats(score, name, held.scores[row], held.partners[row])
                    if is_free and _beats(score, row, best, best_row):
                        best, best_row = score, row
        out.partners[name], out.scores[name] = best_row if best_row < rows else -1, best
        if mode == Mode.CLAIM and best_row < rows:
            held.partners[best_row], held.scores[best_row] = name, best
        if work > _WORK:
            return i + 1
    return len(names)


@kernel
def pair_names(
    corpus: Corpus, names: Rows, ceilings: Floats, floor: float, pairs: Rows, scores: Floats, room: Floats
) -> tuple[int, int]:
    """List each (row, name) with row < name that reaches `floor`. Also returns how many those are.

    pairs: (2, n) and scores: (n,), where n is at least the highest name. room: as for `match_names`.
    """
    count = work = 0
    for i in range(len(names)):
        name = names[i]
        if work > _WORK or count + name > len(scores):
            return i, count
        cosines, bounds = room[0], room[1, : -(-name // BLOCK)]
        work += _bound_blocks(corpus, name, name, ceilings[i], cosines, bounds)
        for block in range(len(bounds)):
            if bounds[block] < floor:
                continue
            for row in range(block * BLOCK, min(block * BLOCK + BLOCK, name)):
                if upper_bound(cosines[row], ceilings[i, block]) < floor:
                    continue
                meaning = dot(corpus.meanings[name], corpus.meanings[row])
                work += corpus.meanings.shape[1] // 4
                if upper_bound(cosines[row], meaning) >= floor:
                    score = similarity(corpus.spellings, name, row, cosines[row], meaning, room[2])
                    work += _letters(corpus, name) * _letters(corpus, row)
                    pairs[0, count], pairs[1, count], scores[count] = row, name, score
                    count += int(score >= floor)
    return len(names), count


@leaf
def _bound_blocks(corpus: Corpus, name: int, rows: int, ceilings: Floats, cosines: Floats, bounds: Floats) -> int:
    """Fill in each row's cosine of the trigrams, and each block's bound on the similarity. Returns the work done."""
    for row in range(len(bounds) * BLOCK):
        cosines[row] = 0
    add_trigram_cosines(corpus.spellings.trigrams, corpus.postings, name, cosines[:rows])
    for block in range(len(bounds)):
        bounds[block] = block_maximum(cosines, block * BLOCK)
    for block in range(len(bounds)):
        bounds[block] = upper_bound(bounds[block], ceilings[block])
    return rows * (1 + _letters(corpus, name) // 32)


@leaf
def _highest(bounds: Floats) -> int:
    highest = 0
    for block in range(len(bounds)):
        if bounds[block] > bounds[highest]:
            highest = block
    return highest


@leaf
def _beats(score: float, number: int, other_score: float, other_number: int) -> bool:
    return score > other_score or (score == other_score and number < other_number)


@leaf
def _letters(corpus: Corpus, name: int) -> int:
    return int(corpus.spellings.starts[name + 1] - corpus.spellings.starts[name])
