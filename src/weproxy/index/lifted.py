"""IVFADC for the distances in which the vectors' lengths count.

One more axis puts the rows on a sphere, where the angle ranks them as the distance does. For the inner product, that
axis fills each row up to the length of the longest (Bachrach et al., RecSys 2014). For L2 it is the same for rows and
queries, and so long that their part of the sphere is nearly flat. Candidates are scored by the distance itself.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from weproxy.index.approximate import Effort, Parameters
from weproxy.index.arrays import Arrays, Vectors, steps
from weproxy.index.best import Best
from weproxy.index.building import Track
from weproxy.index.exact import NO_MASK
from weproxy.index.quantized import IvfadcIndex
from weproxy.kernels.jit import Floats
from weproxy.kernels.rows import Mask
from weproxy.kernels.scores import normalize

_FLATNESS = 4  # the sphere's radius, in typical distances from the centre
_SAMPLE = 1000


class ProductIndex(IvfadcIndex):
    """The model also has a `radius`. It takes its rows at their own lengths."""

    scores_by_metric = True

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        return super().parameters(rows, width + 1, given)

    @classmethod
    def train(cls, sample: Vectors, parameters: Parameters, track: Track) -> Arrays:
        lift = cls._lift_for(sample)
        model = {**super().train(_OnSphere(sample, lift), parameters, track), **lift}
        if "centre" not in lift:
            del model["gaps"]  # they are those of rows, and the inner product lifts its queries otherwise
        return model

    @classmethod
    def encode(cls, model: Arrays, vectors: Vectors, track: Track) -> Self:
        return super().encode(model, _OnSphere(vectors, model), track)

    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        return super().candidates(_lifted(queries, self.model, are_queries=True), count, effort, masked)

    @staticmethod
    def _lift_for(sample: Vectors) -> Arrays:
        longest = max(normalize(sample[some])[1].max() for some in steps(len(sample), sample[:1].size))
        return {"radius": np.array([longest])}


class L2Index(ProductIndex):
    """The model also has a `centre`."""

    @staticmethod
    def _lift_for(sample: Vectors) -> Arrays:
        """By medians, which a few very long vectors do not move."""
        centre = np.median(some := sample[:_SAMPLE], axis=0)
        spread = np.median(np.linalg.norm(some - centre, axis=1), keepdims=True)
        return {"centre": centre, "radius": np.maximum(_FLATNESS * spread, np.float32(1e-12))}


@dataclass(frozen=True)
class _OnSphere:
    vectors: Vectors
    lift: Arrays

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, rows: slice) -> Floats:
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
