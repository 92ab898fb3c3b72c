"""Turn a query with word operations into ordinary SQL. Binding decides meaning; all that comes after it, only speed.

    SELECT t.term FROM movies m, knn(m.title, 3) t
    SELECT t.word AS term FROM movies m, weproxy.knn(m.title, 3, contexts => ARRAY['films'],
                                                     options => (SELECT ...)) t

That sub-select gives the hint. A view gets the same without `options`.
"""

from collections.abc import Sequence
from itertools import islice

from sqlglot import exp

from weproxy.errors import StatementError
from weproxy.operators.words.lineage import Lineage
from weproxy.operators.words.narrowing import Narrower
from weproxy.operators.words.pairing import Pairer
from weproxy.operators.words.written import WrittenCalls
from weproxy.sql.calls import Call
from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Catalog
from weproxy.sql.functions import ARRAY_PARAMETERS, COLUMN_SYNONYMS
from weproxy.sql.lexer import bracketed, outermost, quoted
from weproxy.sql.query import ParsedQuery
from weproxy.sql.scopes import Output, Scopes
from weproxy.sql.shape import Shape
from weproxy.sql.splice import Edits

NARROWED = "narrowed_options"

_AFTER_ITEM = frozenset(
    {",", ")", "from", "into", "where", "group", "having", "window", "order", "limit", "offset", "fetch", "for"}
    | {"union", "intersect", "except", "on", "returning"}
)


class Binder:
    def __init__(
        self, query: ParsedQuery, calls: Sequence[Call], catalog: Catalog, options: str | None, to_all: bool = False
    ) -> None:
        """`options` is the SQL for the hint. Calls that search nothing get it only if it goes `to_all`."""
        self._shape, self._parsed, self._calls = query.shape, query.parsed, calls
        self._options, self._to_all = options, to_all
        self._budget = WorkBudget(len(query.shape))
        self._scopes = Scopes(catalog, calls, self._budget)
        self._lineage = Lineage(self._scopes)
        self._written = WrittenCalls(query, calls, self._scopes, self._lineage)
        self._edits, self._narrowed = Edits(), set[Call]()
        self._has_distances = bool(query.names.distances)

    def bind(self) -> Edits:
        replaced = set[Call]()
        if self._options:
            if any(relation.stored for relation in self._scopes.catalog.relations.values()):
                self._narrowed = Narrower(self._written, self._edits, self._options).narrow()
            replaced = Pairer(self._written, self._edits, self._options).pair()
        for call in self._calls:
            if call not in replaced:
                self._bind_call(call)
        if all(call.is_qualified for call in self._calls):  # these get neither synonyms nor NULLS LAST
            return self._edits
        for column in self._parsed.tree.find_all(exp.Column):
            if column.name in COLUMN_SYNONYMS and self._named_output(column) is None:
                self._bind_synonym(column)
        for ordered in self._parsed.tree.find_all(exp.Ordered):
            if ordered.args.get("desc") and self._lineage.is_similarity(
                self._named_output(ordered.this) or ordered.this
            ):
                self._put_nulls_last(ordered)
        return self._edits

    def _bind_call(self, call: Call) -> None:
        name_at, spans = self._parsed.position(call.name_node), self._written.spans(call)
        closing, added = self._written.span(call)[-1], self._written.bound_contexts(call)
        is_vector = call.name in ("embed", "centroid") and not call.item and self._has_distances
        if is_vector and all(map(self._is_same_for_all_rows, call.arguments.values())):  # or it runs for each row
            self._edits.wrap(self._written.span(call), "(SELECT ", ")")
        if (hint := self._hint_for(call)) and "options" not in call.arguments:
            if parameter := call.function.set_parameter:
                before, after = ("(SELECT ", ")") if self._is_same_for_all_rows(call.arguments[parameter]) else ("", "")
                self._edits.wrap(spans[parameter], f"NULL, options => {before}weproxy.within(", f", {hint}){after}")
            else:
                added += f", options => {hint}"
        if added:
            self._edits.wrap(range(closing, closing + 1), before=added)
        if call.is_qualified:
            return
        self._edits.replace(name_at, f"weproxy.{call.function.name}")
        if call.name != call.function.name and call.item and not call.item.alias:
            end = closing + 2 * bool(call.item.args.get("ordinality"))
            self._edits.wrap(range(end, end + 1), after=f" AS {quoted(call.name)} ")
        for parameter in ARRAY_PARAMETERS & spans.keys():
            if isinstance(query := call.arguments[parameter], exp.Subquery):
                if len(self._scopes.outputs(query)) > 1:
                    message = f"the sub-select that {call.name} takes as {parameter} must give one column"
                    raise StatementError("42601", message, "Select only the column with the text.")
                self._edits.wrap(
                    spans[parameter], "ARRAY(SELECT unnest(weproxy.elements(e)) FROM ", " AS elements (e))"
                )

    def _hint_for(self, call: Call) -> str | None:
        contexts = self._lineage.argument_contexts(call).values() or call.default_contexts
        if not (call.function.operation or self._to_all or self._scopes.catalog.may_have_model(contexts)):
            return None
        return f"(SELECT weproxy.{NARROWED}({self._options}))" if call in self._narrowed else self._options

    def _is_same_for_all_rows(self, argument: exp.Expr) -> bool:
        """Whether putting the argument in a sub-select, which Postgres may evaluate just once, keeps its meaning."""
        for node in self._budget.walk(argument, prune=lambda node: isinstance(node, exp.Query)):
            is_theirs = isinstance(node, exp.Func) and id(node) not in self._scopes.calls
            is_volatile = is_theirs and self._name(node) in self._scopes.catalog.volatile
            if is_volatile or isinstance(node, exp.Column | exp.Star | exp.Window | exp.AggFunc):
                return False
        return True

    def _name(self, function: exp.Expr) -> str:
        return self._shape[self._parsed.position(function)] if "start" in function.meta else function.name

    def _bind_synonym(self, column: exp.Column) -> None:
        reference = self._scopes.resolve(column)
        if reference is None or reference.synonym is None:
            return
        span = range(self._parsed.position(column.parts[0]), self._parsed.position(column.this) + 1)
        if (end := _end_of_item_named_after(column, span[-1], self._shape)) is not None:
            self._edits.wrap(range(end, end + 1), after=f" AS {column.name} ")
        for position in span[1:]:
            self._edits.replace(position, "")
        value = f"{quoted(reference.source.name)}.{reference.output.name}"
        if column.name == "similarity" and (
            call := reference.output.call
        ):  # `groups` gives only the token and the label
            token = f"{quoted(reference.source.name)}.{quoted(reference.source.outputs[0].name)}"
            options = f", options => {self._options}" if self._options else ""
            value = f"weproxy.cosine_similarity({token}, {value}{self._written.reading(call)}{options})"
            self._edits.has_copies = True
        self._edits.replace(span[0], reference.synonym.format(value))

    def _named_output(self, key: exp.Expr) -> Output | None:
        """The result column that a whole key of ORDER BY, GROUP BY or DISTINCT ON names by alias or position."""
        clause = key.parent.parent if isinstance(key.parent, exp.Ordered | exp.Tuple) else key.parent
        if not isinstance(clause, exp.Order | exp.Group | exp.Distinct) or not isinstance(clause.parent, exp.Query):
            return None
        outputs = self._scopes.outputs(clause.parent)
        self._budget.spend(len(outputs) // 4)
        if isinstance(key, exp.Literal) and key.is_int:
            return next(iter(outputs[int(key.name) - 1 :]), None)
        name = key.name if isinstance(key, exp.Column) and not key.table else None
        return next((output for output in outputs if output.name == name), None)

    def _put_nulls_last(self, ordered: exp.Ordered) -> None:
        """Or values without a vector would fill every top ten."""
        first = min(self._parsed.position(node) for node in self._budget.walk(ordered) if "start" in node.meta)
        inner = sum(bool(other.args.get("desc")) for other in ordered.this.find_all(exp.Ordered))
        keywords = (
            at for at in range(first, len(self._shape)) if self._shape[at] == "desc" and self._shape[at - 1] != "."
        )
        position = next(islice(keywords, inner, None))
        if self._shape[position + 1 : position + 2] != ("nulls",):
            self._edits.wrap(range(position, position + 1), after=" NULLS LAST")


def _end_of_item_named_after(node: exp.Expr, node_end: int, shape: Shape) -> int | None:
    """The last position of the result column that Postgres names after a column or a call, if there is one.

    The name passes through brackets, casts and COLLATE.
    """
    around = []
    while isinstance(parent := node.parent, exp.Paren | exp.Cast | exp.Collate) and node.arg_key == "this":
        around.append(node := parent)
    if node.arg_key != "expressions" or not isinstance(node.parent, exp.Select | exp.Returning):
        return None
    position = node_end + 1
    for outer in around:
        if isinstance(outer, exp.Paren) or shape[position] == "as":
            position = bracketed(shape, position - 1)[1] + 1
    return next((at for at in outermost(shape, position) if shape[at] in _AFTER_ITEM), len(shape)) - 1
