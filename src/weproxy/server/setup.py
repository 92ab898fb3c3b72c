"""Bring the schema up to date and apply the rule files, as soon as Postgres is up."""

import asyncio
from collections.abc import Callable
from functools import partial

import psycopg
import structlog
from psycopg.errors import LockNotAvailable

from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.errors import Refusal, UserError
from weproxy.postgres.pool import Pool
from weproxy.postgres.upstream import connect
from weproxy.schema import installation
from weproxy.schema.locks import StillLocked
from weproxy.server.background import in_background
from weproxy.server.configuration import Configuration

_RETRY_SECONDS = 1.0
_PING_SECONDS, _SET_UP_SECONDS = 0.5, 3.0  # how long a client waits for each

log = structlog.get_logger(__name__)


def set_up(configuration: Configuration) -> None:
    folder = configuration.settings.rules
    rules = read_rules(folder) if folder else None
    _update_schema(configuration)
    if rules is not None:
        with connect(configuration.database.own_conninfo) as connection, connection.transaction():
            connection.execute("SET LOCAL lock_timeout = '10s'")
            losses = apply_rules(connection, rules).losses
        for loss in losses:
            log.warning("applying the rules took something away", lost=loss)


async def reinstall(pool: Pool, configuration: Configuration) -> None:
    async with pool.reserve_slot():
        await in_background(partial(_update_schema, configuration))


def _update_schema(configuration: Configuration) -> None:
    with connect(configuration.database.own_conninfo) as connection:
        if installation.installed_version(connection):
            installation.install(connection)


class InitialSetup:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._is_done = self._is_down = False
        self._attempt: asyncio.Future[None] | None = None

    async def retry_until_done(self, configuration: Callable[[], Configuration]) -> None:
        """Only a server that is down, or a lock, is waited for. A wrong password or a bad rule is an error."""
        while not self._is_done:
            await asyncio.shield(self._current_attempt(configuration()))
            await asyncio.sleep(0 if self._is_done else _RETRY_SECONDS)

    async def hold_client(self, configuration: Configuration) -> None:
        """No client is served under old rules just because it found Postgres up first.

        While the database is down, clients go ahead: either their server is another, or they will find that out.
        """
        if not self._is_done:
            attempt = self._current_attempt(configuration)
            await asyncio.wait([attempt], timeout=_PING_SECONDS)
            if not self._is_down:
                await asyncio.wait([attempt], timeout=_SET_UP_SECONDS)
            if not self._is_done and not self._is_down:
                raise Refusal("57P03", "weproxy is starting up")

    def _current_attempt(self, configuration: Configuration) -> "asyncio.Future[None]":
        if self._attempt is None or self._attempt.done():
            self._attempt = asyncio.create_task(self._try_in_background(configuration))
        return self._attempt

    async def _try_in_background(self, configuration: Configuration) -> None:
        async with self._pool.reserve_slot():
            await in_background(partial(self._try, configuration))

    def _try(self, configuration: Configuration) -> None:
        was_down, self._is_down = self._is_down, configuration.database.is_down()
        if self._is_down and was_down:
            return
        try:
            set_up(configuration)
        except (UserError, psycopg.OperationalError) as fault:
            if not (
                self._is_down or isinstance(fault, LockNotAvailable | StillLocked) or configuration.database.is_down()
            ):
                raise
            log.warning("waiting for Postgres", reason=str(fault).strip())
        else:
            self._is_done = True
