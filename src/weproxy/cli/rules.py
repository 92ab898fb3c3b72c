"""Commands that check and apply rule files."""

from pathlib import Path
from typing import Annotated

import typer

from weproxy.cli.data import Database
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.store.upstream import connect

RulesFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of TOML rule files.")]

rules = typer.Typer(help="Give columns their contexts, from rule files.", no_args_is_help=True)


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
