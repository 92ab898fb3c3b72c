"""Choose the lists that a query probes.

A query deep in one cluster has its neighbours in few lists, and one between clusters in many. So the list of rank r is
probed if log(r) + sharpness * gap is small enough, where the gap is how much further it is than the nearest list.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.dots import dot_block, rows_reaching
from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import Coded
from weproxy.kernels.simd import BLOCK, lowest_bit

_HALVINGS = 30
_SORTED = 4  # lists
# More or fewer lists than `probes`. The nearest list's rows may have been deleted, and a plan is priced by the mean.
_MOST_FACTOR = 2.0


class Routing(NamedTuple):
    centroids: Coded
    shares: Floats  # (lists,): how much of a probe each counts for, which is less if only some of its rows are here
    gaps: Floats  # (lists,): a query whose list of rank p has the gap gaps[p - 1] takes exactly p lists for p probes
    sharpness: float  # 0: every query takes as many lists


@kernel
def nearest_lists(routing: Routing, weights: NDArray[np.int8], terms: Floats, q: int, probes: int) -> Rows:
    """On average over queries, their shares add up to `probes`. The nearest few come first."""
    shares, nearness = routing.shares, np.empty(len(routing.centroids.codes) * BLOCK, np.float32)
    top = _estimate_centroids(routing, weights, terms, q, np.empty((1, BLOCK), np.int32), nearness)
    least = _least_nearness(routing, nearness, top, probes) if probes < len(shares) else np.float32(-np.inf)
    route, count = np.empty(len(shares), np.int64), 0
    for i in range(len(shares)):
        if nearness[i] >= least and shares[i] > 0:
            route[count], nearness[count] = i, nearness[i]
            count += 1
    for i in range(min(count, _SORTED)):
        best = i + np.argmax(nearness[i:count])
        route[i], route[best], nearness[best] = route[best], route[i], nearness[i]
    return route[:count]


@leaf
def _estimate_centroids(
    routing: Routing, weights: NDArray[np.int8], terms: Floats, q: int, sums: NDArray[np.int32], out: Floats
) -> np.float32:
    """Returns the highest estimate of a list that counts."""
    coarse, top = routing.centroids, np.float32(-2)
    for block in range(len(coarse.codes)):
        first = block * BLOCK
        dot_block(coarse.codes, block, weights, q, 1, sums)
        mask = rows_reaching(sums[0], coarse.code_terms[block], coarse.lengths[first:], terms[q], top, out[first:])
        while mask:
            place = first + lowest_bit(mask)
            mask &= mask - 1
            if place < coarse.size and routing.shares[place] > 0:
                top = max(top, out[place])
    return top


@leaf
def _least_nearness(routing: Routing, nearness: Floats, top: np.float32, probes: int) -> np.float32:
    """Bisect for the nearness at which the lists that reach it are as many as that gap allows."""
    shares, usual_nearness = routing.shares, top - routing.gaps[probes - 1]
    low, high = np.float32(-2), top
    for _ in range(_HALVINGS):
        middle, taken = np.float32(0.5) * (low + high), np.float32(0)
        for i in range(len(shares)):
            taken += shares[i] * np.float32(nearness[i] >= middle)
        factor = np.exp(routing.sharpness * (middle - usual_nearness))
        allowed = probes * min(max(factor, 1 / _MOST_FACTOR), _MOST_FACTOR)
        if taken < allowed:
            high = middle
        else:
            low = middle
            if taken < allowed + 1:
                break
    return low
