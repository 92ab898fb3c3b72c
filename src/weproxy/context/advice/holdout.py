"""Judge vectors by attributes that did not go into them: how many of a value's nearest neighbours share its group?"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from weproxy.context.lexicons import grouping_of
from weproxy.context.methods.geometry import Grouping
from weproxy.kernels.jit import Floats

_FEWEST_JUDGED, _NEIGHBOURS, _FOLDS = 20, 10, 3
_CLEAR_ERRORS, _LEAST_GAIN = 3, 0.01
_RELATED_ERRORS = 4  # more than for a gain, as all pairs of attributes are tried
_COPY = 0.9  # of the way from chance to always, for one attribute to give another away
_TOO_COMMON = 0.9

Scores = Mapping[str, Floats]
"""For some attributes, each value's share of neighbours in its group. NaN if it has no group with others."""


@dataclass(frozen=True)
class Gain:
    before: float
    after: float
    error: float  # the standard error of the difference
    is_clear: bool
    values: int
    held_out: Sequence[str]  # attributes; none if values were held out

    @property
    def size(self) -> float:
        return self.after - self.before


def gain_of(before: Floats, after: Floats, held_out: Sequence[str] = ()) -> Gain:
    """From two scores for each value."""
    error = float(np.std(after - before, ddof=1) / np.sqrt(len(before)))
    is_clear = float((after - before).mean()) >= max(_CLEAR_ERRORS * error, _LEAST_GAIN)
    return Gain(float(before.mean()), float(after.mean()), error, is_clear, len(before), held_out)


def compare(before: Scores, after: Scores) -> Gain | None:
    """On the attributes that both were judged by."""
    if not (names := sorted(before.keys() & after.keys())):
        return None
    old, new = (np.array([scores[name] for name in names]) for scores in (before, after))
    is_judged = ~np.isnan(old).all(axis=0)
    return gain_of(np.nanmean(old[:, is_judged], axis=0), np.nanmean(new[:, is_judged], axis=0), names)


class Attributes:
    """The relations that put enough of some values into groups to judge by."""

    def __init__(self, values: Sequence[str], relations: Mapping[str, Sequence[Sequence[str]]]) -> None:
        rows = {value: row for row, value in enumerate(values)}
        self._shared: dict[str, NDArray[np.bool_]] = {}
        for name, pairs in relations.items():
            shared = _pairs_in_a_group(grouping_of(pairs, rows)[0], len(values))
            has_peers = shared.any(axis=1)
            if has_peers.sum() >= _FEWEST_JUDGED and shared[has_peers][:, has_peers].mean() < _TOO_COMMON:
                self._shared[name] = shared
        self.names = [*self._shared]
        self._copies = {name: {name} for name in self.names}
        for one, other in combinations(self.names, 2):
            if self._gives_away(one, other) or self._gives_away(other, one):
                family = self._copies[one] | self._copies[other]
                self._copies |= dict.fromkeys(family, family)

    def without(self, names: Collection[str]) -> list[str]:
        """Also without those that say the same, as a country's code and its name do."""
        return [name for name in self.names if self._copies[name].isdisjoint(names)]

    def folds(self, judges: Sequence[str]) -> Iterator[tuple[list[str], list[str]]]:
        """(held out, the rest), with each of `judges` held out once."""
        families = [*dict.fromkeys(min(self._copies[name]) for name in judges)]
        for fold in range(min(_FOLDS, len(families))):
            held = [name for name in judges if min(self._copies[name]) in families[fold::_FOLDS]]
            yield held, self.without(held)

    def telling(self, agreeing: Collection[str]) -> list[str]:
        """Those that agree with the vectors, or tell of another attribute. The rest would only add noise."""
        return [name for name in self.names if name in agreeing or self._tells_of_another(name)]

    def scores(self, units: Floats, names: Sequence[str] | None = None) -> dict[str, Floats]:
        """A value without a vector scores as by chance."""
        similarities, has_vector, found = units @ units.T, units.any(axis=1), {}
        np.fill_diagonal(similarities, -2)
        for name in self.names if names is None else names:
            is_judged = (shared := self._shared[name]).any(axis=1)
            found[name] = np.where(is_judged, shared.sum(axis=1) / (is_judged.sum() - 1), np.nan).astype(np.float32)
            if len(rows := np.flatnonzero(is_judged & has_vector)) >= _FEWEST_JUDGED:
                count = min(_NEIGHBOURS, len(rows) // 6)
                nearest = rows[np.argpartition(similarities[np.ix_(rows, rows)], -count)[:, -count:]]
                found[name][rows] = shared[rows[:, None], nearest].mean(axis=1)
        return found

    def _tells_of_another(self, name: str) -> bool:
        gains = (self._foretelling(name, other) for other in self.without([name]))
        return any(gain and gain.size > _RELATED_ERRORS * gain.error for gain in gains)

    def _gives_away(self, name: str, other: str) -> bool:
        gain = self._foretelling(name, other)
        return gain is not None and gain.size >= _COPY * (1 - gain.before)

    def _foretelling(self, name: str, other: str) -> Gain | None:
        """How often two values share `other`: by chance, and if they share `name`."""
        given, told = self._shared[name], self._shared[other]
        has_both = np.ix_(rows := np.flatnonzero(given.any(axis=1) & told.any(axis=1)), rows)
        given, told = given[has_both], told[has_both]
        if (has_peers := given.any(axis=1)).sum() < _FEWEST_JUDGED:
            return None
        given, told = given[has_peers], told[has_peers]
        return gain_of(told.sum(axis=1) / (len(rows) - 1), (given & told).sum(axis=1) / given.sum(axis=1))


def _pairs_in_a_group(grouping: Grouping, count: int) -> NDArray[np.bool_]:
    shared, order = np.zeros((count, count), np.bool_), np.argsort(grouping.groups)
    for members in np.split(grouping.members[order], np.cumsum(grouping.sizes)[:-1]):
        shared[np.ix_(members, members)] = True
    np.fill_diagonal(shared, False)
    return shared
