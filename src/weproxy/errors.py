"""The exceptions that are no bugs."""

from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum, auto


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


class Scope(Enum):
    """For which later executions of a statement a decision holds too, from the fewest to the most."""

    EXECUTION = auto()  # none
    VALUES = auto()  # those with the same constants and parameters, whatever the query vector
    SESSION = auto()  # those on this connection, until its role or settings change
    STATEMENT = auto()  # all


class NotAccelerated(Exception):
    """A search is left to Postgres. `reason` completes "not accelerated, because"; only `detail` may quote values."""

    def __init__(self, reason: str, scope: Scope = Scope.EXECUTION, detail: str = "") -> None:
        super().__init__(reason)
        self.reason, self.scope, self.detail = reason, scope, detail


def unsupported(reason: str) -> NotAccelerated:
    """For a reason that lies in the statement's text."""
    return NotAccelerated(reason, Scope.STATEMENT)


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """To end a message with. Empty if nothing is like it."""
    by_lower_case = {name.lower(): name for name in known}
    return "".join(
        f"; did you mean {by_lower_case[name]}?" for name in get_close_matches(given.lower(), by_lower_case, 1)
    )
