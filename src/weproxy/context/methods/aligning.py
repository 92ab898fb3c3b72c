"""Learn the map from one space to another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weproxy.context.methods.geometry import powers, unit
from weproxy.index.arrays import slices
from weproxy.kernels.jit import Floats, Rows

FEWEST_PAIRS = 50

_MOST_HELD_OUT = 2000
_SCORES_AT_ONCE = 1 << 25


@dataclass(frozen=True)
class Translation:
    weights: Floats  # (the target's width, the source's)
    shift: Floats

    def __call__(self, units: Floats) -> Floats:
        return np.asarray(units @ self.weights.T + self.shift)


@dataclass(frozen=True)
class Alignment:
    translation: Translation
    held_out: int
    at_1: float
    at_5: float


def align(sources: Floats, answers: Rows, targets: Floats) -> Alignment:
    """sources[i] should come to lie at targets[answers[i]].

    One held-out part picks the method and another measures it. The map is then learnt from all pairs.
    """
    order = np.random.default_rng(0).permutation(len(sources))
    tested, tried, learnt = np.split(order, [size := min(len(order) // 10, _MOST_HELD_OUT), 2 * size])
    options = [*fits(sources[learnt], targets[answers[learnt]])]
    choice = int(np.argmax([np.mean(1 / (1 + ranks(fit(sources[tried]), answers[tried], targets))) for fit in options]))
    found = ranks(options[choice](sources[tested]), answers[tested], targets)
    translation = [*fits(sources, targets[answers])][choice]
    return Alignment(translation, size, float(np.mean(found < 1)), float(np.mean(found < 5)))


def fits(sources: Floats, targets: Floats) -> Iterator[Translation]:
    """A rotation, and then rotations between the whitened spaces that weigh each axis by how well the two agree on it.

    Full weights amount to least squares, which crowds its results around the mean. So each is scaled back up.
    """
    source_mean, target_mean = sources.mean(axis=0), targets.mean(axis=0)
    x, y, count = sources - source_mean, targets - target_mean, len(sources)

    def finished(matrix: Floats) -> Translation:
        matrix = matrix * (float(np.linalg.norm(y)) / max(float(np.linalg.norm(x @ matrix)), 1e-12))
        return Translation(np.ascontiguousarray(matrix.T), target_mean - source_mean @ matrix)

    left, _, right = np.linalg.svd(cross := x.T @ y / count, full_matrices=False)
    yield finished(left @ right)
    shrinkage = max(x.shape[1], y.shape[1]) / (max(x.shape[1], y.shape[1]) + count)
    (whiten_x,), (whiten_y, colour_y) = (
        powers(x.T @ x / count, shrinkage, -0.5),
        powers(y.T @ y / count, shrinkage, -0.5, 0.5),
    )
    left, agreement, right = np.linalg.svd(whiten_x @ cross @ whiten_y, full_matrices=False)
    for exponent in (0, 0.5, 1):
        yield finished(whiten_x @ (left * agreement**exponent) @ right @ colour_y)


def ranks(guesses: Floats, answers: Rows, targets: Floats) -> Rows:
    """How many targets are nearer to each guess than its answer."""
    found = []
    for some in slices(len(guesses), max(_SCORES_AT_ONCE // len(targets), 1)):
        scores = unit(guesses[some]) @ targets.T
        found.append(np.count_nonzero(scores > np.take_along_axis(scores, answers[some, None], 1), axis=1))
    return np.concatenate(found)
