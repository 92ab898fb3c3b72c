"""What the executor asks of word operations and of pgvector searches alike."""

from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from weproxy.errors import NotAccelerated
from weproxy.mirror.follower import SpaceFollower
from weproxy.operators.describing import Description
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.pgvector.shadow import Comparison
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.values import Values
from weproxy.planner.plans import Plan, left_to_postgres
from weproxy.sql.expansion import Expansion
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Placeholder
from weproxy.sql.splice import Edits

Plans = Sequence[tuple[str, Plan]]
"""Each with the function or the column that it is for."""

Rewrite = Callable[[Sequence[str], Sequence[Token]], Edits]
"""Given the SQL for each hint, and the query's tokens, returns the edits that make the query use those hints."""

Repetition = Coroutine[Any, Any, tuple[Sequence[Hint | None], Plans | None]]
"""Gives the hints, and the plans if they differ from the first execution's. It may raise NotAccelerated."""


class Mirrored(NamedTuple):
    """The table that a hint is about, as it was when the statement was planned."""

    space: int
    signature: str
    # If the hint names rows that the role may not see: the SQL before and after it that takes those out.
    narrowing: tuple[str, str] | None = None

    @classmethod
    def of(cls, snapshot: MirrorSnapshot) -> "Mirrored":
        return cls(snapshot.mirror.space, snapshot.mirror.base.signature)


class Repeatable(Protocol):
    """Works out the hints of later executions, without describing the statement again."""

    @property
    def can_run_as_written(self) -> bool:
        """Whether the client's own statement could run instead. Word operations have no meaning until bound."""

    @property
    def asks(self) -> bool:
        """Whether it must ask Postgres something each time, which takes a round trip of its own."""

    @property
    def mirrored(self) -> Sequence[Mirrored | None]:
        """One for each hint."""

    @property
    def arguments(self) -> Collection[Placeholder]:
        """The constants that can be expected to differ each time."""

    def rewrite(self, hints: Sequence[str], tokens: Sequence[Token]) -> Edits: ...

    def start(self, values: Values, execution: ExecutionContext) -> Repetition | None:
        """None if these values need another plan."""


@dataclass(frozen=True)
class Outcome:
    """What an operator has made of one execution."""

    plans: Plans = ()
    hints: Mapping[int, Hint] = field(default_factory=dict)  # by ticket
    rewrite: Rewrite | None = None  # unless the statement has been bound to its tickets already
    description: Description | None = None  # if Postgres was asked
    repeatable: Repeatable | None = None
    followers: Sequence[SpaceFollower] = ()  # whose condition the plans depend on
    comparison: Comparison | None = None
    delivered: Collection[int] = ()  # the tickets of further hints, which wait in their settings already
    hints_are_bound: bool = False  # though there is a rewrite, the text has its tickets
    vector_types: Collection[int | None] = ()  # the OIDs of pgvector's
    expansion: Expansion | None = None  # that the rewrite and the repetitions are about, in place of the client's query

    @classmethod
    def declined(cls, label: str, decline: NotAccelerated) -> "Outcome":
        return cls([(label, left_to_postgres(decline))])
