"""Keep one space's mirror up to date."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path

import psycopg
import structlog

from weproxy.store.index_keeper import IndexKeeper, Listing, index_folder
from weproxy.store.mirror import Base, Mirror, Version
from weproxy.store.mirror_files import BaseWriter, merge_changes, read_base
from weproxy.store.rows import Oddity, decode_rows
from weproxy.store.sealed import remove, right_to_write
from weproxy.store.source import Source, Unmirrorable
from weproxy.store.upstream import AsyncConnection, Link, Upstream, fetch_value

_RETRY_SECONDS = 5.0
_FEWEST_MERGED, _SHARE_MERGED = 20_000, 1 / 32  # changes held beside a base, before they go into a new one
_ROOM_WHILE_MERGING = 4  # times as many; past that, the space is copied again

log = structlog.get_logger(__name__)


class SpaceFollower:
    """It has a connection of its own, so that a long build holds up no other space."""

    def __init__(self, space: int, upstream: Callable[[], Upstream], cache: Path) -> None:
        self.name = ""
        self.fault = ""  # why the last attempt failed
        self.estimated_rows = 0
        self.checked_at = 0.0  # when the mirror was last known to be current
        self.roles_in_step: set[str] = set()  # those whose last statement found the mirror current
        self._space, self._upstream, self._link, self._cache = space, upstream, Link(upstream), cache
        self.indexes = IndexKeeper(Link(upstream))
        self._mirror: Mirror | None = None
        self._folder: Path | None = None
        self._indexed_width = 0
        self._lock = asyncio.Lock()
        self._building: asyncio.Task[None] | None = None
        self._merging: asyncio.Task[None] | None = None
        self._rests_until = self._merges_from = 0.0

    @property
    def mirror(self) -> Mirror | None:
        if self._mirror and not self._mirror.base.is_intact():
            log.warning("a mirror's files were changed while in use", space=self.name)
            self._mirror = None
        return self._mirror

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    async def catch_up(self) -> None:
        """Apply all that was committed before this call, or start a build if the log does not allow that."""
        if self._building:
            return
        async with self._lock:
            if self._building or time.monotonic() < self._rests_until:
                return
            async with self._surviving_faults():
                if not await self._advance(self.mirror):
                    self._mirror = None
                    self._building = asyncio.create_task(self._build())
                elif self._is_due_for_merging():
                    self._merging = asyncio.create_task(self._merge())

    def keep_indexes(self, listed: Listing) -> None:
        mirror = self.mirror
        fits = mirror is None or mirror.base.width == self._indexed_width
        self.indexes.keep(listed if fits else {}, self.name, mirror, self._folder)

    async def built(self) -> None:
        if self._building:
            await asyncio.wait([self._building])

    async def close(self, *, is_dropped: bool = False) -> None:
        for task in (self._building, self._merging):
            if task and task.cancel():
                await asyncio.wait([task])
        await self._link.aclose()
        await self.indexes.close()
        if is_dropped and self._folder:
            for folder in (self._folder, index_folder(self._folder)):
                await asyncio.to_thread(remove, folder)

    async def _advance(self, mirror: Mirror | None) -> bool:
        """False if the log cannot bring this mirror up to date."""
        async with self._link.transaction(is_snapshot=True) as connection:
            source = await self._describe(connection)
            if mirror is None or mirror.version.tick > source.tick:  # the database went back in time
                return False
            room = _ROOM_WHILE_MERGING * _most_held(mirror.base) - len(mirror.changes)
            if (changed := await source.unseen(connection, mirror.version, room)) is None:
                return False
            rows = await source.rows(connection, changed)
        if changed:
            version, behind = await self._ticked(source), mirror
            mirror = await asyncio.to_thread(
                lambda: behind.advanced(version, source.contents(changed, rows, behind.base.width))
            )
        await self._publish(mirror)
        return not _has_another_width(mirror)

    async def _build(self) -> None:
        """The processes that share a cache take turns, so all but the first find the files ready."""
        assert self._folder
        started = time.monotonic()
        try:
            async with self._lock, self._surviving_faults(), right_to_write(self._folder), self._holding_the_log():
                if not await self._resume(await asyncio.to_thread(read_base, self._folder)):
                    await self._copy(self._folder)
        finally:
            self._building = None
            if self._mirror is None:  # a build that fails late, as on a full disk, must not keep Postgres busy
                self._rests_until = time.monotonic() + max(_RETRY_SECONDS, 5 * (time.monotonic() - started))

    async def _resume(self, base: Base | None) -> bool:
        """Start from the files of an earlier run, or of another process, if they still fit."""
        if base is None or base.history != await self._history(base.version):
            return False
        return await self._advance(Mirror(self._space, base, base.version))

    async def _copy(self, folder: Path) -> None:
        log.info("mirroring", space=self.name)
        with closing(BaseWriter(folder)) as writer:
            async with self._link.transaction(is_snapshot=True) as connection:
                source = await self._describe(connection)
                width = await source.width(connection)
                async for rows in source.batches(connection, width):
                    await asyncio.to_thread(lambda rows=rows: writer.add(decode_rows(rows, width, source.is_half)))  # type: ignore[misc]
            version = await self._ticked(source)
            base = await asyncio.to_thread(writer.finish, width, version, await self._history(version))
        await self._publish(mirror := Mirror(self._space, base, base.version))
        await self._advance(mirror)

    def _is_due_for_merging(self) -> bool:
        mirror, may_start = self._mirror, not self._merging and time.monotonic() >= self._merges_from
        return may_start and mirror is not None and len(mirror.changes) > _most_held(mirror.base)

    async def _merge(self) -> None:
        """The mirror goes on serving, and following, meanwhile."""
        assert self._folder
        try:
            async with right_to_write(self._folder):
                stored = await asyncio.to_thread(read_base, self._folder)
                async with self._lock:
                    if (old := self.mirror) is None:
                        return
                    is_merged = stored is not None and stored.version.tick > old.base.version.tick
                    if is_merged and await self._resume(stored):  # by another process
                        return
                    history = await self._history(old.version)
                base = await asyncio.to_thread(merge_changes, old, history, self._folder)
            await asyncio.to_thread(lambda: base.rows)
            async with self._lock:
                if (current := self.mirror) and current.base is old.base:
                    await self._publish(current.rebased(base))
                    log.info("merged a mirror's changes", space=self.name, changes=len(old.changes))
        except (Unmirrorable, ValueError, OSError, psycopg.Error) as error:
            log.warning("cannot merge a mirror's changes", space=self.name, reason=str(error).strip())
            self._merges_from = time.monotonic() + 12 * _RETRY_SECONDS
        finally:
            self._merging = None

    async def _publish(self, mirror: Mirror) -> None:
        if mirror is not self._mirror:  # so that no client waits for these
            await asyncio.to_thread(lambda: (mirror.everything, mirror.odd, mirror.length_range))
        self._mirror, self.checked_at = mirror, time.monotonic()

    async def _describe(self, connection: AsyncConnection) -> Source:
        source = await Source.describe(connection, self._space)
        self.name, self._folder = source.name, self._cache / source.identity
        self.estimated_rows, self._indexed_width = source.estimated_rows or 0, source.dimensions
        source.check(connection.info.user)
        return source

    async def _history(self, version: Version) -> str:
        async with self._link.transaction(is_snapshot=True) as connection:
            return str(await fetch_value(connection, "SELECT weproxy.history($1, $2)", self._space, version.snapshot))

    async def _ticked(self, source: Source) -> Version:
        async with self._link.transaction() as connection:
            tick = await fetch_value(connection, "SELECT weproxy.tick($1)", self._space)
        if tick is None:
            raise Unmirrorable("the space has been dropped")
        return Version(source.snapshot, source.shape, tick)

    @asynccontextmanager
    async def _holding_the_log(self) -> AsyncIterator[None]:
        async with aclosing(Link(self._upstream)) as link, link.transaction() as connection:
            await connection.execute(f"SELECT weproxy.hold_changes({self._space})")
            yield

    @asynccontextmanager
    async def _surviving_faults(self) -> AsyncIterator[None]:
        """An outdated mirror is never wrong, as every statement checks it. So a fault only needs reporting."""
        try:
            yield
        except (Unmirrorable, ValueError, OSError, psycopg.Error) as error:
            fault = _for_clients(error)
            if fault != self.fault:
                log.warning("cannot update a mirror", space=self.name, reason=str(error).strip())
            self.fault = fault
        else:
            self.fault = ""


def _most_held(base: Base) -> int:
    return max(_FEWEST_MERGED, int(_SHARE_MERGED * len(base.keys)))


def _has_another_width(mirror: Mirror) -> bool:
    """As when a column with no declared width was empty at first. A new copy takes the commonest."""
    now, before = (len(some.odd[Oddity.IRREGULAR]) for some in (mirror, mirror.base))
    return now > 2 * before and now > mirror.everything.size


def _for_clients(error: Exception) -> str:
    """Clients read this in EXPLAIN, and the proxy's paths and addresses are none of their business."""
    if isinstance(error, Unmirrorable):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else None
    return f"the proxy cannot update the mirror of its space: {cause or 'its log says why'}"
