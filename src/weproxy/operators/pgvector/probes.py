"""What the checked path asks Postgres about one search."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import orjson
from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.metric import has_distance
from weproxy.operators.backend import Request
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import left_hint
from weproxy.operators.pgvector.filters import Condition
from weproxy.operators.pgvector.writing import HINT, Writer
from weproxy.operators.probing import probe_request, probe_result
from weproxy.operators.values import Values
from weproxy.sql.lexer import quoted, string_literal, tokenize
from weproxy.sql.printing import Printer
from weproxy.sql.probe_builder import ProbeBuilder
from weproxy.sql.shape import Template

_MOST, _KEYS, _TABLE, _MIRROR = range(HINT + 1, HINT + 5)
_WHOLE = "OFFSET 1"  # a plan then has a Limit node, by which to find it
_OUTER_ROWS_SAMPLED = 4


@dataclass(frozen=True)
class Prober:
    """Runs probes with the values of one execution."""

    values: Values
    execution: ExecutionContext
    ticket: int

    async def ask(
        self,
        template: Template,
        most: int = 0,
        keys: str = "",
        table: str = "",
        mirror: object = None,
        after: Request | None = None,
    ) -> Any:
        own = {HINT: left_hint(self.ticket), _MOST: str(most), _TABLE: table}
        own |= {_KEYS: string_literal(keys), _MIRROR: string_literal(orjson.dumps(mirror).decode())}
        fillings = {number: text.replace("%", "%%") for number, text in own.items()}
        request = probe_request(template, self.values.tokens, self.values.parameters, fillings)
        *_, (reply,) = await self.execution.fetch(*filter(None, (after, request)))
        return probe_result(reply)


class Probes:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._search = writer, writer.search
        self._kept: dict[object, Template] = {}

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(writer: Writer) -> "Probes":
        return Probes(writer)

    @cached_property
    def queries(self) -> Template:
        """Gives the distinct query vectors, in binary form and base64."""
        rows = self._for_each_row(f"encode({self._writer.sent}, 'base64') AS sent", self._search.traced.query)
        return Template(f"SELECT json_agg(sent) FROM (SELECT DISTINCT * FROM ({rows}) rows LIMIT ${_MOST}) queries")

    @cached_property
    def row_counts(self) -> Template:
        """Gives LIMIT and OFFSET."""
        counts = "json_build_array({}, {})".format(*self._writer.counts)
        return Template(f"SELECT * FROM ({self._for_each_row(counts, *self._count_spans)}) counts LIMIT 1")

    @cached_property
    def estimate(self) -> Template:
        """Gives Postgres's plan for the exact search without its thresholds, as a sub-plan."""
        return self._explained(self._unbounded, self._writer.sorting(" + 0") or _WHOLE)

    @cached_property
    def own_plan(self) -> Template:
        """Gives its plan for the search as it is written."""
        return self._explained(self._search.conditions, self._writer.sorting(""))

    @cached_property
    def sample(self) -> Template:
        """Gives how many of some keys' rows pass the joins and filters."""
        rows = self._writer.rows(self._unbounded, self._writer.is_among(f"${_KEYS}::{self._writer.keys_type}"))
        counts = self._for_each_row(f"(SELECT count(*) {rows}) AS passed", *self._repeated)
        return Template(
            f"SELECT json_agg(passed) FROM (SELECT * FROM ({counts}) counts LIMIT {_OUTER_ROWS_SAMPLED}) few"
        )

    @cached_property
    def count(self) -> Template:
        """Gives how many rows pass the joins and filters."""
        counts = self._for_each_row(
            f"(SELECT count(*) {self._writer.rows(self._unbounded)}) AS passed", *self._repeated
        )
        return Template(f"SELECT to_json(passed) FROM ({counts}) counts LIMIT 1")

    @cached_property
    def pool_estimate(self) -> Template:
        return self._explained(self._writer.pool_conditions, _WHOLE)

    @cached_property
    def pool(self) -> Template:
        """Gives the keys of the rows that pass the joins, and the filters that hold for every query."""
        writer = self._writer
        keys = f"ARRAY(SELECT pg_catalog.concat({writer.key}) {writer.rows(writer.pool_conditions)} LIMIT ${_MOST})"
        rows = self._for_each_row(f"{keys} AS keys", self._search.items, *writer.pool_conditions)
        return Template(f"SELECT array_to_json(keys) FROM ({rows}) pool LIMIT 1")

    @cached_property
    def check(self) -> Template:
        """Gives, for each search that the statement will make, [digest, rows found, whether that is enough]."""
        writer = self._writer
        digest = f"encode(sha256({writer.sent}), 'base64')"
        counted = f"(SELECT json_build_array({digest}, weproxy_found, {writer.is_proven}) FROM {writer.tried})"
        outcome = f"SELECT {counted} FROM {writer.shortlist} WHERE weproxy_bound IS NOT NULL"
        rows = self._for_each_row(f"({outcome}) AS outcome", *self._repeated)
        return Template(f"SELECT json_agg(outcome) FROM (SELECT * FROM ({rows}) rows LIMIT ${_MOST}) outcomes")

    def passing(self, conditions: Sequence[Condition], among_some: bool) -> Template:
        """Gives [the keys that pass, the mirror's version that the snapshot has, the keys changed since that]."""
        if (form := (*(condition.span for condition in conditions), among_some)) not in self._kept:
            key, spans = self._search.column.key, [condition.span for condition in conditions]
            table, names = self._table_alone(conditions)
            tests = [f"({self._writer.text(span)})" for span in spans]
            tests += [key.is_among(names, f"${_KEYS}::{key.array_type}")] * among_some
            keys = (
                f"SELECT pg_catalog.concat({key.value(names)}) FROM {table} WHERE {' AND '.join(tests)} LIMIT ${_MOST}"
            )
            rows = self._for_each_row(f"ARRAY({keys}) AS keys", *spans)
            self._kept[form] = Template(f"""
                SELECT json_build_array(passing.keys, unseen.token, unseen.keys)
                FROM (SELECT * FROM ({rows}) rows LIMIT 1) passing, weproxy.unseen(${_MIRROR}) unseen""")
        return self._kept[form]

    def _table_alone(self, conditions: Collection[Condition]) -> tuple[str, Sequence[str]]:
        """A FROM item with all of the table's rows, under the names that the conditions use, and its key's columns."""
        target = self._search.traced.target
        if target.source.node is target.table and not target.table.alias:
            return f"${_TABLE}", [*map(quoted, target.column.key.columns)]
        keys = {f"weproxy_key_{place}": column for place, column in enumerate(target.column.key.columns)}
        shown = keys | {name: column for condition in conditions for name, column in condition.columns.items()}
        columns = ", ".join(f"{quoted(column)} AS {quoted(name)}" for name, column in shown.items())
        return f"(SELECT {columns} FROM ${_TABLE}) {quoted(target.source.name or 'weproxy_table')}", [*keys]

    @property
    def _unbounded(self) -> list[range]:
        bounding = [threshold.span for threshold in self._writer.thresholds]
        return [span for span in self._search.conditions if span not in bounding]

    @property
    def _count_spans(self) -> list[range]:
        order = self._search.order
        return [order.count, order.offset or order.count] if order else []

    @property
    def _repeated(self) -> list[range]:
        search = self._search
        ordering = [search.order.value, *search.order.groups, *self._count_spans] if search.order else []
        return [search.items, *search.conditions, search.traced.query, *ordering]

    def _explained(self, conditions: Sequence[range], ending: str) -> Template:
        keys = f"ARRAY(SELECT {self._writer.key} {self._writer.rows(conditions)} {ending})"
        return Template(f"EXPLAIN (FORMAT JSON) {self._for_each_row(keys, *self._repeated)}")

    def _for_each_row(self, projection: str, *used: range) -> str:
        """A query that gives `projection` for each row of the outer queries that these spans refer to."""
        search, tracer = self._search, self._search.tracer
        names: list[exp.Expr] = [*tracer.names_in(*used)]
        place, printer = search.node, Printer(tracer.scopes.budget)
        if search.is_join:  # the rows beside the table count as outer ones
            own = search.traced.target.source
            names = [name for name in names if not tracer.is_column_of(name, own)]
            place = search.node.expressions[0]
        for is_wide in (True,) if search.is_join else (False, True):
            query = ProbeBuilder(place, tracer.scopes, printer, is_wide).select(projection, names)
            outer = (printer.sql(part) for part in query.used[len(names) :] if not isinstance(part, exp.CTE))
            if not has_distance([token.text for sql in outer for token in tokenize(sql)]):
                return query.sql
        raise unsupported("its vectors come from another search")
