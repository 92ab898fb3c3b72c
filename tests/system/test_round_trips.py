"""One round trip behind PgBouncer and on a replica."""

from contextlib import ExitStack

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support import rig, steady
from tests.support.helpers import Client, RawClient
from tests.support.programs import require
from tests.support.steady import COUNTED, ROW_KEYS, VECTORS, assert_one_trip, search_and_compare, steady_traffic
from weproxy.protocol.messages import FLUSH, STATEMENT, SYNC, Bind, Parse, describe, execute

PHRASES = ["dog", "red wine", "café music", "king", "The Big House", "river", "naïve cat"]


@pytest.fixture(scope="module")
def url(small, real_vectors):
    return steady.fill(small, real_vectors)


@pytest.fixture
def vectors(real_vectors):
    return real_vectors[1][-40:]


@pytest.fixture
def pooled(cluster, url, tmp_path):
    """It hands out its server connections in turns, so each transaction gets another."""
    require(rig.PGBOUNCER, "PgBouncer")
    with (
        rig.pgbouncer(cluster, url, default_pool_size=2, server_round_robin=1) as bouncer,
        steady.tapped_proxy(url, tmp_path, backend=bouncer) as proxy,
    ):
        with Client(bouncer, options="") as one, Client(bouncer, options="") as other, one.connection.transaction():
            assert one.value("SELECT pg_backend_pid()") != other.value("SELECT pg_backend_pid()")
        yield proxy


@pytest.mark.parametrize("form", ["binary", "literal"])
def test_behind_pgbouncer_nothing_takes_room_among_its_prepared_statements(pooled, url, vectors, form):
    with steady.connect(pooled.url, options="", prepare_threshold=None) as client, steady.connect(url) as direct:
        for run, values in (
            (search_and_compare(client, direct, VECTORS[form]), vectors),
            (lambda text: client.rows("SELECT * FROM knn(%s, 3)", [text]), PHRASES),
        ):
            traffic = steady_traffic(pooled, run, values)
            assert_one_trip(traffic, parses=2)  # the stand-in, and the check of its names
            assert {parse.name for parse in traffic.parses} == {b""}


@pytest.mark.parametrize("form", ROW_KEYS)
def test_behind_pgbouncer_a_subquerys_vector_may_come_from_another_connection(pooled, url, form):
    with steady.connect(pooled.url, options="", prepare_threshold=None) as client, steady.connect(url) as direct:
        traffic = steady_traffic(pooled, search_and_compare(client, direct, ROW_KEYS[form]), range(1, 40))
    assert traffic.trips == 2 * COUNTED


def test_the_checked_path_sends_pgbouncer_few_texts_under_a_name(pooled, vectors):
    with steady.connect(pooled.url, options="", prepare_threshold=None) as client, pooled.tap.counting() as traffic:
        for vector in vectors[:12]:
            sql, _ = VECTORS["literal"](vector)
            assert len(client.rows(sql.replace("SELECT id", "SELECT random()"), binary=True)) == 10
    assert len({parse.sql for parse in traffic.parses if parse.name}) < 10


def test_a_named_statement_whose_stand_in_is_on_another_server_connection(pooled, url, vectors):
    """This PgBouncer keeps no prepared statements, so a client can use one only within a transaction."""
    with steady.connect(pooled.url, options="", prepare_threshold=None) as client, steady.connect(url) as direct:
        pgconn, sql = client.connection.pgconn, steady.TOP.format("$1")
        for number, vector in enumerate(vectors[:8]):
            with client.connection.transaction():
                pgconn.prepare(name := b"s%d" % number, sql.encode())
                result = pgconn.exec_prepared(name, [steady.text_of(vector).encode()])
            assert [(int(result.get_value(row, 0)),) for row in range(10)] == direct.rows(*VECTORS["binary"](vector))
    counts = steady.statistics(pooled.url + "?options=")
    assert (counts["accelerated_statements"], counts["retried_statements"]) == (8, 1)


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("is_subquery", [False, True])
def test_behind_pgbouncer_a_statement_outlasts_the_wait_for_its_bind(pooled, url, vectors, is_subquery, is_named):
    """As from asyncpg, whose Flush keeps the server connection only until the next Sync."""
    sql = (steady.LIKE_A_ROW if is_subquery else steady.TOP).format("$1")

    def search(client, name, value):
        client.send(Parse(name, sql.encode(), ()), describe(STATEMENT, name), FLUSH)
        return client.read("T") + client.talk(Bind(b"", name, [], [value.encode()], []), execute(b""), SYNC)

    with RawClient(pooled.url, options="") as client, RawClient(url) as direct:
        for number, vector in enumerate(vectors[:12], 1):
            name, value = b"s%d" % number * is_named, str(number) if is_subquery else steady.text_of(vector)
            assert search(client, name, value) == search(direct, name, value)
    counts = steady.statistics(pooled.url + "?options=")
    assert (counts["accelerated_statements"], counts["retried_statements"]) == (12, 0)


def test_on_a_replica_that_lags(cluster, url, vectors, tmp_path):
    with ExitStack() as stack:
        replica = stack.enter_context(rig.standby(cluster))
        on_replica = replica.url(conninfo_to_dict(url)["dbname"], "owner")
        proxy = stack.enter_context(steady.tapped_proxy(url, tmp_path, backend=on_replica))
        client, direct, writer = (stack.enter_context(steady.connect(some)) for some in (proxy.url, on_replica, url))
        admin, search = (
            stack.enter_context(Client(replica.url())),
            search_and_compare(client, direct, VECTORS["binary"], prepare=True),
        )
        client.await_mirror(*VECTORS["binary"](vectors[0]))
        assert_one_trip(steady_traffic(proxy, search, vectors))
        assert_one_trip(steady_traffic(proxy, lambda text: client.rows("SELECT * FROM knn(%s, 3)", [text]), PHRASES))

        admin.execute("SELECT pg_wal_replay_pause()")
        rig.wait_until(lambda: admin.value("SELECT pg_get_wal_replay_pause_state()") == "paused")
        ((nearest,), *_) = direct.rows(*VECTORS["binary"](vectors[0]))
        writer.execute("DELETE FROM items WHERE id = %s", [nearest])
        rig.wait_until(lambda: f"{steady.ROWS - 1:,} vectors" in client.verdict(*VECTORS["binary"](vectors[0])))
        assert_one_trip(steady_traffic(proxy, search, vectors[:1]))
        assert client.rows(*VECTORS["binary"](vectors[0]))[0] == (nearest,)
        like_a_row = search_and_compare(client, direct, ROW_KEYS["parameter"], prepare=True)
        assert steady_traffic(proxy, like_a_row, [nearest]).trips == 2 * COUNTED


def test_a_commit_that_does_not_show_in_the_text_of_a_replicas_snapshot(cluster, url, vectors, tmp_path):
    search = VECTORS["binary"](vectors[1])
    with ExitStack() as stack:
        on_replica = stack.enter_context(rig.standby(cluster)).url(conninfo_to_dict(url)["dbname"], "owner")
        proxy = stack.enter_context(steady.tapped_proxy(url, tmp_path, backend=on_replica))
        client, direct, oldest, writer, newest = (
            stack.enter_context(steady.connect(some)) for some in (proxy.url, on_replica, url, url, url)
        )
        client.await_mirror(*search)
        oldest.execute("BEGIN; SELECT pg_current_xact_id()")
        writer.execute(f"BEGIN; DELETE FROM items WHERE id = {direct.rows(*search)[0][0]}")
        newest.execute("CREATE TABLE later ()")
        rig.wait_until(lambda: direct.value("SELECT to_regclass('later')"))
        steady_traffic(proxy, search_and_compare(client, direct, VECTORS["binary"], prepare=True), vectors[1:2])
        before = direct.rows(*search)
        writer.execute("COMMIT")
        while (after := direct.rows(*search)) == before:  # without a pause, so that the mirror is still behind
            pass
        assert client.rows(*search, prepare=True) == after
