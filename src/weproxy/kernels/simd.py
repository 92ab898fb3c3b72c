"""The building blocks of explicit SIMD, for numba intrinsics that emit LLVM IR.

Only `Simd.multiply_add` and `Simd.look_up` depend on the instruction set.
"""

import mmap
from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic

BLOCK = 32  # rows scored together
FLOATS_PER_CACHE_LINE = 16
PREFETCH_BYTES = 12288  # measured: a third of this makes a single scan 10% slower

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
Vector = ir.VectorType
Value = Any  # an LLVM value, or the numba type of an intrinsic's argument

intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = numba_intrinsic(prefer_literal=True)


class Simd:
    """Building blocks for the body of an intrinsic."""

    def __init__(self, builder: Any, triple: str, features: Collection[str], arguments: Sequence[Value] = ()) -> None:
        self.avx2 = "+avx2" in features
        self.avx512 = self.avx2 and "+avx512bw" in features
        self.vnni = self.avx512 and "+avx512vnni" in features
        self.neon = triple.startswith(("aarch64", "arm64"))
        self.neon_dot = self.neon and "+dotprod" in features
        self.lanes = 16 if self.vnni else 4 if self.neon_dot else 8  # of `multiply_add`
        self.table_bytes = 64 if self.avx512 else 32 if self.avx2 else 16  # of `look_up`
        self.ir, self.arguments = builder, arguments

    @classmethod
    def of_call(cls, context: Any, builder: Any, signature: Any, values: Any) -> Self:
        # Ask numba's target and not the host: emitting an instruction that the target lacks aborts the process.
        triple, _, features = context.codegen().magic_tuple()
        arguments = [
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        ]
        return cls(builder, triple, features.split(","), arguments)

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

    def shuffle(self, left: Value, right: Value, lanes: Sequence[int]) -> Value:
        return self.ir.shuffle_vector(left, right, Vector(I32, len(lanes))(list(lanes)))

    def splat(self, scalar: Value, lanes: int) -> Value:
        single = self.ir.insert_element(Vector(scalar.type, 1)(None), scalar, I32(0))
        return self.shuffle(single, single, [0] * lanes)

    def mask_of(self, comparison: str, floats: Value, scalar: Value) -> Value:
        """A bit for each of BLOCK floats. NaN sets none."""
        holds = self.ir.fcmp_ordered(comparison, floats, self.splat(scalar, BLOCK))
        return self.ir.zext(self.ir.bitcast(holds, I32), I64)

    def nibbles(self, packed: Value) -> tuple[Value, Value]:
        """The low and the high half of every byte, in a vector of 32-bit lanes."""
        mask, four = (packed.type([value] * packed.type.count) for value in (0x0F0F0F0F, 4))
        return self.ir.and_(packed, mask), self.ir.and_(self.ir.lshr(packed, four), mask)

    def look_up(self, tables: Value, places: Value) -> Value:
        """tables[places] for bytes below 16, where every 16 places have their own 16 bytes of table."""
        b = self.ir
        if self.avx2:
            name = "llvm.x86.avx512.pshuf.b.512" if self.avx512 else "llvm.x86.avx2.pshuf.b"
            return self.call(name, tables.type, tables, places)
        if self.neon:
            return self.call("llvm.aarch64.neon.tbl1.v16i8", tables.type, tables, places)
        found = tables.type(None)
        for lane in map(I32, range(16)):
            found = b.insert_element(found, b.extract_element(tables, b.extract_element(places, lane)), lane)
        return found

    def multiply_add(self, total: Value, codes: tuple[Value, Value], weights: list[Value]) -> Value:
        """Add to each 32-bit lane the products of its eight codes (0 to 15) and eight signed byte weights."""
        b = self.ir
        if self.vnni:
            for code, weight in zip(codes, weights, strict=True):
                total = self.call("llvm.x86.avx512.vpdpbusd.512", total.type, total, code, weight)
            return total
        if self.neon_dot:
            for pair in zip(codes, weights, strict=True):
                as_bytes = (b.bitcast(side, Vector(I8, 16)) for side in pair)
                total = self.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, *as_bytes)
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
def prefetch(typing: Any, array: Value, item: Value) -> Any:
    """Start fetching array.flat[item] into the cache."""

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        simd.prefetch(*simd.arguments)

    return types.void(array, types.int64), emit


@intrinsic
def page_in(typing: Any, array: Value, item: Value, size: Value) -> Any:
    """Have the system start reading `size` bytes of a mapped file, from array.flat[item] on."""

    def emit(*call: Any) -> None:
        simd = Simd.of_call(*call)
        b, (array, item, size) = simd.ir, simd.arguments
        start = b.ptrtoint(simd.address(array, item, I8), I64)
        page = b.and_(start, I64(-mmap.PAGESIZE))
        simd.call(
            "madvise", I32, b.inttoptr(page, I8.as_pointer()), b.add(size, b.sub(start, page)), I32(mmap.MADV_WILLNEED)
        )

    return types.void(array, types.int64, types.int64), emit


@intrinsic
def block_maximum(typing: Any, floats: Value, first: Value) -> Any:
    """The highest of BLOCK floats from `first` on, or 0. Integers order positive floats alike, and reduce faster."""

    def emit(*call: Any) -> Value:
        simd = Simd.of_call(*call)
        floats, first = simd.arguments
        highest = simd.call(f"llvm.vector.reduce.smax.v{BLOCK}i32", I32, simd.load(floats, first, Vector(I32, BLOCK)))
        return simd.ir.bitcast(simd.call("llvm.smax.i32", I32, highest, I32(0)), F32)

    return types.float32(floats, types.int64), emit


@intrinsic
def lowest_bit(typing: Any, mask: Value) -> Any:
    """The position of the lowest set bit of a mask that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit


@intrinsic
def count_bits(typing: Any, word: Value) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Value:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit
