"""Arrays in the form that kernels want."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Bytes

Arrays = Mapping[str, NDArray[Any]]

_Scalar = TypeVar("_Scalar", bound=np.generic)


def frozen(array: NDArray[_Scalar]) -> NDArray[_Scalar]:
    """A read-only view. Mapped files are read-only, and numba would compile once for each kind of array."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def aligned_bytes(*shape: int) -> Bytes:
    """Zeros that start at a cache line, as a load that straddles two costs double."""
    size = math.prod(shape)
    padded = np.zeros(size + 64, np.uint8)
    start = -padded.ctypes.data % 64
    return padded[start : start + size].reshape(shape)


def slices(count: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, count, size)]
