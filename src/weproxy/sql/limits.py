"""How a LIMIT bounds the rows for which Postgres evaluates a call."""

from dataclasses import dataclass

from sqlglot import exp

from weproxy.sql.scopes import Clause, Level, Scopes, from_items

_MOST_ROWS = 800_000_000  # in a shape, a larger number would stand for a constant


@dataclass(frozen=True)
class Cutoff:
    """The call is evaluated for about the first count + offset rows, in this order."""

    count: exp.Expr
    offset: exp.Expr
    order: exp.Expr | None


def cutoff(level: Level, scopes: Scopes) -> Cutoff | None:
    select, order = level.statement, level.statement.args.get("order")
    if level.clause is Clause.FILTER or not _is_under_limit(select, scopes) or _sees_all_rows(select, scopes):
        return None
    if level.clause is Clause.FROM and (order or len(level.sources) < len(from_items(select)) - 1):
        return None  # a sort, or a later join that drops rows, may take any number of them
    # Postgres computes a costly result column after sorting, unless it sorts by it.
    if order and not all(_is_input_column(key.this, select, scopes) for key in order.expressions):
        return None
    while not select.args.get("limit") and (outer := _passes_rows_on(select, scopes)):
        select = outer
    limit, offset = select.args.get("limit"), select.args.get("offset")
    count = limit and (limit.args.get("count") or limit.args.get("expression"))
    if not count or count.find(exp.Column, exp.Var, exp.Null):
        return None
    return Cutoff(count, offset.expression if offset else exp.Literal.number(0), order)


def may_stop_early(node: exp.Expr, scopes: Scopes) -> bool:
    """Whether a LIMIT or EXISTS may end the rows around a place after any number of them."""
    if not _is_under_limit(node, scopes):
        return False
    while node.parent is not None:
        node = node.parent
        if isinstance(node, exp.Query) and (_sees_all_rows(node, scopes) or node.args.get("order")):
            return False
        if isinstance(node, exp.Exists) or node.args.get("limit"):
            return True
    return False


def aggregates(node: exp.Expr, scopes: Scopes) -> bool:
    parts = scopes.budget.walk(node, prune=lambda part: isinstance(part, exp.Query))
    return any(isinstance(part, exp.AggFunc | exp.Window) for part in parts)


def _is_under_limit(node: exp.Expr | None, scopes: Scopes) -> bool:
    """Whether a LIMIT or EXISTS encloses a node. Checking this first spares each call a look at the select list."""
    while node is not None and not (isinstance(node, exp.Exists) or node.args.get("limit")):
        scopes.budget.spend(1)
        node = node.parent
    return node is not None


def _sees_all_rows(query: exp.Expr, scopes: Scopes) -> bool:
    is_grouped = any(map(query.args.get, ("group", "having", "distinct")))
    return is_grouped or any(aggregates(item, scopes) for item in query.expressions)


def _passes_rows_on(select: exp.Expr, scopes: Scopes) -> exp.Expr | None:
    """The query around a sub-select in FROM, if it gives one row for each of the sub-select's, in their order."""
    outer = select.parent_select
    if outer is None or select.args.get("offset") or [id(item) for item in from_items(outer)] != [id(select.parent)]:
        return None
    return None if _sees_all_rows(outer, scopes) or outer.args.get("where") or outer.args.get("order") else outer


def _is_input_column(key: exp.Expr, select: exp.Expr, scopes: Scopes) -> bool:
    scopes.budget.spend(len(select.expressions))
    is_alias = any(item.alias == key.name for item in select.expressions)
    return isinstance(key, exp.Column) and not is_alias and scopes.resolve(key) is not None


def rows_needed(count: str, offset: str) -> str:
    """The SQL for a LIMIT plus an OFFSET. Either may be the largest bigint."""
    parts = f"({count})::bigint", f"coalesce(({offset})::bigint, 0)"
    return f"({' + '.join(f'pg_catalog.int8smaller({part}, {_MOST_ROWS})' for part in parts)})"
