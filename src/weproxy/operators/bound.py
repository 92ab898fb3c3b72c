"""Bind a statement, asking the client's connection what its names mean."""

import asyncio
import zlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations
from weakref import WeakKeyDictionary

import orjson

from weproxy.errors import StatementError
from weproxy.operators.backend import Backend, Request
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.searches import Sighting
from weproxy.operators.probing import NoHint
from weproxy.operators.words.binding import Binding, Examined, bind, is_bound
from weproxy.planner.tuning import Tuning
from weproxy.sql.calls import Call
from weproxy.sql.catalog import Catalog, Names, read_catalog
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement, Use

# A cursor reads its hint at its first FETCH, so statements should not share a slot. But each slot that a session
# has used stays defined, so there must not be many.
_SLOTS = 100
_MOST_TRIALS = 64
_DOES_NOT_FIT = frozenset({b"42883", b"42725", b"22P02"})  # no such function, several, a constant of another type
_DESCRIBE = """
    SELECT *, pg_catalog.convert_to(current_user, 'UTF8'), pg_catalog.current_setting('statement_timeout')
    FROM weproxy.describe($1)
"""
_SECONDS_IN = {b"": 0.001, b"ms": 0.001, b"s": 1, b"min": 60, b"h": 3600, b"d": 86_400}

_names_with_views: WeakKeyDictionary[Examined | Sighting, Names] = WeakKeyDictionary()


@dataclass(frozen=True)
class Context:
    space: int
    min_similarity: float | None
    has_min_certainty: bool
    is_exact_first: bool  # so a word of the space stands for itself, unless the lexicon has it
    tuning: Tuning


@dataclass(frozen=True)
class SessionState:
    """What decides about hints on a connection."""

    takes_hints: bool
    isolation: str
    rules: str
    contexts: Mapping[str, Context]
    derived: Sequence[tuple[int, int, Sequence[int]]]  # the rows of weproxy.derived_spaces
    role: str
    timeout: float  # statement_timeout, in seconds

    def require_hints(self) -> None:
        if not self.takes_hints:
            is_serializable = self.isolation == "serializable"
            raise NoHint("the transaction is SERIALIZABLE" if is_serializable else "weproxy.accelerate is off")

    def spaces_of(self, contexts: Sequence[str]) -> Sequence[int]:
        """The space in which to read each, as `weproxy.spaces_of` has it."""
        if not self.contexts.keys() >= set(contexts):
            raise NoHint("it names a context that does not exist")
        homes = [self.contexts[name].space for name in contexts]
        frames = {space: frame for space, frame, _ in self.derived}
        if len({frames.get(home, home) for home in homes}) == 1:
            return homes
        readings = [
            {frames.get(home, home): home}
            | {frame: space for space, frame, sources in self.derived if sources == [home]}
            for home in homes
        ]
        if not (common := set(readings[0]).intersection(*readings)):
            raise NoHint("the spaces of its contexts are not aligned")
        return [by_frame[min(common)] for by_frame in readings]


@dataclass(frozen=True)
class Bound:
    statement: Statement
    query: Examined
    catalog: Catalog
    session_state: SessionState
    binding: Binding
    spliced: Spliced
    slot: int | None
    take_over: frozenset[str]
    shown: str  # for EXPLAIN VERBOSE: the query without its means of taking hints


async def bind_statement(
    statement: Statement,
    query: Examined,
    execution: ExecutionContext,
    types: Sequence[str],
    take_over: frozenset[str],
    earlier: Bound | None = None,
) -> Bound:
    """`types` are those declared for the parameters. `earlier` is what a prepared statement was bound to before."""
    catalog, session_state = await describe_through_views(query, execution)
    execution.limit(
        session_state.timeout
    )  # only now, as the describing query may have queued behind the client's earlier ones
    if earlier and earlier.catalog is catalog and earlier.take_over == take_over:
        return earlier if earlier.session_state is session_state else replace(earlier, session_state=session_state)
    names = [token.text for token in statement.tokens if token.name]
    slot = None if statement.use is Use.STORE else zlib.crc32(" ".join(names).encode()) % _SLOTS
    theirs = await _users_own_calls(statement, query, catalog, execution, types, take_over)
    binding = await _bind(query, catalog, theirs, slot)
    shown = ""
    if statement.explain and statement.explain.verbose:
        shown = (await _bind(query, catalog, theirs, None)).edits.on_text(statement.bare_query()).text
    return Bound(
        statement, query, catalog, session_state, binding, binding.edits.on_text(statement), slot, take_over, shown
    )


async def any_volatile(functions: Collection[str], backend: Backend) -> bool:
    return bool(functions and (await _describe(Names(frozenset(), frozenset(functions)), backend))[0].volatile)


async def _bind(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> Binding:
    """In a thread, so that other clients do not wait, unless it is cached."""
    arguments = query, catalog, theirs, slot
    return bind(*arguments) if is_bound(*arguments) else await asyncio.to_thread(bind, *arguments)


async def _describe(names: Names, backend: Backend) -> tuple[Catalog, SessionState]:
    (row,) = await backend.fetch(Request.of(_DESCRIBE, names.request))
    catalog, session, role, timeout = (value or b"" for value in row)
    return read_catalog(catalog), _read_session_state(session, role, timeout)


@lru_cache(maxsize=256)
def _read_session_state(session: bytes, role: bytes, timeout: bytes) -> SessionState:
    unit, found = timeout.lstrip(b"0123456789"), orjson.loads(session)
    found["contexts"] = {  # a recall of 1 is the default, which must not overrule a pinned plan
        name: Context(space, floor, bool(is_wary), is_exact_first, Tuning(recall if recall < 1 else None, *pinned))
        for name, (space, floor, is_wary, is_exact_first, recall, *pinned) in (found["contexts"] or {}).items()
    }
    found["derived"] = found["derived"] or ()
    return SessionState(**found, role=role.decode(), timeout=int(timeout.removesuffix(unit)) * _SECONDS_IN[unit])


async def describe_through_views(query: Examined | Sighting, backend: Backend) -> tuple[Catalog, SessionState]:
    names = _names_with_views.get(query, query.names)
    while True:
        catalog, session_state = await _describe(names, backend)
        if (more := names | catalog.names_in_views) == names:
            return catalog, session_state
        names = _names_with_views[query] = more


async def _users_own_calls(
    statement: Statement,
    query: Examined,
    catalog: Catalog,
    backend: Backend,
    types: Sequence[str],
    take_over: frozenset[str],
) -> frozenset[Call]:
    """The calls that fit a function of the user's. Only Postgres knows the arguments' types, so it gets to try:
    first with every contested call left as written, then with fewer and fewer.
    """
    contested = [
        call
        for call in query.calls
        if not call.is_qualified and call.name in catalog.visible and call.name not in take_over
    ]
    choices = (frozenset(some) for size in range(len(contested), 0, -1) for some in combinations(contested, size))
    for trial, theirs in enumerate(choices):
        if trial == _MOST_TRIALS:
            message = f"cannot tell which calls of {contested[0].name} mean the database's own function"
            raise StatementError("42725", message, "Put the schema before each of them.")
        try:
            text = (await _bind(query, catalog, theirs, None)).edits.on_text(statement.bare_query()).text
        except StatementError:
            continue
        sql = "SELECT weproxy.analysis_fault($1, $2)"
        ((fault,),) = await backend.fetch(Request.of(sql, text.encode(), orjson.dumps(types)))
        if fault not in _DOES_NOT_FIT:
            return theirs
    return frozenset()
