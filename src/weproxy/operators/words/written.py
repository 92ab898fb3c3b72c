"""Where a query's calls stand among its words, and copies of their arguments for further calls."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from sqlglot import exp

from weproxy.operators.pgvector.tracing import Tracer
from weproxy.operators.words.lineage import Lineage
from weproxy.sql.calls import Call
from weproxy.sql.clauses import text_of, unbracketed
from weproxy.sql.lexer import bracketed
from weproxy.sql.query import ParsedQuery
from weproxy.sql.scopes import Scopes


class WrittenCalls:
    """Its texts are made from the query's shape, so edits that hold them have copies to fill in."""

    def __init__(self, query: ParsedQuery, calls: Sequence[Call], scopes: Scopes, lineage: Lineage) -> None:
        self.calls, self.contexts = calls, lineage.argument_contexts
        self._query, self._scopes = query, scopes
        self._places: dict[Call, tuple[range, dict[str, range]]] = {}

    @cached_property
    def tracer(self) -> Tracer:
        return Tracer(self._query.shape, self._query.parsed, self._scopes, {})

    def span(self, call: Call) -> range:
        """From its schema or its name to its closing bracket."""
        return self._place(call)[0]

    def spans(self, call: Call) -> Mapping[str, range]:
        """Those of its arguments, without their names."""
        return self._place(call)[1]

    def at(self, span: range) -> Call | None:
        """If the span is one call and no more."""
        inner = unbracketed(self._query.shape, span)
        return next((call for call in self.calls if self.span(call) == inner), None)

    def text(self, span: range) -> str:
        return text_of(self._query.shape, span)

    def needs_binding(self, *spans: range) -> bool:
        """Whether they have a call, or another name for one's column."""
        columns = (node for node in self.tracer.names_in(*spans) if isinstance(node, exp.Column))
        has_synonym = any((reference := self._scopes.resolve(column)) and reference.synonym for column in columns)
        return has_synonym or any(self.span(call).start in span for call in self.calls for span in spans)

    def named(self, call: Call, parameters: Collection[str]) -> str:
        """Those of the arguments that the call has, each after a comma."""
        return "".join(
            f", {name} => {self.text(span)}" for name, span in self.spans(call).items() if name in parameters
        )

    def bound_contexts(self, call: Call, is_reversed: bool = False) -> str:
        """The argument that binding adds, if any. A constraint keeps the names plain."""
        names = [*self.contexts(call).values()][:: -1 if is_reversed else 1]
        return ", contexts => ARRAY['{}']".format("', '".join(names)) if names else ""

    def reading(self, call: Call, is_reversed: bool = False) -> str:
        """The arguments that give another call the same two contexts."""
        if is_reversed and "contexts" in call.arguments:
            return f", contexts => {self.context_names(call, True)}"
        return self.bound_contexts(call, is_reversed) + self.named(call, ("context", "contexts"))

    def context_names(self, call: Call, is_reversed: bool) -> str:
        """The SQL for the two contexts of a call."""
        given = {name: self.text(span) for name, span in self.spans(call).items()}
        listed = given.get("contexts") or self.bound_contexts(call).partition("=> ")[2] or "NULL"
        names = f"(weproxy.context_names(2, {given.get('context', 'NULL')}, {listed}))"
        return f"ARRAY[{names}[2], {names}[1]]" if is_reversed else names

    def _place(self, call: Call) -> tuple[range, dict[str, range]]:
        if call not in self._places:
            shape, name_at = self._query.shape, self._query.parsed.position(call.name_node)
            written, closing = bracketed(shape, name_at + 1)
            self._scopes.budget.spend(closing - name_at)
            self._places[call] = (
                range(name_at - 2 * call.is_qualified, closing + 1),
                {
                    parameter: span[2:] if shape[span[0] + 1] in ("=>", ":=") else span
                    for parameter, span in zip(call.arguments, written, strict=True)
                },
            )
        return self._places[call]
