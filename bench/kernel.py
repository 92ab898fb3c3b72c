"""The exact search alone, on one thread."""

import faiss
import numpy as np
from threadpoolctl import threadpool_limits

from bench.measure import in_turns, report_speedup, units_of
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads


def run(vectors):
    random = np.random.default_rng(0)
    with threadpool_limits(1):
        _beside_faiss("343k x 300", units_of(vectors), random, 7, 1.8)
        # Random directions in many dimensions score nearly alike, so the bound prunes nothing.
        noise = units_of(random.standard_normal((26_000, 4096), np.float32))
        _beside_faiss("25k x 4,096 noise", noise, random, None, None)


def _beside_faiss(label, units, random, single_target, batch_target):
    held_out = random.choice(len(units), 1000, replace=False)
    queries, rows = units[held_out], np.delete(units, held_out, axis=0)
    ours, peer, threads = ExactIndex.of_vectors(rows), faiss.IndexFlatIP(rows.shape[1]), SearchThreads()
    peer.add(rows)
    np.testing.assert_allclose(ours.search(queries, 10, threads).scores, peer.search(queries, 10)[0], atol=1e-5)

    def one_by_one(search):
        return lambda turn: [search(query[None]) for query in queries[20 * turn : 20 * turn + 20]]

    def plain(some):
        return np.argpartition(-(some @ rows.T), 10, axis=1)[:, :10]

    searches = {"faiss IndexFlatIP": lambda some: peer.search(some, 10)}
    if single_target is None:
        searches["numpy"] = plain
    for name, search in searches.items():
        mine, theirs = in_turns(25, one_by_one(lambda some: ours.search(some, 10, threads)), one_by_one(search))
        report_speedup(f"top 10 of {label}, one query", mine / 20, name, theirs / 20, single_target)
        mine, theirs = in_turns(
            3, lambda _: ours.search(queries, 10, threads), lambda _, search=search: search(queries)
        )
        report_speedup(f"top 10 of {label}, 1,000 queries", mine, name, theirs, batch_target)
