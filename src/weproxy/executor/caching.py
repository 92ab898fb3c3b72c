"""Make a cached plan of what the checked path has found for one execution."""

from collections.abc import Sequence

from weproxy.errors import Scope
from weproxy.executor.plan_cache import CachedPlan, CacheEntry
from weproxy.executor.reading import ClientStatement
from weproxy.executor.stand_in import StandIn, write_stand_in
from weproxy.executor.texts import QueryText
from weproxy.monitoring.statistics import Summary
from weproxy.operators.backend import Backend
from weproxy.operators.describing import Description
from weproxy.operators.operator import Outcome
from weproxy.operators.probing import analysis_fault
from weproxy.sql.query import parse_query


async def plan_to_cache(
    reading: ClientStatement,
    text: QueryText,
    types: Sequence[int],
    outcome: Outcome,
    summary: Summary | None,
    entry: CacheEntry,
    codec: str,
    backend: Backend,
) -> tuple[CachedPlan | None, Scope]:
    """The plan, and the executions that it is for. Without one, those take the checked path."""
    stand_in, described = None, outcome.description
    query = reading.query or (parse_query(reading.measuring) if reading.measuring and described else None)
    if described and query and outcome.repeatable and query.is_repeatable(described.catalog):
        stand_in = write_stand_in(reading.statement, text, entry.varying, types, codec, outcome.repeatable, described)
        stand_in = stand_in if stand_in and await _is_accepted(stand_in, entry, backend) else None
    scopes = {plan.scope for _, plan in outcome.plans if plan.has_search and not stand_in}
    scope = next((scope for scope in Scope if scope in scopes), Scope.STATEMENT)
    if described and scope is not Scope.EXECUTION and _is_special(described):
        scope = Scope.SESSION
    if not stand_in and (outcome.hints or not reading.measuring):
        return None, scope
    return CachedPlan(summary, stand_in, [(follower, follower.condition) for follower in outcome.followers]), scope


async def _is_accepted(stand_in: StandIn, entry: CacheEntry, backend: Backend) -> bool:
    """Postgres cannot find a type for every parameter that was a constant."""
    if (is_accepted := entry.accepted.get(stand_in.name)) is None:
        is_accepted = entry.accepted[stand_in.name] = not await analysis_fault(stand_in.text, stand_in.types, backend)
    return is_accepted


def _is_special(described: Description) -> bool:
    """Whether other sessions would need another plan."""
    has_temporary_table = any(relation.is_temporary for relation in described.catalog.relations.values())
    return has_temporary_table or described.session.enable_indexscan != "on"
