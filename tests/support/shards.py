"""A coordinator whose table `items` has a foreign partition on each of several clusters, each behind its own proxy."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from psycopg.conninfo import conninfo_to_dict

from tests.support import rig
from tests.support.helpers import Client
from tests.support.items import attach, copy_rows

COLUMNS = "id bigint NOT NULL, category int, meta jsonb, embedding vector({})"


@dataclass
class Sharded:
    coordinator: rig.RunningProxy
    shards: list  # their proxies
    clusters: list


@contextmanager
def sharded(url, vectors, folder, count=3, postgres=None, **settings):
    """`url` is a superuser's, for the coordinator. Row n has category n % 9, and is on shard n % `count`."""
    columns = COLUMNS.format(vectors.shape[1])
    with ExitStack() as stack, Client(url) as admin:
        admin.execute(f"""CREATE EXTENSION IF NOT EXISTS vector; CREATE EXTENSION postgres_fdw;
                          CREATE TABLE items ({columns}) PARTITION BY LIST (category)""")
        clusters, proxies = [], []
        for number in range(count):
            clusters.append(cluster := stack.enter_context(rig.postgres(fsync="off", **postgres or {})))
            with Client(cluster.url()) as shard:
                shard.execute(f"CREATE EXTENSION vector; CREATE TABLE items ({columns}, PRIMARY KEY (id))")
                rows = ((row, row % 9, {"odd": row % 2}, vectors[row]) for row in range(number, len(vectors), count))
                copy_rows(shard.connection, "items", rows)
                shard.execute("VACUUM ANALYZE items")
            attach(cluster.url())
            proxies.append(proxy := stack.enter_context(rig.proxy(cluster.url(), folder / f"{number}", **settings)))
            login = conninfo_to_dict(proxy.url)
            admin.execute(f"""
                CREATE SERVER shard_{number} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                  host '127.0.0.1', port '{proxy.port}', dbname 'postgres', extensions 'vector', async_capable 'true');
                CREATE USER MAPPING FOR PUBLIC SERVER shard_{number}
                  OPTIONS (user '{login["user"]}', password '{login["password"]}');
                CREATE FOREIGN TABLE items_{number} PARTITION OF items FOR VALUES IN {(*range(number, 9, count),)}
                  SERVER shard_{number} OPTIONS (table_name 'items')""")
        attach(url)
        yield Sharded(stack.enter_context(rig.proxy(url, folder / "coordinator")), proxies, clusters)
