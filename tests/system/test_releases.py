"""What a released weproxy stored opens whole, and a proxy stands aside for another release's schema."""

import gzip

import pytest
from psycopg.conninfo import make_conninfo

from tests.released.make import HERE, answer
from tests.support import forking, rig
from tests.support.helpers import Client
from tests.support.items import TOP_10, Searcher, open_shop, text_of
from tests.support.rig import wait_until
from weproxy.postgres.upstream import connect
from weproxy.schema import installation, release

WORD = "SELECT word FROM knn(%s, 1)"
# For each table, the columns that it had in all releases.
STORED = {
    "spaces": "id, name, relation::text, key_column, vector_column, dimensions, identity",
    "contexts": "name, space, match, language, recall, min_similarity",
    "context_columns": "schema_name, table_name, column_name, context",
    "lexicon": "context, value, embedding::text, entries, alias_of",
    "space_english": "word, embedding::text, position",
}
OBJECTS = """
    SELECT oid::regprocedure::text, proacl::text FROM pg_proc
    WHERE pronamespace = 'weproxy'::regnamespace AND proname !~ '^(match_|weproxy_)[0-9a-f]+$'
    UNION ALL
    SELECT concat_ws(' ', relname, relrowsecurity, (SELECT array_agg(attname ORDER BY attname) FROM pg_attribute
                                                    WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped)),
           relacl::text
    FROM pg_class c WHERE relnamespace = 'weproxy'::regnamespace AND relname !~ '^space_' ORDER BY 1
"""


@pytest.fixture
def restore(cluster, new_database):
    def released(version):
        url = new_database(with_pgvector=False)
        with Client(url) as owner:
            if version == 1 and owner.connection.info.server_version < 180000:
                pytest.skip("that release needed pgvector 0.7, which the oldest server lacks")
        dump = gzip.decompress((HERE / f"version_{version}.sql.gz").read_bytes())
        rig.run_program(cluster, "psql", "-XvON_ERROR_STOP=1", make_conninfo(url, user="postgres"), given=dump)
        return url

    return released


def stored(client):
    return {table: client.rows(f"SELECT {names} FROM weproxy.{table} ORDER BY 1, 2") for table, names in STORED.items()}


def assert_same_answers(client):
    for query, expected in client.rows("TABLE answers"):
        assert answer(client, query) == expected, query


@pytest.mark.parametrize("version", [1, 4])
def test_a_released_database_opens_whole(restore, new_database, version, tmp_path):
    with Client(url := restore(version)) as owner:
        before = stored(owner)
        status = forking.weproxy("status", "--database", url, check=True).stdout
        assert f"version {release.version()}" in status
        assert "NOT TRACKED" not in status
        assert stored(owner) == before
        owner.execute("REFRESH MATERIALIZED VIEW kept")
        assert_same_answers(owner)
        with connect(fresh := new_database(with_pgvector=False)) as connection:
            with Client(make_conninfo(fresh, user="postgres")) as admin:
                admin.execute("CREATE EXTENSION vector")
            installation.install(connection)
            assert owner.rows(OBJECTS) == connection.execute(OBJECTS).fetchall()
    with (
        rig.proxy(url, tmp_path, rules=HERE / f"rules_{version}") as proxy,
        Client(proxy.url) as client,
        Client(make_conninfo(proxy.url, user="reader")) as reader,
    ):
        assert client.rows("TABLE kin") == client.agreed(
            "SELECT name, word FROM pets, knn(name, 2) WHERE name <> 'Big River'"
        )
        client.execute("INSERT INTO weproxy.space_english VALUES ('doggo', weproxy.embed('dog'))")
        assert reader.agreed("SELECT word FROM knn('dog', 1)") == [("doggo",)]


def test_a_grant_that_row_security_kept_harmless_opens_nothing(restore):
    with Client(url := restore(4)) as owner, Client(make_conninfo(url, user="outsider")) as outsider:
        owner.execute(
            "GRANT ALL ON weproxy.indexes TO outsider; GRANT SELECT (value) ON weproxy.adapted_lexicon TO outsider"
        )
        forking.weproxy("status", "--database", url, check=True)
        for sql in (
            "TABLE weproxy.indexes",
            "DELETE FROM weproxy.indexes",
            "SELECT value FROM weproxy.adapted_lexicon",
        ):
            assert outsider.error(sql).sqlstate == "42501"


def test_a_new_column_takes_nothing_from_a_dropped_one(restore):
    with Client(url := restore(4)) as owner:
        owner.execute("ALTER TABLE items DROP embedding, ADD other vector(24)")
        forking.weproxy("attach", "items.other", "--database", url, check=True)
        used = "SELECT space FROM weproxy.indexes UNION SELECT space FROM weproxy.contexts"
        assert owner.value(f"SELECT id NOT IN ({used}) FROM weproxy.spaces WHERE name = 'items.other'")


def test_its_attached_column_and_indexes_serve_without_a_new_build(restore, tmp_path):
    with rig.proxy(restore(4), tmp_path, always_accelerate=True) as proxy, Searcher(proxy.url) as client:
        assert {event["index"] for event in proxy.events("index ready")} == {"ivfadc", "bits"}
        assert "ivfadc" in client.plan("SELECT * FROM knn('dog', 1, plan => 'ivfadc')")[0]
        client.execute("INSERT INTO items (id, embedding) VALUES (-1, %s)", query := [str([1] * 24)])
        assert client.served(TOP_10, query)[0] == (-1,)


def test_a_table_of_another_owner_stays_writable_until_it_is_attached_again(restore):
    with Client(make_conninfo(url := restore(4), user="postgres")) as admin:
        admin.execute("ALTER TABLE items OWNER TO reader; GRANT EXECUTE ON FUNCTION weproxy.register TO reader")
        assert "NOT TRACKED" in forking.weproxy("status", "--database", url, check=True).stdout
        admin.execute("DELETE FROM items WHERE id = 8")
    forking.weproxy("attach", "items.embedding", "--database", make_conninfo(url, user="reader"), check=True)
    assert "NOT TRACKED" not in forking.weproxy("status", "--database", url, check=True).stdout


def test_a_released_schema_without_its_rows(cluster, restore, new_database):
    dump = rig.run_program(cluster, "pg_dump", "--schema-only", restore(4))
    url = new_database(with_pgvector=False)
    rig.run_program(cluster, "psql", "-XvON_ERROR_STOP=1", make_conninfo(url, user="postgres"), given=dump)
    assert "Attached" in forking.weproxy("attach", "items.embedding", "--database", url, check=True).stdout
    assert "english" in forking.weproxy("status", "--database", url, check=True).stdout


def test_a_running_proxy_finds_a_newer_schema(new_database, real_vectors, load_small, monkeypatch, tmp_path):
    load_small(url := new_database())
    query, scripts = [text_of(real_vectors[1][1500])], release.scripts
    later = "DROP FUNCTION weproxy.describe, weproxy.inspect, weproxy.syntax_fault CASCADE"
    with open_shop(url, real_vectors, 500, tmp_path) as proxy, Searcher(proxy.url) as client:
        rows = client.same(TOP_10, query, prepare=True)
        assert client.fast(WORD, ["dog"], prepare=True) == [("dogs",)]
        newer = {"migrations": (*scripts("migrations"), "SELECT"), "functions": (*scripts("functions"), later)}
        monkeypatch.setattr(release, "scripts", newer.get)
        with connect(url) as connection:
            installation.install(connection)
        for _ in ("before the proxy has noticed", "after"):
            with client.connection.transaction():
                assert client.rows(TOP_10, query, prepare=True) == rows
            assert client.rows(client.literal(f"{TOP_10}; SELECT", query)) == rows
            assert "upgrade and restart this proxy" in client.verdict(TOP_10, query)
            assert "upgrade and restart this proxy" in client.error("SELECT * FROM knn('dog', 1)").message_detail
            assert client.column("SELECT word FROM weproxy.knn('dog', 1)") == ["dogs"]
            assert client.error(WORD, ["dog"], prepare=True).sqlstate == "55000"
            wait_until(lambda: proxy.events("passing pgvector's queries through"))
        wait_until(lambda: all("upgrade" in (row[4] or "") for row in client.rows("SHOW weproxy.mirrors")))
