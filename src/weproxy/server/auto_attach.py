"""Attach the tables that applications make at run time, and follow attached ones that were renamed."""

import asyncio
import time
from collections.abc import Callable
from functools import partial

import psycopg
import structlog

from weproxy.errors import UserError
from weproxy.postgres.pool import Pool, Purpose
from weproxy.postgres.upstream import connect
from weproxy.schema import attaching
from weproxy.server.background import in_background
from weproxy.server.configuration import Configuration

_PAUSE_SECONDS, _RETRY_SECONDS = 2.0, 60.0
# It differs when a table with a vector column comes, goes, is renamed or gets an index, as its key may come later.
_STAMP = """
    SELECT sum(hashtext(concat(c.oid, relname, relnamespace, relowner, attname,
                               ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = c.oid ORDER BY 1))))
    FROM pg_type t
    JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_type'::regclass, t.oid, 'pg_class'::regclass)
    JOIN pg_attribute ON (attrelid, attnum) = (objid, objsubid) JOIN pg_class c ON c.oid = attrelid
    WHERE typname IN ('vector', 'halfvec') AND relkind IN ('r', 'p') AND relpersistence = 'p'
"""

log = structlog.get_logger(__name__)


class AutoAttacher:
    def __init__(self, pool: Pool, configuration: Callable[[], Configuration]) -> None:
        self._pool, self._configuration = pool, configuration
        self._refusals: dict[str, str] = {}  # by column, so that each is logged once

    async def keep_attaching(self, awake: asyncio.Event) -> None:
        seen, retries_at = None, 0.0
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            await awake.wait()
            if not self._configuration().settings.auto_attach:
                continue
            try:
                async with self._pool.transaction(Purpose.READ) as transaction:
                    stamp = await transaction.value(_STAMP), self._configuration().settings.auto_attach
                if stamp != seen or (self._refusals and time.monotonic() > retries_at):
                    async with self._pool.reserve_slot():
                        await in_background(partial(self._attach_all, self._configuration()))
                    seen, retries_at = stamp, time.monotonic() + _RETRY_SECONDS
            except (psycopg.Error, UserError):  # the poll reports a server that cannot be reached
                continue

    def _attach_all(self, configuration: Configuration) -> None:
        refusals, patterns = {}, configuration.settings.auto_attach
        with connect(configuration.database.own_conninfo) as connection:
            for column in attaching.due_columns(connection, patterns):
                try:
                    log.info(
                        "attached", column=attaching.attach(connection, column, cache=configuration.settings.cache).name
                    )
                except (UserError, psycopg.Error) as refusal:
                    refusals[column] = str(refusal).strip()
                    if self._refusals.get(column) != refusals[column]:
                        log.warning("cannot attach a column", column=column, reason=refusals[column])
        self._refusals = refusals
