"""Run the proxy until it is told to stop."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import uvloop
from threadpoolctl import threadpool_limits

from weproxy.context.rules import apply_rules, read_rules
from weproxy.errors import UserError
from weproxy.index.crew import Crew
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, keys_array
from weproxy.settings import Settings
from weproxy.store import schema
from weproxy.store.follower import Mirrors
from weproxy.store.upstream import Upstream, connect
from weproxy.wire.server import Proxy


def serve(settings: Settings, on_ready: Callable[[int], None]) -> None:
    """`on_ready` gets the port, once the mirrors are built. Clients are served before that, too."""
    with connect(settings.database) as connection:
        upstream = Upstream.of(connection)
        if schema.installed_version(connection):
            schema.install(connection)
        if settings.rules:
            apply_rules(connection, read_rules(settings.rules))
    sys.setswitchinterval(0.001)  # a search's Python parts must not hold up the relay for the default 5 ms
    gc.set_threshold(100_000)  # big statements make many short-lived lists, and no cycles
    with threadpool_limits(1):  # searches divide their work themselves
        uvloop.run(_serve(settings, upstream, on_ready))


async def _serve(settings: Settings, upstream: Upstream, on_ready: Callable[[int], None]) -> None:
    mirrors = Mirrors(upstream, settings.cache)
    proxy = Proxy(settings, upstream, mirrors)
    try:
        listener = await proxy.listen()
    except OSError as error:
        raise UserError(
            f"cannot listen on {settings.listen} ({error.strerror}); choose another with --listen"
        ) from error

    async def announce() -> None:
        await mirrors.update()
        await asyncio.gather(mirrors.built(), asyncio.to_thread(_warm_up))
        gc.freeze()  # numba brings so many objects that a full collection would stall every client
        on_ready(listener.sockets[0].getsockname()[1])

    running = asyncio.gather(mirrors.follow(), announce())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        with suppress(asyncio.CancelledError):
            await running
    finally:
        listener.close()
        await proxy.close()


def _warm_up() -> None:
    """Compile or load every kernel now, and not during a client's first statement."""
    vectors = np.random.default_rng(0).normal(size=(256, 8)).astype(np.float32)
    index = KeyedIndex([(ExactIndex.of_vectors(vectors).subset(np.arange(256)), keys_array([""] * 256))])
    for k in (1, 256):
        index.cosines(vectors[:1], index.search(vectors[:1], k, Crew()).rows)
