"""No mirror passes for that of another history, and no session setting changes what a statement finds."""

from contextlib import closing

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forks, rig
from tests.support.helpers import ADD_TWIN, LAST_VERSION, Client
from tests.support.items import TOP_10, Searcher, attach, create_items, open_shop, text_of
from tests.support.rig import wait_until

NEAREST_WORD = "SELECT word FROM knn(%s, 1)"
ODD_KEYS = """ALTER TABLE items ALTER id TYPE text
              USING CASE id WHEN 1 THEN 'NULL' WHEN 2 THEN 'a' || chr(92) || 'b' ELSE id::text END"""
# Settings that change how values are read, written or compared, each with a value that is not its default.
ODD_SETTINGS = {
    "array_nulls": "off",
    "standard_conforming_strings": "off",
    "escape_string_warning": "off",
    "backslash_quote": "off",
    "quote_all_identifiers": "on",
    "transform_null_equals": "on",
    "bytea_output": "escape",
    "extra_float_digits": "-15",
    "DateStyle": "German, DMY",
    "IntervalStyle": "sql_standard",
    "row_security": "off",
    "plan_cache_mode": "force_generic_plan",
    "constraint_exclusion": "on",
    "check_function_bodies": "off",
    "enable_tidscan": "off",
    "plpgsql.extra_errors": "too_many_rows, strict_multi_assignment",
    "default_text_search_config": "simple",
}


@pytest.fixture
def fill(real_vectors, load_small):
    def with_items_and_words(url):
        load_small(url)
        create_items(url, *(some[:2000] for some in real_vectors))
        attach(url)
        with Client(url) as admin:
            admin.execute("CHECKPOINT")

    return with_items_and_words


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][2500])]


def write(url, number, query, word):
    """Its row and its word are then the nearest. Other transactions use up some ids first."""
    with Client(url) as writer:
        for _ in range(50 if number < 0 else 0):
            writer.execute("SELECT pg_current_xact_id()")
        version = writer.value(LAST_VERSION)
        writer.execute("INSERT INTO items VALUES (%s, 1, '{}', %s)", [number, *query])
        writer.execute(ADD_TWIN, [word, "king"])
        return version


def write_what_will_be_lost(url, query):
    version = write(url, -1, query, "zzlost")
    followed = "SELECT count(DISTINCT space) = 2 FROM weproxy.mirror_versions WHERE xid::text::bigint > %s"
    with Client(url) as client:
        wait_until(lambda: client.value(followed, [version]))


def assert_only_the_new_history(proxy, url, query):
    write(url, 9999, query, "zznew")
    with Searcher(proxy.url) as client:
        rows = client.same(TOP_10, query)
        assert rows[0] == (9999,)
        assert (-1,) not in rows
        assert client.agreed("SELECT word FROM knn('king', 2)")[0] == ("zznew",)
        assert client.fast(NEAREST_WORD, ["zzlost"]) == []


@pytest.mark.parametrize("kind", ["failover", "clone", "crash"])
def test_a_mirror_goes_back_to_where_the_history_forked(fill, query, tmp_path, kind):
    with closing(forks.Servers()) as servers:
        fill(servers.url)
        with rig.proxy(servers.url, tmp_path, always_accelerate=True) as proxy:
            with Client(servers.url) as admin:
                admin.execute("CHECKPOINT")
            getattr(servers, kind)(lambda: write_what_will_be_lost(servers.url, query))
            assert_only_the_new_history(proxy, servers.url, query)
            with Searcher(proxy.url) as client:
                wait_until(lambda: "of 2,001 vectors" in client.verdict(TOP_10, query))
            assert len(proxy.events("mirroring")) == 2


def test_clients_of_a_promoted_replica_while_the_mirrors_have_lost_their_primary(fill, query, tmp_path):
    with rig.postgres(fsync="off") as primary:
        fill(primary.url())
        with (
            rig.standby(primary) as replica,
            rig.proxy(primary.url(), tmp_path, always_accelerate=True, backend=f"port={replica.port}") as proxy,
        ):
            with Searcher(proxy.url) as client:
                client.await_mirror(TOP_10, query)
                wait_until(lambda: "accelerated:" in client.plan(NEAREST_WORD, ["king"])[0])
            rig.stop_replicating(replica)
            write_what_will_be_lost(primary.url(), query)
            rig.crash(primary)
            rig.promote(replica)
            assert_only_the_new_history(proxy, replica.url(), query)


def test_a_branch_that_shares_the_cache(fill, query, tmp_path):
    with rig.postgres(fsync="off") as main:
        fill(main.url())
        with rig.stopped_copy(main) as branch, branch.running(fsync="off"):
            write(branch.url(), -1, query, "zzlost")
            with rig.proxy(branch.url(), tmp_path):
                pass
        with rig.proxy(main.url(), tmp_path, always_accelerate=True) as proxy:
            assert_only_the_new_history(proxy, main.url(), query)


@pytest.mark.timeout(600)
def test_readers_agree_with_postgres_in_a_storm_of_forks(real_vectors, tmp_path):
    weather = forks.run_storm(*(some[:2000] for some in real_vectors), tmp_path, forks=6)
    assert weather.differences == []
    assert all(weather.counts[kind] for kind in ("failover", "clone", "crash")), "no commit was lost"
    assert weather.counts["accelerated"] - weather.counts["unhinted"] > weather.counts["compared"] / 2


def test_no_setting_changes_a_guard(new_database, real_vectors, load_small, query, tmp_path):
    load_small(url := new_database())
    with Client(make_conninfo(url, user="postgres")) as admin:
        for name, value in ODD_SETTINGS.items():
            admin.execute(f"ALTER DATABASE {admin.connection.info.dbname} SET {name} = '{value}'")
    shop = open_shop(url, real_vectors, 2000, tmp_path, preparation=ODD_KEYS)
    with shop as proxy, Searcher(proxy.url) as client:
        for key in ("NULL", "a\\b"):
            with client.connection.transaction(force_rollback=True):
                client.execute("UPDATE items SET embedding = %s WHERE id = %s", [*query, key])
                client.execute(ADD_TWIN, [key, "king"])
                assert client.same(TOP_10, query)[0] == (key,)
                assert client.agreed(NEAREST_WORD, ["king"]) == [(key,)]
        client.execute("UPDATE items SET embedding = CASE id WHEN '5' THEN %s ELSE embedding + embedding END", query)
        assert client.rows(TOP_10, query)[0] == ("5",)
        client.await_mirror(TOP_10, query)
        assert client.same(TOP_10, query)[0] == ("5",)
        filtered = "SELECT id FROM items WHERE category / 3.0::float8 = %s ORDER BY embedding <=> %s::vector LIMIT 5"
        assert len(client.same(filtered, [1 / 3, *query])) == 5
