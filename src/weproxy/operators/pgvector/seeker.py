"""Work out the hint for one search: read its values, plan, search, check, and widen until enough rows pass."""

import time
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from statistics import fmean, geometric_mean
from typing import Any

import orjson

from weproxy.index.arrays import slices
from weproxy.index.best import Best
from weproxy.index.keyed import KeyedIndex
from weproxy.metric import Metric
from weproxy.mirror.mirror import Selection
from weproxy.operators.backend import Request
from weproxy.operators.choosing import shortcut_of
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.experience import Experience, Habit, Outlook
from weproxy.operators.pgvector.searches import Search, Threshold
from weproxy.operators.pgvector.shortlists import Lister, Shortlist, array_literal, rounding, search
from weproxy.operators.pgvector.values import Values
from weproxy.operators.pgvector.views import View
from weproxy.operators.pgvector.writing import MOST, NEEDED, TICKET, Writer
from weproxy.operators.probing import NoHint, probe_request, probe_result
from weproxy.planner import nearest
from weproxy.planner.nearest import Decision, Estimate, Option, SearchRequest, Strategy
from weproxy.planner.plans import MOST_CHANGED_ROWS, MOST_QUESTIONS, Plan, counted
from weproxy.planner.searches import Way, milliseconds
from weproxy.planner.tuning import Tuning
from weproxy.postgres.vectors import Oddity, decode_vectors, has_direction, lengths_of, sent_size
from weproxy.sql.shape import Template

_SETTINGS = 64  # as in weproxy.shortlists_setting
_MOST_BYTES_ASKED = 64 << 20  # of query vectors
_MOST_HELD = 1 << 18  # candidates of one batch
_LONGEST_LISTS = 50 << 20  # characters; at four bytes each, they still fit in a jsonb
_DEEPEST_BRIEF = 200
_FEW_ODD_ROWS = 16  # so few are listed whether or not they could matter
_ROWS_EXPECTED_IN_A_RADIUS = 32
_NEARLY = 1.15  # a shortlist that is this much shorter than planned is worth a try
_SAME_LENGTH = 1.002  # among rows whose lengths differ by less, every metric ranks by the angle


@dataclass(frozen=True)
class HeadStart:
    """A search that began before it was known to be the right one."""

    index: KeyedIndex
    sent: bytes
    option: Option
    best: Awaitable[Best]

    def serves(self, index: KeyedIndex, sent: Sequence[bytes], way: Way, depth: int) -> bool:
        own = self.option.way
        is_same_way = (own.index, own.probes, own.verify) == (way.index, way.probes, way.verify)
        return index is self.index and sent == [self.sent] and is_same_way and depth <= _NEARLY * self.option.depth


class Seeker:
    def __init__(
        self,
        found: Search,
        ticket: int,
        view: View,
        values: Values,
        tuning: Tuning,
        experience: Experience,
        execution: ExecutionContext,
    ) -> None:
        self.search, self.decision = found, Decision(Option(Strategy.POSTGRES, 0))
        self._view, self._mirror, self._values = view, view.mirror, values
        self._tuning, self._experience, self._execution = tuning, experience, execution
        self._ticket, self._needed = ticket, _ROWS_EXPECTED_IN_A_RADIUS
        self._thresholds = self._valid_thresholds()
        self._is_half, self._is_halved = found.is_half, found.is_half and not found.column.is_half
        self.habit: Habit | None = None  # that it relies on
        self._pool: tuple[KeyedIndex, str] | None = None
        self._lists: dict[str, Shortlist] = {}
        self._also: frozenset[str] | None = None
        self._questions = self._rounds = 0
        self._was_enough_at_once = False
        self._seconds = 0.0

    @property
    def writer(self) -> Writer:
        return Writer.of(self.search, self._thresholds, self._pool is not None)

    @property
    def own_values(self) -> dict[int, str]:
        return {TICKET: str(self._ticket), NEEDED: str(self._needed)}

    @property
    def is_sound(self) -> bool:
        return self._mirror.base.is_intact()

    def delivery(self, *, precedes_statement: bool = False) -> Request:
        also = self._literal(self._view.suspects | (self._also or frozenset()))
        lists = {digest: tuple(shortlist) for digest, shortlist in self._lists.items()}
        hint = {"ticket": self._ticket, "lists": lists, "also": also, "pool": self._pool and self._pool[1]}
        message = orjson.dumps(hint | self._view.guard())
        calls = (
            f"weproxy.leave_shortlists({self._ticket % _SETTINGS}, $1)" + ", weproxy.suspend_jit()" * precedes_statement
        )
        return Request.of(f"SELECT {calls}", message)

    async def run(self, head_start: HeadStart | None) -> Plan:
        self._check_direction()
        await self._read_row_counts()
        waiting = await self._read_questions()
        habits, form = self._experience.habits, (self.writer, self._needed, self._tuning, self._view.allows_indexes)
        habit = habits.get(form) if len(waiting) == 1 else None
        if habit and habit.is_trusted():
            self.habit = habit
            return await self._seek(waiting, habit.outlook, head_start)
        try:
            return await self._seek(waiting, outlook := await self._outlook(), head_start)
        finally:
            if self._was_enough_at_once and self.search.has_safe_filters:  # a check also catches their errors
                habits[form] = habit.continued(outlook, self.decision) if habit else Habit(outlook, self.decision, 1)
            else:
                habits.pop(form, None)

    async def _seek(self, waiting: dict[str, bytes], outlook: Outlook, head_start: HeadStart | None) -> Plan:
        demand, first = self._demand(outlook, len(waiting)), None
        while waiting:
            facts = self._view.follower.indexes.facts(self._mirror.base)
            self.decision = nearest.decide(replace(demand, questions=len(waiting)), self._tuning, facts)
            if (option := self.decision.option).strategy is Strategy.POSTGRES:
                break
            if option.strategy is Strategy.FILTER_FIRST and self._pool is None:
                outlook.pool, odd_rows = await self._fetch_pool(outlook.pool)
                demand = replace(demand, pool=outlook.pool, odd_in_pool=odd_rows)
                continue
            first, share = first or self.decision, demand.shares[option.strategy]
            await self._list(waiting, option, self._needed * (share is None), head_start)
            if share is None or (self.habit and option.strategy is Strategy.SEARCH_FIRST):
                break
            waiting, lower = await self._check(waiting, option, share, outlook)
            if waiting and option.strategy is Strategy.SEARCH_FIRST and lower < 2 * demand.estimated_share < share:
                self._experience.well_estimated[self.writer] = True
            self._was_enough_at_once = not waiting and self._rounds == self._questions == 1 and self._pool is None
            demand = replace(demand, shares={**demand.shares, option.strategy: lower})
        if sum(len(shortlist.keys) for shortlist in self._lists.values()) > _LONGEST_LISTS:
            raise NoHint("the keys of its candidates are too long")
        if first is None or not self._lists:
            return Plan(False, self.decision.reason or "too many rows are equally near", notes=self.decision.describe())
        self.decision = first if self.decision.option.strategy is Strategy.POSTGRES else self.decision
        return self._plan()

    def _valid_thresholds(self) -> tuple[Threshold, ...]:
        values, query = self._values, self.search.traced.query
        return tuple(
            threshold
            for threshold in self.search.thresholds
            if values.rises(threshold.measure) is (not threshold.is_floor) and values.are_same(threshold.query, query)
        )

    def _check_direction(self) -> None:
        if (order := self.search.order) is None:
            if not self._thresholds:
                raise NoHint("its threshold does not keep just the nearest rows")
        elif (rises := self._values.rises(self.search.traced.measure)) is not (not order.is_descending):
            raise NoHint(
                "the sign of a factor in its order is unknown" if rises is None else "it asks for the farthest rows"
            )
        elif not all(self._values.are_same(key, order.value) for key in order.window_keys):
            raise NoHint("a window function in it sees all rows before the LIMIT")

    async def _read_row_counts(self) -> None:
        if not (order := self.search.order):
            return
        counts = [
            self._values.count(self.search, order.count) if order.count else 1,
            self._values.count(self.search, order.offset) if order.offset else 0,
        ]
        limit, offset = await self._probe(self.writer.row_counts) if None in counts else counts
        if limit is None or limit <= 0 or offset is None or offset < 0:
            raise NoHint("it has no LIMIT, so it sorts all rows" if limit is None else "it asks for no rows")
        self._needed = limit + offset

    async def _read_questions(self) -> dict[str, bytes]:
        """The query vectors that the mirror can serve, by their digests."""
        width, most = self._mirror.base.width, min(MOST_QUESTIONS, _MOST_BYTES_ASKED // (4 * self._mirror.base.width))
        if known := self._values.vector(self.search, width):
            asked = [known]
        else:
            asked = [b64decode(sent) for sent in await self._probe(self.writer.questions, most)]
        if not self._is_half and asked and all(len(sent) == sent_size(width, True) for sent in asked if sent):
            self._is_half = self._is_halved = True  # a halfvec makes the operator cast the column
        size, header = sent_size(width, self._is_half), width.to_bytes(2)
        fitting = [sent for sent in asked if len(sent) == size and sent.startswith(header)]
        lengths = lengths_of(decode_vectors(b"".join(fitting), width, self._is_half)).tolist()
        usable = [sent for sent, length in zip(fitting, lengths, strict=True) if has_direction(length)]
        if not usable:
            raise NoHint(f"it has no vector to search for that has {width:,} dimensions and is not zero")
        self._questions = len(usable)
        return {b64encode(sha256(sent).digest()).decode(): sent for sent in usable}

    async def _outlook(self) -> Outlook:
        found, writer, outlooks = self.search, self.writer, self._experience.outlooks
        key = writer, self._needed, self._values.without_vectors(found.filter_gaps), self._view.allows_indexes
        if not (outlook := outlooks.get(key)):
            estimate = pool = Estimate.of_explain(await self._probe(writer.estimate))
            if found.can_filter_first and found.correlated_filters:
                pool = Estimate.of_explain(await self._probe(writer.pool_estimate))
            outlook = outlooks[key] = Outlook(estimate, pool if found.can_filter_first else None)
        return outlook

    def _demand(self, outlook: Outlook, questions: int) -> SearchRequest:
        found, width, (shortest, longest) = self.search, self._mirror.base.width, self._mirror.length_range
        self._also = self._odd_rows()
        demand = SearchRequest(
            questions,
            self._needed,
            max(self._mirror.everything.size, 1),
            width,
            sent_size(width, found.column.is_half),
            outlook.estimate,
            outlook.pool,
            always_listed=None if self._also is None else len(self._also | self._view.suspects),
            ranks_by_angle=found.traced.metric is Metric.COSINE or longest <= _SAME_LENGTH * shortest,
            is_forced=self._execution.settings.always_accelerate,
        )
        has_other_bounds = len(self._thresholds) < len(found.thresholds)
        shares: dict[Strategy, float | None] = dict.fromkeys([Strategy.SEARCH_FIRST, Strategy.FILTER_FIRST], 1)
        if found.order:
            if not found.is_filtered and not has_other_bounds:
                return replace(demand, shares={Strategy.SEARCH_FIRST: None})
            facts = self._view.follower.indexes.facts(self._mirror.base)
            shares[Strategy.SEARCH_FIRST] = (
                demand.estimated_share
                if self.writer in self._experience.well_estimated
                else nearest.first_share(demand, self._tuning, facts)
            )
            of_pool = min(max(outlook.estimate.rows, 1) / max(outlook.pool.rows, 1), 1) if outlook.pool else 1
            shares[Strategy.FILTER_FIRST] = of_pool if found.correlated_filters or has_other_bounds else None
        return replace(demand, shares=shares | outlook.shares)

    def _odd_rows(self) -> frozenset[str] | None:
        """The rows that the kernels cannot score, and that may come first. None if they are too many to list."""
        odd, order = self._mirror.odd, self.search.order
        if sum(map(len, odd.values())) <= _FEW_ODD_ROWS:
            return frozenset[str]().union(*odd.values())
        admits_nan = order.is_descending if order else all(threshold.is_floor for threshold in self._thresholds)
        matter = {
            Oddity.IRREGULAR: True,
            Oddity.NULL: order is not None and order.has_nulls_first and not self.search.excludes_nulls,
            Oddity.ZERO: admits_nan or any(threshold.is_floor for threshold in self._thresholds)
            if self.search.traced.metric is Metric.COSINE
            else len(odd[Oddity.ZERO]) <= MOST_CHANGED_ROWS // 10,
        }
        kinds = [keys for oddity, keys in odd.items() if matter[oddity]]
        return frozenset[str]().union(*kinds) if sum(map(len, kinds)) <= MOST_CHANGED_ROWS else None

    async def _fetch_pool(self, expected: Estimate | None) -> tuple[Estimate, int | None]:
        """Returns a better estimate, and the odd rows found. It gives up on a pool much larger than expected."""
        assert expected
        most = min(int(4 * expected.rows) + 1000, nearest.MOST_POOLED) + 1
        keys = await self._probe(self.writer.pool, most)
        if len(keys) == most:
            return replace(expected, rows=4 * most), None

        def index() -> tuple[KeyedIndex, str]:
            selection, searched = Selection(self._mirror), list(set(keys).difference(*self._mirror.odd.values()))
            selection.add_keys(searched)
            return selection.indexed(self.search.traced.metric), self._literal(searched)

        self._pool = await self._execution.finish_search(self._execution.start_search(index))
        return replace(expected, rows=len(keys)), max(len(set(keys)) - self._pool[0].size, 0)

    async def _list(self, waiting: Mapping[str, bytes], option: Option, needed: int, early: HeadStart | None) -> None:
        """`needed` rows must be clearly within the bound, so ties make it search deeper."""
        started, lister = time.perf_counter(), self._lister(option.strategy)
        digests, depth = [*waiting], option.depth
        self._rounds += 1
        while digests and depth <= nearest.MOST_CANDIDATES:
            for some in slices(len(digests), _MOST_HELD // depth):
                sent = [waiting[digest] for digest in digests[some]]
                found = await self._shortlists(lister, sent, option.way, depth, needed, early)
                for digest, shortlist in zip(digests[some], found, strict=True):
                    self._lists.pop(digest, None)
                    self._lists |= {digest: shortlist} if shortlist else {}
            digests, depth = [digest for digest in digests if digest not in self._lists], 4 * depth
        self._seconds += time.perf_counter() - started

    async def _shortlists(
        self, lister: Lister, sent: list[bytes], way: Way, depth: int, needed: int, early: HeadStart | None
    ) -> list[Shortlist | None]:
        execution, queries = self._execution, decode_vectors(b"".join(sent), self._mirror.base.width, self._is_half)
        if early and early.serves(lister.index, sent, way, depth):
            best = await execution.finish_search(early.best)
            return lister.shortlists(queries, Best(best.scores[:, :depth], best.rows[:, :depth]), needed)
        shortcut = shortcut_of(way, self._view.follower, self._mirror)

        def work() -> list[Shortlist | None]:
            return lister.shortlists(
                queries, search(lister.index, lister.metric, queries, depth, execution.crew, shortcut), needed
            )

        return await execution.finish_search(execution.start_search(work, way.is_brief and depth < _DEEPEST_BRIEF))

    def _lister(self, strategy: Strategy) -> Lister:
        mirror, metric, also = self._mirror, self.search.traced.metric, self._also or frozenset()
        if (error := rounding(mirror.base.width, mirror.length_range, self._is_halved)) is None:
            raise NoHint("halfvec cannot hold the vectors of its column well")
        pool = self._pool[0] if self._pool and strategy is Strategy.FILTER_FIRST else None
        omitted = [oddity for oddity, keys in mirror.odd.items() if pool is None and not keys <= also]
        index = mirror.searchable(metric) if pool is None else pool
        details = self.search.column.has_text_keys, self._view.suspects, bool(omitted), Oddity.ZERO in omitted
        return Lister(index, metric, error, mirror.length_range[1], *details)

    async def _check(
        self, waiting: dict[str, bytes], option: Option, share: float, outlook: Outlook
    ) -> tuple[dict[str, bytes], float]:
        """Have Postgres try the shortlists. Returns the questions that need longer ones, and the share to plan with."""
        outcomes = await self._probe(self.writer.check, 10 * MOST_QUESTIONS, after=self.delivery())
        results = [outcome for outcome in outcomes if outcome and outcome[0] in waiting]
        short = {digest: found for digest, found, is_enough in results if not is_enough}
        for digest in short:
            del self._lists[digest]
        seen = (fmean(short.values() or [found for _, found, _ in results] or [0]) + 0.5) / option.depth
        lower = min(share / 4, seen) if self.search.order else share / 8
        if 2 * len(short) > self._questions:
            outlook.shares[option.strategy] = lower
        elif self.search.order and not short and self._rounds == 1 and seen > share:
            outlook.shares[option.strategy] = min(geometric_mean([share, seen]), 1)
        return {digest: waiting[digest] for digest in short}, lower

    async def _probe(self, template: Template, most: int = 0, after: Request | None = None) -> Any:
        own = self.own_values | {MOST: str(most)}
        request = probe_request(template, self._values.tokens, self._values.parameters, own)
        *_, (reply,) = await self._execution.fetch(*filter(None, (after, request)))
        return probe_result(reply)

    def _plan(self) -> Plan:
        option = self.decision.option
        kind = option.way.kind
        rows = (
            self._pool[0].size
            if self._pool and option.strategy is Strategy.FILTER_FIRST
            else self._mirror.everything.size
        )
        summary = f"{kind} search of {counted(rows, 'vector')} for {counted(self._questions, 'query vector')}"
        summary += f", {option.strategy}" * self.search.is_filtered
        summary += "; Postgres computes the rest" * (len(self._lists) < self._questions)
        actual = f"actual: {counted(self._rounds, 'round')} of searching in {milliseconds(self._seconds)}"
        return Plan(True, summary, notes=[*self.decision.describe(), actual])

    def _literal(self, keys: Sequence[str] | frozenset[str]) -> str:
        return array_literal(keys, self.search.column.has_text_keys)
