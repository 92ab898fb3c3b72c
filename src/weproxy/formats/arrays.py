"""Arrays in .npy, .npz and safetensors files, read a block of rows at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from weproxy.formats.columns import SAMPLE_ROWS, Column, Kind
from weproxy.formats.reader import FormatError
from weproxy.formats.tables import key_bytes

_BLOCK_BYTES = 4 << 20
_SAFETENSORS_KINDS = {"F64": "f", "F32": "f", "F16": "f", "BF16": "f"} | {
    f"{sign}{bits}": "i" for sign in "IU" for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    type_name: str
    type_kind: str  # as numpy.dtype.kind
    blocks: Callable[[], Iterator[NDArray[Any]]]

    @property
    def kind(self) -> Kind:
        if len(self.shape) > 1 and math.prod(self.shape[1:]) == self.shape[-1] and self.type_kind in "fiu":
            return Kind.LIST
        if self.shape[1:] in ((), (1,)) and self.shape and self.type_kind in "USOiu":
            return Kind.WHOLE if self.type_kind in "iu" else Kind.TEXT
        return Kind.OTHER

    def column(self, name: str) -> Column:
        if self.kind not in (Kind.TEXT, Kind.WHOLE) or self.type_kind == "O":
            return Column(name, self.kind)
        first = next(self.blocks(), np.empty(0))[:SAMPLE_ROWS]
        return Column(name, self.kind, [str(value) for value in first.ravel().tolist()])

    def vectors(self) -> Iterator[NDArray[Any]]:
        for block in self.blocks():
            yield from block.reshape(len(block), self.shape[-1])

    def keys(self) -> Iterator[bytes]:
        if self.kind not in (Kind.TEXT, Kind.WHOLE):
            raise FormatError(f"{self} cannot be the keys, which need one text or whole number for each row")
        values = (value for block in self.blocks() for value in block.ravel().tolist())
        return (key_bytes(value, "row", position) for position, value in enumerate(values, 1))

    def check_is_matrix(self) -> None:
        if self.type_kind == "O":
            raise _pickled()
        if self.kind is not Kind.LIST:
            raise FormatError(f"holds {self}, but vectors need a matrix of numbers with one row for each key")

    def __str__(self) -> str:
        return f"an array of {self.type_name} with shape {self.shape}"


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the array is stored column by column, and its type. Raises ValueError."""
    try:
        major, _ = np.lib.format.read_magic(stream)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        return read_header(stream)
    except (TypeError, SyntaxError, TokenError) as error:
        raise ValueError(error) from error


def npy_array(stream: IO[bytes], seekable: Callable[[IO[bytes]], IO[bytes]]) -> Array:
    """`seekable` gives the stream's content in a file in which seeking is cheap."""
    try:
        shape, by_column, dtype = npy_header(stream)
    except ValueError as error:
        raise FormatError("is a NumPy file whose header is cut short or damaged") from error
    start, rows, width = stream.tell(), math.prod(shape[:1]), math.prod(shape[1:])
    if min(shape, default=0) < 0:
        raise FormatError(f"is a NumPy file with the impossible shape {shape}")

    def read(source: IO[bytes], count: int) -> NDArray[Any]:
        if len(content := source.read(count * dtype.itemsize)) < count * dtype.itemsize:
            raise FormatError(f"is cut short: its header promises {rows:,} rows, and the data ends before that")
        return np.frombuffer(content, dtype, count)

    def read_column(source: IO[bytes], column: int, first: int, count: int) -> NDArray[Any]:
        source.seek(start + (column * rows + first) * dtype.itemsize)
        return read(source, count)

    def blocks() -> Iterator[NDArray[Any]]:
        if dtype.hasobject:
            raise _pickled()
        source = seekable(stream) if by_column else stream
        source.seek(start)
        for first, count in _spans(rows, width * dtype.itemsize):
            if by_column:
                yield np.column_stack([read_column(source, column, first, count) for column in range(width)])
            else:
                yield read(source, count * width).reshape(count, width)
        if not by_column and source.read(1):  # this also makes a compressed stream verify its checksum
            raise FormatError("has more data after its array; save all vectors with one call of numpy.save")

    return Array(shape, str(dtype), "O" if dtype.hasobject else dtype.kind, blocks)


def safetensors_arrays(path: Path) -> Mapping[str, Array]:
    import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    def blocks(name: str, shape: tuple[int, ...]) -> Iterator[NDArray[Any]]:
        for first, count in _spans(shape[0], 4 * math.prod(shape[1:])):
            with safe_open(path, "numpy") as file:  # anew for each block, or the mapped pages would add up
                block = file.get_slice(name)[first : first + count]
            yield block

    def array(name: str, tensor: Any) -> Array:
        shape, type_name = tuple(tensor.get_shape()), tensor.get_dtype()
        return Array(shape, type_name, _SAFETENSORS_KINDS.get(type_name, "V"), partial(blocks, name, shape))

    try:
        with safe_open(path, "numpy") as file:
            return {name: array(name, file.get_slice(name)) for name in file.keys()}  # noqa: SIM118  (it is no dict)
    except SafetensorError as error:
        raise FormatError(f"is a safetensors file that is cut short or damaged ({error})") from error


def _spans(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    if not 0 < row_bytes <= _BLOCK_BYTES:
        raise FormatError(f"has an array whose rows take {row_bytes:,} bytes, which fits neither a key nor a vector")
    step = min(_BLOCK_BYTES // row_bytes, 20_000)
    return ((first, min(step, rows - first)) for first in range(0, rows, step))


def _pickled() -> FormatError:
    return FormatError(
        "has an array of Python objects, which NumPy stores as a pickle that is not safe to load; "
        "save keys as numpy.array(keys, dtype=str), and vectors as numpy.stack(vectors)"
    )
