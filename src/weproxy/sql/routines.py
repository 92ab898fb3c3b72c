"""A function of the user's, and the one query that is its body."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

from weproxy.sql.lexer import Token, Unterminated, tokenize


class RoutineParameter(NamedTuple):
    name: str | None
    type: str
    default: str | None


class ResultColumn(NamedTuple):
    name: str | None  # None: the call's alias names it
    type: str
    collation: str | None
    length: int | None = None  # the type modifier of a varchar(n) or a char(n)


@dataclass(frozen=True)
class Routine:
    """As weproxy.describe_routines has it."""

    name: str
    schema: str
    is_visible: bool
    language: str
    is_strict: bool
    is_scalar: bool
    body: str
    schemas: Sequence[str] | None  # of its own search_path, if that is not the session's
    tunes_indexes: bool
    parameters: Sequence[RoutineParameter]
    results: Sequence[ResultColumn]
    obstacle: str | None

    @classmethod
    def of_json(cls, found: Mapping[str, Any]) -> Self:
        parameters = [RoutineParameter(*parameter) for parameter in found["parameters"]]
        results = [ResultColumn(*column) for column in found["results"] or ()]
        return cls(**{**found, "parameters": parameters, "results": results})

    @cached_property
    def query(self) -> Sequence[Token]:
        """Empty unless the body is one query and no more."""
        tokens = self._tokens[3:] if self.prefers_columns and self.language == "plpgsql" else self._tokens
        words = [token.text for token in tokens]
        while words[-1:] == [";"]:
            words.pop()
        match self.language, words:
            case "sql", ["begin", "atomic", *_, ";", "end"]:
                start, stop = 2, len(words) - 2
            case "sql", _:
                start, stop = 0, len(words)
            case "plpgsql", ["begin", "return", "query", *_, ";", "end"] | [
                "declare",
                "begin",
                "return",
                "query",
                *_,
                ";",
                "end",
            ]:
                start, stop = words.index("query") + 1, len(words) - (4 if words[-4:-2] == [";", "return"] else 2)
            case _:
                return ()
        is_query = words[start : start + 1] in (["select"], ["with"], ["("]) and ";" not in words[start:stop]
        return tokens[start:stop] if is_query else ()

    @property
    def why_not_inlined(self) -> str | None:
        """It completes "a function, which"."""
        return self.obstacle or (None if self.query else "does more than return one query")

    @property
    def prefers_columns(self) -> bool:
        """To variables of the same name. In PL/pgSQL such a name is an error by default."""
        return self.language == "sql" or [t.text for t in self._tokens[:3]] == ["#", "variable_conflict", "use_column"]

    @cached_property
    def _tokens(self) -> Sequence[Token]:
        try:
            return tokenize(self.body)
        except Unterminated:
            return ()
