import socket
import time
from contextlib import contextmanager

import psycopg
import pytest

from weproxy.wire import messages

UNHINTED = "computed without a hint"


class Client:
    """A psycopg connection that counts the questions which Postgres had to answer without a hint."""

    def __init__(self, url, **options):
        self.connection = psycopg.connect(url, autocommit=True, options="-c client_min_messages=debug1", **options)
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


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return result


class RawClient:
    """Writes protocol messages by hand, on a socket that libpq has logged in. It counts like `Client`."""

    def __init__(self, url, **options):
        self._connection = psycopg.connect(url, autocommit=True, options="-c client_min_messages=debug1", **options)
        self.pid = self._connection.info.backend_pid
        self.unhinted = 0
        self._socket = socket.fromfd(self._connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        self._socket.settimeout(30)
        self._file = self._socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for closable in (self._file, self._socket, self._connection):
            closable.close()

    def talk(self, *sent, readies=1):
        """The replies, up to so many ReadyForQuery messages."""
        self.send(*sent)
        return self.read("Z" * readies)

    def send(self, *sent):
        self._socket.sendall(b"".join(map(bytes, sent)))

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
