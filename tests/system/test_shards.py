"""A partitioned table whose partitions are on three other clusters."""

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig, steady
from tests.support.items import Searcher, accelerated, accelerated_count, text_of
from tests.support.shards import sharded

TOP = "SELECT id FROM items {} ORDER BY embedding <=> %(q)s LIMIT 5"
SERVED = {  # each with the searches that every shard gets
    "plain": (TOP.format(""), [1, 1, 1]),
    "all columns": ("SELECT * FROM items i ORDER BY i.embedding <-> %(q)s LIMIT 3 OFFSET 4", [1, 1, 1]),
    "a star with a name": ("SELECT i.* AS x FROM items i ORDER BY embedding <=> %(q)s LIMIT 2", [1, 1, 1]),
    "a similarity, and further keys": (
        "SELECT id AS n, 1 - (embedding <=> %(q)s) AS s FROM public.items ORDER BY s DESC, 1 LIMIT %(k)s",
        [1, 1, 1],
    ),
    "a filter": (TOP.format("""WHERE meta @> '{"odd": 1}' AND id > 100"""), [1, 1, 1]),
    "a threshold": (TOP.format("WHERE embedding <=> %(q)s < 0.45"), [1, 1, 1]),
    "pruned to one": (TOP.format("WHERE category = %(k)s"), [0, 1, 0]),
    "pruned to two": (TOP.format("WHERE category IN (0, 2, 3)"), [1, 0, 1]),
    "pruned by a setting": (TOP.format("WHERE category = (SELECT current_setting('app.tenant')::int)"), [1, 1, 1]),
    "a filter by a sub-select": (TOP.format("WHERE id > (SELECT max(id) FROM questions)"), [1, 1, 1]),
    "a lateral join": (
        """SELECT q.id, n.id FROM questions q, LATERAL (
             SELECT id FROM items WHERE id <> q.id ORDER BY embedding <=> q.embedding LIMIT 2) n ORDER BY 1, 2""",
        [4, 4, 4],
    ),
    "more rows than one FETCH takes": (TOP.format("").replace("LIMIT 5", "LIMIT 250"), [1, 1, 1]),
    "exactly one FETCH": (TOP.format("").replace("LIMIT 5", "LIMIT 100"), [1, 1, 1]),
    "parameters with quotes, a backslash and NULL": (
        TOP.format(
            """WHERE meta <> (SELECT to_jsonb('it''s \\ $1'::text)) AND id IS DISTINCT FROM (SELECT NULL::int8)"""
        ),
        [1, 1, 1],
    ),
    "two cursors on each shard": (f"({TOP.format('')}) UNION ({TOP.format('WHERE id > 900')}) ORDER BY 1", [2, 2, 2]),
    "in a CTE": (f"WITH near AS ({TOP.format('')}) SELECT sum(id) FROM near", [1, 1, 1]),
    "in a function": ("SELECT * FROM nearest(%(q)s)", [1, 1, 1]),
}
LEFT = {
    "its FROM has more": TOP.format("JOIN generate_series(1, 99) n ON n = id"),
    "whole row": "SELECT to_json(items) -> 'id' FROM items ORDER BY embedding <=> %(q)s LIMIT 5",
    "or a whole row": "SELECT i.to_jsonb -> 'id' FROM items i ORDER BY embedding <=> %(q)s LIMIT 5",
    "system column": "SELECT tableoid FROM items ORDER BY embedding <=> %(q)s LIMIT 5",
    "ties": "SELECT id FROM items ORDER BY embedding <=> %(q)s FETCH FIRST 5 ROWS WITH TIES",
    "cannot send one of its conditions": TOP.format("WHERE meta ->> 'odd' = '1'"),
    "no partition": TOP.format("WHERE category = 77"),
}


@pytest.fixture(scope="module")
def layout(cluster, new_database, real_vectors, tmp_path_factory):
    url = make_conninfo(new_database(with_pgvector=False), user="postgres")
    with sharded(url, real_vectors[1][:3000], tmp_path_factory.mktemp("caches"), always_accelerate=True) as found:
        with Searcher(url) as admin:
            admin.execute("""
                CREATE TABLE questions AS SELECT id, embedding FROM items WHERE id BETWEEN 500 AND 503;
                CREATE FUNCTION nearest(q vector) RETURNS SETOF bigint LANGUAGE sql STABLE
                AS 'SELECT id FROM items ORDER BY embedding <=> q LIMIT 5'""")
        yield found
        for proxy in (found.coordinator, *found.shards):
            proxy.assert_no_traceback()


@pytest.fixture
def client(layout):
    with Searcher(layout.coordinator.url) as connection:
        connection.execute("SET app.tenant = 5")
        yield connection


@pytest.fixture
def values(real_vectors):
    return {"q": text_of(real_vectors[1][real_vectors[0].index("dog")]), "k": 4}


@pytest.mark.parametrize("name", SERVED)
def test_the_coordinators_own_rows(layout, client, values, name):
    sql, searches = SERVED[name]
    client.await_mirror(sql, values)
    expected = client.plain(sql, values)
    for prepare in (False, True, True):
        before = [accelerated_count(shard.url) for shard in layout.shards]
        assert client.served(sql, values, prepare=prepare) == expected != []
        served = [accelerated_count(shard.url) - count for shard, count in zip(layout.shards, before, strict=True)]
        assert served == searches


def test_the_shards_get_the_limit_at_once(client, values):
    plan = "\n".join(client.column(f"EXPLAIN (VERBOSE) {SERVED['a filter'][0]}", values))
    assert plan.count("Async Foreign Scan") == plan.count("LIMIT 5::bigint") == 3


@pytest.mark.parametrize("name", ["plain", "a filter", "a lateral join"])
def test_a_shard_searches_from_a_cached_plan(layout, client, real_vectors, name):
    queries = ({"q": text_of(vector)} for vector in real_vectors[1])

    def search():
        assert client.rows(SERVED[name][0], query := next(queries)) == client.plain(SERVED[name][0], query)

    for shard in layout.shards:
        steady.await_cached(shard, search, times=3)


def test_a_shard_searches_at_the_fetch_and_not_at_the_declare(layout, values):
    shard, query = layout.shards[0], f"SELECT id FROM items ORDER BY embedding <=> '{values['q']}' LIMIT 5::bigint"
    with Searcher(shard.url) as client:
        client.execute("SET application_name = postgres_fdw; START TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        with accelerated(shard.url, 0):
            client.connection.pgconn.exec_params(f"DECLARE c1 CURSOR FOR\n{query}".encode(), [])
        with accelerated(shard.url):
            rows = client.rows("FETCH 100 FROM c1")
        assert rows == client.plain(query)


@pytest.mark.parametrize("limit", [5, 500])
def test_a_value_from_the_coordinators_tables_is_not_in_a_shards_statement(layout, client, values, limit):
    sql = f"""SELECT id FROM items_0 WHERE meta <> (SELECT '"secret"'::jsonb)
              ORDER BY id + (embedding <=> %(q)s) LIMIT {limit}"""
    with Searcher(layout.clusters[0].url()) as shard, client.connection.transaction():
        client.execute(f"DECLARE held CURSOR FOR {client.literal(sql, values)}")
        client.execute("FETCH 1 FROM held")
        (shown,) = shard.column(
            "SELECT query FROM pg_stat_activity WHERE xact_start < now() AND application_name = 'postgres_fdw'"
        )
    assert "secret" not in shown


def test_a_shard_serves_a_statement_as_postgres_deparses_it_for_citus(layout, values):
    distance = "(embedding OPERATOR(public.<=>) %(q)s::public.vector)"
    sql = f"""SELECT id, {distance} AS worker_column_2 FROM public.items items_1 WHERE true
              ORDER BY {distance} LIMIT '10'::bigint"""
    with Searcher(layout.shards[0].url) as client:
        assert len(client.same(client.literal(sql, values))) == 10


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_to_postgres(client, values, reason):
    assert reason in client.verdict(LEFT[reason], values)
    assert client.rows(LEFT[reason], values) == client.plain(LEFT[reason], values)


def test_a_local_partition_and_a_transactions_own_writes(client, values):
    with client.connection.transaction(force_rollback=True):
        client.execute("CREATE TABLE near_items (embedding vector(300), meta jsonb, category int, id bigint NOT NULL)")
        client.execute("ALTER TABLE items ATTACH PARTITION near_items DEFAULT")
        client.execute("INSERT INTO items VALUES (-1, 99, NULL, %(q)s), (-2, 1, NULL, %(q)s)", values)
        assert {(-1,), (-2,)} < set(client.same(TOP.format("").replace("LIMIT", ", id LIMIT"), values))


def test_an_outer_value_that_only_looks_constant_loses_no_partition(client, values):
    nearest = TOP.format("WHERE category = coalesce(k, 2)")
    sql = f"SELECT k, ARRAY({nearest}) FROM (VALUES (1)) v (k) GROUP BY ROLLUP (k) ORDER BY k"
    assert [len(ids) for _, ids in client.same(sql, values)] == [5, 5]


def test_a_join_that_the_shards_could_make_loses_no_partition(client, values):
    with client.connection.transaction(force_rollback=True):
        client.execute("CREATE TABLE twin (id bigint, category int) PARTITION BY LIST (category)")
        for shard in range(3):
            client.execute(f"""CREATE FOREIGN TABLE twin_{shard} PARTITION OF twin
                               FOR VALUES IN {(*range(shard, 9, 3),)}
                               SERVER shard_{shard} OPTIONS (table_name 'items')""")
        for table in ("items", "twin"):
            client.execute(f"CREATE TABLE near_{table} PARTITION OF {table} FOR VALUES IN (99)")
        client.execute("SET LOCAL enable_partitionwise_join = on; SET LOCAL enable_hashagg = off")
        assert len(client.same(TOP.format("WHERE (category, id) IN (SELECT category, id FROM twin)"), values)) == 5


def test_no_role_reads_more_than_through_the_table(layout, client, values):
    sql = TOP.format("")
    with Searcher(make_conninfo(layout.coordinator.url, user="reader")) as reader:
        client.execute("GRANT SELECT ON items_0, items_1, items_2 TO reader")
        assert reader.error(sql, values).sqlstate == "42501"
        client.execute("GRANT SELECT ON items TO reader; REVOKE SELECT ON items_1 FROM reader")
        assert "may not read" in reader.verdict(sql, values)
        assert reader.rows(sql, values) == client.rows(sql, values)
        client.execute("GRANT SELECT ON items_1 TO reader; CREATE POLICY few ON items USING (id < 9)")
        client.execute("ALTER TABLE items ENABLE ROW LEVEL SECURITY")
        assert max(reader.column(sql, values)) < 9
        client.execute("ALTER TABLE items DISABLE ROW LEVEL SECURITY")


def test_a_shard_that_is_down_gives_postgress_own_error(layout, client, values):
    with client.connection.transaction(force_rollback=True):
        client.execute("ALTER SERVER shard_2 OPTIONS (SET port '%d')" % rig.free_port())  # noqa: UP031
        assert client.same(*(SERVED["pruned to one"][0], values))
        error = client.error(TOP.format(""), values)
    assert (error.sqlstate, error.message_primary) == ("08001", 'could not connect to server "shard_2"')


def test_attach_says_what_a_server_lacks_and_detach_undoes_it(layout, client, values):
    def command(*arguments):
        return forking.weproxy(*arguments, "--database", layout.coordinator.database).stdout

    client.execute("ALTER SERVER shard_0 OPTIONS (DROP extensions, DROP async_capable)")
    assert "lack the option" in client.verdict(TOP.format("WHERE category = 0"), values)
    assert "items.embedding" in command("status")
    assert "Removed the schema weproxy" in command("detach", "items.embedding")
    assert len(client.rows(TOP.format(""), values)) == 5
    remedies = [
        line.partition(": ")[2] for line in command("attach", "items.embedding").splitlines() if "ALTER" in line
    ]
    client.execute("; ".join(remedies))
    client.await_mirror(TOP.format(""), values)
    test_the_shards_get_the_limit_at_once(client, values)
