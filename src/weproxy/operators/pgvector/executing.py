"""Read SQL's EXECUTE as the query that it runs."""

from dataclasses import replace
from typing import Any

import orjson

from weproxy.errors import NotAccelerated
from weproxy.operators.backend import Backend, Request
from weproxy.operators.probing import guarded_request, probe_result
from weproxy.planner.estimates import plan_nodes
from weproxy.sql.expansion import Expansion, expand_execute
from weproxy.sql.statement import Statement

_PREPARED = """
    SELECT weproxy.encoded((
      SELECT json_build_array(statement, ARRAY(SELECT format_type(kind, -1) FROM unnest(parameter_types) kind))
      FROM pg_catalog.pg_prepared_statements WHERE name = weproxy.decoded($1) AND from_sql))
"""


async def executed_query(statement: Statement, backend: Backend) -> Expansion:
    """Postgres is asked each time, as a function may have prepared something else under the name."""
    ((reply,),) = await backend.fetch(Request.of(_PREPARED, (statement.name or "").encode()))
    if reply is None:
        raise NotAccelerated("there is no such prepared statement")
    expansion = expand_execute(statement, *orjson.loads(reply))
    start = next(at for at, token in enumerate(statement.tokens) if token.text == "execute")
    texts = replace(statement, query=statement.tokens[start:]).bare_query().text, expansion.statement.bare_query().text
    # This also fails where the EXECUTE would, as for an argument of the wrong type.
    requests = (guarded_request(f"EXPLAIN (VERBOSE, FORMAT JSON) {text}".replace("%", "%%"), []) for text in texts)
    theirs, ours = (_tables(probe_result(reply)) for (reply,) in await backend.fetch(*requests))
    if not theirs >= ours:
        raise NotAccelerated("its names meant other tables when it was prepared")
    return expansion


def _tables(explained: Any) -> set[tuple[str, str]]:
    return {
        (node["Schema"], node["Relation Name"]) for node in plan_nodes(explained[0]["Plan"]) if "Relation Name" in node
    }
