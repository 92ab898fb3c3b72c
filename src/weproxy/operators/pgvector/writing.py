"""The SQL for one search: the condition that restricts it to its shortlist, and the probes that lead to that.

The condition is `key = ANY (keys)`, and the statement works out the keys for itself. It counts the shortlist's rows
that pass its own joins and filters and are nearer than the bound. If they fill the LIMIT, or the bound lies beyond a
threshold, no other row can matter. Otherwise it gets the keys from the original search. Where no filter can drop a row
and no row has changed, the kernel's own scores are the proof, and nothing is counted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.operators.pgvector.searches import Search, Threshold, has_distance
from weproxy.sql.clauses import text_of
from weproxy.sql.lexer import Token, tokenize
from weproxy.sql.printing import Printer
from weproxy.sql.probe_builder import ProbeBuilder
from weproxy.sql.shape import MOST_PARAMETERS, Template
from weproxy.sql.splice import Edits

HINT, MOST = MOST_PARAMETERS + 1, MOST_PARAMETERS + 2  # the proxy's own placeholders in templates

_WHOLE = "OFFSET 1"  # a plan then has a Limit node, by which to find it


@dataclass(frozen=True)
class Writer:
    search: Search
    thresholds: tuple[Threshold, ...]  # those that bound the search's own distance in this execution
    has_pool: bool  # the proxy searches only the rows that passed the filters

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(search: Search, thresholds: tuple[Threshold, ...], has_pool: bool) -> "Writer":
        return Writer(search, thresholds, has_pool)

    def restrict(self, edits: Edits, tokens: Sequence[Token], own: Mapping[int, str]) -> None:
        search, condition = self.search, self._condition.text(tokens, own)
        if where := search.select.clauses.get("where"):
            edits.wrap(where, "(", f") AND {condition} ")
        else:
            edits.wrap(self._from, after=f" WHERE {condition} ")
        for bracket in search.inlined:
            edits.wrap(range(bracket, bracket + 1), " NOT MATERIALIZED ")
        if order := search.order:  # a vector index must not serve the order, as it would drop rows of the shortlist
            for key in (order.key, *order.window_keys):
                edits.wrap(key, "(", ") + 0 ")
            for at in order.key if order.key != order.value else ():
                edits.replace(at, self._sort_value.text(tokens, own) if at == order.key.start else "")

    def break_ties(self, edits: Edits) -> None:
        if order := self.search.order:
            words = self.search.tracer.words
            windows = (range(key.start, words.index(")", key.stop)) for key in order.window_keys)
            for sorting in (self.search.select.clauses["order"], *windows):
                edits.wrap(sorting, after=f", {', '.join(self.search.key)} ")

    @cached_property
    def queries(self) -> Template:
        """Gives the distinct query vectors, in binary form and base64."""
        rows = self._for_each_row(f"encode({self._sent}, 'base64') AS sent", self.search.traced.query)
        return Template(f"SELECT json_agg(sent) FROM (SELECT DISTINCT * FROM ({rows}) rows LIMIT ${MOST}) queries")

    @cached_property
    def row_counts(self) -> Template:
        """Gives LIMIT and OFFSET."""
        return Template("SELECT json_build_array({}, {})".format(*self._counts))

    @cached_property
    def estimate(self) -> Template:
        """Gives Postgres's plan for the search without its thresholds, as a sub-plan."""
        bounding = [threshold.span for threshold in self.thresholds]
        return self._explained([span for span in self.search.conditions if span not in bounding], self._sorting(""))

    @cached_property
    def pool_estimate(self) -> Template:
        return self._explained(self._pool_conditions, _WHOLE)

    @cached_property
    def pool(self) -> Template:
        """Gives the keys of the rows that pass the joins, and the filters that hold for every query."""
        keys = f"ARRAY(SELECT pg_catalog.concat({self._key}) {self._rows(self._pool_conditions)} LIMIT ${MOST}) AS keys"
        rows = self._for_each_row(keys, self._from, *self._pool_conditions)
        return Template(f"SELECT array_to_json(keys) FROM ({rows}) pool")

    @cached_property
    def check(self) -> Template:
        """Gives, for each search that the statement will make, [digest, rows found, whether that is enough]."""
        digest = f"encode(sha256({self._sent}), 'base64')"
        counted = self._over_candidates(f"json_build_array({digest}, {self._found}, {self._is_proven})")
        outcome = f"SELECT {counted} FROM {self._shortlist} WHERE weproxy_bound IS NOT NULL"
        rows = self._for_each_row(f"({outcome}) AS outcome", *self._repeated)
        return Template(f"SELECT json_agg(outcome) FROM (SELECT * FROM ({rows}) rows LIMIT ${MOST}) outcomes")

    @cached_property
    def _condition(self) -> Template:
        key, keys_type = self._key, self._keys_type
        proven = self._over_candidates(
            f"CASE WHEN {self._is_proven} THEN coalesce(pg_catalog.array_agg({key}), '{{}}') END"
        )
        hinted = f"CASE WHEN weproxy_is_final THEN weproxy_keys WHEN weproxy_bound IS NOT NULL THEN {proven} END"
        skipped = f"SELECT '{{}}'::{keys_type} FROM weproxy.miss(weproxy_on_miss, weproxy_bound)"
        original = f"SELECT {key} {self._rows(self.search.conditions)} {self._sorting(' + 0')}"
        otherwise = f"{skipped} UNION ALL (SELECT ARRAY({original})::{keys_type} OFFSET 0) LIMIT 1"
        keys = f"(SELECT coalesce({hinted}, ({otherwise})) FROM {self._shortlist})::{keys_type}"
        return Template(self._is_among(keys))

    @cached_property
    def _sort_value(self) -> Template:
        assert self.search.order
        return Template(self._text(self.search.order.value))

    @property
    def _shortlist(self) -> str:
        """A FROM item with one row."""
        key, strangers = self._key, f"'{{}}'::{self._keys_type}"
        if self.has_pool:  # the hint says nothing of rows that the proxy did not search
            searched = f"pg_catalog.unnest((SELECT ${HINT} ->> 'pool')::{self._keys_type})"
            strangers = f"ARRAY(SELECT {key} {self._rows(self._pool_conditions)} EXCEPT SELECT {searched})"
        columns = "weproxy_keys, weproxy_bound, weproxy_is_final, weproxy_on_miss"
        return f"weproxy.shortlist((SELECT ${HINT}), {self._sent}, {strangers}) weproxy_shortlist ({columns})"

    def _over_candidates(self, aggregate: str) -> str:
        return f"(SELECT {aggregate} {self._rows(self.search.conditions, self._is_among('weproxy_keys'))})"

    @property
    def _counts(self) -> tuple[str, str]:
        """The LIMIT and the OFFSET."""
        order = self.search.order
        assert order
        offset = f"coalesce(({self._text(order.offset)})::bigint, 0)" if order.offset else "0"
        return f"({self._text(order.count) or 1})::bigint", offset

    @property
    def _needed(self) -> str:
        return "({} + {})".format(*self._counts)

    @property
    def _found(self) -> str:
        """In a FILTER, the distance is computed for no row for which the original would not compute it."""
        if not (order := self.search.order):
            return "pg_catalog.count(*)"
        comparison = f"{'>' if order.is_descending else '<'} {self.search.traced.measure.of('weproxy_bound')}"
        return f"pg_catalog.count(*) FILTER (WHERE ({self._text(order.value)}) {comparison})"

    @property
    def _is_proven(self) -> str:
        beyond = (f"{threshold.measure.of('weproxy_bound')} IS NOT TRUE" for threshold in self.thresholds)
        filled = [f"{self._found} >= {self._needed}"] if self.search.order else []
        return " OR ".join(["weproxy_bound = 'Infinity'", *beyond, *filled])

    def _sorting(self, disguise: str) -> str:
        if not (order := self.search.order):
            return "" if disguise else _WHOLE
        direction = f"{'DESC' if order.is_descending else 'ASC'} NULLS {'FIRST' if order.has_nulls_first else 'LAST'}"
        limit = f"FETCH FIRST {self._needed} ROWS {'WITH TIES' if order.keeps_ties else 'ONLY'}"
        return f"ORDER BY ({self._text(order.value)}){disguise} {direction} {limit}"

    @property
    def _sent(self) -> str:
        """COALESCE gives a constant the type that the operator gives it."""
        kind = f"{self.search.column.schema}.{'halfvec' if self.search.is_half else 'vector'}"
        return f"weproxy.sent(coalesce({self._text(self.search.traced.query)}, NULL::{kind}))"

    @property
    def _keys_type(self) -> str:
        return self.search.column.key.array_type

    @property
    def _key(self) -> str:
        return self.search.column.key.value(self.search.key)

    def _is_among(self, keys: str) -> str:
        return self.search.column.key.is_among(self.search.key, keys)

    @property
    def _from(self) -> range:
        return self.search.select.clauses["from"]

    @property
    def _pool_conditions(self) -> list[range]:
        others = [*self.search.correlated_filters, *(threshold.span for threshold in self.search.thresholds)]
        return [span for span in self.search.conditions if span not in others]

    @property
    def _repeated(self) -> list[range]:
        search = self.search
        return [self._from, *search.conditions, search.traced.query, *([search.order.value] if search.order else [])]

    def _rows(self, conditions: Sequence[range], *more: str) -> str:
        tests = [*(f"({self._text(span)})" for span in conditions), *more]
        return f"FROM {self._text(self._from)}" + f" WHERE {' AND '.join(tests)}" * bool(tests)

    def _explained(self, conditions: Sequence[range], ending: str) -> Template:
        keys = f"ARRAY(SELECT {self._key} {self._rows(conditions)} {ending})"
        return Template(f"EXPLAIN (FORMAT JSON) {self._for_each_row(keys, *self._repeated)}")

    def _for_each_row(self, projection: str, *used: range) -> str:
        """A query that gives `projection` for each row of the outer queries that these spans refer to."""
        tracer = self.search.tracer
        names: list[exp.Expr] = [*tracer.names_in(*used)]
        printer = Printer(tracer.scopes.budget)
        for is_wide in (False, True):
            query = ProbeBuilder(self.search.node, tracer.scopes, printer, is_wide).select(projection, names)
            outer = (printer.sql(part) for part in query.used[len(names) :] if not isinstance(part, exp.CTE))
            if not has_distance([token.text for sql in outer for token in tokenize(sql)]):
                return query.sql
        raise unsupported("its vectors come from another search")

    def _text(self, span: range) -> str:
        return text_of(self.search.tracer.words, span)


def restricted(writers: Sequence[Writer], hints: Sequence[str], tokens: Sequence[Token]) -> Edits:
    edits = Edits()
    for writer, hint in zip(writers, hints, strict=True):
        writer.restrict(edits, tokens, {HINT: hint})
    return edits
