"""The running proxy's own connections: one small pool, for all of its processes and spaces.

psycopg's pool would not do: it tells nobody why a login failed, and backs off for long while a server is down.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Protocol

import psycopg

from weproxy.postgres.upstream import NO_TRANSACTION_TIMEOUT, AsyncConnection, Upstream

FetchedRows = list[tuple[Any, ...]]

_IDLE_SECONDS = 60
_KEPT_FROM_COPIES = 2  # connections, so that polls and updates never wait for a copy
# Postgres gives up on a worker that has stopped. Nothing is set for the session, as a pooler may hand that to someone
# else. A lost commit of ours is harmless, so few wait for a disk.
_SETTINGS = f"""
    SET LOCAL idle_in_transaction_session_timeout = '5min';
    SET LOCAL statement_timeout = 0; SET LOCAL synchronous_commit = off; SET LOCAL row_security = off;
    SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off; {NO_TRANSACTION_TIMEOUT.format(is_local="true")}
"""
_BEGIN_UPKEEP = f"BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE; {_SETTINGS}"
_BEGIN_SNAPSHOT = f"""
    BEGIN ISOLATION LEVEL REPEATABLE READ READ WRITE; {_SETTINGS}; SAVEPOINT reading; SET TRANSACTION READ ONLY
"""


class Purpose(Enum):
    READ = auto()  # a brief read, in one snapshot
    COPY = auto()  # one snapshot, for as long as it takes to read a table
    UPKEEP = auto()  # writes to our own tables


class Transaction(ABC):
    @abstractmethod
    async def fetch(self, query: str, *parameters: object) -> FetchedRows: ...

    @abstractmethod
    async def allow_writes(self) -> None:
        """A snapshot starts read-only, as a table's owner can have its readers run code."""

    async def value(self, query: str, *parameters: object) -> Any:
        ((value,),) = await self.fetch(query, *parameters)
        return value


class Database(Protocol):
    def transaction(self, purpose: Purpose) -> AbstractAsyncContextManager[Transaction]:
        """The transaction commits unless there is an exception."""


@dataclass(frozen=True)
class _IdleConnection:
    connection: AsyncConnection
    upstream: Upstream
    since: float


class _PooledTransaction(Transaction):
    def __init__(self, connection: AsyncConnection) -> None:
        self._connection = connection

    async def fetch(self, query: str, *parameters: object) -> FetchedRows:
        cursor = await self._connection.execute(query.encode(), parameters, binary=True)
        return await cursor.fetchall() if cursor.description else []

    async def allow_writes(self) -> None:
        await self._connection.execute("ROLLBACK TO reading; RELEASE reading")


class Pool:
    def __init__(self, size: int, upstream: Callable[[], Upstream]) -> None:
        self._size, self._upstream = size, upstream
        self._slots, self._copies = asyncio.Semaphore(size), asyncio.Semaphore(size - _KEPT_FROM_COPIES)
        self._idle: list[_IdleConnection] = []
        self._in_use = 0

    @asynccontextmanager
    async def transaction(self, purpose: Purpose) -> AsyncIterator[Transaction]:
        begin = _BEGIN_UPKEEP if purpose is Purpose.UPKEEP else _BEGIN_SNAPSHOT
        # Locked tables must not fill the pool. And a lock's holder may be waiting for the proxy.
        begin += f"; SET LOCAL lock_timeout = {1000 if purpose is Purpose.COPY else 50}"
        async with self._copies if purpose is Purpose.COPY else nullcontext(), self._connection(begin) as connection:
            yield _PooledTransaction(connection)
            await connection.commit()

    async def run_alone(self, command: str) -> None:
        """Run a command that cannot run inside a transaction."""
        async with self._copies, self._connection("SELECT") as connection:
            await connection.execute(command.encode())

    @asynccontextmanager
    async def reserve_slot(self) -> AsyncIterator[None]:
        """Count a connection that the caller opens itself toward the pool's size."""
        async with self._slot():
            if self._in_use + len(self._idle) > self._size:
                await self._idle.pop(0).connection.close()
            yield

    async def close_unused(self, seconds: float = _IDLE_SECONDS) -> None:
        while self._idle and self._idle[0].since <= time.monotonic() - seconds:
            await self._idle.pop(0).connection.close()

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[None]:
        async with self._slots:
            self._in_use += 1
            try:
                yield
            finally:
                self._in_use -= 1

    @asynccontextmanager
    async def _connection(self, begin: str) -> AsyncIterator[AsyncConnection]:
        async with self._slot():
            connection = await self._begun(upstream := self._upstream(), begin)
            try:
                yield connection
            except Exception:
                with suppress(psycopg.Error):
                    await connection.rollback()
                raise
            finally:
                if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                    self._idle.append(_IdleConnection(connection, upstream, time.monotonic()))
                else:
                    await connection.close()

    async def _begun(self, upstream: Upstream, begin: str) -> AsyncConnection:
        """An idle connection may have been lost, or be to a server that the settings no longer name."""
        while self._idle:
            if (idle := self._idle.pop()).upstream == upstream:
                with suppress(psycopg.Error):
                    return await _after(begin, idle.connection)
            await idle.connection.close()
        return await _after(begin, await upstream.connect())


async def _after(command: str, connection: AsyncConnection) -> AsyncConnection:
    try:
        await connection.execute(command.encode())
    except BaseException:
        await connection.close()
        raise
    return connection
