"""Which SELECTs of a query are searches that a shortlist can serve."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from sqlglot import exp

from weproxy.errors import NotAccelerated, unsupported
from weproxy.metric import Metric
from weproxy.operators.pgvector.following import Count, constants_at, read_count
from weproxy.operators.pgvector.measures import Measure, read_comparison
from weproxy.operators.pgvector.orders import Order, read_order
from weproxy.operators.pgvector.repeatability import check_repeatable
from weproxy.operators.pgvector.tracing import Traced, Tracer
from weproxy.sql.capacity import TOO_COMPLEX, WorkBudget
from weproxy.sql.catalog import AttachedColumn, Catalog, Relation, table_key
from weproxy.sql.clauses import Select, conjuncts, inner_joins, text_of, top_level
from weproxy.sql.constants import Constant, without_casts
from weproxy.sql.query import ParsedQuery
from weproxy.sql.scopes import Scopes, Source, from_items
from weproxy.sql.shape import placeholders_in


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
    items: range  # its FROM. Just the table, if the vector comes from one beside it: each such row is then a search.
    conditions: tuple[range, ...]  # that are joined by AND, and are not in `items`
    thresholds: tuple[Threshold, ...]
    filters: tuple[range, ...]  # the conditions that are neither those, nor a test for a NULL vector
    correlated_filters: tuple[range, ...]  # those of them that differ from one outer row to the next
    excludes_nulls: bool
    inlined: frozenset[int]  # where the bodies begin of the CTEs that Postgres would compute in full if they had copies

    @property
    def column(self) -> AttachedColumn:
        return self.traced.target.column

    @property
    def is_join(self) -> bool:
        return self.items != self.select.clauses["from"]

    @property
    def has_groups(self) -> bool:
        return bool(self.order and self.order.groups)

    @property
    def is_walked(self) -> bool:
        """Whether it can take its candidates in order, and stop when enough have passed."""
        return self.order is not None and not self.has_groups

    @property
    def views(self) -> Mapping[str, Relation]:
        """Through which it reads its table, from the outside in, by `table_key`."""
        scopes, nodes = self.tracer.scopes, (source.node for source in self.traced.target.path)
        tables = (node for node in nodes if isinstance(node, exp.Table) and not scopes.cte_of(node))
        return {table_key(table): view for table in tables if (view := scopes.catalog.relation(table)) and view.is_view}

    @property
    def can_use_an_index(self) -> bool:
        """One of the user's, for some values if not for all."""
        relation = self.tracer.scopes.catalog.relation(self.traced.target.table)
        return bool(self.order and not self.has_groups and relation and relation.vector_indexes)

    @cached_property
    def constant_queries(self) -> Sequence[Constant]:
        """Empty if only Postgres can tell."""
        return constants_at(self.tracer, self.traced.query) or ()

    @cached_property
    def looks_up_its_query(self) -> bool:
        """Whether its vector comes from a subquery or a table.

        Postgres computes any other expression once, while it plans. A generic plan would do so for each row.
        """
        span, _ = without_casts(words := self.tracer.words, self.traced.query)
        is_subquery = [words[at] for at in top_level(words, span)] == ["("]  # only a subquery keeps its brackets
        return not self.constant_queries and (is_subquery or self.tracer.is_stored(span))

    @cached_property
    def counts(self) -> Sequence[Count | None]:
        """The LIMIT and any OFFSET, each None if only Postgres can tell."""
        assert self.order
        limit = read_count(self.tracer, self.order.count) if self.order.count else Count(sum, (Constant("1", None),))
        return [limit, *([read_count(self.tracer, self.order.offset)] if self.order.offset else [])]

    @cached_property
    def filter_constants(self) -> Sequence[Constant]:
        """Those that decide how many rows pass."""
        tracer, radii = self.tracer, [] if self.order else [threshold.span for threshold in self.thresholds]
        spans = self.items, *self.filters, *radii
        followed = (constants_at(tracer, span) or () for span in tracer.column_spans(*spans))
        own = (Constant("", placeholder) for placeholder in placeholders_in(tracer.words, *spans))
        return [*own, *(constant for some in followed for constant in some)]

    @cached_property
    def is_filtered(self) -> bool:
        """Whether some of the nearest rows may not count towards the LIMIT."""
        return bool(self.filters) or self.has_filtering_from or self.has_groups

    @cached_property
    def can_filter_first(self) -> bool:
        has_shared_filter = self.has_filtering_from or len(self.filters) > len(self.correlated_filters)
        return has_shared_filter and not self.tracer.ctes_in(self.items, *self.filters)

    @property
    def has_filtering_from(self) -> bool:
        has_joins = len(from_items(self.node)) > 1 and not self.is_join
        return has_joins or self.traced.target.source.node is not self.traced.target.table


def find_searches(
    query: ParsedQuery, catalog: Catalog, attached: Mapping[str, list[AttachedColumn]]
) -> tuple[Sequence[Search], Sequence[str]]:
    """The searches that a shortlist can serve, and why it cannot serve each other. `attached` goes by `table_key`."""
    tracer = Tracer(query.shape, query.parsed, Scopes(catalog, (), WorkBudget(len(query.shape))), attached)
    found, reasons = list[Search](), dict[int, str]()
    try:
        for node, select in tracer.selects.values():
            try:
                found += filter(None, [_search_in(tracer, node, select)])
            except NotAccelerated as decline:
                reasons[id(node)] = decline.reason
    except (NotAccelerated, RecursionError):
        return [], [TOO_COMPLEX]
    if TOO_COMPLEX in reasons.values():
        return [], [TOO_COMPLEX]
    if not found and not reasons:
        return [], ["no SELECT in it orders by a distance, or bounds one by a constant"]
    if query.parsed.tree.find(exp.Lock):
        return [], ["it locks rows, and a row that changes meanwhile lets another take its place"]
    for search in found:  # a SELECT that ranks the results of a search needs no shortlist of its own
        for other, select in tracer.selects.values():
            if _reads(tracer, select, search):
                reasons.pop(id(other), None)
    return [search for search in found if not any(_repeats(search, other) for other in found)], [*reasons.values()]


def _reads(tracer: Tracer, select: Select, search: Search) -> bool:
    items = select.clauses["from"]
    is_in_cte = any(cte.this is search.node for cte in tracer.ctes_in(items))
    return search.order is not None and (is_in_cte or search.select.span.start in items)


def _repeats(outer: Search, inner: Search) -> bool:
    """Copies of the inner one would go without its shortlist."""
    return any(inner.select.span.start in span for span in (outer.items, *outer.conditions))


def _search_in(tracer: Tracer, node: exp.Select, select: Select) -> Search | None:
    words, clauses = tracer.words, select.clauses
    conditions = conjuncts(words, clauses["where"]) if clauses.get("where") else []
    joined, join_conditions = inner_joins(words, clauses["from"])
    bounds = [bound for span in (*conditions, *join_conditions) if (bound := _threshold(tracer, node, span))]
    try:
        order, traced = read_order(tracer, node, select) or (None, None)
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
    target, items = traced.target, clauses["from"]
    outer = {source for level in tracer.scopes.levels(node) for source in level.sources}
    own = [*map(tracer.scopes.source, from_items(node))]
    if tracer.sources_in(traced.query).intersection(own):
        items, conditions = _joined_table(tracer, traced, own, joined, order), [*conditions, *join_conditions]
        outer |= set(own) - {target.source}
    thresholds = [
        threshold
        for threshold, other in bounds
        if (other.target.path, other.target.column) == (target.path, target.column)
        and (other.metric, other.is_half) == (traced.metric, traced.is_half)
        and other.metric is not Metric.HAMMING
        and threshold.span in conditions
    ]
    if not order and not thresholds:
        return None
    null_tests = [
        span
        for span in conditions
        if words[span.start : span.stop][-3:] == ("is", "not", "null") and tracer.is_vector_of(span[:-3], target)
    ]
    filters = [span for span in conditions if span not in (*null_tests, *(t.span for t in thresholds))]
    if tracer.sources_in(items) & outer:
        raise unsupported("its FROM refers to an outer query")
    check_repeatable(tracer, repeated := [items, *conditions, traced.query])
    correlated = [span for span in filters if _varies(tracer, span, outer)]
    inlined = frozenset(map(tracer.body_of, filter(tracer.is_inlined, tracer.ctes_in(*repeated))))
    parts = items, tuple(conditions), tuple(thresholds), tuple(filters), tuple(correlated)
    excludes_nulls = bool(null_tests or thresholds)
    return Search(tracer, node, select, traced, tracer.key_of(target), order, *parts, excludes_nulls, inlined)


def _joined_table(tracer: Tracer, traced: Traced, own: list[Source], joined: list[range], order: Order | None) -> range:
    """The nearest pairs are among the nearest rows of each row beside the table, and so are those within a radius."""
    target = traced.target
    is_plain = len(joined) == len(own) and not any(isinstance(source.node, exp.Lateral) for source in own)
    is_simple = len(target.column.key.columns) == 1 and not (order and (order.groups or order.window_keys))
    if not (is_plain and is_simple) or tracer.sources_in(traced.query).intersection(own) != set(own) - {target.source}:
        raise unsupported("its vector comes from a table that it joins; give it as a sub-select, or use LATERAL")
    return joined[own.index(target.source)]


def _varies(tracer: Tracer, span: range, outer: set[Source]) -> bool:
    """From one outer row to the next."""
    outside = (name for name in tracer.column_spans(span) if tracer.sources_in(name) & outer)
    return any(len(constants_at(tracer, name) or ()) != 1 for name in outside)


def _threshold(tracer: Tracer, node: exp.Select, span: range) -> tuple[Threshold, Traced] | None:
    words, own = tracer.words, set(map(tracer.scopes.source, from_items(node)))
    for side, limit, is_floor in read_comparison(words, span):
        is_constant = "select" not in words[limit.start : limit.stop] and all(
            (sources := tracer.sources_in(name)) and not sources & own for name in tracer.column_spans(limit)
        )
        try:
            traced = tracer.trace(side, node) if is_constant else None
        except NotAccelerated:
            return None
        if traced:
            before, after = text_of(words, range(span.start, side.start)), text_of(words, range(side.stop, span.stop))
            return Threshold(span, Measure(side, before, after).around(traced.measure), is_floor, traced.query), traced
    return None
