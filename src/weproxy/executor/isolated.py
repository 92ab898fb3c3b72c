"""Hidden queries for a cached plan, which runs before the role's rights on our schema have been checked."""

from weproxy.errors import StatementError
from weproxy.executor.attempts import RELEASE, SAVEPOINT, Messages, roll_back_to_savepoint
from weproxy.executor.exchange import Exchange, Hidden, encode
from weproxy.operators.backend import Request
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Row

_ERROR = ord("E")


class IsolatedBackend:
    """Each fetch is a batch of its own. If it fails, the client sees nothing, and its transaction goes on.

    The session must be settled, so that the Sync commits nothing of the client's.
    """

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._session = exchange, exchange.session

    async def fetch(self, *requests: Request) -> list[Row]:
        batch, reply = Messages.of(*encode(*requests)), _Reply()
        if self._session.status == b"T":
            batch = SAVEPOINT.then(batch).then(RELEASE)
        self._session.send_request(batch.data + SYNC, batch.tags + b"S", reply)
        await self._exchange.await_ready()
        if reply.error is None:
            return reply.rows
        if self._session.status == b"E":
            await roll_back_to_savepoint(self._exchange)
        raise reply.error


class _Reply(Hidden):
    error: StatementError | None = None

    def receive(self, tag: int, data: bytes) -> bytes:
        if tag == _ERROR and (fields := messages.fields(data)).get(b"V") == b"ERROR":
            self.error = StatementError(fields[b"C"].decode(), fields[b"M"].decode(errors="replace"), "")
            return b""
        return super().receive(tag, data)
