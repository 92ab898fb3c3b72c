"""Expressions that rise or fall with a distance, read by Postgres's precedence, which sqlglot's is not."""

from dataclasses import dataclass, replace

from weproxy.metric import FUNCTIONS, OPERATORS, Metric
from weproxy.sql.clauses import split, text_of, top_level, unbracketed
from weproxy.sql.constants import ARITHMETIC, LOOSE_WORDS, Constant, loose_marks, read_constant, without_casts
from weproxy.sql.shape import Shape

_COMPARISONS = frozenset({"<", "<=", ">", ">="})
_ORDERED_TYPES = frozenset({"float", "float4", "float8", "real", "double precision", "numeric", "decimal"})


@dataclass(frozen=True)
class Distance:
    metric: Metric
    routine: str  # the operator or function, as written
    schemas: tuple[str, ...]  # that are written before it, or before binary_quantize
    sides: tuple[range, ...]  # the vectors
    bit_widths: tuple[Constant, ...] = ()  # to which their signs are cast


@dataclass(frozen=True)
class Measure:
    """before + core + after, which never falls as the core rises. Each flip and each negative factor reverses that."""

    core: range
    before: str = ""
    after: str = ""
    flips: int = 0
    factors: tuple[Constant, ...] = ()

    def of(self, value: str) -> str:
        return f"({self.before} ({value}) {self.after})"

    def around(self, inner: "Measure") -> "Measure":
        before, after = f"{self.before} ( {inner.before}", f"{inner.after} ) {self.after}"
        return Measure(inner.core, before, after, self.flips + inner.flips, self.factors + inner.factors)


def read_measure(words: Shape, span: range) -> Measure:
    """Its core is whatever is left inside the arithmetic with constants."""
    measure = Measure(span)
    while inner := _peeled(words, replace(measure, core=unbracketed(words, measure.core))):
        measure = inner
    core = unbracketed(words, measure.core)
    before, after = text_of(words, range(span.start, core.start)), text_of(words, range(core.stop, span.stop))
    return replace(measure, core=core, before=before, after=after)


def read_comparison(words: Shape, span: range) -> list[tuple[range, range, bool]]:
    """Both readings of `a < b`, each as a side, the other side, and whether the first must be the greater."""
    marks = loose_marks(words, span)
    comparisons = [at for at in marks if words[at] in _COMPARISONS]
    if len(comparisons) != 1 or any(words[at] in LOOSE_WORDS or words[at] in ("=", "<>", "!=") for at in marks):
        return []
    left, right = range(span.start, at := comparisons[0]), range(at + 1, span.stop)
    return [(left, right, ">" in words[at]), (right, left, "<" in words[at])]


def read_distance(words: Shape, span: range) -> Distance | None:
    distance = _read_routine(words, span)
    if not distance or distance.metric is not Metric.HAMMING:
        return distance
    sides, schemas, widths = [], [*distance.schemas], list[Constant]()
    for side in distance.sides:  # binary_quantize(vector), cast to bit(n) or not at all
        call, casts = without_casts(words, side)
        *path, name, opening = ["", *(words[at] for at in top_level(words, call))]
        casting = [at for at in side if words[at : at + 2] == ("bit", "(") and at not in call]
        widths += filter(None, (read_constant(words, range(at + 2, at + 3)) for at in casting))
        if (
            (name, opening) != ("binary_quantize", "(")
            or path[2:] not in ([], ["."])
            or casts != ("bit",) * len(casting)
        ):
            return None
        sides.append(call[len(path) + 1 : -1])
        schemas += path[1:2]
    return replace(distance, schemas=(*schemas,), sides=(*sides,), bit_widths=(*widths,))


def _read_routine(words: Shape, span: range) -> Distance | None:
    match loose_marks(words, span):
        case [at] if words[at] in OPERATORS:
            return Distance(OPERATORS[words[at]], words[at], (), (range(span.start, at), range(at + 1, span.stop)))
        case [at] if words[at] == "operator":
            match words[at + 2 : at + 6]:
                case schema, ".", operator, ")" if operator in OPERATORS:
                    sides = range(span.start, at), range(at + 6, span.stop)
                    return Distance(OPERATORS[operator], operator, (schema,), sides)
        case []:
            match [words[at] for at in top_level(words, span)]:
                case [*path, name, "("] if name in FUNCTIONS and path[1:] in ([], ["."]):
                    sides = tuple(split(words, span[len(path) + 2 : -1], ","))  # type: ignore[assignment]
                    is_named = any(words[at] in ("=>", ":=") for side in sides for at in top_level(words, side))
                    if len(sides) == 2 and not is_named:
                        return Distance(FUNCTIONS[name], name, (*path[:1],), sides)
    return None


def _peeled(words: Shape, measure: Measure) -> Measure | None:
    span = measure.core
    if len(span) < 2 or loose_marks(words, span):
        return None
    signs = [at for at in top_level(words, span) if words[at] in ARITHMETIC]
    binary = [at for at in signs if at > span.start and at - 1 not in signs]
    if last := [at for at in binary if words[at] in "+-"][-1:] or binary[-1:]:
        return _other_side(words, measure, *last) if all(words[at] in "+-*/" for at in binary) else None
    if words[span.start] == "-":
        return replace(measure, core=span[1:], flips=measure.flips + 1)
    inner, casts = without_casts(words, span)
    has_scale = "(" in [words[at] for at in range(inner.stop, span.stop)]
    return replace(measure, core=inner) if casts and _ORDERED_TYPES.issuperset(casts) and not has_scale else None


def _other_side(words: Shape, measure: Measure, at: int) -> Measure | None:
    """The side of a sum or a product that is not a constant."""
    left, right, operator = range(measure.core.start, at), range(at + 1, measure.core.stop), words[at]
    if constant := read_constant(words, right):
        core, flips = left, 0
    elif operator != "/" and (constant := read_constant(words, left)):
        core, flips = right, int(operator == "-")
    else:
        return None
    factors = (constant,) if operator in "*/" else ()
    return replace(measure, core=core, flips=measure.flips + flips, factors=measure.factors + factors)
