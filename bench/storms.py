"""Accelerated searches beside plain ones in the same snapshot, while all goes wrong around them."""

from psycopg.conninfo import make_conninfo

from bench.attached import new_database
from bench.measure import report
from tests.support import forks, storm

ROWS = 500  # Postgres scans them for each comparison
FORKS = 150  # failovers, crashes and clones, in turns


def of_writes(cluster, words, vectors, folder):
    storm.prepare(url := new_database(cluster, "storm"), words[:ROWS], vectors[:ROWS])
    weather = storm.Storm(vectors[:ROWS], folder)
    weather.run(url, make_conninfo(url, user="postgres"), comparisons=1_000_000, restarts=10, rare_writes=5)
    _report(weather, "10 kills")


def of_forks(words, vectors, folder):
    weather = forks.run_storm(words[:2000], vectors[:2000], folder, FORKS)
    _report(
        weather, "{failover} failovers, {crash} crashes and {clone} clones that lost commits".format_map(weather.counts)
    )


def _report(weather, troubles):
    counts = weather.counts
    writes = sum(counts[kind] for kind in (*storm.WRITES, *storm.RARE_WRITES))
    work = f"{counts['compared']:,} comparisons beside {writes:,} writes and {troubles}"
    served = "{accelerated:,} accelerated; {cached:,} from cached plans; {retried:,} retried".format_map(counts)
    report(work, served, "", f"{len(weather.differences)} differ", "none", not weather.differences)
