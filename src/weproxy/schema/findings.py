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
    findings = ["Accelerated: searches by <=>, <-> and <#>, with any filter, also through views."]
    if not width or is_small(rows, width, sent_size(width, False)):
        findings = ["Not accelerated yet: the table is so small that Postgres is faster."]
    for name, (method, _) in found.indexes.items():
        if method in ("hnsw", "ivfflat"):
            findings.append(f"Accelerated: searches that use the index {name}, unless it is faster and loses no rows.")
        else:
            findings.append(f"Not accelerated: searches that use the {method} index {name}.")
    for routine in map(Routine.of_json, found.routines or ()):
        if routine.why_not_inlined:
            findings.append(f"Not accelerated: the function {routine.name}, which {routine.why_not_inlined}.")
        else:
            findings.append(f"Accelerated: the function {routine.name}.")
    if found.has_policies:
        findings.append("Accelerated: searches under row-level security, unless the role sees only a few rows.")
    return findings
