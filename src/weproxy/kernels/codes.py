"""Four-bit codes of unit vectors, and the matching form of a query.

A row u is stored as   rotate(u - mean) = scale * (code - 7.5) + e,   with |e| <= error.
A query q becomes      rotate(q) = step * weights + m.
Rotation keeps dot products, so by Cauchy-Schwarz

    q . u  <=  q . mean  +  step * scale * weights . (code - 7.5)  +  |m| * REACH  +  |q| * error

where REACH bounds |scale * (code - 7.5)| over all rows. Only `weights . code` depends on both row and query.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.dots import GROUP
from weproxy.kernels.jit import Bytes, Doubles, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.rows import Coded, metric_terms
from weproxy.kernels.simd import BLOCK

SCALE, ERROR = range(2)  # a row's code terms: 16-bit fixed point, as a scan's time is that of reading memory
STEP, CENTRE, BASE, SLACK, CURVE, SHIFT, LIFT = range(QUERY_TERMS := 7)  # the last three are `rows.metric_terms`
ERROR_UNIT = 2.0**-14
ROUNDING = 1e-4  # covers float32 arithmetic in the bound and in re-scoring, at every supported width

_TURNS = 4  # of a rotation
_WIDEST = 1 << 13  # twice the most dimensions that a space can have


def _random_signs(count: int) -> NDArray[np.int8]:
    """By a linear congruential generator that starts at 1. Codebooks in users' databases depend on them."""
    powers = np.cumprod(np.full(count, 6364136223846793005, np.uint64))
    states = powers + np.uint64(1442695040888963407) * (np.cumsum(powers) - powers + np.uint64(1))
    return np.where(states >= np.uint64(1 << 63), 1, -1).astype(np.int8)


_SIGNS = _random_signs(_TURNS * _WIDEST)


@leaf
def rotate(x: Doubles, scratch: Doubles) -> None:
    """Apply an orthogonal map that spreads x evenly over the axes, in O(d log d).

    Each round flips signs and takes a Hadamard transform of the largest power-of-two window, which lies at the
    front and at the back in turn.
    """
    size = 1
    while 2 * size <= len(x):
        size *= 2
    half = size // 2
    for turn in range(_TURNS):
        window = x[:size] if turn % 2 == 0 else x[len(x) - size :]
        signs = _SIGNS[turn * len(x) :]
        for j in range(size):
            window[j] *= signs[j] * (1 / np.sqrt(size))
        # Every stage pairs neighbours and writes sums before differences, so that all of them vectorize.
        source, target = window, scratch[:size]
        stage = 1
        while stage < size:
            differences = target[half:]
            for j in range(half):
                target[j] = source[2 * j] + source[2 * j + 1]
                differences[j] = source[2 * j] - source[2 * j + 1]
            source, target, stage = target, source, 2 * stage
        for j in range(size):
            window[j] = source[j]


@kernel
def rotate_rows(rows: Floats) -> None:
    width = rows.shape[1]
    x, scratch = np.empty(width), np.empty(width)
    for i in range(len(rows)):
        for j in range(width):
            x[j] = rows[i, j]
        rotate(x, scratch)
        for j in range(width):
            rows[i, j] = x[j]


@kernel
def encode_rows(units: Floats, first: int, mean: Floats, codes: Bytes, code_terms: Shorts) -> float:
    """Fill `codes` and `code_terms` from the unit vectors, from row `first` on. Return their REACH.

    units: (n, d). mean: (d,). codes: (blocks, groups, BLOCK, 4). code_terms: (blocks, 2, BLOCK).
    """
    width = units.shape[1]
    x, scratch = np.empty(width), np.empty(width)
    levels = np.zeros(codes.shape[1] * GROUP, np.uint8)
    reach = 0.0
    for row in range(first, len(units)):
        for j in range(width):
            x[j] = np.float64(units[row, j]) - mean[j]
        rotate(x, scratch)
        # A third of a standard deviation a level puts the outermost level at 2.5, which is best for a bell curve.
        scale_units = max(np.rint(_length(x) / (3 * np.sqrt(width)) / _scale_unit(width)), 1.0)
        scale = scale_units * _scale_unit(width)
        missed = kept = 0.0
        for j in range(width):
            level = min(max(np.floor(x[j] / scale + 8), 0.0), 15.0)
            levels[j] = np.int32(level)
            missed += (x[j] - scale * (level - 7.5)) ** 2
            kept += (scale * (level - 7.5)) ** 2
        block, lane = row // BLOCK, row % BLOCK
        for group in range(codes.shape[1]):
            for j in range(4):
                codes[block, group, lane, j] = levels[GROUP * group + j] | levels[GROUP * group + 4 + j] << 4
        code_terms[block, SCALE, lane] = np.int32(scale_units)
        code_terms[block, ERROR, lane] = np.int32(np.ceil((np.sqrt(missed) + ROUNDING) / ERROR_UNIT))
        reach = max(reach, np.sqrt(kept))
    return reach


@kernel
def encode_queries(coded: Coded, queries: Floats, padded: int) -> tuple[NDArray[np.int8], Floats]:
    """The weights of so many queries, for `dots.dot_block`, and their terms, for `dots.rows_reaching`."""
    width, mean = queries.shape[1], coded.mean
    weights = np.zeros((padded, coded.codes.shape[1] * GROUP), np.int8)
    terms = np.empty((len(queries), QUERY_TERMS), np.float32)
    x, scratch = np.empty(width), np.empty(width)
    for i in range(len(queries)):
        base = 0.0
        for j in range(width):
            x[j] = queries[i, j]
            base += x[j] * mean[j]
        rotate(x, scratch)
        step = np.float32(max(np.abs(x).max() / 127, 1e-30))
        missed = total = 0.0
        for j in range(width):
            weight = np.rint(x[j] / step)
            weights[i, j] = np.int32(weight)
            missed += (x[j] - step * weight) ** 2
            total += weight
        terms[i, STEP] = step * _scale_unit(width)
        terms[i, CENTRE] = -7.5 * total * step * _scale_unit(width)
        terms[i, LIFT], terms[i, CURVE], terms[i, SHIFT] = metric_terms(coded, queries[i])
        terms[i, BASE] = base + np.sqrt(missed) * coded.reach + terms[i, LIFT]
        terms[i, SLACK] = _length(x) * ERROR_UNIT
    return weights, terms


@kernel
def gather_lanes(source: NDArray[Any], rows: Rows, target: NDArray[Any]) -> None:
    """Copy `rows`, in that order, between arrays of shape (blocks, anything, BLOCK)."""
    for i in range(len(rows)):
        block, lane = rows[i] // BLOCK, rows[i] % BLOCK
        for j in range(source.shape[1]):
            target[i // BLOCK, j, i % BLOCK] = source[block, j, lane]


@leaf
def query_step(terms: Floats, width: int) -> np.float32:
    """What a query's weights must be multiplied by to give the rotated query."""
    return np.float32(terms[STEP] / _scale_unit(width))


@leaf
def _scale_unit(width: int) -> float:
    """A row is at most 2 from the mean, so its scale is below 2**16 of these."""
    return float(2.0**-16 / np.sqrt(width))


@leaf
def _length(x: Doubles) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j] * x[j]
    return float(np.sqrt(total))
