"""Exact search among names: bound every row's similarity, and work it out only where the bound reaches the floor.

A search is given `ceilings`, whose [i, r] bounds the cosine of the meanings of its i-th name and row r. It may have no
columns. A search returns after about _WORK, so that it can be cancelled, and says how many of its names it finished.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.codes import encode_queries
from weproxy.kernels.dots import TILE, dot_block, rows_reaching
from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import Coded, dot
from weproxy.kernels.simd import BLOCK
from weproxy.kernels.similarity import similarity, upper_bound
from weproxy.kernels.terms import Postings, Spellings, trigram_cosines

_WORK = 20_000_000  # rows bounded and pairs of letters compared, each roughly a nanosecond


class Corpus(NamedTuple):
    spellings: Spellings
    postings: Postings
    meanings: Floats  # (names, d): unit vectors, or zero


class Matches(NamedTuple):
    """The row that each name matches, or the name that holds each row. -1 is none."""

    partners: Rows
    scores: Floats


@kernel
def meaning_ceilings(coded: Coded, queries: Floats, out: Floats) -> None:
    """Set out[i, r] to an upper bound on queries[i] . units[r]. out: (queries, blocks * BLOCK)."""
    weights, terms = encode_queries(coded, queries, -(-len(queries) // TILE) * TILE)
    sums, ones = np.empty((TILE, BLOCK), np.int32), np.ones(BLOCK, np.float32)
    _fill_ceilings(coded, weights, terms, sums, ones, out)


@leaf
def _fill_ceilings(
    coded: Coded, weights: NDArray[np.int8], terms: Floats, sums: NDArray[np.int32], ones: Floats, out: Floats
) -> None:
    for block in range(out.shape[1] // BLOCK):
        for q in range(len(out)):
            if q % TILE == 0:
                dot_block(coded.codes, block, weights, q, TILE, sums)
            rows_reaching(sums[q % TILE], coded.code_terms[block], ones, terms[q], ones[0], out[q, block * BLOCK :])


@kernel
def match_names(
    corpus: Corpus, names: Rows, ceilings: Floats, floor: float, held: Matches, claims: bool, out: Matches, room: Floats
) -> int:
    """Set out[name] to the first of the most similar rows that reach `floor` and that no better name holds.

    The rows are those of `held`. Of equally similar names, the first is the better. If it `claims`, each name then
    holds its match. room: (3, n), where n is at least the rows, and the words of two names.
    """
    rows, work = len(held.scores), 0
    cosines, bounds = room[0, :rows], room[1, :rows]
    for i in range(len(names)):
        name, best, best_row = names[i], floor, rows
        work += _bound_rows(corpus, name, ceilings[i], cosines, bounds)
        # The row with the highest bound goes first, as it is likely to rule out most others.
        row, next_row = _first_reaching(bounds, 0, _drop_held(bounds, held.scores)), 0
        while row < rows:
            if bounds[row] > best or (bounds[row] == best and row < best_row):
                meaning = dot(corpus.meanings[name], corpus.meanings[row])
                work += corpus.meanings.shape[1] // 4
                if upper_bound(cosines[row], meaning) >= max(best, held.scores[row]):
                    score = float(similarity(corpus.spellings, name, row, cosines[row], meaning, room[2]))
                    work += _letters(corpus, name) * _letters(corpus, row)
                    is_free = _beats(score, name, held.scores[row], held.partners[row])
                    if is_free and _beats(score, row, best, best_row):
                        best, best_row = score, row
            bounds[row] = -1
            row = _first_reaching(bounds, next_row, np.float32(best))
            next_row = row + 1
        out.partners[name], out.scores[name] = best_row if best_row < rows else -1, best
        if claims and best_row < rows:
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
        cosines, bounds = room[0, :name], room[1, :name]
        work += _bound_rows(corpus, name, ceilings[i], cosines, bounds)
        row = _first_reaching(bounds, 0, np.float32(floor))
        while row < name:
            meaning = dot(corpus.meanings[name], corpus.meanings[row])
            work += corpus.meanings.shape[1] // 4
            if upper_bound(cosines[row], meaning) >= floor:
                score = similarity(corpus.spellings, name, row, cosines[row], meaning, room[2])
                work += _letters(corpus, name) * _letters(corpus, row)
                pairs[0, count], pairs[1, count], scores[count] = row, name, score
                count += int(score >= floor)
            row = _first_reaching(bounds, row + 1, np.float32(floor))
    return len(names), count


@leaf
def _bound_rows(corpus: Corpus, name: int, ceilings: Floats, cosines: Floats, bounds: Floats) -> int:
    """Fill in the cosines of the trigrams and the bounds on the similarity. Returns the work done."""
    trigram_cosines(corpus.spellings.trigrams, corpus.postings, name, cosines)
    if len(ceilings):
        for row in range(len(bounds)):
            bounds[row] = upper_bound(cosines[row], ceilings[row])
    else:
        ceiling = np.float32(dot(corpus.meanings[name], corpus.meanings[name]) > 0)
        for row in range(len(bounds)):
            bounds[row] = upper_bound(cosines[row], ceiling)
    return len(bounds) * (1 + _letters(corpus, name) // 32)


@leaf
def _drop_held(bounds: Floats, held: Floats) -> np.float32:
    """Set the bounds that are below `held` to -1. Returns the highest that is left, or 0."""
    top = np.int32(0)
    for row in range(len(bounds)):
        bound = np.float32(bounds[row] if bounds[row] >= held[row] else np.float32(-1))
        bounds[row] = bound
        top = max(top, bound.view(np.int32))  # which orders them alike, and vectorizes
    return np.int32(top).view(np.float32)


@leaf
def _first_reaching(bounds: Floats, start: int, floor: np.float32) -> int:
    """From `start` on, or else len(bounds)."""
    row = start
    while row < len(bounds):
        if row % BLOCK == 0 and row + BLOCK <= len(bounds) and not _any_reaches(bounds[row:], floor):
            row += BLOCK
        elif bounds[row] >= floor:
            break
        else:
            row += 1
    return row


@leaf
def _any_reaches(bounds: Floats, floor: np.float32) -> bool:
    reaches = False
    for row in range(BLOCK):  # a loop of fixed length vectorizes
        reaches |= bounds[row] >= floor
    return reaches


@leaf
def _beats(score: float, number: int, other_score: float, other_number: int) -> bool:
    return score > other_score or (score == other_score and number < other_number)


@leaf
def _letters(corpus: Corpus, name: int) -> int:
    return int(corpus.spellings.starts[name + 1] - corpus.spellings.starts[name])
