"""Follow a measure to its distance, and that to an attached column, through aliases, sub-selects and CTEs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.metric import Metric
from weproxy.operators.pgvector.measures import Distance, Measure, read_distance, read_measure
from weproxy.sql.catalog import AttachedColumn, table_key
from weproxy.sql.clauses import Select, read_select, split
from weproxy.sql.constants import without_casts
from weproxy.sql.lexer import quoted, tokenize
from weproxy.sql.scopes import Output, Scopes, Source, from_items
from weproxy.sql.shape import ParseTree, Shape

_SEES_ALL_ROWS = ("group", "having", "distinct", "limit", "offset", "windows")


@dataclass(frozen=True)
class Target:
    """An attached column, as one SELECT sees it."""

    column: AttachedColumn
    table: exp.Table
    source: Source  # the FROM item that shows it


@dataclass(frozen=True)
class Traced:
    measure: Measure  # of the distance itself
    target: Target
    metric: Metric
    is_halved: bool  # the column is cast to halfvec
    query: range


class Tracer:
    def __init__(self, words: Shape, parsed: ParseTree, scopes: Scopes, attached: Mapping[str, list[AttachedColumn]]):
        """`attached` goes by `table_key`."""
        self.words, self.scopes, self._parsed, self._attached = words, scopes, parsed, attached

    @cached_property
    def selects(self) -> dict[int, tuple[exp.Select, Select]]:
        """Those that have a FROM, by the id of their node."""
        words = self.words
        written = [
            read_select(words, at) for at, word in enumerate(words) if word == "select" and not _is_name(words, at)
        ]
        found = {}
        for node in self._parsed.tree.find_all(exp.Select, bfs=False):
            self.scopes.budget.spend(len(written) + len(words) // 20)
            if names := [name for item in from_items(node) if (name := _name_of(item))]:
                at = self._parsed.position(names[0])
                select = [select for select in written if at in select.span][-1]
                if at in select.clauses.get("from", ()):
                    found[id(node)] = node, select
        return found

    @cached_property
    def named(self) -> list[tuple[int, exp.Column | exp.Table]]:
        """Every column and table, with the position at which its name begins."""
        nodes = [node for node in self._parsed.tree.walk() if isinstance(node, exp.Column | exp.Table)]
        firsts = [(parts[0], node) for node in nodes if (parts := node.parts)]
        return [(self._parsed.position(first), node) for first, node in firsts if "start" in first.meta]

    def names_in(self, *spans: range) -> list[exp.Column | exp.Table]:
        self.scopes.budget.spend(len(self.named) * len(spans))
        return [node for at, node in self.named if any(at in span for span in spans)]

    def sources_in(self, *spans: range) -> set[Source]:
        columns = (node for node in self.names_in(*spans) if isinstance(node, exp.Column))
        return {reference.source for column in columns if (reference := self.scopes.resolve(column))}

    def ctes_in(self, *spans: range) -> list[exp.CTE]:
        """Those that are used in these spans, and defined outside."""
        tables = (node for node in self.names_in(*spans) if isinstance(node, exp.Table))
        ctes = filter(None, map(self.scopes.cte_of, tables))
        return [cte for cte in ctes if not any(self.body_of(cte) in span for span in spans)]

    def body_of(self, cte: exp.CTE) -> int:
        """The position of the word after its AS."""
        return self.words.index("as", self._parsed.position(cte.args["alias"].this)) + 1

    def is_inlined(self, cte: exp.CTE) -> bool:
        """Only because it is used once."""
        return cte.args.get("materialized") is None and len(self._uses(cte)) == 1

    def column_at(self, span: range) -> exp.Column | None:
        """If the span is one column's name and no more."""
        is_name = len(span) <= 5 and all(self.words[at] == "." for at in span[1::2])
        found = self.names_in(span[:1]) if is_name else []
        return (
            found[0]
            if found and isinstance(found[0], exp.Column) and len(span) == 2 * len(found[0].parts) - 1
            else None
        )

    def written(self, item: exp.Expr) -> range | None:
        """Where an entry of a select list stands, without its alias."""
        item = item.parent if isinstance(item.parent, exp.Alias) else item
        if item.arg_key != "expressions" or id(item.parent) not in self.selects or item.index is None:
            return None
        node, select = self.selects[id(item.parent)]
        items = split(self.words, select.clauses["select"], ",")
        if len(items) != len(node.expressions) or not (span := items[item.index]):
            return None
        span = span[1:] if self.words[span.start] == "all" else span
        return span[: -2 if self.words[span.stop - 2] == "as" else -1] if isinstance(item, exp.Alias) else span

    def trace(self, span: range, select: exp.Select) -> Traced | None:
        """None if it is no measure of a distance. Raises NotAccelerated if it is one, but not to an attached column."""
        self.scopes.budget.spend(20 * len(span))
        measure = read_measure(self.words, span)
        if distance := read_distance(self.words, measure.core):
            return self._to_column(measure, distance, select)
        column = self.column_at(measure.core)
        if not column or not (reference := self.scopes.resolve(column)) or not _is_item_of(reference.source, select):
            return None
        inputs = reference.output.inputs
        if len(inputs) != 1 or not (inner_span := self.written(inputs[0])) or not inputs[0].parent_select:
            return None
        if inputs[0].parent_select.args.get("limit") or not (inner := self.trace(inner_span, inputs[0].parent_select)):
            return None
        if self.names_in(inner.query):
            raise unsupported("its distance comes from a subquery, and the vector is no constant or parameter")
        target = self._seen_through(inner.target, reference.source, select)
        return replace(inner, measure=measure.around(inner.measure), target=target)

    def key_of(self, target: Target) -> tuple[str, ...]:
        """The key's columns, as the SELECT knows them."""
        item, names = target.source.node, []
        path = [item.db, item.name] if isinstance(item, exp.Table) and not item.alias else [target.source.name]
        for column in target.column.key.columns:
            origin = self._table_output(target.table, column)
            if not (shown := [output for output in target.source.outputs if self._origin(output) is origin]):
                raise unsupported(f'the subquery that it reads does not give the key "{column}"')
            names.append(".".join(map(quoted, filter(None, [*path, shown[0].name]))))
        return tuple(names)

    def is_vector_of(self, span: range, target: Target) -> bool:
        column = self.column_at(span)
        reference = self.scopes.resolve(column) if column else None
        vector = self._table_output(target.table, target.column.vector)
        return reference is not None and reference.source is target.source and self._origin(reference.output) is vector

    def _to_column(self, measure: Measure, distance: Distance, select: exp.Select) -> Traced:
        if distance.routine == "inner_product":
            measure = measure.around(Measure(measure.core, "-", flips=1))
        for side, query in (distance.sides, distance.sides[::-1]):
            inner, casts = without_casts(self.words, side)
            column = self.column_at(inner) if {"vector", "halfvec"}.issuperset(casts) else None
            reference = column and self.scopes.resolve(column)
            if not reference or not _is_item_of(reference.source, select):
                continue
            for target in self._targets(self._origin(reference.output)):
                if distance.schema and _name(distance.schema) != _name(target.column.schema):
                    raise unsupported("its distance is not pgvector's")
                if casts[-1:] == ("vector",) and (target.column.is_half or "halfvec" in casts):
                    raise unsupported("it casts half-precision vectors to vector")
                target = self._seen_through(target, reference.source, select)
                return Traced(measure, target, distance.metric, "halfvec" in casts, query)
        raise unsupported("it measures no attached column")

    def _targets(self, output: Output) -> Iterator[Target]:
        for _, table in self.named:
            if isinstance(table, exp.Table) and not self.scopes.cte_of(table):
                for column in self._attached.get(table_key(table), ()):
                    if self._table_output(table, column.vector) is output:
                        yield Target(column, table, self.scopes.source(table))

    def _table_output(self, table: exp.Table, name: str) -> Output | None:
        relation = self.scopes.catalog.relation(table)
        return dict(zip(relation.columns if relation else (), self.scopes.source(table).outputs, strict=False)).get(
            name
        )

    def _origin(self, output: Output) -> Output:
        while len(output.inputs) == 1 and isinstance(column := output.inputs[0], exp.Column):
            self.scopes.budget.spend(10)
            entry = column.parent if isinstance(column.parent, exp.Alias) else column
            if not isinstance(entry.parent, exp.Select) or not (found := self.scopes.resolve(column)):
                break
            output = found.output
        return output

    def _seen_through(self, target: Target, source: Source, select: exp.Select) -> Target:
        """Every row of `source` must be one row of the table, and Postgres must be able to fetch it by its key."""
        item = target.source.node
        while True:
            level = item.parent_select
            if level is None or _may_be_null_extended(item, level):
                raise unsupported("its table is on the outer side of a join")
            if item is source.node and level is select:
                return Target(target.column, target.table, source)
            if any(map(level.args.get, _SEES_ALL_ROWS)) or any(part.find(exp.Window) for part in level.expressions):
                raise unsupported("a subquery between it and its table sees all rows")
            if isinstance(cte := level.parent, exp.CTE):
                if len(uses := self._uses(cte)) != 1 or cte.args.get("materialized"):
                    raise unsupported("it reads its table through a CTE that Postgres computes in full")
                item = uses[0]
            elif isinstance(level.parent, exp.Subquery):
                item = level.parent.parent if isinstance(level.parent.parent, exp.Lateral) else level.parent
            else:
                raise unsupported("it cannot be followed to its table")

    def _uses(self, cte: exp.CTE) -> list[exp.Expr]:
        return [node for _, node in self.named if isinstance(node, exp.Table) and self.scopes.cte_of(node) is cte]


def _is_item_of(source: Source, select: exp.Select) -> bool:
    return any(item is source.node for item in from_items(select))


def _may_be_null_extended(item: exp.Expr, select: exp.Select) -> bool:
    """It errs on the safe side where there is a right or full join anywhere."""
    joins = [join for join in select.find_all(exp.Join) if join.parent_select is select]
    node: exp.Expr | None = item
    while node is not None and node is not select:
        if isinstance(node, exp.Join) and node.side:
            return True
        node = node.parent
    return any(join.side in ("RIGHT", "FULL") for join in joins)


def _name_of(item: exp.Expr) -> exp.Expr | None:
    alias = item.args.get("alias")
    name = alias.this if alias else item.this
    return name if isinstance(name, exp.Identifier) and "start" in name.meta else None


def _is_name(words: Shape, at: int) -> bool:
    return at > 0 and words[at - 1] in (".", "as")


def _name(word: str) -> str | None:
    return tokenize(word)[0].name
