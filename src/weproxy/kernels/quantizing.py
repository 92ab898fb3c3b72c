"""Find, store and move product codes. `products` says what they mean."""

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.simd import BLOCK

_ROWS_AT_ONCE = 256
_HALF = BLOCK // 2


@kernel
def nearest_codes(rows: Floats, book: Floats) -> tuple[Shorts, Floats]:
    """Each sub-vector's nearest code word, as (rows, m), and each row's dot product with what they decode to.

    rows: (n, d). book: (axes, m, codes), where axes * m >= d.
    """
    axes, subvectors, _ = book.shape
    codes, agreement = np.empty((len(rows), subvectors), np.uint16), np.zeros(len(rows), np.float32)
    # Transposed, so that the inner loops run over rows and vectorize however short a sub-vector is.
    columns, work = np.zeros((axes * subvectors, _ROWS_AT_ONCE), np.float32), np.empty((2, _ROWS_AT_ONCE), np.float32)
    chosen = np.zeros(_ROWS_AT_ONCE, np.int32)
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(rows) - start)
        for i, j in np.ndindex(count, rows.shape[1]):
            columns[j, i] = rows[start + i, j]
        for s in range(subvectors):
            _choose(columns, book, s, work[0], work[1], chosen)
            for i in range(count):
                codes[start + i, s] = chosen[i]
                for axis in range(axes):
                    agreement[start + i] += columns[axis * subvectors + s, i] * book[axis, s, chosen[i]]
    return codes, agreement


@leaf
def _choose(columns: Floats, book: Floats, s: int, distances: Floats, least: Floats, chosen: NDArray[np.int32]) -> None:
    axes, subvectors, codes = book.shape
    for i in range(_ROWS_AT_ONCE):
        least[i], distances[i] = np.inf, 0
    for code in range(codes):
        for axis in range(axes):
            column, word = columns[axis * subvectors + s], book[axis, s, code]
            for i in range(_ROWS_AT_ONCE):
                distances[i] += (column[i] - word) ** 2
        for i in range(_ROWS_AT_ONCE):
            distance, before, number = distances[i], least[i], chosen[i]
            chosen[i] = np.int32(code) if distance < before else number
            least[i], distances[i] = distance if distance < before else before, 0


@kernel
def move_code_words(rows: Floats, codes: Shorts, book: Floats) -> None:
    """One step of k-means: move each code word to the mean of the sub-vectors that have it."""
    axes, subvectors, size = book.shape
    sums, counts = np.zeros(book.shape), np.zeros((subvectors, size))
    for i in range(len(rows)):
        for s in range(subvectors):
            counts[s, codes[i, s]] += 1
            for j in range(s, rows.shape[1], subvectors):
                sums[j // subvectors, s, codes[i, s]] += rows[i, j]
    for axis, s, code in np.ndindex(axes, subvectors, size):
        if counts[s, code]:
            book[axis, s, code] = sums[axis, s, code] / counts[s, code]


@kernel
def add_by_label(rows: Floats, labels: Rows, sums: Floats) -> None:
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            sums[labels[i], j] += rows[i, j]


@kernel
def assign_slots(labels: NDArray[np.int32], free: Rows, slots: NDArray[np.int32], members: NDArray[np.int32]) -> None:
    """Give each row the next slot of its list. free[l] is the first of list l."""
    for row in range(len(labels)):
        slots[row], members[free[labels[row]]] = free[labels[row]], row
        free[labels[row]] += 1


@kernel
def put_nibbles(codes: Shorts, slots: NDArray[np.int32], nibbles: Bytes) -> None:
    """Store codes[i] in the empty slot slots[i]."""
    for i in range(len(slots)):
        block, lane, shift = slots[i] // BLOCK, slots[i] % _HALF, slots[i] % BLOCK // _HALF * 4
        for s in range(codes.shape[1]):
            nibbles[block, s, lane] |= codes[i, s] << shift


@kernel
def get_nibbles(nibbles: Bytes, slots: NDArray[np.int32], subvectors: int) -> Shorts:
    codes = np.empty((len(slots), subvectors), np.uint16)
    for i in range(len(slots)):
        block, lane, shift = slots[i] // BLOCK, slots[i] % _HALF, slots[i] % BLOCK // _HALF * 4
        for s in range(subvectors):
            codes[i, s] = nibbles[block, s, lane] >> shift & 15
    return codes
