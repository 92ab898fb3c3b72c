"""A worker's transactions, which run on the supervisor's pool."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol

from weproxy.postgres.pool import FetchedRows, Pool, Purpose, Transaction


class LeasesRpc(Protocol):
    """The methods of `Leases` that a worker calls on the supervisor."""

    async def step(self, number: int, method: str, *arguments: object) -> Any: ...

    async def abandon(self, number: int) -> None: ...


class _RolledBack(Exception):
    pass


class Leases:
    """The supervisor's side, for one worker. The worker numbers its transactions, so it can abandon one at any time."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._open: dict[int, _Lease] = {}

    async def step(self, number: int, method: str, *arguments: Any) -> Any:
        """Run one step of a transaction. `method` is `begin`, any of `Transaction`'s methods, or `commit`."""
        if method == "begin":
            self._open[number] = _Lease(self._pool, *arguments)
        try:
            return await self._open[number].step(method, arguments)
        finally:
            if method == "commit":
                self._open.pop(number, None)

    async def abandon(self, number: int) -> None:
        if lease := self._open.pop(number, None):
            lease.abandon()

    def abandon_all(self) -> None:
        while self._open:
            self._open.popitem()[1].abandon()


class _Lease:
    """A task holds the transaction open between its steps."""

    def __init__(self, pool: Pool, purpose: Purpose) -> None:
        self._steps: asyncio.Queue[tuple[str, tuple[object, ...], asyncio.Future[Any]]] = asyncio.Queue()
        self._is_between_steps = False
        self._task = asyncio.create_task(self._run(pool, purpose))
        self._task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def step(self, method: str, arguments: tuple[object, ...]) -> Any:
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._steps.put_nowait((method, arguments, reply))
        await asyncio.wait([reply, self._task], return_when=asyncio.FIRST_COMPLETED)
        return reply.result() if reply.done() else self._task.result()

    def abandon(self) -> None:
        """A rollback keeps the connection. Cancelling also stops a query, or the wait for a pool slot."""
        self._steps.put_nowait(("rollback", (), asyncio.get_running_loop().create_future()))
        if not self._is_between_steps:
            self._task.cancel()

    async def _run(self, pool: Pool, purpose: Purpose) -> None:
        async with pool.transaction(purpose) as transaction:
            while (step := await self._steps.get())[0] != "commit":
                method, arguments, reply = step
                if method == "rollback":
                    raise _RolledBack
                self._is_between_steps = False
                reply.set_result(None if method == "begin" else await getattr(transaction, method)(*arguments))
                self._is_between_steps = True


class LeasedDatabase:
    """The worker's side: a `Database` whose transactions the supervisor runs."""

    def __init__(self, leases: LeasesRpc) -> None:
        self._leases = leases
        self._numbers = itertools.count()

    @asynccontextmanager
    async def transaction(self, purpose: Purpose) -> AsyncIterator[Transaction]:
        number = next(self._numbers)
        try:
            await self._leases.step(number, "begin", purpose)
            yield _LeasedTransaction(self._leases, number)
            await self._leases.step(number, "commit")
        except BaseException:
            await self._leases.abandon(number)
            raise


class _LeasedTransaction(Transaction):
    def __init__(self, leases: LeasesRpc, number: int) -> None:
        self._leases, self._number = leases, number

    async def fetch(self, query: str, *parameters: object) -> FetchedRows:
        rows: FetchedRows = await self._leases.step(self._number, "fetch", query, *parameters)
        return rows

    async def allow_writes(self) -> None:
        await self._leases.step(self._number, "allow_writes")
