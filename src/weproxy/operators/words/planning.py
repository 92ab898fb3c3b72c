"""Put a search to the planner, and keep a record of its choices for EXPLAIN."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from weproxy.errors import StatementError
from weproxy.index.keyed import IndexScan
from weproxy.index.signed import are_two_valued
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.access import index_scan
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.words.answers import SearchSet, Term, has_target
from weproxy.operators.words.arguments import Batch
from weproxy.planner.facts import SearchTask, build_command
from weproxy.planner.plans import counted
from weproxy.planner.rules import is_lossless
from weproxy.planner.searches import Choice, choose_search, milliseconds
from weproxy.planner.tuning import Tuning
from weproxy.sql.functions import Function, Operation

_MOST_SHOWN = 4  # choices of one call, whose k or set may differ from row to row
_LISTING_SECONDS = 5


class Run(NamedTuple):
    queries: int
    fallbacks: int
    seconds: float


@dataclass
class CallRecord:
    """The planner's choices for one call, and how its searches went."""

    choices: dict[Choice, None] = field(default_factory=dict)  # in order, once each
    runs: list[Run] = field(default_factory=list)

    @property
    def kinds(self) -> list[str]:
        return sorted({choice.path.kind for choice in self.choices})

    def describe(self, was_run: bool) -> list[str]:
        lines = [line for choice in islice(self.choices, _MOST_SHOWN) for line in choice.describe()]
        if lines and len(self.choices) > _MOST_SHOWN:
            lines.append(f"and {counted(len(self.choices) - _MOST_SHOWN, 'other choice')}")
        if was_run and self.runs:
            queries, fallbacks, seconds = map(sum, zip(*self.runs, strict=True))
            exactly = f", {fallbacks:,} of them by the exact scan instead" if fallbacks else ""
            lines.append(f"actual: {queries:,} answered in {milliseconds(seconds)}{exactly}")
        return lines


def task_of(
    operation: Operation,
    batch: Batch,
    queries: int,
    terms: Sequence[Mapping[str, Term]],
    search_set: SearchSet,
    snapshot: MirrorSnapshot,
) -> SearchTask:
    """`terms` are those of the queries at hand, which may be only a portion of all."""
    rows, has_only_words = search_set.index.indexable_size, len(terms) == 1
    has_only_words = has_only_words and all(len(term.entries) == 1 for term in terms[0].values())
    may_matter = has_only_words and snapshot.follower.indexes.has("bits")
    sample = next(iter(terms[0].values()), None) if may_matter else None  # the search itself checks each
    return SearchTask(
        queries,
        batch.k,
        rows,
        share=None if batch.digest is None else rows / max(snapshot.mirror.everything.indexable_size, 1),
        has_target=has_target(operation),
        has_only_words=has_only_words,
        is_two_valued=sample is not None and bool(are_two_valued(sample.vector[None])[0]),
    )


def choose_path(task: SearchTask, tuning: Tuning, snapshot: MirrorSnapshot) -> tuple[Choice, IndexScan | None]:
    facts = snapshot.follower.indexes.facts
    while (index := (choice := choose_search(task, tuning, facts)).path.index) is not None:
        if scan := index_scan(choice.path, snapshot):
            scan.must_be_exact = is_lossless(task, index)
            return choice, scan
        facts = replace(facts, indexes=[other for other in facts.indexes if other is not index])
    return choice, None


def has_its_index(function: Function, snapshot: MirrorSnapshot) -> bool:
    return function.plan in (None, "exact") or snapshot.follower.indexes.has(str(function.plan))


async def require_index(
    function: Function, snapshot: MirrorSnapshot, mirrors: Mirrors, execution: ExecutionContext
) -> None:
    """A function that is named after an index fails without one. It may have been built only a moment ago."""
    if has_its_index(function, snapshot):
        return
    await execution.wait(mirrors.refresh(), _LISTING_SECONDS)
    if mirrors.inventory.can_be_followed and not has_its_index(function, snapshot):
        space, kind = snapshot.follower.name, str(function.plan)
        message = (
            f'space "{space}" has no {kind} index for {function.name}; build one with: {build_command(space, kind)}'
        )
        raise StatementError("42704", message, "")
