"""Float scoring, and the heap that keeps a query's best rows.

A query's best k are a pair of arrays, `scores` and `rows`, that form a min-heap: scores[0] is the score to beat.
Empty slots hold -inf and -1.
"""

import numpy as np

from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import COSINE, Coded, dot, is_masked, metric_terms, score_row
from weproxy.kernels.simd import BLOCK, FLOATS_PER_CACHE_LINE, PREFETCH_BYTES, prefetch


@leaf
def offer(scores: Floats, rows: Rows, score: np.float32, row: int) -> None:
    """Put a row into the heap if it beats the worst one there."""
    if score > scores[0]:
        _replace_worst(scores, rows, score, row)


@leaf
def _replace_worst(scores: Floats, rows: Rows, score: np.float32, row: int) -> None:
    slot, child = 0, 1
    while child < len(scores):
        if child + 1 < len(scores) and scores[child + 1] < scores[child]:
            child += 1
        if scores[child] >= score:
            break
        scores[slot], rows[slot] = scores[child], rows[child]
        slot, child = child, 2 * child + 1
    scores[slot], rows[slot] = score, row


@kernel
def products(queries: Floats, units: Floats) -> Floats:
    """queries @ units.T, for a few. Its time is that of reading memory, so it prefetches, as BLAS does not."""
    table, width = np.empty((len(queries), len(units)), np.float32), units.shape[1]
    for row in range(len(units)):
        total = np.float32(0)
        for start in range(0, width, 128):
            stop = min(start + 128, width)
            for j in range(start, stop, FLOATS_PER_CACHE_LINE):
                prefetch(units, row * width + j + PREFETCH_BYTES // 4)
            total += dot(units[row, start:stop], queries[0, start:stop])
        table[0, row] = total
        for q in range(1, len(queries)):
            table[q, row] = dot(units[row], queries[q])
    return table


@kernel
def offer_listed(listed_scores: Floats, listed_rows: Rows, first: int, scores: Floats, rows: Rows) -> None:
    """Offer the rows of list i, in any order, to heap i. There they are numbered from `first`."""
    for i in range(len(scores)):
        for j in range(listed_rows.shape[1]):
            offer(scores[i], rows[i], listed_scores[i, j], first + listed_rows[i, j])


@kernel
def sort_heaps(scores: Floats, rows: Rows) -> None:
    """Turn each heap into a list, best first."""
    for i in range(len(scores)):
        for size in range(scores.shape[1] - 1, 0, -1):
            score, row = scores[i, size], rows[i, size]
            scores[i, size], rows[i, size] = scores[i, 0], rows[i, 0]
            _replace_worst(scores[i, :size], rows[i, :size], score, row)


@kernel
def offer_all(table: Floats, coded: Coded, first: int, queries: Floats, scores: Floats, rows: Rows) -> None:
    """Offer row first + j to heap i, unless it is masked. NaN never enters.

    For the cosine, table[i, j] is its score. Otherwise that is queries[i] . unit, which tells the rows worth scoring.
    """
    for i in range(len(table)):
        if coded.metric == COSINE:
            for start in range(0, table.shape[1], BLOCK):
                _offer_block(table[i, start : start + BLOCK], coded, first + start, scores[i], rows[i])
        else:
            _offer_by_metric(table[i], coded, first, queries[i], scores[i], rows[i])


@leaf
def _offer_block(run: Floats, coded: Coded, first: int, scores: Floats, rows: Rows) -> None:
    if len(run) == BLOCK:  # a loop of fixed length vectorizes, and most blocks hold no winner
        floor, has_winner = scores[0], False
        for j in range(BLOCK):
            has_winner |= run[j] > floor
        if not has_winner:
            return
    for j in range(len(run)):
        if not is_masked(coded.masked, first + j):
            offer(scores, rows, run[j], first + j)


@leaf
def _offer_by_metric(run: Floats, coded: Coded, first: int, query: Floats, scores: Floats, rows: Rows) -> None:
    lift, curve, shift = metric_terms(coded, query)
    for row in range(first, first + len(run)):
        length = coded.lengths[row]
        if (run[row - first] + lift - curve * length) * length + shift > scores[0] and not is_masked(coded.masked, row):
            offer(scores, rows, score_row(coded, row, query, lift), row)


@kernel
def cosines(left: Floats, left_rows: Rows, right: Floats, right_rows: Rows) -> Floats:
    """The cosine of left[left_rows[i]] and right[right_rows[i]], in float64 so that equal vectors give exactly 1."""
    out = np.empty(len(left_rows), np.float32)
    for i in range(len(out)):
        x, y = left[left_rows[i]], right[right_rows[i]]
        xy = xx = yy = 0.0
        for j in range(len(x)):
            a, b = np.float64(x[j]), np.float64(y[j])
            xy, xx, yy = xy + a * b, xx + a * a, yy + b * b
        out[i] = xy / np.sqrt(xx * yy)
    return out


def normalize(vectors: Floats) -> tuple[Floats, Floats]:
    """Return the unit vectors and the lengths. A zero vector stays zero."""
    units, lengths = (
        np.empty_like(vectors),
        np.empty(len(vectors), np.float32),
    )  # unlike numba, numpy asks for huge pages
    _normalize(vectors, units, lengths)
    return units, lengths


@kernel
def _normalize(vectors: Floats, units: Floats, lengths: Floats) -> None:
    for i in range(len(vectors)):
        total = 0.0
        for j in range(vectors.shape[1]):
            total += np.float64(vectors[i, j]) ** 2
        lengths[i] = np.sqrt(total)
        inverse = 1 / np.sqrt(total) if total else 0.0
        for j in range(vectors.shape[1]):
            units[i, j] = vectors[i, j] * inverse
