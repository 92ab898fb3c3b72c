"""Measure an index's recall against its settings, with words that its training has not seen.

Recall depends on what is asked: common and rare words differ, a blend of words is harder than either, and a set on
one topic is harder than a scattered one. Each curve is the worst of the kinds that it stands for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from weproxy.index.approximate import ApproximateIndex, Effort, Track
from weproxy.index.arrays import slices
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Doubles, Floats, Rows
from weproxy.kernels.scores import normalize
from weproxy.kernels.shortlists import ranks_among
from weproxy.planner.curves import Curves
from weproxy.planner.rules import LARGE_SHARE

_KS = (1, 2, 5, 10, 20, 50, 100)
_FILTERED_KS = (*_KS, 250)  # a filter that keeps a tenth needs ten times the rows
_VERIFY = (0, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048)
_SET_SHARES = (LARGE_SHARE, 1 / 32)
_FEWEST_MEMBERS = 2000  # no index beats the exact scan of fewer
_QUERIES = 1000  # of each kind
_QUERIES_PER_TASK = 125
_COMMON_SHARE = 0.05  # files list their commonest words first
_PHRASE = 8  # words
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Split:
    """A space's rows, in random order."""

    training: Rows
    any_words: Rows
    common_words: Rows

    @classmethod
    def of(cls, rows: int) -> Self:
        random, count = np.random.default_rng(0), min(_QUERIES, rows // 8)
        common = random.permutation(max(int(rows * _COMMON_SHARE), 2 * count))[:count]
        order = random.permutation(rows)
        others = order[count:]
        return cls(others[~np.isin(others, common)], order[:count], common)


@dataclass(frozen=True)
class _Queries:
    targets: Floats
    own_rows: Rows  # (queries, any): those that went into each, and may not answer it


def calibrate(
    index: ApproximateIndex,
    exact: ExactIndex,
    split: Split,
    threads: SearchThreads,
    track: Track,
    lengths: Floats | None = None,
    for_words: bool = True,
) -> Curves:
    """The `lengths` are for a metric in which they count. An index that is not `for_words` gets no phrases or sets."""
    probes = sorted({min(2**power, index.most_probes) for power in range(index.most_probes.bit_length() + 1)})
    words, blends = _queries(exact.coded.units, lengths, split)
    ks = _KS if for_words else _FILTERED_KS
    if not for_words:
        words, blends = words[:1], blends[:2]
    trials: list[tuple[str | float, Rows | None, _Queries]] = [("words", None, some) for some in words]
    trials += [("blends", None, some) for some in blends]
    for share in (_SET_SHARES if index.most_probes == 1 else (LARGE_SHARE,)) * for_words:
        trials += [(share, rows, some) for rows in _sets(exact, split, share) for some in (words[0], blends[0])]
    tables: dict[str | float, Doubles] = {}
    for name, members, queries in track(trials, "Measuring recall"):
        if members is None:
            recalls = _recalls(index, exact, queries, ks, probes, threads)
        else:
            places = np.full(len(exact), -1)
            places[members] = np.arange(len(members))
            within = _Queries(queries.targets, places[queries.own_rows])
            recalls = _recalls(index.subset(members), exact.subset(members), within, ks, probes, threads)
        tables[name] = np.minimum(tables.get(name, recalls), recalls)
    sets = {share: tables[share] for share in _SET_SHARES if share in tables}
    return Curves(ks, probes, _VERIFY, tables["words"], tables["blends"], sets)


def _queries(units: Floats, lengths: Floats | None, split: Split) -> tuple[list[_Queries], list[_Queries]]:
    def blend(rows: Rows, *signs: int) -> _Queries:
        parts = np.stack([np.roll(rows, place) for place in range(len(signs))], axis=1)
        weights = np.array(signs, np.float32) / sum(signs) * (1 if lengths is None else lengths[parts])
        targets = (units[parts] * weights[..., None]).sum(axis=1)
        return _Queries(normalize(targets)[0] if lengths is None else targets, parts)

    words = [blend(split.any_words, 1), blend(split.common_words, 1)]
    return words, [
        blend(split.any_words, 1, 1, -1),
        blend(split.any_words, 1, 1),
        blend(split.common_words, *[1] * _PHRASE),
    ]


def _sets(exact: ExactIndex, split: Split, share: float) -> Iterator[Rows]:
    """One of scattered words, and one of those nearest to a single word."""
    if (size := int(share * len(exact))) >= _FEWEST_MEMBERS:
        units = exact.coded.units
        yield np.sort(np.random.default_rng(1).permutation(len(units))[:size])
        yield np.sort(np.argpartition(-(units @ units[split.training[0]]), size)[:size])


def _recalls(
    index: ApproximateIndex,
    exact: ExactIndex,
    queries: _Queries,
    ks: Sequence[int],
    probes: list[int],
    threads: SearchThreads,
) -> Doubles:
    """(ks, probes, verify). One search with the most candidates tells how each smaller number would fare."""
    count, most_own = queries.own_rows.shape
    best = exact.search(queries.targets, ks[-1] + most_own, threads).rows
    is_own = (best[:, :, None] == queries.own_rows[:, None, :]).any(axis=2)
    truth = np.take_along_axis(best, np.argsort(is_own, axis=1, kind="stable")[:, : ks[-1]], axis=1)
    beyond_k = 1 + np.count_nonzero(queries.own_rows >= 0, axis=1)  # a search fetches at least so many more
    ranks = np.empty((len(probes), count, ks[-1]), np.int64)

    def rank(step: int, some: slice) -> None:
        found = index.candidates(queries.targets[some], _VERIFY[-1], Effort(probes[step]))
        ranks[step, some] = ranks_among(found.scores, found.rows, truth[some])

    threads.run(partial(rank, step, some) for step in range(len(probes)) for some in slices(count, _QUERIES_PER_TASK))
    recalls = np.empty((len(ks), len(probes), len(_VERIFY)))
    for (row, k), (column, verify) in ((a, b) for a in enumerate(ks) for b in enumerate(_VERIFY)):
        shares = (ranks[:, :, :k] < np.maximum(verify, k + beyond_k)[:, None]).mean(axis=2)
        error = np.sqrt((shares.var(axis=1) + 1 / count) / count)  # even a run without a miss proves no recall of 1
        recalls[row, :, column] = shares.mean(axis=1) - _STANDARD_ERRORS * error
    return np.maximum(recalls, 0).round(4)
