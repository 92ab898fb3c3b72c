"""See a client's last statements through after it has hung up, as Postgres would.

Postgres runs what it has received without looking whether the sender is still there, and learns of that only when it
finds the end of its input or cannot send a reply. Of all this, the proxy gives up only a search that writes nothing.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

from weproxy.engine.bound import Bound
from weproxy.rewrite.functions import FUNCTIONS
from weproxy.wire import messages
from weproxy.wire.exchange import Exchange
from weproxy.wire.legs import Leg
from weproxy.wire.messages import FLUSH, PORTAL, SYNC, TERMINATE
from weproxy.wire.session import Session

_GLANCE_SECONDS = 0.05
_HEAD_START_SECONDS = 1  # no longer, as client_connection_check_interval waits for the end of the input
_GRACE_SECONDS = 5  # in which Postgres can reply as if a client that is gone were still there
_WRITING_WORDS = frozenset({"insert", "update", "delete", "merge", "into", "create", "copy", "prepare"})


async def see_off(session: Session, client: Leg, server: Leg, is_dispensable: Callable[[], bool]) -> None:
    """Returns when there is no more point in waiting for Postgres to close the connection."""
    while not session.has_sent_all:
        await asyncio.sleep(_GLANCE_SECONDS)
        if is_dispensable():
            if client.is_lost:
                return
            _knock(session, client)
    await server.end_writing()
    # A rewritten statement has more replies than the client's own, so Postgres would give up too early.
    while not client.is_lost or any(session.listeners):
        await asyncio.sleep(_GLANCE_SECONDS)
    await asyncio.sleep(_GRACE_SECONDS)


async def terminate(exchange: Exchange) -> None:
    """PgBouncer drops the statements that it reads together with a Terminate, so let them go ahead."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_START_SECONDS):
            await exchange.await_ready()
    exchange.session.send(TERMINATE)


def _knock(session: Session, client: Leg) -> None:
    """Only a write tells a closed socket from one that still reads. A setting may be reported again at any time."""
    if not client.is_full and not session.is_mid_reply and (version := session.settings.get(b"server_version")):
        client.write(messages.message(b"S", b"server_version\0", version, b"\0"))


def writes_nothing(bound: Bound) -> bool:
    """By its words, and by the volatility of the functions that it names, also through views."""
    tokens = bound.statement.tokens
    ours = {name.name for (schema, _), (_, name) in pairwise(pairwise(tokens)) if schema.name == "weproxy"}
    called = {token.name for token, after in pairwise(tokens) if after.text == "("}
    return (
        _WRITING_WORDS.isdisjoint(token.text for token in tokens)
        and ours & called <= FUNCTIONS.keys()  # the catalog does not tell of our other functions
        and not any(bound.catalog.volatile_parts(bound.query.names))
    )


def only_finishes(queued: bytes, portal: bytes | None) -> bool:
    """Whether the messages do no more than fetch that portal's rows, and leave."""
    harmless = [*map(re.escape, (SYNC, FLUSH, TERMINATE))]
    if portal is not None:
        any_row_limit = re.escape(messages.execute(portal)[:-4]) + b"...."
        harmless += re.escape(messages.describe(PORTAL, portal)), any_row_limit
    return re.fullmatch(b"(?s:%b)*+" % b"|".join(harmless), queued) is not None
