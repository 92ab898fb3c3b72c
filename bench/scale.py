"""FREDDY's table, from a client, on 3,000,000 synthetic vectors, and on a tenth of them to show the growth."""

import os
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import psycopg

from bench.measure import duration, recall, report, seconds, units_of
from tests.support import rig
from weproxy.index.arrays import slices

ROWS, K, QUERIES, BATCH = 3_000_000, 5, 500, 100
CLASSIC = ("--subvectors", 12, "--centroids", 1024)
SETUPS = {
    "FREDDY's": (
        [("pq", *CLASSIC), ("ivfadc", *CLASSIC, "--lists", 1000)],
        {
            "exact": "k_nearest_neighbour(%s, 6)",
            "PQ": "k_nearest_neighbour_pq(%s, 6)",
            "IVFADC": "k_nearest_neighbour_ivfadc(%s, 6)",
            "PQ, verified": "k_nearest_neighbour_pq_pv(%s, 6, verify => 1000)",
            "IVFADC, verified": "k_nearest_neighbour_ivfadc_pv(%s, 6, verify => 1000)",
            "IVFADC, batch": "k_nearest_neighbour_ivfadc_batch(%s::text[], 6)",
        },
    ),
    "default": (
        [("pq",), ("ivfadc",)],
        {
            "PQ": "k_nearest_neighbour_pq(%s, 6)",
            "IVFADC": "k_nearest_neighbour_ivfadc(%s, 6)",
            "PQ, verified": "k_nearest_neighbour_pq_pv(%s, 6)",
            "IVFADC, verified": "k_nearest_neighbour_ivfadc_pv(%s, 6)",
            "IVFADC, batch": "k_nearest_neighbour_ivfadc_batch(%s::text[], 6)",
            "`recall => 0.95`": "knn(%s, 5, recall => 0.95)",
            "`recall => 0.95`, batch": "knn_batch(%s::text[], 5, recall => 0.95)",
        },
    ),
}


def run(vectors):
    units = np.concatenate([*synthetic(units_of(vectors), ROWS)])
    small, large = _measure(units[: ROWS // 10]), _measure(units)
    for work, (amount, shown) in large.items():
        growth = amount / small[work][0]
        report(work, shown, f"at a tenth: {small[work][1]}", f"{growth:.1f}x", "10x", growth <= 10)


def synthetic(real, count, seed=0):
    """In batches. Each is a real vector, plus one on a like topic, plus half the difference of two picked at random.

    A vector's topic is the nearest of 1,024 picked at random.
    """
    random = np.random.default_rng([seed, 1])
    topics = real[np.random.default_rng(0).choice(len(real), 1024, replace=False)]
    by_topic = np.argsort(np.concatenate([(some @ topics.T).argmax(axis=1) for some in np.array_split(real, 100)]))
    for some in slices(count, 25_000):
        place, third, fourth = random.integers(len(real), size=(3, some.stop - some.start))
        beside = (place + random.integers(1, 100, len(place))) % len(real)
        yield units_of(real[by_topic[place]] + real[by_topic[beside]] + (real[third] - real[fourth]) / 2)


def _measure(units):
    """For each kind of work, an amount and how to show it."""
    words, results = [f"w{row}" for row in range(len(units))], {}
    rows = np.random.default_rng(1).choice(len(units), QUERIES, replace=False)
    nearest = np.concatenate([_nearest(units, some) for some in np.array_split(rows, 25)])
    truth = {words[row]: [words[other] for other in others] for row, others in zip(rows, nearest, strict=True)}
    with rig.postgres(shared_buffers="1GB", max_wal_size="8GB") as cluster, tempfile.TemporaryDirectory() as folder:
        database, cache = ("--database", cluster.url()), Path(folder, "cache")
        file = rig.write_word2vec(Path(folder, "vectors.bin"), words, units, binary=True)
        rig.weproxy("load", file, "--space", "big", *database, check=True)
        file.unlink()
        with rig.proxy(cluster.url(), cache) as proxy, psycopg.connect(proxy.url, autocommit=True) as client:
            client.execute("VACUUM ANALYZE weproxy.space_big")
            results["mirror"] = _megabytes(_size(cache))
            for setup, (builds, calls) in SETUPS.items():
                for kind, *options in builds:
                    ready = len(proxy.events("index ready"))
                    took, peak = _command("index", "big", "--kind", kind, "--name", kind, *options, *database)
                    encoding = seconds(partial(_await_index, proxy, client, ready))
                    newest = max(cache.glob("*/*.codes"), key=lambda path: path.stat().st_mtime)
                    results[f"{setup} {kind}: build"] = took, duration(took)
                    results[f"{setup} {kind}: the build's peak memory"] = _megabytes(peak)
                    results[f"{setup} {kind}: until a proxy uses it"] = encoding, duration(encoding)
                    results[f"{setup} {kind}: codes"] = _megabytes(newest.stat().st_size)
                results |= {f"{setup}: {name}": _searches(client, call, truth) for name, call in calls.items()}
            results["the proxy's other memory"] = _megabytes(proxy.memory() * 2**20)
    return results


def _await_index(proxy, client, earlier):
    """A proxy whose clients are idle sleeps, and loads no index."""
    rig.wait_until(lambda: time.sleep(0.2) or (client.execute("SELECT") and proxy.events("index ready")[earlier:]), 900)


def _nearest(units, rows):
    scores = units[rows] @ units.T
    scores[np.arange(len(rows)), rows] = -1
    return np.argpartition(scores, -K, axis=1)[:, -K:].copy()


def _searches(client, call, truth):
    """The time for a query, and the precision. FREDDY's functions give the query itself too, which does not count."""
    asked, found, times = list(truth), defaultdict(list), []
    is_batch = "[]" in call
    for start in range(0, len(asked), size := BATCH if is_batch else 1):
        started = time.perf_counter()
        rows = client.execute(f"SELECT * FROM {call}", [asked[start : start + size] if is_batch else asked[start]])
        for row in rows.fetchall():
            query, word = row[:2] if is_batch else (asked[start], row[0])
            found[query] += [word] * (word != query)
        times.append((time.perf_counter() - started) / size)
    plan = client.execute(f"EXPLAIN SELECT * FROM {call}", [asked[:BATCH] if is_batch else asked[0]]).fetchall()
    chosen = next(line for (line,) in plan if "chosen: " in line).split(": ")[-2]
    precision = recall([found[query][:K] for query in asked], truth.values())
    return np.median(times), f"{duration(np.median(times))} at {precision:.2f} ({chosen})"


def _command(*arguments):
    """Its seconds, and its peak memory in bytes."""
    started = time.perf_counter()
    with subprocess.Popen([rig.WEPROXY, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        peak = 0
        while process.poll() is None:  # its rusage would start from this process's own peak
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak = max([peak, *(int(line.split()[1]) for line in status.splitlines() if line.startswith("VmHWM"))])
            time.sleep(0.1)
    assert process.returncode == os.EX_OK
    return time.perf_counter() - started, peak * 1024


def _size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))


def _megabytes(size):
    return size, f"{size / 2**20:,.0f} MB"
