"""Do a long build in steps, whose progress a command can show."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from weproxy.index.arrays import slices
from weproxy.index.threads import CORES, SearchThreads

Track = Callable[[Sequence[Any], str], Iterable[Any]]
"""Yields the steps of some work, and may show its progress under the description."""

_MOST_THREADS = 4  # each holds one step's arrays, and a build has a budget of memory
_STEPS_AT_ONCE = 32


def quietly(steps: Sequence[Any], description: str) -> Iterable[Any]:
    return steps


def in_parallel(work: Callable[[slice], None], steps: Sequence[slice], track: Track, description: str) -> None:
    threads = SearchThreads(lambda: min(CORES, _MOST_THREADS))
    for some in track([steps[part] for part in slices(len(steps), _STEPS_AT_ONCE)], description):
        threads.run(partial(work, step) for step in some)
