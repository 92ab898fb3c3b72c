"""The demo's database: word vectors, sample tables and their rules."""

from importlib.resources import files
from pathlib import Path

from weproxy.store.schema import Connection, scalar

SPACE = "english"
AMBIGUOUS_CONTEXTS = ("brands", "fruit")

_DATA = files(__package__) / "data"


def create_tables(connection: Connection) -> bool:
    """False if they are there already. They are then left alone, so that what a user changed in the demo stays."""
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
