"""Send one statement, and read its rows as Postgres prints them."""

import selectors
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg
from psycopg.postgres import types
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult
from psycopg.rows import dict_row

from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.sql.splice import Spliced

MOST_ROWS, MOST_BYTES = 1000, 8 << 20
NO_COPY = "The console cannot COPY to or from the client. Run the query, and download it as CSV."

_PATIENCE_SECONDS = 1.0  # for the rows past the limits, before a statement that only reads is cancelled
_INEXACT = {types[name].oid for name in ("float4", "float8", "numeric")}
_NUMBERS = _INEXACT | {types[name].oid for name in ("int2", "int4", "int8", "oid")}
_SIGNED = _NUMBERS | {
    types[name].oid for name in ("money", "interval", "date", "timestamp", "timestamptz", "json", "jsonb")
}


@dataclass(frozen=True)
class ResultColumn:
    name: str
    is_number: bool
    is_inexact: bool
    is_signed: bool = False  # a leading minus is its value's sign, and never starts a spreadsheet's formula


@dataclass(frozen=True)
class Failure:
    message: str
    detail: str = ""
    hint: str = ""
    sqlstate: str = ""
    position: int | None = None  # in the characters of what the user typed, from 0

    @classmethod
    def of(cls, error: psycopg.Error | UserError) -> "Failure":
        if isinstance(error, UserError):
            return cls(str(error))
        found, message = error.diag, error.diag.message_primary or str(error).partition("\n")[0]
        return cls(message, found.message_detail or "", found.message_hint or "", error.sqlstate or "")


@dataclass
class StatementResult:
    columns: Sequence[ResultColumn] = ()
    rows: list[list[str | None]] = field(default_factory=list)  # as Postgres prints them
    row_count: int = 0  # with those past the limits
    is_cut: bool = False
    was_stopped: bool = False  # for having too many rows
    status: str = ""
    seconds: float = 0
    error: Failure | None = None


@contextmanager
def read_only(connection: Connection) -> Iterator[None]:
    """After its first query, a transaction can no longer be made to write. It is rolled back all the same."""
    connection.execute("BEGIN READ ONLY; SELECT")
    try:
        yield
    finally:
        with suppress(psycopg.Error):
            connection.execute("ROLLBACK")


def records(connection: Connection, query: str) -> list[dict[str, Any]]:
    """In binary, as a user's statement may have changed the style of dates."""
    return connection.cursor(row_factory=dict_row, binary=True).execute(query.encode()).fetchall()


def execute(
    connection: Connection, sql: Spliced, most_rows: int = MOST_ROWS, *, may_cancel: bool = False
) -> StatementResult:
    """Rows past the limits are never held. A statement that writes must run to its end all the same."""
    result, size, started = StatementResult(), 0, time.perf_counter()
    for part in _parts(connection, sql.text):
        if part.status == ExecStatus.FATAL_ERROR:
            result.error = None if result.was_stopped else result.error or _failure(part, sql)
            continue
        result.columns = result.columns or [_result_column(part, column) for column in range(part.nfields)]
        result.status = _text(part.command_status)
        result.row_count += part.ntuples
        if part.ntuples and not result.is_cut:
            row = [part.get_value(0, column) for column in range(part.nfields)]
            size += sum(len(value or b"") for value in row)
            result.is_cut = len(result.rows) == most_rows or size > MOST_BYTES
            if not result.is_cut:
                result.rows.append([None if value is None else _text(value) for value in row])
        elif part.ntuples and may_cancel and time.perf_counter() - started > _PATIENCE_SECONDS:
            result.was_stopped, may_cancel = True, False
            connection.cancel_safe()
    result.seconds = time.perf_counter() - started
    return result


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
                raise UserError(NO_COPY)
            yield part


def _result_column(part: PGresult, column: int) -> ResultColumn:
    kind = part.ftype(column)
    return ResultColumn(_text(part.fname(column)), kind in _NUMBERS, kind in _INEXACT, kind in _SIGNED)


def _failure(part: PGresult, sql: Spliced) -> Failure:
    fields = DiagnosticField.MESSAGE_DETAIL, DiagnosticField.MESSAGE_HINT, DiagnosticField.SQLSTATE
    detail, hint, sqlstate = (_text(part.error_field(name)) for name in fields)
    position = part.error_field(DiagnosticField.STATEMENT_POSITION)
    message = _text(part.error_field(DiagnosticField.MESSAGE_PRIMARY) or part.error_message)
    return Failure(message, detail, hint, sqlstate, sql.source_of(int(position) - 1) if position else None)


def _text(value: bytes | None) -> str:
    return bytes(value or b"").decode(errors="replace")
