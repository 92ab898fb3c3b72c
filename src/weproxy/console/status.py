"""What a role can see of the proxy's state. Every part is read with that role's own rights."""

import shlex
from collections.abc import Callable
from functools import partial
from typing import Any

import psycopg

from weproxy.console.executing import Failure, read_only, records
from weproxy.context.columns import TableColumn, estimated_rows, find_column
from weproxy.context.progress import store_statuses
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import attaching, indexes, installation, sharding, spaces
from weproxy.schema.findings import findings_on
from weproxy.schema.installation import scalar

Records = list[dict[str, Any]]

_MOST_RECORDS, _MOST_COLUMNS = 200, 50
_PATIENCE = "SET LOCAL lock_timeout = '500ms'; SET LOCAL statement_timeout = '10s'"
_LOCKED = """
    SELECT string_agg(DISTINCT format('%s is locked by process %s', relation::regclass, pid), '; ')
    FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_database d ON d.oid = database
    WHERE mode = 'AccessExclusiveLock' AND datname = current_database() AND relkind IN ('r', 'p')
"""
_WHY_UNREADABLE = """
    SELECT name, CASE
      WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = relation) THEN 'its table was dropped'
      WHEN EXISTS (SELECT unnest(ARRAY[key_column, vector_column] || more_key_columns)
                   EXCEPT SELECT attname FROM pg_attribute WHERE attrelid = relation)
        THEN 'its vector or key column was dropped or renamed'
      WHEN row_security_active(relation) THEN 'row-level security hides rows from this role'
      ELSE 'this role may not read it' END
    FROM weproxy.spaces
"""


def read(connection: Connection) -> dict[str, Any]:
    """A part that fails or has to wait is left empty, with the reason in `problems`, so that the others still show."""
    is_installed = installation.installed_version(connection) is not None
    parts: dict[str, Callable[[Connection], Any]] = {
        "spaces": _spaces if is_installed else _nothing,
        "stores": _stores if is_installed else _nothing,
        "indexes": _indexes if is_installed else _nothing,
        "attachable": partial(_attachable, is_installed=is_installed),
        **{name: partial(records, query=f"SHOW weproxy.{name}") for name in ("mirrors", "mirror_indexes", "stats")},
        **{name: partial(_costliest, report=name) for name in ("statements", "shadow")},
    }
    found, problems = {name: Records() for name in parts}, dict[str, str]()
    for name, part in parts.items():
        try:
            with read_only(connection):
                connection.execute(_PATIENCE)
                found[name] = part(connection)
        except psycopg.errors.LockNotAvailable:
            problems[name] = f"This cannot be read in full now: {scalar(connection, _LOCKED) or 'a table is locked'}."
        except psycopg.errors.QueryCanceled:
            problems[name] = "This took more than 10 seconds to read."
        except (psycopg.ProgrammingError, UserError) as error:  # as when a table is dropped meanwhile
            problems[name] = Failure.of(error).message
    return {**found, "problems": problems}


def _nothing(_: Connection) -> Records:
    return []


def _spaces(connection: Connection) -> Records:
    whys = dict[str, str](connection.execute(_WHY_UNREADABLE).fetchall())
    return [
        vars(space) | {"why_unreadable": whys.get(space.name) if space.rows is None else None}
        for space in spaces.statuses(connection)
    ]


def _stores(connection: Connection) -> Records:
    return [vars(store) | {"state": str(store)} for store in store_statuses(connection)]


def _indexes(connection: Connection) -> Records:
    return [vars(one) | {"rebuild": one.rebuild_command * one.needs_rebuild} for one in indexes.statuses(connection)]


def _costliest(connection: Connection, report: str) -> Records:
    return records(connection, f"SHOW weproxy.{report}")[:_MOST_RECORDS]


def _attachable(connection: Connection, is_installed: bool) -> Records:
    """The role's own vector columns that are not attached."""
    found, missing_right = [], attaching.missing_right(connection) if is_installed else None
    for written in attaching.due_columns(connection, ["*"])[:_MOST_COLUMNS]:
        rows = estimated_rows(connection, column := find_column(connection, written))
        if scalar(
            connection, "SELECT pg_relation_size(oid) = 0 AND relkind = 'r' FROM pg_class WHERE oid = %s", column.oid
        ):
            rows = 0  # the planner takes a new table for ten pages
        can_foresee = is_installed and not missing_right
        obstacle, findings = _foreseen(connection, column, rows) if can_foresee else (missing_right, [])
        command = shlex.join(["weproxy", "attach", written])
        found.append({"column": written, "rows": rows, "obstacle": obstacle, "command": command, "findings": findings})
    return found


def _foreseen(connection: Connection, column: TableColumn, rows: int) -> tuple[str | None, list[str]]:
    """Why `weproxy attach` would refuse it, or else what that would report. Both need the schema's functions."""
    if sharding.is_sharded(connection, column.oid):
        return None, [*sharding.findings_on(connection, column.oid)]
    try:
        width = attaching.suitable_width(connection, column.oid, column.name, column.name)
    except attaching.Unsuitable as refusal:
        return refusal.reason, []
    if obstacle := attaching.obstacle_to_logging(connection, column.relation, column.name):
        return obstacle, []
    return None, findings_on(connection, column.oid, rows, width)
