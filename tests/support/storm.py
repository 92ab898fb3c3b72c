"""Writers of every kind, and readers that compare accelerated searches with plain ones in the same snapshot."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import cycle, takewhile

import numpy as np
import psycopg

from tests.support import injections, rig
from tests.support.helpers import Client
from tests.support.items import attach, copy_rows, create_items, statistics, text_of
from weproxy.demo.cluster import free_port

SEARCHES = [
    "SELECT id, embedding <=> $1 FROM items ORDER BY 2, id LIMIT 10",
    "SELECT id, embedding <-> $1 FROM items WHERE category < 4 ORDER BY 2, id LIMIT 5 OFFSET 2",
    "SELECT id, 1 - (embedding <=> $1) FROM items WHERE category = 3 AND id % 5 = 0 ORDER BY 2 DESC, id LIMIT 5",
    """SELECT i.id, embedding <#> $1 FROM items i JOIN categories c ON c.id = category WHERE is_open
       ORDER BY 2, i.id LIMIT 5""",
    "SELECT id, embedding <=> $1 FROM items WHERE embedding <=> $1 < 0.35 ORDER BY 2, id",
    "SELECT id, embedding <=> $1 FROM items WHERE category = 3 ORDER BY 2, id LIMIT 5",
    "SELECT number, v <=> $1 FROM shown WHERE label > 6 ORDER BY 2, number LIMIT 5",
    """SELECT id, embedding <=> (SELECT coalesce((SELECT embedding FROM items WHERE id = 7), $1))
       FROM items WHERE id <> 7 ORDER BY 2, id LIMIT 5""",
    "SELECT * FROM nearest($1, 3)",
]
IN_A_FUNCTION, UNDER_A_POLICY = len(SEARCHES) - 1, (0, 1, 4)
DEFINITIONS = {  # each takes a number, and is replaced while searches run
    "view": """CREATE OR REPLACE VIEW shown AS SELECT id AS number, (category + {0}) % 10 AS label, embedding AS v
               FROM items WHERE id % 7 <> {0}""",
    "view of columns": """CREATE OR REPLACE VIEW shown AS SELECT id AS number, category AS label, embedding AS v
                          FROM items WHERE id <> {0}""",
    "function": """CREATE OR REPLACE FUNCTION nearest(q vector, k int) RETURNS TABLE (n bigint, d float8) LANGUAGE sql
                   STABLE AS 'SELECT id, embedding <=> q FROM items WHERE category <= {0} ORDER BY 2, id LIMIT k'""",
    "policy": """DROP POLICY IF EXISTS some_rows ON items; CREATE POLICY some_rows ON items
                 USING (category IN (SELECT id FROM categories WHERE is_open) OR id % 3 = {0} % 3)""",
}
# A STABLE function shares the snapshot of the statement. The comment hides its search from the proxy.
PLAIN = """CREATE FUNCTION plain_{}(vector) RETURNS text STABLE LANGUAGE sql
           AS $$ SELECT ARRAY(SELECT s FROM ({}) s)::text $$"""
BOTH = "SELECT ARRAY(SELECT s FROM ({}) s)::text, plain_{}($1)"
HOT_ROWS = 60  # queries and writes gather around so many vectors, so that the writes matter
QUERIES = 3000
PAUSE, REDEFINING = 0.01, 1.0  # seconds
STEPS = (20, 20, 20, 3000)  # of one connection


def prepare(url, words, vectors):
    create_items(url, words, vectors)
    with Client(url) as connection:
        connection.execute("CREATE TABLE original AS TABLE items")
        connection.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY; GRANT SELECT ON items, categories TO PUBLIC")
        for definition in DEFINITIONS.values():
            connection.execute(definition.format(1))
        for number, search in enumerate(SEARCHES):
            connection.execute(PLAIN.format(number, search.replace("ORDER BY", "ORDER/**/BY")))
    attach(url)


class Storm:
    def __init__(self, vectors, cache):
        self.counts, self.differences = Counter(), []
        self._vectors, self._cache = vectors, cache
        self._stop, self._jobs = threading.Event(), []
        self._function = threading.Lock()  # Postgres lets a function change in the middle of a statement
        chance = random.Random(0)
        self._queries = [text_of(self._near(chance)) for _ in range(QUERIES)]

    def run(self, url, superuser, comparisons, restarts, rare_writes):
        """The proxy is killed `restarts` times, and each of the rare writes is made about `rare_writes` times.

        `superuser` is needed to write as logical replication does.
        """
        proxied = psycopg.conninfo.make_conninfo(url, port=(port := free_port()))
        rarely = partial(self._write_rarely, superuser, comparisons / rare_writes)
        with Client(superuser) as admin, suppress(psycopg.errors.DuplicateObject):
            admin.execute("CREATE ROLE visitor LOGIN PASSWORD 'visitor'")
        visiting = psycopg.conninfo.make_conninfo(proxied, user="visitor", password="visitor")
        under_a_policy = partial(self._repeat, self._read_under_a_policy, visiting, 9)
        with self.raging([proxied] * 2, [url, proxied], rarely, partial(self._redefine, url), under_a_policy):
            for _ in range(restarts + 1):
                with self.proxy(url, port, inject=[injections.keep_sets_again_soon]) as proxy:
                    self.await_more("compared", comparisons / (restarts + 1))
                    self._await_accelerated(proxy, 0.6 * comparisons / (restarts + 1))
                    rig.wait_until(partial(self._serves_kept_rows, proxy), 120)
                    self.count_accelerated(proxy)
                    for process in (proxy.process.pid, *proxy.workers):
                        os.kill(process, signal.SIGKILL)

    @contextmanager
    def raging(self, readers, writers, *others):
        """A thread for each URL, and for each of the other jobs."""
        steps = [*((self._read, url) for url in readers), *((self._write, url) for url in writers)]
        with ThreadPoolExecutor(len(steps) + len(others)) as pool:
            self._jobs = [pool.submit(self._repeat, *step, seed) for seed, step in enumerate(steps)]
            self._jobs += map(pool.submit, others)
            try:
                yield
            finally:
                self._stop.set()
            for job in self._jobs:
                job.result()

    @contextmanager
    def proxy(self, url, port, **settings):
        with rig.proxy(url, self._cache, "--listen", f"127.0.0.1:{port}", always_accelerate=True, **settings) as proxy:
            yield proxy
            proxy.assert_no_traceback()

    def await_more(self, what, count):
        goal = self.counts[what] + count
        while self.counts[what] < goal:
            assert not any(job.done() and (job.result() or True) for job in self._jobs)
            time.sleep(0.02)

    def _await_accelerated(self, proxy, count):
        """Searches do not wait for a mirror, so on a busy machine many go to Postgres, also from a cached plan."""

        def has_enough():
            self.await_more("compared", 20)
            counters = statistics(proxy.url)
            return min(counters["accelerated_statements"], counters["cached_statements"]) > count

        rig.wait_until(has_enough, 120)

    def _serves_kept_rows(self, proxy):
        """Only each statement's last plan shows, and the writers often void the kept sets."""
        with Client(proxy.url) as client:
            return any("rows kept" in row[9] for row in client.rows("SHOW weproxy.statements"))

    def count_accelerated(self, proxy):
        counters = statistics(proxy.url)
        self.counts.update({name: int(counters[f"{name}_statements"]) for name in ("accelerated", "cached", "retried")})

    def _repeat(self, step, url, seed):
        """Short connections let all workers have their turn. On long ones, Postgres keeps the stand-ins' plans."""
        chance = random.Random(seed)
        while not self._stop.is_set():
            with suppress(psycopg.OperationalError), Client(url) as client:  # servers die, and writers deadlock
                try:
                    for _ in takewhile(lambda _: not self._stop.is_set(), range(chance.choice(STEPS))):
                        step(client, chance)
                finally:
                    self.counts["unhinted"] += client.unhinted
            time.sleep(0.05)

    def _read(self, client, chance):
        match chance.choice(["alone"] * 6 + ["function", "own writes", "old snapshot", "pipeline"]):
            case "alone":
                self._compare(client, chance)
            case "function":
                with self._function:
                    self._finish(*self._start(client, chance, [IN_A_FUNCTION]))
            case "own writes":
                with client.connection.transaction(force_rollback=True):
                    self._change(client, chance)
                    self._compare(client, chance)
            case "old snapshot":
                with client.connection.transaction():
                    client.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
                    for _ in range(chance.choice([1, 3, 20])):
                        self._compare(client, chance)
            case "pipeline":
                with client.connection.pipeline():
                    started = [self._start(client, chance) for _ in range(5)]
                for comparison in started:
                    self._finish(*comparison)

    def _read_under_a_policy(self, client, chance):
        self._finish(*self._start(client, chance, UNDER_A_POLICY))
        self.counts["under a policy"] += 1
        time.sleep(PAUSE)

    def _redefine(self, url):
        chance = random.Random(5)
        with Client(url) as owner:
            owner.execute("SET lock_timeout = '200ms'")
            for kind, sql in takewhile(lambda _: not self._stop.wait(REDEFINING), cycle(DEFINITIONS.items())):
                with suppress(psycopg.OperationalError), self._function if kind == "function" else nullcontext():
                    owner.execute(sql.format(chance.randrange(1, 6)))
                    self.counts[kind] += 1

    def _compare(self, client, chance):
        self._finish(*self._start(client, chance))

    def _start(self, client, chance, among=range(IN_A_FUNCTION)):
        number, form = chance.choice(among), chance.choice(["prepared"] * 4 + ["unnamed", "literal"])
        sql = BOTH.format(SEARCHES[number], number).replace("%", "%%").replace("$1", "%(q)s")
        parameters = {"q": chance.choice(self._queries)}
        if form == "literal":
            return SEARCHES[number], client.execute(client.literal(sql, parameters), prepare=False)
        return SEARCHES[number], client.execute(sql, parameters, prepare=form == "prepared")

    def _finish(self, search, cursor):
        ((ours, theirs),) = cursor.fetchall()
        self.counts["compared"] += 1
        if ours != theirs:
            self.differences.append((search, ours, theirs))

    def _write(self, client, chance):
        with client.connection.transaction(force_rollback=chance.random() < 0.2):
            self._change(client, chance)
            if chance.random() < 0.2:
                with client.connection.transaction(force_rollback=chance.random() < 0.5):
                    self._change(client, chance)
            time.sleep(1.5 if chance.random() < 0.003 else 0)
        self.counts["written"] += 1
        time.sleep(PAUSE)

    def _change(self, client, chance):
        values = {
            "id": chance.randrange(HOT_ROWS) if chance.random() < 0.5 else -chance.randrange(1, 300),
            "new": -chance.randrange(1, 300),
            "category": chance.randrange(10),
            "v": chance.choices([text_of(self._near(chance)), None, text_of(0 * self._vectors[0])], [60, 1, 1])[0],
        }
        kind, sql = chance.choice([*WRITES.items()])
        client.execute("SET LOCAL lock_timeout = '200ms'")
        with suppress(psycopg.errors.UniqueViolation), client.connection.transaction():
            if kind == "copy":
                client.execute("DELETE FROM items WHERE id BETWEEN %(new)s - 5 AND %(new)s", values)
                copy_rows(
                    client.connection, "items", [(values["new"] - n, n, {}, self._near(chance)) for n in range(5)]
                )
            else:
                client.execute(sql, values)
            self.counts[kind] += 1

    def _write_rarely(self, superuser, interval):
        """These cost the proxy its mirror for a moment."""
        chance, done = random.Random(4), 0
        with Client(superuser) as admin:
            while not self._stop.wait(0.02):
                if self.counts["compared"] > (done + 0.5) * interval / len(RARE_WRITES):
                    kind, sql = [*RARE_WRITES.items()][done % len(RARE_WRITES)]
                    with suppress(psycopg.errors.DeadlockDetected):
                        admin.execute(
                            admin.literal(sql, {"id": chance.randrange(HOT_ROWS), "v": text_of(self._near(chance))})
                        )
                        self.counts[kind], done = self.counts[kind] + 1, done + 1

    def _near(self, chance):
        one, other = self._vectors[chance.randrange(HOT_ROWS)], self._vectors[chance.randrange(len(self._vectors))]
        return one + np.float32(0.3) * other


WRITES = {
    "insert": "INSERT INTO items VALUES (%(new)s, %(category)s, '{}', %(v)s)",
    "upsert": """INSERT INTO items VALUES (%(id)s, %(category)s, '{}', %(v)s)
                 ON CONFLICT (id) DO UPDATE SET embedding = excluded.embedding""",
    "merge": """MERGE INTO items USING (SELECT %(id)s AS id) given ON items.id = given.id
                WHEN MATCHED THEN DELETE WHEN NOT MATCHED THEN INSERT VALUES (given.id, 3, '{}', %(v)s::vector)""",
    "vector": "UPDATE items SET embedding = %(v)s WHERE id = %(id)s",
    "filter": "UPDATE items SET category = %(category)s WHERE id = %(id)s",
    "key": "UPDATE items SET id = %(new)s WHERE id = %(id)s",
    "delete": "DELETE FROM items WHERE id = %(id)s",
    "joined table": "UPDATE categories SET is_open = NOT is_open WHERE id = %(category)s",
    "copy": "",
}
RARE_WRITES = {
    "replica": "SET LOCAL session_replication_role = replica; UPDATE items SET embedding = %(v)s WHERE id = %(id)s",
    "truncate": "TRUNCATE items; INSERT INTO items SELECT * FROM original WHERE id <> %(id)s",
    "triggers off": """
        DO $$ DECLARE name text := (SELECT weproxy.logger(s.name) || '_row' FROM weproxy.spaces s); BEGIN
          EXECUTE 'ALTER TABLE items DISABLE TRIGGER ' || name;
          UPDATE items SET embedding = %(v)s WHERE id = %(id)s;
          EXECUTE 'ALTER TABLE items ENABLE ALWAYS TRIGGER ' || name;
        END $$""",
    "rewrite": f"""DROP VIEW shown;
        ALTER TABLE items ALTER embedding TYPE vector USING CASE id WHEN %(id)s THEN %(v)s ELSE embedding END;
        DO $$ BEGIN EXECUTE 'SET LOCAL ROLE ' || (SELECT relowner::regrole FROM pg_class
                                                  WHERE oid = 'items'::regclass); END $$;
        {DEFINITIONS["view of columns"].format(0)}""",
    "trim": "SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces",
}
