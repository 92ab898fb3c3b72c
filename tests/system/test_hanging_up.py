"""What a client sent before it hung up runs as it would in Postgres alone."""

import os
import shutil
import socket
import ssl
import struct
import time
from contextlib import contextmanager

import pytest
import trustme

from tests.support import injections, rig
from tests.support.helpers import Client, dial, read_to_end, startup_packet
from tests.support.items import attach
from tests.support.programs import require
from tests.support.rig import wait_until
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, SYNC, TERMINATE, Bind, Parse, message
from weproxy.server.startup import TLS_REQUEST

# The proxy must find the client gone while it is still at work.
SLOW_SEARCHES = [injections.delay_hints, injections.shorten_the_grace_after_a_hang_up]
SCHEMA = """
    CREATE TABLE notes (pid int DEFAULT pg_backend_pid(), body text);
    CREATE TABLE groups (extra int) INHERITS (notes);
    CREATE TABLE points AS SELECT n AS id, ARRAY[n, 1]::vector(2) AS place FROM generate_series(1, 2000) n;
    ALTER TABLE points ADD PRIMARY KEY (id);
    CREATE FUNCTION note(text) RETURNS void LANGUAGE sql AS 'INSERT INTO notes (body) VALUES ($1)';
    CREATE VIEW noting AS SELECT note('view')::text
"""
SEARCH = "SELECT word FROM weproxy.knn('dog', 1)"
WRITTEN_SEARCH = f"INSERT INTO notes (body) {SEARCH}"
COPY, COPY_DATA, COPY_DONE = "COPY notes (body) FROM STDIN", message(b"d", b"a\n"), message(b"c")


def simple(sql):
    return messages.query(sql.encode())


def extended(sql, *values):
    parse, bind = Parse(b"", sql.encode(), ()), Bind(b"", b"", (), values, ())
    return bytes(parse) + bytes(bind) + messages.execute(b"")


def insert(size=1):
    return f"INSERT INTO notes (body) VALUES ('{'a' * size}')"


# Each is what the client sends, and the beginnings of the notes that must come of it.
CASES = {
    "a long write": (simple(insert(100_000)), ["aaaa"]),
    "a longer write": (simple(insert(3_000_000)), ["aaaa"]),
    "a long Parse": (extended(insert(100_000)) + SYNC, ["aaaa"]),
    "a long parameter": (extended("INSERT INTO notes (body) VALUES ($1)", b"a" * 3_000_000) + SYNC, ["aaaa"]),
    "a table named groups": (simple("INSERT INTO groups (body, extra) VALUES ('a', 1)"), ["a"]),
    "a written search": (simple(WRITTEN_SEARCH), ["dogs"]),
    "a written search, bound": (extended(WRITTEN_SEARCH.replace("'dog'", "$1"), b"dog") + SYNC, ["dogs"]),
    "a write in WITH": (simple(f"WITH w AS ({insert()}) {SEARCH}"), ["a"]),
    "a function that writes": (simple(f"SELECT note(word) FROM ({SEARCH}) s"), ["dogs"]),
    "a view that writes": (simple(f"SELECT * FROM noting, ({SEARCH}) s"), ["view"]),
    "a written pgvector search": (
        simple("INSERT INTO notes (body) SELECT id FROM points ORDER BY place <-> '[7,1]' LIMIT 1"),
        ["7"],
    ),
    "a write behind a search": (simple(SEARCH) + simple(insert()), ["a"]),
    "a long write behind a search": (simple(SEARCH) + simple(insert(70_000)), ["aaaa"]),
    "a write before a search": (simple(f"SELECT pg_sleep(0.3); {insert()}") + simple(SEARCH), ["a"]),
    "a search before the Sync": (extended(insert()) + extended(SEARCH) + SYNC, ["a"]),
    "a search before COMMIT": (b"".join(map(extended, ("BEGIN", insert(), SEARCH, "COMMIT"))) + SYNC, ["a"]),
    "a script": (simple(f"{insert()}; {SEARCH}; {WRITTEN_SEARCH}; {SEARCH}"), ["a", "dogs"]),
    "COPY behind a search": (extended(SEARCH) + extended(COPY) + COPY_DATA + COPY_DONE + SYNC, ["a"]),
    "COPY in a script": (simple(f"{WRITTEN_SEARCH}; {COPY}") + COPY_DATA + COPY_DONE, ["a", "dogs"]),
    "COPY with no end": (simple(f"{WRITTEN_SEARCH}; {COPY}") + COPY_DATA, []),
    "no COMMIT": (simple(f"BEGIN; {WRITTEN_SEARCH}"), []),
    "no Sync": (extended(WRITTEN_SEARCH) + FLUSH, []),
    "half a message": (simple(WRITTEN_SEARCH) + simple(insert(200_000))[:100_000], ["dogs"]),
}


@pytest.fixture(scope="module")
def certificate():
    with rig.open_folder() as folder:
        trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "pem")
        (folder / "rules").write_text("host all postgres all trust\nhost all all all password")
        (folder / "pem").chmod(0o600)
        yield folder / "pem"


@pytest.fixture(scope="module")
def server(certificate, load_small):
    tls = {"ssl": "on", "ssl_cert_file": certificate, "ssl_key_file": certificate}
    if os.geteuid() == 0:
        shutil.chown(certificate, "nobody")
    with rig.postgres(fsync="off", hba_file=certificate.with_name("rules"), **tls) as cluster:
        load_small(cluster.url())
        with Client(cluster.url()) as admin:
            admin.execute(SCHEMA)
        attach(cluster.url(), "points.place")
        yield cluster


@pytest.fixture(scope="module")
def ports(server, certificate, tmp_path_factory):
    """Postgres's, and those of proxies that reach it with and without TLS."""
    options = {"inject": SLOW_SEARCHES, "always_accelerate": True, "tls_certificate": certificate}
    with (
        rig.proxy(server.url(), tmp_path_factory.mktemp("cache"), backend="sslmode=disable", **options) as plain,
        rig.proxy(server.url(), tmp_path_factory.mktemp("cache"), backend="sslmode=require", **options) as secured,
    ):
        yield {"direct": server.port, "plain": plain.port, "tls": secured.port}
        for running in (plain, secured):
            assert '"level": "error"' not in running.log.read_text()


@pytest.fixture
def admin(server):
    with Client(server.url()) as connection:
        yield connection


@contextmanager
def logged_in(port, is_encrypted=False):
    """A socket, and its backend's process id."""
    connection = dial(port)
    if is_encrypted:
        connection.sendall(TLS_REQUEST)
        assert connection.recv(1) == b"S"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = context.wrap_socket(connection)
    with connection:
        connection.sendall(startup_packet(user="postgres"))
        greeting = b""
        while not greeting.endswith(message(b"Z", b"I")):
            received = connection.recv(1 << 16)
            assert received, f"the login was refused: {greeting}"
            greeting += received
        yield connection, int.from_bytes(greeting.partition(b"K\0\0\0\x0c")[2][:4])


def notes_of(admin, pid):
    wait_until(lambda: not admin.rows("SELECT FROM pg_stat_activity WHERE pid = %s", [pid]))
    return admin.column("SELECT left(body, 4) FROM notes WHERE pid = %s ORDER BY 1", [pid])


@pytest.mark.parametrize("case", CASES)
def test_what_was_sent_runs(ports, admin, case):
    sent, expected = CASES[case]
    pids = {}
    for way, port in ports.items():
        for ending in (TERMINATE, b""):
            with logged_in(port, is_encrypted=way == "tls") as (connection, pids[way, ending]):
                connection.sendall(sent + ending)
    assert {key: notes_of(admin, pid) for key, pid in pids.items()} == dict.fromkeys(pids, expected)


@pytest.mark.parametrize("ending", [b"", simple("COMMIT")], ids=["alone", "before COMMIT"])
def test_a_slow_search_in_a_transaction_that_has_written(ports, admin, ending):
    for way, port in ports.items():
        with logged_in(port, is_encrypted=way == "tls") as (connection, pid):
            connection.sendall(simple(f"BEGIN; {insert()}"))
            assert connection.recv(1 << 16).endswith(message(b"Z", b"T"))
            connection.sendall(simple(f"{SEARCH}, pg_sleep(0.5)") + ending)
        assert notes_of(admin, pid) == ["a"] * bool(ending)


def test_a_written_search_runs_through_a_pooler_too(server, admin, tmp_path):
    require(rig.PGBOUNCER, "PgBouncer")
    with (
        rig.pgbouncer(server, server.url(), auth_type="trust") as pooled,
        rig.proxy(server.url(), tmp_path, backend=pooled, inject=SLOW_SEARCHES) as running,
    ):
        for number, ending in enumerate((TERMINATE, b"")):
            with logged_in(running.port) as (connection, _):
                connection.sendall(simple(f"SELECT note('pooled {number}') FROM ({SEARCH}) s") + ending)
        wait_until(lambda: admin.value("SELECT count(*) FROM notes WHERE body ~ 'pooled'") == 2)


def test_a_reset_loses_no_more_than_a_close(ports, admin):
    for port in ports.values():
        with logged_in(port) as (connection, pid):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(simple(f"{WRITTEN_SEARCH}; {WRITTEN_SEARCH}"))
        assert notes_of(admin, pid) == ["dogs", "dogs"]


def test_a_client_that_does_not_even_wait_for_its_login(ports, admin):
    for way, port in ports.items():
        with dial(port) as connection:
            connection.sendall(startup_packet(user="postgres") + simple(f"SELECT note('{way}') FROM ({SEARCH}) s"))
        wait_until(lambda way=way: admin.rows("SELECT FROM notes WHERE body = %s", [way]))


def test_a_client_that_leaves_in_place_of_giving_its_password_is_not_waited_for(ports):
    for port in ports.values():
        with dial(port) as connection:
            connection.sendall(startup_packet(user="stranger") + simple(insert()))
            connection.shutdown(socket.SHUT_WR)
            assert read_to_end(connection).startswith(b"R")


def test_a_client_that_closes_only_its_own_half_gets_every_reply(ports, admin):
    sent = simple(insert(100_000)) + simple("SELECT repeat('b', 3000000)") + simple(WRITTEN_SEARCH) + simple(SEARCH)
    replies = {}
    for way, port in ports.items():
        with logged_in(port) as (connection, pid):
            connection.sendall(sent)
            connection.shutdown(socket.SHUT_WR)
            version = message(b"S", b"server_version\0", admin.value("SHOW server_version").encode(), b"\0")
            replies[way] = read_to_end(connection).replace(version, b"")
        assert notes_of(admin, pid) == ["aaaa", "dogs"]
    assert replies["direct"].endswith(b"dogsC\0\0\0\rSELECT 1\0Z\0\0\0\5I")
    assert len(set(replies.values())) == 1


@pytest.mark.parametrize("way", ["plain", "tls"])
@pytest.mark.parametrize(
    "sent",
    [simple(f"{SEARCH} endless"), extended(f"{SEARCH} endless") + SYNC + TERMINATE],
    ids=["simple", "extended"],
)
def test_a_search_that_writes_nothing_is_given_up(ports, admin, sent, way):
    with logged_in(ports[way], is_encrypted=way == "tls") as (connection, pid):
        connection.sendall(simple(insert()) + sent)
    assert notes_of(admin, pid) == ["a"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT generate_series(1, 1e15)",
        "DO $$ BEGIN LOOP RAISE NOTICE 'still here'; PERFORM pg_sleep(0.1); END LOOP; END $$",
        "SET client_connection_check_interval = 50",
    ],
    ids=["rows", "notices", "a check"],
)
def test_postgres_still_learns_that_the_client_is_gone(ports, admin, sql):
    pids = []
    for port in ports.values():
        with logged_in(port) as (connection, pid):
            connection.sendall(simple(sql) + simple("SELECT pg_sleep(600)") + TERMINATE)
            time.sleep(0.1)
            pids.append(pid)
    wait_until(lambda: not admin.rows("SELECT FROM pg_stat_activity WHERE pid = ANY (%s)", [pids]), seconds=15)
