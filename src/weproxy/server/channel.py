"""Calls between the supervisor and a worker, over a socket pair that only they hold."""

import asyncio
import itertools
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any


class Channel:
    """Awaiting a method of `other` runs the coroutine of that name on the object that the other end serves."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.other: Any = _Stub(self._call)
        self._reader, self._writer = reader, writer
        self._numbers = itertools.count()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self, served: object) -> None:
        """Answer the other end's calls on `served`, until either end closes."""
        try:
            with suppress(asyncio.IncompleteReadError, ConnectionError):
                while True:
                    size = int.from_bytes(await self._reader.readexactly(4))
                    self._receive(served, *pickle.loads(await self._reader.readexactly(size)))
        finally:
            self.close()
            for reply in self._replies.values():
                if not reply.done():
                    reply.set_exception(ConnectionResetError("the other process has ended"))

    def close(self) -> None:
        self._writer.close()

    async def _call(self, method: str, *arguments: object) -> Any:
        if self._writer.is_closing():
            raise ConnectionResetError("the other process has ended")
        number = next(self._numbers)
        self._replies[number] = asyncio.get_running_loop().create_future()
        self._send(number, method, arguments)
        try:
            return await self._replies[number]
        finally:
            del self._replies[number]

    def _receive(self, served: object, number: int, method: str | None, content: Any) -> None:
        if method:
            task = asyncio.create_task(self._answer(number, getattr(served, method)(*content)))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)
        elif (reply := self._replies.get(number)) and not reply.done():
            (reply.set_exception if isinstance(content, Exception) else reply.set_result)(content)

    async def _answer(self, number: int, work: Awaitable[object]) -> None:
        try:
            self._send(number, None, await work)
        except Exception as error:
            self._send(number, None, error)

    def _send(self, *message: object) -> None:
        data = pickle.dumps(message)
        if not self._writer.is_closing():
            self._writer.write(len(data).to_bytes(4) + data)


class _Stub:
    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)
