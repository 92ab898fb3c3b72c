"""What an operator should know about a column that is being attached: what will be served, and what will not."""

from typing import Any

from psycopg.rows import namedtuple_row

from weproxy.metric import DISTANCES
from weproxy.planner.nearest import is_small
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import sent_size
from weproxy.sql.routines import Routine

_TABLE = """
    SELECT relrowsecurity AS has_policies,
           coalesce(weproxy.vector_indexes(c.oid), '{}') AS indexes,
           (SELECT json_agg(routine)
            FROM json_array_elements(weproxy.describe_routines(ARRAY(
              SELECT proname FROM pg_proc
              WHERE oid >= 16384 AND pronamespace <> 'weproxy'::regnamespace AND prorettype <> 'trigger'::regtype
                AND probin IS NULL AND coalesce(pg_get_function_sqlbody(oid), prosrc) ~* %s
                AND strpos(lower(coalesce(pg_get_function_sqlbody(oid), prosrc)), lower(relname)) > 0
            ))) routine) AS routines
    FROM pg_class c WHERE c.oid = %s::oid
"""


def findings_on(connection: Connection, table: int, rows: int, width: int | None) -> list[str]:
    cursor = connection.cursor(row_factory=namedtuple_row)
    found: Any = cursor.execute(_TABLE, ("|".join(DISTANCES), table)).fetchone()
    findings = ["Served: searches by <=>, <-> and <#> under any filter, also through views."]
    if not width or is_small(rows, width, sent_size(width, False)):
        findings = ["Not served yet: Postgres is faster until the table has grown."]
    for name, (method, _) in found.indexes.items():
        if method in ("hnsw", "ivfflat"):
            findings.append(
                f"Served in place of the index {name}, with all rows, wherever that is not faster and whole."
            )
        else:
            findings.append(f"Not served: what Postgres answers from the index {name}, which is of the kind {method}.")
    for routine in map(Routine.of_json, found.routines or ()):
        if routine.why_not_inlined:
            findings.append(f"Not served: the function {routine.name}, which {routine.why_not_inlined}.")
        else:
            findings.append(f"Served: the function {routine.name}.")
    if found.has_policies:
        findings.append("Served under row-level security too, unless a role sees so few rows that Postgres is faster.")
    return findings
