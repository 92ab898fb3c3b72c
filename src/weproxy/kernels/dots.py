"""The exact scan's SIMD: integer dot products with a block of rows, and the bounds that follow from them.

Codes are 4 bits an axis, stored by block of BLOCK rows. Within a block, each group of GROUP axes takes four bytes
a row: byte j holds axis j in its low half and axis 4 + j in its high half. So one 32-bit lane belongs to one row,
and "multiply four bytes by four weights and add them to the lane" advances every row in a register at once.
"""

from itertools import product
from typing import Any

from numba import types
from numba.core import cgutils

from weproxy.kernels.simd import BLOCK, F32, I16, I32, I64, PREFETCH_BYTES, Simd, Value, Vector, intrinsic

GROUP = 8  # axes in one row's four bytes
TILE = 8  # queries that share each load of the codes


@intrinsic
def dot_block(typing: Any, codes: Value, block: Value, weights: Value, first: Value, tile: Value, sums: Value) -> Any:
    """Set sums[t, r] to the dot product of the codes of the block's row r and weights[first + t], for t < tile.

    codes: uint8 (blocks, groups, BLOCK, 4). weights: int8 (queries, GROUP * groups). sums: int32 (tile, BLOCK).
    `tile` is a compile-time constant.
    """
    queries = tile.literal_value

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        # One pass takes as many running sums as fit in registers: 32 of them with AVX-512, else 16 or fewer.
        rows_at_once, queries_at_once = (BLOCK, queries) if simd.vnni or queries == 1 else (BLOCK // 2, TILE // 2)
        for row, query in product(range(0, BLOCK, rows_at_once), range(0, queries, queries_at_once)):
            _emit_pass(simd, range(row, row + rows_at_once, simd.lanes), range(query, query + queries_at_once))

    return types.void(codes, types.int64, weights, types.int64, tile, sums), emit


def _emit_pass(simd: Simd, rows: range, queries: range) -> None:
    """Emit one loop over a block's axes, for the registers that start at `rows` and for `queries`."""
    b, register = simd.ir, Vector(I32, simd.lanes)
    codes, block, weights, first, _, sums = simd.arguments
    groups, width = b.extract_value(codes.shape, 1), b.extract_value(weights.shape, 1)
    totals = {key: cgutils.alloca_once_value(b, register(None)) for key in product(queries, rows)}
    with cgutils.for_range(b, groups) as group:
        code_at = b.mul(b.add(b.mul(block, groups), group.index), I64(4 * BLOCK))
        if rows[0] == queries[0] == 0:
            for cache_line in range(0, 4 * BLOCK, 64):
                simd.prefetch(codes, code_at, PREFETCH_BYTES + cache_line)
        unpacked = {row: simd.nibbles(simd.load(codes, code_at, register, 4 * row)) for row in rows}
        for query in queries:
            weight_at = b.add(b.mul(b.add(first, I64(query)), width), b.mul(group.index, I64(GROUP)))
            spread = [simd.splat(simd.load(weights, weight_at, I32, ahead), simd.lanes) for ahead in (0, 4)]
            for row in rows:
                total = totals[query, row]
                b.store(simd.multiply_add(b.load(total), unpacked[row], spread), total)
    for (query, row), total in totals.items():
        simd.store(b.load(total), sums, query * BLOCK + row)


@intrinsic
def rows_reaching(
    typing: Any, sums: Value, code_terms: Value, lengths: Value, query_terms: Value, floor: Value, out: Value
) -> Any:
    """Set out[r] to an upper bound on the score of a block's row r. Return a bit mask of those >= floor.

    With (scale, error) = code_terms[:, r], n = lengths[r], and (step, centre, base, slack, curve, shift) = query_terms:
    out[r] = ((sums[r] * step + centre) * scale + base + slack * error - curve * n) * n + shift
    """

    def emit(*call: Any) -> Value:
        simd = Simd.of_call(*call)
        b, floats = simd.ir, Vector(F32, BLOCK)
        sums, code_terms, lengths, query_terms, floor, out = simd.arguments
        scale, error = (b.uitofp(simd.load(code_terms, I64(at), Vector(I16, BLOCK)), floats) for at in (0, BLOCK))
        length = simd.load(lengths, I64(0), floats)
        terms = (simd.splat(simd.load(query_terms, I64(i), F32), BLOCK) for i in range(6))
        step, centre, base, slack, curve, shift = terms
        rest = b.fsub(b.fadd(base, b.fmul(slack, error)), b.fmul(curve, length))
        bound = b.sitofp(simd.load(sums, I64(0), Vector(I32, BLOCK)), floats)
        for factor, addend in ((step, centre), (scale, rest), (length, shift)):
            bound = simd.call(f"llvm.fmuladd.v{BLOCK}f32", floats, bound, factor, addend)
        simd.store(bound, out, 0)
        return simd.mask_of(">=", bound, floor)

    return types.int64(sums, code_terms, lengths, query_terms, types.float32, out), emit
