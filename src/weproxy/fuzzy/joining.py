"""Joining two lists of names, and finding the duplicates in one. `kernels/similarity.py` has the measure."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weproxy.fuzzy.corpus import corpus_of
from weproxy.fuzzy.searching import Search
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.matching import Matches


class Names(NamedTuple):
    texts: Sequence[str]  # distinct, in byte order
    units: Floats  # (n, d) unit vectors of their meaning; a zero row where a text has none, and d may be 1 if none has


class Pairs(NamedTuple):
    """Ordered by left, then right."""

    left: Rows
    right: Rows
    similarities: Floats


def fuzzy_join(
    queries: Names,
    targets: Names,
    threads: SearchThreads,
    *,
    one_to_one: bool = False,
    min_similarity: float | None = None,
) -> Pairs:
    """Each query's most similar target. A query with no match is left out, and ties go to the first target.

    `one_to_one` gives what taking all pairs in order would, the most similar first, if neither side is taken yet.
    """
    floor, count, first = _floor(min_similarity), len(queries.texts), len(targets.texts)
    if not count or not first or floor > 1:
        return _no_pairs()
    # The queries are numbered after the targets.
    corpus = corpus_of([targets.texts, queries.texts], [targets.units, queries.units], threads)
    matches, held = _no_matches(first + count), _no_matches(first)
    matches.partners[first:], matches.scores[first:] = _equals(queries.texts, targets.texts), 1
    names = first + np.flatnonzero(matches.partners[first:] < 0)
    search = Search(corpus, len(names), first, floor, threads)
    if one_to_one:
        _hold_best(matches, held)
    search.match(names, held, matches, claims=False)
    if one_to_one:
        _hold_best(matches, held)
        # Deferred acceptance: a loser takes its best target that no better query holds, and may displace another.
        while len(losers := _losers(matches, held)):
            search.match(losers, held, matches, claims=True)
    names = np.flatnonzero(matches.partners >= 0)
    return Pairs(names - first, matches.partners[names], matches.scores[names])


def duplicates(names: Names, min_similarity: float, most_pairs: int, threads: SearchThreads) -> Pairs | None:
    """Each pair that is so similar, with left < right. None if there are more than `most_pairs`."""
    floor, count = _floor(min_similarity), len(names.texts)
    if count < 2 or floor >= 1:
        return _no_pairs()
    corpus = corpus_of([names.texts], [names.units], threads)
    if (found := Search(corpus, count, count, floor, threads).pairs(most_pairs)) is None:
        return None
    (left, right), scores = found
    order = np.argsort(left * count + right)
    return Pairs(left[order], right[order], scores[order])


def _floor(min_similarity: float | None) -> float:
    return max(0.0, float(min_similarity or 0))


def _equals(queries: Sequence[str], targets: Sequence[str]) -> Rows:
    """For each query, the same text among the targets, or -1."""
    numbers, equals = {text: i for i, text in enumerate(queries)}, np.full(len(queries), -1)
    for row, text in enumerate(targets):
        if text in numbers:
            equals[numbers[text]] = row
    return equals


def _hold_best(matches: Matches, held: Matches) -> None:
    """Give each target to the best of the queries that match it."""
    names = _best_first(np.flatnonzero(matches.partners >= 0), matches)
    rows, firsts = np.unique(matches.partners[names], return_index=True)
    held.partners[rows], held.scores[rows] = names[firsts], matches.scores[names[firsts]]


def _losers(matches: Matches, held: Matches) -> Rows:
    """The queries whose target another holds. The best come first, so that few are displaced again."""
    names = np.flatnonzero(matches.partners >= 0)
    return _best_first(names[held.partners[matches.partners[names]] != names], matches)


def _best_first(names: Rows, matches: Matches) -> Rows:
    return names[np.argsort(-matches.scores[names], kind="stable")]


def _no_matches(count: int) -> Matches:
    return Matches(np.full(count, -1), np.full(count, -1, np.float32))


def _no_pairs() -> Pairs:
    return Pairs(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float32))
