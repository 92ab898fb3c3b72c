"""What the proxy costs the statements that it only passes on."""

import re
import resource
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, nullcontext
from functools import cache
from pathlib import Path

import numpy as np
import psycopg

from bench.client import fill
from bench.measure import duration, report
from tests.support import rig

_ROUNDS, _SECONDS = 5, 4
_CROWD = 1000
_RATE, _JOINS = 1000, 6


@cache
def _pgbench(cluster):
    program = cluster.programs / "pgbench"
    subprocess.run([program, "-i", "-s10", cluster.url()], check=True, capture_output=True)
    return [program, "--select-only", "--no-vacuum"]


def _rates(cluster, urls, *options, rounds=_ROUNDS):
    """Each URL's median transactions a second, as they take turns."""

    def rate(url):
        command = [*_pgbench(cluster), f"-T{_SECONDS}", *options, url]
        return float(re.search(r"tps = ([\d.]+)", subprocess.check_output(command, text=True))[1])

    return map(statistics.median, zip(*([rate(url) for url in urls] for _ in range(rounds)), strict=True))


def _pgbouncer(cluster):
    """Like the proxy, it gives each client a server connection. Older releases need that for prepared statements."""
    return rig.pgbouncer(cluster, cluster.url(), pool_mode="session", default_pool_size=_CROWD)


def throughput(cluster, proxy):
    with _pgbouncer(cluster) as bouncer:
        for mode in ("simple", "prepared"):
            ours, peer, direct = _rates(cluster, [proxy.url, bouncer, cluster.url()], "-c8", f"-M{mode}")
            peers = f"PgBouncer: {peer:,.0f}/s; direct: {direct:,.0f}/s"
            work = f"`pgbench -S`, {mode}, 8 clients"
            report(work, f"{ours:,.0f}/s", peers, f"{ours / peer:.2f}x", "0.8x", ours / peer >= 0.8)
        ours, peer, direct = (1 / rate for rate in _rates(cluster, [proxy.url, bouncer, cluster.url()], rounds=3))
        peers = f"PgBouncer: {duration(peer)}; direct: {duration(direct)}"
        report("`pgbench -S`, one client", duration(ours), peers, f"{duration(ours - direct)} added")


def crowd(cluster, proxy, words):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:
        before = proxy.memory()
        clients = [stack.enter_context(psycopg.connect(proxy.url, autocommit=True)) for _ in range(_CROWD)]
        expected = dict(clients[0].execute("SELECT query, target FROM knn_batch(%s, 1)", [words[:_CROWD]]))
        right = sum(
            client.execute("SELECT word FROM knn(%s, 1)", [word]).fetchall() == [(expected[word],)]
            for client, word in zip(clients, words, strict=False)
        )
        each = f"{(proxy.memory() - before) * 1024 / _CROWD:.0f} kB each"
    report("1,000 open connections, a `knn` on each", f"{right:,} answered", "", each, "all", right == _CROWD)
    rates = []
    for open_entrance in (
        lambda: nullcontext(proxy.url),
        lambda: _pgbouncer(cluster),
    ):  # Postgres has room for only one crowd
        with psycopg.connect(cluster.url(), autocommit=True) as direct:
            rig.wait_until(lambda: direct.execute("SELECT count(*) < 50 FROM pg_stat_activity").fetchone()[0])
        with open_entrance() as url:
            rates += _rates(cluster, [url], f"-c{_CROWD}", "-T25", rounds=1)
    ours, peer = rates
    report("`pgbench -S`, 1,000 clients", f"{ours:,.0f}/s", f"PgBouncer: {peer:,.0f}/s", f"{ours / peer:.2f}x")


def latency(cluster, proxy, words):
    """pgbench keeps to a schedule and counts from when a query was due, so a stall weighs as much as it lasts."""
    random, joins, pauses = np.random.default_rng(0), [], []
    with psycopg.connect(cluster.url(), autocommit=True) as direct:
        for turn in range(_JOINS):  # new sets, as reading one in is the hardest part for the proxy
            for table, size in (("few", 5000), ("many", 100_000)):
                fill(direct, f"{table}_{turn}", [words[row] for row in random.choice(len(words), size, False)])
        direct.execute("CHECKPOINT")
    with tempfile.TemporaryDirectory() as folder, psycopg.connect(proxy.url, autocommit=True) as client:
        command = [*_pgbench(cluster), "-c4", f"-R{_RATE}", f"-T{10 * _JOINS}", "--log", proxy.url]
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL):
            time.sleep(1)
            for turn in range(_JOINS):
                start = time.time()
                time.sleep(3)
                pauses.append((start, start := time.time()))
                sql = f"SELECT * FROM knn_join((SELECT word FROM few_{turn}), 5, (SELECT word FROM many_{turn}))"
                assert client.execute(sql).rowcount == 25_000
                joins.append((start, time.time()))
        log = np.loadtxt(*Path(folder).iterdir())
    taken, ended = log[:, 2] / 1e6, log[:, 4] + log[:, 5] / 1e6
    assert ended.max() > joins[-1][1], "the joins outlasted pgbench"

    def p99(spells):
        return np.percentile(taken[np.any([(start < ended) & (ended - taken < end) for start, end in spells], 0)], 99)

    busy, calm = p99(joins), p99(pauses)
    work = f"p99 of plain queries during a 5,000 x 100,000 join of {duration(np.median(np.diff(joins)))}"
    report(
        work,
        duration(busy),
        f"without the join: {duration(calm)}",
        f"{(busy - calm) * 1000:+.1f} ms",
        "+5 ms",
        busy - calm <= 0.005,
    )
