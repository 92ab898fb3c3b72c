"""Plan a search under row-level security.

Its hint names rows that the role may not see. So it travels only as a parameter of a stand-in, never in a setting or a
probe, and the execution that plans it is Postgres's own.
"""

from dataclasses import replace

from weproxy.errors import NotAccelerated, Scope
from weproxy.operators.operator import Mirrored
from weproxy.operators.pgvector.arguments import check_bit_widths, query_vectors, row_counts, rows_needed
from weproxy.operators.pgvector.candidates import CandidateSearch
from weproxy.operators.pgvector.estimating import counted_estimate
from weproxy.operators.pgvector.repeating import PlannedSearch, Policy
from weproxy.operators.pgvector.writing import Form, Writer
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner import nearest
from weproxy.planner.nearest import Strategy
from weproxy.planner.plans import Plan
from weproxy.planner.tuning import Tuning
from weproxy.sql.lexer import quoted

ONLY_CACHED = "row-level security applies, under which only a statement's later executions are accelerated"


class PolicySearch(CandidateSearch):
    _policy: Policy | None = None

    @property
    def planned(self) -> PlannedSearch | None:
        if not (planned := super().planned):
            return None
        if not self._policy:
            return replace(planned, filters=None)
        writer, mirrored = Writer.of(self.search, self._thresholds, Form.SHORTLIST), Mirrored.of(self.snapshot)
        return replace(
            planned,
            writer=writer,
            mirrored=mirrored._replace(narrowing=self._narrowing(self._policy.stops_at)),
            filters=None,
            policy=self._policy,
        )

    async def plan(self, snapshot: MirrorSnapshot, rule: Tuning | None, is_cacheable: bool) -> Plan:
        search, width = self.search, snapshot.mirror.base.width
        self.snapshot, self._form = snapshot, Form.SCAN
        if any(not view.has_invokers_rights for view in search.views.values()):
            raise NotAccelerated("row-level security applies to the role, but a view has its owner's", Scope.SESSION)
        check_bit_widths(search, self._values, width)
        counts, queries = (
            row_counts(search, self._values) if search.order else [],
            query_vectors(search, self._values, width),
        )
        if counts is None or not queries or not is_cacheable:
            raise NotAccelerated(f"{ONLY_CACHED}, if they run from a cached plan", Scope.SESSION)
        self._needed = rows_needed(*counts) if counts else self._needed
        selectivity = await counted_estimate(self.writer, self._prober)
        request = self._request(selectivity, len(queries), is_cacheable)
        # Settings decide what a policy shows, and one plan serves them all. Planning again soon means that it missed.
        share = min(request.estimated_share, self._feedback.policy_shares.get(self.writer, 2.0) / 1.5)
        self._feedback.policy_shares[self.writer] = share
        request = replace(request, shares={Strategy.SEARCH_FIRST: share}, is_filtered=True)
        self._decision = nearest.decide(request, rule, self._facts)
        if not self._decision.option.strategy.has_shortlist:
            if self._decision.option.strategy is Strategy.POSTGRES:  # for now: other settings may show more rows
                raise NotAccelerated(self._decision.reason, Scope.SESSION)
            return self._plan_without_lists(request)
        self._request_index(request, rule)
        self._queries = len(queries)
        later = self._plan(snapshot.mirror.everything.size, len(queries))
        secret = await snapshot.follower.passes.issue()
        is_plain = (
            search.order and not search.is_filtered and len(queries) == 1 and self._thresholds == search.thresholds
        )
        stops_at = self._needed if is_plain else None
        self._policy = Policy(secret, stops_at, (search.column.name, later))
        return Plan(False, ONLY_CACHED, notes=self._decision.describe())

    def _narrowing(self, stops_at: int | None) -> tuple[str, str]:
        """Postgres applies the policy to the hint's rows. Each name has its schema, so none can be the client's."""
        key = self.search.column.key
        names = [*map(quoted, key.columns)]
        text = f"pg_catalog.concat({key.value(names)})"

        def rows(keys: str) -> str:
            return f"FROM {self.snapshot.table} WHERE {key.is_among(names, keys)}"

        chunks = "pg_catalog.unnest(weproxy_ordered)"
        listed = key.walk(chunks, rows, text, "weproxy_others", str(stops_at) if stops_at else None)
        others = f"ARRAY(SELECT {text} {rows(f'weproxy_others::{key.array_type}')})"
        return f"(SELECT weproxy.narrowed(weproxy_hint, {listed}, {others}) FROM (SELECT ", (
            " OFFSET 0) weproxy_given (weproxy_hint),"
            " weproxy.named_rows(weproxy_hint) weproxy_named (weproxy_ordered, weproxy_others))"
        )
