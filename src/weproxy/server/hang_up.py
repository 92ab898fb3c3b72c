"""See a client's last statements through after it has hung up, as Postgres would.

Postgres runs what it has received without looking whether the sender is still there, and learns of that only when it
finds the end of its input or cannot send a reply. Of all this, the proxy gives up only a search that writes nothing.
"""

import asyncio
from collections.abc import Callable

from weproxy.protocol import messages
from weproxy.protocol.session import Session
from weproxy.server.streams import Stream

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # in which Postgres can reply as if a client that is gone were still there


async def finish_after_hang_up(
    session: Session, client: Stream, server: Stream, is_dispensable: Callable[[], bool]
) -> None:
    """Returns when there is no more point in waiting for Postgres to close the connection."""
    if session.filter.may_resend:
        server.write(messages.FLUSH)
    while not session.has_sent_all:
        await asyncio.sleep(_POLL_SECONDS)
        if is_dispensable():
            if client.is_lost:
                return
            _test_socket(session, client)
    await server.end_writing()
    # A rewritten statement has more replies than the client's own, so Postgres would give up too early.
    while not client.is_lost or any(session.listeners):
        await asyncio.sleep(_POLL_SECONDS)
    await asyncio.sleep(_GRACE_SECONDS)


def _test_socket(session: Session, client: Stream) -> None:
    """Only a write tells a closed socket from one that still reads. A setting may be reported again at any time."""
    if not client.is_full and not session.is_mid_reply and (version := session.settings.get(b"server_version")):
        client.write(messages.message(b"S", b"server_version\0", version, b"\0"))
