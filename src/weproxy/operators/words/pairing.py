"""Turn a join by similarity into one with the list of similar pairs, which is one batch and which Postgres can hash.

FROM a JOIN b ON cosine_similarity(a.x, b.y) > 0.8
FROM a JOIN b ON (a.x, b.y) IN (SELECT query, target FROM weproxy.similar_pairs(
  ARRAY(SELECT a.x FROM a), ARRAY(SELECT b.y FROM b), 0.8) WHERE similarity > 0.8)
"""

from collections.abc import Sequence
from contextlib import suppress

from sqlglot import exp

from weproxy.errors import NotAccelerated
from weproxy.operators.pgvector.repeatability import check_repeatable
from weproxy.operators.words.written import WrittenCalls
from weproxy.sql.calls import Call
from weproxy.sql.clauses import Select, conjuncts, inner_joins, opening_of
from weproxy.sql.limits import may_stop_early
from weproxy.sql.probe_builder import conjuncts_of, sources_of
from weproxy.sql.scopes import Source, from_items
from weproxy.sql.splice import Edits

_MIRRORED = {"<": ">", "<=": ">="}
_KEEP_MOST_PAIRS = (exp.LT, exp.LTE, exp.GT, exp.GTE, exp.NEQ)


class Pairer:
    def __init__(self, written: WrittenCalls, edits: Edits, hint: str) -> None:
        self._written, self._tracer, self._scopes = written, written.tracer, written.tracer.scopes
        self._edits, self._hint = edits, hint

    def pair(self) -> set[Call]:
        """Returns the calls that it has replaced."""
        replaced = set[Call]()
        for call in self._written.calls:
            if call.function.name == "cosine_similarity" and "options" not in call.arguments:
                with suppress(NotAccelerated):
                    replaced.update([call] * self._replace(call))
        return replaced

    def _replace(self, call: Call) -> bool:
        whole = call.node.parent if call.is_qualified else call.node
        if not (whole and isinstance(whole.parent, _KEEP_MOST_PAIRS)):
            return False
        if not (found := self._tracer.selects.get(id(whole.parent_select))):
            return False
        # Postgres may find the first few pairs at once. A model would still have to be run for all.
        has_model = self._scopes.catalog.may_have_model([*self._written.contexts(call).values()] or None)
        if not has_model and may_stop_early(call.node, self._scopes):
            return False
        (node, select), written = found, self._written
        joins = [join for join in node.find_all(exp.Join) if join.parent_select is node]
        conditions = [
            one for part in (node, *joins) for one in conjuncts_of(part.args.get("on") or part.args.get("where"))
        ]
        comparison = next((one for one in conditions if one is whole.parent), None)
        if not (comparison and (threshold := self._threshold(call, comparison, whole))):
            return False
        spans, own = written.spans(call), [*map(self._scopes.source, from_items(node))]
        sides = [self._tracer.sources_in(spans[name]) for name in ("a", "b")]
        paired, others = sides[0] | sides[1], [span for name, span in spans.items() if name not in ("a", "b")]
        if [*map(len, sides)] != [1, 1] or len(paired & {*own}) != 2 or self._tracer.names_in(*others):
            return False
        if any(join.method or join.args.get("using") for join in joins) or written.needs_binding(*spans.values()):
            return False
        if any(self._drops_most_pairs(one, paired) for one in conditions if one is not comparison):
            return False
        for name, (source,) in zip("ab", sides, strict=True):  # an expression may make a text of an outer join's NULL
            if _may_get_nulls(source, joins, own) and not isinstance(call.arguments[name], exp.Column):
                return False
        check_repeatable(self._tracer, [*spans.values()])
        (span, operator, bound), (x, y) = (
            threshold,
            (f'({written.text(spans[name])})::text COLLATE "C"' for name in "ab"),
        )
        qs, members = (
            self._values(value, side.pop(), select, joins, own) for value, side in zip((x, y), sides, strict=True)
        )
        for at in span:
            self._edits.replace(at, "")
        self._edits.has_copies = True
        self._edits.replace(
            span.start,
            f"""({x}, {y}) IN (SELECT query, target
              FROM weproxy.similar_pairs({qs}, {members}, ({bound})::float8{written.reading(call)},
                                         options => {self._hint})
              WHERE similarity {operator} {bound})""",
        )
        return True

    def _threshold(self, call: Call, comparison: exp.Expr, whole: exp.Expr) -> tuple[range, str, str] | None:
        """The comparison's span, its operator if the call stands first, and its constant."""
        words, span = self._tracer.words, self._written.span(call)
        is_first = whole.arg_key == "this"
        bound = comparison.expression if is_first else comparison.this
        if not isinstance(bound, exp.Literal | exp.Parameter | exp.Placeholder):
            return None
        if is_first and words[span.stop] in _MIRRORED.values():
            return range(span.start, span.stop + 2), words[span.stop], words[span.stop + 1]
        if not is_first and words[span.start - 1] in _MIRRORED:
            return range(span.start - 2, span.stop), _MIRRORED[words[span.start - 1]], words[span.start - 2]
        return None

    def _drops_most_pairs(self, condition: exp.Expr, paired: set[Source]) -> bool:
        """Then Postgres compares far fewer values than all with all."""
        sources = sources_of([condition], self._scopes)
        is_loose = sources == paired and isinstance(condition, _KEEP_MOST_PAIRS)
        return len(sources) > 1 and bool(sources & paired) and not is_loose

    def _values(
        self, value: str, source: Source, select: Select, joins: Sequence[exp.Join], own: Sequence[Source]
    ) -> str:
        """The SQL for an array with at least the values that one side has in the join."""
        words, tracer, item = self._tracer.words, self._tracer, self._item(source)
        where = conjuncts(words, select.clauses["where"]) if "where" in select.clauses else []
        keeps_filters = not _may_get_nulls(source, joins, own)
        filters = []
        for span in (*where, *inner_joins(words, select.clauses["from"])[1]) if keeps_filters else ():
            with suppress(NotAccelerated):
                check_repeatable(tracer, [span])
                filters += [span] * (tracer.sources_in(span) == {source} and not self._written.needs_binding(span))
        where_sql = "".join(f" AND ({self._written.text(span)})" for span in filters)
        return f"ARRAY(SELECT {value} FROM {item} WHERE true{where_sql})"

    def _item(self, source: Source) -> str:
        node, tracer = source.node, self._tracer
        alias_at = tracer.alias_position(node)
        if isinstance(node, exp.Table) and isinstance(node.this, exp.Identifier):
            start = next(at for at, named in tracer.named if named is node)
            stop = start + 2 * len(node.parts) - 1
        elif isinstance(node, exp.Subquery | exp.Values) and alias_at:
            stop = alias_at - (tracer.words[alias_at - 1] == "as")
            start = opening_of(tracer.words, stop - 1)
        else:
            raise NotAccelerated("one of its sides is neither a table nor a sub-select")
        names = len(node.alias_column_names)
        span = range(start, alias_at + 1 + (2 * names + 1) * bool(names) if alias_at else stop)
        check_repeatable(tracer, [span])
        outside = {one for level in self._scopes.levels(node) for one in level.sources}
        if node.args.get("sample") or self._written.needs_binding(span) or tracer.sources_in(span) & outside:
            raise NotAccelerated("one of its sides cannot be copied")
        return self._written.text(span)


def _may_get_nulls(source: Source, joins: Sequence[exp.Join], own: Sequence[Source]) -> bool:
    sides = {join.side for join in joins} - {""}
    return bool(sides) and not (sides == {"LEFT"} and source is own[0])
