"""Prometheus metrics and a health check, over HTTP."""

import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from weproxy.monitoring.statistics import COUNTERS, LATE_MISSES, Snapshot
from weproxy.server.background import in_background
from weproxy.server.worker_pool import WorkerPool


@asynccontextmanager
async def monitoring(worker_pool: WorkerPool, listeners: Sequence[socket.socket]) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
        page = generate_latest(_Metrics(worker_pool, await worker_pool.snapshots()))
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def health(_: web.Request) -> web.Response:
        status = await _status(worker_pool)
        return web.json_response({"status": status}, status=200 if status == "ok" else 503)

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/health", health)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        for listener in listeners:
            await web.SockSite(runner, listener.dup()).start()
        yield
    finally:
        await runner.cleanup()


async def _status(worker_pool: WorkerPool) -> str:
    if worker_pool.is_draining:
        return "draining"
    if worker_pool.poller.awake.is_set() and await in_background(worker_pool.configuration.backend.is_down):
        return "postgres is down"
    if not worker_pool.is_ready:
        return "starting"
    return (
        "ok"
        if len(await worker_pool.snapshots()) == worker_pool.configuration.settings.workers
        else "a worker is missing"
    )


@dataclass
class _Metrics(Collector):
    """Each worker has its own series, so that one's restart looks like any other counter's reset."""

    worker_pool: WorkerPool
    snapshots: Mapping[int, Snapshot]

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("weproxy_workers", "Processes that serve clients", len(self.snapshots))
        yield CounterMetricFamily("weproxy_worker_restarts", "Workers that died", self.worker_pool.restarts)
        yield GaugeMetricFamily("weproxy_clients", "Clients connected now", self.worker_pool.clients)
        yield GaugeMetricFamily(
            "weproxy_asleep",
            "1 while no client is active, and mirrors are not followed",
            not self.worker_pool.poller.awake.is_set(),
        )
        for name, description in COUNTERS.items():
            counter = CounterMetricFamily(f"weproxy_{name}", description, labels=["worker"])
            for number, snapshot in self.snapshots.items():
                taken_back = snapshot.counters[LATE_MISSES] if name == "accelerated_statements" else 0
                counter.add_metric([str(number)], snapshot.counters[name] + taken_back)
            yield counter
        up, vectors, age = (
            GaugeMetricFamily(f"weproxy_mirror_{name}", description, labels=["worker", "space"])
            for name, description in (
                ("up", "1 if the mirror is built and its last update worked"),
                ("vectors", "Vectors in the mirror"),
                ("age_seconds", "Time since the mirror was last known to be current"),
            )
        )
        for number, snapshot in self.snapshots.items():
            for mirror in snapshot.mirrors:
                labels = [str(number), mirror.space]
                up.add_metric(labels, mirror.vectors is not None and not mirror.fault)
                if mirror.vectors is not None and mirror.seconds_since_check is not None:
                    vectors.add_metric(labels, mirror.vectors)
                    age.add_metric(labels, mirror.seconds_since_check)
        yield from (up, vectors, age)
