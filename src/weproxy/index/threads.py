"""Threads for a search."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import partial

Job = Callable[[], None]

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def low_priority_threads(count: int, name: str) -> ThreadPoolExecutor:
    """They give way to the thread that relays. Only Linux has a priority for each thread."""
    return ThreadPoolExecutor(count, name, partial(os.nice, 5) if sys.platform == "linux" else None)


_helpers = low_priority_threads(max(CORES - 1, 1), "weproxy-helper")


class SearchCancelled(Exception):
    """The search was told to stop."""


@dataclass
class SearchThreads:
    """The calling thread and some shared helpers, working off one search's tasks.

    The caller always works too, so a short search never waits for a long one that has all the helpers.
    """

    count: Callable[[], int] = lambda: 1  # asked again between tasks, so a search can shrink while it runs
    cancelled: threading.Event = field(default_factory=threading.Event)

    def run(self, tasks: Iterable[Job]) -> None:
        waiting = deque(tasks)
        helping = [_helpers.submit(self._work, waiting, rank) for rank in range(1, min(self.count(), len(waiting)))]
        try:
            self._work(waiting, rank=0)
        finally:
            waiting.clear()
            started = [helper for helper in helping if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
        if self.cancelled.is_set():
            raise SearchCancelled

    def _work(self, waiting: deque[Job], rank: int) -> None:
        while rank < self.count() and not self.cancelled.is_set():
            try:
                task = waiting.popleft()
            except IndexError:
                return
            task()
