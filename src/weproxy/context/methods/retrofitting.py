"""What related rows say of a value: a guess for one without a vector, and a pull for one that has."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weproxy.context.methods.geometry import Grouping, unit
from weproxy.kernels.jit import Floats

USUAL_STRENGTH = 0.4

_ROUNDS = 3
_PRIOR_MEMBERS = 2  # a group's mean counts as if it had so many more members at the column's mean


@dataclass(frozen=True)
class LabelledGrouping:
    grouping: Grouping
    labels: Floats  # for each group, the direction in which its own name differs from common words; or zero


def retrofit(units: Floats, relations: Sequence[LabelledGrouping], strength: float) -> Floats:
    """Each vector is its text's, plus a pull toward what sets its groups apart. Zero vectors stay zero.

    Plain averaging with related rows would draw all toward the column's mean, as that is where large groups lie.
    """
    is_known, current = units.any(axis=1, keepdims=True), units
    for _ in range(_ROUNDS):
        centred, pulls = (current - current.sum(axis=0) / max(is_known.sum(), 1)) * is_known, np.zeros_like(units)
        for relation in relations:
            grouping = relation.grouping
            peers = unit(grouping.sums(centred.astype(np.float32))) * (grouping.sizes > 1)[:, None]
            pulls += grouping.spread(unit(peers + relation.labels), len(units))
        current = unit((1 - strength) * units + strength * unit(pulls)) * is_known
    return np.asarray(current, np.float32)


def guesses(units: Floats, relations: Sequence[LabelledGrouping]) -> Floats:
    """Guess each value's vector from its groups alone. Zero vectors have no say, and a value in no group gets zero."""
    is_known = np.asarray(units.any(axis=1, keepdims=True), np.float32)
    mean, found = units.sum(axis=0) / max(is_known.sum(), 1), np.zeros_like(units)
    for relation in relations:
        grouping = relation.grouping
        sums, counts = grouping.sums(units), grouping.sums(is_known)
        peers = (sums + _PRIOR_MEMBERS * mean) / (counts + _PRIOR_MEMBERS) * (counts > 0)
        found += grouping.spread(np.asarray(peers + relation.labels / (counts + _PRIOR_MEMBERS)), len(units))
    return unit(found)
