"""Keep one space's mirror up to date."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg
import structlog

from weproxy.kernels.jit import Floats
from weproxy.store.index_keeper import IndexKeeper, Listing, index_folder
from weproxy.store.mirror import Mirror, Version, decode_vectors
from weproxy.store.mirror_files import BaseWriter, read_base
from weproxy.store.sealed import remove, right_to_write
from weproxy.store.upstream import AsyncConnection, Link, Upstream, fetch_value

_RETRY_SECONDS = 5.0
_MOST_CHANGES = 30_000  # held beside a base; past that, the base is built again
_BATCH_BYTES = 2 << 20

_DESCRIBE_SPACE = """
    SELECT s.name, s.identity::text, s.dimensions, s.tick, weproxy.shape(s), pg_current_snapshot()::text,
           EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id),
           (SELECT reltuples::bigint FROM pg_class WHERE oid = s.relation),
           format('SELECT %I::text, %s.vector_send(%I) FROM %s WHERE weproxy.has_direction(%3$I)',
                  key_column, extnamespace::regnamespace, vector_column, relation),
           quote_ident(key_column)
    FROM weproxy.spaces s, pg_extension WHERE s.id = $1 AND extname = 'vector'
"""

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Space:
    """As one snapshot sees it."""

    name: str
    identity: str
    dimensions: int
    tick: int
    shape: str
    snapshot: str
    is_readable: bool
    estimated_rows: int
    query: str
    key_column: str


class Unmirrorable(Exception):
    """The message says why."""


class SpaceFollower:
    """It has a connection of its own, so that a long build holds up no other space."""

    def __init__(self, space: int, upstream: Callable[[], Upstream], cache: Path) -> None:
        self.name = ""
        self.fault = ""  # why the last attempt failed
        self.estimated_rows = 0
        self.checked_at = 0.0  # when the mirror was last known to be current
        self.roles_in_step: set[str] = set()  # those whose last statement found the mirror current
        self._space, self._link, self._cache = space, Link(upstream), cache
        self.indexes = IndexKeeper(Link(upstream))
        self._mirror: Mirror | None = None
        self._folder: Path | None = None
        self._lock = asyncio.Lock()
        self._building: asyncio.Task[None] | None = None
        self._rests_until = 0.0

    @property
    def mirror(self) -> Mirror | None:
        if self._mirror and not self._mirror.base.is_intact():
            log.warning("a mirror's files were changed while in use", space=self.name)
            self._mirror = None
        return self._mirror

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

    def keep_indexes(self, listed: Listing) -> None:
        self.indexes.keep(listed, self.name, self.mirror, self._folder)

    async def built(self) -> None:
        if self._building:
            await asyncio.wait([self._building])

    async def close(self, *, is_dropped: bool = False) -> None:
        if self._building:
            self._building.cancel()
            await self.built()
        await self._link.close()
        await self.indexes.close()
        if is_dropped and self._folder:
            for folder in (self._folder, index_folder(self._folder)):
                await asyncio.to_thread(remove, folder)

    async def _advance(self, mirror: Mirror | None) -> bool:
        """False if the log cannot bring this mirror up to date."""
        async with self._link.transaction(is_snapshot=True) as connection:
            space = await self._describe(connection)
            if mirror is None or mirror.version.tick > space.tick:  # the database went back in time
                return False
            changed = await self._unseen(connection, mirror.version, _MOST_CHANGES - len(mirror.changes))
            if changed is None:
                return False
            query = f"{space.query} AND {space.key_column} = ANY ($1)"
            rows = await (await connection.execute(query, [changed], binary=True)).fetchall() if changed else []
        if changed:
            vectors: dict[str, Floats | None] = dict.fromkeys(changed)
            vectors |= zip(*_keys_and_vectors(rows, space), strict=True)
            mirror = mirror.advanced(await self._ticked(space), vectors)
        await self._publish(mirror)
        return True

    async def _build(self) -> None:
        """The processes that share a cache take turns, so all but the first find the files ready."""
        assert self._folder
        started = time.monotonic()
        try:
            async with self._lock, self._surviving_faults(), right_to_write(self._folder):
                if not await self._resume(self._folder):
                    await self._copy(self._folder)
        finally:
            self._building = None
            if self._mirror is None:  # a build that fails late, as on a full disk, must not keep Postgres busy
                self._rests_until = time.monotonic() + max(_RETRY_SECONDS, 5 * (time.monotonic() - started))

    async def _resume(self, folder: Path) -> bool:
        """Start from the files of an earlier run, or of another process, if they still fit."""
        if (base := await asyncio.to_thread(read_base, folder)) is None:
            return False
        async with self._link.transaction(is_snapshot=True) as connection:
            history = await self._history(connection, base.version.snapshot)
        return history == base.history and await self._advance(Mirror(self._space, base, base.version))

    async def _copy(self, folder: Path) -> None:
        log.info("mirroring", space=self.name)
        with closing(BaseWriter(folder)) as writer:
            async with self._link.transaction(is_snapshot=True) as connection:
                space = await self._describe(connection)
                history = await self._history(connection, space.snapshot)
                async with connection.cursor("mirror", binary=True) as cursor:
                    await cursor.execute(space.query)
                    while rows := await cursor.fetchmany(_BATCH_BYTES // (4 * space.dimensions + 200)):
                        await asyncio.to_thread(writer.add, *_keys_and_vectors(rows, space))
            base = await asyncio.to_thread(writer.finish, space.dimensions, await self._ticked(space), history)
        await self._publish(Mirror(self._space, base, base.version))

    async def _publish(self, mirror: Mirror) -> None:
        if mirror is not self._mirror:
            await asyncio.to_thread(lambda: (mirror.base.rows, mirror.everything))  # so that no client waits for these
        self._mirror, self.checked_at = mirror, time.monotonic()

    async def _describe(self, connection: AsyncConnection) -> Space:
        row = await (await connection.execute(_DESCRIBE_SPACE, [self._space])).fetchone()
        if row is None:
            raise Unmirrorable("the space has been dropped")
        space = Space(*row)
        self.name, self.estimated_rows, self._folder = space.name, space.estimated_rows, self._cache / space.identity
        if not space.is_readable:
            raise Unmirrorable(
                f"""the proxy's role "{connection.info.user}" may not read all of space "{space.name}\""""
            )
        if not space.shape:
            raise Unmirrorable(f'changes to space "{space.name}" are not tracked, as its triggers are off')
        return space

    async def _unseen(self, connection: AsyncConnection, version: Version, most: int) -> list[str] | None:
        query = "SELECT weproxy.unseen($1, $2, $3, $4, $5)"
        changed: list[str] | None = await fetch_value(
            connection, query, self._space, version.snapshot, version.tick, version.shape, most
        )
        return changed

    async def _history(self, connection: AsyncConnection, snapshot: str) -> str:
        return str(await fetch_value(connection, "SELECT weproxy.history($1, $2)", self._space, snapshot))

    async def _ticked(self, space: Space) -> Version:
        async with self._link.transaction() as connection:
            tick = await fetch_value(connection, "SELECT weproxy.tick($1)", self._space)
        if tick is None:
            raise Unmirrorable("the space has been dropped")
        return Version(space.snapshot, space.shape, tick)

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


def _for_clients(error: Exception) -> str:
    """Clients read this in EXPLAIN, and the proxy's paths and addresses are none of their business."""
    if isinstance(error, Unmirrorable):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else None
    return f"the proxy cannot update the mirror of its space: {cause or 'its log says why'}"


def _keys_and_vectors(rows: Sequence[tuple[Any, ...]], space: Space) -> tuple[list[str], Floats]:
    return [key for key, _ in rows], decode_vectors(b"".join(vector for _, vector in rows), space.dimensions)
