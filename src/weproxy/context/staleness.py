"""How many of their columns' present values the adapted contexts lack."""

import zlib
from collections.abc import Iterator

import psycopg

from weproxy.context.columns import columns_of_context, read_values
from weproxy.context.lexicons import KINDS, MOST_VALUES
from weproxy.planner.plans import counted
from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import scalar

_PATIENCE = "SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = '5s'; SET LOCAL lock_timeout = '1s'"
# A context's adaptations are always computed together.
_KNOWN = """
    SELECT DISTINCT ON (subject) subject, known_values FROM weproxy.adaptations
    WHERE kind = ANY (%s) AND NOT starts_with(summary, 'not in effect') ORDER BY subject
"""


def value_hash(value: str) -> int:
    """For weproxy.adaptations.known_values. Postgres's own hashes may differ after a restore."""
    return zlib.crc32(value.encode()) - 2**31


def may_read_adaptations(connection: Connection) -> bool:
    return bool(scalar(connection, "SELECT has_table_privilege('weproxy.adaptations', 'SELECT')"))


def lacking_values(connection: Connection) -> Iterator[str]:
    """A line for each adapted context, as far as the role may know."""
    if may_read_adaptations(connection):
        for context, known in connection.execute(_KNOWN, ([*KINDS],), binary=True).fetchall():
            if state := _state(connection, context, known):
                yield f"The adaptations of context {context} {state}"


def _state(connection: Connection, context: str, known: list[int] | None) -> str | None:
    remedy = f"weproxy adapt refresh {context}"
    if known is None:
        return f"come from an older release, and may lack values; run: {remedy}"
    try:
        with connection.transaction():
            connection.execute(_PATIENCE)
            columns = columns_of_context(connection, context)
            if not all(column.is_readable for column in columns):
                return None
            values = {value for column in columns for value in read_values(connection, column, MOST_VALUES + 1)}
    except psycopg.Error as error:
        return f"could not be compared with its columns: {error.diag.message_primary}"
    hashes, present = {*known}, "over " * (len(values) > MOST_VALUES) + counted(len(values), "value")
    if lacking := sum(value_hash(value) not in hashes for value in values):
        return f"are missing for {lacking:,} of its {present}; run: {remedy}"
    return f"cover all of its {present}"
