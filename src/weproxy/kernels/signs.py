"""Search rows that are stored as signs, a bit each. Of n signs, h that differ give the estimate 1 - 2h / n."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.lookups import scale_block
from weproxy.kernels.rows import Mask, is_masked, masked_in
from weproxy.kernels.shortlists import Shortlists, add_block, add_row, finished, new_shortlists
from weproxy.kernels.simd import (
    BLOCK,
    F32,
    I32,
    I64,
    PREFETCH_BYTES,
    Simd,
    Value,
    Vector,
    count_bits,
    intrinsic,
    prefetch,
)

Words = NDArray[np.uint64]

_STRETCH = 16  # blocks that stay in the cache while a batch's queries take turns on them
_ROWS_AHEAD = 16


@intrinsic
def _count_differences(typing: Any, signs: Value, block: Value, query: Value, out: Value) -> Any:
    """Set out[r] to the number of signs in which the block's row r differs from the query."""

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        b, lanes = simd.ir, Vector(I64, BLOCK)
        signs, block, query, out = simd.arguments
        total = cgutils.alloca_once_value(b, lanes(None))
        with cgutils.for_range(b, query.nitems) as word:
            rows = simd.load(signs, b.mul(b.add(b.mul(block, query.nitems), word.index), I64(BLOCK)), lanes)
            differing = b.xor(rows, simd.splat(simd.load(query, word.index, I64), BLOCK))
            b.store(b.add(b.load(total), simd.call(f"llvm.ctpop.v{BLOCK}i64", lanes, differing)), total)
        simd.store(b.sitofp(b.trunc(b.load(total), Vector(I32, BLOCK)), Vector(F32, BLOCK)), out, 0)

    return types.void(signs, types.int64, query, out), emit


@kernel
def scan_signs(signs: Words, rows: int, masked: Mask, count: int, queries: Words, length: int) -> tuple[Floats, Rows]:
    """The `length` best estimates and their rows, of all. See `shortlists.finished`.

    signs: (blocks, words, BLOCK), `count` of them a row.
    """
    found = new_shortlists(len(queries), length)
    _scan_signs(signs, rows, masked, np.float32(-2 / count), queries, found, np.ones((2, BLOCK), np.float32))
    return finished(found)


@leaf
def _scan_signs(
    signs: Words, rows: int, masked: Mask, step: np.float32, queries: Words, found: Shortlists, work: Floats
) -> None:
    words, out, ones = signs.shape[1], work[0], work[1]
    for first in range(0, len(signs), _STRETCH):
        for q in range(len(queries)):
            for block in range(first, min(first + _STRETCH, len(signs))):
                if q == 0:
                    for item in range(block * words * BLOCK, (block + 1) * words * BLOCK, 8):
                        prefetch(signs, item + PREFETCH_BYTES // 8)
                _count_differences(signs, block, queries[q], out)
                mask = scale_block(out, ones, step, 1, found.floors[q])
                if mask:
                    mask &= ~masked_in(masked, block) & (1 << min(rows - block * BLOCK, BLOCK)) - 1
                    add_block(found, q, block, out, mask)


@kernel
def probe_buckets(
    signs: Words,
    starts: NDArray[np.int32],
    members: NDArray[np.int32],
    masked: Mask,
    margins: Floats,
    queries: Words,
    flips: Rows,
    length: int,
) -> tuple[Floats, Rows]:
    """Like `scan_signs`, among the rows that share a probed bucket with the query in some table.

    signs: (rows, words). Bucket b of table t is members[t, starts[t, b] : starts[t, b + 1]].
    margins: (queries, tables, bits), each query's distances from the hyperplanes. Bit i of a probe in `flips` says
    whether to cross the i-th nearest of a table's hyperplanes (Lv et al., "Multi-probe LSH", 2007).
    """
    _, tables, bits = margins.shape
    found, step = new_shortlists(len(queries), length), np.float32(-2 / (tables * bits))
    met = np.empty(len(signs) + 1, np.int64)
    for q in range(len(queries)):
        is_met, count = np.zeros(len(signs), np.bool_), 0
        for table in range(tables):
            own, doubtful = 0, np.argsort(np.abs(margins[q, table]))
            for bit in range(bits):
                own |= (margins[q, table, bit] > 0) << bit
            for flip in flips:
                bucket = own
                for i in range(bits):
                    bucket ^= (flip >> i & 1) << doubtful[i]
                for place in range(starts[table, bucket], starts[table, bucket + 1]):
                    row = met[count] = members[table, place]
                    count += not (is_met[row] | is_masked(masked, row))
                    is_met[row] = True
        _estimate_rows(signs, met[:count], queries[q], step, found, q)
    return finished(found)


@leaf
def _estimate_rows(signs: Words, rows: Rows, query: Words, step: np.float32, found: Shortlists, q: int) -> None:
    for i in range(len(rows)):
        prefetch(signs, rows[min(i + _ROWS_AHEAD, len(rows) - 1)] * len(query))
        differing = 0
        for word in range(len(query)):
            differing += count_bits(signs[rows[i], word] ^ query[word])
        estimate = np.float32(1) + step * np.float32(differing)
        if estimate > found.floors[q]:
            add_row(found, q, estimate, rows[i])
