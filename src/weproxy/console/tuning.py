"""Write the settings of one run into its statements' calls."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from weproxy.errors import NotAccelerated
from weproxy.planner.tuning import PlanName
from weproxy.sql.calls import Call
from weproxy.sql.functions import TUNING_PARAMETERS, Function, Operation
from weproxy.sql.lexer import bracketed
from weproxy.sql.query import ParsedQuery, parse_query
from weproxy.sql.shape import shape_of
from weproxy.sql.splice import Edits, Spliced
from weproxy.sql.statement import Statement

_ANALOGIES = (Operation.COS_ADD, Operation.COS_MUL, Operation.PAIR_DIRECTION)


class RunSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    recall: float | None = Field(default=None, gt=0, le=1)
    plan: PlanName | None = None
    probes: int | None = Field(default=None, ge=1, le=1 << 20)
    verify: int | None = Field(default=None, ge=0, le=1 << 20)
    analogy: Literal["3cosadd", "3cosmul", "pair_direction"] | None = None

    def arguments_for(self, function: Function) -> dict[str, object]:
        names = {*TUNING_PARAMETERS} - {"plan"} if function.plan else {*TUNING_PARAMETERS}
        return self.model_dump(include=names, exclude_none=True)


def searching_functions(statement: Statement) -> list[Function]:
    query = _parsed(statement)
    return [call.function for call in query.calls if _searches(call)] if query else []


def scores_texts(statement: Statement) -> bool:
    query = _parsed(statement)
    return query is not None and any(call.function.operation is Operation.SIMILARITY for call in query.calls)


def tuned(statement: Statement, settings: RunSettings) -> Spliced:
    """A setting takes the place of the call's own. A recall or a plan takes the place of all the call's tuning."""
    if not (query := _parsed(statement)):
        return Spliced.unchanged(statement)
    edits = Edits()
    for call in filter(_searches, query.calls):
        name_at = query.parsed.position(call.name_node)
        if settings.analogy and call.function.operation in _ANALOGIES and not call.function.plan:
            edits.replace(name_at, f"analogy_{settings.analogy}")
        if not (given := settings.arguments_for(call.function)):
            continue
        dropped = TUNING_PARAMETERS if "recall" in given or "plan" in given else given
        spans, closing = bracketed(query.shape, name_at + 1)
        kept = [span for name, span in zip(call.arguments, spans, strict=True) if name not in dropped]
        staying = {at for span in kept for at in span} | {span.stop for span in kept[:-1]}  # with their commas
        for at in {*range(name_at + 2, closing)} - staying:
            edits.replace(at, "")
        added = "".join(f", {name} => {value!r}" for name, value in given.items())
        edits.wrap(range(closing, closing + 1), before=added)
    return edits.on_text(statement)


def _searches(call: Call) -> bool:
    return call.function.operation not in (None, Operation.SIMILARITY, Operation.JOIN)  # which take no tuning


def _parsed(statement: Statement) -> ParsedQuery | None:
    try:
        return parse_query(shape_of(statement.query)) if statement.query else None
    except NotAccelerated:
        return None
