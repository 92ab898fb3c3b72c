"""Put a search to the planner, and keep account of its choices for EXPLAIN."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from weproxy.errors import StatementError
from weproxy.index.approximate import Effort
from weproxy.index.keyed import IndexScan
from weproxy.index.signed import are_two_valued
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.probing import Batch
from weproxy.operators.words.answers import SearchSet, Term, has_target
from weproxy.operators.words.survey import Survey
from weproxy.planner.facts import Task, build_command
from weproxy.planner.plans import counted
from weproxy.planner.rules import is_lossless
from weproxy.planner.searches import Choice, Way, choose_search, milliseconds
from weproxy.planner.tuning import Tuning
from weproxy.sql.functions import Function, Operation

_MOST_SHOWN = 4  # choices of one call, whose k or set may differ from row to row
_LISTING_SECONDS = 5


class Run(NamedTuple):
    questions: int
    fallbacks: int
    seconds: float


@dataclass
class Account:
    """Of one call."""

    choices: dict[Choice, None] = field(default_factory=dict)  # in order, once each
    runs: list[Run] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        return sorted({choice.way.kind for choice in self.choices})

    def describe(self, was_run: bool) -> list[str]:
        lines = [line for choice in islice(self.choices, _MOST_SHOWN) for line in choice.describe()]
        if lines and len(self.choices) > _MOST_SHOWN:
            lines.append(f"and {counted(len(self.choices) - _MOST_SHOWN, 'other choice')}")
        if was_run and self.runs:
            questions, fallbacks, seconds = map(sum, zip(*self.runs, strict=True))
            exactly = f", {fallbacks:,} of them by the exact scan instead" if fallbacks else ""
            lines.append(f"actual: {questions:,} answered in {milliseconds(seconds)}{exactly}")
        return lines


def task_of(
    operation: Operation,
    batch: Batch,
    questions: int,
    terms: Sequence[Mapping[str, Term]],
    search_set: SearchSet,
    survey: Survey,
) -> Task:
    """`terms` are those of the questions at hand, which may be only a portion of all."""
    rows, has_only_words = search_set.index.base_size, len(terms) == 1
    has_only_words = has_only_words and all(len(term.entries) == 1 for term in terms[0].values())
    may_matter = has_only_words and survey.follower.indexes.has("bits")
    sample = next(iter(terms[0].values()), None) if may_matter else None  # the search itself checks each
    return Task(
        questions,
        batch.k,
        rows,
        share=None if batch.digest is None else rows / max(survey.mirror.everything.base_size, 1),
        has_target=has_target(operation),
        has_only_words=has_only_words,
        is_two_valued=sample is not None and bool(are_two_valued(sample.vector[None])[0]),
    )


def choose_way(task: Task, tuning: Tuning, survey: Survey) -> tuple[Choice, IndexScan | None]:
    while True:
        choice = choose_search(task, tuning, survey.follower.indexes.facts(survey.mirror.base))
        if (facts := choice.way.index) is None:
            return choice, None
        if shortcut := shortcut_of(choice.way, survey.follower, survey.mirror):  # else it is off the next facts
            return choice, replace(shortcut, must_be_exact=is_lossless(task, facts))


def shortcut_of(way: Way, follower: SpaceFollower, mirror: Mirror) -> IndexScan | None:
    """None for the exact scan, and for an index that is no longer there."""
    if way.index is None or way.index not in follower.indexes.facts(mirror.base).indexes:
        return None
    index = follower.indexes.intact_index(way.index)
    return IndexScan(index, Effort(way.probes, way.verify, way.is_batched)) if index else None


def has_its_index(function: Function, survey: Survey) -> bool:
    return function.plan in (None, "exact") or survey.follower.indexes.has(str(function.plan))


async def require_index(function: Function, survey: Survey, mirrors: Mirrors, execution: ExecutionContext) -> None:
    """A function that is named after an index fails without one. It may have been built only a moment ago."""
    if has_its_index(function, survey):
        return
    await execution.wait(mirrors.look(), _LISTING_SECONDS)
    if mirrors.inventory.can_be_followed and not has_its_index(function, survey):
        space, kind = survey.follower.name, str(function.plan)
        message = (
            f'space "{space}" has no {kind} index for {function.name}; build one with: {build_command(space, kind)}'
        )
        raise StatementError("42704", message, "")
