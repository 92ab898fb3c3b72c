"""Follow a measure to its distance, and that to an attached column, through aliases, sub-selects, CTEs and views."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.metric import Metric
from weproxy.operators.pgvector.measures import Distance, Measure, read_distance, read_measure
from weproxy.sql.catalog import AttachedColumn, table_key
from weproxy.sql.clauses import Select, read_select, split, top_level
from weproxy.sql.constants import Constant, without_casts
from weproxy.sql.lexer import quoted, tokenize
from weproxy.sql.scopes import Output, Scopes, Source, from_items
from weproxy.sql.shape import ParseTree, Shape

Path = tuple[Source, ...]
"""The FROM items through which a column is seen, from the outside in."""

_SEES_ALL_ROWS = ("group", "having", "distinct", "limit", "offset", "windows")


@dataclass(frozen=True)
class Target:
    """An attached column, as one SELECT sees it."""

    column: AttachedColumn
    table: exp.Table
    path: Path

    @property
    def source(self) -> Source:
        return self.path[0]


@dataclass(frozen=True)
class Traced:
    measure: Measure  # of the distance itself
    target: Target
    metric: Metric
    is_half: bool  # the query vector is a halfvec
    query: range
    bit_widths: tuple[Constant, ...] = ()  # to which signs are cast


class Tracer:
    def __init__(self, words: Shape, parsed: ParseTree, scopes: Scopes, attached: Mapping[str, list[AttachedColumn]]):
        """`attached` goes by `table_key`."""
        self.words, self.scopes, self._parsed, self._attached = words, scopes, parsed, attached

    @cached_property
    def selects(self) -> dict[int, tuple[exp.Select, Select]]:
        """Those that have a FROM, by the id of their node."""
        return {key: found for key, found in self._placed_selects.items() if "from" in found[1].clauses}

    @cached_property
    def named(self) -> list[tuple[int, exp.Column | exp.Table]]:
        """Every column and table, with the position at which its name begins."""
        nodes = [node for node in self._parsed.tree.walk() if isinstance(node, exp.Column | exp.Table)]
        firsts = [(parts[0], node) for node in nodes if (parts := node.parts)]
        return [(self._parsed.position(first), node) for first, node in firsts if "start" in first.meta]

    def names_in(self, *spans: range) -> list[exp.Column | exp.Table]:
        self.scopes.budget.spend(len(self.named) * len(spans))
        return [node for at, node in self.named if any(at in span for span in spans)]

    def column_spans(self, *spans: range) -> list[range]:
        self.scopes.budget.spend(len(self.named) * len(spans))
        columns = ((at, node) for at, node in self.named if isinstance(node, exp.Column))
        return [range(at, at + 2 * len(node.parts) - 1) for at, node in columns if any(at in span for span in spans)]

    def sources_in(self, *spans: range) -> set[Source]:
        columns = (node for node in self.names_in(*spans) if isinstance(node, exp.Column))
        return {reference.source for column in columns if (reference := self.scopes.resolve(column))}

    def is_column_of(self, name: exp.Expr, source: Source) -> bool:
        reference = self.scopes.resolve(name) if isinstance(name, exp.Column) else None
        return reference is not None and reference.source is source

    def is_constant(self, span: range) -> bool:
        return not self.names_in(span) and "select" not in self.words[span.start : span.stop]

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

    def alias_position(self, item: exp.Expr) -> int | None:
        name = alias.this if (alias := item.args.get("alias")) else None
        is_written = isinstance(name, exp.Identifier) and "start" in name.meta and item.root() is self._parsed.tree
        return self._parsed.position(name) if name and is_written else None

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
        if item.arg_key != "expressions" or id(item.parent) not in self._placed_selects or item.index is None:
            return None
        node, select = self._placed_selects[id(item.parent)]
        items = split(self.words, select.clauses["select"], ",")
        if len(items) != len(node.expressions) or not (span := items[item.index]):
            return None
        top = [*top_level(self.words, span), span.stop]
        if self.words[span.start] in ("all", "distinct"):
            span = range(top[3 if self.words[span.start + 1] == "on" else 1], span.stop)
        return span[: -2 if self.words[span.stop - 2] == "as" else -1] if isinstance(item, exp.Alias) else span

    def trace(self, span: range, select: exp.Select) -> Traced | None:
        """None if it is no measure of a distance. Raises NotAccelerated if it is one, but not to an attached column."""
        self.scopes.budget.spend(20 * len(span))
        measure = read_measure(self.words, span)
        if distance := read_distance(self.words, measure.core):
            return self._to_column(measure, distance, select)
        if not (origin := self._origin_at(measure.core)) or not _is_item_of(origin[0][0], select):
            return None
        path, inputs = origin[0], origin[1].inputs
        if len(inputs) != 1 or not (inner_span := self.written(inputs[0])) or not (body := inputs[0].parent_select):
            return None
        if body.args.get("limit") or body is not self._body(path[-1]) or not (inner := self.trace(inner_span, body)):
            return None
        if self.names_in(inner.query):
            raise unsupported("its distance comes from a subquery, and the vector is no constant or parameter")
        target = replace(inner.target, path=self._row_for_row(path + inner.target.path))
        return replace(inner, measure=measure.around(inner.measure), target=target)

    def key_of(self, target: Target) -> tuple[str, ...]:
        """The key's columns, as the SELECT knows them."""
        source, item, names = target.source, target.source.node, []
        prefix = [item.db, item.name] if isinstance(item, exp.Table) and not item.alias else [source.name]
        origins = [(output.name, *self._origin(source, output)) for output in source.outputs]
        shown = {self._table_column(path, origin): name for name, path, origin in origins[::-1] if path == target.path}
        for column in target.column.key.columns:
            if column not in shown:
                raise unsupported(f'the subquery or view that it reads does not give the key "{column}"')
            names.append(".".join(map(quoted, filter(None, [*prefix, shown[column]]))))
        return tuple(names)

    def sole_reader(self, body: exp.Select) -> tuple[exp.Select, Select] | None:
        """The SELECT that has all rows of a sub-select or a CTE as its only FROM item, if nothing else reads them."""
        if isinstance(body.parent, exp.CTE) and len(self._uses(body.parent)) != 1:
            return None
        for node, select in self.selects.values():
            if len(items := from_items(node)) == 1 and self._body(self.scopes.source(items[0])) is body:
                return (node, select) if isinstance(body.parent, exp.CTE) or body.parent is items[0] else None
        return None

    def table_column(self, span: range, target: Target) -> str | None:
        """The name that the target's table has for a column, if the span is one of that table's."""
        origin = self._origin_at(span)
        return self._table_column(*origin) if origin and origin[0] == target.path else None

    def is_stored(self, span: range) -> bool:
        """Whether the span is a column of some table, which sub-selects and views at most pass on."""
        return bool((origin := self._origin_at(span)) and self._table_column(*origin))

    def is_vector_of(self, span: range, target: Target) -> bool:
        return self.table_column(span, target) == target.column.vector

    @cached_property
    def _placed_selects(self) -> dict[int, tuple[exp.Select, Select]]:
        """Each is placed by a name in its FROM, or else by an alias in its select list."""
        words = self.words
        written = [
            read_select(words, at) for at, word in enumerate(words) if word == "select" and not _is_name(words, at)
        ]
        found = {}
        for node in self._parsed.tree.find_all(exp.Select, bfs=False):
            self.scopes.budget.spend(len(written) + len(words) // 20)
            clause, parts = ("from", items) if (items := from_items(node)) else ("select", node.expressions)
            if names := [name for part in parts if (name := _name_of(part))]:
                at = self._parsed.position(names[0])
                select = next((select for select in reversed(written) if at in select.span), None)
                if select and at in select.clauses.get(clause, ()):
                    found[id(node)] = node, select
        return found

    def _to_column(self, measure: Measure, distance: Distance, select: exp.Select) -> Traced:
        if distance.routine == "inner_product":
            measure = measure.around(Measure(measure.core, "-", flips=1))
        found = []
        for side, query in (distance.sides, distance.sides[::-1]):
            inner, casts = without_casts(self.words, side)
            origin = self._origin_at(inner) if {"vector", "halfvec"}.issuperset(casts) else None
            if origin and _is_item_of(origin[0][0], select) and (target := self._target(*origin)):
                found.append((target, casts, query))
        if not found:
            raise unsupported("its distance is not on an attached column")
        target, casts, query = min(found, key=lambda one: self._narrowing(one[0], select))
        column = target.column
        if any(_name(schema) != _name(column.schema) for schema in distance.schemas):
            raise unsupported("its distance is not pgvector's")
        if casts[-1:] == ("vector",) and (column.is_half or "halfvec" in casts):
            raise unsupported("it casts half-precision vectors to vector")
        self._row_for_row(target.path)
        if distance.metric is not Metric.HAMMING:
            return Traced(measure, target, distance.metric, column.is_half or "halfvec" in casts, query)
        if ("halfvec" in casts and not column.is_half) or "binary_quantize" not in self.scopes.catalog.built_in:
            raise unsupported("its bits may not be the signs of the stored vectors")
        is_half = without_casts(self.words, query)[1][-1:] == ("halfvec",)
        return Traced(measure, target, distance.metric, is_half, query, distance.bit_widths)

    def _narrowing(self, target: Target, select: exp.Select) -> int:
        """Of two joined tables, the one with fewer conditions of its own is likely to have the rows worth an index."""
        where = select.args.get("where")
        tests = (test for test in where.find_all(exp.Predicate) if test.find(exp.Column)) if where else ()
        own = [all(self.is_column_of(name, target.source) for name in test.find_all(exp.Column)) for test in tests]
        return len(target.path) + sum(own)

    def _target(self, path: Path, output: Output) -> Target | None:
        if isinstance(table := path[-1].node, exp.Table) and (name := self._table_column(path, output)):
            columns = self._attached.get(table_key(table), ())
            return next((Target(column, table, path) for column in columns if column.vector == name), None)
        return None

    def _table_column(self, path: Path, output: Output) -> str | None:
        table = path[-1].node
        is_table = isinstance(table, exp.Table) and not self.scopes.cte_of(table)
        relation = self.scopes.catalog.relation(table) if is_table else None  # type: ignore[arg-type]
        named = zip(relation.columns if relation and not relation.is_view else (), path[-1].outputs, strict=False)
        return next((name for name, other in named if other is output), None)

    def _origin_at(self, span: range) -> tuple[Path, Output] | None:
        reference = (column := self.column_at(span)) and self.scopes.resolve(column)
        return self._origin(reference.source, reference.output) if reference else None

    def _origin(self, source: Source, output: Output) -> tuple[Path, Output]:
        """As far in as the column is only passed on."""
        path = [source]
        while body := self._body(path[-1]):
            self.scopes.budget.spend(10)
            column = output.inputs[0] if len(output.inputs) == 1 else None
            if isinstance(column, exp.Column) and column.parent_select is body:
                if not (found := self.scopes.resolve(column)) or not _is_item_of(found.source, body):
                    break
                owners, output = [found.source], found.output
            else:  # by a *
                sources = map(self.scopes.source, from_items(body))
                owners = [inner for inner in sources if any(other is output for other in inner.outputs)]
            if len(owners) != 1 or owners[0] in path:
                break
            path += owners
        return tuple(path), output

    def _body(self, source: Source) -> exp.Select | None:
        """Of a sub-select, a CTE or a view."""
        node: exp.Expr | None = source.node
        if isinstance(node, exp.Table):
            cte, relation = self.scopes.cte_of(node), self.scopes.catalog.relation(node)
            node = cte.this if cte else relation.view_query if relation and not relation.is_materialized else None
        while isinstance(node, exp.Lateral | exp.Subquery) and not any(map(node.args.get, _SEES_ALL_ROWS)):
            node = node.this
        return node if isinstance(node, exp.Select) else None

    def _row_for_row(self, path: Path) -> Path:
        """Every row of the first item must be one row of the table, which Postgres can fetch by its key."""
        if any(not (level := source.node.parent_select) or may_be_null_extended(source.node, level) for source in path):
            raise unsupported("its table is on the outer side of a join")
        for outer, inner in pairwise(path):
            level = inner.node.parent_select
            assert level
            if any(map(level.args.get, _SEES_ALL_ROWS)) or any(part.find(exp.Window) for part in level.expressions):
                raise unsupported("a subquery between it and its table sees all rows")
            cte = self.scopes.cte_of(outer.node) if isinstance(outer.node, exp.Table) else None
            if cte and (len(self._uses(cte)) != 1 or cte.args.get("materialized")):
                raise unsupported("it reads its table through a CTE that Postgres computes in full")
        return path

    def _uses(self, cte: exp.CTE) -> list[exp.Expr]:
        return [table for table in cte.root().find_all(exp.Table) if self.scopes.cte_of(table) is cte]


def may_be_null_extended(item: exp.Expr, select: exp.Select) -> bool:
    """It errs on the safe side where there is a right or full join anywhere."""
    joins = [join for join in select.find_all(exp.Join) if join.parent_select is select]
    node: exp.Expr | None = item
    while node is not None and node is not select:
        if isinstance(node, exp.Join) and node.side:
            return True
        node = node.parent
    return any(join.side in ("RIGHT", "FULL") for join in joins)


def _is_item_of(source: Source, select: exp.Select) -> bool:
    return any(item is source.node for item in from_items(select))


def _name_of(item: exp.Expr) -> exp.Expr | None:
    name = alias if isinstance(alias := item.args.get("alias"), exp.Identifier) else alias.this if alias else item.this
    return name if isinstance(name, exp.Identifier) and "start" in name.meta else None


def _is_name(words: Shape, at: int) -> bool:
    return at > 0 and words[at - 1] in (".", "as")


def _name(word: str) -> str | None:
    return tokenize(word)[0].name
