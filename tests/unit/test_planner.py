"""The planner's rules against the cases in golden/plans.txt, and the arithmetic behind them."""

import re
from pathlib import Path

import numpy as np
import pytest

from weproxy.metric import Metric
from weproxy.planner.costs import Cost, approximate_cost, exact_cost, fit_unit_costs
from weproxy.planner.curves import Curves
from weproxy.planner.facts import Facts, IndexFacts, IndexName, SearchTask
from weproxy.planner.rules import RULES
from weproxy.planner.searches import choose_search
from weproxy.planner.tuning import Tuning

ROWS = 1_000_000
KS, VERIFY = (1, 10, 100), (0, 16, 64, 256, 1024)
GOLDEN = Path(__file__).parents[1] / "golden" / "plans.txt"
CASES = re.findall(r"((?:#.*\n)+)(.*)\n----\n((?:.+\n)+)", GOLDEN.read_text())


def index(kind, most_probes=1, noise=1.0, share_per_probe=None, batching=(False, True), cost=1.0, **more):
    """Misses halve with each doubling of the probes, and fall with the candidates for each row wanted."""
    probes = [2**power for power in range(most_probes.bit_length())]
    k, count, verify = np.meshgrid(KS, probes, VERIFY, indexing="ij")

    def table(hardness):
        unprobed = np.minimum(hardness * 4 * (1 / count - 1 / most_probes), 0.9)
        return (1 - unprobed) * (0.998 - np.minimum(0.25 * noise * (k / np.maximum(verify, k)) ** 2, 0.9))

    sets = {0.25: table(3)} | ({1 / 32: table(3)} if most_probes == 1 else {})
    costs = Cost(2e-5, 1e-5, 4e-7, 2e-9 * cost, 1e-9 * cost, 1e-7)
    curves = Curves(KS, probes, VERIFY, table(1), table(2), sets)
    return IndexFacts(IndexName(kind, kind), curves, costs, share_per_probe or 1 / most_probes, batching, **more)


INDEXES = {
    "ivfadc": index("ivfadc", 1024),
    "drifted": index("ivfadc", 1024, drift=0.11),
    "aging": index("ivfadc", 1024, drift=0.09),
    "lifted": index("ivfadc", 1024, metric=Metric.L2),
    "pq": index("pq"),
    "lsh": index("lsh", 128, noise=3, share_per_probe=0.004, batching=(False,), cost=8),
    "bits": index("bits", noise=30, batching=(True,), cost=0.3),
    "two_valued_bits": index("bits", noise=30, batching=(True,), cost=0.3, is_exact_on_two_values=True),
}


def explain(request):
    """`request` lists indexes by name, and fields of Task and Tuning as name=value."""
    given = dict(word.partition("=")[::2] for word in request.split())
    indexes = [INDEXES[name] for name in given if name in INDEXES]
    unready = [(IndexName("fine", "ivfadc"), "the proxy is encoding it")] * ("encoding" in given)
    values = {
        name: text if name == "plan" else eval(text, {**Metric.__members__}) for name, text in given.items() if text
    }
    tuning = Tuning(**{name: values.pop(name) for name in ("recall", "plan", "probes", "verify") if name in values})
    task = SearchTask(**{"queries": 1, "k": 10, "rows": int(ROWS * values.get("share", 1))} | values)
    facts = Facts("english", Cost(6e-5, 1e-5, 0, 7e-9, 6e-10, 2e-7), indexes, unready)
    return choose_search(task, tuning, facts).describe() or ["nothing to choose from"]


@pytest.mark.parametrize(("request_", "expected"), [case[1:] for case in CASES], ids=[case[1] for case in CASES])
def test_golden(request_, expected):
    assert explain(request_) == expected.splitlines()


@pytest.mark.parametrize("rule", [*(rule.__name__ for rule in RULES), "an_index_must_be_ready", "the_cheapest_wins"])
def test_each_rule_has_a_case_and_a_near_miss(rule):
    fired = {rule in plan for comment, _, plan in CASES if comment.startswith(f"# {rule}")}
    assert fired == {True, False} or (rule == "the_cheapest_wins" and fired == {True})


def test_chosen_settings_reach_the_recall_with_no_probe_to_spare():
    random, facts = np.random.default_rng(0), Facts("english", None, [INDEXES["ivfadc"]])
    for _ in range(200):
        task, recall = SearchTask(1, int(random.integers(1, 101)), ROWS), float(random.uniform(0.5, 0.99))
        path = choose_search(task, Tuning(recall, "ivfadc"), facts).path
        curve = path.index.curve(task)
        assert curve.recall(path.probes, path.verify) >= recall - 1e-9 > curve.recall(path.probes - 1, path.verify)


def test_curves_survive_json():
    curves = INDEXES["pq"].curves
    assert Curves.of_json(curves.as_json()).as_json() == curves.as_json()


def test_unit_costs_are_recovered_and_never_negative():
    labours = [approximate_cost(n, 10**5, p / 64, p, f, n > 1) for n in (1, 50) for p in (1, 16) for f in (8, 500)]
    labours += [approximate_cost(n, 10**4, 1 / 4, 16, 8, n > 1) for n in (1, 50)]
    true = Cost(2e-5, 1e-5, 4e-7, 2e-9, 1e-9, 1e-7)
    assert fit_unit_costs([(cost, cost.seconds(true)) for cost in labours]) == pytest.approx(true, rel=1e-6)
    falling = [(exact_cost(1, rows, 10), 1e-3 - rows * 1e-9) for rows in (10**3, 10**4, 10**5)]
    assert min(fit_unit_costs(falling)) == 0


@pytest.mark.parametrize(
    ("call", "contexts", "expected"),
    [
        (Tuning(), [Tuning(0.9)], Tuning(0.9)),
        (Tuning(1.0), [Tuning(0.9, "pq")], Tuning(1.0)),
        (Tuning(plan="lsh"), [Tuning(0.9, verify=5)], Tuning(plan="lsh")),
        (Tuning(verify=0), [Tuning(None, "ivfadc", 8, 100)], Tuning(None, "ivfadc", 8, 0)),
        (Tuning(), [Tuning(0.9, "pq"), Tuning(0.95)], Tuning(0.95)),
        (Tuning(), [Tuning(0.9), Tuning()], Tuning(1.0)),
        (Tuning(), [Tuning(0.9), Tuning(0.5, "exact")], Tuning(1.0)),
    ],
)
def test_a_call_under_its_contexts(call, contexts, expected):
    assert call.under(contexts) == expected
