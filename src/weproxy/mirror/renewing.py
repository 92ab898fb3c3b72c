"""Write a mirror's next base from one snapshot: all rows at first, and later those that differ from the last base."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import structlog

from weproxy.index.keys import Packed
from weproxy.kernels.rows import are_masked
from weproxy.mirror.base import Base, BaseFolder
from weproxy.mirror.history import History
from weproxy.mirror.members import still_logged
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.segment import KINDS, Segment, SegmentWriter
from weproxy.mirror.source import SpaceSource, Unmirrorable
from weproxy.postgres.pool import Database, Purpose
from weproxy.postgres.vectors import Anomaly, DecodedRows, SentRow, decode_rows

log = structlog.get_logger(__name__)

_SEVERAL = 0  # as the partition of a key that several rows have


async def follow_log(
    database: Database, space: int, folder: BaseFolder, old: Base, mirror: Mirror | None
) -> Base | None:
    """None if the log cannot tell what has changed. A `mirror` on that base needs only the log since its version."""
    is_on_it = mirror is not None and mirror.base.token == old.token
    history, pending = (mirror.history, mirror.pending) if mirror and is_on_it else (History.starting_at(old.token), ())
    with closing(_Renewal(folder, old.segments, old.width)) as renewal:
        async with database.transaction(Purpose.COPY) as transaction:
            source = await SpaceSource.describe(transaction, space)
            source.check()
            members = await source.members(transaction)
            logged = still_logged(old.members, members)
            lost, new = ({*map(int, some)} - logged for some in (old.members, members))
            known = {*pending, *(_repeated_keys(old) if lost else ())}  # one of their rows may be left
            batches = await source.changed_keys(transaction, history, known, old.width)
            if batches is None or source.oid not in logged or ((lost or new) and not source.tells_partitions):
                return None
            if lost:
                await asyncio.to_thread(renewal.drop_partitions, lost)
            await renewal.take(((keys, await source.rows(transaction, keys)) async for keys in batches), source, logged)
            if new:
                log.info("mirroring partitions", space=source.name, partitions=len(new))
                await renewal.take(
                    ((None, rows) async for rows in source.batches(transaction, old.width, new)), source, new
                )
            token = await source.record_version(transaction, None)
        segments = await asyncio.to_thread(renewal.finish)
        renewal.close()  # so that a segment with no rows is swept away
        changes = old.changes + renewal.changes
        base = replace(
            old, segments=segments, token=token, signature=source.signature, members=members, changes=changes
        )
        await asyncio.to_thread(folder.write, base)
    return base


async def copy_space(
    database: Database, space: int, folder: BaseFolder, follower: str, width: int | None, report: Callable[[int], None]
) -> Base:
    """Without a `width`, it has the commonest. `report` gets the number of rows copied so far."""
    async with database.transaction(Purpose.UPKEEP) as transaction:  # so that writers list their keys again
        await transaction.fetch("SELECT weproxy.tidy($1), weproxy.record_version($1, $2)", space, follower)
    with ExitStack() as stack:
        async with database.transaction(Purpose.COPY) as transaction:
            source = await SpaceSource.describe(transaction, space)
            source.check()
            members, width = await source.members(transaction), width or await source.width(transaction)
            if shortage := (await source.footprint(transaction, width)).shortage(folder.path, folder.bytes):
                raise Unmirrorable(f'the mirror of space "{source.name}" would need {shortage}')
            log.info("mirroring", space=source.name)
            await asyncio.to_thread(folder.clear)
            renewal = stack.enter_context(closing(_Renewal(folder, (), width, report)))
            batches = ((None, rows) async for rows in source.batches(transaction, width))
            await renewal.take(batches, source, {*map(int, members)})
            token = await source.record_version(transaction, None)
        segments = await asyncio.to_thread(renewal.finish)
        irregular = sum(segment.counts[KINDS.index(Anomaly.IRREGULAR)] for segment in segments)
        await asyncio.to_thread(
            folder.write, base := Base(segments, token, source.signature, members, token, 0, irregular)
        )
    return base


_Batch = tuple[Sequence[str] | None, Sequence[SentRow]]
"""Rows, with the keys of which they are all the rows. None: the keys may have rows in other partitions too."""


def _repeated_keys(base: Base) -> Iterator[str]:
    for segment in base.segments:
        rows = segment.unscored_rows()
        yield from segment.keys.at(rows[segment.partitions[rows] == _SEVERAL])


class _Renewal:
    """Masks the outdated rows of some segments, and writes their successors into a new one."""

    def __init__(
        self, folder: BaseFolder, segments: Sequence[Segment], width: int, report: Callable[[int], None] | None = None
    ) -> None:
        self.changes = 0
        self._folder, self._segments, self._width, self._report = folder, segments, width, report
        self._writers = [SegmentWriter(folder.path, width)]
        self._repeated = set[str]()  # keys that several rows have

    def drop_partitions(self, oids: Collection[int]) -> None:
        def without(segment: Segment) -> Segment:
            rows = np.flatnonzero(np.isin(segment.partitions, [*oids]))
            self.changes += len(rows := rows[~are_masked(segment.masked, rows)])
            return segment.without(rows)

        self._segments = [*map(without, self._segments)]

    async def take(self, batches: AsyncIterator[_Batch], source: SpaceSource, partitions: Collection[int]) -> None:
        """Postgres reads the next batch while a thread writes the last.

        Only the rows of `partitions` count, as Postgres also reads one that was attached after the snapshot.
        """
        writing: asyncio.Future[None] | None = None
        try:
            async for keys, rows in batches:
                wanted = [row for row in rows if row[2] in partitions]
                if writing:
                    await asyncio.shield(writing)
                if self._report:
                    self._report(self.changes)
                writing = asyncio.ensure_future(asyncio.to_thread(self._add, keys, wanted, source.is_half))
        finally:
            if writing and not ((task := asyncio.current_task()) and task.cancelling()):
                await writing

    def finish(self) -> list[Segment]:
        new, repeated = self._writers[0].finish()
        segments = [*self._segments, new]
        if keys := self._repeated.union(repeated):  # Postgres scores those rows itself
            self._writers.append(writer := SegmentWriter(self._folder.path, self._width))
            anomalies = [(key, Anomaly.IRREGULAR) for key in keys]
            writer.add(DecodedRows([], np.empty((0, self._width), np.float32), anomalies, [_SEVERAL] * len(keys)))
            segments = [*(segment.without_keys(Packed.of(keys)) for segment in segments), writer.finish()[0]]
        return [segment for segment in segments if segment.size] or [new]

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _add(self, keys: Sequence[str] | None, rows: Sequence[SentRow], is_half: bool) -> None:
        self.changes += len(keys or rows)
        if keys is not None:
            packed = Packed.of(keys)
            self._segments = [segment.without_keys(packed) for segment in self._segments]
        elif self._segments:
            packed = Packed.of([row[0] for row in rows])
            self._repeated.update(*(segment.keys.at(segment.rows_of(packed)) for segment in self._segments))
        self._writers[0].add(decode_rows(rows, self._width, is_half))
