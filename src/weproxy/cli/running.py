"""Commands that run the proxy."""

import shlex
import shutil
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from filelock import FileLock, Timeout

from weproxy.cli.data import DATABASE, load_with_progress
from weproxy.cli.embedding import embed_with_progress
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.demo import downloads, films, samples
from weproxy.demo.cluster import Cluster
from weproxy.errors import UserError
from weproxy.formats import open_vectors
from weproxy.postgres.upstream import connect
from weproxy.schema import installation
from weproxy.settings import Settings, read_settings

if TYPE_CHECKING:
    from weproxy.console.server import Console
    from weproxy.server.supervisor import OnReady

Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where clients connect.", show_default="127.0.0.1:6543")
]
ConsoleAddress = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve the web console here.")]

_FILM_QUERIES = """\
    SELECT * FROM knn('Inception', 5, context => 'films');
    SELECT analogy_in('The Godfather', 'Francis Ford Coppola', 'Inception', (SELECT director FROM movies), context => 'films');
    SELECT title FROM movies ORDER BY cosine_similarity('shark attack', title) DESC LIMIT 3;
    SELECT * FROM fuzzy_join('{Godfater, jurasic park, Matrix}', (SELECT title FROM movies));
"""  # noqa: E501
_WORD_QUERIES = """\
    SELECT analogy('man', 'king', 'woman');
    SELECT c.name, t.term, t.score FROM companies c, kNN(c.name, 3) t;
"""


def serve(
    database: Annotated[str | None, DATABASE] = None,
    listen: Listen = None,
    rules: Annotated[Path | None, typer.Option(metavar="DIR", help="Apply these rule files first.")] = None,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder for the proxy's copy of the vectors.")
    ] = None,
    backend: Annotated[
        str | None, typer.Option(metavar="URL", help="Send clients here instead: to a replica or a pooler.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Processes that serve clients.", show_default="1")
    ] = None,
    metrics: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics and /health here.")] = None,
    console: ConsoleAddress = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="A TOML file of settings.")] = None,
) -> None:
    """Run the proxy in front of a database."""
    places = {"database": database, "backend": backend, "listen": listen, "metrics": metrics, "console": console}
    current_settings = partial(read_settings, config, rules=rules, cache=cache, workers=workers, **places)
    host = current_settings().listen.rpartition(":")[0]

    def announce(port: int, served: "Console | None") -> None:
        typer.echo(f"weproxy is ready on {host}:{port}" + (f", and its console on {served.url}" if served else ""))

    _serve(current_settings, announce)


def demo(listen: Listen = None, console: ConsoleAddress = "127.0.0.1:0") -> None:
    """Try weproxy on a private Postgres, with real word vectors and sample tables."""
    settings = read_settings(None, listen=listen, console=console, cache=downloads.home() / "mirrors")
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # so that Postgres is stopped on the way out
    cluster = Cluster(downloads.postgres_programs(), downloads.home() / "demo")
    downloads.home().mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(downloads.home() / "demo.lock", timeout=0), cluster.running(shared_buffers="512MB"):
            _fill(cluster)
            settings = settings.model_copy(update={"database": cluster.url(), "drain_timeout": 1})
            queries = _FILM_QUERIES * _embed_films(cluster, settings) + _WORD_QUERIES
            with samples.indexing(cluster.url()):
                _serve(lambda: settings, partial(_invite, cluster, settings, queries), reloads=False)
    except Timeout as error:
        raise UserError("the demo is running already") from error


def _serve(current_settings: Callable[[], Settings], on_ready: "OnReady", reloads: bool = True) -> None:
    from weproxy.server import supervisor  # slow to import, and no other command needs it

    supervisor.serve(current_settings, on_ready, reloads)


def _fill(cluster: Cluster) -> None:
    with connect(cluster.url()) as connection:
        installation.install(connection)
        if not installation.scalar(connection, "SELECT true FROM weproxy.spaces WHERE name = %s", samples.SPACE):
            load_with_progress(connection, partial(open_vectors, downloads.word_vectors()), samples.SPACE)
        with connection.transaction():
            if samples.create_tables(connection):
                apply_rules(connection, read_rules(samples.rules_folder()))
                samples.adapt(connection)
        samples.attach_items(connection)


def _embed_films(cluster: Cluster, settings: Settings) -> bool:
    """Whether they have a model. They get it only once, so that a user who takes it away is not overruled."""
    given = cluster.folder / "model-given"
    by_hand = f"weproxy rules apply {shlex.quote(str(films.rules_folder()))} --database URL"
    with connect(cluster.url()) as connection:
        try:
            if not given.exists() and films.are_as_shipped(connection):
                typer.echo("Fetching the films' model (90 MB)")
                films.give_model(connection)
            if not given.exists() and films.have_model(connection):
                embed_with_progress(settings, films.CONTEXT)
                given.touch()
        except UserError as error:
            typer.echo(f"The demo goes on without the films' model, and tries again at its next start: {error}")
            return False
        if not (has_model := films.have_model(connection)) and not given.exists():
            typer.echo(f"The context films stays as you changed it. This replaces it by one with a model: {by_hand}")
        return has_model


def _invite(cluster: Cluster, settings: Settings, queries: str, port: int, console: "Console | None") -> None:
    psql = "psql" if shutil.which("psql") else shlex.quote(str(cluster.programs / "psql"))
    url = f"postgresql://postgres:{cluster.password}@{settings.listen.rpartition(':')[0]}:{port}/postgres"
    link = console.link_for("postgres", cluster.password) if console else ""
    typer.echo(f"\nweproxy is ready. This link opens its console, once:\n\n    {link}\n")
    typer.echo(f"Or, in another terminal, run:\n\n    {psql} {shlex.quote(url)}\n")
    typer.echo(f"and try:\n\n{queries}\nCtrl-C stops the demo.")
