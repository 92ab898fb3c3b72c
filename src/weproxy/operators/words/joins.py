"""Answer the operations on two whole sets, in the form that 07_joins.sql reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from weproxy.errors import NotAccelerated, StatementError
from weproxy.fuzzy import joining
from weproxy.fuzzy.joining import Names
from weproxy.index.arrays import slices
from weproxy.index.keyed import KeyedIndex
from weproxy.index.rounding import rounding
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.kernels.scores import normalize
from weproxy.operators.words.store import value_key
from weproxy.planner.plans import MOST_HINTED_ROWS, MOST_JOINED_VALUES

_FIRST_DEPTH, _DEEPER = 4, 8
_RESULTS_PER_STEP = 1 << 16


class SetPair(NamedTuple):
    """One row of a join's probe."""

    key: str  # see weproxy.join_key
    digests: str  # see weproxy.digests; empty if they are not needed
    contexts: Sequence[str]
    one_to_one: bool
    min_similarity: float | None
    qs: list[str]
    members: list[str]

    @classmethod
    def read(cls, name: str, row: Sequence[Any]) -> "SetPair":
        key, digests, contexts, one_to_one, floor, *sets = row
        if max(len(texts or ()) for texts in sets) > MOST_JOINED_VALUES:
            raise StatementError("54000", f"{name} takes at most {MOST_JOINED_VALUES:,} values on each side", "")
        qs, members = (sorted({*(texts or ())} - {None}) for texts in sets)
        return cls(key, digests, contexts, bool(one_to_one), None if floor is None else float(floor), qs, members)


def fuzzy_join(pair: SetPair, queries: Floats, targets: Floats, threads: SearchThreads) -> object:
    names = Names(pair.qs, queries), Names(pair.members, targets)
    found = joining.fuzzy_join(*names, threads, one_to_one=pair.one_to_one, min_similarity=_floor(pair))
    partners: list[str | None] = [None] * len(pair.qs)
    similarities: list[float | None] = [None] * len(pair.qs)
    for left, right, similarity in zip(*(part.tolist() for part in found), strict=True):
        partners[left], similarities[left] = pair.members[right], similarity
    return _result(pair.qs, partners, similarities)


def duplicates(pair: SetPair, units: Floats, threads: SearchThreads) -> object:
    if (floor := _floor(pair)) is None:
        return _result([], [], [])
    if (found := joining.duplicates(Names(pair.qs, units), floor, MOST_HINTED_ROWS, threads)) is None:
        raise StatementError("54000", f"duplicates finds more than {MOST_HINTED_ROWS:,} pairs", "Raise min_similarity.")
    order = np.argsort(-found.similarities, kind="stable")
    left, right = ([pair.qs[row] for row in rows[order].tolist()] for rows in found[:2])
    return _result(left, right, found.similarities[order].tolist())


def similar_pairs(pair: SetPair, queries: Floats, index: KeyedIndex, threads: SearchThreads) -> object:
    """Queries whose results all reach the threshold are searched again, more deeply."""
    floor = (pair.min_similarity or 0) - 2 * rounding(queries.shape[1])
    waiting, depth = np.flatnonzero(queries.any(axis=1)), _FIRST_DEPTH
    left, right, similarities = list[str](), list[str](), list[float]()
    while len(waiting) and index.size:
        depth, unfinished = min(depth, index.size + 1), []
        for some in slices(len(waiting), max(_RESULTS_PER_STEP // depth, 1)):
            best = index.search(units := normalize(queries[waiting[some]])[0], depth, threads)
            is_near = (best.scores >= floor) & (best.rows >= 0)
            unfinished.append(waiting[some][is_near[:, -1]])
            places, ranks = np.nonzero(is_near & ~is_near[:, -1:])
            rows = best.rows[places, ranks][:, None]
            left += (pair.qs[row] for row in waiting[some][places].tolist())
            right += (key for (key,) in (index.keys_of(rows) if len(rows) else ()))
            similarities += index.cosines(units[places], rows).ravel().tolist()
        waiting = np.concatenate(unfinished)
        if len(left) + len(waiting) * depth > MOST_HINTED_ROWS:
            raise NotAccelerated(f"more than {MOST_HINTED_ROWS:,} pairs reach its threshold")
        depth *= _DEEPER
    covered = (orjson.dumps([*map(value_key, texts)]).decode() for texts in (pair.qs, pair.members))
    return _result(left, right, similarities, *covered)


def _floor(pair: SetPair) -> float | None:
    if pair.min_similarity is not None and not 0 <= pair.min_similarity <= 1:
        raise StatementError("22023", f"min_similarity must be from 0 to 1, not {pair.min_similarity:g}", "")
    return pair.min_similarity


def _result(
    left: Sequence[str], right: Sequence[str | None], similarities: Sequence[float | None], *more: str
) -> object:
    scores = "{" + orjson.dumps(similarities)[1:-1].decode() + "}"
    return orjson.Fragment(orjson.dumps([left, right, scores, *more]))
