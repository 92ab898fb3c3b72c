import socket
import time
from contextlib import contextmanager

import psycopg
import pytest

from weproxy.wire import messages

_UNHINTED = "computed without a hint"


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
        return sum(_UNHINTED in notice for notice in self.notices)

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
        assert [notice for notice in self.notices[start:] if _UNHINTED in notice] == []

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
    """Writes protocol messages by hand, on a socket that libpq has logged in."""

    def __init__(self, url):
        self._connection = psycopg.connect(url, autocommit=True)
        self._socket = socket.fromfd(self._connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)
        self._socket.settimeout(30)
        self._file = self._socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for closable in (self._file, self._socket, self._connection):
            closable.close()

    def talk(self, *sent, readies=1):
        """The replies as (tag, gist), up to so many ReadyForQuery messages."""
        self._socket.sendall(b"".join(map(bytes, sent)))
        replies = []
        while readies:
            header = self._file.read(5)
            data = header + self._file.read(int.from_bytes(header[1:]) - 4)
            tag = chr(data[0])
            readies -= tag == "Z"
            if tag in "EN":
                fields = messages.fields(data)
                replies.append((tag, fields[b"C"].decode(), fields.get(b"P")))
            else:
                replies.append(
                    (tag, messages.Reader(data).values() if tag == "D" else data[5:] if tag in "CZd" else None)
                )
        return replies
