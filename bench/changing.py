"""Searches beside writes to their table, and a mirror that catches up with a quarter of a million rows."""

import itertools
import multiprocessing
import statistics
import time
from contextlib import contextmanager

import numpy as np

from bench import drivers
from bench.attached import TABLE, connect, new_database
from bench.measure import duration, recall, report, seconds, units_of
from bench.scale import synthetic
from bench.searches import set_rule, split
from tests.support import rig
from tests.support.items import attach, copy_rows
from tests.support.items import statistics as proxy_statistics

CLIENTS, SECONDS, ROUNDS = 12, 5, 3
SEARCH = "SELECT id FROM items {} ORDER BY embedding <=> %b LIMIT 10"
FILTER = "WHERE category = 3"
MILLION, NARROW, WORKERS = 1_000_000, 128, 2

_fork = multiprocessing.get_context("fork")


def count_views(connection, table, vectors, random):
    first = int(random.integers(90_000))
    connection.execute(f"UPDATE {table} SET views = views + 1 WHERE id BETWEEN %s AND %s", [first, first + 1999])


def write_a_vector(connection, table, vectors, random):
    row, (vector,) = int(random.integers(100_000)), _like(vectors, 1, random)
    connection.execute(f"UPDATE {table} SET embedding = %b WHERE id = %s", [vector, row])


def ingest(connection, table, vectors, random):
    (first,) = connection.execute(f"SELECT max(id) + 1 FROM {table}").fetchone()
    copy_rows(
        connection, table, ((first + row, row % 10, None, one) for row, one in enumerate(_like(vectors, 500, random)))
    )


WRITES = {  # each with its pause
    "2,000 updates of another column every 0.5 s": (count_views, 0.5),
    "200 vector writes a second": (write_a_vector, 0.005),
    "a batch of 500 new rows every 0.5 s": (ingest, 0.5),
}


def run(cluster, sentences, folder):
    prepare(url := new_database(cluster, "changing"), sentences)
    beside_writes(url, sentences, folder)
    prepare_a_million(url := new_database(cluster, "million"), sentences)
    with_a_million(url, sentences, folder)


def prepare(url, vectors):
    """`items` is attached. `twin` has the same rows, and is not."""
    with connect(url) as direct:
        for table in ("items", "twin"):
            direct.execute(f"{TABLE.format(table, vectors.shape[1])}; ALTER TABLE {table} ADD views int DEFAULT 0")
            copy_rows(direct, table, ((row, row % 10, None, vectors[row]) for row in split(vectors)[1].tolist()))
        direct.execute("VACUUM ANALYZE")
    attach(url)


def beside_writes(url, vectors, folder, rules=(None, 0.98), writes=WRITES):
    queries = vectors[split(vectors)[0]]
    with rig.proxy(url, folder) as proxy, connect(url) as direct:
        scan = _median_alone(direct, queries)
        for rule in rules:
            _ask_for(rule, proxy, queries[0])
            for name, (write, pause) in writes.items():
                for where in ("", FILTER) if write is count_views and not rule else ("",):
                    runs = {"items": [], "twin": []}
                    for _, table in itertools.product(range(ROUNDS), runs):
                        with _writing(url, table, write, pause, vectors):
                            runs[table].append(_latencies(proxy.url, SEARCH.format(where), queries))
                            found = _checked(proxy, SEARCH.format(where), queries[:10]) if table == "items" else 1
                        assert found >= (rule or 1) - 0.05 * bool(rule), found
                    work = f"{f'recall {rule}' if rule else 'exact'}{', a filter of 10%' * bool(where)}, beside {name}"
                    _report(work, *runs.values(), scan, by_rate=write is count_views)
        set_rule(url, None)


def _report(work, ours, peer, scan, by_rate):
    if by_rate:
        ours, peer = (statistics.median(map(len, runs)) / SECONDS for runs in (ours, peer))
        return report(
            work, f"{ours:,.0f}/s", f"on the twin: {peer:,.0f}/s", f"{ours / peer:.2f}x", "0.9x", ours >= 0.9 * peer
        )
    median, theirs = (statistics.median(map(np.median, runs)) for runs in (ours, peer))
    shown = duration(median), f"on the twin: {duration(theirs)}", f"{median / theirs:.2f}x"
    report(f"{work}: median", *shown, "1.5x at most", median <= 1.5 * theirs)
    worst = np.percentile(np.concatenate(ours), 99)
    shown = duration(worst), f"Postgres's scan: {duration(scan)}", f"{worst / scan:.2f}x"
    return report(f"{work}: p99", *shown, "1x at most", worst < scan)


def prepare_a_million(url, sentences):
    rows = _narrow(sentences, MILLION + MILLION // 4)
    with connect(url) as direct:
        for table, some in (("items", rows[:MILLION]), ("later", rows[MILLION:]), ("few", rows[:20_000])):
            direct.execute(TABLE.format(table, NARROW))
            copy_rows(direct, table, ((row, 0, None, vector) for row, vector in enumerate(some)))
        direct.execute("VACUUM ANALYZE")


def with_a_million(url, sentences, folder, rules=(None, 0.95)):
    queries = _narrow(sentences, 2000, seed=1)
    attach(url, "few.embedding")
    with rig.proxy(url, folder, workers=WORKERS) as proxy, connect(url) as direct:
        _warm_up(proxy, queries)
        before = proxy.memory()
        attach(url)
        for part, rule in enumerate(rules):
            for _ in range(WORKERS):
                _ask_for(rule, proxy, queries[0])
            with connect(proxy.url) as client:
                _re_embed(f"recall {rule}" if rule else "exact", client, direct, part, queries)
                assert _checked(proxy, SEARCH.format(""), queries[:10]) >= (rule or 1) - 0.05 * bool(rule)
            private = (proxy.memory() - before) * 2**20 / MILLION
            work = f"private memory of {WORKERS} workers after that"
            report(
                work,
                f"{private * MILLION / 2**20:.0f} MB",
                "",
                f"{private:.0f} bytes a row",
                "40 at most",
                private <= 40,
            )
        set_rule(url, None)


def _re_embed(label, client, direct, part, queries):
    """One client searches all the while. Postgres alone is timed on the changed table."""

    def search(number):
        return _timed(client, queries[number % len(queries)])

    usual = statistics.median(map(search, range(200)))
    direct.execute("UPDATE items SET embedding = later.embedding FROM later WHERE items.id = 4 * later.id + %s", [part])
    committed, times = time.monotonic(), []
    while time.monotonic() < committed + 30:
        times.append((time.monotonic() - committed, search(len(times))))
    starts, taken = np.array(times).T
    windows = (taken[(starts >= at) & (starts < at + 1)] for at in np.arange(0, 29, 0.1))
    medians = [np.median(window) if len(window) else np.inf for window in windows]
    recovered = max((0.1 * (at + 1) for at, median in enumerate(medians) if median > 1.5 * usual), default=0)
    served = (starts + taken)[taken > (alone := _median_alone(direct, queries)) / 2].max(initial=0)
    work, recovered = f"{label}, a quarter of 1M x {NARROW} re-embedded", max(recovered, served)
    shown = f"{recovered:.1f} s; served again after {served:.1f} s", f"usually {duration(usual)}"
    report(f"{work}: back to full speed", *shown, f"in the end {duration(medians[-1])}", "5 s", recovered <= 5)
    slow = np.median(taken[taken > alone / 2])
    shown = f"{duration(slow)}, at worst {duration(taken.max())}", f"Postgres alone: {duration(alone)}"
    report(
        f"{work}: meanwhile",
        *shown,
        f"{slow / alone:.2f}x, at worst {taken.max() / alone:.2f}x",
        "1.2x at most",
        taken.max() <= 1.2 * alone,
    )


def _warm_up(proxy, queries):
    """Each worker loads its kernels, on a small table with an index."""
    rig.weproxy("index", "few.embedding", "--database", proxy.database, check=True)
    rig.wait_until(lambda: len(proxy.events("index ready")) >= WORKERS, 120)
    for _ in range(WORKERS):
        with drivers.prepared(proxy.url, "few") as search:
            search(queries[:100])


def _ask_for(rule, proxy, query):
    """For the worker that gets the next client."""
    set_rule(proxy.database, rule)
    with connect(proxy.url) as client:
        explain, wanted = f"EXPLAIN {SEARCH.format('')}", "accelerated: " + ("ivfadc" if rule else "exact")
        rig.wait_until(lambda: time.sleep(0.2) or wanted in str(client.execute(explain, [query]).fetchall()), 600)


def _checked(proxy, sql, queries):
    """The recall of some searches, each against Postgres's own rows in the same snapshot."""
    before, found = proxy_statistics(proxy.url)["accelerated_statements"], {"on": [], "off": []}
    with connect(proxy.url) as client:
        for query in queries:
            client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
            for setting, rows in found.items():
                client.execute(f"SET LOCAL weproxy.accelerate = {setting}")
                rows.append(client.execute(sql, [query]).fetchall())
            client.execute("COMMIT")
    assert proxy_statistics(proxy.url)["accelerated_statements"] - before >= 0.7 * len(queries)
    return recall(*found.values())


def _median_alone(direct, queries):
    return statistics.median(_timed(direct, query) for query in queries[:15])


def _timed(connection, query, sql=SEARCH.format("")):  # noqa: B008
    return seconds(lambda: connection.execute(sql, [query], prepare=True).fetchall())


def _latencies(url, sql, queries):
    def ask(number):
        with connect(url) as connection:
            turns = itertools.cycle(np.roll(queries, 150 * number, axis=0))
            for query in itertools.islice(turns, 10):
                _timed(connection, query, sql)
            start.wait()
            end = time.monotonic() + SECONDS
            results.put(
                [
                    _timed(connection, query, sql)
                    for query in itertools.takewhile(lambda _: time.monotonic() < end, turns)
                ]
            )

    start, results = _fork.Barrier(CLIENTS), _fork.Queue()
    clients = [_fork.Process(target=ask, args=[number]) for number in range(CLIENTS)]
    for client in clients:
        client.start()
    found = np.concatenate([results.get(timeout=120) for _ in clients])
    for client in clients:
        client.join()
    return found


@contextmanager
def _writing(url, table, write, pause, vectors):
    """Past the proxy, at a fixed rate."""

    def keep_writing():
        random, due = np.random.default_rng(), time.monotonic()
        with connect(url) as connection:
            connection.execute("SET synchronous_commit = off")
            while not stop.wait(max((due := due + pause) - time.monotonic(), 0)):
                write(connection, table, vectors, random)
        assert time.monotonic() < due + 1, "the writer fell behind"

    stop = _fork.Event()
    (writer := _fork.Process(target=keep_writing)).start()
    try:
        yield
    finally:
        stop.set()
        writer.join()
    assert writer.exitcode == 0


def _like(vectors, count, random):
    """Synthetic: a real vector, moved by an eighth of the difference of two others."""
    own, one, other = vectors[random.integers(len(vectors), size=(3, count))]
    return units_of(own + (one - other) / 8)


def _narrow(sentences, count, seed=0):
    """As `scale.synthetic` makes them, from the sentences on their first principal axes."""
    axes = np.linalg.svd(sentences[:20_000], full_matrices=False)[2][:NARROW]
    return np.concatenate([*synthetic(units_of(sentences @ axes.T), count, seed)])
