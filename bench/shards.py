"""A search through a partitioned table whose three partitions are on other clusters."""

from functools import partial

import numpy as np

from bench.attached import connect, new_database
from bench.measure import in_turns, report_speedup
from bench.scale import synthetic
from bench.searches import split
from tests.support import rig
from tests.support.shards import sharded

SEARCH = "SELECT id FROM items {} ORDER BY embedding <=> %b LIMIT 10"
JOIN = """SELECT q.id, n.id FROM questions q,
          LATERAL (SELECT id FROM items ORDER BY embedding <=> q.embedding LIMIT 10) n WHERE %b::vector IS NOT NULL"""
WORK = {
    "no filter": (SEARCH.format(""), 30),
    "a filter that keeps half": (SEARCH.format("""WHERE meta @> '{"odd": 1}'"""), None),
    "pruned to one shard": (SEARCH.format("WHERE category IN (1, 4, 7)"), None),
    "a lateral join of 5 queries": (JOIN, None),
}


def run(cluster, sentences, folder):
    _race(new_database(cluster, "coordinator"), *(sentences[some] for some in split(sentences)), folder, WORK)
    queries, rows = (np.concatenate([*synthetic(sentences, *how)]) for how in ((2000, 1), (1_000_000, 0)))
    _race(new_database(cluster, "larger"), queries, rows, folder, ["no filter"])


def _race(url, queries, rows, folder, names):
    """The peer is the same coordinator without its proxy. It reaches the shards directly, which is its best."""
    with (
        sharded(url, rows, folder / f"shards-{len(rows)}", postgres={"shared_buffers": "1GB"}) as layout,
        connect(url) as direct,
        connect(layout.coordinator.url) as client,
    ):
        direct.execute("CREATE TABLE questions AS SELECT id, embedding FROM items WHERE id < 5")
        _copy_without_proxies(direct, layout)
        rig.wait_until(
            lambda: "LIMIT goes" in str(client.execute(f"EXPLAIN {WORK['no filter'][0]}", [queries[0]]).fetchall())
        )
        for name in names:
            sql, at_least = WORK[name]

            def ask(connection, count, turn, sql=sql):
                return [connection.execute(sql, [query]).fetchall() for query in queries[20 * turn :][:count]]

            assert ask(client, 3, 50) == ask(direct, 3, 50)
            ours, peer = in_turns(5, partial(ask, client, 20), partial(ask, direct, 1))
            report_speedup(f"three shards, {len(rows):,} rows, {name}", ours / 20, "Postgres alone", peer, at_least)


def _copy_without_proxies(direct, layout):
    """This connection's `items` becomes a table like the other, with statistics, so that the shards sort its rows."""
    direct.execute("CREATE SCHEMA alone; CREATE TABLE alone.items (LIKE items) PARTITION BY LIST (category)")
    for number, shard in enumerate(layout.clusters):
        direct.execute(f"""
            CREATE SERVER alone_{number} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
              host '127.0.0.1', port '{shard.port}', dbname 'postgres', extensions 'vector', async_capable 'true');
            CREATE USER MAPPING FOR PUBLIC SERVER alone_{number} OPTIONS (user 'postgres', password '{shard.password}');
            CREATE FOREIGN TABLE alone.items_{number} PARTITION OF alone.items FOR VALUES IN {(*range(number, 9, 3),)}
              SERVER alone_{number} OPTIONS (schema_name 'public', table_name 'items')""")
    direct.execute("ANALYZE alone.items; SET search_path = alone, public")
