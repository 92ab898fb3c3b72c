"""Keep each store's columns in line with its context's rule, and have their changes logged.

A context with a model stores all of its columns. One with word vectors stores those that are large or attached.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from weproxy.context.columns import TableColumn, columns_of, columns_of_context, estimated_rows, find_column
from weproxy.context.descriptions import read_description
from weproxy.errors import UserError, did_you_mean
from weproxy.postgres.upstream import Connection
from weproxy.schema import attaching, installation, publications
from weproxy.schema.installation import scalar
from weproxy.schema.locks import with_lock_retries

WORTH_STORING = 5000  # rows; matching fewer to word vectors takes a search about a second

_STORED = """
    SELECT id, relation::oid, column_name, column_name = ANY (weproxy.column_names(relation))
    FROM weproxy.stored_columns WHERE space = %s ORDER BY id
"""
_UNLOGGED = """
    SELECT c.id, relation::text, column_name, weproxy.column_name(relation, column_name) FROM weproxy.stored_columns c
    WHERE column_name = ANY (weproxy.column_names(relation)) AND NOT EXISTS (
      SELECT FROM weproxy.spaces s JOIN pg_trigger ON tgrelid = s.relation AND tgname = weproxy.logger(name) || '_row'
      WHERE s.id = log AND (s.relation, vector_column) = (c.relation, column_name) AND weproxy.key_types(s) IS NOT NULL)
    ORDER BY 4
"""
_UNUSED_LOGS = """
    SELECT name FROM weproxy.spaces s WHERE contents = 'texts' AND NOT EXISTS (
      SELECT FROM weproxy.stored_columns WHERE (relation, column_name) = (s.relation, vector_column))
"""
_SET_LOG = """
    WITH changed AS (
      UPDATE weproxy.stored_columns c SET log = s.id, token = NULL, signature = NULL,
        reads = ARRAY(SELECT DISTINCT unnest(column_name || fields || weproxy.key_columns(s)))
      FROM weproxy.spaces s WHERE c.id = %s AND s.name = %s RETURNING space)
    UPDATE weproxy.stores SET epoch = gen_random_uuid() WHERE space IN (TABLE changed)
"""
_FORGET_LOG = """
    WITH changed AS (
      UPDATE weproxy.stored_columns SET log = NULL, token = NULL, signature = NULL,
        reads = ARRAY(SELECT DISTINCT unnest(column_name || fields))
      WHERE id = %s AND (log IS NOT NULL OR NOT reads <@ (column_name || fields)) RETURNING id, space),
    rekeyed AS (  -- the old keys are no longer behind a right
      UPDATE weproxy.stored_rows SET key = gen_random_uuid() WHERE source IN (SELECT id FROM changed))
    UPDATE weproxy.stores SET epoch = gen_random_uuid() WHERE space IN (SELECT space FROM changed)
"""


@dataclass(frozen=True)
class _StoredColumn:
    id: int
    oid: int
    name: str
    exists: bool


def store_of(connection: Connection, context: str) -> int:
    """The space of the context's store, which is made if it is not there yet."""
    if (space := scalar(connection, "SELECT space FROM weproxy.stores WHERE context = %s", context)) is None:
        publications.refuse_new_tables(connection)
        space = scalar(connection, "SELECT weproxy.create_store(%s)", context)
    return int(space)


def check_storable(connection: Connection, column: TableColumn, describe: str | None) -> None:
    if not column.is_text:
        raise UserError(f"{column} holds no text")
    if not column.is_stored:
        raise UserError(f"{column} is not a column of a table; list the column of the table that holds the rows")
    siblings = columns_of(connection, column.oid)
    for name in (column.name, *(read_description(describe).fields if describe else ())):
        if name not in siblings:
            raise UserError(f'describe names "{name}", which {column.table} lacks{did_you_mean(name, siblings)}')
        if not siblings[name].is_readable:
            raise UserError(f"the role may not read {siblings[name]}")


def large_columns(connection: Connection, columns: Sequence[TableColumn]) -> list[TableColumn]:
    """Those that are worth storing, and whose changes can be logged."""
    plain = (one for one in columns if one.is_text and one.is_stored and one.is_readable and not one.is_array)
    large = (one for one in plain if estimated_rows(connection, one) >= WORTH_STORING)
    return [one for one in large if not attaching.obstacle_to_logging(connection, one.relation, one.name)]


def sync(connection: Connection, context: str | None = None, added: Collection[TableColumn] = ()) -> None:
    """For one context, which may get some columns stored, or else for all. The caller has locked weproxy.contexts."""
    if context and added:
        store_of(connection, context)
    query = """SELECT s.space, context, c.name IS NOT NULL, model IS NOT NULL, describe
               FROM weproxy.stores s LEFT JOIN weproxy.contexts c ON c.name = context
               WHERE context = coalesce(%s, context) ORDER BY 1 FOR NO KEY UPDATE OF s"""
    for space, name, has_context, has_model, describe in connection.execute(query, (context,)).fetchall():
        listed = columns_of_context(connection, name) if has_context else []
        kept = _sync_columns(connection, space, listed, listed if has_model else added, describe)
        if not (has_model or (has_context and kept)):
            connection.execute("SELECT weproxy.drop_store(%s)", (space,))


def start_over(connection: Connection, context: str, has_other_model: bool) -> None:
    """The context has another model or description. Its columns are stored anew by the next `sync`."""
    for table in ("stored_columns", "axes")[: 1 + has_other_model]:
        query = f"DELETE FROM weproxy.{table} WHERE space = (SELECT space FROM weproxy.stores WHERE context = %s)"
        connection.execute(query, (context,))
    connection.execute("SELECT weproxy.empty_store(space) FROM weproxy.stores WHERE context = %s", (context,))


def log_changes(connection: Connection) -> Iterator[str]:
    """Give the stored columns their triggers, and take away those that no store needs. Says which can have none.

    It takes strong locks, so each table gets a transaction of its own.
    """
    for source, table, column, name in connection.execute(_UNLOGGED).fetchall():
        if obstacle := attaching.obstacle_to_logging(connection, table, column):
            connection.execute(_FORGET_LOG, (source,))
            yield f"{name} gets no triggers, so each search first checks all its rows for changes: {obstacle}"
        else:
            with_lock_retries(connection, partial(_log, connection, source, table, column))
    for (name,) in connection.execute(_UNUSED_LOGS).fetchall():
        with_lock_retries(connection, partial(connection.execute, "SELECT weproxy.unregister(%s)", (name,)))


def is_text(connection: Connection, written: str) -> bool:
    with suppress(UserError):
        return (column := find_column(connection, written)).is_text and not column.is_array
    return False


def attach(connection: Connection, written: str) -> str:
    """Store a text column's values. Returns its context, which is `default` if no rule lists it."""
    installation.require_owner(connection, "attach a text column")
    with connection.transaction():
        connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        column = find_column(connection, written)
        if obstacle := attaching.obstacle_to_logging(connection, column.relation, column.name):
            raise attaching.Unsuitable(written, obstacle)
        query = "SELECT context FROM weproxy.ruled_columns WHERE (relation, column_name) = (%s::oid, %s)"
        if not (context := scalar(connection, query, column.oid, column.name)):
            query = """INSERT INTO weproxy.context_columns SELECT %s, %s, %s, name FROM weproxy.contexts
                       WHERE name = 'default' RETURNING context"""
            if not (context := scalar(connection, query, *column.address)):
                raise UserError(f"{written} has no context; load word vectors, or list it in a rule with a model")
            connection.execute("CALL weproxy.pin_columns()")
        query = "SELECT describe FROM weproxy.contexts WHERE name = %s"
        check_storable(connection, column, scalar(connection, query, context))
        sync(connection, context, [column])
        connection.execute("SELECT weproxy.admit_dumpers()")
    [*log_changes(connection)]
    return str(context)


def detach(connection: Connection, written: str) -> bool:
    """Stop storing a text column's values. False if they are not stored."""
    table, name = attaching.split_column(connection, written)
    query = """SELECT sc.id, context, model IS NOT NULL FROM weproxy.stored_columns sc JOIN weproxy.stores USING (space)
               JOIN weproxy.contexts c ON c.name = context WHERE (relation, column_name) = (to_regclass(%s), %s)"""
    if not installation.is_current(installation.installed_version(connection)):
        return False
    if not (found := connection.execute(query, (table, name)).fetchone()):
        return False
    source, context, has_model = found
    if has_model:
        raise UserError(f'context "{context}" has a model, and so stores {written}; take the column out of its rule')
    with connection.transaction():
        connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        _remove(connection, source)
        sync(connection, context)
    [*log_changes(connection)]
    return True


def _sync_columns(
    connection: Connection,
    space: int,
    listed: Sequence[TableColumn],
    wanted: Collection[TableColumn],
    describe: str | None,
) -> int:
    """Returns how many columns the store is left with."""
    stored = [_StoredColumn(*row) for row in connection.execute(_STORED, (space,))]
    others = [
        column for column in listed if not any((one.oid, one.name) == (column.oid, column.name) for one in stored)
    ]
    query = "SELECT true FROM weproxy.missing_columns JOIN weproxy.stores USING (context) WHERE space = %s"
    awaits_a_column, count = scalar(connection, query, space), len(stored)
    for old in (one for one in stored if not any((one.oid, one.name) == (c.oid, c.name) for c in listed)):
        successors = (new for new in others if new.name == old.name or (new.oid == old.oid and not old.exists))
        if successor := next(successors, None):
            others.remove(successor)
            _store(connection, space, successor, describe, old.id)
        elif old.exists or not awaits_a_column:
            _remove(connection, old.id)
            count -= 1
    for column in (added := [column for column in others if column in wanted]):
        _store(connection, space, column, describe, None)
    return count + len(added)


def _store(connection: Connection, space: int, column: TableColumn, describe: str | None, source: int | None) -> None:
    """In place of a `source` that was renamed or made anew. Its rows stay where they are the same."""
    template, fields = read_description(describe) if describe else (None, [])
    values = column.oid, column.name, template, fields, sorted({column.name, *fields})
    names, places = "relation, column_name, template, fields, reads", "%s::oid, %s, %s, %s::name[], %s::name[]"
    if source is None:
        connection.execute(
            f"INSERT INTO weproxy.stored_columns (space, {names}) VALUES (%s, {places})", (space, *values)
        )
        return
    query = f"UPDATE weproxy.stored_columns SET ({names}, log, token, signature) = ({places}, NULL, NULL, NULL)"
    connection.execute(f"{query} WHERE id = %s", (*values, source))
    connection.execute("SELECT weproxy.sweep(c, true) FROM weproxy.stored_columns c WHERE id = %s", (source,))


def _remove(connection: Connection, source: int) -> None:
    connection.execute("SELECT weproxy.sweep(c, false) FROM weproxy.stored_columns c WHERE id = %s", (source,))
    connection.execute("DELETE FROM weproxy.stored_columns WHERE id = %s", (source,))


def _log(connection: Connection, source: int, table: str, column: str) -> None:
    connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
    name, triggers = attaching.register_texts(connection, table, column)
    connection.execute(_SET_LOG, (source, name))
    connection.execute(triggers.encode())  # last, as writers wait from here to the commit
