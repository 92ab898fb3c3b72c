"""The worker processes, as the supervisor sees them."""

import asyncio
import itertools
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import structlog

from weproxy.errors import Refusal, UserError
from weproxy.monitoring.statistics import Snapshot
from weproxy.postgres.pool import Pool
from weproxy.postgres.upstream import Host
from weproxy.protocol import messages
from weproxy.server.channel import Channel
from weproxy.server.configuration import Configuration
from weproxy.server.embedder import Embedder
from weproxy.server.leases import Leases
from weproxy.server.poller import DatabasePoller
from weproxy.server.setup import InitialSetup, reinstall

if TYPE_CHECKING:
    from weproxy.server.worker import Worker

_Result = TypeVar("_Result")

_RESTART_SECONDS = 0.5
_MOST_FALSE_STARTS = 4
_PATIENCE_SECONDS = 20  # for a worker to start
_ANSWER_SECONDS = 5  # for a worker to answer a call, or to exit

log = structlog.get_logger(__name__)


class WorkerHandle:
    """One worker process. Its public coroutines are what that worker can call."""

    def __init__(self, worker_pool: "WorkerPool", number: int, worker: "Worker", inbox: socket.socket) -> None:
        self.number, self.worker, self.inbox = number, worker, inbox
        self.clients = 0
        self.cancel, self.gather, self.find_host = worker_pool.cancel, worker_pool.gather, worker_pool.find_host
        self.poll, self.next_poll = worker_pool.poller.poll, worker_pool.poller.next_poll
        self.note_activity, self.embed_soon = worker_pool.poller.note_activity, worker_pool.embedder.embed_soon
        self.leases = Leases(worker_pool.pool)
        self.step, self.abandon = self.leases.step, self.leases.abandon
        self._worker_pool = worker_pool

    async def admit(self) -> None:
        await self.note_activity()
        await self._worker_pool.check_admission()
        self.clients += 1

    async def leave(self) -> None:
        self.clients -= 1
        self._worker_pool.changed.set()


class WorkerPool:
    def __init__(self, configuration: Configuration) -> None:
        self.configuration = configuration
        self.pool = Pool(configuration.settings.max_own_connections, lambda: self.configuration.database)
        self.initial_setup = InitialSetup(self.pool)
        self.poller = DatabasePoller(
            self.pool, lambda: reinstall(self.pool, self.configuration), lambda: self.configuration.settings.sleep_after
        )
        self.embedder = Embedder(self.pool, self.poller, lambda: self.configuration)
        self.may_follow = asyncio.Event()
        self.changed = asyncio.Event()
        self.is_draining = False
        self.restarts = 0
        self._handles: deque[WorkerHandle] = deque()
        self._ready: set[int] = set()
        self._host_search: asyncio.Task[Host] | None = None

    @property
    def clients(self) -> int:
        return sum(handle.clients for handle in self._handles)

    @property
    def is_ready(self) -> bool:
        """Whether each worker has at some time had its mirrors, and one runs now."""
        return len(self._ready) == self.configuration.settings.workers and bool(self._handles)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    async def keep_running(self, number: int) -> None:
        """Run one worker, and start it anew whenever it dies."""
        for attempt in itertools.count(1):
            status = await self._run(number)
            if attempt == _MOST_FALSE_STARTS and number not in self._ready:
                raise UserError("a worker cannot start; the log says why")
            log.error("a worker ended, and with it its clients' connections", worker=number, status=status)
            self.restarts += 1
            await asyncio.sleep(_RESTART_SECONDS)

    async def hand_over(self, connection: socket.socket) -> None:
        """Give connections to the workers in turn, passing over any worker that is too busy to take one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            for _ in range(len(self._handles)):
                self._handles.rotate()
                with suppress(OSError):
                    socket.send_fds(self._handles[0].inbox, [b"c"], [connection.fileno()])
                    return
            await asyncio.sleep(0.01)
        with suppress(OSError):
            connection.send(messages.fatal(Refusal("57P03", "none of weproxy's workers takes connections")))

    async def check_admission(self) -> None:
        await self.initial_setup.hold_client(self.configuration)
        if self.is_draining:
            raise Refusal("57P03", "weproxy is shutting down")
        if self.clients >= (most := self.configuration.settings.max_clients):
            raise Refusal("53300", f"sorry, too many clients already: weproxy's max_clients is {most}")

    async def find_host(self) -> Host:
        """Clients that come together share a search."""

        async def search() -> Host:
            async with self.pool.reserve_slot():
                return await self.configuration.backend.find_host()

        if self._host_search is None or self._host_search.done():
            self._host_search = asyncio.create_task(search())
        return await asyncio.shield(self._host_search)

    async def reconfigure(self, configuration: Configuration) -> None:
        self.configuration = configuration
        await self.poller.note_activity()
        await self._ask_all(lambda worker: worker.reconfigure(configuration))

    async def drain(self) -> None:
        self.is_draining = True
        await self._ask_all(lambda worker: worker.drain())
        await self.until(lambda: not self.clients)

    async def cancel(self, key: bytes) -> bool:
        owners = await self._ask_all(lambda worker: worker.cancel(key), suffices=bool)
        return any(owners.values())

    async def gather(self, with_shapes: bool) -> Sequence[Snapshot]:
        return list((await self.snapshots(with_shapes)).values())

    async def snapshots(self, with_shapes: bool = False) -> dict[int, Snapshot]:
        return await self._ask_all(lambda worker: worker.snapshot(with_shapes))

    async def _ask_all(
        self, question: Callable[["Worker"], Awaitable[_Result]], suffices: Callable[[_Result], bool] = lambda _: False
    ) -> dict[int, _Result]:
        """The answers by worker number. Dead or stuck workers are left out, as are all after an answer suffices."""
        answers: dict[int, _Result] = {}

        async def ask(handle: WorkerHandle) -> None:
            with suppress(ConnectionError):
                answers[handle.number] = await question(handle.worker)

        waiting = {asyncio.create_task(ask(handle)) for handle in self._handles}
        try:
            with suppress(TimeoutError):
                for answered in asyncio.as_completed(waiting, timeout=_ANSWER_SECONDS):
                    await answered
                    if any(map(suffices, answers.values())):
                        break
        finally:
            for task in waiting:
                task.cancel()
        return answers

    async def _run(self, number: int) -> int:
        (calls, their_calls), (inbox, their_inbox) = socket.socketpair(), socket.socketpair()
        inbox.setblocking(False)
        with their_calls, their_inbox:
            theirs = their_calls.fileno(), their_inbox.fileno()
            command = sys.executable, "-P", "-m", "weproxy.starting", *map(str, theirs)
            # With glibc's default of a heap for each thread, what one thread frees is of no use to the next.
            variables = {"MALLOC_ARENA_MAX": "1", **os.environ}
            process = await asyncio.create_subprocess_exec(
                *command, pass_fds=theirs, start_new_session=True, env=variables
            )
        channel = Channel(*await asyncio.open_connection(sock=calls))
        handle = WorkerHandle(self, number, channel.other, inbox)
        try:
            async with asyncio.TaskGroup() as tasks:
                starting = tasks.create_task(self._start_worker(handle, channel))
                await channel.serve(handle)
                starting.cancel()
        finally:
            if handle in self._handles:
                self._handles.remove(handle)
            handle.leases.abandon_all()
            self.changed.set()
            inbox.close()
            with suppress(TimeoutError):
                async with asyncio.timeout(_ANSWER_SECONDS):  # Python 3.11's wait_for can swallow a cancellation
                    await process.wait()
            with suppress(ProcessLookupError):
                process.kill()
        return await process.wait()

    async def _start_worker(self, handle: WorkerHandle, channel: Channel) -> None:
        try:
            await handle.worker.start(configuration := self.configuration)
            self._handles.append(handle)
            self.changed.set()
            if self.configuration is not configuration:
                await handle.worker.reconfigure(self.configuration)
            await self.may_follow.wait()
            await handle.worker.follow()
        except Exception as error:
            log.error("a worker failed to start", worker=handle.number, reason=repr(error))
            channel.close()
        else:
            self._ready.add(handle.number)
            self.changed.set()
