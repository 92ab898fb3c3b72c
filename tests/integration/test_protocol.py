"""The protocol's hazards: where possible, hand-written message sequences beside what Postgres itself replies."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import asyncpg
import psycopg
import psycopg2
import pytest
from psycopg.conninfo import make_conninfo

from tests.support.helpers import Client, RawClient
from tests.support.rig import wait_until
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, PORTAL, STATEMENT, SYNC, Bind, Parse

CALL = b"weproxy.analogy('man', 'king', 'woman')"
QUEEN = "SELECT analogy('man', 'king', 'woman')"
COPY_DONE = messages.message(b"c")
INT4_PLUS = 177  # the function's oid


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


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        *[("LATIN1", "coffee é"), ("WIN1252", "coffee €"), ("KOI8R", "кофе dog"), ("EUC_JP", "表 dog")],
        *[("SJIS", "dog 表"), ("BIG5", "dog 功"), ("GBK", "dog 乗")],  # these end in the byte of a backslash
    ],
)
def test_client_encodings(proxy, client, encoding, text):
    expected = client.rows("SELECT word FROM knn_in('coffee', 1, %s)", [[text]])
    with Client(proxy.url, client_encoding=encoding) as other:
        assert other.fast(f"SELECT word FROM knn_in('coffee', 1, ARRAY['{text}'])") == expected == [(text,)]
        assert other.fast("SELECT word FROM knn_in(%s, 1, ARRAY[%s])", [text, text]) == expected


def test_backslashes_as_escapes(client):
    client.execute("SET standard_conforming_strings = off; SET escape_string_warning = off")
    assert client.fast(r"SELECT word FROM knn_in('dog\'s', 1, ARRAY['cat\\', 'knn(\''])") == [("cat\\",)]


def test_an_empty_search_path(client):
    client.execute("SET search_path = ''")
    assert client.agreed(QUEEN) == [("queen",)]


def extended(sql, *values, name=b"", formats=()):
    return parse(sql, name) + bind(*values, name=name, formats=formats) + messages.execute(b"")


def parse(sql, name=b"", types=()):
    return bytes(Parse(name, sql, types))


def bind(*values, name=b"", portal=b"", formats=(), results=()):
    return bytes(Bind(portal, name, formats, values, results))


def page(portal, rows):
    return messages.message(b"E", portal, b"\0", rows.to_bytes(4))


def simple(*statements):
    return [messages.query(sql) for sql in statements]


def copy_data(data):
    return messages.message(b"d", data)


def function_call(oid, *values):
    return messages.message(b"F", oid.to_bytes(4), bytes(2), messages.data_row(*values)[5:], bytes(2))


@dataclass
class Until:
    """A step after which the client waits for these tags, and not for one ReadyForQuery."""

    tags: str
    data: bytes


ASK = extended(b"SELECT CALL") + SYNC
KNN = b"SELECT word FROM weproxy.knn($1, $2)"
COPY_IN = b"COPY t FROM STDIN"
COPY_OUT = b"COPY (SELECT q, word FROM unnest('{dog, car}'::text[]) q, weproxy.knn(q, 2)) TO STDOUT"
LATE_FAILURE = b"COPY (SELECT CALL, 1 / (3 - n) FROM generate_series(1, 5) n) TO STDOUT"
BAD_ROW = copy_data(b"too\tmany\n")
# In SJIS, the second byte of this character is that of a backslash.
SJIS_SEARCH = "SELECT word FROM weproxy.knn_in('dog', 1, ARRAY[E'cat 表'])".encode("cp932")

# `CALL` stands for a word operation. The proxy gets spaces in place of `weproxy.`, so positions stay the same.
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
        bytes(Parse(b"s", b"SELECT CALL", [])) + FLUSH + messages.query(b"INSERT INTO t VALUES ('a')"),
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
    "many Syncs are in flight": [
        Until("ZZZZ" * 10, (extended(KNN, b"dog", b"2") + SYNC + extended(b"SELECT x") + SYNC + SYNC + ASK) * 10)
    ],
    "Flush gets replies and commits nothing": [
        Until("C", extended(b"INSERT INTO t VALUES (CALL)") + FLUSH),
        Until("C", extended(b"SELECT w, CALL FROM t") + FLUSH),
        Until("E", extended(b"SELECT 1 / 0") + FLUSH),
        extended(b"SELECT CALL") + FLUSH + messages.query(b"SELECT CALL") + SYNC,
        *simple(b"TABLE t"),
    ],
    "a statement is described before it has values": [
        Until("T", parse(KNN, b"s") + messages.describe(STATEMENT, b"s") + FLUSH),
        Until("T", bind(b"dog", b"2", name=b"s") + messages.describe(PORTAL, b"") + FLUSH),
        messages.execute(b"") + SYNC,
        messages.describe(STATEMENT, b"s") + SYNC,
    ],
    "portals are read in pages, by turns": [
        Until("s", parse(KNN) + bind(b"dog", b"5", portal=b"a") + page(b"a", 2) + FLUSH),
        Until("2", bind(b"car", b"3", portal=b"b") + FLUSH),
        Until("Css", extended(b"SELECT CALL") + page(b"a", 2) + page(b"b", 2) + FLUSH),
        page(b"b", 2) + page(b"a", 2) + page(b"a", 2) + SYNC,
        page(b"a", 2) + SYNC,
    ],
    "the unnamed portal outlives hidden queries": [
        *simple(b"BEGIN"),
        parse(KNN) + bind(b"dog", b"5") + page(b"", 2) + SYNC,
        parse(b"SELECT CALL", b"s") + bind(name=b"s", portal=b"p") + page(b"p", 0) + page(b"", 0) + SYNC,
    ],
    "a commit fails at Sync": [extended(b"INSERT INTO t VALUES (CALL), (CALL)") + SYNC, ASK, *simple(b"TABLE t")],
    "a failed or skipped Parse takes no name": [
        parse(b"SELECT CALL, x", b"s") + parse(b"SELECT CALL", b"u") + SYNC,
        bind(name=b"s") + SYNC,
        bind(name=b"u") + SYNC,
        extended(b"SELECT CALL", name=b"s") + SYNC,
    ],
    "a name keeps its statement when a second Parse of it fails": [
        parse(KNN, b"s") + SYNC,
        parse(b"SELECT 1", b"s") + SYNC,
        bind(b"dog", b"2", name=b"s") + messages.execute(b"") + SYNC,
    ],
    "SQL and the protocol share names": [
        *simple(b"PREPARE s AS " + KNN),
        bind(b"dog", b"2", name=b"s") + messages.execute(b"") + parse(KNN, b"u") + SYNC,
        *simple(b"EXECUTE u('car', 2)", b"DEALLOCATE u"),
        bind(b"dog", b"2", name=b"u") + SYNC,
    ],
    "queries are put in front without waiting": [
        Until("ZZ", messages.query(b"BEGIN") + extended(KNN, b"dog", b"2", name=b"s") + SYNC),
        Until("ZZ", messages.query(b"COMMIT") + messages.query(b"DISCARD ALL")),
        Until("ZZ", messages.query(b"DISCARD ALL") + extended(KNN, b"car", b"1", name=b"s") + SYNC),
        bind(b"king", b"2", name=b"s") + messages.execute(b"") + SYNC,
    ],
    "a statement is only a comment": [*simple(b"-- CALL", b"; /* CALL */ ;"), extended(b"-- CALL") + SYNC, ASK],
    "there are none, one or all format codes": [
        extended(KNN, b"dog", b"2") + SYNC,
        extended(KNN, b"dog", b"2", formats=[0]) + SYNC,
        extended(KNN, b"dog", (2).to_bytes(8), formats=[1]) + SYNC,
        extended(KNN, b"dog", (2).to_bytes(8), formats=[0, 1]) + SYNC,
        extended(KNN, None, b"2", formats=[1, 0]) + SYNC,
        extended(b"SELECT CALL", formats=[1]) + SYNC,
        parse(b"SELECT CALL, 1") + bind(results=[0, 1]) + messages.execute(b"") + SYNC,
    ],
    "format codes are wrong": [
        extended(KNN, b"dog", b"2", formats=[0, 0, 0]) + SYNC,
        extended(KNN, b"dog", b"2", formats=[1]) + SYNC,
        extended(KNN, b"dog", b"2", formats=[0, 7]) + SYNC,
        ASK,
    ],
    "there are 65,535 parameters": [
        parse(b"SELECT word, $40000 FROM weproxy.knn($65535, 2)", types=[25] * 65_535)
        + bind(*[b"x"] * 65_534, b"dog", formats=[0, 1] * 32_767 + [0])
        + messages.execute(b"")
        + SYNC
    ],
    "a function call has its own ReadyForQuery": [
        Until("ZZZZ", function_call(INT4_PLUS, b"1", b"2") + ASK + function_call(INT4_PLUS, b"x", b"2") + ASK)
    ],
    "COPY in": [
        Until("G", messages.query(COPY_IN)),
        Until("ZZ", copy_data(b"a\n") + SYNC + FLUSH + COPY_DONE + messages.query(b"SELECT w, CALL FROM t")),
    ],
    "COPY in, extended": [
        Until("G", extended(b"SELECT CALL") + extended(COPY_IN) + SYNC),
        Until("ZZ", copy_data(b"a\n") + COPY_DONE + SYNC + extended(b"SELECT w, CALL FROM t") + SYNC),
    ],
    "COPY in, without waiting": [
        Until("ZZ", extended(COPY_IN) + SYNC + copy_data(b"a\n") + COPY_DONE + SYNC + ASK),
        *simple(b"TABLE t"),
    ],
    "COPY in, with its only Sync before the data": [
        Until("DZ", extended(COPY_IN) + SYNC + copy_data(b"a\n") + COPY_DONE + ASK),
    ],
    "COPY in fails early": [
        Until("ZZ", messages.query(b"COPY x FROM STDIN") + copy_data(b"a\n") + COPY_DONE + ASK),
        Until("ZZZ", extended(b"COPY x FROM STDIN") + SYNC + copy_data(b"a\n") + COPY_DONE + SYNC + ASK),
    ],
    "COPY in fails late": [
        Until("G", messages.query(COPY_IN)),
        BAD_ROW,
        copy_data(b"a\n") + COPY_DONE + ASK,
        Until("G", extended(COPY_IN) + SYNC),
        Until("ZZ", BAD_ROW + copy_data(b"a\n") + COPY_DONE + SYNC + ASK),
    ],
    "COPY in fails before it reads the Sync behind it": [
        *simple(b"CREATE TEMP VIEW v AS SELECT 1"),
        Until("ZZZ", extended(b"COPY v FROM STDIN") + SYNC + COPY_DONE + SYNC + ASK),
        Until("GEZ", extended(b"COPY v FROM STDIN") + SYNC),
        Until("ZZ", COPY_DONE + SYNC + ASK),
    ],
    "COPY in is given up": [
        Until("G", extended(COPY_IN) + SYNC),
        Until("ZZ", copy_data(b"a\n") + messages.message(b"f", b"enough\0") + SYNC + ASK),
        *simple(b"TABLE t"),
    ],
    "COPY out": [Until("ZZ", messages.query(COPY_OUT) + ASK), Until("ZZ", extended(COPY_OUT) + SYNC + ASK)],
    "COPY out fails early": [
        Until("ZZ", messages.query(b"COPY (SELECT x, CALL) TO STDOUT") + ASK),
        Until("ZZ", extended(b"COPY (SELECT CALL, 1 / 0) TO STDOUT") + SYNC + ASK),
    ],
    "errors point into COPY": simple(b"COPY (SELECT CALL, x) TO STDOUT"),
    "errors point into COPY, extended": [extended(b"COPY (SELECT CALL, x) TO STDOUT") + SYNC],
    "errors point into a statement that is analysed again": [
        parse(b"SELECT CALL, w FROM t", b"s") + SYNC,
        *simple(b"ALTER TABLE t RENAME w TO v"),
        bind(name=b"s") + SYNC,
    ],
    "COPY out fails late": [
        Until("ZZ", messages.query(LATE_FAILURE) + ASK),
        Until("ZZ", extended(LATE_FAILURE) + SYNC + ASK),
    ],
    "a client notifies itself": [
        *simple(b"LISTEN news", b"SELECT pg_notify('news', CALL)", b"NOTIFY news; SELECT CALL"),
        extended(b"NOTIFY news") + ASK,
    ],
    "a changed setting is reported": [
        *simple(b"SELECT set_config('application_name', CALL, false)"),
        extended(b"SET application_name = 'a'") + ASK,
    ],
    "output settings are unusual": [
        *simple(b"SET bytea_output = escape; SET extra_float_digits = -15; SET DateStyle = German"),
        extended(KNN, b"dog", b"2") + SYNC,
    ],
    "errors point into multibyte text": [
        *simple("SELECT '日本語é', x, CALL".encode(), "SELECT '日本語é', CALL, '🐕', CALL, x".encode()),
        extended("SELECT CALL, '日本語é', x".encode()) + SYNC,
        *simple("SELECT weproxy.analogy('é', x, 'b')".encode(), "SELECT CALL, 'é' FROM".encode()),
    ],
    "errors point into a script": simple(
        "SELECT 'é'; SELECT CALL; /* 語 */ SELECT CALL, x".encode(), "SELECT CALL, 'é'; SELECT x".encode()
    ),
    "errors point into text in SJIS": simple(b"SET client_encoding = SJIS", SJIS_SEARCH + b" WHERE x", SJIS_SEARCH),
    "a warning points after a call": simple(b"SET standard_conforming_strings = off", rb"SELECT CALL, 'a\\b'"),
    "text is not in the client's encoding": [extended(KNN, b"\xff", b"2") + SYNC, *simple(b"SELECT CALL, '\xff'"), ASK],
    "a pipeline sets its encoding": [extended(b"SET client_encoding = SJIS") + extended(SJIS_SEARCH) + SYNC],
    "the encoding is set without waiting": [
        Until("ZZ", messages.query(b"SET client_encoding = SJIS") + messages.query(SJIS_SEARCH))
    ],
    "a pipeline sets its quoting": [
        extended(b"SET standard_conforming_strings = off")
        + extended(rb"SELECT word FROM weproxy.knn('dog\'s', 1)")
        + SYNC
    ],
}


def converse(url, steps, schema):
    """The replies to each step, and how many answers were computed without a hint."""
    replies = []
    with RawClient(url) as raw:
        raw.talk(messages.query(b"CREATE TEMP TABLE t (w text UNIQUE DEFERRABLE INITIALLY DEFERRED)"))
        for step in steps:
            until, data = (step.tags, step.data) if isinstance(step, Until) else ("Z", step)
            raw.send(*with_calls(data, schema))
            # Notifications and changed settings may come at any point.
            replies.append(sorted(raw.read(until), key=lambda reply: reply[0] in "AS"))
        return replies, raw.unhinted


def with_calls(data, schema):
    while data:
        end = 1 + int.from_bytes(data[1:5])
        yield messages.message(data[:1], data[5:end].replace(b"CALL", CALL).replace(b"weproxy.", schema))
        data = data[end:]


def assert_replies_are_those_of_postgres(proxy, database, steps):
    expected, _ = converse(database, steps, b"weproxy.")
    replies, unhinted = converse(proxy.url, steps, b" " * 8)
    assert replies == expected
    assert unhinted == 0


@pytest.mark.parametrize("name", CONVERSATIONS)
def test_replies_are_those_of_postgres(proxy, database, name):
    assert_replies_are_those_of_postgres(proxy, database, CONVERSATIONS[name])


def test_a_sync_among_copy_data_is_ignored_even_if_the_copy_has_just_failed(proxy):
    steps = [Until("G", extended(COPY_IN) + SYNC), Until("DZ", BAD_ROW + SYNC + COPY_DONE + SYNC + ASK)]
    replies, unhinted = converse(proxy.url, steps, b"")
    assert ("".join(reply[0] for reply in replies[1]), unhinted) == ("EZ12DCZ", 0)


def test_a_scripts_copy_fails_while_a_message_of_its_data_is_half_sent(proxy):
    row = copy_data(b"a" * 50 + b"\n")
    with RawClient(proxy.url) as raw:
        raw.talk(messages.query(b"CREATE TEMP TABLE t (w text)"))
        raw.send(messages.query(b"SELECT knn('dog', 1); " + COPY_IN))
        raw.read("G")
        assert raw.talk(BAD_ROW, row[:20]) == [("E", "22P04", None), ("Z", b"I")]
        assert ("D", [b"0"]) in raw.talk(row[20:], COPY_DONE, messages.query(b"SELECT count(*) FROM t"))


def test_a_conversation_notices_missing_hints(database):
    assert converse(database, [ASK], b"weproxy.")[1] == 1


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


def test_messages_may_be_larger_than_any_buffer(proxy, database):
    large = b"x" * (6 << 20)
    steps = [
        extended(b"SELECT CALL, $1::text", large) + SYNC,
        *simple(b"SELECT CALL, length('" + large + b"')"),
        Until("G", messages.query(COPY_IN)),
        copy_data(large + b"\n") + COPY_DONE,
        *simple(b"COPY (SELECT CALL, repeat('x', 6 << 20)) TO STDOUT", b"SELECT (CALL || repeat('x', 6 << 20))::int"),
    ]
    assert_replies_are_those_of_postgres(proxy, database, steps)


def test_messages_may_come_byte_by_byte(proxy):
    with RawClient(proxy.url) as raw:
        data = extended(QUEEN.encode()) + SYNC + messages.query(QUEEN.encode())
        expected = raw.talk(data, readies=2)
        for byte in data:
            raw.send(bytes([byte]))
        assert raw.read("ZZ") == expected
        assert expected.count(("D", [b"queen"])) == 2


def test_a_client_may_write_while_replies_pile_up(proxy):
    value, count = b"x" * (1 << 20), 24
    with RawClient(proxy.url) as raw, ThreadPoolExecutor() as pool:
        sending = pool.submit(raw.send, extended(f"{QUEEN}, $1::text".encode(), value) * count, SYNC)
        assert raw.read("Z").count(("D", [b"queen", value])) == count
        sending.result()
        assert raw.unhinted == 0


def test_a_client_that_does_not_read_holds_back_its_backend_and_nobody_else(proxy, client, direct):
    with RawClient(proxy.url) as raw:
        raw.send(messages.query(f"{QUEEN}, repeat('x', 1 << 20) FROM generate_series(1, 64)".encode()))
        wait_until(lambda: waits_for(direct, raw.pid) == "ClientWrite")
        assert client.fast(QUEEN) == [("queen",)]
        assert raw.read("Z")[-2:] == [("C", b"SELECT 64\0"), ("Z", b"I")]


def waits_for(direct, pid):
    return direct.value("SELECT wait_event FROM pg_stat_activity WHERE pid = %s", [pid])


@pytest.fixture
def stall(direct):
    """Sends a statement whose hidden query then waits, until `direct` gives up its advisory lock."""

    def send(raw, wrap):
        raw.talk(
            messages.query(b"""CREATE FUNCTION pg_temp.late(word text) RETURNS text STABLE LANGUAGE plpgsql
                               AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN word; END'""")
        )
        direct.execute("SELECT pg_advisory_lock(1)")
        raw.send(wrap(b"SELECT analogy('man', 'king', pg_temp.late('woman'))"))
        wait_until(lambda: waits_for(direct, raw.pid) == "advisory")
        assert "weproxy.probe" in direct.value("SELECT query FROM pg_stat_activity WHERE pid = %s", [raw.pid])

    return send


WRAPS = {
    "simple": messages.query,
    "script": lambda sql: messages.query(sql + b"; SELECT 1"),
    "extended": lambda sql: extended(sql) + SYNC,
}


def test_an_idle_client_is_notified(proxy, direct):
    with RawClient(proxy.url) as raw:
        raw.talk(*simple(b"LISTEN news", QUEEN.encode()), readies=2)
        direct.execute("NOTIFY news, 'hello'")
        assert raw.read("A") == [("A", b"news\0hello\0")]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_notification_during_a_hidden_query_arrives_once(proxy, direct, stall, wrap):
    with RawClient(proxy.url) as raw:
        raw.talk(messages.query(b"LISTEN news"))
        stall(raw, WRAPS[wrap])
        direct.execute("NOTIFY news, 'hello'")
        direct.execute("SELECT pg_advisory_unlock(1)")
        replies = raw.read("Z") + raw.talk(SYNC)
        assert replies.count(("A", b"news\0hello\0")) == replies.count(("D", [b"queen"])) == 1


def test_an_idle_client_hears_why_its_backend_ended(proxy, direct):
    with RawClient(proxy.url) as raw:
        raw.talk(messages.query(QUEEN.encode()))
        direct.execute("SELECT pg_terminate_backend(%s)", [raw.pid])
        assert raw.read("Z") == [("E", "57P01", None)]


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_client_hears_why_its_backend_ended_during_a_hidden_query(proxy, direct, stall, wrap):
    with RawClient(proxy.url) as raw:
        stall(raw, WRAPS[wrap])
        direct.execute("SELECT pg_terminate_backend(%s)", [raw.pid])
        assert raw.read("Z")[-1] == ("E", "57P01", None)


def test_a_client_that_vanishes_leaves_no_backend(proxy, direct):
    with RawClient(proxy.url) as raw:
        raw.send(extended(QUEEN.encode()), FLUSH)
        assert ("D", [b"queen"]) in raw.read("C")
    wait_until(lambda: not direct.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [raw.pid]))


@pytest.mark.skipif(psycopg.pq.version() < 180_000, reason="protocol 3.2 came with libpq 18")
@pytest.mark.parametrize("version", ["3.0", "3.2"])
def test_the_protocol_version_is_that_of_postgres_and_its_cancel_key_works(proxy, database, direct, version):
    with (
        Client(proxy.url, max_protocol_version=version) as client,
        Client(database, max_protocol_version=version) as peer,
        ThreadPoolExecutor() as pool,
    ):
        assert client.connection.pgconn.full_protocol_version == peer.connection.pgconn.full_protocol_version
        pid = client.connection.info.backend_pid
        sleeping = pool.submit(client.error, f"{QUEEN}, pg_sleep(30)")
        wait_until(lambda: waits_for(direct, pid) == "PgSleep")
        client.connection.cancel_safe()
        assert sleeping.result().sqlstate == "57014"
        assert client.fast(QUEEN) == [("queen",)]


def test_large_objects_are_written_and_read_between_word_operations(proxy):
    content = bytes(range(256)) * 4096
    with closing(psycopg2.connect(proxy.url)) as connection, connection.cursor() as cursor:
        stored = connection.lobject(mode="rwb")
        stored.write(content)
        cursor.execute(QUEEN)
        stored.seek(0)
        assert (cursor.fetchall(), stored.read()) == ([("queen",)], content)


def test_a_changed_result_type_is_reported_so_that_drivers_prepare_again(proxy, client):
    sql = "SELECT pets.*, word FROM pets, knn(name, 1)"
    create, alter = "CREATE TEMP TABLE pets AS SELECT 'dog' AS name", "ALTER TABLE pets ADD age int DEFAULT 3"
    client.execute(create)
    client.fast(sql, prepare=True)
    client.execute(f"DO $$ BEGIN {alter}; END $$")  # psycopg would forget its statements on seeing an ALTER
    assert client.error(sql, prepare=True).source_function == "RevalidateCachedQuery"

    async def run():
        connection = await asyncpg.connect(proxy.url)
        await connection.execute(create)
        await connection.fetch(sql)
        await connection.execute(alter)
        row = await connection.fetchrow(sql)
        await connection.close()
        return tuple(row)

    assert asyncio.run(run()) == ("dog", 3, "dogs")
