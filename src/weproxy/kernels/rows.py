"""A table of vectors as the kernels take it, and the true score of one of its rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.simd import BLOCK, FLOATS_PER_CACHE_LINE, page_in, prefetch

Mask = NDArray[np.uint32]
"""A bit for each row, a word for each BLOCK. It is empty if no bit is set."""

COSINE, INNER_PRODUCT, L2 = range(3)


class Coded(NamedTuple):
    """Row r is the vector units[source_of(r)] * lengths[r]. `codes.py` says what the codes mean."""

    size: int
    codes: Bytes  # (blocks, groups, BLOCK, 4)
    code_terms: Shorts  # (blocks, 2, BLOCK): scale, error
    mean: Floats  # (d,)
    reach: float
    units: Floats  # (any, d)
    lengths: Floats  # (blocks * BLOCK,)
    sources: Rows  # (size,), or empty if they are 0, 1, 2 and so on
    masked: Mask  # no search finds these
    metric: int
    rounding: float  # of a product, relative to its vectors' lengths
    is_on_disk: bool  # the units may not fit in memory


@leaf
def dot(x: Floats, y: Floats) -> np.float32:
    """x . y, summed in any order."""
    total = np.float32(0)
    for j in range(len(y)):
        total += x[j] * y[j]
    return total


@leaf
def fetch_row(units: Floats, row: int) -> None:
    """Start bringing a row into the cache."""
    width = units.shape[1]
    for j in range(0, width, FLOATS_PER_CACHE_LINE):
        prefetch(units, row * width + j)
    prefetch(units, row * width + width - 1)  # rows are not aligned with cache lines


@leaf
def request_row(coded: Coded, row: int) -> None:
    """Start reading a row from disk. A page fault would read far more than the row, and only one at a time."""
    if coded.is_on_disk:
        width = coded.units.shape[1]
        page_in(coded.units, source_of(coded, row) * width, 4 * width)


@leaf
def source_of(coded: Coded, row: int) -> int:
    return int(coded.sources[row]) if len(coded.sources) else row


@leaf
def masked_in(mask: Mask, block: int) -> int:
    return int(np.int64(mask[block])) if len(mask) else 0


@leaf
def is_masked(mask: Mask, row: int) -> bool:
    return masked_in(mask, row // BLOCK) >> row % BLOCK & 1 == 1


@leaf
def metric_terms(coded: Coded, query: Floats) -> tuple[np.float32, np.float32, np.float32]:
    """(lift, curve, shift): no row of length n scores more than (query . unit + lift - curve * n) * n + shift.

    That is for the metrics in which lengths count. For L2, the terms allow for the rounding of this sum too.
    """
    squared = dot(query, query)
    lift = np.float32(coded.rounding * np.sqrt(squared) * (coded.metric != COSINE))
    curve = np.float32(0.5 * (1 - coded.rounding) * (coded.metric == L2))
    return lift, curve, -curve * squared


@leaf
def score_row(coded: Coded, row: int, query: Floats, lift: np.float32) -> np.float32:
    """See `Metric`. L2 subtracts first, so it stays precise where all vectors are far from the origin."""
    unit = coded.units[source_of(coded, row)]
    if coded.metric == COSINE:
        return dot(unit, query)
    length, total = coded.lengths[row], np.float32(0)
    if coded.metric == INNER_PRODUCT:
        return np.float32((dot(unit, query) + lift) * length)
    for j in range(len(query)):
        total += (unit[j] * length - query[j]) ** 2
    return np.float32(-0.5) * total


@kernel
def take_units(coded: Coded, rows: Rows) -> Floats:
    for row in rows:
        request_row(coded, row)
    taken = np.empty((len(rows), coded.units.shape[1]), np.float32)
    for i in range(len(rows)):
        unit = coded.units[source_of(coded, rows[i])]
        for j in range(len(unit)):
            taken[i, j] = unit[j]
    return taken


@kernel
def set_bits(mask: Mask, rows: Rows) -> int:
    """Returns how many were not set before."""
    count = 0
    for row in rows:
        count += not is_masked(mask, row)
        mask[row // BLOCK] |= np.uint32(1 << row % BLOCK)
    return count


@kernel
def are_masked(mask: Mask, rows: Rows) -> NDArray[np.bool_]:
    return np.array([is_masked(mask, row) for row in rows], np.bool_)


@kernel
def unmasked(mask: Mask, start: int, stop: int) -> Rows:
    rows, count = np.empty(stop - start, np.int64), 0
    for row in range(start, stop):
        rows[count] = row
        count += not is_masked(mask, row)
    return rows[:count]
