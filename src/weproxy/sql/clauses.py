"""Where the parts of a SELECT begin and end. sqlglot's tree knows only the positions of names and constants."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, pairwise

from weproxy.sql.lexer import outermost
from weproxy.sql.shape import Shape

_CLAUSES = frozenset({"into", "from", "where", "group", "having", "window", "order", "limit", "offset", "fetch", "for"})
_SET_OPERATIONS = frozenset({"union", "intersect", "except"})
_MODIFIERS = frozenset({"order", "limit", "offset", "fetch", "for"})
_ENDS = frozenset({")", "returning", *_SET_OPERATIONS})
_NO_CLAUSES = frozenset({("distinct", "from"), ("rows", "from"), ("within", "group"), ("collation", "for")})
_JOINING = frozenset({",", "join", "inner", "cross", "on"})
_OTHER_JOINS = frozenset({"left", "right", "full", "natural", "using"})


@dataclass(frozen=True)
class Select:
    span: range
    clauses: Mapping[str, range]  # what follows each keyword, and its BY


def read_select(words: Shape, start: int) -> Select:
    is_operand = not _SET_OPERATIONS.isdisjoint(words[max(start - 2, 0) : start]) and words[start - 1] != "("
    marks, stop = [start], len(words)
    for at in outermost(words, start + 1):
        word, before = words[at], words[at - 1]
        if word != ")" and (before in (".", "as") or (before, word) in _NO_CLAUSES):
            continue
        is_upsert = word == "on" and words[at + 1 : at + 3] in (
            ("conflict", "("),
            ("conflict", "do"),
            ("conflict", "on"),
        )
        if word in _ENDS or is_upsert or (is_operand and word in _MODIFIERS):
            stop = at
            break
        if word in _CLAUSES:
            marks.append(at)
    clauses = {
        words[at]: range(at + 1 + (words[at] in ("group", "order")), end) for at, end in pairwise([*marks, stop])
    }
    return Select(range(start, stop), clauses)


def top_level(words: Shape, span: range) -> Iterator[int]:
    """The positions outside all brackets and CASEs. Of a bracket or CASE, only the opening word counts."""
    depth = 0
    for at in span:
        word, is_name = words[at], at > 0 and words[at - 1] in (".", "as")
        if depth == 0:
            yield at
        depth += word in ("(", "[") or (word == "case" and not is_name)
        depth -= word in (")", "]") or (word == "end" and not is_name)


def split(words: Shape, span: range, separators: Collection[str]) -> list[range]:
    cuts = [span.start - 1, *(at for at in top_level(words, span) if words[at] in separators), span.stop]
    return [range(before + 1, after) for before, after in pairwise(cuts)]


def unbracketed(words: Shape, span: range) -> range:
    """A span without the brackets around it. A sub-select keeps its brackets."""
    while len(span) > 2 and words[span.start] == "(" and len([*top_level(words, span)]) == 1:
        if words[span.start + 1] in ("select", "with", "values", "table"):
            break
        span = span[1:-1]
    return span


def conjuncts(words: Shape, span: range) -> list[range]:
    span = unbracketed(words, span)
    cuts, open_betweens = [span.start - 1], 0
    for at in top_level(words, span):
        word = words[at] if words[at - 1] != "." else ""
        if word == "or":
            return [span]
        if word == "and" and not open_betweens:
            cuts.append(at)
        elif word in ("between", "and"):
            open_betweens += 1 if word == "between" else -1
    if len(cuts) == 1:
        return [span]
    parts = (range(before + 1, after) for before, after in pairwise([*cuts, span.stop]))
    return [inner for part in parts for inner in conjuncts(words, part)]


def inner_joins(words: Shape, span: range) -> tuple[list[range], list[range]]:
    """The items of a FROM, and the conditions of its joins. Both are empty if one is outer or has USING."""
    top = [at for at in top_level(words, span) if words[at - 1] != "."]
    if any(words[at] in _OTHER_JOINS for at in top):
        return [], []
    items, conditions = [], []
    for before, after in pairwise([span.start - 1, *(at for at in top if words[at] in _JOINING), span.stop]):
        if part := range(before + 1, after):
            if words[before] == "on":
                conditions += conjuncts(words, part)
            else:
                items.append(part)
    return items, conditions


def opening_of(words: Shape, closing: int) -> int:
    """The position of the bracket that is closed there."""
    depths = accumulate((word == ")") - (word == "(") for word in words[closing::-1])
    return closing - next((back for back, depth in enumerate(depths) if depth == 0), closing)


def text_of(words: Shape, span: range) -> str:
    return " ".join(words[span.start : span.stop])
