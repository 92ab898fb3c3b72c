"""The models that one process has loaded, each checked against what the database's vectors came from."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import NamedTuple

import numpy as np
import orjson
import structlog

from weproxy.index.threads import SearchThreads, low_priority_threads
from weproxy.kernels.jit import Floats
from weproxy.models.loading import load_model
from weproxy.models.model import Embedded, Model, ModelError, Prompt
from weproxy.models.settings import ModelSettings

_SAMPLE = "Three old maps of the harbour hang beside the kitchen window."
_SAME_MODEL = 0.99  # the cosine of two vectors for one text; endpoints do not repeat themselves exactly
_RETRY_SECONDS = 2

# Searches have threads of their own, which a slow endpoint must not use up.
_threads = low_priority_threads(64, "weproxy-model")

_numbers = count()

log = structlog.get_logger(__name__)


class Revision(NamedTuple):
    """A row of weproxy.models. The sample shows when an endpoint has got another model under the same name."""

    name: str
    sample: Floats

    @staticmethod
    @lru_cache(maxsize=16)
    def read(name: str, sample: str) -> "Revision":
        return Revision(name, np.array(orjson.loads(sample), np.float32))

    def matches(self, other: "Revision") -> bool:
        is_alike = self.sample.shape == other.sample.shape and self.sample @ other.sample >= _SAME_MODEL
        return self.name == other.name and bool(is_alike)


class LoadedModel(NamedTuple):
    model: Model
    revision: Revision
    samples: Mapping[Prompt, Floats]
    number: int  # it differs from that of every other in the process

    def embed(self, texts: Sequence[str], prompt: Prompt, threads: SearchThreads) -> "asyncio.Future[Embedded]":
        """It starts at once."""
        return asyncio.get_running_loop().run_in_executor(_threads, self._embed, texts, prompt, threads)

    def _embed(self, texts: Sequence[str], prompt: Prompt, threads: SearchThreads) -> Embedded:
        with _logging_faults(self.model.name):
            if not self.model.can_change:
                return self.model.embed(texts, prompt, threads)
            units, is_cut = self.model.embed([*texts, _SAMPLE], prompt, threads)
            if units[-1] @ self.samples[prompt] < _SAME_MODEL:
                raise _has_changed(self.model.name, self.revision)
            return Embedded(units[:-1], is_cut[:-1])


class _Loading(NamedTuple):
    settings: ModelSettings | None
    recorded: Revision | None
    started: float
    outcome: "asyncio.Future[LoadedModel]"


class Models:
    def __init__(self, configured: Callable[[], Mapping[str, ModelSettings]], threads_per_run: int = 1) -> None:
        self._configured, self._threads_per_run = configured, threads_per_run
        self._loadings: dict[str, _Loading] = {}

    def ready(self, name: str, recorded: Revision | None = None) -> LoadedModel | None:
        """If it is loaded already."""
        last = self._loadings.get(name)
        if not (
            last and last.outcome.done() and not last.outcome.exception() and last.settings == self._settings(name)
        ):
            return None
        return last.outcome.result() if not recorded or last.outcome.result().revision.matches(recorded) else None

    async def get(self, name: str, recorded: Revision | None) -> LoadedModel:
        """At the recorded revision, if there is one."""
        found = self.ready(name, recorded) or await asyncio.shield(self._load(name, recorded))
        if recorded and not found.revision.matches(recorded):
            raise _has_changed(name, recorded)
        return found

    def _load(self, name: str, recorded: Revision | None) -> "asyncio.Future[LoadedModel]":
        """Callers that want the same revision share an attempt, and its failure for a moment."""
        last, now = self._loadings.get(name), time.monotonic()
        is_recent = last and (not last.outcome.done() or now < last.started + _RETRY_SECONDS)
        if not (last and is_recent and last.settings == self._settings(name) and _are_same(last.recorded, recorded)):
            arguments = name, self._configured(), recorded.name if recorded else None, self._threads_per_run
            outcome = asyncio.get_running_loop().run_in_executor(_threads, _loaded, *arguments)
            last = self._loadings[name] = _Loading(self._settings(name), recorded, now, outcome)
        return last.outcome

    def _settings(self, name: str) -> ModelSettings | None:
        return self._configured().get(name)


def _are_same(one: Revision | None, other: Revision | None) -> bool:
    return one.matches(other) if one and other else one is other


def _loaded(name: str, configured: Mapping[str, ModelSettings], revision: str | None, threads: int) -> LoadedModel:
    with _logging_faults(name):
        model = load_model(name, configured, revision, threads)
        samples = {prompt: model.embed([_SAMPLE], prompt).units[0] for prompt in Prompt}
    return LoadedModel(model, Revision(model.revision, samples[Prompt.DOCUMENT]), samples, next(_numbers))


def _has_changed(name: str, recorded: Revision) -> ModelError:
    return ModelError(
        f'model "{name}" is no longer the one that the stored vectors came from (revision {recorded.name});'
        " put that one back, or run: weproxy embed --anew"
    )


@contextmanager
def _logging_faults(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        log.warning("a model failed", model=name, reason=str(error), detail=error.detail)
        raise
