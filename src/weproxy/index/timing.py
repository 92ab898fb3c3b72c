"""Measure what searches cost on this machine."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from weproxy.index.approximate import ApproximateIndex, Effort
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.planner.costs import Cost, approximate_cost, exact_cost, fit_unit_costs
from weproxy.planner.curves import Curves
from weproxy.planner.facts import IndexFacts, IndexName

_ROUNDS = 5
_SHALLOW, _DEEP = 8, 100  # k
_FEW, _MANY = 1, 48  # queries
_SET_SHARES = (1 / 100, 1 / 10)
_MOST_SAMPLED = 400_000  # rows that those are shares of
_MOST_COMPARISONS = 20_000_000  # of one trial, so that a large space is not timed for longer

_Trial = tuple[Cost, Callable[[Floats], object]]


def exact_costs(whole: ExactIndex) -> Cost:
    def trials() -> Iterator[_Trial]:
        for exact in [*map(whole.subset, _sets(whole)), whole]:
            for queries in (_FEW, max(min(_MANY, _MOST_COMPARISONS // len(exact)), 8)):
                for k in (_SHALLOW, _DEEP):
                    yield exact_cost(queries, len(exact), k), partial(exact.search, k=k, threads=SearchThreads())

    return _fitted(list(trials()), whole)


def facts_of(name: IndexName, index: ApproximateIndex, curves: Curves, exact: ExactIndex) -> IndexFacts:
    costs = _approximate_costs(index, exact)
    return IndexFacts(name, curves, costs, index.share_per_probe, index.BATCHING, index.is_exact)


def _approximate_costs(whole_index: ApproximateIndex, whole: ExactIndex) -> Cost:
    most = whole_index.most_probes
    sets = _sets(whole) if most == 1 else []

    def trials() -> Iterator[_Trial]:
        for index, exact in [*((whole_index.subset(rows), whole.subset(rows)) for rows in sets), (whole_index, whole)]:
            for probes in {1, -(-most // 32), -(-most // 4)}:
                share = index.share_per_probe * probes
                many = max(min(_MANY * min(most, 4), int(_MOST_COMPARISONS / (len(exact) * share))), 8)
                for queries in (_FEW, many):
                    for verify in (_SHALLOW, 5 * _DEEP):
                        effort = Effort(probes, verify, index.BATCHING[-1])
                        cost = approximate_cost(queries, len(exact), share, probes, verify, effort.is_batched)
                        yield cost, partial(index.search, exact, k=_SHALLOW, effort=effort, threads=SearchThreads())

    return _fitted(list(trials()), whole)


def _sets(whole: ExactIndex) -> list[Rows]:
    sizes = (int(share * min(len(whole), _MOST_SAMPLED)) + 1 for share in _SET_SHARES)
    return [np.sort(np.random.default_rng(0).choice(len(whole), size, replace=False)) for size in sizes]


def _fitted(trials: list[_Trial], whole: ExactIndex) -> Cost:
    """The trials take turns, so that a busy spell slows them all. Time spent waiting for a core does not count."""
    random, seconds = np.random.default_rng(0), np.empty((_ROUNDS, len(trials)))
    for turn, (number, (cost, search)) in ((a, b) for a in range(_ROUNDS) for b in enumerate(trials)):
        for _ in range(3 if cost.queries == _FEW else 1):  # the last finds the caches as a stream of searches would
            queries = whole.vectors(random.integers(len(whole), size=int(cost.queries)))
            started = time.thread_time()
            search(queries)
            seconds[turn, number] = time.thread_time() - started
    return fit_unit_costs(list(zip((cost for cost, _ in trials), np.median(seconds, axis=0), strict=True)))
