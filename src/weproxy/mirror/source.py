"""Read a space from Postgres, for its mirror."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass

import orjson

from weproxy.mirror.mirror import MOST_TOUCHED, Content, Mirror
from weproxy.postgres.pool import Transaction
from weproxy.postgres.vectors import MOST_DIMENSIONS, Anomaly, SentRow, decode_rows
from weproxy.sql.keys import Key
from weproxy.sql.lexer import quoted

_BATCH_BYTES = 2 << 20
_DESCRIBE = """
    SELECT s.id, s.name, s.identity::text, s.dimensions, weproxy.signature(s),
           (SELECT sum(greatest(reltuples, 0))::bigint FROM pg_class
            WHERE relkind = 'r' AND (oid = relation OR oid IN (SELECT relid FROM pg_partition_tree(relation)))),
           relation::text, weproxy.key_columns(s)::text[], key_types, weproxy.key_sql(s, 'mirrored'),
           quote_ident(vector_column), sent, vector_type = 'halfvec', is_attached,
           EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id), current_user::text
    FROM weproxy.spaces s, weproxy.layout(s) WHERE s.id = $1
"""
_IS_BLOCKING = (
    "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))"
)


class Unmirrorable(Exception):
    """The message says why."""


@dataclass(frozen=True)
class SpaceSource:
    """A space as one snapshot sees it. Its methods take the transaction that has that snapshot."""

    id: int
    name: str
    identity: str
    dimensions: int  # the width that its indexes were built for
    signature: str
    estimated_rows: int | None
    table: str
    key_columns: Sequence[str]
    key_types: Sequence[str]
    key_text: str
    vector: str
    sent: str
    is_half: bool
    is_attached: bool
    is_readable: bool
    role: str

    @classmethod
    async def describe(cls, transaction: Transaction, space: int) -> "SpaceSource":
        if not (rows := await transaction.fetch(_DESCRIBE, space)):
            raise Unmirrorable("the space has been dropped")
        return cls(*rows[0])

    def check(self) -> None:
        remedy = "; run weproxy attach again" * self.is_attached
        if not (self.key_types and self.sent):
            raise Unmirrorable(f'the table of space "{self.name}" has lost or changed its key or its vectors{remedy}')
        if not self.is_readable:
            raise Unmirrorable(f"""the proxy's role "{self.role}" may not read all of space "{self.name}\"""")
        if not self.signature:
            cause = "a partition is locked, or " * self.is_attached + "its triggers are off"
            raise Unmirrorable(f'changes to space "{self.name}" are not tracked, as {cause}{remedy}')

    async def width(self, transaction: Transaction) -> int:
        query = "SELECT coalesce(weproxy.width(relation, vector_column), dimensions) FROM weproxy.spaces WHERE id = $1"
        width: int = await transaction.value(query, self.id)
        if width > MOST_DIMENSIONS:
            raise Unmirrorable(f'space "{self.name}" has more than {MOST_DIMENSIONS:,} dimensions')
        return width

    async def batches(self, transaction: Transaction, width: int) -> AsyncIterator[Sequence[SentRow]]:
        await transaction.fetch(f"DECLARE mirror NO SCROLL CURSOR FOR {self._select}")
        while rows := await transaction.fetch(f"FETCH {_BATCH_BYTES // (4 * width + 200)} FROM mirror"):
            yield rows
            if await transaction.value(_IS_BLOCKING):  # the table's writers would queue behind the statement that waits
                raise Unmirrorable(f'copying space "{self.name}" gave way to a statement that locks its table')

    async def rows(self, transaction: Transaction, keys: list[str]) -> Sequence[SentRow]:
        key = Key(tuple(self.key_columns), tuple(self.key_types))
        listed = key.is_among([*map(quoted, key.columns)], f"$1::text::{key.array_type}")
        return await transaction.fetch(f"{self._select} WHERE {listed}", key.literal(keys)) if keys else []

    def contents(self, keys: Sequence[str], rows: Sequence[SentRow], width: int) -> dict[str, Content]:
        """What `rows` say of each key."""
        decoded, found = decode_rows(rows, width, self.is_half), dict[str, Content]()
        for key, content in (*zip(decoded.keys, decoded.vectors, strict=True), *decoded.anomalies):
            found[key] = Anomaly.IRREGULAR if key in found else content
        return dict.fromkeys(keys) | found

    async def differences(self, transaction: Transaction, mirror: Mirror, most: int) -> list[str] | None:
        """The keys in which the mirror may differ from this snapshot. None if the log cannot tell.

        After a failover or a crash, they include those whose changes only the mirror still has.
        """
        token, keys = await self._unseen(transaction, mirror.described(most))
        return None if keys is None else [*{*keys, *mirror.changed_since(token)}]

    async def touched(self, transaction: Transaction, mirror: Mirror) -> list[str] | None:
        """As `differences`, for changes to any column."""
        token, keys = await self._unseen(transaction, mirror.described(MOST_TOUCHED) | {"all_columns": True})
        if keys is None or mirror.versions[token] < mirror.touched.first:
            return None
        return [*{*keys, *mirror.touched.since(mirror.versions[token])}]

    def ordered_by(self, distance: str, k: int) -> str:
        """The query for the nearest keys. `distance` follows the column's name."""
        return f"SELECT {self.key_text} FROM {self.table} mirrored ORDER BY {self.vector}{distance} LIMIT {k}"

    async def record_version(self, transaction: Transaction, follower: str | None) -> str:
        """Call this after all reads. Returns the version's token, which counts once the transaction commits."""
        await transaction.allow_writes()
        if follower is None:  # a replica can use a base only once this commit reaches it, and a crash must not lose it
            await transaction.fetch("SET LOCAL synchronous_commit = local")
        if token := await transaction.value("SELECT weproxy.record_version($1, $2)::text", self.id, follower):
            return str(token)
        raise Unmirrorable(f"""the proxy's login may not read all of space "{self.name}\"""")

    async def _unseen(self, transaction: Transaction, described: object) -> tuple[str, list[str] | None]:
        query = "SELECT token::text, keys FROM weproxy.unseen($1::text::jsonb)"
        ((token, keys),) = await transaction.fetch(query, orjson.dumps(described).decode())
        return token, keys

    @property
    def _select(self) -> str:
        return f"SELECT {self.key_text}, {self.sent} FROM {self.table} mirrored"
