"""IVFADC for the distances in which the vectors' lengths count.

One more axis puts the rows on a sphere, where the angle ranks them as the distance does. For the inner product, that
axis fills each row up to the length of the longest (Bachrach et al., RecSys 2014). For L2 it is the same for rows and
queries, and so long that their part of the sphere is nearly flat. Candidates are scored by the distance itself.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from weproxy.index.approximate import Effort, Parameters, Track
from weproxy.index.arrays import Arrays
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex
from weproxy.index.quantized import IvfadcIndex
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.scores import normalize
from weproxy.kernels.shortlists import verify
from weproxy.metric import Metric

_FLATNESS = 4  # the sphere's radius, in typical distances from the centre
_SAMPLE = 10_000


class LiftedIndex(IvfadcIndex):
    """The model also has `radius`, and for L2 a `centre`. Its rows come as `Vectors`."""

    scores_by_metric = True

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        return super().parameters(rows, width + 1, given)

    @classmethod
    def train(cls, vectors: Any, usable: Rows, parameters: Parameters, track: Track) -> Arrays:
        lift: Arrays = {"radius": vectors.lengths.max(keepdims=True)}
        if vectors.metric is Metric.L2:
            centre = (sample := vectors[usable[:_SAMPLE]]).mean(axis=0)
            spread = np.linalg.norm(sample - centre, axis=1).mean(keepdims=True)
            lift = {"centre": centre, "radius": np.maximum(_FLATNESS * spread, np.float32(1e-12))}
        return {**super().train(_OnSphere(vectors, lift), usable, parameters, track), **lift}  # type: ignore[arg-type]

    @classmethod
    def encode(cls, model: Arrays, vectors: Any, track: Track) -> Self:
        return super().encode(model, _OnSphere(vectors, model), track)  # type: ignore[arg-type]

    def candidates(self, queries: Floats, count: int, effort: Effort) -> Best:
        return super().candidates(_lifted(queries, self.model, are_queries=True), count, effort)

    def _verified(self, exact: ExactIndex, queries: Floats, k: int, count: int, effort: Effort) -> Best:
        candidates = self.candidates(queries, count, effort).rows
        best = exact.rescored(Best(*verify(exact.coded.units, exact.coded.sources, queries, candidates, count)))
        return Best(best.scores[:, :k].copy(), best.rows[:, :k].copy())


@dataclass(frozen=True)
class Vectors:
    """Stands for the array of rows at their own lengths, without the memory that a copy takes."""

    units: Floats
    lengths: Floats
    metric: Metric

    def __len__(self) -> int:
        return len(self.units)

    def __getitem__(self, rows: Rows | slice) -> Floats:
        return self.units[rows] * self.lengths[rows][..., None]


@dataclass(frozen=True)
class _OnSphere:
    vectors: Vectors
    lift: Arrays

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: Rows | slice) -> Floats:
        return _lifted(self.vectors[rows], self.lift, are_queries=False)


def _lifted(vectors: Floats, lift: Arrays, are_queries: bool) -> Floats:
    lifted = np.zeros((len(vectors), vectors.shape[1] + 1), np.float32)
    if "centre" in lift:
        lifted[:, :-1], lifted[:, -1] = vectors - lift["centre"], lift["radius"]
    else:
        lifted[:, :-1] = vectors
        if not are_queries:
            lifted[:, -1] = np.sqrt(np.maximum(lift["radius"] ** 2 - np.einsum("ij,ij->i", vectors, vectors), 0))
    return normalize(lifted)[0]
