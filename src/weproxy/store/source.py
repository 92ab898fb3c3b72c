"""Read a space from Postgres, for its mirror."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

from weproxy.store.mirror import Content, Version
from weproxy.store.rows import Oddity, SentRow, decode_rows
from weproxy.store.upstream import AsyncConnection, fetch_value

MOST_DIMENSIONS = 4096

_BATCH_BYTES = 2 << 20
_DESCRIBE = """
    SELECT s.id, s.name, s.identity::text, s.dimensions, s.tick, weproxy.shape(s), pg_current_snapshot()::text,
           (SELECT sum(greatest(reltuples, 0))::bigint FROM pg_class
            WHERE relkind = 'r' AND (oid = relation OR oid IN (SELECT relid FROM pg_partition_tree(relation)))),
           relation::text, quote_ident(key_column), key_type, sent, vector_type = 'halfvec', is_attached,
           EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id)
    FROM weproxy.spaces s, weproxy.layout(s) WHERE s.id = $1
"""
_IS_IN_THE_WAY = (
    "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))"
)


class Unmirrorable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Source:
    """A space as one snapshot sees it. Its methods take a connection that is still in that snapshot."""

    id: int
    name: str
    identity: str
    dimensions: int  # that its indexes have
    tick: int
    shape: str
    snapshot: str
    estimated_rows: int | None
    table: str
    key: str
    key_type: str
    sent: str
    is_half: bool
    is_attached: bool
    is_readable: bool

    @classmethod
    async def describe(cls, connection: AsyncConnection, space: int) -> "Source":
        row = await (await connection.execute(_DESCRIBE, [space])).fetchone()
        if row is None:
            raise Unmirrorable("the space has been dropped")
        return cls(*row)

    def check(self, role: str) -> None:
        remedy = "; run weproxy attach again" * self.is_attached
        if not (self.key_type and self.sent):
            raise Unmirrorable(f'the table of space "{self.name}" has lost or changed its key or its vectors{remedy}')
        if not self.is_readable:
            raise Unmirrorable(f"""the proxy's role "{role}" may not read all of space "{self.name}\"""")
        if not self.shape:
            cause = "a partition is locked, or " * self.is_attached + "its triggers are off"
            raise Unmirrorable(f'changes to space "{self.name}" are not tracked, as {cause}{remedy}')

    async def width(self, connection: AsyncConnection) -> int:
        query = "SELECT coalesce(weproxy.width(relation, vector_column), dimensions) FROM weproxy.spaces WHERE id = $1"
        width: int = await fetch_value(connection, query, self.id)
        if width > MOST_DIMENSIONS:
            raise Unmirrorable(f'space "{self.name}" has more than {MOST_DIMENSIONS:,} dimensions')
        return width

    async def batches(self, connection: AsyncConnection, width: int) -> AsyncIterator[Sequence[SentRow]]:
        async with connection.cursor("mirror", binary=True) as cursor:
            await cursor.execute(self._select)
            while rows := await cursor.fetchmany(_BATCH_BYTES // (4 * width + 200)):
                yield rows
                if await fetch_value(connection, _IS_IN_THE_WAY):  # the table's writers would queue behind that one
                    raise Unmirrorable(f'copying space "{self.name}" gave way to a statement that locks its table')

    async def rows(self, connection: AsyncConnection, keys: list[str]) -> Sequence[SentRow]:
        query = f"{self._select} WHERE {self.key} = ANY ($1::text[]::{self.key_type}[])"
        return await (await connection.execute(query, [keys], binary=True)).fetchall() if keys else []

    def contents(self, keys: Sequence[str], rows: Sequence[SentRow], width: int) -> dict[str, Content]:
        """What `rows` say of each key."""
        decoded, found = decode_rows(rows, width, self.is_half), dict[str, Content]()
        for key, content in (*zip(decoded.keys, decoded.vectors, strict=True), *decoded.odd):
            found[key] = Oddity.IRREGULAR if key in found else content
        return dict.fromkeys(keys) | found

    async def unseen(self, connection: AsyncConnection, version: Version, most: int) -> list[str] | None:
        query = "SELECT weproxy.unseen($1, $2, $3, $4, $5)"
        changed: list[str] | None = await fetch_value(
            connection, query, self.id, version.snapshot, version.tick, version.shape, most
        )
        return changed

    @property
    def _select(self) -> str:
        return f"SELECT concat({self.key}), {self.sent} FROM {self.table}"
