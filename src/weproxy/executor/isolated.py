"""Hidden queries for a cached plan, which runs before the role's rights on our schema have been checked."""

from collections.abc import Mapping

from weproxy.errors import StatementError
from weproxy.executor.attempts import RELEASE, SAVEPOINT, Messages, roll_back_to_savepoint
from weproxy.executor.exchange import CLOSE, Aborted, Exchange, Hidden, encode
from weproxy.executor.reading import codec_of
from weproxy.operators.backend import Request
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Row

_ERROR = ord("E")


class IsolatedBackend:
    """Each fetch is a batch of its own. Its error is undone and raised here, and the client's transaction goes on.

    The session must be settled, so that the Sync commits nothing of the client's.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._session = exchange, exchange.session

    async def fetch(self, *requests: Request) -> list[Row]:
        batch = Messages.of(*encode(*requests))
        undoable = range(len(batch.tags) + 1)
        if self._session.status == b"T":
            batch = SAVEPOINT.then(batch).then(RELEASE)
            undoable = range(len(SAVEPOINT.tags), len(batch.tags) - len(CLOSE))
        self._session.send_request(batch.data + SYNC, batch.tags + b"S", reply := _Reply(undoable))
        await self._exchange.await_ready()
        if reply.has_failed:
            raise Aborted(is_ours=True)
        if not reply.error:
            return reply.rows
        if self._session.status == b"E":
            await roll_back_to_savepoint(self._exchange)
        message = reply.error[b"M"].decode(codec_of(self._session.settings), "replace")
        raise StatementError(reply.error[b"C"].decode(), message, "")


class _Reply(Hidden):
    """Keeps back an error at one of the `undoable` positions in the batch. A cancel can hit the savepoint itself."""

    def __init__(self, undoable: range) -> None:
        super().__init__()
        self.error: Mapping[bytes, bytes] = {}
        self._undoable, self._finished = undoable, 0

    def receive(self, tag: int, data: bytes) -> bytes:
        fields = messages.fields(data) if tag == _ERROR and self._finished in self._undoable else {}
        if fields.get(b"V") == b"ERROR":
            self.error = fields
            return b""
        return super().receive(tag, data)

    def finish(self, is_answered: bool) -> None:
        self._finished += 1
