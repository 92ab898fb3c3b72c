"""Passwords, TLS on either leg, and rules of Postgres's that were not meant for the proxy's clients."""

import asyncio
import hashlib
import hmac
import os
import shutil
import signal
import socket
import ssl
import subprocess
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from ipaddress import ip_address
from types import SimpleNamespace

import asyncpg
import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.helpers import Client, dial, is_accelerated, read_to_end, refusal, startup_packet
from tests.support.injections import REMOTE, REMOTE_APPEARS_AS, make_a_peer_remote, move_the_ident_port
from tests.support.programs import require
from tests.support.rig import wait_until
from weproxy.postgres.upstream import connect
from weproxy.protocol import authentication, messages
from weproxy.server.startup import CANCEL, TLS_REQUEST, packet

SECRET, ODD_SECRET = "open-sesame", "pâss 🔑"
RULES = """
    local     all by_peer        peer map=anyone
    local     all all            scram-sha-256
    host      all by_trust   all trust
    host      all by_md5     all md5
    host      all in_clear   all password
    hostssl   all by_cert    all cert
    hostssl   all tls_only   all scram-sha-256
    hostnossl all plain_only all scram-sha-256
    host      all postgres,by_scram,odd,light all scram-sha-256
"""


@pytest.fixture(scope="module")
def files():
    with rig.open_folder() as folder:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "root")
        trustme.CA().cert_pem.write_to_path(folder / "other_root")
        for name in ("postgres", "proxy", "renewed", "by_cert"):
            issued = authority.issue_cert("127.0.0.1", common_name=name)
            issued.private_key_and_cert_chain_pem.write_to_path(folder / name)
            (folder / name).chmod(0o600)
        (folder / "sockets").mkdir()
        (folder / "sockets").chmod(0o777)
        (folder / "rules").write_text(RULES)
        (folder / "users").write_text("anyone /.* by_peer\n")
        if os.geteuid() == 0:
            shutil.chown(folder / "postgres", "nobody")
        yield SimpleNamespace(**{path.name: path for path in folder.iterdir()})


@pytest.fixture(scope="module")
def server(files, load_small):
    tls = {"ssl": "on", "ssl_cert_file": files.postgres, "ssl_key_file": files.postgres, "ssl_ca_file": files.root}
    places = {"listen_addresses": f"127.0.0.1,{REMOTE}", "unix_socket_directories": files.sockets}
    with rig.postgres(fsync="off", hba_file=files.rules, ident_file=files.users, **tls, **places) as cluster:
        load_small(cluster.url())
        with connect(cluster.url()) as admin:
            for role in ("by_scram", "by_trust", "by_peer", "by_cert", "in_clear", "tls_only", "plain_only"):
                admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{SECRET}'")
            admin.execute(f"CREATE ROLE odd LOGIN PASSWORD '{ODD_SECRET}'")
            admin.execute(f"SET password_encryption = md5; CREATE ROLE by_md5 LOGIN PASSWORD '{SECRET}'")
            admin.execute("GRANT SELECT ON weproxy.space_small TO PUBLIC")
        yield cluster


@pytest.fixture(scope="module")
def reloadable(server, files, tmp_path_factory):
    options = {"socket_folder": tmp_path_factory.mktemp("s"), "log_level": "debug"}
    with rig.proxy(server.url(), tmp_path_factory.mktemp("cache"), inject=[make_a_peer_remote], **options) as running:
        running.options = options
        yield running
        log = running.log.read_text()
        assert not [secret for secret in (SECRET, server.password, "Traceback") if secret in log]


@pytest.fixture
def proxy_with(reloadable):
    """Changes the settings, which is much quicker than starting a proxy. Returns the URL for the role by_scram."""

    def reload(**settings):
        reloads = len(reloadable.events("reloaded"))
        reloadable.configure(**reloadable.options, **settings)
        reloadable.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(reloadable.events("reloaded")) > reloads)
        return make_conninfo(reloadable.url, user="by_scram", password=SECRET)

    return reload


def encryption(url, **options):
    """Whether the client's leg, and the server's, use TLS."""
    with Client(url, **options) as client:
        upstream = client.value("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")
        return client.connection.pgconn.ssl_in_use, upstream


@pytest.mark.parametrize("user", ["by_scram", "by_md5", "in_clear"])
@pytest.mark.parametrize("client_tls", [False, True])
@pytest.mark.parametrize("server_tls", [False, True])
def test_each_password_method_with_libpqs_defaults(proxy_with, files, user, client_tls, server_tls):
    certificate = {"tls_certificate": files.proxy} if client_tls else {}
    url = proxy_with(backend="sslmode=prefer" if server_tls else "sslmode=disable", **certificate)
    assert encryption(url, user=user) == (client_tls, server_tls)
    assert is_accelerated(url, user=user)
    assert "password authentication failed" in refusal(url, user=user, password="wrong")


def test_scram_over_two_tls_legs_takes_any_password_and_driver(proxy_with, reloadable, files):
    url = proxy_with(tls_certificate=files.proxy, backend="channel_binding=require")
    assert encryption(url, user="odd", password=ODD_SECRET, sslmode="verify-full", sslrootcert=files.root) == (
        True,
        True,
    )
    assert encryption(url, sslmode="disable") == (False, True)

    async def with_asyncpg():
        connection = await asyncpg.connect(reloadable.url, user="by_scram", password=SECRET, ssl="require")
        try:
            return await connection.fetchval("SELECT word FROM knn($1, 1)", "dog")
        finally:
            await connection.close()

    assert asyncio.run(with_asyncpg()) == "dogs"


def test_a_client_can_bind_the_channel_only_if_the_certificates_are_the_same(proxy_with, reloadable, files):
    assert "channel binding" in refusal(proxy_with(tls_certificate=files.proxy), channel_binding="require")
    wait_until(lambda: "same certificate as Postgres" in reloadable.log.read_text())
    assert is_accelerated(proxy_with(tls_certificate=files.postgres), channel_binding="require")


def test_binding_that_the_operator_requires_is_not_skipped(proxy_with):
    assert "channel_binding=require" in refusal(proxy_with(backend="channel_binding=require"), user="by_md5")


@pytest.mark.parametrize(
    ("options", "user", "outcome"),
    [
        ("sslmode=disable", "tls_only", "no pg_hba.conf entry"),
        ("sslmode=allow", "by_scram", False),
        ("sslmode=allow", "tls_only", True),
        ("sslmode=prefer", "plain_only", False),
        ("sslmode=prefer sslrootcert={other_root}", "by_scram", False),
        ("sslmode=require", "by_scram", True),
        ("sslmode=require", "plain_only", "no pg_hba.conf entry"),
        ("sslmode=require sslrootcert={other_root}", "by_scram", "certificate"),
        ("sslmode=verify-ca sslrootcert={other_root}", "by_scram", "certificate"),
        ("sslmode=verify-ca sslrootcert={root} host=localhost", "by_scram", True),
        ("sslmode=verify-full sslrootcert={root} host=localhost", "by_scram", "certificate"),
        ("sslmode=verify-full sslrootcert={root}", "by_scram", True),
        ("sslmode=verify-full sslrootcert={root} host=127.0.0.1 hostaddr=127.0.0.2", "by_scram", True),
        ("sslrootcert=system", "by_scram", "certificate"),
        ("sslmode=require host={sockets}", "by_scram", False),
        ("sslmode=verify-full sslrootcert={root} sslsni=0", "by_scram", True),
        ("sslmode=verify-full sslrootcert={root} sslsni=0 host=localhost", "by_scram", "certificate"),
        ("require_auth=scram-sha-256", "by_scram", True),
        ("require_auth=scram-sha-256 sslmode=disable", "by_scram", False),
        ("require_auth=scram-sha-256", "by_md5", "scram-sha-256"),
        ("require_auth=scram-sha-256,md5", "by_md5", True),
        ("require_auth=scram-sha-256,md5", "in_clear", "scram-sha-256,md5"),
        ("require_auth=scram-sha-256", "by_trust", "scram-sha-256"),
        ("require_auth=!password,!md5", "in_clear", "!password"),
        ("require_auth=!password", "by_trust", True),
        ("require_auth=!none", "by_trust", "!none"),
        ("require_auth=!none", "by_md5", True),
        ("require_auth=none", "by_trust", True),
        ("require_auth=none", "by_scram", "none"),
        ("channel_binding=require require_auth=scram-sha-256", "by_scram", True),
        ("host={sockets} requirepeer=daemon", "by_scram", "requirepeer"),
    ],
)
def test_an_option_means_what_it_does_to_libpq(proxy_with, server, files, options, user, outcome):
    options = options.format_map(vars(files))
    direct = f"{make_conninfo(server.url(), password=SECRET)} {options}"
    for url in (direct, proxy_with(backend=options)):
        if isinstance(outcome, str):
            assert outcome in refusal(url, user=user)
        else:
            assert encryption(url, user=user)[1] == outcome


def test_direct_tls_to_postgres(proxy_with, files):
    with impostor(files.postgres, is_direct=True) as port:
        assert "it is the impostor" in refusal(proxy_with(backend=f"port={port} sslmode=require sslnegotiation=direct"))


def test_a_clients_require_auth_sees_postgress_method_unless_the_proxy_stands_in(proxy_with, files):
    for settings in ({}, {"tls_certificate": files.proxy, "backend": "sslmode=disable"}):
        assert is_accelerated(url := proxy_with(**settings), require_auth="scram-sha-256")
        assert "requirement" in refusal(url, user="by_md5", require_auth="scram-sha-256")
    assert is_accelerated(proxy_with(tls_certificate=files.postgres), require_auth="scram-sha-256")
    assert "cleartext password" in refusal(proxy_with(tls_certificate=files.proxy), require_auth="scram-sha-256")


@contextmanager
def impostor(certificate, *requests, is_direct=False):
    """A server that sends these authentication requests at once, and then an error. Yields its port."""

    def serve():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection, suppress(OSError):
                    if not is_direct and connection.recv(8) == TLS_REQUEST:
                        connection.sendall(b"S")
                    with context.wrap_socket(connection, server_side=True) as secured:
                        secured.recv(1 << 16)
                        secured.sendall(b"".join(messages.message(b"R", request) for request in requests) + farewell)

    context, farewell = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        messages.report(b"E", b"FATAL", b"28P01", b"it is the impostor"),
    )
    context.load_cert_chain(certificate)
    context.set_alpn_protocols(["postgresql"])
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        pool.submit(serve)
        try:
            yield listener.getsockname()[1]
        finally:
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("then", [authentication.CLEAR_PASSWORD, authentication.OK], ids=["password", "none"])
def test_require_auth_holds_to_the_end_of_the_exchange(proxy_with, reloadable, files, then):
    with impostor(files.postgres, authentication.SASL + b"SCRAM-SHA-256\0\0", then) as port:
        proxy_with(backend=f"port={port} require_auth=scram-sha-256")
        with dial(reloadable.port) as connection:
            connection.sendall(startup_packet(user="by_scram"))
            replies = read_to_end(connection)
    assert b"require_auth=scram-sha-256" in replies
    assert messages.message(b"R", then) not in replies


@pytest.mark.parametrize(
    ("host", "common_name", "other_names", "is_accepted"),
    [
        ("127.0.0.1", "127.0.0.1", [], True),
        ("127.0.0.1", "127.0.0.1", [x509.DNSName("db.example")], True),
        ("127.0.0.1", "127.0.0.1", [x509.IPAddress(ip_address("127.0.0.3"))], False),
        ("127.0.0.1", "db", [x509.DNSName("127.0.0.1")], True),
        ("127.0.0.1", "127.0.0.10", [], False),
        ("0:0::1", "db", [x509.IPAddress(ip_address("::1"))], True),
        ("db.example", "DB.example", [x509.IPAddress(ip_address("127.0.0.1"))], True),
        ("db.example", "db.example", [x509.DNSName("other.example")], False),
        ("my_db.example", "db", [x509.DNSName("*.example")], True),
        ("a.db.example", "db", [x509.DNSName("*.example")], False),
        ("example", "*.example", [], False),
        ("db.example", "d*.example", [], False),
    ],
)
def test_verify_full_matches_names_as_libpq_does(proxy_with, tmp_path, host, common_name, other_names, is_accepted):
    key, name = (
        ec.generate_private_key(ec.SECP256R1()),
        x509.Name([x509.NameAttribute(x509.OID_COMMON_NAME, common_name)]),
    )
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, datetime(2000, 1, 1), datetime(2100, 1, 1))
    if other_names:
        builder = builder.add_extension(x509.SubjectAlternativeName(other_names), critical=False)
    (pem := tmp_path / "pem").write_bytes(
        builder.sign(key, SHA256()).public_bytes(Encoding.PEM)
        + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    )
    with impostor(pem) as port:
        address = f"host={host} hostaddr=127.0.0.1 port={port} sslmode=verify-full sslrootcert={pem}"
        for url in (address, proxy_with(backend=address)):
            assert ("it is the impostor" if is_accepted else "certificate") in refusal(url)


@pytest.mark.parametrize(("iterations", "salt"), [(1, b"sixteen bytes..."), (4096, b"short")])
def test_the_proxy_stands_in_for_any_scram_verifier(proxy_with, server, files, iterations, salt):
    salted = hashlib.pbkdf2_hmac("sha256", SECRET.encode(), salt, iterations)
    client_key, server_key = (hmac.digest(salted, label, "sha256") for label in (b"Client Key", b"Server Key"))
    parts = (b64encode(part).decode() for part in (salt, hashlib.sha256(client_key).digest(), server_key))
    with connect(server.url()) as admin:
        verifier = "SCRAM-SHA-256${}:{}${}:{}".format(iterations, *parts)
        admin.execute(f"DROP ROLE IF EXISTS light; CREATE ROLE light LOGIN PASSWORD '{verifier}'")
    assert is_accelerated(url := proxy_with(tls_certificate=files.proxy), user="light")
    assert "password authentication failed" in refusal(url, user="light", password="wrong")


def test_the_backends_options_are_defaults_for_each_client(proxy_with):
    url = proxy_with(backend="options='-c work_mem=5MB -c lock_timeout=7s'")
    with Client(url, options="-c lock_timeout=9s") as client:
        assert (client.value("SHOW work_mem"), client.value("SHOW lock_timeout")) == ("5MB", "9s")
    with Client(url, options="") as client:
        assert client.value("SHOW lock_timeout") == "7s"


def test_a_server_without_tls_is_refused_if_sslmode_requires_it(proxy_with, cluster):
    assert "does not offer TLS" in refusal(proxy_with(backend=f"port={cluster.port} sslmode=require"))


def test_hosts_are_tried_in_order(proxy_with, server):
    hosts = f"host=127.0.0.1,127.0.0.1 port={rig.free_port()},{server.port}"
    assert is_accelerated(proxy_with(backend=hosts))
    assert is_accelerated(proxy_with(backend=f"{hosts} target_session_attrs=read-write"))
    assert "target_session_attrs" in refusal(proxy_with(backend=f"{hosts} target_session_attrs=standby"))


def test_a_root_certificate_at_the_end_of_a_large_bundle_is_trusted(proxy_with, files, tmp_path):
    (bundle := tmp_path / "bundle").write_bytes(files.other_root.read_bytes() * 500 + files.root.read_bytes())
    assert is_accelerated(proxy_with(backend=f"sslmode=verify-full sslrootcert={bundle}"))


def test_a_reload_takes_a_new_certificate(proxy_with, reloadable, files):
    for name in ("proxy", "renewed"):
        proxy_with(tls_certificate=getattr(files, name))
        with encrypted(reloadable.port, files) as connection:
            assert (("commonName", name),) in connection.getpeercert()["subject"]


@contextmanager
def encrypted(port, files, alpn=("postgresql",), is_direct=False):
    context = ssl.create_default_context(cafile=files.root)
    if alpn:
        context.set_alpn_protocols(alpn)
    with dial(port) as connection:
        if not is_direct:
            connection.sendall(TLS_REQUEST)
            assert connection.recv(1) == b"S"
        with context.wrap_socket(connection, server_hostname="127.0.0.1") as secured:
            yield secured


def test_direct_tls_needs_alpn(proxy_with, reloadable, files):
    url = proxy_with(tls_certificate=files.proxy)
    assert encryption(url, sslnegotiation="direct", sslmode="require") == (True, True)
    with encrypted(reloadable.port, files, alpn=(), is_direct=True) as connection:
        assert read_to_end(connection) == b""


def test_plain_bytes_behind_the_tls_request_are_not_taken_for_encrypted_ones(proxy_with, reloadable, files):
    proxy_with(tls_certificate=files.proxy)
    with dial(reloadable.port) as connection:
        connection.sendall(TLS_REQUEST + startup_packet(user="by_trust", database="postgres"))
        assert connection.recv(1) == b"S"
        assert b"server_version" not in read_to_end(connection)


def test_each_kind_of_encryption_is_declined_once_and_the_packet_may_come_in_single_bytes(proxy_with, reloadable):
    proxy_with()
    gss_request = packet((80877104).to_bytes(4))
    with dial(reloadable.port) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for byte in gss_request + TLS_REQUEST + startup_packet(user="by_trust", database="postgres") + b"X\0\0\0\4":
            connection.send(bytes([byte]))
        assert read_to_end(connection).startswith(b"NN" + messages.message(b"R", bytes(4)))
    with dial(reloadable.port) as connection:
        connection.sendall(gss_request * 2)
        assert b"unsupported frontend protocol" in read_to_end(connection)


def test_later_versions_and_extensions_are_negotiated_away(proxy_with, reloadable, server):
    proxy_with()
    request = startup_packet(3 << 16 | 9, user="by_trust", database="postgres", **{"_pq_.compression": "on"})

    def first_reply(port):
        with dial(port) as connection:
            connection.sendall(request + b"X\0\0\0\4")
            reply = read_to_end(connection)
            return reply[: 1 + int.from_bytes(reply[1:5])]

    assert first_reply(reloadable.port) == first_reply(server.port)
    assert first_reply(reloadable.port).endswith(b"_pq_.compression\0")


def test_a_cancel_request_works_inside_tls_and_outside(proxy_with, reloadable, server, files):
    proxy_with(tls_certificate=files.proxy, backend="sslmode=require")
    # A key that the proxy does not know may be that of another proxy's client.
    for is_encrypted, port in ((False, reloadable.port), (True, reloadable.port), (True, server.port)):
        with dial(port) as connection, Client(server.url()) as admin:
            connection.sendall(
                startup_packet(user="by_trust", database="postgres") + messages.query(b"SELECT pg_sleep(60)")
            )
            wait_until(lambda: admin.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
            key = connection.recv(1 << 16).partition(b"K\0\0\0\x0c")[2][:8]
            with encrypted(reloadable.port, files) if is_encrypted else dial(reloadable.port) as cancelling:
                cancelling.sendall(packet(CANCEL + key))
                assert read_to_end(cancelling) == b""
            connection.sendall(b"X\0\0\0\4")
            assert b"57014" in read_to_end(connection)


def test_a_client_on_a_unix_socket(proxy_with, reloadable, files):
    assert is_accelerated(proxy_with(), host=reloadable.options["socket_folder"])
    assert is_accelerated(proxy_with(backend=f"host={files.sockets}"), host=reloadable.options["socket_folder"])


def test_a_rule_without_a_password_admits_only_those_who_could_use_it_directly(proxy_with, reloadable, files):
    by_socket, with_certificate = f"host={files.sockets}", f"sslcert={files.by_cert} sslkey={files.by_cert}"
    assert is_accelerated(proxy_with(), user="by_trust")
    assert is_accelerated(proxy_with(backend=by_socket), user="by_peer", host=reloadable.options["socket_folder"])
    for backend, user in ((f"host={REMOTE}", "by_trust"), (by_socket, "by_peer"), (with_certificate, "by_cert")):
        assert "set trust_clients" in refusal(proxy_with(backend=backend), user=user)
        assert is_accelerated(proxy_with(backend=backend, trust_clients=True), user=user)


def test_a_refused_logins_early_query_never_runs(proxy_with, reloadable, server):
    proxy_with(backend=f"host={REMOTE}")
    with dial(reloadable.port) as connection, Client(server.url()) as admin:
        connection.sendall(
            startup_packet(user="by_trust", database="postgres") + messages.query(b"SELECT lo_create(77)")
        )
        assert read_to_end(connection).startswith(b"E")
        wait_until(lambda: not admin.rows("SELECT FROM pg_stat_activity WHERE usename = 'by_trust'"))
        assert admin.rows("SELECT FROM pg_largeobject_metadata") == []


def test_another_os_user_does_not_get_the_proxys_peer_rule(server, files, tmp_path):
    require(os.geteuid() == 0, "root, to act as another user")
    database = make_conninfo(server.url(), host=files.sockets)
    with rig.open_folder() as folder, rig.proxy(database, tmp_path, socket_folder=folder) as running:
        psql = [server.programs / "psql", f"host={folder} port={running.port} user=by_peer dbname=postgres"]
        result = subprocess.run(psql, capture_output=True, text=True, **server.process_options)
        assert "set trust_clients" in result.stderr


def test_loopback_is_not_trusted_while_an_ident_server_runs(server, tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as ident,
        rig.proxy(server.url(), tmp_path, inject=[partial(move_the_ident_port, ident.getsockname()[1])]) as running,
    ):
        assert "set trust_clients" in refusal(running.url, user="by_trust")
        ident.close()
        assert is_accelerated(running.url, user="by_trust")


def test_a_password_does_not_go_on_to_another_machine_in_the_clear(proxy_with):
    assert "TLS between weproxy and Postgres" in refusal(
        proxy_with(backend=f"host={REMOTE} sslmode=disable"), user="in_clear"
    )
    assert is_accelerated(proxy_with(backend=f"host={REMOTE}"), user="in_clear")


def test_clients_on_other_machines(server, files, tmp_path):
    options = server.url(), tmp_path, "--listen", f"{REMOTE}:0"
    tls = {"tls_certificate": files.proxy}
    with rig.proxy(*options, inject=[make_a_peer_remote], address_in_application_name=True, **tls) as running:
        url = make_conninfo(running.url, password=SECRET, user="by_scram")
        assert "requires TLS" in refusal(url, sslmode="disable")
        assert "set trust_clients" in refusal(url, user="by_trust")
        with Client(url, application_name="shop") as client:
            assert client.value("SHOW application_name") == f"shop [{REMOTE_APPEARS_AS}]"
    with rig.proxy(*options, inject=[make_a_peer_remote], allowed_networks=["192.0.2.0/24"]) as running:
        url = make_conninfo(running.url, password=SECRET, user="by_scram")
        assert is_accelerated(url)
        assert "TLS between you and weproxy" in refusal(url, user="in_clear")


def test_allowed_networks(proxy_with):
    assert "127.0.0.1 is not in weproxy's allowed_networks" in refusal(proxy_with(allowed_networks=["10.0.0.0/8"]))


@pytest.mark.parametrize(
    "database",
    [
        "postgresql://me:s3cr3t%zz@127.0.0.1/shop",
        "postgresql://me:s3@cr3t@127.0.0.1/shop",
        "postgresql://localhost:s3cr3t/x@127.0.0.1/shop",
        "postgres:/me:s3cr3t@127.0.0.1/shop",
        "host=127.0.0.1 password=my s3cr3t",
    ],
)
@pytest.mark.parametrize("command", ["serve", "status"])
def test_an_unreadable_address_does_not_show_its_password(command, database):
    result = rig.weproxy(command, "--database", database, timeout=30)
    assert result.returncode == 1
    assert "cr3t" not in result.stdout + result.stderr
