"""What one execution's values make of a search: its direction, its thresholds, its LIMIT and its query vector."""

from collections.abc import Sequence
from math import isfinite

from weproxy.errors import NotAccelerated, Scope
from weproxy.operators.pgvector.measures import Measure
from weproxy.operators.pgvector.searches import Search, Threshold
from weproxy.operators.values import Values


def valid_thresholds(search: Search, values: Values) -> tuple[Threshold, ...]:
    """Those that bound the search's own distance from above. Raises NotAccelerated unless it wants the nearest rows."""
    thresholds = tuple(
        threshold
        for threshold in search.thresholds
        if _rises(threshold.measure, values) is (not threshold.is_floor)
        and values.are_same(threshold.query, search.traced.query)
    )
    if (order := search.order) is None:
        if not thresholds:
            raise NotAccelerated("its threshold does not keep just the nearest rows", Scope.VALUES)
    elif (rises := _rises(search.traced.measure, values)) is not (not order.is_descending):
        reason = "the sign of a factor in its order is unknown" if rises is None else "it asks for the farthest rows"
        raise NotAccelerated(reason, Scope.VALUES)
    elif order.window_keys and not all(values.are_same(key, order.value) for key in order.window_keys):
        what = "its groups are ranked by other values than it shows"
        raise NotAccelerated(
            what if order.groups else "a window function in it sees all rows before the LIMIT", Scope.VALUES
        )
    return thresholds


def row_counts(search: Search, values: Values) -> Sequence[int] | None:
    """The LIMIT and any OFFSET. None if only Postgres can tell."""
    counts = [count.value(values) if count else None for count in search.counts]
    return None if None in counts else counts  # type: ignore[return-value]


def rows_needed(limit: int | None, offset: int = 0) -> int:
    if limit is None or limit <= 0 or offset < 0:
        reason = "it has no LIMIT, so it sorts all rows" if limit is None else "it asks for no rows"
        raise NotAccelerated(reason, Scope.VALUES)
    return limit + offset


def query_vectors(search: Search, values: Values, width: int) -> Sequence[bytes]:
    """As `weproxy.sent` will have them. Empty if only Postgres can tell."""
    column, is_half = search.column, search.traced.is_half
    own_type = column.halfvec_type if is_half else column.vector_type
    found = [values.vector(constant, own_type, width, is_half) for constant in search.constant_queries]
    return () if None in found else found  # type: ignore[return-value]


def check_bit_widths(search: Search, values: Values, width: int) -> None:
    if any(values.number(constant) != width for constant in search.traced.bit_widths):
        raise NotAccelerated(f"it compares another number of bits than {width:,}", Scope.VALUES)


def _rises(measure: Measure, values: Values) -> bool | None:
    """Whether it rises with the distance. None if that cannot be told."""
    flips = measure.flips
    for factor in measure.factors:
        if not (number := values.number(factor)) or not isfinite(number):
            return None
        flips += number < 0
    return flips % 2 == 0
