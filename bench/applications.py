"""The searches of 24 applications as they ship, through the proxy, through a bare relay and straight to Postgres."""

import statistics
import time
from contextlib import ExitStack

import numpy as np
import psycopg

from bench.attached import new_database
from bench.measure import duration, report
from tests.support import applications, rig
from tests.support.applications import APPLICATIONS
from tests.support.items import statistics as proxy_statistics

ROWS, QUERIES, ROUNDS = 30_000, 100, 5
EXACT = "-c enable_indexscan=off"
MOST_COMPLETE = 0.98  # of the exact rows: above this, all ways count as equal


def run(cluster, vectors, folder):
    prepare(url := new_database(cluster, "applications"), vectors)
    measure(url, vectors, folder)


def prepare(url, vectors):
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("CREATE ROLE reader")
    applications.create(url, _shuffled(vectors)[:ROWS])
    rig.weproxy("attach", "--all", "--database", url, check=True)


def measure(url, vectors, folder, chosen=APPLICATIONS):
    queries, gains = _shuffled(vectors)[ROWS : ROWS + QUERIES], []
    with (
        rig.proxy(url, folder) as proxy,
        rig.proxy(psycopg.conninfo.make_conninfo(url, dbname="postgres"), folder) as bare,
    ):
        relayed = psycopg.conninfo.make_conninfo(url, port=bare.port)
        for application in chosen:
            gains.append(_compare(application, queries, proxy.url, relayed, url))
    median = statistics.median(gains)
    report("the median application", "", "", f"{median:.1f}x Postgres alone", "5x", median >= 5)


def _shuffled(vectors):
    return vectors[np.random.default_rng(7).permutation(len(vectors))[: ROWS + QUERIES]]


def _compare(application, queries, *urls):
    """Where an index loses rows that the proxy finds, Postgres is timed without it. Returns the gain on Postgres."""
    with ExitStack() as stack:
        ours, relay, direct = (stack.enter_context(psycopg.connect(url, autocommit=True)) for url in urls)
        exact = stack.enter_context(psycopg.connect(urls[-1], autocommit=True, options=EXACT))
        truth = _timed(application, exact, queries)[1]
        for _ in range(3):
            shipped, own = (_completeness(_timed(application, one, queries)[1], truth) for one in (direct, ours))
        if is_short := shipped < min(own, MOST_COMPLETE):  # a session would keep the plans that it has
            relay, direct = stack.enter_context(psycopg.connect(urls[1], autocommit=True, options=EXACT)), exact
        before = proxy_statistics(urls[0])
        rounds = [
            [_timed(application, one, some)[0] for one in (ours, relay, direct)] for some in np.split(queries, ROUNDS)
        ]
        served = proxy_statistics(urls[0])["accelerated_statements"] - before["accelerated_statements"]
    seconds, relayed, alone = map(statistics.median, zip(*rounds, strict=True))
    work = f"{application.name}: {served} of {QUERIES} accelerated; found {own:.2f}, and Postgres {shipped:.2f}"
    peers = f"{'exact: ' * is_short}{duration(alone)}; relayed: {duration(relayed)}"
    report(work, duration(seconds), peers, f"{alone / seconds:.1f}x", "1.1x the relay's time", seconds <= 1.1 * relayed)
    return alone / seconds


def _timed(application, connection, queries):
    """Writing a statement is not timed."""
    statements, found = [application.statement(connection, query) for query in queries], []
    start = time.perf_counter()
    for statement in statements:
        with application.session(connection):
            found.append(connection.execute(*statement).fetchall())
    return (time.perf_counter() - start) / len(queries), found


def _completeness(found, truth):
    """A result of one JSON value counts as one row."""
    pairs = [({*map(repr, some)}, {*map(repr, true)}) for some, true in zip(found, truth, strict=True)]
    return sum(len(some & true) for some, true in pairs) / sum(len(true) for _, true in pairs)
