"""Where Postgres is, and the project's own connections to it."""

import random
import re
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from weproxy.errors import UserError
from weproxy.store.schema import Connection

AsyncConnection = psycopg.AsyncConnection[tuple[Any, ...]]

_OURS: dict[str, Any] = {"autocommit": True, "client_encoding": "UTF8", "fallback_application_name": "weproxy"}
_UNLESS_GIVEN = {"connect_timeout": "10", "keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
# It gives up on a lock, whose holder may be waiting for the proxy. Nothing is set for the session, as a pooler may
# hand that to someone else.
_LINK_SETTINGS = """
    SET LOCAL lock_timeout = '1s'; SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL row_security = off
"""


def connect(database: str) -> Connection:
    """A command's connection. `database` is a libpq URL or string; the PG* variables fill in the rest."""
    try:
        return psycopg.connect(**_parameters(database) | _OURS)
    except psycopg.Error as error:
        raise UserError(f"cannot connect to Postgres (see --database): {str(error).strip()}") from error


def _parameters(conninfo: str) -> dict[str, Any]:
    """libpq's own complaints would quote the text, or the part of a password that it took for a host or a port."""
    with suppress(psycopg.Error):
        parameters = conninfo_to_dict(conninfo)
        host, port = (str(parameters.get(key, "")) for key in ("host", "port"))
        if re.fullmatch(r"[\d, ]*", port) and not re.match(r"[^/@,]+@", host):
            return parameters
    raise UserError(
        "cannot read the database's address; write postgresql://USER:PASSWORD@HOST:PORT/NAME with special"
        " characters percent-encoded, or libpq's KEY=VALUE pairs"
    )


@dataclass(frozen=True)
class Host:
    name: str  # or the folder of a Unix socket
    address: str  # to connect to: the name, unless `hostaddr` is given
    port: int

    @property
    def socket_path(self) -> str | None:
        if not self.address.startswith(("/", "@")):
            return None
        return re.sub("^@", "\0", f"{self.address}/.s.PGSQL.{self.port}")


@dataclass(frozen=True)
class Upstream:
    """A connection string as libpq understands it, with the environment and any service file filled in."""

    conninfo: str = field(repr=False)
    options: Mapping[str, str] = field(repr=False)
    hosts: tuple[Host, ...]

    @classmethod
    def of(cls, database: str, changes: str = "") -> "Upstream":
        """What `changes` leaves out is as in `database`. The server need not be up."""
        given, changed = _parameters(database), _parameters(changes)
        if "host" in changed:
            given.pop("hostaddr", None)
        conninfo = make_conninfo(**given | changed)
        attempt = pq.PGconn.connect_start(conninfo.encode())
        options = {option.keyword.decode(): option.val.decode() for option in attempt.info if option.val}
        default_host, complaint, has_failed = (
            attempt.host.decode(),
            attempt.get_error_message(),
            attempt.status == pq.ConnStatus.BAD,
        )
        attempt.finish()
        if has_failed and pq.PGconn.ping(conninfo.encode()) == pq.Ping.NO_ATTEMPT:  # such as a misspelt sslmode
            raise UserError(f"cannot use the database's address: {complaint}")
        if not re.fullmatch(r"-?\d+", options.get("connect_timeout", "0")):
            raise UserError("connect_timeout in the database's address must be a whole number of seconds")
        names, addresses, ports = (options.get(key, "").split(",") for key in ("host", "hostaddr", "port"))
        count = max(len(names), len(addresses))
        names, addresses, ports = (some * count if len(some) == 1 else some for some in (names, addresses, ports))
        try:
            hosts = tuple(
                Host(name or address or default_host, address or name or default_host, int(port or 5432))
                for name, address, port in zip(names, addresses, ports, strict=True)
            )
        except ValueError:
            raise UserError("the database's address needs one numeric port, or one for each host") from None
        return cls(conninfo, options, hosts)

    @property
    def database(self) -> str:
        return self.options["dbname"]

    @property
    def own_conninfo(self) -> str:
        return make_conninfo(self.conninfo, **{k: v for k, v in _UNLESS_GIVEN.items() if k not in self.options})

    @property
    def connect_seconds(self) -> int | None:
        return max(int(self.options.get("connect_timeout", _UNLESS_GIVEN["connect_timeout"])), 0) or None

    def is_down(self) -> bool:
        """Whether no server takes logins there, as opposed to one that refuses ours. It blocks."""
        return pq.PGconn.ping(self.own_conninfo.encode()) in (pq.Ping.NO_RESPONSE, pq.Ping.REJECT)

    async def connect(self) -> AsyncConnection:
        return await psycopg.AsyncConnection.connect(
            self.own_conninfo, cursor_factory=psycopg.AsyncRawCursor, prepare_threshold=None, **_OURS
        )

    async def candidates(self) -> list[Host]:
        """The hosts to try for a client, in libpq's order."""
        if len(self.hosts) > 1 and self.options.get("target_session_attrs", "any") != "any":
            async with await self.connect() as connection:  # a client's login cannot be tried on several
                info = connection.info
                return [Host(info.host, info.hostaddr or info.host, info.port)]
        is_shuffled = self.options.get("load_balance_hosts") == "random"
        return random.sample(self.hosts, len(self.hosts)) if is_shuffled else list(self.hosts)


class Link:
    """One of the running proxy's own connections. It is opened again when it was lost, or the settings changed."""

    def __init__(self, upstream: Callable[[], Upstream]) -> None:
        self._upstream = upstream
        self._connection: AsyncConnection | None = None
        self._opened_to: Upstream | None = None

    async def _connected(self) -> AsyncConnection:
        if self._connection is None or self._connection.closed or self._opened_to != self._upstream():
            await self.aclose()
            self._opened_to = self._upstream()
            self._connection = await self._opened_to.connect()
        return self._connection

    @asynccontextmanager
    async def transaction(self, *, is_snapshot: bool = False) -> AsyncIterator[AsyncConnection]:
        connection = await self._connected()
        mode = "REPEATABLE READ READ ONLY" if is_snapshot else "READ COMMITTED READ WRITE"
        async with connection.transaction():
            await connection.execute(f"SET TRANSACTION ISOLATION LEVEL {mode}; {_LINK_SETTINGS}")
            yield connection

    async def aclose(self) -> None:
        if self._connection:
            await self._connection.close()


async def fetch_value(connection: AsyncConnection, query: str, *parameters: object) -> Any:
    ((value,),) = await (await connection.execute(query, parameters)).fetchall()
    return value
