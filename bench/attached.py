"""pgvector's own queries on an attached column, from a client, beside Postgres alone."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psycopg
from pgvector.psycopg import register_vector

from bench.measure import duration, in_turns, recall, report, report_speedup, time_at
from tests.support import rig
from tests.support.items import accelerated_count, attach, copy_rows

QUERIES = 1500  # held out of the table
SEARCH = "SELECT id FROM {table} {filter} ORDER BY embedding <=> %(q)b LIMIT 10"
FILTER = "WHERE category BETWEEN %(low)s::int AND %(high)s::int"
JOIN = """SELECT q.id, n.id FROM questions q,
          LATERAL (SELECT id FROM items ORDER BY embedding <=> q.embedding LIMIT 10) n WHERE q.id < %s"""
CATEGORIES = 1000
TABLE = "CREATE TABLE {} (id bigint PRIMARY KEY, category int, meta jsonb, embedding vector({}))"


def run(cluster, name, vectors, folder):
    order = np.random.default_rng(4).permutation(len(vectors))
    queries, rows = vectors[order[:QUERIES]], vectors[np.sort(order[QUERIES:])]
    with connect(url := new_database(cluster, name)) as direct:
        for table in ("items", "unattached"):
            _fill(direct, table, rows)
            direct.execute(f"CREATE INDEX ON {table} (category)")
        _fill(direct, "questions", queries[:1000])
        direct.execute("VACUUM ANALYZE")
        attach(url)
        with rig.proxy(url, folder) as proxy, connect(proxy.url) as client:
            race = _Race(name, direct, client, proxy, queries)
            race.exact()
            race.join()
            race.approximate(url)
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute(f"DROP DATABASE {name} (FORCE)")


class _Race:
    def __init__(self, name, direct, client, proxy, queries):
        self._name, self._direct, self._client, self._proxy, self._queries = name, direct, client, proxy, queries

    def exact(self):
        for share, at_least in ((1, 20), (0.5, 10), (0.1, 5), (0.01, 1), (0.001, None)):
            self._exact(share, at_least, 4 if share > 0.05 else 40, _described(share))
        self._direct.execute("DROP INDEX items_category_idx")
        self._exact(0.01, 1, 4, f"{_described(0.01)}, with no index for it")
        self._direct.execute("CREATE INDEX ON items (category)")

    def _exact(self, share, at_least, theirs, described):
        """Postgres alone gets `theirs` queries in each round."""
        before = accelerated_count(self._proxy.url)
        assert self._ask(self._client, "items", share, 20, 0) == self._ask(self._direct, "items", share, 20, 0)
        ours, peer, passing = in_turns(
            15,
            partial(self._ask, self._client, "items", share, 40),
            partial(self._ask, self._direct, "items", share, theirs),
            partial(self._ask, self._client, "unattached", share, 0 if at_least else 40),
        )
        served = (accelerated_count(self._proxy.url) - before) / (20 + 15 * 40)
        work = f"{self._name}: exact, {described}; {served:.0%} accelerated"
        if at_least:
            report_speedup(work, ours / 40, "Postgres alone", peer / theirs, at_least)
        else:
            added = (ours - passing) / 40
            peers = f"passing through: {duration(passing / 40)}; Postgres alone: {duration(peer / theirs)}"
            report(work, duration(ours / 40), peers, f"{added * 1000:+.2f} ms", "+0.3 ms", added <= 0.0003)

    def join(self):
        results = {}

        def join(connection, queries, _):
            results[queries] = connection.execute(JOIN, [queries], prepare=False).fetchall()

        ours, peer = in_turns(3, partial(join, self._client, 1000), partial(join, self._direct, 10))
        assert len(results[1000]) == 10_000 and {row for row in results[1000] if row[0] < 10} == set(results[10])
        report_speedup(
            f"{self._name}: lateral join, 1,000 queries", ours, "Postgres alone, 10 of them x 100", 100 * peer, 50
        )

    def approximate(self, url):
        shares, rounds = (1, 0.5, 0.1), range(10)
        truth = {share: [self._ask(self._client, "items", share, 50, turn) for turn in rounds] for share in shares}
        self._direct.execute(
            "SET maintenance_work_mem = '2GB'; CREATE INDEX ON unattached USING hnsw (embedding vector_cosine_ops)"
        )
        self._direct.execute(
            "DROP INDEX unattached_category_idx; SET hnsw.max_scan_tuples = 1000000; SET work_mem = '64MB'"
        )
        self._direct.execute(
            "CREATE EXTENSION pg_prewarm; SELECT pg_prewarm('unattached'), pg_prewarm('unattached_embedding_idx')"
        )
        rig.weproxy("index", "items.embedding", "--database", url, check=True)
        with tempfile.TemporaryDirectory() as rules:
            Path(rules, "items.toml").write_text('[context.items]\ncolumns = ["items.embedding"]\nrecall = 0.95\n')
            rig.weproxy("rules", "apply", rules, "--database", url, check=True)
        rig.wait_until(lambda: self._proxy.events("index ready"), 120)
        for share in shares:
            found = {size: [] for size in (None, 40, 100, 300, 1000)}
            self._direct.execute(
                f"SET enable_seqscan = off; SET hnsw.iterative_scan = {'relaxed_order' if share < 1 else 'off'}"
            )

            def ask(size, turn, share=share, found=found):
                self._direct.execute(f"SET hnsw.ef_search = {size or 1}")
                found[size] += self._ask(
                    self._direct if size else self._client, "unattached" if size else "items", share, 50, turn
                )

            ours, *times = in_turns(len(rounds), *(partial(ask, size) for size in found))
            own, *recalls = (recall(rows, [true for some in truth[share] for true in some]) for rows in found.values())
            assert {len(rows) for rows in found[None]} == {10}
            reached = min(own, max(recalls))
            work = f"{self._name}: recall 0.95, {_described(share)}; found {own:.3f}"
            report_speedup(work, ours / 50, f"HNSW at {reached:.3f}", time_at(reached, recalls, times) / 50, 3)
        self._direct.execute("RESET ALL")

    def _ask(self, connection, table, share, queries, turn):
        """Each query has a vector and a range of categories of its own."""
        sql, kept = SEARCH.format(table=table, filter=FILTER * (share < 1)), round(share * CATEGORIES)
        results = []
        for number in range(turn * 50, turn * 50 + queries):
            low = number * 7 % (CATEGORIES - kept + 1)
            parameters = {"q": self._queries[number], "low": low, "high": low + kept - 1}
            results.append([key for (key,) in connection.execute(sql, parameters)])
        return results


def new_database(cluster, name):
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute(f"CREATE DATABASE {name}")
    with psycopg.connect(cluster.url(name), autocommit=True) as connection:
        connection.execute("CREATE EXTENSION vector")
    return cluster.url(name)


def connect(url):
    register_vector(connection := psycopg.connect(url, autocommit=True))
    return connection


def _fill(connection, table, vectors):
    categories = np.random.default_rng(5).integers(CATEGORIES, size=len(vectors)).tolist()
    connection.execute(TABLE.format(table, vectors.shape[1]))
    copy_rows(connection, table, ((row, categories[row], None, vector) for row, vector in enumerate(vectors)))


def _described(share):
    return "no filter" if share == 1 else f"a filter that keeps {share * 100:g}%"
