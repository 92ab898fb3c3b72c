"""One poll of all of a database's spaces: which there are, and which have changed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

from weproxy.mirror.definitions import Definitions, read_definitions
from weproxy.planner.facts import IndexName
from weproxy.postgres.pool import Transaction
from weproxy.schema import release
from weproxy.schema.release import InstalledSchema
from weproxy.sql.catalog import AttachedColumn
from weproxy.sql.keys import Key

IndexListing = Mapping[str, IndexName]
"""A space's indexes by identity."""

_SPACES = """
    SELECT id, concat(weproxy.signature(s), ' ', EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id)),
           ARRAY(SELECT kind FROM unnest('{true, false}'::boolean[]) kind
                 WHERE EXISTS (SELECT FROM weproxy.readable_changes
                               WHERE space = s.id AND of_vectors = kind AND xid >= pg_snapshot_xmax(last))
                    OR EXISTS (SELECT FROM weproxy.readable_changes
                               WHERE space = s.id AND of_vectors = kind AND xid = ANY (running))),
           (SELECT json_object_agg(identity, ARRAY[name, kind] ORDER BY name) FROM weproxy.readable_indexes
            WHERE space = s.id),
           (SELECT concat(floor(log(2, greatest(reltuples, 1)::numeric)), relacl, relowner, relrowsecurity,
                          relforcerowsecurity, (SELECT nspacl FROM pg_namespace WHERE oid = relnamespace),
                          ARRAY(SELECT attacl::text FROM pg_attribute WHERE attrelid = relation ORDER BY attnum),
                          ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = relation AND indisvalid ORDER BY 1))
            FROM pg_class WHERE oid = relation)
    FROM weproxy.spaces s, CAST($1::text AS pg_snapshot) last, coalesce(ARRAY(SELECT pg_snapshot_xip(last))) running
    WHERE contents <> 'texts'
"""
_ATTACHED = """
    WITH attached (id, name, relation, key_columns, key_types, vector_column, vector_type) AS (
      SELECT id, name, relation, weproxy.key_columns(s), key_types, vector_column, vector_type
      FROM weproxy.spaces s, weproxy.layout(s) WHERE is_attached
      UNION ALL  -- shards need no key, so the vector stands in for one
      SELECT 0, weproxy.column_name(relation, vector_column), relation, ARRAY[vector_column], ARRAY[''], vector_column,
             weproxy.vector_type(relation, vector_column)
      FROM weproxy.sharded_columns)
    SELECT id, name, c.relname, key_columns::text[], key_types, vector_column, vector_type = 'halfvec',
           extnamespace::regnamespace::text,
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'vector'),
           (SELECT oid FROM pg_type WHERE typnamespace = extnamespace AND typname = 'halfvec')
    FROM attached JOIN pg_class c ON c.oid = relation, pg_extension
    WHERE extname = 'vector' AND key_types IS NOT NULL AND vector_type IS NOT NULL ORDER BY 1, 2
"""
_RULES_AND_ROLES = """
    SELECT version, EXISTS (SELECT FROM weproxy.stores), (SELECT sum(hashtext(m::text)) FROM pg_auth_members m),
           (SELECT sum(hashtext(concat(oid, rolsuper, rolbypassrls))) FROM pg_roles
            WHERE rolsuper OR rolbypassrls OR NOT rolinherit)
    FROM weproxy.rules_seen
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
    revision_of_all: int  # and this one also when another column has changed
    condition: str  # what can change without a log entry
    indexes: IndexListing
    table: str  # what decides whether Postgres is faster: its size to a power of two, its rights and its own indexes


@dataclass(frozen=True)
class Inventory:
    fault: str = ""  # why the last poll failed. The other fields are then from the poll before.
    is_installed: bool = True  # assumed if the proxy could never poll, as clients may still reach the schema
    installed: InstalledSchema | None = None
    spaces: Mapping[int, SpaceState] = field(default_factory=dict)
    attached: Mapping[str, Sequence[AttachedColumn]] = field(default_factory=dict)  # by the bare name of their table
    definitions: Definitions = field(default_factory=Definitions)
    snapshot: str = ""
    server: str = ""
    allows_advisory_locks: bool = False
    is_asleep: bool = False  # no poll follows until a client is active
    rules: str = ""  # the version of the rules
    roles: object = None  # it differs when a role has gained or lost the rights of another
    has_stores: bool = False

    @property
    def planning_facts(self) -> object:
        """While these stay the same, a statement would be planned as before."""
        spaces = {space: (state.condition, state.table) for space, state in self.spaces.items()}
        server = self.installed, self.server, self.is_asleep
        return server, self.rules, self.roles, self.attached, self.definitions, spaces

    @cached_property
    def columns(self) -> Mapping[int, AttachedColumn]:
        """By their space."""
        return {column.space: column for columns in self.attached.values() for column in columns if column.space}

    def columns_behind(self, name: str) -> Sequence[AttachedColumn]:
        """Those that a table or view of this name may have."""
        spaces = self.definitions.views.get(name, ())
        return [*self.attached.get(name, ()), *(self.columns[space] for space in spaces if space in self.columns)]

    def may_reach_a_column(self, names: Collection[str | None]) -> bool:
        known = self.attached, self.definitions.views, self.definitions.searchers
        return not all(some.keys().isdisjoint(names) for some in known)

    @property
    def is_of_another_release(self) -> bool:
        return self.installed is not None and not self.installed.is_ours

    @property
    def can_be_followed(self) -> bool:
        return not self.fault and not self.is_of_another_release


async def read_inventory(transaction: Transaction, before: Inventory) -> Inventory:
    """Returns `before` itself if nobody has committed anything since."""
    ((snapshot, server, allows_locks),) = await transaction.fetch(_MOMENT)
    if before.fault or server != before.server:
        before = replace(before, snapshot="")
    if snapshot == before.snapshot:
        return replace(before, is_asleep=False) if before.is_asleep else before
    if not await transaction.value(release.IS_INSTALLED):
        return Inventory(is_installed=False, snapshot=snapshot, server=server)
    installed = InstalledSchema(*(await transaction.fetch(release.installed_query()))[0])
    now = Inventory(installed=installed, snapshot=snapshot, server=server, allows_advisory_locks=allows_locks)
    if not installed.is_ours:
        return replace(now, spaces=before.spaces, attached=before.attached)
    spaces, is_in_step = {}, before.snapshot and before.can_be_followed
    for space, condition, logs, indexes, table in await transaction.fetch(_SPACES, before.snapshot or snapshot):
        old, new = before.spaces.get(space) if is_in_step else None, next(_revisions)
        revisions = (new, new)
        if old and old.condition == condition and True not in logs:
            revisions = old.revision, new if logs else old.revision_of_all
        listing = {key: IndexName(*index) for key, index in (indexes or {}).items()}
        spaces[space] = SpaceState(*revisions, condition, listing, table)
    attached: dict[str, list[AttachedColumn]] = {}
    for space, name, table, columns, types, *rest in await transaction.fetch(_ATTACHED):
        column = AttachedColumn(space, name, table, Key(tuple(columns), tuple(types)), *rest)
        attached.setdefault(table, []).append(column)
    ((rules, has_stores, *roles),) = await transaction.fetch(_RULES_AND_ROLES)
    definitions = await read_definitions(transaction, attached, has_stores, before.definitions)
    now = replace(now, spaces=spaces, attached=attached, definitions=definitions)
    return replace(now, rules=rules, roles=roles, has_stores=has_stores)
