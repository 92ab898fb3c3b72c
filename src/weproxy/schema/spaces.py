"""Load, list and drop spaces."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import psycopg
from psycopg import sql

from weproxy.errors import UserError, did_you_mean
from weproxy.formats import AnomalyCount, VectorBatch
from weproxy.postgres.upstream import Connection
from weproxy.schema import installation, publications
from weproxy.schema.installation import scalar

_SPACE_NAME = re.compile(r"[A-Za-z0-9_][\w-]{0,39}", re.ASCII)
_COPY_HEADER = b"PGCOPY\n\xff\r\n\0" + bytes(8)
_COPY_TRAILER = b"\xff\xff"
_MADE_FROM = """
    SELECT string_agg(made, ', ') FROM (SELECT %s::integer) given (id), LATERAL (
      SELECT 'the space ' || name FROM weproxy.derived_spaces JOIN weproxy.spaces s ON s.id = space
      WHERE given.id = ANY (sources || frame)
      UNION ALL SELECT 'the axis ' || subject FROM weproxy.adaptations
      JOIN weproxy.spaces s ON name = options ->> 'space' WHERE kind = 'axis' AND s.id = given.id
      UNION ALL SELECT kind || ' of context ' || name FROM weproxy.contexts JOIN weproxy.adaptations ON subject = name
      WHERE space = given.id AND kind NOT IN ('align', 'axis')
    ) things (made)
"""
_BLOCKED_DUMP_ROLES = """
    SELECT ARRAY(SELECT rolname::text FROM pg_roles, pg_database WHERE datname = current_database()
                   AND (pg_roles.oid = datdba OR pg_roles.oid IN (SELECT weproxy.dumpers()))
                   AND NOT has_table_privilege(pg_roles.oid, %s, 'SELECT') ORDER BY 1)
"""


class VectorSource(Protocol):
    @property
    def dimensions(self) -> int: ...

    def batches(self) -> Iterable[VectorBatch]: ...


@dataclass(frozen=True)
class LoadResult:
    table: str
    words: int
    duplicates: AnomalyCount | None
    replaced: bool
    lost_indexes: Sequence[str]
    blocked_dump_roles: Sequence[str] = ()  # roles whose dumps of the database may fail for this table


@dataclass(frozen=True)
class SpaceStatus:
    name: str
    table: str
    rows: int | None  # None if the role may not count them
    dimensions: int | None  # None if the column declares none, and has no vector that the role may read
    size: str
    is_tracked: bool


def load(
    connection: Connection,
    name: str,
    source: VectorSource,
    readers: Sequence[str] = (),
    on_replaced: Callable[[], None] = lambda: None,
) -> LoadResult:
    """Make `source` the content of a space, all or nothing. Until it commits, readers go on with the old content."""
    if not _SPACE_NAME.fullmatch(name):
        raise UserError(f"{name!r} cannot name a space: use up to 40 letters, digits, underscores and hyphens")
    for role in readers:
        if role != "public" and not scalar(connection, "SELECT true FROM pg_roles WHERE rolname = %s", role):
            raise UserError(f'cannot grant the space to "{role}": there is no such role')
    installation.install(connection)
    with connection.transaction():
        loaded = fill(connection, name, source)
        query = """INSERT INTO weproxy.contexts SELECT 'default', id FROM weproxy.spaces WHERE name = %s
                   ON CONFLICT DO NOTHING"""
        if connection.execute(query, (name,)).rowcount:
            connection.execute("SELECT weproxy.calibrate('default')")
        for role in readers:
            connection.execute(sql.SQL("GRANT SELECT ON {} TO {}").format(sql.SQL(loaded.table), sql.Identifier(role)))
        loaded = replace(loaded, blocked_dump_roles=scalar(connection, _BLOCKED_DUMP_ROLES, loaded.table))
        connection.execute("SELECT weproxy.admit_dumpers()")
        if loaded.replaced:
            on_replaced()
    return loaded


def fill(connection: Connection, name: str, source: VectorSource) -> LoadResult:
    """Create a space of any name, or replace its words."""
    table = sql.Identifier("weproxy", f"space_{name}")
    vector = sql.SQL(f"{installation.vector_schema(connection)}.vector({source.dimensions})")
    lost_indexes: Sequence[str] = ()
    with connection.transaction():
        connection.execute("SET LOCAL statement_timeout = 0")
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('weproxy.load'), hashtext(%s))", (name,))
        old_dimensions = scalar(connection, "SELECT dimensions FROM weproxy.spaces WHERE name = %s", name)
        if old_dimensions is None:
            publications.refuse_new_tables(connection)
        incoming = table if old_dimensions is None else sql.Identifier("pg_temp", "weproxy_incoming")
        words, duplicates = _copy(connection, incoming, vector, source)
        if old_dimensions is None:
            _create(connection, name, table, source.dimensions)
        else:
            if old_dimensions != source.dimensions:
                lost_indexes = _change_width(connection, name, table, vector, source.dimensions)
            _replace_rows(connection, table, incoming)
            lost_indexes = lost_indexes or _drop_outdated_indexes(connection, name)
            for context in _contexts_of(connection, name):
                connection.execute("CALL weproxy.refresh_aliases(%s)", (context,))
        connection.execute(sql.SQL("ANALYZE {} (word, position)").format(table))
    table_name = scalar(connection, "SELECT relation::text FROM weproxy.spaces WHERE name = %s", name)
    return LoadResult(table_name, words, duplicates, old_dimensions is not None, lost_indexes)


def drop(connection: Connection, name: str) -> None:
    """Drop a space, and `default` with it if that is its only context."""
    installation.require_installed(connection)
    with connection.transaction():
        space, table = find(connection, name)
        if scalar(connection, "SELECT contents = 'values' FROM weproxy.spaces WHERE id = %s", space):
            raise UserError(f"{name} has a context's stored values; detach its columns, or remove its rule")
        if scalar(connection, "SELECT is_attached FROM weproxy.spaces WHERE id = %s", space):
            raise UserError(f"{name} is a column of your own table; run: weproxy detach {shlex.quote(name)}")
        contexts = _contexts_of(connection, name)
        if others := [context for context in contexts if context != "default"]:
            raise UserError(
                f'the contexts {", ".join(others)} use space "{name}"; remove them with rules apply --prune'
            )
        if dependents := scalar(connection, _MADE_FROM, space):
            raise UserError(f'{dependents} would be lost with space "{name}"; see: weproxy adapt list')
        refuse_losing_lexicon(connection, contexts, f'drop space "{name}"')
        try:
            if scalar(connection, "SELECT true FROM pg_class WHERE oid = to_regclass(%s)", table):
                connection.execute(sql.SQL("DROP TABLE {}").format(sql.SQL(table)))
        except psycopg.errors.DependentObjectsStillExist as error:
            raise UserError(f'cannot drop space "{name}": {error.diag.message_detail}') from error
        connection.execute(sql.SQL("DROP FUNCTION {}").format(sql.Identifier("weproxy", f"match_{space}")))
        connection.execute("SELECT weproxy.stop_logging(s) FROM weproxy.spaces s WHERE id = %s", (space,))
        connection.execute("DELETE FROM weproxy.adaptations WHERE (kind, subject) = ('align', %s)", (name,))
        connection.execute("DELETE FROM weproxy.contexts WHERE space = %s", (space,))
        connection.execute("DELETE FROM weproxy.spaces WHERE id = %s", (space,))


def find(connection: Connection, name: str) -> tuple[int, str]:
    """A space's id and table."""
    query = "SELECT id, relation::text FROM weproxy.spaces WHERE %s IN (name, 'public.' || name)"
    row = connection.execute(query, (name,)).fetchone()
    if row is None:
        known = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.spaces ORDER BY name)")
        listed = ", ".join(known) or "none"
        raise UserError(f'there is no space "{name}" (spaces: {listed}){did_you_mean(name, known)}')
    return row[0], row[1]


def refuse_losing_lexicon(connection: Connection, contexts: Sequence[str], action: str) -> None:
    """Aliases can be computed again, but rows that a user put in the lexicon cannot."""
    query = "SELECT context FROM weproxy.lexicon WHERE context = ANY (%s) AND alias_of IS NULL LIMIT 1"
    if context := scalar(connection, query, list(contexts)):
        raise UserError(f'cannot {action}: context "{context}" has your rows in weproxy.lexicon; delete them first')


def statuses(connection: Connection) -> list[SpaceStatus]:
    # weproxy.spaces has the width that the indexes were built for. The column may have got another since.
    rows = connection.execute("""
        SELECT name, relation::text, is_readable,
               CASE WHEN weproxy.vector_type(relation, vector_column) IS NULL THEN NULL
                    WHEN is_readable THEN weproxy.width(relation, vector_column)
                    ELSE (SELECT nullif(atttypmod, -1) FROM pg_attribute
                          WHERE attrelid = relation AND attname = vector_column) END,
               coalesce(pg_size_pretty(coalesce(
                 (SELECT sum(pg_total_relation_size(relid)) FROM pg_partition_tree(relation)),
                 pg_total_relation_size(relation))), ''),
               weproxy.signature(s) IS NOT NULL
        FROM weproxy.spaces s, LATERAL (SELECT s.id IN (SELECT id FROM weproxy.readable_spaces)) access (is_readable)
        WHERE contents = 'vectors' ORDER BY name
    """).fetchall()
    count = sql.SQL("SELECT count(*) FROM {}")
    return [
        SpaceStatus(name, table, scalar(connection, count.format(sql.SQL(table))) if is_readable else None, *rest)
        for name, table, is_readable, *rest in rows
    ]


def _contexts_of(connection: Connection, space: str) -> list[str]:
    query = "SELECT c.name FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space WHERE s.name = %s ORDER BY 1"
    return [name for (name,) in connection.execute(query, (space,))]


def _copy(
    connection: Connection, table: sql.Identifier, vector: sql.SQL, source: VectorSource
) -> tuple[int, AnomalyCount | None]:
    """Create `table` and fill it. Returns the number of words, and the duplicates dropped."""
    connection.execute(
        sql.SQL("""
            CREATE TABLE {table} (word text COLLATE "C" NOT NULL, embedding {vector}, position bigint);
            ALTER TABLE {table} ALTER embedding SET STORAGE MAIN
        """).format(table=table, vector=vector)
    )
    cursor = connection.cursor()
    statement = sql.SQL("COPY {} FROM STDIN (FORMAT binary, FREEZE)").format(table)
    with cursor.copy(statement) as copy:
        copy.write(_COPY_HEADER)
        for batch in source.batches():
            copy.write(_copy_rows(batch))
        copy.write(_COPY_TRAILER)
    add_key = sql.SQL("ALTER TABLE {} ADD PRIMARY KEY (word)").format(table)
    with suppress(psycopg.errors.UniqueViolation), connection.transaction():
        connection.execute(add_key)
        return cursor.rowcount, None
    duplicates = _drop_duplicates(connection, table)
    connection.execute(add_key)
    return cursor.rowcount - duplicates.count, duplicates


def _drop_duplicates(connection: Connection, table: sql.Identifier) -> AnomalyCount:
    """Of equal words the first stays. Postgres finds them, so memory here stays flat."""
    query = sql.SQL("""
        WITH ranked AS (SELECT ctid, row_number() OVER (PARTITION BY word ORDER BY position) FROM {table}),
        removed AS (DELETE FROM {table} WHERE ctid IN (SELECT ctid FROM ranked WHERE row_number > 1) RETURNING position)
        SELECT count(*), min(position) FROM removed
    """)
    # The table has no key yet, and a publication refuses deletes from one without a replica identity.
    connection.execute(sql.SQL("ALTER TABLE {} REPLICA IDENTITY FULL").format(table))
    dropped = AnomalyCount(*connection.execute(query.format(table=table)).fetchall()[0])
    connection.execute(sql.SQL("ALTER TABLE {} REPLICA IDENTITY DEFAULT").format(table))
    return dropped


def _copy_rows(batch: VectorBatch) -> bytes:
    """Rows in COPY's binary format. All that follows the word has a fixed size, so numpy writes it."""
    count, width = batch.vectors.shape
    vector = [("vector_size", ">i4"), ("width", ">i2"), ("unused", ">i2"), ("values", ">f4", (width,))]
    tails = np.zeros(count, [*vector, ("position_size", ">i4"), ("position", ">i8")])
    tails["vector_size"], tails["width"], tails["values"] = 4 + 4 * width, width, batch.vectors
    tails["position_size"], tails["position"] = 8, batch.positions
    words = (word.encode() for word in batch.words)
    return b"".join(
        b"\0\3%b%b%b" % (len(word).to_bytes(4), word, tail.tobytes()) for word, tail in zip(words, tails, strict=True)
    )


def _create(connection: Connection, name: str, table: sql.Identifier, dimensions: int) -> None:
    connection.execute(
        sql.SQL("""
            CREATE INDEX ON {table} (weproxy.spelling(word)) INCLUDE (word, position)
            WHERE weproxy.has_direction(embedding);
            INSERT INTO weproxy.spaces (name, relation, key_column, vector_column, dimensions)
            VALUES ({name}, {table_name}, 'word', 'embedding', {dimensions});
            SELECT weproxy.track(s), weproxy.write_matcher(s) FROM weproxy.spaces s WHERE name = {name}
        """).format(table=table, table_name=table.as_string(), name=name, dimensions=dimensions)
    )


def _change_width(
    connection: Connection, name: str, table: sql.Identifier, vector: sql.SQL, dimensions: int
) -> list[str]:
    """Returns the names of the indexes that it drops, as they fit only the old width."""
    refuse_losing_lexicon(connection, _contexts_of(connection, name), f'change the width of space "{name}"')
    try:
        connection.execute(sql.SQL("ALTER TABLE {} ALTER embedding TYPE {} USING NULL").format(table, vector))
    except psycopg.errors.FeatureNotSupported as error:
        raise UserError(f'cannot change the width of space "{name}": {error.diag.message_detail}') from error
    space = scalar(
        connection, "UPDATE weproxy.spaces SET dimensions = %s WHERE name = %s RETURNING id", dimensions, name
    )
    query = "DELETE FROM weproxy.indexes WHERE space = %s RETURNING name"
    return [index for (index,) in connection.execute(query, (space,))]


def _drop_outdated_indexes(connection: Connection, name: str) -> list[str]:
    """An outdated index's codebooks would tell the space's readers of vectors that it no longer has."""
    query = """DELETE FROM weproxy.indexes i WHERE CASE WHEN space = (SELECT id FROM weproxy.spaces WHERE name = %s)
               THEN weproxy.drift(i) > 0.5 END RETURNING name"""
    return [index for (index,) in connection.execute(query, (name,))]


def _replace_rows(connection: Connection, table: sql.Identifier, incoming: sql.Identifier) -> None:
    """Changing rows in place keeps grants, policies, views and rows that refer to a word, and blocks no reader."""
    connection.execute(
        sql.SQL("""
            LOCK {table} IN EXCLUSIVE MODE;
            DELETE FROM {table} old WHERE NOT EXISTS (SELECT FROM {incoming} new WHERE new.word = old.word);
            INSERT INTO {table} (word, embedding, position) SELECT * FROM {incoming}
            ON CONFLICT (word) DO UPDATE SET embedding = excluded.embedding, position = excluded.position;
            DROP TABLE {incoming}
        """).format(table=table, incoming=incoming)
    )
