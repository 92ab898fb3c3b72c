"""Learn the direction of a property from examples of its two ends.

As in Densifier, it should set the ends apart and keep each together. A few examples say little of what keeps an end
together, so each brings its nearest words along, as far as they are on its side.
"""

from dataclasses import dataclass

import numpy as np

from weproxy.context.methods.geometry import powers, top
from weproxy.kernels.jit import Floats

FEWEST_EXAMPLES = 2

_NEIGHBOURS, _SHRINKAGE, _FOLDS = 10, 0.9, 5


@dataclass(frozen=True)
class Axis:
    """The examples of the ends score 1 and -1 on average."""

    weights: Floats
    shift: float

    def __call__(self, units: Floats) -> Floats:
        return np.asarray(units @ self.weights + self.shift)


def learn_axis(high: Floats, low: Floats, common: Floats) -> tuple[Axis, float]:
    """Also returns the share of the examples that fall on their own side when they are held out."""
    right: list[bool] = []
    for fold in range(_FOLDS):
        held_high, held_low = (np.arange(len(end)) % _FOLDS == fold for end in (high, low))
        axis = _fit(high[~held_high], low[~held_low], common)
        right += *(axis(high[held_high]) > 0), *(axis(low[held_low]) < 0)
    return _fit(high, low, common), float(np.mean(right))


def _fit(high: Floats, low: Floats, common: Floats) -> Axis:
    sides = _scaled(high.mean(axis=0) - low.mean(axis=0), high, low)(common) > 0
    upper, lower = _with_neighbours(high, common[sides]), _with_neighbours(low, common[~sides])
    deviations = np.concatenate([end - end.mean(axis=0) for end in (upper, lower)])
    (precision,) = powers(deviations.T @ deviations, _SHRINKAGE, -1)
    return _scaled(precision @ (upper.mean(axis=0) - lower.mean(axis=0)), high, low)


def _with_neighbours(examples: Floats, words: Floats) -> Floats:
    nearest = [words[top(scores, _NEIGHBOURS)] for scores in examples @ words.T] if len(words) else []
    return np.concatenate([examples, *nearest])


def _scaled(direction: Floats, high: Floats, low: Floats) -> Axis:
    upper, lower = (float(end.mean(axis=0) @ direction) for end in (high, low))
    gap = upper - lower or 1
    return Axis(direction * (2 / gap), -(upper + lower) / gap)
