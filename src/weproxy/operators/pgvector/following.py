"""Follow an expression to the constants and parameters that it stands for, through sub-selects, VALUES and JSON."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from math import prod

from sqlglot import exp

from weproxy.operators.pgvector.tracing import Tracer, may_be_null_extended
from weproxy.operators.values import Values
from weproxy.sql.clauses import opening_of, split, text_of, top_level
from weproxy.sql.constants import Constant, read_constant, without_casts
from weproxy.sql.lexer import bracketed, tokenize
from weproxy.sql.scopes import Reference

_WHOLE_NUMBERS = frozenset({"int", "int2", "int4", "int8", "smallint", "integer", "bigint"})
_RECORD_READERS = frozenset({"json_to_record", "jsonb_to_record"})


@dataclass(frozen=True)
class Count:
    """A whole number that is made of constants, such as least(k, 200) * 2."""

    combine: Callable[[Iterable[int]], int]
    terms: "tuple[Count | Constant, ...]"

    def value(self, values: Values) -> int | None:
        """None if only Postgres can tell."""
        numbers = []
        for term in self.terms:
            number = term.value(values) if isinstance(term, Count) else values.number(term)
            if number is None or not float(number).is_integer():
                return None
            numbers.append(int(number))
        return self.combine(numbers)


def constants_at(tracer: Tracer, span: range) -> list[Constant] | None:
    """One for each value that the expression can have. None if it depends on a table."""
    if constant := read_constant(tracer.words, span):
        return [constant]
    inner, casts = without_casts(tracer.words, span)
    reference = (column := tracer.column_at(inner)) and tracer.scopes.resolve(column)
    found = _behind(tracer, reference) if reference else None
    return found and [replace(constant, casts=constant.casts + casts) for constant in found]


def read_count(tracer: Tracer, span: range) -> Count | None:
    words = tracer.words
    if (constants := constants_at(tracer, span)) and len(constants) == 1:
        return Count(sum, (*constants,)) if _WHOLE_NUMBERS.issuperset(constants[0].casts) else None
    span, casts = without_casts(words, span)
    top = [words[at] for at in top_level(words, span)]
    combine: Callable[[Iterable[int]], int]
    if top in (["least", "("], ["greatest", "("]):
        combine, parts = min if top[0] == "least" else max, split(words, span[2:-1], ",")
    elif (operator := "+" if "+" in top else "*") in top and operator not in tracer.scopes.catalog.users_operators:
        combine, parts = sum if operator == "+" else prod, split(words, span, operator)
    else:
        return None
    terms = [term for part in parts if part and (term := read_count(tracer, part))]
    return Count(combine, (*terms,)) if len(terms) == len(parts) and _WHOLE_NUMBERS.issuperset(casts) else None


def _behind(tracer: Tracer, reference: Reference) -> list[Constant] | None:
    item, inputs = reference.source.node, reference.output.inputs
    tracer.scopes.budget.spend(50)
    if not inputs or not (select := item.parent_select):
        return None
    if select.args.get("group") or may_be_null_extended(item, select):
        return None
    if span := tracer.written(inputs[0]):
        return constants_at(tracer, span)
    if (alias := tracer.alias_position(item)) is None:
        return None
    words, outputs = tracer.words, reference.source.outputs
    place = next((place for place, output in enumerate(outputs) if output is reference.output), None)
    closing = alias - 1 - (words[alias - 1] == "as")
    if place is None or words[closing] != ")":
        return None
    opening = opening_of(words, closing)
    if words[opening + 1] == "values" and inputs[0].find_ancestor(exp.Values):
        return _of_values(tracer, range(opening + 2, closing), place)
    if words[opening - 1] in _RECORD_READERS & tracer.scopes.catalog.built_in and words[alias + 1 : alias + 2] == (
        "(",
    ):
        return _of_record(tracer, range(opening + 1, closing), bracketed(words, alias + 1)[0][place])
    return None


def _of_values(tracer: Tracer, rows: range, place: int) -> list[Constant] | None:
    words, found = tracer.words, list[Constant]()
    for row in split(words, rows, ","):
        entries = split(words, row[1:-1], ",") if [words[at] for at in top_level(words, row)] == ["("] else []
        if not (constants := constants_at(tracer, entries[place]) if place < len(entries) else None):
            return None
        found += constants
    return found


def _of_record(tracer: Tracer, document: range, definition: range) -> list[Constant] | None:
    """PostgREST sends a function's arguments as one JSON object."""
    match constants_at(tracer, document):
        case [Constant(field=None, is_negated=False) as constant] if {"json", "jsonb"}.issuperset(constant.casts):
            words = tracer.words
            named = [words[at] for at in top_level(words, definition[1:]) if words[at] != "("]
            kind = " ".join(named).rpartition(". ")[2].strip('"').replace(" [", "[]")
            return [replace(constant, field=tokenize(text_of(words, definition))[0].name, casts=(kind,))]
    return None
