"""Keep a mirror of every space up to date."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import TypeAlias

import asyncpg

from weproxy.kernels.jit import Floats
from weproxy.store.mirror import Mirror, Version, decode_vectors
from weproxy.store.mirror_files import BaseWriter, read_base, remove_base
from weproxy.store.upstream import Upstream

Link: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

_POLL_SECONDS = 1.0
_RETRY_SECONDS = 5.0
_MOST_CHANGES = 30_000  # held beside a base; past that, the base is built again
_BATCH_BYTES = 2 << 20
_FAULTS = (OSError, asyncpg.PostgresError, asyncpg.InterfaceError, asyncpg.InternalClientError)

_DESCRIBE_SPACE = """
    SELECT s.name, s.identity::text, s.dimensions, s.tick, weproxy.shape(s) AS shape,
           pg_current_snapshot()::text AS snapshot,
           EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id) AS is_readable,
           (SELECT reltuples::bigint FROM pg_class WHERE oid = s.relation) AS estimated_rows,
           format('SELECT %I::text, %s.vector_send(%I) FROM %s WHERE weproxy.has_direction(%3$I)',
                  key_column, extnamespace::regnamespace, vector_column, relation) AS query,
           quote_ident(key_column) AS key_column
    FROM weproxy.spaces s, pg_extension WHERE s.id = $1 AND extname = 'vector'
"""

log = logging.getLogger(__name__)


class Unmirrorable(Exception):
    """The message says why."""


class SpaceFollower:
    """One space's mirror, on a connection of its own so that a long build holds up no other space."""

    def __init__(self, space: int, upstream: Upstream, cache: Path) -> None:
        self.mirror: Mirror | None = None
        self.fault = ""  # why the last attempt failed
        self.estimated_rows = 0
        self._space, self._upstream, self._cache = space, upstream, cache
        self._folder: Path | None = None
        self._link: Link | None = None
        self._lock = asyncio.Lock()
        self._building: asyncio.Task[None] | None = None
        self._failed_at = -_RETRY_SECONDS

    async def catch_up(self) -> None:
        """Apply all that was committed before this call, or start a build if the log does not allow that."""
        if self._building:
            return
        async with self._lock:
            if self._building or self._is_resting():
                return
            async with self._surviving_faults():
                if not await self._advance():
                    self.mirror = None
                    self._building = asyncio.create_task(self._build())

    async def built(self) -> None:
        if self._building:
            await asyncio.shield(self._building)

    async def close(self, *, is_dropped: bool = False) -> None:
        if building := self._building:
            building.cancel()
            await asyncio.wait([building])
        if self._link:
            self._link.terminate()
        if is_dropped and self._folder:
            await asyncio.to_thread(remove_base, self._folder)

    def _is_resting(self) -> bool:
        """After a failed build, which may have been long, do not start the next at once."""
        return asyncio.get_running_loop().time() < self._failed_at + _RETRY_SECONDS

    async def _advance(self) -> bool:
        """False if there is no mirror that the log can bring up to date."""
        link = await self._connected()
        async with link.transaction(isolation="repeatable_read", readonly=True):
            space = await self._describe(link)
            mirror = self.mirror
            if mirror is None or mirror.version.tick > space["tick"]:  # the database went back in time
                return False
            changed = await self._unseen(link, mirror.version, _MOST_CHANGES - len(mirror.changes))
            if not changed:
                return changed is not None
            rows = await link.fetch(f"{space['query']} AND {space['key_column']} = ANY ($1)", changed)
        vectors: dict[str, Floats | None] = dict.fromkeys(changed)
        vectors |= zip((row[0] for row in rows), _vectors(rows, mirror.base.width), strict=True)
        await self._publish(mirror.advanced(await self._ticked(link, space), vectors))
        return True

    async def _build(self) -> None:
        try:
            async with self._lock, self._surviving_faults():
                if not await self._resume():
                    await self._copy()
        finally:
            self._building = None
            if self.mirror is None:
                self._failed_at = asyncio.get_running_loop().time()

    async def _resume(self) -> bool:
        """Start from the files of an earlier run, or of another proxy, if they still fit."""
        assert self._folder
        base = await asyncio.to_thread(read_base, self._folder)
        if base and base.history == await self._history(await self._connected(), base.version.snapshot):
            await self._publish(Mirror(self._space, base, base.version))
        if not (is_usable := await self._advance()):
            self.mirror = None
        return is_usable

    async def _copy(self) -> None:
        link = await self._connected()
        async with link.transaction(isolation="repeatable_read", readonly=True):
            space = await self._describe(link)
        assert self._folder
        log.info('mirroring space "%s"', space["name"])
        with closing(BaseWriter(self._folder, space["dimensions"])) as writer:
            async with link.transaction(isolation="repeatable_read", readonly=True):
                space = await self._describe(link)
                history = await self._history(link, space["snapshot"])
                cursor = await link.cursor(space["query"])
                while rows := await cursor.fetch(_BATCH_BYTES // (4 * space["dimensions"] + 200)):
                    await asyncio.to_thread(writer.add, [row[0] for row in rows], _vectors(rows, space["dimensions"]))
            base = await asyncio.to_thread(writer.finish, await self._ticked(link, space), history)
        await self._publish(Mirror(self._space, base, base.version))

    async def _publish(self, mirror: Mirror) -> None:
        await asyncio.to_thread(lambda: (mirror.base.rows, mirror.everything))  # so that no client waits for these
        self.mirror = mirror

    async def _describe(self, link: Link) -> asyncpg.Record:
        space = await link.fetchrow(_DESCRIBE_SPACE, self._space)
        if space is None:
            raise Unmirrorable("the space has been dropped")
        if not space["is_readable"]:
            raise Unmirrorable(
                f"""the proxy's role "{self._upstream.user}" may not read all of space "{space["name"]}\""""
            )
        if space["shape"] is None:
            raise Unmirrorable(f'changes to space "{space["name"]}" are not tracked, as its triggers are off')
        self.estimated_rows, self._folder = space["estimated_rows"], self._cache / space["identity"]
        return space

    async def _unseen(self, link: Link, version: Version, most: int) -> list[str] | None:
        query = "SELECT weproxy.unseen($1, $2::text::pg_snapshot, $3, $4, $5)"
        changed: list[str] | None = await link.fetchval(
            query, self._space, version.snapshot, version.tick, version.shape, most
        )
        return changed

    async def _history(self, link: Link, snapshot: str) -> str:
        return str(await link.fetchval("SELECT weproxy.history($1, $2::text::pg_snapshot)", self._space, snapshot))

    async def _ticked(self, link: Link, space: asyncpg.Record) -> Version:
        tick = await link.fetchval("SELECT weproxy.tick($1)", self._space)
        if tick is None:
            raise Unmirrorable("the space has been dropped")
        return Version(space["snapshot"], space["shape"], tick)

    async def _connected(self) -> Link:
        if self._link is None or self._link.is_closed():
            self._link = await self._upstream.connect()
        return self._link

    @asynccontextmanager
    async def _surviving_faults(self) -> AsyncIterator[None]:
        """An outdated mirror is never wrong, as every statement checks it. So a fault only needs reporting."""
        try:
            yield
        except (Unmirrorable, ValueError, *_FAULTS) as fault:
            if str(fault) != self.fault:
                log.warning("cannot update a mirror: %s", fault)
            self.fault = str(fault)
        else:
            self.fault = ""


class Mirrors:
    """The followers of all spaces."""

    def __init__(self, upstream: Upstream, cache: Path) -> None:
        self.is_installed = False  # whether the database has the schema
        self._upstream, self._cache = upstream, cache
        self._followers: dict[int, SpaceFollower] = {}
        self._link: Link | None = None
        self._lock = asyncio.Lock()

    def follower(self, space: int) -> SpaceFollower:
        if space not in self._followers:
            self._followers[space] = SpaceFollower(space, self._upstream, self._cache)
        return self._followers[space]

    async def discover(self) -> None:
        """Learn which spaces there are."""
        async with self._lock:
            with suppress(*_FAULTS):  # the followers report the same fault
                if self._link is None or self._link.is_closed():
                    self._link = await self._upstream.connect()
                    await self._link.add_listener("weproxy_uninstalled", self._doubt_installation)
                self.is_installed = await self._link.fetchval("SELECT to_regclass('weproxy.spaces') IS NOT NULL")
                rows = await self._link.fetch("SELECT id FROM weproxy.spaces") if self.is_installed else []
                spaces = {row["id"] for row in rows}
                for space in self._followers.keys() - spaces:
                    await self._followers.pop(space).close(is_dropped=True)
                for space in spaces:
                    self.follower(space)

    def _doubt_installation(self, *_: object) -> None:
        self.is_installed = False  # the next statement that needs the schema checks again

    async def update(self) -> None:
        await self.discover()
        for follower in list(self._followers.values()):
            await follower.catch_up()

    async def built(self) -> None:
        for follower in list(self._followers.values()):
            await follower.built()

    async def follow(self) -> None:
        """Poll until cancelled. Statements ask for an update themselves; this only spares them the wait."""
        try:
            while True:
                await self.update()
                await asyncio.sleep(_POLL_SECONDS)
        finally:
            for follower in self._followers.values():
                await follower.close()
            if self._link:
                self._link.terminate()


def _vectors(rows: list[asyncpg.Record], width: int) -> Floats:
    return decode_vectors(b"".join(row[1] for row in rows), width)
