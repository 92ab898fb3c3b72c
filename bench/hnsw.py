"""The default index beside pgvector's HNSW: building it, and `knn` at a recall from a client."""

import numpy as np
import psycopg
from threadpoolctl import threadpool_limits

from bench.measure import duration, in_turns, recall, report, report_speedup, seconds, time_at, trained, units_of
from tests.support import rig
from weproxy.index.crew import Crew
from weproxy.index.exact import ExactIndex

KNN = "SELECT word FROM knn(%(q)s, 10, recall => 0.95)"
GRAPH = """SELECT word FROM graph WHERE word <> %(q)s
           ORDER BY embedding <=> (SELECT embedding FROM graph WHERE word = %(q)s) LIMIT 10"""
SEARCH_LISTS = (200, 300, 450)
ROUNDS, PER_ROUND = 15, 100


def run(database, proxy, words, vectors):
    units = units_of(vectors)
    with psycopg.connect(database, autocommit=True) as direct, psycopg.connect(proxy.url, autocommit=True) as client:
        _builds(direct, units)
        whole = seconds(lambda: rig.weproxy("index", "english", "--database", database, check=True))
        report("`weproxy index`, with transfer and calibration, on all cores", duration(whole), "", "")
        rig.wait_until(lambda: proxy.events("index ready"), 120)
        _searches(direct, client, np.array(words, object), units)


def _builds(direct, units):
    direct.execute("""
        CREATE TABLE graph AS SELECT word, embedding FROM weproxy.space_english;
        ALTER TABLE graph ADD PRIMARY KEY (word), ALTER embedding SET STORAGE MAIN;
        SET maintenance_work_mem = '2GB'; SET max_parallel_maintenance_workers = 0
    """)
    peer = seconds(lambda: direct.execute("CREATE INDEX graph_hnsw ON graph USING hnsw (embedding vector_cosine_ops)"))
    with threadpool_limits(1):
        trained("ivfadc", units[:1000])  # loads the kernels
        ours = seconds(lambda: trained("ivfadc", units))
    report_speedup("index build, one thread", ours, "pgvector HNSW", peer, 8)
    direct.execute("VACUUM ANALYZE graph")
    direct.execute("CREATE EXTENSION pg_prewarm; SELECT pg_prewarm('graph'), pg_prewarm('graph_hnsw')")


def _searches(direct, client, words, units):
    rows = np.random.default_rng(2).choice(len(words), ROUNDS * PER_ROUND, replace=False)
    nearest = ExactIndex.of_vectors(units).search(units[rows], 11, Crew()).rows
    truth = [words[some[some != row][:10]] for row, some in zip(rows, nearest, strict=True)]
    found = {size: [] for size in (None, *SEARCH_LISTS)}
    assert "graph_hnsw" in str(direct.execute(f"EXPLAIN {GRAPH}", {"q": "dog"}).fetchall())
    assert "ivfadc search" in str(client.execute(f"EXPLAIN {KNN}", {"q": "dog"}).fetchall())

    def ask(size, turn):
        if size:
            direct.execute(f"SET hnsw.ef_search = {size}")
        for word in words[rows[turn * PER_ROUND : (turn + 1) * PER_ROUND]]:
            answer = (direct if size else client).execute(GRAPH if size else KNN, {"q": word})
            found[size].append([neighbour for (neighbour,) in answer])

    ours, *times = in_turns(ROUNDS, *(lambda turn, size=size: ask(size, turn) for size in found))
    our_recall, *recalls = (recall(answers, truth) for answers in found.values())
    assert recalls[0] <= our_recall <= recalls[-1], (our_recall, recalls)
    work = f"`knn(word, 10, recall => 0.95)`, which found {our_recall:.3f}"
    peer = time_at(our_recall, recalls, times)
    report_speedup(work, ours / PER_ROUND, "pgvector HNSW at that recall", peer / PER_ROUND, 4)
