"""Dumps, restores and publications that worked before `attach` still do, and no missing right fails a search."""

import itertools
import re

import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support import forking, rig
from tests.support.helpers import Client
from tests.support.items import TOP_10, Searcher, attach, create_items, find_pgvector, open_shop, text_of
from tests.support.rig import run_program, wait_until

SMALL = "CREATE TABLE items (id int PRIMARY KEY, embedding vector(2)); INSERT INTO items VALUES (1, '[1,2]')"
_numbers = itertools.count()


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][1500])]


@pytest.fixture(scope="module")
def backup_role(cluster):
    with Client(cluster.url()) as admin:
        admin.execute(f"CREATE ROLE backup LOGIN PASSWORD '{cluster.password}' IN ROLE pg_read_all_data")


def as_role(url, role):
    return make_conninfo(url, user=role)


def weproxy(url, *arguments):
    result = forking.weproxy(*arguments, "--database", url)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def attached_by_admin(new_database, backup_role):
    with Client(url := find_pgvector(new_database())) as owner:
        owner.execute(f"{SMALL}; GRANT SELECT ON items TO reader; CREATE TABLE salaries ()")
        attach(as_role(url, "postgres"))
        owner.execute("INSERT INTO items VALUES (4711, '[2,1]')")
    return url


@pytest.mark.parametrize("role", ["owner", "backup"])
def test_who_could_dump_still_can(cluster, attached_by_admin, role):
    assert b'"4711"' in run_program(cluster, "pg_dump", as_role(attached_by_admin, role))


def test_a_reader_of_all_data_that_owns_a_table_with_row_security_can_dump(cluster, attached_by_admin):
    with Client(as_role(attached_by_admin, "postgres")) as admin:
        admin.execute("ALTER TABLE items OWNER TO backup, ENABLE ROW LEVEL SECURITY")
    weproxy(as_role(attached_by_admin, "postgres"), "status")
    assert b'"4711"' in run_program(cluster, "pg_dump", as_role(attached_by_admin, "backup"))


@pytest.mark.parametrize("grant", ["SELECT ON TABLES TO PUBLIC", "ALL ON TABLES TO outsider"])
def test_default_privileges_do_not_open_the_log(new_database, grant):
    with Client(url := find_pgvector(new_database())) as owner, Client(as_role(url, "outsider")) as outsider:
        owner.execute(f"{SMALL}; ALTER DEFAULT PRIVILEGES GRANT {grant}")
        attach(url)
        for sql in ("TABLE weproxy.changes", "TABLE weproxy.lexicon", "DELETE FROM weproxy.change_logs"):
            assert outsider.error(sql).sqlstate == "42501"


def test_a_database_without_advisory_locks_for_all(new_database, real_vectors, query, tmp_path):
    with Client(as_role(url := new_database(), "postgres")) as admin:
        admin.execute("REVOKE EXECUTE ON FUNCTION pg_try_advisory_xact_lock_shared(bigint) FROM PUBLIC")
    with open_shop(url, real_vectors, 500, tmp_path) as proxy, Searcher(proxy.url) as client:
        assert client.same(TOP_10, query)


def test_a_load_names_the_roles_whose_dumps_need_a_grant(cluster, attached_by_admin, tmp_path):
    (words := tmp_path / "words.txt").write_text("dog 1 0\ncat 1 1\n")
    load = as_role(attached_by_admin, "postgres"), "load", words, "--space", "pets"
    assert "load again with --grant owner" in weproxy(*load)
    assert "pg_dump" not in weproxy(*load, "--grant", "owner")
    assert b"dog" in run_program(cluster, "pg_dump", attached_by_admin)


def test_the_log_is_open_only_to_those_who_could_read_all_that_it_tells_of(attached_by_admin, tmp_path):
    url, log = attached_by_admin, "TABLE weproxy.changes"
    with Client(as_role(url, "postgres")) as admin, Client(url) as owner, Client(as_role(url, "backup")) as backup:
        with Client(as_role(url, "reader")) as reader:
            assert reader.error(log).sqlstate == "42501"
        admin.execute("CREATE TABLE secrets (LIKE items INCLUDING ALL)")
        attach(as_role(url, "postgres"), "secrets.embedding")
        assert owner.error(log).sqlstate == "42501"
        assert backup.rows(log)
        with rig.proxy(as_role(url, "postgres"), tmp_path):
            admin.execute("ALTER TABLE secrets ENABLE ROW LEVEL SECURITY")
            wait_until(lambda: not backup.rows(log))


@pytest.fixture(scope="module")
def original(new_database, real_vectors, load_small):
    load_small(url := find_pgvector(new_database()))
    create_items(url, *(some[:1000] for some in real_vectors))
    attach(url)
    return url


@pytest.fixture(scope="module")
def restore(cluster, new_database, original):
    """Dumps a database that has an attached column and a loaded space, and restores it into a new one."""

    def with_options(*options, into=None):
        dump = run_program(cluster, "pg_dump", '--exclude-schema="Ext"', "--extension=plpgsql", *options, original)
        into = into or find_pgvector(new_database())
        run_program(cluster, "psql", "-XvON_ERROR_STOP=1", into, given=dump)
        return into

    return with_options


def test_a_restore_without_privileges(restore, query, tmp_path):
    url = restore("--no-owner", "--no-acl")
    with Client(url) as owner:
        owner.execute("GRANT USAGE ON SCHEMA public TO reader; GRANT SELECT ON items TO reader")
    assert "owner's weproxy status" in forking.weproxy("status", "--database", as_role(url, "reader")).stderr
    with rig.proxy(url, tmp_path, always_accelerate=True) as proxy, Searcher(as_role(proxy.url, "reader")) as reader:
        assert reader.same(TOP_10, query)
        assert reader.error("TABLE weproxy.changes").sqlstate == "42501"
        assert reader.error("SELECT weproxy.register('items', '{id}', 'embedding', 1)").message_primary.endswith(
            "register"
        )


@pytest.mark.parametrize(
    "command",
    [["status"], ["attach", "items.embedding"], ["detach", "items.embedding"], ["drop", "small"], ["uninstall"]],
)
def test_each_command_works_after_a_restore_of_the_schema_alone(restore, command):
    assert weproxy(restore("--schema-only"), *command)


def test_a_restore_of_the_schema_alone_is_served_once_it_has_rows(restore, real_vectors, load_small, query, tmp_path):
    url = restore("--schema-only")
    with rig.proxy(url, tmp_path, always_accelerate=True) as proxy, Searcher(proxy.url) as client:
        assert len(re.findall(" tracked", weproxy(url, "status"))) == 2
        client.execute(
            "INSERT INTO items (id, embedding) SELECT n, array_fill(n, '{300}') FROM generate_series(1, 50) n"
        )
        client.execute("INSERT INTO items (id, embedding) VALUES (-1, %s)", query)
        client.await_mirror(TOP_10, query)
        assert client.same("SELECT id FROM items ORDER BY embedding <-> %s LIMIT 3", query)[0] == (-1,)
        load_small(url)
        assert client.agreed("SELECT word FROM knn('dog', 1)") == [("dogs",)]


def test_the_schema_and_then_the_data(restore, query, tmp_path):
    url = restore("--data-only", into=restore("--schema-only"))
    with rig.proxy(url, tmp_path, always_accelerate=True) as proxy, Searcher(proxy.url) as client:
        assert client.same(TOP_10, query)
        assert client.agreed("SELECT word FROM knn('dog', 1)") == [("dogs",)]


def test_triggers_that_a_restore_turned_off_and_on_again(restore):
    with Client(url := restore()) as owner:
        owner.execute("ALTER TABLE items ENABLE TRIGGER USER; ALTER TABLE weproxy.space_small ENABLE TRIGGER USER")
        assert owner.column("SELECT weproxy.signature(s) FROM weproxy.spaces s") == [None, None]
    assert len(re.findall(" tracked", weproxy(url, "status"))) == 2


def test_no_missing_right_on_our_schema_fails_a_statement(new_database, real_vectors, query, tmp_path):
    own_function = "CREATE FUNCTION knn(text, int) RETURNS text RETURN 'theirs'; GRANT SELECT ON items TO reader"
    with (
        open_shop(new_database(), real_vectors, 500, tmp_path, preparation=own_function) as proxy,
        Client(proxy.database) as owner,
        Searcher(as_role(proxy.url, "reader")) as reader,
    ):
        filtered = "SELECT id FROM items WHERE category = 3 ORDER BY embedding <=> %s::vector LIMIT 5"
        expected = [reader.same(sql, query) for sql in (TOP_10, filtered)]
        rights = owner.column("""
            SELECT 'USAGE ON SCHEMA weproxy'
            UNION ALL SELECT 'EXECUTE ON ROUTINE ' || oid::regprocedure FROM pg_proc
            WHERE pronamespace = 'weproxy'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
            UNION ALL SELECT 'SELECT ON ' || oid::regclass FROM pg_class
            WHERE relnamespace = 'weproxy'::regnamespace AND has_table_privilege('public', oid, 'SELECT')
        """)
        for right in rights:
            owner.execute(f"REVOKE {right} FROM PUBLIC")
            with reader.connection.transaction():
                assert [reader.rows(sql, query) for sql in (TOP_10, filtered)] == expected, right
                assert reader.value("SELECT knn(%s, 1)", ["dog"]) == "theirs"
            assert reader.rows(reader.literal(f"{TOP_10}; SELECT", query)) == expected[0]
            owner.execute(f"GRANT {right} TO PUBLIC")
        with Searcher(reader.url) as newcomer:  # the old session keeps its verdict for a minute
            assert newcomer.same(TOP_10, query) == expected[0]
        owner.execute("REVOKE USAGE ON SCHEMA weproxy FROM PUBLIC")
        assert "the role may not use it" in reader.verdict(TOP_10, query)


def test_pgvector_moves_to_another_schema_under_a_running_proxy(
    new_database, real_vectors, load_small, query, tmp_path
):
    load_small(url := new_database())
    with open_shop(url, real_vectors, 500, tmp_path) as proxy, Client(as_role(url, "postgres")) as admin:
        with Searcher(proxy.url) as client:
            rows = client.same(TOP_10, query)
            admin.execute("ALTER EXTENSION vector SET SCHEMA public")
            assert client.rows(TOP_10, query) == rows
            client.await_mirror(TOP_10, query)
            assert client.same(TOP_10, query) == rows
        wait_until(lambda: admin.rows("SELECT FROM pg_proc WHERE proname ~ '^release_' AND prosrc ~ 'public'"))
        with Searcher(proxy.url) as client:
            assert client.agreed("SELECT word FROM knn('dog', 1)") == [("dogs",)]


def test_a_publication_of_all_tables(tmp_path):
    (words := tmp_path / "words.txt").write_text("dog 1 0\ncat 1 1\ndog 0 1\n")
    with (
        rig.postgres(fsync="off", wal_level="logical") as source,
        rig.postgres(fsync="off", wal_retrieve_retry_interval="100ms") as target,
        Client(url := source.url()) as publisher,
        Client(target.url()) as subscriber,
    ):

        def assert_replicates():
            publisher.execute("INSERT INTO items VALUES (%s)", [number := next(_numbers) + 2])
            wait_until(lambda: subscriber.rows("SELECT FROM items WHERE id = %s", [number]))

        publisher.execute(f"CREATE EXTENSION vector; {SMALL}; CREATE PUBLICATION everything FOR ALL TABLES")
        subscriber.execute(f"CREATE EXTENSION vector; {SMALL}; TRUNCATE items")
        subscriber.execute(
            f"CREATE SUBSCRIPTION s CONNECTION '{make_conninfo(**conninfo_to_dict(url))}' PUBLICATION everything"
        )
        for command in (["attach", "items.embedding"], ["load", words, "--space", "pets"]):
            refusal = forking.weproxy(*command, "--database", url).stderr
            assert "the publication everything" in refusal
            assert_replicates()
            weproxy(url, *command, "--despite-publication")
            program, *options = re.search("pg_dump .*(?= THIS_DATABASE)", refusal)[0].split()
            run_program(target, "psql", "-X", target.url(), given=run_program(source, program, *options, url))
            assert_replicates()
        with rig.proxy(url, tmp_path / "cache"):
            weproxy(url, "load", words, "--space", "pets")
            publisher.execute("SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces")
            assert_replicates()
