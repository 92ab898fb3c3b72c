"""One statement's view of a space: its values' vectors, and how that view differs from the mirror."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Collection, Iterable, Sequence
from itertools import islice
from typing import Any, Literal, cast

import orjson
from cachetools import LRUCache

from weproxy.index.keyed import NARROWED_PER_CODE_BYTE
from weproxy.kernels.jit import Floats
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror, Selection
from weproxy.operators.backend import Request
from weproxy.operators.bound import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.probing import Batch, NoHint
from weproxy.operators.words.answers import SearchSet, Term
from weproxy.planner import plans
from weproxy.postgres.vectors import decode_vectors

_SLICE_VALUES = 1024
_TERMS_PER_TURN = 128  # of the event loop, which other clients need too
_MOST_FETCHED = 256
_CATCH_UP_SECONDS = 5  # past that, the proxy's own connection is probably dead
_RECOVERY_SECONDS = 0.1
_CACHED_SET_BYTES = 256 << 20

Kind = Literal["queries", "vectors", "members", "set"]
Found = tuple[str, Sequence[str], str | None, Floats | None]  # value, entries, fingerprint, vector


def _size(search_set: SearchSet) -> int:
    indexes = [index for index, _ in search_set.index.parts]
    codes = (1 + NARROWED_PER_CODE_BYTE) * sum(index.coded.codes.nbytes for index in indexes)
    own_vectors = sum(index.coded.units.nbytes for index in indexes if not index.is_subset)
    return 1000 + 100 * len(search_set.index) + 200 * len(search_set.entries) + codes + own_vectors


_sets: LRUCache[tuple[object, ...], SearchSet] = LRUCache(_CACHED_SET_BYTES, _size)


class Survey:
    def __init__(
        self,
        space: int,
        follower: SpaceFollower,
        execution: ExecutionContext,
        session_state: SessionState,
        questions: int,
    ) -> None:
        self.suspects: set[str] = set()  # words on which the mirror and the statement may disagree
        self._space, self.follower, self._execution = space, follower, execution
        self._session_state, self._questions = session_state, questions
        self._mirror: Mirror | None = None
        self._token = ""  # of the mirror's newest version that the transaction sees
        self._is_presuming = False
        self._current_in: str | None = None  # see weproxy.current_view
        self._last_set: dict[tuple[object, ...], SearchSet] = {}

    @property
    def mirror(self) -> Mirror:
        assert self._mirror, "a survey starts with terms()"
        return self._mirror

    def guard(self) -> dict[str, Any] | None:
        """What `weproxy.hint` checks."""
        if self._mirror is None:
            return None
        return {"current_in": self._current_in, **self._mirror.described(plans.MOST_CHANGED_ROWS, self._token)}

    def is_sound(self) -> bool:
        return self._mirror is None or self._mirror.base.is_intact()

    def presume(self, terms: Collection[tuple[str, str]]) -> Awaitable[bool] | None:
        """Take these (context, value) pairs for words of a current mirror, where that is likely. The search can then
        start at once, but nothing may come of it unless the result, which Postgres works on meanwhile, is true.
        """
        follower, session_state = self.follower, self._session_state
        if session_state.role not in follower.roles_in_step or (mirror := follower.mirror) is None:
            return None
        if not all(
            session_state.contexts[name].is_exact_first and mirror.vector(value) is not None for name, value in terms
        ):
            return None
        self._mirror, self._token, self._is_presuming = mirror, mirror.token, True
        return asyncio.ensure_future(self._confirm(terms))

    async def _confirm(self, terms: Collection[tuple[str, str]]) -> bool:
        message = orjson.dumps({**(self.guard() or {}), "terms": [*terms]})
        ((view,),) = await self._execution.fetch(Request.of("SELECT weproxy.confirm($1)", message))
        if view is None:
            self.follower.roles_in_step.discard(self._session_state.role)
            return False
        self._current_in = view.decode() or None
        return True

    async def terms(self, values: Collection[str], context: str, are_vectors: bool) -> dict[str, Term]:
        """Fetching vectors costs most of the time, so a large batch takes those of single entries from the mirror.

        Such terms have no fingerprint, and lose their hint if a word like theirs changes before the statement runs.
        """
        if self._is_presuming:
            return {word: Term(word, [word], "", cast(Floats, self.mirror.vector(word))) for word in values}
        is_large = self._mirror is not None and len(values) > _MOST_FETCHED and not self.suspects
        kind: Kind = "vectors" if are_vectors else "members" if is_large else "queries"
        terms = {}
        async for _, _, found in self._resolve(values, context, kind):
            for count, (value, entries, fingerprint, vector) in enumerate(found, 1):
                if (vector := self.mirror.vector(entries[0]) if vector is None else vector) is not None:
                    terms[value] = Term(value, entries, fingerprint or "", vector)
                if count % _TERMS_PER_TURN == 0:
                    await asyncio.sleep(0)
        return terms

    async def search_set(self, batch: Batch) -> SearchSet:
        if batch.digest is None:
            return SearchSet(self.mirror.everything)
        if self._mirror is None:  # the queries were read in another space
            await self.terms([""], batch.contexts[-1], are_vectors=False)
        key = (self.mirror.token, self._session_state.rules, batch.contexts[-1], batch.digest)
        if search_set := self._last_set.get(key) or _sets.get(key):
            return search_set
        search_set = await self._index(batch.members, batch.contexts[-1])
        self._last_set = {key: search_set}
        if not self.suspects and _size(search_set) <= _sets.maxsize:  # else this is one transaction's private view
            _sets[key] = search_set
        return search_set

    async def _index(self, members: Iterable[str], context: str) -> SearchSet:
        selection, made_of = Selection(self.mirror), dict[str, Sequence[str]]()
        async for some, reply, found in self._resolve(members, context, "set"):
            if reply["rules"] != self._session_state.rules:  # the set would be cached for roles with other rights
                raise NoHint("the rules or the role's rights changed meanwhile")
            for value, entries, _, vector in found:
                made_of[value] = tuple(entries)
                selection.add(value, entries[0] if vector is None else vector)
            others = {*(value for value, *_ in found), *(reply["unmatched"] or ())}
            selection.add_keys([value for value in some if value not in others] if others else some)
        return SearchSet(await asyncio.to_thread(selection.indexed), made_of)

    async def _resolve(
        self, values: Iterable[str], context: str, kind: Kind
    ) -> AsyncIterator[tuple[Sequence[str], dict[str, Any], list[Found]]]:
        """In slices, so that none takes much memory, or holds up other clients for long."""
        remaining = iter(values)
        while some := list(islice(remaining, _SLICE_VALUES)):
            request = {"space": self._space, "context": context, "kind": kind, "values": some}
            reply, sent = await (self._ask(request, self._mirror) if self._mirror else self._choose_mirror(request))
            self._note_differences(reply)
            vectors = iter(decode_vectors(sent, self.mirror.base.width))
            terms = reply["terms"] or ()
            yield (
                some,
                reply,
                [(value, entries, mark, next(vectors) if mark else None) for value, entries, mark in terms],
            )

    async def _choose_mirror(self, request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
        """Ask with the mirror as it is, and again if that shows it to be behind and it can catch up."""
        follower, mirror = self.follower, self.follower.mirror
        reply, sent = await self._ask(request, mirror)
        if mirror and reply["unseen"] == [] and reply["token"] == mirror.token:
            follower.roles_in_step.add(self._session_state.role)
        else:
            await self._execution.wait(follower.catch_up(), _RECOVERY_SECONDS if follower.fault else _CATCH_UP_SECONDS)
            if plans.waits_for_mirror(self._questions, follower.estimated_rows):
                await self._execution.wait(follower.built())
            if follower.mirror is not mirror:
                reply, sent = await self._ask(request, mirror := follower.mirror)
        if mirror is None:
            raise NoHint(follower.fault or "the mirror of its space is being built")
        if reply["token"] is None:
            raise NoHint("the transaction's snapshot is older than the mirror of its space")
        self._mirror, self._token = mirror, reply["token"]
        self.suspects.update(mirror.changed_since(self._token))
        return reply, sent

    async def _ask(self, request: dict[str, Any], mirror: Mirror | None) -> tuple[dict[str, Any], bytes]:
        described = mirror and mirror.described(plans.MOST_CHANGED_ROWS, self._token)
        message = orjson.dumps({**request, "mirror": described})
        ((answer, vectors),) = await self._execution.fetch(Request.of("SELECT * FROM weproxy.survey($1)", message))
        reply = orjson.loads(answer or b"")
        if "error" in reply:
            raise NoHint("its values could not be matched ahead", reply["error"])
        if not reply["is_readable"]:
            raise NoHint("the role may not read every row of its space")
        return reply, vectors or b""

    def _note_differences(self, reply: dict[str, Any]) -> None:
        self.suspects.update(reply["unseen"] or ())
        if reply["unseen"] is None or len(self.suspects) > plans.MOST_CHANGED_ROWS:
            raise NoHint(f"the transaction and the mirror differ in more than {plans.MOST_CHANGED_ROWS:,} words")
