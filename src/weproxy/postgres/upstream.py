"""Where Postgres is, and the project's own connections to it."""

import random
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg import pq
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from weproxy.errors import UserError

Connection = psycopg.Connection[tuple[Any, ...]]
AsyncConnection = psycopg.AsyncConnection[tuple[Any, ...]]

_OURS: dict[str, Any] = {"autocommit": True, "client_encoding": "UTF8", "fallback_application_name": "weproxy"}
_UNLESS_GIVEN = {"connect_timeout": "10", "keepalives_idle": "30", "keepalives_interval": "10", "keepalives_count": "3"}
# A role's or the database's limit is meant for applications. Postgres has it from version 17 on.
NO_TRANSACTION_TIMEOUT = """
    SELECT set_config('transaction_timeout', '0', {is_local}) WHERE current_setting('transaction_timeout', true) <> '0'
"""


def connect(database: str) -> Connection:
    """A command's connection. `database` is a libpq URL or string; the PG* variables fill in the rest."""
    try:
        connection = psycopg.connect(**_parameters(database) | _OURS)
        connection.execute(NO_TRANSACTION_TIMEOUT.format(is_local="false").encode())
    except psycopg.Error as error:
        raise UserError(f"cannot connect to Postgres (see --database): {str(error).strip()}") from error
    return connection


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

    @property
    def needs_host_search(self) -> bool:
        """Whether only a login tells which host will do. A client's own login cannot be tried on several."""
        return len(self.hosts) > 1 and self.options.get("target_session_attrs", "any") != "any"

    async def find_host(self) -> Host:
        async with await self.connect() as connection:
            info = connection.info
            return Host(info.host, info.hostaddr or info.host, info.port)

    def candidates(self) -> list[Host]:
        """The hosts to try for a client, in libpq's order."""
        is_shuffled = self.options.get("load_balance_hosts") == "random"
        return random.sample(self.hosts, len(self.hosts)) if is_shuffled else list(self.hosts)
