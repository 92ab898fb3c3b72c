"""A model behind an OpenAI-compatible endpoint."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.models.endpoint_client import EndpointClient
from weproxy.models.model import Embedded, Model, ModelError, Prompt, RefusedText
from weproxy.models.settings import ModelSettings

_REQUEST_BYTES = 300_000  # OpenAI takes this many tokens in a request, and no token is shorter than a byte
_SHORTEST = 64  # characters. A text that is refused at this length is not refused for its length.
_HARMLESS = "a test"


class EndpointModel(Model):
    can_change = True

    def __init__(self, name: str, settings: ModelSettings) -> None:
        self.name = name
        self.prompts = {Prompt.QUERY: settings.query_prompt or "", Prompt.DOCUMENT: settings.document_prompt or ""}
        self.revision = "+".join(str(part) for part in (settings.model, settings.dimensions, settings.revision) if part)
        self._settings = settings
        self._client = EndpointClient(name, settings)
        self._width = settings.dimensions

    def embed(self, texts: Sequence[str], prompt: Prompt, threads: SearchThreads | None = None) -> Embedded:
        """The requests go one by one from the calling thread, as the helpers are for computing."""
        cancelled = (threads or SearchThreads()).cancelled
        prefix = self.prompts[prompt]
        is_cut = np.array([len(text) > self._settings.max_characters for text in texts], np.bool_)
        found: dict[int, Floats] = {}
        for batch in self._batches(prefix, texts):
            for row, unit, is_shortened in self._accepted(prefix, batch, cancelled):
                found[row] = unit
                is_cut[row] |= is_shortened
        units = np.zeros((len(texts), self._width or self._probe(prefix, cancelled)), np.float32)
        for row, unit in found.items():
            units[row] = unit
        return Embedded(units, is_cut)

    def _batches(self, prefix: str, texts: Sequence[str]) -> Iterator[dict[int, str]]:
        """By row, without the blank texts."""
        batch: dict[int, str] = {}
        total = 0
        for row, text in enumerate(texts):
            if not (head := text[: self._settings.max_characters]).strip():
                continue
            size = len((prefix + head).encode())
            if batch and (len(batch) == self._settings.batch_size or total + size > _REQUEST_BYTES):
                yield batch
                batch, total = {}, 0
            batch[row] = head
            total += size
        if batch:
            yield batch

    def _accepted(
        self, prefix: str, batch: dict[int, str], cancelled: threading.Event, is_shortened: bool = False
    ) -> Iterator[tuple[int, Floats, bool]]:
        """Each row, its vector and whether its text was shortened. A refusal halves the batch, and then a text."""
        try:
            units = self._request([prefix + text for text in batch.values()], cancelled)
        except RefusedText:
            pass
        else:
            yield from ((row, unit, is_shortened) for row, unit in zip(batch, units, strict=True))
            return
        items = list(batch.items())
        row, text = items[0]
        if len(items) > 1:
            for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                yield from self._accepted(prefix, dict(half), cancelled)
        elif len(text) > _SHORTEST and (half_text := text[: len(text) // 2]).strip():
            yield from self._accepted(prefix, {row: half_text}, cancelled, is_shortened=True)
        else:
            yield row, np.zeros(self._probe(prefix, cancelled), np.float32), True

    def _probe(self, prefix: str, cancelled: threading.Event) -> int:
        """The vectors' width. Makes sure that the endpoint takes any text at all, before one is blamed."""
        try:
            return len(self._request([prefix + _HARMLESS], cancelled)[0])
        except RefusedText as error:
            raise ModelError(
                f'the endpoint of model "{self.name}" refuses every text; check model, dimensions and the prompts',
                error.detail,
            ) from error

    def _request(self, texts: Sequence[str], cancelled: threading.Event) -> Floats:
        units = self._client.request(texts, cancelled)
        self._width = self._width or units.shape[1]
        if units.shape[1] != self._width:
            raise self._client.error(
                f"gives {units.shape[1]} dimensions in place of {self._width}; check model and dimensions"
            )
        return units
