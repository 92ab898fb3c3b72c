"""A worker's mirrors: one for each space that the supervisor's poll finds."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.inventory import Inventory
from weproxy.postgres.pool import Database
from weproxy.schema.release import OTHER_RELEASE
from weproxy.sql.catalog import AttachedColumn


class Poller(Protocol):
    async def poll(self) -> Inventory:
        """The inventory shows all that was committed before this call."""

    async def next_poll(self) -> Inventory: ...


class Mirrors:
    def __init__(self, database: Database, poller: Poller, cache: Path) -> None:
        self.inventory = Inventory()
        self.generation = 0  # of the inventory's `planning_facts`
        self._database, self._poller, self._cache = database, poller, cache
        self._followers: dict[int, SpaceFollower] = {}
        self._lock = asyncio.Lock()

    @property
    def attached(self) -> Mapping[str, Sequence[AttachedColumn]]:
        return self.inventory.attached

    @property
    def followers(self) -> Collection[SpaceFollower]:
        return tuple(self._followers.values())

    def follower(self, space: int) -> SpaceFollower:
        if space not in self._followers:
            self._followers[space] = SpaceFollower(space, self._database, self._cache)
        return self._followers[space]

    def start_catching_up(self, space: int) -> None:
        if follower := self._followers.get(space):
            follower.start_catching_up()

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
            self.generation += inventory.planning_facts != self.inventory.planning_facts
            self.inventory = inventory
            if not inventory.can_be_followed:
                for follower in self.followers:
                    follower.fault = (
                        "the proxy cannot follow the database; its log says why" if inventory.fault else OTHER_RELEASE
                    )
                return
            for space in self._followers.keys() - inventory.spaces.keys():
                await self._followers.pop(space).close(is_dropped=True)
            for space, state in inventory.spaces.items():
                self.follower(space).follow(state.revision)
            self._keep_indexes()

    def _keep_indexes(self) -> None:
        for space, state in self.inventory.spaces.items():
            self.follower(space).keep_indexes(state.indexes)
