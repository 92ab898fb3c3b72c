"""Past a limit comes a quick, clear error, and data of any size passes in flat memory."""

import threading
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.grammar import nested
from tests.support.helpers import Client, RawClient, dial, read_to_end, refusal, startup_packet
from tests.support.rig import wait_until
from weproxy.executor.reading import LONGEST_READ
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Bind, Parse
from weproxy.server.startup import packet

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

MB = 1 << 20


@pytest.fixture(scope="module")
def strict(small, start_proxy):
    return start_proxy(small, workers=2, max_clients=3, login_timeout=1)


def test_max_clients_counts_all_workers_and_spares_cancel_requests(strict):
    with ExitStack() as stack:
        sleeper, watcher = stack.enter_context(RawClient(strict.url)), stack.enter_context(Client(strict.url))
        with Client(strict.url):
            assert "too many clients" in refusal(strict.url)
            sleeper.send(messages.query(b"SELECT pg_sleep(60)"))
            wait_until(lambda: watcher.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
            sleeper.connection.cancel_safe()
            assert ("E", "57014", None) in sleeper.read("Z")
        wait_until(lambda: ("clients", 2) in [row[:2] for row in watcher.rows("SHOW weproxy.stats")])
        assert stack.enter_context(Client(strict.url)).value("SELECT 1") == 1


def test_a_login_has_a_deadline_and_a_session_has_none(strict):
    with Client(strict.url) as client, dial(strict.port) as silent, dial(strict.port) as hesitant:
        hesitant.sendall(startup_packet(user="owner"))
        assert read_to_end(silent) == b""
        assert b"login_timeout" in read_to_end(hesitant)
        assert client.value("SELECT 1") == 1


def test_oversized_packets_before_login_are_not_waited_for(proxy):
    for sent in (packet(bytes(20_000))[:8], startup_packet(user="owner") + b"p\x10\0\0\0" + bytes(1 << 16)):
        with dial(proxy.port) as connection:
            connection.sendall(sent)
            assert b"SCRAM" in (reply := read_to_end(connection)) or reply == b""


def test_a_client_that_has_not_logged_in_cannot_pile_up_bytes(private):
    with dial(private.port) as connection, pytest.raises(TimeoutError):
        connection.settimeout(1)
        connection.sendall(startup_packet(user="owner") + SYNC)
        for _ in range(100):
            connection.sendall(bytes(MB))


@pytest.mark.parametrize(
    ("sql", "limit"),
    [
        ("SELECT count(*) FROM weproxy.space_english s, knn(s.word, 5000)", "3,000,000 rows"),
        ("SELECT count(*) FROM knn_batch((SELECT 'dog ' || generate_series(1, 250000)), 1)", "200,000 distinct values"),
        (
            "WITH s AS (SELECT word FROM weproxy.space_english) SELECT * FROM knn_join((TABLE s), 5000, (TABLE s))",
            "3,000,000 rows",
        ),
    ],
)
def test_work_past_the_limits_is_refused(client, sql, limit):
    error = client.error(sql)
    assert error.sqlstate == "54000"
    assert limit in error.message_primary
    assert client.plan(sql)[0].partition(": ")[2].startswith("refused, because")


def test_a_statement_that_needs_little_of_such_work_succeeds(client):
    sql = "SELECT t.word FROM weproxy.space_english s, knn(s.word, 5000) t"
    with client.connection.transaction():
        client.execute(f"DECLARE some_rows CURSOR FOR {sql}")
        assert len(client.rows("FETCH 6000 some_rows")) == 6000


def test_any_k_is_allowed(client):
    assert client.fast("SELECT count(*) FROM knn('dog', 9223372036854775807)") == [(19_999,)]


def test_sql_past_the_size_limit_is_forwarded_untouched(client):
    def padded(sql, size):
        return " " * (size - len(sql)) + sql

    assert client.fast(padded("SELECT word FROM knn('dog', 1)", LONGEST_READ - 100)) == [("dogs",)]
    assert client.error(padded("SELECT word FROM knn('dog', 1)", LONGEST_READ + 1)).sqlstate == "42883"
    assert client.rows(padded("SELECT word FROM weproxy.knn('dog', 1)", LONGEST_READ + 1)) == [("dogs",)]


@contextmanager
def flat_memory(proxy):
    start, peak, is_over = proxy.memory(), 0, threading.Event()

    def watch():
        nonlocal peak
        while not is_over.wait(0.02):
            peak = max(peak, proxy.memory())

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
    assert 0 < peak < start + 20


def await_stall(direct, pid, event):
    """Until Postgres has been waiting for that on many looks in a row."""
    query = "SELECT pg_sleep(0.01) FROM pg_stat_activity WHERE pid = %s AND wait_event = %s"
    wait_until(lambda: all(direct.rows(query, [pid, event]) for _ in range(30)))


@pytest.mark.parametrize("sql", ["{}", "COPY ({}) TO STDOUT"], ids=["rows", "copy"])
def test_two_gigabytes_go_to_a_slow_reader(private, sql):
    rows = "SELECT repeat('x', 1 << 20) FROM generate_series(1, 2048), knn('dog', 1)"
    with RawClient(private.url) as raw, Client(private.database) as direct, flat_memory(private):
        raw.send(messages.query(sql.format(rows).encode()), messages.message(b"X"))
        await_stall(direct, raw.pid, "ClientWrite")
        assert sum(map(len, iter(lambda: raw.socket.recv(MB), b""))) > 2048 * MB


def test_two_gigabytes_go_to_a_slow_server(private):
    with Client(private.url) as client, flat_memory(private):
        client.execute("CREATE TEMP TABLE sink (line text)")
        with client.connection.cursor().copy("COPY sink FROM STDIN (FORMAT binary) WHERE line = ''") as copy:
            for _ in range(2048):
                copy.write_row(["x" * MB])


def test_a_huge_parameter_is_not_held(private):
    with RawClient(private.url) as raw, flat_memory(private):
        bind = Bind(b"", b"", [1], [bytes(200 * MB)], [])
        replies = raw.talk(Parse(b"", b"SELECT length($1::bytea)", []), bind, messages.execute(b""), SYNC)
        assert ("D", [b"%d" % (200 * MB)]) in replies


def test_postgres_gets_a_statement_past_a_limit_untouched(client):
    sql = f"SELECT current_query(), weproxy.cosine_similarity('dog', {nested('(@)', 200, repr('dog'))})"
    assert client.rows(sql) == [(sql, 1.0)]
    assert client.error("SELECT embed('dog') FROM " + nested("(SELECT FROM @) s", 20_000, "fruit")).sqlstate == "42601"
    assert client.fast("SELECT analogy('man', 'king', 'woman')") == [("queen",)]
