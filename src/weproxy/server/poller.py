"""One poll of the database for all workers and spaces, and the upkeep that goes with it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

import psycopg
import structlog

from weproxy.errors import UserError
from weproxy.mirror.inventory import Inventory, read_inventory
from weproxy.postgres.pool import Pool, Purpose
from weproxy.schema.release import OTHER_RELEASE

_POLL_SECONDS, _UPKEEP_SECONDS = 1.0, 5.0
_SHARE_OF_TIME = 0.05  # that polls may take of one of the server's cores
_BLOATED = """
    SELECT pg_has_role(relowner, 'USAGE') AND pg_stat_get_dead_tuples(oid) > 1000 + pg_stat_get_live_tuples(oid) / 4
    FROM pg_class WHERE oid = 'weproxy.changes'::regclass
"""

log = structlog.get_logger(__name__)


class DatabasePoller:
    def __init__(self, pool: Pool, reinstall: Callable[[], Awaitable[None]], sleep_after: Callable[[], float]) -> None:
        self.awake = asyncio.Event()
        self._pool, self._reinstall, self._sleep_after = pool, reinstall, sleep_after
        self._inventory = self._maintained = Inventory()
        self._polling = asyncio.Lock()
        self._polled_at = 0.0
        self._polled = asyncio.Condition()
        self._upkeep_fault = ""
        self._active_at = time.monotonic()
        self.awake.set()

    @property
    def inventory(self) -> Inventory:
        return self._inventory

    @property
    def idle_seconds(self) -> float:
        return time.monotonic() - self._active_at

    async def note_activity(self) -> None:
        """A client has come, or has sent something."""
        self._active_at = time.monotonic()
        self.awake.set()

    async def poll(self) -> Inventory:
        """The inventory shows all that was committed before this call. Concurrent callers share one poll."""
        asked_at = time.monotonic()
        self.awake.set()
        async with self._polling:
            if self._polled_at < asked_at:
                self._polled_at = time.monotonic()
                await self._publish(await self._read())
        return self._inventory

    async def next_poll(self) -> Inventory:
        async with self._polled:
            await self._polled.wait()
        return self._inventory

    async def keep_polling(self) -> None:
        """Statements ask for an update themselves; regular polls only spare them the wait."""
        while True:
            started = time.monotonic()
            is_working = not (await self.poll()).fault
            pause = (time.monotonic() - started) / _SHARE_OF_TIME * is_working
            await asyncio.sleep(min(max(_POLL_SECONDS, pause), _UPKEEP_SECONDS))
            if 0 < self._sleep_after() < self.idle_seconds:
                await self._sleep()

    async def keep_maintaining(self) -> None:
        while True:
            await asyncio.sleep(_UPKEEP_SECONDS)
            if not self.awake.is_set():  # a build that was under way has kept its connections
                await self._pool.close_unused(0)
                continue
            await self._pool.close_unused()
            inventory = self._inventory
            if inventory is self._maintained or not (inventory.installed and inventory.can_be_followed):
                continue
            try:
                if inventory.installed.fits_server:
                    await self._tidy()
                else:
                    await self._reinstall()
            except (psycopg.Error, UserError) as error:
                if self._upkeep_fault != (fault := str(error).strip()):
                    log.warning("cannot keep up the schema weproxy", reason=fault)
                self._upkeep_fault = fault
            else:
                self._maintained, self._upkeep_fault = inventory, ""

    async def _read(self) -> Inventory:
        try:
            async with self._pool.transaction(Purpose.READ) as transaction:
                return await read_inventory(transaction, self._inventory)
        except psycopg.Error as error:
            return replace(self._inventory, fault=str(error).strip() or type(error).__name__)

    async def _sleep(self) -> None:
        """So that a serverless Postgres can sleep too. Cached plans end, as no poll would notice a lost right."""
        log.info("sleeping, as no client is active")
        self.awake.clear()
        async with self._polling:
            await self._publish(replace(self._inventory, is_asleep=True))
        await self._pool.close_unused(0)
        await self.awake.wait()

    async def _publish(self, new: Inventory) -> None:
        old, self._inventory = self._inventory, new
        async with self._polled:
            self._polled.notify_all()
        if new.fault and not old.fault:
            log.warning("cannot follow the database", reason=new.fault)
        elif new.is_of_another_release and not old.is_of_another_release:
            log.warning("passing pgvector's queries through", reason=OTHER_RELEASE)
        elif new.can_be_followed and not old.can_be_followed:
            log.info("following the database")

    async def _tidy(self) -> None:
        async with self._pool.transaction(Purpose.UPKEEP) as transaction:
            await transaction.fetch("SELECT weproxy.review_dumpers(), weproxy.forget_dropped()")
        async with self._pool.transaction(Purpose.UPKEEP) as transaction:
            await transaction.fetch("SELECT weproxy.tidy()")
            is_bloated = await transaction.value(_BLOATED)
        if is_bloated:  # autovacuum comes once a minute at best, by when a busy log has turned over many times
            await self._pool.run_alone("VACUUM (SKIP_LOCKED) weproxy.changes, weproxy.change_logs")
