"""Write the settings of one run into its statements' calls."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator
from sqlglot import exp

from weproxy.errors import NotAccelerated, UserError
from weproxy.planner.tuning import PlanName
from weproxy.sql.calls import Call
from weproxy.sql.clauses import read_select, split
from weproxy.sql.functions import TUNING_PARAMETERS, Function, Operation
from weproxy.sql.lexer import bracketed
from weproxy.sql.query import ParsedQuery, parse_query
from weproxy.sql.shape import Shape, shape_of
from weproxy.sql.splice import Edits, Spliced
from weproxy.sql.statement import Statement

_ANALOGIES = (Operation.COS_ADD, Operation.COS_MUL, Operation.PAIR_DIRECTION)
_MOST = 1_000_000
_RANGES = {
    "recall": "Recall is a share above 0 and up to 1. For 90%, write 0.9.",
    "probes": f"Lists probed is a whole number from 1 to {_MOST:,}.",
    "verify": f"Candidates verified is a whole number from 0 to {_MOST:,}.",
}


class RunSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    recall: float | None = Field(default=None, gt=0, le=1)
    plan: PlanName | None = None
    probes: int | None = Field(default=None, ge=1, le=_MOST)
    verify: int | None = Field(default=None, ge=0, le=_MOST)
    analogy: Literal["3cosadd", "3cosmul", "pair_direction"] | None = None

    @field_validator(*_RANGES, mode="wrap")
    @classmethod
    def _in_range(cls, value: Any, validate: Callable[[Any], Any], field: ValidationInfo) -> Any:
        try:
            return validate(value)
        except ValidationError:
            raise UserError(_RANGES[str(field.field_name)]) from None

    def arguments_for(self, function: Function) -> dict[str, object]:
        names = {*TUNING_PARAMETERS} - {"plan"} if function.plan else {*TUNING_PARAMETERS}
        return self.model_dump(include=names, exclude_none=True)


def called_functions(statement: Statement) -> list[Function]:
    query = _parsed(statement)
    return [call.function for call in query.calls] if query else []


def takes_tuning(function: Function) -> bool:
    return function.operation not in (None, Operation.SIMILARITY, Operation.JOIN)


def tuned(statement: Statement, settings: RunSettings) -> Spliced:
    """A setting takes the place of the call's own. A recall or a plan takes the place of all the call's tuning."""
    if not (query := _parsed(statement)):
        return Spliced.unchanged(statement)
    edits = Edits()
    for call in (call for call in query.calls if takes_tuning(call.function)):
        name_at = query.parsed.position(call.name_node)
        spans, closing = bracketed(query.shape, name_at + 1)
        if settings.analogy and call.function.operation in _ANALOGIES and not call.function.plan:
            edits.replace(name_at, f"analogy_{settings.analogy}")
            if (end := _end_of_namesake(call, query.shape, closing)) is not None:
                edits.wrap(range(end, end + 1), after=f" AS {call.name}")
        if not (given := settings.arguments_for(call.function)):
            continue
        dropped = TUNING_PARAMETERS if "recall" in given or "plan" in given else given
        kept = [span for name, span in zip(call.arguments, spans, strict=True) if name not in dropped]
        staying = {at for span in kept for at in span} | {span.stop for span in kept[:-1]}  # with their commas
        for at in {*range(name_at + 2, closing)} - staying:
            edits.replace(at, "")
        added = "".join(f", {name} => {value!r}" for name, value in given.items())
        edits.wrap(range(closing, closing + 1), before=added)
    return edits.on_text(statement)


def _end_of_namesake(call: Call, words: Shape, closing: int) -> int | None:
    """The last token of the result column or FROM item that Postgres names after the call, if there is one."""
    if call.item:
        return None if call.item.alias else closing + 2 * (words[closing + 1 : closing + 3] == ("with", "ordinality"))
    node: exp.Expr = call.node
    while isinstance(node.parent, exp.Dot | exp.Paren | exp.Cast | exp.Collate):
        node = node.parent
    if not isinstance(node.parent, exp.Select) or node.arg_key != "expressions":
        return None
    starts = (at for at in range(closing, -1, -1) if words[at] == "select")
    found = next(found for found in (read_select(words, at) for at in starts) if closing in found.span)
    return next(item[-1] for item in split(words, found.clauses["select"], {","}) if closing in item)


def _parsed(statement: Statement) -> ParsedQuery | None:
    try:
        return parse_query(shape_of(statement.query)) if statement.query else None
    except NotAccelerated:
        return None
