"""Answer `weproxy.nearest_rows`: the scores of a store's nearest values, and floors at which to cut them off."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isqrt

import numpy as np

from weproxy.index.arrays import slices
from weproxy.index.keyed import IndexScan, KeyedIndex
from weproxy.index.rounding import rounding
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.kernels.scores import normalize
from weproxy.operators.words.answers import Term
from weproxy.operators.words.planning import CallRecord, Run

NO_VECTOR = {"scores": None}

_SPARE, _MOST_UNSURE = 6, 200
_MIDDLE_STEP = 6  # times k
_PORTION = 256  # queries
_BELOW_ALL = -2.0


def depth_for(k: int, values: int, is_filtered: bool, unsure: int) -> int:
    """Under a filter, Postgres goes through at most so many rows, or else ranks about values * k / depth that pass."""
    deep = max(isqrt(values * k) // 3, 2 * _MIDDLE_STEP * k) if is_filtered else k
    return min(deep + _SPARE + min(unsure, _MOST_UNSURE), values + 1)


@dataclass(frozen=True)
class NearestValues:
    index: KeyedIndex
    k: int
    depth: int
    threads: SearchThreads
    scan: IndexScan | None

    def file(self, terms: Mapping[str, Term], branch: dict[str, object], record: CallRecord) -> None:
        """Put each query's answer into the branch of the hint. This may run off the event loop."""
        texts, started = [*terms], time.perf_counter()
        for some in slices(len(texts), _PORTION):
            branch |= zip(
                texts[some], self._answer(np.array([terms[text].vector for text in texts[some]])), strict=True
            )
        record.runs.append(Run(len(texts), self.scan.fallbacks if self.scan else 0, time.perf_counter() - started))

    def _answer(self, vectors: Floats) -> list[object]:
        rows = self.index.search(normalize(vectors)[0], self.depth, self.threads, self.scan).rows
        scores = self.index.cosines(vectors, rows).astype(np.float64).round(8)
        error = rounding(vectors.shape[1])
        return [
            self._entry(keys, own, error) for keys, own in zip(self.index.keys_of(rows), scores.tolist(), strict=True)
        ]

    def _entry(self, keys: Sequence[str | None], scores: list[float], error: float) -> object:
        listed = {key: score for key, score in zip(keys, scores, strict=True) if key is not None}
        ranked = sorted(listed.values(), reverse=True)
        cuts = [place for place in range(1, len(ranked)) if ranked[place - 1] - ranked[place] > 4 * error]
        steps = {next((cut for cut in cuts if cut >= size), None) for size in (self.k, _MIDDLE_STEP * self.k)}
        floors = [ranked[cut - 1] for cut in sorted({*filter(None, steps), *cuts[-1:]})]
        return {"scores": listed, "floors": floors if keys[-1] is not None else [*floors[:2], _BELOW_ALL]}
