"""Read a space from Postgres, for its mirror."""

from collections import Counter
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace

import orjson

from weproxy.index.arrays import STEP_BYTES, slices
from weproxy.mirror import members
from weproxy.mirror.history import MOST_REMEMBERED, History
from weproxy.planner.footprint import Footprint
from weproxy.postgres.pool import FetchedRows, Transaction
from weproxy.postgres.vectors import MOST_DIMENSIONS, Anomaly, DecodedRows, SentRow, decode_rows
from weproxy.sql.keys import Key
from weproxy.sql.lexer import quoted

_MOST_FOLLOWED = 10_000_000  # keys in one step, as Postgres holds them in one array
_DESCRIBE = """
    SELECT s.id, s.name, s.identity::text, s.dimensions, weproxy.signature(s),
           (SELECT sum(greatest(reltuples, 0))::bigint FROM pg_class
            WHERE relkind = 'r' AND (oid = relation OR oid IN (SELECT relid FROM pg_partition_tree(relation)))),
           relation::oid, has_column_privilege(relation, 'tableoid', 'SELECT'), relation::text,
           weproxy.key_columns(s)::text[], key_types, weproxy.key_sql(s, 'mirrored'),
           quote_ident(vector_column), sent, vector_type = 'halfvec', is_attached,
           EXISTS (SELECT FROM weproxy.readable_spaces r WHERE r.id = s.id), current_user::text
    FROM weproxy.spaces s, weproxy.layout(s) WHERE s.id = $1
"""
_SIZE = """
    SELECT coalesce(sum(rows), 0)::bigint, coalesce(sum(rows * (1 - coalesce(null_frac, 0))), 0)::bigint
    FROM weproxy.spaces s JOIN pg_class c ON c.oid = ANY (relation::oid || weproxy.partitions(relation))
    JOIN pg_namespace n ON n.oid = relnamespace CROSS JOIN greatest(reltuples, pg_stat_get_live_tuples(c.oid)) rows
    LEFT JOIN pg_stats ON (schemaname, tablename, attname, inherited) = (nspname, relname, vector_column, false)
    WHERE s.id = $1 AND relkind = 'r'
"""
_BOUNDS = """
    SELECT string_agg(concat('(', coalesce(pg_get_partition_constraintdef(oid), 'true'), ')'), ' OR ') FROM pg_class
    WHERE oid = ANY ($1::bigint[]::oid[]) AND relkind = 'r'
"""
_IS_BLOCKING = (
    "SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY (pg_blocking_pids(pid)))"
)


class Unmirrorable(Exception):
    """The message says why."""


def for_clients(error: Exception) -> str:
    """Clients read this in EXPLAIN, and the proxy's paths and addresses are none of their business."""
    if isinstance(error, Unmirrorable):
        return str(error)
    cause = error.strerror if isinstance(error, OSError) else None
    return f"the proxy cannot update the mirror of its space: {cause or 'its log says why'}"


@dataclass(frozen=True)
class SpaceSource:
    """A space as one snapshot sees it. Its methods take the transaction that has that snapshot."""

    id: int
    name: str
    identity: str
    dimensions: int  # the width that its indexes were built for
    signature: str
    estimated_rows: int | None
    oid: int
    tells_partitions: bool  # a role with rights to some columns alone may not ask which one a row is in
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

    async def footprint(self, transaction: Transaction, width: int) -> Footprint:
        """By Postgres's statistics, and with short keys."""
        ((rows, vectors),) = await transaction.fetch(_SIZE, self.id)
        return Footprint(rows, vectors, width, key_bytes=8)

    async def members(self, transaction: Transaction) -> members.Members:
        return dict(await transaction.value(members.QUERY, self.id))

    async def batches(
        self, transaction: Transaction, width: int, partitions: Collection[int] = ()
    ) -> AsyncIterator[Sequence[SentRow]]:
        """Of all rows, or of some partitions. The role may have rights only to the whole table."""
        query = self._select
        if partitions:  # their bounds let Postgres skip the others
            bounds = await transaction.value(_BOUNDS, [*partitions])
            query += f" WHERE tableoid IN ({', '.join(map(str, partitions))}) AND ({bounds or 'false'})"
        await transaction.fetch(f"DECLARE rows NO SCROLL CURSOR FOR {query}")
        async for rows in self._fetched(transaction, "rows", width):
            yield rows

    async def changed_keys(
        self, transaction: Transaction, history: History, known: Collection[str], width: int
    ) -> AsyncIterator[list[str]] | None:
        """As `differences`, for any number, and with those that are `known` to have changed. Each comes once."""
        declaration = """
            DECLARE keys NO SCROLL CURSOR FOR
            SELECT unnest(token::text || keys) FROM weproxy.unseen($1::text::jsonb) WHERE keys IS NOT NULL"""
        await transaction.fetch(declaration, orjson.dumps(self._described(history, _MOST_FOLLOWED)).decode())
        if not (first := await transaction.fetch("FETCH 1 FROM keys")):
            return None
        own = {*known, *history.changed_since(first[0][0])}

        async def batches() -> AsyncIterator[list[str]]:
            for some in slices(len(listed := [*own]), _batch_rows(width)):
                yield listed[some]
            async for rows in self._fetched(transaction, "keys", width):
                yield [key for (key,) in rows if key not in own]

        return batches()

    async def rows(self, transaction: Transaction, keys: list[str]) -> Sequence[SentRow]:
        key = Key(tuple(self.key_columns), tuple(self.key_types))
        listed = key.is_among([*map(quoted, key.columns)], f"$1::text::{key.array_type}")
        return await transaction.fetch(f"{self._select} WHERE {listed}", key.literal(keys)) if keys else []

    def contents(self, rows: Sequence[SentRow], width: int) -> DecodedRows:
        """With one entry for each key."""
        counts = Counter(row[0] for row in rows)
        decoded = decode_rows([row for row in rows if counts[row[0]] == 1], width, self.is_half)
        repeated = [(key, Anomaly.IRREGULAR) for key, count in counts.items() if count > 1]
        return replace(decoded, anomalies=decoded.anomalies + repeated)

    async def differences(self, transaction: Transaction, history: History, most: int) -> list[str] | None:
        """The keys in which a mirror may differ from this snapshot. None if the log cannot tell, or has too many.

        After a failover or a crash, they include those whose changes only the mirror still has.
        """
        token, keys = await self._unseen(transaction, self._described(history, most))
        return None if keys is None else [*{*keys, *history.changed_since(token)}]

    async def touched(self, transaction: Transaction, history: History) -> list[str] | None:
        """As `differences`, for changes to any column."""
        token, keys = await self._unseen(transaction, self._described(history, MOST_REMEMBERED) | {"all_columns": True})
        if keys is None or history.versions[token] < history.touched.first:
            return None
        return [*{*keys, *history.touched.since(history.versions[token])}]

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

    def _described(self, history: History, most: int) -> dict[str, object]:
        """The caller has compared the signatures, or the `members`."""
        return {"space": self.id, "tokens": [*history.versions], "signature": self.signature, "most": most}

    async def _fetched(self, transaction: Transaction, cursor: str, width: int) -> AsyncIterator[FetchedRows]:
        while rows := await transaction.fetch(f"FETCH {_batch_rows(width)} FROM {cursor}"):
            yield rows
            if await transaction.value(_IS_BLOCKING):  # the table's writers would queue behind the statement that waits
                raise Unmirrorable(f'copying space "{self.name}" gave way to a statement that locks its table')

    @property
    def _select(self) -> str:
        partition = "tableoid" if self.tells_partitions else f"{self.oid}::oid"
        return f"SELECT {self.key_text}, {self.sent}, {partition} FROM {self.table} mirrored"


def _batch_rows(width: int) -> int:
    return STEP_BYTES // (4 * width + 200)
