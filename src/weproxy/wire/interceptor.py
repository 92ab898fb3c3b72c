"""Pick out the client messages that have word operations, and hold the client while each is seen through."""

import logging
import re
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial

from weproxy.engine.backend import Request
from weproxy.engine.bound import Bound
from weproxy.errors import StatementError
from weproxy.index.crew import Crew, SearchCancelled
from weproxy.rewrite.functions import may_call
from weproxy.rewrite.splice import Spliced
from weproxy.rewrite.statement import Statement, Use
from weproxy.wire import messages
from weproxy.wire.exchange import Aborted, Exchange, encode
from weproxy.wire.messages import FLUSH, HEADER, STATEMENT, SYNC, Bind, Parse, Reader
from weproxy.wire.rewriter import Hint, Prepared, Reading, Rewriter
from weproxy.wire.script import run_script
from weproxy.wire.shown import Commit, Shown

Work = Coroutine[None, None, None]

_QUERY, _PARSE, _BIND, _EXECUTE, _CLOSE = b"QPBEC"
_NAMES_A_STATEMENT = re.compile(rb"(?i)execute|deallocate")
_CHANGES_PREPARED = (Use.PREPARE, Use.DEALLOCATE)

log = logging.getLogger(__name__)


class Interceptor:
    def __init__(self, exchange: Exchange, rewriter: Rewriter, spawn: Callable[[Work], None]) -> None:
        """`spawn` runs the work for a held message, and then releases the session."""
        self._exchange, self._session, self._rewriter, self._spawn = exchange, exchange.session, rewriter, spawn
        self._prepared = rewriter.prepared
        self._just_parsed: Prepared | None = None
        self._portals: dict[bytes, Callable[[bytes], Work]] = {}  # those whose Execute needs more than relaying

    def holds(self, tag: int, data: bytes) -> bool:
        """Sees every message, so it must be quick for those that are none of ours."""
        just_parsed, self._just_parsed = self._just_parsed, None
        work = None
        if tag in (_QUERY, _PARSE):
            if self._prepared:  # a Query, too, replaces the unnamed statement
                self._prepared.pop(Reader(data).string() if tag == _PARSE else b"", None)
            if may_call(data) or (self._prepared and _NAMES_A_STATEMENT.search(data)):
                work = self._query(data) if tag == _QUERY else self._parse(data, Parse.read(data))
        elif tag == _BIND and (self._prepared or self._portals):
            reader = Reader(data)
            self._portals.pop(reader.string(), None)
            if prepared := self._prepared.get(reader.string()):
                work = self._bind(data, Bind.read(data), prepared, is_fresh=prepared is just_parsed)
        elif tag == _EXECUTE and self._portals and (execute := self._portals.pop(Reader(data).string(), None)):
            work = execute(data)
        elif tag == _CLOSE and data[HEADER : HEADER + 1] == STATEMENT:
            self._prepared.pop(data[HEADER + 1 : -1], None)
        if work:
            self._rewriter.crew = Crew(self._rewriter.crew.threads)
            self._spawn(self._see_through(work, tag))
        return work is not None

    async def _see_through(self, work: Work, tag: int) -> None:
        if not await self._attempt(work) and tag == _QUERY:
            self._session.send(SYNC)  # its ReadyForQuery stands in for the Query's

    async def _attempt(self, work: Work) -> bool:
        """False if the client has got an error of ours, after which Postgres waits for a Sync."""
        try:
            await work
        except Aborted as aborted:
            return not aborted.is_ours
        except StatementError as error:
            return await self._attempt(self._fail(error.sqlstate, error.message, error.hint))
        except SearchCancelled:
            return await self._attempt(self._fail("57014", "canceling statement due to user request", ""))
        except Exception:
            log.exception("failed to rewrite a statement")
            return await self._attempt(self._fail("XX000", "weproxy failed on this statement", "Its log says why."))
        return True

    async def _fail(self, *code_message_and_hint: str) -> None:
        await self._exchange.fetch(
            Request.of("SELECT weproxy.fail($1, $2, $3)", *map(str.encode, code_message_and_hint))
        )

    async def _query(self, data: bytes) -> None:
        sql = data[HEADER:-1]
        readings = await self._rewriter.read(sql)
        if len(readings) == 1:
            await self._run(readings[0])
        elif any(map(self._rewriter.concerns_us, readings)):
            await run_script(self._exchange, data, sql.decode(self._codec), readings, self._run_in_script)
        else:
            self._session.send(data)

    async def _run(self, reading: Reading, hidden_codes: Sequence[bytes] = (), is_in_script: bool = False) -> Shown:
        """Send one statement as a Query."""
        statement, is_ours = reading.statement, self._rewriter.concerns_us(reading)
        bound = await self._rewriter.bind(reading)
        hint = await self._rewriter.hint(statement, bound)
        spliced = _spliced(statement, bound)
        shown = Shown(statement, spliced, self._codec, hint.plan, hidden_codes, hides_ready=is_in_script or is_ours)
        delivery = self._exchange.start(*encode(hint.delivery)) if hint.delivery else None
        query = messages.query(spliced.text.encode(self._codec))
        if is_ours and not is_in_script:
            shown.commit = Commit()
            self._exchange.send_and_commit(query, shown, shown.commit)
        else:
            self._session.send(query, shown)
        self._exchange.flush()
        if delivery and is_in_script:  # if it fails, Postgres ignores the Query and waits for a Sync
            await delivery.succeeded()
        if (is_in_script or statement.use in _CHANGES_PREPARED) and await shown.done:
            self._rewriter.note_success(statement, bound)
        return shown

    async def _run_in_script(self, reading: Reading, hidden_codes: Sequence[bytes]) -> bool:
        is_done = False

        async def run() -> None:
            nonlocal is_done
            is_done = await (await self._run(reading, hidden_codes, is_in_script=True)).done

        if not await self._attempt(run()):
            await self._exchange.settle(SYNC)
        return is_done

    async def _parse(self, data: bytes, parse: Parse) -> None:
        readings = await self._rewriter.read(parse.sql)
        if len(readings) != 1:
            return self._session.send(data)
        statement = readings[0].statement
        bound = await self._rewriter.bind(readings[0], parse.types)
        spliced = _spliced(statement, bound)
        if bound and not self._session.is_in_pipeline:
            # Postgres takes our queries for the start of a pipeline, and would hold a later Query uncommitted in it.
            self._exchange.start(SYNC)
        sent = bytes(replace(parse, sql=spliced.text.encode(self._codec))) if bound else data
        self._session.send(sent, Shown(statement, spliced, self._codec))
        if self._rewriter.concerns_us(readings[0]):
            types = (await self._exchange.run(messages.describe(STATEMENT, parse.name))).types
            self._just_parsed = self._prepared[parse.name] = Prepared(statement, bound, types)
        return None

    async def _bind(self, data: bytes, bind: Bind, prepared: Prepared, is_fresh: bool) -> None:
        """Postgres plans a statement at Bind, so this is the last moment for a hint."""
        if prepared.types is None:
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
        statement, arguments = prepared.statement, bind.parameters(prepared.types)
        if is_fresh:
            hint = await self._rewriter.hint(statement, prepared.bound, arguments)
        else:
            hint = await self._rewriter.hint_again(bind.statement, prepared, arguments)
        if hint.delivery:
            self._exchange.start(*encode(hint.delivery))
        self._session.send(data)
        if statement.explain or statement.use not in (Use.RUN, Use.EXECUTE):
            self._portals[bind.portal] = partial(self._execute, statement, prepared.bound, hint)

    async def _execute(self, statement: Statement, bound: Bound | None, hint: Hint, data: bytes) -> None:
        shown = Shown(statement, _spliced(statement, bound), self._codec, hint.plan)
        self._session.send(data, shown)
        if statement.use in _CHANGES_PREPARED:
            self._session.send(FLUSH)
            self._exchange.flush()
            if await shown.done:
                self._rewriter.note_success(statement, bound)

    @property
    def _codec(self) -> str:
        return self._rewriter.codec


def _spliced(statement: Statement, bound: Bound | None) -> Spliced:
    return bound.spliced if bound else Spliced.unchanged(statement)
