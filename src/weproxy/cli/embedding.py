"""The command that embeds stored columns without a proxy."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress, TaskID

from weproxy.cli.data import DATABASE
from weproxy.context import stores
from weproxy.context.embedding import changing_contexts, fill_store, record_revision
from weproxy.context.progress import store_statuses
from weproxy.errors import UserError, did_you_mean
from weproxy.index.threads import SearchThreads
from weproxy.models.registry import Models, Revision
from weproxy.postgres.pool import Pool
from weproxy.postgres.upstream import Upstream, connect
from weproxy.schema import installation
from weproxy.settings import Settings, read_settings

ConfigFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The proxy's settings, for the models that they name.")
]

_CONNECTIONS = 4
_STORES = "SELECT context, s.space, model FROM weproxy.stores s JOIN weproxy.contexts ON name = context ORDER BY 1"


def embed(
    context: Annotated[str | None, typer.Argument(metavar="[CONTEXT]", show_default="all that store values")] = None,
    database: Annotated[str | None, DATABASE] = None,
    config: ConfigFile = None,
    anew: Annotated[
        bool,
        typer.Option("--anew", help="If a model has changed, accept it and embed all its values again."),
    ] = False,
) -> None:
    """Embed all pending values of text columns, showing progress. A running proxy does this in the background."""
    embed_with_progress(read_settings(config, database=database), context, anew)


def embed_with_progress(settings: Settings, context: str | None = None, anew: bool = False) -> None:
    with connect(settings.database) as connection:
        installation.require_owner(connection, "embed values")
        with connection.transaction():
            connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
            stores.sync(connection)
        [*stores.log_changes(connection)]
        known = {name: (space, model) for name, space, model in connection.execute(_STORES)}
    if context and context not in known:
        listed = ", ".join(known) or "none"
        raise UserError(f'context "{context}" stores no values (those that do: {listed}){did_you_mean(context, known)}')
    asyncio.run(_embed(settings, known, context, anew))
    with connect(settings.database) as connection:
        for status in store_statuses(connection):
            if context in (None, status.context):
                typer.echo(f"{status.context}: {status}")
    if not known:
        typer.echo("No context stores values; give one a model in a rule file, or attach a text column")


async def _embed(settings: Settings, known: dict[str, tuple[int, str | None]], context: str | None, anew: bool) -> None:
    upstream = Upstream.of(settings.database)
    pool, models = Pool(_CONNECTIONS, lambda: upstream), Models(lambda: settings.models)
    threads, chosen = SearchThreads(lambda: settings.threads), {context: known[context]} if context else known
    try:
        with Progress(console=Console(stderr=True), transient=True) as progress:
            for name, (space, model) in chosen.items():
                task = progress.add_task(f"Embedding {name}", total=None)
                if anew and model:
                    await _take_present_revision(pool, models, model)
                while not await fill_store(pool, space, models, threads, partial(_show, progress, task)):
                    progress.update(task, description=f"Waiting for another process that embeds {name}")
                    await asyncio.sleep(0.5)
    finally:
        threads.cancelled.set()
        await pool.close_unused(0)


def _show(progress: Progress, task: TaskID, done: int, due: int) -> None:
    progress.update(task, completed=done, total=due)


async def _take_present_revision(pool: Pool, models: Models, name: str) -> None:
    present = (await models.get(name, None)).revision
    async with changing_contexts(pool) as transaction:
        recorded = await transaction.fetch("SELECT revision, sample FROM weproxy.models WHERE name = $1", name)
        if not (recorded and Revision.read(*recorded[0]).matches(present)):
            await record_revision(transaction, name, present)
