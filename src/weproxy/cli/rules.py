"""Commands that check and apply rule files."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from weproxy.cli.data import DatabaseOption, DespitePublication
from weproxy.context import stores
from weproxy.context.applying import ApplyResult, apply_rules
from weproxy.context.rules import printable, read_rules
from weproxy.postgres.upstream import connect
from weproxy.schema import publications

RulesFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder of TOML rule files.")]
Prune = Annotated[
    bool, typer.Option("--prune", help="Remove the contexts that the files do not define, with their adaptations.")
]

rules = typer.Typer(help="Give columns their contexts, from rule files.", no_args_is_help=True)


@rules.command()
def check(
    folder: RulesFolder,
    database: DatabaseOption = "",
    prune: Prune = False,
    despite_publication: DespitePublication = False,
) -> None:
    """Check rule files against the database and list what applying them would lose, but change nothing."""
    outcome = _apply(folder, database, prune, despite_publication, only_check=True)
    _report(outcome, "These contexts can be applied", "Applying them would remove")


@rules.command()
def apply(
    folder: RulesFolder,
    database: DatabaseOption = "",
    prune: Prune = False,
    despite_publication: DespitePublication = False,
) -> None:
    """Add the contexts of rule files to the database, or change them there."""
    outcome = _apply(folder, database, prune, despite_publication, only_check=False)
    _report(outcome, "Applied contexts", "Removed")


def _apply(folder: Path, database: str, prune: bool, despite_publication: bool, *, only_check: bool) -> ApplyResult:
    found = read_rules(folder)
    with connect(database) as connection:
        publications.accept(connection, despite_publication)
        outcome = apply_rules(connection, found, prune=prune, only_check=only_check)
        return outcome if only_check else replace(outcome, notes=[*outcome.notes, *stores.log_changes(connection)])


def _report(outcome: ApplyResult, applied: str, lost: str) -> None:
    typer.echo(f"{applied}: {', '.join(outcome.applied) or 'none'}")
    for note in outcome.notes:
        typer.echo(f"  {printable(note)}")
    if outcome.left_alone:
        typer.echo(f"Kept, though not in these files (--prune removes them): {', '.join(outcome.left_alone)}")
    if outcome.losses:
        typer.echo("\n  ".join([f"{lost}:", *map(printable, outcome.losses)]))
