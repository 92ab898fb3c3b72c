"""Arrays in the form that kernels want."""

import math
import mmap
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from weproxy.kernels.jit import Floats

Allocate = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
Arrays = Mapping[str, NDArray[Any]]

_Scalar = TypeVar("_Scalar", bound=np.generic)

STEP_BYTES = 2 << 20  # of vectors, that a build works on at once


class Vectors(Protocol):
    """An array of them, or something that gives the same slices."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Floats: ...


def frozen(array: NDArray[_Scalar]) -> NDArray[_Scalar]:
    """A read-only view. Mapped files are read-only, and numba would compile once for each kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def aligned(shape: tuple[int, ...], kind: DTypeLike) -> NDArray[Any]:
    """Zeros that start at a cache line, as a load that straddles two costs double."""
    size = math.prod(shape) * np.dtype(kind).itemsize
    padded = np.zeros(size + 64, np.uint8)
    start = -padded.ctypes.data % 64
    return padded[start : start + size].view(kind).reshape(shape)


def scratch(shape: tuple[int, ...], kind: DTypeLike) -> NDArray[Any]:
    """Zeros that the system can page out: a large array is in a temporary file."""
    if (size := math.prod(shape) * np.dtype(kind).itemsize) <= STEP_BYTES:
        return aligned(shape, kind)
    with tempfile.TemporaryFile() as file:
        zeros = bytes(STEP_BYTES)
        for _ in range(0, size, STEP_BYTES):  # in a sparse file, a full disk would show only later, as a SIGBUS
            file.write(zeros)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), size), kind).reshape(shape)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def steps(count: int, width: int) -> list[slice]:
    """Of so many vectors, for a build."""
    return slices(count, STEP_BYTES // (4 * width))
