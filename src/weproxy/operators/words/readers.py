"""What gives one execution its vectors: a reader for each space of words and each context with a model."""

import asyncio
from collections.abc import Collection, Sequence
from itertools import islice

import orjson

from weproxy.errors import NotAccelerated, StatementError
from weproxy.index.arrays import slices
from weproxy.kernels.jit import Floats
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.backend import Request
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.words.answers import SearchSet
from weproxy.operators.words.arguments import Batch
from weproxy.operators.words.model_terms import ModelTerms
from weproxy.operators.words.store import Located, Store, Vectors
from weproxy.operators.words.terms import Terms
from weproxy.planner.plans import MOST_PENDING_ROWS
from weproxy.postgres.vectors import decode_vectors

Reader = Terms | ModelTerms

_SLICE_VALUES = 1024
_ALWAYS_SENT = 64  # texts
_WORTH_A_STORE = 100  # values of a set; Postgres matches fewer as quickly


class Readers:
    def __init__(self, session: SessionState, execution: ExecutionContext, mirrors: Mirrors, terms_type: type[Terms]):
        self.words: dict[int, Terms] = {}  # by space
        self.models: dict[str, ModelTerms] = {}  # by context
        self.stores: dict[str, Store] = {}  # the same
        self.is_whole = True  # every text that needs a model has been found
        self.is_strict = False  # a text that comes later is an error
        self._lacks_vectors = False  # the hint has answers in place of some
        self._session, self._execution, self._mirrors, self._terms_type = session, execution, mirrors, terms_type

    @property
    def snapshots(self) -> list[MirrorSnapshot]:
        """Those that the statement must check."""
        return [terms.snapshot for terms in self.words.values() if terms.snapshot]

    @property
    def supplied(self) -> dict[str, object]:
        """The part of a hint that 02_models.sql reads."""
        supplied = {context: reader.supplied for context, reader in self.models.items()}
        answered = {"is_answered": True} if self.is_whole and self._lacks_vectors else {}
        is_whole = self.is_whole and not self._lacks_vectors
        return {"supplied": supplied, "is_whole": is_whole, "is_strict": self.is_strict, **answered}

    async def supply(
        self, contexts: Sequence[str], texts: Sequence[Collection[str]], queries: int, has_answers: bool = False
    ) -> None:
        """Embed the texts of each context that has a model. A hint that `has_answers` can do without their vectors."""
        for context, some in zip(contexts, texts, strict=False):
            if reader := self.with_model(context):
                is_sent = not has_answers or len(some) <= _ALWAYS_SENT
                await reader.supply(some, queries, is_sent)
                self._lacks_vectors |= not is_sent and reader.has_unsent

    def of(self, contexts: Sequence[str], queries: int) -> list[Reader]:
        spaces = self._session.spaces_of(contexts)
        return [
            self.with_model(name) or self._of_words(space, queries)
            for name, space in zip(contexts, spaces, strict=True)
        ]

    def with_model(self, context: str) -> ModelTerms | None:
        rule = self._session.contexts.get(context)
        if context not in self.models and rule and rule.model and (store := self.store(context)):
            self.models[context] = ModelTerms(context, rule.model, store, self._mirrors.models, self._execution)
        return self.models.get(context)

    def store(self, context: str) -> Store | None:
        if context not in self.stores and (space := self._session.contexts[context].store):
            self.stores[context] = Store(space, self._session.rules, self._execution, self._mirrors)
        return self.stores.get(context)

    async def usable_store(self, contexts: Sequence[str], queries: int) -> Store:
        """That of the last context."""
        if not (self._is_stored(contexts) and (store := self.store(contexts[-1]))):
            raise NotAccelerated("the values are stored for another context or space")
        await store.open(queries)
        if not store.is_usable:
            raise NotAccelerated("the role may not read all that they came from, or they are being stored anew")
        if store.state["keys"] is None:
            raise NotAccelerated(f"more than {MOST_PENDING_ROWS:,} rows are not stored yet")
        return store

    async def own_values(self, context: str) -> MirrorSnapshot:
        reader = self.models.get(context)
        return await (reader.own_values() if reader else self.stores[context].current_mirror({}))

    async def search_set(self, reader: Reader, batch: Batch, needs_entries: bool) -> SearchSet:
        """A large set of a context with word vectors comes from its store, as far as that has the members."""
        is_large = len([*islice(batch.members, _WORTH_A_STORE)]) == _WORTH_A_STORE
        if isinstance(reader, ModelTerms) or needs_entries or not is_large or not self._is_stored(batch.contexts):
            return await reader.search_set(batch)

        async def from_store() -> SearchSet | None:
            store = self.store(context := batch.contexts[-1])
            assert store
            await store.open(1)
            if not store.has_mirror:
                return None
            located, _ = await self._locate([*batch.members], context, self._home(context))
            snapshot = store.snapshot(0)
            return SearchSet(
                await asyncio.to_thread(lambda: located.selected(snapshot.mirror).indexed()), snapshot=snapshot
            )

        return await reader.search_set(batch, from_store)

    async def units(self, values: Sequence[str], contexts: Sequence[str], position: int) -> Floats:
        """With a zero row for each value that has no vector. It needs no hints, and no mirror."""
        try:
            context, space = contexts[position], self._session.spaces_of(contexts)[position]
        except NotAccelerated:  # Postgres says what is wrong with the contexts
            names = orjson.dumps(contexts)
            query = (
                "SELECT weproxy.spaces_of(ARRAY(SELECT pg_catalog.json_array_elements_text(weproxy.decoded($1)::json)))"
            )
            await self._execution.fetch(Request.of(query, names))
            raise
        if reader := self.with_model(context):
            return await reader.units(values)
        located, store = await self._locate(values, context, space)
        width = next((len(vector) for vector in located.loose.values() if vector is not None), 1)
        mirror = store.snapshot(width).mirror if store else Mirror.empty(space, width)
        return await asyncio.to_thread(located.units, values, mirror)

    def _of_words(self, space: int, queries: int) -> Terms:
        if space not in self.words:
            self.words[space] = self._terms_type(self._mirrors.follower(space), self._execution, self._session, queries)
        return self.words[space]

    def _home(self, context: str) -> int:
        return self._session.contexts[context].space

    def _is_stored(self, contexts: Sequence[str]) -> bool:
        """A store has its values in the frame of its context's own space."""
        is_at_home = self._session.spaces_of(contexts)[-1] == self._home(contexts[-1])
        return is_at_home and self._session.contexts[contexts[-1]].store is not None

    async def _locate(self, values: Collection[str], context: str, space: int) -> tuple[Located, Store | None]:
        store = self.store(context) if space == self._home(context) else None
        if store:
            await store.open(1)
        located = await store.locate(values) if store else Located({}, {}, [*values])
        return Located(
            located.mirrored, located.loose | await self._matched(located.missing, context, space), []
        ), store

    async def _matched(self, values: Sequence[str], context: str, space: int) -> Vectors:
        found = Vectors()
        for some in slices(len(values), _SLICE_VALUES):
            message = orjson.dumps({"space": space, "context": context, "kind": "queries", "values": values[some]})
            ((answer, sent),) = await self._execution.fetch(
                Request.of("SELECT * FROM weproxy.match_values($1)", message)
            )
            if "error" in (reply := orjson.loads(answer or b"")):
                raise StatementError(reply["code"], reply["error"], "")
            vectors = decode_vectors(sent or b"", int.from_bytes((sent or b"\0\1")[:2]))
            found |= zip((value for value, *_ in reply["terms"] or ()), vectors, strict=True)
        return found
