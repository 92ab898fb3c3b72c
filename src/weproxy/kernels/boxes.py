"""Pass a tuple of many arrays to a kernel by reference. numba would check and unpack each array in every call."""

from typing import Generic, TypeVar

from numba import types
from numba.experimental import structref

from weproxy.kernels.jit import kernel

_Content = TypeVar("_Content")


class Box(structref.StructRefProxy, Generic[_Content]):  # type: ignore[misc]
    content: _Content  # only a kernel can read it


@structref.register
class _BoxType(types.StructRef):  # type: ignore[misc]
    pass


structref.define_proxy(Box, _BoxType, ["content"])


@kernel
def boxed(content: _Content) -> Box[_Content]:
    return Box(content)
