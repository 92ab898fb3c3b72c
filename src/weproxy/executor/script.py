"""Run the statements of one Query message one by one, so that each is bound after the earlier ones have had effect.

Postgres has rules for such a message, and they are kept: a syntax error anywhere commits nothing; statements outside
an explicit transaction share an implicit one; the first error ends it; and one ReadyForQuery follows.
"""

from collections.abc import Awaitable, Callable, Sequence

from weproxy.errors import StatementError
from weproxy.executor.exchange import CLOSE, Exchange
from weproxy.executor.reading import ClientStatement
from weproxy.operators.backend import Request
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC

_BEGINS, _COMMITS = ("begin", "start"), ("commit", "end")
_ENDS = (*_COMMITS, "rollback", "abort")
_CHANGES_READING = frozenset({"client_encoding", "names", "standard_conforming_strings"})
_ALREADY_IN_TRANSACTION = b"25001"

RunStatement = Callable[[ClientStatement, Sequence[bytes]], Awaitable[bool]]
"""Runs a statement without showing its ReadyForQuery or notices with the given codes. Returns whether it succeeded."""


def can_be_split(readings: Sequence[ClientStatement]) -> bool:
    """Postgres reads the whole message under the settings that hold at its start."""
    openings = ([token.text for token in reading.statement.tokens[:3]] for reading in readings[:-1])
    return not any(words[0] in ("set", "reset") and _CHANGES_READING.intersection(words[1:]) for words in openings)


async def run_script(
    exchange: Exchange,
    original: bytes,
    text: str,
    readings: Sequence[ClientStatement],
    run: RunStatement,
    obstacle: Callable[[], Awaitable[object]],
) -> None:
    session = exchange.session
    spelled = [[token.text for token in reading.statement.tokens] for reading in readings]
    if not can_be_split(readings):
        message = "cannot change how text is read in the same query message as a word operation"
        raise StatementError("0A000", message, "Send the SET on its own.")
    await exchange.run(*CLOSE)  # waits for all earlier replies

    # Checking the syntax takes a snapshot. So inside a transaction, where an error undoes all, it waits for a COMMIT.
    is_checked = session.status == b"I" and not session.is_in_pipeline
    if is_checked and await _is_well_formed(exchange, text, obstacle) is not True:
        return session.send(original)

    is_implicit = False
    for reading, words in zip(readings, spelled, strict=True):
        verb = words[0]
        is_due = verb in _COMMITS and session.status == b"T" and not is_checked and reading is not readings[-1]
        if is_due and await _is_well_formed(exchange, text, obstacle) is False:
            await exchange.settle(original)
            break
        needs_explicit = verb in ("savepoint", "release") or (verb in _ENDS and words[-2:] == ["and", "chain"])
        if is_implicit and needs_explicit:  # outside a transaction, it gets the error that it should
            await _silently(exchange, b"ROLLBACK")
        elif session.status == b"I" and not needs_explicit and verb not in (*_BEGINS, *_ENDS):
            is_implicit = await _silently(exchange, b"BEGIN")
        is_done = await run(reading, [_ALREADY_IN_TRANSACTION] if is_implicit and verb in _BEGINS else [])
        is_implicit &= session.status != b"I" and not (is_done and verb in _BEGINS)
        if not is_done:
            break
    if is_implicit:
        await _silently(exchange, b"COMMIT")  # which rolls back after an error
    return session.to_client.append(messages.message(b"Z", session.status))


async def _is_well_formed(exchange: Exchange, text: str, obstacle: Callable[[], Awaitable[object]]) -> bool | None:
    """None if there is no telling."""
    request = Request.of("SELECT weproxy.syntax_fault($1)", text.encode())
    verdict = None if await obstacle() else await exchange.fetch(request) == [[None]]
    await exchange.settle(SYNC)
    return verdict


async def _silently(exchange: Exchange, sql: bytes) -> bool:
    return await exchange.settle(messages.query(sql))
