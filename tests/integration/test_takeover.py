"""In place of the user's own HNSW or IVFFlat index, a search gets all of its rows, and no fewer of the nearest."""

import numpy as np
import pytest

from tests.support import injections, rig, steady
from tests.support.items import Searcher, attach, open_shop, reasons, text_of
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.postgres.upstream import connect

pytestmark = pytest.mark.slow

ROWS = 4000
INDEXES = """
    CREATE INDEX graph ON items USING hnsw (embedding vector_cosine_ops) WITH (m = 8, ef_construction = 16);
    CREATE INDEX lists ON items USING ivfflat (embedding vector_l2_ops) WITH (lists = 60);
    CREATE INDEX products ON items USING ivfflat (embedding vector_ip_ops) WITH (lists = 60)
"""
SEARCH = "SELECT id FROM items WHERE {} ORDER BY embedding {} %s LIMIT {}"


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    with open_shop(new_database(), real_vectors, ROWS, tmp_path_factory.mktemp("cache"), INDEXES) as running:
        yield running


@pytest.fixture
def queries(real_vectors):
    return [[text_of(vector)] for vector in real_vectors[1][ROWS : ROWS + 100]]


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        connection.execute("SET enable_seqscan = off")
        yield connection


@pytest.fixture
def exact(shop):
    with Searcher(shop.database) as connection:
        connection.execute("SET enable_indexscan = off")
        yield connection


@pytest.mark.parametrize(
    ("condition", "operator", "limit", "index"),
    [
        ("category = 3", "<=>", "10", "graph"),
        ("true", "<=>", "20 OFFSET 60", "graph"),
        ("meta->>'lang' = 'en'", "<->", "100", "lists"),
    ],
)
def test_the_rows_that_their_index_loses(client, exact, queries, condition, operator, limit, index):
    sql = SEARCH.format(condition, operator, limit)
    assert f"in place of the index {index}" in client.verdict(sql, queries[0])
    for query in queries[:5]:
        assert client.served(sql, query) == exact.rows(sql, query)
    assert any(len(client.plain(sql, query)) < len(exact.rows(sql, query)) for query in queries[:5])


def test_a_filter_that_postgres_serves_faster_still_bypasses_their_index(shop, start_own_proxy, exact, queries):
    """The statement's next value may be one for which Postgres would take the index."""
    sql, proxy = SEARCH.format("id < %s::int", "<=>", 10), start_own_proxy(shop.database)
    with Searcher(proxy.url) as client:
        client.execute("SET enable_seqscan = off")
        steady.await_cached(proxy, lambda: client.rows(sql, [20, *queries[0]]), times=2)
        assert "runs without a vector index" in str(reasons(proxy.url))
        for query in queries[:20]:
            assert client.rows(sql, [3000, *query]) == exact.rows(sql, [3000, *query])


def test_no_generic_plan_casts_the_vector_for_each_row(shop, start_own_proxy, exact, queries):
    sql, proxy = SEARCH.format("id < 20", "<=>", 10).replace("%s", "%s::text::vector"), start_own_proxy(shop.database)
    with Searcher(proxy.url) as client:
        client.execute("SET enable_seqscan = off")
        rig.wait_until(lambda: "runs without a vector index" in client.verdict(sql, queries[0]))
        for query in queries[:10]:
            assert client.rows(sql, query) == exact.rows(sql, query)
        assert steady.plans_of_stand_ins(client) == (None, None)


def test_a_context_can_keep_their_index(shop, client, queries, tmp_path):
    with connect(shop.database) as connection:
        for rule, verdict in (
            ('[context.own]\ncolumns = ["items.embedding"]\nplan = "postgres"', "has plan"),
            ("", "in place"),
        ):
            (tmp_path / "rules.toml").write_text(rule)
            apply_rules(connection, read_rules(tmp_path), prune=True)
            assert verdict in client.verdict(SEARCH.format("category = 3", "<=>", 10), queries[0])


@pytest.mark.newest_postgres_only
@pytest.mark.parametrize("operator", ["<=>", "<->", "<#>"])
def test_the_proxy_builds_the_index_that_it_needs(shop, start_own_proxy, exact, queries, operator):
    sql = SEARCH.format("true", operator, 10)
    proxy = start_own_proxy(shop.database, always_accelerate=True, inject=[injections.index_small_tables])
    with Searcher(proxy.url) as client:
        client.execute("SET enable_seqscan = off")
        rig.wait_until(lambda: "ivfadc search" in client.verdict(sql, queries[0]), 120)
        assert "at recall 0.9" in client.verdict(sql, queries[0])

        def recall(search):
            return np.mean([len({*search(sql, query)} & {*exact.rows(sql, query)}) for query in queries]) / 10

        assert recall(client.served) >= max(0.98, recall(client.plain))
        client.execute("SET hnsw.ef_search = 1000; SET ivfflat.probes = 59")
        assert recall(client.rows) >= recall(client.plain)
    assert exact.rows("TABLE weproxy.indexes") == []


@pytest.mark.newest_postgres_only
def test_a_table_that_was_attached_empty_gets_an_index_as_it_grows(shop, start_own_proxy, exact):
    exact.execute("CREATE TABLE growing (id int PRIMARY KEY, embedding vector(8))")
    attach(shop.database, "growing.embedding")
    proxy = start_own_proxy(shop.database, always_accelerate=True, inject=[injections.index_small_tables])
    sql = "SELECT id FROM growing ORDER BY embedding <=> '[1,2,3,4,5,6,7,8]' LIMIT 5"
    with Searcher(proxy.url) as client:
        for first, last in ((1, 2), (3, 8)):  # the second batch is well over half of the rows
            built = len(proxy.events("index ready"))
            client.execute(f"""
                INSERT INTO growing SELECT id + {first}00000, (embedding::real[])[8 * n : 8 * n + 7]
                FROM (SELECT row_number() OVER () AS id, * FROM (SELECT embedding FROM items) i,
                      generate_series({first}, {last}) n) pieces;
                CREATE INDEX IF NOT EXISTS grown ON growing USING ivfflat (embedding vector_cosine_ops);
                ANALYZE growing""")
            rig.wait_until(lambda: f"ivfadc search of {4 * last},000" in client.verdict(sql), 120)  # noqa: B023
            rig.wait_until(lambda: len(proxy.events("index ready")) > built, 120)  # noqa: B023
            assert len(client.served(sql)) == 5


def test_shadow_mode_shows_what_their_index_loses(shop, start_own_proxy, exact, queries):
    sql = SEARCH.format("category = 3", "<=>", 10)
    with Searcher(start_own_proxy(shop.database, always_accelerate=True, shadow=1).url) as client:
        client.execute("SET enable_seqscan = off")
        lost = sum(len({*exact.rows(sql, query)} - {*client.rows(sql, query)}) for query in queries[:3])
        ((*_, differed, _, _, _, _, _, exact_rows, lost_today),) = client.rows("SHOW weproxy.shadow")
    assert (differed, exact_rows, lost_today) == (0, 30, lost)
    assert lost > 0
