"""Search a table whose partitions are foreign, by sending each the LIMIT that Postgres drops at a partitioned table.

The table becomes a UNION ALL of each partition's own nearest rows, to which the rest of the statement applies as it is.
postgres_fdw sends each arm whole, and fetches from all shards at once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from weproxy.errors import NotAccelerated, Scope, unsupported
from weproxy.operators.backend import Request
from weproxy.operators.pgvector.arguments import row_counts, rows_needed, valid_thresholds
from weproxy.operators.pgvector.orders import sort_keys
from weproxy.operators.pgvector.probes import Prober, Probes
from weproxy.operators.pgvector.repeatability import check_repeatable
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.pgvector.writing import Form, Writer
from weproxy.planner.estimates import plan_nodes
from weproxy.planner.plans import Plan, counted
from weproxy.sql.catalog import table_key
from weproxy.sql.clauses import text_of
from weproxy.sql.lexer import Token, called_names, quoted, tokenize
from weproxy.sql.shape import Template
from weproxy.sql.splice import Edits

_SYSTEM_COLUMNS = frozenset({"tableoid", "ctid", "xmin", "xmax", "cmin", "cmax"})
_FIXED_IN_A_TRANSACTION = frozenset({"now", "current_setting", "in", "any", "and", "or", "not", "cast"})
_FALSE_BUT_LIKELY = " OR (SELECT 0) <> 0"  # a shard gets the 0 as a parameter, and plans without this


class _Shard(NamedTuple):
    """As weproxy.shards has it."""

    name: str
    full_name: str
    is_readable: bool
    takes_distances: bool


@dataclass(frozen=True)
class ShardedSearch:
    items: range
    text: str  # a template, for their place
    plan: Plan

    def apply(self, edits: Edits, tokens: Sequence[Token]) -> None:
        for at in self.items:
            edits.replace(at, Template(self.text).text(tokens, {}) if at == self.items.start else "")


async def search_shards(search: Search, prober: Prober) -> ShardedSearch:
    alias, columns = _alias_and_columns(search)
    writer = Writer.of(search, valid_thresholds(search, prober.values), Form.SCAN)
    if (counts := row_counts(search, prober.values)) is None:
        raise unsupported("its LIMIT is no constant or parameter")
    sorted_by, sorting = _sorting(search, first=len(columns) + 1)
    listed, (shards, total) = ", ".join(map(quoted, columns)), await _shards(writer, prober)
    # An arm with a column that the union lacks, or with a condition from outside, would not be asked in parallel.
    arms = " UNION ALL ".join(
        f"(SELECT {listed}, {', '.join(sorted_by)} FROM {shard.full_name} {alias} WHERE {_conditions(writer, shard)}"
        f" ORDER BY {sorting} LIMIT {rows_needed(*counts)})"
        for shard in shards
    )
    names = ", ".join([listed, *(f"weproxy_key_{place}" for place in range(len(sorted_by)))])
    union = f"(SELECT {listed} FROM ({arms}{' OFFSET 0' * (len(shards) > 1)}) weproxy_shards ({names})) {alias}"
    plan = Plan(True, f"its LIMIT goes to {len(shards):,} of {counted(total, 'partition')}")
    return ShardedSearch(search.items, union, plan)


def _alias_and_columns(search: Search) -> tuple[str, list[str]]:
    """The table's name in the statement, and those of its columns that the statement may use."""
    words, span, table = search.tracer.words, search.select.span, search.traced.target.table
    relation, alias = search.tracer.scopes.catalog.relation(table), search.traced.target.source.name
    is_bare = {"(", "*", "only"}.isdisjoint(words[search.items.start : search.items.stop])
    if search.is_join or search.has_filtering_from or not (is_bare and relation and alias):
        raise unsupported("its FROM has more than the sharded table")
    names = {at: tokenize(words[at])[0].name for at in span if at not in search.items}
    # After the alias and a dot, a name that is no column is a function of the whole row.
    is_whole_row = any(
        words[at + 1 : at + 2] != (".",) or not (words[at + 2] == "*" or names.get(at + 2) in relation.columns)
        for at, name in names.items()
        if name == alias and (words[at - 1] != "." or words[at + 1 : at + 2] == (".",))
    )
    if is_whole_row or _SYSTEM_COLUMNS.intersection(names.values()):
        raise unsupported("it uses a system column or a whole row of the sharded table")
    has_star = any(words[at - 1] == "." or words[at + 1] in (",", "from", "into") for at in span if words[at] == "*")
    return quoted(alias), [column for column in relation.columns if has_star or column in names.values()]


def _conditions(writer: Writer, shard: _Shard) -> str:
    """postgres_fdw keeps a LIMIT to itself if it expects few rows, as it does of any filter without statistics."""
    thresholds = [threshold.span for threshold in writer.thresholds]
    return (
        " AND ".join(
            f"(({writer.text(span)}){_FALSE_BUT_LIKELY * (shard.takes_distances and span not in thresholds)})"
            for span in writer.search.conditions
        )
        or "true"
    )


def _sorting(search: Search, first: int) -> tuple[list[str], str]:
    """The sort keys as entries of a select list, and an ORDER BY for those, if the first has that position."""
    words, order = search.tracer.words, search.order
    if order is None:
        raise unsupported("Postgres sends its threshold to the shards itself")
    keys = sort_keys(search.tracer, search.node, search.select)
    has_ties = "fetch" in search.select.clauses and words[search.select.clauses["fetch"].stop - 1] == "ties"
    if order.groups or order.window_keys or has_ties or not all(key.value for key in keys):
        raise unsupported("postgres_fdw cannot send its groups, windows, ties or sort keys to a shard")
    check_repeatable(search.tracer, [key.value for key in keys])
    directions = (
        f"{'DESC' if key.is_descending else 'ASC'} NULLS {'FIRST' if key.has_nulls_first else 'LAST'}" for key in keys
    )
    sorting = ", ".join(f"{place} {direction}" for place, direction in enumerate(directions, first))
    return [f"({text_of(words, key.value)})" for key in keys], sorting


async def _shards(writer: Writer, prober: Prober) -> tuple[list[_Shard], int]:
    """The partitions that Postgres does not prune, and the number of all."""
    search = writer.search
    request = Request.of("SELECT weproxy.shards($1)", table_key(search.traced.target.table).encode())
    ((reply,),) = await prober.execution.fetch(request)
    shards = [_Shard(*fields) for fields in orjson.loads(reply or b"")]
    nodes = [*plan_nodes((await prober.ask(Probes.of(writer).estimate))[0]["Plan"])] if search.conditions else []
    takes_all = not nodes or not _shows_partitions(writer, nodes)
    scanned = {node.get("Relation Name") for node in nodes}
    if not (kept := [shard for shard in shards if takes_all or shard.name in scanned]):
        raise NotAccelerated("no partition has rows for it", Scope.EXECUTION)
    if not all(shard.is_readable for shard in kept):
        raise NotAccelerated("the role may not read all of the table and of each partition", Scope.SESSION)
    if not any(shard.takes_distances for shard in kept):
        raise NotAccelerated("its foreign servers lack the option extensions 'vector'", Scope.EXECUTION)
    names = {shard.name for shard in kept}
    if any(
        "Filter" in node for node in nodes if node["Node Type"] == "Foreign Scan" and node.get("Relation Name") in names
    ):
        raise NotAccelerated("postgres_fdw cannot send one of its conditions to the shards", Scope.EXECUTION)
    return kept, len(shards)


def _shows_partitions(writer: Writer, nodes: Sequence[Mapping[str, Any]]) -> bool:
    """Whether a probe's plan names each partition that the statement itself could read."""
    search, tracer = writer.search, writer.search.tracer
    if any(node["Node Type"] == "Foreign Scan" and "Relation Name" not in node for node in nodes):  # a remote join
        return False
    names = tracer.names_in(*search.conditions)
    if search.node.parent and not all(tracer.is_column_of(name, search.traced.target.source) for name in names):
        return False  # an outer query's value may be a constant only in the probe
    called = called_names(tokenize(" ".join(map(writer.text, search.conditions)))) - _FIXED_IN_A_TRANSACTION
    return called <= tracer.scopes.catalog.immutable or not any(node.get("Subplans Removed") for node in nodes)
