"""A hash table of texts in flat arrays. Text i is text[starts[i] : starts[i + 1]], and ends with a zero byte."""

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Bytes, Rows, kernel, leaf
from weproxy.kernels.rows import Mask, is_masked

Slots = NDArray[np.uint32]
"""Each has a text's number plus one, or zero. At least one is free."""


@kernel
def find_starts(text: Bytes, starts: Rows) -> None:
    count = 0
    for at in range(len(text)):
        if text[at] == 0:
            count += 1
            starts[count] = at + 1


@kernel
def fill_slots(text: Bytes, starts: Rows, slots: Slots) -> Rows:
    """Returns the texts that have an equal. Some are listed more than once."""
    repeated = []
    for row in range(len(starts) - 1):
        slot = _slot_of(text, starts, slots, text[starts[row] : starts[row + 1]])
        if slots[slot]:
            repeated.append(row)
            repeated.append(int(np.int64(slots[slot])) - 1)
        else:
            slots[slot] = row + 1
    return np.array(repeated, np.int64)


@kernel
def find_texts(text: Bytes, starts: Rows, slots: Slots, masked: Mask, wanted: Bytes, count: int) -> Rows:
    """The number of each of the `count` texts in `wanted`. -1 for those that are missing or masked."""
    rows, start = np.empty(count, np.int64), 0
    for i in range(count):
        stop = start + 1
        while wanted[stop - 1]:
            stop += 1
        row = int(np.int64(slots[_slot_of(text, starts, slots, wanted[start:stop])])) - 1
        rows[i], start = -1 if row < 0 or is_masked(masked, row) else row, stop
    return rows


@kernel
def join_texts(text: Bytes, starts: Rows, rows: Rows) -> Bytes:
    size = 0
    for row in rows:
        size += starts[row + 1] - starts[row]
    joined, size = np.empty(size, np.uint8), 0
    for row in rows:
        for at in range(starts[row], starts[row + 1]):
            joined[size] = text[at]
            size += 1
    return joined


@leaf
def _slot_of(text: Bytes, starts: Rows, slots: Slots, wanted: Bytes) -> int:
    """The slot that has it, or else the free one where it belongs. The hash is FNV-1a, multiplied once more."""
    code = np.uint64(0xCBF29CE484222325)
    for byte in wanted:
        code = (code ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    code = (code ^ code >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    slot = int(np.int64((code >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)))
    while slots[slot]:
        start, same = starts[np.int64(slots[slot]) - 1], 0
        while same < len(wanted) and text[start + same] == wanted[same]:
            same += 1
        if same == len(wanted):
            break
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot
