"""Write the queries that fetch, ahead of a bound statement, the arguments that its calls will get.

A probe only ever leads to hints, so it may be printed from sqlglot's tree and may find too much or too little.
A call with an argument that it missed is computed by Postgres.

A `narrow` probe keeps the statement's joins, filters and LIMIT. But Postgres may evaluate a call before a join
removes the row, and one such miss costs as much as hundreds of hints. So a `wide` probe takes only the tables that
the arguments come from, and is used as well where it does not find too many more.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from sqlglot import exp

from weproxy.rewrite.calls import Call
from weproxy.rewrite.catalog import Names
from weproxy.rewrite.functions import ARRAY_PARAMETERS, Operation
from weproxy.rewrite.lexer import tokenize
from weproxy.rewrite.limits import aggregates, cutoff, may_stop_early
from weproxy.rewrite.scopes import Clause, Level, Scopes, Source, cte_of, from_items, top_items
from weproxy.rewrite.shape import Gap, Template, gap_of

Node = TypeVar("Node", bound=exp.Expr)

_ROWS_READ_PER_ROW_FOUND = 10
_MOST_PAIRS_IN_VAIN = 1000
_MOST_MEMBERS = 5_000_000  # in all the sets of a call whose set differs from row to row


class Unprobeable(Exception):
    """The message completes "not accelerated, because"."""


@dataclass(frozen=True)
class Probes:
    """Queries that give one JSON value: at most $0 rows [contexts, k, is_vector, texts, members, digest].

    A set that is the same for all rows is not in them. `shared_set` then gives its [members, digest].
    """

    narrow: Template
    wide: Template | None
    shared_set: Template | None
    constants: Mapping[str, Gap] | None  # by parameter, if every argument is a bare constant or parameter
    is_filter: bool  # Postgres evaluates a filter as early as it can
    needs: frozenset[int]  # the ids of the call nodes that these queries contain


def write_probes(call: Call, scopes: Scopes) -> Probes:
    arguments = dict(call.arguments)
    set_parameter = call.function.set_parameter
    members = _members(call) if set_parameter else None
    shares_set = members is not None and not _is_row_dependent(members, scopes)
    values = {
        "contexts": "weproxy.context_names({}, ({})::text, ({})::text[])".format(
            len(call.function.texts), *(_sql(arguments.get(name, exp.Null())) for name in ("context", "contexts"))
        ),
        "k": f"({_sql(arguments['k'])})::bigint" if "k" in arguments else "1",
        "members": "NULL::text[]" if members is None or shares_set else _distinct(members),
    }
    texts = [parameter for parameter in call.function.texts if parameter != set_parameter]
    values |= {
        name: _distinct(arguments[name]) if name in ARRAY_PARAMETERS else _sql(arguments[name]) for name in texts
    }
    used = [arguments[name] for name in (*texts, "k", "context", "contexts") if name in arguments]
    used += [members] if members is not None and not shares_set else []

    projection = ", ".join(f"{value} AS {name}" for name, value in values.items())
    narrow = _Query(call, scopes, projection, used, is_wide=False)
    queries = [narrow]
    wide = shared_set = None
    is_limited_pair = call.function.operation is Operation.SIMILARITY and may_stop_early(call.node)
    if narrow.reads_rows and not narrow.aggregates and not is_limited_pair:
        candidate = _Query(call, scopes, projection, used, is_wide=True)
        if candidate.sql != narrow.sql:
            queries.append(wide := candidate)
    if members is not None and shares_set:
        queries.append(shared_set := _Query(call, scopes, f"{_distinct(members)} AS members", [members], is_wide=False))

    def rows(query: _Query) -> Template:
        return Template(_as_rows(query, texts, has_own_sets=members is not None and not shares_set))

    return Probes(
        rows(narrow),
        rows(wide) if wide else None,
        Template(_SHARED_SET.format(shared_set.sql)) if shared_set else None,
        _constants(call),
        any(level.clause is Clause.FILTER for level in scopes.levels(call.node)),
        frozenset(id(node) for query in queries for node in query.nodes(exp.Anonymous) if id(node) in scopes.calls),
    )


_SHARED_SET = "SELECT json_build_array(members, weproxy.digest(members)) FROM ({} OFFSET 0) probe"


def _as_rows(query: "_Query", texts: Sequence[str], has_own_sets: bool) -> str:
    is_batch = texts[0] in ARRAY_PARAMETERS
    is_vector = "weproxy.is_vector(q)" if texts == ["q"] else "false"
    array = texts[0] if is_batch else "ARRAY[{}]".format(", ".join(f'{name}::text COLLATE "C"' for name in texts))
    columns = f"contexts, k, {is_vector} AS is_vector, {array} AS texts, members"
    rows = f"SELECT {columns} FROM ({query.sql}) probe"
    if query.reads_rows:
        rows = f"SELECT DISTINCT * FROM ({rows} LIMIT {_ROWS_READ_PER_ROW_FOUND} * $0) probe"
    if has_own_sets:
        running = f"SELECT *, sum(cardinality(members)) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM ({rows}) probe"
        rows = f"SELECT * FROM ({running}) probe WHERE total <= {_MOST_MEMBERS}"
    digest = "weproxy.digest(members)" if has_own_sets else "NULL"
    row = f"json_build_array(contexts, k, is_vector, texts, members, {digest})"
    return f"SELECT json_agg({row}) FROM ({rows} LIMIT $0) probe"


class _Query:
    """A SELECT of `projection`, inside as much of the statement around a call as the nodes in `used` need."""

    def __init__(self, call: Call, scopes: Scopes, projection: str, used: Sequence[exp.Expr], is_wide: bool) -> None:
        self._call, self._scopes, self._is_wide = call, scopes, is_wide
        self._used = list(used)
        self.aggregates = any(map(aggregates, used))
        self.reads_rows = False
        self.sql = f"SELECT {projection}"
        levels = {id(level.statement): level for level in scopes.levels(call.node)}
        self._is_bare = True  # nothing has been put around the projection yet
        node = call.node.parent
        while node is not None:
            if level := levels.get(id(node)):
                self._add_rows(level)
            self._add_ctes(node)
            node = node.parent
        if culprit := self._volatile_part(self._used):
            raise Unprobeable(f"its arguments depend on {culprit}, which may differ from one run to the next")

    def nodes(self, kind: type[Node]) -> Iterator[Node]:
        return (node for part in self._used for node in _walk(part) if isinstance(node, kind))

    def _add_rows(self, level: Level) -> None:
        needed = _sources(self._used, self._scopes) & set(level.sources)
        is_grouped = self._is_bare and self.aggregates
        counts_rows = is_grouped and level.sources and not any(self.nodes(exp.Column))  # as count(*) does
        if not needed and not counts_rows:
            return
        if isinstance(level.statement, exp.Merge):
            raise Unprobeable("its arguments come from the rows that MERGE joins")
        if isinstance(level.statement, exp.Insert) or _part_of(level.statement, self._call.node) == "returning":
            raise Unprobeable("its arguments come from rows that the statement itself writes")
        self.reads_rows = True
        tops = _visible_tops(level, self._call.node)
        conditions = _conjuncts(level.statement.args.get("where"))
        if self._is_wide or tops is None:
            while more := _sources([source.node for source in needed], self._scopes) & set(level.sources) - needed:
                needed |= more
            items = [source.node for source in level.sources if source in needed]
            from_ = ", ".join(_sql(item, without="joins") for item in items)
            conditions += [c for join in _inner_joins(level.statement) for c in _conjuncts(join.args.get("on"))]
        else:
            needed, items = set(level.sources), [part for top in tops for part in (top, *_all_joins(top))]
            from_ = _sql(tops[0]) + "".join(
                (" " if isinstance(top, exp.Join) else ", ") + _sql(top) for top in tops[1:]
            )
        kept = [condition for condition in conditions if self._can_filter(condition, level, needed)]
        self._used += items + kept
        where = " WHERE " + " AND ".join(f"({_sql(condition)})" for condition in kept) if kept else ""
        if not self._is_bare:
            self.sql = f"SELECT weproxy_probe.* FROM {from_}, LATERAL ({self.sql}) weproxy_probe{where}"
            return
        self.sql += f" FROM {from_}{where}"
        self._is_bare = False
        if is_grouped:
            self._add_grouping(level.statement)
        elif not self._is_wide:
            self._add_limit(level, has_all_filters=len(kept) == len(conditions))

    def _can_filter(self, condition: exp.Expr, level: Level, available: set[Source]) -> bool:
        siblings = {id(item) for item in from_items(level.statement)}

        def row_sources(node: exp.Expr) -> set[Source]:
            return {source for source in _sources([node], self._scopes) if id(source.node) in siblings}

        if not row_sources(condition) <= available or self._volatile_part([condition]):
            return False
        calls = [node for node in condition.find_all(exp.Anonymous) if id(node) in self._scopes.calls]
        if level.clause is Clause.OUTPUT and not self._is_wide:
            return True
        # A call that depends on this statement's rows may need our answers for its own probe.
        return not any(node is self._call.node or row_sources(_outermost_query(node, condition)) for node in calls)

    def _add_grouping(self, select: exp.Expr) -> None:
        if group := select.args.get("group"):
            keys = [self._group_key(key, select) for key in group.expressions]
            self._used += keys
            self.sql += f" GROUP BY {', '.join(map(_sql, keys))}" if keys else f" {_sql(group)}"

    def _group_key(self, key: exp.Expr, select: exp.Expr) -> exp.Expr:
        """The expression for a position or an alias, which the probe's select list does not have."""
        if key.is_int:
            before: list[exp.Expr] = select.expressions[: int(key.name)]
            if len(before) < int(key.name) or any(item.is_star for item in before):
                raise Unprobeable("its rows are grouped by a position behind a *")
            return before[-1].unalias()
        aliased = (item.this for item in select.expressions if item.alias == key.name)
        return next(aliased, key) if isinstance(key, exp.Column) and not self._scopes.resolve(key) else key

    def _add_limit(self, level: Level, has_all_filters: bool) -> None:
        is_cheap = self._call.function.operation is Operation.SIMILARITY
        if has_all_filters and (cut := cutoff(level, self._scopes)):
            self._used += filter(None, (cut.order, cut.count, cut.offset))
            rows = f"({_sql(cut.count)})::bigint + ({_sql(cut.offset)})::bigint"
            # A search gets a margin: values without a vector give no row, and one miss costs a scan of the space.
            self.sql += f" {_sql(cut.order) if cut.order else ''} LIMIT {rows if is_cheap else f'2 * ({rows}) + 64'}"
        elif is_cheap and may_stop_early(self._call.node):
            self.sql += f" LIMIT {_MOST_PAIRS_IN_VAIN}"

    def _add_ctes(self, node: exp.Expr) -> None:
        with_ = node.args.get("with_")
        chosen: dict[int, exp.CTE] = {}
        while with_ and (more := [cte for cte in self._ctes() if cte.parent is with_ and id(cte) not in chosen]):
            chosen |= {id(cte): cte for cte in more}
            self._used += more
        for cte in chosen.values():
            if not isinstance(cte.this, exp.Query | exp.Values):
                raise Unprobeable("its arguments come from rows that the statement itself writes")
            if any(inner is self._call.node for inner in cte.walk()):
                raise Unprobeable("its arguments come from the recursive query that it is part of")
        if with_ and chosen:
            if with_.args.get("recursive") and may_stop_early(self._call.node):
                raise Unprobeable("its arguments come from a recursive query that perhaps only a LIMIT ends")
            ctes = ", ".join(_sql(cte) for cte in with_.expressions if id(cte) in chosen)
            self.sql = f"WITH {'RECURSIVE ' * bool(with_.args.get('recursive'))}{ctes} SELECT * FROM ({self.sql}) probe"
            self._is_bare = False

    def _ctes(self) -> Iterator[exp.CTE]:
        return filter(None, map(cte_of, self.nodes(exp.Table)))

    def _volatile_part(self, nodes: Sequence[exp.Expr]) -> str | None:
        names = (Names.of(tokenize(_sql(node, without="joins")), node) for node in nodes)
        return next((part for some in names for part in self._scopes.catalog.volatile_parts(some)), None)


def _constants(call: Call) -> dict[str, Gap] | None:
    if ARRAY_PARAMETERS.intersection(call.function.parameters) or "contexts" in call.arguments:
        return None
    gaps = {}
    for name in call.arguments.keys() & {*call.function.parameters, "context"}:
        first, *more = tokenize(_sql(call.arguments[name]))
        if more or (gap := gap_of(first)) is None:
            return None
        gaps[name] = gap
    return gaps


def _members(call: Call) -> exp.Expr:
    """The set of a bound call: weproxy.within's first argument."""
    within = next((node for node in call.arguments["options"].find_all(exp.Anonymous) if node.name == "within"), None)
    if within is None:
        raise Unprobeable("it has options of its own")
    return within.expressions[0]  # type: ignore[no-any-return]


def _sql(node: exp.Expr, without: str = "") -> str:
    copy = node.copy()
    if without and not isinstance(copy, exp.Select):
        copy.set(without, None)
    for select in copy.find_all(exp.Select):
        select.set("locks", None)
    return copy.sql("postgres", normalize_functions=False, copy=False)


def _distinct(array: exp.Expr) -> str:
    return f"weproxy.distinct_values(({_sql(array)})::text[])"


def _walk(node: exp.Expr) -> Iterator[exp.Expr]:
    """A node's own parts. sqlglot hangs the joins of a bracketed FROM item on its first table."""
    return node.walk(
        prune=lambda part: part.parent is node and part.arg_key == "joins" and not isinstance(node, exp.Select)
    )


def _sources(nodes: Iterable[exp.Expr], scopes: Scopes) -> set[Source]:
    columns = (part for node in nodes for part in _walk(node) if isinstance(part, exp.Column))
    return {reference.source for column in columns if (reference := scopes.resolve(column))}


def _is_row_dependent(node: exp.Expr, scopes: Scopes) -> bool:
    outside = {source for level in scopes.levels(node) for source in level.sources}
    return aggregates(node) or bool(_sources([node], scopes) & outside)


def _conjuncts(condition: exp.Expr | None) -> list[exp.Expr]:
    if isinstance(condition, exp.Where | exp.Paren):
        return _conjuncts(condition.this)
    if isinstance(condition, exp.And):
        return [part for side in condition.flatten() for part in _conjuncts(side)]
    return [condition] if condition else []


def _visible_tops(level: Level, place: exp.Expr) -> list[exp.Expr] | None:
    """The leading part of FROM that holds just the visible items, or None if the place is inside a join."""
    tops, visible = [], {id(source.node) for source in level.sources}
    for top in top_items(level.statement):
        if not visible:
            break
        inside = {id(node) for node in top.walk()}
        if id(place) in inside:
            return None
        visible -= inside
        tops.append(top)
    return tops


def _all_joins(node: exp.Expr) -> list[exp.Expr]:
    return [part for join in node.args.get("joins") or [] for part in (join, *_all_joins(join))]


def _inner_joins(statement: exp.Expr) -> list[exp.Expr]:
    joins = [join for top in top_items(statement) for join in (top, *_all_joins(top)) if isinstance(join, exp.Join)]
    return [join for join in joins if not join.side]


def _part_of(statement: exp.Expr, node: exp.Expr) -> str | None:
    while node.parent is not None and node.parent is not statement:
        node = node.parent
    return node.arg_key


def _outermost_query(node: exp.Expr, within: exp.Expr) -> exp.Expr:
    outermost = node
    while node is not within and node.parent is not None:
        node = node.parent
        outermost = node if isinstance(node, exp.Query) else outermost
    return outermost
