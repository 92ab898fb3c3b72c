"""How kernels are compiled, and the array types they take (all C-contiguous)."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numpy as np
from numba import njit
from numba.core.caching import FunctionCache
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Doubles = NDArray[np.float64]
Bytes = NDArray[np.uint8]
Shorts = NDArray[np.uint16]
Rows = NDArray[np.int64]

Function = TypeVar("Function", bound=Callable[..., Any])

# Not full fastmath: that assumes there are no infinities, and -inf marks masked rows and empty result slots.
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Function) -> Function:
    """Compile a function that runs without the GIL, and keep the machine code on disk."""
    return _compiled(function)


def leaf(function: Function) -> Function:
    """Compile an inner loop. It cannot allocate, and so pays for no reference counting."""
    return _compiled(function, _nrt=False, forceinline=True)


def _compiled(function: Function, **options: bool) -> Function:
    dispatcher = njit(**_OPTIONS, **options)(function)
    dispatcher._cache = _OptionalCache(function)  # in place of cache=True
    return cast(Function, dispatcher)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    def save_overload(self, signature: object, code: object) -> None:
        with suppress(OSError):  # numba's own would fail the call if the disk is full
            super().save_overload(signature, code)
