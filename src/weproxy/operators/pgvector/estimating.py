"""How many rows pass a search's filters, and which index Postgres would take for it."""

from dataclasses import replace
from statistics import fmean

from weproxy.errors import NotAccelerated
from weproxy.metric import Metric
from weproxy.mirror.user_indexes import Trial
from weproxy.operators.describing import SessionState
from weproxy.operators.pgvector.feedback import Selectivity
from weproxy.operators.pgvector.probes import Prober, Probes
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.pgvector.writing import Writer
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner.estimates import SAMPLED_ROWS, Estimate, ordering_index
from weproxy.planner.takeover import UserIndex

_INDEX_SETTINGS = ("hnsw.ef_search", "ivfflat.probes")  # as weproxy.index_settings has them


async def estimate(writer: Writer, snapshot: MirrorSnapshot, prober: Prober) -> Selectivity:
    search, probes, rows = writer.search, Probes.of(writer), snapshot.mirror.everything.size
    passing = pool = Estimate.of_explain(await prober.ask(probes.estimate))
    if (search.filters or search.has_filtering_from) and passing.is_worth_a_sample:
        passing = pool = await _sampled(passing, rows, writer, snapshot, prober)
    if search.can_filter_first and search.correlated_filters:
        pool = Estimate.of_explain(await prober.ask(probes.pool_estimate))
        pool = replace(pool, rows=max(pool.rows, passing.rows))
    return Selectivity(passing, pool if search.can_filter_first else None, await _index_taken(writer, prober))


async def counted_estimate(writer: Writer, prober: Prober) -> Selectivity:
    """For a role under a policy, to which a sample would show the keys of hidden rows."""
    probes = Probes.of(writer)
    passing = Estimate.of_explain(await prober.ask(probes.estimate))
    if passing.is_worth_a_sample:
        passing = replace(passing, rows=await prober.ask(probes.count) or 0)
    return Selectivity(passing, None, await _index_taken(writer, prober))


def user_index(name: str, search: Search, is_half: bool, snapshot: MirrorSnapshot, session: SessionState) -> UserIndex:
    relation = search.tracer.scopes.catalog.relation(search.traced.target.table)
    method, lists = relation.vector_indexes.get(name, ("", 0)) if relation else ("", 0)
    index = UserIndex(name, method, lists, dict(zip(_INDEX_SETTINGS, session.index_settings.split(), strict=False)))
    if not index.asks_for_approximation or search.traced.metric is Metric.HAMMING:
        return index
    trial = Trial(name, search.traced.metric, is_half, search.column.schema, (*index.settings.items(),))
    return replace(index, measured=snapshot.follower.user_indexes.measured(trial, snapshot.mirror))


async def _index_taken(writer: Writer, prober: Prober) -> str | None:
    return ordering_index(await prober.ask(Probes.of(writer).own_plan)) if writer.search.can_use_an_index else None


async def _sampled(guess: Estimate, rows: int, writer: Writer, snapshot: MirrorSnapshot, prober: Prober) -> Estimate:
    """Postgres can only guess what passes a filter on JSON or the like."""
    keys = snapshot.mirror.sample(SAMPLED_ROWS)
    try:
        counts = await prober.ask(Probes.of(writer).sample, keys=writer.search.column.key.literal(keys))
    except NotAccelerated:  # a filter has failed on a row that Postgres may never look at
        return guess
    return guess.corrected(fmean(counts), len(keys), rows) if counts and keys else guess
