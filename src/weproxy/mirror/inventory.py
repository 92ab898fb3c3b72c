"""One look at all of a database's spaces: which there are, and which have changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, starmap

from weproxy.planner.facts import IndexName
from weproxy.postgres.pool import Transaction
from weproxy.schema import release
from weproxy.schema.release import Installed
from weproxy.sql.catalog import AttachedColumn

Listing = Mapping[str, IndexName]
"""A space's indexes by identity."""

_SPACES = """
    SELECT id, concat(weproxy.shape(s), ' ', EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id)),
           EXISTS (SELECT FROM weproxy.readable_changes
                   WHERE space = s.id AND of_vectors AND xid >= pg_snapshot_xmax(last))
             OR EXISTS (SELECT FROM weproxy.readable_changes WHERE space = s.id AND of_vectors AND xid = ANY (running)),
           (SELECT json_object_agg(identity, ARRAY[name, kind] ORDER BY name) FROM weproxy.readable_indexes
            WHERE space = s.id)
    FROM weproxy.spaces s, CAST($1::text AS pg_snapshot) last, coalesce(ARRAY(SELECT pg_snapshot_xip(last))) running
"""
_ATTACHED = """
    SELECT s.id, s.name, c.relname, key_column, key_type, vector_column, vector_type = 'halfvec',
           extnamespace::regnamespace::text,
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'vector'),
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'halfvec')
    FROM weproxy.spaces s JOIN pg_class c ON c.oid = relation, weproxy.layout(s), pg_extension
    WHERE is_attached AND extname = 'vector' AND key_type IS NOT NULL AND vector_type IS NOT NULL
"""
# After a failover behind a pooler, the connection stays and only the server changes.
_MOMENT = """
    SELECT pg_current_snapshot()::text, extract(epoch FROM pg_postmaster_start_time())::text,
           has_function_privilege('public', 'pg_advisory_xact_lock_shared(bigint)', 'EXECUTE')
             AND has_function_privilege('public', 'pg_try_advisory_xact_lock_shared(bigint)', 'EXECUTE')
"""

_revisions = count(1)


@dataclass(frozen=True)
class SpaceState:
    revision: int  # it differs whenever a mirror may need an update
    condition: str  # what can change without a log entry
    indexes: Listing


@dataclass(frozen=True)
class Inventory:
    fault: str = ""  # why the last look failed. All else is then from the one before.
    is_installed: bool = True  # taken to be so if the proxy could never look, as clients may
    installed: Installed | None = None
    spaces: Mapping[int, SpaceState] = field(default_factory=dict)
    attached: Mapping[str, Sequence[AttachedColumn]] = field(default_factory=dict)  # by the bare name of their table
    snapshot: str = ""
    server: str = ""
    allows_advisory_locks: bool = False

    @property
    def is_of_another_release(self) -> bool:
        return self.installed is not None and not self.installed.is_ours

    @property
    def can_be_followed(self) -> bool:
        return not self.fault and not self.is_of_another_release


async def look(transaction: Transaction, before: Inventory) -> Inventory:
    """It is `before` itself if nobody has committed anything since."""
    ((snapshot, server, allows_locks),) = await transaction.fetch(_MOMENT)
    if before.fault or server != before.server:
        before = replace(before, snapshot="")
    if snapshot == before.snapshot:
        return before
    if not await transaction.value(release.IS_INSTALLED):
        return Inventory(is_installed=False, snapshot=snapshot, server=server)
    installed = Installed(*(await transaction.fetch(release.installed_query()))[0])
    now = Inventory(installed=installed, snapshot=snapshot, server=server, allows_advisory_locks=allows_locks)
    if not installed.is_ours:
        return replace(now, spaces=before.spaces, attached=before.attached)
    spaces, is_in_step = {}, before.snapshot and before.can_be_followed
    for space, condition, has_changes, indexes in await transaction.fetch(_SPACES, before.snapshot or snapshot):
        old = before.spaces.get(space) if is_in_step and not has_changes else None
        revision = old.revision if old and old.condition == condition else next(_revisions)
        spaces[space] = SpaceState(
            revision, condition, {key: IndexName(*index) for key, index in (indexes or {}).items()}
        )
    attached: dict[str, list[AttachedColumn]] = {}
    for column in starmap(AttachedColumn, await transaction.fetch(_ATTACHED)):
        attached.setdefault(column.table, []).append(column)
    return replace(now, spaces=spaces, attached=attached)
