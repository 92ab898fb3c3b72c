"""Follow an expression back to the columns that its values come from."""

from sqlglot import exp

from weproxy.errors import StatementError
from weproxy.rewrite.calls import Call
from weproxy.rewrite.functions import Operation
from weproxy.rewrite.scopes import Output, Scopes

# Parts of an expression that choose or order values, and supply none.
_STEERING = frozenset(
    {(exp.If, "this"), (exp.Case, "this"), (exp.Filter, "expression"), (exp.Order, "expressions")}
) | {(exp.Window, part) for part in ("partition_by", "order", "spec")}
_PASS_NULL_ON = (
    *(exp.Paren, exp.Cast, exp.Case, exp.If, exp.Coalesce, exp.Greatest, exp.Least),
    *(exp.Add, exp.Sub, exp.Mul, exp.Div, exp.Neg, exp.Pow, exp.Round, exp.Abs, exp.Sqrt, exp.Exp, exp.Ln),
    *(exp.Max, exp.Min, exp.Avg, exp.Sum, exp.Filter, exp.Window),
)
_ASK_FOR_CONTEXT = "Add context => 'name' to the call."


def _suppliers(node: exp.Expr) -> list[exp.Expr]:
    return [part for part in node.iter_expressions() if (type(node), part.arg_key) not in _STEERING]


class Lineage:
    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._known: dict[int, frozenset[str]] = {}

    def argument_contexts(self, call: Call) -> dict[str, str]:
        """Each text argument's context: its own column's, else another argument's. Empty if no rule applies."""
        if call.is_qualified or call.arguments.keys() & {"context", "contexts"}:
            return {}
        own = {}
        for parameter in call.function.texts:
            contexts = sorted(self._contexts(call.arguments[parameter]))
            if len(contexts) > 1:
                message = (
                    f'an argument of {call.name} mixes columns of the contexts "{contexts[0]}" and "{contexts[1]}"'
                )
                raise StatementError("42P08", message, _ASK_FOR_CONTEXT)
            if contexts:
                own[parameter] = contexts[0]
        return (
            {parameter: own.get(parameter, next(iter(own.values()))) for parameter in call.function.texts}
            if own
            else {}
        )

    def is_similarity(self, origin: exp.Expr | Output, depth: int = 0) -> bool:
        """Whether this is a word operation's similarity, or a number computed from one that is NULL when it is."""
        if depth > 50:  # a recursive CTE leads in a circle
            return False
        parts: list[exp.Expr | Output] = []
        if isinstance(origin, Output):
            if origin.call:
                return origin.call_column == "similarity" and not origin.call.is_qualified
            parts = [*origin.inputs, *origin.branches]
        elif call := self._scopes.calls.get(id(origin)):
            return call.function.operation is Operation.SIMILARITY and not call.is_qualified
        elif isinstance(origin, exp.Column):
            parts = [reference.output] if (reference := self._scopes.resolve(origin)) else []
        elif isinstance(origin, exp.Subquery):
            parts = [*self._scopes.outputs(origin)[:1]]
        elif isinstance(origin, _PASS_NULL_ON):
            parts = [*_suppliers(origin)]
        return any(self.is_similarity(part, depth + 1) for part in parts)

    def _contexts(self, node: exp.Expr) -> frozenset[str]:
        if id(node) not in self._known:
            self._known[id(node)] = frozenset()  # what a recursive CTE finds when it comes back here
            self._known[id(node)] = self._trace(node)
        return self._known[id(node)]

    def _trace(self, node: exp.Expr) -> frozenset[str]:
        if call := self._scopes.calls.get(id(node)):
            is_number = call.function.operation is Operation.SIMILARITY
            return frozenset() if is_number else self._result_contexts(call, call.function.texts[-1])
        if isinstance(node, exp.Column):
            reference = self._scopes.resolve(node)
            if reference and reference.output is reference.source.unlisted:
                self._refuse_if_ruled(node.name)
            return self._output_contexts(reference.output) if reference else frozenset()
        if isinstance(node, exp.Dot) and isinstance(node.expression, exp.Identifier):  # a field of a row
            self._refuse_if_ruled(node.expression.name)
        if isinstance(node, exp.Query | exp.Values):
            return frozenset().union(*map(self._output_contexts, self._scopes.outputs(node)[:1]))
        return frozenset().union(*map(self._contexts, _suppliers(node)))

    def _refuse_if_ruled(self, column: str) -> None:
        if column in self._scopes.catalog.ruled:
            message = f'cannot tell which table "{column}" comes from, and so whether its rule applies'
            raise StatementError("42P08", message, _ASK_FOR_CONTEXT)

    def _output_contexts(self, output: Output) -> frozenset[str]:
        if output.rule:
            return frozenset({output.rule})
        if output.call:
            return self._result_contexts(output.call, output.call.function.columns[output.call_column])
        if output.is_opaque and self._scopes.catalog.ruled:
            message = f'cannot tell which context column "{output.name}" has, as weproxy cannot read its view'
            raise StatementError("42P08", message, _ASK_FOR_CONTEXT)
        return frozenset().union(*map(self._contexts, output.inputs), *map(self._output_contexts, output.branches))

    def _result_contexts(self, call: Call, parameter: str | None) -> frozenset[str]:
        context = self.argument_contexts(call).get(parameter or "")
        return frozenset({context} if context else ())
