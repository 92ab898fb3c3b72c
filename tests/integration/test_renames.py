"""A ruled column that gets another name keeps its context. Where that cannot be known, its calls fail and say why."""

import subprocess
from importlib.resources import files

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig
from tests.support.helpers import Client
from weproxy.context import adaptations
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect
from weproxy.schema import installation

pytestmark = pytest.mark.slow

TABLES = """
    DROP SCHEMA IF EXISTS shop, moved CASCADE; CREATE SCHEMA shop; CREATE SCHEMA moved;
    CREATE TABLE shop.pets (junk, id, name, note, kind) AS VALUES (0, 1, 'Rex', 'Rex', 'a');
    ALTER TABLE shop.pets DROP junk;  -- so a restore renumbers the columns
    CREATE TABLE shop.twins AS TABLE shop.pets
"""
RULE = '[context.pets]\nspace = "small"\ncolumns = ["{}"]\naliases = {{ Rex = "dog" }}\n'
RENAMES = {
    "column": ("ALTER TABLE shop.pets RENAME name TO title", "shop.pets", "title"),
    "table": ("ALTER TABLE shop.pets RENAME TO animals", "shop.animals", "name"),
    "moved": ("ALTER TABLE shop.pets SET SCHEMA moved", "moved.pets", "name"),
    "schema": ("DROP SCHEMA moved; ALTER SCHEMA shop RENAME TO moved", "moved.pets", "name"),
    "both": ('ALTER TABLE shop.pets RENAME name TO "N"; ALTER TABLE shop.pets RENAME TO "T"', 'shop."T"', '"N"'),
}
each_rename = pytest.mark.parametrize(("rename", "table", "column"), RENAMES.values(), ids=RENAMES)


@pytest.fixture
def apply(small, tmp_path):
    def apply_text(text, database=small, **options):
        (tmp_path / "rules.toml").write_text(text)
        with connect(database) as connection:
            return apply_rules(connection, read_rules(tmp_path), **options)

    return apply_text


@pytest.fixture
def client(private, apply):
    with Client(private.url) as client:
        apply("", prune=True)
        client.execute(TABLES)
        apply(RULE.format("shop.pets.name"))
        yield client


@pytest.fixture
def restore(cluster, small, new_database):
    """Into the same cluster, unless another is given."""

    def restore_copy(*options, into=None):
        dump = subprocess.run([cluster.programs / "pg_dump", *options, small], capture_output=True, check=True).stdout
        url = into.url() if into else make_conninfo(new_database(with_pgvector=False), user="postgres")
        subprocess.run(
            [cluster.programs / "psql", "-Xv", "ON_ERROR_STOP=1", url], input=dump, check=True, capture_output=True
        )
        return url

    return restore_copy


def question(table, column):
    return f"SELECT cosine_similarity({column}, 'dog') > 0.999 IS TRUE FROM {table}"


def is_ruled(client, table, column):
    return client.value(question(table, column))


def assert_explained(client, table, column):
    error = client.error(question(table, column))
    assert error.sqlstate == "42P08"
    assert 'it may be shop.pets.name, which context "pets" lists' in error.message_primary
    assert "rules apply" in error.message_hint


@each_rename
def test_a_renamed_column_keeps_its_context(client, apply, rename, table, column):
    client.execute(rename)
    assert is_ruled(client, table, column)
    assert not is_ruled(client, table, "note")
    with pytest.raises(UserError, match=f"shop.pets.name has been renamed; write {table}.{column} instead"):
        apply(RULE.format("shop.pets.name"))
    assert apply(RULE.replace('"{}"', "'{}'").format(f"{table}.{column}")).losses == []
    assert is_ruled(client, table, column)


def test_a_view_and_a_prepared_statement_follow(client):
    client.execute("CREATE VIEW shop.named AS SELECT name FROM shop.pets")
    for rename in ("", RENAMES["both"][0]):
        client.execute(rename)
        assert client.rows(question("shop.named", "name"), prepare=True) == [(True,)]


def test_the_name_goes_on_counting_when_another_column_takes_it(client, apply):
    client.execute("ALTER TABLE shop.pets RENAME TO old; CREATE TABLE shop.pets AS TABLE shop.old")
    assert is_ruled(client, "shop.pets", "name") and is_ruled(client, "shop.old", "name")
    assert apply("").losses == []
    assert is_ruled(client, "shop.old", "name")
    assert apply(RULE.format("shop.pets.name")).losses == ["of context pets: column shop.old.name"]
    assert not is_ruled(client, "shop.old", "name")
    client.execute(RENAMES["column"][0])
    assert is_ruled(client, "shop.pets", "title")


def test_a_dropped_column_harms_no_call_on_what_was_there(small, client):
    client.execute("ALTER TABLE shop.pets ALTER name TYPE varchar(9)")
    assert is_ruled(client, "shop.pets", "name")
    client.execute("ALTER TABLE shop.pets DROP name")
    assert not is_ruled(client, "shop.pets", "note")
    client.execute("DROP TABLE shop.pets; CREATE TABLE shop.people AS SELECT 'Rex' AS name, 1 AS age")
    assert not is_ruled(client, "shop.twins", "name") and not is_ruled(client, "shop.people", "name")
    assert "shop.pets.name (MISSING)" in forking.weproxy("status", "--database", small).stdout


@each_rename
def test_a_table_that_was_made_anew_and_then_renamed(client, apply, rename, table, column):
    client.execute(f"DROP TABLE shop.pets; CREATE TABLE shop.pets AS TABLE shop.twins; {rename}")
    assert_explained(client, table, column)
    assert client.value(f"SELECT cosine_similarity({column}, 'dog', context => 'pets') FROM {table}") == 1
    apply("", prune=True)
    assert not is_ruled(client, table, column)


@pytest.mark.parametrize("name", ["column", "both"])
def test_a_rename_that_only_a_dump_has_seen(client, restore, apply, tmp_path, name):
    rename, table, column = RENAMES[name]
    client.execute(rename)
    with rig.proxy(copy := restore(), tmp_path / "cache") as proxy, Client(proxy.url) as restored:
        assert_explained(restored, table, column)
        assert not is_ruled(restored, table, "note") and not is_ruled(restored, "shop.twins", "name")
        apply(RULE.replace('"{}"', "'{}'").format(f"{table}.{column}"), copy)
        assert is_ruled(restored, table, column)


def test_a_dump_keeps_a_rename_that_any_apply_has_seen(client, restore, apply):
    client.execute(RENAMES["both"][0])
    assert apply("").losses == []
    with Client(restore()) as restored:
        assert restored.rows("SELECT table_name, column_name FROM weproxy.ruled_columns") == [("T", "N")]


def test_any_command_pins_the_columns_of_a_restored_copy(client, restore):
    forking.weproxy("status", "--database", copy := restore(), check=True)
    with Client(copy) as restored:
        restored.execute(RENAMES["both"][0])
        assert restored.rows("SELECT table_name, column_name FROM weproxy.ruled_columns") == [("T", "N")]


def test_numbers_from_another_cluster_count_for_nothing(client, restore):
    with rig.postgres_with_roles() as other, Client(restore(into=other)) as restored:
        restored.execute("UPDATE weproxy.column_pins SET relation = 'shop.pets'::regclass")  # as chance may have it
        assert restored.column("SELECT column_name FROM weproxy.ruled_columns") == ["name"]
        restored.execute(RENAMES["column"][0])
        assert restored.column("SELECT suspect FROM weproxy.suspects('shop.pets'::regclass)") == ["title"]


def test_a_dump_without_the_table_restores(client, restore):
    with Client(restore("--exclude-table", "shop.pets")) as restored:
        assert restored.rows("TABLE weproxy.missing_columns") == [("shop", "pets", "name", "pets")]


def test_adaptations_and_their_rights_follow(private, client):
    client.execute("""
        INSERT INTO shop.pets VALUES (2, 'big horse', '', 'a'), (3, 'old cat', '', 'b'), (4, 'red fish', '', 'b');
        GRANT USAGE ON SCHEMA shop TO reader; GRANT SELECT (name, note, kind) ON shop.pets TO reader
    """)
    step = "SELECT step FROM weproxy.resolve('big horse', 'pets')"
    with connect(private.database) as owner, Client(make_conninfo(private.url, user="reader")) as reader:
        adaptations.add(owner, "impute", "pets", {})
        client.execute(f"ALTER TABLE shop.pets RENAME kind TO sort; {RENAMES['both'][0]}")
        assert reader.value(step) == "impute"
        assert client.value("""SELECT 'shop."T"'::regclass IN (SELECT weproxy.source_tables())""")
        adaptations.refresh(owner, "pets")
        assert reader.value(step) == "impute"
        client.execute('ALTER TABLE shop."T" RENAME sort TO secret; REVOKE SELECT (secret) ON shop."T" FROM reader')
        assert reader.value(step) == "words"


def test_an_upgrade_pins_the_columns_of_earlier_rules(new_database):
    folder = files("weproxy.schema") / "sql" / "migrations"
    with connect(new_database()) as connection:
        macros = installation._macros(connection)
        for path in sorted(folder.iterdir(), key=lambda path: path.name)[:4]:
            connection.execute(installation._expand(path.read_text(), macros))
        connection.execute(f"""
            {TABLES};
            UPDATE weproxy.schema_version SET version = 4;
            CREATE TABLE weproxy.space_s (word text PRIMARY KEY, embedding "Ext".vector(2), position bigint);
            INSERT INTO weproxy.spaces (name, relation, key_column, vector_column, dimensions)
            VALUES ('s', 'weproxy.space_s', 'word', 'embedding', 2);
            INSERT INTO weproxy.contexts (name, space, chance) VALUES ('pets', 1, '{{0, 0.1, 0.2}}');
            INSERT INTO weproxy.context_columns VALUES ('shop', 'pets', 'name', 'pets'), ('shop', 'gone', 'a', 'pets')
        """)
        installation.install(connection)
        connection.execute(RENAMES["both"][0])
        assert connection.execute("SELECT column_name, context FROM weproxy.ruled_columns").fetchall() == [
            ("N", "pets")
        ]
