"""A restricted statement evaluates some of its parts several times, and they must give the same each time."""

from collections.abc import Sequence
from itertools import pairwise

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.operators.pgvector.tracing import Tracer
from weproxy.sql.catalog import Names, table_key
from weproxy.sql.lexer import called_names, tokenize
from weproxy.sql.scopes import Scopes, from_items

_PICK_ROWS_FREELY = frozenset({"limit", "offset", "fetch", "over", "tablesample"})


def check_repeatable(tracer: Tracer, spans: Sequence[range]) -> None:
    scopes = tracer.scopes
    harmless = {
        select.clauses["limit"].start - 1
        for node, select in tracer.selects.values()
        if "limit" in select.clauses and any(select.span.start in span for span in spans) and _has_one_row(node, scopes)
    }
    words = [tracer.words[at] for span in spans for at in span if at not in harmless]
    tables = [node for node in tracer.names_in(*spans) if isinstance(node, exp.Table)]
    names = Names(frozenset(map(table_key, tables)), frozenset(called_names(tokenize(" ".join(words)))))
    if culprit := next(scopes.catalog.volatile_parts(names), None):
        raise unsupported(f"it depends on {culprit}, which may differ from one run to the next")
    for cte in (ctes := tracer.ctes_in(*spans)):
        named = filter(None, map(scopes.cte_of, cte.find_all(exp.Table)))
        ctes += [other for other in named if not any(other is known for known in ctes)]
    tables += [table for cte in ctes for table in cte.find_all(exp.Table)]
    bodies = [*ctes, *scopes.catalog.view_queries(map(table_key, tables))]
    has_distinct_on = ("distinct", "on") in pairwise(words)
    if has_distinct_on or _PICK_ROWS_FREELY.intersection(words) or any(_picks_rows_freely(b, scopes) for b in bodies):
        raise unsupported("it depends on a subquery that may pick other rows from one run to the next")
    if ("u", "&") in pairwise(words):
        raise unsupported("it has a name with Unicode escapes")


def _picks_rows_freely(query: exp.Expr, scopes: Scopes) -> bool:
    has_distinct_on = any(distinct.args.get("on") for distinct in query.find_all(exp.Distinct))
    cuts = query.find_all(exp.Limit, exp.Offset, exp.Fetch)
    return has_distinct_on or bool(query.find(exp.Window)) or not all(_has_one_row(cut.parent, scopes) for cut in cuts)


def _has_one_row(select: exp.Expr | None, scopes: Scopes) -> bool:
    """At most, as it reads one table by a unique key."""
    if not isinstance(select, exp.Select) or not (where := select.args.get("where")):
        return False
    match from_items(select):
        case [exp.Table() as table] if not scopes.cte_of(table) and not table.alias_column_names:
            relation, source = scopes.catalog.relation(table), scopes.source(table)
        case _:
            return False
    condition = where.this.unnest()
    pinned = {
        reference.output.name
        for test in (condition.flatten() if isinstance(condition, exp.And) else [condition])
        if isinstance(test, exp.EQ)
        for column, value in ((test.this, test.expression), (test.expression, test.this))
        if isinstance(column, exp.Column) and not value.find(exp.Column, exp.Any, exp.Collate)
        if (reference := scopes.resolve(column)) and reference.source is source
    }
    return relation is not None and any(map(pinned.issuperset, relation.unique_keys))
