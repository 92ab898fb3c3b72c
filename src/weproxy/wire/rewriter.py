"""One session's use of the engine: read, bind and hint its statements, and remember the prepared ones."""

import asyncio
import codecs
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from weproxy.engine.backend import Request
from weproxy.engine.bound import Bound, any_volatile, bind_statement
from weproxy.engine.hints import Hinter
from weproxy.engine.probing import Arguments
from weproxy.index.crew import Crew, SearchCancelled
from weproxy.planner.plans import left_to_postgres
from weproxy.rewrite.binding import Examined, examine
from weproxy.rewrite.functions import FUNCTIONS
from weproxy.rewrite.lexer import Unterminated, called_names, quoted, tokenize
from weproxy.rewrite.shape import shape_of
from weproxy.rewrite.statement import Statement, Use, read_statements
from weproxy.store.follower import Mirrors
from weproxy.wire import messages
from weproxy.wire.exchange import Aborted, Exchange, command, trial
from weproxy.wire.messages import STATEMENT, Parse

_LONGEST_READ = 16 << 20  # bytes of SQL; a longer text is forwarded as it is
_LONGEST_ON_THE_LOOP = 4096  # a longer one is read in a thread, so that other clients do not wait
_PYTHON_CODECS = {"SQL_ASCII": "utf-8", "KOI8R": "koi8-r", "KOI8U": "koi8-u", "SJIS": "cp932", "EUC_CN": "gb2312"}
_IS_STILL_PREPARED = """
    SELECT EXISTS (SELECT FROM pg_catalog.pg_prepared_statements
                   WHERE name = weproxy.decoded($1) AND statement = weproxy.decoded($2))
"""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Reading:
    statement: Statement
    query: Examined | None  # None unless it seems to have word operations


@dataclass
class Prepared:
    """A prepared statement that has word operations, or names one that has."""

    statement: Statement
    bound: Bound | None
    types: Sequence[int] | None = None  # of its parameters, as Postgres settled them
    is_from_sql: bool = False


@dataclass(frozen=True)
class Hint:
    delivery: Request | None = None
    plan: Sequence[str] = ()


class Rewriter:
    def __init__(self, exchange: Exchange, mirrors: Mirrors, threads: Callable[[], int]) -> None:
        self.prepared: dict[bytes, Prepared] = {}
        self.crew = Crew(threads)
        self._exchange, self._mirrors = exchange, mirrors

    @property
    def codec(self) -> str:
        return _codec(self._exchange.session.settings.get(b"client_encoding", b"UTF8"))

    async def read(self, sql: bytes) -> list[Reading]:
        """Empty if the text is none of our business, or if it is for Postgres to say what is wrong with it."""
        if not self._mirrors.is_installed:
            await self._mirrors.discover()
        if not self._mirrors.is_installed or len(sql) > _LONGEST_READ:
            return []
        backslash_escapes = self._exchange.session.settings.get(b"standard_conforming_strings") == b"off"
        if len(sql) > _LONGEST_ON_THE_LOOP:
            return await asyncio.to_thread(_read, sql, self.codec, backslash_escapes)
        return _read(sql, self.codec, backslash_escapes)

    def concerns_us(self, reading: Reading) -> bool:
        return reading.query is not None or self._key(reading.statement) in self.prepared

    async def bind(self, reading: Reading, declared: Sequence[int] = ()) -> Bound | None:
        statement, query = reading.statement, reading.query
        if query is None:
            return None
        types = statement.arguments if statement.use is Use.PREPARE else [str(oid) for oid in declared]
        return await bind_statement(statement, query, self._exchange, types)

    async def rebind(self, name: bytes, prepared: Prepared) -> None:
        """Prepare a statement anew if rules, tables or the search path have changed its meaning."""
        if (old := prepared.bound) is None:
            return
        types = old.statement.arguments or [str(oid) for oid in prepared.types or ()]
        new = await bind_statement(old.statement, old.query, self._exchange, types, earlier=old)
        if new.spliced.text != old.spliced.text:
            label, sql = name.decode(self.codec), new.spliced.text.encode(self.codec)
            check = Request.of(_IS_STILL_PREPARED, label.encode(), old.spliced.text.encode())
            if name and await self._exchange.fetch(check) != [[b"\1"]]:
                return
            if prepared.is_from_sql:
                await self._exchange.run(*command(f"DEALLOCATE {quoted(label)}".encode(self.codec)), *command(sql))
            else:
                parse = Parse(name, sql, prepared.types or ())
                # A trial first, so that the old statement stays if the new one has an error.
                await self._exchange.run(*trial(parse), messages.close(STATEMENT, name), bytes(parse))
        prepared.bound = new

    async def hint_again(self, name: bytes, prepared: Prepared, arguments: Arguments) -> Hint:
        """Rebind and hint. If no probe will run, the old binding can do no harm, so both share a round trip."""
        old = prepared.bound
        if old and all(call.probes and call.probes.constants for call in old.binding.calls):
            rebinding = asyncio.ensure_future(self.rebind(name, prepared))
            try:
                hint = await self.hint(prepared.statement, old, arguments)
            finally:
                await rebinding
            if prepared.bound and (prepared.bound.binding, prepared.bound.standing) == (old.binding, old.standing):
                return hint
        else:
            await self.rebind(name, prepared)
        return await self.hint(prepared.statement, prepared.bound, arguments)

    async def hint(self, statement: Statement, bound: Bound | None, arguments: Arguments = ()) -> Hint:
        is_executed = statement.explain is None or statement.explain.analyze
        if statement.use is Use.EXECUTE and (prepared := self.prepared.get(key := self._key(statement))):
            await self.rebind(key, prepared)
            bound, arguments = prepared.bound, await self._values(statement, prepared)
        elif statement.use is not Use.RUN:
            calls = bound.binding.calls if bound else ()
            return Hint(plan=[left_to_postgres("a view stores it").describe(call.function.name) for call in calls])
        if bound is None:
            return Hint()
        hinter = Hinter(bound, arguments, self._exchange, self._mirrors, self.crew)
        try:
            delivery = await hinter.run(is_executed)
        except (Aborted, SearchCancelled):
            self.crew.cancelled.set()  # a search may still be running
            raise
        except Exception:
            log.exception("failed to work out a hint, so Postgres does without")
            return Hint()
        if self.crew.cancelled.is_set():
            raise SearchCancelled
        return Hint(delivery, hinter.report())

    def note_success(self, statement: Statement, bound: Bound | None) -> None:
        if statement.use is Use.PREPARE and bound:
            self.prepared[self._key(statement)] = Prepared(replace(statement, use=Use.RUN), bound, is_from_sql=True)
        elif statement.use in (Use.PREPARE, Use.DEALLOCATE):
            self.prepared.pop(self._key(statement), None)

    def forget_named(self) -> None:
        for name in [name for name in self.prepared if name]:
            del self.prepared[name]

    async def _values(self, execute: Statement, prepared: Prepared) -> list[str]:
        """EXECUTE's arguments as SQL, cast to their declared types. Empty if a probe must not evaluate them."""
        if await any_volatile(called_names(tokenize(" ".join(execute.arguments))), self._exchange):
            return []
        casts = [f"::{name}" for name in prepared.statement.arguments] + [""] * len(execute.arguments)
        return [f"({value}){cast}" for value, cast in zip(execute.arguments, casts, strict=False)]

    def _key(self, statement: Statement) -> bytes:
        return b"\0" if statement.name is None else statement.name.encode(self.codec)  # no name has a NUL


def _read(sql: bytes, codec: str, backslash_escapes: bool) -> list[Reading]:
    try:
        statements = read_statements(sql.decode(codec), backslash_escapes)
    except (UnicodeDecodeError, Unterminated):
        return []
    return [Reading(statement, _examined(statement)) for statement in statements]


def _examined(statement: Statement) -> Examined | None:
    query = examine(shape_of(statement.query)) if called_names(statement.query) & FUNCTIONS.keys() else None
    is_bound_already = query and statement.use is Use.STORE and all(call.is_qualified for call in query.calls)
    return None if is_bound_already else query


@lru_cache
def _codec(encoding: bytes) -> str:
    name = encoding.decode()
    try:
        return codecs.lookup(_PYTHON_CODECS.get(name, name.replace("WIN", "cp"))).name
    except LookupError:
        return "ascii"
