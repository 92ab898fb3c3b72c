"""Lossless top-k: scan the codes, and score in floats only the rows whose upper bound reaches the k-th best."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.codes import ERROR, GAIN, OFFSET, SLACK, encode_queries
from weproxy.kernels.dots import GROUP, TILE, dot_block, rows_reaching
from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.scores import dot, fetch_row, offer
from weproxy.kernels.simd import BLOCK, lowest_bit

_LOWEST = np.finfo(np.float32).min  # a floor that only masked rows miss


class Coded(NamedTuple):
    """Rows ready to scan. Row r scores (query . units[sources[r]]) * gain + offset; an offset of -inf masks it."""

    codes: Bytes  # (blocks, groups, BLOCK, 4)
    code_terms: Shorts  # (blocks, 2, BLOCK): scale, error
    metric_terms: Floats  # (blocks, 2, BLOCK): gain, offset
    is_plain: bool  # every gain is 1 and every offset 0 or -inf, so the scan need not read them
    mean: Floats  # (d,)
    reach: float
    units: Floats  # (any, d)
    sources: Rows  # (n,)


class _Work(NamedTuple):
    """The state of one scan. The first axis is the query, except in the last three, which are for one block."""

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
    plain_terms: Floats


@kernel
def scan(
    coded: Coded, start: int, stop: int, queries: Floats, budget: int, scores: Floats, rows: Rows
) -> NDArray[np.bool_]:
    """Fill each query's heap (see `scores`) with its best rows in blocks start to stop. Return which ones finished.

    A query that would need more than `budget` float scorings gives up early, as a plain scan is then faster.
    """
    count = len(queries)
    padded = -(-count // TILE) * TILE
    work = _Work(
        queries,
        np.zeros((padded, coded.codes.shape[1] * GROUP), np.int8),
        np.empty((count, 4), np.float32),
        scores,
        rows,
        np.empty((count, budget + BLOCK), np.int64),
        np.empty((count, budget + BLOCK), np.float32),
        np.zeros(count, np.int64),
        np.full(count, -1),
        np.full(count, budget),
        np.empty((TILE, BLOCK), np.int32),
        np.empty(BLOCK, np.float32),
        np.zeros((2, BLOCK), np.float32),
    )
    work.plain_terms[GAIN] = 1
    encode_queries(queries, coded.mean, coded.reach, work.weights, work.terms)
    _scan_blocks(coded, start, stop, work)
    return work.budget >= 0


@leaf
def _scan_blocks(coded: Coded, start: int, stop: int, work: _Work) -> None:
    count = searching = len(work.queries)
    trial_blocks = 2 * work.scores.shape[1] + 8  # enough rows for the floor to be near the top
    for block in range(start, stop):
        if block == start + trial_blocks:
            searching = _give_up_unpruned(work, trial_blocks * BLOCK)
        if searching == 0:
            return
        code_terms = coded.code_terms[block]
        metric_terms = work.plain_terms if coded.is_plain else coded.metric_terms[block]
        for q in range(count):
            if count <= 2:
                dot_block(coded.codes, block, work.weights, q, 1, work.sums[q:])
            elif q % TILE == 0:
                dot_block(coded.codes, block, work.weights, q, TILE, work.sums)
            floor = max(work.scores[q, 0], _LOWEST)
            mask = rows_reaching(work.sums[q % TILE], code_terms, metric_terms, work.terms[q], floor, work.bounds)
            if mask and work.budget[q] >= 0:
                _collect(coded, block, metric_terms, mask, work, q)
                searching -= work.budget[q] < 0
    for q in range(count):
        if work.budget[q] >= 0:
            _score_held(coded, work, q)


@leaf
def _collect(coded: Coded, block: int, metric_terms: Floats, mask: int, work: _Work, q: int) -> None:
    """Score likely winners soon, which raises the floor, and hold the other rows of `mask` for later."""
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        if block * BLOCK + lane >= len(coded.sources):
            break
        margin = work.terms[q, SLACK] * coded.code_terms[block, ERROR, lane] * metric_terms[GAIN, lane]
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
    for i in range(count):
        fetch_row(coded.units, coded.sources[rows[min(i + 4, count - 1)]])
        _score(coded, rows[i], work, q)


@leaf
def _score_next(coded: Coded, row: int, work: _Work, q: int) -> None:
    """Start fetching a row, and score the one before it, which has arrived by now."""
    fetch_row(coded.units, coded.sources[row])
    if work.fetching[q] >= 0:
        _score(coded, work.fetching[q], work, q)
    work.fetching[q] = row


@leaf
def _score(coded: Coded, row: int, work: _Work, q: int) -> None:
    block, lane = row // BLOCK, row % BLOCK
    product = dot(coded.units[coded.sources[row]], work.queries[q])
    score = product * coded.metric_terms[block, GAIN, lane] + coded.metric_terms[block, OFFSET, lane]
    offer(work.scores[q], work.rows[q], score, row)
