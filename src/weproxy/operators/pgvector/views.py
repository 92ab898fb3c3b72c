"""How a client's transaction sees the attached columns, and how that differs from their mirrors."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import orjson

from weproxy.mirror.follower import SpaceFollower
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.mirrors import Mirrors
from weproxy.operators.backend import Request
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.measures import FUNCTIONS, OPERATORS
from weproxy.operators.pgvector.searches import Sighting
from weproxy.operators.probing import NoHint
from weproxy.planner.plans import MOST_CHANGED_ROWS
from weproxy.sql.catalog import AttachedColumn

Named = tuple[str, AttachedColumn]
"""A table as the statement names it, and a column that it may turn out to have."""

_WORTH_AN_UPDATE, _WORTH_A_WAIT = 16, 200  # changed rows
_CATCH_UP_SECONDS, _RECOVERY_SECONDS = 2, 0.05


@dataclass(frozen=True)
class View:
    """Of one column."""

    follower: SpaceFollower
    mirror: Mirror
    token: str  # of the mirror's newest version that the transaction sees
    suspects: frozenset[str]  # keys on which the mirror and the statement may disagree
    current_in: str | None  # see weproxy.current_view
    allows_indexes: bool  # turning off enable_indexscan is pgvector's way to ask for exact rows

    def guard(self) -> dict[str, Any]:
        """What `weproxy.shortlists` checks."""
        return {"current_in": self.current_in, **self.mirror.described(MOST_CHANGED_ROWS, self.token)}


async def survey(
    named: Sequence[Named], sighting: Sighting, mirrors: Mirrors, execution: ExecutionContext
) -> dict[Named, View | str]:
    """Each column's view, or why it cannot be served. Those that turn out to be another table's are left out.

    It asks with the mirrors as they are, and again if one was far behind and could catch up.
    """
    followers = [mirrors.follower(column.space) for _, column in named]
    held = [follower.mirror for follower in followers]
    reply = await _ask(named, held, sighting, execution)
    for follower, found in zip(followers, reply["columns"], strict=True):
        if found and (found["unseen"] is None or len(found["unseen"]) > _WORTH_A_WAIT):
            await execution.wait(follower.catch_up(), _RECOVERY_SECONDS if follower.fault else _CATCH_UP_SECONDS)
        elif found and len(found["unseen"]) > _WORTH_AN_UPDATE and not follower.is_busy:
            execution.detach(follower.catch_up())
        else:
            continue
        if (latest := [other.mirror for other in followers]) != held:
            reply = await _ask(named, held := latest, sighting, execution)
            break
    views = zip(named, followers, held, reply["columns"], strict=True)
    return {name: _view(follower, mirror, found, reply) for name, follower, mirror, found in views if found is not None}


def unready(follower: SpaceFollower) -> str:
    return follower.fault or "the mirror of its column is being built"


async def _ask(
    named: Sequence[Named], held: Sequence[Mirror | None], sighting: Sighting, execution: ExecutionContext
) -> Any:
    columns = [
        {"table": table, "space": column.space, **(mirror.described(MOST_CHANGED_ROWS) if mirror else {})}
        for (table, column), mirror in zip(named, held, strict=True)
    ]
    first = named[0][1]
    message = orjson.dumps({"columns": columns, "schema": first.schema, "routines": _routines(sighting, first)})
    ((answer,),) = await execution.fetch(Request.of("SELECT weproxy.survey_columns($1)", message))
    reply = orjson.loads(answer or b"")
    if "error" in reply:
        raise NoHint("its table could not be examined", reply["error"])
    if not reply["is_pgvector"]:
        raise NoHint("the search path has another distance of that name before pgvector's, or pgvector was just moved")
    return reply


def _view(follower: SpaceFollower, mirror: Mirror | None, found: Any, reply: Any) -> View | str:
    if not found:
        return "the role may not read the key and the vector of every row"
    if mirror is None:
        return unready(follower)
    if (token := found["token"]) is None:
        return "the transaction's snapshot is older than the mirror of its column"
    suspects = frozenset((*(found["unseen"] or ()), *mirror.changed_since(token)))
    if found["unseen"] is None or len(suspects) > MOST_CHANGED_ROWS:
        return follower.fault or f"the transaction and the mirror differ in more than {MOST_CHANGED_ROWS:,} rows"
    return View(follower, mirror, token, suspects, reply["current_in"], reply["allows_indexes"])


@lru_cache(maxsize=512)
def _routines(sighting: Sighting, column: AttachedColumn) -> list[tuple[str, str]]:
    """The signature of each distance that the statement may use, without and with pgvector's schema."""
    kinds = ["vector", *["halfvec"] * (column.halfvec_type is not None)]
    signatures = (
        f"{name}({column.schema}.{kind},{column.schema}.{kind})"
        for name in sorted(sighting.words & {*OPERATORS, *FUNCTIONS})
        for kind in kinds
    )
    return [(signature, f"{column.schema}.{signature}") for signature in signatures]
