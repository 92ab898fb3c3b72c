"""Whole statements, timed from a client through the proxy."""

import numpy as np
import psycopg
from threadpoolctl import threadpool_limits

from bench.measure import duration, in_turns, report, report_speedup, units_of
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import CORES, SearchThreads


def run(database, proxy_url, words, vectors):
    random, units = np.random.default_rng(0), units_of(vectors)
    with psycopg.connect(database, autocommit=True) as direct, psycopg.connect(proxy_url, autocommit=True) as client:
        direct.execute("VACUUM ANALYZE weproxy.space_english")
        _knn_join(direct, client, words, units, random)
        _lateral_knn(direct, client, words, units, random)


def fill(connection, table, values):
    connection.execute(f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} (word text)")
    connection.execute(f"INSERT INTO {table} SELECT unnest(%s::text[])", (values,))
    connection.execute(f"VACUUM ANALYZE {table}")


def _knn_join(direct, client, words, units, random):
    """Every round has new tables, so that the proxy has not seen the set. The last is then run again."""
    rounds = [(random.choice(len(words), 5000, False), random.choice(len(words), 100_000, False)) for _ in range(3)]
    for turn, (queries, targets) in enumerate(rounds):
        fill(direct, f"queries_{turn}", [words[row] for row in queries])
        fill(direct, f"targets_{turn}", [words[row] for row in targets])
    matrices = [(units[queries], units[targets]) for queries, targets in rounds]
    results = {}

    def ours(turn):
        sql = f"SELECT * FROM knn_join((SELECT word FROM queries_{turn}), 5, (SELECT word FROM targets_{turn}))"
        results["ours"] = client.execute(sql).fetchall()

    def peer(turn):
        queries, targets = matrices[turn]
        chunks = (queries[start : start + 500] @ targets.T for start in range(0, len(queries), 500))
        results["peer"] = np.concatenate([np.argpartition(scores, -5, axis=1)[:, -5:] for scores in chunks])

    new, theirs = in_turns(3, ours, peer)
    queries, targets = rounds[-1]
    expected = {(words[q], words[t]) for q, row in zip(queries, targets[results["peer"]], strict=True) for t in row}
    assert len(results["ours"]) == 25_000
    assert len(expected - {row[:2] for row in results["ours"]}) <= 5  # numpy breaks ties its own way
    report_speedup("`knn_join`, 5,000 x 100,000, k = 5", new, f"numpy on {CORES} cores", theirs, 1.5)
    (again,) = in_turns(3, lambda _: ours(2))
    report_speedup("the same, on a set seen before", again, f"numpy on {CORES} cores", theirs)


def _lateral_knn(direct, client, words, units, random):
    rounds = [random.choice(len(words), 3000, False) for _ in range(11)]
    for turn, rows in enumerate(rounds):
        fill(direct, f"lateral_{turn}", [words[row] for row in rows])
    index, threads = ExactIndex.of_vectors(units), SearchThreads(lambda: CORES)
    index.search(units[:8], 10, threads)

    def statement(turn):
        assert len(client.execute(f"SELECT * FROM lateral_{turn} q, knn(q.word, 10) t").fetchall()) == 30_000

    with threadpool_limits(1):  # a word is its own nearest neighbour, so ten others take a search for 11
        ours, kernel = in_turns(11, statement, lambda turn: index.search(units[rounds[turn]], 11, threads))
    peer = f"the kernel on {CORES} cores: {duration(kernel)}"
    ratio = ours / kernel
    report("lateral `knn`, 3,000 rows, k = 10", duration(ours), peer, f"{ratio:.2f}x the time", "1.25x", ratio <= 1.25)
