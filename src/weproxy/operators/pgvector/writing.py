"""The SQL that restricts one search to its shortlist.

The condition is `key = ANY (keys)`, and the statement works out the keys for itself. It walks the shortlist in order,
and takes the rows that pass its own joins and filters. If they fill the LIMIT, or the bound lies beyond a threshold, no
other row can matter. Otherwise it gets the keys from the original search. Where no filter can drop a row and no row has
changed, the kernel's own scores are the proof, and nothing is walked.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache

from weproxy.operators.pgvector.searches import Search, Threshold
from weproxy.sql.clauses import text_of
from weproxy.sql.lexer import Token
from weproxy.sql.shape import MOST_PARAMETERS, Template
from weproxy.sql.splice import Edits

HINT = MOST_PARAMETERS + 1  # its placeholder in templates


class Form(Enum):
    SHORTLIST = auto()
    POOL = auto()  # the proxy searches only the rows that passed the filters
    SCAN = auto()  # there is no shortlist, and Postgres searches without a vector index


@dataclass(frozen=True)
class Writer:
    search: Search
    thresholds: tuple[Threshold, ...]  # those that bound the search's own distance in this execution
    form: Form

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(search: Search, thresholds: tuple[Threshold, ...], form: Form) -> "Writer":
        return Writer(search, thresholds, form)

    def restrict(self, edits: Edits, tokens: Sequence[Token], own: Mapping[int, str]) -> None:
        search, condition = self.search, self._condition.text(tokens, own)
        if where := search.select.clauses.get("where"):
            edits.wrap(where, "(", f") AND {condition} ")
        else:
            edits.wrap(search.select.clauses["from"], after=f" WHERE {condition} ")
        for bracket in search.inlined if self.form is not Form.SCAN else ():
            edits.wrap(range(bracket, bracket + 1), " NOT MATERIALIZED ")
        self.bypass_index(edits, tokens, own)

    def bypass_index(self, edits: Edits, tokens: Sequence[Token], own: Mapping[int, str]) -> None:
        """A vector index must not serve the order, as it would drop rows."""
        if (order := self.search.order) and not order.groups:
            for key in {order.key, *order.window_keys}:
                edits.wrap(key, "(", ") + 0 ")
            for at in order.key if order.key != order.value else ():
                edits.replace(at, self._sort_value.text(tokens, own) if at == order.key.start else "")

    def break_ties(self, edits: Edits) -> None:
        if (order := self.search.order) and not order.groups:
            words = self.search.tracer.words
            windows = (range(key.start, words.index(")", key.stop)) for key in order.window_keys)
            for sorting in (self.search.select.clauses["order"], *windows):
                edits.wrap(sorting, after=f", {', '.join(self.search.key)} ")

    @property
    def shortlist(self) -> str:
        """A FROM item with one row."""
        strangers = f"'{{}}'::{self.keys_type}"
        if self.form is Form.POOL:  # the hint says nothing of rows that the proxy did not search
            searched = f"pg_catalog.unnest((SELECT ${HINT} ->> 'pool')::{self.keys_type})"
            strangers = f"ARRAY(SELECT {self.key} {self.rows(self.pool_conditions)} EXCEPT SELECT {searched})"
        columns = "weproxy_keys, weproxy_lists, weproxy_bound, weproxy_is_final, weproxy_on_miss"
        return f"weproxy.shortlist((SELECT ${HINT}), {self.sent}, {strangers}) weproxy_shortlist ({columns})"

    @property
    def tried(self) -> str:
        """A FROM item with one row: the keys that may matter, and how many rows count towards the LIMIT."""
        search, conditions = self.search, self.search.conditions
        listed = f"(weproxy_lists OPERATOR(pg_catalog.->>) 0)::{self.keys_type}"
        if not search.order:
            return f"(SELECT {listed}, 0) weproxy_tried (weproxy_taken, weproxy_found)"
        if search.has_groups:  # in a FILTER, the distance is computed for no row for which the original would not
            order, rows = (
                search.order,
                self.rows(conditions, self.is_among(f"pg_catalog.array_cat({listed}, weproxy_keys)")),
            )
            comparison = f"{'>' if order.is_descending else '<'} {search.traced.measure.of('weproxy_bound')}"
            groups = f"pg_catalog.count(DISTINCT ROW({', '.join(map(self.text, order.groups))}))"
            found = f"{groups} FILTER (WHERE ({self.text(order.value)}) {comparison})"
            if order.has_nulls_first:  # a group whose only candidate is a NULL would seem to have no other row
                found = f"CASE WHEN pg_catalog.bool_or(({self.text(order.value)}) IS NULL) THEN 0 ELSE {found} END"
            counted = f"SELECT {found} {rows}"
            return f"(SELECT {listed}, ({counted})) weproxy_tried (weproxy_taken, weproxy_found)"
        chunks = "pg_catalog.jsonb_array_elements_text(weproxy_lists)"
        walk = search.column.key.walk(
            chunks,
            lambda keys: self.rows(conditions, self.is_among(keys)),
            self.key,
            "weproxy_keys",
            self._opaque_needed,
        )
        walked = f"(SELECT {walk}::{self.keys_type} OFFSET 0) weproxy_walked (weproxy_taken)"
        return f"(SELECT *, pg_catalog.cardinality(weproxy_taken) AS weproxy_found FROM {walked}) weproxy_tried"

    @property
    def counts(self) -> tuple[str, str]:
        """The LIMIT and the OFFSET."""
        order = self.search.order
        assert order
        offset = f"coalesce(({self.text(order.offset)})::bigint, 0)" if order.offset else "0"
        return f"({self.text(order.count) or 1})::bigint", offset

    @property
    def is_proven(self) -> str:
        beyond = (f"{threshold.measure.of('weproxy_bound')} IS NOT TRUE" for threshold in self.thresholds)
        filled = [f"weproxy_found >= {self._needed}"] if self.search.order else []
        return " OR ".join(["weproxy_bound = 'Infinity'", *beyond, *filled])

    def sorting(self, disguise: str, is_opaque: bool = False) -> str:
        """Empty where the search needs all rows that pass."""
        if not (order := self.search.order) or order.groups:
            return ""
        direction = f"{'DESC' if order.is_descending else 'ASC'} NULLS {'FIRST' if order.has_nulls_first else 'LAST'}"
        needed = self._opaque_needed if is_opaque else self._needed
        limit = f"FETCH FIRST {needed} ROWS {'WITH TIES' if order.keeps_ties and disguise else 'ONLY'}"
        return f"ORDER BY ({self.text(order.value)}){disguise} {direction} {limit}"

    @property
    def sent(self) -> str:
        """COALESCE gives a constant the type that the operator gives it."""
        kind = f"{self.search.column.schema}.{'halfvec' if self.search.traced.is_half else 'vector'}"
        return f"weproxy.sent(coalesce({self.text(self.search.traced.query)}, NULL::{kind}))"

    @property
    def keys_type(self) -> str:
        return self.search.column.key.array_type

    @property
    def key(self) -> str:
        return self.search.column.key.value(self.search.key)

    def is_among(self, keys: str) -> str:
        return self.search.column.key.is_among(self.search.key, keys)

    @property
    def pool_conditions(self) -> list[range]:
        others = [*self.search.correlated_filters, *(threshold.span for threshold in self.search.thresholds)]
        return [span for span in self.search.conditions if span not in others]

    def rows(self, conditions: Sequence[range], *more: str) -> str:
        tests = [*(f"({self.text(span)})" for span in conditions), *more]
        return f"FROM {self.text(self.search.items)}" + f" WHERE {' AND '.join(tests)}" * bool(tests)

    def text(self, span: range) -> str:
        return text_of(self.search.tracer.words, span)

    @cached_property
    def _condition(self) -> Template:
        if self.form is Form.SCAN:  # Postgres drops this while it plans, but only after it has run any guard in it
            return Template(f"(${HINT} IS NULL OR true)")
        key, keys_type = self.key, self.keys_type
        proven = f"(SELECT pg_catalog.array_cat(weproxy_taken, weproxy_keys) FROM {self.tried} WHERE {self.is_proven})"
        hinted = f"CASE WHEN weproxy_is_final THEN weproxy_keys WHEN weproxy_bound IS NOT NULL THEN {proven} END"
        skipped = f"SELECT '{{}}'::{keys_type} FROM weproxy.miss(weproxy_on_miss, weproxy_bound)"
        original = f"SELECT {key} {self.rows(self.search.conditions)} {self.sorting(' + 0', is_opaque=True)}"
        otherwise = f"{skipped} UNION ALL (SELECT ARRAY({original})::{keys_type} OFFSET 0) LIMIT 1"
        return Template(self.is_among(f"(SELECT coalesce({hinted}, ({otherwise})) FROM {self.shortlist})::{keys_type}"))

    @cached_property
    def _sort_value(self) -> Template:
        assert self.search.order
        return Template(self.text(self.search.order.value))

    @property
    def _needed(self) -> str:
        return "({} + {})".format(*self.counts)

    @property
    def _opaque_needed(self) -> str:
        """If a parameter's value made a plan look cheaper, Postgres would plan each execution anew."""
        return f"(SELECT {self._needed})"


def restricted(writers: Sequence[Writer], hints: Sequence[str], tokens: Sequence[Token]) -> Edits:
    edits = Edits()
    for writer, hint in zip(writers, hints, strict=True):
        writer.restrict(edits, tokens, {HINT: hint})
    return edits
