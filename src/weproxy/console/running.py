"""Run what a user typed, and get its plan."""

import re
import selectors
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import psycopg
from psycopg.pq import DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from weproxy.console.sessions import RunCancelled
from weproxy.console.tuning import RunSettings, tuned
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.sql.lexer import TooLong, Unterminated
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement, read_statements

MOST_ROWS, MOST_BYTES = 1000, 8 << 20

_MOST_NOTICES = 100
_INEXACT_TYPES, _EXACT_TYPES = (700, 701, 1700), (20, 21, 23, 26)  # OIDs of numbers
_ENDS_TRANSACTIONS = frozenset({"begin", "start", "commit", "end", "rollback", "abort"})
_NO_COPY = "The console cannot COPY to or from the client. Run the query, and download it as CSV."
_ONLY_VERBOSE = re.compile(r"\s*(Output|Function Call|Query Identifier):")


@dataclass(frozen=True)
class ResultColumn:
    name: str
    is_number: bool
    is_inexact: bool


@dataclass(frozen=True)
class Failure:
    message: str
    detail: str = ""
    hint: str = ""
    sqlstate: str = ""
    position: int | None = None  # in the characters of what the user typed, from 0


@dataclass
class StatementResult:
    columns: Sequence[ResultColumn] = ()
    rows: list[list[str | None]] = field(default_factory=list)  # as Postgres prints them
    is_cut: bool = False
    status: str = ""
    seconds: float = 0
    notices: list[str] = field(default_factory=list)
    error: Failure | None = None


@dataclass(frozen=True)
class ExplainResult:
    weproxy: Sequence[str] = ()
    bound: str = ""
    postgres: str = ""
    error: Failure | None = None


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
) -> StatementResult:
    """The result of the last statement, or of the first that fails."""
    statements, notices = statements_of(text), list[str]()
    for statement in statements:
        _check(statement, may_write)

    def note(notice: psycopg.errors.Diagnostic) -> None:
        notices.extend([f"{notice.severity}: {notice.message_primary}"] * (len(notices) < _MOST_NOTICES))

    connection.add_notice_handler(note)
    try:
        with _as_typed(connection, notices) if may_write else _leaving_nothing(connection, statements):
            for statement in statements:
                if is_stopped():
                    raise RunCancelled
                if not may_write:  # Postgres 15 lets an earlier statement RESET it
                    connection.execute("SET TRANSACTION READ ONLY")
                may_cancel = not may_write and statement is statements[-1]
                if (result := execute(connection, tuned(statement, settings), may_cancel=may_cancel)).error:
                    break
    finally:
        connection.remove_notice_handler(note)
    return replace(result, notices=notices)


def explain(connection: Connection, text: str, settings: RunSettings) -> ExplainResult:
    """The plan of the last statement, after any SET before it. Nothing else runs."""
    *earlier, last = statements_of(text)
    if not last.query:
        raise UserError("Only a query has a plan.")
    with read_only(connection):
        for statement in (statement for statement in earlier if statement.tokens[0].text == "set"):
            if error := execute(connection, Spliced.unchanged(statement)).error:
                return ExplainResult(error=error)
        return explain_query(connection, tuned(last.bare_query(), settings).text)


def explain_query(connection: Connection, query: str) -> ExplainResult:
    result = execute(connection, Spliced(f"EXPLAIN (VERBOSE) {query}", [(0, 0, False)]), sys.maxsize)
    if result.is_cut:
        raise UserError("The plan is longer than 8 MB.")
    lines = [line or "" for (line,) in result.rows]
    own = [line.removeprefix("weproxy: ") for line in lines if line.startswith("weproxy: ")]
    return ExplainResult(
        [line for line in own if not line.startswith("  bound: ")],
        "".join(line.removeprefix("  bound: ") for line in own if line.startswith("  bound: ")),
        "\n".join(line for line in lines if not line.startswith("weproxy: ") and not _ONLY_VERBOSE.match(line)),
        result.error and replace(result.error, position=None),
    )


@contextmanager
def read_only(connection: Connection) -> Iterator[None]:
    """After its first query, a transaction can no longer be made to write. It is rolled back all the same."""
    connection.execute("BEGIN READ ONLY; SELECT")
    try:
        yield
    finally:
        with suppress(psycopg.Error):
            connection.execute("ROLLBACK")


def execute(
    connection: Connection, sql: Spliced, most_rows: int = MOST_ROWS, *, may_cancel: bool = False
) -> StatementResult:
    """Rows past the limits are never held. A statement that writes must run to its end all the same."""
    result, size, started = StatementResult(), 0, time.perf_counter()
    for part in _parts(connection, sql.text):
        if part.status == ExecStatus.FATAL_ERROR:
            result.error = None if result.is_cut and may_cancel else _failure(part, sql)
            continue
        result.columns = result.columns or [_result_column(part, column) for column in range(part.nfields)]
        result.status = _text(part.command_status)
        if part.ntuples and not result.is_cut:
            row = [part.get_value(0, column) for column in range(part.nfields)]
            size += sum(len(value or b"") for value in row)
            result.is_cut = len(result.rows) == most_rows or size > MOST_BYTES
            if not result.is_cut:
                result.rows.append([None if value is None else _text(value) for value in row])
            elif may_cancel:
                connection.cancel_safe()
    result.seconds = time.perf_counter() - started
    return result


def _check(statement: Statement, may_write: bool) -> None:
    words = [token.text for token in statement.tokens] or [""]
    if words[0] == "copy" and not {"stdin", "stdout"}.isdisjoint(words):
        raise UserError(_NO_COPY)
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
def _as_typed(connection: Connection, notices: list[str]) -> Iterator[None]:
    yield
    if connection.info.transaction_status is not TransactionStatus.IDLE:
        notices.append("The transaction was left open, and so it was rolled back.")


def _parts(connection: Connection, sql: str) -> Iterator[PGresult]:
    """One row at a time, and as text. psycopg's own streaming takes only statements that give rows."""
    libpq = connection.pgconn
    libpq.send_query_params(sql.encode(), None)
    libpq.set_single_row_mode()
    with selectors.DefaultSelector() as selector:
        selector.register(libpq.socket, selectors.EVENT_READ)
        while libpq.flush():
            selector.select(0.01)
            libpq.consume_input()
        while True:
            while libpq.is_busy():
                selector.select()
                libpq.consume_input()
            if (part := libpq.get_result()) is None:
                return
            if part.status in (ExecStatus.COPY_IN, ExecStatus.COPY_OUT):
                connection.close()
                raise UserError(_NO_COPY)
            yield part


def _result_column(part: PGresult, column: int) -> ResultColumn:
    kind = part.ftype(column)
    return ResultColumn(_text(part.fname(column)), kind in _INEXACT_TYPES + _EXACT_TYPES, kind in _INEXACT_TYPES)


def _failure(part: PGresult, sql: Spliced) -> Failure:
    fields = DiagnosticField.MESSAGE_DETAIL, DiagnosticField.MESSAGE_HINT, DiagnosticField.SQLSTATE
    detail, hint, sqlstate = (_text(part.error_field(name)) for name in fields)
    position = part.error_field(DiagnosticField.STATEMENT_POSITION)
    message = _text(part.error_field(DiagnosticField.MESSAGE_PRIMARY) or part.error_message)
    return Failure(message, detail, hint, sqlstate, sql.source_of(int(position) - 1) if position else None)


def _text(value: bytes | None) -> str:
    return bytes(value or b"").decode(errors="replace")
