"""Follow an expression back to the columns that its values come from."""

from collections.abc import Callable, Iterator, Sequence

from sqlglot import exp

from weproxy.errors import StatementError
from weproxy.sql.calls import Call
from weproxy.sql.scopes import Output, Scopes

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
_STEPS_PER_ORIGIN = 4

Origin = exp.Expr | Output


def _suppliers(node: exp.Expr) -> list[exp.Expr]:
    return [part for part in node.iter_expressions() if (type(node), part.arg_key) not in _STEERING]


class Lineage:
    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._known: dict[int, dict[str, str]] = {}

    def argument_contexts(self, call: Call) -> dict[str, str]:
        """Each text argument's context: its own column's, else another argument's. Empty if no rule applies."""
        if id(call) not in self._known:
            self._known[id(call)] = {}  # what a recursive CTE finds when it comes back here
            self._known[id(call)] = self._argument_contexts(call)
        return self._known[id(call)]

    def is_similarity(self, start: Origin) -> bool:
        """Whether this is a word operation's similarity, or a number computed from one that is NULL when it is."""
        return any(not call.is_qualified for call in self._scorers(start))

    def _argument_contexts(self, call: Call) -> dict[str, str]:
        if call.is_qualified or call.arguments.keys() & {"context", "contexts"}:
            return {}
        own = {}
        for parameter in call.function.texts:
            contexts = sorted(set(filter(None, self._contexts_of(call.arguments[parameter], parameter))))
            if len(contexts) > 1:
                message = (
                    f'an argument of {call.name} mixes columns of the contexts "{contexts[0]}" and "{contexts[1]}"'
                )
                raise StatementError("42P08", message, _ASK_FOR_CONTEXT)
            if contexts:
                own[parameter] = contexts[0]
        if not own:
            return {}
        borrowed = next(iter(own.values()))
        return {
            parameter: own.get(parameter) or ("default" if self._is_embedded(call.arguments[parameter]) else borrowed)
            for parameter in call.function.texts
        }

    def _is_embedded(self, argument: exp.Expr) -> bool:
        """Whether it is a vector that was made in the context `default`, and so cannot be read in another's space."""
        calls = (self._scopes.calls.get(id(origin)) for origin in self._reached(argument, self._value_sources))
        return any(
            call and call.name in ("embed", "centroid") and not call.arguments.keys() & {"context", "contexts"}
            for call in calls
        )

    def _contexts_of(self, argument: exp.Expr, parameter: str) -> Iterator[str | None]:
        """A similarity has the context of what its call searched."""
        if parameter != "similarity":
            yield from map(self._context, self._reached(argument, self._value_sources))
            return
        for call in self._scorers(argument):
            if call.arguments.keys() & {"context", "contexts"}:
                message = f"the similarity comes from a call of {call.name} that names a context"
                raise StatementError("42P08", message, "Give certainty the same context => 'name'.")
            yield self.argument_contexts(call).get(call.function.texts[-1])

    def _reached(self, start: Origin, sources: Callable[[Origin], Sequence[Origin]]) -> Iterator[Origin]:
        """Each origin once: CTEs can lead to one by exponentially many ways, or in a circle."""
        waiting, seen = [start], dict[int, Origin]()  # holding an origin keeps its id taken
        while waiting:
            self._scopes.budget.spend(_STEPS_PER_ORIGIN)
            if id(origin := waiting.pop()) not in seen:
                seen[id(origin)] = origin
                yield origin
                waiting += sources(origin)

    def _scorers(self, start: Origin) -> Iterator[Call]:
        for origin in self._reached(start, self._null_sources):
            if isinstance(origin, Output):
                yield from [origin.call] if origin.call and origin.call_column == "similarity" else ()
            elif (call := self._scopes.calls.get(id(origin))) and call.function.gives_score:
                yield call

    def _null_sources(self, origin: Origin) -> Sequence[Origin]:
        if isinstance(origin, Output):
            return [*origin.inputs, *origin.branches]
        if isinstance(origin, exp.Column):
            return [reference.output] if (reference := self._scopes.resolve(origin)) else []
        if isinstance(origin, exp.Subquery):
            return self._scopes.outputs(origin)[:1]
        return _suppliers(origin) if isinstance(origin, _PASS_NULL_ON) else []

    def _value_sources(self, origin: Origin) -> Sequence[Origin]:
        if isinstance(origin, Output):
            return [*origin.inputs, *origin.branches]
        if id(origin) in self._scopes.calls:
            return []
        if isinstance(origin, exp.Column):
            reference = self._scopes.resolve(origin)
            if reference and reference.output is reference.source.unlisted:
                self._refuse_if_ruled(origin.name)
            return [reference.output] if reference else []
        if isinstance(origin, exp.Dot) and isinstance(origin.expression, exp.Identifier):  # a field of a row
            self._refuse_if_ruled(origin.expression.name)
        return self._scopes.outputs(origin)[:1] if isinstance(origin, exp.Query | exp.Values) else _suppliers(origin)

    def _context(self, origin: Origin) -> str | None:
        """The context that starts here, if any."""
        if not isinstance(origin, Output):
            call = self._scopes.calls.get(id(origin))
            if call is None or call.function.gives_score:
                return None
            return self.argument_contexts(call).get(call.function.texts[-1])
        if origin.call:
            return self.argument_contexts(origin.call).get(origin.call.function.columns.get(origin.call_column) or "")
        if missing := origin.may_be:
            message = (
                f'cannot tell which context column "{origin.name}" has: it may be {missing.name},'
                f' which context "{missing.context}" lists and which is gone'
            )
            hint = "Correct the columns of that rule and run weproxy rules apply, or add context => 'name' to the call."
            raise StatementError("42P08", message, hint)
        if origin.is_opaque and self._scopes.catalog.ruled:
            message = f'cannot tell which context column "{origin.name}" has, as weproxy cannot read its view'
            raise StatementError("42P08", message, _ASK_FOR_CONTEXT)
        return origin.rule

    def _refuse_if_ruled(self, column: str) -> None:
        if column in self._scopes.catalog.ruled:
            message = f'cannot tell which table "{column}" comes from, and so whether its rule applies'
            raise StatementError("42P08", message, _ASK_FOR_CONTEXT)
