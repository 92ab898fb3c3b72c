"""The vectors of one execution's values in one space, and the index of each set that it searches."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, Literal

import orjson
from cachetools import LRUCache

from weproxy.errors import NotAccelerated
from weproxy.index.keyed import NARROWED_PER_CODE_BYTE
from weproxy.kernels.jit import Floats
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Selection
from weproxy.operators.backend import Request
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.snapshot import Inspection, MirrorSnapshot
from weproxy.operators.words.answers import SearchSet, Term
from weproxy.operators.words.arguments import Batch
from weproxy.operators.words.guessing import Guess, guess_term
from weproxy.planner import plans
from weproxy.postgres.vectors import decode_vectors

_SLICE_VALUES = 1024
_TERMS_PER_TURN = 128  # of the event loop, which other clients need too
_MOST_FETCHED = 256
_MOST_GUESSES = 8  # Postgres checks each by itself
_CACHED_SET_BYTES, _CACHED_TERMS = 256 << 20, 10_000
_MOST_COUNTED = 100_000  # members of a set

MatchKind = Literal["queries", "vectors", "members", "set"]
Found = tuple[str, Sequence[str], str | None, Floats | None]  # value, entries, fingerprint, vector


def _size(search_set: SearchSet) -> int:
    indexes = [part.exact for part in search_set.index.parts]
    codes = (1 + NARROWED_PER_CODE_BYTE) * sum(index.coded.codes.nbytes for index in indexes)
    own_vectors = sum(index.coded.units.nbytes for index in indexes if not index.is_subset)
    return 1000 + 100 * len(search_set.index) + 200 * len(search_set.entries) + codes + own_vectors


# Both go by the mirror's version, the rules' version and the context.
cached_sets: LRUCache[Hashable, SearchSet] = LRUCache(_CACHED_SET_BYTES, _size)
_terms: LRUCache[Hashable, Term | None] = LRUCache(_CACHED_TERMS)


def cache_set(key: Hashable, search_set: SearchSet) -> None:
    if _size(search_set) <= cached_sets.maxsize:
        cached_sets[key] = search_set


class Terms:
    """Asks Postgres, which is the authority on matching."""

    def __init__(self, follower: SpaceFollower, execution: ExecutionContext, session: SessionState, queries: int):
        self.snapshot: MirrorSnapshot | None = None  # once it has asked
        self.guesses: list[Guess] = []
        self._follower, self._execution, self._session, self._queries = follower, execution, session, queries
        self._set_size: int | None = None
        self._last_set: dict[Hashable, SearchSet] = {}
        self._inspection = Inspection(follower, execution)

    async def terms(self, values: Collection[str], context: str, batch: Batch) -> dict[str, Term]:
        """Fetching vectors costs most of the time, so a large batch takes those of single entries from the mirror.

        Such terms have no fingerprint, and lose their hint if a word like theirs changes before the statement runs.
        """
        is_large = self.snapshot is not None and len(values) > _MOST_FETCHED and not self.snapshot.changed
        kind: MatchKind = "vectors" if batch.is_vector else "members" if is_large else "queries"
        self._set_size = sum(1 for _ in islice(batch.members, _MOST_COUNTED)) if batch.digest else None
        terms = {}
        async for snapshot, some, _, found in self._match(values, context, kind):
            for count, (value, entries, fingerprint, vector) in enumerate(found, 1):
                if (vector := snapshot.mirror.vector(entries[0]) if vector is None else vector) is not None:
                    terms[value] = Term(value, entries, fingerprint or "", vector)
                if count % _TERMS_PER_TURN == 0:
                    await asyncio.sleep(0)
            if kind == "queries" and not snapshot.changed and len(values) <= _MOST_GUESSES:
                _terms.update({self._key(snapshot, context, value): terms.get(value) for value in some})
        return terms

    async def search_set(
        self, batch: Batch, from_store: Callable[[], Awaitable[SearchSet | None]] | None = None
    ) -> SearchSet:
        if self.snapshot is None:  # the queries were read in another space
            await self.terms([""], batch.contexts[-1], replace(batch, is_vector=False))
        assert self.snapshot
        if batch.digest is None:
            return SearchSet(self.snapshot.mirror.everything, snapshot=self.snapshot)
        key = self._key(self.snapshot, batch.contexts[-1], batch.digest), from_store is None
        if not (search_set := self._last_set.get(key) or cached_sets.get(key)):
            stored = await from_store() if from_store else None
            search_set = stored or await self._index(Selection(self.snapshot.mirror), batch.members, batch.contexts[-1])
            self._last_set = {key: search_set}
            if not self.snapshot.changed:  # else it is one transaction's own view
                cache_set(key, search_set)
        return replace(search_set, snapshot=search_set.snapshot or self.snapshot)

    def _seconds_without_waiting(self, rows: int, width: int, changed: int | None) -> float:
        """Postgres matches each member of a set. The proxy caches that only from a current mirror."""
        if self._set_size is not None:
            return plans.seconds_in_sql(self._queries, self._set_size if changed is None else changed, self._set_size)
        return plans.seconds_in_sql(self._queries, rows if changed is None else changed, 0)

    def _key(self, snapshot: MirrorSnapshot, context: str, value: str) -> Hashable:
        return snapshot.mirror.token, self._session.rules, context, value

    async def _index(self, selection: Selection, members: Iterable[str], context: str) -> SearchSet:
        made_of = dict[str, Sequence[str]]()
        async for _, some, reply, found in self._match(members, context, "set"):
            for value, entries, _, vector in found:
                made_of[value] = tuple(entries)
                selection.add(value, entries[0] if vector is None else vector)
            others = {*(value for value, *_ in found), *(reply["unmatched"] or ())}
            selection.add_keys([value for value in some if value not in others] if others else some)
        return SearchSet(await asyncio.to_thread(selection.indexed), made_of)

    async def _match(
        self, values: Iterable[str], context: str, kind: MatchKind
    ) -> AsyncIterator[tuple[MirrorSnapshot, Sequence[str], dict[str, Any], list[Found]]]:
        """In slices, so that none takes much memory, or holds up other clients for long."""
        remaining = iter(values)
        while some := list(islice(remaining, _SLICE_VALUES)):
            message = orjson.dumps({"space": self._follower.space, "context": context, "kind": kind, "values": some})
            request = Request.of("SELECT * FROM weproxy.match_values($1)", message)
            self.snapshot, (answer, sent) = await self._inspection.take(self._seconds_without_waiting, request)
            if "error" in (reply := orjson.loads(answer or b"")):
                raise NotAccelerated("its values could not be matched ahead", detail=reply["error"])
            if reply["rules"] != self._session.rules:  # what it found would be cached for roles with other rights
                raise NotAccelerated("the rules or the role's rights changed meanwhile")
            vectors = iter(decode_vectors(sent or b"", self.snapshot.mirror.base.width))
            found = [
                (value, entries, mark, next(vectors) if mark else None) for value, entries, mark in reply["terms"] or ()
            ]
            yield self.snapshot, some, reply, found


class PresumedTerms(Terms):
    """Asks nothing. It has a term from the mirror, from an earlier answer, or by a guess that Postgres then checks."""

    async def terms(self, values: Collection[str], context: str, batch: Batch) -> dict[str, Term]:
        snapshot = self.snapshot = self.snapshot or MirrorSnapshot.presumed(self._follower)
        rule, terms = self._session.contexts[context], dict[str, Term]()
        is_itself = rule.steps[:1] == ["exact"] and not rule.has_lexicon
        for value in values:
            if is_itself and (vector := snapshot.mirror.vector(value)) is not None:
                term: Term | None = Term(value, [value], "", vector)
            elif (key := self._key(snapshot, context, value)) in _terms:
                term = _terms[key]
            elif len(self.guesses) < _MOST_GUESSES:
                term = guess_term(value, rule, snapshot.mirror)
                self.guesses.append(Guess(context, value, term))
            else:
                raise NotAccelerated("too many of its values need matching")
            terms |= {value: term} if term else {}
        return terms

    async def _index(self, selection: Selection, members: Iterable[str], context: str) -> SearchSet:
        raise NotAccelerated("its set is new")
