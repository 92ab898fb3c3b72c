"""Commands that advise on a column, and adapt vectors to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer
from rich.console import Console
from rich.progress import Progress

from weproxy.cli.data import DatabaseOption, DespitePublication, print_table
from weproxy.cli.embedding import ConfigFile
from weproxy.context import adaptations
from weproxy.context.adaptations import Adaptation
from weproxy.context.advice import examining, proposing, writing
from weproxy.context.advice.model_choice import USUAL_MODEL, ModelChoice
from weproxy.context.derived import translation_name
from weproxy.context.dictionary import read_dictionary
from weproxy.context.methods.retrofitting import USUAL_STRENGTH
from weproxy.context.rules import printable, read_rules, rule_files
from weproxy.context.staleness import lacking_values
from weproxy.errors import UserError, did_you_mean
from weproxy.index.building import Track
from weproxy.index.threads import SearchThreads
from weproxy.postgres.upstream import Connection, connect
from weproxy.schema import installation, publications
from weproxy.settings import read_settings

AdaptationKind = StrEnum("AdaptationKind", adaptations.KINDS)  # type: ignore[misc]
ContextName = Annotated[str, typer.Argument(metavar="CONTEXT")]
By = Annotated[
    list[str] | None,
    typer.Option(
        metavar="RELATION",
        help="A column, or TABLE.COLUMN of a table that refers to this one. Repeatable.",
        show_default="all text columns and foreign keys that group the rows",
    ),
]
Share = Annotated[
    bool, typer.Option("--share", help="Show the new vectors also to roles that cannot read the source columns.")
]
Examples = Annotated[list[str], typer.Option(metavar="WORDS", help="Comma-separated examples of this end. Repeatable.")]

adapt = typer.Typer(help="Adapt vectors to your columns, and spaces to each other.", no_args_is_help=True)


def advise(
    column: Annotated[str, typer.Argument(metavar="TABLE.COLUMN")],
    database: DatabaseOption = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a report.")] = False,
    write: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Save a commented rule file in this folder.")
    ] = None,
    language: Annotated[
        str | None, typer.Option(help="The language of the stop words.", show_default="that of the column's context")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The model to try: on the hub, in a folder, or in the settings.",
            show_default=f"the context's, or else {USUAL_MODEL}",
        ),
    ] = None,
    no_model: Annotated[bool, typer.Option("--no-model", help="Download and run no model.")] = False,
    config: ConfigFile = None,
) -> None:
    """Report how well word vectors or a model cover a text column, and suggest a rule for it."""
    if model and no_model:
        raise UserError("give either --model or --no-model")
    settings = read_settings(config, database=database or None)
    if model and model not in settings.models and model.startswith(("/", "~", ".")):
        model = str(Path(model).expanduser().absolute())
    models = None if no_model else ModelChoice(model, settings.models, SearchThreads(lambda: settings.threads))
    with connect(settings.database) as connection:
        advice = examining.advise(connection, column, language, models)
    typer.echo(orjson.dumps(advice, option=orjson.OPT_INDENT_2).decode() if as_json else writing.report(advice))
    if write:
        if not proposing.has_rule(advice):
            raise UserError("there is no rule to write without word vectors or a model")
        for rule in read_rules(write) if rule_files(write) else ():
            if rule.name == advice.name:
                raise UserError(f"a rule for context {rule.name} exists in {rule.file}; change that one instead")
        write.mkdir(parents=True, exist_ok=True)
        with (file := write / f"{advice.name}.toml").open("x", encoding="utf-8") as stream:
            stream.write(writing.rule_file(advice))
        typer.echo(f"\nWrote {file}", err=True)


@adapt.command()
def senses(context: ContextName, database: DatabaseOption = "", share: Share = False) -> None:
    """Give each ambiguous value the sense that fits its column."""
    _add(database, "senses", context, {"share": share})


@adapt.command()
def impute(context: ContextName, database: DatabaseOption = "", by: By = None, share: Share = False) -> None:
    """Estimate vectors for values that are not in the vocabulary, from their spelling, words and related rows."""
    _add(database, "impute", context, {"by": by, "share": share})


@adapt.command()
def retrofit(
    context: ContextName,
    database: DatabaseOption = "",
    by: By = None,
    strength: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The weight of the related rows.")
    ] = USUAL_STRENGTH,
    share: Share = False,
) -> None:
    """Move each value's vector toward those of related rows."""
    _add(database, "retrofit", context, {"by": by, "strength": strength, "share": share})


@adapt.command()
def align(
    space: Annotated[str, typer.Argument(metavar="SPACE")],
    to: Annotated[str, typer.Option(metavar="SPACE", help="The space to translate into.")],
    database: DatabaseOption = "",
    dictionary: Annotated[
        Path | None, typer.Option(help="A file of word pairs, one a line.", show_default="the words that both have")
    ] = None,
    despite_publication: DespitePublication = False,
) -> None:
    """Learn the map from one space to another, so that their vectors can be compared."""
    options = {"space": space, "to": to, "dictionary": dictionary and read_dictionary(dictionary)}
    _add(database, "align", translation_name(space, to), options, despite_publication)


@adapt.command()
def axis(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    high: Examples,
    low: Examples,
    database: DatabaseOption = "",
    space: Annotated[str | None, typer.Option(metavar="NAME", help="Learn it in this space.")] = None,
    context: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Learn it for this context's model or space.", show_default="default"),
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Learn a scale, such as sentiment, from examples of its two ends. Use it with axis_score(text, 'NAME')."""
    if not re.fullmatch(r"[\w-]{1,63}", name):
        raise UserError(f"{name!r} cannot name an axis: use up to 63 letters, digits, underscores and hyphens")
    if space and context:
        raise UserError("give either --space or --context")
    texts = ([*filter(None, map(str.strip, ",".join(given).split(",")))] for given in (high, low))
    ends: dict[str, Any] = dict(zip(("high", "low"), texts, strict=True))
    settings = read_settings(config, database=database or None)
    with connect(settings.database) as connection:
        installation.require_installed(connection)
        if space := space or _space_of(connection, context := context or "default"):
            summary = adaptations.add(connection, "axis", name, ends | {"space": space})
        else:
            summary = adaptations.add_model_axis(connection, name, ends | {"context": context}, settings.models)
    typer.echo(f"axis of {name}: {summary}")


@adapt.command("list")
def list_all(database: DatabaseOption = "") -> None:
    """Show the adaptations, and what each did when it was last computed."""
    with connect(database) as connection:
        installation.require_owner(connection, "list adaptations")
        _print_all(connection)


@adapt.command()
def refresh(
    subject: Annotated[str | None, typer.Argument(metavar="[CONTEXT|AXIS|SPACE]", show_default="everything")] = None,
    database: DatabaseOption = "",
    config: ConfigFile = None,
) -> None:
    """Compute adaptations again, after rows, words or a model have changed."""
    settings = read_settings(config, database=database or None)
    with connect(settings.database) as connection:
        with _progress() as track:
            adaptations.refresh(connection, subject, track, settings.models)
        _print_all(connection)


@adapt.command()
def undo(
    kind: AdaptationKind,
    subject: Annotated[str, typer.Argument(help="As `list` shows it.")],
    database: DatabaseOption = "",
) -> None:
    """Remove an adaptation."""
    with connect(database) as connection, _progress() as track:
        adaptations.undo(connection, str(kind), subject, track)
    typer.echo(f"Undid {kind} of {subject}")


def _add(database: str, kind: str, subject: str, options: dict[str, Any], despite_publication: bool = False) -> None:
    with connect(database) as connection:
        publications.accept(connection, despite_publication)
        with _progress() as track:
            summary = adaptations.add(connection, kind, subject, options, track)
        typer.echo(f"{kind} of {subject}: {summary}")
        for found in adaptations.listed(connection):
            if (found.kind, found.subject) == (kind, subject) and found.mixed_in:
                typer.echo(f"  It uses {_mixed_in(found)}, so do not evaluate the new vectors on those columns.")
        if "share" in options and (private := adaptations.private_columns(connection, subject)):
            typer.echo(f"  Other roles see these vectors only if they can read every row of {', '.join(private)}.")


def _space_of(connection: Connection, context: str) -> str | None:
    """None if the context has a model."""
    query = """SELECT c.name, CASE WHEN model IS NULL THEN s.name END
               FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = space"""
    spaces: dict[str, str | None] = dict(connection.execute(query).fetchall())
    if context not in spaces:
        raise UserError(f"there is no context {context}, so give --space or --context{did_you_mean(context, spaces)}")
    return spaces[context]


def _print_all(connection: Connection) -> None:
    if not (listed := adaptations.listed(connection)):
        return typer.echo("There are no adaptations")
    rows = [(found.kind, found.subject, found.computed_at, _mixed_in(found), _result(found)) for found in listed]
    print_table(["kind", "subject", "computed", "uses columns", "result"], rows)
    for line in lacking_values(connection):
        typer.echo(line)
    return None


def _mixed_in(found: Adaptation) -> str:
    return "unknown until a refresh" if found.mixed_in is None else printable(", ".join(found.mixed_in))


def _result(found: Adaptation) -> str:
    if found.kind == "axis" and not found.is_in_effect:
        return f"not in effect, as its context's model has changed; run: weproxy adapt refresh {found.subject}"
    return found.summary + (f"; for context {found.options['context']}" if "context" in found.options else "")


@contextmanager
def _progress() -> Iterator[Track]:
    with Progress(console=Console(stderr=True), transient=True) as progress:
        progress.add_task("Working", total=None)
        yield lambda steps, text: progress.track(steps, description=text)
