"""Several proxies, a streaming replica, and PgBouncer before or behind the proxy."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support import rig
from tests.support.helpers import ADD_TWIN, LAST_VERSION, Client
from tests.support.programs import require
from tests.support.rig import wait_until

NEAREST = "SELECT word FROM knn(%s, 1)"


def test_two_proxies_see_each_others_writes_and_rules(private, tmp_path):
    (tmp_path / "pets.toml").write_text('[context.pets]\nspace = "small"\naliases = { rex = "dog" }\n')
    with rig.proxy(private.database, tmp_path / "cache", rules=tmp_path) as second:
        clients = Client(private.url), Client(second.url)
        for (writer, reader), word in zip((clients, clients[::-1]), ("king", "river"), strict=True):
            writer.execute(ADD_TWIN, [f"twin {word}", word])
            assert reader.fast(NEAREST, [word]) == [(f"twin {word}",)]
            assert reader.fast("SELECT word FROM knn('rex', 1, context => 'pets')") == [("dogs",)]


@pytest.fixture(scope="module")
def primary(load_small):
    with rig.postgres(fsync="off") as cluster:
        load_small(cluster.url())
        yield cluster


def test_clients_of_a_lagging_replica_get_its_rows_while_mirrors_follow_the_primary(primary, tmp_path):
    def replayed():
        return client.value(
            "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", [writer.value("SELECT pg_current_wal_lsn()")]
        )

    with ExitStack() as stack:
        replica = stack.enter_context(rig.standby(primary))
        running = stack.enter_context(rig.proxy(primary.url(), tmp_path, "--backend", f"port={replica.port}"))
        client, writer = stack.enter_context(Client(running.url)), stack.enter_context(Client(primary.url()))
        wait_until(replayed)
        old = client.agreed("SELECT q, word FROM unnest('{king, dog, river}'::text[]) q, knn(q, 2)")
        assert client.error("CREATE TABLE t AS SELECT analogy('man', 'king', 'woman')").sqlstate == "25006"

        client.execute("SELECT pg_wal_replay_pause()")
        wait_until(lambda: client.value("SELECT pg_get_wal_replay_pause_state()") == "paused")
        version = writer.value(LAST_VERSION)
        with writer.connection.transaction():
            writer.execute(ADD_TWIN, ["twin", "king"])
            writer.execute("DELETE FROM weproxy.space_small WHERE word IN ('dogs', 'river')")
        wait_until(lambda: writer.value(LAST_VERSION) > version)
        assert client.agreed("SELECT q, word FROM unnest('{king, dog, river}'::text[]) q, knn(q, 2)") == old

        client.execute("SELECT pg_wal_replay_resume()")
        wait_until(replayed)
        assert [client.fast(NEAREST, [word]) for word in ("king", "dog", "river")] == [[("twin",)], [("pet",)], []]


@pytest.fixture(scope="module", params=["before", "behind", "behind, for the mirrors too"])
def pooled(request, cluster, new_database, load_small, tmp_path_factory):
    """The URL of a chain with PgBouncer in it, which has fewer server connections than the tests have clients."""
    require(rig.PGBOUNCER, "PgBouncer")
    load_small(url := new_database())
    cache = tmp_path_factory.mktemp("cache")
    with Client(url) as owner, ExitStack() as stack:
        for setting in ("client_min_messages = debug1", "statement_timeout = '20s'"):
            owner.execute(f"ALTER DATABASE {conninfo_to_dict(url)['dbname']} SET {setting}")
        owner.execute("CREATE TABLE found (q text, word text)")
        if request.param == "before":
            running = stack.enter_context(rig.proxy(url, cache))
            entrance = stack.enter_context(rig.pgbouncer(cluster, running.url, default_pool_size=3))
        else:
            bouncer = stack.enter_context(rig.pgbouncer(cluster, url, default_pool_size=3))
            database = url if request.param == "behind" else bouncer
            entrance = (running := stack.enter_context(rig.proxy(database, cache, backend=bouncer))).url
        yield entrance
        running.assert_no_traceback()


def pool_client(url):
    return Client(url, options="", prepare_threshold=None)


def test_pooled_clients_get_their_own_hinted_answers(pooled, real_vectors):
    words = [word for word in real_vectors[0][1000:1100] if word.isalpha()]
    with pool_client(pooled) as client:
        expected = dict(client.rows("SELECT query, target FROM knn_batch(%s, 1)", [words]))
        with client.connection.transaction():
            assert dict(client.plain("SELECT query, target FROM knn_batch(%s, 1)", [words])) == expected
        assert client.unhinted == len(words)

    def work(seed):
        chance = random.Random(seed)
        with pool_client(pooled) as client, client.only_hints():
            for word in chance.choices(words, k=8):
                literal, padding = client.literal(NEAREST, [word]), " " * chance.randrange(20_000)
                assert client.column(NEAREST, [word]) == client.column(literal + padding) == [expected[word]]
                assert client.execute(f"{literal}; {literal}").fetchall() == [(expected[word],)]
                with client.connection.transaction():
                    assert client.column(literal) == [expected[word]]
                client.execute(f"INSERT INTO found SELECT '{word}', * FROM ({literal}) nearest")
                assert client.error(f"{literal} WHERE 1 / 0 = 1").sqlstate == "22012"
                assert client.connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
                with client.connection.pipeline() as pipeline:
                    first = client.execute(NEAREST, [word])
                    pipeline.sync()
                    second = client.execute(NEAREST, [word])
                assert first.fetchall() == second.fetchall() == [(expected[word],)]

    list(ThreadPoolExecutor(8).map(work, range(8), timeout=60))  # on a time-out, the fixture's end frees the threads
    with pool_client(pooled) as client:
        rows = client.rows("TABLE found")
        assert len(rows) == 8 * 8
        assert set(rows) <= expected.items()
        assert client.rows("SELECT name FROM pg_prepared_statements WHERE name !~ '^weproxy_'") == []


def test_pooled_clients_see_writes_and_can_cancel(pooled):
    with pool_client(pooled) as client, pool_client(pooled) as other, ThreadPoolExecutor() as pool:
        other.execute(ADD_TWIN, ["twin", "king"])
        assert client.fast(NEAREST, ["king"]) == [("twin",)]
        wait_until(lambda: "4,001 vectors" in client.plan(NEAREST, ["king"])[0])
        probing = pool.submit(
            client.error,
            "SELECT * FROM knn((SELECT max(a + b)::text FROM generate_series(1, 1e5) a, generate_series(1, 1e5) b), 1)",
        )
        running = "SELECT FROM pg_stat_activity WHERE query LIKE 'SELECT weproxy.probe%' AND state = 'active'"
        wait_until(lambda: other.rows(running))
        client.connection.cancel_safe()
        assert probing.result().message_primary == "canceling statement due to user request"
