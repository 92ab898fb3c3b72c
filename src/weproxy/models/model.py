"""What every model offers, wherever it runs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from weproxy.errors import UserError
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats


class ModelError(UserError):
    """Database clients read the message, so it holds no key, address or user's text. `detail` is for the log."""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class RefusedText(ModelError):
    """An endpoint refuses this input for good, so trying again is useless."""


class UnusableModel(Exception):
    """The message completes "model NAME cannot be loaded: ", and ends with the remedy."""


class Prompt(Enum):
    QUERY = auto()
    DOCUMENT = auto()


class Embedded(NamedTuple):
    units: Floats  # (n, d), of unit length; zero for a text that is blank, or that an endpoint refuses
    is_cut: NDArray[np.bool_]  # the model has not read the whole text


class Model(ABC):
    name: str
    revision: str  # changes when the vectors do
    prompts: Mapping[Prompt, str]  # what it puts before a text
    can_change = False  # while it is loaded, and without its revision showing that

    @abstractmethod
    def embed(self, texts: Sequence[str], prompt: Prompt, threads: SearchThreads | None = None) -> Embedded:
        """Blocks, and is thread-safe. Raises ModelError, or SearchCancelled."""


def units_of(vectors: ArrayLike) -> Floats:
    """Rows of unit length. Zero rows stay so."""
    doubles = np.asarray(vectors, np.float64)
    lengths = np.sqrt(np.square(doubles).sum(axis=-1, keepdims=True))
    units: Floats = (doubles / np.where(lengths, lengths, 1)).astype(np.float32)
    return units
