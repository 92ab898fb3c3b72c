"""Name resolution: which FROM items a place in a query can see, and which of them a column belongs to."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from sqlglot import exp

from weproxy.errors import StatementError
from weproxy.sql.calls import Call
from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Catalog, MissingColumn
from weproxy.sql.functions import COLUMN_SYNONYMS

_STATEMENTS = (exp.Select, exp.Update, exp.Delete, exp.Insert, exp.Merge)
_STEPS_PER_ITEM = 4  # to list a FROM item or a column
_TARGET_ALIASES = ("excluded", "old", "new")


class Clause(Enum):
    """Where in a statement a place is, which says for which rows Postgres evaluates it."""

    FROM = auto()
    FILTER = auto()  # WHERE or ON
    OUTPUT = auto()  # after all joins and filters


@dataclass(frozen=True)
class Output:
    """A column of a FROM item, and where its values come from."""

    name: str
    inputs: tuple[exp.Expr, ...] = ()
    branches: tuple["Output", ...] = ()  # of a set operation
    rule: str | None = None  # the context that a rule gives it
    may_be: MissingColumn | None = None  # a rule's lost column, which may have been renamed to this one
    call: Call | None = None
    call_column: str = ""
    is_opaque: bool = False  # it comes from a view that cannot be read


@dataclass(frozen=True, eq=False)
class Source:
    """A FROM item."""

    name: str
    node: exp.Expr
    outputs: Sequence[Output]
    unlisted: Output | None = None  # stands for any further column, where not all are known


@dataclass(frozen=True)
class Level:
    """A statement around a place, with the FROM items that the place can see in it."""

    statement: exp.Expr
    clause: Clause
    sources: Sequence[Source]


@dataclass(frozen=True)
class Reference:
    source: Source
    output: Output
    synonym: str | None = None  # how to compute it from the output, if it was named by a synonym


class Scopes:
    def __init__(self, catalog: Catalog, calls: Iterable[Call], budget: WorkBudget) -> None:
        self.catalog, self.budget = catalog, budget
        # sqlglot nodes compare by content, so all maps of them go by identity.
        self.calls = {id(call.node): call for call in calls}
        self._calls_by_item = {id(call.item): call for call in self.calls.values()}
        self._sources: dict[int, Source] = {}
        self._expanding: set[int] = set()
        self._levels: dict[int, Sequence[Level]] = {}
        self._outputs: dict[int, list[Output]] = {}
        self._cte_columns: dict[int, tuple[list[Output], Output | None]] = {}

    def levels(self, node: exp.Expr) -> Sequence[Level]:
        """The statements around a node, innermost first. An expression's parts share them, so it is climbed once."""
        climbed = []
        while id(node) not in self._levels and isinstance(node.parent, exp.Condition):
            climbed.append(id(node))
            node = node.parent
        if id(node) not in self._levels:
            self._levels[id(node)] = list(self._climb(node))
        self._levels.update(dict.fromkeys(climbed, self._levels[id(node)]))
        return self._levels[id(node)]

    def _climb(self, node: exp.Expr) -> Iterator[Level]:
        path = [node]
        while (parent := path[-1].parent) is not None:
            if isinstance(parent, _STATEMENTS) or (_is_bracketed_join(parent) and parent.alias):
                items = from_items(parent)
                self.budget.spend(len(path) + _STEPS_PER_ITEM * len(items))
                clause, items = _visible_items(parent, items, path)
                yield Level(parent, clause, [self.source(item) for item in items])
            path.append(parent)
        self.budget.spend(len(path))

    def cte_of(self, table: exp.Table) -> exp.CTE | None:
        """The CTE that a table name refers to, if any."""
        child: exp.Expr = table
        inside: exp.Expr | None = None
        name, is_qualified = table.name, bool(table.db)
        while not is_qualified and (parent := child.parent) is not None:
            inside = child if isinstance(child, exp.CTE) else inside
            with_ = parent.args.get("with_")
            self.budget.spend(1 + len(with_.expressions) if with_ else 1)
            for cte in with_.expressions if with_ else ():
                if cte is inside and with_ and not with_.args.get("recursive"):
                    break
                if cte.alias == name:
                    return cte  # type: ignore[no-any-return]
            child = parent
        return None

    def resolve(self, column: exp.Column) -> Reference | None:
        unsure, table = None, column.table
        for level in self.levels(column):
            sources = [source for source in level.sources if table in ("", source.name)]
            self.budget.spend(1 + (len(level.sources) + sum(len(source.outputs) for source in sources)) // 4)
            if not sources and table in _TARGET_ALIASES and not isinstance(level.statement, exp.Select):
                sources = [*level.sources[:1]]
            if reference := _listed(sources, column.name) or _by_synonym(sources, column.name):
                return reference
            if table and sources:
                return Reference(sources[0], sources[0].unlisted or Output(column.name))
            unsure = unsure or next((Reference(s, s.unlisted) for s in sources if s.unlisted), None)
            if whole_row := next((source for source in sources if source.name == column.name), None):
                return Reference(whole_row, Output(column.name))
        return unsure

    def outputs(self, query: exp.Expr) -> list[Output]:
        """The columns that a query gives."""
        if (outputs := self._outputs.get(id(query))) is None:
            outputs = self._list_outputs(query)
            self.budget.spend(_STEPS_PER_ITEM * len(outputs))
            if not self._expanding:  # else they may lack those of a recursive CTE
                self._outputs[id(query)] = outputs
        return outputs

    def _list_outputs(self, query: exp.Expr) -> list[Output]:
        if _is_bracketed_join(query):
            return self._star([query.this])
        if isinstance(query, exp.Subquery | exp.Lateral | exp.Paren):
            return self.outputs(query.this)
        if isinstance(query, exp.SetOperation):
            sides = [self.outputs(side) for side in _operands(query)]
            self.budget.spend(len(sides) * len(sides[0]))
            return [
                Output(output.name, branches=tuple(side[i] for side in sides if i < len(side)))
                for i, output in enumerate(sides[0])
            ]
        if isinstance(query, exp.Values):
            rows = [row.expressions if isinstance(row, exp.Tuple) else [row] for row in query.expressions]
            return [Output(f"column{i}", values) for i, values in enumerate(zip(*rows, strict=False), 1)]
        returning = query.args.get("returning")
        return [output for item in (returning or query).expressions for output in self._projected(query, item)]

    def _projected(self, query: exp.Expr, item: exp.Expr) -> Iterator[Output]:
        if isinstance(item, exp.Star):
            yield from self._star(top_items(query))
        elif isinstance(item, exp.Column) and isinstance(item.this, exp.Star):
            for source in map(self.source, from_items(query)):
                self.budget.spend(_STEPS_PER_ITEM + len(source.outputs))
                yield from source.outputs if source.name == item.table else ()
        else:
            yield Output(_output_name(item), (item.unalias(),))

    def _star(self, tops: Sequence[exp.Expr]) -> list[Output]:
        """The columns of FROM items and joins. A join lists those of USING once, and first."""
        before_comma: list[Output] = []
        left: list[Output] = []
        for top in (part for first in tops for part in (first, *_joins(first))):
            item = top.this if isinstance(top, exp.Join) else top
            is_flattened = _is_bracketed_join(item) and not item.alias
            right = self._star([item.this]) if is_flattened else list(self.source(item).outputs)
            self.budget.spend(_STEPS_PER_ITEM + len(before_comma) + len(left) + len(right))
            if not isinstance(top, exp.Join) or not any(
                top.args.get(part) for part in ("on", "using", "method", "kind")
            ):
                before_comma, left = before_comma + left, right
                continue
            on_the_right = {output.name for output in right}
            common = [output.name for output in left if output.name in on_the_right]
            shared = common if top.method else [name.name for name in top.args.get("using") or ()]
            self.budget.spend(len(shared) * (len(left) + len(right)))
            merged = [Output(name, branches=tuple(o for o in left + right if o.name == name)) for name in shared]
            left = merged + [output for output in left + right if output.name not in shared]
            if _joins(item):  # a JOIN b JOIN c ON ... ON ...
                left += self._star(_joins(item))
        return before_comma + left

    def source(self, item: exp.Expr) -> Source:
        if id(item) in self._expanding:  # a recursive CTE's reference to itself, whose columns are being worked out
            return Source(item.alias_or_name, item, [], Output(""))
        if id(item) not in self._sources:
            self._expanding.add(id(item))
            name, outputs, unlisted = self._describe(item)
            self._expanding.remove(id(item))
            self.budget.spend(len(outputs))
            self._sources[id(item)] = Source(item.alias or name, item, _renamed(outputs, item), unlisted)
        return self._sources[id(item)]

    def _describe(self, item: exp.Expr) -> tuple[str, list[Output], Output | None]:
        if call := self._calls_by_item.get(id(item)):
            if not call.function.columns:
                return call.name, [Output(item.alias or call.name, (call.node,))], None
            outputs = [Output(name, call=call, call_column=name) for name in call.function.columns]
            return call.name, outputs + [Output("ordinality")] * bool(item.args.get("ordinality")), None
        if isinstance(item, exp.Table) and isinstance(item.this, exp.Identifier):
            if cte := self.cte_of(item):
                return item.name, *self._describe_cte(cte)
            return item.name, *self._describe_relation(item)
        body = item.this if isinstance(item, exp.Lateral | exp.Table) else item
        if isinstance(body, exp.Subquery | exp.Values):
            outputs = self.outputs(body)
            return "", outputs, self._unlisted(body, outputs)
        # A function: its result derives from its arguments, as in unnest(tags).
        arguments = tuple(body.expressions if isinstance(body, exp.Unnest) else item.args.get("rows_from") or [body])
        name = _output_name(body) if body else ""
        names = item.alias_column_names or [item.alias or name]
        per_argument = isinstance(body, exp.Unnest) and len(arguments) > 1
        outputs = [
            Output(column, arguments[i : i + 1] if per_argument else arguments) for i, column in enumerate(names)
        ]
        return name, outputs, Output("", arguments)

    def _describe_cte(self, cte: exp.CTE) -> tuple[list[Output], Output | None]:
        """Earlier CTEs are described first, so that a long chain of them needs no deep recursion."""
        if id(cte) not in self._cte_columns:
            is_recursive = cte.parent is None or cte.parent.args.get("recursive")
            earlier = cte.parent.expressions[: cte.index] if cte.parent and not is_recursive else []
            for each in (*earlier, cte):
                if id(each) not in self._cte_columns:
                    outputs = _renamed(self.outputs(each.this), each)
                    self._cte_columns[id(each)] = outputs, self._unlisted(each.this, outputs)
        return self._cte_columns[id(cte)]

    def _unlisted(self, query: exp.Expr, outputs: Sequence[Output]) -> Output | None:
        """A name that a sub-select seems to lack may be one of a * over unknown columns, or one that we misnamed."""
        guessed = tuple(
            o
            for o in outputs
            if any(not isinstance(part.parent, exp.Alias) and not isinstance(part, exp.Column) for part in o.inputs)
        )
        is_unsure = guessed or any(isinstance(node, exp.Star) for node in self.budget.walk(query))
        return Output("", branches=guessed) if is_unsure else None

    def _describe_relation(self, table: exp.Table) -> tuple[list[Output], Output | None]:
        relation = self.catalog.relation(table)
        if relation is None:
            return [], None  # Postgres will say that there is no such table
        definitions = self.outputs(relation.view_query) if relation.view_query else []
        if len(definitions) != len(relation.columns):
            definitions = [Output("", is_opaque=relation.is_view)] * len(relation.columns)
        return [
            Output(name, rule=rule) if rule else replace(definition, name=name, may_be=relation.suspects.get(name))
            for (name, rule), definition in zip(relation.columns.items(), definitions, strict=True)
        ], None


def from_items(statement: exp.Expr) -> list[exp.Expr]:
    """The FROM items in the order written, with joins flattened. The target of a write comes first."""
    return [item for top in top_items(statement) for item in _leaves(top)]


def top_items(statement: exp.Expr) -> list[exp.Expr]:
    """The target, the first FROM item and the joins."""
    target = None if isinstance(statement, exp.Select) else statement.this
    from_, using = statement.args.get("from_"), statement.args.get("using") or []
    tops = [target.this if isinstance(target, exp.Schema) else target, from_ and from_.this]
    return [top for top in (*tops, *(using if isinstance(using, list) else [using]), *_joins(statement)) if top]


def _operands(query: exp.Expr) -> list[exp.Expr]:
    """The queries of a UNION b UNION ..., in order."""
    later = []
    while isinstance(query, exp.SetOperation):
        later.append(query.expression)
        query = query.this
    return [query, *reversed(later)]


def _joins(node: exp.Expr) -> list[exp.Expr]:
    return node.args.get("joins") or []


def _is_bracketed_join(node: exp.Expr) -> bool:
    if not isinstance(node, exp.Subquery) or isinstance(node.this, exp.Select):
        return False
    return isinstance(node.this, exp.Table) or bool(_joins(node.this)) or _is_bracketed_join(node.this)


def _leaves(node: exp.Expr) -> Iterator[exp.Expr]:
    if isinstance(node, exp.Join) or (_is_bracketed_join(node) and not node.alias):
        yield from _leaves(node.this)
    else:
        yield node
    for join in _joins(node):
        yield from _leaves(join)


def _visible_items(statement: exp.Expr, items: list[exp.Expr], path: list[exp.Expr]) -> tuple[Clause, list[exp.Expr]]:
    """`path` leads from a place up to a child of `statement`."""
    part = path[-1].arg_key
    positions = {id(item): position for position, item in enumerate(items)}
    if part == "with_" or (part == "expression" and isinstance(statement, exp.Insert)):
        return Clause.FROM, []
    for node in path:
        if id(node) in positions:
            is_lateral = _is_bracketed_join(node) or not isinstance(node, exp.Subquery | exp.Values)
            return Clause.FROM, items[: positions[id(node)]] if is_lateral else []
        if isinstance(node, exp.Join) and (last := positions.get(id([*_leaves(node)][-1]))) is not None:
            return Clause.FILTER, items[: last + 1]
    return Clause.FILTER if part in ("where", "on") else Clause.OUTPUT, items


def _listed(sources: Sequence[Source], name: str) -> Reference | None:
    found = [Reference(source, output) for source in sources for output in source.outputs if output.name == name]
    if len(found) > 1:  # a column of USING, or else ambiguous, which Postgres will say
        return Reference(found[0].source, Output(name, branches=tuple(reference.output for reference in found)))
    return found[0] if found else None


def _by_synonym(sources: Sequence[Source], name: str) -> Reference | None:
    columns, formula = COLUMN_SYNONYMS.get(name, ((), ""))
    found = [
        Reference(source, replace(output, call_column=name) if name == "similarity" else output, formula)
        for source in sources
        for output in source.outputs
        if output.name in columns and output.call and output.call.item is source.node and not output.call.is_qualified
    ]
    if len(found) > 1:
        raise StatementError("42702", f'column reference "{name}" is ambiguous', "Put the call's alias before it.")
    return found[0] if found else None


def _renamed(outputs: list[Output], item: exp.Expr) -> list[Output]:
    names = item.alias_column_names
    return [replace(output, name=name) for output, name in zip(outputs, names, strict=False)] + outputs[len(names) :]


def _output_name(item: exp.Expr) -> str:
    """The name that Postgres gives a result column, as far as the tree tells."""
    if isinstance(item, exp.Alias | exp.Column | exp.Anonymous | exp.Identifier):
        return item.alias_or_name
    if isinstance(item, exp.Dot):
        return _output_name(item.expression)
    if isinstance(item, exp.Case):
        return _output_name(item.args.get("default") or exp.Null()) or "case"
    if isinstance(item, exp.Select) and item.expressions:
        return _output_name(item.expressions[0])
    if isinstance(item, exp.Cast | exp.Paren | exp.Collate | exp.Subquery | exp.Bracket | exp.Window | exp.Filter):
        return _output_name(item.this)
    return item.sql_name().lower() if isinstance(item, exp.Func) else ""
