"""Filtered searches from a client, beside the fastest way in which Postgres reaches recall 0.98."""

import statistics
import time
from contextlib import ExitStack

import numpy as np
import psycopg

from bench import drivers
from bench.attached import connect, new_database
from bench.measure import duration, recall, report, report_speedup, units_of
from bench.searches import set_rule
from tests.support import rig
from tests.support.items import attach, copy_rows, reasons
from tests.support.items import statistics as proxy_statistics

QUERIES, ROUNDS, WANTED = 400, 10, 0.98
SEARCH = "SELECT id FROM {items} ORDER BY embedding <=> %(q)b LIMIT 10"
GROUPS = {"half": range(50), "tenth": range(50, 60), "hundredth": [60]}  # of the 100 categories
SCHEMA = """
    CREATE TABLE groups (category int PRIMARY KEY, name text);
    CREATE FUNCTION nearest(q vector, wanted text) RETURNS TABLE (key bigint) LANGUAGE plpgsql AS $$ BEGIN
      RETURN QUERY SELECT id FROM items WHERE meta->>'group' = wanted ORDER BY embedding <=> q LIMIT 10; END $$;
    CREATE VIEW listed AS SELECT id, meta, embedding FROM items;
    CREATE INDEX ON items (tenant); CREATE INDEX ON items (category); CREATE INDEX ON items ((meta->>'group'));
    CREATE INDEX ON items USING hnsw (embedding vector_cosine_ops);
    CREATE ROLE visitor_{name}; GRANT SELECT ON items TO visitor_{name}; ALTER TABLE items ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON items USING (tenant = (SELECT current_setting('app.tenant')::int))
"""
# Postgres's ways. For HNSW, each with the least search list that is enough.
EXACT = "SET enable_indexscan = off"
SCANS = ("off", "relaxed_order")
SEARCH_LISTS = (10, 20, 40, 60, 80, 120, 160, 240, 400, 600, 1000)


def run(cluster, name, vectors, folder):
    prepare(url := new_database(cluster, f"filters_{name}"), name, vectors)
    measure(url, name, vectors, folder)


def prepare(url, name, vectors):
    groups = {category: group for group, categories in GROUPS.items() for category in categories}
    with connect(url) as direct:
        direct.execute(f"""CREATE TABLE items (id bigint PRIMARY KEY, category int, meta jsonb,
                             embedding vector({vectors.shape[1]}), tenant int GENERATED ALWAYS AS (
                               CASE WHEN category < 60 THEN category / 50 ELSE category - 58 END) STORED)""")
        rows = enumerate(_categories(vectors).tolist(), QUERIES)
        copy_rows(direct, "items", ((row, c, {"group": groups.get(c, str(c))}, vectors[row]) for row, c in rows))
        direct.execute("SET maintenance_work_mem = '2GB'; CREATE EXTENSION pg_prewarm")
        direct.execute(SCHEMA.format(name=name))
        direct.cursor().executemany("INSERT INTO groups VALUES (%s, %s)", [(c, groups.get(c, "")) for c in range(100)])
        direct.execute("VACUUM ANALYZE")
    attach(url)


def measure(url, name, vectors, folder):
    with ExitStack() as stack:
        proxy = stack.enter_context(rig.proxy(url, folder))
        race = _Race(name, url, proxy, vectors)
        with connect(url) as direct:
            direct.execute("SELECT pg_prewarm(oid) FROM pg_class WHERE relkind IN ('r', 'i', 't') AND oid > 16384")
        set_rule(url, 1.0)
        for tenant, (group, at_least) in enumerate(zip(GROUPS, (1.8, 4, 2), strict=True)):
            kept = f"keeps {len(GROUPS[group])}%"
            race.against_postgres(f"an integer {kept}", "items WHERE tenant = %(v)s", [tenant], group, at_least)
            race.against_postgres(
                f"a JSON field {kept}", "items WHERE meta->>'group' = %(v)s", [group], group, at_least
            )
        set_rule(url, None)
        race.against_postgres("an integer keeps 50%, with no rule", "items WHERE tenant = %(v)s", [0], "half", None)
        join = "items JOIN groups USING (category) WHERE name = %(v)s"
        unseen = "items WHERE category BETWEEN 50 AND 59 OR category = %(v)s"
        visiting = f"SET ROLE visitor_{name}; SET app.tenant = 1"
        # With no rule, the rows must be exact wherever Postgres would not take the index by itself.
        for rule, kept in ((WANTED, f"keeps 10%, with recall = {WANTED}"), (None, "keeps 10%, with no rule")):
            set_rule(url, rule)
            race.against_postgres(f"a join {kept}", join, ["tenth"], "tenth", 1.5)
            race.against_postgres(f"a new value {kept}", unseen, range(100, 10**6), "tenth", 1.5)
            race.against_postgres(f"a policy {kept}", "items", [0], "tenth", 1.5, visiting)
        race.indirectly("in a view", SEARCH.format(items="listed WHERE meta->>'group' = %(v)s"))
        race.indirectly("in a function", "SELECT * FROM nearest(%(q)b, %(v)s)")


def _categories(vectors):
    return np.random.default_rng(5).integers(100, size=len(vectors) - QUERIES)


class _Race:
    def __init__(self, name, url, proxy, vectors):
        self._name, self._url, self._proxy = name, url, proxy
        self._queries, self._rows, self._categories = (
            vectors[:QUERIES],
            units_of(vectors[QUERIES:]),
            _categories(vectors),
        )

    def against_postgres(self, work, items, values, group, at_least, setting="SELECT"):
        rows = np.flatnonzero(np.isin(self._categories, GROUPS[group]))
        truth = rows[np.argsort(-(self._queries @ self._rows[rows].T), axis=1)[:, :10]] + QUERIES
        sql = SEARCH.format(items=items)
        with ExitStack() as stack:
            ways = {"exact": self._searcher(stack, self._url, sql, values, f"{setting}; {EXACT}")}
            for scan in SCANS:
                for size in SEARCH_LISTS:
                    tuning = f"SET hnsw.iterative_scan = {scan}; SET hnsw.ef_search = {size}; SET enable_sort = off"
                    search = self._searcher(stack, self._url, sql, values, f"{setting}; {tuning}")
                    if recall(search(self._queries[:100])[1], truth[:100]) >= WANTED:
                        ways[f"HNSW{', iterative' * (scan != 'off')}, list {size}"] = search
                        break
            way = min(ways, key=lambda way: ways[way](self._queries[:20])[0])
            ours = self._settled(self._searcher(stack, self._proxy.url, sql, values, setting))
            (seconds, found), (peer, _) = self._in_turns(ours, ways[way])
        report_speedup(f"{self._name}: {work}; found {recall(found, truth):.3f}", seconds, way, peer, at_least)

    def indirectly(self, work, sql):
        with ExitStack() as stack:
            texts = sql, SEARCH.format(items="items WHERE meta->>'group' = %(v)s")
            searches = [self._settled(self._searcher(stack, self._proxy.url, text, ["tenth"])) for text in texts]
            (inside, found), (direct, expected) = self._in_turns(*searches)
        assert found == expected
        ratio = inside / direct
        report(
            f"{self._name}: {work}",
            duration(inside),
            f"sent directly: {duration(direct)}",
            f"{ratio:.2f}x",
            "1.2x",
            ratio <= 1.2,
        )

    def _searcher(self, stack, url, sql, values, setting="SELECT"):
        connection = stack.enter_context(connect(url))
        connection.execute(setting)
        counter, cursor = iter(range(10**9)), psycopg.Cursor(connection)

        def search(query):
            given = {"q": query, "v": values[next(counter) % len(values)]}
            return [key for (key,) in cursor.execute(sql, given, prepare=True)]

        return lambda queries: drivers.timed(search, queries)

    def _settled(self, search):
        """Until the proxy has kept the rows, and built any index that it wants."""
        for _ in range(3):
            search(self._queries[:50])
            time.sleep(1.5)  # for a poll
            rig.wait_until(lambda: len(self._proxy.events("index ready")) >= len(self._proxy.events("indexing")), 600)
        search(self._queries[:50])
        return search

    def _in_turns(self, *searches):
        """Each one's median time, and the keys that it found. The first must have been accelerated."""
        before = proxy_statistics(self._proxy.url)
        rounds = [[search(some) for search in searches] for some in np.split(self._queries, ROUNDS)]
        grown = {name: count - before[name] for name, count in proxy_statistics(self._proxy.url).items()}
        assert 100 * grown["accelerated_statements"] >= 90 * grown["statements"] > 0, reasons(self._proxy.url)
        return [
            (statistics.median(seconds for seconds, _ in own), [keys for _, found in own for keys in found])
            for own in zip(*rounds, strict=True)
        ]
