"""A private Postgres server on loopback."""

import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psycopg

from weproxy.errors import UserError

_START_SECONDS = 120


class Cluster:
    """A data directory with its superuser's password. Under root it belongs to, and runs as, `nobody`."""

    def __init__(self, programs: Path, folder: Path) -> None:
        self.programs = programs
        self.folder = folder
        self.log = folder / "postgres.log"
        self.port = 0
        self.data = folder / "data"
        self._password = folder / "password"
        self.process_options: dict[str, Any] = {"cwd": "/", "stdin": subprocess.DEVNULL}
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            self.process_options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    @property
    def password(self) -> str:
        return self._password.read_text()

    def url(self, database: str = "postgres", user: str = "postgres") -> str:
        return f"postgresql://{user}:{self.password}@127.0.0.1:{self.port}/{database}"

    @contextmanager
    def running(self, port: int = 0, **settings: object) -> Iterator["Cluster"]:
        """Run the server, by default on a free port, creating the data directory if there is none."""
        if not self.data.exists():
            self._create()
        self._stop_orphan()
        self.port = port or free_port()
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": "", **settings}
        command: list[str | Path] = [
            self.programs / "postgres",
            "-D",
            self.data,
            *(f"--{name}={value}" for name, value in settings.items()),
        ]
        with self.log.open("wb") as log:
            # Its own session keeps Ctrl-C from it, so that the proxy can stop first.
            server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True, **self.process_options)
        try:
            self._await_start(server)
            yield self
        finally:
            server.send_signal(signal.SIGINT)
            server.wait()

    def _create(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(mode=0o700, parents=True)
        self._password.write_text(secrets.token_hex(12))
        if "user" in self.process_options:
            for path in (self.folder, self._password):
                os.chown(path, self.process_options["user"], self.process_options["group"])
        unfinished = self.folder / "unfinished"
        options = ["--username=postgres", "--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
        try:
            result = self._run("initdb", unfinished, f"--pwfile={self._password}", *options)
        except PermissionError as error:
            raise UserError(f"{error}; set WEPROXY_HOME to a folder that the user nobody can reach") from error
        if result.returncode:
            raise UserError(f"cannot create a database in {self.folder}: {result.stderr.strip()}")
        unfinished.rename(self.data)

    def _stop_orphan(self) -> None:
        """Stop a server that outlived a killed parent. The caller must hold the folder exclusively."""
        pid_file = self.data / "postmaster.pid"
        if pid_file.exists() and _listens(int(pid_file.read_text().splitlines()[3])):
            self._run("pg_ctl", "stop", "--mode=fast", "-D", self.data)

    def _run(self, program: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.programs / program, *arguments], capture_output=True, text=True, **self.process_options
        )

    def _await_start(self, server: subprocess.Popen[Any]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            try:
                psycopg.connect(self.url()).close()
            except psycopg.OperationalError:
                time.sleep(0.05)
            else:
                return
        raise UserError(f"Postgres did not start:\n{self.log.read_text(errors='replace')[-2000:]}")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def _listens(port: int) -> bool:
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) == 0
