"""Ask Postgres which rows pass a filter that repeats: all of them at first, and later those that have changed."""

import time
from collections.abc import Collection, Hashable, Sequence
from functools import partial

from weproxy.errors import NotAccelerated
from weproxy.mirror.kept import KeptRows
from weproxy.mirror.mirror import Mirror
from weproxy.operators.pgvector.filters import Kept, RepeatingFilters
from weproxy.operators.pgvector.probes import Prober, Probes
from weproxy.operators.pgvector.writing import Writer
from weproxy.operators.snapshot import Inspection, MirrorSnapshot
from weproxy.planner.nearest import MOST_KEPT_SHARE, MOST_POOLED, SearchRequest


class Keeper:
    """For one execution of a search on the checked path."""

    def __init__(self, filters: RepeatingFilters, owner: Hashable, prober: Prober) -> None:
        self.filters, self.owner = filters, owner
        self.kept: Kept | None = None
        self._prober, self._identities = prober, filters.identities(prober.values)

    async def find(self, writer: Writer, snapshot: MirrorSnapshot) -> None:
        """A set that is newer than the transaction's snapshot is of no use to it."""
        mirror = snapshot.mirror
        kept = self.filters.find(self.owner, self._identities, mirror)
        if not kept or mirror.history.versions[snapshot.token] < kept.rows.number:
            return None
        snapshot.follower.kept_sets_used_at = time.monotonic()
        if kept.rows.is_due_for_review(mirror):
            unsure = kept.rows.within(mirror).unsure
            found = not kept.rows.is_worn and await self._passing(
                writer, snapshot, kept.conditions, kept.rows.number, unsure, 2 * len(unsure)
            )
            if not found:
                return self.filters.drop(kept, may_fetch_again=True)
            self.filters.keep(kept := kept._replace(rows=kept.rows.reviewed(mirror, *found)))
        self.kept = kept
        return None

    def is_due(self, mirror: Mirror, patience: int) -> bool:
        return bool(self._due(mirror, patience))

    async def fetch(
        self, writer: Writer, inspection: Inspection, request: SearchRequest, patience: int
    ) -> MirrorSnapshot:
        """A set needs a recent version of the mirror to count changes from, so this returns a new snapshot."""
        snapshot, execution = await inspection.take_following_all_columns(), self._prober.execution
        await self.find(writer, snapshot)
        mirror, metric = snapshot.mirror, writer.search.traced.metric
        if not (conditions := self._due(mirror, patience)):
            return snapshot
        key = self.filters.note_fetch(self.owner, conditions, self._identities, mirror)
        most = int(MOST_KEPT_SHARE * request.rows) if request.always_listed is not None else MOST_POOLED
        most = min(most, MOST_POOLED, self.filters.sets.most_rows(request.width))
        if found := await self._passing(writer, snapshot, conditions, mirror.history.touched.first, None, most):
            rows = await execution.finish_search(execution.start_search(partial(KeptRows.of, mirror, metric, *found)))
            self.kept = Kept(conditions, key, rows)
            self.filters.keep(self.kept)
        return snapshot

    def note_sighting(self) -> None:
        self.filters.note(self._identities)

    def drop(self) -> None:
        if self.kept:
            self.filters.drop(self.kept, may_fetch_again=False)

    def _due(self, mirror: Mirror, patience: int) -> tuple[int, ...]:
        kept = self.kept.conditions if self.kept else ()
        return self.filters.due(self.owner, self._identities, mirror, patience, kept)

    async def _passing(
        self,
        writer: Writer,
        snapshot: MirrorSnapshot,
        conditions: Sequence[int],
        oldest: int,
        among: Collection[str] | None,
        most: int,
    ) -> tuple[str, list[str], list[str]] | None:
        """The version that the snapshot has, the keys, and those that have changed since that version."""
        template = Probes.of(writer).passing([self.filters.conditions[n] for n in conditions], among is not None)
        listed, described = writer.search.column.key.literal(among or ()), snapshot.mirror.described_since(oldest)
        try:
            reply = await self._prober.ask(template, most + 1, listed, snapshot.table, described)
        except NotAccelerated:  # a condition has failed on a row that the search would never have looked at
            return None
        keys, token, changed = reply or ([], "", None)
        return None if changed is None or len(keys) > most else (token, keys, changed)
