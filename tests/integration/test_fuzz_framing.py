"""Seeded fuzzing of a running proxy: garbage harms only its sender."""

import random
import socket
from contextlib import suppress

import pytest

from tests.support.damage import CONVERSATION, damaged
from tests.support.helpers import Client, RawClient, dial, read_to_end, startup_packet
from weproxy.protocol.framing import HEAD
from weproxy.protocol.messages import SYNC, message
from weproxy.server.startup import TLS_REQUEST

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]


def send_and_hang_up(connection, data):
    with suppress(OSError):
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
    return read_to_end(connection)


def test_garbage_ends_only_its_own_connection(proxy):
    chance, greeting = random.Random(0), TLS_REQUEST + startup_packet(user="owner") + message(b"p", b"SCRAM-SHA-256\0")
    with Client(proxy.url) as bystander:
        for _ in range(150):
            with dial(proxy.port) as connection:
                send_and_hang_up(connection, chance.choice([damaged(chance, greeting), chance.randbytes(50)]))
            with RawClient(proxy.url) as raw, suppress(OSError):
                # The zeros end the connection, unless a length swallows them.
                raw.send(damaged(chance, CONVERSATION), SYNC, bytes(2 * HEAD))
                raw.socket.settimeout(0.1)
                read_to_end(raw.socket)
        assert bystander.fast("SELECT word FROM knn('dog', 1)") == [("dogs",)]
        assert ("internal_errors", 0) in [row[:2] for row in bystander.rows("SHOW weproxy.stats")]
    proxy.assert_no_traceback()
