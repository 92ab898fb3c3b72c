"""The proxy's own connections are few, however many tables and workers it has."""

import os
import signal
import threading
from contextlib import contextmanager

import pytest

from tests.support import injections, rig
from tests.support.helpers import Client
from tests.support.items import Searcher, attach, create_items, find_pgvector, text_of
from tests.support.rig import wait_until
from weproxy.postgres.upstream import connect
from weproxy.schema import attaching

pytestmark = pytest.mark.newest_postgres_only

TABLES = 200
OURS = "FROM pg_stat_activity WHERE application_name = 'weproxy' AND datname = current_database()"
SEARCH = "SELECT id FROM {} ORDER BY embedding <=> %s LIMIT 1"


@contextmanager
def counted_connections(url):
    counts, done = [], threading.Event()

    def count():
        with Client(url) as watcher:
            while not done.wait(0.01):
                counts.append(watcher.value(f"SELECT count(*) {OURS}"))

    (thread := threading.Thread(target=count)).start()
    try:
        yield counts
    finally:
        done.set()
        thread.join()


def make_tables(url, real_vectors, count):
    create_items(url, real_vectors[0][:100], real_vectors[1][:100, :16])
    with connect(url) as connection:
        for number in range(count):
            connection.execute(f"CREATE TABLE t{number} AS TABLE items; ALTER TABLE t{number} ADD PRIMARY KEY (id)")
            attaching.attach(connection, f"t{number}.embedding")


@pytest.mark.timeout(600)
def test_many_tables_and_workers_share_a_few_connections(new_database, real_vectors, tmp_path):
    make_tables(url := find_pgvector(new_database()), real_vectors, TABLES)
    query = [text_of(real_vectors[1][500, :16])]
    with (
        counted_connections(url) as counts,
        rig.proxy(url, tmp_path, always_accelerate=True, workers=4) as proxy,
        Searcher(proxy.url) as client,
    ):

        def sizes():
            return [(vectors, fault) for _, _, vectors, _, fault, *_ in client.rows("SHOW weproxy.mirrors")]

        assert sizes() == [(100, None)] * 4 * TABLES
        for number in range(TABLES):
            client.execute(f"INSERT INTO t{number} VALUES (-1, 0, NULL, %s)", query)
        wait_until(lambda: sizes() == [(101, None)] * 4 * TABLES, 120)
        assert client.same(SEARCH.format(f"t{TABLES - 1}"), query) == [(-1,)]
        proxy.assert_no_traceback()
    assert 1 < max(counts) <= 8


def test_copies_leave_room_for_updates_and_a_dead_worker_keeps_no_connection(new_database, real_vectors, tmp_path):
    make_tables(url := find_pgvector(new_database()), real_vectors, 1)
    with rig.proxy(url, tmp_path):  # its files spare the next proxy this copy
        pass
    query, copying = [text_of(real_vectors[1][500, :16])], f"SELECT pid {OURS} AND query LIKE 'FETCH%'"
    with (
        rig.proxy(
            url, tmp_path, inject=[injections.stall_copies], always_accelerate=True, max_own_connections=3
        ) as proxy,
        Searcher(proxy.url) as client,
        Client(url) as direct,
    ):
        direct.execute("CREATE TABLE other AS TABLE items; ALTER TABLE other ADD PRIMARY KEY (id)")
        attach(url)
        attach(url, "other.embedding")
        (stalled,) = wait_until(lambda: direct.column(copying))
        direct.execute("INSERT INTO t0 VALUES (-1, 0, NULL, %s)", query)
        wait_until(lambda: "of 101 vectors" in client.verdict(SEARCH.format("t0"), query))
        since = f"SELECT xact_start {OURS} AND pid = {stalled}"
        started = direct.rows(since)
        os.kill(*proxy.workers, signal.SIGKILL)
        wait_until(lambda: direct.rows(since) != started)
