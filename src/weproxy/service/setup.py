"""Bring the schema up to date and apply the rule files, as soon as Postgres is up."""

import asyncio
from collections.abc import Callable

import psycopg
import structlog

from weproxy.context.rules import apply_rules, read_rules
from weproxy.errors import UserError
from weproxy.service.configuration import Configuration
from weproxy.store import schema
from weproxy.store.upstream import connect

_RETRY_SECONDS = 1.0

log = structlog.get_logger(__name__)


def set_up(configuration: Configuration) -> None:
    folder = configuration.settings.rules
    rules = read_rules(folder) if folder else None
    with connect(configuration.database.own_conninfo) as connection:
        if schema.installed_version(connection):
            schema.install(connection)
        if rules is not None:
            apply_rules(connection, rules)


class FirstSetUp:
    def __init__(self) -> None:
        self._is_done = False
        self._attempt: asyncio.Future[None] | None = None
        self._has_warned = False

    async def insist(self, configuration: Callable[[], Configuration]) -> None:
        """Only a server that is down is waited for. A wrong password or a bad rule is an error."""
        while not await self.attempt(configuration()):
            await asyncio.sleep(_RETRY_SECONDS)

    async def attempt(self, configuration: Configuration) -> bool:
        """Each client asks for one, so that none is served under old rules just because it found Postgres up first."""
        if not self._is_done:
            if self._attempt is None or self._attempt.done():
                self._attempt = asyncio.ensure_future(asyncio.to_thread(self._try, configuration))
            await asyncio.shield(self._attempt)
        return self._is_done

    def _try(self, configuration: Configuration) -> None:
        if configuration.database.is_down():
            if not self._has_warned:
                log.warning("waiting for Postgres", reason=_complaint(configuration))
            self._has_warned = True
            return
        try:
            set_up(configuration)
        except (UserError, psycopg.OperationalError):
            if configuration.database.is_down():
                return
            raise
        self._is_done = True


def _complaint(configuration: Configuration) -> str:
    try:
        connect(configuration.database.own_conninfo).close()
    except UserError as error:
        return str(error)
    return "it is starting"
