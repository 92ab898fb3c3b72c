"""Each fault ends in a right answer or a clear error, and the proxy recovers by itself."""

import os
import shutil
import signal
import socket
from functools import partial
from pathlib import Path

import psycopg
import pytest
import trustme
from psycopg.conninfo import make_conninfo

from tests.support import injections, rig
from tests.support.helpers import ADD_TWIN, Client, is_accelerated, refusal
from tests.support.rig import wait_until

pytestmark = pytest.mark.newest_postgres_only


def test_postgres_is_down_at_the_start_and_restarts_later(load_small, tmp_path):
    (rules := tmp_path / "rules").mkdir()
    (rules / "pets.toml").write_text('[context.pets]\nspace = "small"\naliases = { rex = "dog" }\n')
    with rig.stopped_postgres() as cluster:
        with cluster.running(fsync="off"):
            load_small(cluster.url())
        with rig.proxy(
            cluster.url(), tmp_path / "cache", is_awaited=False, rules=rules, always_accelerate=True
        ) as running:
            assert "weproxy cannot reach Postgres: Connection refused" in refusal(running.url)
            with cluster.running(cluster.port, fsync="off"):
                client = Client(running.url)
                assert client.fast("SELECT word FROM knn('rex', 1, context => 'pets')") == [("dogs",)]
                running.await_ready()
            assert client.error("SELECT 1").sqlstate == "57P01"
            assert "cannot reach Postgres" in refusal(running.url)
            with cluster.running(cluster.port, fsync="off"), Client(running.url) as client:
                assert is_accelerated(running.url)
                client.execute(
                    "UPDATE weproxy.space_small SET word = 'new ' || word WHERE position < 1500 AND word <> 'dog'"
                )
                wait_until(lambda: "accelerated:" in client.plan("SELECT * FROM knn('dog', 1)")[0])
            assert len(running.events("mirroring")) == 1


def test_a_wrong_password_at_the_start_is_not_waited_out(small):
    result = rig.weproxy(
        "serve", "--listen", "127.0.0.1:0", "--database", make_conninfo(small, password="no"), timeout=60
    )
    assert result.returncode == 1
    assert "password authentication failed" in result.stderr


def test_the_proxys_own_connections_drop_and_cannot_be_made_for_a_while(cluster, small, tmp_path):
    with Client(cluster.url()) as admin, Client(small) as owner:
        admin.execute(f"CREATE ROLE follower LOGIN PASSWORD '{cluster.password}' IN ROLE reader")
        with rig.proxy(make_conninfo(small, user="follower"), tmp_path) as running:
            admin.execute("ALTER ROLE follower NOLOGIN")
            admin.execute("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = 'follower'")
            wait_until(lambda: running.events("cannot follow the database"))
            owner.execute(ADD_TWIN, ["monarch!", "king"])
            with Client(make_conninfo(running.url, user="reader")) as client:
                assert client.fast("SELECT word FROM knn('king', 1)") == [("monarch!",)]
                admin.execute("ALTER ROLE follower LOGIN")
                wait_until(lambda: "4,001 vectors" in client.plan("SELECT word FROM knn('king', 1)")[0])


def test_a_silent_primary_does_not_hold_up_the_clients_of_a_replica(cluster, small, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        database = make_conninfo(small, port=silent.getsockname()[1], connect_timeout=2)
        with rig.proxy(database, tmp_path, is_awaited=False, backend=f"port={cluster.port}") as running:
            wait_until(lambda: running.events("waiting for Postgres"))
            assert not is_accelerated(running.url)


def test_a_lock_at_the_start_gives_clients_an_error_and_does_not_prevent_a_stop(small, tmp_path):
    (tmp_path / "rules.toml").write_text('[context.pets]\nspace = "small"\n')
    with Client(small) as locker, locker.connection.transaction():
        locker.execute("LOCK weproxy.contexts IN SHARE MODE")
        with rig.proxy(small, tmp_path / "cache", is_awaited=False, rules=tmp_path) as running:
            assert "weproxy is starting up" in refusal(running.url)
            running.process.terminate()
            assert running.process.wait(20) == 0
            assert locker.rows("SELECT FROM pg_locks WHERE NOT granted")


def test_a_users_own_function_stays_theirs_while_the_proxy_cannot_look(cluster, new_database, tmp_path):
    with Client(cluster.url()) as admin, Client(url := new_database()) as owner:
        owner.execute("CREATE FUNCTION knn(text, int) RETURNS int RETURN 7")
        admin.execute(f"CREATE ROLE onlooker LOGIN PASSWORD '{cluster.password}'")
        with rig.proxy(make_conninfo(url, user="onlooker"), tmp_path) as running:
            admin.execute("ALTER ROLE onlooker NOLOGIN")
            admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = 'onlooker'")
            wait_until(lambda: running.events("cannot follow the database"))
            with Client(make_conninfo(running.url, user="owner")) as client:
                assert client.value("SELECT knn('dog', 1)") == 7


def test_a_proxy_is_killed_while_it_writes_a_mirror(small, tmp_path):
    with rig.proxy(small, tmp_path, is_awaited=False, inject=[injections.never_finish_a_mirror]) as running:
        wait_until(lambda: list(tmp_path.glob("*/*.draft")))
        (worker,) = running.workers
        running.process.kill()
        wait_until(lambda: not is_alive(worker))
    with rig.proxy(small, tmp_path) as running:
        assert is_accelerated(running.url)
    assert not list(tmp_path.glob("*/*.draft"))


def is_alive(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


def test_a_killed_worker_is_replaced_by_one_with_the_same_certificate(small, tmp_path):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with rig.proxy(small, tmp_path, max_clients=1, tls_certificate=pem) as running, Client(running.url) as client:
        pem.write_text("half renewed")
        os.kill(running.workers[0], signal.SIGKILL)
        with pytest.raises(psycopg.OperationalError):
            client.execute("SELECT 1")
        wait_until(lambda: running.events("a worker ended, and with it its clients' connections"))
        wait_until(lambda: is_accelerated(running.url, sslmode="require"))


def overwrite(path):
    with path.open("r+b") as file:
        file.write(b"\x7f" * (path.stat().st_size // 2))


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def test_cache_files_are_damaged_while_in_use(small, tmp_path):
    with rig.proxy(small, tmp_path) as running:
        for damage in (cut, overwrite):
            damage(*tmp_path.glob("*/*.segment"))
            wait_until(lambda: is_accelerated(running.url))
        shutil.rmtree(tmp_path)
        assert is_accelerated(running.url)
        assert len(running.events("mirroring")) == 3


def test_the_disk_is_full_for_a_while(small, tmp_path):
    full = tmp_path / "full"
    full.touch()
    inject = [partial(injections.fill_the_disk, while_exists=full)]
    with rig.proxy(small, tmp_path / "cache", inject=inject) as running, Client(running.url) as client:
        assert not is_accelerated(running.url)
        assert client.plan("SELECT * FROM knn('dog', 1)")[0].endswith("No space left on device")
        assert not list(tmp_path.glob("cache/*/*.segment"))
        full.unlink()
        wait_until(lambda: is_accelerated(running.url))


def test_a_bug_costs_only_its_own_statement_or_connection(small, tmp_path):
    with (
        rig.proxy(small, tmp_path, inject=[injections.plant_bugs]) as running,
        Client(running.url) as client,
        Client(running.url) as other,
    ):
        for prepare in (False, True):
            error = client.error("SELECT word AS in_rewriter FROM knn('dog', 1)", prepare=prepare)
            assert (error.sqlstate, error.message_primary) == ("XX000", "weproxy failed on this statement")
            assert client.rows("SELECT word AS in_search FROM knn('dog', 1)", prepare=prepare) == [("dogs",)]
        assert other.error("SELECT 1 AS in_relay").severity == "FATAL"
        assert client.fast("SELECT word FROM knn('dog', 1)") == [("dogs",)]
        assert ("internal_errors", 5) in [row[:2] for row in client.rows("SHOW weproxy.stats")]
        assert "ZeroDivisionError" in running.events("failed to rewrite a statement")[0]["exception"]
