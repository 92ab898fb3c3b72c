"""See one execution of a statement with pgvector distances through: leave it alone, restrict it, or compare both."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count

import orjson

from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.backend import Request
from weproxy.operators.bound import SessionState, describe_through_views
from weproxy.operators.choosing import shortcut_of
from weproxy.operators.clearance import obstacle_for
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.experience import Experience, experience_of
from weproxy.operators.pgvector.searches import Search, Sighting, find_searches, is_sighted, sight
from weproxy.operators.pgvector.seeker import HeadStart, Seeker
from weproxy.operators.pgvector.shadow import Comparison, can_compare, compare
from weproxy.operators.pgvector.shortlists import search
from weproxy.operators.pgvector.values import Values
from weproxy.operators.pgvector.views import Named, View, survey, unready
from weproxy.operators.probing import NoHint
from weproxy.planner import nearest
from weproxy.planner.nearest import Strategy
from weproxy.planner.plans import Plan, left_to_postgres
from weproxy.planner.tuning import Tuning
from weproxy.postgres.vectors import decode_vectors, has_direction, lengths_of, sent_size
from weproxy.protocol.messages import Parameter
from weproxy.sql.capacity import Exhausted
from weproxy.sql.catalog import Catalog, table_key
from weproxy.sql.shape import Shape
from weproxy.sql.splice import Edits, Spliced
from weproxy.sql.statement import Statement
from weproxy.sql.surroundings import Unprobeable

_MOST_SEARCHES = 8  # in one statement

# A cursor reads its hints at its first FETCH, so each must know its own.
_tickets = count(_MOST_SEARCHES * random.randrange(1 << 27), _MOST_SEARCHES)


@dataclass(frozen=True)
class Outcome:
    plans: Sequence[tuple[str, Plan]]  # each with what it is for
    spliced: Spliced | None = None  # to run in the statement's place
    deliveries: Sequence[Request] = ()
    role: str | None = None  # if it was asked for
    comparison: Comparison | None = None
    note_seconds: Callable[[float], None] | None = None  # wants to know how long Postgres takes


class Accelerator:
    def __init__(
        self, statement: Statement, shape: Shape, execution: ExecutionContext, mirrors: Mirrors, shadow: float | None
    ):
        """With `shadow`, it compares that share of the statements, and restricts none."""
        self._statement, self._shape = statement, shape
        self._execution, self._mirrors, self._shadow = execution, mirrors, shadow
        self._label = "search"
        self._role: str | None = None

    async def run(self, given: Sequence[Parameter], typed: Callable[[], Awaitable[Sequence[Parameter]]]) -> Outcome:
        """The parameters as the client gave them. `typed` asks Postgres for their types."""
        try:
            return replace(await self._run(Values(self._statement.query, given), typed), role=self._role)
        except NoHint as refusal:
            return Outcome([(self._label, refusal.plan)], role=self._role)

    async def _run(self, untyped: Values, typed: Callable[[], Awaitable[Sequence[Parameter]]]) -> Outcome:
        if self._mirrors.attached.keys().isdisjoint(token.name for token in untyped.tokens):
            is_for_pgvector = "<->" not in self._shape  # which PostGIS and pg_trgm have too
            return Outcome(
                [(self._label, left_to_postgres("none of its tables has an attached column"))] * is_for_pgvector
            )
        sighting = sight(self._shape) if is_sighted(self._shape) else await asyncio.to_thread(sight, self._shape)
        if isinstance(sighting, str):
            raise NoHint(sighting)
        named, experience = self._named_columns(sighting), experience_of(sighting)
        if not untyped.has(sighting.gaps):
            raise NoHint("a parameter has no value")
        constants = untyped.without_vectors(sighting.gaps)
        if not self._statement.explain:
            if verdict := experience.verdict(constants):
                note_time = partial(experience.note_time_without_a_look, constants)
                return Outcome([(self._label, left_to_postgres(verdict))], note_seconds=note_time)
            if self._shadow is not None and random.random() >= self._shadow:
                raise NoHint("the proxy is in shadow mode")

        if obstacle := await obstacle_for(self._execution, self._mirrors.inventory):
            raise NoHint(obstacle.value)
        looking = asyncio.gather(
            typed(),
            survey(named, sighting, self._mirrors, self._execution),
            describe_through_views(sighting, self._execution),
        )
        try:
            await asyncio.sleep(0)  # so that Postgres has its questions, and works meanwhile
            head_start = self._start_early(experience, untyped)
        finally:
            parameters, views, (catalog, session_state) = await looking
        self._role = session_state.role
        self._execution.limit(session_state.timeout)
        session_state.require_hints()
        values = Values(untyped.tokens, parameters)
        if not values.has(sighting.gaps):
            raise NoHint("a parameter has no value")
        plans, seekers = await self._seek_all(sighting, catalog, session_state, views, values, head_start, constants)
        if not seekers or not all(seeker.is_sound for seeker in seekers):
            return Outcome(plans if not seekers else [(self._label, left_to_postgres("its mirror was damaged"))])
        await self._check_analysis(seekers, values, experience)
        if self._shadow is None:
            deliveries = [seeker.delivery(precedes_statement=True) for seeker in seekers]
            note_seconds = habit.note_seconds if len(seekers) == 1 and (habit := seekers[0].habit) else None
            spliced = _restricted(seekers, values).on_text(self._statement)
            return Outcome(plans, spliced, deliveries, note_seconds=note_seconds)
        plans = [(label, _in_shadow(plan)) for label, plan in plans]
        if self._statement.explain or not can_compare(sighting, catalog):
            return Outcome(plans)
        own_seconds = time.monotonic() - self._execution.started
        return Outcome(plans, comparison=await compare(self._statement, seekers, values, own_seconds, self._execution))

    def _named_columns(self, sighting: Sighting) -> list[Named]:
        """Raises NoHint if there is no point in asking Postgres about them."""
        attached = self._mirrors.attached
        named = [(key, column) for key, table in sighting.tables.items() for column in attached.get(table, ())]
        if not named:
            raise NoHint("none of its tables has an attached column")
        if len({column.name for _, column in named}) == 1:
            self._label = named[0][1].name
        objections = []
        for _, column in named:
            follower = self._mirrors.follower(column.space)
            if (mirror := follower.mirror) is None:
                objections.append(unready(follower))
            elif not sighting.is_nested and not self._execution.settings.always_accelerate:
                width = mirror.base.width
                if nearest.is_small(mirror.everything.size, width, sent_size(width, column.is_half)):
                    objections.append("Postgres is faster, as the table is small")
        if len(objections) == len(named):
            raise NoHint(objections[0])
        return named

    def _start_early(self, experience: Experience, values: Values) -> HeadStart | None:
        """Most executions search as the last one did."""
        if experience.last_search is None:
            return None
        found, option = experience.last_search
        follower, metric = self._mirrors.follower(found.column.space), found.traced.metric
        if not (mirror := follower.mirror) or not (sent := values.vector(found, mirror.base.width)):
            return None
        query, way = decode_vectors(sent, mirror.base.width, found.is_half), shortcut_of(option.way, follower, mirror)
        if not has_direction(lengths_of(query)[0]):
            return None
        index = mirror.searchable(metric)
        work = partial(search, index, metric, query, option.depth, self._execution.crew, way)
        return HeadStart(index, sent, option, self._execution.start_search(work, option.way.is_brief))

    async def _seek_all(
        self,
        sighting: Sighting,
        catalog: Catalog,
        session_state: SessionState,
        views: Mapping[Named, View | str],
        values: Values,
        head_start: HeadStart | None,
        constants: Hashable,
    ) -> tuple[list[tuple[str, Plan]], list[Seeker]]:
        experience, tickets = experience_of(sighting), count(next(_tickets) % (1 << 31))
        if (searches := experience.searches.get(meaning := (catalog, *views))) is None:
            searches = experience.searches[meaning] = await asyncio.to_thread(
                find_searches, sighting, catalog, [*views]
            )
        plans, seekers, left_alone = list[tuple[str, Plan]](), list[Seeker](), list[Seeker]()
        for found in searches:
            if isinstance(found, str):
                plans.append((self._label, left_to_postgres(found)))
                continue
            view = views[table_key(found.traced.target.table), found.column]
            if not isinstance(view, View) or len(seekers + left_alone) == _MOST_SEARCHES:
                reason = view if isinstance(view, str) else f"the statement has more than {_MOST_SEARCHES} searches"
                plans.append((found.column.name, left_to_postgres(reason)))
                continue
            tuning = _tuning(found, catalog, session_state) if view.allows_indexes else Tuning()
            seeker = Seeker(found, next(tickets), view, values, tuning, experience, self._execution)
            plans.append((found.column.name, plan := await _planned(seeker, head_start)))
            (seekers if plan.is_accelerated else left_alone).append(seeker)
        _learn(experience, constants, seekers, left_alone)
        return plans, seekers

    async def _check_analysis(self, seekers: Sequence[Seeker], values: Values, experience: Experience) -> None:
        """The rewritten statement must not fail where the client's would not."""
        types = tuple(str(parameter.type) for parameter in values.parameters)
        if (form := (*(seeker.writer for seeker in seekers), types)) not in experience.accepted:
            text = _restricted(seekers, values).on_text(self._statement.bare_query()).text
            request = Request.of("SELECT weproxy.analysis_fault($1, $2)", text.encode(), orjson.dumps(types))
            if await self._execution.fetch(request) != [[None]]:
                raise NoHint("Postgres finds fault with it, or with its rewritten form")
            experience.accepted[form] = True


async def _planned(seeker: Seeker, head_start: HeadStart | None) -> Plan:
    try:
        return await seeker.run(head_start)
    except NoHint as refusal:
        return refusal.plan
    except Unprobeable as reason:
        return left_to_postgres(str(reason))
    except (Exhausted, RecursionError):
        return left_to_postgres("it is too complex")


def _learn(
    experience: Experience, constants: Hashable, seekers: Sequence[Seeker], left_alone: Sequence[Seeker]
) -> None:
    decisions, experience.last_search = [seeker.decision for seeker in left_alone], None
    if seekers:
        experience.note_accelerated(constants)
        first = seekers[0]
        is_repeatable = first.decision.option.strategy is Strategy.SEARCH_FIRST
        experience.last_search = (first.search, first.decision.option) if is_repeatable else None
    elif decisions and all(decision.reason for decision in decisions):
        own_seconds = sum(decision.losers[0].seconds for decision in decisions if decision.losers)
        experience.note_left_alone(constants, decisions[0].reason, own_seconds)


def _tuning(found: Search, catalog: Catalog, session_state: SessionState) -> Tuning:
    relation = catalog.relation(found.traced.target.table)
    context = session_state.contexts.get((relation and relation.columns.get(found.column.vector)) or "")
    return context.tuning if context else Tuning()


def _restricted(seekers: Sequence[Seeker], values: Values) -> Edits:
    edits = Edits()
    for seeker in seekers:
        seeker.writer.restrict(edits, values.tokens, seeker.own_values)
    return edits


def _in_shadow(plan: Plan) -> Plan:
    reason = f"the proxy is in shadow mode; it would do an {plan.reason}"
    return replace(plan, is_accelerated=False, reason=reason) if plan.is_accelerated else plan
