"""Keep a space's approximate indexes ready for its mirror: load their models, encode new segments, and time them."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from weproxy import machine
from weproxy.index import timing
from weproxy.index.approximate import ApproximateIndex
from weproxy.index.kinds import KINDS
from weproxy.metric import Metric
from weproxy.mirror import automatic
from weproxy.mirror.automatic import Training
from weproxy.mirror.base import Base
from weproxy.mirror.codes import Codes, Model, largest, on_encoder_thread
from weproxy.mirror.files import ArrayFile, remove_unless_in_use
from weproxy.mirror.inventory import IndexListing
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.segment import Segment
from weproxy.planner.costs import Cost
from weproxy.planner.curves import Curves
from weproxy.planner.facts import MOST_DRIFT, Facts, IndexFacts, IndexName
from weproxy.postgres.pool import Database, Purpose
from weproxy.schema.indexes import read_model

FEWEST_INDEXED = 10_000  # rows, for an automatic index

_RETRY_SECONDS = 5.0
_REST = 5  # times as long as an attempt or a training took, before the next
_CHANGES_BETWEEN_CHECKS = MOST_DRIFT / 10  # as a share of the rows. A check counts them all.
_INDEX = """
    SELECT kind, CASE WHEN $2 THEN model END, CASE WHEN $2 THEN curves END, weproxy.drift(ROW(i.*)::weproxy.indexes)
    FROM weproxy.readable_indexes i WHERE identity = $1
"""

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class _LoadedIndex:
    codes: Codes
    facts: IndexFacts
    changes: int = 0  # as the mirror had counted them when the drift was measured
    training: Training | None = None  # of an automatic one


class IndexKeeper:
    """Until an index is ready the planner does without it, so nobody waits."""

    def __init__(self, database: Database, mirror: Callable[[], Mirror | None]) -> None:
        self.facts = Facts("")
        self._database, self._mirror, self._space, self._lineage = database, mirror, "", ""
        self._listed: IndexListing | None = None
        self._ready: dict[str, _LoadedIndex] = {}
        self._retry_at: dict[str, float] = {}  # for the indexes that failed to load
        self._trains_from = 0.0
        self._exact_costs: Cost | None = None
        self._loading: asyncio.Task[None] | None = None
        self._automatic: dict[str, Metric] = {}  # by identity

    def has(self, kind: str) -> bool:
        return any(name.kind == kind for name in (self._listed or {}).values())

    def request_automatic(self, metric: Metric) -> None:
        """From the next poll on, there is an index for it that the proxy builds and renews by itself."""
        self._automatic[automatic.identity_for(metric)] = metric

    def serving(self, facts: IndexFacts, base: Base) -> Mapping[ArrayFile, ApproximateIndex]:
        """By the file of their segment. Empty if the index is no longer there."""
        return next((ready.codes.serving(base) for ready in self._ready.values() if ready.facts is facts), {})

    def keep(self, listed: IndexListing, space: str, folder: Path) -> None:
        """Forget what no longer fits, and start on what is missing."""
        mirror = self._mirror()
        if mirror is None or mirror.base.size >= FEWEST_INDEXED:
            listed = {**listed, **{key: automatic.name_for(metric) for key, metric in self._automatic.items()}}
        if (lineage := mirror.base.lineage if mirror else "") != self._lineage:
            self._ready, self._exact_costs, self._lineage, self._trains_from = {}, None, lineage, 0
        has_changed, self._listed, self._space = listed != self._listed, listed, space
        self._ready = {identity: ready for identity, ready in self._ready.items() if identity in listed}
        self._publish()
        if has_changed:
            _sweep(folder, listed)
        if mirror and not self._loading and (due := [key for key in listed if self._is_due(key, mirror)]):
            self._loading = asyncio.create_task(self._load_all(due, folder))

    async def prepare(self, segment: Segment, sources: Sequence[Segment]) -> None:
        """Before a segment is searched, so that no search is the slower for a merge."""
        for ready in [*self._ready.values()]:
            if (mirror := self._mirror()) and mirror.base.width == segment.index.width:
                await ready.codes.prepare(segment, sources)

    async def loaded(self) -> None:
        if self._loading:
            await asyncio.wait([self._loading])

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()
            await self.loaded()

    def _is_due(self, identity: str, mirror: Mirror) -> bool:
        if time.monotonic() < self._retry_at.get(identity, 0) or not mirror.base.size:
            return False
        ready = self._ready.get(identity)
        return not ready or bool(ready.codes.missing(mirror.base)) or self._needs_review(ready, mirror)

    def _needs_review(self, ready: _LoadedIndex, mirror: Mirror) -> bool:
        if ready.training:
            return time.monotonic() >= self._trains_from and ready.training.is_outdated(mirror.base)
        return _changes(mirror) - ready.changes > _CHANGES_BETWEEN_CHECKS * mirror.base.size

    async def _load_all(self, due: list[str], folder: Path) -> None:
        try:
            for identity in due:
                if mirror := self._mirror():
                    await self._try_loading(identity, mirror, folder)
        finally:
            self._loading = None
            machine.release_memory()

    async def _try_loading(self, identity: str, mirror: Mirror, folder: Path) -> None:
        started, before = time.monotonic(), self._ready.get(identity)
        try:
            load = self._load_automatic if identity in self._automatic else self._load
            ready = before
            if not before or (
                self._needs_review(before, mirror) and not (before.training and before.codes.missing(mirror.base))
            ):
                ready = await load(identity, mirror, folder)
            if ready:
                await self._encode(ready.codes, mirror.base.lineage)
        except Exception as error:  # searches are exact without it, so a fault only needs reporting
            if identity not in self._retry_at:
                log.warning("cannot load an index", space=self._space, reason=f"{type(error).__name__}: {error}")
            self._retry_at[identity] = time.monotonic() + max(_RETRY_SECONDS, _REST * (time.monotonic() - started))
        else:
            self._retry_at.pop(identity, None)
            if ready and mirror.base.lineage == self._lineage and identity in (self._listed or ()):
                self._report(ready, before)
                self._ready[identity] = ready
        self._publish()

    async def _load(self, identity: str, mirror: Mirror, folder: Path) -> _LoadedIndex | None:
        """None if the index has been dropped meanwhile."""
        ready, name = self._ready.get(identity), (self._listed or {}).get(identity)
        async with self._database.transaction(Purpose.COPY) as transaction:
            rows = await transaction.fetch(_INDEX, identity, ready is None)
        if not rows or not name:
            return None
        kind, model, curves, drift = rows[0]
        if not ready:
            codes = Codes(Model(identity, KINDS[kind], read_model(model)), folder)
            ready = _LoadedIndex(codes, await self._timed(name, codes, Curves.of_json(curves), mirror.base))
        facts = ready.facts if drift == ready.facts.drift else replace(ready.facts, drift=drift)
        return replace(ready, facts=facts, changes=_changes(mirror))

    async def _load_automatic(self, identity: str, mirror: Mirror, folder: Path) -> _LoadedIndex:
        started, metric, ready = time.monotonic(), self._automatic[identity], self._ready.get(identity)
        training = await automatic.renewed(ready.training if ready else None, mirror.base, metric, folder, self._space)
        self._trains_from = time.monotonic() + _REST * (time.monotonic() - started)
        facts = await self._timed(automatic.name_for(metric), training.codes, training.curves, mirror.base)
        return _LoadedIndex(training.codes, replace(facts, metric=metric), training=training)

    async def _encode(self, codes: Codes, lineage: str) -> None:
        """Later bases may come meanwhile."""
        while (mirror := self._mirror()) and mirror.base.lineage == lineage and (missing := codes.missing(mirror.base)):
            await codes.add(missing[0])

    async def _timed(self, name: IndexName, codes: Codes, curves: Curves, base: Base) -> IndexFacts:
        await codes.add(segment := largest(base))
        encoded, exact = codes.of(segment), segment.under(codes.model.metric)
        assert encoded
        self._exact_costs = self._exact_costs or await on_encoder_thread(lambda: timing.exact_costs(exact))
        return await on_encoder_thread(lambda: timing.facts_of(name, encoded.index, curves, exact))

    def _report(self, ready: _LoadedIndex, before: _LoadedIndex | None) -> None:
        if not before or before.codes is not ready.codes:
            log.info("index ready", space=self._space, index=ready.facts.name.name)
        if ready.facts.has_drifted and not (before and before.facts.has_drifted):
            log.warning("an index needs a rebuild", space=self._space, index=ready.facts.name.name)

    def _publish(self) -> None:
        """An index counts while it serves most rows. Cached plans are made anew for new facts."""
        usable = {key: ready.facts for key, ready in self._ready.items() if self._serves_most(ready.codes)}
        unready = [
            (name, "the proxy's log says why it failed" if identity in self._retry_at else "the proxy is encoding it")
            for identity, name in (self._listed or {}).items()
            if identity not in usable
        ]
        facts = Facts(self._space, self._exact_costs, [*usable.values()], unready)
        if vars(facts) != vars(self.facts):
            self.facts = facts

    def _serves_most(self, codes: Codes) -> bool:
        if not (mirror := self._mirror()):
            return False
        served = codes.serving(base := mirror.base)
        rows = sum(segment.counts[0] for segment in base.segments if segment.file in served)
        return largest(base).file in served or 2 * rows > base.size


def _changes(mirror: Mirror) -> int:
    return mirror.base.changes + mirror.changes


def _sweep(folder: Path, listed: IndexListing) -> None:
    """Remove the codes of dropped indexes."""
    for path in folder.glob("*.codes"):
        if (identity := path.stem.partition(".")[2]) not in listed and not identity.startswith(automatic.PREFIX):
            remove_unless_in_use(path)
