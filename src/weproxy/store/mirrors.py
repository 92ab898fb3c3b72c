"""Find the database's spaces, and follow each."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import starmap
from pathlib import Path

import psycopg
import structlog

from weproxy.planner.facts import IndexName
from weproxy.rewrite.catalog import AttachedColumn
from weproxy.store.follower import SpaceFollower
from weproxy.store.index_keeper import Listing
from weproxy.store.upstream import AsyncConnection, Link, Upstream, fetch_value

_POLL_SECONDS = 1.0
_SPACES = """
    SELECT id, (SELECT json_object_agg(identity, ARRAY[name, kind] ORDER BY name) FROM weproxy.indexes WHERE space = id)
    FROM weproxy.spaces
"""
_ATTACHED = """
    SELECT s.id, s.name, c.relname, key_column, key_type, vector_column, vector_type = 'halfvec',
           extnamespace::regnamespace::text,
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'vector'),
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'halfvec')
    FROM weproxy.spaces s JOIN pg_class c ON c.oid = relation, weproxy.layout(s), pg_extension
    WHERE is_attached AND extname = 'vector' AND key_type IS NOT NULL AND vector_type IS NOT NULL
"""

log = structlog.get_logger(__name__)


class Mirrors:
    def __init__(self, upstream: Upstream, cache: Path) -> None:
        self.upstream = upstream
        self.is_connected: bool | None = None
        self.attached: Mapping[str, Sequence[AttachedColumn]] = {}  # by the bare name of their table
        self._is_installed: bool | None = None
        self._cache = cache
        self._followers: dict[int, SpaceFollower] = {}
        self._listings: dict[int, Listing] = {}
        self._link = Link(lambda: self.upstream)
        self._listening: AsyncConnection | None = None
        self._lock = asyncio.Lock()

    @property
    def followers(self) -> Collection[SpaceFollower]:
        return tuple(self._followers.values())

    def follower(self, space: int) -> SpaceFollower:
        if space not in self._followers:
            self._followers[space] = SpaceFollower(space, lambda: self.upstream, self._cache)
        return self._followers[space]

    async def is_installed(self) -> bool:
        """Whether the database has the schema. It is taken to if the proxy could never look, as clients may."""
        if not self._is_installed and self.is_connected is not False:
            await self._discover()
        return self._is_installed is not False

    async def update(self) -> None:
        await self._discover()
        if self.is_connected:
            await asyncio.gather(*(follower.catch_up() for follower in self.followers))
            self._keep_indexes()

    async def list_indexes(self) -> None:
        """Learn of the indexes that were committed before this call."""
        await self._discover()
        self._keep_indexes()

    async def built(self) -> None:
        for follower in self.followers:
            await follower.built()
        self._keep_indexes()
        for follower in self.followers:
            await follower.indexes.loaded()

    async def follow(self) -> None:
        """Poll until cancelled. Statements ask for an update themselves; this only spares them the wait."""
        try:
            while True:
                await self.update()
                await self._pause()
        finally:
            for follower in self.followers:
                await follower.close()
            await self._link.aclose()

    async def _pause(self) -> None:
        if not (self._is_installed and self._listening and not self._listening.closed):
            return await asyncio.sleep(_POLL_SECONDS)
        with suppress(psycopg.Error):
            async for notice in self._listening.notifies(timeout=_POLL_SECONDS, stop_after=1):
                self._is_installed = notice.channel != "weproxy_uninstalled"
        return None

    def _keep_indexes(self) -> None:
        for space, follower in self._followers.items():
            follower.keep_indexes(self._listings.get(space, {}))

    async def _discover(self) -> None:
        async with self._lock:
            try:
                spaces = self._listings = await self._spaces()
            except psycopg.Error as error:
                if self.is_connected is not False:
                    log.warning("cannot follow the database", reason=str(error).strip())
                self.is_connected = False
                return
            if self.is_connected is False:
                log.info("following the database")
            self.is_connected = True
            for space in self._followers.keys() - spaces:
                await self._followers.pop(space).close(is_dropped=True)
            for space in spaces:
                self.follower(space)

    async def _spaces(self) -> dict[int, Listing]:
        async with self._link.transaction(is_snapshot=True) as connection:
            self._is_installed = await fetch_value(connection, "SELECT to_regclass('weproxy.spaces') IS NOT NULL")
            self.attached = await _attached(connection) if self._is_installed else {}
            if not self._is_installed:
                return {}
            if connection is not self._listening and not await _is_pooled(connection):
                await connection.execute("LISTEN weproxy_uninstalled; LISTEN weproxy_indexed")
                self._listening = connection
            await connection.execute("SET LOCAL row_security = on")
            return {
                space: {identity: IndexName(*index) for identity, index in (indexes or {}).items()}
                for space, indexes in await (await connection.execute(_SPACES)).fetchall()
            }


async def _attached(connection: AsyncConnection) -> dict[str, list[AttachedColumn]]:
    found: dict[str, list[AttachedColumn]] = {}
    for column in starmap(AttachedColumn, await (await connection.execute(_ATTACHED)).fetchall()):
        found.setdefault(column.table, []).append(column)
    return found


async def _is_pooled(connection: AsyncConnection) -> bool:
    """A pooler makes up the process id that it tells its clients, and would hand our notifications to others."""
    return bool(await fetch_value(connection, "SELECT pg_backend_pid()") != connection.info.backend_pid)
