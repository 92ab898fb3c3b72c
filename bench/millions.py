"""5,000,000 synthetic rows of 384 numbers through a proxy capped at 3 GB, and a tenth of them for the growth."""

import os
import statistics
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import rabitqlib

from bench import drivers
from bench.attached import TABLE, connect, new_database
from bench.measure import duration, recall, report, seconds, time_at
from bench.scale import synthetic
from bench.searches import set_rule
from tests.support import rig
from tests.support.items import attach, copy_rows
from weproxy.index.threads import CORES

ROWS, CAP, RECALL, QUERIES = 5_000_000, 3 << 30, 0.95, 500
GROWING = ("time", "peak memory of its own", "memory for searches")


def run(sentences):
    queries, results = np.concatenate([*synthetic(sentences, 4 * QUERIES, seed=1)]), []
    for rows in (ROWS // 10, ROWS):
        with rig.postgres(shared_buffers="2GB", fsync="off", wal_level="minimal", max_wal_senders=0) as cluster:
            truth = fill(url := new_database(cluster, "millions"), sentences, rows, queries)
            results.append(measure(url, rows, queries, truth))
        if rows < ROWS:
            graph(sentences, rows, queries[:QUERIES], truth[:QUERIES])
    for work, small, large in zip(GROWING, *results, strict=True):
        report(f"ten times the rows: {work}", "", "", f"{large / small:.1f}x", "10x at most", large <= 10 * small)


def fill(url, sentences, rows, queries):
    """Returns each query's nearest rows, by numpy."""
    scores, nearest, first = np.full((len(queries), 10), -1, np.float32), np.zeros((len(queries), 10), np.int64), 0
    with connect(url) as direct, direct.transaction():
        direct.execute(TABLE.format("items", sentences.shape[1]))
        for some in synthetic(sentences, rows):
            copy_rows(direct, "items", ((first + row, 0, None, vector) for row, vector in enumerate(some)))
            table = queries @ some.T
            asked, found = np.nonzero(
                table > np.maximum(scores.min(axis=1), np.sort(table[:, :200])[:, -10] - 1e-6)[:, None]
            )
            for query, row in zip(asked.tolist(), found.tolist(), strict=True):
                if table[query, row] > scores[query, worst := scores[query].argmin()]:
                    scores[query, worst], nearest[query, worst] = table[query, row], first + row
            first += len(some)
    with connect(url) as direct:
        direct.execute("VACUUM ANALYZE items")
    return nearest


def measure(url, rows, queries, truth):
    label, footprint = f"{rows:,} rows", attach(url).footprint
    set_rule(url, RECALL)
    with (
        tempfile.TemporaryDirectory() as folder,
        _capped() as cap,
        _watching(Path(folder)) as (watch, peaks),
        rig.proxy(url, folder, is_awaited=False, before_start=cap) as proxy,
        connect(proxy.url) as client,
    ):
        watch(proxy)
        proxy.await_ready()
        explain = "EXPLAIN " + drivers.SEARCH.format("items", "%b")
        rig.wait_until(lambda: client.execute(explain, [queries[0]]) and proxy.events("indexing"))
        rig.wait_until(lambda: time.sleep(1) or proxy.events("index ready"), 3600)
        assert "ivfadc search" in str(client.execute(explain, [queries[0]]).fetchall())
        start, indexing, ready = (
            datetime.fromisoformat(proxy.events(event)[0]["time"]) for event in ("mirroring", "indexing", "index ready")
        )
        rate = rows / (took := (ready - start).total_seconds()) / CORES
        shown = f"{took:.0f} s, of which {(indexing - start).total_seconds():.0f} s for the mirror", ""
        report(
            f"{label}: mirror, index and calibration",
            *shown,
            f"{rate:,.0f} rows a second and core",
            "10,000",
            rate >= 10_000,
        )
        time_searches(f"{label}, {'capped' if cap else 'NOT CAPPED'}", proxy.url, url, queries, truth)
        with drivers.prepared(url, "items") as search:
            alone, found = search(queries[:3])
        assert recall(found, truth[:3]) == 1
        report(f"{label}: Postgres alone", duration(alone), "", "")
        disk = _size(Path(folder))
    for what, real, predicted in (
        ("disk", disk, footprint.disk),
        ("peak of disk", peaks["disk"], footprint.peak_disk),
        (
            "peak of private memory, beyond an idle proxy's",
            peaks["memory"] - peaks["idle"],
            footprint.peak_memory - footprint.memory,
        ),
    ):
        shown = f"{real / 1e6:,.0f} MB", f"attach: {predicted / 1e6:,.0f} MB", f"{real / predicted:.2f}x"
        report(f"{label}: {what}", *shown, "1.05x at most", real <= 1.05 * predicted)
    return took, peaks["memory"], disk - 4 * rows * queries.shape[1]


def time_searches(label, proxy_url, url, queries, truth):
    """Each figure has queries of its own, so that none finds its rows in memory."""
    tuning, *timed = zip(np.split(queries, 4), np.split(truth, 4), strict=True)

    def run_under(rule, queries, truth):
        set_rule(url, rule)
        time.sleep(3)
        with drivers.prepared(proxy_url, "items") as search:
            times, found = zip(*(search([query]) for query in queries), strict=True)
        return times, recall([keys for (keys,) in found], truth)

    tuned = next(
        (rule for rule in (0.7, 0.75, 0.8, 0.85, 0.9) if run_under(rule, *tuning)[1] >= RECALL + 0.005), RECALL
    )
    works = {"a search": RECALL, "a search under the least rule that is enough": tuned, "the least search": 0.05}
    for (work, rule), some in zip(works.items(), timed, strict=True):
        times, reached = run_under(rule, *some)
        shown = f"{duration(median := statistics.median(times))}, p99 {duration(np.percentile(times, 99))}", ""
        target = ("3 ms, 0.95", median <= 0.003 and reached >= RECALL) if rule > 0.05 else ()
        report(f"{label}: {work}, recall = {rule}", *shown, f"found {reached:.3f}", *target)


def graph(sentences, rows, queries, truth):
    """SymphonyQG in this process. All the rows would take it more memory than the machine has."""
    index = rabitqlib.SymqgIndex(sentences.shape[1], metric="ip", seed=0)
    built = seconds(lambda: index.add(np.concatenate([*synthetic(sentences, rows)]), num_threads=0))

    def search(breadth):
        return [index.search(query[None], 10, breadth)[0][0] for query in queries]

    breadths = [16 << power for power in range(8)]
    recalls = [recall(search(breadth), truth) for breadth in breadths]
    taken = time_at(RECALL, recalls, [seconds(partial(search, breadth)) / len(queries) for breadth in breadths])
    with tempfile.TemporaryDirectory() as folder:
        index.save(f"{folder}/graph")
        size = f"{_size(Path(folder)) / rows:,.0f} bytes a row"
    report(f"{rows:,} rows: SymphonyQG without a client", "", duration(taken), f"{size}, built in {built:.0f} s")


@contextmanager
def _capped():
    """Yields what puts a new process under the cap, which counts its page cache. None where that cannot be had."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    controller, limit = ("memory", "memory.limit_in_bytes") if "memory" in groups else ("", "memory.max")
    group = Path("/sys/fs/cgroup", controller, groups[controller].lstrip("/"), f"weproxy-{os.getpid()}")
    try:
        group.mkdir()
        (group / limit).write_text(str(CAP))
    except OSError:
        yield None
    else:
        yield lambda: (group / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        with suppress(OSError):
            group.rmdir()


@contextmanager
def _watching(folder):
    """The disk is measured as a whole, as temporary files have no name."""

    def watch(proxy):
        def sample():
            while not done.wait(0.2):
                with suppress(OSError):
                    peaks["memory"] = max(peaks["memory"], proxy.memory() * 2**20)
                    peaks["disk"] = max(peaks["disk"], free - _free(folder))

        threading.Thread(target=sample).start()

    with rig.postgres() as other, tempfile.TemporaryDirectory() as cache, rig.proxy(other.url(), cache) as idle:
        peaks = {"memory": 0, "disk": 0, "idle": idle.memory() * 2**20}
    done, free = threading.Event(), _free(folder)
    try:
        yield watch, peaks
    finally:
        done.set()


def _free(folder):
    return (status := os.statvfs(folder)).f_bfree * status.f_frsize


def _size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*"))
