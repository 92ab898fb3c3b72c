"""Exact searches that wait at the same time share one scan, whose time is that of reading the codes."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from weproxy.index.best import Best
from weproxy.index.threads import SearchCancelled, SearchThreads
from weproxy.kernels.jit import Floats

Scan = Callable[[Floats, int, SearchThreads], Best]

_MOST_QUERIES = 64  # of one scan
_DEEPER = 4  # times; a search for so many more rows would slow the others down


class _Waiting(NamedTuple):
    query: Floats
    k: int
    result: Future[Best | None]  # None: it is this thread's turn to scan


class SharedScans:
    """Of one index. One thread at a time scans, for all the queries that have come meanwhile."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: list[_Waiting] = []
        self._is_scanning = False

    def search(self, scan: Scan, query: Floats, k: int, threads: SearchThreads) -> Best:
        own = _Waiting(query, k, Future())
        with self._lock:
            if must_wait := self._is_scanning:
                self._waiting.append(own)
            self._is_scanning = True
        best = own.result.result() if must_wait else None
        if best is None:
            best = self._scan(scan, own, threads)
        if threads.cancelled.is_set():
            raise SearchCancelled
        return best

    def _scan(self, scan: Scan, own: _Waiting, threads: SearchThreads) -> Best:
        with self._lock:
            others = [other for other in self._waiting if own.k / _DEEPER <= other.k <= own.k * _DEEPER]
            batch = [own, *others[: _MOST_QUERIES - 1]]
            self._waiting = [other for other in self._waiting if not any(other is taken for taken in batch)]
        try:
            queries = np.concatenate([waiting.query for waiting in batch])
            # One client's cancel request must not stop the others' searches.
            best = scan(
                queries, max(waiting.k for waiting in batch), SearchThreads(threads.count) if others else threads
            )
        except BaseException as fault:
            for waiting in batch[1:]:
                waiting.result.set_exception(fault)
            raise
        finally:
            with self._lock:
                if self._waiting:
                    self._waiting.pop(0).result.set_result(None)
                else:
                    self._is_scanning = False
        results = [Best(best.scores[[row], : one.k], best.rows[[row], : one.k]) for row, one in enumerate(batch)]
        for waiting, result in zip(batch[1:], results[1:], strict=True):
            waiting.result.set_result(result)
        return results[0]
