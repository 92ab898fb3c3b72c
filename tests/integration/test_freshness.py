"""Whatever happens to a space, the next statement sees it: and as a rule, still with hints."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.helpers import Client, RawClient, assert_same
from tests.support.rig import wait_until
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Bind, Parse

SPACE = "weproxy.space_small"
ADD = f"INSERT INTO {SPACE} SELECT %s, embedding FROM {SPACE} WHERE word = %s"
UPSERT = f"INSERT INTO {SPACE} VALUES (%s, %s::real[]) ON CONFLICT (word) DO UPDATE SET embedding = excluded.embedding"
TRIGGER = f"weproxy_{sha256(b'small').hexdigest()[:10]}_row"
WRITES = {
    "a new neighbour": f"INSERT INTO {SPACE} SELECT 'doggo', embedding FROM {SPACE} WHERE word = 'dog'",
    "a neighbour is deleted": f"DELETE FROM {SPACE} WHERE word = 'dogs'",
    "a neighbour is renamed": f"UPDATE {SPACE} SET word = 'hounds' WHERE word = 'dogs'",
    "a neighbour loses its direction": f"UPDATE {SPACE} SET embedding = array_fill(0, '{{300}}') WHERE word = 'dogs'",
    "a far word comes near": f"UPDATE {SPACE} SET embedding = weproxy.embed('dog cat') WHERE word = 'tax'",
    "the query changes": f"UPDATE {SPACE} SET embedding = weproxy.embed('car') WHERE word = 'dog'",
    "a member gets an entry of its own": f"INSERT INTO {SPACE} VALUES ('red_car', weproxy.embed('dog'))",
    "an unknown word becomes known": f"INSERT INTO {SPACE} VALUES ('QQQQ', weproxy.embed('dog food'))",
}
SEARCHES = """
    SELECT 'knn', q, word, similarity FROM unnest('{dog, qqqq, house}'::text[]) q, knn(q, 3)
    UNION ALL SELECT 'set', 'dog', word, similarity FROM knn_in('dog', 2, '{dogs, cat, tax, Red Car, qqqq, house}')
    UNION ALL SELECT 'pair', 'dog', w, cosine_similarity('dog', w) FROM unnest('{tax, Red Car, qqqq}'::text[]) w
    UNION ALL SELECT 'analogy', 'dog', analogy_3cosmul('car', 'cars', 'dog'), 0
"""


@pytest.fixture
def client(private):
    with Client(private.url) as connection:
        yield connection


@pytest.fixture
def writer(private):
    """Writes past the proxy. The space is put back afterwards."""
    with Client(private.database) as connection:
        connection.execute(f"CREATE TEMP TABLE original AS TABLE {SPACE}")
        yield connection
        connection.execute(f"""
            ROLLBACK;
            DELETE FROM {SPACE} WHERE word IN (SELECT word FROM (TABLE {SPACE} EXCEPT TABLE original) extra);
            INSERT INTO {SPACE} SELECT * FROM original ON CONFLICT DO NOTHING
        """)


@pytest.mark.parametrize("write", WRITES)
def test_a_committed_write(client, writer, write):
    before = client.agreed(SEARCHES)
    writer.execute(WRITES[write])
    assert client.agreed(SEARCHES) != before


@pytest.mark.parametrize("write", WRITES)
def test_a_transactions_own_write_and_its_rollback(private, client, write):
    before = client.agreed(SEARCHES)
    with client.connection.transaction(force_rollback=True), Client(private.url) as other:
        client.execute(WRITES[write])
        during = client.rows(SEARCHES)
        assert_same(during, client.plain(SEARCHES))
        assert during != before
        assert client.agreed(SEARCHES.partition("UNION ALL SELECT 'pair'")[0])
        assert_same(other.fast(SEARCHES), before)
    assert_same(client.fast(SEARCHES), before)


def with_write_in_flight(client, writer, sql, write, rehearsals=0):
    """Postgres plans the statement after the probes, and takes its snapshot after that. A lock holds it there."""
    client.execute("""CREATE FUNCTION pg_temp.gate() RETURNS int IMMUTABLE LANGUAGE plpgsql
                      AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN 1; END'""")
    gated = f"SELECT * FROM ({sql}) s LIMIT 10000 * pg_temp.gate()"
    for _ in range(rehearsals):  # Postgres plans a prepared statement anew the first five times
        client.fast(gated)
    writer.execute("SELECT pg_advisory_lock(1)")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(client.rows, gated)
        waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'advisory' AND datname = current_database()"
        try:
            # Two readings, as within one the wait event is live and the query is from a copy made before it.
            (pid,) = wait_until(lambda: writer.column(waiting))
            assert "weproxy.hint(" in writer.value("SELECT query FROM pg_stat_activity WHERE pid = %s", [pid])
            writer.execute(write)
        finally:
            writer.execute("SELECT pg_advisory_unlock(1)")
        return running.result()


@pytest.mark.slow
def test_a_write_between_probe_and_statement_of_a_large_batch(client, writer):
    sql = f"SELECT * FROM knn_batch((SELECT word FROM {SPACE} WHERE position <= 700 OR word IN ('dog', 'tax')), 2)"
    before = client.fast(sql)
    rows = with_write_in_flight(
        client, writer, sql, f"{WRITES['a far word comes near']}; {WRITES['the query changes']}"
    )
    assert client.unhinted <= 10
    assert rows != before
    assert_same(rows, client.plain(sql))


@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_probe_and_statement(client, writer, write):
    before = client.agreed(SEARCHES)
    unhinted = client.unhinted
    rows = with_write_in_flight(client, writer, SEARCHES, WRITES[write])
    # Of the eight questions, only those about a changed value itself may lose their hints.
    assert client.unhinted - unhinted <= (6 if write == "the query changes" else 2)
    assert rows != before
    assert_same(rows, client.plain(SEARCHES))


@pytest.mark.parametrize("write", WRITES)
def test_a_snapshot_older_than_the_mirror(private, client, writer, write):
    before = client.agreed(SEARCHES)
    client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    writer.execute(WRITES[write])
    with Client(private.url) as other:
        assert other.fast(SEARCHES) != before
    assert_same(client.rows(SEARCHES), before)
    assert client.agreed(SEARCHES.partition("UNION ALL SELECT 'pair'")[0])


def test_a_write_that_commits_after_a_later_one(private, client, writer):
    writer.execute("BEGIN")
    writer.execute(ADD, ["zz1", "dog"])
    client.execute(ADD, ["zz2", "dog"])
    assert client.fast("SELECT word FROM knn('dog', 1)") == [("zz2",)]
    writer.execute("COMMIT")
    assert client.fast("SELECT word FROM knn('dog', 2)") == [("zz1",), ("zz2",)]


def test_a_few_changes_rebuild_nothing(private, client, writer):
    client.agreed(SEARCHES)
    builds = len(private.events("mirroring"))
    writer.execute(f"UPDATE {SPACE} SET embedding = weproxy.embed('dog ' || word) WHERE position % 2 = 0")
    assert client.agreed(SEARCHES)
    writer.execute(f"BEGIN; GRANT SELECT ON {SPACE} TO outsider")
    assert client.agreed(SEARCHES)
    writer.execute("ROLLBACK")
    assert client.agreed(SEARCHES)
    assert len(private.events("mirroring")) == builds


def test_an_old_snapshot_sees_a_table_that_has_since_become_a_child(client, writer):
    writer.execute(
        f"CREATE TABLE child AS SELECT * FROM {SPACE} WHERE word = 'dog'; ALTER TABLE child ALTER word SET NOT NULL"
    )
    writer.execute("UPDATE child SET word = 'zz'")
    client.agreed(SEARCHES)
    client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    writer.execute(f"ALTER TABLE child INHERIT {SPACE}")
    assert client.column("SELECT word FROM knn('dog', 1)") == ["zz"]
    client.execute("ROLLBACK")
    writer.execute(f"DROP TABLE child; ANALYZE {SPACE}")
    wait_until(lambda: "accelerated:" in client.plan("SELECT * FROM knn('dog', 1)")[0])


@pytest.mark.parametrize(
    "sql",
    [
        f"TRUNCATE {SPACE}; INSERT INTO {SPACE} SELECT * FROM original WHERE word <> 'dogs'",
        f"ALTER TABLE {SPACE} DISABLE TRIGGER {TRIGGER}; {WRITES['a neighbour is deleted']};"
        f"ALTER TABLE {SPACE} ENABLE ALWAYS TRIGGER {TRIGGER}",
        f"{WRITES['a neighbour is deleted']}; COMMIT; UPDATE {SPACE} SET position = position WHERE word = 'a'; COMMIT;"
        "SELECT weproxy.trim_changes(id, keep => 0) FROM weproxy.spaces",
    ],
)
def test_changes_that_the_log_lacks(client, writer, sql):
    before = client.agreed(SEARCHES)
    writer.execute(sql)
    assert client.agreed(SEARCHES) != before


def test_a_write_by_logical_replication(cluster, private, client, writer):
    before = client.agreed(SEARCHES)
    with Client(make_conninfo(private.database, user="postgres")) as admin:
        admin.execute("SET session_replication_role = replica")
        admin.execute(WRITES["a neighbour is renamed"])
    assert client.agreed(SEARCHES) != before


def test_a_log_restored_from_another_cluster(client, writer):
    writer.execute("INSERT INTO weproxy.changes SELECT id, true, '4000000000', NULL FROM weproxy.spaces")
    writer.execute(
        "INSERT INTO weproxy.change_logs SELECT id, true, '3000000000', '3000000001', 0, 0 FROM weproxy.spaces"
    )
    assert client.agreed(SEARCHES)


def test_too_many_uncommitted_changes_cost_only_time(client):
    with client.connection.transaction(force_rollback=True):
        client.execute(f"DELETE FROM {SPACE} WHERE word NOT IN ('dog', 'tax')")
        assert "differ in more than" in client.plan("SELECT * FROM knn('dog', 5)")[0]
        assert client.column("SELECT word FROM knn('dog', 5)") == ["tax"]


def test_a_lexicon_change(client, writer):
    before = client.agreed(SEARCHES)
    writer.execute("INSERT INTO weproxy.lexicon VALUES ('default', 'tax', weproxy.embed('dog'))")
    assert client.agreed(SEARCHES) != before
    writer.execute("DELETE FROM weproxy.lexicon")


@pytest.mark.slow
def test_readers_agree_with_postgres_under_a_busy_writer(client, writer, real_vectors):
    stop, chance = threading.Event(), random.Random(0)

    def write():
        while not stop.wait(0.002):
            word = chance.choice(["dogs", "cat", "tax", "qqqq", "red", "house", "home", "dog"])
            if chance.random() < 0.2:
                writer.execute(f"DELETE FROM {SPACE} WHERE word = %s", [word])
            else:
                vector = real_vectors[1][chance.randrange(4000)] + real_vectors[1][real_vectors[0].index("dog")]
                writer.execute(UPSERT, [word, vector.tolist()])

    oracle = SEARCHES
    for name in ("knn(", "knn_in(", "cosine_similarity(", "analogy_3cosmul("):
        oracle = oracle.replace(name, f"weproxy.{name}")
    writer.execute(f"CREATE VIEW oracle (a, b, c, d) AS {oracle}")
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write)
        try:
            results = [
                client.rows(f"SELECT true, * FROM ({SEARCHES}) s UNION ALL SELECT false, * FROM oracle")
                for _ in range(60)
            ]
        finally:
            stop.set()
        writing.result()
    writer.execute("DROP VIEW oracle")
    for rows in results:
        assert_same([row[1:] for row in rows if row[0]], [row[1:] for row in rows if not row[0]])
    assert len({tuple(rows) for rows in results}) > 30


@pytest.mark.slow
def test_a_mirror_survives_a_restart_and_damage(private, writer, tmp_path):
    def builds():
        with rig.proxy(private.database, tmp_path, always_accelerate=True) as proxy, Client(proxy.url) as client:
            assert client.agreed(SEARCHES)
            return len(proxy.events("mirroring"))

    assert builds() == 1
    writer.execute(WRITES["a new neighbour"])
    assert builds() == 0
    (segment,) = tmp_path.glob("*/*.segment")
    segment.write_bytes(bytes(100) + segment.read_bytes()[100:])
    assert builds() == 1


def test_the_proxys_own_connections_come_back(client, writer):
    writer.execute("""SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity
                      WHERE application_name = 'weproxy' AND datname = current_database()""")
    writer.execute(f"TRUNCATE {SPACE}; INSERT INTO {SPACE} SELECT * FROM original")
    wait_until(lambda: "accelerated:" in client.plan("SELECT * FROM knn('dog', 1)")[0])
    assert client.agreed(SEARCHES)


ONE_WORD = "SELECT * FROM knn('dog', 3)"


@pytest.mark.parametrize("write", ["a neighbour is renamed", "the query changes", "a far word comes near"])
def test_a_write_between_a_cached_plans_search_and_its_statement(client, writer, write):
    before = client.agreed(ONE_WORD)
    rows = with_write_in_flight(client, writer, ONE_WORD, WRITES[write], rehearsals=2)
    assert rows != before
    assert_same(rows, client.plain(ONE_WORD))


@pytest.mark.parametrize("write", ["a neighbour is renamed", "the query changes"])
def test_a_wrong_presumption_costs_no_hint(client, writer, write):
    before, _ = client.agreed(ONE_WORD), client.agreed(ONE_WORD)
    writer.execute(WRITES[write])
    assert client.agreed(ONE_WORD) != before


def test_the_lexicon_overrules_a_presumed_word(client, writer):
    before, _ = client.agreed(ONE_WORD), client.agreed(ONE_WORD)
    writer.execute("INSERT INTO weproxy.lexicon VALUES ('default', 'dog', weproxy.embed('tax'))")
    try:
        assert client.agreed(ONE_WORD)[0][0] == "tax" != before[0][0]
    finally:
        writer.execute("DELETE FROM weproxy.lexicon WHERE value = 'dog'")


def test_an_older_cursor_takes_no_later_presumption(private, client, writer):
    before, _ = client.agreed(ONE_WORD), client.agreed(ONE_WORD)
    with RawClient(private.url) as raw:
        raw.talk(messages.query(b"BEGIN"))
        raw.talk(Parse(b"s", ONE_WORD.encode(), ()), Bind(b"old", b"s", (), (), ()), SYNC)
        writer.execute(WRITES["a neighbour is renamed"])
        assert_same(after := client.agreed(ONE_WORD), client.agreed(ONE_WORD))
        assert [word for word, _ in after] != [word for word, _ in before]
        raw.talk(Bind(b"", b"s", (), (), ()), messages.execute(b""), SYNC)
        rows = [reply[1][0].decode() for reply in raw.talk(messages.execute(b"old"), SYNC) if reply[0] == "D"]
    assert rows == [word for word, _ in before]
