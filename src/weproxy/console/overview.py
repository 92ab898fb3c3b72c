"""What a role can see of the database and the proxy."""

from typing import Any

from psycopg.rows import dict_row

from weproxy.console import examples
from weproxy.console.running import read_only
from weproxy.context.progress import store_statuses
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import indexes, installation, spaces
from weproxy.schema.installation import scalar
from weproxy.sql.functions import FUNCTIONS, Function

_MOST_TABLES, _MOST_STATEMENTS = 2000, 200
_TABLES = f"""
    WITH ruled AS MATERIALIZED (TABLE weproxy.ruled_columns)
    SELECT c.oid::regclass::text AS sql, relkind IN ('v', 'm') AS is_view, (
      SELECT json_agg(json_build_object(
        'name', attname, 'sql', quote_ident(attname), 'type', format_type(atttypid, atttypmod), 'context', context,
        'is_text', coalesce(e.typcategory, t.typcategory) IN ('S', 'E'),
        'key', (SELECT quote_ident(key_column) FROM weproxy.spaces
                WHERE (relation, vector_column, contents) = (c.oid, attname, 'vectors'))
      ) ORDER BY attnum)
      FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
      LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A'
      LEFT JOIN ruled ON (ruled.relation, column_name) = (attrelid, attname)
      WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND has_column_privilege(c.oid, attnum, 'SELECT')
    ) AS columns
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND NOT relispartition AND relnatts > 0
      AND nspname !~ '^(pg_|information_schema$|weproxy$)'
      AND has_schema_privilege(n.oid, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT')
    ORDER BY NOT pg_table_is_visible(c.oid), nspname, relname LIMIT {_MOST_TABLES}
"""
_CONTEXTS = """
    SELECT c.name, model, model IS NULL OR EXISTS (SELECT FROM weproxy.stored_columns WHERE space = s.id) AS has_values
    FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space
    WHERE NOT is_attached ORDER BY c.name <> 'default', c.name
"""


def catalog(connection: Connection) -> dict[str, Any]:
    with read_only(connection):
        _require_schema(connection)
        tables, contexts = (_rows(connection, query) for query in (_TABLES, _CONTEXTS))
        axes = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.readable_axes)")
        kinds = indexes.built_kinds(connection)
    tables = [table for table in tables if table["columns"]]
    return {
        "role": connection.info.user,
        "database": connection.info.dbname,
        "tables": tables,
        "contexts": contexts,
        "indexes": kinds,
        "functions": {name: _usage(function) for name, function in FUNCTIONS.items()},
        "examples": examples.offered(tables, contexts, axes),
    }


def status(connection: Connection) -> dict[str, Any]:
    with read_only(connection):
        _require_schema(connection)
        return {
            "spaces": spaces.statuses(connection),
            "stores": [vars(store) | {"state": str(store)} for store in store_statuses(connection)],
            "mirrors": _rows(connection, "SHOW weproxy.mirrors"),
            "indexes": [
                vars(index) | {"rebuild": index.rebuild_command * index.needs_rebuild}
                for index in indexes.statuses(connection)
            ],
            "statements": _rows(connection, "SHOW weproxy.statements")[:_MOST_STATEMENTS],
            "totals": {row["name"]: row["value"] for row in _rows(connection, "SHOW weproxy.stats")},
        }


def _require_schema(connection: Connection) -> None:
    if installation.installed_version(connection) is None:
        raise UserError(f"This database has no spaces yet; {installation.FIRST_STEPS}")


def _usage(function: Function) -> str:
    return function.usage.removesuffix(")") + "".join(f" [, {name}]" for name in function.optional) + ")"


def _rows(connection: Connection, query: str) -> list[dict[str, Any]]:
    return connection.cursor(row_factory=dict_row).execute(query.encode()).fetchall()
