"""A process that serves clients. The supervisor starts it, and hands it settings and connections."""

import asyncio
import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import Protocol

import numpy as np
import uvloop
from threadpoolctl import threadpool_limits

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex
from weproxy.index.keys import Packed
from weproxy.index.threads import SearchThreads
from weproxy.logs import configure_logs
from weproxy.machine import keep_temporary_files_in
from weproxy.metric import Metric
from weproxy.mirror.mirrors import Mirrors, Poller
from weproxy.mirror.segment import Segment
from weproxy.models.registry import Models
from weproxy.monitoring.statistics import Snapshot
from weproxy.postgres.vectors import DecodedRows
from weproxy.server.channel import Channel
from weproxy.server.configuration import Configuration
from weproxy.server.leases import LeasedDatabase, LeasesRpc
from weproxy.server.proxy import Proxy, WorkerPoolRpc

_CLOSING_SECONDS, _ACTIVITY_SECONDS = 2, 0.5
_MOST_THREADS_PER_RUN = 4  # of a model; a short text gains little from more


class SupervisorRpc(WorkerPoolRpc, LeasesRpc, Poller, Protocol):
    """All that a worker can call on the supervisor."""

    async def note_activity(self) -> None: ...


class Worker:
    """Its public coroutines are what the supervisor can call."""

    def __init__(self, supervisor: SupervisorRpc, inbox: socket.socket, tasks: asyncio.TaskGroup) -> None:
        self._supervisor, self._inbox, self._tasks = supervisor, inbox, tasks
        self._following: asyncio.Task[None] | None = None

    async def start(self, configuration: Configuration) -> None:
        configure_logs(configuration.settings.log_format, configuration.settings.log_level)
        keep_temporary_files_in(configuration.settings.cache)
        database, settings = LeasedDatabase(self._supervisor), configuration.settings
        models = Models(lambda: self._proxy.policy.settings.models, min(settings.threads, _MOST_THREADS_PER_RUN))
        self._mirrors = Mirrors(database, self._supervisor, settings.cache, settings.filter_megabytes << 20, models)
        self._proxy = Proxy(configuration.policy(), self._mirrors, self._supervisor)
        self._inbox.setblocking(False)
        asyncio.get_running_loop().add_reader(self._inbox, self._take_connection)

    async def reconfigure(self, configuration: Configuration) -> None:
        self._proxy.policy = configuration.policy()
        configure_logs(configuration.settings.log_format, configuration.settings.log_level)

    async def follow(self) -> None:
        """Returns once the mirrors are built and the kernels loaded."""
        self._following = self._tasks.create_task(self._follow())
        await asyncio.gather(self._mirrors.built(), asyncio.to_thread(_warm_up))
        gc.freeze()  # numba brings so many objects that a full collection would stall every client

    async def cancel(self, key: bytes) -> bool:
        return await self._proxy.cancel(key)

    async def snapshot(self, with_shapes: bool) -> Snapshot:
        return self._proxy.snapshot(with_shapes)

    async def drain(self) -> None:
        self._proxy.drain()

    async def close(self) -> None:
        if self._following:
            self._following.cancel()
        if hasattr(self, "_proxy"):
            await self._proxy.close()

    async def _follow(self) -> None:
        with suppress(ConnectionResetError):  # the supervisor has ended
            reporting = self._tasks.create_task(self._report_activity())
            try:
                await self._mirrors.follow()
            finally:
                reporting.cancel()

    async def _report_activity(self) -> None:
        with suppress(ConnectionResetError):
            since = time.monotonic()
            while True:
                await asyncio.sleep(_ACTIVITY_SECONDS)
                if self._proxy.was_active(since):
                    since = time.monotonic()
                    await self._supervisor.note_activity()

    def _take_connection(self) -> None:
        with suppress(BlockingIOError):
            mark, descriptors, _, _ = socket.recv_fds(self._inbox, 1, 1)
            for descriptor in descriptors:
                self._proxy.accept(socket.socket(fileno=descriptor))
            if not mark:
                asyncio.get_running_loop().remove_reader(self._inbox)


async def _work(calls: socket.socket, inbox: socket.socket) -> None:
    """Serve until the supervisor closes the channel, or dies."""
    channel = Channel(*await asyncio.open_connection(sock=calls))
    async with asyncio.TaskGroup() as tasks:
        await channel.serve(worker := Worker(channel.other, inbox, tasks))
        signal.alarm(_CLOSING_SECONDS)  # in case a dead server holds things up, and no supervisor is left to act
        await worker.close()
    os._exit(0)  # without waiting for threads, whose work nobody wants now


def _warm_up() -> None:
    """Compile or load every kernel now, and not during a client's first statement."""
    vectors = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    keys = [*map(str, range(256))]
    segment = Segment.of(keys, ExactIndex.of_vectors(vectors), []).without_keys(Packed.of(keys[:1]))
    tail = segment.extended(DecodedRows([], vectors[:0], []))
    index = KeyedIndex([segment.part(Metric.COSINE, np.arange(256)), tail.part(Metric.COSINE)])
    for k in (1, 256):
        index.cosines(vectors[:1], index.search(vectors[:1], k, SearchThreads()).rows)
    index.keys_of(index.sample(1, np.random.default_rng())[None])


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # these are for the supervisor, even if sent to all processes
    # The loop takes the GIL anew for each callback, some eight times a query, and waits this long if a search has it.
    sys.setswitchinterval(20e-6)
    gc.set_threshold(1000, 2)  # every client waits for a collection, so each must be small
    with threadpool_limits(1):  # searches divide their work themselves
        uvloop.run(_work(*(socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])))
