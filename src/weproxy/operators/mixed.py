"""Statements that need both operators: word operations beside a pgvector search, or inside a view or a function.

The word operations are bound and hinted first, and the searches then restrict the bound text. No plan is cached.
"""

from collections.abc import Sequence
from dataclasses import replace

from weproxy.errors import NotAccelerated, Scope, unsupported
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.operator import Outcome
from weproxy.operators.pgvector.operator import NOT_ATTACHED, TopKOperator
from weproxy.operators.values import Values
from weproxy.operators.words.operator import WordOperator
from weproxy.operators.words.repeating import RepeatedCalls
from weproxy.operators.words.statement import BoundStatement, bind_statement
from weproxy.protocol.messages import Parameter
from weproxy.sql.expansion import Expansion
from weproxy.sql.splice import Edits


async def with_searches(
    bound: BoundStatement, words: Outcome, values: Values, execution: ExecutionContext, mirrors: Mirrors
) -> Outcome:
    """`words` is what the word operations came to. It stands if no search is served."""

    async def typed() -> Sequence[Parameter]:
        return values.parameters

    names = {token.name for token in bound.statement.query}
    if not bound.query.names.distances:
        return words
    if not mirrors.inventory.may_reach_a_column(names):
        is_only_search = bound.query.tables and not any(plan.has_search for _, plan in words.plans)
        return _beside(words, Outcome.declined("search", unsupported(NOT_ATTACHED))) if is_only_search else words
    if words.hints:  # the searches' probes evaluate the calls too
        await execution.fetch(*(hint.delivery(ticket) for ticket, hint in words.hints.items()))
    try:
        expansion = Expansion.of(bound.spliced, words.expansion)
    except NotAccelerated:
        return words
    operator = TopKOperator(
        bound.statement, bound.query.shape, values, typed, execution, mirrors, expansion, bound.ticket
    )
    searches = await operator.run()
    if not searches.rewrite:
        return _beside(words, searches)
    return replace(searches, plans=[*words.plans, *searches.plans], delivered=[*words.hints], repeatable=None)


def _beside(words: Outcome, declined: Outcome) -> Outcome:
    """The searches are left to Postgres. A cached plan goes on saying why."""
    calls, is_lasting = words.repeatable, all(plan.scope is Scope.STATEMENT for _, plan in declined.plans)
    again = replace(calls, beside=declined.plans) if is_lasting and isinstance(calls, RepeatedCalls) else None
    return replace(words, plans=[*words.plans, *declined.plans], followers=declined.followers, repeatable=again)


async def with_inlined_calls(
    inlined: Outcome, values: Values, execution: ExecutionContext, mirrors: Mirrors
) -> Outcome:
    """`inlined` has the definitions of the statement's views and functions, whose calls are written with our schema."""
    expansion, described = inlined.expansion, inlined.description
    if (
        not (expansion and described and expansion.has_calls(described.catalog))
        or inlined.rewrite
        or expansion.is_exact
    ):
        return inlined
    statement, values = expansion.statement, values._replace(tokens=expansion.statement.query)
    bound = await bind_statement(statement, expansion.query, execution, [value.type for value in values.parameters])
    operator = WordOperator(bound, values, execution, mirrors, statement.explain)
    hint = await operator.run(values.parameters)
    plans = [*inlined.plans, *operator.plans]
    hints = {bound.ticket: hint} if hint and bound.ticket is not None else {}
    words = await with_searches(bound, Outcome(plans, hints, expansion=expansion), values, execution, mirrors)
    if words.rewrite:
        return words
    if not hints:
        return replace(inlined, plans=words.plans)
    return replace(
        words, rewrite=lambda *_: Edits(), expansion=Expansion.of(bound.spliced, expansion), hints_are_bound=True
    )
