"""A relay for between the proxy and Postgres, which counts the round trips and Parses of clients' connections."""

import select
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from weproxy.protocol.messages import Parse

_QUIET_SECONDS = 0.01  # replies are held back until the proxy has sent nothing for so long, and so must be waiting


@dataclass
class Traffic:
    trips: int = 0
    parses: list = field(default_factory=list)  # the Parse messages
    queries: list = field(default_factory=list)  # the text of each Query
    executes: int = 0

    @property
    def planned(self):
        """The Parses of statements that need a plan."""
        return [parse for parse in self.parses if not parse.sql.startswith((b"SAVEPOINT", b"RELEASE"))]


class Wiretap:
    def __init__(self, listener, port):
        self.port, self._listener, self._upstream = listener.getsockname()[1], listener, port
        self._traffic = None

    @contextmanager
    def counting(self):
        self._traffic = traffic = Traffic()
        try:
            yield traffic
        finally:
            self._traffic = None

    def serve(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, proxy):
        sent, replies, is_waited_for = bytearray(), b"", False
        with proxy, socket.create_connection(("127.0.0.1", self._upstream)) as server, suppress(OSError):
            for end in (proxy, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                ready, _, _ = select.select(
                    [proxy, server], [], [], _QUIET_SECONDS * bool(self._traffic) if replies else None
                )
                if not ready:
                    if self._traffic:
                        self._traffic.trips += is_waited_for
                    proxy.sendall(replies)
                    replies, is_waited_for = b"", False
                for end in ready:
                    if not (data := end.recv(1 << 20)):
                        return proxy.sendall(replies)
                    if end is server:
                        replies += data
                    else:
                        sent += data
                        self._take_messages(sent)
                        server.sendall(data)
                        is_waited_for = True
        return None

    def _take_messages(self, sent):
        while len(sent) >= 5:
            has_tag = sent[0] != 0  # the packets of a start-up have none
            if len(sent) < (end := has_tag + int.from_bytes(sent[has_tag : has_tag + 4])):
                return
            message, sent[:end] = bytes(sent[:end]), b""
            if traffic := self._traffic:
                traffic.parses += [Parse.read(message)] if message[:1] == b"P" else []
                traffic.queries += [message[5:-1]] if message[:1] == b"Q" else []
                traffic.executes += message[:1] == b"E"


@contextmanager
def wiretap(port):
    """Give its `port` to the proxy as `backend`."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=(tap := Wiretap(listener, port)).serve, daemon=True).start()
        yield tap
        listener.shutdown(socket.SHUT_RDWR)
