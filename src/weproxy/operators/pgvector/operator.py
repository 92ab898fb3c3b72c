"""See one execution of a statement with pgvector distances through: leave it alone, restrict it, or compare both."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count

from weproxy.errors import NotAccelerated, Scope, unsupported
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.clearance import require_clearance
from weproxy.operators.describing import Description, describe
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import SETTINGS, left_hint
from weproxy.operators.operator import Outcome, Plans, Rewrite
from weproxy.operators.pgvector.candidates import CandidateSearch, OtherWidth
from weproxy.operators.pgvector.executing import executed_query
from weproxy.operators.pgvector.feedback import PlanFeedback, feedback_on
from weproxy.operators.pgvector.filters import RepeatingFilters
from weproxy.operators.pgvector.policies import ONLY_CACHED, PolicySearch
from weproxy.operators.pgvector.probes import Prober
from weproxy.operators.pgvector.repeating import PlannedSearch, RepeatedSearches
from weproxy.operators.pgvector.searches import Search, find_searches
from weproxy.operators.pgvector.shadow import compare
from weproxy.operators.pgvector.shards import ShardedSearch, search_shards
from weproxy.operators.pgvector.writing import Writer, restricted
from weproxy.operators.probing import analysis_fault
from weproxy.operators.snapshot import Inspection, UnderPolicy, unready
from weproxy.operators.values import Values
from weproxy.planner import nearest
from weproxy.planner.plans import Plan, left_to_postgres
from weproxy.planner.tuning import Tuning
from weproxy.postgres.vectors import sent_size
from weproxy.protocol.messages import Parameter
from weproxy.sql.capacity import TOO_COMPLEX
from weproxy.sql.catalog import AttachedColumn, table_key
from weproxy.sql.expansion import Expansion, expand
from weproxy.sql.lexer import Token, tokenize
from weproxy.sql.query import LONGEST_CACHED, ParsedQuery, is_parsed, parse_query
from weproxy.sql.shape import Shape
from weproxy.sql.splice import Edits
from weproxy.sql.statement import Statement, Use

Typed = Callable[[], Awaitable[Sequence[Parameter]]]
"""Asks Postgres for the types of a statement's parameters."""

_MOST_SEARCHES = 8  # in one statement
NOT_ATTACHED = "none of its tables has an attached column"

# A cursor reads its hints at its first FETCH, so each must know its own. Bound word operations have the lowest tickets.
_tickets = count(random.randrange(1 << 30))


class TopKOperator:
    def __init__(
        self,
        statement: Statement,
        shape: Shape,
        values: Values,
        typed: Typed,
        execution: ExecutionContext,
        mirrors: Mirrors,
        bound: Expansion | None = None,
        word_ticket: int | None = None,
    ) -> None:
        """`bound` is the statement with its word operations bound, if it has any, and `word_ticket` is theirs."""
        self._statement, self._shape, self._values, self._typed = statement, shape, values, typed
        self._execution, self._mirrors = execution, mirrors
        self._label, self._is_plain_query = "search", statement.is_plain_query
        tickets = (SETTINGS + number % (1 << 30) for number in _tickets)
        self._tickets = (ticket for ticket in tickets if ticket % SETTINGS != word_ticket)  # it has that setting
        self._followers: list[SpaceFollower] = []
        self._sharded: list[ShardedSearch] = []
        self._description: Description | None = None
        self._expansion: Expansion | None = None
        if bound:
            self._shape, self._is_plain_query = self._take(bound).shape, False

    @property
    def values(self) -> Values:
        """With the types of the parameters, once it has run."""
        return self._values

    async def run(self) -> Outcome:
        try:
            outcome = await self._run()
        except NotAccelerated as decline:
            outcome = Outcome.declined(self._label, decline)
        return replace(outcome, description=self._description, followers=self._followers, expansion=self._expansion)

    async def _run(self) -> Outcome:
        if self._statement.use is Use.EXECUTE:
            await require_clearance(self._execution, self._mirrors.inventory)
            self._shape = self._take(await executed_query(self._statement, self._execution)).shape
        inventory, named = self._mirrors.inventory, {token.name for token in self._statement.query}
        if not inventory.may_reach_a_column(named):
            if "<->" in self._shape:  # which PostGIS and pg_trgm have too
                return Outcome()
            raise unsupported(NOT_ATTACHED)
        if len(self._shape) > LONGEST_CACHED:
            raise unsupported(f"it has more than {LONGEST_CACHED:,} tokens")
        query = (
            parse_query(self._shape) if is_parsed(self._shape) else await asyncio.to_thread(parse_query, self._shape)
        )
        if (searchers := inventory.definitions.searcher_names).isdisjoint(named):
            self._require_a_ready_column(query)
        shadow = self._execution.settings.shadow
        if shadow is not None and not self._statement.explain and random.random() >= shadow:
            raise NotAccelerated("the proxy is in shadow mode")

        await require_clearance(self._execution, self._mirrors.inventory)
        parameters, described = await asyncio.gather(self._typed(), describe(query, self._execution, searchers))
        self._values, self._description = self._values._replace(parameters=parameters), described
        self._execution.limit(described.session.timeout)
        if not described.catalog.with_model:  # or a definition's calls may need the model
            described.session.require_hints()
        if not self._values.has(query.placeholders):
            raise NotAccelerated("a parameter has no value")
        query, reasons = await self._expanded(query, described) if described.names.searchers else (query, [])
        if not query.names.distances or (self._expansion and self._expansion.has_calls(described.catalog)):
            return Outcome(self._declines(reasons))
        described.session.require_hints()
        plans, served = await self._search_all(query, described)
        plans = [*plans, *self._declines(reasons)]
        if not served and not self._sharded:
            return Outcome(plans)
        if self._expansion and self._expansion.is_exact and len(served) < len(plans):
            raise unsupported("a function has its own settings for indexes, and a search that would need them")
        if not all(search.snapshot.mirror.base.is_intact() for search in served):
            raise NotAccelerated("its mirror was damaged")
        rewrite = partial(_rewritten, [search.writer for search in served], self._sharded)
        await self._check_analysis(query, served, rewrite)
        if self._sharded:  # which partitions are pruned depends on the values, so no plan is cached
            return Outcome(plans, {search.ticket: search.hint for search in served}, rewrite)
        if shadow is not None:
            return await self._compare(query, described, plans, served)
        planned = [found for search in served if (found := search.planned)]
        is_repeatable = len(planned) == len(served) and all(plan.scope is Scope.STATEMENT for _, plan in plans)
        return Outcome(
            plans,
            {search.ticket: search.hint for search in served},
            rewrite,
            vector_types=(served[0].search.column.vector_type, served[0].search.column.halfvec_type),
            repeatable=RepeatedSearches(planned, described.session, _later(plans, planned)) if is_repeatable else None,
        )

    async def _expanded(self, query: ParsedQuery, described: Description) -> tuple[ParsedQuery, Sequence[str]]:
        """The query with the definitions that hold a search, and why any was left out."""
        client, types = self._statement, [value.type for value in self._values.parameters]
        expansion, reasons = await asyncio.to_thread(
            expand, client, query, described.catalog, described.names.searchers, self._expansion
        )
        if not expansion:
            return query, reasons
        if (form := (described.catalog, *types)) not in (accepted := feedback_on(query).accepted):
            for statement in (client, expansion.statement):
                if await analysis_fault(statement.bare_query().text, types, self._execution):
                    raise unsupported(
                        "Postgres reports an error in it, or in the definitions of its functions and views"
                    )
            accepted[form] = True
        self._take(expansion)
        if not reasons and not expansion.has_calls(described.catalog):
            self._require_a_ready_column(expansion.query)
        return expansion.query, reasons

    def _take(self, expansion: Expansion) -> ParsedQuery:
        self._expansion, self._statement = expansion, expansion.statement
        self._values = self._values._replace(tokens=expansion.statement.query)
        return expansion.query

    def _declines(self, reasons: Sequence[str]) -> Plans:
        return [(self._label, left_to_postgres(unsupported(reason))) for reason in reasons]

    def _require_a_ready_column(self, query: ParsedQuery) -> None:
        """Else there is no point in asking Postgres anything."""
        columns = {
            column for table in query.tables.values() for column in self._mirrors.inventory.columns_behind(table)
        }
        if not columns:
            raise unsupported(NOT_ATTACHED)
        if len(columns) == 1:
            self._label = next(iter(columns)).name
        if not all(column.space for column in columns):
            return
        self._followers = [self._mirrors.follower(column.space) for column in columns]
        objections = []
        for column, follower in zip(columns, self._followers, strict=True):
            if (mirror := follower.mirror) is None:
                objections.append(unready(follower))
            elif not query.is_nested and not self._execution.settings.always_accelerate:
                width = mirror.base.width
                if nearest.is_small(mirror.everything.size, width, sent_size(width, column.is_half)):
                    objections.append(unsupported("Postgres is faster, as the table is small"))
        if len(objections) == len(columns):
            raise objections[0]

    def _attached(self, described: Description) -> Mapping[str, list[AttachedColumn]]:
        """The columns that the names in the statement and its views turn out to mean, by `table_key`."""
        catalog, known = described.catalog, self._mirrors.inventory.columns
        found = {
            table: [known[space] for space, key in relation.keys.items() if space in known and known[space].key == key]
            for table, relation in catalog.relations.items()
        }
        for table, relation in catalog.relations.items():
            namesakes = self._mirrors.attached.get(tokenize(table)[-1].name or "", ()) if relation.sharded else ()
            found[table] += [column for column in namesakes if not column.space and column.vector in relation.sharded]
        columns = [column for some in found.values() for column in some]
        if not columns:
            raise NotAccelerated("its distance is not on an attached column", Scope.SESSION)
        if any(column.schema != catalog.vector_schema for column in columns):
            reason = "the search path has another distance of that name before pgvector's, or pgvector was just moved"
            raise NotAccelerated(reason, Scope.SESSION)
        self._followers = [self._mirrors.follower(column.space) for column in columns if column.space]
        return found

    async def _search_all(self, query: ParsedQuery, described: Description) -> tuple[Plans, list[CandidateSearch]]:
        feedback, attached = feedback_on(query), self._attached(described)
        meaning = described.catalog, *(column for columns in attached.values() for column in columns)
        if meaning not in feedback.searches:
            feedback.searches[meaning] = await asyncio.to_thread(find_searches, query, described.catalog, attached)
        searches, reasons = feedback.searches[meaning]
        plans, served = list[tuple[str, Plan]](), list[CandidateSearch]()
        is_cacheable = self._is_plain_query and query.can_be_retried(described.catalog)
        for number, search in enumerate(searches):
            try:
                if number >= _MOST_SEARCHES:
                    raise unsupported(f"the statement has more than {_MOST_SEARCHES} searches")
                if search.column.space:
                    candidates, plan = await self._search(search, described, feedback, is_cacheable)
                    served += [candidates] * candidates.is_rewritten
                else:
                    plan = await self._search_shards(search, described)
            except NotAccelerated as decline:
                plan = left_to_postgres(decline)
            except RecursionError:
                plan = left_to_postgres(unsupported(TOO_COMPLEX))
            plans.append((search.column.name, plan))
        return [*plans, *self._declines(reasons)], served

    async def _search(
        self, search: Search, described: Description, feedback: PlanFeedback, is_cacheable: bool
    ) -> tuple[CandidateSearch, Plan]:
        if (rule := _rule(search, described)) and rule.plan == "postgres":
            raise unsupported('its context has plan = "postgres"')
        rule = rule or (Tuning() if self._expansion and self._expansion.is_exact else None)
        filters = feedback.filters[search] = feedback.filters.get(search) or RepeatingFilters(
            search, self._mirrors.kept_sets
        )
        prober = Prober(self._values, self._execution, next(self._tickets))
        naming, width = _naming(search, described), None
        while True:
            self._followers.append(follower := self._mirrors.follower(search.column.space, width))
            candidates = CandidateSearch(search, prober, described, feedback, filters)
            try:
                return candidates, await candidates.run(
                    Inspection(follower, self._execution, naming), rule, is_cacheable
                )
            except UnderPolicy as found:
                planning = PolicySearch(search, prober, described, feedback, filters)
                return planning, await planning.plan(found.snapshot, rule, is_cacheable)
            except OtherWidth as other:
                if width or not await self._mirrors.has_width(search.column.space, width := other.width):
                    raise

    async def _search_shards(self, search: Search, described: Description) -> Plan:
        if self._execution.settings.shadow is not None:
            raise NotAccelerated("the proxy is in shadow mode")
        if self._expansion and any(relation.is_view for relation in described.catalog.relations.values()):
            raise unsupported("a view reaches the shards by its owner's user mapping")
        self._sharded.append(found := await search_shards(search, Prober(self._values, self._execution, 0)))
        return found.plan

    async def _check_analysis(self, query: ParsedQuery, served: Sequence[CandidateSearch], rewrite: Rewrite) -> None:
        """The rewritten statement must not fail where the client's would not."""
        writers, types = [search.writer for search in served], [value.type for value in self._values.parameters]
        form = *writers, *types, *(search.text for search in self._sharded)
        if form not in (accepted := feedback_on(query).accepted):
            edits = rewrite([left_hint(search.ticket) for search in served], self._values.tokens)
            if await analysis_fault(edits.on_text(self._statement.bare_query()).text, types, self._execution):
                raise NotAccelerated("Postgres reports an error in it, or in its rewritten form")
            accepted[form] = True

    async def _compare(
        self, query: ParsedQuery, described: Description, plans: Plans, served: Sequence[CandidateSearch]
    ) -> Outcome:
        plans = [(label, _in_shadow(plan)) for label, plan in plans]
        if self._statement.explain or not query.is_repeatable(described.catalog):
            return Outcome(plans)
        own_seconds = time.monotonic() - self._execution.started
        hinted = [(search.writer, search.ticket, search.hint) for search in served]
        return Outcome(
            plans, comparison=await compare(self._statement, hinted, self._values, own_seconds, self._execution)
        )


def _rewritten(
    writers: Sequence[Writer], sharded: Sequence[ShardedSearch], hints: Sequence[str], tokens: Sequence[Token]
) -> Edits:
    edits = restricted(writers, hints, tokens)
    for search in sharded:
        search.apply(edits, tokens)
    return edits


def _rule(search: Search, described: Description) -> Tuning | None:
    """Turning off enable_indexscan asks for exact rows."""
    relation, session = described.catalog.relation(search.traced.target.table), described.session
    context = session.contexts.get((relation and relation.columns.get(search.column.vector)) or "")
    return Tuning() if session.enable_indexscan != "on" else context.tuning if context else None


def _naming(search: Search, described: Description) -> dict[str, object]:
    naming: dict[str, object] = {"table": table_key(search.traced.target.table)}
    if search.views:
        naming |= {"views": [*search.views][:1], "names": described.names.as_json, "catalog": described.catalog.digest}
    return naming


def _later(plans: Plans, planned: Sequence[PlannedSearch]) -> Plans | None:
    """The plans of later executions, if they differ from the first one's."""
    later = [search.policy.plan for search in planned if search.policy]
    return [*later, *((label, plan) for label, plan in plans if plan.reason != ONLY_CACHED)] if later else None


def _in_shadow(plan: Plan) -> Plan:
    reason = f"the proxy is in shadow mode; it would do an {plan.reason}"
    return replace(plan, is_accelerated=False, reason=reason, scope=Scope.EXECUTION) if plan.is_accelerated else plan
