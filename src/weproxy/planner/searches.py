"""Choose how to search: the rules strike out indexes, and the cheapest way that is left wins."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

from weproxy.planner.costs import approximate_cost, exact_cost, typical_exact_seconds
from weproxy.planner.facts import Facts, IndexFacts, SearchTask, build_command
from weproxy.planner.rules import RULES, is_lossless
from weproxy.planner.tuning import Tuning

_BRIEF_SECONDS = 0.0008
_FEW_ROWS = 1000
_PINNED_AIM = 0.95  # of the most that it could reach, for a plan that is named without a recall


@dataclass(frozen=True)
class AccessPath:
    """A plan for a search, with its settings and estimates."""

    index: IndexFacts | None = None  # None: the exact scan
    seconds: float | None = None
    recall: float | None = 1.0
    probes: int = 1
    verify: int = 0
    is_batched: bool = False

    @property
    def kind(self) -> str:
        return self.index.kind if self.index else "exact"

    def is_brief(self, scanned: int, k: int, width: int) -> bool:
        """Whether one query is best searched for on the event loop, as a thread would add much of that time again.

        So many rows are `scanned` exactly, which may be more than were planned for.
        """
        in_index = (self.seconds or 0) if self.index else 0
        return in_index + (typical_exact_seconds(1, scanned, k, width) if scanned > _FEW_ROWS else 0) < _BRIEF_SECONDS

    def __str__(self) -> str:
        settings = []
        if self.index:
            settings += [f"probes {self.probes:,}"] * (self.index.most_probes > 1)
            settings += [f"verify {self.verify:,}" if self.verify else "no verification"]
            settings += ["batched"] * self.is_batched
        estimates = ["recall unknown" if self.recall is None else f"recall {self.recall:.3g}"]
        estimates += [milliseconds(self.seconds)] if self.seconds else []
        return f"{', '.join([str(self.index.name if self.index else self.kind), *settings])}: {', '.join(estimates)}"


@dataclass(frozen=True)
class Loss:
    plan: str
    rule: str


@dataclass(frozen=True, eq=False)
class Choice:
    path: AccessPath
    losses: Sequence[Loss]

    def describe(self) -> list[str]:
        """Nothing if there was nothing to choose from."""
        lost = [f"lost by {loss.rule}: {loss.plan}" for loss in self.losses]
        return [f"chosen: {self.path}", *lost] if lost else []


@lru_cache(maxsize=4096)
def choose_search(task: SearchTask, tuning: Tuning, facts: Facts) -> Choice:
    paths, losses = list[AccessPath](), [*_absences(tuning, facts)]
    for index in facts.indexes:
        objections = (
            Loss(f"{index.name}: {why}", rule.__name__) for rule in RULES if (why := rule(task, tuning, index))
        )
        if objection := next(objections, None):
            losses.append(objection)
        else:
            paths.append(min(paths_of(task, tuning, index), key=_cost))
    seconds = facts.exact_costs and exact_cost(task.queries, task.rows, task.depth).seconds(facts.exact_costs)
    exact = AccessPath(seconds=seconds or None)
    if tuning.plan and paths:
        losses.append(Loss(str(exact), "a_named_plan_runs"))
    else:
        paths.append(exact)
    winner, *slower = sorted(paths, key=_cost)
    return Choice(winner, [*(Loss(str(path), "the_cheapest_wins") for path in slower), *losses])


def paths_of(task: SearchTask, tuning: Tuning, index: IndexFacts) -> Iterator[AccessPath]:
    """Every setting of an index that serves the request with no probe to spare, unbatched and batched."""
    for path in _settings(task, tuning, index):
        share, candidates = index.share_per_probe * path.probes, max(path.verify, task.depth)
        for is_batched in index.batching if task.queries > 1 else (False,):
            cost = approximate_cost(task.queries, task.rows, share, path.probes, candidates, is_batched)
            yield replace(path, seconds=cost.seconds(index.unit_costs), is_batched=is_batched)


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.0f} ms" if seconds >= 0.1 else f"{seconds * 1000:.3g} ms"


def _settings(task: SearchTask, tuning: Tuning, index: IndexFacts) -> Iterator[AccessPath]:
    if is_lossless(task, index):
        yield AccessPath(index)
        return
    curve, probes = index.curve(task), index.probes(tuning)
    aim = tuning.recall or _PINNED_AIM * index.best_recall(task, tuning)
    is_known = index.curves.covers(task.k, task.share) and not index.has_drifted
    stretch = ceil(task.k / index.curves.ks[-1]) if tuning.verify is None else 1
    for fewest, verify in curve.settings_reaching(aim, probes, tuning.verify):
        yield AccessPath(index, None, curve.recall(fewest, verify) if is_known else None, fewest, verify * stretch)


def _absences(tuning: Tuning, facts: Facts) -> Iterator[Loss]:
    if tuning.is_exact:
        return
    for index, why in facts.unready:
        yield Loss(f"{index}: {why}", "an_index_must_be_ready")
    if not (tuning.plan in facts.kinds if tuning.plan else facts.kinds):
        kind = tuning.plan or "ivfadc"
        yield Loss(
            f"{kind}: there is none; build one with: {build_command(facts.space, kind)}", "an_index_must_be_ready"
        )


def _cost(path: AccessPath) -> float:
    return path.seconds or 0.0
