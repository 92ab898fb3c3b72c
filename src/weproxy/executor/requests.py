"""A client's whole request to run one statement, where that has arrived in one piece."""

from functools import lru_cache
from typing import NamedTuple

from weproxy.protocol import messages
from weproxy.protocol.messages import HEADER, PORTAL, SYNC, Bind

_QUERY, _PARSE, _BIND = b"QPB"
_ALL_ROWS = bytes(4)


class ClientRequest(NamedTuple):
    """A Query. Or else a Bind and its Execute, with any unnamed Parse before, Describe between and Sync after them."""

    data: bytes
    tags: bytes
    parse: bytes  # the whole message, or empty
    bind: Bind | None  # None for a Query
    tail: bytes  # the Describe and the Execute
    has_row_limit: bool = False

    @property
    def ends_batch(self) -> bool:
        return self.tags[-1] in b"QS"


def read_request(data: bytes, start: int) -> ClientRequest | None:
    """The message at `start` is whole."""
    tag, position, parse = data[start], start, b""
    if tag == _QUERY:
        return ClientRequest(data[start : end_of(data, start)], b"Q", b"", None, b"")
    if tag == _PARSE:
        parse = data[start : (position := end_of(data, start))]
        if parse[HEADER : HEADER + 1] != b"\0" or data[position : position + 1] != b"B":
            return None
    if (tail_start := end_of(data, position)) >= len(data):
        return None
    bind, tags, position = Bind.read(data[position:tail_start]), b"PB" if parse else b"B", tail_start
    describe, execute = _about(bind.portal)
    if data.startswith(describe, position):
        position, tags = position + len(describe), tags + b"D"
    end = position + len(execute) + len(_ALL_ROWS)
    if not data.startswith(execute, position) or end > len(data) or (parse and bind.statement):
        return None
    tail = data[tail_start:end]
    end, tags = (end + len(SYNC), tags + b"ES") if data.startswith(SYNC, end) else (end, tags + b"E")
    return ClientRequest(data[start:end], tags, parse, bind, tail, not tail.endswith(_ALL_ROWS))


def end_of(data: bytes, start: int) -> int:
    return start + 1 + int.from_bytes(data[start + 1 : start + HEADER])


@lru_cache(maxsize=64)
def _about(portal: bytes) -> tuple[bytes, bytes]:
    """Its Describe, and its Execute up to the row limit."""
    return messages.describe(PORTAL, portal), messages.execute(portal)[: -len(_ALL_ROWS)]
