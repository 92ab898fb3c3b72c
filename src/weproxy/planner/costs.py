"""A search's cost: counts of the things it does, times what each takes on this machine."""

from collections.abc import Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

_EXACT_BATCH, _EXACT_TILE, _APPROXIMATE_BATCH = 64, 8, 1024  # queries, as the kernels take them


class Cost(NamedTuple):
    """Counts, or the seconds that one of each takes."""

    calls: float
    queries: float
    probes: float
    rows_read: float  # from memory. The queries of a batch share this.
    rows_compared: float
    rows_scored: float  # in floats

    def seconds(self, unit_costs: "Cost") -> float:
        return sum(count * cost for count, cost in zip(self, unit_costs, strict=True))


def exact_cost(queries: int, rows: int, k: int) -> Cost:
    """The rows that the bound lets through grow about as the root of rows * k."""
    padded = queries if queries <= 2 else ceil(queries / _EXACT_TILE) * _EXACT_TILE
    scored = queries * min(sqrt(rows * k), rows)
    return Cost(1, queries, 0, rows * ceil(queries / _EXACT_BATCH), rows * padded, scored)


def typical_exact_seconds(queries: int, rows: int, k: int, width: int) -> float:
    """For a space whose searches have not been timed, which happens only once it has an index."""
    return exact_cost(queries, rows, k).seconds(Cost(30e-6, 10e-6, 0, 25e-12 * width, 6e-12 * width, 0.5e-9 * width))


def approximate_cost(queries: int, rows: int, share: float, probes: int, candidates: int, is_batched: bool) -> Cost:
    """`share` is how much of the rows one query is compared with."""
    compared = read = queries * rows * share
    if is_batched:
        batches = ceil(queries / _APPROXIMATE_BATCH)
        read = batches * rows * (1 - (1 - min(share, 1)) ** (queries / batches))
    return Cost(1, queries, queries * probes, read, compared, queries * min(candidates, rows))


def fit_unit_costs(trials: Sequence[tuple[Cost, float]]) -> Cost:
    """The costs, none negative, that explain the trials' seconds with the least relative error."""
    shares = np.array([np.array(cost) / seconds for cost, seconds in trials])
    sizes, costs = shares.max(axis=0), np.zeros(len(Cost._fields))
    used = np.flatnonzero(sizes)
    while True:
        fitted = np.linalg.lstsq(shares[:, used] / sizes[used], np.ones(len(trials)))[0]
        if fitted.min() >= 0:
            costs[used] = fitted / sizes[used]
            return Cost(*costs.tolist())
        used = np.delete(used, fitted.argmin())
