"""`weproxy load`, from the start of the command to its end."""

import subprocess
import sys
import time

import psycopg

from bench.measure import report, seconds
from tests.support import rig
from weproxy.demo import downloads

# A child's peak memory includes what its parent had when it forked, so a small process starts it.
_PEAK_MEGABYTES = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
)


def run(database, folder, words, vectors):
    count = len(words)
    peer = f"bare binary COPY, no index: {count / _bare_copy(database, words, vectors):,.0f}/s"
    quarter = rig.write_word2vec(folder / "quarter.bin", words[: count // 4], vectors[: count // 4], binary=True)
    sources = {
        "word2vec binary": rig.write_word2vec(folder / "all.bin", words, vectors, binary=True),
        "word2vec text": rig.write_word2vec(folder / "all.txt", words, vectors),
        "spaCy folder": downloads.word_vectors(),
    }
    peaks = {}
    for name, path in sources.items():
        taken, peaks[name] = _load(database, path)
        rate = count / taken
        report(f"load, {name}", f"{rate:,.0f} vectors/s", peer, f"{peaks[name]:.0f} MB", "30,000/s", rate >= 30_000)
    small, large = _load(database, quarter)[1], peaks["word2vec binary"]
    growth = large / small
    report(
        "load's peak memory",
        f"{large:.0f} MB",
        f"a quarter of the file: {small:.0f} MB",
        f"{growth:.2f}x",
        "flat",
        growth < 1.2,
    )


def _load(database, path):
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("CHECKPOINT")
    command = [
        sys.executable,
        "-c",
        _PEAK_MEGABYTES,
        rig.WEPROXY,
        "load",
        path,
        "--space",
        "timed",
        "--database",
        database,
    ]
    start = time.perf_counter()
    peak = float(subprocess.run(command, check=True, capture_output=True).stdout)
    taken = time.perf_counter() - start
    rig.weproxy("drop", "timed", "--database", database, check=True)
    return taken, peak


def _bare_copy(database, words, vectors):
    header = (4 + 4 * vectors.shape[1]).to_bytes(4) + vectors.shape[1].to_bytes(2) + bytes(2)
    rows = zip(map(str.encode, words), vectors.astype(">f4"), strict=True)
    body = b"".join(b"\0\2" + len(word).to_bytes(4) + word + header + vector.tobytes() for word, vector in rows)
    with psycopg.connect(database, autocommit=True) as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS vector; CREATE TABLE bare (word text, embedding vector)")

        def copy_all():
            with connection.cursor().copy("COPY bare FROM STDIN (FORMAT binary)") as copy:
                copy.write(b"PGCOPY\n\xff\r\n\0" + bytes(8))
                copy.write(body)
                copy.write(b"\xff\xff")

        taken = seconds(copy_all)
        connection.execute("DROP TABLE bare")
    return taken
