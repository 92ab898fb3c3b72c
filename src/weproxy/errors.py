"""Failures that are the user's to mend, as opposed to bugs."""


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
