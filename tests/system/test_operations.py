"""What an operator does with a running proxy: watch it, reload it, scale it and stop it."""

import json
import os
import shutil
import signal
import subprocess
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest
import trustme
from prometheus_client.parser import text_string_to_metric_families
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row

from tests.support import injections, rig
from tests.support.helpers import Client, is_accelerated, refusal
from tests.support.programs import require
from tests.support.rig import wait_until

pytestmark = pytest.mark.newest_postgres_only

CONF = Path(__file__).parents[2] / "conf"


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def pair(small, start_proxy):
    """A proxy with two workers, which take connections in turn."""
    return start_proxy(small, "--workers", "2", "--metrics", "127.0.0.1:0")


def get(proxy, path):
    url = f"http://127.0.0.1:{proxy.events('serving metrics')[0]['port']}{path}"
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def metric(proxy, name):
    families = text_string_to_metric_families(get(proxy, "/metrics")[1])
    return [sample.value for family in families for sample in family.samples if sample.name == name]


def statements(client, marker):
    rows = client.connection.cursor(row_factory=dict_row).execute("SHOW weproxy.statements").fetchall()
    return [row for row in rows if marker in row["statement"]]


def stats(client):
    return {name: value for name, value, _ in client.rows("SHOW weproxy.stats")}


def test_workers_build_a_mirror_once_and_map_the_same_file(pair):
    mapped = [
        {line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if line.endswith(".segment")}
        for pid in pair.workers
    ]
    assert len(pair.events("mirroring")) == 1
    assert len(mapped) == 2
    assert mapped[0] == mapped[1] != set()


def test_metrics_and_stats_count_all_workers(pair):
    with Client(pair.url) as client:
        before, each_before = stats(client), metric(pair, "weproxy_accelerated_statements_total")
        assert all(is_accelerated(pair.url) for _ in range(4))
        refusal(pair.url, password="wrong")
        wait_until(lambda: stats(client)["failed_logins"] == before["failed_logins"] + 1)
        after = stats(client)
    assert (after["workers"], after["clients"]) == (2, 1)
    assert after["accelerated_statements"] - before["accelerated_statements"] == 4
    assert after["connections"] - before["connections"] == 5
    assert after["server_bytes"] > before["server_bytes"]
    assert sorted(metric(pair, "weproxy_accelerated_statements_total")) == sorted(count + 2 for count in each_before)
    assert metric(pair, "weproxy_mirror_vectors") == [4000, 4000]
    assert get(pair, "/health") == (200, '{"status": "ok"}')


def test_statements_are_listed_by_shape_without_their_values(pair):
    for word in ("dog", "cat", "hush"):
        with Client(pair.url) as client:
            client.fast(f"SELECT word AS listed, 12345 /* hush */ FROM knn('{word}', 3)")
            client.fast("SELECT word AS listed FROM knn(%s, 3)", [word], prepare=True)
    with Client(pair.url) as client:
        client.error("SELECT word AS listed FROM knn(('hush' || now())::int::text, 3)")
        client.plain("SELECT analogy('man', 'king', 'woman') AS listed")
        found = statements(client, "listed")
    search = "knn: accelerated: exact search of 4,000 vectors for 1 value"
    assert {row["statement"]: (row["calls"], row["accelerated"], row["errors"], row["plan"]) for row in found} == {
        "select word as listed, ? from knn(?, ?)": (3, 3, 0, search),
        "select word as listed from knn($1, ?)": (3, 3, 0, search),
        "select word as listed from knn((? || now())::int::text, ?)": (
            1, 0, 1, "knn: not accelerated, because its arguments could not be fetched ahead",
        ),
        "select analogy(?, ?, ?) as listed": (1, 0, 0, "analogy: not accelerated, because weproxy.accelerate is off"),
    }  # fmt: skip
    assert all(0 < row["proxy_ms"] <= row["total_ms"] for row in found)


def test_a_role_sees_only_the_statements_that_postgres_would_show_it(pair, cluster):
    def roles_seen(client):
        with client.connection.transaction():
            roles = {row["role"] for row in statements(client, "guarded")}
            assert roles or "guarded" not in client.value("SELECT current_setting('weproxy.report')")
        return roles

    reader, outsider, admin = (
        Client(make_conninfo(pair.url, user=user)) for user in ("reader", "outsider", "postgres")
    )
    with reader, outsider, admin:
        for client in (reader, admin):
            client.fast("SELECT word AS guarded FROM knn('dog', 1)")
        assert list(map(roles_seen, (reader, outsider, admin))) == [{"reader"}, set(), {"reader", "postgres"}]
        admin.execute("SET ROLE pg_monitor")
        assert roles_seen(admin) == {"reader", "postgres"}
        admin.execute("SET ROLE outsider")
        assert roles_seen(admin) == set()


def test_reports_come_in_every_protocol(pair):
    with Client(pair.url) as client:
        for options in ({}, {"prepare": True}, {"prepare": True, "binary": True}):
            assert client.rows('show WEPROXY."stats";', **options)[0][:2] == ("workers", 2)
        script = client.execute("SELECT 1; SHOW weproxy.stats")
        assert script.nextset()
        assert script.fetchone()[0] == "workers"
        assert client.error("SHOW weproxy.other").sqlstate == "42704"


def test_a_reload_applies_settings_and_rules_and_a_bad_one_changes_nothing(small, cache, tmp_path):
    def reload(event, **settings):
        seen = len(running.events(event))
        running.configure(rules=tmp_path, **settings)
        running.process.send_signal(signal.SIGHUP)
        return wait_until(lambda: running.events(event)[seen:])[0]

    rule = tmp_path / "pets.toml"
    rule.write_text('[context.pets]\nspace = "small"\naliases = { rex = "dog" }\n')
    with rig.proxy(small, cache, rules=tmp_path) as running, Client(running.url) as client:
        rule.write_text(rule.read_text().replace("dog", "king"))
        reload("reloaded", max_clients=1, workers=3)
        assert running.events("these settings change only at a restart")[0]["names"] == "workers"
        failure = "reload failed, so the old settings stay"
        assert "max_client: unknown key" in reload(failure, max_client=5)["reason"]
        assert "nowhere.pem" in reload(failure, max_clients=5, tls_certificate="nowhere.pem")["reason"]
        for typo in ("connect_timeout=5s", "sslmode=verify_full", "channel_binding=required"):
            assert typo.partition("=")[0] in reload(failure, backend=typo)["reason"]
        rule.write_text('[context.pets]\nspace = "missing"\n')
        assert "missing" in reload(failure, max_clients=5)["reason"]
        assert "max_clients is 1" in refusal(running.url)
        assert client.fast("SELECT cosine_similarity('rex', 'king', context => 'pets')") == [(1,)]


def test_sigterm_lets_transactions_finish_and_still_takes_cancels(small, cache):
    with (
        rig.proxy(small, cache, metrics="127.0.0.1:0") as running,
        ThreadPoolExecutor() as pool,
        Client(small) as direct,
    ):
        idle, writer, sleeper = (Client(running.url) for _ in range(3))
        writer.execute("BEGIN; CREATE TABLE drained AS SELECT word FROM knn('dog', 1)")
        sleeping = pool.submit(sleeper.error, "SELECT pg_sleep(60)")
        wait_until(lambda: direct.rows("SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep'"))
        running.process.terminate()
        wait_until(lambda: metric(running, "weproxy_clients") == [2])
        assert get(running, "/health") == (503, '{"status": "draining"}')
        assert "shutting down" in refusal(running.url)
        assert idle.error("SELECT 1").sqlstate == "57P01"
        sleeper.connection.cancel_safe()
        assert sleeping.result().sqlstate == "57014"
        assert writer.fast("SELECT word FROM knn('dog', 1)") == [("dogs",)]
        writer.execute("COMMIT")
        assert running.process.wait(20) == 0
        assert direct.column("TABLE drained") == ["dogs"]


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_drain_waits_for_a_slow_reader_to_get_its_reply(small, cache, tmp_path, uses_tls):
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    with rig.proxy(small, cache, tls_certificate=pem) as running, Client(running.url, sslmode="require") as idle:
        with Client(running.url, sslmode="require" if uses_tls else "disable") as slow:
            libpq = slow.connection.pgconn
            libpq.send_query(b"SELECT repeat('x', 1000) FROM generate_series(1, 12000)")
            libpq.set_single_row_mode()
            rows = 0
            while (result := libpq.get_result()).ntuples:
                rows += 1
                if rows == 1:
                    running.process.terminate()
                time.sleep(0.0002)
            assert (rows, result.command_status) == (12_000, b"SELECT 12000")
        assert running.process.wait(20) == 0
        assert idle.error("SELECT 1").sqlstate == "57P01"


def test_a_stuck_worker_shows_in_the_health_check_and_does_not_prevent_a_stop(small, cache):
    inject = [injections.shorten_the_wait_for_workers]
    with rig.proxy(small, cache, workers=2, metrics="127.0.0.1:0", inject=inject) as running:
        os.kill(running.workers[0], signal.SIGSTOP)
        assert get(running, "/health") == (503, '{"status": "a worker is missing"}')
        assert metric(running, "weproxy_workers") == [1]
        running.process.terminate()
        assert running.process.wait(20) == 0


@pytest.mark.parametrize("ending", ["deadline", "second signal"])
def test_a_drain_does_not_wait_for_ever(small, cache, ending):
    with rig.proxy(small, cache, drain_timeout=0.1 if ending == "deadline" else 600) as running:
        with Client(running.url) as client:
            client.execute("BEGIN")
            (worker,) = running.workers
            running.process.send_signal(signal.SIGINT)
            if ending == "second signal":
                wait_until(lambda: running.events("draining"))
                running.process.send_signal(signal.SIGINT)
            assert running.process.wait(20) == 0
            with pytest.raises(psycopg.errors.AdminShutdown):
                client.execute("COMMIT")
        assert not Path(f"/proc/{worker}").exists()


def test_every_log_line_is_an_event(pair):
    events = list(map(json.loads, pair.log.read_text().splitlines()))
    assert len({event["process"] for event in events}) > 1
    assert all({"time", "level", "event"} <= event.keys() for event in events)


def test_the_systemd_unit_is_valid(tmp_path):
    require(shutil.which("systemd-analyze"), "systemd-analyze")
    unit = tmp_path / "weproxy.service"
    unit.write_text((CONF / unit.name).read_text().replace("/opt/weproxy/bin/weproxy", str(rig.WEPROXY)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert unit.name not in result.stderr
