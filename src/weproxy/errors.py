"""Failures that are the user's to mend, as opposed to bugs."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A command cannot go on. The message says why and what to do, and is shown without a traceback."""


class StatementError(Exception):
    """A client's statement cannot run. The client gets this as an ordinary Postgres error."""

    def __init__(self, sqlstate: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate
        self.message = message
        self.hint = hint


class Refusal(Exception):
    """A client's connection must end. The client gets this as a fatal Postgres error."""

    def __init__(self, sqlstate: str, message: str) -> None:
        super().__init__(sqlstate, message)  # so that it can be pickled
        self.sqlstate = sqlstate
        self.message = message

    def __str__(self) -> str:
        return self.message


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """To end a message with. Empty if nothing is like it."""
    by_lower_case = {name.lower(): name for name in known}
    return "".join(
        f"; did you mean {by_lower_case[name]}?" for name in get_close_matches(given.lower(), by_lower_case, 1)
    )
