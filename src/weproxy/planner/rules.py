"""When an index may not serve a search. Each rule gives its objection, and EXPLAIN shows it under the rule's name."""

from weproxy.planner.facts import IndexFacts, SearchTask
from weproxy.planner.tuning import Tuning

LARGE_SHARE = 0.25


def is_lossless(task: SearchTask, index: IndexFacts) -> bool:
    """Between two-valued vectors, the number of differing signs gives the cosine itself."""
    return index.is_exact_on_two_values and task.is_two_valued


def indexes_need_a_target(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    return None if task.has_target else "this analogy does not rank by the cosine with one vector"


def the_distance_must_fit(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    return None if task.metric is index.metric else f"it is for {index.metric.value}, and the vectors' lengths differ"


def a_named_plan_runs(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    return None if tuning.plan in (None, index.kind) else f"the plan asked for is {tuning.plan}"


def exact_unless_asked(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    return "no recall below 1 was asked for" if tuning.is_exact and not is_lossless(task, index) else None


def probing_needs_a_large_set(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    """Most of a small set may lie far from the lists or buckets that are nearest to the query."""
    is_small = task.share is not None and task.share < LARGE_SHARE
    if is_small and index.most_probes > 1 and not tuning.plan:
        return f"the set is less than {LARGE_SHARE:.0%} of the space"
    return None


def drift_voids_the_curves(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    if index.has_drifted and _must_prove_recall(task, tuning, index):
        return f"{index.drift:.0%} of the words have changed since it was built"
    return None


def a_curve_must_cover_it(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    if _must_prove_recall(task, tuning, index) and not index.curves.covers(task.k, task.share):
        return "its recall was not measured for so " + ("large a k" if task.k > index.curves.ks[-1] else "small a set")
    return None


def the_recall_must_be_met(task: SearchTask, tuning: Tuning, index: IndexFacts) -> str | None:
    if _must_prove_recall(task, tuning, index) and (best := index.best_recall(task, tuning)) < (tuning.recall or 0):
        return f"it reaches recall {best:.3g} at most"
    return None


def _must_prove_recall(task: SearchTask, tuning: Tuning, index: IndexFacts) -> bool:
    return tuning.recall is not None and not is_lossless(task, index)


RULES = (
    indexes_need_a_target,
    the_distance_must_fit,
    a_named_plan_runs,
    exact_unless_asked,
    probing_needs_a_large_set,
    drift_voids_the_curves,
    a_curve_must_cover_it,
    the_recall_must_be_met,
)
