"""Search product-quantized rows that are grouped in lists.

A row u of list l is stored as   u = lengths[l] * centroid[l] + r,   where rotate(r) is about scale * decoded.
Axis j of `decoded` belongs to sub-vector j % m. So q . u is estimated from one table for each sub-vector, and the
tables are the same for all lists.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.codes import SLACK, encode_queries, query_step
from weproxy.kernels.dots import dot_block, rows_reaching
from weproxy.kernels.jit import Bytes, Floats, Rows, Shorts, kernel, leaf
from weproxy.kernels.lookups import NIBBLE_CODES, TABLE_ZERO, look_up_block, scale_block
from weproxy.kernels.rows import Coded, Mask, dot, fetch_row, is_masked
from weproxy.kernels.shortlists import Shortlists, add_block, finished, new_shortlists
from weproxy.kernels.simd import BLOCK, lowest_bit, prefetch

_BLOCKS_AHEAD = 3
_STRETCH = 64  # blocks that stay in the cache while a batch's queries take turns on them
_HALVINGS = 30


class Lists(NamedTuple):
    """Each list takes whole blocks of slots. Only one of `nibbles` and `numbers` holds codes."""

    centroids: Coded
    lengths: Floats  # (lists,)
    book: Floats  # (axes of a sub-vector, m, codes)
    radii: Floats  # (m,): the length of each sub-vector's longest code word
    shares: Floats  # (lists,): how much of a probe each counts for, which is less if only some of its rows are here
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
def search_lists(
    lists: Lists, masked: Mask, queries: Floats, probes: int, length: int, is_batched: bool
) -> tuple[Floats, Rows]:
    """The `length` best estimates and their rows, in each unit query's nearest lists. See `shortlists.finished`."""
    count = len(queries)
    weights, terms = encode_queries(lists.centroids, queries, count)
    terms[:, SLACK] = 0  # for estimates, and not bounds
    tables, found = _new_tables(lists, masked, count if is_batched else 1), new_shortlists(count, length)
    visitors = np.empty((len(lists.lengths), count * is_batched), np.int32)
    visits = np.zeros(len(lists.lengths), np.int64)
    for q in range(count):
        table = q * is_batched
        _fill_tables(lists, weights[q], query_step(terms[q], queries.shape[1]), tables, table)
        route, nearness = _nearest_lists(lists, weights, terms, q, probes)
        if not is_batched:
            _scan_route(lists, route[np.argsort(-nearness)], queries[q], tables, table, found, q)
            continue
        # The nearest list goes first, as it raises the floor most. Else the shortlist would fill up again and again.
        first = np.argmax(nearness) if len(route) > 1 else -1
        for i in range(len(route)):
            if i == first:
                _scan_route(lists, route[i : i + 1], queries[q], tables, table, found, q)
            else:
                visitors[route[i], visits[route[i]]] = q
                visits[route[i]] += 1
    if is_batched:
        _scan_visited(lists, visitors, visits, queries, tables, found, np.empty(BLOCK, np.float32))
    estimates, slots = finished(found)
    for q, i in np.ndindex(slots.shape):
        slots[q, i] = lists.members[slots[q, i]] if slots[q, i] >= 0 else -1
    return estimates, slots


@kernel
def _nearest_lists(lists: Lists, weights: NDArray[np.int8], terms: Floats, q: int, probes: int) -> tuple[Rows, Floats]:
    """The nearest lists whose shares add up to `probes`, in no order, and how near each is."""
    coarse, shares = lists.centroids, lists.shares
    nearness = np.empty(len(coarse.codes) * BLOCK, np.float32)
    _estimate_centroids(coarse, weights, terms, q, np.empty((1, BLOCK), np.int32), nearness)
    low, high = np.float32(-2), np.float32(2)
    for _ in range(_HALVINGS):
        middle, reaching = np.float32(0.5) * (low + high), np.float32(0)
        for i in range(len(shares)):
            reaching += shares[i] * np.float32(nearness[i] >= middle)
        if reaching < probes:
            high = middle
        else:
            low = middle
            if reaching < probes + 1:
                break
    route, count = np.empty(len(shares), np.int64), 0
    for i in range(len(shares)):
        route[count], nearness[count], is_taken = i, nearness[i], (nearness[i] >= low) & (shares[i] > 0)
        count += is_taken
    return route[:count], nearness[:count]


@leaf
def _estimate_centroids(
    coarse: Coded, weights: NDArray[np.int8], terms: Floats, q: int, sums: NDArray[np.int32], out: Floats
) -> None:
    for block in range(len(coarse.codes)):
        dot_block(coarse.codes, block, weights, q, 1, sums)
        rows_reaching(
            sums[0], coarse.code_terms[block], coarse.lengths[block * BLOCK :], terms[q], 0, out[block * BLOCK :]
        )


@kernel
def _new_tables(lists: Lists, masked: Mask, count: int) -> _Tables:
    _, subvectors, codes = lists.book.shape
    small = np.full((count, lists.nibbles.shape[1], NIBBLE_CODES), TABLE_ZERO, np.uint8)
    full = np.empty((1 if codes == NIBBLE_CODES else count, subvectors, codes), np.float32)
    return _Tables(small, full, np.empty(count, np.float32), masked)


@leaf
def _fill_tables(lists: Lists, weights: NDArray[np.int8], step: np.float32, tables: _Tables, table: int) -> None:
    axes, subvectors, codes = lists.book.shape
    if codes != NIBBLE_CODES:
        _multiply_book(lists.book, weights, codes, tables.full[table])
        tables.steps[table] = step
        return
    _multiply_book(lists.book, weights, NIBBLE_CODES, tables.full[0])  # a constant length vectorizes best
    largest = total = np.float32(0)
    for s in range(subvectors):
        squared = np.float32(0)
        for j in range(s, min(axes * subvectors, len(weights)), subvectors):
            squared += np.float32(weights[j]) ** 2
        reach = np.sqrt(squared) * lists.radii[s]
        largest, total = max(largest, reach), total + reach
    # Each entry must fit in 7 bits, and any sum of them, with its rounding, in 16.
    unit = np.float32(max(largest / (TABLE_ZERO - 1), total / (32767 - subvectors), 1e-20))
    _round_entries(tables.full[0], np.float32(1) / unit, tables.small[table])
    tables.steps[table] = step * unit


@leaf
def _multiply_book(book: Floats, weights: NDArray[np.int8], codes: int, out: Floats) -> None:
    axes, subvectors, _ = book.shape
    for s in range(subvectors):
        for code in range(codes):
            out[s, code] = 0
    for axis in range(axes):
        for s in range(min(subvectors, len(weights) - axis * subvectors)):
            weight = np.float32(weights[axis * subvectors + s])
            for code in range(codes):
                out[s, code] += weight * book[axis, s, code]


@leaf
def _round_entries(entries: Floats, factor: np.float32, out: Bytes) -> None:
    source, target = entries.flat, out.flat
    for i in range(entries.size):
        target[i] = np.int32(source[i] * factor + np.float32(TABLE_ZERO + 0.5))


@kernel
def _scan_route(
    lists: Lists, route: Rows, query: Floats, tables: _Tables, table: int, found: Shortlists, q: int
) -> None:
    _scan_in_turn(lists, route, query, tables, table, found, q, np.empty(BLOCK, np.float32))


@leaf
def _scan_in_turn(
    lists: Lists, route: Rows, query: Floats, tables: _Tables, table: int, found: Shortlists, q: int, sums: Floats
) -> None:
    for i in range(len(route)):
        here, following = route[i], route[min(i + 1, len(route) - 1)]
        fetch_row(lists.centroids.units, following)
        base, stop = lists.lengths[here] * dot(lists.centroids.units[here], query), lists.starts[here + 1]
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
                base = lists.lengths[here] * dot(lists.centroids.units[here], queries[q])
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
