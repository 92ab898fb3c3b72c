"""The freshness check: how a client's transaction sees a space, and where that differs from its mirror."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import orjson

from weproxy.errors import NotAccelerated, Scope
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror
from weproxy.operators.backend import Request
from weproxy.operators.execution import ExecutionContext
from weproxy.planner import plans
from weproxy.protocol.messages import Row

_CATCH_UP_SECONDS, _RECOVERY_SECONDS = 2, 0.05  # the latter while the mirror has a fault


class MirrorSnapshot(NamedTuple):
    follower: SpaceFollower
    mirror: Mirror
    described: object  # the mirror, for weproxy.unseen
    changed: Collection[str] = ()  # keys on which the mirror and the transaction may disagree
    token: str = ""  # of the mirror's newest version that the transaction sees
    table: str = ""  # with its schema

    @classmethod
    def presumed(cls, follower: SpaceFollower) -> Self:
        """Without asking. The statement then finds the changed keys by itself."""
        if (mirror := follower.mirror) is None:
            raise unready(follower)
        return cls(follower, mirror, mirror.described_for_any_snapshot)


class UnderPolicy(Exception):
    """Row-level security applies to the role, which may therefore not ask how the mirror differs."""

    def __init__(self, snapshot: MirrorSnapshot) -> None:
        self.snapshot = snapshot


def unready(follower: SpaceFollower) -> NotAccelerated:
    return NotAccelerated(follower.fault or "the mirror of its space is being built", Scope.STATEMENT)


class Inspection:
    """Asks Postgres about one space, as often as one execution needs. All answers are about the same mirror."""

    def __init__(
        self, follower: SpaceFollower, execution: ExecutionContext, naming: Mapping[str, object] | None = None
    ) -> None:
        """`naming` says how the statement names the space's table, if it does; see weproxy.inspect."""
        self.snapshot: MirrorSnapshot | None = None
        self._follower, self._execution, self._naming = follower, execution, naming or {}

    async def take(self, queries: int, beside: Request | None = None) -> tuple[MirrorSnapshot, Row]:
        """`beside` runs in the same Postgres snapshot, and gives the row. Each changed key costs every query."""
        mirror = self.snapshot.mirror if self.snapshot else self._follower.mirror
        reply, row = await self._ask(mirror, beside)
        if not self.snapshot and await self._has_caught_up(mirror, reply["keys"], queries):
            reply, row = await self._ask(mirror := self._follower.mirror, beside)
        if mirror is None or (self._follower.fault and reply["keys"] is None):
            raise unready(self._follower)
        if (token := reply["token"]) is None:
            raise NotAccelerated("the transaction's snapshot is older than the mirror of its space")
        known = self.snapshot.changed if self.snapshot else mirror.changed_since(token)
        changed = {*known, *(reply["keys"] or ())}
        if reply["keys"] is None or len(changed) > plans.MOST_CHANGED_ROWS:
            raise NotAccelerated(f"the transaction and the mirror differ in more than {plans.MOST_CHANGED_ROWS:,} rows")
        described = mirror.described(plans.MOST_CHANGED_ROWS, token)
        self.snapshot = MirrorSnapshot(self._follower, mirror, described, changed, token, reply["table"])
        return self.snapshot, row

    async def take_following_all_columns(self) -> MirrorSnapshot:
        """Anew, once the mirror has a version from which it follows the changes to other columns too."""
        self._follower.kept_sets_used_at, self.snapshot = time.monotonic(), None
        await self._execution.wait(self._follower.catch_up(), _CATCH_UP_SECONDS)
        return (await self.take(queries=1))[0]

    async def _has_caught_up(self, mirror: Mirror | None, unseen: Collection[str] | None, queries: int) -> bool:
        follower = self._follower
        if unseen is None or plans.waits_for_changes(queries, len(unseen)):
            await self._execution.wait(follower.catch_up(), _RECOVERY_SECONDS if follower.fault else _CATCH_UP_SECONDS)
            if not self._naming and plans.waits_for_mirror(queries, follower.estimated_rows):
                await self._execution.wait(follower.built())  # Postgres scans a table far faster than it ranks words
        elif len(unseen) > plans.WORTH_AN_UPDATE:
            follower.start_catching_up()
        return follower.mirror is not mirror

    async def _ask(self, mirror: Mirror | None, beside: Request | None) -> tuple[dict[str, Any], Row]:
        token = self.snapshot.token if self.snapshot else None
        described = mirror.described(plans.MOST_CHANGED_ROWS, token) if mirror else {"space": self._follower.space}
        request = Request.of("SELECT weproxy.inspect($1)", orjson.dumps({**described, **self._naming}))
        if beside:
            sql = f"SELECT weproxy.inspect(${len(beside.parameters) + 1}), * FROM ({beside.sql}) beside"
            request = Request(sql, [*beside.parameters, *request.parameters])
        ((answer, *row),) = await self._execution.fetch(request)
        if not (reply := orjson.loads(answer or b"")):
            raise NotAccelerated("the role may not read the key and the vector of every row", Scope.SESSION)
        if table := reply.get("under_policy"):
            raise UnderPolicy(MirrorSnapshot.presumed(self._follower)._replace(table=table))
        if "error" in reply:
            raise NotAccelerated("its table could not be examined", detail=reply["error"])
        return reply, row
