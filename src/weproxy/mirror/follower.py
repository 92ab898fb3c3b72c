"""Keep one space's mirror up to date.

A few changed rows go into the mirror's tail, which each worker has for itself. Many go into a new segment on disk. The
processes that share a cache take turns at that, and each takes up the bases that the others have written.
"""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import asynccontextmanager, suppress
from math import inf
from pathlib import Path

import psycopg
import structlog

from weproxy import machine
from weproxy.mirror.base import Base, BaseFolder
from weproxy.mirror.history import History
from weproxy.mirror.index_keeper import IndexKeeper
from weproxy.mirror.inventory import IndexListing
from weproxy.mirror.merging import due_for_merging, merge
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.passes import Passes
from weproxy.mirror.renewing import copy_space, follow_log
from weproxy.mirror.source import SpaceSource, Unmirrorable, for_clients
from weproxy.mirror.user_indexes import UserIndexes
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.postgres.pool import Database, Purpose, Transaction
from weproxy.postgres.vectors import MOST_DIMENSIONS, Anomaly

_RETRY_SECONDS = 5.0
_FEWEST_OF_A_WIDTH, _WIDTHS_SAMPLED, _MOST_WIDTHS = 500, 200, 4
_KEPT_SECONDS = 600  # after the last use of a kept set, for which changes to other columns are followed too
_CHURN_SECONDS = 10  # for which no set is kept, after more rows have changed at once than a statement can add
_SCORINGS_WORTH_AN_UPDATE = 1500  # they take Postgres about as long
_TAIL_ROWS, _TAIL_BYTES = 2048, 4 << 20  # past either, the tail goes into a segment
_ROOM_IN_TAIL = 4  # times as much. Past that, searches are left to Postgres until the segment is written.
_MOST_RENEWALS = 3  # in a row, if each is outdated when it ends
_FAULTS = Unmirrorable, ValueError, OSError, psycopg.Error

log = structlog.get_logger(__name__)


class SpaceFollower:
    def __init__(self, space: int, database: Database, cache: Path, width: int | None = None) -> None:
        """Without a `width`, the mirror has the commonest."""
        self.name, self.width = "", width
        self.fault = ""  # why the last attempt failed
        self.estimated_shape = 0, 0  # rows, and their width
        self.copied_rows: int | None = None  # while this process copies the table
        self.checked_at = 0.0  # when the mirror was last known to be current
        self.indexes, self.user_indexes = IndexKeeper(database, lambda: self._mirror), UserIndexes(space, database)
        self.passes = Passes(space, database)
        self.kept_sets_used_at = self._churned_at = -inf
        self.space, self._database, self._cache = space, database, cache
        self._identity = secrets.token_hex(8)
        self._revision = self._scored_meanwhile = 0
        self._widths: tuple[int, Collection[int]] = 0, ()  # with the irregular rows that there were then
        self._mirror: Mirror | None = None
        self._is_behind = False  # too far for any statement to use it
        self._folder: BaseFolder | None = None
        self._listed: IndexListing = {}
        self._lock = asyncio.Lock()
        self._tasks: dict[object, asyncio.Task[None]] = {}  # by their method
        self._retries_at = self._backs_off_until = self._writes_from = 0.0

    @property
    def mirror(self) -> Mirror | None:
        if self._mirror and not self._mirror.base.is_intact():
            log.warning("a mirror's files were changed while in use", space=self.name)
            self._mirror = None
        return None if self._is_behind else self._mirror

    @property
    def condition(self) -> object:
        """What a cached plan depends on. It stays the same while the mirror only follows changes."""
        mirror = None if self._is_behind else self._mirror
        table = mirror and (mirror.base.lineage, mirror.base.signature, mirror.everything.size.bit_length())
        return self.fault, table, self.indexes.facts, self.user_indexes.revision, self.can_keep_sets

    @property
    def can_keep_sets(self) -> bool:
        return time.monotonic() > self._churned_at + _CHURN_SECONDS

    @property
    def follows_all_columns(self) -> bool:
        return time.monotonic() < self.kept_sets_used_at + _KEPT_SECONDS

    @property
    def is_worth_awaiting(self) -> bool:
        """On a busy machine, searches that score changed rows leave an update little time, and so prolong it."""
        return self._scored_meanwhile > _SCORINGS_WORTH_AN_UPDATE and self._follow in self._tasks

    def start_catching_up(self, scored: int = 0) -> None:
        """A statement has `scored` so many rows that the mirror lacks."""
        self._scored_meanwhile += scored
        if not self._lock.locked():
            self._start(self._follow, self._revision)

    def follow(self, revision: int) -> None:
        """Start on an update if the poll has seen a change, or the last one failed."""
        is_sound = self.mirror is not None and not self.fault
        if self._follow in self._tasks or self._build in self._tasks:
            return
        if revision == self._revision and is_sound:
            self.checked_at = time.monotonic()
            self._start_upkeep()
        elif revision != self._revision or time.monotonic() >= self._retries_at:
            self._start(self._follow, revision)

    async def catch_up(self) -> None:
        """Apply all that was committed before this call, or start a build if that is too much for the tail."""
        if self._build in self._tasks or time.monotonic() < self._backs_off_until:
            return
        async with self._surviving_faults():
            if await self._advance():
                self._start_upkeep()
            else:
                self._is_behind = True
                self._start(self._build)

    async def other_widths(self) -> Collection[int]:
        """Those that many of the rows have which do not fit the mirror. Postgres is asked about a sample."""
        irregular = mirror.unscored[Anomaly.IRREGULAR].size if (mirror := self.mirror) else 0
        if mirror and min(irregular, abs(irregular - self._widths[0])) >= _FEWEST_OF_A_WIDTH:
            with suppress(psycopg.Error, Unmirrorable):
                async with self._database.transaction(Purpose.READ) as transaction:
                    source = await self._describe(transaction)
                    rows = await source.rows(transaction, mirror.sample_of(Anomaly.IRREGULAR, _WIDTHS_SAMPLED))
                counts = Counter(int.from_bytes(sent[:2]) for _, sent, _ in rows if sent).most_common(_MOST_WIDTHS)
                self._widths = irregular, [width for width, _ in counts if width <= MOST_DIMENSIONS]
        return self._widths[1]

    def keep_indexes(self, listed: IndexListing) -> None:
        self._listed, fits = listed, self._mirror is None or self._mirror.base.width == self.estimated_shape[1]
        if self._folder:
            self.indexes.keep(listed if fits else {}, self.name, self._folder.path)

    async def current(self) -> None:
        await self.catch_up()
        await self.built()

    async def built(self) -> None:
        for method in (self._follow, self._build):
            if task := self._tasks.get(method):
                await asyncio.wait([task])

    async def close(self, *, is_dropped: bool = False) -> None:
        while self._tasks:
            (task := self._tasks.popitem()[1]).cancel()
            await asyncio.wait([task])
        await self.indexes.close()
        await self.user_indexes.close()
        if is_dropped and self._folder:
            await asyncio.to_thread(self._folder.remove)

    def _start(self, method: Callable[..., Coroutine[None, None, None]], *arguments: object) -> None:
        """Unless it is running."""
        if method not in self._tasks:
            self._tasks[method] = asyncio.create_task(method(*arguments))
            self._tasks[method].add_done_callback(lambda _: self._tasks.pop(method, None))

    def _start_upkeep(self) -> None:
        if self._mirror and self._folder and time.monotonic() >= self._writes_from:
            if self._must_save_tail() or self._folder.has_changed:
                self._start(self._save)
            elif due_for_merging(self._mirror.base.segments) and self._save not in self._tasks:
                self._start(self._merge)

    def _must_save_tail(self) -> bool:
        """If it is full, or keeps most rows from an index, which covers only the base."""
        if not (mirror := self._mirror):
            return False
        index_lacks_most = bool(self._listed) and mirror.everything.size > 2 * mirror.base.size
        return index_lacks_most or mirror.changes >= _tail_rows(mirror.base)

    async def _follow(self, revision: int) -> None:
        await self.catch_up()
        self._revision, self._scored_meanwhile = revision, 0

    async def _build(self) -> None:
        started, lineage = time.monotonic(), self._mirror and self._mirror.base.lineage
        async with self._surviving_faults():
            for _ in range(_MOST_RENEWALS):
                if await self._adopt(base := await self._renewed()):
                    return self._start_upkeep()
                self._start(self._merge)  # a long load must not leave a segment for each renewal
            if base.lineage == lineage:
                return None
        # A copy that fails late, as on a full disk, or that is always outdated, must not keep Postgres busy.
        self._backs_off_until = time.monotonic() + max(_RETRY_SECONDS, 5 * (time.monotonic() - started))
        return None

    async def _save(self) -> None:
        """Write the tail to disk, or take up another process's base. The mirror goes on serving, and following."""
        assert self._folder
        async with self._pausing_on_faults("cannot save a mirror's changes"):
            if base := await (self._renewed() if self._must_save_tail() else asyncio.to_thread(self._folder.read)):
                await self._adopt(base)

    async def _merge(self) -> None:
        assert self._folder
        async with self._pausing_on_faults("cannot merge a mirror's segments"):
            if rows := await merge(self._folder, self.indexes.prepare):
                log.info("merged a mirror's segments", space=self.name, rows=rows)
            if base := await asyncio.to_thread(self._folder.read):
                await self._adopt(base)

    async def _renewed(self) -> Base:
        """The folder's base, after bringing that up to date unless another process just has."""
        assert self._folder
        async with self._folder.lock():
            stored, mirror = await asyncio.to_thread(self._folder.read), self._mirror
            if stored and not (mirror and mirror.base.token == stored.token) and await self._adopt(stored):
                await asyncio.to_thread(self._folder.sweep, stored.segments)
                if self._mirror and not self._must_save_tail():
                    return stored
            is_usable = stored and not (self._mirror and self._has_another_width(self._mirror))
            if (
                stored
                and is_usable
                and (base := await follow_log(self._database, self.space, self._folder, stored, self._mirror))
            ):
                return base
            self._mirror = None if self._is_behind else self._mirror  # its files would keep their room on the disk
            del stored, mirror
            return await self._copy(self._folder)

    async def _copy(self, folder: BaseFolder) -> Base:
        def report(rows: int) -> None:
            self.copied_rows = rows

        try:
            return await copy_space(self._database, self.space, folder, self._identity, self.width, report)
        finally:
            self.copied_rows = None

    async def _adopt(self, base: Base) -> bool:
        if self._mirror and self._mirror.base.is_same(base):
            return not self._is_behind
        for segment in base.segments if not self._is_behind else ():
            await self.indexes.prepare(segment, ())
        if is_adopted := await self._advance(base):
            self.keep_indexes(self._listed)
            machine.release_memory()
        return is_adopted

    async def _advance(self, base: Base | None = None) -> bool:
        """Put the latest changes into the tail, perhaps of another base. False if the log does not allow that."""
        async with self._lock:
            async with self._database.transaction(Purpose.READ) as transaction:
                source, old = await self._describe(transaction), self._mirror
                start = base or (old.base if old else None)
                if start is None or start.signature != source.signature:
                    return False
                room = _ROOM_IN_TAIL * _tail_rows(start) - (len(old.pending) if old and not base else 0)
                history = old.history if old and old.base.signature == source.signature else None
                changed = keys = await source.differences(transaction, history, room) if history else None
                if base:
                    keys = await source.differences(transaction, first := History.starting_at(base.token), room)
                    if changed is None:
                        history, changed = first, keys
                if history is None or changed is None or keys is None:
                    return False
                rows, follows_all = await source.rows(transaction, keys), self.follows_all_columns
                touched = await source.touched(transaction, history) if follows_all else None
                if follows_all and len(touched or ()) > MOST_CHANGED_ROWS:
                    self._churned_at, touched = time.monotonic(), None
                if changed or (follows_all and touched != []):
                    history = history.advanced(
                        await source.record_version(transaction, self._identity), changed, touched
                    )
            if base and old and base.segments[0].name != old.base.segments[0].name:
                history = history.without_touched()  # kept sets would keep the old files from being freed

            def advanced() -> Mirror:
                behind = old if old and not base else Mirror.of(self.space, start, history)
                mirror = behind.advanced(history, keys, source.contents(rows, start.width))
                _ = mirror.everything.size, mirror.unscored, mirror.length_range, mirror.recent_versions
                return mirror  # with its cached properties filled, so that no client waits for them

            mirror = old if old and not base and history is old.history else await asyncio.to_thread(advanced)
            self._mirror, self._is_behind, self.checked_at = mirror, False, time.monotonic()
            return not self._has_another_width(mirror)

    def _has_another_width(self, mirror: Mirror) -> bool:
        """Whether most rows now have another width than the mirror. A new copy takes the commonest width.

        That happens when a column with no declared width was empty at first.
        """
        irregular = mirror.unscored[Anomaly.IRREGULAR].size
        return not self.width and irregular > max(2 * mirror.base.irregular, mirror.everything.size)

    async def _describe(self, transaction: Transaction) -> SpaceSource:
        source = await SpaceSource.describe(transaction, self.space)
        path = self._cache / (source.identity + (f"-{self.width}" if self.width else ""))
        if not self._folder or self._folder.path != path:
            self._folder = BaseFolder(path)
        self.name, self.estimated_shape = source.name, (source.estimated_rows or 0, source.dimensions)
        source.check()
        return source

    @asynccontextmanager
    async def _surviving_faults(self) -> AsyncIterator[None]:
        """An outdated mirror is never wrong, as every statement checks it. So a fault only needs reporting."""
        try:
            yield
        except _FAULTS as error:
            fault = for_clients(error)
            if fault != self.fault:
                log.warning("cannot update a mirror", space=self.name, reason=str(error).strip())
            self.fault, self._retries_at = fault, time.monotonic() + _RETRY_SECONDS * isinstance(error, Unmirrorable)
        else:
            self.fault = ""

    @asynccontextmanager
    async def _pausing_on_faults(self, event: str) -> AsyncIterator[None]:
        try:
            yield
        except _FAULTS as error:
            log.warning(event, space=self.name, reason=str(error).strip())
            self._writes_from = time.monotonic() + _RETRY_SECONDS * (12 if isinstance(error, OSError) else 1)


def _tail_rows(base: Base) -> int:
    return min(_TAIL_ROWS, _TAIL_BYTES // (4 * base.width))
