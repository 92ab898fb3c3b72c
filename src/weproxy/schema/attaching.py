"""Attach and detach the vector columns of a user's own tables."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import psycopg
from psycopg import sql
from psycopg.rows import namedtuple_row

from weproxy.errors import UserError
from weproxy.planner.footprint import Footprint
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import MOST_DIMENSIONS
from weproxy.schema import installation, sharding
from weproxy.schema.findings import findings_on
from weproxy.schema.installation import scalar
from weproxy.schema.locks import with_lock_retries

_TABLE = """
    SELECT c.oid, format('%%I.%%I', nspname, relname) AS name, relkind, relowner::regrole::text AS owner,
           pg_has_role(relowner, 'USAGE') AS is_own, row_security_active(c.oid) AS hides_rows,
           nspname = 'weproxy' AS is_ours, relkind = 'r' AND relhassubclass AS has_children,
           (SELECT min(inhparent::regclass::text) FROM pg_inherits WHERE inhrelid = c.oid) AS parent,
           (SELECT min(oid::regclass::text) FROM pg_class
            WHERE (oid = c.oid OR oid IN (SELECT relid FROM pg_partition_tree(c.oid)))
              AND relpersistence <> 'p') AS unlogged,
           (SELECT format_type(atttypid, atttypmod) FROM pg_attribute
            WHERE attrelid = c.oid AND attname = %s AND NOT attisdropped) AS column_type
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(%s)
"""
_VECTOR_COLUMNS = """
    SELECT concat_ws('.', quote_ident(nspname), quote_ident(relname), quote_ident(attname)), nspname, relname,
           c.oid, attname
    FROM pg_extension JOIN pg_type t ON typnamespace = extnamespace AND typname IN ('vector', 'halfvec')
    JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_type'::regclass, t.oid, 'pg_class'::regclass)
    JOIN pg_attribute ON (attrelid, attnum) = (objid, objsubid)
    JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    WHERE extname = 'vector' AND relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
      AND nspname <> 'weproxy' AND pg_has_role(relowner, 'USAGE')
    ORDER BY 1
"""
# Triggers that are only turned off are someone's choice, and a loader may be at work.
_ATTACHED = """
    SELECT relation::oid, vector_column, CASE
      WHEN NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relation AND tgname = weproxy.logger(name) || '_row')
        OR weproxy.key_types(s) IS NULL THEN 'untracked'
      WHEN name <> weproxy.column_name(relation, vector_column) THEN 'renamed' ELSE 'tracked' END
    FROM weproxy.spaces s WHERE is_attached
    UNION ALL SELECT relation::oid, vector_column, 'tracked' FROM weproxy.sharded_columns
"""
# The columns of each B-tree index, the primary key's first, with whether each can be part of a key.
_INDEXED = """
    SELECT indisunique, indisprimary, array_agg(attname::text ORDER BY place),
           array_agg(weproxy.key_type(attrelid, attname) IS NOT NULL AND indcollation[place] = attcollation
                     ORDER BY place)
    FROM pg_index JOIN pg_class c ON c.oid = indexrelid JOIN pg_am am ON am.oid = relam,
         generate_series(0, indnkeyatts - 1) place, pg_attribute
    WHERE indrelid = %s AND indisvalid AND indpred IS NULL AND indexprs IS NULL AND amname = 'btree'
      AND attrelid = indrelid AND attnum = indkey[place]
    GROUP BY indexrelid, indisunique, indisprimary ORDER BY indisprimary DESC, indexrelid
"""


class Unsuitable(UserError):
    """A column cannot be attached."""

    def __init__(self, subject: str, reason: str, advice: str = "") -> None:
        super().__init__(f"cannot attach {subject}: {reason}{advice}")
        self.reason = reason


@dataclass(frozen=True)
class Attachment:
    name: str
    key: Sequence[str]
    footprint: Footprint | None  # None: its table has foreign partitions, and it has no key, triggers or mirror
    width: int | None  # None: the column has no declared width, and no vector yet
    was_attached: bool
    installation: str  # the SQL that makes the schema weproxy, unless that was there
    table_script: str  # what it adds to the user's table
    schema_script: str  # which must run first
    findings: Sequence[str]  # what will be served, and what will not


@dataclass(frozen=True)
class Detachment:
    name: str
    contexts: Sequence[str]
    removed_schema: bool


def attach(
    connection: Connection, column: str, key: Sequence[str] = (), *, is_dry_run: bool = False, cache: Path | None = None
) -> Attachment:
    """Attach a column, all or nothing, or mend one whose triggers were turned off or whose table was made anew.

    With a `cache`, the proxy is to run on this machine, so a new column must fit here.
    """
    table_name, vector = split_column(connection, column)
    if (installed := installation.installed_version(connection)) and not installation.is_current(installed):
        if is_dry_run:
            raise UserError("the schema weproxy is an older release's; weproxy status brings it up to date")
        installation.install(connection)  # by itself, so that its locks are gone before the table is read

    def attempt() -> Attachment:
        table, oid = _suitable_table(connection, table_name, vector)
        script = installation.install(connection)
        if missing := missing_right(connection):
            raise UserError(missing)
        if not scalar(connection, "SELECT weproxy.vector_type(%s::oid, %s)", oid, vector):
            raise Unsuitable(column, "its type is not pgvector's vector or halfvec")
        name = scalar(connection, "SELECT weproxy.column_name(%s::oid, %s)", oid, vector)
        if sharding.is_sharded(connection, oid):
            return _attach_sharded(connection, name, table, oid, vector, script)
        if sharding.is_listed(connection, table, vector):
            sharding.set_listed(connection, table, vector, False)
        width = suitable_width(connection, oid, vector, column)
        tracked = """SELECT weproxy.key_columns(s)::text[] FROM weproxy.spaces s WHERE name = %s AND relation = %s::oid
                       AND weproxy.signature(s) IS NOT NULL AND weproxy.key_types(s) IS NOT NULL"""
        tracked_key = scalar(connection, tracked, name, oid)
        chosen = _suitable_key(connection, table, oid, [*key] or tracked_key)
        footprint = _footprint(connection, table, chosen, vector, width or 0)
        if cache and not (tracked_key or is_dry_run) and (shortage := footprint.shortage(cache)):
            remedy = "if the proxy runs on another machine, or has its cache on another disk, add --elsewhere"
            raise Unsuitable(column, f"a proxy would need {shortage}; {remedy}")
        register = sql.SQL("SELECT weproxy.register({}, {}, {}, {});").format(table, chosen, vector, width or 1)
        connection.execute(register)
        query = """SELECT weproxy.triggers(s), pg_get_functiondef(to_regproc('weproxy.' || weproxy.logger(name)))
                   FROM weproxy.spaces s WHERE name = %s"""
        triggers, logger = connection.execute(query, (name,)).fetchall()[0]
        made = "".join(f"--   {line}\n" for line in logger.splitlines())
        listing = f"-- This lists the column in weproxy.spaces, and makes:\n{made}{register.as_string()}"
        findings = findings_on(connection, oid, footprint.rows, width)
        if not is_dry_run and tracked_key != chosen:
            connection.execute(triggers.encode())  # last, as writers wait from here to the commit
        return Attachment(name, chosen, footprint, width, tracked_key == chosen, script, triggers, listing, findings)

    return with_lock_retries(connection, attempt, is_dry_run=is_dry_run)


def obstacle_to_logging(connection: Connection, table_name: str, column: str) -> str | None:
    """Why triggers cannot tell which rows of a text column change, if they cannot."""
    try:
        table, oid = _suitable_table(connection, table_name, column)
        _suitable_key(connection, table, oid, None)
    except Unsuitable as refusal:
        return refusal.reason
    return "it has foreign partitions" if sharding.is_sharded(connection, oid) else None


def register_texts(connection: Connection, table_name: str, column: str) -> tuple[str, str]:
    """Give a text column a log. Returns the name of its space, and the SQL for its triggers."""
    table, oid = _suitable_table(connection, table_name, column)
    key = _suitable_key(connection, table, oid, None)
    connection.execute(sql.SQL("SELECT weproxy.register({}, {}, {}, 0)").format(table, key, column))
    query = "SELECT name, weproxy.triggers(s) FROM weproxy.spaces s WHERE name = weproxy.column_name(%s::oid, %s)"
    name, triggers = connection.execute(query, (oid, column)).fetchall()[0]
    return name, triggers


def vector_columns(connection: Connection) -> list[str]:
    """Those of the role's own tables."""
    return [column for column, *_ in connection.execute(_VECTOR_COLUMNS)]


def due_columns(connection: Connection, patterns: Sequence[str]) -> list[str]:
    """Those of them that are attached under a name that they no longer have, or that match and are not attached.

    A pattern is for a table's name, with or without its schema. The renamed come first, as they free their old names.
    """
    installed = installation.installed_version(connection)
    if installed and not installed.is_ours:
        return []
    known = {row[:2]: row[2] for row in connection.execute(_ATTACHED)} if installed else {}
    due = [
        (state is None, column)
        for column, schema, table, *place in connection.execute(_VECTOR_COLUMNS).fetchall()
        if (state := known.get((*place,))) == "renamed"
        or (
            state != "tracked"
            and any(fnmatchcase(f"{schema}.{table}" if "." in one else table, one) for one in patterns)
        )
    ]
    return [column for _, column in sorted(due)]


def detach(connection: Connection, column: str) -> Detachment:
    """If the column was the last space, the schema goes too."""
    table_name, vector = split_column(connection, column)
    if installation.installed_version(connection) is None:
        raise UserError(f"{column} is not attached (no column is)")
    installation.install(connection)
    if sharding.is_listed(connection, table_name, vector):
        sharding.set_listed(connection, table_name, vector, False)
        return Detachment(column, (), _remove_unused_schema(connection))
    query = """SELECT name FROM weproxy.spaces WHERE is_attached AND vector_column = %s
                 AND (relation = to_regclass(%s) OR parse_ident(name) = array_remove(parse_ident(%s), 'public'))"""
    if (name := scalar(connection, query, vector, table_name, column)) is None:
        if scalar(connection, "SELECT to_regclass(%s) IS NULL", table_name):  # a proxy may have seen it go
            return Detachment(f"{column}, whose table is not there", (), _remove_unused_schema(connection))
        known = scalar(connection, "SELECT string_agg(name, ', ' ORDER BY name) FROM weproxy.spaces WHERE is_attached")
        raise UserError(f"{column} is not attached (attached: {known or 'none'})")
    contexts = with_lock_retries(connection, lambda: scalar(connection, "SELECT weproxy.unregister(%s)", name))
    return Detachment(name, contexts, _remove_unused_schema(connection))


def split_column(connection: Connection, column: str) -> tuple[str, str]:
    """The table's name, quoted, and the column's."""
    with suppress(psycopg.DataError), connection.transaction():
        *table, name = scalar(connection, "SELECT parse_ident(%s)", column)
        if len(table) in (1, 2):
            return sql.Identifier(*table).as_string(), name
    raise UserError(f"write {column!r} as table.column or schema.table.column, quoted as in SQL")


def _attach_sharded(connection: Connection, name: str, table: str, oid: int, vector: str, script: str) -> Attachment:
    """It may have been attached before it got its first foreign partition."""
    if scalar(connection, "SELECT true FROM weproxy.spaces WHERE name = %s AND is_attached", name):
        raise UserError(f"{name} has gained a foreign partition since it was attached; detach it first")
    was_attached, listing = (
        sharding.is_listed(connection, table, vector),
        sharding.set_listed(connection, table, vector, True),
    )
    return Attachment(name, (), None, None, was_attached, script, "", listing, [*sharding.findings_on(connection, oid)])


def _footprint(connection: Connection, table: str, key: Sequence[str], vector: str, width: int) -> Footprint:
    query = sql.SQL("SELECT count(*), count({}), coalesce(avg(octet_length(concat(ROW({})))), 0)::float8 FROM {}")
    names = sql.Identifier(vector), sql.SQL(", ").join(map(sql.Identifier, key)), sql.SQL(table)
    ((rows, vectors, key_bytes),) = connection.execute(query.format(*names)).fetchall()
    return Footprint(rows, vectors, width, key_bytes)


def missing_right(connection: Connection) -> str | None:
    """Why the role may attach no column at all, if so."""
    query = """
        SELECT format('%s must run: GRANT EXECUTE ON FUNCTION weproxy.register TO %I', proowner::regrole, current_user)
        FROM pg_proc WHERE oid = 'weproxy.register'::regproc AND NOT has_function_privilege(oid, 'EXECUTE')
    """
    remedy = scalar(connection, query)
    return f"the schema weproxy belongs to another role, so {remedy}" if remedy else None


def suitable_width(connection: Connection, oid: int, vector: str, column: str) -> int | None:
    width: int | None = scalar(connection, "SELECT weproxy.width(%s::oid, %s)", oid, vector)
    if width and width > MOST_DIMENSIONS:
        raise Unsuitable(column, f"it has {width:,} dimensions, and {MOST_DIMENSIONS:,} is the most")
    return width


def _suitable_table(connection: Connection, name: str, vector: str) -> tuple[str, int]:
    """The table's full name and its OID, or a UserError that says why it cannot be attached."""
    table: Any = connection.cursor(row_factory=namedtuple_row).execute(_TABLE, (vector, name)).fetchone()
    if table is None:
        raise UserError(f"there is no table {name}")
    objections = (
        (table.relkind not in "rp", "it is not a table; attach the table that holds the rows"),
        (table.column_type is None, f'it has no column "{vector}"'),
        (table.is_ours, "it is one of weproxy's own; copy the rows to a table of yours"),
        (not table.is_own, f"only its owner can do that; run this as {table.owner}"),
        (table.parent, f"it is a partition or child of {table.parent}; attach the whole partitioned table"),
        (table.has_children, "other tables inherit from it; if they no longer do, run ANALYZE on it first"),
        (table.unlogged, f"{table.unlogged} is unlogged or temporary, so its rows can change without firing a trigger"),
        (table.hides_rows, "row-level security is forced on its owner; attach and serve as a role with BYPASSRLS"),
    )
    if reason := next((reason for applies, reason in objections if applies), None):
        raise Unsuitable(f"a column of {table.name}", reason)
    return table.name, table.oid


def _suitable_key(connection: Connection, table: str, oid: int, wanted: list[str] | None) -> list[str]:
    """A unique key if there is one, and the fewer columns the better.

    Rows that share a key are searched by Postgres. So the first columns of an index will do if they hardly have
    duplicates, as in a partitioned table's primary key (id, created_at).
    """
    indexes = connection.execute(_INDEXED, (oid,)).fetchall()
    primary = {column for _, is_primary, columns, _ in indexes if is_primary for column in columns}
    candidates = [
        (is_unique and count == len(columns), columns[:count])
        for is_unique, _, columns, fits in indexes
        for count in range(1, len(columns) + 1)
        if all(fits[:count]) and (columns[:count] == wanted if wanted else is_unique or primary >= {*columns[:count]})
    ]
    distinct = sql.SQL("SELECT count(*) - count(DISTINCT ({})) <= least(100, count(*) / 10) FROM {}")
    for is_unique, columns in sorted(candidates, key=lambda one: (not one[0], len(one[1]) * (1 if one[0] else -1))):
        listed = sql.SQL(", ").join(map(sql.Identifier, columns))
        if is_unique or scalar(connection, distinct.format(listed, sql.SQL(table))):
            return list(columns)
    culprit = f'"{", ".join(wanted)}" is no' if wanted else "it has no"
    raise Unsuitable(
        f"a column of {table}",
        f"{culprit} key that weproxy can use. That is one or more NOT NULL columns of numbers, uuids or text which have"
        " no duplicates and come first in a B-tree index",
        "; name each with --key",
    )


def _remove_unused_schema(connection: Connection) -> bool:
    is_unused = """SELECT NOT EXISTS (SELECT FROM weproxy.spaces) AND pg_has_role(nspowner, 'USAGE')
                     AND NOT EXISTS (SELECT FROM weproxy.sharded_columns JOIN pg_class c ON c.oid = relation)
                   FROM pg_namespace WHERE nspname = 'weproxy'"""

    def attempt() -> bool:
        connection.execute("LOCK weproxy.spaces, weproxy.sharded_columns IN EXCLUSIVE MODE")
        if is_still_unused := bool(scalar(connection, is_unused)):
            installation.uninstall(connection)
        return is_still_unused

    with suppress(UserError):
        return bool(scalar(connection, is_unused)) and with_lock_retries(connection, attempt)
    return False
