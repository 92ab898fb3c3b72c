"""Make a cached plan of what the checked path has found for one execution."""

from collections.abc import Sequence
from typing import NamedTuple

from weproxy.errors import Scope
from weproxy.executor.exchange import Exchange
from weproxy.executor.plan_cache import CachedPlan, CacheEntry
from weproxy.executor.reading import ClientStatement
from weproxy.executor.stand_in import StandIn, write_stand_in
from weproxy.executor.texts import QueryText
from weproxy.monitoring.statistics import Summary
from weproxy.operators.describing import Description
from weproxy.operators.operator import Outcome
from weproxy.operators.probing import analysis_fault
from weproxy.sql.query import parse_query


class Original(NamedTuple):
    """The statement that a stand-in is to replace."""

    reading: ClientStatement
    text: QueryText
    sql: str  # with its word operations bound
    types: Sequence[int]  # of its parameters, as Postgres settled them
    codec: str


async def plan_to_cache(
    original: Original, outcome: Outcome, summary: Summary | None, entry: CacheEntry, exchange: Exchange
) -> tuple[CachedPlan | None, Scope]:
    """The plan, and the executions that it is for. Without one, those take the checked path."""
    (reading, text, _, types, codec), stand_in, described = original, None, outcome.description
    query = reading.query or (parse_query(reading.measuring) if reading.measuring and described else None)
    if described and query and outcome.repeatable and query.is_repeatable(described.catalog):
        stand_in = write_stand_in(reading.statement, text, entry.varying, types, codec, outcome.repeatable, described)
    if stand_in:
        if (is_accepted := entry.accepted.get(stand_in.name)) is None:
            is_accepted = entry.accepted[stand_in.name] = await _is_alike(stand_in, original, exchange)
        stand_in = stand_in if is_accepted else None
    scopes = {plan.scope for _, plan in outcome.plans if plan.has_search and not stand_in}
    scope = next((scope for scope in Scope if scope in scopes), Scope.STATEMENT)
    if described and scope is not Scope.EXECUTION and _is_special(described):
        scope = Scope.SESSION
    if not stand_in and (outcome.hints or not reading.measuring):
        return None, scope
    return CachedPlan(summary, stand_in, [(follower, follower.condition) for follower in outcome.followers]), scope


async def _is_alike(stand_in: StandIn, original: Original, exchange: Exchange) -> bool:
    """Whether Postgres gives both the same columns, and would still settle on the same types for the parameters.

    It may find no type for a parameter that was a constant, or name a column after that constant.
    """
    texts = (stand_in.text, stand_in.types), (original.sql, original.text.types)
    for sql, types in texts:
        if await analysis_fault(sql, types, exchange):
            return False
    ours, theirs = [await exchange.describe(sql.encode(original.codec), types) for sql, types in texts]
    return ours.columns == theirs.columns and theirs.types == stand_in.client_types


def _is_special(described: Description) -> bool:
    """Whether other sessions would need another plan."""
    has_temporary_table = any(relation.is_temporary for relation in described.catalog.relations.values())
    return has_temporary_table or described.session.enable_indexscan != "on"
