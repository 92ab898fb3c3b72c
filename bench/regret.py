"""How much slower the planner's choice is than the fastest plan that was open to it."""

from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

from bench.measure import in_turns, recall, report, seconds, trained, units_of
from weproxy.index import timing
from weproxy.index.approximate import Effort
from weproxy.index.building import quietly
from weproxy.index.calibration import calibrate
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import IndexScan, KeyedIndex, Part
from weproxy.index.kinds import KINDS
from weproxy.index.threads import CORES, SearchThreads
from weproxy.planner.facts import Facts, IndexName, SearchTask
from weproxy.planner.rules import RULES
from weproxy.planner.searches import AccessPath, choose_search, paths_of
from weproxy.planner.tuning import Tuning

SIZES, SHARES = (20_000, 100_000, 342_912), (None, 0.5, 0.1, 0.04)
KS, RECALLS, BATCH_SIZES = (1, 10, 100), (0.9, 0.95, 0.99), (1, 200)
SINGLES = 20  # queries timed in a row
HOPELESS = 3  # times the fastest so far, past which an index's dearer settings are not tried


def run(vectors):
    units, random = units_of(vectors), np.random.default_rng(3)
    regrets, margins, winners = [], [], []
    for size in SIZES:
        exact = ExactIndex.of_vectors(units[np.sort(random.permutation(len(units))[:size])])
        built = {kind: trained(kind, exact) for kind in KINDS}
        indexes, split = {kind: index for kind, (index, _) in built.items()}, built["ivfadc"][1]
        with threadpool_limits(1):
            facts = _facts(exact, built)
            queries = exact.coded.units[split.training[:2000]]
            for share in SHARES:
                part = exact.subset(random.permutation(size)[: int(size * share)]) if share else exact
                keyed = KeyedIndex([Part(part, None, "all")])
                truth = part.search(queries, max(KS) + 1, SearchThreads(lambda: CORES))
                for k, wanted, count in product(KS, RECALLS, BATCH_SIZES):
                    task, tuning = SearchTask(count, k, len(part), share), Tuning(wanted)
                    chosen = choose_search(task, tuning, facts).path
                    cell = _Cell(keyed, indexes, task, queries)
                    regrets.append(cell.regret(chosen, tuning, facts))
                    margins += [cell.recall(chosen, truth) - wanted] if chosen.index else []
                    winners.append(chosen.kind)
    within = np.mean(np.array(regrets) <= 1.3)
    tally = ", ".join(f"{kind} {winners.count(kind)}" for kind in sorted(set(winners)))
    spread = f"median {np.median(regrets):.2f}x, worst {max(regrets):.2f}x"
    report(f"regret in {len(regrets)} cells ({tally})", spread, "", f"{within:.1%} within 1.3x", "95%", within >= 0.95)
    spread = f"{min(margins):+.3f} at least, {np.median(margins):+.3f} in the median"
    report("recall found, less that asked for", spread, "", "", "-0.01", min(margins) >= -0.01)


def _facts(exact, built):
    rows, known = KeyedIndex([Part(exact)]), []
    for kind, (index, split) in built.items():
        curves = calibrate([index], rows, split, SearchThreads(lambda: CORES), quietly)
        known.append(timing.facts_of(IndexName(kind, kind), index, curves, exact))
    return Facts("bench", timing.exact_costs(exact), known)


class _Cell:
    def __init__(self, keyed, indexes, task, queries):
        self._keyed, self._indexes, self._task, self._queries = keyed, indexes, task, queries

    def regret(self, chosen, tuning, facts):
        """A first timing of every plan finds the chosen one's three best rivals, and a second compares them."""
        times = {AccessPath(): self._seconds(AccessPath())}
        for index in facts.indexes:
            if not any(rule(self._task, tuning, index) for rule in RULES):
                for path in sorted(paths_of(self._task, tuning, index), key=lambda path: path.seconds):
                    times[path] = self._seconds(path)
                    if times[path] > HOPELESS * min(times.values()):
                        break
        rivals = [path for path in sorted(times, key=times.get) if path != chosen and (path.index or chosen.index)][:3]
        own, *others = in_turns(5, *(lambda turn, path=path: self._run(path, turn) for path in [chosen, *rivals]))
        return own / min([own, *others])

    def recall(self, path, truth):
        """Without the query's own row, which would be found for free."""
        found, k = self._search(path, self._queries), self._task.k

        def others(best):
            return [rows[scores < 0.99999][:k] for rows, scores in zip(best.rows, best.scores, strict=True)]

        return recall(others(found), others(truth))

    def _seconds(self, path):
        self._search(path, self._queries[:1])  # narrows the index to the set
        return seconds(lambda: self._run(path, 5))

    def _run(self, path, turn):
        count = self._task.queries
        for start in range(turn * 200, turn * 200 + max(count, SINGLES), count):
            self._search(path, self._queries[start : start + count])

    def _search(self, path, queries):
        scan = path.index and IndexScan(
            {"all": self._indexes[path.kind]}, Effort(path.probes, path.verify, path.is_batched)
        )
        return self._keyed.search(queries, self._task.depth, SearchThreads(), scan)
