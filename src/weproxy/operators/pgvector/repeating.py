"""Repeat a statement's searches as they were planned, for other query vectors."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from weproxy.errors import NotAccelerated
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror
from weproxy.operators.access import index_scan
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Mirrored, Repetition
from weproxy.operators.pgvector.arguments import query_vector, row_counts, valid_thresholds
from weproxy.operators.pgvector.shortlists import Shortlist, Shortlister, digest_of, unscored_rows
from weproxy.operators.pgvector.writing import Writer, restricted
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.values import Values
from weproxy.planner.searches import AccessPath
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Placeholder
from weproxy.sql.splice import Edits


@dataclass(frozen=True)
class PlannedSearch:
    writer: Writer
    follower: SpaceFollower
    mirrored: Mirrored
    width: int
    counts: Sequence[int] | None  # its LIMIT and OFFSET, if it has an order
    path: AccessPath
    depth: int
    proven: int  # the rows that the kernel's scores must prove; 0 if a filter may drop any
    is_brief: bool
    _listers: WeakKeyDictionary[Mirror, Shortlister] = field(default_factory=WeakKeyDictionary, compare=False)

    def shortlister(self, snapshot: MirrorSnapshot) -> Shortlister:
        if not (lister := self._listers.get(mirror := snapshot.mirror)):
            search = self.writer.search
            listed = unscored_rows(search, self.writer.thresholds, mirror)
            if listed is None or mirror.base.version.signature != self.mirrored.signature:
                raise NotAccelerated("its table has changed")
            lister = self._listers[mirror] = Shortlister.of(search, snapshot, search.is_half, listed, None)
        return lister

    def read(self, values: Values) -> bytes | None:
        """The query vector, if the other values still fit the plan."""
        search = self.writer.search
        try:
            fits = valid_thresholds(search, values) == self.writer.thresholds
        except NotAccelerated:
            return None
        fits = fits and (self.counts is None or row_counts(search, values) == self.counts)
        return query_vector(search, values, self.width) if fits else None


@dataclass(frozen=True)
class RepeatedSearches:
    searches: Sequence[PlannedSearch]
    session: SessionState
    can_run_as_written = True

    @property
    def mirrored(self) -> Sequence[Mirrored]:
        return [planned.mirrored for planned in self.searches]

    @property
    def arguments(self) -> Collection[Placeholder]:
        constants = (planned.writer.search.constant_query for planned in self.searches)
        return [constant.placeholder for constant in constants if constant and constant.placeholder]

    def rewrite(self, hints: Sequence[str], tokens: Sequence[Token]) -> Edits:
        return restricted([planned.writer for planned in self.searches], hints, tokens)

    def start(self, values: Values, execution: ExecutionContext) -> Repetition | None:
        vectors = [sent for planned in self.searches if (sent := planned.read(values))]
        return self._run(vectors, execution) if len(vectors) == len(self.searches) else None

    async def _run(self, vectors: Sequence[bytes], execution: ExecutionContext) -> tuple[list[Hint], None]:
        hints = []
        for planned, sent in zip(self.searches, vectors, strict=True):
            snapshot = MirrorSnapshot.presumed(planned.follower)
            lister, scan = planned.shortlister(snapshot), index_scan(planned.path, snapshot)
            work = partial(lister.shortlists, [sent], planned.depth, planned.proven, execution.threads, scan)
            (shortlist,) = work() if planned.is_brief else await execution.finish_search(execution.start_search(work))
            if shortlist is None:
                raise NotAccelerated("its vector is zero, or too many rows are equally near")
            hints.append(
                hint_of({digest_of(sent): shortlist}, lister.listed, None, planned.writer, snapshot, self.session)
            )
        return hints, None


def hint_of(
    lists: dict[str, Shortlist],
    listed: Collection[str],
    pool: str | None,
    writer: Writer,
    snapshot: MirrorSnapshot,
    session: SessionState,
) -> Hint:
    """`listed` are the unscored rows, which are candidates for every query. `pool` has the keys that were searched."""
    payload = {"lists": lists, "pool": pool, "enable_indexscan": session.enable_indexscan}
    if listed:
        payload["unscored"] = writer.search.column.key.literal(listed)
    return Hint(payload, session.rules, [snapshot])
