"""Statements that need both operators: word operations beside a pgvector search, or inside a view or a function.

The word operations are bound and hinted first, and the searches then restrict the bound text. No plan is cached.
"""

from collections.abc import Sequence
from dataclasses import replace

from weproxy.errors import NotAccelerated, Scope
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.operator import Outcome
from weproxy.operators.pgvector.operator import TopKOperator
from weproxy.operators.values import Values
from weproxy.operators.words.operator import WordOperator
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
    if not (bound.query.names.distances and mirrors.inventory.may_reach_a_column(names)):
        return words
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
    plans = [*words.plans, *searches.plans]
    if not searches.rewrite:
        is_lasting = all(plan.scope is Scope.STATEMENT for _, plan in searches.plans)
        return replace(
            words, plans=plans, followers=searches.followers, repeatable=words.repeatable if is_lasting else None
        )
    return replace(searches, plans=plans, delivered=[*words.hints], repeatable=None)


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
