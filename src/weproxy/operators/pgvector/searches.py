"""Which SELECTs of a query are searches that a shortlist can serve."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from sqlglot import exp

from weproxy.errors import NotAccelerated, unsupported
from weproxy.metric import DISTANCES
from weproxy.operators.pgvector.measures import Measure, read_comparison
from weproxy.operators.pgvector.tracing import Traced, Tracer
from weproxy.sql.capacity import TOO_COMPLEX, WorkBudget
from weproxy.sql.catalog import AttachedColumn, Catalog, Names, table_key
from weproxy.sql.clauses import Select, conjuncts, split, text_of, top_level, unbracketed
from weproxy.sql.constants import Constant, read_constant
from weproxy.sql.lexer import called_names, tokenize
from weproxy.sql.query import ParsedQuery
from weproxy.sql.scopes import Scopes, from_items
from weproxy.sql.shape import Placeholder, Shape, placeholders_in

_DISTANCE_IN_BYTES = re.compile("|".join(sorted(DISTANCES)).encode())
_RANKS = (("rank", "(", ")"), ("row_number", "(", ")"))
_PICK_ROWS_FREELY = frozenset({"limit", "offset", "fetch", "over", "tablesample"})


def may_measure(lower_case: bytes) -> bool:
    return _DISTANCE_IN_BYTES.search(lower_case) is not None


def has_distance(words: Sequence[str]) -> bool:
    return not DISTANCES.isdisjoint(words)


@dataclass(frozen=True)
class Order:
    key: range  # as ORDER BY has it
    value: range  # what that stands for
    is_descending: bool
    has_nulls_first: bool
    keeps_ties: bool  # so that which of several equally near rows it takes is defined
    count: range
    offset: range | None
    window_keys: tuple[range, ...]


@dataclass(frozen=True)
class Threshold:
    """A condition that holds for all distances up to some, or all from some on."""

    span: range
    measure: Measure  # the whole condition
    is_floor: bool  # the measure must be greater than a constant
    query: range


@dataclass(frozen=True, eq=False)
class Search:
    tracer: Tracer
    node: exp.Select
    select: Select
    traced: Traced
    key: tuple[str, ...]  # its columns
    order: Order | None  # None: it wants all rows within a threshold
    conditions: tuple[range, ...]  # that WHERE joins by AND
    thresholds: tuple[Threshold, ...]
    filters: tuple[range, ...]  # the conditions that are neither those, nor a test for a NULL vector
    correlated_filters: tuple[range, ...]  # those of them that differ from one outer row to the next
    excludes_nulls: bool
    inlined: frozenset[int]  # where the bodies begin of the CTEs that Postgres would compute in full if they had copies

    @property
    def column(self) -> AttachedColumn:
        return self.traced.target.column

    @property
    def is_half(self) -> bool:
        return self.column.is_half or self.traced.is_halved

    @cached_property
    def constant_query(self) -> Constant | None:
        return read_constant(self.tracer.words, self.traced.query)

    @cached_property
    def constant_counts(self) -> Sequence[Constant | None]:
        """The LIMIT and any OFFSET, each None if it is an expression."""
        assert self.order
        count, offset, words = self.order.count, self.order.offset, self.tracer.words
        return [
            read_constant(words, count) if count else Constant("1", None),
            *([read_constant(words, offset)] if offset else []),
        ]

    @cached_property
    def filter_placeholders(self) -> Sequence[Placeholder]:
        """Where the constants are that decide how many rows pass."""
        radii = [] if self.order else [threshold.span for threshold in self.thresholds]
        return placeholders_in(self.tracer.words, self.select.clauses["from"], *self.filters, *radii)

    @cached_property
    def is_filtered(self) -> bool:
        return bool(self.filters) or self._has_filtering_from

    @cached_property
    def can_filter_first(self) -> bool:
        has_shared_filter = self._has_filtering_from or len(self.filters) > len(self.correlated_filters)
        return has_shared_filter and not self.tracer.ctes_in(self.select.clauses["from"], *self.filters)

    @property
    def _has_filtering_from(self) -> bool:
        return len(from_items(self.node)) > 1 or self.traced.target.source.node is not self.traced.target.table


def find_searches(
    query: ParsedQuery, catalog: Catalog, attached: Mapping[str, list[AttachedColumn]]
) -> tuple[Sequence[Search], Sequence[str]]:
    """The searches that a shortlist can serve, and why it cannot serve each other. `attached` goes by `table_key`."""
    tracer = Tracer(query.shape, query.parsed, Scopes(catalog, (), WorkBudget(len(query.shape))), attached)
    found, reasons = list[Search](), list[str]()
    try:
        for node, select in tracer.selects.values():
            try:
                found += filter(None, [_search_in(tracer, node, select)])
            except NotAccelerated as decline:
                reasons.append(decline.reason)
    except (NotAccelerated, RecursionError):
        reasons.append(TOO_COMPLEX)
    if TOO_COMPLEX in reasons:
        return [], [TOO_COMPLEX]
    if not found and not reasons:
        return [], ["no SELECT in it orders by a distance, or bounds one by a constant"]
    if query.parsed.tree.find(exp.Lock):
        return [], ["it locks rows, and a row that changes meanwhile lets another take its place"]
    return [search for search in found if not any(_repeats(search, other) for other in found)], reasons


def _repeats(outer: Search, inner: Search) -> bool:
    """Copies of the inner one would go without its shortlist."""
    return any(inner.select.span.start in span for span in (outer.select.clauses["from"], *outer.conditions))


def _search_in(tracer: Tracer, node: exp.Select, select: Select) -> Search | None:
    words, clauses = tracer.words, select.clauses
    conditions = conjuncts(words, clauses["where"]) if clauses.get("where") else []
    bounds = [bound for span in conditions if (bound := _threshold(tracer, node, span))]
    try:
        order, traced = _order(tracer, node, select) or (None, None)
    except NotAccelerated:
        if not bounds:
            raise
        order = traced = None
    if traced is None:
        if not bounds:
            return None
        if not clauses.keys() & {"order", "group"} and (node.args.get("limit") or node.find_ancestor(exp.Exists)):
            raise unsupported("any rows within its threshold will do, so Postgres may stop early")
        traced = bounds[0][1]
    target = traced.target
    thresholds = [
        threshold
        for threshold, other in bounds
        if (other.target.source, other.metric, other.is_halved) == (target.source, traced.metric, traced.is_halved)
        and (other.target.table is target.table and other.target.column == target.column)
    ]
    null_tests = [
        span
        for span in conditions
        if words[span.start : span.stop][-3:] == ("is", "not", "null") and tracer.is_vector_of(span[:-3], target)
    ]
    filters = [span for span in conditions if span not in (*null_tests, *(t.span for t in thresholds))]
    outer = {source for level in tracer.scopes.levels(node) for source in level.sources}
    own = set(map(tracer.scopes.source, from_items(node)))
    if tracer.sources_in(traced.query) & own:
        raise unsupported("its vector comes from a table that it joins; give it as a sub-select, or use LATERAL")
    if tracer.sources_in(clauses["from"]) & outer:
        raise unsupported("its FROM refers to an outer query")
    _check_repeatable(tracer, [clauses["from"], *conditions, traced.query])
    correlated = [span for span in filters if tracer.sources_in(span) & outer]
    inlined = frozenset(
        map(tracer.body_of, filter(tracer.is_inlined, tracer.ctes_in(clauses["from"], *conditions, traced.query)))
    )
    parts = tuple(conditions), tuple(thresholds), tuple(filters), tuple(correlated)
    return Search(
        tracer, node, select, traced, tracer.key_of(target), order, *parts, bool(null_tests or thresholds), inlined
    )


def _threshold(tracer: Tracer, node: exp.Select, span: range) -> tuple[Threshold, Traced] | None:
    words = tracer.words
    for side, limit, is_floor in read_comparison(words, span):
        try:
            traced = tracer.trace(side, node) if _is_constant(tracer, limit) else None
        except NotAccelerated:
            return None
        if traced:
            before, after = text_of(words, range(span.start, side.start)), text_of(words, range(side.stop, span.stop))
            return Threshold(span, Measure(side, before, after).around(traced.measure), is_floor, traced.query), traced
    return None


def _order(tracer: Tracer, node: exp.Select, select: Select) -> tuple[Order, Traced] | None:
    words, clauses = tracer.words, select.clauses
    if not (clauses.get("order") and node.args.get("order")):
        return None
    first, *others = split(words, clauses["order"], ",")
    key, is_descending, has_nulls_first = _sort_key(words, first)
    value = _selected(tracer, node, key)
    if not (traced := tracer.trace(value, node) if value else None):
        if has_distance([words[at] for at in (*clauses["order"], *value)]):
            raise unsupported("its first sort key is not a distance, or one with sums and products of constants")
        return None
    count, offset, has_ties = _row_counts(tracer, clauses)
    if next((word for word in words[select.span.stop :] if word != ")"), "") == "offset":
        raise unsupported("its OFFSET stands outside its brackets")
    if any(map(node.args.get, ("distinct", "group", "having"))):
        raise unsupported("DISTINCT and GROUP BY see all rows before the LIMIT")
    outputs = clauses["select"], clauses["order"]
    called = called_names(tokenize(" ".join(text_of(words, span) for span in outputs)))
    if spreading := sorted(called & tracer.scopes.catalog.set_returning):
        raise unsupported(f"{spreading[0]} may give any number of rows for one")
    _check_repeatable(tracer, [*others, count, offset or count])
    windows = tuple(
        _window_key(tracer, at, is_descending, has_nulls_first)
        for span in outputs
        for at in span
        if words[at] == "over" and words[at - 1] == ")"
    )
    keeps_ties = bool(others or has_ties or windows)
    return Order(key, value, is_descending, has_nulls_first, keeps_ties, count, offset, windows), traced


def _sort_key(words: Shape, span: range) -> tuple[range, bool, bool]:
    """The key, whether it descends, and whether NULLs come first."""
    nulls = words[span.stop - 1] if len(span) > 2 and words[span.stop - 2] == "nulls" else None
    span = span[:-2] if nulls else span
    direction = (
        words[span.stop - 1] if words[span.stop - 1] in ("asc", "desc") and words[span.stop - 2] != "." else None
    )
    return span[:-1] if direction else span, direction == "desc", nulls == "first" if nulls else direction == "desc"


def _selected(tracer: Tracer, node: exp.Select, key: range) -> range:
    """The entry of the select list that a sort key names by position or alias, or else the key. Empty if in doubt."""
    if len(inner := unbracketed(tracer.words, key)) != 1:
        return key
    (token,) = tokenize(tracer.words[inner.start])
    if token.text.isdigit():
        before = node.expressions[: int(token.text)]
        is_certain = 0 < int(token.text) == len(before) and not any(item.is_star for item in before)
        return (is_certain and tracer.written(before[-1].unalias())) or key[:0]
    named = [output for output in tracer.scopes.outputs(node) if output.name == token.name]
    own = [part for output in named for part in output.inputs if part.parent_select is node]
    return (tracer.written(own[0]) or key[:0]) if own else key


def _row_counts(tracer: Tracer, clauses: Mapping[str, range]) -> tuple[range, range | None, bool]:
    """The count, the offset, and whether it is WITH TIES."""
    words, count, offset = tracer.words, clauses.get("limit"), clauses.get("offset")
    if fetch := clauses.get("fetch"):
        count = fetch[1 : -3 if words[fetch.stop - 1] == "ties" else -2]
    elif not count or words[count.start] in ("all", "null"):
        raise unsupported("it has no LIMIT, so it sorts all rows")
    if offset and words[offset.stop - 1] in ("row", "rows"):
        offset = offset[:-1]
    if not all(_is_constant(tracer, span) for span in (count, offset or count)):
        raise unsupported("its LIMIT or OFFSET depends on rows")
    return count, offset, bool(fetch) and words[fetch.stop - 1] == "ties"  # type: ignore[union-attr]


def _window_key(tracer: Tracer, over: int, *direction: bool) -> range:
    """A rank in the search's own order looks only at the rows before it. Each execution compares the keys."""
    words = tracer.words
    if words[over - 3 : over] in _RANKS and words[over + 1 : over + 4] == ("(", "order", "by"):
        closing = next(at for at in top_level(words, range(over + 4, len(words))) if words[at] == ")")
        key, *own_direction = _sort_key(words, range(over + 4, closing))
        if (*own_direction,) == direction:
            return key
    raise unsupported("a window function in it sees all rows before the LIMIT")


def _is_constant(tracer: Tracer, span: range) -> bool:
    return not tracer.names_in(span) and "select" not in tracer.words[span.start : span.stop]


def _check_repeatable(tracer: Tracer, spans: Sequence[range]) -> None:
    """The statement evaluates these parts several times, and they must give the same each time."""
    scopes, words = tracer.scopes, [tracer.words[at] for span in spans for at in span]
    tables = [node for node in tracer.names_in(*spans) if isinstance(node, exp.Table)]
    names = Names(frozenset(map(table_key, tables)), frozenset(called_names(tokenize(" ".join(words)))))
    if culprit := next(scopes.catalog.volatile_parts(names), None):
        raise unsupported(f"it depends on {culprit}, which may differ from one run to the next")
    bodies = [view for relation in scopes.catalog.relations.values() if (view := relation.view_query)]
    for cte in (waiting := tracer.ctes_in(*spans)):
        named = filter(None, map(scopes.cte_of, cte.find_all(exp.Table)))
        waiting += [other for other in named if not any(other is known for known in waiting)]
    bodies += waiting
    has_distinct_on = ("distinct", "on") in pairwise(words)
    if has_distinct_on or _PICK_ROWS_FREELY.intersection(words) or any(map(_picks_rows_freely, bodies)):
        raise unsupported("it depends on a subquery that may pick other rows from one run to the next")
    if ("u", "&") in pairwise(words):
        raise unsupported("it has a name with Unicode escapes")


def _picks_rows_freely(query: exp.Expr) -> bool:
    has_distinct_on = any(distinct.args.get("on") for distinct in query.find_all(exp.Distinct))
    return has_distinct_on or query.find(exp.Limit, exp.Offset, exp.Fetch, exp.Window) is not None
