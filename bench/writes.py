"""What the change log costs a table's writers. Each statement is a transaction of its own, and waits for the disk."""

from functools import partial

import numpy as np

from bench.attached import TABLE, connect, new_database
from bench.measure import duration, in_turns, report
from tests.support.items import attach

SINGLES, SINGLE_ROUNDS = 50, 60
BULK, ROUNDS = 20_000, 7
SINGLE_TARGET, BULK_TARGET = 1.3, 2


def run(cluster, name, vectors):
    with connect(url := new_database(cluster, f"writes_{name}")) as owner:
        for table in ("watched", "unwatched"):
            owner.execute(TABLE.format(table, vectors.shape[1]))
            owner.execute(TABLE.format(f"{table}_parts", vectors.shape[1]) + " PARTITION BY RANGE (id)")
            owner.execute(f"CREATE TABLE {table}_part PARTITION OF {table}_parts DEFAULT")
        owner.execute(f"CREATE ROLE {name}_writer LOGIN PASSWORD '{cluster.password}'")
        owner.execute(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {name}_writer")
        for table in ("watched", "watched_parts"):
            attach(url, f"{table}.embedding")
        with connect(cluster.url(f"writes_{name}", f"{name}_writer")) as other:
            for role, connection in (("owner", owner), ("another role", other)):
                owner.execute("TRUNCATE watched, unwatched, watched_parts, unwatched_parts")
                _measure(f"{name}, as {role}", connection, vectors, partial(_keep_log_listing, owner))


def _keep_log_listing(owner):
    """As a proxy that keeps up would, without taking a core. With no mirror in reach, writers stop listing keys."""
    owner.execute("DELETE FROM weproxy.changes; DELETE FROM weproxy.change_logs")
    owner.execute("SELECT weproxy.record_version(id, 'bench') FROM weproxy.spaces")
    owner.execute("VACUUM")
    owner.execute("CHECKPOINT")


def _measure(name, connection, rows, settle):
    payloads = [_binary_rows((turn + 1) * 10**6, rows[:BULK]) for turn in range(ROUNDS)]

    def insert(table, turn):
        for key, vector in enumerate(rows[:SINGLES], SINGLES * turn):
            connection.execute(f"INSERT INTO {table} VALUES (%s, 0, NULL, %b)", [key, vector])

    def update(table, turn):
        for key, vector in enumerate(rows[SINGLES : 2 * SINGLES], SINGLES * turn):
            connection.execute(f"UPDATE {table} SET embedding = %b WHERE id = %s", [vector, key])

    def copy(suffix, table, turn):
        with connection.cursor().copy(f"COPY {table}{suffix} (id, embedding) FROM STDIN (FORMAT binary)") as stream:
            stream.write(payloads[turn])

    def bulk(sql, table, turn):
        first = (turn + 1) * 10**6
        assert connection.execute(f"{sql.format(table)} WHERE id BETWEEN {first} AND {first + BULK}").rowcount == BULK

    for work, step, size in (
        ("INSERT", insert, SINGLES),
        ("UPDATE", update, SINGLES),
        (f"COPY of {BULK:,}", partial(copy, ""), 1),
        ("the same, partitioned", partial(copy, "_parts"), 1),
        (f"UPDATE of {BULK:,} vectors", partial(bulk, "UPDATE {} SET embedding = embedding + embedding"), 1),
        (f"UPDATE of another column in {BULK:,}", partial(bulk, "UPDATE {} SET category = 1"), 1),
        (f"DELETE of {BULK:,}", partial(bulk, "DELETE FROM {}"), 1),
    ):
        settle()
        ours, peer = in_turns(
            ROUNDS if size == 1 else SINGLE_ROUNDS, partial(step, "watched"), partial(step, "unwatched")
        )
        ratio, most = ours / peer, BULK_TARGET if size == 1 else SINGLE_TARGET
        unattached = f"unattached: {duration(peer / size)}"
        report(
            f"{name}: {work}", duration(ours / size), unattached, f"{ratio:.2f}x the time", f"{most}x", ratio <= most
        )


def _binary_rows(first_key, vectors):
    """Made by numpy, so that the time is the server's."""
    count, width = vectors.shape
    layout = [
        ("fields", ">i2"),
        ("key_size", ">i4"),
        ("key", ">i8"),
        ("size", ">i4"),
        ("width", ">i2"),
        ("unused", ">i2"),
    ]
    rows = np.zeros(count, [*layout, ("vector", ">f4", (width,))])
    rows["fields"], rows["key_size"], rows["key"] = 2, 8, first_key + np.arange(count)
    rows["size"], rows["width"], rows["vector"] = 4 + 4 * width, width, vectors
    return b"PGCOPY\n\xff\r\n\0" + bytes(8) + rows.tobytes() + b"\xff\xff"
