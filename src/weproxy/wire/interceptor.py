"""Pick out the client messages that have word operations, and hold the client while each is seen through."""

import asyncio
import re
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace

from weproxy.engine.backend import Request
from weproxy.engine.errand import Errand
from weproxy.errors import StatementError
from weproxy.rewrite.functions import may_call
from weproxy.rewrite.statement import Use
from weproxy.wire import messages
from weproxy.wire.exchange import Aborted, Exchange, encode
from weproxy.wire.framing import HEAD
from weproxy.wire.messages import FLUSH, HEADER, STATEMENT, SYNC, Bind, Parse, ProtocolError, Reader
from weproxy.wire.reading import LONGEST_READ, Reading
from weproxy.wire.reports import may_ask_for_report
from weproxy.wire.rewriter import Hint, Prepared, Rewriter
from weproxy.wire.script import run_script
from weproxy.wire.session import Filter
from weproxy.wire.shown import Commit, Shown

Work = Coroutine[None, None, None]

_QUERY, _PARSE, _BIND, _EXECUTE, _CLOSE = b"QPBEC"
_NAMES_A_STATEMENT = re.compile(rb"execute|deallocate")
_CHANGES_PREPARED = (Use.PREPARE, Use.DEALLOCATE)
_OVERLAP = 64  # of the slices in which a long text is tested; more than any name


class Interceptor(Filter):
    def __init__(self, exchange: Exchange, rewriter: Rewriter, spawn: Callable[[Work], None]) -> None:
        """`spawn` runs the work for a held message, and then releases the session."""
        self.errand: Errand | None = None  # under way
        self._exchange, self._session, self._rewriter, self._spawn = exchange, exchange.session, rewriter, spawn
        self._prepared = rewriter.prepared
        self._just_parsed: Prepared | None = None
        self._portals: dict[bytes, tuple[Prepared, Hint]] = {}  # those of ours that await their first Execute

    def takes(self, tag: int, data: bytes) -> bool:
        """Sees every message, so it must be quick for those that are none of ours."""
        just_parsed, self._just_parsed = self._just_parsed, None
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, data)
            if len(data) > HEAD or self._may_concern_us(data):
                return self._hold(self._query(data) if tag == _QUERY else self._parse(data, Parse.read(data)), tag)
        elif tag == _BIND and (self._prepared or self._portals):
            if prepared := self._bound_by(data):
                return self._hold(self._bind(data, prepared, is_fresh=prepared is just_parsed), tag)
        elif tag == _EXECUTE and self._portals and (portal := self._portals.pop(Reader(data).string(), None)):
            return self._execute(data, *portal)
        elif tag == _CLOSE:
            named = self._prepared if data[HEADER : HEADER + 1] == STATEMENT else self._portals
            named.pop(data[HEADER + 1 : -1], None)
        return False

    def ignores(self, data: bytes) -> bool:
        return not self._prepared and not self._portals and not self._may_concern_us(data)

    def needs_whole(self, tag: int, head: bytes) -> bool:
        if tag in (_QUERY, _PARSE):
            self._forget_replaced(tag, head)
            return int.from_bytes(head[1:HEADER]) <= LONGEST_READ
        return tag == _BIND and self._bound_by(head) is not None

    def forget_statements(self) -> None:
        self._rewriter.forget_named()

    def _forget_replaced(self, tag: int, data: bytes) -> None:
        if self._prepared and (tag == _QUERY or data[HEADER : HEADER + 1] == b"\0"):  # both replace the unnamed one
            self._prepared.pop(b"", None)

    def _bound_by(self, bind: bytes) -> Prepared | None:
        reader = Reader(bind)
        self._portals.pop(reader.string(), None)
        return self._prepared.get(reader.string())

    def _may_concern_us(self, data: bytes) -> bool:
        lower = data.lower()
        return may_call(lower) or may_ask_for_report(lower) or bool(self._prepared and _NAMES_A_STATEMENT.search(lower))

    def _hold(self, work: Work, tag: int) -> bool:
        self._session.hold()
        self.errand = self._rewriter.start_errand()
        self._spawn(self._see_through(work, tag, self.errand))
        return True

    async def _see_through(self, work: Work, tag: int, errand: Errand) -> None:
        try:
            if not await self._attempt(work) and tag == _QUERY:
                self._session.send(SYNC)  # its ReadyForQuery stands in for the Query's
        finally:
            errand.limit(0)
            self.errand = None

    async def _attempt(self, work: Work) -> bool:
        """False if the client has got an error of ours, after which Postgres waits for a Sync."""
        try:
            await work
        except Aborted as aborted:
            return not aborted.is_ours
        except StatementError as error:
            return await self._attempt(self._fail(error.sqlstate, error.message, error.hint))
        except ProtocolError:
            raise
        except Exception as fault:
            self._rewriter.statistics.note_bug("failed to rewrite a statement", fault)
            return await self._attempt(self._fail("XX000", "weproxy failed on this statement", "Its log says why."))
        return True

    async def _fail(self, *code_message_and_hint: str) -> None:
        await self._exchange.fetch(
            Request.of("SELECT weproxy.fail($1, $2, $3)", *map(str.encode, code_message_and_hint))
        )

    async def _read(self, sql: bytes) -> list[Reading]:
        for start in range(0, len(sql), HEAD):
            if self._may_concern_us(sql[start : start + HEAD + _OVERLAP]):
                return await self._rewriter.read(sql)
            await asyncio.sleep(0)  # other clients get their turn
        return []

    async def _query(self, data: bytes) -> None:
        sql = data[HEADER:-1]
        readings = await self._read(sql) if data.find(0, HEADER) == len(data) - 1 else []
        if len(readings) == 1:
            await self._run_alone(readings[0], data)
        elif any(map(self._rewriter.concerns_us, readings)):
            await run_script(self._exchange, data, sql.decode(self._codec), readings, self._run_in_script)
        else:
            self._session.send(data)

    async def _run_alone(self, reading: Reading, data: bytes) -> None:
        prepared = await self._rewriter.bind(reading)
        hint = await self._rewriter.hint(prepared)
        shown = self._shown(prepared, hint)
        if not self._rewriter.concerns_us(reading):
            return self._session.send(data, shown)
        shown.hides_ready, shown.commit = True, Commit()
        if hint.delivery:
            self._exchange.start(*encode(hint.delivery))
        self._exchange.send_and_commit(self._as_query(prepared), shown, shown.commit)
        if prepared.statement.use in _CHANGES_PREPARED:
            await self._complete(prepared, shown)
        return None

    async def _run_in_script(self, reading: Reading, hidden_codes: Sequence[bytes]) -> bool:
        is_done = False

        async def run() -> None:
            nonlocal is_done
            self._rewriter.errand.check()
            self._rewriter.errand.started = time.monotonic()
            prepared = await self._rewriter.bind(reading)
            hint = await self._rewriter.hint(prepared)
            if hint.delivery:
                await self._exchange.fetch(hint.delivery)
            shown = self._shown(prepared, hint)
            shown.hides_ready, shown.hidden_codes = True, hidden_codes
            self._session.send(self._as_query(prepared), shown)
            is_done = await self._complete(prepared, shown)

        if not await self._attempt(run()):
            await self._exchange.settle(SYNC)
        return is_done

    async def _parse(self, data: bytes, parse: Parse) -> None:
        readings = await self._read(parse.sql)
        is_ours = len(readings) == 1 and (readings[0].obstacle or self._rewriter.concerns_us(readings[0]))
        if not is_ours:
            self._prepared.pop(parse.name, None)
            return self._session.send(data, self._shown(Prepared(readings[0], None)) if len(readings) == 1 else None)
        prepared = await self._rewriter.bind(readings[0], parse.types)
        if prepared.bound and not self._session.is_in_pipeline:
            # Postgres takes our queries for the start of a pipeline, and would hold a later Query uncommitted in it.
            await self._exchange.settle(SYNC)
        self._session.send(bytes(replace(parse, sql=prepared.spliced.text.encode(self._codec))), self._shown(prepared))
        prepared.types = (await self._exchange.run(messages.describe(STATEMENT, parse.name))).types
        self._just_parsed = self._prepared[parse.name] = prepared
        return None

    async def _bind(self, data: bytes, prepared: Prepared, is_fresh: bool) -> None:
        """Postgres plans a statement at Bind, so this is the last moment for a hint."""
        bind = Bind.read(data)
        if prepared.types is None:
            prepared.types = (await self._exchange.run(messages.describe(STATEMENT, bind.statement))).types
        if is_fresh and prepared.bound:
            self._rewriter.errand.limit(prepared.bound.standing.timeout)
        hint = await self._rewriter.hint(
            prepared, bind.parameters(prepared.types), None if is_fresh else bind.statement
        )
        if hint.delivery:
            self._exchange.start(*encode(hint.delivery))
        self._session.send(data, self._shown(prepared))
        self._portals[bind.portal] = prepared, hint

    def _execute(self, data: bytes, prepared: Prepared, hint: Hint) -> bool:
        async def complete() -> None:
            self._session.send(FLUSH)
            await self._complete(prepared, shown)

        self._session.send(data, shown := self._shown(prepared, hint))
        return prepared.statement.use not in _CHANGES_PREPARED or self._hold(complete(), _EXECUTE)

    async def _complete(self, prepared: Prepared, shown: Shown) -> bool:
        self._exchange.flush()
        if is_done := await shown.done:
            self._rewriter.note_success(prepared)
        return is_done

    def _shown(self, prepared: Prepared, hint: Hint | None = None) -> Shown:
        lines = [line for function, plan in hint.plans for line in plan.describe(function)] if hint else []
        shown = Shown(prepared.statement, prepared.spliced, self._codec, lines)
        if hint and (tally := hint.tally):
            shown.done.add_done_callback(lambda done: tally.finish(not done.cancelled() and done.result()))
        return shown

    def _as_query(self, prepared: Prepared) -> bytes:
        return messages.query(prepared.spliced.text.encode(self._codec))

    @property
    def _codec(self) -> str:
        return self._rewriter.codec
