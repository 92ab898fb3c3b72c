"""Attach a column of a table that has foreign partitions. Each shard's own proxy mirrors its rows."""

from collections.abc import Iterator

from psycopg import sql

from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import scalar

_SERVERS = """
    SELECT DISTINCT quote_ident(srvname), fdwname = 'postgres_fdw',
           (SELECT option_value FROM pg_options_to_table(srvoptions) WHERE option_name = 'extensions'),
           (SELECT option_value FROM pg_options_to_table(srvoptions) WHERE option_name = 'async_capable')
    FROM pg_partition_tree(%s::oid) JOIN pg_foreign_table ON ftrelid = relid
    JOIN pg_foreign_server s ON s.oid = ftserver JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw ORDER BY 1
"""


def is_sharded(connection: Connection, table: int) -> bool:
    return bool(connection.execute(_SERVERS, (table,)).fetchone())


def is_listed(connection: Connection, table: str, vector: str) -> bool:
    query = "SELECT true FROM weproxy.sharded_columns WHERE relation = to_regclass(%s) AND vector_column = %s"
    return bool(scalar(connection, query, table, vector))


def set_listed(connection: Connection, table: str, vector: str, is_listed: bool) -> str:
    """Returns the SQL."""
    command = sql.SQL("SELECT weproxy.list_as_sharded({}, {}, {});").format(table, vector, is_listed)
    connection.execute(command)
    return command.as_string()


def listed(connection: Connection) -> list[str]:
    query = "SELECT weproxy.column_name(relation, vector_column) FROM weproxy.sharded_columns ORDER BY 1"
    return [name for (name,) in connection.execute(query) if name]


def findings_on(connection: Connection, table: int) -> Iterator[str]:
    yield "Accelerated: searches of this table alone, under any filter, for roles that may read its partitions too."
    for server, is_postgres, extensions, is_parallel in connection.execute(_SERVERS, (table,)):
        if not is_postgres:
            yield f"Not accelerated: the partitions on {server}, which postgres_fdw does not reach."
            continue
        if "vector" not in (name.strip() for name in (extensions or "").split(",")):
            option = f"SET extensions '{extensions}, vector'" if extensions is not None else "ADD extensions 'vector'"
            yield f"Not served until {server} gets distances: ALTER SERVER {server} OPTIONS ({option})"
        if (is_parallel or "").lower() not in ("true", "on"):
            option = "ADD" if is_parallel is None else "SET"
            yield f"To ask the shards at once: ALTER SERVER {server} OPTIONS ({option} async_capable 'true')"
