"""Bring a store up to date with its columns.

A pass takes one snapshot, lists where a column and the store differ, applies that in batches, and then records the
snapshot. Each batch commits, so a pass that is interrupted leaves less for the next. No lock on a user's table is held
while the model runs.
"""

import asyncio
import pickle
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import orjson

from weproxy.errors import UserError
from weproxy.index.threads import SearchThreads
from weproxy.models.model import ModelError, Prompt
from weproxy.models.registry import LoadedModel, Models, Revision
from weproxy.postgres.pool import Database, FetchedRows, Purpose, Transaction
from weproxy.postgres.vectors import MOST_DIMENSIONS, vector_text

_BATCH_ROWS = 1024
# They stand in for a context's own values in the measure of chance, if it has too few.
_UNRELATED = (
    "harbour, violin lessons, tax return, green tea, night train, basketball, software update, wedding dress, volcano,"
    " parking fine, ancient Rome, tomato soup, job interview, snow storm, mortgage, elephant, dentist, jazz club,"
    " solar panel, election, birthday present, chess, airport security, garden fence, vaccine, poetry, motorcycle,"
    " kindergarten, coral reef, password"
)

DUE = """
    SELECT s.space, context FROM weproxy.stores s JOIN weproxy.contexts rule ON rule.name = context
    WHERE is_outdated OR fault IS NOT NULL OR model IS NOT NULL AND chance IS NULL OR NOT weproxy.has_current_words(s)
      OR EXISTS (SELECT FROM weproxy.stored_columns c, weproxy.column_signature(c) present WHERE c.space = s.space
                   AND (present IS DISTINCT FROM signature OR NOT present ^@ 'unlogged'
                                                          AND weproxy.changed_keys(c, present) IS DISTINCT FROM '{}'))
"""
_STORE = """
    SELECT model, is_outdated OR NOT weproxy.has_current_words(s), revision, sample
    FROM weproxy.stores s JOIN weproxy.contexts c ON c.name = context LEFT JOIN weproxy.models m ON m.name = model
    WHERE s.space = $1
"""
_EPOCH = """
    SELECT epoch::text, weproxy.may_read_store(s.space), current_user::text
    FROM weproxy.stores s JOIN weproxy.contexts c ON c.name = context LEFT JOIN weproxy.models m ON m.name = model
    WHERE s.space = $1 AND NOT is_outdated AND (model, revision) IS NOT DISTINCT FROM ($2::text, $3::text)
"""
_SOURCES = "SELECT id FROM weproxy.stored_columns WHERE space = $1 ORDER BY id"
_FORGET_VERSIONS = """
    DELETE FROM weproxy.mirror_versions v USING weproxy.stored_columns c
    WHERE id = $1 AND v.space = log AND NOT EXISTS (SELECT FROM weproxy.stored_columns WHERE token = v.token)
"""
# New rows come before those that are gone, so that a value which only moves keeps its vector.
_DIFFERENCES = """
    DECLARE differences NO SCROLL CURSOR FOR
    SELECT key, encode(digest, 'hex'), word, value, CASE
      WHEN $3 AND row_number() OVER (PARTITION BY value IS NULL, word COLLATE "C", digest) = 1 AND NOT EXISTS (
        SELECT FROM weproxy.stored_rows r WHERE (r.word, r.digest) = (d.word COLLATE "C", d.digest)
          AND r.source = ANY (ARRAY(SELECT id FROM weproxy.stored_columns WHERE space = c.space)) OFFSET 0)
      THEN coalesce(description, value) END AS text
    FROM weproxy.stored_columns c, weproxy.differences(c, weproxy.changed_keys(c, $2)) d WHERE c.id = $1
    ORDER BY value IS NULL, word COLLATE "C", digest, text NULLS LAST
"""
_NEEDS_CALIBRATION = """
    SELECT chance IS NULL OR (SELECT count(*) FROM (SELECT FROM weproxy.values_{0} LIMIT 2 * words + 11) counted)
      NOT BETWEEN words / 2 AND 2 * words + 9 FROM weproxy.contexts WHERE space = {0}
"""
_CALIBRATE = """
    UPDATE weproxy.contexts c SET (chance, words) = (SELECT chance, words FROM weproxy.calibrated(c, CASE
      WHEN $1::text IS NOT NULL THEN ARRAY(SELECT (jsonb_populate_record(NULL::weproxy.term, term)).embedding
                                           FROM jsonb_array_elements($1::jsonb) term) END))
    WHERE space = $2
"""

OnProgress = Callable[[int, int], None]
"""Gets the rows of a column's pass that are done, and all of them."""


class _Superseded(Exception):
    """The store has been emptied or changed since the pass began."""


class _Difference(NamedTuple):
    key: str
    digest: str
    word: str
    value: str | None  # None: the row is gone
    text: str | None  # that the model must read


async def fill_store(
    database: Database, space: int, models: Models, threads: SearchThreads, on_progress: OnProgress = lambda *_: None
) -> bool:
    """False if another process is at it, or if the store was changed meanwhile. Raises UserError or psycopg's."""
    async with database.transaction(Purpose.UPKEEP) as turn:  # a lock of a session would not survive a pooler
        if not await turn.value("SELECT pg_try_advisory_xact_lock(hashtext('weproxy.embed'), $1)", space):
            return False
        await turn.fetch("SET LOCAL idle_in_transaction_session_timeout = '30min'")
        with suppress(_Superseded):
            await _Pass(database, turn, space, threads, on_progress).run(models)
            return True
    return False


async def record_revision(transaction: Transaction, name: str, revision: Revision) -> None:
    """All stores of the model start over. The caller has locked weproxy.contexts."""
    if len(revision.sample) > MOST_DIMENSIONS:
        raise UserError(f'model "{name}" has {len(revision.sample):,} dimensions, and {MOST_DIMENSIONS:,} is the most')
    await transaction.fetch("DELETE FROM weproxy.models WHERE name = $1", name)
    query = "INSERT INTO weproxy.models VALUES ($1, $2, $3)"
    await transaction.fetch(query, name, revision.name, vector_text(revision.sample))
    await transaction.fetch(
        "DELETE FROM weproxy.axes a USING weproxy.contexts c WHERE c.space = a.space AND model = $1", name
    )
    await transaction.fetch("SELECT weproxy.empty_store(space) FROM weproxy.contexts WHERE model = $1", name)


@asynccontextmanager
async def changing_contexts(database: Database) -> AsyncIterator[Transaction]:
    """It takes its locks in the order in which applying rules does."""
    async with database.transaction(Purpose.UPKEEP) as transaction:
        await transaction.fetch("SET LOCAL lock_timeout = '5s'")
        await transaction.fetch("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        yield transaction


@dataclass
class _Pass:
    database: Database
    turn: Transaction  # which holds the lock
    space: int
    threads: SearchThreads
    on_progress: OnProgress
    model: LoadedModel | None = None
    epoch: str = ""

    async def run(self, models: Models) -> None:
        try:
            await self._prepare(models)
            for (source,) in await self.turn.fetch(_SOURCES, self.space):
                await self._fill(source)
        except ModelError:
            await self._remove_gone_rows()
            raise
        if self.model and await self._value(_NEEDS_CALIBRATION.format(self.space)):
            await self._calibrate(self.model)
        if await self._value("SELECT fault IS NOT NULL FROM weproxy.stores WHERE space = $1", self.space):
            async with self._writing() as transaction:
                await transaction.fetch("UPDATE weproxy.stores SET fault = NULL WHERE space = $1", self.space)

    async def _prepare(self, models: Models) -> None:
        """Load the model, and empty the store if it is outdated."""
        if not (found := await self.turn.fetch(_STORE, self.space)):
            raise _Superseded
        ((name, is_outdated, revision, sample),) = found
        if name:
            self.model = await models.get(name, revision and Revision.read(revision, sample))
        if is_outdated or (name and not revision):
            async with changing_contexts(self.database) as transaction:
                if await transaction.fetch(_STORE, self.space) != found:
                    raise _Superseded
                if self.model and not revision:
                    await record_revision(transaction, name, self.model.revision)
                else:
                    await transaction.fetch("SELECT weproxy.empty_store($1)", self.space)
        if not (found := await self.turn.fetch(_EPOCH, self.space, name, self.model and self.model.revision.name)):
            raise _Superseded
        ((self.epoch, is_readable, role),) = found
        if not is_readable:
            await self._value("SELECT weproxy.require_columns($1)::text", self.space)
            raise UserError(f'the role "{role}" may not read every row of its columns')

    async def _fill(self, source: int) -> None:
        with tempfile.TemporaryFile() as spool:
            due, token, signature = await self._list_differences(source, spool)
            done, writing = 0, None
            try:
                for batch in _batches(spool):  # Postgres writes one batch while the model reads the next
                    rows = await self._embedded(batch)
                    await (writing or asyncio.sleep(0))
                    writing = asyncio.create_task(self._write(source, rows, done := done + len(batch), due))
            finally:
                await (writing or asyncio.sleep(0))
        async with self._writing() as transaction:
            query = "UPDATE weproxy.stored_columns SET token = $2::uuid, signature = $3, due = done WHERE id = $1"
            await transaction.fetch(query, source, token, signature)
            await transaction.fetch(_FORGET_VERSIONS, source)

    async def _remove_gone_rows(self) -> None:
        """A text that was deleted must not stay readable for as long as the model is down."""
        query = "SELECT epoch::text FROM weproxy.stores WHERE space = $1 AND weproxy.may_read_store(space)"
        self.epoch = await self._value(query, self.space)
        for (source,) in await self.turn.fetch(_SOURCES, self.space) if self.epoch else ():
            with tempfile.TemporaryFile() as spool:
                due, *_ = await self._list_differences(source, spool)
                for batch in _batches(spool):
                    if gone := [one for one in batch if one.value is None]:
                        await self._write(source, await self._embedded(gone), 0, due)

    async def _list_differences(self, source: int, spool: IO[bytes]) -> tuple[int, str | None, str]:
        """Returns their number, and the token and the signature of the snapshot."""
        async with self.database.transaction(Purpose.COPY) as transaction:
            query = "SELECT log, weproxy.column_signature(c) FROM weproxy.stored_columns c WHERE id = $1"
            if not (found := await transaction.fetch(query, source)):
                raise _Superseded
            ((log, signature),), count = found, 0
            await transaction.fetch(_DIFFERENCES, source, signature, self.model is not None)
            while rows := await transaction.fetch(f"FETCH {_BATCH_ROWS} FROM differences"):
                pickle.dump(rows, spool)
                count += len(rows)
            await transaction.allow_writes()
            return count, await transaction.value("SELECT weproxy.record_version($1, NULL)::text", log), signature

    async def _embedded(self, batch: Sequence[_Difference]) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = [dict(zip(_Difference._fields, one[:-1], strict=False)) for one in batch]
        if self.model and (texts := {place: one.text for place, one in enumerate(batch) if one.text is not None}):
            units, are_cut = await self.model.embed([*texts.values()], Prompt.DOCUMENT, self.threads)
            for place, unit, is_cut in zip(texts, units, are_cut.tolist(), strict=True):
                rows[place] |= {"embedding": vector_text(unit) if unit.any() else None, "is_cut": is_cut}
        return rows

    async def _write(self, source: int, rows: list[dict[str, Any]], done: int, due: int) -> None:
        async with self._writing() as transaction:
            query = (
                "SELECT weproxy.apply_differences(c, $2::text::json)::text FROM weproxy.stored_columns c WHERE id = $1"
            )
            await transaction.fetch(query, source, orjson.dumps(rows).decode())
            query = "UPDATE weproxy.stored_columns SET done = $2, due = $3 WHERE id = $1"
            await transaction.fetch(query, source, done, due)
        self.on_progress(done, due)

    async def _calibrate(self, model: LoadedModel) -> None:
        samples = None
        if await self._value(f"SELECT count(*) < 10 FROM (SELECT FROM weproxy.values_{self.space} LIMIT 10) counted"):
            units = (await model.embed(_UNRELATED.split(", "), Prompt.QUERY, self.threads)).units
            samples = orjson.dumps([{"embedding": vector_text(unit)} for unit in units]).decode()
        async with changing_contexts(self.database) as transaction:
            await transaction.fetch(_CALIBRATE, samples, self.space)

    async def _value(self, query: str, *parameters: object) -> Any:
        """Not in `turn`, which would keep its locks."""
        async with self.database.transaction(Purpose.READ) as transaction:
            return await transaction.value(query, *parameters)

    @asynccontextmanager
    async def _writing(self) -> AsyncIterator[Transaction]:
        await self.turn.fetch("SELECT")  # this fails if the lock has been lost
        async with self.database.transaction(Purpose.UPKEEP) as transaction:
            await transaction.fetch("SET LOCAL lock_timeout = '5s'")
            query = "SELECT 1 FROM weproxy.stores WHERE (space, epoch::text) = ($1, $2) AND NOT is_outdated FOR SHARE"
            if not await transaction.fetch(query, self.space, self.epoch):
                raise _Superseded
            yield transaction


def _batches(spool: IO[bytes]) -> Iterator[list[_Difference]]:
    size = spool.tell()
    spool.seek(0)
    while spool.tell() < size:
        rows: FetchedRows = pickle.load(spool)
        yield [_Difference(*row) for row in rows]
