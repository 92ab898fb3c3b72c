"""Who is signed in, and their connections to the proxy."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection

_Result = TypeVar("_Result")

_MOST_SESSIONS, _MOST_JOBS = 200, 6
_SESSION_SECONDS, _CONNECTION_SECONDS, _SWEEP_SECONDS = 12 * 3600, 300, 30  # without a request
_CANCEL_AGAIN_SECONDS = 0.2
# This process has the proxy's own password, certificate and options in its environment, and a visitor must get none.
_NO_FILE = os.path.join(os.devnull, "none")  # noqa: PTH118
_NOTHING_INHERITED = {
    **dict.fromkeys(("passfile", "sslrootcert", "sslcert", "sslkey"), _NO_FILE),
    **dict.fromkeys(("channel_binding", "gssencmode"), "disable"),
    "sslmode": "prefer",
    "sslnegotiation": "postgres",
    "target_session_attrs": "any",
    "options": "-c DateStyle=ISO",
    "client_encoding": "UTF8",
    "application_name": "weproxy console",
    "connect_timeout": 10,
}

_threads = ThreadPoolExecutor(64, "weproxy-console")


class RunCancelled(psycopg.errors.QueryCanceled):
    """A run was cancelled between two statements, where Postgres cannot report that."""

    def __str__(self) -> str:
        return "canceling statement due to user request"


@dataclass(frozen=True)
class Credentials:
    host: str
    port: int
    database: str
    role: str
    password: str = field(repr=False)
    needs_password: bool  # a rule that trusts this machine would otherwise admit every visitor

    def connect(self) -> Connection:
        place = {"host": self.host, "hostaddr": self.host, "port": self.port, "dbname": self.database}
        methods = "!gss,!sspi,!none" if self.needs_password else "!gss,!sspi"
        proof = {"user": self.role, "password": self.password, "require_auth": methods}
        options: dict[str, Any] = {**_NOTHING_INHERITED, **place, **proof}
        return psycopg.connect(autocommit=True, prepare_threshold=None, **options)


class ConsoleSession:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.used_at = time.monotonic()
        self._idle: list[Connection] = []
        self._stops: dict[str, asyncio.Event] = {}
        self._jobs: set[asyncio.Task[Any]] = set()

    async def run(self, job: str, work: Callable[[Connection], _Result], *, is_reusable: bool = True) -> _Result:
        """Run `work` in a thread. If the request is given up, so is its statement."""
        if len(self._jobs) >= _MOST_JOBS:
            raise UserError(f"{_MOST_JOBS} requests of yours are running already")
        stop = self._stops[job] = asyncio.Event()
        self._jobs.add(task := asyncio.create_task(self._run_job(work, stop, is_reusable)))
        task.add_done_callback(self._forget)
        try:
            return await asyncio.shield(task)
        finally:
            self._stops.pop(job, None)
            stop.set()

    def is_stopped(self, job: str) -> bool:
        stop = self._stops.get(job)
        return stop is None or stop.is_set()

    def cancel(self, job: str) -> None:
        if stop := self._stops.get(job):
            stop.set()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def end(self) -> None:
        for stop in self._stops.values():
            stop.set()
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=2)
        self.close_idle()

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._jobs.discard(task)
        _ = task.cancelled() or task.exception()  # nobody may be waiting for it any more

    async def _run_job(self, work: Callable[[Connection], _Result], stop: asyncio.Event, is_reusable: bool) -> _Result:
        loop = asyncio.get_running_loop()
        connection = await loop.run_in_executor(
            _threads, self._live_connection, self._idle.pop() if self._idle else None
        )
        done, stopping = loop.run_in_executor(_threads, work, connection), asyncio.create_task(stop.wait())
        endings: list[asyncio.Future[Any]] = [done, stopping]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        while not done.done():  # a cancel request that arrives between two statements is lost
            with suppress(psycopg.Error):
                await asyncio.to_thread(connection.cancel_safe, timeout=2)
            await asyncio.wait([done], timeout=_CANCEL_AGAIN_SECONDS)
        stopping.cancel()
        if is_reusable and not stop.is_set() and connection.info.transaction_status is TransactionStatus.IDLE:
            self._idle.append(connection)
        else:
            connection.close()
        return done.result()

    def _live_connection(self, old: Connection | None) -> Connection:
        """Reuse `old` if it works: its plans are ready, so its times are those that an application would see."""
        if old:
            with suppress(psycopg.Error):
                return old.execute("SELECT").connection
            old.close()
        return self.credentials.connect()


class ConsoleSessions:
    def __init__(self) -> None:
        self._sessions: dict[str, ConsoleSession] = {}
        self._invitations: dict[str, Credentials] = {}

    def invite(self, credentials: Credentials) -> str:
        """A secret that signs in once."""
        self._invitations[invitation := secrets.token_urlsafe()] = credentials
        return invitation

    def invited(self, invitation: str) -> Credentials:
        if credentials := self._invitations.pop(invitation, None):
            return credentials
        raise UserError("This link has been used. Sign in with the role and password that the demo printed.")

    async def start(self, credentials: Credentials) -> str:
        """Returns the session's secret."""
        await (session := ConsoleSession(credentials)).run("", lambda _: None)
        if len(self._sessions) >= _MOST_SESSIONS:
            await self.end(min(self._sessions, key=lambda token: self._sessions[token].used_at))
        self._sessions[token := secrets.token_urlsafe()] = session
        return token

    def find(self, token: str) -> ConsoleSession | None:
        if session := self._sessions.get(token):
            session.used_at = time.monotonic()
        return session

    async def end(self, token: str) -> None:
        if session := self._sessions.pop(token, None):
            await session.end()

    async def expire(self) -> None:
        """End unused sessions and close idle connections until cancelled, which ends all sessions."""
        try:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for token, session in [*self._sessions.items()]:
                    if (unused := time.monotonic() - session.used_at) > _SESSION_SECONDS:
                        await self.end(token)
                    elif unused > _CONNECTION_SECONDS:
                        session.close_idle()
        finally:
            await asyncio.gather(*map(self.end, [*self._sessions]))
