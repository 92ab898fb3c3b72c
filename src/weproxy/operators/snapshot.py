"""The freshness check: how a client's transaction sees a space, and where that differs from its mirror."""

import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import orjson

from weproxy.errors import NotAccelerated, Scope
from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror
from weproxy.operators.backend import Request
from weproxy.operators.execution import ExecutionContext
from weproxy.planner import plans
from weproxy.protocol.messages import Row

_RECOVERY_SECONDS = 0.05  # the longest wait for a mirror that has a fault
_FORCED_SECONDS = 10  # and under always_accelerate, which is not about speed
_KEEPING_SECONDS = 0.02  # and before a filter's rows are fetched, which takes longer

WithoutWaiting = Callable[[int, int, int | None], float]
"""The seconds that Postgres would need, given the table's rows, their width, and the changed rows if they are known."""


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


class NothingBeside(Exception):
    """The query beside an inspection has given no row, so Postgres has skipped the inspection too."""


def unready(follower: SpaceFollower) -> NotAccelerated:
    return NotAccelerated(
        follower.fault or "the mirror of its space is being built, or is catching up", Scope.STATEMENT
    )


class Inspection:
    """Asks Postgres about one space, as often as one execution needs. All answers are about the same mirror."""

    def __init__(
        self, follower: SpaceFollower, execution: ExecutionContext, naming: Mapping[str, object] | None = None
    ) -> None:
        """`naming` says how the statement names the space's table, if it does; see weproxy.inspect."""
        self.snapshot: MirrorSnapshot | None = None
        self._follower, self._execution, self._naming = follower, execution, naming or {}

    async def take(self, without_waiting: WithoutWaiting, beside: Request | None = None) -> tuple[MirrorSnapshot, Row]:
        """`beside` runs in the same Postgres snapshot, and gives the row."""
        mirror = self.snapshot.mirror if self.snapshot else self._follower.mirror
        reply, row = await self._ask(mirror, beside)
        if not self.snapshot and await self._has_caught_up(mirror, reply["keys"], without_waiting):
            reply, row = await self._ask(mirror := self._follower.mirror, beside)
        if mirror is None or (self._follower.fault and reply["keys"] is None):
            raise unready(self._follower)
        if (token := reply["token"]) is None:
            raise NotAccelerated("the transaction's snapshot is older than the mirror of its space")
        known = self.snapshot.changed if self.snapshot else mirror.history.changed_since(token)
        changed = {*known, *(reply["keys"] or ())}
        if reply["keys"] is None or len(changed) > plans.MOST_CHANGED_ROWS:
            raise NotAccelerated(f"the transaction and the mirror differ in more than {plans.MOST_CHANGED_ROWS:,} rows")
        described = mirror.described(plans.MOST_CHANGED_ROWS, token)
        self.snapshot = MirrorSnapshot(self._follower, mirror, described, changed, token, reply["table"])
        return self.snapshot, row

    async def take_following_all_columns(self) -> MirrorSnapshot:
        """Anew, once the mirror has a version from which it follows the changes to other columns too."""
        self._follower.kept_sets_used_at, self.snapshot = time.monotonic(), None
        is_forced = self._execution.settings.always_accelerate
        await self._execution.wait(self._follower.catch_up(), _FORCED_SECONDS if is_forced else _KEEPING_SECONDS)
        return (await self.take(lambda *_: 0))[0]

    async def _has_caught_up(
        self, mirror: Mirror | None, unseen: Collection[str] | None, without_waiting: WithoutWaiting
    ) -> bool:
        follower, changed = self._follower, None if unseen is None else len(unseen)
        if changed == 0:
            return False
        rows, width = (mirror.everything.size, mirror.base.width) if mirror else follower.estimated_shape
        seconds = plans.patience_for_mirror(without_waiting(rows, width, changed))
        if self._execution.settings.always_accelerate and (changed is None or changed > plans.WORTH_AN_UPDATE):
            seconds = max(seconds, _FORCED_SECONDS)
        if seconds and follower.fault:
            await self._execution.wait(follower.catch_up(), min(seconds, _RECOVERY_SECONDS))
        if seconds and not follower.fault:
            await self._execution.wait(follower.current(), seconds)
        elif changed is None or changed > plans.WORTH_AN_UPDATE:
            follower.start_catching_up()
        return follower.mirror is not mirror

    async def _ask(self, mirror: Mirror | None, beside: Request | None) -> tuple[dict[str, Any], Row]:
        token = self.snapshot.token if self.snapshot else None
        described = mirror.described(plans.MOST_CHANGED_ROWS, token) if mirror else {"space": self._follower.space}
        request = Request.of("SELECT weproxy.inspect($1)", orjson.dumps({**described, **self._naming}))
        if beside:
            sql = f"SELECT weproxy.inspect(${len(beside.parameters) + 1}), * FROM ({beside.sql}) beside"
            request = Request(sql, [*beside.parameters, *request.parameters])
        if not (rows := await self._execution.fetch(request)):
            raise NothingBeside
        ((answer, *row),) = rows
        if not (reply := orjson.loads(answer or b"")):
            raise NotAccelerated("the role may not read the key and the vector of every row", Scope.SESSION)
        if table := reply.get("under_policy"):
            raise UnderPolicy(MirrorSnapshot.presumed(self._follower)._replace(table=table))
        if "error" in reply:
            raise NotAccelerated("its table could not be examined", detail=reply["error"])
        return reply, row
