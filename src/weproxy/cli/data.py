"""Commands that change or show what is stored in the database."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from weproxy.context.rules import apply_rules, read_rules
from weproxy.formats import open_vectors
from weproxy.store import schema, spaces
from weproxy.store.schema import Connection
from weproxy.store.upstream import connect

DATABASE = typer.Option(
    "--database", metavar="URL", help="A libpq URL or string. The PG* variables apply.", show_default=False
)
Database = Annotated[str, DATABASE]
RulesFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of TOML rule files.")]

rules = typer.Typer(help="Give columns their contexts, from rule files.", no_args_is_help=True)


def load(
    file: Annotated[Path, typer.Argument(help="word2vec, GloVe, fastText .vec or a spaCy model; may be compressed.")],
    space: Annotated[str, typer.Option(metavar="NAME", help="The space to create, or whose words to replace.")],
    database: Database = "",
    limit: Annotated[int | None, typer.Option(min=1, help="Load only the first so many vectors.")] = None,
    grant: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help="Let this role use the space. Repeatable.")
    ] = None,
    member: Annotated[str | None, typer.Option(help="Which file to read in an archive of several.")] = None,
    prefix: Annotated[str, typer.Option(help="Load only keys that start with this, and cut it off.")] = "",
) -> None:
    """Load word vectors into a space. Installs or migrates the schema weproxy."""
    with connect(database) as connection:
        load_with_progress(connection, file, space, grant or [], limit, member, prefix)


def load_with_progress(
    connection: Connection,
    file: Path,
    space: str,
    readers: Sequence[str] = (),
    limit: int | None = None,
    member: str | None = None,
    prefix: str = "",
) -> None:
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Loading vectors", total=None)

        def show(done: int, total: int) -> None:
            progress.update(task, completed=done, total=total)

        with open_vectors(file, limit=limit, member=member, prefix=prefix, on_progress=show) as source:
            loaded = spaces.load(connection, space, source, readers)
    verb = "Replaced the words of" if loaded.replaced else "Loaded"
    typer.echo(f'{verb} space "{space}": {loaded.words:,} words x {source.dimensions} dimensions, in {loaded.table}')
    for what, tally in {**source.oddities, "duplicates dropped": loaded.duplicates}.items():
        if tally:
            typer.echo(f"  {what}: {tally.count:,}, the first at {source.unit} {tally.first:,}")


def status(database: Database = "") -> None:
    """List the spaces and contexts."""
    with connect(database) as connection:
        if not (version := schema.installed_version(connection)):
            return typer.echo("weproxy is not installed in this database; start with: weproxy load FILE --space NAME")
        schema.install(connection)
        typer.echo(f"Schema weproxy, version {version[0]}\n")
        _print_table(
            ["space", "words", "dimensions", "size", "table", "changes"],
            [
                (
                    s.name,
                    "?" if s.words is None else f"{s.words:,}",
                    s.dimensions,
                    s.size,
                    s.table,
                    "tracked" if s.is_tracked else "NOT TRACKED",
                )
                for s in spaces.statuses(connection)
            ],
        )
        contexts = connection.execute("""
            SELECT c.name, s.name, array_to_string(match, ', '),
                   (SELECT coalesce(string_agg(format('%I.%I.%I', schema_name, table_name, column_name), ', '), '')
                    FROM weproxy.context_columns WHERE context = c.name)
            FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space ORDER BY 1
        """)
        return _print_table(["context", "space", "match", "columns"], contexts.fetchall())


def drop(space: Annotated[str, typer.Argument(metavar="SPACE")], database: Database = "") -> None:
    """Delete a space and its words."""
    with connect(database) as connection:
        spaces.drop(connection, space)
    typer.echo(f'Dropped space "{space}"')


def uninstall(database: Database = "") -> None:
    """Delete the schema weproxy, with every space and context. Refuses while your own objects depend on it."""
    with connect(database) as connection:
        if not schema.installed_version(connection):
            return typer.echo("weproxy is not installed in this database")
        schema.uninstall(connection)
    return typer.echo("Removed the schema weproxy")


@rules.command()
def check(folder: RulesFolder, database: Database = "") -> None:
    """Check rule files against the database, and change nothing."""
    found = read_rules(folder)
    with connect(database) as connection:
        apply_rules(connection, found, only_check=True)
    typer.echo(f"These contexts can be applied: {', '.join(rule.name for rule in found) or 'none'}")


@rules.command()
def apply(folder: RulesFolder, database: Database = "") -> None:
    """Replace the database's contexts with those of the rule files."""
    found = read_rules(folder)
    with connect(database) as connection:
        apply_rules(connection, found)
    typer.echo(f"Applied contexts: {', '.join(rule.name for rule in found) or 'none'}")


def _print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    Console(width=None if console.is_terminal else 1000).print(table, "")
