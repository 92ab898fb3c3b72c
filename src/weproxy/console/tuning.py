"""Write the settings of one run into its statements' calls."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from weproxy.planner.tuning import PlanName
from weproxy.rewrite.binding import Examined, examine
from weproxy.rewrite.calls import Call
from weproxy.rewrite.functions import TUNING_PARAMETERS, Operation
from weproxy.rewrite.lexer import bracketed
from weproxy.rewrite.shape import shape_of
from weproxy.rewrite.splice import Edits, Spliced
from weproxy.rewrite.statement import Statement

_ANALOGIES = (Operation.COS_ADD, Operation.COS_MUL, Operation.PAIR_DIRECTION)


class RunSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    recall: float | None = Field(default=None, gt=0, le=1)
    plan: PlanName | None = None
    probes: int | None = Field(default=None, ge=1, le=1 << 20)
    verify: int | None = Field(default=None, ge=0, le=1 << 20)
    analogy: Literal["3cosadd", "3cosmul", "pair_direction"] | None = None

    @property
    def arguments(self) -> str:
        given = self.model_dump(include={*TUNING_PARAMETERS}, exclude_none=True)
        return "".join(f", {name} => {value!r}" for name, value in given.items())


def is_tunable(statement: Statement) -> bool:
    return (query := _examined(statement)) is not None and any(map(_takes_settings, query.calls))


def tuned(statement: Statement, settings: RunSettings) -> Spliced:
    """The settings take the place of any that a call has."""
    if not (query := _examined(statement)):
        return Spliced.unchanged(statement)
    edits = Edits()
    for call in filter(_takes_settings, query.calls):
        name_at = query.parsed.position(call.name_node)
        if settings.analogy and call.function.operation in _ANALOGIES:
            edits.replace(name_at, f"analogy_{settings.analogy}")
        if settings.arguments:
            spans, closing = bracketed(query.shape, name_at + 1)
            kept = [span for name, span in zip(call.arguments, spans, strict=True) if name not in TUNING_PARAMETERS]
            staying = {at for span in kept for at in span} | {span.stop for span in kept[:-1]}  # with their commas
            for at in {*range(name_at + 2, closing)} - staying:
                edits.replace(at, "")
            edits.wrap(range(closing, closing + 1), before=settings.arguments)
    return edits.on_text(statement)


def _takes_settings(call: Call) -> bool:
    return call.function.operation not in (None, Operation.SIMILARITY) and call.function.plan is None


def _examined(statement: Statement) -> Examined | None:
    found = examine(shape_of(statement.query)) if statement.query else ""
    return found if isinstance(found, Examined) else None
