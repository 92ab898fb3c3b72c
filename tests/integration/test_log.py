"""The change log: what it holds, how large it gets, and that it stands in no writer's way."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.conninfo import make_conninfo

from tests.support.helpers import Client
from tests.support.items import attach, find_pgvector

pytestmark = pytest.mark.slow

FILL = "INSERT INTO items SELECT n, 0, array_fill(n, '{384}') FROM generate_series(%s::int, %s) n"
LOG_BYTES = "SELECT sum(weproxy.entry_bytes(keys)) FROM weproxy.changes"


@pytest.fixture
def url(new_database):
    with Client(url := find_pgvector(new_database())) as owner:
        owner.execute("CREATE TABLE items (id int PRIMARY KEY, n int, embedding vector(384))")
        owner.execute("GRANT SELECT, INSERT, UPDATE, DELETE ON items TO reader")
    attach(url)
    return url


@pytest.fixture
def owner(url):
    with Client(url) as connection:
        yield connection


@pytest.fixture(params=["owner", "reader"])
def writer(request, url):
    """The table's owner, whose keys are logged in batches, or a role with no more than the right to write."""
    with Client(make_conninfo(url, user=request.param)) as connection:
        yield connection


def taken(owner):
    """Empties the log. Returns the keys of changed vectors, and the others. None stands for any row."""
    keys = {True: [], False: []}
    for of_vectors, listed in owner.rows("DELETE FROM weproxy.changes RETURNING of_vectors, keys"):
        keys[of_vectors] += [None] if listed is None else map(int, json.loads(f"[{listed}]"))
    return tuple(sorted(set(some), key=str) for some in keys.values())


def test_it_tells_a_new_vector_from_other_changes(owner, writer):
    writer.execute(FILL, [1, 5])
    assert taken(owner) == ([1, 2, 3, 4, 5], [])
    writer.execute("UPDATE items SET n = 1, embedding = CASE WHEN id % 2 = 0 THEN NULL ELSE embedding END")
    assert taken(owner) == ([2, 4], [1, 3, 5])
    writer.execute("UPDATE items SET id = 9 WHERE id = 1; DELETE FROM items WHERE id = 2")
    assert taken(owner) == ([1, 2, 9], [])
    writer.execute("UPDATE items SET n = 2 WHERE false")
    assert taken(owner) == ([], [])


def test_statements_inside_statements_and_subtransactions_lose_no_key(owner, writer):
    owner.execute("""
        CREATE FUNCTION echo() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
          BEGIN INSERT INTO items VALUES (NEW.id + 100); RAISE division_by_zero;
          EXCEPTION WHEN division_by_zero THEN INSERT INTO items VALUES (-NEW.id); END;
          RETURN NULL;
        END $$;
        CREATE TRIGGER zz AFTER INSERT ON items FOR EACH ROW WHEN (NEW.id BETWEEN 1 AND 3) EXECUTE FUNCTION echo()
    """)
    writer.execute("WITH more AS (INSERT INTO items VALUES (7), (8)) INSERT INTO items VALUES (1), (2), (3)")
    assert taken(owner) == ([-1, -2, -3, 1, 2, 3, 7, 8], [])


@pytest.mark.parametrize(
    ("when", "action", "logged"),
    [
        ("AFTER INSERT ON items", "RESET ALL", [None]),
        ("BEFORE INSERT ON items FOR EACH ROW", "SET LOCAL session_replication_role = replica", [1]),
    ],
)
def test_a_trigger_that_changes_settings_hides_no_write(url, owner, when, action, logged):
    owner.execute(f"""
        CREATE FUNCTION meddle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN {action}; RETURN NEW; END';
        CREATE TRIGGER audit {when} EXECUTE FUNCTION meddle()
    """)
    with Client(make_conninfo(url, user="postgres")) as admin:
        admin.execute("INSERT INTO items VALUES (1)")
    assert taken(owner)[0] == logged


def test_a_session_whose_login_has_been_dropped_can_write(cluster, url, owner):
    with Client(cluster.url()) as admin:
        admin.execute(
            f"CREATE ROLE lease LOGIN PASSWORD '{cluster.password}' IN ROLE owner; ALTER ROLE lease SET role = owner"
        )
        with Client(make_conninfo(url, user="lease")) as lease:
            admin.execute("DROP ROLE lease")
            lease.execute("INSERT INTO items VALUES (1), (2)")
    assert taken(owner)[0] == [1, 2]


def test_a_statement_of_many_rows_lists_them_all_and_spills_nothing(url, owner):
    with Client(make_conninfo(url, user="postgres")) as admin:
        admin.execute("SET temp_file_limit = '5MB'; SET work_mem = '4MB'")
        for sql in (admin.literal(FILL, [1, 30_000]), "UPDATE items SET embedding = NULL", "DELETE FROM items"):
            admin.execute(sql)
            assert len(taken(owner)[0]) == 30_000


def test_it_stays_small_without_a_proxy(owner, writer):
    writer.execute("INSERT INTO items SELECT generate_series(1, 1000)")
    writer.execute("""DO $$ BEGIN FOR i IN 1 .. 300 LOOP
                        UPDATE items SET n = i; UPDATE items SET id = -id; COMMIT;
                      END LOOP; END $$""")
    assert owner.value(LOG_BYTES) < 2_300_000
    writer.execute("DO $$ BEGIN FOR i IN 1 .. 25000 LOOP INSERT INTO items VALUES (5000 + i); COMMIT; END LOOP; END $$")
    assert owner.value(LOG_BYTES) < 3_600_000  # two logs, each of a megabyte, and 50 bytes for each row of the table
    assert owner.value("SELECT count(*) FROM weproxy.changes WHERE of_vectors") > 5000


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_writers_of_different_rows_never_fail_each_other(url, isolation):
    def write(start):
        with Client(url) as writer:
            writer.execute(f"SET SESSION CHARACTERISTICS AS TRANSACTION ISOLATION LEVEL {isolation}")
            writer.execute("SET lock_timeout = '2s'")
            for first in range(start, start + 120_000, 400):
                writer.execute("INSERT INTO items SELECT generate_series(%s::int, %s)", [first, first + 399])

    list(ThreadPoolExecutor().map(write, [10**6, 2 * 10**6]))


@pytest.mark.parametrize(
    "change",
    [
        "ALTER id TYPE bigint",
        "ALTER id TYPE text",
        "ALTER embedding TYPE vector",
        "ALTER embedding TYPE real[]",
        "RENAME embedding TO other",
        "RENAME id TO other",
        "DROP embedding",
        "DROP n, ADD m text",
        "SET UNLOGGED",
        "INHERIT parent",
        "RENAME TO other; ALTER TABLE other RENAME TO items",
        "ADD CHECK (true); ALTER TABLE partitioned ATTACH PARTITION items DEFAULT",
    ],
)
def test_it_hinders_no_change_to_the_table(owner, writer, change):
    owner.execute("CREATE TABLE parent (); CREATE TABLE partitioned (LIKE items) PARTITION BY RANGE (id)")
    writer.execute(FILL, [1, 3])
    owner.execute(f"ALTER TABLE items {change}")
    taken(owner)
    assert writer.execute("INSERT INTO items VALUES ('4'), ('5')").rowcount == 2
    assert writer.execute("DELETE FROM items").rowcount == 5
    assert taken(owner)[0] in ([1, 2, 3, 4, 5], [None])


def test_a_write_leaves_a_seeded_sequence_and_lastval_alone(owner):
    owner.execute("CREATE SEQUENCE numbers START 42")
    expected = owner.rows("SELECT setseed(0.5), random()")
    owner.execute("SELECT setseed(0.5), nextval('numbers')")
    owner.execute(FILL, [1, 3000])
    assert owner.rows("SELECT random(), lastval()") == [(expected[0][1], 42)]
