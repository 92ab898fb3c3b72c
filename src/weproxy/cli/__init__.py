"""The `weproxy` command."""

import sys
from importlib.metadata import version
from typing import Annotated

import psycopg
import typer

from weproxy.cli import adapting, attaching, data, embedding, indexing, rules, running
from weproxy.errors import UserError
from weproxy.logs import configure_logs

app = typer.Typer(
    help="Word embeddings in SQL, and faster pgvector searches.", no_args_is_help=True, add_completion=False
)
app.pretty_exceptions_enable = False  # its tracebacks can show local variables, and passwords with them
for command in (
    running.demo,
    running.serve,
    data.load,
    attaching.attach,
    attaching.detach,
    embedding.embed,
    indexing.index,
    adapting.advise,
    data.status,
    data.drop,
    data.uninstall,
):
    app.command()(command)
app.add_typer(rules.rules, name="rules")
app.add_typer(adapting.adapt, name="adapt")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"weproxy {version('weproxy')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    configure_logs()
    try:
        app()
    except (UserError, psycopg.Error, OSError) as error:
        sys.exit(f"weproxy: {str(error).strip()}")
