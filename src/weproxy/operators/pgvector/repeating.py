"""Repeat a statement's searches as they were planned, for other query vectors."""

import time
from base64 import b64decode
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from weproxy.errors import NotAccelerated
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.kept import Searched
from weproxy.mirror.mirror import Mirror
from weproxy.operators.access import index_scan
from weproxy.operators.describing import SessionState
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint
from weproxy.operators.operator import Mirrored, Plans, Repetition
from weproxy.operators.pgvector.arguments import query_vectors, row_counts, valid_thresholds
from weproxy.operators.pgvector.filters import Identities, RepeatingFilters
from weproxy.operators.pgvector.probes import Prober, Probes
from weproxy.operators.pgvector.searches import Search
from weproxy.operators.pgvector.shortlists import Shortlist, Shortlister, digest_of, unscored_rows
from weproxy.operators.pgvector.writing import Form, Writer, restricted
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.operators.values import Values
from weproxy.planner.nearest import Option, scan_seconds
from weproxy.planner.plans import Plan, patience_for_mirror
from weproxy.postgres.vectors import sent_size
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Placeholder
from weproxy.sql.splice import Edits


class _Inputs(NamedTuple):
    """Of one search, in one execution."""

    vectors: Sequence[bytes]
    snapshot: MirrorSnapshot
    identities: Identities = ()
    kept: Searched | None = None


class Policy(NamedTuple):
    """What a hint needs under row-level security; see 11_policies.sql."""

    secret: Mapping[str, str]
    stops_at: int | None  # so many visible rows are enough
    plan: tuple[str, Plan]

    def applied_to(self, hint: Hint) -> Hint:
        return hint._replace(payload={**hint.payload, "pass": self.secret, "stops_at": self.stops_at})


@dataclass(frozen=True)
class PlannedSearch:
    writer: Writer
    follower: SpaceFollower
    mirrored: Mirrored
    width: int
    counts: Sequence[int] | None  # its LIMIT and OFFSET, if it has an order
    option: Option
    proven: int  # the rows that the kernel's scores must prove; 0 if a filter may drop any
    filters: RepeatingFilters | None
    owner: Hashable  # of kept sets
    kept: tuple[int, ...]  # the conditions whose set it searches
    patience: int | None  # see nearest.patience
    matches_user_index: bool  # its recall was chosen for the session's settings of that
    fetches_vector: bool
    policy: Policy | None = None
    _listers: WeakKeyDictionary[Mirror, Shortlister] = field(default_factory=WeakKeyDictionary, compare=False)

    def read(self, values: Values) -> _Inputs | None:
        """None unless the values still fit the plan."""
        if (mirror := self.follower.mirror) is None or (vectors := self._vectors(values)) is None:
            return None
        snapshot = MirrorSnapshot(self.follower, mirror, mirror.described_for_any_snapshot)
        if not (filters := self.filters):
            return _Inputs(vectors, snapshot)
        kept = filters.find(self.owner, identities := filters.identities(values), mirror)
        if (kept.conditions if kept else ()) != self.kept or (kept and kept.rows.is_due_for_review(mirror)):
            return None
        if self.patience and filters.due(self.owner, identities, mirror, self.patience, self.kept):
            return None
        return _Inputs(vectors, snapshot, identities, kept and kept.rows.within(mirror))

    async def fetch_vector(self, values: Values, execution: ExecutionContext) -> bytes:
        """It may be outdated when the statement runs, which then finds no hint for its own vector."""
        replies = await Prober(values, execution, ticket=0).ask(Probes.of(self.writer).queries, most=2)
        vectors = [*map(b64decode, replies)]
        if [*map(len, vectors)] != [sent_size(self.width, self.writer.search.traced.is_half)]:
            raise NotAccelerated("it has not just one vector to search for")
        return vectors[0]

    def shortlister(self, snapshot: MirrorSnapshot, kept: Searched | None) -> Shortlister:
        mirror, search = snapshot.mirror, self.writer.search
        if kept:
            self.follower.kept_sets_used_at = time.monotonic()
        elif lister := self._listers.get(mirror):
            return lister
        searched = kept or Searched.whole(mirror, search.traced.metric)
        listed = unscored_rows(search, self.writer.thresholds, searched)
        if listed is None or mirror.base.signature != self.mirrored.signature:
            raise NotAccelerated("its table has changed")
        lister = Shortlister.of(search, snapshot, search.traced.is_half, searched, listed)
        lister = lister.for_a_policy(bool(self.writer.thresholds)) if self.policy else lister
        return lister if kept else self._listers.setdefault(mirror, lister)

    def _vectors(self, values: Values) -> Sequence[bytes] | None:
        """None unless the values fit. A scan needs no vectors, and one that is to be fetched is left out."""
        if self.writer.form is Form.SCAN:
            return ()
        search = self.writer.search
        try:
            fits = valid_thresholds(search, values) == self.writer.thresholds
        except NotAccelerated:
            return None
        if not fits or (self.counts is not None and row_counts(search, values) != self.counts):
            return None
        return () if self.fetches_vector else query_vectors(search, values, self.width) or None


@dataclass(frozen=True)
class RepeatedSearches:
    searches: Sequence[PlannedSearch]
    session: SessionState
    plans: Plans | None  # if they differ from the first execution's
    can_run_as_written = True

    @cached_property
    def asks(self) -> bool:
        return any(planned.fetches_vector for planned in self.searches)

    @property
    def mirrored(self) -> Sequence[Mirrored]:
        return [planned.mirrored for planned in self.searches]

    @property
    def arguments(self) -> Collection[Placeholder]:
        constants = (constant for planned in self.searches for constant in planned.writer.search.constant_queries)
        return [constant.placeholder for constant in constants if constant.placeholder]

    def rewrite(self, hints: Sequence[str], tokens: Sequence[Token]) -> Edits:
        return restricted([planned.writer for planned in self.searches], hints, tokens)

    def start(self, values: Values, execution: ExecutionContext) -> Repetition | None:
        if (inputs := self._read(values)) is None:
            return None
        if self.searches[0].follower.is_worth_awaiting:
            return self._run_when_current(inputs, values, execution)
        return self._run(inputs, values, execution)

    def _read(self, values: Values) -> Sequence[_Inputs] | None:
        inputs = [found for planned in self.searches if (found := planned.read(values))]
        return inputs if len(inputs) == len(self.searches) else None

    async def _run_when_current(
        self, inputs: Sequence[_Inputs], values: Values, execution: ExecutionContext
    ) -> tuple[list[Hint | None], Plans | None]:
        first, rows = self.searches[0], inputs[0].snapshot.mirror.everything.size
        if seconds := patience_for_mirror(seconds_alone(first.writer.search, rows, first.width)):
            await execution.wait(first.follower.built(), seconds)
        return await self._run(self._read(values) or inputs, values, execution)

    async def _run(
        self, inputs: Sequence[_Inputs], values: Values, execution: ExecutionContext
    ) -> tuple[list[Hint | None], Plans | None]:
        hints = list[Hint | None]()
        for planned, (vectors, snapshot, identities, kept) in zip(self.searches, inputs, strict=True):
            if planned.filters and planned.patience:
                planned.filters.note(identities)
            if planned.writer.form is Form.SCAN:
                hints.append(None)
                continue
            vectors = [await planned.fetch_vector(values, execution)] if planned.fetches_vector else vectors
            lister, option = planned.shortlister(snapshot, kept), planned.option
            scan = index_scan(option.path, snapshot)
            work = partial(lister.shortlists, vectors, option.depth, planned.proven, execution.threads, scan)
            is_brief = len(vectors) == 1 and lister.is_brief(option, scan)
            found = work() if is_brief else await execution.finish_search(execution.start_search(work))
            lists = {digest_of(sent): shortlist for sent, shortlist in zip(vectors, found, strict=True) if shortlist}
            if None in found:
                raise NotAccelerated("its vector is zero, or too many rows are equally near")
            search, session = planned.writer.search, self.session
            hint = hint_of(lists, lister.listed, lister.searched, search, snapshot, session, planned.matches_user_index)
            hints.append(planned.policy.applied_to(hint) if planned.policy else hint)
        return hints, self.plans


def hint_of(
    lists: dict[str, Shortlist],
    listed: Collection[str],
    searched: Searched,
    search: Search,
    snapshot: MirrorSnapshot,
    session: SessionState,
    matches_user_index: bool = False,
) -> Hint:
    """`listed` are the unscored rows, which are candidates for every query."""
    payload = {"lists": lists, "enable_indexscan": session.enable_indexscan}
    if listed:
        payload["unscored"] = search.column.key.literal(listed)
    if matches_user_index:
        payload["index_settings"] = session.index_settings
    return Hint(
        payload, session.rules, [snapshot._replace(described=searched.described) if searched.described else snapshot]
    )


def seconds_alone(search: Search, rows: int, width: int) -> float:
    """0 if Postgres may answer at once, by a filter's index or a vector index."""
    is_scan = not search.is_filtered and not search.can_use_an_index
    return scan_seconds(rows, width, sent_size(width, False)) if is_scan else 0
