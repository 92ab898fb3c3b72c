"""Answer queries from an index, in the form that `weproxy.answer` reads.

An answer is [fingerprint, bound, shortlist] and perhaps the similarities. Postgres and the kernels add floats in
different orders, so similarities are given only where no rounding could change which rows come in which order.
Otherwise Postgres ranks the shortlist itself, and `bound`, which no other row's score exceeds, proves it complete.
After an approximate search, the bound holds only for the rows that it found.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from operator import sub
from typing import Any

import numpy as np
import orjson

from weproxy.index.best import Best
from weproxy.index.exact import Scorer, dot_products
from weproxy.index.keyed import IndexScan, KeyedIndex
from weproxy.index.rounding import rounding
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.kernels.scores import cosines, normalize
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.sql.functions import Operation

Answer = list[Any]

NO_VECTOR: Answer = ["", None, [], "{}"]
_MOST_TIES = 5_000
_SHORTEST_TARGET = 1e-3  # a shorter difference of unit vectors is mostly rounding


@dataclass(frozen=True)
class Term:
    value: str
    entries: Sequence[str]
    fingerprint: str
    vector: Floats


QueryTerms = Sequence[Term]


@dataclass(frozen=True)
class SearchSet:
    index: KeyedIndex
    entries: Mapping[str, Sequence[str]] = field(default_factory=dict)  # of the members that are no word as they stand
    snapshot: MirrorSnapshot | None = None  # of the mirror that has its vectors


def has_target(operation: Operation) -> bool:
    """Whether it ranks rows by their cosine with one vector."""
    return operation not in (Operation.COS_MUL, Operation.PAIR_DIRECTION)


def compare(pairs: Sequence[QueryTerms]) -> list[Answer]:
    terms = {id(term): term for pair in pairs for term in pair}
    rows = {key: row for row, key in enumerate(terms)}
    vectors = np.stack([term.vector for term in terms.values()])
    left, right = (np.array([rows[id(pair[side])] for pair in pairs]) for side in (0, 1))
    return [["", None, [], _array([similarity])] for similarity in _for_json(cosines(vectors, left, vectors, right))]


@dataclass(frozen=True)
class WordSearch:
    operation: Operation
    search_set: SearchSet
    k: int
    spare: int  # rows listed beyond k, to stand in for any that have changed
    min_similarity: float | None
    threads: SearchThreads
    scan: IndexScan | None = None
    are_keys: bool = False  # the set is all of a store's values, which go by their keys

    def answer(self, queries: Sequence[QueryTerms]) -> list[Answer | None]:
        """None where the query is best left to Postgres."""
        answers: list[Answer | None] = [None] * len(queries)
        waiting: dict[int, list[int]] = defaultdict(list)  # by the number of rows to fetch
        for number, query in enumerate(queries):
            waiting[self.k + self.spare + self._expected_exclusions(query)].append(number)
        while waiting:
            depth, numbers = waiting.popitem()
            found = self._answer_batch(
                [queries[number] for number in numbers], min(depth, len(self.search_set.index) + 1)
            )
            for number, answer in zip(numbers, found, strict=True):
                if answer != []:
                    answers[number] = answer
                elif depth < self.k + _MOST_TIES:
                    waiting[self.k + 8 * (depth - self.k)].append(number)
        return answers

    def _answer_batch(self, queries: Sequence[QueryTerms], depth: int) -> list[Answer | None]:
        """[] where `depth` rows were too few to get past ties and excluded words."""
        index = self.search_set.index
        vectors = [np.array([term.vector for term in terms]) for terms in zip(*queries, strict=True)]
        error = rounding(vectors[0].shape[1])
        if len(vectors) == 1:
            targets, lengths = vectors[0], np.ones(len(queries), np.float32)
        else:
            a, b, c = (normalize(some)[0] for some in vectors)
            targets = a - b if self.operation is Operation.PAIR_DIRECTION else c - a + b
            lengths = np.minimum(normalize(targets)[1], 1)
        units = normalize(targets)[0]
        is_cosine = has_target(self.operation)
        if is_cosine:
            best = index.search(units, depth, self.threads, self.scan, self._expected_exclusions(queries[0]) - 1)
        else:
            slack = (error / np.maximum(lengths, _SHORTEST_TARGET)).astype(np.float32)[:, None]
            scorer = (
                _cos_mul(a, b, c, error) if self.operation is Operation.COS_MUL else _pair_direction(units, c, slack)
            )
            best = index.search_floats(len(queries), scorer, depth, self.threads)
        keys = index.keys_of(best.rows)
        scores = self._polished(best, keys, queries, targets) if is_cosine else best.scores
        found = zip(queries, keys, _for_json(scores), lengths.tolist(), strict=True)
        return [
            self._conclude(query, keys, scores, error / length, is_cosine) if length >= _SHORTEST_TARGET
            else self._conclude(query, [None], [], error, False) if length == 0
            else None
            for query, keys, scores, length in found
        ]  # fmt: skip

    def _polished(self, best: Best, keys: list[list[Any]], queries: Sequence[QueryTerms], targets: Floats) -> Floats:
        """Equal vectors must give exactly 1. `knn` nearly always finds one such, the query's own, only to drop it."""
        near_one = np.abs(best.scores) > 0.999
        if self.operation is Operation.KNN:
            near_one[:, 0] &= [row[0] not in query[0].entries for row, query in zip(keys, queries, strict=True)]
        if not near_one.any():
            return best.scores
        return np.where(
            near_one, self.search_set.index.cosines(targets, np.where(near_one, best.rows, -1)), best.scores
        )

    def _conclude(
        self, query: QueryTerms, keys: list[Any], scores: list[float], error: float, is_cosine: bool
    ) -> Answer:
        is_excluded = self._exclusion(query)
        kept = [key is not None and not is_excluded(key) for key in keys]
        shortlist, ranked = list(compress(keys, kept)), list(compress(scores, kept))[: self.k + 1]
        bound = None if keys[-1] is None else scores[-1] + error
        if bound is not None and (len(shortlist) < self.k or ranked[self.k - 1] - error <= bound):
            return []
        answer = ["".join(term.fingerprint for term in query), bound, shortlist]
        # Only Postgres has the value behind a store's digest.
        has_digests = self.are_keys and any(key[:1] == "#" for key in shortlist)
        if has_digests or not is_cosine or min(map(sub, ranked, ranked[1:]), default=1) <= 2 * error:
            return answer
        if (floor := self.min_similarity) is None:
            return [*answer, _array(ranked[: self.k])]
        if any(abs(score - floor) <= error for score in ranked):
            return answer
        return [*answer, _array([score for score in ranked[: self.k] if score > floor])]

    def _exclusion(self, query: QueryTerms) -> Callable[[str], bool]:
        """The test for rows that may not answer the query, as in `weproxy.rank`."""
        if self.operation in (Operation.KNN_IN, Operation.NEAREST):
            return ().__contains__
        values = [term.value for term in query]
        if self.operation is Operation.MOST_SIMILAR:
            return values.__contains__
        used = {entry for term in query for entry in term.entries}
        if self.operation is Operation.COS_ADD_IN:
            return lambda member: member in values or _is_made_of(self.search_set.entries.get(member, [member]), used)
        return used.__contains__

    def _expected_exclusions(self, query: QueryTerms) -> int:
        if self.operation in (Operation.KNN_IN, Operation.NEAREST, Operation.MOST_SIMILAR):
            return int(self.operation is Operation.MOST_SIMILAR)
        entries = sum(len(term.entries) for term in query)
        return entries if entries <= 1 else -(-entries // 4) * 4  # rounding up keeps the batches few


def _is_made_of(entries: Collection[str], used: set[str]) -> bool:
    return bool(entries) and used.issuperset(entries)


def _array(similarities: list[float]) -> str:
    """As a real[] constant, which Postgres reads much faster than JSON numbers."""
    return f"{{{orjson.dumps(similarities)[1:-1].decode()}}}"


def _for_json(scores: Floats) -> Any:
    return scores.astype(np.float64).round(8).tolist()


def _products_of_each(sides: list[Floats], units: Floats) -> Floats:
    """In one pass over the units."""
    return dot_products(np.concatenate(sides), units).reshape(len(sides), -1, len(units))


def _cos_mul(a: Floats, b: Floats, c: Floats, error: float) -> Scorer:
    """An upper bound on what Postgres computes. Near a's opposite, the division blows up any rounding."""

    def score(some: slice, units: Floats) -> Floats:
        to_a, to_b, to_c = (_products_of_each([a[some], b[some], c[some]], units) + 1) / 2
        return np.asarray((to_b + error) * (to_c + error) / (to_a + 0.001 - error), np.float32)

    return score


def _pair_direction(directions: Floats, c: Floats, errors: Floats) -> Scorer:
    """An upper bound on cos(a - b, c - d) as Postgres computes it. Near c, the division blows up any rounding."""
    c_along = np.einsum("ij,ij->i", directions, c)[:, None]

    def score(some: slice, units: Floats) -> Floats:
        to_direction, to_c = _products_of_each([directions[some], c[some]], units)
        along = c_along[some] - to_direction + 2 * errors[some]
        squared_distance = np.maximum(2 - 2 * to_c - np.copysign(4 * errors[some], along), 1e-12)
        return np.asarray(along / np.sqrt(squared_distance), np.float32)

    return score
