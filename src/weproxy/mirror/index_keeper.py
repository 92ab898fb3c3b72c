"""Keep a space's approximate indexes ready for its mirror: encode its rows, cache the codes, and time the searches."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import structlog

from weproxy.index import timing
from weproxy.index.approximate import ApproximateIndex, quietly
from weproxy.index.arrays import Arrays
from weproxy.index.exact import ExactIndex
from weproxy.index.kinds import KINDS
from weproxy.index.threads import low_priority_threads
from weproxy.metric import Metric
from weproxy.mirror import automatic
from weproxy.mirror.automatic import Training
from weproxy.mirror.folders import CheckedFolder, DraftFolder, remove, write_lock
from weproxy.mirror.inventory import IndexListing
from weproxy.mirror.mirror import Base, Mirror
from weproxy.planner.costs import Cost
from weproxy.planner.curves import Curves
from weproxy.planner.facts import MOST_DRIFT, Facts, IndexFacts, IndexName
from weproxy.postgres.pool import Database, Purpose
from weproxy.schema.indexes import read_model

_Result = TypeVar("_Result")

FEWEST_INDEXED = 10_000  # rows, for an automatic index

_RETRY_SECONDS = 5.0
_CHANGES_BETWEEN_CHECKS = MOST_DRIFT / 10  # as a share of the rows. A check counts them all.
_INDEX = """
    SELECT name, kind, model, curves, weproxy.drift(ROW(i.*)::weproxy.indexes)
    FROM weproxy.readable_indexes i WHERE identity = $1
"""

_encoder = low_priority_threads(1, "weproxy-encoder")

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class _LoadedIndex:
    index: ApproximateIndex
    facts: IndexFacts
    files: CheckedFolder
    changes: int  # how many the mirror had when the drift was measured


def index_folder(base_folder: Path) -> Path:
    return base_folder.with_name(f"{base_folder.name}-indexes")


class IndexKeeper:
    """Until an index is ready the planner does without it, so nobody waits."""

    def __init__(self, database: Database) -> None:
        self._database, self._space = database, ""
        self._listed: IndexListing | None = None
        self._base: Base | None = None
        self._ready: dict[str, _LoadedIndex] = {}
        self._retry_at: dict[str, float] = {}  # for the indexes that failed to load
        self._exact_costs: Cost | None = None
        self._facts = self._facts_without_indexes = Facts("")
        self._loading: asyncio.Task[None] | None = None
        self._automatic: dict[str, Metric] = {}  # by identity
        self._trainings: dict[str, Training] = {}
        self._changed_share = 0.0  # of the base's rows, when the mirror was last seen

    def has(self, kind: str) -> bool:
        return any(name.kind == kind for name in (self._listed or {}).values())

    def request_automatic(self, metric: Metric) -> None:
        """From the next poll on, there is an index for it that the proxy builds and renews by itself."""
        self._automatic[f"automatic-{metric.name.lower()}"] = metric

    def facts(self, base: Base) -> Facts:
        return self._facts if base is self._base else self._facts_without_indexes

    def intact_index(self, facts: IndexFacts) -> ApproximateIndex | None:
        identity, ready = next(item for item in self._ready.items() if item[1].facts is facts)
        if ready.files.is_intact():
            return ready.index
        log.warning("an index's files were changed while in use", space=self._space, index=facts.name.name)
        del self._ready[identity]
        self._publish()
        return None

    def keep(self, listed: IndexListing, space: str, mirror: Mirror | None, base_folder: Path | None) -> None:
        """Forget what no longer fits, and start on what is missing."""
        base = mirror.base if mirror else None
        if base is None or len(base.keys) >= FEWEST_INDEXED:
            listed = {**listed, **{key: automatic.name_for(metric) for key, metric in self._automatic.items()}}
        if has_changed := listed != self._listed or base is not self._base:
            if base is not self._base:
                self._ready, self._exact_costs = {}, None
                carried = {key: one.after(self._changed_share) for key, one in self._trainings.items() if base}
                self._trainings = {key: training for key, training in carried.items() if training}
            self._ready = {identity: ready for identity, ready in self._ready.items() if identity in listed}
            self._listed, self._base, self._space = listed, base, space
            self._publish()
        self._changed_share = len(mirror.changes) / max(len(mirror.base.keys), 1) if mirror else 1
        if mirror and base_folder and not self._loading:
            due = [identity for identity in listed if self._is_due(identity, mirror)]
            if due or has_changed:
                self._loading = asyncio.create_task(self._load_all(due, mirror, index_folder(base_folder)))

    async def loaded(self) -> None:
        if self._loading:
            await asyncio.wait([self._loading])

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
            await self.loaded()

    def _is_due(self, identity: str, mirror: Mirror) -> bool:
        if time.monotonic() < self._retry_at.get(identity, 0):
            return False
        ready = self._ready.get(identity)
        if not ready or identity in self._automatic:
            return not ready
        return len(mirror.changes) - ready.changes > _CHANGES_BETWEEN_CHECKS * len(mirror.base.keys)

    async def _load_all(self, due: list[str], mirror: Mirror, folder: Path) -> None:
        try:
            for identity in due:
                await self._try_loading(identity, mirror, folder)
            await asyncio.to_thread(_sweep, folder, {_name(identity, mirror.base) for identity in self._listed or ()})
        finally:
            self._loading = None

    async def _try_loading(self, identity: str, mirror: Mirror, folder: Path) -> None:
        started = time.monotonic()
        try:
            load = self._load_automatic if identity in self._automatic else self._load
            ready = await load(identity, mirror, folder / _name(identity, mirror.base))
        except Exception as error:  # searches are exact without it, so a fault only needs reporting
            if identity not in self._retry_at:
                log.warning("cannot load an index", space=self._space, reason=f"{type(error).__name__}: {error}")
            self._retry_at[identity] = time.monotonic() + max(_RETRY_SECONDS, 5 * (time.monotonic() - started))
        else:
            self._retry_at.pop(identity, None)
            if ready and mirror.base is self._base and identity in (self._listed or ()):
                self._report(ready, self._ready.get(identity))
                self._ready[identity] = ready
        self._publish()

    async def _load(self, identity: str, mirror: Mirror, folder: Path) -> _LoadedIndex | None:
        """None if the index has been dropped meanwhile."""
        async with self._database.transaction(Purpose.COPY) as transaction:
            rows = await transaction.fetch(_INDEX, identity)
        if not rows:
            return None
        name, kind, stored_model, curves, drift = rows[0]
        if (ready := self._ready.get(identity)) and mirror.base is self._base:
            return replace(ready, facts=replace(ready.facts, drift=drift), changes=len(mirror.changes))
        model = read_model(stored_model)
        async with write_lock(folder):  # the processes that share a cache take turns, and only the first encodes
            files = await _on_encoder_thread(
                lambda: CheckedFolder.read(folder) or _encode(kind, model, mirror.base, folder)
            )
        index = await _on_encoder_thread(lambda: KINDS[kind](model, files.arrays()))
        facts = await self._timed(IndexName(name, kind), index, Curves.of_json(curves), mirror.base.index)
        return _LoadedIndex(index, replace(facts, drift=drift), files, len(mirror.changes))

    async def _load_automatic(self, identity: str, mirror: Mirror, folder: Path) -> _LoadedIndex | None:
        log.info("indexing", space=self._space)
        base, metric, earlier = mirror.base, self._automatic[identity], self._trainings.get(identity)
        async with write_lock(folder):
            files = await _on_encoder_thread(
                lambda: CheckedFolder.read(folder) or automatic.build(base, metric, earlier, folder)
            )
        index, training = await _on_encoder_thread(lambda: automatic.read(files, metric))
        facts = await self._timed(automatic.name_for(metric), index, training.curves, base.under(metric))
        if base is self._base:
            self._trainings[identity] = training
        return _LoadedIndex(index, replace(facts, metric=metric), files, len(mirror.changes))

    async def _timed(self, name: IndexName, index: ApproximateIndex, curves: Curves, exact: ExactIndex) -> IndexFacts:
        self._exact_costs = self._exact_costs or await _on_encoder_thread(lambda: timing.exact_costs(exact))
        return await _on_encoder_thread(lambda: timing.facts_of(name, index, curves, exact))

    def _report(self, ready: _LoadedIndex, before: _LoadedIndex | None) -> None:
        if not before:
            log.info("index ready", space=self._space, index=ready.facts.name.name)
        if ready.facts.has_drifted and not (before and before.facts.has_drifted):
            log.warning("an index needs a rebuild", space=self._space, index=ready.facts.name.name)

    def _publish(self) -> None:
        self._facts, self._facts_without_indexes = self._facts_of(self._ready), self._facts_of({})

    def _facts_of(self, ready: Mapping[str, _LoadedIndex]) -> Facts:
        unready = [
            (name, "the proxy's log says why it failed" if identity in self._retry_at else "the proxy is encoding it")
            for identity, name in (self._listed or {}).items()
            if identity not in ready
        ]
        return Facts(self._space, self._exact_costs, [entry.facts for entry in ready.values()], unready)


async def _on_encoder_thread(work: Callable[[], _Result]) -> _Result:
    """One thread encodes for all spaces, so that clients keep the other cores."""
    return await asyncio.get_running_loop().run_in_executor(_encoder, work)


def _name(identity: str, base: Base) -> str:
    return f"{identity}-{base.digest}"


def _encode(kind: str, model: Arrays, base: Base, folder: Path) -> CheckedFolder:
    with closing(DraftFolder(folder)) as draft:
        return draft.seal(KINDS[kind].encode(model, base.index.coded.units, quietly).codes, {})


def _sweep(folder: Path, wanted: set[str]) -> None:
    """Remove the codes of dropped indexes and of earlier bases. Whoever has them mapped can go on."""
    with suppress(OSError):
        for name in {path.stem for path in folder.iterdir()} - wanted:
            remove(folder / name)
