"""Search product-quantized rows that are grouped in lists.

A row u of list l is stored as   u = lengths[l] * centroid[l] + r,   where rotate(r) is about scale * decoded.
Axis j of `decoded` belongs to sub-vector j % m. So q . u is estimated from one table for each sub-vector, and the
tables are the same for all lists.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.boxes import Box
from weproxy.kernels.codes import SLACK, encode_queries, query_step
from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.lookups import NIBBLE_CODES, TABLE_ZERO, fill_table, look_up_block, scale_block
from weproxy.kernels.routing import Routing, nearest_lists
from weproxy.kernels.rows import Coded, Mask, dot, fetch_row, is_masked
from weproxy.kernels.shortlists import Shortlists, add_block, finished, new_shortlists, verify
from weproxy.kernels.simd import BLOCK, lowest_bit, prefetch

_BLOCKS_AHEAD = 3
_STRETCH = 64  # blocks that stay in the cache while a batch's queries take turns on them


class Lists(NamedTuple):
    """Each list takes whole blocks of slots. Only one of `nibbles` and `numbers` holds codes."""

    routing: Routing
    lengths: Floats  # (lists,)
    book: Floats  # (axes of a sub-vector, m, codes)
    radii: Floats  # (m,): the length of each sub-vector's longest code word
    starts: Rows  # (lists + 1,), in blocks
    nibbles: Bytes  # see `lookups`
    numbers: Shorts  # (slots, m)
    scales: Floats  # (blocks, BLOCK); NaN where a slot is empty
    members: NDArray[np.int32]  # (slots,)


class _Tables(NamedTuple):
    """The first axis is the query. An entry times the query's step is a sub-vector's dot product with a code word."""

    small: Bytes
    full: Floats
    steps: Floats
    masked: Mask  # by row


@kernel
def search_and_verify(
    lists: Box[Lists], rows: Box[Coded], queries: Floats, probes: int, length: int, is_batched: bool, k: int
) -> tuple[Floats, Rows]:
    """`search_lists` and then `shortlists.verify`. A second call from Python would be a tenth of a short search."""
    coded = rows.content
    return verify(coded, queries, search_lists(lists, coded.masked, queries, probes, length, is_batched)[1], k)


@kernel
def search_lists(
    box: Box[Lists], masked: Mask, queries: Floats, probes: int, length: int, is_batched: bool
) -> tuple[Floats, Rows]:
    """The `length` best estimates and their rows, in each unit query's nearest lists. See `shortlists.finished`."""
    lists, count = box.content, len(queries)
    is_batched = is_batched and count > 1
    weights, terms = encode_queries(lists.routing.centroids, queries, count)
    terms[:, SLACK] = 0  # for estimates, and not bounds
    tables, found = _new_tables(lists, masked, count if is_batched else 1), new_shortlists(count, length)
    visitors = np.empty((len(lists.lengths), count * is_batched), np.int32)
    visits = np.zeros(len(lists.lengths) * is_batched, np.int64)
    for q in range(count):
        table = q * is_batched
        _fill_tables(lists, weights[q], query_step(terms[q], queries.shape[1]), tables, table)
        # The nearest lists go first, as they raise the floor most. Else the shortlist would fill up again and again.
        route = nearest_lists(lists.routing, weights, terms, q, probes)
        at_once = int(len(route) > 1) if is_batched else len(route)
        _scan_in_turn(lists, route[:at_once], queries[q], tables, table, found, q, np.empty(BLOCK, np.float32))
        for later in route[at_once:]:
            visitors[later, visits[later]] = q
            visits[later] += 1
    if is_batched:
        _scan_visited(lists, visitors, visits, queries, tables, found, np.empty(BLOCK, np.float32))
    estimates, slots = finished(found)
    for q, i in np.ndindex(slots.shape):
        slots[q, i] = lists.members[slots[q, i]] if slots[q, i] >= 0 else -1
    return estimates, slots


@kernel
def _new_tables(lists: Lists, masked: Mask, count: int) -> _Tables:
    _, subvectors, codes = lists.book.shape
    small = np.full((count, lists.nibbles.shape[1], NIBBLE_CODES), TABLE_ZERO, np.uint8)
    full = np.empty((0 if codes == NIBBLE_CODES else count, subvectors, codes), np.float32)
    return _Tables(small, full, np.empty(count, np.float32), masked)


@kernel
def _fill_tables(lists: Lists, rotated: NDArray[np.int8], step: np.float32, tables: _Tables, table: int) -> None:
    axes, subvectors, codes = lists.book.shape
    flat = np.zeros(axes * subvectors, np.float32)
    for j in range(min(len(flat), len(rotated))):
        flat[j] = rotated[j]
    weights = flat.reshape((axes, subvectors))
    if codes != NIBBLE_CODES:
        _multiply_book(lists.book, weights, tables.full[table])
        tables.steps[table] = step
        return
    unit = _entry_unit(weights, lists.radii, np.zeros(subvectors, np.float32))
    flat *= np.float32(1) / unit
    for s in range(subvectors):
        fill_table(lists.book, weights, s, tables.small[table])
    tables.steps[table] = step * unit


@leaf
def _entry_unit(weights: Floats, radii: Floats, squares: Floats) -> np.float32:
    """Each entry must fit in 7 bits, and any sum of them, with its rounding, in 16."""
    for axis in range(len(weights)):
        for s in range(len(squares)):
            squares[s] += weights[axis, s] * weights[axis, s]
    largest, total = np.int32(0), np.float32(0)
    for s in range(len(squares)):
        reach = np.sqrt(squares[s]) * radii[s]
        total += reach
        # The maximum is of the floats' bits, as one of floats does not vectorize.
        largest = max(largest, np.float32(reach).view(np.int32))
    for_entries = float(np.int32(largest).view(np.float32)) / (TABLE_ZERO - 1)
    return np.float32(max(for_entries, float(total) / (32767 - len(squares)), 1e-20))


@leaf
def _multiply_book(book: Floats, weights: Floats, out: Floats) -> None:
    axes, subvectors, codes = book.shape
    for s in range(subvectors):
        for code in range(codes):
            out[s, code] = 0
        for axis in range(axes):
            weight = weights[axis, s]
            for code in range(codes):
                out[s, code] += weight * book[axis, s, code]


@leaf
def _scan_in_turn(
    lists: Lists, route: Rows, query: Floats, tables: _Tables, table: int, found: Shortlists, q: int, sums: Floats
) -> None:
    for i in range(len(route)):
        here, following = route[i], route[min(i + 1, len(route) - 1)]
        fetch_row(lists.routing.centroids.units, following)
        base, stop = lists.lengths[here] * dot(lists.routing.centroids.units[here], query), lists.starts[here + 1]
        for block in range(lists.starts[here], stop):
            upcoming = block + _BLOCKS_AHEAD
            upcoming += (lists.starts[following] - stop) * (upcoming >= stop)
            _scan_block(lists, block, upcoming, base, tables, table, found, q, sums)


@leaf
def _scan_visited(
    lists: Lists,
    visitors: NDArray[np.int32],
    visits: Rows,
    queries: Floats,
    tables: _Tables,
    found: Shortlists,
    sums: Floats,
) -> None:
    """Read each list once, for all the queries that visit it."""
    table_size = tables.small.shape[1] * NIBBLE_CODES
    for here in range(len(visits)):
        stop = lists.starts[here + 1]
        for first in range(lists.starts[here], stop, _STRETCH):
            for visit in range(visits[here]):
                q, following = visitors[here, visit], visitors[here, min(visit + 1, visits[here] - 1)]
                fetch_row(queries, following)
                for item in range(0, table_size, 64):
                    prefetch(tables.small, following * table_size + item)
                base = lists.lengths[here] * dot(lists.routing.centroids.units[here], queries[q])
                for block in range(first, min(first + _STRETCH, stop)):
                    _scan_block(lists, block, block + _BLOCKS_AHEAD, base, tables, q, found, q, sums)


@leaf
def _scan_block(
    lists: Lists,
    block: int,
    upcoming: int,
    base: np.float32,
    tables: _Tables,
    table: int,
    found: Shortlists,
    q: int,
    sums: Floats,
) -> None:
    for line in (0, BLOCK // 2):
        prefetch(lists.scales, upcoming * BLOCK + line)
    if len(lists.nibbles):
        look_up_block(lists.nibbles, block, upcoming, tables.small[table], sums)
    else:
        _look_up_rows(lists.numbers[block * BLOCK :], tables.full[table], sums)
    mask = scale_block(sums, lists.scales[block], tables.steps[table], base, found.floors[q])
    if mask and len(tables.masked):
        mask = _unmasked_lanes(lists.members[block * BLOCK :], tables.masked, mask)
    if mask:
        add_block(found, q, block, sums, mask)


@leaf
def _unmasked_lanes(members: NDArray[np.int32], masked: Mask, lanes: int) -> int:
    kept = 0
    while lanes:
        lane = lowest_bit(lanes)
        lanes &= lanes - 1
        kept |= (not is_masked(masked, members[lane])) << lane
    return kept


@leaf
def _look_up_rows(numbers: Shorts, tables: Floats, sums: Floats) -> None:
    for row in range(0, BLOCK, 4):  # four chains of additions at once
        a = b = c = d = np.float32(0)
        for s in range(len(tables)):
            a, b = a + tables[s, numbers[row, s]], b + tables[s, numbers[row + 1, s]]
            c, d = c + tables[s, numbers[row + 2, s]], d + tables[s, numbers[row + 3, s]]
        sums[row], sums[row + 1], sums[row + 2], sums[row + 3] = a, b, c, d
