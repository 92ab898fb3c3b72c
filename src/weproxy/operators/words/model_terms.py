"""The vectors of one execution's values in a context that has a model: from its store, and else from the model.

They are those of the moment just before the statement, which cannot run the model for a row that is committed later.
"""

import asyncio
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from weproxy.errors import NotAccelerated, StatementError
from weproxy.kernels.jit import Floats
from weproxy.models.model import Prompt
from weproxy.models.registry import LoadedModel, Models, Revision
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.words import model_runs
from weproxy.operators.words.answers import SearchSet, Term
from weproxy.operators.words.arguments import Batch
from weproxy.operators.words.store import Located, Store, Vectors, value_key
from weproxy.operators.words.terms import cache_set, cached_sets
from weproxy.planner import plans
from weproxy.postgres.vectors import has_direction, vector_text

_MOST_ON_THE_LOOP = 1024  # values
_MOST_IN_ONE_RUN = 8  # pending texts that share a run of the model with the queries


class _Pending(NamedTuple):
    """A row of weproxy.pending_values."""

    word: str
    value: str | None
    total: Sequence[float] | None
    descriptions: Sequence[str]


class ModelTerms:
    def __init__(self, context: str, model: str, store: Store, models: Models, execution: ExecutionContext) -> None:
        self.store = store
        self._context, self._model, self._models, self._execution = context, model, models, execution
        self._own: Vectors = {}  # of the texts that the store lacks, or has outdated
        self._sent = set[str]()  # those of them that the statement gets
        self._examined = set[str]()  # for whether they are pending
        self._replaced: dict[str, str | None] | None = None  # all pending values by their keys, once they are embedded
        self._whole: MirrorSnapshot | None = None

    @property
    def supplied(self) -> object:
        """See 02_models.sql."""
        texts = {value: None if (unit := self._own[value]) is None else vector_text(unit) for value in self._sent}
        return {"texts": texts} if self._replaced is None else {"texts": texts, "replaced": self._replaced}

    @property
    def has_unsent(self) -> bool:
        return len(self._own) > len(self._sent)

    async def supply(self, values: Collection[str], queries: int = 1, is_sent: bool = True) -> Located:
        """Embed those that need it. If they are not `sent`, the hint must have every answer that depends on them."""
        await self.store.open(queries)
        pending = await self._pending_among(values)
        known = {*self._own, *pending}.intersection(values) if self._own or pending else ()
        located = await self.store.locate([value for value in values if value not in known] if known else values)
        located.missing.extend(value for value, one in pending.items() if one.value is None)
        unstored = [*located.missing, *known]
        await self._embed_pending([one for one in pending.values() if one.value is not None])
        if is_sent:
            await self._send(unstored)
        self._own |= await self._embed(located.missing, Prompt.QUERY)
        return Located(located.mirrored, located.loose | {value: self._own[value] for value in unstored}, [])

    async def supply_own_values(self, queries: int, beside: Collection[str]) -> None:
        """For a search among all of them. The queries go `beside` them, as each run of a model has a fixed cost."""
        await self.store.open(queries)
        if self._replaced is None and self.store.is_usable:
            pending = self._read(self.store.state["pending"])
            await self._send([one.value for one in pending if one.value is not None])
            texts = {text for one in pending for text in one.descriptions}
            if 0 < len(texts) <= _MOST_IN_ONE_RUN and len({*(await self._load()).model.prompts.values()}) == 1:
                await self._embed(texts.union((await self.store.locate(beside)).missing), Prompt.DOCUMENT)
            await self._embed_pending([one for one in pending if one.value is not None])
            self._replaced = {one.word: one.value for one in pending}

    async def terms(self, values: Collection[str], context: str, batch: Batch) -> dict[str, Term]:
        if batch.is_vector:
            return await self._given_terms(values)
        listed = [*values]
        units = await self.units(listed)
        found = zip(listed, units, strict=True)
        return {value: Term(value, [value_key(value)], "", unit) for value, unit in found if unit.any()}

    async def units(self, values: Sequence[str]) -> Floats:
        located = await self.supply(values, is_sent=False)
        mirror = self.store.snapshot(await self._width()).mirror
        if len(values) <= _MOST_ON_THE_LOOP:
            return located.units(values, mirror)
        return await asyncio.to_thread(located.units, values, mirror)

    async def search_set(self, batch: Batch) -> SearchSet:
        if batch.digest is None:
            return SearchSet((whole := await self.own_values()).mirror.everything, snapshot=whole)
        await self.store.open(1)
        snapshot = self.store.snapshot(await self._width())
        is_as_mirrored = self.store.has_mirror and not snapshot.changed and self.store.state["pending"] == []
        key = snapshot.mirror.token, self._context, batch.digest
        if not (is_as_mirrored and (search_set := cached_sets.get(key))):
            located = await self.supply([*batch.members], is_sent=False)
            index = await asyncio.to_thread(lambda: located.selected(snapshot.mirror).indexed())
            search_set = SearchSet(index, snapshot=snapshot)
            if is_as_mirrored:
                cache_set(key, search_set)
        return search_set

    async def own_values(self) -> MirrorSnapshot:
        if self._replaced is None:
            raise NotAccelerated("the role may not read every row of its context's columns")
        if not self.store.state["seen"]["signatures"]:
            raise NotAccelerated("its context has no columns")
        if self._whole is None:
            replaced = {word: None if value is None else self._own[value] for word, value in self._replaced.items()}
            self._whole = await self.store.current_mirror(replaced)
        return self._whole

    async def _pending_among(self, values: Collection[str]) -> dict[str, _Pending]:
        """By value. Each is given only the first time."""
        if not self.store.is_usable or (pending := self.store.state["pending"]) == []:
            return {}
        by_key = {value_key(value): value for value in values if value not in self._examined}
        self._examined.update(values)
        if pending is None and by_key:
            pending = await self.store.pending_among(by_key)
        return {by_key[one.word]: one for one in self._read(pending if by_key else []) if one.word in by_key}

    def _read(self, pending: Sequence[Any] | None) -> list[_Pending]:
        if pending is not None:
            return [_Pending(*row) for row in pending]
        done, due, fault = self.store.state["progress"] or (0, 0, None)
        message = f'context "{self._context}" has more than {plans.MOST_PENDING_ROWS:,} rows that are not embedded yet'
        message += f", as {fault}" if fault else f" ({done:,} of {due:,} are done)" * (done < due)
        raise StatementError("55000", message, "Try again later. weproxy embed waits until all are embedded.")

    async def _embed_pending(self, pending: Sequence[_Pending]) -> None:
        described = await self._embed({text for one in pending for text in one.descriptions}, Prompt.DOCUMENT)
        for one in pending:
            parts = [part for part in (one.total, *map(described.get, one.descriptions)) if part is not None]
            total: Floats = np.array(parts, np.float32).sum(axis=0)
            length = float(np.linalg.norm(total))
            self._own[one.value or ""] = np.asarray(total / np.float32(length)) if has_direction(length) else None

    async def _send(self, values: Collection[str]) -> None:
        self._sent.update(values)
        if self._sent and len(self._sent) > (most := plans.MOST_SUPPLIED_NUMBERS // await self._width()):
            message = f'the statement has more than {most:,} texts that context "{self._context}" has not stored'
            raise StatementError("54000", message, "List their column in the context's rule, or split the statement.")

    async def _embed(self, texts: Collection[str], prompt: Prompt) -> Vectors:
        return await model_runs.embed(await self._load(), texts, prompt, self._execution) if texts else {}

    async def _load(self) -> LoadedModel:
        recorded = (revision := self.store.state["revision"]) and Revision.read(*revision)
        return await model_runs.load(self._model, recorded, self._models, self._execution)

    async def _width(self) -> int:
        return self.store.state["width"] or len((await self._load()).revision.sample)

    async def _given_terms(self, vectors: Collection[str]) -> dict[str, Term]:
        await self.store.open(1)
        found, width = {text: np.array(orjson.loads(text), np.float32) for text in vectors}, await self._width()
        if any(len(vector) != width for vector in found.values()):
            raise NotAccelerated("a vector is not as wide as the model's")
        return {
            text: Term(text, [], "", one) for text, one in found.items() if has_direction(float(np.linalg.norm(one)))
        }
