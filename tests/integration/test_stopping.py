"""A cancel request, a timeout or the client's leaving stops a probe, a search or a wait for a mirror."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import injections, rig
from tests.support.helpers import Client, RawClient
from tests.support.rig import wait_until
from weproxy.protocol import messages

pytestmark = pytest.mark.slow

# Left alone, each would run for longer than a test may, the search once it is prolonged.
SEARCH = (
    "SELECT count(analogy_3cosmul(word, 'king', n)) FROM weproxy.space_english, unnest('{a,b,c,d,e,f,g,h,i}'::text[]) n"
)
PROBE = "SELECT * FROM knn((SELECT max(a::text) FROM generate_series(1, 1e5) a, generate_series(1, 1e5) b), 1)"
PHASES = {
    SEARCH: "query LIKE '%%weproxy.match_values%%' AND wait_event = 'ClientRead'",
    PROBE: "query LIKE '%%weproxy.probe%%' AND wait_event IS NULL",
}
each_phase = pytest.mark.parametrize("sql", PHASES, ids=["search", "probe"])


@pytest.fixture(scope="module")
def pair(database, start_proxy):
    """With two workers, a cancel request reaches the one that does not have the client."""
    return start_proxy(
        database, "--workers", "2", inject=[injections.prolong_batches, injections.delay_cancel_requests]
    )


def await_phase(direct, pid, sql):
    query = f"SELECT FROM pg_stat_activity WHERE pid = %s AND {PHASES[sql]} AND now() - query_start > '300 ms'"
    wait_until(lambda: direct.rows(query, [pid]))


def is_resting(proxy):
    def ticks():
        return sum(
            int(field) for pid in proxy.workers for field in Path(f"/proc/{pid}/stat").read_text().split()[13:15]
        )

    before = ticks()
    time.sleep(0.2)
    return ticks() - before <= 2


@each_phase
def test_a_cancel_request(pair, direct, sql):
    with Client(pair.url) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(client.error, sql)
        await_phase(direct, client.connection.info.backend_pid, sql)
        assert sql == PROBE or not is_resting(pair)
        client.connection.cancel_safe()
        assert running.result().message_primary == "canceling statement due to user request"
        assert client.fast("SELECT word FROM knn('dog', 1)") == [("dogs",)]
        wait_until(lambda: is_resting(pair))


def test_a_cancel_request_that_is_slow_to_reach_postgres_spares_the_next_statement(pair, direct):
    with Client(pair.url) as client, ThreadPoolExecutor() as pool:
        running = pool.submit(lambda: (client.error(SEARCH).sqlstate, client.value("SELECT 1 FROM pg_sleep(0.6)")))
        await_phase(direct, client.connection.info.backend_pid, SEARCH)
        client.connection.cancel_safe()
        assert running.result() == ("57014", 1)


@each_phase
@pytest.mark.parametrize("prepare", [False, True])
def test_statement_timeout(pair, sql, prepare):
    with Client(pair.url) as client:
        client.execute("BEGIN; SET LOCAL statement_timeout = '700ms'")
        error = client.error(sql, prepare=prepare)
        assert (error.sqlstate, error.message_primary) == ("57014", "canceling statement due to statement timeout")
        assert client.error("SELECT 1").sqlstate == "25P02"
        wait_until(lambda: is_resting(pair))


@pytest.fixture
def with_transaction_timeout(pair, direct):
    if not direct.value("SELECT current_setting('transaction_timeout', true)"):
        pytest.skip("transaction_timeout came with Postgres 17")
    return lambda: Client(pair.url, options="-c transaction_timeout=1s -c client_min_messages=debug1")


@each_phase
@pytest.mark.parametrize("prepare", [False, True])
def test_transaction_timeout_ends_the_session(pair, with_transaction_timeout, sql, prepare):
    with with_transaction_timeout() as client:
        error = client.error(sql, prepare=prepare)
        assert (error.severity, error.sqlstate) == ("FATAL", "25P04")
        wait_until(lambda: is_resting(pair))


def test_transaction_timeout_counts_neither_idle_time_nor_other_transactions(with_transaction_timeout):
    ask = "SELECT word FROM knn('dog', 1)"
    ways = [
        lambda client: client.fast(ask),
        lambda client: client.fast(ask, prepare=True),
        lambda client: client.execute(f"{ask}; {ask}"),
        lambda client: client.execute(f"PREPARE p AS {ask}"),
        lambda client: client.connection.pgconn.prepare(b"p", ask.encode()),
        lambda client: client.error("SELECT * FROM knn('dog', 1, context => 'none such')"),
        lambda client: client.rows("SHOW weproxy.stats"),
    ]
    with ExitStack() as stack:
        clients = [stack.enter_context(with_transaction_timeout()) for _ in ways]
        for way, client in zip(ways, clients, strict=True):
            way(client)
        time.sleep(1.2)
        assert [client.fast(ask) for client in clients] == [[("dogs",)]] * len(ways)
        clients[0].execute(f"{ask}, pg_sleep(0.4); COMMIT;" * 3)


@each_phase
def test_the_client_leaves(pair, direct, sql):
    with RawClient(pair.url) as raw:
        raw.send(messages.query(sql.encode()))
        await_phase(direct, raw.pid, sql)
        raw.socket.shutdown(socket.SHUT_RDWR)
        wait_until(lambda: not direct.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [raw.pid]))
        wait_until(lambda: is_resting(pair))


def test_a_long_search_stalls_nobody(pair, direct):
    with RawClient(pair.url) as raw, Client(pair.url), Client(pair.url) as on_the_same_worker:
        raw.send(messages.query(SEARCH.encode()))
        await_phase(direct, raw.pid, SEARCH)
        assert on_the_same_worker.fast("SELECT word FROM knn('dog', 1)") == [("dogs",)]


def test_each_statement_of_a_script_or_pipeline_has_its_own_time(client):
    client.execute("SET statement_timeout = '500ms'")
    nap, ask = "SELECT pg_sleep(0.3)", "SELECT word FROM knn('dog', 1)"
    with client.only_hints():
        assert client.execute("; ".join([ask, nap, nap, ask])).fetchall() == [("dogs",)]
        with client.connection.pipeline():
            *_, last = [client.execute(sql, prepare=True) for sql in (ask, nap, nap, ask)]
        assert last.fetchall() == [("dogs",)]


def test_a_cancel_request_spares_a_search_that_waits_its_turn(proxy, direct):
    def replies():
        with RawClient(proxy.url) as raw:
            raw.send(messages.query(b"SELECT pg_sleep(60)"), messages.query(b"SELECT word FROM knn('dog', 1)"))
            sleeping = "SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND pid = %s"
            wait_until(lambda: direct.rows(sleeping, [raw.pid]))
            raw.connection.cancel_safe()
            return [reply[1] for reply in raw.read("ZZ") if reply[0] in "ED"]

    # Postgres signals a backend and then its process group, and the second signal may hit the next statement.
    assert wait_until(lambda: replies() == ["57014", [b"dogs"]])


def test_a_wait_for_a_mirror_is_stopped_too(small, tmp_path):
    options = {"inject": [injections.never_finish_a_mirror], "always_accelerate": True}
    with rig.proxy(small, tmp_path, is_awaited=False, **options) as running, Client(running.url) as client:
        client.execute("SET statement_timeout = '300ms'")
        assert client.error("SELECT * FROM knn('dog', 1)").sqlstate == "57014"
