"""What may be given up when a client has hung up: only a search that writes nothing."""

import asyncio
import re
from contextlib import suppress
from itertools import pairwise

from weproxy.executor.exchange import Exchange
from weproxy.operators.words.statement import BoundStatement
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, PORTAL, SYNC, TERMINATE
from weproxy.sql.functions import FUNCTIONS

_HEAD_START_SECONDS = 1  # no longer, as client_connection_check_interval waits for the end of the input
_WRITING_WORDS = frozenset({"insert", "update", "delete", "merge", "into", "create", "copy", "prepare"})


async def terminate(exchange: Exchange) -> None:
    """PgBouncer drops the statements that it reads together with a Terminate, so let them go ahead."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_HEAD_START_SECONDS):
            await exchange.await_ready()
    exchange.session.send(TERMINATE)


def writes_nothing(bound: BoundStatement) -> bool:
    """By its words, and by the volatility of the functions that it names, also through views."""
    tokens = bound.statement.tokens
    ours = {name.name for (schema, _), (_, name) in pairwise(pairwise(tokens)) if schema.name == "weproxy"}
    called = {token.name for token, after in pairwise(tokens) if after.text == "("}
    return (
        _WRITING_WORDS.isdisjoint(token.text for token in tokens)
        and ours & called <= FUNCTIONS.keys()  # the catalog does not tell of our other functions
        and not any(bound.description.catalog.volatile_parts(bound.query.names))
    )


def only_finishes(queued: bytes, portal: bytes | None) -> bool:
    """Whether the messages do no more than fetch that portal's rows, and leave."""
    harmless = [*map(re.escape, (SYNC, FLUSH, TERMINATE))]
    if portal is not None:
        any_row_limit = re.escape(messages.execute(portal)[:-4]) + b"...."
        harmless += re.escape(messages.describe(PORTAL, portal)), any_row_limit
    return re.fullmatch(b"(?s:%b)*+" % b"|".join(harmless), queued) is not None
