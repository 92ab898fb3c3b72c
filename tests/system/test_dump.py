"""A dump taken through the proxy holds everything, and its restored copy is accelerated and followed like any other."""

import itertools
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.helpers import Client, assert_same
from weproxy.postgres.upstream import connect
from weproxy.schema import installation

RULES = """
[context.pets]
columns = ["pets.name"]
space = "Narrow-50"
aliases = { "Rex" = "dog" }

[context.close]
space = "wide"
min_similarity = 0.7
"""
USERS_OBJECTS = """
    CREATE VIEW kin AS SELECT name, word FROM pets, knn(name, 2);
    CREATE MATERIALIZED VIEW kept_kin AS SELECT name, word FROM pets, knn(name, 2);
    CREATE FUNCTION nearest(q text) RETURNS text RETURN (SELECT word FROM weproxy.knn(q, 1));
    INSERT INTO weproxy.lexicon VALUES ('default', 'jalopy', weproxy.embed('old car'));
"""
SEARCHES = [
    "SELECT name, word, similarity FROM pets, knn(name, 3)",
    "SELECT * FROM knn_batch('{dog, jalopy, Red House}', 3)",
    "SELECT * FROM knn('dog', 9, context => 'close')",
    "SELECT * FROM knn(centroid('{dog, cat}'), 2)",
    "SELECT * FROM knn_join('{dog, car}', 1, '{cat, truck}')",
    "SELECT * FROM groups('{dog, car}', '{animal, machine}')",
    "SELECT *, cosine_similarity(word, 'cat') FROM most_similar('dog', '{cat, car}')",
    "SELECT * FROM knn_in('dog', 1, '{cat, car}')",
    """SELECT analogy('man', 'king', 'woman'), analogy_3cosmul('man', 'king', 'woman'),
              analogy_pair_direction('man', 'king', 'woman'), analogy_in('man', 'king', 'woman', '{queen, car}')""",
]
UNACCELERATED = [
    "TABLE kin",
    "TABLE kept_kin",
    "SELECT nearest('dog'), embed('dog')::text",
    "SELECT * FROM cluster('{dog, cat, car, truck}', 2)",
]
ADD = "INSERT INTO weproxy.space_wide VALUES (%s, weproxy.embed(%s))"
_numbers = itertools.count()


@dataclass
class Original:
    dumps: dict[str, bytes]
    rows: dict[str, list]
    cache: Path


@pytest.fixture(scope="module")
def original(cluster, new_database, real_vectors, load, tmp_path_factory):
    url, rules, cache = new_database(), tmp_path_factory.mktemp("rules"), tmp_path_factory.mktemp("cache")
    words, vectors = real_vectors
    load(url, "wide", words[:3000], vectors[:3000], ["reader"])
    load(url, "Narrow-50", words[:3000], vectors[:3000, :50])
    with connect(url) as connection:
        connection.execute("CREATE TABLE pets AS SELECT unnest('{Rex, cat, Big Horse}'::text[]) AS name")
    (rules / "rules.toml").write_text(RULES)
    with rig.proxy(url, cache, "--rules", rules) as proxy, Client(proxy.url) as client:
        client.execute(USERS_OBJECTS)
        # The log and its horizon must name transactions that a new cluster has yet to reach.
        client.execute("DO $$ BEGIN FOR i IN 1 .. 2000 LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$")
        # The cached files lack these changes, and the log forgets the first.
        client.execute("DELETE FROM weproxy.space_wide WHERE word = 'dogs'")
        client.execute(ADD, ["doggo", "dog"])
        rows = {sql: client.rows(sql) for sql in SEARCHES + UNACCELERATED}
        assert all(rows.values())
        client.execute("SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces")
        dumps = {kind: rig.run_program(cluster, "pg_dump", "--format", kind, proxy.url) for kind in ("plain", "custom")}
    return Original(dumps, rows, cache)


@pytest.fixture(scope="module")
def another_cluster():
    with rig.postgres_with_roles() as running:
        yield running


@pytest.fixture(
    scope="module",
    params=[
        ("plain", "another_cluster", "old cache"),
        ("custom", "another_cluster", "new cache"),
        ("plain", "cluster", "new cache"),
        ("custom", "cluster", "old cache"),
    ],
    ids=", ".join,
)
def restored(request, original, tmp_path_factory):
    """A proxy for a restored copy."""
    kind, where, cache_kind = request.param
    cluster, name, cache = (
        request.getfixturevalue(where),
        f"restored_{next(_numbers)}",
        tmp_path_factory.mktemp("cache"),
    )
    with connect(cluster.url()) as admin:
        admin.execute(f"CREATE DATABASE {name} OWNER owner")
    restorer = ["psql", "-XvON_ERROR_STOP=1"] if kind == "plain" else ["pg_restore", "--exit-on-error"]
    rig.run_program(cluster, *restorer, "--dbname", cluster.url(name), given=original.dumps[kind])
    if cache_kind == "old cache":
        shutil.copytree(original.cache, cache, dirs_exist_ok=True)
    with rig.proxy(cluster.url(name, "owner"), cache, always_accelerate=True) as proxy:
        yield proxy
        proxy.assert_no_traceback()


def test_searches_give_the_same_rows_from_hints(original, restored):
    with Client(restored.url) as client:
        for sql in SEARCHES:
            assert_same(client.agreed(sql), original.rows[sql])


def test_views_and_functions_give_the_same_rows(original, restored):
    with Client(restored.url) as client:
        for sql in UNACCELERATED:
            assert client.rows(sql) == original.rows[sql]


def test_rights_are_kept(restored):
    with Client(make_conninfo(restored.url, user="reader")) as reader:
        assert reader.agreed("SELECT word FROM knn('dog', 1)") == [("doggo",)]
        assert reader.error("SELECT * FROM knn('dog', 1, context => 'pets')").sqlstate == "42501"
    with Client(make_conninfo(restored.url, user="outsider")) as outsider:
        assert outsider.error("SELECT * FROM knn('dog', 1)").sqlstate == "42501"
        assert outsider.rows("TABLE weproxy.whole_lexicon") == outsider.rows("TABLE weproxy.readable_changes") == []


def test_later_writes_are_seen(restored):
    with Client(restored.url) as client, Client(restored.database) as writer:
        before = client.agreed("SELECT word FROM knn('water', 1)")
        writer.execute(ADD, ["aqua", "water"])
        assert client.agreed("SELECT word FROM knn('water', 1)") == [("aqua",)]
        writer.execute("DELETE FROM weproxy.space_wide WHERE word = 'aqua'")
        assert client.agreed("SELECT word FROM knn('water', 1)") == before


def test_another_space_can_be_loaded(restored, load):
    load(restored.database, "later", ["dog", "cat"], [[1, 0], [1, 1]])
    with Client(restored.url) as client:
        client.execute("INSERT INTO weproxy.contexts SELECT name, id FROM weproxy.spaces WHERE name = 'later'")
        assert client.agreed("SELECT word FROM knn('dog', 1, context => 'later')") == [("cat",)]


def test_the_schema_can_be_removed(restored):
    with connect(restored.database) as connection, connection.transaction(force_rollback=True):
        connection.execute("DROP VIEW kin; DROP MATERIALIZED VIEW kept_kin; DROP FUNCTION nearest")
        installation.uninstall(connection)
        assert installation.installed_version(connection) is None
