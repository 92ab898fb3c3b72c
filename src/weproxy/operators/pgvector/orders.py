"""The ways in which a SELECT asks for its nearest rows. Each is one rule, which gives an `Order`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.metric import has_distance
from weproxy.operators.pgvector.following import read_count
from weproxy.operators.pgvector.repeatability import check_repeatable
from weproxy.operators.pgvector.tracing import Traced, Tracer
from weproxy.sql.clauses import Select, split, text_of, top_level, unbracketed
from weproxy.sql.lexer import called_names, tokenize
from weproxy.sql.shape import Shape

_RANKS = (("rank", "(", ")"), ("row_number", "(", ")"))
_SEES_ALL_ROWS = "DISTINCT and GROUP BY see all rows before the LIMIT"


@dataclass(frozen=True)
class Order:
    key: range  # as ORDER BY has it
    value: range  # what that stands for
    is_descending: bool
    has_nulls_first: bool
    keeps_ties: bool  # so that which of several equally near rows it takes is defined
    count: range
    offset: range | None
    window_keys: tuple[range, ...] = ()  # these, and its groups' aggregates, must be the same as `value`
    groups: tuple[range, ...] = ()  # if any, the LIMIT counts these, each by its nearest row


class SortKey(NamedTuple):
    key: range
    value: range  # empty if in doubt
    is_descending: bool
    has_nulls_first: bool


def read_order(tracer: Tracer, node: exp.Select, select: Select) -> tuple[Order, Traced] | None:
    """None if it is not ordered by a distance. Raises NotAccelerated if it is, but in a way that no rule takes."""
    if not (keys := sort_keys(tracer, node, select)):
        return None
    for rule in (_by_distance, _by_rank, _by_best_of_group, _by_first_of_group):
        if found := rule(tracer, node, select, keys):
            return found
    if has_distance([tracer.words[at] for at in (*select.clauses["order"], *keys[0].value)]):
        raise unsupported("its first sort key is not a distance, or one with sums and products of constants")
    return None


def _by_distance(tracer: Tracer, node: exp.Select, select: Select, keys: list[SortKey]) -> tuple[Order, Traced] | None:
    """ORDER BY embedding <=> q LIMIT k"""
    first = keys[0]
    if not (traced := tracer.trace(first.value, node) if first.value else None):
        return None
    order = limited(tracer, select, keys)
    if any(map(node.args.get, ("distinct", "group", "having"))):
        raise unsupported(_SEES_ALL_ROWS)
    window_keys = tuple(_window_key(tracer.words, at, first) for at in windows(tracer, select))
    return replace(order, keeps_ties=order.keeps_ties or bool(window_keys), window_keys=window_keys), traced


def _by_rank(tracer: Tracer, node: exp.Select, select: Select, keys: list[SortKey]) -> tuple[Order, Traced] | None:
    """row_number() OVER (ORDER BY embedding <=> q) AS place ... ORDER BY place LIMIT k"""
    words, rank = tracer.words, keys[0].value
    top = [words[at] for at in top_level(words, rank)]
    if keys[0].is_descending or top[1:] != ["(", "over", "("] or words[rank[0] : rank[3]] not in _RANKS:
        return None
    if words[rank[5] : rank[5] + 2] != ("order", "by"):
        return None
    key, *direction = _sort_key(words, split(words, rank[7:-1], ",")[0])
    return _by_distance(tracer, node, select, [SortKey(key, key, *direction), *keys[1:]])


def _by_best_of_group(
    tracer: Tracer, node: exp.Select, select: Select, keys: list[SortKey]
) -> tuple[Order, Traced] | None:
    """GROUP BY parent ORDER BY min(embedding <=> q) LIMIT k"""
    words, first, clauses = tracer.words, keys[0], select.clauses
    best = "max" if first.is_descending else "min"
    if "group" not in clauses or [words[at] for at in top_level(words, first.value)] != [best, "("]:
        return None
    if not (traced := tracer.trace(value := first.value[2:-1], node)):
        return None
    outputs = [*clauses["select"], *clauses["order"]]
    aggregates = [at for at in outputs if words[at : at + 2] == (best, "(")]
    values = tuple(
        range(at + 2, next(end for end in top_level(words, range(at + 2, len(words))) if words[end] == ")"))
        for at in aggregates
    )
    rest = [words[at] for at in outputs if not any(span.start - 2 <= at <= span.stop for span in values)]
    if (
        node.args.get("having")
        or node.args.get("distinct")
        or "(" in rest
        or best not in tracer.scopes.catalog.built_in
    ):
        raise unsupported(_SEES_ALL_ROWS)
    groups = tuple(_grouped(tracer, node, span) for span in split(words, clauses["group"], ","))
    order = replace(limited(tracer, select, keys), key=value, value=value, window_keys=values)
    return _of_groups(tracer, order, groups), traced


def _by_first_of_group(
    tracer: Tracer, node: exp.Select, select: Select, keys: list[SortKey]
) -> tuple[Order, Traced] | None:
    """FROM (SELECT DISTINCT ON (parent) ... ORDER BY parent, d) best ORDER BY d LIMIT k"""
    words, listed = tracer.words, select.clauses["select"]
    if words[listed.start : listed.start + 3] != ("distinct", "on", "("):
        return None
    count = len(split(words, range(listed.start + 3, [*top_level(words, listed)][3] - 1), ","))
    outer, outer_select = tracer.sole_reader(node) or (None, None)
    if not (outer and outer_select) or len(keys) <= count or not (nearest := keys[count]).value:
        return None
    if not (outer_keys := sort_keys(tracer, outer, outer_select)) or not (traced := tracer.trace(nearest.value, node)):
        return None
    reference = (column := tracer.column_at(outer_keys[0].value)) and tracer.scopes.resolve(column)
    shown = reference and reference.output.inputs and tracer.written(reference.output.inputs[0])
    takes_all = select.clauses.keys() <= {"select", "from", "where", "order"} and not windows(tracer, select)
    passes_all = outer_select.clauses.keys() <= {"select", "from", "order", "limit", "offset", "fetch"}
    is_plain = passes_all and not outer.args.get("distinct") and not windows(tracer, outer_select)
    if not (shown and takes_all and is_plain and outer_keys[0][2:] == nearest[2:]):
        raise unsupported(_SEES_ALL_ROWS)
    _check_no_spreading(tracer, select)
    order = limited(tracer, outer_select, outer_keys)
    order = replace(order, key=nearest.value, value=nearest.value, window_keys=(shown,))
    return _of_groups(tracer, order, tuple(key.value for key in keys[:count])), traced


def _of_groups(tracer: Tracer, order: Order, groups: tuple[range, ...]) -> Order:
    if not all(groups):
        raise unsupported(_SEES_ALL_ROWS)
    check_repeatable(tracer, groups)
    return replace(order, groups=groups)


def sort_keys(tracer: Tracer, node: exp.Select, select: Select) -> list[SortKey]:
    if not (select.clauses.get("order") and node.args.get("order")):
        return []
    read = (_sort_key(tracer.words, span) for span in split(tracer.words, select.clauses["order"], ","))
    return [SortKey(key, _selected(tracer, node, key), descends, nulls) for key, descends, nulls in read]


def _sort_key(words: Shape, span: range) -> tuple[range, bool, bool]:
    """The key, whether it descends, and whether NULLs come first."""
    nulls = words[span.stop - 1] if len(span) > 2 and words[span.stop - 2] == "nulls" else None
    span = span[:-2] if nulls else span
    direction = (
        words[span.stop - 1] if words[span.stop - 1] in ("asc", "desc") and words[span.stop - 2] != "." else None
    )
    return span[:-1] if direction else span, direction == "desc", nulls == "first" if nulls else direction == "desc"


def _selected(tracer: Tracer, node: exp.Select, key: range) -> range:
    """The entry of the select list that a sort key names by position or alias, or else the key. Empty if in doubt."""
    if len(inner := unbracketed(tracer.words, key)) != 1:
        return key
    (token,) = tokenize(tracer.words[inner.start])
    if token.text.isdigit():
        before = node.expressions[: int(token.text)]
        is_certain = 0 < int(token.text) == len(before) and not any(item.is_star for item in before)
        return (is_certain and tracer.written(before[-1].unalias())) or key[:0]
    named = [output for output in tracer.scopes.outputs(node) if output.name == token.name]
    own = [part for output in named for part in output.inputs if part.parent_select is node]
    return (tracer.written(own[0]) or key[:0]) if own else key


def _grouped(tracer: Tracer, node: exp.Select, key: range) -> range:
    """Unlike ORDER BY, GROUP BY takes a table's column before an alias. Empty for all but columns."""
    if tracer.words[key.start].isdigit():
        key = _selected(tracer, node, key)
    reference = (column := tracer.column_at(key) if key else None) and tracer.scopes.resolve(column)
    return key if reference and any(output is reference.output for output in reference.source.outputs) else key[:0]


def limited(tracer: Tracer, select: Select, keys: Sequence[SortKey]) -> Order:
    words, clauses = tracer.words, select.clauses
    count, offset = clauses.get("limit"), clauses.get("offset")
    if fetch := clauses.get("fetch"):
        count = fetch[1 : -3 if words[fetch.stop - 1] == "ties" else -2]
    elif not count or words[count.start] in ("all", "null"):
        raise unsupported("it has no LIMIT, so it sorts all rows")
    if offset and words[offset.stop - 1] in ("row", "rows"):
        offset = offset[:-1]
    if not all(tracer.is_constant(span) or read_count(tracer, span) for span in (count, offset or count)):
        raise unsupported("its LIMIT or OFFSET depends on rows")
    if next((word for word in words[select.span.stop :] if word != ")"), "") == "offset":
        raise unsupported("its OFFSET stands outside its brackets")
    _check_no_spreading(tracer, select)
    check_repeatable(tracer, [*(key.key for key in keys[1:]), count, offset or count])
    keeps_ties = len(keys) > 1 or bool(fetch and words[fetch.stop - 1] == "ties")
    return Order(*keys[0], keeps_ties, count, offset)


def _check_no_spreading(tracer: Tracer, select: Select) -> None:
    outputs = " ".join(text_of(tracer.words, select.clauses[name]) for name in ("select", "order"))
    if spreading := sorted(called_names(tokenize(outputs)) & tracer.scopes.catalog.set_returning):
        raise unsupported(f"{spreading[0]} may give any number of rows for one")


def windows(tracer: Tracer, select: Select) -> list[int]:
    outputs = (*select.clauses["select"], *select.clauses["order"])
    return [at for at in outputs if tracer.words[at - 1 : at + 1] == (")", "over")]


def _window_key(words: Shape, over: int, first: SortKey) -> range:
    """A rank in the search's own order looks only at the rows before it. Each execution compares the keys."""
    if words[over - 3 : over] in _RANKS and words[over + 1 : over + 4] == ("(", "order", "by"):
        closing = next(at for at in top_level(words, range(over + 4, len(words))) if words[at] == ")")
        key, *direction = _sort_key(words, split(words, range(over + 4, closing), ",")[0])
        if (*direction,) == first[2:]:
            return key
    raise unsupported("a window function in it sees all rows before the LIMIT")
