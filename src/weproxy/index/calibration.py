"""Train an index, and measure its recall against its settings, mostly with words that its training has not seen.

Recall depends on what is asked: common and rare words differ, a blend of words is harder than either, and a set on
one topic is harder than a scattered one. Each curve is the worst of the kinds that it stands for.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np

from weproxy.index.approximate import ApproximateIndex, Effort, Parameters
from weproxy.index.arrays import Arrays, scratch, slices, steps
from weproxy.index.building import Track
from weproxy.index.keyed import KeyedIndex, Part
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Doubles, Floats, Rows
from weproxy.kernels.rows import COSINE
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
_MANY_ROWS = 2_000_000  # from here on half as many are asked, as each takes an exact search
_MOST_PROBED = 1_500_000  # rows, by an index that the proxy builds for itself; more would take long to calibrate
_QUERIES_PER_TASK = 125
_COMMON_SHARE = 0.05  # files list their commonest words first
_NOTABLE_SHARE = 0.1
_PHRASE = 8  # words
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Split:
    """Some of a space's rows, in random order."""

    training: Rows
    any_words: Rows
    common_words: Rows

    @classmethod
    def of(cls, rows: KeyedIndex, learnt: int) -> Self:
        """At most so many are `learnt` from."""
        random, count = np.random.default_rng(0), _held_out(rows.size)
        common = random.choice(max(int(rows.size * _COMMON_SHARE), 2 * count), count, replace=False)
        order = rows.sample(learnt + 2 * count, random)
        others = order[count:]
        return cls(others[~np.isin(others, common)][:learnt], order[:count], common)


@dataclass(frozen=True)
class _Queries:
    targets: Floats
    own_rows: Rows  # (queries, any): those that went into each, and may not answer it


def parameters_for(kind: type[ApproximateIndex], rows: KeyedIndex, options: Parameters) -> Parameters:
    """ValueError if the options cannot work."""
    return kind.parameters(rows.size - 2 * _held_out(rows.size), rows.parts[0].exact.width, options)


def train(kind: type[ApproximateIndex], rows: KeyedIndex, parameters: Parameters, track: Track) -> tuple[Arrays, Split]:
    split, width = Split.of(rows, kind.sample_size(parameters)), rows.parts[0].exact.width
    sample = scratch((len(split.training), width), np.float32)
    for some in steps(*sample.shape):
        sample[some] = rows.vectors(split.training[some])
    return kind.train(sample, parameters, track), split


def calibrate(
    indexes: Sequence[ApproximateIndex | None],
    rows: KeyedIndex,
    split: Split,
    threads: SearchThreads,
    track: Track,
    for_words: bool = True,
) -> Curves:
    """Each part has its index, or is searched exactly. Only one `for_words` gets phrases and sets, and has one part."""
    index, exact = next(filter(None, indexes)), rows.parts[0].exact
    probes = sorted({min(2**power, index.most_probes) for power in range(index.most_probes.bit_length() + 1)})
    if not for_words:
        probes = [count for count in probes if count == 1 or count * index.share_per_probe * rows.size < _MOST_PROBED]
    words, blends = _queries(rows, split)
    ks = _KS if for_words else _FILTERED_KS
    if not for_words:
        words, blends = words[:1], blends[:2]
    if index.most_probes > 1 and len(split.training) > _NOTABLE_SHARE * rows.size:
        own = split.training[: len(split.any_words), None]  # each is near its centroid, and so probes fewer lists
        words.append(_Queries(rows.vectors(own[:, 0]), own))
    trials: list[tuple[str | float, Rows | None, _Queries]] = [("words", None, some) for some in words]
    trials += [("blends", None, some) for some in blends]
    for share in (_SET_SHARES if index.most_probes == 1 else (LARGE_SHARE,)) * for_words:
        trials += [(share, members, some) for members in _sets(rows, split, share) for some in (words[0], blends[0])]
    tables: dict[str | float, Doubles] = {}
    for name, members, queries in track(trials, "Measuring recall"):
        if members is None:
            recalls = _recalls(indexes, rows, queries, ks, probes, threads)
        else:
            places = np.minimum(members.searchsorted(queries.own_rows), len(members) - 1)
            within = _Queries(queries.targets, np.where(members[places] == queries.own_rows, places, -1))
            part = KeyedIndex([Part(exact.subset(members, scratch))])
            recalls = _recalls([index.subset(members, scratch)], part, within, ks, probes, threads)
        tables[name] = np.minimum(tables.get(name, recalls), recalls)
    sets = {share: tables[share] for share in _SET_SHARES if share in tables}
    return Curves(ks, probes, _VERIFY, tables["words"], tables["blends"], sets)


def _held_out(rows: int) -> int:
    return min(_QUERIES if rows < _MANY_ROWS else _QUERIES // 2, rows // 8)


def _queries(index: KeyedIndex, split: Split) -> tuple[list[_Queries], list[_Queries]]:
    def blend(rows: Rows, *signs: int) -> _Queries:
        parts = np.stack([np.roll(rows, place) for place in range(len(signs))], axis=1)
        targets = np.zeros((len(rows), index.parts[0].exact.width), np.float32)
        for sign, some in zip(signs, parts.T, strict=True):
            targets += np.float32(sign / sum(signs)) * index.vectors(some)
        return _Queries(normalize(targets)[0] if index.parts[0].exact.coded.metric == COSINE else targets, parts)

    words = [blend(split.any_words, 1), blend(split.common_words, 1)]
    return words, [
        blend(split.any_words, 1, 1, -1),
        blend(split.any_words, 1, 1),
        blend(split.common_words, *[1] * _PHRASE),
    ]


def _sets(rows: KeyedIndex, split: Split, share: float) -> Iterator[Rows]:
    """One of scattered words, and one of those nearest to a single word."""
    if (size := int(share * rows.size)) >= _FEWEST_MEMBERS:
        units = rows.parts[0].exact.coded.units
        yield np.sort(rows.sample(size, np.random.default_rng(1)))
        yield np.sort(np.argpartition(-(units @ units[split.training[0]]), size)[:size])


def _recalls(
    indexes: Sequence[ApproximateIndex | None],
    rows: KeyedIndex,
    queries: _Queries,
    ks: Sequence[int],
    probes: list[int],
    threads: SearchThreads,
) -> Doubles:
    """(ks, probes, verify). One search with the most candidates tells how each smaller number would fare."""
    count, most_own = queries.own_rows.shape
    best = rows.search(queries.targets, ks[-1] + most_own, threads).rows
    is_own = (best[:, :, None] == queries.own_rows[:, None, :]).any(axis=2)
    truth = np.take_along_axis(best, np.argsort(is_own, axis=1, kind="stable")[:, : ks[-1]], axis=1)
    beyond_k = 1 + np.count_nonzero(queries.own_rows >= 0, axis=1)  # a search fetches at least so many more
    ranks = np.zeros((len(probes), count, ks[-1]), np.int32)

    def rank(step: int, some: slice) -> None:
        for index, (exact, *_), first in zip(indexes, rows.parts, rows.firsts, strict=True):
            if index:
                found = index.candidates_among(exact, queries.targets[some], _VERIFY[-1], Effort(probes[step]))
                wanted = np.where(truth[some] < first + len(exact), truth[some] - first, -1)
                ranks[step, some] += ranks_among(found.scores, found.rows, wanted)

    threads.run(partial(rank, step, some) for step in range(len(probes)) for some in slices(count, _QUERIES_PER_TASK))
    recalls = np.empty((len(ks), len(probes), len(_VERIFY)))
    for (row, k), (column, verify) in ((a, b) for a in enumerate(ks) for b in enumerate(_VERIFY)):
        shares = (ranks[:, :, :k] < np.maximum(verify, k + beyond_k)[:, None]).mean(axis=2)
        error = np.sqrt((shares.var(axis=1) + 1 / count) / count)  # even a run without a miss proves no recall of 1
        recalls[row, :, column] = shares.mean(axis=1) - _STANDARD_ERRORS * error
    return np.maximum(recalls, 0).round(4)
