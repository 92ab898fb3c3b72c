"""What the methods share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Floats, Rows

_COMMON_WORDS = 20_000


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """A space's words, the commonest first."""

    words: Sequence[str]
    units: Floats

    @cached_property
    def ranks(self) -> Mapping[str, int]:
        return {word: rank for rank, word in enumerate(self.words)}

    @property
    def common(self) -> Floats:
        return self.units[:_COMMON_WORDS]

    @cached_property
    def mean(self) -> Floats:
        """What common words share, and what therefore says nothing of any."""
        return np.asarray(self.common.mean(axis=0))


@dataclass(frozen=True)
class Grouping:
    """members[i] is in groups[i]. Each pair comes once, and the groups are numbered from 0 without a gap."""

    members: Rows
    groups: Rows

    @cached_property
    def sizes(self) -> Rows:
        return np.bincount(self.groups)

    def sums(self, vectors: Floats) -> Floats:
        """For each group, the sum of its members' vectors."""
        return sums_by(self.groups, vectors, self.members, len(self.sizes))

    def spread(self, by_group: Floats, count: int) -> Floats:
        """For each of `count` members, the mean of `by_group` over its groups. Zero if it has none."""
        times = np.maximum(np.bincount(self.members, minlength=count), 1).astype(np.float32)
        return sums_by(self.members, by_group, self.groups, count) / times[:, None]


def sums_by(keys: Rows, vectors: Floats, rows: Rows, count: int) -> Floats:
    """Row k is the sum of vectors[rows[i]] over all i with keys[i] = k."""
    columns = [np.bincount(keys, column[rows], count) for column in np.ascontiguousarray(vectors.T)]
    return np.array(columns, np.float32).T.copy()


def unit(vectors: NDArray[np.floating[Any]]) -> Floats:
    """Scale to length 1 along the last axis. Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(lengths > 0, lengths, 1), np.float32)


def top(scores: NDArray[np.floating[Any]], count: int) -> Rows:
    """The positions of the `count` highest scores, best first."""
    best = np.argpartition(scores, -min(count, len(scores)))[-count:]
    return best[np.argsort(-scores[best], kind="stable")]


def powers(covariance: NDArray[np.floating[Any]], shrinkage: float, *exponents: float) -> list[Floats]:
    """Powers of a covariance matrix, which is first blended with a sphere of the same size."""
    variances, axes = np.linalg.eigh(covariance.astype(np.float64))
    variances = (1 - shrinkage) * np.maximum(variances, 0) + shrinkage * max(variances.mean(), 1e-12)
    return [((axes * variances**exponent) @ axes.T).astype(np.float32) for exponent in exponents]
