"""The rows that pass a repeating filter are kept, and no change to a row, a table or a role makes a search lose one."""

import itertools

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import injections, rig, steady
from tests.support.helpers import LAST_VERSION
from tests.support.items import Searcher, attach, open_shop, statistics, text_of

pytestmark = pytest.mark.slow

PREPARATION = """
    CREATE TYPE mood AS ENUM ('calm', 'loud');
    ALTER TABLE items ADD mood mood DEFAULT 'calm', ADD made timestamptz DEFAULT now(), ADD gone timestamptz,
      ADD tags text[], ADD weight real DEFAULT 0.1;
    UPDATE items SET tags = ARRAY['t' || id % 7], mood = 'loud' WHERE id % 3 = 0;
    CREATE FUNCTION is_third(n int) RETURNS bool IMMUTABLE RETURN n % 3 = 0;
    CREATE VIEW labelled AS SELECT id AS number, category AS label, embedding FROM items;
    GRANT SELECT (id, embedding) ON items TO reader; ANALYZE items
"""
KEPT = "among the rows kept"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    cache, inject = tmp_path_factory.mktemp("cache"), [injections.keep_sets_again_soon]
    with open_shop(new_database(), real_vectors, 3000, cache, PREPARATION, inject=inject) as running:
        yield running


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        yield connection


@pytest.fixture
def query(real_vectors):
    """Each test has its own, so that the rows which others have moved are not near it."""
    return {"q": text_of(real_vectors[1][5000 + next(_numbers)])}


def search(condition, table="items"):
    """Each is a new statement to the proxy."""
    return f"SELECT id AS id{next(_numbers)} FROM {table} WHERE {condition} ORDER BY embedding <=> %(q)s LIMIT 5"


def await_kept(client, sql, values):
    rig.wait_until(lambda: KEPT in client.verdict(sql, values))


@pytest.mark.parametrize(
    "condition",
    [
        "category = 3",
        "public.items.category IN (1, 2) AND gone IS NULL",
        "meta->>'lang' = 'en' AND (meta->>'year')::float >= 2005",
        "meta @> '{\"year\": 2007}' OR category BETWEEN 8 AND 9",
        "meta::jsonb @@ '$.year < 2004'::jsonpath",
        "tags && ARRAY['t1', 't2']",
        "category = ANY (ARRAY[5, 6])",
        "lower(meta->>'word') LIKE 's%%'",
        "category = 4 AND made < now() AND category IN (SELECT id FROM categories)",
        "id %% 10 = 3 AND 10 / (category - 4) < 100",
    ],
)
def test_a_filter_is_kept(client, query, condition):
    await_kept(client, sql := search(condition), query)
    assert len(client.same(sql, query)) == 5


@pytest.mark.parametrize(
    "condition",
    [
        "mood = 'loud'",
        "category = 3 OR made > now()",
        "category = 3 OR made > '2100-01-01'",
        "is_third(category)",
        "category = current_setting('seq_page_cost')::int",
        "category = (SELECT max(id) FROM categories)",
        "category = 3 OR weight::text = '0.10000000149'",
        "category = 3 OR meta->>'word' = current_user",
        "category = 3 OR meta->>'word' @@ 'dogs'",
        "category <> 3",
    ],
)
def test_a_filter_is_not_kept_if_more_than_its_row_decides_or_most_rows_pass(client, query, condition):
    sql = search(condition)
    assert not [verdict for _ in range(4) if KEPT in (verdict := client.verdict(sql, query))]
    client.same(sql, query)


def test_each_list_of_numbers_has_a_set_of_its_own(client, query):
    sql = search("category = ANY (ARRAY[{}])")
    for listed in ("1,2", "3", "1,2", "7,8", "3"):
        await_kept(client, sql.format(listed), query)
        for _ in range(3):
            client.same(sql.format(listed), query)


def test_through_a_view(client, query):
    sql = "SELECT number FROM labelled l WHERE l.label = 6 ORDER BY embedding <=> %(q)s LIMIT 5"
    await_kept(client, sql, query)
    client.same(sql, query)


def test_each_value_has_its_set_and_the_part_that_varies_is_left_out(shop, client, query):
    sql, others = search("category = %(c)s AND id <> %(other)s"), itertools.count(10_000)
    for category in (1, 2) * 6:
        client.same(sql, query | {"c": category, "other": next(others)})
    for category in (1, 2):
        assert f"300 vectors for 1 query vector, {KEPT}" in client.verdict(sql, query | {"c": category, "other": -1})
        steady.await_cached(shop, lambda: client.served(sql, query | {"c": category, "other": next(others)}))  # noqa: B023


CHANGES = {
    "a row comes to pass": "UPDATE items SET category = 5 WHERE id = %(near)s",
    "a row stops passing": "UPDATE items SET category = 6 WHERE id = %(first)s",
    "a row is added": "INSERT INTO items (id, category, embedding) VALUES (-1 - %(near)s, 5, %(q)s)",
    "a row is deleted": "DELETE FROM items WHERE id = %(first)s",
    "a member moves": """
        UPDATE items SET embedding = %(q)s
        WHERE id = (SELECT max(id) FROM items WHERE category = 5 AND id <> %(first)s)""",
    "many rows come to pass": "UPDATE items SET category = 5 WHERE id %% 20 = %(near)s %% 20",
    "more change than a statement lists": "UPDATE items SET category = (category + 5 + %(near)s - %(near)s) %% 10",
    "the column is swapped": """
        ALTER TABLE items RENAME category TO old; ALTER TABLE items ADD category int DEFAULT 5;
        UPDATE items SET category = old WHERE id > 1500; DROP VIEW IF EXISTS labelled; ALTER TABLE items DROP old;
        CREATE VIEW labelled AS SELECT id AS number, category AS label, embedding FROM items""",
}


@pytest.mark.parametrize("is_own", [False, True], ids=["committed", "in its transaction"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_at_once_and_after_the_mirror_has_it(shop, client, query, change, is_own):
    await_kept(client, sql := search("category = 5"), query)
    steady.await_cached(shop, lambda: client.rows(sql, query), times=2)
    before, version = client.plain(sql, query), client.value(LAST_VERSION)
    values = query | {"first": before[0][0], "near": client.plain(search("category <> 5"), query)[0][0]}
    with Searcher(shop.database) as other, client.connection.transaction(force_rollback=True):
        (client if is_own else other).execute(client.literal(CHANGES[change], values))
        expected = client.plain(sql, query)
        assert [client.rows(sql, query) for _ in range(3)] == [expected] * 3
        assert expected != before or "swapped" in change
    if is_own:  # the set may have been given up in that transaction, and must give the old rows if it was not
        assert [client.rows(sql, query) for _ in range(3)] == [before] * 3
    else:
        rig.wait_until(lambda: client.value(LAST_VERSION) > version)
        await_kept(client, sql, query)
        assert client.same(sql, query) == expected
    if "swapped" in change or "many" in change:
        client.execute("UPDATE items SET category = abs(id) % 10")


def test_an_old_snapshot_sees_the_rows_that_passed_then(shop, client, query):
    sql = search("category = 7")
    with Searcher(shop.url) as old, old.connection.transaction():
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        before = old.plain(sql, query)
        client.execute("UPDATE items SET category = 8 WHERE id = ANY (%s)", [[key for (key,) in before]])
        await_kept(client, sql, query)
        steady.await_cached(shop, lambda: client.rows(sql, query))
        assert [old.rows(sql, query) for _ in range(3)] == [before] * 3 != [client.same(sql, query)] * 3


def test_a_set_is_not_used_for_a_role_that_may_not_read_the_filtered_column(shop, client, query):
    await_kept(client, sql := search("category = 2"), query)
    with Searcher(make_conninfo(shop.url, user="reader")) as reader:
        assert reader.error(sql, query).sqlstate == "42501"
    assert statistics(shop.url)["internal_errors"] == 0


def test_the_rows_of_one_width_among_many_of_another(shop, client, query):
    client.execute("""
        CREATE TABLE mixed AS SELECT id, 1 AS shelf, embedding::vector FROM items
        UNION ALL SELECT -10000 - id, 2, (embedding::real[])[1:50]::vector FROM items WHERE id BETWEEN 0 AND 1500;
        ALTER TABLE mixed ADD PRIMARY KEY (id), ALTER embedding TYPE vector; ANALYZE mixed""")
    attach(shop.database, "mixed.embedding")
    narrow = {"q": query["q"].split(",", 50)[:50]}
    for shelf, values in ((1, query), (2, {"q": ",".join(narrow["q"]) + "]"})):
        sql = search(f"shelf = {shelf} AND vector_dims(embedding) = vector_dims(%(q)s::vector)", "mixed")
        await_kept(client, sql, values)
        client.same(sql, values)
        steady.await_cached(shop, lambda: client.rows(sql, values))  # noqa: B023


def test_no_set_is_kept_past_the_memory_limit(shop, start_own_proxy, query):
    with Searcher(start_own_proxy(shop.database, always_accelerate=True, filter_megabytes=0).url) as client:
        sql = search("category = 1")
        assert not [verdict for _ in range(4) if KEPT in (verdict := client.verdict(sql, query))]
        client.same(sql, query)
