"""A top-10 search from a client, beside pgvector's HNSW, while another session commits 200 times a second."""

import multiprocessing
import statistics
import subprocess
import tempfile
import time
from bisect import bisect_left
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import psycopg

from bench import drivers
from bench.attached import TABLE, new_database
from bench.measure import duration, recall, report, report_speedup, units_of
from tests.support import rig
from tests.support.items import attach, copy_rows
from tests.support.items import statistics as proxy_statistics
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.demo import downloads
from weproxy.postgres.upstream import connect

QUERIES, ROUNDS = 2000, 20  # the queries are held out of the tables
CLIENTS, SECONDS = 8, 2
RULE_RECALLS = [round(0.85 + 0.005 * step, 3) for step in range(30)]
SEARCH_LISTS = sorted({round(20 * 1.06**step) for step in range(58)})
KNN = "SELECT word FROM knn(%s, 10{})"
BY_WORD = """SELECT word FROM {0} WHERE word <> %(word)s
             ORDER BY embedding <=> (SELECT embedding FROM {0} WHERE word = %(word)s) LIMIT 10"""
BY_ROW = BY_WORD.replace("word", "id")


def on_sentences(race):
    for wanted, at_least in ((0.99, 2.5), (0.98, 1.8)):
        race.tune(wanted)
        race.one_client("prepared", drivers.prepared, at_least)
    for name, driver in drivers.OTHERS.items():
        race.one_client(name, driver, 1.5)
    race.like_a_row()
    race.many_clients(2)
    race.left_to_hnsw()
    race.ask_for(0.98)
    race.one_client("prepared", drivers.prepared, None)
    race.ask_for(1)
    race.one_client("prepared", drivers.prepared, None)
    race.many_clients(0.75)


def on_wide_vectors(race):
    race.tune(0.98)
    race.one_client("prepared", drivers.prepared, 1.5)


def on_words(race):
    race.tune(0.95)
    race.one_client("pgvector's query", drivers.prepared, 10)
    race.knn(8)
    race.ask_for(1)
    race.exact(30)


def widened(vectors, width=1536):
    """Synthetic: the vectors rotated at random into more dimensions, with noise of a fifth of their length."""
    random = np.random.default_rng(6)
    rotation = np.linalg.qr(random.normal(size=(width, vectors.shape[1])))[0].T.astype(np.float32)
    noise = random.standard_normal((len(vectors), width), np.float32) * np.float32(0.2 / width**0.5)
    return units_of(vectors @ rotation + noise)


def run(cluster, name, vectors, folder, trials, words=None):
    url = new_database(cluster, f"searches_{name}")
    prepare(url, vectors, words)
    with racing(cluster.programs, url, name, vectors, folder, words) as race:
        trials(race)


def split(vectors):
    """The rows of the queries, and those of the tables."""
    order = np.random.default_rng(4).permutation(len(vectors))
    return order[:QUERIES], np.sort(order[QUERIES:])


def prepare(url, vectors, words=None):
    """`items` is attached and has our index. `graph` has the same rows, and HNSW."""
    with psycopg.connect(url, autocommit=True) as direct:
        direct.execute(
            "CREATE EXTENSION pg_prewarm; CREATE TABLE events (at timestamptz); SET maintenance_work_mem = '2GB'"
        )
        for table in ("items", "graph"):
            direct.execute(TABLE.format(table, vectors.shape[1]))
            copy_rows(direct, table, ((row, 0, None, vectors[row]) for row in split(vectors)[1].tolist()))
        if words:
            direct.execute("ALTER TABLE graph ADD word text")
            named = "unnest(%s::text[]) WITH ORDINALITY named (word, number)"
            direct.execute(f"UPDATE graph SET word = named.word FROM {named} WHERE id = number - 1", [words])
            direct.execute("VACUUM FULL graph")
            direct.execute("CREATE UNIQUE INDEX ON graph (word)")
            rig.weproxy("load", downloads.word_vectors(), "--space", "english", "--database", url, check=True)
            rig.weproxy("index", "english", "--database", url, check=True)
        direct.execute("CREATE INDEX ON graph USING hnsw (embedding vector_cosine_ops)")
        direct.execute("VACUUM ANALYZE")
    attach(url)
    rig.weproxy("index", "items.embedding", "--database", url, check=True)


@contextmanager
def racing(programs, url, name, vectors, folder, words=None):
    with psycopg.connect(url, autocommit=True) as direct, tempfile.NamedTemporaryFile("w") as script:
        direct.execute(
            "CHECKPOINT; SELECT pg_prewarm(oid) FROM pg_class WHERE relkind IN ('r', 'i', 't') AND oid > 16384"
        )
        print("INSERT INTO events VALUES (now())", file=script, flush=True)
        writer = [programs / "pgbench", "--no-vacuum", "-Mprepared", "-R200", "-T7200", "-f", script.name, url]
        with rig.proxy(url, folder) as proxy, subprocess.Popen(writer, stdout=subprocess.DEVNULL) as writing:
            try:
                yield Race(name, url, proxy.url, vectors, words)
            finally:
                writing.kill()


class Race:
    def __init__(self, name, direct, proxied, vectors, words):
        self._name, self._direct, self._proxied, self._words = name, direct, proxied, words
        self._asked, rows = split(vectors)
        self._queries, self._units, self._rows = vectors[self._asked], units_of(vectors), rows
        self._truth = self._nearest(self._asked, rows)
        self._label = ""

    def tune(self, wanted):
        """Each side gets its cheapest setting that reaches the recall, so that neither finds more than it must."""

        def reaches(url, table, configure, setting):
            configure(setting)
            with drivers.prepared(url, table) as search:
                return recall(search(self._queries)[1], self._truth) >= wanted

        self._set_search_list(
            _least(SEARCH_LISTS, lambda size: reaches(self._direct, "graph", self._set_search_list, size))
        )
        self._set_rule(_least(RULE_RECALLS, lambda rule: reaches(self._proxied, "items", self._set_rule, rule)))
        self._label = f"recall {wanted}"

    def ask_for(self, rule):
        """HNSW stays as it was tuned."""
        self._set_rule(rule)
        self._label = "exact" if rule == 1 else f"a rule with recall = {rule}"

    def one_client(self, how, driver, at_least):
        with driver(self._proxied, "items") as ours, driver(self._direct, "graph") as peer, self._all_cached():
            self._report(f"{self._label}, {how}", *self._in_turns(self._queries, ours, peer), at_least)

    def like_a_row(self):
        """The vector comes from a subquery."""
        rows = np.random.default_rng(2).choice(self._rows, QUERIES, replace=False)
        truth = [some[1:] for some in self._nearest(rows, self._rows, 11)]

        def search(connection, table):
            return partial(drivers.timed, lambda row: _column(connection, BY_ROW.format(table), {"id": int(row)}))

        with (
            psycopg.connect(self._proxied, autocommit=True) as client,
            psycopg.connect(self._direct, autocommit=True) as direct,
            self._all_cached(),
        ):
            found = self._in_turns(rows, search(client, "items"), search(direct, "graph"), truths=[truth, truth])
        self._report(f"{self._label}, the neighbours of a stored row", *found, None)

    def many_clients(self, at_least):
        rates = [
            [self._rate(url, table) for url, table in ((self._proxied, "items"), (self._direct, "graph"))]
            for _ in range(5)
        ]
        ours, peer = map(statistics.median, zip(*rates, strict=True))
        work, ratio = f"{self._name}: {self._label}, {CLIENTS} clients", ours / peer
        report(work, f"{ours:,.0f}/s", f"HNSW: {peer:,.0f}/s", f"{ratio:.2f}x", f"{at_least}x", ratio >= at_least)

    def left_to_hnsw(self):
        """The bare relay is a proxy that mirrors another database."""
        attach(self._direct, "graph.embedding")
        with tempfile.TemporaryDirectory() as folder, connect(self._direct) as connection:
            Path(folder, "graph.toml").write_text('[context.graph]\ncolumns = ["graph.embedding"]\nplan = "postgres"\n')
            apply_rules(connection, read_rules(Path(folder)))
        try:
            with ExitStack() as stack:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                other = stack.enter_context(
                    rig.proxy(psycopg.conninfo.make_conninfo(self._direct, dbname="postgres"), folder)
                )
                relayed = psycopg.conninfo.make_conninfo(self._direct, port=other.port)
                with psycopg.connect(self._proxied, autocommit=True) as client:
                    explain = "EXPLAIN " + drivers.SEARCH.format("graph", f"'{self._queries[0].tolist()}'")
                    rig.wait_until(lambda: "has plan" in str(client.execute(explain).fetchall()), 120)
                searches = [stack.enter_context(drivers.prepared(url, "graph")) for url in (self._proxied, relayed)]
                (ours, _), (bare, _) = self._in_turns(self._queries, *searches)
        finally:
            rig.weproxy("detach", "graph.embedding", "--database", self._direct, check=True)
        added = f"{(ours - bare) * 1000:+.3f} ms"
        work = f"{self._name}: left to HNSW"
        report(work, duration(ours), f"only relayed: {duration(bare)}", added, "+0.15 ms", ours - bare <= 0.00015)

    def knn(self, at_least):
        """The space has the held-out words too, so each side is judged by its own table."""
        rows = np.random.default_rng(2).choice(self._rows, QUERIES, replace=False)
        words = np.array(self._words, object)
        truths = [
            [words[some[1:]] for some in self._nearest(rows, table, 11)]
            for table in (np.arange(len(words)), self._rows)
        ]
        with (
            psycopg.connect(self._proxied, autocommit=True) as client,
            psycopg.connect(self._direct, autocommit=True) as direct,
        ):

            def ours(asked, rule):
                return drivers.timed(lambda word: _column(client, KNN.format(f", recall => {rule}"), [word]), asked)

            def peer(asked, size):
                direct.execute(f"SET hnsw.ef_search = {size}")
                return drivers.timed(lambda word: _column(direct, BY_WORD.format("graph"), {"word": word}), asked)

            def reaching(search, settings, truth):
                least = _least(settings, lambda setting: recall(search(words[rows], setting)[1], truth) >= 0.95)
                return lambda asked: search(asked, least)

            searches = reaching(ours, RULE_RECALLS, truths[0]), reaching(peer, SEARCH_LISTS, truths[1])
            with self._all_cached():
                self._report(
                    f"{self._label}, `knn(word, 10)`", *self._in_turns(words[rows], *searches, truths=truths), at_least
                )

    def exact(self, at_least):
        """Postgres scans with its parallel workers."""
        words = np.array(self._words, object)[self._asked]
        with ExitStack() as stack:
            client, direct = (
                stack.enter_context(psycopg.connect(url, autocommit=True)) for url in (self._proxied, self._direct)
            )
            by_query = [stack.enter_context(drivers.prepared(url, "items")) for url in (self._proxied, self._direct)]
            by_word = [
                lambda asked: drivers.timed(lambda word: _column(client, KNN.format(""), [word]), asked),
                lambda asked: drivers.timed(
                    lambda word: _column(direct, BY_WORD.format("weproxy.space_english"), {"word": word}), asked
                ),
            ]
            for how, asked, (ours, scan) in (
                ("pgvector's query", self._queries, by_query),
                ("`knn(word, 10)`", words, by_word),
            ):
                assert [*map(set, ours(asked[:10])[1])] == [*map(set, scan(asked[:10])[1])]
                with self._all_cached():
                    rounds = [(ours(some)[0], scan(some[:4])[0]) for some in np.split(asked, ROUNDS)]
                ours, peer = map(statistics.median, zip(*rounds, strict=True))
                report_speedup(f"{self._name}: exact, {how}", ours, "Postgres's scan", peer, at_least)

    def _in_turns(self, queries, *searches, truths=None):
        """Each one's median time, and its recall."""
        for search in searches:
            search(queries[:50])
        results = zip(*([search(some) for search in searches] for some in np.split(queries, ROUNDS)), strict=True)
        return [
            (
                statistics.median(seconds for seconds, _ in rounds),
                recall([keys for _, found in rounds for keys in found], truth),
            )
            for rounds, truth in zip(results, truths or [self._truth] * len(searches), strict=True)
        ]

    def _report(self, work, ours, peer, at_least):
        report_speedup(f"{self._name}: {work}; found {ours[1]:.3f}", ours[0], f"HNSW, {peer[1]:.3f}", peer[0], at_least)

    @contextmanager
    def _all_cached(self):
        """All that is timed must be accelerated, and all but its first executions from the plan cache."""
        before = proxy_statistics(self._proxied)
        yield
        grown = {name: count - before[name] for name, count in proxy_statistics(self._proxied).items()}
        assert grown["accelerated_statements"] == grown["statements"] <= 102 * grown["cached_statements"] / 100, grown

    def _rate(self, url, table):
        def ask(number):
            with drivers.prepared(url, table) as search:
                search(self._queries[:10])
                start.wait()
                end, count = time.monotonic() + SECONDS, 0
                while time.monotonic() < end:
                    count += len(search(self._queries[(number * 250 + count) % QUERIES :][:10])[1])
            counts.put(count)

        fork = multiprocessing.get_context("fork")
        start, counts = fork.Barrier(CLIENTS), fork.Queue()
        clients = [fork.Process(target=ask, args=[number]) for number in range(CLIENTS)]
        for client in clients:
            client.start()
        total = sum(counts.get(timeout=120) for _ in clients)
        for client in clients:
            client.join()
        return total / SECONDS

    def _nearest(self, asked, rows, k=10):
        table = self._units[rows]
        scores = (self._units[some] @ table.T for some in np.array_split(asked, 20))
        best = ((row, np.argpartition(-row, k)[:k]) for some in scores for row in some)
        return [rows[top[np.argsort(-row[top])]] for row, top in best]

    def _set_rule(self, rule):
        set_rule(self._direct, rule)

    def _set_search_list(self, size):
        with psycopg.connect(self._direct, autocommit=True) as direct:
            direct.execute(f"ALTER DATABASE {direct.info.dbname} SET hnsw.ef_search = {size}")


def set_rule(url, recall):
    """For `items.embedding`. None removes it."""
    with tempfile.TemporaryDirectory() as folder, connect(url) as connection:
        rule = f'[context.items]\ncolumns = ["items.embedding"]\nrecall = {recall}\n'
        Path(folder, "items.toml").write_text(rule if recall else "")
        apply_rules(connection, read_rules(Path(folder)), prune=True)


def _least(settings, is_enough):
    return settings[min(bisect_left(settings, True, key=is_enough), len(settings) - 1)]


def _column(connection, sql, parameters):
    return [value for (value,) in connection.execute(sql, parameters, prepare=True)]
