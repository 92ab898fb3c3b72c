"""Serve the client connections of one process."""

import asyncio
import hmac
import socket
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

import structlog

from weproxy.errors import Refusal
from weproxy.executor.executor import Shared
from weproxy.executor.modes import SessionMode
from weproxy.mirror.mirrors import Mirrors
from weproxy.monitoring.statistics import MirrorState, Snapshot, Statistics
from weproxy.peers import Peer
from weproxy.postgres.upstream import Host
from weproxy.protocol import messages
from weproxy.server.connector import ServerStream
from weproxy.server.login import Login, LoginPolicy
from weproxy.server.relay import SHUTDOWN, Relay
from weproxy.server.startup import CANCEL, Startup, read_first_packet
from weproxy.server.streams import Stream, prepare_socket

_QUIET_SECONDS = 1.0
_TOO_SLOW = "57014", "the login took longer than weproxy's login_timeout"

log = structlog.get_logger(__name__)


class WorkerPoolRpc(Protocol):
    """The calls to the supervisor for what concerns all of the proxy's processes."""

    async def admit(self) -> None:
        """Take one of the max_clients slots, or raise a Refusal."""

    async def leave(self) -> None:
        """Give back the slot that `admit` took."""

    async def find_host(self) -> Host:
        """Choose a client's host among several, by logging in with one of the proxy's own connections."""

    async def cancel(self, key: bytes) -> bool:
        """Cancel the statement of the client with this key. False if there is no such client."""

    async def gather(self, with_shapes: bool) -> Sequence[Snapshot]:
        """Every process's statistics."""


class Proxy:
    def __init__(self, policy: LoginPolicy, mirrors: Mirrors, worker_pool: WorkerPoolRpc) -> None:
        self.policy = policy
        self._worker_pool, self._mirrors, self._statistics = worker_pool, mirrors, Statistics()
        self._counters = self._statistics.counters
        self._shared = Shared(mirrors, self._statistics, worker_pool.gather, lambda: self.policy.settings)
        self._relays: set[Relay] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_draining = False

    def accept(self, connection: socket.socket) -> None:
        task = asyncio.create_task(self._handle_connection(connection))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def drain(self) -> None:
        self._is_draining = True
        for relay in self._relays:
            relay.drain()

    async def close(self) -> None:
        for relay in self._relays:
            relay.refuse(SHUTDOWN)
        await asyncio.sleep(0)  # for the relays to end
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def cancel(self, key: bytes) -> bool:
        for relay in self._relays:
            if relay.session.key and hmac.compare_digest(relay.session.key, key):
                await relay.cancel(self.policy.connector.cancel(relay.host, key))
                return True
        return False

    def was_active(self, since: float, but: Relay | None = None) -> bool:
        return any(relay.active_at > since and relay is not but for relay in tuple(self._relays))

    def snapshot(self, with_shapes: bool) -> Snapshot:
        counters = dict(self._counters)
        counters["client_bytes"] += sum(relay.client_bytes for relay in self._relays)
        counters["server_bytes"] += sum(relay.server_bytes for relay in self._relays)
        mirrors = [MirrorState.of(one) for one in self._mirrors.followers if one.name and one.width is None]
        return Snapshot(counters, len(self._relays), mirrors, dict(self._statistics.shapes) if with_shapes else {})

    async def _handle_connection(self, connection: socket.socket) -> None:
        """A connection that ends before its first packet is not warned of, as health checks do just that."""
        policy = self.policy
        deadline = asyncio.get_running_loop().time() + policy.settings.login_timeout
        try:
            with connection:
                prepare_socket(connection)
                peer = Peer.of(connection)
                async with asyncio.timeout_at(deadline):
                    client, packet = await read_first_packet(
                        connection, policy.certificate.context if policy.certificate else None
                    )
        except (OSError, Refusal) as fault:
            log.debug("no startup packet", reason=repr(fault))
            return
        with closing(client), suppress(OSError):
            try:
                policy.check_address(peer)
                if packet.startswith(CANCEL):
                    await self._pass_on_cancel(packet.removeprefix(CANCEL))
                else:
                    await self._serve(client, peer, Startup.read(packet), deadline)
            except Refusal as refusal:
                log.warning("client refused", client=str(peer), reason=str(refusal))
                client.write(messages.fatal(refusal))

    async def _pass_on_cancel(self, key: bytes) -> None:
        """The client's socket stays open until Postgres has acted, or the request could hit its next statement."""
        self._counters["cancel_requests"] += 1
        if not await self._worker_pool.cancel(key):  # it may be for a client of another proxy behind the same address
            connector = self.policy.connector
            await asyncio.gather(*(connector.cancel(host, key) for host in connector.upstream.hosts))

    async def _serve(self, client: Stream, peer: Peer, startup: Startup, deadline: float) -> None:
        self._counters["connections"] += 1
        relay = None
        try:
            await self._worker_pool.admit()
            try:
                login = Login(self.policy, client, peer, self._worker_pool.find_host)
                server = await _log_in(login, startup, deadline)
                with closing(server.stream):
                    log.debug("client connected", client=str(peer), user=startup.user.decode(errors="replace"))
                    relay = Relay(client, server, self._statistics)
                    relay.session.check_authentication = login.requirement.check
                    await self._relay(relay, startup, deadline)
                await client.flushed()  # a proxy that drains exits once the last slot is given back
            finally:
                await self._worker_pool.leave()
        finally:
            self._counters["failed_logins"] += not (relay and relay.session.status)

    async def _relay(self, relay: Relay, startup: Startup, deadline: float) -> None:
        is_mirrored = startup.database == self.policy.connector.upstream.database.encode()
        if is_mirrored and not startup.is_replication and not startup.asks_for(SessionMode.BYPASS):
            statistics = Statistics(self._statistics) if startup.asks_for(SessionMode.UNCOUNTED) else self._statistics
            relay.accelerate(replace(self._shared, statistics=statistics), partial(self._threads, relay))
        if self._is_draining:
            relay.drain()
        timer = asyncio.get_running_loop().call_at(deadline, relay.refuse_unless_logged_in, Refusal(*_TOO_SLOW))
        self._relays.add(relay)
        try:
            if await relay.run() and relay.session.key:  # Postgres would not notice before the query ends
                await self.policy.connector.cancel(relay.host, relay.session.key)
        finally:
            timer.cancel()
            self._relays.remove(relay)
            self._counters["client_bytes"] += relay.client_bytes
            self._counters["server_bytes"] += relay.server_bytes

    def _threads(self, searching: Relay) -> int:
        """How many threads a search gets: all, less one for relaying while other clients are active."""
        return max(1, self.policy.settings.threads - self.was_active(time.monotonic() - _QUIET_SECONDS, but=searching))


async def _log_in(login: Login, startup: Startup, deadline: float) -> ServerStream:
    try:
        async with asyncio.timeout_at(deadline):
            return await login.start(startup)
    except TimeoutError:
        raise Refusal(*_TOO_SLOW) from None
