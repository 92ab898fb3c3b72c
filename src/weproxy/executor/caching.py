"""Make a cached plan of what the checked path has found for one execution."""

from collections.abc import Sequence
from dataclasses import replace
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
from weproxy.protocol import messages
from weproxy.protocol.messages import FIRST_USER_OID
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
    query = outcome.expansion.query if outcome.expansion else query
    is_read_or_search = bool(query and (reading.measuring or not query.writes))
    if described and query and outcome.repeatable and is_read_or_search and query.can_be_retried(described.catalog):
        stand_in = write_stand_in(
            reading.statement, text, entry.varying, types, codec, outcome.repeatable, described, outcome.expansion
        )
        stand_in = stand_in and replace(stand_in, writes=query.writes)
    if stand_in and not entry.is_worth_caching(stand_in):
        return None, Scope.VALUES
    if stand_in:
        if (is_accepted := entry.accepted.get(stand_in.name)) is None:
            is_accepted = entry.accepted[stand_in.name] = await _is_alike(stand_in, original, exchange)
        stand_in = stand_in if is_accepted else None
    if stand_in and stand_in.has_secrets:
        stand_in = await _with_plain_types(stand_in, outcome, exchange)
    scopes = {plan.scope for _, plan in outcome.plans if plan.has_search and not stand_in}
    scope = next((scope for scope in Scope if scope in scopes), Scope.STATEMENT)
    if described and scope is not Scope.EXECUTION and _is_special(described):
        scope = Scope.SESSION
    if not stand_in and (outcome.hints or outcome.rewrite or outcome.delivered or not reading.measuring):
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
    if stand_in.description.names.searchers:  # a view's definition shows which table a column comes from
        ours.columns, theirs.columns = map(messages.without_origins, (ours.columns, theirs.columns))
    return ours.columns == theirs.columns and theirs.types == stand_in.client_types


async def _with_plain_types(stand_in: StandIn, outcome: Outcome, exchange: Exchange) -> StandIn | None:
    """Reading a parameter of a domain runs the client's code, which could then have Postgres show it the hint."""
    types = (await exchange.describe(stand_in.text.encode(stand_in.codec), stand_in.types)).types
    is_plain = all(oid < FIRST_USER_OID or oid in outcome.vector_types for oid in types)
    return replace(stand_in, settled_types=types) if is_plain else None


def _is_special(described: Description) -> bool:
    """Whether other sessions would need another plan."""
    has_temporary_table = any(relation.is_temporary for relation in described.catalog.relations.values())
    return has_temporary_table or described.session.enable_indexscan != "on"
