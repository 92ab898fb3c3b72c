"""Split a client's text into statements, and find the query inside each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from weproxy.sql.lexer import Token, bracketed, outermost, tokenize

MOST_TOKENS_IN_ALL = 2_000_000

_QUERY_STARTS = frozenset({"select", "with", "values", "table", "insert", "update", "delete", "merge", "("})
_CREATE_MODIFIERS = frozenset(
    {"or", "replace", "global", "local", "temp", "temporary", "unlogged", "recursive", "materialized"}
)
_CREATE_ENDINGS = (
    "with data",
    "with no data",
    "with check option",
    "with local check option",
    "with cascaded check option",
)


class Use(Enum):
    """What a statement does with its query."""

    RUN = auto()
    STORE = auto()  # in a view
    PREPARE = auto()
    EXECUTE = auto()
    DEALLOCATE = auto()
    NONE = auto()


@dataclass(frozen=True)
class Explain:
    format: str
    analyze: bool
    verbose: bool


@dataclass(frozen=True)
class Statement:
    text: str
    offset: int  # where `text` starts in what the client sent
    tokens: Sequence[Token]  # their positions count from the start of what the client sent
    use: Use = Use.NONE
    query: Sequence[Token] = ()
    explain: Explain | None = None
    name: str | None = None  # of the prepared statement that it makes, runs or drops
    arguments: Sequence[str] = ()  # PREPARE's types, or EXECUTE's values

    @property
    def is_plain_query(self) -> bool:
        """Whether it is a query with no EXPLAIN, COPY or the like around it."""
        return self.use is Use.RUN and len(self.query) == len(self.tokens)

    def source(self, first: Token, last: Token) -> str:
        return self.text[first.start - self.offset : last.end - self.offset]

    def bare_query(self) -> "Statement":
        """The query alone, without the EXPLAIN, COPY or the like around it."""
        first, last = self.query[0], self.query[-1]
        return Statement(self.source(first, last), first.start, self.query, Use.RUN, self.query)


def read_statements(text: str, backslash_escapes: bool = False) -> list[Statement]:
    """The statements of a text. A sole statement keeps all of the text, comments and semicolon included."""
    groups = list(_split(tokenize(text, backslash_escapes, MOST_TOKENS_IN_ALL)))
    if len(groups) == 1:
        return [_read(text, 0, groups[0])]
    return [_read(text[tokens[0].start : tokens[-1].end], tokens[0].start, tokens) for tokens in groups]


def _split(tokens: list[Token]) -> Iterator[list[Token]]:
    start = depth = blocks = 0
    for position, token in enumerate(tokens):
        word = token.text
        depth += (word == "(") - (word == ")")
        # The body of CREATE FUNCTION ... BEGIN ATOMIC has semicolons of its own, and each CASE in it an END.
        if word == "atomic" and tokens[position - 1].text == "begin" and tokens[start].text == "create":
            blocks += 1
        elif blocks:
            blocks += (word == "case") - (word == "end")
        elif word == ";" and depth <= 0:
            if position > start:
                yield tokens[start:position]
            start = position + 1
    if start < len(tokens):
        yield tokens[start:]


def _read(text: str, offset: int, tokens: list[Token]) -> Statement:
    words = [token.text for token in tokens] + [""] * 3  # so that looking ahead needs no checks
    explain, start = _read_explain(words)
    start = min(start, len(tokens))
    use, start, stop = _find_query(words[: len(tokens)], start)
    if use in (Use.RUN, Use.STORE) and words[start] == "execute":
        use = Use.EXECUTE
    name, arguments = None, []
    if use in (Use.PREPARE, Use.EXECUTE, Use.DEALLOCATE):
        name_at = start + 1 if use is Use.EXECUTE else 1 if use is Use.PREPARE else len(tokens) - 1
        name = tokens[name_at].name if name_at < len(tokens) else None
        items = bracketed(words, name_at + 1)[0] if words[name_at + 1] == "(" else []
        arguments = [text[tokens[item[0]].start - offset : tokens[item[-1]].end - offset] for item in items]
    query = tokens[start:stop] if words[start] in _QUERY_STARTS and use is not Use.NONE else []
    return Statement(text, offset, tokens, use, query, explain, name, arguments)


def _read_explain(words: list[str]) -> tuple[Explain | None, int]:
    """The options of a leading EXPLAIN, and the position after them."""
    if words[0] != "explain":
        return None, 0
    if words[1] == "(" and words[2] not in _QUERY_STARTS:
        items, closing = bracketed(words, 1)
        options = {words[item[0]]: words[item[-1]].strip("'\"").lower() for item in items}
        turned_on = {name for name, value in options.items() if value not in ("off", "false", "0")}
        analyze = not turned_on.isdisjoint(("analyze", "analyse"))
        return Explain(options.get("format", "text"), analyze, "verbose" in turned_on), closing + 1
    analyze = words[1] in ("analyze", "analyse")
    verbose = words[1 + analyze] == "verbose"
    return Explain("text", analyze, verbose), 1 + analyze + verbose


def _find_query(words: list[str], start: int) -> tuple[Use, int, int]:
    def after(keyword: str) -> int:
        return next((at + 1 for at in outermost(words, start) if words[at] == keyword), len(words))

    match words[start:]:
        case [first, *_] if first in _QUERY_STARTS or first == "execute":
            return Use.RUN, start, len(words)
        case ["declare", *_]:
            return Use.RUN, after("for"), len(words)
        case ["copy", "(", *_]:
            return Use.RUN, start + 2, bracketed(words, start + 1)[1]
        case ["prepare", _, "(" | "as", *_]:
            return Use.PREPARE, after("as"), len(words)
        case ["deallocate", _, *_]:
            return Use.DEALLOCATE, start, start
        case ["create", *rest] if (noun := next((w for w in rest if w not in _CREATE_MODIFIERS), "")) in (
            "table",
            "view",
        ):
            ending = next((e for e in map(str.split, _CREATE_ENDINGS) if words[-len(e) :] == e), [])
            return Use.STORE if noun == "view" else Use.RUN, after("as"), len(words) - len(ending)
    return Use.NONE, start, start
