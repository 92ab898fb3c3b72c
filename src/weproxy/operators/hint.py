"""The envelope in which an operator's results reach a statement. `weproxy.hint` checks it there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import orjson

from weproxy.operators.backend import Request
from weproxy.operators.snapshot import MirrorSnapshot

SETTINGS = 100  # in which hints can wait, as in weproxy.leave_hint


class Hint(NamedTuple):
    payload: Mapping[str, object]
    rules: str  # the version that it was worked out under
    snapshots: Sequence[MirrorSnapshot]

    def message(self, ticket: int, retries: bool = False) -> bytes:
        """A miss is reported under the `ticket`. If the proxy `retries`, Postgres then need not search for itself."""
        message = {
            "on_miss": {"ticket": ticket, "retries": retries},
            "rules": self.rules,
            "mirrors": [snapshot.described for snapshot in self.snapshots],
            **self.payload,
        }
        if changed := [key for snapshot in self.snapshots for key in snapshot.changed]:
            message["changed"] = changed
        return orjson.dumps(message)

    def delivery(self, ticket: int) -> Request:
        """Leaves it in a setting, for a statement that takes no parameter of ours."""
        return Request.of("SELECT weproxy.leave_hint($1, $2)", ticket, self.message(ticket))


def left_hint(ticket: int | str) -> str:
    """The SQL that takes it from there."""
    return f"weproxy.hint(weproxy.left_hint({ticket}))"
