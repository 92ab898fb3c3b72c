"""An index's recall against its settings, as measured when it was built. Postgres stores this form as JSON."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, Self

import numpy as np

from weproxy.kernels.jit import Doubles


@dataclass(frozen=True)
class Curve:
    """For one kind of search and one k."""

    probes: Sequence[int]
    verify: Sequence[int]
    recalls: Doubles  # (probes, verify)

    def recall(self, probes: int, verify: int) -> float:
        """Recall rises ever more slowly with the logarithm of the probes, so a straight line errs on the safe side."""
        column = self.recalls[:, bisect_right(self.verify, verify) - 1]
        return float(np.interp(np.log(probes), np.log(self.probes), column))

    def settings_reaching(self, recall: float, probes: int | None, verify: int | None) -> Iterator[tuple[int, int]]:
        """For each number of candidates, the fewest probes that do. Those that are given stay as they are."""
        for candidates in self.verify if verify is None else [verify]:
            fewest = self._fewest_probes(recall, candidates) if probes is None else probes
            if fewest and self.recall(fewest, candidates) >= recall - 1e-9:
                yield fewest, candidates

    def _fewest_probes(self, recall: float, verify: int) -> int | None:
        column = self.recalls[:, bisect_right(self.verify, verify) - 1]
        if not (reaching := column >= recall).any():
            return None
        if (step := int(reaching.argmax())) == 0:
            return self.probes[0]
        below, above = self.probes[step - 1 : step + 1]
        part = (recall - column[step - 1]) / (column[step] - column[step - 1])
        return min(ceil(below * (above / below) ** float(part)), above)


@dataclass(frozen=True, eq=False)
class Curves:
    """Each table is (ks, probes, verify), and holds the worst of several kinds of query, less its sampling error."""

    ks: Sequence[int]
    probes: Sequence[int]
    verify: Sequence[int]  # starts with 0
    words: Doubles  # the query is a word of the space
    blends: Doubles  # it is made of several, as for a phrase or an analogy
    sets: Mapping[float, Doubles]  # by the set's share of the space

    @classmethod
    def of_json(cls, stored: Mapping[str, Any]) -> Self:
        tables = (np.array(stored[name]) for name in ("words", "blends"))
        sets = {float(share): np.array(table) for share, table in stored["sets"].items()}
        return cls(stored["ks"], stored["probes"], stored["verify"], next(tables), next(tables), sets)

    def as_json(self) -> dict[str, Any]:
        tables = {"words": self.words.tolist(), "blends": self.blends.tolist()}
        return vars(self) | tables | {"sets": {str(share): table.tolist() for share, table in self.sets.items()}}

    def covers(self, k: int, share: float | None) -> bool:
        return k <= self.ks[-1] and (share is None or share >= min(self.sets, default=1.0))

    def curve(self, k: int, share: float | None, has_only_words: bool) -> Curve:
        """The worst of the curves around a request, or the nearest where none `covers` it."""
        whole = self.words if has_only_words else np.minimum(self.words, self.blends)
        by_share = {**self.sets, 1.0: whole}
        shares = sorted(by_share)
        tables = [whole] if share is None else [by_share[shares[at]] for at in _around(shares, share)]
        return Curve(self.probes, self.verify, np.min([table[_around(self.ks, k)] for table in tables], axis=(0, 1)))


def _around(steps: Sequence[float], value: float) -> list[int]:
    return [max(bisect_right(steps, value) - 1, 0), min(bisect_left(steps, value), len(steps) - 1)]
