"""Give each search of a stored column a condition that keeps only the rows which can be among its results.

    SELECT title FROM docs WHERE year > 2000 ORDER BY cosine_similarity($1, body) DESC LIMIT 10
    SELECT title FROM docs WHERE (year > 2000) AND id = ANY (<keys>) ORDER BY ...

The sub-select in `knn_in($1, 10, (SELECT body FROM docs))` gets the same. 06_narrowing.sql has the functions, which
keep every row if the store is of no use. So the condition is right whatever the hint holds.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sqlglot import exp

from weproxy.errors import NotAccelerated
from weproxy.operators.pgvector.orders import limited, sort_keys, windows
from weproxy.operators.pgvector.repeatability import check_repeatable
from weproxy.operators.words.written import WrittenCalls
from weproxy.sql.calls import Call
from weproxy.sql.catalog import StoredColumn
from weproxy.sql.clauses import Select, conjuncts, unbracketed
from weproxy.sql.constants import read_constant
from weproxy.sql.functions import TUNING_PARAMETERS
from weproxy.sql.lexer import quoted
from weproxy.sql.limits import aggregates, rows_needed
from weproxy.sql.scopes import from_items
from weproxy.sql.splice import Edits

_STEPS = 3  # as many as an answer has floors


@dataclass(frozen=True)
class _Column:
    node: exp.Column
    stored: StoredColumn
    key: Sequence[str]  # its columns, as the SELECT knows them


@dataclass(frozen=True)
class _Search:
    select: Select
    column: _Column
    filters: Sequence[range]
    is_filtered: bool
    query: str
    reading: str  # the arguments that give the contexts of the query and the column
    k: str
    skipped: str = "0"
    guard: str = ""  # a condition without which all rows are needed
    keeps_ties: bool = False
    counts_values: bool = False  # and not rows
    tuning: str = ""


class Narrower:
    def __init__(self, written: WrittenCalls, edits: Edits, hint: str) -> None:
        self._written, self._tracer, self._scopes = written, written.tracer, written.tracer.scopes
        self._edits, self._hint = edits, hint

    def narrow(self) -> set[Call]:
        """Returns the calls that then get only a few rows."""
        narrowed = set[Call]()
        for node, select in self._tracer.selects.values():
            try:
                if self._keeps_its_rows(node) and (found := self._by_order(node, select) or self._as_set(node, select)):
                    self._add_condition(found[0])
                    narrowed.update(found[1])
            except NotAccelerated:
                continue
        return narrowed

    def _by_order(self, node: exp.Select, select: Select) -> tuple[_Search, list[Call]] | None:
        written, keys = self._written, sort_keys(self._tracer, node, select)
        if not (keys and keys[0].is_descending and (call := written.at(keys[0].value))):
            return None
        gets_nulls_last = not call.is_qualified and self._tracer.words[keys[0].key.stop + 1 :][:1] != ("nulls",)
        sees_all = node.args.get("distinct") or any(aggregates(item, self._scopes) for item in node.expressions)
        if (keys[0].has_nulls_first and not gets_nulls_last) or sees_all or windows(self._tracer, select):
            return None
        if not (sides := self._sides(call, node)):
            return None
        (query, column), order = sides, limited(self._tracer, select, keys)
        twins = [other for other in written.calls if self._is_twin(other, column, node)]
        conditions = conjuncts(self._tracer.words, select.clauses["where"]) if "where" in select.clauses else []
        floors = {span: twin for twin in twins for span in conditions if self._is_floor(span, twin)}
        filters = [span for span in conditions if span not in floors]
        search = _Search(
            select,
            column,
            filters,
            self._is_filtered(node, select, filters),
            self._query(call, query, node),
            self._reading(call, query),
            written.text(order.count) or "1",
            written.text(order.offset) if order.offset else "0",
            " AND ".join(self._is_same(call, twin, node) for twin in floors.values()),
            order.keeps_ties,
        )
        return search, twins

    def _as_set(self, node: exp.Select, select: Select) -> tuple[_Search, list[Call]] | None:
        written, (item, *more) = self._written, node.expressions or [exp.Null()]
        value, argument = item.unalias(), node.parent
        if isinstance(value, exp.ArrayAgg) and isinstance(argument, exp.Subquery):
            value = value.this
        distinct, sets = node.args.get("distinct"), (c for c in written.calls if c.arguments.get("set") is argument)
        call = next(sets, None) if isinstance(argument, exp.Subquery | exp.Array) else None
        if (
            not call
            or call.function.name not in ("knn_in", "most_similar")
            or more
            or (distinct and distinct.args.get("on"))
        ):
            return None
        if select.clauses.keys() - {"select", "from", "where", "order"} or not (column := self._column(value, node)):
            return None
        if distinct and not column.stored.is_bytewise:
            return None
        # A certainty depends on the size of the set. For many queries, one batch is quicker.
        with_certainty, query = self._scopes.catalog.with_certainty, written.spans(call)["q"]
        named = {column.stored.context, *written.contexts(call).values()}
        if named & with_certainty or ("contexts" in call.arguments and with_certainty) or self._tracer.names_in(query):
            return None
        filters = conjuncts(self._tracer.words, select.clauses["where"]) if "where" in select.clauses else []
        search = _Search(
            select,
            column,
            filters,
            self._is_filtered(node, select, filters),
            f"weproxy.if_text({self._query(call, 'q', node)})",
            written.reading(call),
            written.text(written.spans(call)["k"]) if "k" in call.arguments else "1",
            "0" if "k" in call.arguments else "1",
            counts_values=True,
            tuning=written.named(call, TUNING_PARAMETERS),
        )
        others = [span for name, span in written.spans(call).items() if name != "set"]
        self._check_copy(others)
        return (search, [call]) if not self._tracer.names_in(*others) else None

    def _add_condition(self, search: _Search) -> None:
        text, column, clauses = self._written.text, search.column, search.select.clauses
        key, source, reading = column.stored.key, column.stored.source, f"{search.reading}, options => {self._hint}"
        assert key
        rows = f"FROM {text(clauses['from'])} WHERE true" + "".join(f" AND ({text(span)})" for span in search.filters)
        needed = rows_needed(search.k, search.skipped)
        needed = f"(CASE WHEN {search.guard} THEN {needed} END)" if search.guard else needed
        word = f'weproxy.value_key({column.node.sql("postgres", identify=True)}::text COLLATE "C")'
        counted = f"DISTINCT {word}" * search.counts_values
        depth = f"({search.k})::bigint, ({search.skipped})::bigint, {str(search.is_filtered).lower()}"
        is_near = key.is_among(column.key, f"weproxy_keys::{key.array_type}")
        keeps_ties = str(search.keeps_ties or search.counts_values).lower()
        keys = f"""(
            SELECT weproxy_keys FROM pg_catalog.generate_series(0, {_STEPS - 1}) weproxy_step,
              weproxy.nearest_rows({search.query}, {depth}, {source}, weproxy_step{reading}{search.tuning})
                weproxy_nearest (weproxy_sure, weproxy_keys)
            WHERE {needed} > 0 AND EXISTS (
              SELECT {counted} {rows} AND {is_near} AND {word} = ANY (weproxy_sure) OFFSET {needed} - 1)
            UNION ALL
            SELECT weproxy.best_rows({search.query}, {needed}, pg_catalog.array_agg({key.value(column.key)}::text),
                                     pg_catalog.array_agg({word}), {source}, {keeps_ties}{reading}) {rows}
            LIMIT 1)::{key.array_type}"""
        condition = key.is_among(column.key, keys)
        self._edits.has_copies = True
        if "where" in clauses:
            self._edits.wrap(clauses["where"], "(", f") AND {condition}")
        else:
            self._edits.wrap(clauses["from"], after=f" WHERE {condition}")

    def _keeps_its_rows(self, node: exp.Select) -> bool:
        """Whether leaving out rows of a table leaves the others as they are."""
        return not any(map(node.args.get, ("group", "having"))) and node.root().find(exp.Lock) is None

    def _sides(self, call: Call, node: exp.Select) -> tuple[str, _Column] | None:
        """Of a similarity between a query and a stored column: the query's parameter, and the column."""
        for query, other in (("a", "b"), ("b", "a")) if call.function.name == "cosine_similarity" else ():
            if "options" not in call.arguments and (column := self._column(call.arguments[other], node)):
                return query, column
        return None

    def _column(self, value: exp.Expr, node: exp.Select) -> _Column | None:
        """If it is a stored column of one of the SELECT's tables, and no outer join adds NULLs for that."""
        reference, items = self._scopes.resolve(value) if isinstance(value, exp.Column) else None, from_items(node)
        if not (isinstance(value, exp.Column) and reference and isinstance(table := reference.source.node, exp.Table)):
            return None
        sides = {join.side for join in node.find_all(exp.Join) if join.parent_select is node} - {""}
        if not any(table is item for item in items) or (sides and (sides != {"LEFT"} or table is not items[0])):
            return None
        relation = (
            None if self._scopes.cte_of(table) or table.alias_column_names else self._scopes.catalog.relation(table)
        )
        stored = relation.stored.get(value.name) if relation and not reference.output.branches else None
        if not (stored and stored.key):
            return None
        prefix = [table.alias] if table.alias else [part for part in (table.db, table.name) if part]
        return _Column(value, stored, [".".join(map(quoted, [*prefix, name])) for name in stored.key.columns])

    def _is_twin(self, call: Call, column: _Column, node: exp.Select) -> bool:
        sides = self._sides(call, node) if call.node.parent_select is node else None
        return sides is not None and (sides[1].stored, sides[1].key) == (column.stored, column.key)

    def _is_floor(self, condition: range, call: Call) -> bool:
        """Such a condition drops the farthest rows first, so it has no bearing on which rows are the nearest."""
        words, span = self._tracer.words, self._written.span(call)
        condition = unbracketed(words, condition)
        if condition.start != span.start or condition.stop == span.stop:
            return False
        rest = range(span.stop, condition.stop)
        is_bounded = words[rest.start] in (">", ">=") and read_constant(words, rest[1:]) is not None
        return is_bounded or words[rest.start : rest.stop] == ("is", "not", "null")

    def _is_same(self, call: Call, twin: Call, node: exp.Select) -> str:
        """The SQL for whether two calls give the same, as their constants may differ."""

        def arguments(one: Call) -> Iterator[str]:
            sides = self._sides(one, node)
            assert sides
            yield f'({self._query(one, sides[0], node)})::text COLLATE "C"'
            yield self._written.context_names(one, sides[0] == "b")

        return " AND ".join(f"{one} = {other}" for one, other in zip(arguments(call), arguments(twin), strict=True))

    def _query(self, call: Call, parameter: str, node: exp.Select) -> str:
        span = self._written.spans(call)[parameter]
        self._check_copy([span])
        if self._tracer.sources_in(span) & {*map(self._scopes.source, from_items(node))}:
            raise NotAccelerated("its query differs from row to row")
        return self._written.text(span)

    def _reading(self, call: Call, query: str) -> str:
        spans = [span for name, span in self._written.spans(call).items() if name in ("context", "contexts")]
        self._check_copy(spans)
        if self._tracer.names_in(*spans):
            raise NotAccelerated("its context differs from row to row")
        return self._written.reading(call, is_reversed=query == "b")

    def _is_filtered(self, node: exp.Select, select: Select, filters: Sequence[range]) -> bool:
        self._check_copy([select.clauses["from"], *filters])
        return bool(filters) or len(from_items(node)) > 1

    def _check_copy(self, spans: Sequence[range]) -> None:
        check_repeatable(self._tracer, spans)
        if self._written.needs_binding(*spans):
            raise NotAccelerated("a copy of it would have to be bound")
