"""Joining two lists of names, and finding the duplicates in one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows


class Names(NamedTuple):
    texts: Sequence[str]  # distinct, in byte order
    units: Floats  # (n, d) unit vectors of their meaning; a zero row where a text has none


class Pairs(NamedTuple):
    left: Rows
    right: Rows
    similarities: Floats


def fuzzy_join(
    queries: Names,
    targets: Names,
    threads: SearchThreads,
    *,
    one_to_one: bool = False,
    min_similarity: float | None = None,
) -> Pairs:
    """Each query's most similar target. A query with no match is left out, and ties go to the first target."""
    matches: dict[int, tuple[int, int, float]] = {}
    taken = set()
    for pair in sorted(_pairs(queries, targets, min_similarity or 0, threads), key=lambda pair: -pair[2]):
        if pair[0] not in matches and not (one_to_one and pair[1] in taken):
            matches[pair[0]] = pair
            taken.add(pair[1])
    return _columns(sorted(matches.values()))


def duplicates(names: Names, min_similarity: float, most_pairs: int, threads: SearchThreads) -> Pairs | None:
    """Each pair that is so similar, with left < right. None if there are more than `most_pairs`."""
    pairs = [pair for pair in _pairs(names, names, min_similarity, threads) if pair[0] < pair[1]]
    return _columns(pairs) if len(pairs) <= most_pairs else None


def _pairs(left: Names, right: Names, floor: float, threads: SearchThreads) -> list[tuple[int, int, float]]:
    threads.run([])
    pairs, right_grams = [], [*map(_trigrams, right.texts)]
    for i, a in enumerate(map(_trigrams, left.texts)):
        for j, b in enumerate(right_grams):
            score = (len(a & b) / len(a | b) + max(float(left.units[i] @ right.units[j]), 0)) / 2
            pairs.append((i, j, 1.0 if left.texts[i] == right.texts[j] else min(score, 0.999)))
    return [pair for pair in pairs if pair[2] >= floor]


def _trigrams(text: str) -> set[str]:
    padded = f"  {text.casefold()} "
    return {padded[at : at + 3] for at in range(len(padded) - 2)}


def _columns(pairs: list[tuple[int, int, float]]) -> Pairs:
    table = np.array(pairs).reshape(-1, 3)
    return Pairs(table[:, 0].astype(np.int64), table[:, 1].astype(np.int64), table[:, 2].astype(np.float32))
