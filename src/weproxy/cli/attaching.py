"""The commands that make a pgvector column a space, and undo that."""

from typing import Annotated

import typer
from rich.filesize import decimal

from weproxy.cli.data import DatabaseOption, DespitePublication
from weproxy.postgres.upstream import connect
from weproxy.schema import attaching, publications
from weproxy.schema.attaching import Attachment
from weproxy.sql.lexer import quoted

ColumnArgument = Annotated[str, typer.Argument(metavar="TABLE.COLUMN", help="As in SQL, with or without a schema.")]


def attach(
    column: ColumnArgument,
    database: DatabaseOption = "",
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Each column of the key that names a row.", show_default="the primary key"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the SQL and the memory needed instead.")] = False,
    despite_publication: DespitePublication = False,
) -> None:
    """Speed up the searches of a pgvector column. Adds triggers that log which rows change."""
    with connect(database) as connection:
        publications.accept(connection, despite_publication)
        done = attaching.attach(connection, column, key or (), is_dry_run=dry_run)
    if dry_run:
        typer.echo(f"BEGIN;\n{done.script}\nCOMMIT;")
    verb = "Would attach" if dry_run else "Already attached:" if done.was_attached else "Attached"
    for line in _described(verb, done):
        typer.echo("-- " * dry_run + line)


def detach(column: ColumnArgument, database: DatabaseOption = "") -> None:
    """Remove all that attach added for a column."""
    with connect(database) as connection:
        done = attaching.detach(connection, column)
    typer.echo(f"Detached {done.name}")
    if done.contexts:
        typer.echo(f"  Removed with it, so take it out of your rule files: context {', '.join(done.contexts)}")
    if done.removed_schema:
        typer.echo("  Removed the schema weproxy, as nothing else used it.")


def _described(verb: str, done: Attachment) -> list[str]:
    width = f"{done.width:,} dimensions" if done.width else "no width yet"
    return [
        f"{verb} {done.name}: {done.rows:,} rows, {width}, keyed by {', '.join(map(quoted, done.key))}",
        *["  It comes with the schema weproxy."] * done.installs_schema,
        "  Triggers on the table log the keys of changed rows in weproxy.changes.",
        f"  A proxy needs about {decimal(done.shared_bytes)} of memory and of disk for it,"
        f" and {decimal(done.bytes_per_worker)} more memory in each worker.",
    ]
