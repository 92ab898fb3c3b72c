"""The worker processes, as the supervisor sees them."""

import asyncio
import itertools
import socket
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar

import structlog

from weproxy.errors import Refusal, UserError
from weproxy.service.channel import Channel
from weproxy.service.configuration import Configuration
from weproxy.wire.statistics import Snapshot

if TYPE_CHECKING:
    from weproxy.service.worker import Worker

Result = TypeVar("Result")

_RESTART_SECONDS = 0.5
_MOST_FALSE_STARTS = 4

log = structlog.get_logger(__name__)


class Member:
    """One worker process. Its public coroutines are what that worker can call."""

    def __init__(self, fleet: "Fleet", number: int, worker: "Worker", inbox: socket.socket) -> None:
        self.number, self.worker, self.inbox = number, worker, inbox
        self.clients = 0
        self.cancel, self.gather = fleet.cancel, fleet.gather
        self._fleet = fleet

    async def admit(self) -> None:
        await self._fleet.make_room()
        self.clients += 1

    async def leave(self) -> None:
        self.clients -= 1
        self._fleet.changed.set()


class Fleet:
    def __init__(self, configuration: Configuration, try_set_up: Callable[[], Awaitable[None]]) -> None:
        self.configuration = configuration
        self.may_follow = asyncio.Event()
        self.changed = asyncio.Event()
        self.is_draining = False
        self.restarts = 0
        self._try_set_up = try_set_up
        self._members: deque[Member] = deque()
        self._ready: set[int] = set()

    @property
    def clients(self) -> int:
        return sum(member.clients for member in self._members)

    @property
    def is_ready(self) -> bool:
        """Whether each worker has at some time had its mirrors, and one runs now."""
        return len(self._ready) == self.configuration.settings.workers and bool(self._members)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self.changed.clear()
            await self.changed.wait()

    async def keep_running(self, number: int) -> None:
        """One worker, started anew whenever it dies."""
        for attempt in itertools.count(1):
            status = await self._run(number)
            if attempt == _MOST_FALSE_STARTS and number not in self._ready:
                raise UserError("a worker cannot start; the log says why")
            log.error("a worker ended, and with it its clients' connections", worker=number, status=status)
            self.restarts += 1
            await asyncio.sleep(_RESTART_SECONDS)

    async def hand_over(self, connection: socket.socket) -> None:
        """To each worker in turn, passing over any that is too busy to take it."""
        while True:
            await self.until(lambda: self._members)
            for _ in range(len(self._members)):
                self._members.rotate()
                with suppress(OSError):
                    socket.send_fds(self._members[0].inbox, [b"c"], [connection.fileno()])
                    return
            await asyncio.sleep(0.01)

    async def make_room(self) -> None:
        await self._try_set_up()
        if self.is_draining:
            raise Refusal("57P03", "weproxy is shutting down")
        if self.clients >= (most := self.configuration.settings.max_clients):
            raise Refusal("53300", f"sorry, too many clients already: weproxy's max_clients is {most}")

    async def reconfigure(self, configuration: Configuration) -> None:
        self.configuration = configuration
        await self._ask_all(lambda worker: worker.reconfigure(configuration))

    async def drain(self) -> None:
        self.is_draining = True
        await self._ask_all(lambda worker: worker.drain())
        await self.until(lambda: not self.clients)

    async def cancel(self, key: bytes) -> bool:
        return any((await self._ask_all(lambda worker: worker.cancel(key))).values())

    async def gather(self, with_shapes: bool) -> Sequence[Snapshot]:
        return list((await self.snapshots(with_shapes)).values())

    async def snapshots(self, with_shapes: bool = False) -> dict[int, Snapshot]:
        return await self._ask_all(lambda worker: worker.snapshot(with_shapes))

    async def _ask_all(self, question: Callable[["Worker"], Awaitable[Result]]) -> dict[int, Result]:
        """By worker number, without any that died meanwhile."""
        answers = {}

        async def ask(member: Member) -> None:
            with suppress(ConnectionError):
                answers[member.number] = await question(member.worker)

        await asyncio.gather(*map(ask, self._members))
        return answers

    async def _run(self, number: int) -> int:
        (calls, their_calls), (inbox, their_inbox) = socket.socketpair(), socket.socketpair()
        inbox.setblocking(False)
        with their_calls, their_inbox:
            theirs = their_calls.fileno(), their_inbox.fileno()
            command = sys.executable, "-P", "-m", "weproxy.service.worker", *map(str, theirs)
            process = await asyncio.create_subprocess_exec(*command, pass_fds=theirs, start_new_session=True)
        channel = Channel(*await asyncio.open_connection(sock=calls))
        member = Member(self, number, channel.other, inbox)
        try:
            async with asyncio.TaskGroup() as tasks:
                starting = tasks.create_task(self._enlist(member, channel))
                await channel.serve(member)
                starting.cancel()
        finally:
            if member in self._members:
                self._members.remove(member)
            self.changed.set()
            inbox.close()
            await process.wait()
        return await process.wait()

    async def _enlist(self, member: Member, channel: Channel) -> None:
        try:
            await member.worker.start(configuration := self.configuration)
            self._members.append(member)
            self.changed.set()
            if self.configuration is not configuration:
                await member.worker.reconfigure(self.configuration)
            await self.may_follow.wait()
            await member.worker.follow()
        except Exception as error:
            log.error("a worker failed to start", worker=member.number, reason=repr(error))
            channel.close()
        else:
            self._ready.add(member.number)
            self.changed.set()
