"""The commands that make a pgvector column a space, and undo that."""

from collections.abc import Sequence
from itertools import chain
from typing import Annotated

import typer

from weproxy.cli.data import DatabaseOption, DespitePublication
from weproxy.context import stores
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection, connect
from weproxy.schema import attaching, publications
from weproxy.schema.attaching import Attachment, Detachment
from weproxy.settings import Settings
from weproxy.sql.lexer import quoted

_NAMING = "As in SQL, with or without a schema."


def attach(
    column: Annotated[str | None, typer.Argument(metavar="[TABLE.COLUMN]", help=_NAMING)] = None,
    database: DatabaseOption = "",
    every: Annotated[bool, typer.Option("--all", help="Every vector column that the role owns.")] = False,
    key: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="A column of the row key. Repeatable.", show_default="the primary key"),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the SQL and the memory needed.")] = False,
    elsewhere: Annotated[
        bool, typer.Option("--elsewhere", help="Do not check that this machine has the memory and disk for a proxy.")
    ] = False,
    despite_publication: DespitePublication = False,
) -> None:
    """Speed up the searches of a pgvector column or a text column. Adds triggers that log which rows change."""
    if every == bool(column) or (every and key):
        raise UserError("give either TABLE.COLUMN (optionally with --key) or --all")
    cache = None if elsewhere else Settings().cache
    done, refusals = list[Attachment](), list[str]()
    with connect(database) as connection:
        publications.accept(connection, despite_publication)
        if column and stores.is_text(connection, column):
            return _attach_texts(connection, column, bool(key or dry_run))
        if not (columns := [column] if column else attaching.vector_columns(connection)):
            raise UserError(f"{connection.info.user} owns no table with a vector or halfvec column in this database")
        for each in columns:
            try:
                done.append(attaching.attach(connection, each, key or (), is_dry_run=dry_run, cache=cache))
            except UserError as refusal:
                refusals.append(str(refusal))
        if every and done and not dry_run:
            connection.execute("SELECT weproxy.forget_dropped()")
    if not done:
        raise UserError("\n".join(refusals))
    return typer.echo("\n".join(_rehearsal(done, refusals) if dry_run else _report(done, refusals, None)))


def detach(
    column: Annotated[str, typer.Argument(metavar="TABLE.COLUMN", help=_NAMING)], database: DatabaseOption = ""
) -> None:
    """Remove everything that attach added for a column."""
    with connect(database) as connection:
        done = (
            Detachment(column, (), False) if stores.detach(connection, column) else attaching.detach(connection, column)
        )
    typer.echo(f"Detached {done.name}")
    if done.contexts:
        typer.echo(f"  Also removed context {', '.join(done.contexts)}; delete it from your rule files.")
    if done.removed_schema:
        typer.echo("  Removed the schema weproxy, as nothing else used it.")


def _attach_texts(connection: Connection, column: str, has_options: bool) -> None:
    if has_options:
        raise UserError(f"{column} is a text column, which takes neither --key nor --dry-run")
    context = stores.attach(connection, column)
    typer.echo(f'Attached {column}, in context "{context}"')
    typer.echo("  Triggers on the table log the keys of changed rows in weproxy.changes.")
    typer.echo("  A running proxy now embeds its values. To do that without one, run: weproxy embed")


def _report(done: Sequence[Attachment], refusals: Sequence[str], verb: str | None) -> list[str]:
    verbs = (verb or ("Already attached:" if one.was_attached else "Attached") for one in done)
    return [*chain(*map(_described, verbs, done)), *(f"Skipped: {refusal}" for refusal in refusals)]


def _rehearsal(done: Sequence[Attachment], refusals: Sequence[str]) -> list[str]:
    """What touches the user's tables comes first, as a comment, since it can only run after the rest."""
    comments = [*_report(done, refusals, "Would attach"), "", "Your tables would get these triggers, and nothing else:"]
    comments += [f"  {line}" for one in done for line in one.table_script.splitlines()]
    comments += ["", "All of the SQL:"]
    scripts = [done[0].installation, *(one.schema_script for one in done), *(one.table_script for one in done)]
    return [*(f"-- {line}".rstrip() for line in "\n".join(comments).splitlines()), "BEGIN;", *scripts, "COMMIT;"]


def _described(verb: str, done: Attachment) -> list[str]:
    findings = [
        *(f"  {finding}" for finding in done.findings),
        *["  The schema weproxy is created too."] * bool(done.installation),
    ]
    if not done.footprint:
        return [f"{verb} {done.name}, whose table has foreign partitions", *findings]
    width = f"{done.width:,} dimensions" if done.width else "no width yet"
    return [
        f"{verb} {done.name}: {done.footprint.rows:,} rows, {width}, keyed by {', '.join(map(quoted, done.key))}",
        *findings,
        "  Triggers on the table log the keys of changed rows in weproxy.changes.",
        *[f"  A proxy needs {done.footprint} for it."] * bool(done.footprint.rows),
    ]
