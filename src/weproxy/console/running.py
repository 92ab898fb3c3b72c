"""Run what a user typed, and report what became of each statement."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import psycopg
from psycopg.pq import TransactionStatus

from weproxy.console.executing import NO_COPY, Failure, StatementResult, execute, read_only
from weproxy.console.plans import RunPlan, plan_of
from weproxy.console.tuning import RunSettings, tuned
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.sql.lexer import TooLong, Unterminated
from weproxy.sql.statement import Statement, Use, read_statements

_MOST_NOTICES = 100
_ENDS_TRANSACTIONS = frozenset({"begin", "start", "commit", "end", "rollback", "abort"})
_CANCELLED = Failure("canceling statement due to user request", sqlstate="57014")  # as Postgres says it
_LOST = "The connection was lost, so this statement may or may not have been committed. Check before you run it again."


@dataclass(frozen=True)
class Completed:
    line: int
    status: str  # Postgres's command tag
    is_committed: bool  # by itself. Inside a transaction, a later statement decides.


@dataclass
class RunResult(StatementResult):
    """That of the last statement, or of the first that failed."""

    earlier: Sequence[Completed] = ()
    notices: Sequence[str] = ()
    plan: RunPlan | None = None


def statements_of(text: str) -> list[Statement]:
    try:
        statements = read_statements(text)
    except (Unterminated, TooLong):  # Postgres says where
        return [Statement(text, 0, ())]
    if not statements:
        raise UserError("There is no statement to run.")
    return statements


def tuned_text(text: str, settings: RunSettings) -> str:
    for statement in reversed(statements_of(text)):
        text = (
            text[: statement.offset] + tuned(statement, settings).text + text[statement.offset + len(statement.text) :]
        )
    return text


def run(
    connection: Connection, text: str, settings: RunSettings, may_write: bool, is_stopped: Callable[[], bool]
) -> RunResult:
    statements, earlier, line, counted_to = statements_of(text), list[Completed](), 1, 0
    for statement in statements:
        _check(statement, may_write)
    with nullcontext() if may_write else _leaving_nothing(connection, statements):
        with _noting(connection) as notices:
            for statement in statements:
                is_last, was_idle, started = statement is statements[-1], _is_idle(connection), time.time()
                if is_stopped():  # between two statements, where Postgres cannot report that
                    result = StatementResult(error=_CANCELLED)
                    break
                if (result := _run_one(connection, statement, settings, may_write, is_last)).error or is_last:
                    break
                line, counted_to = line + text.count("\n", counted_to, statement.offset), statement.offset
                earlier.append(Completed(line, result.status, was_idle and _is_idle(connection)))
        if may_write and connection.closed:
            notices.append(_LOST)
        elif may_write and not _is_idle(connection):
            notices.append("The transaction was not committed, so it was rolled back.")
        plan = None
        if not result.error and _runs_a_query(statement):
            query = tuned(statement.bare_query(), settings) if statement.query else None
            plan = plan_of(connection, query, None if result.was_stopped else started)
    return RunResult(**vars(result), earlier=earlier, notices=notices, plan=plan)


def _run_one(
    connection: Connection, statement: Statement, settings: RunSettings, may_write: bool, is_last: bool
) -> StatementResult:
    may_cancel = is_last and not may_write and _runs_a_query(statement)
    try:
        if not may_write:  # Postgres 15 lets an earlier statement RESET it
            connection.execute("SET TRANSACTION READ ONLY" + "; SAVEPOINT console" * may_cancel)
        result = execute(connection, tuned(statement, settings), may_cancel=may_cancel)
        if result.was_stopped:  # its plan needs the settings that the earlier statements made
            connection.execute("ROLLBACK TO console")
    except (psycopg.Error, UserError) as error:
        return StatementResult(error=Failure.of(error))
    return result


def _runs_a_query(statement: Statement) -> bool:
    return statement.use in (Use.RUN, Use.EXECUTE) and not statement.explain


def _is_idle(connection: Connection) -> bool:
    return connection.info.transaction_status is TransactionStatus.IDLE


def _check(statement: Statement, may_write: bool) -> None:
    words = [token.text for token in statement.tokens] or [""]
    if words[0] == "copy" and not {"stdin", "stdout"}.isdisjoint(words):
        raise UserError(NO_COPY)
    if not may_write and (words[0] in _ENDS_TRANSACTIONS or words[:2] == ["prepare", "transaction"]):
        raise UserError(f"A read-only run is one transaction, so {words[0].upper()} needs “Allow writes”.")


@contextmanager
def _leaving_nothing(connection: Connection, statements: Sequence[Statement]) -> Iterator[None]:
    """The connection is used again, and some things outlast a rollback."""
    try:
        with read_only(connection):
            yield
    finally:
        has_prepared = any(token.text == "prepare" for statement in statements for token in statement.tokens[:1])
        with suppress(psycopg.Error):
            connection.execute("SELECT pg_advisory_unlock_all()" + "; DEALLOCATE ALL" * has_prepared)


@contextmanager
def _noting(connection: Connection) -> Iterator[list[str]]:
    def note(notice: psycopg.errors.Diagnostic) -> None:
        notices.extend([f"{notice.severity}: {notice.message_primary}"] * (len(notices) < _MOST_NOTICES))

    notices = list[str]()
    connection.add_notice_handler(note)
    try:
        yield notices
    finally:
        connection.remove_notice_handler(note)
