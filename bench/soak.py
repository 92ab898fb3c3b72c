"""Ten minutes of mixed work, in which every row is checked and the proxy's memory must stay level."""

import os
import random
import signal
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import psycopg

from bench.measure import report, units_of
from tests.support import rig
from tests.support.helpers import Client, RawClient
from weproxy.protocol import messages

SECONDS = int(os.environ.get("WEPROXY_SOAK_SECONDS", 600))
_CLIENTS, _ASKED, _K = 6, 2000, 5
_TOLERANCE = 1e-5


class Workload:
    """Each public method is one kind of work. numpy is the judge of searches."""

    def __init__(self, proxy, words, vectors):
        self._proxy, self._words, self._units = proxy, words, units_of(vectors)
        self._rows = {word: row for row, word in enumerate(words)}
        self._asked = [word for word in words[5000:] if word.isalpha()][:_ASKED]
        self._best = {}
        for start in range(0, _ASKED, 200):
            some = self._asked[start : start + 200]
            scores = self._vectors(some) @ self._units.T
            self._best |= zip(some, -np.sort(np.partition(-scores, _K)[:, : _K + 1])[:, 1:], strict=True)

    def _vectors(self, words):
        return self._units[[self._rows[word] for word in words]]

    def _check(self, query, rows, best):
        words, scores = zip(*rows, strict=True)
        assert len(set(words)) == len(best), (query, rows)
        for found in (scores, self._vectors(words) @ self._vectors([query])[0]):
            assert np.allclose(found, best, atol=_TOLERANCE, rtol=0), (query, rows)

    def knn(self, client, chance):
        word = chance.choice(self._asked)
        self._check(
            word, client.fast(f"SELECT * FROM knn(%s, {_K})", [word], prepare=chance.random() < 0.5), self._best[word]
        )

    def new_shape(self, client, chance):
        word = chance.choice(self._asked)
        self._check(
            word, client.fast(f"SELECT * FROM knn('{word}', {_K}) AS t{chance.getrandbits(40)}"), self._best[word]
        )

    def pipeline(self, client, chance):
        words = chance.sample(self._asked, 4)
        with client.only_hints(), client.connection.pipeline():
            cursors = [client.execute(f"SELECT * FROM knn(%s, {_K})", [word]) for word in words]
        for word, cursor in zip(words, cursors, strict=True):
            self._check(word, cursor.fetchall(), self._best[word])

    def join(self, client, chance):
        queries, members = chance.sample(self._asked, 20), chance.sample(self._words, 3000)
        rows = client.fast(f"SELECT * FROM knn_join(%s, {_K}, %s)", [queries, members])
        for query, scores in zip(queries, self._vectors(queries) @ self._vectors(members).T, strict=True):
            self._check(query, [row[1:] for row in rows if row[0] == query], -np.sort(-scores)[:_K])

    def write(self, client, chance):
        """To a space of its own, where a new word must be its twin's nearest at once, and gone when deleted."""
        number = chance.getrandbits(60)
        one, twin, vector = f"a{number}", f"b{number}", str([chance.gauss() for _ in range(self._units.shape[1])])
        nearest = "SELECT word FROM knn(%s, 1, context => 'changing')"
        for word in (one, twin):
            client.execute("INSERT INTO weproxy.space_changing VALUES (%s, %s, 0)", [word, vector])
        assert client.fast(nearest, [one]) == [(twin,)]
        client.execute("DELETE FROM weproxy.space_changing WHERE word = %s", [twin])
        assert client.rows(nearest, [one]) != [(twin,)]
        client.execute("DELETE FROM weproxy.space_changing WHERE word = %s", [one])

    def plain(self, client, chance):
        for _ in range(50):
            assert client.value("SELECT %s::bigint", [number := chance.getrandbits(60)]) == number

    def copy(self, client, chance):
        size = chance.randrange(100_000)
        with client.connection.cursor().copy(
            f"COPY (SELECT repeat('x', {size}) FROM generate_series(1, 50)) TO STDOUT"
        ) as copy:
            assert sum(map(len, copy)) == 50 * (size + 1)

    def error(self, client, chance):
        assert client.error("SELECT 1 / 0 FROM knn(%s, 1)", [chance.choice(self._asked)]).sqlstate == "22012"

    def timeout(self, client, chance):
        with suppress(psycopg.errors.QueryCanceled), client.connection.transaction():
            client.execute(f"SET LOCAL statement_timeout = {chance.randrange(5, 60)}")
            client.execute("SELECT * FROM knn_batch(%s, 100)", [self._asked])
            raise AssertionError("the search was not stopped")

    def walk_out(self, client, chance):
        with RawClient(self._proxy.url) as raw:
            raw.send(messages.query(f"SELECT * FROM knn_batch('{{{','.join(self._asked)}}}', 9)".encode()))
            time.sleep(chance.random() / 20)

    def watch(self, client, chance):
        assert ("internal_errors", 0) in [row[:2] for row in client.rows("SHOW weproxy.stats")]
        client.rows("SHOW weproxy.statements")
        self._proxy.process.send_signal(signal.SIGHUP)


_WEIGHTS = {
    Workload.knn: 30, Workload.new_shape: 15, Workload.pipeline: 5, Workload.join: 4, Workload.write: 8,
    Workload.plain: 20, Workload.copy: 3, Workload.error: 4, Workload.timeout: 1, Workload.walk_out: 1,
    Workload.watch: 0.2,
}  # fmt: skip


def run(cluster, proxy, words, vectors):
    with rig.open_folder() as folder:
        path = rig.write_word2vec(folder / "vectors", words[:5000], vectors[:5000], binary=True)
        rig.weproxy("load", path, "--space", "changing", "--database", cluster.url(), check=True)
        (folder / "rules.toml").write_text('[context.changing]\nspace = "changing"\n')
        rig.weproxy("rules", "apply", folder, "--database", cluster.url(), check=True)
    workload, is_over, memory = Workload(proxy, words, vectors), threading.Event(), []

    def work(seed):
        chance, done = random.Random(seed), Counter()
        while not is_over.is_set():
            with Client(proxy.url) as client:
                for kind in chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=chance.randrange(200)):
                    kind(workload, client, chance)
                    done[kind] += 1
        return done

    with ThreadPoolExecutor(_CLIENTS) as pool:
        clients = [pool.submit(work, seed) for seed in range(_CLIENTS)]
        while len(memory) < SECONDS and not wait(clients, 1, FIRST_EXCEPTION).done:
            memory.append(proxy.memory())
        is_over.set()
        done = sum((client.result() for client in clients), Counter())
    assert done.keys() == _WEIGHTS.keys()
    fifths = [statistics.median(part) for part in np.array_split(memory, 5)]
    growth = fifths[-1] / fifths[1]  # the caches fill during the first
    report(
        f"soak, {SECONDS} s, {_CLIENTS} clients",
        f"{done.total():,} tasks, no wrong row",
        "",
        f"MB by fifths: {', '.join(f'{size:.0f}' for size in fifths)}",
        "level within 5%",
        growth <= 1.05,
    )
