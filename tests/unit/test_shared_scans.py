"""Exact searches that wait at the same time go through the kernel as one batch."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.rig import wait_until
from weproxy.index.exact import ExactIndex
from weproxy.index.shared_scans import SharedScans
from weproxy.index.threads import SearchCancelled, SearchThreads

VECTORS = np.random.default_rng(0).normal(size=(3000, 16)).astype(np.float32)
INDEX = ExactIndex.of_vectors(VECTORS)


class HeldScans:
    """The first scan waits until all other searches do."""

    def __init__(self, pool, fault=None):
        self.batches, self._pool, self._fault = [], pool, fault
        self._shared, self._gate = SharedScans(), threading.Event()

    def search_all(self, searches):
        first, *others = searches
        results = [self._pool.submit(self._shared.search, self._scan, *first)]
        wait_until(lambda: self.batches)
        for count, search in enumerate(others, 1):
            results.append(self._pool.submit(self._shared.search, self._scan, *search))
            wait_until(lambda count=count: len(self._shared._waiting) == count)
        self._gate.set()
        return results

    def _scan(self, queries, k, threads):
        self.batches.append((len(queries), k))
        self._gate.wait()
        if self._fault and len(self.batches) == 2:
            raise self._fault
        return INDEX.search(queries, k, threads)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as threads:
        yield threads


def searches(*ks):
    return [(VECTORS[row : row + 1], k, SearchThreads()) for row, k in enumerate(ks)]


def test_each_gets_its_own_rows_and_a_much_deeper_one_has_its_own_scan(pool):
    held, asked = HeldScans(pool), searches(5, 10, 3, 500, 14, 10)
    for search, result in zip(asked, held.search_all(asked), strict=True):
        assert result.result().rows.tolist() == INDEX.search(*search).rows.tolist()
    assert held.batches == [(1, 5), (4, 14), (1, 500)]


def test_a_cancelled_search_stops_no_other(pool):
    asked = searches(5, 5, 5)
    asked[1][2].cancelled.set()
    _, cancelled, other = HeldScans(pool).search_all(asked)
    assert isinstance(cancelled.exception(), SearchCancelled)
    assert other.result().rows[0, 0] == 2


def test_a_fault_reaches_its_whole_batch_and_no_later_one(pool):
    results = HeldScans(pool, fault := MemoryError()).search_all(searches(5, 5, 5, 500))
    assert [result.exception() for result in results] == [None, fault, fault, None]
