"""A worker's mirrors: one for each space that the supervisor's poll finds."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.inventory import Inventory
from weproxy.mirror.kept import KeptSets
from weproxy.models.registry import Models
from weproxy.postgres.pool import Database
from weproxy.schema.release import OTHER_RELEASE
from weproxy.sql.catalog import AttachedColumn

_STATEMENT_SECONDS = 0.03


class Poller(Protocol):
    async def poll(self) -> Inventory:
        """The inventory shows all that was committed before this call."""

    async def next_poll(self) -> Inventory: ...

    async def embed_soon(self) -> None: ...


class Mirrors:
    def __init__(self, database: Database, poller: Poller, cache: Path, filter_bytes: int, models: Models) -> None:
        self.models = models
        self.kept_sets = KeptSets(filter_bytes)
        self.inventory = Inventory()
        self.generation = 0  # of the inventory's `planning_facts`
        self._database, self._poller, self._cache = database, poller, cache
        self._followers: dict[tuple[int, int | None], SpaceFollower] = {}  # by space, and any width
        self._lock = asyncio.Lock()

    @property
    def attached(self) -> Mapping[str, Sequence[AttachedColumn]]:
        return self.inventory.attached

    @property
    def followers(self) -> Collection[SpaceFollower]:
        return tuple(self._followers.values())

    def follower(self, space: int, width: int | None = None) -> SpaceFollower:
        """A `width` is for the rows of a column that have another than the commonest."""
        if (space, width) not in self._followers:
            self._followers[space, width] = SpaceFollower(space, self._database, self._cache, width)
        return self._followers[space, width]

    async def has_width(self, space: int, width: int) -> bool:
        """Whether enough rows have it to be worth a mirror of their own."""
        return (space, width) in self._followers or width in await self.follower(space).other_widths()

    def start_catching_up(self, space: int, scored: int) -> None:
        for follower in self.followers:
            if follower.space == space:
                follower.start_catching_up(scored)

    async def embed_soon(self) -> None:
        """A statement has found that a store lacks some rows. It gets to finish first, as both need the cores."""
        await asyncio.sleep(_STATEMENT_SECONDS)
        with suppress(ConnectionError):
            await self._poller.embed_soon()

    async def is_installed(self) -> bool:
        if not self.inventory.is_installed and not self.inventory.fault:
            await self.refresh()
        return self.inventory.is_installed

    async def refresh(self) -> None:
        """Learn of the spaces and indexes that were committed before this call."""
        await self._apply(await self._poller.poll())

    async def built(self) -> None:
        await self.refresh()
        for follower in self.followers:
            await follower.built()
        self._keep_indexes()
        for follower in self.followers:
            await follower.indexes.loaded()

    async def follow(self) -> None:
        """Apply the result of each poll, until cancelled."""
        try:
            while True:
                await self._apply(await self._poller.next_poll())
        finally:
            for follower in self.followers:
                await follower.close()

    async def _apply(self, inventory: Inventory) -> None:
        async with self._lock:
            has_changed = inventory.planning_facts != self.inventory.planning_facts
            self.generation += has_changed
            mirrors = [] if has_changed else [follower.mirror for follower in self.followers]  # rights may be gone
            self.kept_sets.keep_only({mirror.history.touched.lineage for mirror in mirrors if mirror})
            self.inventory = inventory
            if not inventory.can_be_followed:
                for follower in self.followers:
                    follower.fault = (
                        "the proxy cannot follow the database; its log says why" if inventory.fault else OTHER_RELEASE
                    )
                return
            for key in [key for key in self._followers if key[0] not in inventory.spaces]:
                await self._followers.pop(key).close(is_dropped=True)
            for space in inventory.spaces:
                self.follower(space)
            for follower in self.followers:
                if state := inventory.spaces.get(follower.space):
                    follower.follow(state.revision_of_all if follower.follows_all_columns else state.revision)
            self._keep_indexes()

    def _keep_indexes(self) -> None:
        for follower in self.followers:
            if state := self.inventory.spaces.get(follower.space):
                follower.keep_indexes(state.indexes)
