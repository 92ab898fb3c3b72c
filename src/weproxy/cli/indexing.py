"""The command that builds and drops approximate indexes."""

from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import Progress

from weproxy.cli.data import DatabaseOption, described
from weproxy.errors import UserError
from weproxy.index.kinds import KINDS
from weproxy.machine import keep_temporary_files_in
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes
from weproxy.settings import Settings

IndexKind = StrEnum("IndexKind", list(KINDS))  # type: ignore[misc]


def _parameter(text: str, default: str, least: int = 1) -> Any:
    return typer.Option(min=least, metavar="N", help=text, show_default=default, rich_help_panel="For experts")


def index(
    space: Annotated[str, typer.Argument(metavar="SPACE")],
    kind: Annotated[
        IndexKind | None,
        typer.Option(help="ivfadc to search all vectors, pq to search subsets.", show_default="ivfadc"),
    ] = None,
    database: DatabaseOption = "",
    name: Annotated[
        str | None, typer.Option(help="An index of this name is replaced.", show_default="the kind and the parameters")
    ] = None,
    drop: Annotated[str | None, typer.Option(metavar="NAME", help="Drop this index instead.")] = None,
    lists: Annotated[int | None, _parameter("ivfadc: coarse lists.", "4 x sqrt(vectors), up to 2,048")] = None,
    subvectors: Annotated[int | None, _parameter("pq, ivfadc: codes for each vector.", "half the width")] = None,
    centroids: Annotated[
        int | None, _parameter("pq, ivfadc: values of a code. Over 16 is the classic form.", "16", 2)
    ] = None,
    tables: Annotated[int | None, _parameter("lsh: hash tables.", "32")] = None,
    bits: Annotated[int | None, _parameter("lsh: hyperplanes of each table.", "for 32 words a bucket")] = None,
) -> None:
    """Build an approximate index, for searches with a recall or a plan. Running proxies load it automatically."""
    given = {"lists": lists, "subvectors": subvectors, "centroids": centroids, "tables": tables, "bits": bits}
    options = {option: value for option, value in given.items() if value is not None}
    if drop is not None:
        if kind or options or name is not None:
            raise UserError("--drop takes only the index's name")
        with connect(database) as connection:
            indexes.drop(connection, space, drop)
        return typer.echo(f'Dropped index "{drop}" of space "{space}"')
    keep_temporary_files_in(Settings().cache)
    with connect(database) as connection, Progress(console=Console(stderr=True), transient=True) as progress:
        built = indexes.build(
            connection,
            space,
            str(kind or "ivfadc"),
            options,
            name,
            lambda steps, text: progress.track(steps, description=text),
        )
    details = ", ".join(filter(None, [f"{built.words:,} vectors", described(built.parameters)]))
    typer.echo(f'Built index "{built.name}" of space "{space}": {details}')
    if built.is_exact:
        return typer.echo("  The vectors are binary, so this index is exact, and exact searches use it too.")
    best = built.curves.curve(10, None, has_only_words=True).recalls.max()
    return typer.echo(f"  For k = 10, it can reach a recall of {best:.3f}.")
