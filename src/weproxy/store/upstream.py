"""Where Postgres is, and connections to it."""

from dataclasses import dataclass, field

import asyncpg
import psycopg

from weproxy.errors import UserError
from weproxy.store.schema import Connection


def connect(database: str) -> Connection:
    """A command's connection. `database` is a libpq URL or string; the PG* variables fill in the rest."""
    try:
        return psycopg.connect(database, autocommit=True, client_encoding="UTF8", fallback_application_name="weproxy")
    except psycopg.Error as error:
        raise UserError(f"cannot connect to Postgres (see --database): {str(error).strip()}") from error


@dataclass(frozen=True)
class Upstream:
    """The server and the login that libpq settled on."""

    host: str  # or the folder of a Unix socket
    port: int
    database: str
    user: str
    password: str = field(repr=False)

    @classmethod
    def of(cls, connection: Connection) -> "Upstream":
        info = connection.info
        if (mode := info.get_parameters().get("sslmode")) in ("require", "verify-ca", "verify-full"):
            raise UserError(f"sslmode={mode} asks for TLS, and the proxy can only reach Postgres without it")
        return cls(info.hostaddr or info.host, info.port, info.dbname, info.user, info.password)

    @property
    def socket_path(self) -> str | None:
        return f"{self.host}/.s.PGSQL.{self.port}" if self.host.startswith("/") else None

    async def connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        """One of the proxy's own connections. It gives up on a lock, whose holder may be waiting for the proxy."""
        settings = {
            "application_name": "weproxy",
            "lock_timeout": "1s",
            "statement_timeout": "0",
            "default_transaction_isolation": "read committed",
            "row_security": "off",
        }
        return await asyncpg.connect(
            host=self.host,
            port=self.port,
            database=self.database,
            user=self.user,
            password=self.password,
            timeout=10,
            server_settings=settings,
        )
