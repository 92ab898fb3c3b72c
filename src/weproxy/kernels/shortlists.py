"""Keep each query's best rows by their estimates, and then score those exactly.

Rows above a floor are appended to a buffer, and a full buffer is cut back, which raises the floor. That costs far
less than a heap, as a cut needs only counting, which vectorizes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.rows import Coded, fetch_row, metric_terms, request_row, score_row, source_of
from weproxy.kernels.scores import offer, sort_heaps
from weproxy.kernels.simd import BLOCK, lowest_bit

_FETCHED_AHEAD = 4  # rows
_HALVINGS = 30


class Shortlists(NamedTuple):
    """The first axis is the query."""

    length: int
    estimates: Floats
    rows: Rows
    counts: Rows
    floors: Floats


@kernel
def new_shortlists(queries: int, length: int) -> Shortlists:
    room = 2 * length + 2 * BLOCK
    estimates, rows = np.empty((queries, room), np.float32), np.empty((queries, room), np.int64)
    return Shortlists(length, estimates, rows, np.zeros(queries, np.int64), np.full(queries, -np.inf, np.float32))


@leaf
def add_row(lists: Shortlists, q: int, estimate: np.float32, row: int) -> None:
    count = lists.counts[q]
    lists.estimates[q, count], lists.rows[q, count], lists.counts[q] = estimate, row, count + 1
    _make_room(lists, q)


@leaf
def add_block(lists: Shortlists, q: int, block: int, estimates: Floats, mask: int) -> None:
    """Add those of a block's rows that are in `mask`."""
    count = lists.counts[q]
    while mask:
        lane = lowest_bit(mask)
        mask &= mask - 1
        lists.estimates[q, count], lists.rows[q, count] = estimates[lane], block * BLOCK + lane
        count += 1
    lists.counts[q] = count
    _make_room(lists, q)


@leaf
def _make_room(lists: Shortlists, q: int) -> None:
    if lists.counts[q] > lists.rows.shape[1] - BLOCK:
        _cut(lists, q, lists.length + lists.length // 8)


@kernel
def finished(lists: Shortlists) -> tuple[Floats, Rows]:
    """Each query's estimates and rows, in no order. Where there are too few, row -1 has -inf."""
    shape = len(lists.counts), lists.length
    estimates, rows = np.full(shape, -np.inf, np.float32), np.full(shape, -1, np.int64)
    for q in range(len(rows)):
        if lists.counts[q] > lists.length:
            _cut(lists, q, lists.length)
        for i in range(lists.counts[q]):
            estimates[q, i], rows[q, i] = lists.estimates[q, i], lists.rows[q, i]
    return estimates, rows


@kernel
def _cut(lists: Shortlists, q: int, most: int) -> None:
    """Keep the best rows: at least the list's length, and at most `most`."""
    estimates, rows = lists.estimates[q, : lists.counts[q]], lists.rows[q]
    low, high = _value_range(estimates)
    from_high = 0  # `length` rows or more reach low, and fewer reach high
    for _ in range(_HALVINGS):
        middle, reaching = np.float32(0.5) * (low + high), np.int32(0)
        for i in range(len(estimates)):
            reaching = np.int32(reaching + (estimates[i] >= middle))
        if reaching < lists.length:
            high, from_high = middle, int(reaching)
        else:
            low = middle
            if reaching <= most:
                break
    kept, room_for_ties = 0, most - from_high
    for i in range(len(estimates)):
        estimate = estimates[i]
        is_tie = (estimate >= low) & (estimate < high) & (room_for_ties > 0)
        estimates[kept], rows[kept] = estimate, rows[i]
        kept += is_tie | (estimate >= high)
        room_for_ties -= is_tie
    lists.counts[q], lists.floors[q] = kept, low


@leaf
def _value_range(values: Floats) -> tuple[np.float32, np.float32]:
    """The least of some cosine-like values, and a number above them all."""
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    return low, np.float32(high + 1e-4 * (1 + abs(high)))


@kernel
def verify(coded: Coded, queries: Floats, candidates: Rows, k: int) -> tuple[Floats, Rows]:
    """The k best of each query's candidates by their true scores, best first. Row -1 is no candidate."""
    scores, rows = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1, np.int64)
    for q in range(len(queries)):
        _verify(coded, queries[q], candidates[q], scores[q], rows[q])
    sort_heaps(scores, rows)
    return scores, rows


@leaf
def _verify(coded: Coded, query: Floats, candidates: Rows, scores: Floats, rows: Rows) -> None:
    count, lift = 0, metric_terms(coded, query)[0]
    while count < len(candidates) and candidates[count] >= 0:
        request_row(coded, candidates[count])
        count += 1
    for i in range(-_FETCHED_AHEAD, count):
        if i + _FETCHED_AHEAD < count:
            fetch_row(coded.units, source_of(coded, candidates[i + _FETCHED_AHEAD]))
        if i >= 0:
            offer(scores, rows, score_row(coded, candidates[i], query, lift), candidates[i])


@kernel
def ranks_among(estimates: Floats, rows: Rows, wanted: Rows) -> NDArray[np.int32]:
    """How many other candidates of query q have at least the estimate of row wanted[q, i].

    A row that is no candidate ranks beyond any number of them. A negative one, which nobody could find, ranks first.
    """
    ranks, candidates = np.zeros(wanted.shape, np.int32), np.empty(rows.shape[1], np.int32)
    for q in range(len(wanted)):
        candidates[:] = rows[q]
        for i in range(wanted.shape[1]):
            if wanted[q, i] >= 0:
                ranks[q, i] = _rank(estimates[q], candidates, np.int32(wanted[q, i]))
    return ranks


@leaf
def _rank(estimates: Floats, rows: NDArray[np.int32], row: np.int32) -> np.int32:
    place, ahead = np.int32(0), np.int32(0)
    for j in range(len(rows)):
        place = np.int32(place + np.int32(j + 1) * (rows[j] == row))
    if not place:
        return np.int32(2**31 - 1)
    own = estimates[place - 1]
    for j in range(len(rows)):
        ahead = np.int32(ahead + (estimates[j] >= own))
    return np.int32(ahead - 1)
