"""Keep one space's mirror up to date."""

import asyncio
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager, closing, suppress
from hashlib import sha256
from math import inf
from pathlib import Path

import psycopg
import structlog

from weproxy.errors import NotAccelerated
from weproxy.mirror.files import BaseWriter, merge_changes, read_base
from weproxy.mirror.folders import remove, write_lock
from weproxy.mirror.index_keeper import IndexKeeper, index_folder
from weproxy.mirror.inventory import IndexListing
from weproxy.mirror.mirror import Base, Mirror, Version
from weproxy.mirror.source import SpaceSource, Unmirrorable
from weproxy.mirror.user_indexes import UserIndexes
from weproxy.postgres.pool import Database, Purpose, Transaction
from weproxy.postgres.vectors import MOST_DIMENSIONS, Anomaly, decode_rows

_RETRY_SECONDS = 5.0
_PASS_SECONDS = 5.0  # after which a new plan gets a new one, as a failover or the log's upkeep may have taken it
_SECRET_SECONDS = 600.0  # after which passes have another secret, so that one which has leaked does not last
_FEWEST_OF_A_WIDTH, _WIDTHS_SAMPLED, _MOST_WIDTHS = 500, 200, 4
_KEPT_SECONDS = 600  # after the last use of a kept set, for which changes to other columns are followed too
_FEWEST_MERGED, _SHARE_MERGED = 20_000, 1 / 32  # changes held beside a base, before they go into a new one
_ROOM_WHILE_MERGING = 4  # times as many; past that, the space is copied again

log = structlog.get_logger(__name__)


class SpaceFollower:
    def __init__(self, space: int, database: Database, cache: Path, width: int | None = None) -> None:
        """Without a `width`, the mirror has the commonest."""
        self.name, self.width = "", width
        self.fault = ""  # why the last attempt failed
        self.estimated_rows = 0
        self.checked_at = 0.0  # when the mirror was last known to be current
        self.indexes, self.user_indexes = IndexKeeper(database), UserIndexes(space, database)
        self.kept_sets_used_at = -inf
        self.space, self._database, self._cache = space, database, cache
        self._identity = secrets.token_hex(8)
        self._secret, self._secret_expires = "", 0.0
        self._revision = 0
        self._pass: Mapping[str, str] = {}
        self._pass_expires = 0.0
        self._widths: tuple[int, Collection[int]] = 0, ()  # with the irregular rows that there were then
        self._mirror: Mirror | None = None
        self._folder: Path | None = None
        self._indexed_width = 0
        self._lock = asyncio.Lock()
        self._following: asyncio.Task[None] | None = None
        self._building: asyncio.Task[None] | None = None
        self._merging: asyncio.Task[None] | None = None
        self._retries_at = self._backs_off_until = self._merges_from = 0.0

    @property
    def mirror(self) -> Mirror | None:
        if self._mirror and not self._mirror.base.is_intact():
            log.warning("a mirror's files were changed while in use", space=self.name)
            self._mirror = None
        return self._mirror

    @property
    def condition(self) -> object:
        """What a cached plan depends on. It stays the same while the mirror only follows changes."""
        facts = self._mirror and (self._mirror.base.version, self.indexes.facts(self._mirror.base))
        return self.fault, facts, self.user_indexes.revision

    @property
    def follows_all_columns(self) -> bool:
        return time.monotonic() < self.kept_sets_used_at + _KEPT_SECONDS

    def start_catching_up(self) -> None:
        if not self._following and not self._lock.locked():
            self._following = asyncio.create_task(self._follow(self._revision))

    def follow(self, revision: int) -> None:
        """Start on an update if the poll has seen a change, or the last one failed."""
        is_sound = self.mirror is not None and not self.fault
        if self._following or self._building:
            return
        if revision == self._revision and is_sound:
            self.checked_at = time.monotonic()
        elif revision != self._revision or time.monotonic() >= self._retries_at:
            self._following = asyncio.create_task(self._follow(revision))

    async def catch_up(self) -> None:
        """Apply all that was committed before this call, or start a build if the log does not allow that."""
        if self._building:
            return
        async with self._lock:
            if self._building or time.monotonic() < self._backs_off_until:
                return
            async with self._surviving_faults():
                if not await self._advance(self.mirror):
                    self._mirror = None
                    self._building = asyncio.create_task(self._build())
                elif self._is_due_for_merging():
                    self._merging = asyncio.create_task(self._merge())

    async def other_widths(self) -> Collection[int]:
        """Those that many of the rows have which do not fit the mirror. Postgres is asked about a sample."""
        irregular = mirror.unscored[Anomaly.IRREGULAR] if (mirror := self.mirror) else frozenset()
        if len(irregular) >= _FEWEST_OF_A_WIDTH and abs(len(irregular) - self._widths[0]) >= _FEWEST_OF_A_WIDTH:
            sample = random.sample([*irregular], _WIDTHS_SAMPLED)
            with suppress(psycopg.Error, Unmirrorable):
                async with self._database.transaction(Purpose.READ) as transaction:
                    rows = await (await self._describe(transaction)).rows(transaction, sample)
                counts = Counter(int.from_bytes(sent[:2]) for _, sent in rows if sent).most_common(_MOST_WIDTHS)
                self._widths = len(irregular), [width for width, _ in counts if width <= MOST_DIMENSIONS]
        return self._widths[1]

    async def issue_pass(self) -> Mapping[str, str]:
        """With this in its hint, a statement learns which rows have changed though its role may not read the log."""
        if time.monotonic() > self._pass_expires:
            if time.monotonic() > self._secret_expires:
                self._secret, self._secret_expires = secrets.token_hex(), time.monotonic() + _SECRET_SECONDS
            digest = sha256((secret := self._secret).encode()).hexdigest()
            try:
                async with self._database.transaction(Purpose.UPKEEP) as transaction:
                    token = await transaction.value("SELECT weproxy.record_version($1, $2)::text", self.space, digest)
            except psycopg.Error as error:
                raise NotAccelerated(_for_clients(error)) from error
            self._pass, self._pass_expires = {"secret": secret, "token": token}, time.monotonic() + _PASS_SECONDS
        return self._pass

    def keep_indexes(self, listed: IndexListing) -> None:
        mirror = self.mirror
        fits = mirror is None or mirror.base.width == self._indexed_width
        self.indexes.keep(listed if fits else {}, self.name, mirror, self._folder)

    async def built(self) -> None:
        if self._following:
            await asyncio.wait([self._following])
        if self._building:
            await asyncio.wait([self._building])

    async def close(self, *, is_dropped: bool = False) -> None:
        for task in (self._following, self._building, self._merging):
            if task and task.cancel():
                await asyncio.wait([task])
        await self.indexes.close()
        await self.user_indexes.close()
        if is_dropped and self._folder:
            for folder in (self._folder, index_folder(self._folder)):
                await asyncio.to_thread(remove, folder)

    async def _follow(self, revision: int) -> None:
        try:
            await self.catch_up()
            self._revision = revision
        finally:
            self._following = None

    async def _advance(self, mirror: Mirror | None, *, is_for_files: bool = False) -> bool:
        """False if the log cannot bring this mirror up to date. Files need a version that is kept for long."""
        async with self._database.transaction(Purpose.READ) as transaction:
            source = await self._describe(transaction)
            if mirror is None:
                return False
            room = _ROOM_WHILE_MERGING * _most_held(mirror.base) - len(mirror.changes)
            if (changed := await source.differences(transaction, mirror, room)) is None:
                return False
            rows, token = await source.rows(transaction, changed), None
            touched = await source.touched(transaction, mirror) if (follows_all := self.follows_all_columns) else None
            if changed or is_for_files or (follows_all and touched != []):
                token = await source.record_version(transaction, None if is_for_files else self._identity)
        if token:
            behind = mirror
            mirror = await asyncio.to_thread(
                lambda: behind.advanced(token, source.contents(changed, rows, behind.base.width), touched)
            )
        await self._publish(mirror)
        return bool(self.width) or not _has_another_width(mirror)

    async def _build(self) -> None:
        """The processes that share a cache take turns, so all but the first find the files ready."""
        assert self._folder
        started = time.monotonic()
        try:
            async with self._lock, self._surviving_faults(), write_lock(self._folder):
                stored = await asyncio.to_thread(read_base, self._folder)
                if not await self._resume(stored) and not await self._copy(self._folder):
                    await self._copy(self._folder)  # the first may have waited for a change to the whole table
        finally:
            self._building = None
            if self._mirror is None:  # a build that fails late, as on a full disk, must not keep Postgres busy
                self._backs_off_until = time.monotonic() + max(_RETRY_SECONDS, 5 * (time.monotonic() - started))

    async def _resume(self, base: Base | None) -> bool:
        """Start from the files of an earlier run, or of another process, if they still fit."""
        return base is not None and await self._advance(Mirror.of(self.space, base))

    async def _copy(self, folder: Path) -> bool:
        """False if the copy is outdated already."""
        log.info("mirroring", space=self.name)
        async with self._database.transaction(Purpose.UPKEEP) as transaction:  # so that writers list their keys again
            query = "SELECT weproxy.tidy($1), weproxy.record_version($1, $2)"
            await transaction.fetch(query, self.space, self._identity)
        with closing(BaseWriter(folder)) as writer:
            async with self._database.transaction(Purpose.COPY) as transaction:
                source = await self._describe(transaction)
                width = self.width or await source.width(transaction)
                async for rows in source.batches(transaction, width):
                    await asyncio.to_thread(lambda rows=rows: writer.add(decode_rows(rows, width, source.is_half)))  # type: ignore[misc]
                version = Version(await source.record_version(transaction, None), source.signature)
            base = await asyncio.to_thread(writer.finish, width, version)
        await self._publish(mirror := Mirror.of(self.space, base))
        return await self._advance(mirror)

    def _is_due_for_merging(self) -> bool:
        mirror, may_start = self._mirror, not self._merging and time.monotonic() >= self._merges_from
        return may_start and mirror is not None and len(mirror.changes) > _most_held(mirror.base)

    async def _merge(self) -> None:
        """The mirror goes on serving, and following, meanwhile."""
        assert self._folder
        try:
            async with write_lock(self._folder):
                stored = await asyncio.to_thread(read_base, self._folder)
                async with self._lock:
                    if (old := self.mirror) is None:
                        return
                    if stored and stored.version != old.base.version and await self._resume(stored):
                        return  # another process has merged
                    if not await self._advance(old, is_for_files=True) or (old := self.mirror) is None:
                        return
                base = await asyncio.to_thread(merge_changes, old, self._folder)
            await asyncio.to_thread(lambda: base.rows)
            async with self._lock:
                if (current := self.mirror) and current.base is old.base:
                    await self._publish(current.rebased(base, old))
                    log.info("merged a mirror's changes", space=self.name, changes=len(old.changes))
        except (Unmirrorable, ValueError, OSError, psycopg.Error) as error:
            log.warning("cannot merge a mirror's changes", space=self.name, reason=str(error).strip())
            self._merges_from = time.monotonic() + 12 * _RETRY_SECONDS
        finally:
            self._merging = None

    async def _publish(self, mirror: Mirror) -> None:
        if mirror is not self._mirror:  # fill its cached properties, so that no client waits for them
            await asyncio.to_thread(lambda: (mirror.everything, mirror.unscored, mirror.length_range, mirror.history))
        self._mirror, self.checked_at = mirror, time.monotonic()

    async def _describe(self, transaction: Transaction) -> SpaceSource:
        source = await SpaceSource.describe(transaction, self.space)
        self.name, self._folder = (
            source.name,
            self._cache / (source.identity + (f"-{self.width}" if self.width else "")),
        )
        self.estimated_rows, self._indexed_width = source.estimated_rows or 0, source.dimensions
        source.check()
        return source

    @asynccontextmanager
    async def _surviving_faults(self) -> AsyncIterator[None]:
        """An outdated mirror is never wrong, as every statement checks it. So a fault only needs reporting."""
        try:
            yield
        except (Unmirrorable, ValueError, OSError, psycopg.Error) as error:
            fault = _for_clients(error)
            if fault != self.fault:
                log.warning("cannot update a mirror", space=self.name, reason=str(error).strip())
            self.fault, self._retries_at = fault, time.monotonic() + _RETRY_SECONDS * isinstance(error, Unmirrorable)
        else:
            self.fault = ""


def _most_held(base: Base) -> int:
    return max(_FEWEST_MERGED, int(_SHARE_MERGED * len(base.keys)))


def _has_another_width(mirror: Mirror) -> bool:
    """Whether most rows now have another width than the mirror. A new copy takes the commonest width.

    That happens when a column with no declared width was empty at first.
    """
    now, before = (len(some.unscored[Anomaly.IRREGULAR]) for some in (mirror, mirror.base))
    return now > 2 * before and now > mirror.everything.size


def _for_clients(error: Exception) -> str:
    """Clients read this in EXPLAIN, and the proxy's paths and addresses are none of their business."""
    if isinstance(error, Unmirrorable):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else None
    return f"the proxy cannot update the mirror of its space: {cause or 'its log says why'}"
