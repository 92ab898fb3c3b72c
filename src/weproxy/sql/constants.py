"""Constants and casts, read from a shape's words by Postgres's precedence, which sqlglot's is not."""

from dataclasses import dataclass, replace

from weproxy.sql.clauses import top_level, unbracketed
from weproxy.sql.lexer import tokenize
from weproxy.sql.shape import Placeholder, Shape, placeholder_of

ARITHMETIC = frozenset("+-*/%^")
_PREDICATES = frozenset({"is", "isnull", "notnull", "in", "like", "ilike", "similar", "between", "overlaps"})
LOOSE_WORDS = _PREDICATES | {"and", "or", "not", "any", "all", "some", "escape", "using"}


@dataclass(frozen=True)
class Constant:
    spelling: str  # in the shape
    placeholder: Placeholder | None  # None: a small number that the shape has kept
    is_negated: bool = False
    casts: tuple[str, ...] = ()
    field: str | None = None  # it is a JSON object, and this is the value under that name


def read_constant(words: Shape, span: range) -> Constant | None:
    """A number, string or parameter, with any brackets, casts and sign."""
    span, casts = without_casts(words, span)
    if len(span) > 1 and words[span.start] == "-":
        inner = read_constant(words, span[1:])
        return inner and replace(inner, is_negated=not inner.is_negated, casts=inner.casts + casts)
    if len(span) != 1:
        return None
    word, placeholder = words[span.start], placeholder_of(tokenize(words[span.start])[0])
    return Constant(word, placeholder, casts=casts) if placeholder or word.isdigit() else None


def without_casts(words: Shape, span: range) -> tuple[range, tuple[str, ...]]:
    """And their types, from the inside out, without schema or width."""
    span = unbracketed(words, span)
    top = [*top_level(words, span)]
    if any(_is_operator(words[at]) for at in top) or loose_marks(words, span):
        return span, ()
    if [words[at] for at in top] == ["cast", "("]:
        span = span[2:-1]
        marks = [at for at in top_level(words, span) if words[at] == "as"]
    else:
        marks = [at for at in top if words[at] == "::"]
    if not marks:
        return span, ()
    named = [words[at] for at in top_level(words, range(marks[-1] + 1, span.stop)) if words[at] not in ("(", "[")]
    inner, casts = without_casts(words, range(span.start, marks[-1]))
    return inner, (*casts, " ".join(named).rpartition(". ")[2].strip('"'))


def loose_marks(words: Shape, span: range) -> list[int]:
    """The operators that bind less tightly than + and -."""
    return [
        at
        for at in top_level(words, span)
        if (_is_operator(word := words[at]) and word not in ARITHMETIC)
        or ((word in LOOSE_WORDS or words[at : at + 2] == ("operator", "(")) and words[at - 1] != ".")
    ]


def _is_operator(word: str) -> bool:
    return word[0] in "+-*/<>=~!@#%^&|`?"
