"""How well vectors hang together, and how well they agree with groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from weproxy.context.lexicons import grouping_of
from weproxy.context.methods.geometry import Grouping, top, unit
from weproxy.kernels.jit import Floats, Rows

FEWEST_VALUES = 8

_SHUFFLES = 50
_CLEAR_SCORE = 4  # standard deviations above the shuffles
_PAIRS = 20_000
_MOST_CONTRADICTIONS = 5
_SMALLEST_TELLING_GROUP, _MOST_GROUPS_COMPARED = 4, 200


@dataclass(frozen=True)
class Coherence:
    within: float  # the mean similarity of two values
    with_other_words: float
    separation: float  # how often two values are nearer than a value and a common word


@dataclass(frozen=True)
class Agreement:
    within_groups: float  # the mean similarity of a value to the others of its group
    shuffled: float
    score: float  # in standard deviations of the shuffles
    separation: float  # how often a value is nearer to one of its group than to any other

    @property
    def is_clear(self) -> bool:
        return self.score >= _CLEAR_SCORE


@dataclass(frozen=True)
class Contradiction:
    value: str
    has: str
    nearer: str


@dataclass(frozen=True)
class RelationReport:
    name: str
    groups: int
    within_groups: float
    shuffled: float
    score: float
    separation: float
    agrees: bool
    contradictions: Sequence[Contradiction]


def coherence(units: Floats, common: Floats) -> Coherence:
    random = np.random.default_rng(0)
    first = random.integers(len(units), size=_PAIRS)
    second = (first + random.integers(1, len(units), _PAIRS)) % len(units)
    within = np.einsum("ij,ij->i", units[first], units[second])
    outside = np.einsum("ij,ij->i", units[first], common[random.integers(len(common), size=_PAIRS)])
    return Coherence(float(within.mean()), float(outside.mean()), float(np.mean(within > outside)))


def relation_reports(
    values: Sequence[str], units: Floats, relations: Mapping[str, Sequence[Sequence[str]]]
) -> list[RelationReport]:
    """For the relations in which enough of the values share a group."""
    reports, rows = [], {value: row for row, value in enumerate(values) if units[row].any()}
    for name, pairs in relations.items():
        grouping, labels = grouping_of(pairs, rows)
        if found := agreement(units, grouping):
            odd = contradictions(units, grouping, _MOST_CONTRADICTIONS) if found.is_clear else []
            shown = [Contradiction(values[row], labels[own], labels[nearer]) for row, own, nearer in odd]
            reports.append(
                RelationReport(name, len(labels), **vars(found), agrees=found.is_clear, contradictions=shown)
            )
    return reports


def agreement(units: Floats, grouping: Grouping) -> Agreement | None:
    """None if too few values share a group. A shuffle hands the vectors to other values, and keeps the groups."""
    is_shared = grouping.sizes > 1
    if is_shared.sum() < 2 or (shared := grouping.sizes[is_shared].sum()) < FEWEST_VALUES:
        return None
    order = np.argsort(grouping.groups, kind="stable")
    starts, members = np.cumsum(grouping.sizes) - grouping.sizes, grouping.members[order]
    involved, places = np.unique(members, return_inverse=True)

    def within_groups(rows: Rows) -> float:
        squares = np.square(np.add.reduceat(units[rows[places]], starts)).sum(axis=1)
        return float(((squares - grouping.sizes)[is_shared] / (grouping.sizes[is_shared] - 1)).sum() / shared)

    random = np.random.default_rng(0)
    found, shuffled = within_groups(involved), [within_groups(random.permutation(involved)) for _ in range(_SHUFFLES)]
    score = (found - np.mean(shuffled)) / max(np.std(shuffled), 1e-6)
    picked = random.choice(np.flatnonzero(is_shared[groups := grouping.groups[order]]), _PAIRS)
    sizes, first = grouping.sizes[groups[picked]], starts[groups[picked]]
    peers = first + (picked - first + random.integers(1, sizes)) % sizes
    anyone = random.choice(involved, _PAIRS)
    gains = np.einsum("ij,ij->i", units[members[picked]], units[members[peers]] - units[anyone])
    return Agreement(found, float(np.mean(shuffled)), float(score), float(np.mean(gains > 0)))


def contradictions(units: Floats, grouping: Grouping, most: int) -> list[tuple[int, int, int]]:
    """(member, its group, a nearer group that it is not in), the clearest first.

    A member does not count toward the mean of its own group.
    """
    centred = unit(units - units.mean(axis=0))
    sums, large = grouping.sums(centred), top(grouping.sizes.astype(float), _MOST_GROUPS_COMPARED)
    large = large[grouping.sizes[large] >= _SMALLEST_TELLING_GROUP]
    if len(large) < 2:
        return []
    to_groups, columns = centred @ unit(sums[large]).T, {int(group): column for column, group in enumerate(large)}
    own: dict[int, tuple[float, int]] = {}
    for member, group in zip(grouping.members.tolist(), grouping.groups.tolist(), strict=True):
        if group in columns:
            to_groups[member, columns[group]] = -1
            fit = float(centred[member] @ unit(sums[group] - centred[member]))
            own[member] = max(own.get(member, (-1, group)), (fit, group))
    margins = {member: to_groups[member].max() - fit for member, (fit, _) in own.items()}
    clearest = sorted((member for member in own if margins[member] > 0.1), key=lambda member: -margins[member])[:most]
    return [(member, own[member][1], int(large[to_groups[member].argmax()])) for member in clearest]
