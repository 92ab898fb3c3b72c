"""The explicit SIMD of the code scan, as numba intrinsics that emit LLVM IR.

Codes are 4 bits an axis, stored by block of BLOCK rows. Within a block, each group of GROUP axes takes four bytes
a row: byte j holds axis j in its low half and axis 4 + j in its high half. So one 32-bit lane belongs to one row,
and "multiply four bytes by four weights and add them to the lane" advances every row in a register at once.
`Simd.multiply_add` is that step, and the only part that depends on the instruction set.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

BLOCK = 32  # rows scored together
GROUP = 8  # axes in one row's four bytes
TILE = 8  # queries that share each load of the codes
FLOATS_PER_CACHE_LINE = 16
PREFETCH_BYTES = 12288  # measured: a third of this makes a single scan 10% slower

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
Vector = ir.VectorType
Value = Any  # an LLVM value, or the numba type of an intrinsic's argument

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba_intrinsic(prefer_literal=True)


class Simd:
    """Building blocks for the body of an intrinsic."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        # Ask numba's target and not the host: emitting an instruction that the target lacks aborts the process.
        features = context.codegen().magic_tuple()[2].split(",")
        self.avx2 = "+avx2" in features
        self.vnni = self.avx2 and "+avx512vnni" in features and "+avx512bw" in features
        self.lanes = 16 if self.vnni else 8
        self.ir = builder
        self.arguments = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, arguments, strict=True)
        ]

    def call(self, name: str, result: Value, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.ir.call(cgutils.get_or_insert_function(self.ir.module, signature, name), arguments)

    def address(self, array: Value, item: Value, kind: Value, ahead: int = 0) -> Value:
        return self.ir.bitcast(self.ir.gep(array.data, [self.ir.add(item, I64(ahead))]), kind.as_pointer())

    def load(self, array: Value, item: Value, kind: Value, ahead: int = 0) -> Value:
        return self.ir.load(self.address(array, item, kind, ahead), align=1)

    def store(self, value: Value, array: Value, item: int) -> None:
        self.ir.store(value, self.address(array, I64(item), value.type), align=1)

    def prefetch(self, array: Value, item: Value, ahead: int = 0) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.address(array, item, I8, ahead), I32(0), I32(3), I32(1))

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.ir.insert_element(Vector(scalar.type, 1)(None), scalar, I32(0))
        return self.ir.shuffle_vector(single, single, Vector(I32, lanes)([0] * lanes))

    def nibbles(self, packed: Value) -> tuple[Value, Value]:
        """The low and the high half of every byte."""
        mask = packed.type([0x0F0F0F0F] * self.lanes)
        return self.ir.and_(packed, mask), self.ir.and_(self.ir.lshr(packed, packed.type([4] * self.lanes)), mask)

    def multiply_add(self, total: Value, codes: tuple[Value, Value], weights: list[Value]) -> Value:
        """Add to each 32-bit lane the products of its eight codes (0 to 15) and eight signed byte weights."""
        b = self.ir
        if self.vnni:
            for code, weight in zip(codes, weights, strict=True):
                total = self.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, code, weight)
            return total
        pairs = b.add(*(self._multiply_pairs(code, weight) for code, weight in zip(codes, weights, strict=True)))
        if self.avx2:
            return b.add(total, self.call("llvm.x86.avx2.pmadd.wd", total.type, pairs, pairs.type([1] * 16)))
        return b.add(total, b.add(*self._signed_halves(b.bitcast(pairs, total.type))))

    def _multiply_pairs(self, codes: Value, weights: Value) -> Value:
        """Bytes times bytes, with neighbouring products added into 16-bit lanes."""
        b, words = self.ir, Vector(I16, 16)
        if self.avx2:
            return self.call(
                "llvm.x86.avx2.pmadd.ub.sw", words, *(b.bitcast(x, Vector(I8, 32)) for x in (codes, weights))
            )
        halves = (self._signed_halves(b.bitcast(x, words)) for x in (codes, weights))
        return b.add(*(b.mul(code, weight) for code, weight in zip(*halves, strict=True)))

    def _signed_halves(self, vector: Value) -> tuple[Value, Value]:
        shift = vector.type([vector.type.element.width // 2] * vector.type.count)
        return self.ir.ashr(self.ir.shl(vector, shift), shift), self.ir.ashr(vector, shift)


@intrinsic
def dot_block(typing: Any, codes: Value, block: Value, weights: Value, first: Value, tile: Value, sums: Value) -> Any:
    """Set sums[t, r] to the dot product of the codes of the block's row r and weights[first + t], for t < tile.

    codes: uint8 (blocks, groups, BLOCK, 4). weights: int8 (queries, GROUP * groups). sums: int32 (tile, BLOCK).
    `tile` is a compile-time constant.
    """
    queries = tile.literal_value

    def emit(*call: Any) -> None:
        simd = Simd(*call)
        # One pass takes as many running sums as fit in registers: 32 of them with AVX-512, else 16.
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
    typing: Any, sums: Value, code_terms: Value, metric_terms: Value, query_terms: Value, floor: Value, out: Value
) -> Any:
    """Set out[r] to an upper bound on the score of a block's row r. Return a bit mask of those >= floor.

    With (scale, error) = code_terms[:, r], (gain, offset) = metric_terms[:, r], (step, centre, base, slack) =
    query_terms:   out[r] = ((sums[r] * step + centre) * scale + base + slack * error) * gain + offset
    """

    def emit(*call: Any) -> Value:
        simd = Simd(*call)
        b, floats = simd.ir, Vector(F32, BLOCK)
        sums, code_terms, metric_terms, query_terms, floor, out = simd.arguments
        scale, error = (b.uitofp(simd.load(code_terms, I64(at), Vector(I16, BLOCK)), floats) for at in (0, BLOCK))
        gain, offset = (simd.load(metric_terms, I64(at), floats) for at in (0, BLOCK))
        step, centre, base, slack = (simd.splat(simd.load(query_terms, I64(i), F32), BLOCK) for i in range(4))
        bound = b.sitofp(simd.load(sums, I64(0), Vector(I32, BLOCK)), floats)
        for factor, addend in ((step, centre), (scale, b.fadd(base, b.fmul(slack, error))), (gain, offset)):
            bound = simd.call(f"llvm.fmuladd.v{BLOCK}f32", floats, bound, factor, addend)
        simd.store(bound, out, 0)
        return b.zext(b.bitcast(b.fcmp_ordered(">=", bound, simd.splat(floor, BLOCK)), I32), I64)

    return types.int64(sums, code_terms, metric_terms, query_terms, types.float32, out), emit


@intrinsic
def prefetch(typing: Any, array: Value, item: Value) -> Any:
    """Start fetching array.flat[item] into the cache."""

    def emit(*call: Any) -> None:
        simd = Simd(*call)
        simd.prefetch(*simd.arguments)

    return types.void(array, types.int64), emit


@intrinsic
def lowest_bit(typing: Any, mask: Value) -> Any:
    """The position of the lowest set bit of a mask that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
