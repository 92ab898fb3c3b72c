"""Keep the stores up to date in the background."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial

import psycopg
import structlog

from weproxy.context import stores
from weproxy.context.embedding import DUE, fill_store
from weproxy.errors import UserError
from weproxy.index.threads import SearchCancelled, SearchThreads
from weproxy.models.registry import Models
from weproxy.postgres.pool import Pool, Purpose
from weproxy.postgres.upstream import connect
from weproxy.server.background import in_background
from weproxy.server.configuration import Configuration
from weproxy.server.poller import DatabasePoller

_POLL_SECONDS, _PAUSE_SECONDS, _LONGEST_BACK_OFF = 1.0, 0.05, 60.0
_CONNECTIONS_OF_A_PASS, _CONNECTIONS_KEPT = 3, 2
_WORTH_LOGGING = 5000  # rows of a pass
# It differs when a stored column's table is made anew, or its columns, triggers or keys change.
_STAMP = """
    SELECT pg_has_role(relowner, 'USAGE'), (
      SELECT sum(hashtext(concat(s.space, r.relation, column_name, s.context IN (SELECT name FROM weproxy.contexts),
                                 weproxy.column_names(r.relation),
                                 ARRAY(SELECT oid FROM pg_trigger WHERE tgrelid = r.relation ORDER BY 1),
                                 ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = r.relation ORDER BY 1))))
      FROM weproxy.stores s LEFT JOIN weproxy.ruled_columns r USING (context))
    FROM pg_class WHERE oid = 'weproxy.stores'::regclass
"""

log = structlog.get_logger(__name__)


class Embedder:
    def __init__(self, pool: Pool, poller: DatabasePoller, configuration: Callable[[], Configuration]) -> None:
        self._pool, self._poller, self._configuration = pool, poller, configuration
        self._models = Models(lambda: configuration().settings.models)
        self._threads = SearchThreads(self._thread_count)
        spare = configuration().settings.max_own_connections - _CONNECTIONS_KEPT
        self._slots = asyncio.Semaphore(max(spare // _CONNECTIONS_OF_A_PASS, 1))
        self._is_wanted = asyncio.Event()
        self._passes: dict[int, asyncio.Task[None]] = {}  # by space
        self._faults: dict[int, tuple[str, int]] = {}  # each with how often it has come in a row
        self._synced: object = None

    async def embed_soon(self) -> None:
        """A statement has found rows that a store lacks."""
        self._is_wanted.set()

    async def keep_embedding(self) -> None:
        try:
            while True:
                await self._poller.awake.wait()
                if (inventory := self._poller.inventory).has_stores and inventory.can_be_followed:
                    with suppress(psycopg.Error):  # the poll reports a server that cannot be reached
                        await self._start_passes()
                await asyncio.sleep(_PAUSE_SECONDS)
                with suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await self._is_wanted.wait()
                self._is_wanted.clear()
        finally:
            self._threads.cancelled.set()
            for task in self._passes.values():
                task.cancel()

    async def _start_passes(self) -> None:
        async with self._pool.transaction(Purpose.READ) as transaction:
            ((is_owner, stamp),) = await transaction.fetch(_STAMP)
            due = await transaction.fetch(DUE) if is_owner else []
        if stamp != self._synced and 0 not in self._passes:
            if is_owner:
                self._start(0, self._sync(stamp))
            else:
                log.warning("cannot embed values, as the proxy's role does not own the schema weproxy")
                self._synced = stamp
        for space, context in due:
            if space not in self._passes:
                self._start(space, self._fill(space, context))

    def _start(self, space: int, work: Coroutine[None, None, None]) -> None:
        self._passes[space] = asyncio.create_task(work)
        self._passes[space].add_done_callback(lambda _: self._passes.pop(space))

    async def _sync(self, stamp: object) -> None:
        try:
            async with self._pool.reserve_slot():
                await in_background(partial(_sync_stores, self._configuration()))
            self._synced = stamp
        except (UserError, psycopg.Error) as error:
            log.warning("cannot follow a change to a stored column", reason=str(error).strip())
            await asyncio.sleep(_LONGEST_BACK_OFF / 6)

    async def _fill(self, space: int, context: str) -> None:
        def note_progress(done: int, due: int) -> None:
            if done == due >= _WORTH_LOGGING:
                log.info("embedded a column's values", context=context, rows=due)

        try:
            async with self._slots:
                await fill_store(self._pool, space, self._models, self._threads, note_progress)
            self._faults.pop(space, None)
        except (SearchCancelled, psycopg.errors.LockNotAvailable):
            await asyncio.sleep(_POLL_SECONDS)
        except Exception as error:
            await self._back_off(space, context, error)

    async def _back_off(self, space: int, context: str, error: Exception) -> None:
        """Every role can read a store's fault, and Postgres's messages may quote a value."""
        is_plain = isinstance(error, UserError | psycopg.errors.ObjectNotInPrerequisiteState)
        fault = str(error).partition("\n")[0] if is_plain else "the proxy's log says why"
        last, count = self._faults.get(space, ("", 0))
        self._faults[space] = fault, count + 1
        if fault != last:
            is_bug = not isinstance(error, UserError | psycopg.Error | OSError)
            log.warning("cannot embed a context's values", context=context, reason=str(error).strip(), exc_info=is_bug)
        with suppress(psycopg.Error):
            async with self._pool.transaction(Purpose.UPKEEP) as transaction:
                query = "UPDATE weproxy.stores SET fault = $2 WHERE space = $1 AND fault IS DISTINCT FROM $2"
                await transaction.fetch(query, space, fault)
        settings, until = self._configuration().settings, time.monotonic() + min(2.0**count, _LONGEST_BACK_OFF)
        while time.monotonic() < until and self._configuration().settings is settings:
            await asyncio.sleep(_POLL_SECONDS / 4)

    def _thread_count(self) -> int:
        """Clients keep a core."""
        return max(self._configuration().settings.threads - (self._poller.idle_seconds < 2), 1)


def _sync_stores(configuration: Configuration) -> None:
    with connect(configuration.database.own_conninfo) as connection:
        with connection.transaction():
            connection.execute("SET LOCAL lock_timeout = '5s'; SET LOCAL statement_timeout = 0")
            connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
            stores.sync(connection)
        for note in stores.log_changes(connection):
            log.warning("a stored column has no log", reason=note)
