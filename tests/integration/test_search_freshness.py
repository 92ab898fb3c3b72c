"""An accelerated pgvector search sees exactly its own snapshot."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support import rig
from tests.support.helpers import LAST_VERSION
from tests.support.items import (
    TOP_10,
    Searcher,
    accelerated,
    attach,
    await_poll,
    copy_rows,
    find_pgvector,
    open_shop,
    text_of,
)
from tests.support.programs import skip_if_pgvector_lacks
from tests.support.rig import wait_until

pytestmark = pytest.mark.slow

NEAREST = "SELECT id FROM items WHERE id <> 0 ORDER BY embedding <=> %s::vector, id LIMIT 5"
FILTERED = """SELECT i.id FROM items i JOIN categories c ON c.id = category WHERE c.name = 'c3' AND i.id %% {} = 3
              ORDER BY embedding <=> %s::vector, i.id LIMIT 5"""
ADD = "INSERT INTO items VALUES (-1, 3, '{}', %(q)s)"
WRITES = {
    "insert": ADD,
    "upsert": "INSERT INTO items VALUES (9, 3, '{}', %(q)s) ON CONFLICT (id) DO UPDATE SET embedding = %(q)s",
    "a far row comes near": "UPDATE items SET embedding = %(q)s WHERE id = 9",
    "a neighbour goes far": "UPDATE items i SET embedding = o.embedding FROM items o "
    "WHERE o.id = 9 AND i.id = %(first)s",
    "a neighbour loses its vector": "UPDATE items SET embedding = NULL WHERE id = %(first)s",
    "a key changes": "UPDATE items SET id = -7 WHERE id = %(first)s",
    "a neighbour is deleted": "DELETE FROM items WHERE id = %(first)s",
}
UNLOGGED = {
    "truncate": "TRUNCATE items; INSERT INTO items SELECT * FROM original WHERE id <> %(first)s",
    "a rewritten column": "ALTER TABLE items ALTER embedding TYPE vector(300) "
    "USING CASE id WHEN 9 THEN %(q)s ELSE embedding END",
    "another type": "ALTER TABLE items ALTER embedding TYPE halfvec(300), ALTER id TYPE int USING id + 1",
    "a column made anew": "ALTER TABLE items DROP embedding, ADD embedding vector(300) DEFAULT %(q)s",
}


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    copies = "CREATE TABLE original AS TABLE items; CREATE TABLE original_categories AS TABLE categories"
    cache = tmp_path_factory.mktemp("cache")
    with open_shop(new_database(), real_vectors, 2000, cache, preparation=copies) as running:
        yield running


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][real_vectors[0].index("dog")] + real_vectors[1][0])]


@pytest.fixture
def writer(shop):
    """It bypasses the proxy. Each test gets the table anew, which `attach` must cope with too."""
    with Searcher(shop.database) as connection:
        connection.execute("""
            DROP TABLE IF EXISTS items, old_items, categories; CREATE TABLE categories AS TABLE original_categories;
            CREATE TABLE items AS TABLE original; ALTER TABLE items ADD PRIMARY KEY (id); ANALYZE items, categories
        """)
        attach(shop.database)
        yield connection


@pytest.fixture
def client(shop, writer, query):
    with Searcher(shop.url) as connection:
        connection.await_mirror(NEAREST, query)
        await_poll(shop.url)
        yield connection


@pytest.fixture
def write(client, query):
    before = client.same(NEAREST, query)

    def execute(connection, sql):
        connection.execute(connection.literal(sql, {"q": query[0], "first": before[0][0]}))
        return before

    return execute


def with_write_in_flight(client, writer, sql, parameters, write, is_cached=False):
    """The write commits after the proxy has searched, and before the statement takes its snapshot."""
    writer.execute("BEGIN; LOCK original_categories")
    with ThreadPoolExecutor() as pool:
        column = "1" if is_cached else "random()"  # the plan cache takes nothing volatile
        waits = f"SELECT s.* FROM ({sql}) s, (SELECT {column} FROM original_categories LIMIT 1) gate"
        result = pool.submit(client.rows, waits, parameters, prepare=False)
        wait_until(lambda: writer.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
        write()
        writer.execute("COMMIT")
        return result.result()


@pytest.mark.parametrize("sql", WRITES.values(), ids=WRITES)
def test_a_write_that_is_uncommitted_then_rolled_back_then_made_by_another(client, writer, query, write, sql):
    with client.connection.transaction(force_rollback=True):
        before = write(client, sql)
        changed = client.same(NEAREST, query)
    assert client.same(NEAREST, query) == before != changed
    write(writer, sql)
    assert client.same(NEAREST, query) == changed


@pytest.mark.parametrize("is_cached", [False, True])
@pytest.mark.parametrize("sql", WRITES.values(), ids=WRITES)
def test_a_write_between_search_and_statement(client, writer, query, write, sql, is_cached):
    search, before = client.literal(NEAREST, query), client.same(NEAREST, query)
    with_write_in_flight(client, writer, search, None, lambda: None, is_cached)  # so that Postgres knows this form
    with accelerated(client.url), client.only_hints():
        rows = with_write_in_flight(client, writer, search, None, lambda: write(writer, sql), is_cached)
    assert before != rows == client.plain(NEAREST, query)


@pytest.mark.parametrize(("modulus", "strategy"), [(2**30, "filtering first"), (100, "filtering first"), (10, "first")])
def test_the_filter_changes_between_search_and_statement(client, writer, query, modulus, strategy):
    search = client.literal(FILTERED.format(modulus), query)
    assert strategy in client.verdict(search)
    before = with_write_in_flight(client, writer, search, None, lambda: None)
    swap = (
        "UPDATE items SET category = 4 WHERE category = 3 AND id < 1500; UPDATE categories SET name = 'c3' WHERE id = 4"
    )
    writer.execute(swap.split(";")[0])
    narrowed = client.same(search)
    rows = with_write_in_flight(client, writer, search, None, lambda: writer.execute(swap.split(";")[1]))
    assert narrowed != rows == before


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_shortlist_that_is_deleted_meanwhile(client, writer, query, is_cached):
    """A cached plan's statement is sent again. On the checked path, Postgres takes over."""
    search = client.literal(NEAREST, query)
    with_write_in_flight(client, writer, search, None, lambda: None, is_cached)
    delete = f"DELETE FROM items WHERE id IN ({search.replace('LIMIT 5', 'LIMIT 50')})"
    rows = with_write_in_flight(client, writer, search, None, lambda: writer.execute(delete), is_cached)
    assert client.unhinted == (0 if is_cached else 1)
    assert rows == client.plain(search)


@pytest.mark.parametrize("sql", UNLOGGED.values(), ids=UNLOGGED)
def test_a_change_that_fires_no_trigger(client, writer, query, write, sql):
    skip_if_pgvector_lacks(client, sql)
    with client.connection.transaction(force_rollback=True):
        before = write(client, sql)
        assert before != client.rows(NEAREST, query) == client.plain(NEAREST, query)
    write(writer, sql)
    assert client.rows(NEAREST, query) == client.plain(NEAREST, query)
    client.await_mirror(NEAREST, query)
    assert client.same(NEAREST, query) != before


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        (f"ALTER TABLE items DISABLE TRIGGER USER; {ADD}", "triggers are off"),
        (f"ALTER TABLE items DISABLE TRIGGER USER; {ADD}; ALTER TABLE items ENABLE TRIGGER USER", "triggers are off"),
        (
            f"ALTER TABLE items RENAME id TO old_id; {ADD}; ALTER TABLE items ADD id int; UPDATE items SET id = old_id",
            "its key",
        ),
        (
            "ALTER TABLE items RENAME TO old_items; CREATE TABLE items AS SELECT * FROM old_items WHERE id > 1500",
            "attached",
        ),
    ],
)
def test_a_table_that_is_no_longer_followed_is_mended_by_attach(shop, client, writer, query, write, sql, reason):
    before = write(writer, sql)
    assert before != client.rows(NEAREST, query) == client.plain(NEAREST, query)
    wait_until(lambda: reason in client.verdict(NEAREST, query) or "attached" in client.verdict(NEAREST, query))
    writer.execute("CREATE UNIQUE INDEX ON items (id); ALTER TABLE items ALTER id SET NOT NULL")
    attach(shop.database, key=["id"])
    client.await_mirror(NEAREST, query)
    client.same(NEAREST, query)


def test_a_dropped_column_or_table_fails_no_write(client, writer, query):
    writer.execute("ALTER TABLE items DROP embedding; INSERT INTO items VALUES (-1); ALTER TABLE items DROP id")
    writer.execute("INSERT INTO items VALUES (1); DELETE FROM items")
    assert client.error(NEAREST, query).sqlstate == "42703"
    writer.execute("DROP TABLE items")
    assert client.error(NEAREST, query).sqlstate == "42P01"
    assert writer.rows("SELECT name FROM weproxy.readable_spaces") == []


def test_triggers_that_are_turned_off_behind_an_old_snapshot(client, writer, query, write):
    with client.connection.transaction(force_rollback=True):
        client.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        writer.execute("ALTER TABLE items DISABLE TRIGGER USER")
        write(client, ADD)
        assert client.rows(NEAREST, query)[0] == (-1,)


def test_a_reader_older_than_the_mirror(shop, client, writer, query, write):
    with client.connection.transaction(), Searcher(shop.url) as younger:
        client.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        version = writer.value(LAST_VERSION)
        before = write(writer, f"{WRITES['a neighbour is deleted']}; {ADD}")
        wait_until(lambda: writer.value(LAST_VERSION) > version)
        assert client.same(NEAREST, query) == before != younger.same(NEAREST, query)


def test_a_long_transaction_commits_after_later_ones_were_followed(shop, client, writer, query, write):
    with writer.connection.transaction(), Searcher(shop.database) as other:
        before = write(writer, ADD)
        version = other.value(LAST_VERSION)
        other.execute("UPDATE items SET embedding = NULL WHERE id = 5")
        wait_until(lambda: other.value(LAST_VERSION) > version)
        assert client.same(NEAREST, query) == before
    assert client.same(NEAREST, query)[0] == (-1,)


def test_many_changes_are_followed_without_a_new_copy(shop, client, writer, query, real_vectors):
    copies, vectors = len(shop.events("mirroring")), real_vectors[1]
    for start in range(2000, 26_000, 6000):
        rows = range(start, start + 6000)
        copy_rows(
            writer.connection, "items", ((row, 3, {}, vectors[row % 20_000] + np.float32(row > 19_999)) for row in rows)
        )
        writer.execute("UPDATE items SET embedding = NULL WHERE id %% 1000 = 1 AND id < %s", [start])
        client.await_mirror(NEAREST, query)
        client.same(NEAREST, query)
    wait_until(lambda: shop.events("merged a mirror's segments"))
    client.same(NEAREST.replace("<=>", "<->"), query)
    assert (None,) in client.same("SELECT embedding <=> %s FROM items ORDER BY 1 NULLS FIRST LIMIT 30", query)
    assert len(shop.events("mirroring")) == copies


def test_writers_wait_for_no_one(shop, writer, query):
    with writer.connection.transaction(), Searcher(shop.database) as other:
        writer.execute(
            "UPDATE items SET category = 0 WHERE id = 1; SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces"
        )
        other.execute("SET lock_timeout = '1s'")
        other.execute(
            "UPDATE items SET category = 0 WHERE id = 2; SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces"
        )
        assert other.value("SELECT count(*) FROM items WHERE id = 2 AND category = 0") == 1


def test_a_lagging_replica(cluster, shop, client, writer, query, write, tmp_path):
    with (
        rig.standby(cluster) as replica,
        Searcher(replica.url()) as admin,
        rig.proxy(shop.database, tmp_path, always_accelerate=True, backend=f"port={replica.port}") as proxy,
    ):
        current = writer.value("SELECT pg_current_wal_lsn()")
        wait_until(lambda: admin.value("SELECT pg_last_wal_replay_lsn() >= %s", [current]))
        admin.execute("SELECT pg_wal_replay_pause()")
        version = writer.value(LAST_VERSION)
        before = write(writer, f"{WRITES['a neighbour is deleted']}; {ADD}")
        both = "SELECT count(DISTINCT follower) = 2 FROM weproxy.mirror_versions WHERE xid::text::bigint > %s"
        wait_until(lambda: writer.value(both, [version]))
        with Searcher(proxy.url) as reader:
            assert reader.same(NEAREST, query) == before
            admin.execute("SELECT pg_wal_replay_resume()")
            wait_until(lambda: reader.same(NEAREST, query) != before)


def test_dump_and_restore(cluster, shop, writer, query, write, tmp_path):
    write(writer, WRITES["a key changes"])
    dump = subprocess.run([cluster.programs / "pg_dump", shop.url], capture_output=True, check=True).stdout
    with Searcher(cluster.url()) as admin:
        admin.execute("CREATE DATABASE restored_items OWNER owner")
    restore = [cluster.programs / "psql", "-XvON_ERROR_STOP=1", cluster.url("restored_items")]
    subprocess.run(restore, input=dump, capture_output=True, check=True)
    restored = find_pgvector(cluster.url("restored_items", "owner"))
    with rig.proxy(restored, tmp_path, always_accelerate=True) as proxy, Searcher(proxy.url) as client:
        assert client.same(NEAREST, query)[0] == (-7,)
        write(client, ADD)
        assert client.same(TOP_10, query)[0] == (-1,)
