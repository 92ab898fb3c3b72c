"""Commands that change or show what is stored in the database."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from rich.text import Text

from weproxy.context import adaptations
from weproxy.context.progress import store_statuses
from weproxy.context.staleness import lacking_values
from weproxy.errors import UserError
from weproxy.formats import VectorFile, open_vectors
from weproxy.postgres.upstream import Connection, connect
from weproxy.schema import indexes, installation, publications, release, sharding, spaces
from weproxy.schema.locks import with_lock_retries
from weproxy.schema.source_table import SourceTable, open_table

DATABASE = typer.Option(
    "--database",
    metavar="URL",
    help="A Postgres URL or connection string. PGHOST, PGUSER and the other PG* variables apply.",
    show_default=False,
)
DatabaseOption = Annotated[str, DATABASE]
DespitePublication = Annotated[
    bool,
    typer.Option(
        "--despite-publication", help="Create weproxy's tables even if logical replication would publish them."
    ),
]
_FILE_HELP = (
    "CSV, TSV, JSON Lines, Parquet, .npz, .npy, safetensors, word2vec, GloVe, fastText .vec or a spaCy model. "
    "It may be compressed."
)
_KEY_HELP = "The column or array of keys (words). Needed if a file has several that fit; for --table, defaults to word."
_VECTOR_HELP = (
    "The column or array of vectors, or FIRST:LAST for a file with a column for each number. "
    "Needed if a file has several that fit; for --table, defaults to vector."
)


def load(
    space: Annotated[str, typer.Option(metavar="NAME", help="The space to create, or whose vectors to replace.")],
    file: Annotated[Path | None, typer.Argument(help=_FILE_HELP)] = None,
    database: DatabaseOption = "",
    key: Annotated[str | None, typer.Option(metavar="COLUMN", help=_KEY_HELP)] = None,
    vector: Annotated[str | None, typer.Option(metavar="COLUMN", help=_VECTOR_HELP)] = None,
    keys: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For .npy, .npz or safetensors: a file with the key of each row, in order."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Load only the first N vectors.")] = None,
    grant: Annotated[
        list[str] | None, typer.Option(metavar="ROLE", help="Let this role use the space. Repeatable.")
    ] = None,
    member: Annotated[
        str | None, typer.Option(metavar="NAME", help="The file to read in a zip or tar archive.")
    ] = None,
    prefix: Annotated[
        str, typer.Option(help="Load only keys that start with this text, and remove it from them.")
    ] = "",
    table: Annotated[
        str | None, typer.Option(metavar="NAME", help="Read this table or view of the database instead of a file.")
    ] = None,
    despite_publication: DespitePublication = False,
) -> None:
    """Load vectors from a file or a table into a space: a named set of keys and their vectors."""
    if file is not None and table is None:
        open_source = partial(
            open_vectors, file, limit=limit, member=member, prefix=prefix, key=key, vector=vector, keys=keys
        )
    elif table is not None and file is None:
        if member is not None or keys is not None:
            raise UserError(f"{'--keys' if keys else '--member'} goes with a FILE, not with --table")
        source = SourceTable(table, "word" if key is None else key, "vector" if vector is None else vector)
        open_source = partial(open_table, database, source, space, limit=limit, prefix=prefix)
    else:
        raise UserError("give either a FILE or --table" + (", not both" if file else ""))
    with connect(database) as connection:
        publications.accept(connection, despite_publication)
        load_with_progress(connection, open_source, space, grant or [])


def load_with_progress(
    connection: Connection,
    open_source: Callable[..., AbstractContextManager[VectorFile]],
    space: str,
    readers: Sequence[str] = (),
) -> None:
    """`open_source` is called with `on_progress`."""
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Loading vectors", total=None)

        def show(done: int, total: int | None) -> None:
            progress.update(task, completed=done, total=total)

        with open_source(on_progress=show) as source:
            loaded = spaces.load(
                connection, space, source, readers, partial(adaptations.follow_load, connection, space)
            )
    verb = "Replaced the words of" if loaded.replaced else "Loaded"
    typer.echo(f'{verb} space "{space}": {loaded.words:,} words x {source.dimensions} dimensions, in {loaded.table}')
    if source.columns_read:
        typer.echo(f"  {source.columns_read}")
    for what, tally in {**source.anomalies, "duplicates dropped": loaded.duplicates}.items():
        if tally:
            typer.echo(f"  {what}: {tally.count:,}, the first at {source.unit} {tally.first:,}")
    for role in loaded.blocked_dump_roles:
        typer.echo(
            f"  Role {role} cannot read the new table, so its pg_dump will fail. "
            f"To fix that, load again with --grant {shlex.quote(role)}"
        )
    if loaded.lost_indexes:
        dropped = ", ".join(loaded.lost_indexes)
        typer.echo(f"  Dropped the indexes built for the old vectors: {dropped}. Build new ones with: weproxy index")


def status(database: DatabaseOption = "", despite_publication: DespitePublication = False) -> None:
    """List the spaces, indexes and contexts. Also upgrades and repairs weproxy's schema, if it needs that."""
    with connect(database) as connection:
        if not installation.installed_version(connection):
            return typer.echo(f"weproxy is not installed in this database; {installation.FIRST_STEPS}")
        publications.accept(connection, despite_publication)
        installation.install(connection)
        typer.echo(f"Schema weproxy, version {release.version()}\n")
        _print_spaces(spaces.statuses(connection))
        if sharded := sharding.listed(connection):
            print_table(["sharded column (its table has foreign partitions)"], [(name,) for name in sharded])
        _print_indexes(indexes.statuses(connection))
        contexts = connection.execute("""
            SELECT c.name, coalesce(model, s.name),
                   CASE WHEN model IS NULL THEN array_to_string(match, ', ') ELSE '' END,
                   coalesce(nullif(concat_ws(', ', plan, 'recall ' || nullif(recall, 1), 'probes ' || probes,
                                             'verify ' || verify), ''), 'exact'),
                   (SELECT coalesce(string_agg(format('%I.%I.%I', schema_name, table_name, column_name) || note,
                                               ', '), '')
                    FROM (SELECT schema_name, table_name, column_name, context, '' AS note FROM weproxy.ruled_columns
                          UNION ALL SELECT *, ' (MISSING)' FROM weproxy.missing_columns) listed
                    WHERE context = c.name)
            FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space ORDER BY 1
        """)
        print_table(["context", "space or model", "word matching", "search", "columns"], contexts.fetchall())
        if stored := store_statuses(connection):
            rows = [(one.context, ", ".join(one.columns), (one.revision or "")[:20], one) for one in stored]
            print_table(["context", "embedded columns", "model revision", "state"], rows)
        for line in lacking_values(connection):
            typer.echo(line)
        return None


def drop(space: Annotated[str, typer.Argument(metavar="SPACE")], database: DatabaseOption = "") -> None:
    """Delete a space and its vectors."""
    with connect(database) as connection:
        spaces.drop(connection, space)
    typer.echo(f'Dropped space "{space}"')


def uninstall(database: DatabaseOption = "") -> None:
    """Delete weproxy's schema, with every space and context. Refuses if your views or other objects depend on it."""
    with connect(database) as connection:
        if not installation.installed_version(connection):
            return typer.echo("weproxy is not installed in this database")
        with_lock_retries(connection, partial(installation.uninstall, connection))
    return typer.echo("Removed the schema weproxy")


def described(parameters: Mapping[str, int]) -> str:
    return ", ".join(f"{value:,} {name}" for name, value in parameters.items())


def _print_spaces(found: Sequence[spaces.SpaceStatus]) -> None:
    rows = [
        (
            space.name,
            "?" if space.rows is None else f"{space.rows:,}",
            space.dimensions or "?",
            space.size,
            space.table,
            "tracked" if space.is_tracked else "NOT TRACKED",
        )
        for space in found
    ]
    print_table(["space", "rows", "dimensions", "size", "table", "changes"], rows)
    if not all(space.is_tracked for space in found):
        typer.echo("Where changes are not tracked, searches are not accelerated: weproxy's triggers are off or gone.")
        typer.echo("For a column of your own table, restore them with: weproxy attach TABLE.COLUMN\n")


def _print_indexes(found: Sequence[indexes.IndexStatus]) -> None:
    if found:
        print_table(
            ["index", "space", "kind", "parameters", "built", "rows changed"],
            [(i.name, i.space, i.kind, described(i.parameters), i.built_at, f"{i.drift:.0%}") for i in found],
        )
    for stale in (index for index in found if index.needs_rebuild):
        typer.echo(f'Index "{stale.name}" is not used for searches with a recall target: too many rows have changed.')
        typer.echo(f"Rebuild it with:\n  {stale.rebuild_command}\n")


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    console = Console()
    Console(width=None if console.is_terminal else 1000).print(table, "")
