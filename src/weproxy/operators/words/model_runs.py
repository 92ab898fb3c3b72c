"""Run a model for a statement. A cancel or a timeout ends the wait, and a model's fault becomes an SQL error."""

import asyncio
from collections.abc import Collection, Hashable
from typing import TypeVar

from cachetools import LRUCache

from weproxy.errors import StatementError
from weproxy.index.arrays import slices
from weproxy.kernels.jit import Floats
from weproxy.models.model import ModelError, Prompt
from weproxy.models.registry import LoadedModel, Models, Revision
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.words.store import Vectors, value_key

_Result = TypeVar("_Result")

_TEXTS_PER_RUN = 1024

_embedded: LRUCache[Hashable, Floats] = LRUCache(64 << 20, lambda unit: unit.nbytes + 300)


async def load(name: str, recorded: Revision | None, models: Models, execution: ExecutionContext) -> LoadedModel:
    if loaded := models.ready(name, recorded):
        return loaded
    return await _result(execution.detach(models.get(name, recorded)), execution)


async def embed(loaded: LoadedModel, texts: Collection[str], prompt: Prompt, execution: ExecutionContext) -> Vectors:
    listed, units = [*texts], Vectors()
    for some in slices(len(listed), _TEXTS_PER_RUN):
        keys = {text: (loaded.number, loaded.model.prompts[prompt], value_key(text)) for text in listed[some]}
        found = {text: _embedded[key] for text, key in keys.items() if key in _embedded}
        if new := [text for text in keys if text not in found]:
            embedded = await _result(loaded.embed(new, prompt, execution.threads), execution)
            found |= {text: unit.copy() for text, unit in zip(new, embedded.units, strict=True)}
            _embedded.update({keys[text]: found[text] for text in new})
        units |= {text: unit if unit.any() else None for text, unit in found.items()}
    return units


async def _result(work: asyncio.Future[_Result], execution: ExecutionContext) -> _Result:
    await execution.wait(work)
    try:
        return work.result()
    except ModelError as error:
        raise StatementError("58000", str(error), "") from None
