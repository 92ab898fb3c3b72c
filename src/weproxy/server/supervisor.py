"""The proxy's main process. It owns the ports and the signals, and keeps the workers running."""

import asyncio
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from ipaddress import ip_address
from typing import TYPE_CHECKING

import psycopg
import structlog

from weproxy.context.rules import read_rules
from weproxy.errors import UserError
from weproxy.logs import configure_logs
from weproxy.server.auto_attach import AutoAttacher
from weproxy.server.background import in_background
from weproxy.server.configuration import Configuration
from weproxy.server.listeners import tcp_listeners, unix_listener
from weproxy.server.setup import set_up
from weproxy.server.worker_pool import WorkerPool
from weproxy.settings import FIXED_AT_START, Settings

if TYPE_CHECKING:
    from weproxy.console.server import Console

OnReady = Callable[[int, "Console | None"], None]

_USER_FAULTS = (UserError, psycopg.Error, OSError)

log = structlog.get_logger(__name__)


def serve(read_settings: Callable[[], Settings], on_ready: OnReady, reloads: bool) -> None:
    """`on_ready` gets the port and any console once the mirrors are built. Unless it `reloads`, SIGHUP stops it."""
    settings = read_settings()
    configure_logs(settings.log_format, settings.log_level)
    if settings.rules:
        read_rules(settings.rules)  # a fault in them must not wait for Postgres to be reported
    _raise_file_limit(settings)
    try:
        asyncio.run(Supervisor(Configuration.of(settings), read_settings).run(on_ready, reloads))
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


class Supervisor:
    def __init__(self, configuration: Configuration, read_settings: Callable[[], Settings]) -> None:
        self._read_settings = read_settings
        self._worker_pool = WorkerPool(configuration)
        self._console: Console | None = None
        self._stop_requests: asyncio.Queue[None] = asyncio.Queue()
        self._reload_requests: asyncio.Queue[None] = asyncio.Queue()

    @property
    def _settings(self) -> Settings:
        return self._worker_pool.configuration.settings

    async def run(self, on_ready: OnReady, reloads: bool) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop_requests.put_nowait, None)
        loop.add_signal_handler(
            signal.SIGHUP, (self._reload_requests if reloads else self._stop_requests).put_nowait, None
        )
        async with AsyncExitStack() as stack:
            listeners = await self._listen(stack)
            tasks = await stack.enter_async_context(asyncio.TaskGroup())
            duties = [
                *map(self._worker_pool.keep_running, range(self._settings.workers)),
                *map(self._accept, listeners),
                self._start(lambda: on_ready(listeners[0].getsockname()[1], self._console)),
                self._reload_on_request(),
                self._poll_database(),
            ]
            running = list(map(tasks.create_task, duties))
            await self._stop_requests.get()
            await self._drain()
            for task in running:
                task.cancel()

    async def _listen(self, stack: AsyncExitStack) -> list[socket.socket]:
        settings = self._settings
        listeners = stack.enter_context(tcp_listeners(settings.listen, "--listen"))
        addresses = [listener.getsockname() for listener in listeners]
        log.info("listening", address=addresses[0][0], port=addresses[0][1], workers=settings.workers)
        if not settings.tls_certificate and not all(ip_address(address[0]).is_loopback for address in addresses):
            log.warning("clients on other machines connect without TLS; set tls_certificate")
        if settings.socket_folder:
            listeners.append(stack.enter_context(unix_listener(settings.socket_folder, addresses[0][1])))
        if settings.metrics:
            from weproxy.server.metrics import monitoring  # slow to import

            for_metrics = stack.enter_context(tcp_listeners(settings.metrics, "--metrics"))
            await stack.enter_async_context(monitoring(self._worker_pool, for_metrics))
            log.info("serving metrics", port=for_metrics[0].getsockname()[1])
        if settings.console:
            from weproxy.console import server  # slow to import

            for_console = stack.enter_context(tcp_listeners(settings.console, "--console"))
            self._console = server.Console(
                lambda: self._settings, addresses[0], self._worker_pool.configuration.database.database
            )
            await stack.enter_async_context(self._console.serving(for_console))
            log.info("serving the console", url=self._console.url)
        return listeners

    async def _accept(self, listener: socket.socket) -> None:
        """Accepting goes on while draining, as cancel requests come this way too."""
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                log.warning("cannot accept a connection", reason=error.strerror)
                await asyncio.sleep(0.1)
                continue
            with connection:
                await self._worker_pool.hand_over(connection)
            await asyncio.sleep(0)  # a stream of connections must not starve the other duties

    async def _start(self, announce: Callable[[], None]) -> None:
        await self._worker_pool.initial_setup.retry_until_done(lambda: self._worker_pool.configuration)
        self._worker_pool.may_follow.set()
        await self._worker_pool.until(lambda: self._worker_pool.is_ready)
        announce()

    async def _poll_database(self) -> None:
        await self._worker_pool.may_follow.wait()
        poller, attacher = (
            self._worker_pool.poller,
            AutoAttacher(self._worker_pool.pool, lambda: self._worker_pool.configuration),
        )
        duties = poller.keep_polling(), poller.keep_maintaining(), attacher.keep_attaching(poller.awake)
        await asyncio.gather(*duties, self._worker_pool.embedder.keep_embedding())

    async def _reload_on_request(self) -> None:
        while True:
            await self._reload_requests.get()
            try:
                async with self._worker_pool.pool.reserve_slot():
                    configuration = await in_background(self._reconfigured)
                await self._worker_pool.reconfigure(configuration)
            except Exception as fault:
                is_bug = not isinstance(fault, _USER_FAULTS)
                log.error("reload failed, so the old settings stay", reason=str(fault).strip(), exc_info=is_bug)
            else:
                configure_logs(configuration.settings.log_format, configuration.settings.log_level)
                log.info("reloaded")

    def _reconfigured(self) -> Configuration:
        old, new = self._settings, self._read_settings()
        if kept := {name: getattr(old, name) for name in FIXED_AT_START if getattr(old, name) != getattr(new, name)}:
            log.warning("these settings change only at a restart", names=", ".join(kept))
        configuration = Configuration.of(new.model_copy(update=kept))
        if configuration.database.database != self._worker_pool.configuration.database.database:
            raise UserError("the database's name changes only at a restart")
        if new.rules or configuration.database != self._worker_pool.configuration.database:
            set_up(configuration)
        return configuration

    async def _drain(self) -> None:
        """Wait until the last transaction ends, the time is up, or another signal comes."""
        log.info("draining", clients=self._worker_pool.clients)
        endings = [asyncio.create_task(ending) for ending in (self._worker_pool.drain(), self._stop_requests.get())]
        await asyncio.wait(endings, timeout=self._settings.drain_timeout, return_when=asyncio.FIRST_COMPLETED)
        for ending in endings:
            ending.cancel()
        log.info("stopping", clients=self._worker_pool.clients)


def _raise_file_limit(settings: Settings) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    if 0 <= most < 2 * settings.max_clients / settings.workers + 100:
        log.warning("the limit on open files is too low for max_clients, each of which takes two", limit=most)
