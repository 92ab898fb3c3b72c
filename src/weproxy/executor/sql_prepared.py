"""The searches that a session has prepared by SQL's PREPARE, so that their EXECUTE is given a look."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from weproxy.executor.reading import ClientStatement
from weproxy.sql.statement import Statement, Use

_LEFT_ALONE_SECONDS = 10  # an EXECUTE has no cached plan, and must not pay for the hidden queries each time


@dataclass
class _Search:
    read_under: Sequence[bytes | None]  # the settings by which Postgres has read its constants
    due_at: float = 0


class PreparedSearches(dict[str | None, _Search]):
    """By name."""

    def read(self, reading: ClientStatement, settings: Sequence[bytes | None]) -> ClientStatement:
        statement = reading.statement
        if statement.use is Use.PREPARE and reading.measuring:
            self[statement.name] = _Search(settings)
            return replace(reading, measuring=None)
        if statement.use in (Use.PREPARE, Use.DEALLOCATE):
            self.pop(statement.name, None)
        is_run = statement.use is Use.EXECUTE and statement.tokens[0].text != "create"
        search = self.get(statement.name) if is_run else None
        is_due = search and search.read_under == settings and time.monotonic() > search.due_at
        return replace(reading, measuring=("execute",)) if is_due else reading

    def note_left_alone(self, statement: Statement) -> None:
        if statement.use is Use.EXECUTE and not statement.explain and (search := self.get(statement.name)):
            search.due_at = time.monotonic() + _LEFT_ALONE_SECONDS
