"""A context's store, as one execution's transaction sees it."""

import asyncio
from base64 import b64encode
from collections.abc import Collection, Mapping, Sequence
from hashlib import sha256
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import orjson
from cachetools import TTLCache

from weproxy.errors import NotAccelerated
from weproxy.index.arrays import slices
from weproxy.kernels.jit import Floats
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror, Selection
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.backend import Request
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.snapshot import Inspection, MirrorSnapshot, NothingBeside
from weproxy.planner import plans
from weproxy.postgres.vectors import Anomaly, DecodedRows, decode_vectors
from weproxy.protocol.messages import Parameter

Vectors = dict[str, Floats | None]
"""None for a text that is known to have no vector."""

_LONGEST_OWN_KEY = 48  # bytes
_SLICE_WORDS = 1024
_MOST_ON_THE_LOOP = 500  # values
_UNLESS_STAMPED = " WHERE (weproxy.store_stamp($2) OPERATOR(pg_catalog.=) weproxy.decoded($3)) IS NOT TRUE"

_Seen = tuple[Mapping[str, Any], MirrorSnapshot | None]

_last_seen: TTLCache[SpaceFollower, _Seen] = TTLCache(100, 60)  # an entry keeps its mirror's files from being freed


def value_key(value: str) -> str:
    """As `weproxy.value_key` has it."""
    encoded = value.encode()
    if len(encoded) <= _LONGEST_OWN_KEY and value[:1] != "#":
        return value
    return "#" + b64encode(sha256(encoded).digest())[:22].decode()


class Located(NamedTuple):
    """Where the vectors of some values are."""

    mirrored: dict[str, str]  # with their keys
    loose: Vectors
    missing: list[str]

    def selected(self, mirror: Mirror) -> Selection:
        selection = Selection(mirror)
        selection.add_keys([value for value, key in self.mirrored.items() if value == key])
        for value, source in (*self.mirrored.items(), *self.loose.items()):
            if source is not None and not (isinstance(source, str) and source == value):
                selection.add(value, source)
        return selection

    def units(self, values: Sequence[str], mirror: Mirror) -> Floats:
        """With a zero row for each value that has no vector."""
        units = mirror.units_of([self.mirrored.get(value, "#") for value in values])
        for row, value in enumerate(values if self.loose else ()):
            if (vector := self.loose.get(value)) is not None:
                units[row] = vector / np.linalg.norm(vector)
        return units


class Store:
    def __init__(self, space: int, rules: str, execution: ExecutionContext, mirrors: Mirrors) -> None:
        """`rules` is the version that the statement was bound under."""
        self.state: Mapping[str, Any] = {}  # see weproxy.store_state; empty until it is opened
        self.follower = mirrors.follower(space)
        self._rules, self._execution, self._mirrors = rules, execution, mirrors
        self._snapshot: MirrorSnapshot | None = None
        self._fetched: Vectors = {}  # by key

    @property
    def is_usable(self) -> bool:
        return bool(self.state["is_usable"])

    @property
    def has_mirror(self) -> bool:
        return self._snapshot is not None

    @property
    def seen(self) -> object:
        """For `weproxy.unstored_keys`."""
        keys: dict[str, list[str]] = {}
        for source, key in self.state["keys"]:
            keys.setdefault(str(source), []).append(key)
        return self.state["seen"] | {"keys": keys}

    def snapshot(self, width: int) -> MirrorSnapshot:
        """Without a mirror that the transaction can use, it has an empty one."""
        return self._snapshot or MirrorSnapshot(self.follower, Mirror.empty(self.follower.space, width), None)

    async def open(self, queries: int) -> None:
        """So many `queries` will search it."""
        if self.state:
            return
        last = _last_seen.get(self.follower)
        stamp = last[0]["stamp"] if last and last[1] and last[1].mirror is self.follower.mirror else None
        try:
            state, snapshot = await self._ask(queries, stamp or "")
            _last_seen[self.follower] = state, snapshot
        except NothingBeside:
            assert last
            state, snapshot = last
        self._execution.limit_unless_limited(state["timeout"])
        if state["rules"] != self._rules and self._execution.is_cached:
            raise NotAccelerated("the rules or the role's rights have changed")
        self.state, self._snapshot = state, snapshot
        if self.is_usable and state["keys"] != []:
            self._execution.detach(self._mirrors.embed_soon())

    async def pending_among(self, words: Collection[str]) -> Sequence[Any] | None:
        """For a store that lags too far behind for its state to list all that is pending."""
        ((reply,),) = await self._execution.fetch(self._request(words=[*words]))
        return orjson.loads(reply or b"")["pending"]  # type: ignore[no-any-return]

    async def locate(self, values: Collection[str]) -> Located:
        """As they are stored, whether or not their rows have changed since."""
        if not self.is_usable:
            return Located({}, {}, [*values])
        is_brief = len(values) <= _MOST_ON_THE_LOOP
        mirrored, unsure, missing = self._sort(values) if is_brief else await asyncio.to_thread(self._sort, values)
        await self._fetch(unsure.values())
        loose = {value: self._fetched[key] for value, key in unsure.items() if key in self._fetched}
        return Located(mirrored, loose, missing + [value for value in unsure if value not in loose])

    async def current_mirror(self, replaced: Vectors) -> MirrorSnapshot:
        """With the transaction's stored vectors, but for the keys that are `replaced`."""
        if (snapshot := self._snapshot) is None:
            raise NotAccelerated(self.follower.fault or "the mirror of its stored values is being built")
        if not (snapshot.changed or replaced):
            return snapshot
        await self._fetch({*snapshot.changed} - replaced.keys())
        changes, mirror = {key: self._fetched.get(key) for key in snapshot.changed} | replaced, snapshot.mirror
        kept = {key: vector for key, vector in changes.items() if vector is not None}
        rows = DecodedRows([*kept], np.array([*kept.values()], np.float32).reshape(-1, mirror.base.width), [])
        return snapshot._replace(mirror=mirror.advanced(mirror.history, changes.keys(), rows), changed=())

    async def _ask(self, queries: int, stamp: str) -> _Seen:
        """Raises NothingBeside if the store still has that stamp."""

        def without_waiting(rows: int, _: int, changed: int | None) -> float:
            return plans.seconds_in_sql(queries, *[rows if changed is None else changed] * 2)

        plain, inspection = self._request(), Inspection(self.follower, self._execution)
        stamped = Parameter.of(self.follower.space), Parameter.of(stamp.encode())
        beside = Request(plain.sql + _UNLESS_STAMPED, [*plain.parameters, *stamped])
        try:
            snapshot, (reply,) = await inspection.take(without_waiting, beside)
        except NotAccelerated:
            ((reply,),) = await self._execution.fetch(plain)
            return orjson.loads(reply or b""), None
        state, mirror = orjson.loads(reply or b""), snapshot.mirror
        fits = mirror.base.width == state["width"] and not mirror.unscored[Anomaly.IRREGULAR].size
        return state, snapshot if state["is_usable"] and fits else None

    def _request(self, **more: object) -> Request:
        asked = {"space": self.follower.space, "most": plans.MOST_PENDING_ROWS, **more}
        return Request.of("SELECT weproxy.store_state($1)", orjson.dumps(asked))

    def _sort(self, values: Collection[str]) -> tuple[dict[str, str], dict[str, str], list[str]]:
        """Those that the mirror has, those that only Postgres can tell about, and those that are not stored."""
        keys = dict(zip(values, map(value_key, values), strict=True))
        if not (snapshot := self._snapshot):
            return {}, keys, []
        unsure = {value: key for value, key in keys.items() if key in snapshot.changed} if snapshot.changed else {}
        for value in unsure:
            del keys[value]
        missing = [*compress(keys, ~snapshot.mirror.has(keys.values()))]
        for value in missing:
            del keys[value]
        return keys, unsure, missing

    async def _fetch(self, keys: Collection[str]) -> None:
        wanted = [key for key in keys if key not in self._fetched]
        for some in slices(len(wanted), _SLICE_WORDS):
            asked = orjson.dumps({"space": self.follower.space, "words": wanted[some]})
            ((reply, sent),) = await self._execution.fetch(
                Request.of("SELECT * FROM weproxy.stored_vectors($1)", asked)
            )
            vectors = iter(decode_vectors(sent or b"", int.from_bytes((sent or b"\0\1")[:2])))
            self._fetched |= {key: next(vectors) if has_one else None for key, has_one in orjson.loads(reply or b"")}
