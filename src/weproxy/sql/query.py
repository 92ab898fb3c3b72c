"""The parse cache: a query's tree, and what is read from it without a catalog, by the query's shape."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock

from cachetools import LRUCache
from sqlglot import exp

from weproxy.errors import NotAccelerated, unsupported
from weproxy.sql.calls import Call, find_calls
from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Catalog, Names, table_key
from weproxy.sql.lexer import bracketed, tokenize
from weproxy.sql.shape import CANNOT_BE_PARSED, ParseTree, Placeholder, Shape, placeholders_in

LONGEST_CACHED = 20_000  # tokens; a longer query is rarely repeated, and its tree is large

_CACHED_TOKENS, _LEAST_WEIGHT = 200_000, 200


@dataclass(frozen=True, eq=False)
class ParsedQuery:
    shape: Shape
    parsed: ParseTree
    calls: Sequence[Call]  # that look like word operations; the catalog may yet show them to be the user's functions
    names: Names

    @cached_property
    def tables(self) -> Mapping[str, str]:
        """The bare name for each `table_key`."""
        return {key: table.name for table in self.parsed.tree.find_all(exp.Table) if (key := table_key(table))}

    @cached_property
    def placeholders(self) -> Sequence[Placeholder]:
        return placeholders_in(self.shape, range(len(self.shape)))

    @cached_property
    def is_nested(self) -> bool:
        return self.shape.count("select") > 1 or self.shape[0] != "select"

    @cached_property
    def writes(self) -> bool:
        return self.parsed.tree.find(exp.Insert, exp.Update, exp.Delete, exp.Merge) is not None

    def can_be_retried(self, catalog: Catalog) -> bool:
        """Whether a rollback undoes all that it does, and it would then do the same again."""
        locks = self.parsed.tree.find(exp.Into, exp.Lock)
        return locks is None and next(catalog.volatile_parts(self.names), None) is None

    def is_repeatable(self, catalog: Catalog) -> bool:
        """Whether it writes and locks nothing, and gives the same rows each time."""
        return not self.writes and self.can_be_retried(catalog)


_cache: LRUCache[Shape, tuple[int, ParsedQuery | str]] = LRUCache(_CACHED_TOKENS, lambda entry: entry[0])
_lock = Lock()


def is_parsed(shape: Shape) -> bool:
    """Whether `parse_query` would take no time."""
    return shape in _cache


def parse_query(shape: Shape) -> ParsedQuery:
    """Raises NotAccelerated."""
    with _lock:
        _, query = _cache.get(shape, (0, None))
    if query is None:
        try:
            query = _parse(shape)
        except NotAccelerated as decline:
            query = decline.reason  # the exception would keep its frames alive
        if len(shape) <= LONGEST_CACHED:
            with _lock:
                _cache[shape] = max(len(shape), _LEAST_WEIGHT), query
    if isinstance(query, str):
        raise unsupported(query)
    return query


def _parse(shape: Shape) -> ParsedQuery:
    parsed = ParseTree(shape)
    calls = list(find_calls(parsed.tree))
    _check_brackets(shape, parsed, calls)
    return ParsedQuery(shape, parsed, calls, Names.of(tokenize(" ".join(shape)), parsed.tree))


def _check_brackets(shape: Shape, parsed: ParseTree, calls: Sequence[Call]) -> None:
    """sqlglot forgives some of what Postgres does not, such as a missing bracket. Edits would then go astray."""
    budget = WorkBudget(len(shape), "it nests too many calls around long arguments")
    for call in calls:
        opening = parsed.position(call.name_node) + 1
        written, closing = bracketed(shape, opening)
        if (shape[opening], shape[closing]) != ("(", ")") or len(written) != len(call.arguments):
            raise unsupported(CANNOT_BE_PARSED)
        budget.spend(closing - opening)
