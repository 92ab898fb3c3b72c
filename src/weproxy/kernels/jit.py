"""How kernels are compiled, and the array types they take (all C-contiguous)."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Bytes = NDArray[np.uint8]
Shorts = NDArray[np.uint16]
Rows = NDArray[np.int64]

Function = TypeVar("Function", bound=Callable[..., Any])

# Not full fastmath: that assumes there are no infinities, and -inf marks masked rows and empty result slots.
_OPTIONS = {"cache": True, "nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Function) -> Function:
    """Compile a function that runs without the GIL, and keep the machine code on disk."""
    return cast(Function, njit(**_OPTIONS)(function))


def leaf(function: Function) -> Function:
    """Compile an inner loop. It cannot allocate, and so pays for no reference counting."""
    return cast(Function, njit(_nrt=False, forceinline=True, **_OPTIONS)(function))
