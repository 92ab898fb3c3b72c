"""Real servers and proxy processes, for tests and benchmarks."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support import injections
from weproxy.demo import downloads
from weproxy.demo.cluster import Cluster, free_port
from weproxy.postgres.upstream import connect

WEPROXY = Path(sys.executable).with_name("weproxy")
PGBOUNCER = shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")


def wait_until(condition, seconds=30):
    started = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, "timed out"
        time.sleep(min(0.01 + waited / 20, 0.2))  # a long wait must leave the cores to what it waits for
    return result


@contextmanager
def open_folder():
    """A temporary one that servers can reach, which under root run as another user."""
    with tempfile.TemporaryDirectory(prefix="weproxy-") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@contextmanager
def stopped_postgres():
    """WEPROXY_TEST_POSTGRES picks its major version."""
    programs = downloads.postgres_programs(int(os.environ.get("WEPROXY_TEST_POSTGRES", 0)) or None)
    with open_folder() as folder:
        yield Cluster(programs, folder / "cluster")


@contextmanager
def postgres(**settings):
    with stopped_postgres() as cluster, cluster.running(**settings):
        yield cluster


@contextmanager
def postgres_with_roles():
    with postgres(fsync="off") as cluster:
        with connect(cluster.url()) as admin:
            for role in ("owner", "reader", "outsider"):
                admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{cluster.password}'")
        yield cluster


@contextmanager
def stopped_copy(original, *options):
    """A physical one, as a clone or a branch is. The options are pg_basebackup's."""
    with stopped_postgres() as copy:
        shutil.copytree(original.folder, copy.folder, ignore=shutil.ignore_patterns("data"))
        shutil.chown(copy.folder, original.folder.stat().st_uid)
        backup = [original.programs / "pg_basebackup", "-N", "-cfast", "-d", original.url(), "-D", copy.data, *options]
        subprocess.run(backup, check=True, **copy.process_options)
        yield copy


@contextmanager
def standby(primary, port=0, **settings):
    """A streaming replica."""
    with stopped_copy(primary, "-R") as replica, replica.running(port, **{"fsync": "off"} | settings):
        yield replica


def stop_replicating(replica):
    with connect(replica.url()) as admin:
        admin.execute("ALTER SYSTEM SET primary_conninfo = ''")
        admin.execute("SELECT pg_reload_conf()")
        wait_until(lambda: not admin.execute("SELECT FROM pg_stat_wal_receiver").fetchall())


def promote(replica):
    with connect(replica.url()) as admin:
        admin.execute("SELECT pg_promote()")


def crash(cluster):
    """It writes out nothing more."""
    stop = [cluster.programs / "pg_ctl", "stop", "-s", "-mimmediate", "-D", cluster.data]
    subprocess.run(stop, check=True, **cluster.process_options)


def run_program(cluster, program, *arguments, given=None):
    """One of Postgres's. Returns what it printed."""
    result = subprocess.run([cluster.programs / program, *arguments], input=given, capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
    return result.stdout


@contextmanager
def pgbouncer(cluster, url, **settings):
    """In transaction mode, before the server in `url`. Yields that login's URL through it."""
    login, port = conninfo_to_dict(url), free_port()
    settings = {
        "listen_addr": "127.0.0.1",
        "listen_port": port,
        "unix_socket_dir": "",
        "pool_mode": "transaction",
        "auth_type": "scram-sha-256",
        "auth_file": "users",
        "max_client_conn": 2000,
        **settings,
    }
    with open_folder() as folder:
        (folder / "users").write_text(f'"{login["user"]}" "{login["password"]}"\n')
        lines = [f"{name} = {value}" for name, value in settings.items()]
        (folder / "ini").write_text(
            "\n".join(["[databases]", f"* = host=127.0.0.1 port={login['port']}", "[pgbouncer]", *lines])
        )
        with subprocess.Popen([PGBOUNCER, "-q", "ini"], **cluster.process_options | {"cwd": folder}) as process:
            try:
                pooled = make_conninfo(url, port=port)
                wait_until(lambda: psycopg.pq.PGconn.ping(pooled.encode()) == psycopg.pq.Ping.OK)
                yield pooled
            finally:
                process.kill()


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {as_toml(inner)}" for key, inner in value.items()) + "}"
    return json.dumps(value, default=str)


@dataclass
class RunningProxy:
    database: str  # the way around the proxy
    cache: Path
    log: Path
    config: Path
    process: subprocess.Popen | None = None
    url: str = ""
    port: int = 0

    def configure(self, **settings):
        lines = (f"{name} = {as_toml(value)}\n" for name, value in settings.items())
        self.config.write_text('log_format = "json"\n' + "".join(lines))

    def events(self, name):
        whole_lines = self.log.read_text().split("\n")[:-1]
        return [
            event for event in (json.loads(line) for line in whole_lines if line[:1] == "{") if event["event"] == name
        ]

    def await_ready(self):
        assert "is ready" in self.process.stdout.readline(), self.log.read_text()

    def assert_no_traceback(self):
        log = self.log.read_text()
        assert "Traceback" not in log, log[log.index("Traceback") :][:3000].replace("\\n", "\n")

    @property
    def workers(self):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return [int(pid) for task in tasks for pid in (task / "children").read_text().split()]

    def memory(self, kind="RssAnon"):
        """In MB, of all its processes."""
        lines = (
            line
            for pid in [self.process.pid, *self.workers]
            for line in Path(f"/proc/{pid}/status").read_text().splitlines()
        )
        return sum(int(line.split()[1]) for line in lines if line.startswith(f"{kind}:")) / 1024


@contextmanager
def proxy(database, cache, *options, is_awaited=True, inject=(), before_start=None, **settings):
    """`weproxy serve` on a free port. Its url has the same login as `database`.

    `settings` go into its configuration file. `inject` lists functions of `injections` for its processes to run first.
    """
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        running = RunningProxy(database, cache, Path(log.name), Path(folder, "weproxy.toml"))
        running.configure(**settings)
        variables = os.environ | (injections.environment_for(inject) if inject else {})
        command = [WEPROXY, "serve", "--config", running.config, "--cache", cache, *options]
        command += ["--database", database] + ["--listen", "127.0.0.1:0"] * ("--listen" not in options)
        options = {"stdout": subprocess.PIPE, "stderr": log, "text": True, "env": variables, "preexec_fn": before_start}
        with subprocess.Popen(command, **options) as running.process:
            try:
                wait_until(lambda: running.events("listening") or running.process.poll() is not None)
                assert not inject or running.events(injections.APPLIED), running.log.read_text()
                if is_awaited:
                    running.await_ready()
                (address,), login = running.events("listening"), conninfo_to_dict(database)
                running.port = address["port"]
                running.url = "postgresql://{user}:{password}@{address}:{port}/{dbname}".format_map(login | address)
                yield running
            finally:
                for number in (signal.SIGTERM, signal.SIGINT):  # the second spares the wait for open transactions
                    running.process.send_signal(number)
                failures = running.events(injections.FAILED)
                assert not failures, failures[0]["reason"]


def weproxy(*arguments, **options):
    return subprocess.run([WEPROXY, *map(str, arguments)], capture_output=True, text=True, **options)


def write_word2vec(path, words, vectors, binary=False):
    with path.open("wb") as file:
        file.write(b"%d %d\n" % (len(words), vectors.shape[1]))
        line = " ".join(["%.6g"] * vectors.shape[1])
        for word, vector in zip(words, vectors, strict=True):
            numbers = vector.astype("<f4").tobytes() if binary else (line % tuple(vector.tolist())).encode()
            file.write(word.encode() + b" " + numbers + b"\n")
    return path
