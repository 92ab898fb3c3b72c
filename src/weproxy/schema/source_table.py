"""Read word vectors from a table or view, such as FREDDY's, in place of a file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np
import psycopg
from psycopg import sql

from weproxy.formats import VectorFile
from weproxy.formats.reader import FormatError, blaming
from weproxy.formats.rows import Decoder, Numbers, Row, RowReader
from weproxy.postgres.upstream import Connection, connect
from weproxy.schema.installation import scalar

_ROWS_PER_FETCH = 500
# Without the last two, a scan may join another one halfway through the table, or follow an index.
_BEGIN = """
    BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;
    SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
    SET LOCAL synchronize_seqscans = off; SET LOCAL enable_indexonlyscan = off
"""
_RELATION = """
    SELECT c.oid::regclass::text, nullif(greatest(reltuples, 0), 0)::bigint,
           ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped
                 ORDER BY attnum),
           (SELECT attname FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND conkey = ARRAY[attnum]
            WHERE conrelid = c.oid AND contype = 'p' AND atttypid = ANY ('{int2, int4, int8}'::regtype[]))
    FROM pg_class c WHERE c.oid = to_regclass(%s) AND relkind IN ('r', 'p', 'v', 'm', 'f')
"""
_TYPE = """
    SELECT CASE WHEN typcategory = 'S' THEN 'text' WHEN typname = 'vector' THEN 'vector' ELSE oid::regtype::text END
    FROM pg_type WHERE oid = %s
"""
# The locks of an open cursor show every table that it reads, also behind views.
_READS_SPACE = """
    SELECT true FROM pg_locks JOIN pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND relnamespace = to_regnamespace('weproxy') AND relname = 'space_' || %s
"""


@dataclass(frozen=True)
class SourceTable:
    name: str  # as in SQL
    key: str
    vector: str


@dataclass(frozen=True)
class _TableDescription:
    quoted_name: str
    estimated_rows: int | None
    columns: list[str]
    integer_key: str | None


@contextmanager
def open_table(
    database: str,
    table: SourceTable,
    space: str,
    *,
    limit: int | None,
    prefix: str,
    on_progress: Callable[[int, int | None], None],
) -> Iterator[VectorFile]:
    """As `open_vectors`, for loading into `space`. It has its own connection, as the loader's is busy with COPY."""
    connection = connect(database)
    # The connection closes first, and with no COMMIT, so that no error can follow a load that has succeeded.
    with connection.cursor("source", binary=True) as cursor, closing(connection):
        connection.execute(_BEGIN)
        name = f"table {table.name}"
        with blaming(name), _explaining(connection):
            relation = _find(connection, table)
            query, decode = _query(connection, table, relation)
            cursor.itersize = _ROWS_PER_FETCH
            reader = TableReader(
                _numbered(cursor.execute(query)), decode, "row", prefix.encode(errors="surrogateescape")
            )
            if scalar(connection, _READS_SPACE, space):
                raise FormatError(f'its rows are those of space "{space}" itself; load them into another space')
        yield VectorFile(name, reader, limit, lambda: on_progress(reader.position, relation.estimated_rows))


class TableReader(RowReader):
    missing_vectors = "NULL vectors skipped"


def _numbered(rows: Iterable[tuple[bytes, bytes | None]]) -> Iterator[Row]:
    try:
        for position, (key, value) in enumerate(rows, 1):
            yield position, key, value
    except psycopg.Error as error:
        raise _unreadable(error) from error


def _unreadable(error: psycopg.Error) -> FormatError:
    return FormatError(f"cannot be read: {error.diag.message_primary or error}")


@contextmanager
def _explaining(connection: Connection) -> Iterator[None]:
    try:
        yield
    except psycopg.errors.InsufficientPrivilege as error:
        role = sql.Identifier(connection.info.user).as_string()
        raise FormatError(f"{_unreadable(error)}; {role} needs SELECT on it, and USAGE on its schema") from error
    except psycopg.Error as error:
        raise _unreadable(error) from error


def _find(connection: Connection, table: SourceTable) -> _TableDescription:
    if (row := connection.execute(_RELATION, (table.name,)).fetchone()) is None:
        raise FormatError(f'there is no such table or view in database "{connection.info.dbname}"')
    relation = _TableDescription(*row)
    for option, column in (("--key", table.key), ("--vector", table.vector)):
        if column not in relation.columns:
            raise FormatError(f'it has no column "{column}"; give {option} one of: {", ".join(relation.columns)}')
    return relation


def _query(connection: Connection, table: SourceTable, relation: _TableDescription) -> tuple[sql.Composed, Decoder]:
    key, vector = sql.Identifier("source", table.key), sql.Identifier("source", table.vector)
    source = sql.SQL("FROM {} source").format(sql.SQL(relation.quoted_name))
    # A result's description, unlike the catalog, gives a domain as its base type.
    columns = connection.execute(sql.SQL("SELECT {}, {} {} LIMIT 0").format(key, vector, source)).description or ()
    key_type, vector_type = (scalar(connection, _TYPE, column.type_code) for column in columns)
    if key_type != "text":
        raise FormatError(f'column "{table.key}" has type {key_type}; --key needs a text type')
    if vector_type not in _ENCODINGS:
        raise FormatError(f'column "{table.vector}" has type {vector_type}; --vector needs {" or ".join(_ENCODINGS)}')
    expression, decode = _ENCODINGS[vector_type]
    query = sql.SQL("SELECT convert_to(coalesce({}::text, ''), 'UTF8'), {} {}").format(
        key, sql.SQL(expression).format(vector), source
    )
    if relation.integer_key:
        query += sql.SQL(" ORDER BY {}").format(sql.Identifier("source", relation.integer_key))
    return query, decode


def _from_bytea(value: bytes) -> Numbers:
    if len(value) % 4:
        raise FormatError(f"its {len(value):,} bytes are no multiple of 4, so they are not float32 values")
    return np.frombuffer(value, "<f4")


def _from_pgvector(value: bytes) -> Numbers:
    return np.frombuffer(value, ">f4", offset=4)


def _from_array(number: str) -> Decoder:
    """Postgres sends the count of axes, 8 other bytes, 8 for each axis, and then each element after its size."""
    element = np.dtype([("size", ">i4"), ("value", number)])

    def decode(value: bytes) -> Numbers:
        if (axes := int.from_bytes(value[:4])) > 1:
            raise FormatError("it is an array of arrays, not a vector")
        return np.frombuffer(value, element, offset=12 + 8 * axes)["value"]

    return decode


# For each type, what to select and how to read it. A NULL element would have no bytes, and shift those after it.
_ARRAY = "array_send(array_replace({}, NULL, 'NaN'))"
_ENCODINGS: dict[str, tuple[str, Decoder]] = {
    "bytea": ("{}", _from_bytea),
    "real[]": (_ARRAY, _from_array(">f4")),
    "double precision[]": (_ARRAY, _from_array(">f8")),
    "vector": ("{}", _from_pgvector),  # psycopg hands over the bytes of a type that it does not know
}
