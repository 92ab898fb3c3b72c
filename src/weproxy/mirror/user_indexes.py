"""Measure the user's own vector index: what it finds at a session's settings, and how long it takes."""

import asyncio
import time
from statistics import fmean, median
from typing import NamedTuple

import numpy as np
import psycopg
import structlog
from cachetools import LRUCache

from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.metric import Metric
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.source import SpaceSource, Unmirrorable
from weproxy.planner.takeover import Measured
from weproxy.postgres.pool import Database, Purpose, Transaction

_QUERIES, _K = 100, 10
_MOST_SECONDS = 5  # for all queries
_MOST_TRIALS = 32

log = structlog.get_logger(__name__)


class Trial(NamedTuple):
    name: str  # of the index
    metric: Metric
    is_half: bool  # the distance is between halfvecs
    schema: str  # pgvector's, quoted
    settings: tuple[tuple[str, str], ...]  # the session's, for such indexes


class UserIndexes:
    """Those of one space. Until a trial has its result the planner does without it, so nobody waits."""

    def __init__(self, space: int, database: Database) -> None:
        self.revision = 0  # it differs once there is a new result
        self._space, self._database = space, database
        self._results = LRUCache[object, Measured | None](_MOST_TRIALS)
        self._running: asyncio.Task[None] | None = None

    def measured(self, trial: Trial, mirror: Mirror) -> Measured | None:
        """The trial is made anew when the table has doubled or halved."""
        key = trial, mirror.everything.size.bit_length()
        if key not in self._results and not self._running and mirror.everything.size >= _QUERIES:
            self._running = asyncio.create_task(self._run(key, trial, mirror))
        return self._results.get(key)

    async def close(self) -> None:
        if self._running and self._running.cancel():
            await asyncio.wait([self._running])

    async def _run(self, key: object, trial: Trial, mirror: Mirror) -> None:
        self._results[key] = None
        try:
            queries, truth = await asyncio.to_thread(_queries_and_truth, mirror, trial.metric)
            async with self._database.transaction(Purpose.COPY) as transaction:
                self._results[key] = await self._measure(transaction, trial, queries, truth)
        except (psycopg.Error, Unmirrorable) as error:
            log.warning("cannot measure a vector index", index=trial.name, reason=str(error).strip())
        finally:
            self.revision, self._running = self.revision + 1, None

    async def _measure(
        self, transaction: Transaction, trial: Trial, queries: Floats, truth: list[set[str]]
    ) -> Measured | None:
        """None if Postgres would not use an index for the plain search, as with a partial one."""
        source = await SpaceSource.describe(transaction, self._space)
        source.check()
        for name, value in (*trial.settings, ("enable_seqscan", "off"), ("statement_timeout", "2s")):
            await transaction.fetch("SELECT set_config($1, $2, true)", name, value)
        kind = f"{trial.schema}.{'halfvec' if trial.is_half else 'vector'}"
        query = f"OPERATOR({trial.schema}.{trial.metric.value}) $1::text::{kind}"
        searches = [source.ordered_by(f"{cast} {query}", _K) for cast in ("", f"::{kind}({queries.shape[1]})")]
        texts = [str(vector.tolist()) for vector in queries]
        for search in searches:
            if "Order By: " in str(await transaction.fetch(f"EXPLAIN {search}", texts[0])):
                break
        else:
            return None
        recalls, seconds, deadline = [], [], time.monotonic() + _MOST_SECONDS
        for text, nearest in zip(texts, truth, strict=True):
            ((keys, taken),) = await transaction.fetch(_timed(search), text)
            recalls.append(len(nearest.intersection(keys)) / len(nearest))
            seconds.append(taken)
            if time.monotonic() > deadline:
                break
        return Measured(fmean(recalls), median(seconds[-_QUERIES // 2 :]))


def _timed(search: str) -> str:
    """Postgres's own time, as the way to it is longer from here than from a client."""
    return f"""
        WITH started AS MATERIALIZED (SELECT clock_timestamp() AS at)
        SELECT keys, extract(epoch FROM clock_timestamp() - at)::float8
        FROM (SELECT at, ARRAY({search}) AS keys FROM started OFFSET 0) searched
    """


def _queries_and_truth(mirror: Mirror, metric: Metric) -> tuple[Floats, list[set[str]]]:
    """Each query lies between two rows, as those do by which the proxy's own index is calibrated."""
    at_their_lengths = mirror.searchable(Metric.L2)
    rows = at_their_lengths.vectors(at_their_lengths.sample(_QUERIES, np.random.default_rng()))
    queries = (rows + np.random.default_rng(0).permutation(rows)) / 2
    queries = queries[np.any(queries, axis=1)]
    index = mirror.searchable(metric)
    return queries, [set(keys) - {None} for keys in index.keys_of(index.search(queries, _K, SearchThreads()).rows)]
