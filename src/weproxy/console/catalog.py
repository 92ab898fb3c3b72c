"""The tables, contexts and functions that a role can write queries with."""

from typing import Any

from weproxy.console import examples
from weproxy.console.executing import read_only, records
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import indexes, installation
from weproxy.schema.installation import scalar
from weproxy.sql.functions import FUNCTIONS, Function

_MOST_TABLES = 2000
_TABLES = f"""
    WITH ruled AS MATERIALIZED (TABLE weproxy.ruled_columns)
    SELECT c.oid::regclass::text AS sql, relname AS name, quote_ident(relname) AS own_sql,
           CASE WHEN NOT pg_table_is_visible(c.oid) THEN nspname END AS schema, (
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


def read(connection: Connection) -> dict[str, Any]:
    with read_only(connection):
        if installation.installed_version(connection) is None:
            raise UserError(f"This database has no spaces yet; {installation.FIRST_STEPS}")
        tables, contexts = (records(connection, query) for query in (_TABLES, _CONTEXTS))
        axes = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.readable_axes)")
        kinds = indexes.built_kinds(connection)
    tables = [table for table in tables if table["columns"]]
    return {
        "tables": tables,
        "contexts": contexts,
        "indexes": kinds,
        "functions": [
            {"name": name, "usage": _usage(one), "columns": [*one.columns]} for name, one in FUNCTIONS.items()
        ],
        "examples": examples.offered(tables, contexts, axes),
    }


def _usage(function: Function) -> str:
    return function.usage.removesuffix(")") + "".join(f" [, {name}]" for name in function.optional) + ")"
