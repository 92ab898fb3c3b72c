"""The proxy's work for one client message, which a cancel request or `statement_timeout` can stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from weproxy.errors import StatementError, UserError
from weproxy.index.threads import SearchCancelled, SearchThreads, low_priority_threads
from weproxy.operators.backend import Backend, Request
from weproxy.protocol.messages import Row
from weproxy.settings import Settings

_Result = TypeVar("_Result")

# More threads than cores: the system then shares the cores, and a short search never queues behind long ones.
_searchers = low_priority_threads(64, "weproxy-search")
_detached: set[asyncio.Future[Any]] = set()  # the loop itself keeps no task alive


class ExecutionContext:
    """Postgres would drop a cancel request while the proxy searches, and its timer runs only during a query."""

    def __init__(
        self, backend: Backend, thread_count: Callable[[], int], settings: Settings, generation: object
    ) -> None:
        self.settings, self.generation = settings, generation  # plans of other generations are out of date
        self.threads = SearchThreads(thread_count)
        self.started = time.monotonic()
        self.fetches = 0  # under way
        self.has_fetched = False
        self.is_cached = False  # it runs a cached plan
        self._backend = backend
        self._stopped: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._timer: asyncio.TimerHandle | None = None

    def stop(self, cause: str) -> None:
        self.threads.cancelled.set()
        if not self._stopped.done():
            self._stopped.set_result(cause)

    def limit(self, seconds: float) -> None:
        """Stop after so long from now. 0 lifts the limit."""
        if self._timer:
            self._timer.cancel()
        if seconds:
            self._timer = asyncio.get_running_loop().call_later(seconds, self.stop, "statement timeout")

    def limit_unless_limited(self, seconds: float) -> None:
        if not self._timer:
            self.limit(seconds)

    def check(self) -> None:
        if self._stopped.done():
            raise StatementError("57014", f"canceling statement due to {self._stopped.result()}", "")

    async def fetch(self, *requests: Request) -> list[Row]:
        self.check()
        self.fetches, self.has_fetched = self.fetches + 1, True
        try:
            return await self._backend.fetch(*requests)
        finally:
            self.fetches -= 1

    def start_search(self, work: Callable[[], _Result], is_brief: bool = False) -> asyncio.Future[_Result]:
        """In a thread, unless it is brief. Nobody has to wait for it."""
        loop = asyncio.get_running_loop()
        if is_brief:
            future: asyncio.Future[_Result] = loop.create_future()
            with suppress(SearchCancelled):
                future.set_result(work())
            self.check()
        else:
            future = loop.run_in_executor(_searchers, work)
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return future

    async def finish_search(self, search: Awaitable[_Result]) -> _Result:
        with suppress(SearchCancelled):
            result = await search
        self.check()
        return result

    def detach(self, work: Awaitable[_Result]) -> asyncio.Future[_Result]:
        task = asyncio.ensure_future(work)
        _detached.add(task)
        task.add_done_callback(_forget)
        return task

    async def wait(self, work: Awaitable[object], seconds: float | None = None) -> None:
        """For work that others share, which therefore goes on if the execution stops or the time is up."""
        endings: list[asyncio.Future[Any]] = [self.detach(work), self._stopped]
        await asyncio.wait(endings, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        self.check()


def _forget(task: asyncio.Future[Any]) -> None:
    """Nobody may be left to hear of a search that was cancelled, or of a model that failed."""
    _detached.discard(task)
    with suppress(asyncio.CancelledError, SearchCancelled, UserError):
        task.result()
