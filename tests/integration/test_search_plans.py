"""With the planner's real costs: what it leaves alone, recall by rule, rights, and shadow mode."""

import re

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import injections, rig, steady
from tests.support.helpers import HINTS
from tests.support.items import TOP_10, Searcher, accelerated, attach, open_shop, reasons, statistics, text_of
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.errors import UserError
from weproxy.index.building import quietly
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes

pytestmark = pytest.mark.slow

FILTERED = "SELECT id FROM items WHERE category < %s ORDER BY embedding <=> %s::vector LIMIT 10"
HELD_OUT = 300


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    with open_shop(
        new_database(), real_vectors, -HELD_OUT, tmp_path_factory.mktemp("cache"), always_accelerate=False
    ) as running:
        yield running


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        yield connection


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][-1])]


@pytest.fixture
def top_10(shop, query):
    with Searcher(shop.database) as direct:
        return direct.column(TOP_10, query)


def test_a_cached_plan_whose_candidates_fail_a_new_filter_is_planned_again_without_a_scan(client, query):
    sql = "SELECT id FROM items WHERE (meta->>'year' < %s::text) ORDER BY embedding <=> %s::vector LIMIT 10"
    steady.await_cached(client, lambda: client.served(sql, ["2029", *query]), times=2)
    before = statistics(client.url)
    client.same(sql, ["2003", *query])
    assert statistics(client.url)["retried_statements"] > before["retried_statements"]


def test_a_filter_that_fails_on_a_candidate_leaves_the_search_to_postgres(client, query):
    """Postgres reads only the rows below the key's bound, and never divides by zero."""
    sql = "SELECT id FROM items WHERE 1 / (id - 19000) < 2 AND id < 15000 ORDER BY embedding <=> %s::vector LIMIT 10"
    for _ in range(40):
        client.served(sql, query)
    near_the_bad_row = client.column("SELECT embedding FROM items WHERE id = 19000")
    with client.connection.transaction():
        client.execute("SET LOCAL enable_seqscan = off")
        for _ in range(2):
            assert client.rows(sql, near_the_bad_row) == client.plain(sql, near_the_bad_row)


def test_a_narrow_filter_is_left_alone_and_a_wide_one_of_the_same_shape_is_not(client, query):
    sql = "SELECT id FROM items WHERE id < %s::int ORDER BY embedding <=> %s::vector LIMIT 10"
    with accelerated(client.url, 0):
        for limit in range(50, 55):
            assert len(client.rows(sql, [limit, *query])) == 10
    assert "Postgres is faster, as few rows pass its filters" in str(reasons(client.url))
    rig.wait_until(
        lambda: client.rows(sql, [19_000, *query]) and ": accelerated" in [*reasons(client.url).values()][-1]
    )
    client.same(sql, [19_000, *query])


def test_a_small_table_is_left_alone(shop, client, query):
    client.execute("CREATE TABLE few AS SELECT * FROM items WHERE id < 300; ALTER TABLE few ADD PRIMARY KEY (id)")
    attach(shop.database, "few.embedding")
    rig.wait_until(lambda: "the table is small" in client.verdict(TOP_10.replace("items", "few"), query))


def test_a_filter_on_json_is_planned_by_the_rows_that_pass(client, query):
    """Postgres expects one row in 200 to pass any such condition."""
    sql = "SELECT id FROM items WHERE meta->>'lang' = 'de' ORDER BY embedding <=> %s::vector LIMIT 10"
    assert "exact search of 19,700 vectors" in client.verdict(sql, query)
    assert "1 round of searching" in str(client.plan(sql.replace("id FROM", "-id FROM"), query))


def test_a_narrow_filter_that_repeats_goes_from_postgres_to_a_kept_set(client, query):
    client.execute("CREATE INDEX IF NOT EXISTS by_year ON items ((meta->>'year')); ANALYZE items")
    sql = "SELECT id FROM items WHERE meta->>'year' = %s ORDER BY embedding <=> %s::vector LIMIT 10"
    assert "Postgres is faster" in client.verdict(sql, ["2001", *query])
    rig.wait_until(lambda: client.rows(sql, ["2001", *query]) and "rows kept" in [*reasons(client.url).values()][-1])
    client.same(sql, ["2001", *query])


def test_recall_by_rule(shop, client, real_vectors, tmp_path):
    def apply(text):
        (tmp_path / "rules.toml").write_text(text)
        apply_rules(connection, read_rules(tmp_path), prune=True)

    queries = [[text_of(vector)] for vector in real_vectors[1][-HELD_OUT:]]
    with connect(shop.database) as connection:
        indexes.build(connection, "items.embedding", "ivfadc", {}, None, quietly)
        rig.wait_until(lambda: shop.events("index ready"), 100)
        assert "exact search" in client.verdict(TOP_10, queries[0])
        exact = [client.fast(TOP_10, query) for query in queries]
        for wrong, complaint in (
            ('space = "items.embedding"\nlanguage = "german"', "applies only to text"),
            ('columns = ["items.meta"]', "space: give a space or a model"),
        ):
            with pytest.raises(UserError, match=complaint):
                apply(f"[context.near]\n{wrong}")
        apply('[context.near]\ncolumns = ["items.embedding"]\nrecall = 0.8\nplan = "ivfadc"')
        try:
            assert "ivfadc search" in client.verdict(TOP_10, queries[0])
            with accelerated(client.url, HELD_OUT):
                found = [client.fast(TOP_10, query) for query in queries]
            assert (
                0.79 <= np.mean([len(set(some) & set(true)) for some, true in zip(found, exact, strict=True)]) / 10 < 1
            )
            assert "exact search" in client.verdict(TOP_10.replace("<=>", "<->"), queries[0])
            assert "has no words" in client.error("SELECT knn('dog', 1, context => 'near')").message_primary
            with client.connection.transaction(force_rollback=True):
                client.execute("CREATE INDEX ON items USING ivfflat (embedding vector_cosine_ops) WITH (lists = 300)")
                assert {len(client.served(FILTERED, [2, *query])) for query in queries[:50]} == {10}
                client.execute("SET LOCAL enable_indexscan = off")
                assert [client.served(TOP_10, query) for query in queries[:50]] == exact[:50]
        finally:
            apply("")


@pytest.mark.parametrize(
    ("grant", "is_served"),
    [
        ("GRANT SELECT (id, category, embedding) ON items TO reader", True),
        ("GRANT SELECT (category, embedding) ON items TO reader", False),
        (
            "GRANT SELECT ON items TO reader; CREATE POLICY p ON items USING (category = 3);"
            "ALTER TABLE items ENABLE ROW LEVEL SECURITY",
            False,
        ),
    ],
)
def test_rights(shop, client, query, grant, is_served):
    sql = "SELECT category, embedding <=> %s FROM items ORDER BY 2 LIMIT 10"
    client.execute(f"UPDATE items SET embedding = NULL WHERE id = 1; {grant}")
    client.await_mirror(sql, query)
    try:
        with Searcher(make_conninfo(shop.url, user="reader")) as reader, reader.connection.transaction():
            if is_served:
                reader.await_mirror(sql, query)
            assert bool(re.search("may not read|row-level security", reader.verdict(sql, query))) is not is_served
            assert reader.rows(sql, query) == reader.plain(sql, query)
            assert ('"lists"' in (reader.value(HINTS) or "")) is is_served  # a probe's hint names no row
            assert bool(reader.rows("TABLE weproxy.readable_changes")) is is_served
            if is_served:
                assert reader.error(sql.replace("category", "meta"), query).sqlstate == "42501"
    finally:
        client.execute(
            "REVOKE ALL ON items FROM reader; DROP POLICY IF EXISTS p ON items;"
            "ALTER TABLE items DISABLE ROW LEVEL SECURITY"
        )
        client.await_mirror(sql, query)


@pytest.mark.parametrize(
    ("inject", "differences"), [([], 0), ([injections.drop_the_best_of_each_shortlist], 2)], ids=["sound", "broken"]
)
def test_shadow_mode(shop, query, top_10, tmp_path, inject, differences):
    with rig.proxy(shop.database, tmp_path, inject=inject, shadow=1) as proxy, Searcher(proxy.url) as client:
        assert "shadow mode; it would do an exact search" in client.verdict(TOP_10, query)
        with accelerated(proxy.url, 0):
            assert client.column(TOP_10, query) == client.column(client.literal(TOP_10, query)) == top_10
            client.execute(f"CREATE TEMP TABLE kept (id int); INSERT INTO kept {client.literal(TOP_10, query)}")
        assert client.column("TABLE kept") == top_10
        report = client.rows("SHOW weproxy.shadow")
        assert np.sum([row[2:6] for row in report], axis=0).tolist() == [2, differences, differences, differences]
        assert all(speedup > 0 for *_, speedup, _, _ in report)
        assert len(proxy.events("shadow mode found a difference")) == differences
