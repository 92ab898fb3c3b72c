"""A real Postgres and a real proxy process, for tests and benchmarks."""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from weproxy.demo import downloads
from weproxy.demo.cluster import Cluster

WEPROXY = Path(sys.executable).with_name("weproxy")


@contextmanager
def postgres(**settings):
    """A new server. WEPROXY_TEST_POSTGRES picks its major version."""
    programs = downloads.postgres_programs(int(os.environ.get("WEPROXY_TEST_POSTGRES", 0)) or None)
    with tempfile.TemporaryDirectory(prefix="weproxy-") as folder:
        Path(folder).chmod(0o755)
        with Cluster(programs, Path(folder, "cluster")).running(**settings) as cluster:
            yield cluster


@dataclass
class RunningProxy:
    process: subprocess.Popen
    url: str
    port: int
    log: Path


@contextmanager
def proxy(database, cache, *options):
    """`weproxy serve` on a free port. Its url has the same login as `database`."""
    with tempfile.NamedTemporaryFile(suffix=".log") as log:
        command = [WEPROXY, "serve", "--database", database, "--listen", "127.0.0.1:0", "--cache", cache, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            try:
                greeting = process.stdout.readline()
                assert "is ready" in greeting, Path(log.name).read_text()
                port = int(greeting.rpartition(":")[2])
                login = conninfo_to_dict(database)
                url = f"postgresql://{login['user']}:{login['password']}@127.0.0.1:{port}/{login['dbname']}"
                yield RunningProxy(process, url, port, Path(log.name))
            finally:
                process.send_signal(signal.SIGTERM)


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
