"""The SIMD of 4-bit product codes: table look-ups that stay in registers.

A block holds 16 bytes for each sub-vector: byte r has the code of row r in its low half, and that of row 16 + r in
its high half. A query's table for a sub-vector is 16 bytes too. So a register of any width takes codes and tables
from the same offset, and its 16-byte lanes are added up at the end.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from weproxy.kernels.simd import BLOCK, F32, I8, I16, I32, I64, Simd, Value, Vector, intrinsic

NIBBLE_CODES = 16
SUBVECTORS_PER_TURN = 8  # their number is padded to a multiple of this
TABLE_ZERO = 64  # entries are 1 to 127, so that two add up without leaving their byte


@intrinsic
def look_up_block(typing: Any, codes: Value, block: Value, upcoming: Value, tables: Value, out: Value) -> Any:
    """Set out[r] to the sum of tables[s, code of row r in s] - TABLE_ZERO, which must fit in 16 signed bits.

    codes: uint8 (blocks, subvectors, 16). tables: uint8 (subvectors, 16). out: float32 (BLOCK,).
    Meanwhile the block `upcoming` is fetched into the cache.
    """

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        b, width = simd.ir, simd.table_bytes
        codes, block, upcoming, tables, out = simd.arguments
        octets, words = Vector(I8, width), Vector(I16, width // 2)
        eight = words([8] * words.count)
        # Read as 16-bit lanes, bytes are even row + 256 * odd row. Summing the odd ones too saves widening.
        totals = [[cgutils.alloca_once_value(b, words(None)) for _ in ("both", "odd")] for _ in ("low", "high")]
        with cgutils.for_range_slice(b, I64(0), tables.nitems, I64(2 * width)) as (item, _):
            code_at, upcoming_at = (b.add(b.mul(which, tables.nitems), item) for which in (block, upcoming))
            for cache_line in range(0, 2 * width, 64):
                simd.prefetch(codes, upcoming_at, cache_line)
            found = [
                [
                    simd.look_up(simd.load(tables, item, octets, ahead), b.bitcast(half, octets))
                    for half in simd.nibbles(simd.load(codes, code_at, Vector(I32, width // 4), ahead))
                ]
                for ahead in (0, width)
            ]
            for (both, odd), *entries in zip(totals, *found, strict=True):
                pair = b.bitcast(b.add(*entries), words)
                b.store(b.add(b.load(both), pair), both)
                b.store(b.add(b.load(odd), b.lshr(pair, eight)), odd)
        zero = b.trunc(b.mul(b.extract_value(tables.shape, 0), I64(TABLE_ZERO)), I16)
        for half, (both, odd) in enumerate(totals):
            evens, odds = (_add_lanes(simd, x) for x in (b.sub(b.load(both), b.shl(b.load(odd), eight)), b.load(odd)))
            sums = simd.shuffle(evens, odds, [row // 2 + row % 2 * 8 for row in range(16)])
            simd.store(b.sitofp(b.sub(sums, simd.splat(zero, 16)), Vector(F32, 16)), out, 16 * half)

    return types.void(codes, types.int64, types.int64, tables, out), emit


@intrinsic
def fill_table(typing: Any, book: Value, weights: Value, subvector: Value, out: Value) -> Any:
    """Set out[s, code] to TABLE_ZERO plus the sum of weights[axis, s] * book[axis, s, code], rounded, for one s."""

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        b, floats = simd.ir, Vector(F32, NIBBLE_CODES)
        book, weights, subvector, out = simd.arguments
        total = cgutils.alloca_once_value(b, floats([TABLE_ZERO + 0.5] * NIBBLE_CODES))
        with cgutils.for_range_slice(b, subvector, weights.nitems, b.extract_value(weights.shape, 1)) as (item, _):
            words = simd.load(book, b.mul(item, I64(NIBBLE_CODES)), floats)
            b.store(
                b.fadd(b.load(total), b.fmul(words, simd.splat(simd.load(weights, item, F32), NIBBLE_CODES))), total
            )
        entries = b.trunc(b.fptosi(b.load(total), Vector(I32, NIBBLE_CODES)), Vector(I8, NIBBLE_CODES))
        b.store(entries, simd.address(out, b.mul(subvector, I64(NIBBLE_CODES)), entries.type), align=1)

    return types.void(book, weights, types.int64, out), emit


def _add_lanes(simd: Simd, words: Value) -> Value:
    while (count := words.type.count // 2) >= 8:
        words = simd.ir.add(*(simd.shuffle(words, words, range(start, start + count)) for start in (0, count)))
    return words


@intrinsic
def scale_block(typing: Any, sums: Value, scales: Value, step: Value, base: Value, floor: Value) -> Any:
    """Set sums[r] to sums[r] * step * scales[r] + base, for r < BLOCK. Return a bit mask of those above floor."""

    def emit(*call: Any) -> Value:
        simd = Simd.of_call(*call)
        b, floats = simd.ir, Vector(F32, BLOCK)
        sums, scales, step, base, floor = simd.arguments
        factors = b.fmul(simd.load(scales, I64(0), floats), simd.splat(step, BLOCK))
        scaled = b.fadd(b.fmul(simd.load(sums, I64(0), floats), factors), simd.splat(base, BLOCK))
        simd.store(scaled, sums, 0)
        return simd.mask_of(">", scaled, floor)

    return types.int64(sums, scales, types.float32, types.float32, types.float32), emit
