"""Put a select list inside as much of the statement around a call as it needs: FROM items, filters, CTEs, LIMIT."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.sql.limits import aggregates, cutoff, may_stop_early, rows_needed
from weproxy.sql.printing import Printer
from weproxy.sql.scopes import Clause, Level, Scopes, Source, from_items, top_items

Node = TypeVar("Node", bound=exp.Expr)

_MOST_PAIRS_IN_VAIN = 1000
_CLOCK = re.compile(r"\W*(now\W|current_(time|query)|localtime|(statement|transaction)_timestamp)", re.IGNORECASE)
_PICK_ROWS = (exp.Limit, exp.Offset, exp.Fetch, exp.Window, exp.GroupConcat)


@dataclass(frozen=True)
class Query:
    sql: str
    used: tuple[exp.Expr, ...]  # the parts of the statement that it contains
    aggregates: bool
    reads_rows: bool = False
    is_bare: bool = True  # it is still only a select list
    may_miss: bool = False  # a value on which the statement's rows depend

    def extended(self, clause: str, used: Iterable[exp.Expr] = ()) -> "Query":
        return replace(self, sql=f"{self.sql} {clause}", used=(*self.used, *used), is_bare=False)

    def enclosed(self, before: str, after: str, used: Iterable[exp.Expr]) -> "Query":
        return replace(self, sql=f"{before} ({self.sql}) {after}", used=(*self.used, *used), is_bare=False)


class ProbeBuilder:
    """Builds the probes of one call or search. A wide probe has only the FROM items that it needs, and no LIMIT."""

    def __init__(
        self, place: exp.Expr, scopes: Scopes, printer: Printer, is_wide: bool, is_cheap: bool = False
    ) -> None:
        """`is_cheap` says that Postgres takes little time for a row that the probe has missed."""
        self._place, self._scopes, self._printer = place, scopes, printer
        self._is_wide, self._is_cheap = is_wide, is_cheap
        self._sql = printer.sql

    def select(self, projection: str, used: Sequence[exp.Expr]) -> Query:
        """`used` are the nodes that `projection` was printed from."""
        query = Query(f"SELECT {projection}", tuple(used), any(aggregates(node, self._scopes) for node in used))
        levels = {id(level.statement): level for level in self._scopes.levels(self._place)}
        node: exp.Expr | None = self._place
        while node is not None:
            self._scopes.budget.spend(1)
            if level := levels.get(id(node)):
                query = self._with_rows(query, level)
            if with_ := node.args.get("with_"):
                query = self._with_ctes(query, with_)
            node = node.parent
        if culprit := self._volatile_part(query.used):
            raise unsupported(f"its arguments depend on {culprit}, which may differ from one run to the next")
        return query

    def is_exhaustive(self, query: Query) -> bool:
        """Whether it finds every value on which the statement's rows depend."""
        groups = (level.statement.args.get("group") for level in self._scopes.levels(self._place))
        adds_nulls = any(group.find(exp.Rollup, exp.Cube, exp.GroupingSets) for group in groups if group)
        if query.may_miss or query.aggregates or adds_nulls or self._picks_rows(query.used):
            return False
        clocks = (node for node in parts(query.used, exp.Func, self._scopes) if _CLOCK.match(self._sql(node)))
        return all(node.find_ancestor(exp.Where, exp.Join) for node in clocks)

    def _with_rows(self, query: Query, level: Level) -> Query:
        needed = sources_of(query.used, self._scopes) & set(level.sources)
        is_grouped = query.is_bare and query.aggregates
        counts_rows = is_grouped and level.sources and not parts(query.used, exp.Column, self._scopes)  # as count(*)
        if not needed and not counts_rows:
            return query
        if isinstance(level.statement, exp.Merge):
            raise unsupported("its arguments come from the rows that MERGE joins")
        if isinstance(level.statement, exp.Insert) or _part_of(level.statement, self._place) == "returning":
            raise unsupported("its arguments come from rows that the statement itself writes")
        conditions = conjuncts_of(level.statement.args.get("where"))
        tops = None if self._is_wide else self._visible_tops(level)
        sides = {join.side for join in _joins_of(level.statement)} - {""}
        if level.clause is not Clause.OUTPUT and sides and (tops is None or sides != {"LEFT"}):
            # A filter may be meant for the NULLs that an outer join adds later.
            first = set(level.sources[:1]) if sides == {"LEFT"} else set()
            conditions = [one for one in conditions if sources_of([one], self._scopes) <= first]
            query = replace(query, may_miss=True)
        if tops is None:
            needed = self._with_lateral_inputs(needed, level)
            items = [source.node for source in level.sources if source in needed]
            from_ = ", ".join(self._sql(item, with_joins=False) for item in items)
            conditions += [
                c for join in _joins_of(level.statement) if not join.side for c in conjuncts_of(join.args.get("on"))
            ]
        else:
            needed, items = set(level.sources), [part for top in tops for part in (top, *_all_joins(top))]
            from_ = self._sql(tops[0]) + "".join(
                (" " if isinstance(top, exp.Join) else ", ") + self._sql(top) for top in tops[1:]
            )
        siblings = {id(item) for item in from_items(level.statement)}
        self._scopes.budget.spend(len(siblings))
        kept = [condition for condition in conditions if self._can_filter(condition, level, needed, siblings)]
        where = " WHERE " + " AND ".join(f"({self._sql(condition)})" for condition in kept) if kept else ""
        query = replace(query, reads_rows=True)
        if not query.is_bare:
            return query.enclosed(
                f"SELECT weproxy_probe.* FROM {from_}, LATERAL", f"weproxy_probe{where}", items + kept
            )
        query = query.extended(f"FROM {from_}{where}", items + kept)
        if is_grouped:
            return self._with_grouping(query, level.statement)
        return query if self._is_wide else self._with_limit(query, level, has_all_filters=len(kept) == len(conditions))

    def _visible_tops(self, level: Level) -> list[exp.Expr] | None:
        """The leading part of FROM that holds just the visible items, or None if the call is inside a join."""
        tops, visible = [], {id(source.node) for source in level.sources}
        for top in top_items(level.statement):
            if not visible:
                break
            inside = set(map(id, self._scopes.budget.walk(top)))
            if id(self._place) in inside:
                return None
            visible -= inside
            tops.append(top)
        return tops

    def _with_lateral_inputs(self, needed: set[Source], level: Level) -> set[Source]:
        more, visible = needed, set(level.sources)
        while more := (sources_of([source.node for source in more], self._scopes) & visible) - needed:
            needed = needed | more
        return needed

    def _can_filter(self, condition: exp.Expr, level: Level, available: set[Source], siblings: set[int]) -> bool:
        def row_sources(node: exp.Expr) -> set[Source]:
            return {source for source in sources_of([node], self._scopes) if id(source.node) in siblings}

        if not row_sources(condition) <= available or self._volatile_part([condition]):
            return False
        if level.clause is Clause.OUTPUT and not self._is_wide:
            return True
        if any(part is self._place for part in _own_parts(condition, self._scopes)):
            return False
        calls = [node for node in parts([condition], exp.Anonymous, self._scopes) if id(node) in self._scopes.calls]
        # A call that depends on this statement's rows may need our answers for its own probe.
        return not any(row_sources(self._outermost_query(node, condition)) for node in calls)

    def _outermost_query(self, node: exp.Expr, within: exp.Expr) -> exp.Expr:
        outermost = node
        while node is not within and node.parent is not None:
            self._scopes.budget.spend(1)
            node = node.parent
            outermost = node if isinstance(node, exp.Query) else outermost
        return outermost

    def _with_grouping(self, query: Query, select: exp.Expr) -> Query:
        if not (group := select.args.get("group")):
            return query
        keys = [self._group_key(key, select) for key in group.expressions]
        return query.extended(f"GROUP BY {', '.join(map(self._sql, keys))}" if keys else self._sql(group), keys)

    def _group_key(self, key: exp.Expr, select: exp.Expr) -> exp.Expr:
        """The expression for a position or an alias, which the probe's select list does not have."""
        self._scopes.budget.spend(len(select.expressions))
        if key.is_int:
            before: list[exp.Expr] = select.expressions[: int(key.name)]
            if not 0 < int(key.name) <= len(before) or any(item.is_star for item in before):
                raise unsupported("its rows are grouped by a position behind a *")
            return before[-1].unalias()
        aliased = (item.this for item in select.expressions if item.alias == key.name)
        return next(aliased, key) if isinstance(key, exp.Column) and not self._scopes.resolve(key) else key

    def _with_limit(self, query: Query, level: Level, has_all_filters: bool) -> Query:
        is_cheap = self._is_cheap
        if has_all_filters and (cut := cutoff(level, self._scopes)):
            rows = rows_needed(self._sql(cut.count), self._sql(cut.offset))
            # A search gets a margin: values without a vector give no row, and one miss costs a scan of the space.
            limit = f"{self._sql(cut.order) if cut.order else ''} LIMIT {rows if is_cheap else f'2 * ({rows}) + 64'}"
            return replace(query.extended(limit, filter(None, (cut.order, cut.count, cut.offset))), may_miss=True)
        if is_cheap and may_stop_early(self._place, self._scopes):
            return replace(query.extended(f"LIMIT {_MOST_PAIRS_IN_VAIN}"), may_miss=True)
        return query

    def _with_ctes(self, query: Query, with_: exp.With) -> Query:
        chosen: dict[int, exp.Expr] = {}
        more = query.used
        while more:
            named = filter(None, map(self._scopes.cte_of, parts(more, exp.Table, self._scopes)))
            new = {id(cte): cte for cte in named if cte.parent is with_ and id(cte) not in chosen}
            chosen.update(new)
            more = tuple(new.values())
        if not chosen:
            return query
        for cte in chosen.values():
            if not isinstance(cte.this, exp.Query | exp.Values):
                raise unsupported("its arguments come from rows that the statement itself writes")
            if any(inner is self._place for inner in cte.walk()):
                raise unsupported("its arguments come from the recursive query that it is part of")
        is_recursive = bool(with_.args.get("recursive"))
        if is_recursive and may_stop_early(self._place, self._scopes):
            raise unsupported("its arguments come from a recursive query that perhaps only a LIMIT ends")
        ctes = ", ".join(self._sql(cte) for cte in with_.expressions if id(cte) in chosen)
        return query.enclosed(f"WITH {'RECURSIVE ' * is_recursive}{ctes} SELECT * FROM", "probe", chosen.values())

    def _picks_rows(self, nodes: Sequence[exp.Expr]) -> bool:
        """Whether they may give other values under another plan. The sub-selects that narrow a search give the same."""
        tables = (table for node in nodes for table in self._printer.names(node).tables)
        found = parts([*nodes, *self._scopes.catalog.view_queries(tables)], exp.Expr, self._scopes)
        picks = (
            node
            for node in found
            if isinstance(node, _PICK_ROWS) or (isinstance(node, exp.Distinct) and node.args.get("on"))
        )
        return any(not (node.parent and "weproxy_sure" in self._sql(node.parent)) for node in picks)

    def _volatile_part(self, nodes: Sequence[exp.Expr]) -> str | None:
        names = map(self._printer.names, nodes)
        return next((part for some in names for part in self._scopes.catalog.volatile_parts(some)), None)


def parts(nodes: Iterable[exp.Expr], kind: type[Node], scopes: Scopes) -> list[Node]:
    return [part for node in nodes for part in _own_parts(node, scopes) if isinstance(part, kind)]


def sources_of(nodes: Iterable[exp.Expr], scopes: Scopes) -> set[Source]:
    return {reference.source for column in parts(nodes, exp.Column, scopes) if (reference := scopes.resolve(column))}


def _own_parts(node: exp.Expr, scopes: Scopes) -> list[exp.Expr]:
    """sqlglot hangs the joins of a bracketed FROM item on its first table."""
    if isinstance(node, exp.Select) or not node.args.get("joins"):
        return scopes.budget.walk(node)
    return scopes.budget.walk(node, prune=lambda part: part.parent is node and part.arg_key == "joins")


def conjuncts_of(condition: exp.Expr | None) -> list[exp.Expr]:
    if isinstance(condition, exp.Where | exp.Paren):
        return conjuncts_of(condition.this)
    if isinstance(condition, exp.And):
        return [part for side in condition.flatten() for part in conjuncts_of(side)]
    return [condition] if condition else []


def _all_joins(node: exp.Expr) -> list[exp.Expr]:
    return [part for join in node.args.get("joins") or [] for part in (join, *_all_joins(join))]


def _joins_of(statement: exp.Expr) -> list[exp.Join]:
    return [join for top in top_items(statement) for join in (top, *_all_joins(top)) if isinstance(join, exp.Join)]


def _part_of(statement: exp.Expr, node: exp.Expr) -> str | None:
    while node.parent is not None and node.parent is not statement:
        node = node.parent
    return node.arg_key
