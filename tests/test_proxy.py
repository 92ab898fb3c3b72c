"""Real clients through the proxy, and hand-written message sequences beside what Postgres itself replies."""

import asyncio
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from tests.helpers import Client, RawClient, wait_until
from weproxy.wire import messages
from weproxy.wire.messages import STATEMENT, SYNC, Bind, Parse

WORDS = ["dog", "paris", "guitar", "winter", "apple", "king", "river", "bread"]
LONG_SEARCH = (
    "SELECT count(analogy_3cosmul(word, 'king', n)) FROM weproxy.space_english, unnest('{a,b,c,d,e,f}'::text[]) n"
)


@pytest.fixture
def neighbours(direct):
    return dict(direct.rows("SELECT query, target FROM weproxy.knn_batch(%s, 1)", [WORDS]))


def test_psql(cluster, proxy, neighbours):
    script = "SELECT term FROM knn('dog', 1);\nSELECT 1 \\; SELECT term FROM knn('king', 1);\n\\dt fruit\n"
    result = subprocess.run(
        [cluster.programs / "psql", "-XAt", proxy.url],
        input=script,
        env=os.environ | {"PGOPTIONS": "-c client_min_messages=debug1"},
        capture_output=True,
        text=True,
    )
    assert result.stdout.split() == [neighbours["dog"], "1", neighbours["king"], "public|fruit|table|owner"]
    assert "without a hint" not in result.stderr


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("prepare", [False, True])
def test_psycopg_runs_a_statement_many_times(client, neighbours, binary, prepare):
    sql = "SELECT term FROM knn(%b, %b)" if binary else "SELECT term FROM knn(%t, %t)"
    for word in WORDS:
        assert client.fast(sql, [word, 1], prepare=prepare, binary=binary) == [(neighbours[word],)]


def test_psycopg_pipeline(client, neighbours):
    with client.only_hints(), client.connection.pipeline():
        cursors = [client.execute("SELECT term FROM knn(%s, 1)", [word]) for word in WORDS]
    assert [cursor.fetchone()[0] for cursor in cursors] == [neighbours[word] for word in WORDS]


def test_asyncpg(proxy, neighbours):
    async def run():
        connection = await asyncpg.connect(proxy.url, server_settings={"client_min_messages": "debug1"})
        notices = []
        connection.add_log_listener(lambda _, notice: notices.append(notice.message))
        statement = await connection.prepare("SELECT term FROM knn($1,$2)")
        assert [kind.name for kind in statement.get_parameters()] == ["text", "int8"]
        assert {word: await statement.fetchval(word, 1) for word in WORDS} == neighbours
        assert await connection.fetchval("SELECT word FROM most_similar($1, $2)", "dog", ["car", "cat"]) == "cat"
        await connection.execute("CREATE TEMP TABLE found (q text, word text)")
        await connection.executemany(
            "INSERT INTO found SELECT $1::text, term FROM knn($1, 1)", [[word] for word in WORDS]
        )
        assert dict(await connection.fetch("TABLE found")) == neighbours
        async with connection.transaction():
            rows = connection.cursor("SELECT q, term FROM found, knn(q, $1)", 1, prefetch=3)
            assert {row["q"]: row["term"] async for row in rows} == neighbours
        await connection.fetch("PREPARE p (text) AS SELECT term FROM knn($1, 1)")
        assert await connection.fetchval("EXECUTE p('dog')") == neighbours["dog"]
        await connection.close()
        assert not [notice for notice in notices if "without a hint" in notice]

    asyncio.run(run())


def test_two_open_cursors_keep_their_own_hints(client, neighbours):
    with client.only_hints(), client.connection.transaction():
        for word in ("dog", "king"):
            client.execute(f"DECLARE {word} CURSOR FOR SELECT term FROM knn('{word}', 1)")
        assert [client.value(f"FETCH {word}") for word in ("dog", "king")] == [neighbours["dog"], neighbours["king"]]


def test_a_simple_query_commits(client, direct):
    client.execute("CREATE TABLE committed AS SELECT analogy('man', 'king', 'woman')")
    assert client.connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE
    direct.execute("DROP TABLE committed")


def test_login_is_relayed(proxy):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(make_conninfo(proxy.url, password="wrong"))


def test_other_databases_are_passed_through(proxy):
    with Client(make_conninfo(proxy.url, dbname="postgres")) as other:
        assert other.error("SELECT knn('dog', 1)").message_primary.startswith("function knn(")


@pytest.mark.parametrize(("encoding", "text"), [("LATIN1", "coffee é"), ("SJIS", "表 dog")])
def test_client_encodings(proxy, client, encoding, text):
    expected = client.rows("SELECT word FROM knn_in('coffee', 1, %s)", [[text]])
    with Client(proxy.url, client_encoding=encoding) as other:
        assert other.fast(f"SELECT word FROM knn_in('coffee', 1, ARRAY['{text}'])") == expected == [(text,)]
        assert other.fast("SELECT word FROM knn_in(%s, 1, %s)", [text, [text]]) == expected


def test_backslashes_as_escapes(client):
    client.execute("SET standard_conforming_strings = off; SET escape_string_warning = off")
    assert client.fast(r"SELECT word FROM knn_in('dog\'s', 1, ARRAY['cat\\', 'knn(\''])") == [("cat\\",)]


def test_an_empty_search_path(client, neighbours):
    client.execute("SET search_path = ''")
    assert client.agreed("SELECT term FROM knn('dog', 1)") == [(neighbours["dog"],)]


def extended(sql, *values, name=b""):
    return bytes(Parse(name, sql, [])) + bytes(Bind(b"", name, [], values, [])) + messages.execute(b"")


def simple(*statements):
    return [messages.query(sql) for sql in statements]


# `CALL` is a word operation, which Postgres gets as the plain function, padded to the same length.
CONVERSATIONS = {
    "an error rolls back a script": simple(b"INSERT INTO t VALUES (CALL); SELECT 1 / 0; SELECT 2", b"TABLE t"),
    "a script is parsed whole": simple(b"INSERT INTO t VALUES (CALL); COMMIT; SELEC 1", b"TABLE t"),
    "a script commits midway": simple(b"INSERT INTO t VALUES ('a'); BEGIN; SELECT CALL; COMMIT; SELECT x", b"TABLE t"),
    "a script leaves a transaction open": simple(b"SELECT CALL; BEGIN; SELECT 1", b"ROLLBACK"),
    "a script sets its isolation": simple(
        b"BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT CALL; SHOW transaction_isolation"
    ),
    "a script has a savepoint": simple(b"INSERT INTO t VALUES (CALL); SAVEPOINT s; SELECT 1", b"TABLE t"),
    "a script recovers": simple(b"BEGIN; SELECT 1 / 0", b"SELECT CALL; SELECT 1", b"ROLLBACK; SELECT CALL"),
    "a script uses its own table": simple(b"CREATE TEMP TABLE u AS SELECT 1 AS n; SELECT n, CALL FROM u"),
    "a script copies": [
        messages.query(b"COPY t FROM STDIN; SELECT w, CALL FROM t")
        + messages.message(b"d", b"a\n")
        + messages.message(b"c"),
        *simple(b"TABLE t"),
    ],
    "a script sets an open transaction's isolation": simple(
        b"BEGIN", b"SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT CALL; COMMIT"
    ),
    "a script chains": simple(b"INSERT INTO t VALUES (CALL); COMMIT AND CHAIN", b"TABLE t"),
    "a script fails a pipeline": [
        extended(b"INSERT INTO t VALUES ('a')") + messages.query(b"SELECT CALL; SELECT 1 / 0"),
        *simple(b"TABLE t"),
    ],
    "a query follows a bare Parse": [
        bytes(Parse(b"s", b"SELECT CALL", [])) + messages.FLUSH + messages.query(b"INSERT INTO t VALUES ('a')"),
        bytes(Parse(b"u", b"SELECT CALL", [])) + extended(b"VACUUM t") + SYNC,
    ],
    "a commit fails": simple(b"INSERT INTO t VALUES (CALL), (CALL)", b"TABLE t"),
    "a failed transaction": simple(b"BEGIN", b"SELECT CALL, 1 / 0", b"SELECT CALL", b"ROLLBACK", b"SELECT CALL"),
    "an error before ours in a pipeline": [
        extended(b"SELECT x") + extended(b"SELECT CALL") + SYNC,
        extended(b"SELECT CALL") + SYNC,
    ],
    "an error after ours in a pipeline": [
        extended(b"INSERT INTO t VALUES (CALL)") + extended(b"SELECT 1 / 0") + SYNC,
        *simple(b"TABLE t"),
    ],
    "the unnamed statement lives on": [
        extended(b"SELECT CALL, $1::int", b"1") + SYNC,
        bytes(Bind(b"", b"", [], [b"2"], [])) + messages.execute(b"") + SYNC,
        extended(b"SELECT 3") + SYNC,
    ],
    "wrong parameters": [extended(b"SELECT CALL, $1::int", b"x") + SYNC, extended(b"SELECT CALL, $1::int") + SYNC],
    "a name is taken, closed and dropped": [
        extended(b"SELECT CALL", name=b"s") + SYNC,
        extended(b"SELECT 1, CALL", name=b"s") + SYNC,
        messages.close(STATEMENT, b"s") + extended(b"SELECT 2, CALL", name=b"s") + SYNC,
        *simple(b"DEALLOCATE ALL"),
        bytes(Bind(b"", b"s", [], [], [])) + SYNC,
        *simple(b"SELECT count(*) FROM pg_prepared_statements"),
    ],
}


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_replies_are_those_of_postgres(proxy, database, name):
    def converse(url, schema):
        call = schema + b"analogy('man', 'king', 'woman')"
        with RawClient(url) as raw:
            raw.talk(messages.query(b"CREATE TEMP TABLE t (w text UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
            return [raw.talk(with_call(data, call)) for data in CONVERSATIONS[name]]

    def with_call(data, call):
        filled = b""
        while data:
            end = 1 + int.from_bytes(data[1:5])
            filled += messages.message(data[:1], data[5:end].replace(b"CALL", call))
            data = data[end:]
        return filled

    assert converse(proxy.url, b" " * 8) == converse(database, b"weproxy.")


@pytest.mark.parametrize(
    ("script", "sqlstate"),
    [
        ("ROLLBACK; INSERT INTO t SELECT analogy('a', 'b', 'c'); COMMIT; SELEC", "42601"),
        ("ROLLBACK; SET client_encoding = 'LATIN1'; INSERT INTO t SELECT '€' || analogy('a', 'b', 'c')", "25P02"),
    ],
)
def test_a_script_that_cannot_be_read_whole_commits_nothing(client, script, sqlstate):
    client.execute("CREATE TEMP TABLE t (w text)")
    client.error("BEGIN; SELECT 1 / 0")
    assert client.error(script).sqlstate == sqlstate
    client.execute("ROLLBACK")
    assert client.rows("TABLE t") == []


def test_a_script_may_not_change_how_it_is_read(client):
    assert client.error("SET standard_conforming_strings = off; SELECT 'a\\b', embed('a')").sqlstate == "0A000"


def test_a_long_search_stalls_nobody_and_can_be_cancelled(proxy, client, direct, neighbours):
    with Client(proxy.url) as searcher, ThreadPoolExecutor() as pool:
        searching = pool.submit(searcher.error, LONG_SEARCH)
        idle = """SELECT FROM pg_stat_activity WHERE pid = %s AND query LIKE '%%weproxy.survey%%'
                  AND wait_event = 'ClientRead' AND clock_timestamp() - query_start > '1 s'"""
        wait_until(lambda: direct.rows(idle, [searcher.connection.info.backend_pid]))
        assert client.fast("SELECT term FROM knn('dog', 1)") == [(neighbours["dog"],)]
        assert not searching.done()
        searcher.connection.cancel_safe()
        assert searching.result().sqlstate == "57014"
        assert searcher.fast("SELECT term FROM knn('dog', 1)") == [(neighbours["dog"],)]


@pytest.mark.parametrize("prepare", [False, True])
def test_a_timeout_in_a_probe_is_the_statements_error(client, prepare):
    client.execute("SET statement_timeout = '200ms'")
    sql = "SELECT * FROM knn((SELECT max(a::text) FROM generate_series(1, 1e5) a, generate_series(1, 1e5) b), 1)"
    assert client.error(sql, prepare=prepare).sqlstate == "57014"
    assert client.value("SELECT 1") == 1
