"""Edits to a query, applied to the user's own text so that everything else stays as written."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

from weproxy.sql.lexer import Kind, Token, tokenize
from weproxy.sql.shape import Shape, Template
from weproxy.sql.statement import Statement


@dataclass(frozen=True)
class Spliced:
    text: str
    segments: list[tuple[int, int, bool]]  # (start here, start in the client's text, whether it was copied from there)
    earlier: "Spliced | None" = None  # if it was made from this one's text, and not straight from the client's

    @classmethod
    def unchanged(cls, statement: Statement) -> "Spliced":
        return cls(statement.text, [(0, statement.offset, True)])

    def source_of(self, position: int) -> int:
        """Where a character came from in the client's text. Added text counts as the token that it was added to."""
        start, source, is_copy = self.segments[bisect_right(self.segments, position, key=lambda s: s[0]) - 1]
        source += (position - start) * is_copy
        return self.earlier.source_of(source) if self.earlier else source

    def copied_from(self, position: int) -> int | None:
        """None for added text."""
        start, source, is_copy = self.segments[bisect_right(self.segments, position, key=lambda s: s[0]) - 1]
        source += position - start
        return None if not is_copy else self.earlier.copied_from(source) if self.earlier else source


@dataclass
class Edits:
    """Edits by token position. Make an outer expression's edits before those inside it."""

    has_copies: bool = False  # of the query's shape, with placeholders for its constants
    _before: dict[int, str] = field(default_factory=dict)
    _instead: dict[int, str] = field(default_factory=dict)
    _after: dict[int, str] = field(default_factory=dict)

    def replace(self, position: int, text: str) -> None:
        self._instead[position] = text

    def wrap(self, span: range, before: str = "", after: str = "") -> None:
        self._before[span[0]] = self._before.get(span[0], "") + before
        self._after[span[-1]] = after + self._after.get(span[-1], "")

    def filled(self, tokens: Sequence[Token]) -> "Edits":
        """With the constants of these tokens in its copies."""
        parts = (self._before, self._instead, self._after) if self.has_copies else ()
        filled = ({at: Template(text).text(tokens, {}) for at, text in part.items()} for part in parts)
        return Edits(False, *filled) if self.has_copies else self

    def on_shape(self, shape: Shape) -> Shape:
        edited = (
            self._before.get(at, "") + self._instead.get(at, word) + self._after.get(at, "")
            for at, word in enumerate(shape)
        )
        return tuple(token.text for token in tokenize(" ".join(edited)))

    def on_text(self, statement: Statement) -> Spliced:
        if self.has_copies:
            return self.filled(statement.query).on_text(statement)
        parts: list[str] = []
        segments: list[tuple[int, int, bool]] = []
        length, copied_to = 0, statement.offset

        def add(text: str, source: int, is_copy: bool) -> None:
            nonlocal length
            parts.append(text)
            segments.append((length, source, is_copy))
            length += len(text)

        for at in sorted({*self._before, *self._instead, *self._after}):
            token = statement.query[at]
            add(statement.text[copied_to - statement.offset : token.start - statement.offset], copied_to, True)
            if self._touches_a_word(statement, at) and not self._before.get(at, "").startswith(","):
                add(" ", token.start, False)  # or added text would run into that word, as in FROM"knn"(...)
            add(self._before.get(at, ""), token.start, False)
            add(self._instead.get(at, statement.source(token, token)), token.start, at not in self._instead)
            add(self._after.get(at, ""), token.start, False)
            copied_to = token.end
        add(statement.text[copied_to - statement.offset :], copied_to, True)
        return Spliced("".join(parts), segments)

    def _touches_a_word(self, statement: Statement, at: int) -> bool:
        if not at or self._instead.get(at - 1) == "":
            return False
        return (earlier := statement.query[at - 1]).kind is Kind.WORD and earlier.end == statement.query[at].start
