"""Repeat a bound statement for other values of its constants and parameters, if its calls need no probe."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from sqlglot import exp

from weproxy.errors import NotAccelerated, Scope
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Mirrored, Plans, Repetition
from weproxy.operators.probing import Arguments
from weproxy.operators.values import Values
from weproxy.operators.words.arguments import Probed, read_constants
from weproxy.operators.words.binder import Binder
from weproxy.operators.words.binding import BoundCall
from weproxy.operators.words.guessing import learn_language
from weproxy.operators.words.operator import WordOperator
from weproxy.operators.words.statement import BoundStatement
from weproxy.operators.words.terms import PresumedTerms
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Placeholder
from weproxy.sql.splice import Edits

_MOST_QUERIES = 256  # of one call


@dataclass(frozen=True)
class RepeatedCalls:
    bound: BoundStatement
    mirrors: Mirrors
    mirrored: Sequence[Mirrored | None]
    table: str | None  # of the space, if the first execution searched one
    asks: bool  # about a store
    beside: Plans = ()  # of the statement's pgvector searches, which are left to Postgres
    can_run_as_written = False

    @property
    def arguments(self) -> Collection[Placeholder]:
        calls = self.bound.binding.calls
        constants = ((call.function, call.probes.constants.placeholders) for call in calls if call.probes)
        return [found[name] for function, found in constants for name in function.texts if name in found]

    def rewrite(self, hints: Sequence[str], tokens: Sequence[Token]) -> Edits:
        """By naming the space's table, the stand-in locks it, needs the right to read it, and follows its DDL."""
        bound, (hint,) = self.bound, hints
        naming = f" WHERE NOT EXISTS (SELECT word, embedding FROM {self.table} WHERE false)" if self.table else ""
        calls = [call for call in bound.query.calls if call not in bound.theirs]
        options = f"(SELECT weproxy.options({hint}){naming})"
        return Binder(bound.query, calls, bound.description.catalog, options, to_all=True).bind().filled(tokens)

    def start(self, values: Values, execution: ExecutionContext) -> Repetition | None:
        known, session = {}, self.bound.description.session
        for call in self.bound.binding.calls:
            if call.probes and not call.probes.is_narrowed:
                if not (probed := read_constants(call, values)):
                    return None
                ((batch, queries),), known[call] = probed.batches.items(), probed
                context, (mirrored,) = session.contexts.get(batch.contexts[0]), self.mirrored
                if not context or len(queries) > _MOST_QUERIES:
                    return None
                if mirrored and call.function.operation and not context.model and mirrored.space != context.space:
                    return None
        return self._run(_PresumingOperator(self.bound, values, execution, self.mirrors, known))

    async def _run(self, operator: WordOperator) -> tuple[list[Hint | None], Plans]:
        hint, plans = await operator.run(()), operator.plans
        if not _is_all_or_nothing(plans, hint) or (
            hint and [*map(Mirrored.of, hint.snapshots)] != [*filter(None, self.mirrored)]
        ):
            raise NotAccelerated("its arguments must be fetched first")
        return [hint], [*plans, *self.beside]


class _PresumingOperator(WordOperator):
    terms_type = PresumedTerms

    def __init__(
        self,
        bound: BoundStatement,
        values: Values,
        execution: ExecutionContext,
        mirrors: Mirrors,
        known: Mapping[BoundCall, Probed],
    ) -> None:
        super().__init__(bound, values, execution, mirrors)
        self._known = known

    async def _arguments_of(self, call: BoundCall, arguments: Arguments) -> Probed:
        if call not in self._known:
            raise NotAccelerated("its arguments must be fetched first")
        return self._known[call]


async def repeatable(
    bound: BoundStatement, operator: WordOperator, hint: Hint | None, execution: ExecutionContext, mirrors: Mirrors
) -> RepeatedCalls | None:
    """After the operator has run. A column's context may change with the rules, and asking a store checks those."""
    calls, asks = bound.binding.calls, bool(operator.readers.stores)
    has_columns = any(call.node.find(exp.Column, exp.Query) for call in bound.query.calls)
    is_narrowed = any(call.probes and call.probes.is_narrowed for call in calls)
    if any("options" in call.arguments for call in bound.query.calls) or (has_columns and not (is_narrowed and asks)):
        return None
    snapshots = operator.snapshots
    if not (all(map(_is_readable, calls)) and _is_all_or_nothing(operator.plans, hint)) or len(snapshots) > 1:
        return None
    for name in operator.contexts - operator.readers.models.keys():
        with suppress(NotAccelerated):
            await learn_language(bound.description.session.contexts[name], execution)
    if not snapshots:
        return RepeatedCalls(bound, mirrors, [None], None, asks)
    return RepeatedCalls(bound, mirrors, [Mirrored.of(snapshots[0])], snapshots[0].table, asks)


def _is_readable(call: BoundCall) -> bool:
    if not call.probes:
        return not (call.function.operation or call.may_use_model)
    others = call.probes.constants.others
    return len(others) == 1 if call.probes.is_narrowed else not (others or call.stage)


def _is_all_or_nothing(plans: Plans, hint: Hint | None) -> bool:
    """A call that the hint leaves out would be reported as a miss."""
    searches = (plan for _, plan in plans if plan.has_search)
    return all(plan.is_accelerated if hint else plan.scope is Scope.VALUES for plan in searches)
