"""Who is signed in, and their connections to the proxy."""

import asyncio
import os
import re
import secrets
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import psycopg
from psycopg.pq import TransactionStatus

from weproxy.errors import UserError
from weproxy.executor.modes import SessionMode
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
    "client_encoding": "UTF8",
    "application_name": "weproxy console",
    "connect_timeout": 10,
}

# libpq gives no SQLSTATE for a failed login. Other failures, such as a server that is down or full, may pass.
_REFUSAL = re.compile("authentication failed|not permitted to log in|does not exist|permission denied|pg_hba.conf")
_IN_PLAIN_WORDS = {
    "no password supplied": "This role needs a password.",
    "server did not complete authentication": "Postgres asks this role for no password, so any visitor could sign in"
    " as it. To allow that, set trust_clients.",
}

_threads = ThreadPoolExecutor(64, "weproxy-console")


class LoginRefused(UserError):
    """The role or its password is not accepted, and trying again will not help."""


@dataclass(frozen=True)
class Credentials:
    host: str
    port: int
    database: str
    role: str
    password: str = field(repr=False)
    needs_password: bool  # a rule that trusts this machine would otherwise admit every visitor

    def connect(self, mode: SessionMode | None = None) -> Connection:
        place = {"host": self.host, "hostaddr": self.host, "port": self.port, "dbname": self.database}
        methods = "!gss,!sspi,!none" if self.needs_password else "!gss,!sspi"
        proof = {"user": self.role, "password": self.password, "require_auth": methods}
        options: dict[str, Any] = {**_NOTHING_INHERITED, **place, **proof}
        try:
            return psycopg.connect(
                autocommit=True, prepare_threshold=None, options=f"-c DateStyle=ISO {mode or ''}".strip(), **options
            )
        except psycopg.OperationalError as error:
            if plain := next((plain for libpqs, plain in _IN_PLAIN_WORDS.items() if libpqs in str(error)), None):
                raise LoginRefused(plain) from None
            reason = re.sub("^.*(FATAL|failed): +", "", str(error).partition("\n")[0])
            raise (LoginRefused if _REFUSAL.search(reason) else UserError)(reason) from None


class ConsoleSession:
    def __init__(self, credentials: Credentials) -> None:
        self.credentials = credentials
        self.used_at = time.time()  # a monotonic clock stops while a laptop sleeps
        self._idle: list[Connection] = []
        self._stops: dict[str, asyncio.Event] = {}
        self._jobs: set[asyncio.Task[Any]] = set()

    @property
    def unused_seconds(self) -> float:
        return time.time() - self.used_at

    async def run(
        self, job: str, work: Callable[..., _Result], *modes: SessionMode, is_reusable: bool = True
    ) -> _Result:
        """Run `work` in a thread, with a plain connection or one in each of `modes`.

        If the request is given up, so is its statement.
        """
        if len(self._jobs) >= _MOST_JOBS:
            raise UserError(f"{_MOST_JOBS} requests of yours are running already")
        stop = self._stops[job] = asyncio.Event()
        self._jobs.add(task := asyncio.create_task(self._run_job(work, modes, stop, is_reusable and not modes)))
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

    async def _run_job(
        self, work: Callable[..., _Result], modes: Sequence[SessionMode], stop: asyncio.Event, is_reusable: bool
    ) -> _Result:
        loop, old = asyncio.get_running_loop(), self._idle.pop() if self._idle and not modes else None
        with ExitStack() as closing:
            connections = list[Connection]()
            for mode in modes or (None,):
                connections.append(await loop.run_in_executor(_threads, self._live_connection, mode, old))
                closing.callback(connections[-1].close)
            await _await_or_cancel(done := loop.run_in_executor(_threads, work, *connections), connections, stop)
            if is_reusable and not stop.is_set() and connections[0].info.transaction_status is TransactionStatus.IDLE:
                self._idle += connections
                closing.pop_all()
            return done.result()

    def _live_connection(self, mode: SessionMode | None, old: Connection | None) -> Connection:
        """Each job logs in anew, as an open connection outlives its role's password and right to log in.

        `old` is then used if it works: its plans are ready, so its times are those that an application would see.
        """
        with ExitStack() as closing:
            if old:
                closing.callback(old.close)
            try:
                new = self.credentials.connect(mode)
            except UserError as error:
                if not (old and "too many connections for" in str(error)):  # Postgres checks the login first
                    raise
                closing.pop_all()
                return old
            with suppress(psycopg.Error):
                if old and old.execute("SELECT"):
                    closing.pop_all()
                    new.close()
                    return old
            return new


async def _await_or_cancel(done: asyncio.Future[Any], connections: Sequence[Connection], stop: asyncio.Event) -> None:
    stopping = asyncio.create_task(stop.wait())
    await asyncio.wait([done, stopping], return_when=asyncio.FIRST_COMPLETED)
    while not done.done():  # a cancel request that arrives between two statements is lost
        for connection in connections:
            with suppress(psycopg.Error):
                await asyncio.to_thread(connection.cancel_safe, timeout=2)
        await asyncio.wait([done], timeout=_CANCEL_AGAIN_SECONDS)
    stopping.cancel()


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
        if (session := self._sessions.get(token)) is None or session.unused_seconds > _SESSION_SECONDS:
            return None
        session.used_at = time.time()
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
                    if session.unused_seconds > _SESSION_SECONDS:
                        await self.end(token)
                    elif session.unused_seconds > _CONNECTION_SECONDS:
                        session.close_idle()
        finally:
            await asyncio.gather(*map(self.end, [*self._sessions]))
