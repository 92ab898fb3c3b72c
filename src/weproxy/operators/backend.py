"""What the engine needs of a client's connection."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from weproxy.protocol.messages import Parameter, Row


@dataclass(frozen=True)
class Request:
    """A query of the proxy's own, in ASCII, that gives one row in binary."""

    sql: str
    parameters: Sequence[Parameter]

    @classmethod
    def of(cls, sql: str, *values: bytes | int) -> "Request":
        return cls(sql, [*map(Parameter.of, values)])


class Backend(Protocol):
    async def fetch(self, *requests: Request) -> list[Row]:
        """Run the requests in the client's transaction, hidden from it, in one round trip."""
