"""The demo's database: word vectors, sample tables and their rules."""

import multiprocessing
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

from weproxy.context import adaptations
from weproxy.index.building import quietly
from weproxy.postgres.upstream import Connection, connect
from weproxy.schema import attaching, indexes
from weproxy.schema.installation import scalar

SPACE = "english"

_DATA = files(__package__) / "data"
_SENTIMENT = {
    "high": ["good", "happy", "love", "wonderful", "joy", "beautiful", "kind", "hope", "success", "smile", "peace"],
    "low": ["bad", "sad", "hate", "terrible", "pain", "ugly", "cruel", "fear", "failure", "cry", "war"],
}


def create_tables(connection: Connection) -> bool:
    """False if the tables are there already. They are then left alone, so that a user's changes to them stay."""
    if scalar(connection, "SELECT to_regclass('movies')"):
        return False
    with connection.transaction():
        connection.execute((_DATA / "tables.sql").read_bytes())
        for table, name in (("films", "movies"), ("companies", "companies"), ("fruit", "fruit")):
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER)".encode()) as copy:
                copy.write((_DATA / f"{name}.csv").read_bytes())
        connection.execute((_DATA / "fill.sql").read_bytes())
    return True


def rules_folder() -> Path:
    return Path(str(_DATA / "rules"))


def adapt(connection: Connection) -> None:
    for context in ("brands", "fruit"):
        adaptations.add(connection, "senses", context, {})
    adaptations.add(connection, "axis", "sentiment", {"space": SPACE, **_SENTIMENT})


def attach_items(connection: Connection) -> None:
    """A table as an application of pgvector would have it."""
    if not scalar(connection, "SELECT to_regclass('items')"):
        connection.execute((_DATA / "items.sql").read_bytes())
        attaching.attach(connection, "items.embedding")


@contextmanager
def indexing(database: str) -> Iterator[None]:
    """Build any missing indexes in the background, as the demo can start without them."""
    (builder := multiprocessing.get_context("spawn").Process(target=_build_indexes, args=(database,))).start()
    try:
        yield
    finally:
        builder.kill()
        builder.join()


def _build_indexes(database: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.nice(19)
    with connect(database) as connection:
        for kind in ("ivfadc", "pq", "bits"):
            if kind not in indexes.built_kinds(connection):
                indexes.build(connection, SPACE, kind, {}, None, quietly)
