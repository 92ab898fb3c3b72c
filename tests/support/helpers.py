import socket
import ssl
from contextlib import contextmanager, suppress

import psycopg
import pytest

from weproxy.protocol import messages
from weproxy.server.startup import packet

UNHINTED = "computed without a hint"
HINTS = "SELECT string_agg(current_setting('weproxy.hint_' || slot, true), '') FROM generate_series(0, 99) slot"
LAST_VERSION = "SELECT max(xid::text::bigint) FROM weproxy.mirror_versions"
ADD_TWIN = "INSERT INTO weproxy.space_small SELECT %s, embedding, 9999 FROM weproxy.space_small WHERE word = %s"


class Client:
    """A psycopg connection that counts the questions which Postgres had to answer without a hint."""

    def __init__(self, url, **options):
        self.connection = psycopg.connect(
            url, autocommit=True, **{"options": "-c client_min_messages=debug1"} | options
        )
        self.notices = []
        self.connection.add_notice_handler(lambda notice: self.notices.append(notice.message_primary))
        self.execute = self.connection.execute

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.connection.close()

    @property
    def unhinted(self):
        return sum(UNHINTED in notice for notice in self.notices)

    def rows(self, sql, parameters=None, **options):
        return self.execute(sql, parameters, **options).fetchall()

    def literal(self, sql, parameters):
        return psycopg.ClientCursor(self.connection).mogrify(sql, parameters)

    def column(self, sql, parameters=None):
        return [row[0] for row in self.rows(sql, parameters)]

    def value(self, sql, parameters=None):
        ((value,),) = self.rows(sql, parameters)
        return value

    @contextmanager
    def only_hints(self):
        start = len(self.notices)
        yield
        assert [notice for notice in self.notices[start:] if UNHINTED in notice] == []

    def fast(self, sql, parameters=None, **options):
        with self.only_hints():
            return self.rows(sql, parameters, **options)

    def plain(self, sql, parameters=None):
        self.execute("SET weproxy.accelerate = off")
        try:
            return self.rows(sql, parameters)
        finally:
            self.execute("RESET weproxy.accelerate")

    def agreed(self, sql, parameters=None):
        """The rows of a statement, which must be accelerated and the same as without hints."""
        rows = self.fast(sql, parameters)
        before = self.unhinted
        assert_same(rows, self.plain(sql, parameters))
        assert self.unhinted > before, "the statement searches nothing, or the count of plain searches is broken"
        return rows

    def plan(self, sql, parameters=None):
        lines = self.column(f"EXPLAIN {sql}", parameters)
        return [line.removeprefix("weproxy: ") for line in lines if line.startswith("weproxy: ")]

    def error(self, sql, parameters=None, **options):
        with pytest.raises(psycopg.Error) as caught:
            self.execute(sql, parameters, **options)
        return caught.value.diag


def assert_same(rows, expected):
    """Equal, with scores within 1e-5."""
    assert rows == [tuple(pytest.approx(x, abs=1e-5) if isinstance(x, float) else x for x in row) for row in expected]


def is_accelerated(url, **options):
    """Whether a new client's search of the space `small` is hinted. Its answer must be right either way."""
    with Client(url, **options) as client:
        assert client.column("SELECT word FROM knn(%s, 2)", ["dog"]) == ["dogs", "pet"]
        return client.unhinted == 0


def refusal(url, **options):
    with pytest.raises(psycopg.OperationalError) as caught:
        psycopg.connect(url, **options)
    return str(caught.value)


def startup_packet(version=3 << 16, **parameters):
    pairs = "".join(f"{name}\0{value}\0" for name, value in parameters.items())
    return packet(version.to_bytes(4) + pairs.encode() + b"\0")


def dial(port):
    return socket.create_connection(("127.0.0.1", port), timeout=30)


def read_to_end(connection):
    received = b""
    with suppress(ConnectionResetError, ssl.SSLError):
        while data := connection.recv(1 << 16):
            received += data
    return received


class RawClient:
    """Writes protocol messages by hand, on a socket that libpq has logged in. It counts like `Client`."""

    def __init__(self, url, **options):
        self.connection = Client(url, **options).connection
        self.pid = self.connection.info.backend_pid
        self.unhinted = 0
        self.socket = socket.fromfd(self.connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        self.socket.settimeout(30)
        self._file = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for closable in (self._file, self.socket, self.connection):
            closable.close()

    def talk(self, *sent, readies=1):
        """The replies, up to so many ReadyForQuery messages."""
        self.send(*sent)
        return self.read("Z" * readies)

    def send(self, *sent):
        self.socket.sendall(b"".join(map(bytes, sent)))

    def read(self, until):
        """The replies as (tag, gist), until the tags of `until` have come in that order, or the connection ends."""
        replies = []
        while until and (header := self._file.read(5)):
            data = header + self._file.read(int.from_bytes(header[1:]) - 4)
            tag = chr(data[0])
            if tag == "N" and messages.fields(data)[b"V"] == b"DEBUG":
                self.unhinted += UNHINTED.encode() in data
            else:
                replies.append((tag, *_gist(tag, data)))
                until = until.removeprefix(tag)
        return replies


def _gist(tag, data):
    """A message without what differs between connections, such as process ids and the oids of temporary tables."""
    reader = messages.Reader(data)
    if tag in "EN":
        fields = messages.fields(data)
        return fields[b"C"].decode(), fields.get(b"P")
    if tag == "T":
        return ([(reader.string(), reader.take(18)[6:]) for _ in range(int.from_bytes(reader.take(2)))],)
    return (reader.values() if tag == "D" else data[9:] if tag == "A" else data[5:],)
