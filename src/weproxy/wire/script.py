"""Run the statements of one Query message one by one, so that each is bound after the earlier ones have had effect.

Postgres has rules for such a message, and they are kept: it is parsed whole before anything runs; statements outside
an explicit transaction share an implicit one; the first error ends it; and one ReadyForQuery follows.
"""

from collections.abc import Awaitable, Callable, Sequence

from weproxy.engine.backend import Request
from weproxy.wire import messages
from weproxy.wire.exchange import CLOSE, Aborted, Exchange, encode
from weproxy.wire.messages import SYNC
from weproxy.wire.rewriter import Reading

_BEGINS, _ENDS = ("begin", "start"), ("commit", "end", "rollback", "abort")
_NEEDS_EXPLICIT_TRANSACTION = ("savepoint", "release")
_ALREADY_IN_TRANSACTION = b"25001"

RunStatement = Callable[[Reading, Sequence[bytes]], Awaitable[bool]]
"""Runs a statement without showing its ReadyForQuery or notices with the given codes. Returns whether it succeeded."""


async def run_script(
    exchange: Exchange, original: bytes, text: str, readings: Sequence[Reading], run: RunStatement
) -> None:
    session = exchange.session
    try:
        await exchange.run(*CLOSE)  # waits for all earlier replies
    except Aborted:
        return session.send(original)
    verbs = [reading.statement.tokens[0].text for reading in readings]
    if await _has_syntax_error(exchange, text, verbs):
        return session.send(original)

    is_implicit = False
    for reading, verb in zip(readings, verbs, strict=True):
        if is_implicit and verb in _NEEDS_EXPLICIT_TRANSACTION:  # outside one, it gets the error that it should
            await _silently(exchange, b"ROLLBACK")
        elif session.status == b"I" and verb not in (*_BEGINS, *_ENDS, *_NEEDS_EXPLICIT_TRANSACTION):
            is_implicit = await _silently(exchange, b"BEGIN")
        is_done = await run(reading, [_ALREADY_IN_TRANSACTION] if is_implicit and verb in _BEGINS else [])
        is_implicit &= session.status != b"I" and not (is_done and verb in _BEGINS)
        if not is_done:
            break
    if is_implicit:
        await _silently(exchange, b"COMMIT")  # which rolls back after an error
    return session.to_client.append(messages.message(b"Z", session.status))


async def _has_syntax_error(exchange: Exchange, text: str, verbs: Sequence[str]) -> bool:
    # In a transaction, asking would fix its snapshot too early, and an error undoes all unless the script commits.
    status = exchange.session.status
    if status == b"E" or (status == b"T" and not any(verb in _ENDS for verb in verbs)):
        return False
    answer = exchange.start(*encode(Request.of("SELECT weproxy.syntax_fault($1)", text.encode())))
    await exchange.settle(SYNC)
    return not await answer.done or answer.rows[0][0] is not None


async def _silently(exchange: Exchange, sql: bytes) -> bool:
    return await exchange.settle(messages.query(sql))
