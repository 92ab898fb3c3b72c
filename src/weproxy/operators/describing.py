"""Ask a client's connection what a query's names mean, and what decides about its hints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import orjson

from weproxy.errors import NotAccelerated, Scope
from weproxy.operators.backend import Backend, Request
from weproxy.planner.tuning import Tuning
from weproxy.sql.catalog import Catalog, Names, read_catalog
from weproxy.sql.query import ParsedQuery

SERIALIZABLE = "the transaction is SERIALIZABLE"

_DESCRIBE = """
    SELECT weproxy.describe(names), weproxy.session_state(), weproxy.resolution(names), pg_catalog.pg_backend_pid()
    FROM CAST(weproxy.decoded($1) AS pg_catalog.jsonb) names
"""
_SECONDS_IN = {"": 0.001, "ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400}

_names_with_views: WeakKeyDictionary[ParsedQuery, Names] = WeakKeyDictionary()


@dataclass(frozen=True)
class ContextState:
    space: int
    min_similarity: float | None
    has_min_certainty: bool
    steps: Sequence[str]  # of matching
    language: str
    has_lexicon: bool
    model: str | None
    store: int | None  # its space
    tuning: Tuning


@dataclass(frozen=True)
class SessionState:
    takes_hints: bool
    isolation: str
    enable_indexscan: str  # turning it off is pgvector's way to ask for exact rows
    index_settings: str  # see weproxy.index_settings
    timeout: float  # statement_timeout, in seconds
    role: str
    rules: str
    contexts: Mapping[str, ContextState]
    derived: Sequence[tuple[int, int, Sequence[int]]]  # the rows of weproxy.derived_spaces

    def require_hints(self) -> None:
        if not self.takes_hints:
            reason = SERIALIZABLE if self.isolation == "serializable" else "weproxy.accelerate is off"
            raise NotAccelerated(reason, Scope.SESSION)

    def spaces_of(self, contexts: Sequence[str]) -> Sequence[int]:
        """The space in which to read each, as `weproxy.spaces_of` has it."""
        if not self.contexts.keys() >= set(contexts):
            raise NotAccelerated("it names a context that does not exist")
        homes = [self.contexts[name].space for name in contexts]
        if len(models := {self.contexts[name].model for name in contexts}) == 1 and None not in models:
            return homes
        frames = {space: frame for space, frame, _ in self.derived}
        if len({frames.get(home, home) for home in homes}) == 1:
            return homes
        readings = [
            {frames.get(home, home): home}
            | {frame: space for space, frame, sources in self.derived if sources == [home]}
            for home in homes
        ]
        if not (common := set(readings[0]).intersection(*readings)):
            raise NotAccelerated("the spaces of its contexts are not aligned")
        return [by_frame[min(common)] for by_frame in readings]


@dataclass(frozen=True)
class Description:
    names: Names  # the query's, and those in its views
    catalog: Catalog
    session: SessionState
    resolution: str  # see weproxy.resolution
    backend_pid: bytes


async def describe(query: ParsedQuery, backend: Backend, searchers: frozenset[str] = frozenset()) -> Description:
    """The definitions of those among the `searchers` are read too."""
    names = _names_with_views.get(query, query.names).with_searchers(searchers)
    while True:
        found = await describe_names(names, backend)
        if (more := (names | found.catalog.names_in_definitions).with_searchers(searchers)) == names:
            return found
        names = _names_with_views[query] = more


async def describe_names(names: Names, backend: Backend) -> Description:
    (row,) = await backend.fetch(Request.of(_DESCRIBE, orjson.dumps(names.as_json)))
    catalog, session, resolution, pid = (value or b"" for value in row)
    return Description(names, read_catalog(catalog), _read_session_state(session), resolution.decode(), pid)


def _read_context(space: int, floor: float | None, is_wary: bool | None, *more: Any) -> ContextState:
    """A recall of 1 is the default, which must not overrule a pinned plan."""
    steps, language, has_lexicon, model, store, recall, *pinned = more
    tuning = Tuning(recall if recall < 1 else None, *pinned)
    return ContextState(space, floor, bool(is_wary), steps, language, has_lexicon, model, store, tuning)


@lru_cache(maxsize=256)
def _read_session_state(reply: bytes) -> SessionState:
    found = orjson.loads(reply)
    found["contexts"] = {name: _read_context(*row) for name, row in (found["contexts"] or {}).items()}
    found["derived"] = found["derived"] or ()
    unit = found["timeout"].lstrip("0123456789")
    found["timeout"] = int(found["timeout"].removesuffix(unit)) * _SECONDS_IN[unit]
    return SessionState(**found)
