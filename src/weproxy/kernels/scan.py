"""Lossless top-k: scan the codes, and score in floats only the rows whose upper bound reaches the k-th best."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.codes import ERROR, LIFT, SLACK, encode_queries
from weproxy.kernels.dots import TILE, dot_block, rows_reaching
from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import COSINE, Coded, fetch_row, masked_in, request_row, score_row, source_of
from weproxy.kernels.scores import offer, sort_heaps
from weproxy.kernels.simd import BLOCK, lowest_bit


class _Work(NamedTuple):
    """The state of one scan. The first axis is the query, except in the last three, which are for one block."""

    first: int  # the number that row 0 has in the heaps
    queries: Floats
    weights: NDArray[np.int8]
    terms: Floats
    scores: Floats
    rows: Rows
    held_rows: Rows  # rows put off until the floor has risen
    held_bounds: Floats
    held: Rows
    fetching: Rows  # a likely winner that is on its way from memory, or -1
    budget: Rows  # float scorings left; below zero, the query has given up
    sums: NDArray[np.int32]
    bounds: Floats
    ones: Floats


@kernel
def scan(
    coded: Coded, first: int, start: int, stop: int, queries: Floats, budget: int, scores: Floats, rows: Rows
) -> NDArray[np.bool_]:
    """Fill each query's heap (see `scores`) with its best rows in blocks start to stop. Return which ones finished.

    A query that would need more than `budget` float scorings gives up early, as a plain scan is then faster.
    """
    count = len(queries)
    weights, terms = encode_queries(coded, queries, -(-count // TILE) * TILE)
    work = _Work(
        first,
        queries,
        weights,
        terms,
        scores,
        rows,
        np.empty((count, budget + BLOCK), np.int64),
        np.empty((count, budget + BLOCK), np.float32),
        np.zeros(count, np.int64),
        np.full(count, -1),
        np.full(count, budget),
        np.empty((TILE, BLOCK), np.int32),
        np.empty(BLOCK, np.float32),
        np.ones(BLOCK, np.float32),
    )
    _scan_blocks(coded, start, stop, work, budget < min(coded.size, (stop - start) * BLOCK))
    return work.budget >= 0


@kernel
def improve(coded: Coded, first: int, queries: Floats, scores: Floats, rows: Rows) -> None:
    """Add a table's best rows, numbered from `first`, to sorted results. Their last score rules out most at once."""
    scores[:], rows[:] = scores[:, ::-1].copy(), rows[:, ::-1].copy()  # an ascending list is a heap
    scan(coded, first, int(np.int64(0)), len(coded.codes), queries, 2 * coded.size + BLOCK, scores, rows)
    sort_heaps(scores, rows)


@leaf
def _scan_blocks(coded: Coded, start: int, stop: int, work: _Work, may_give_up: bool) -> None:
    count = searching = len(work.queries)
    trial_blocks = 2 * work.scores.shape[1] + 8  # enough rows for the floor to be near the top
    for block in range(start, stop):
        if block == start + trial_blocks and may_give_up:
            searching = _give_up_unpruned(work, trial_blocks * BLOCK)
        if searching == 0:
            return
        code_terms = coded.code_terms[block]
        lengths = work.ones if coded.metric == COSINE else coded.lengths[block * BLOCK :]
        for q in range(count):
            if count <= 2:
                dot_block(coded.codes, block, work.weights, q, 1, work.sums[q:])
            elif q % TILE == 0:
                dot_block(coded.codes, block, work.weights, q, TILE, work.sums)
            mask = rows_reaching(
                work.sums[q % TILE], code_terms, lengths, work.terms[q], work.scores[q, 0], work.bounds
            )
            if mask and work.budget[q] >= 0:
                _collect(coded, block, lengths[0], mask & ~masked_in(coded.masked, block), work, q)
                searching -= work.budget[q] < 0
    for q in range(count):
        if work.budget[q] >= 0:
            _score_held(coded, work, q)


@leaf
def _collect(coded: Coded, block: int, length: np.float32, mask: int, work: _Work, q: int) -> None:
    """Score likely winners soon, which raises the floor, and hold the other rows of `mask` for later.

    Which are likely is only a guess, so the `length` of any row will do.
    """
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        if block * BLOCK + lane >= coded.size:
            break
        margin = work.terms[q, SLACK] * coded.code_terms[block, ERROR, lane] * length
        if work.bounds[lane] - margin > work.scores[q, 0]:
            _score_next(coded, block * BLOCK + lane, work, q)
            work.budget[q] -= 1
        else:
            work.held_rows[q, work.held[q]] = block * BLOCK + lane
            work.held_bounds[q, work.held[q]] = work.bounds[lane]
            work.held[q] += 1
    if work.held[q] > work.budget[q]:
        _drop_beaten(work, q)
        if 4 * work.held[q] > 3 * work.budget[q]:  # too little room freed to go on
            work.budget[q] = -1


@leaf
def _give_up_unpruned(work: _Work, rows_seen: int) -> int:
    """End the queries whose bound has ruled out next to nothing so far. Return how many go on."""
    searching = 0
    for q in range(len(work.queries)):
        _drop_beaten(work, q)
        if work.held[q] > 0.85 * rows_seen:
            work.budget[q] = -1
        searching += work.budget[q] >= 0
    return searching


@leaf
def _drop_beaten(work: _Work, q: int) -> None:
    rows, bounds, floor, kept = work.held_rows[q], work.held_bounds[q], work.scores[q, 0], 0
    for i in range(work.held[q]):
        rows[kept], bounds[kept] = rows[i], bounds[i]
        kept += bounds[i] >= floor
    work.held[q] = kept


@leaf
def _score_held(coded: Coded, work: _Work, q: int) -> None:
    if work.fetching[q] >= 0:
        _score(coded, work.fetching[q], work, q)
    _drop_beaten(work, q)
    rows, count = work.held_rows[q], work.held[q]
    for i in range(count * coded.is_on_disk):
        request_row(coded, rows[i])
    for i in range(count):
        fetch_row(coded.units, source_of(coded, rows[min(i + 4, count - 1)]))
        _score(coded, rows[i], work, q)


@leaf
def _score_next(coded: Coded, row: int, work: _Work, q: int) -> None:
    """Start fetching a row, and score the one before it, which has arrived by now."""
    request_row(coded, row)
    fetch_row(coded.units, source_of(coded, row))
    if work.fetching[q] >= 0:
        _score(coded, work.fetching[q], work, q)
    work.fetching[q] = row


@leaf
def _score(coded: Coded, row: int, work: _Work, q: int) -> None:
    score = score_row(coded, row, work.queries[q], work.terms[q, LIFT])
    offer(work.scores[q], work.rows[q], score, work.first + row)
