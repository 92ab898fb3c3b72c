"""Read what the advisor examines."""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import orjson

from weproxy.context.advice.holdout import Attributes
from weproxy.context.columns import RowRelation, TableColumn, columns_of, find_relations, read_groups, read_values
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection

SAMPLE_ROWS = 5000

_MOST_VALUES, _MOST_PAIRS, _MOST_RELATIONS, _MOST_TRIED = 8000, 20_000, 12, 1000
_MOST_ROWS_OF_A_VALUE, _LONGEST_FIELD = 3, 500

Rows = Mapping[str, Sequence[Mapping[str, str]]]


@dataclass(frozen=True)
class Sample:
    column: TableColumn
    values: Sequence[str]
    relations: Mapping[str, Sequence[Sequence[str]]]  # (value, group, label)
    reads: Mapping[str, Sequence[TableColumn]]  # for each relation

    @cached_property
    def tried(self) -> list[str]:
        """The values that trials work on, in random order."""
        return random.Random(0).sample(self.values, min(len(self.values), _MOST_TRIED))

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes(self.tried, self.relations)

    def relations_on(self, fields: Sequence[str]) -> list[str]:
        """Those that read any of these other columns of the table."""
        own = {(self.column.oid, name) for name in fields if name != self.column.name}
        return [name for name, reads in self.reads.items() if any((read.oid, read.name) in own for read in reads)]


def take_sample(connection: Connection, column: TableColumn) -> Sample:
    if not column.is_text or not column.is_readable:
        raise UserError(f"{column} holds no text" if column.is_readable else f"the role may not read {column}")
    if not (values := read_values(connection, column, _MOST_VALUES, SAMPLE_ROWS)):
        raise UserError(f"{column} has no values to examine")
    relations = [found for found in find_relations(connection, column) if found.is_categorical][:_MOST_RELATIONS]
    pairs = {found.name: read_groups(connection, found, _MOST_PAIRS, SAMPLE_ROWS) for found in relations}
    return Sample(column, values, pairs, {found.name: found.reads for found in relations})


def read_rows(connection: Connection, sample: Sample) -> Rows:
    """A few rows of each value, with those of the table's other text columns that a description can name."""
    column, rows = sample.column, defaultdict[str, list[Mapping[str, str]]](list)
    siblings = columns_of(connection, column.oid)
    fields = [siblings[name] for name in sample.relations if name in siblings and {*name}.isdisjoint("{}:![]")]
    if fields := [field for field in fields if field.is_text]:
        texts = (f"array_to_string({f.of('own')}, ', ')" if f.is_array else f.texts("own") for f in fields)
        row = ", ".join(f"left(coalesce({text}, ''), {_LONGEST_FIELD})" for text in texts)
        relation = RowRelation(column, "", False, "", f"json_build_array({row})::text", "''", fields)
        for value, found, _ in read_groups(connection, relation, _MOST_PAIRS, SAMPLE_ROWS):
            rows[value].append({field.name: text for field, text in zip(fields, orjson.loads(found), strict=True)})
    return {value: some[:: -(-len(some) // _MOST_ROWS_OF_A_VALUE)] for value, some in rows.items()}
