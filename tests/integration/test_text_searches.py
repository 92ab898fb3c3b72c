"""Searches of a stored text column, with a model and with word vectors, against a statement that is not narrowed."""

import threading

import pytest

from tests.support import forking, rig
from tests.support.endpoint import Endpoint
from tests.support.helpers import assert_same
from tests.support.stores import FROM_STORED_VECTORS, Site, model_settings, sentences
from weproxy.context import stores

TOP = "SELECT id, cosine_similarity(%(q)s, body) AS s FROM {t} ORDER BY s DESC, id LIMIT 5"
QUERIES = ("a dog in the house", "money", "the old king of the war")


@pytest.fixture(scope="module")
def site(small, start_proxy, tmp_path_factory):
    with Endpoint() as endpoint:
        site = Site(small, endpoint, tmp_path_factory.mktemp("rules"))
        site.proxy = start_proxy(small, always_accelerate=True, models=model_settings(endpoint))
        yield site


@pytest.fixture(scope="module")
def texts(real_vectors):
    """With some that repeat, and some that have no vector."""
    distinct = sentences(real_vectors[0][100:3000], 400, longest=10)
    return [*distinct, *distinct[:60], None, "", None]


@pytest.fixture(scope="module", params=["model", "words"])
def rule(request):
    return {"space": "small"} if request.param == "words" else {}


@pytest.fixture(scope="module")
def table(site, texts, rule):
    """No test commits a change to it."""
    name = site.stored(texts, **rule)
    site.execute(f"CREATE TABLE {name}_parts AS SELECT part, part % 3 AS kind FROM generate_series(0, 98) part")
    return name


@pytest.fixture
def client(site):
    with site.client() as connection:
        yield connection


def from_the_mirror(client, sql, parameters):
    start = len(client.notices)
    rows = client.fast(sql, parameters)
    assert not any(FROM_STORED_VECTORS in notice for notice in client.notices[start:])
    assert any(line.startswith("stored values: accelerated") for line in client.plan(sql, parameters))
    return rows


def computed(site, sql, parameters):
    with site.client() as client:
        client.execute("SET weproxy.accelerate = off")
        return client.rows(sql, parameters)


@pytest.mark.parametrize(
    "sql",
    [
        TOP,
        "SELECT body FROM {t} ORDER BY cosine_similarity(body, %(q)s) DESC LIMIT 4",
        "SELECT cosine_similarity(%(q)s, d.body) FROM public.{t} d ORDER BY 1 DESC NULLS LAST LIMIT 3 OFFSET 2",
        "SELECT body FROM {t} ORDER BY cosine_similarity(%(q)s, body) DESC FETCH FIRST 2 ROWS WITH TIES",
        "SELECT id FROM {t} WHERE part < 50 OR part = 77 ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 5",
        "SELECT id FROM {t} JOIN {t}_parts USING (part) WHERE kind = 1"
        " ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 5",
        "SELECT id, kind FROM {t} LEFT JOIN {t}_parts USING (part)"
        " ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 5",
        "SELECT id FROM {t} WHERE cosine_similarity(%(q)s, body) > 0.2"
        " ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 9",
        "SELECT id FROM {t} ORDER BY weproxy.cosine_similarity(%(q)s, body, context => '{t}')"
        " DESC NULLS LAST, id LIMIT 3",
        "WITH best AS (" + TOP + ") SELECT sum(id) FROM best",
        "SELECT * FROM knn_in(%(q)s, 5, (SELECT body FROM {t}))",
        "SELECT * FROM knn_in(%(q)s, 5, ARRAY(SELECT DISTINCT body FROM {t} WHERE part > 20))",
        "SELECT * FROM knn_in(%(q)s, 5, (SELECT array_agg(body) FROM {t}))",
        "SELECT * FROM most_similar(%(q)s, (SELECT body FROM {t}))",
    ],
)
def test_a_search_is_narrowed_and_keeps_its_rows(site, client, table, texts, sql):
    sql = sql.format(t=table)
    for query in (QUERIES[0], texts[5]):
        assert_same(from_the_mirror(client, sql, {"q": query}), expected := computed(site, sql, {"q": query}))
        assert_same(client.fast(client.literal(sql, {"q": query})), expected)
        assert expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM {t} ORDER BY cosine_similarity(%(q)s, body), id LIMIT 3",
        "SELECT id FROM {t} ORDER BY cosine_similarity(%(q)s, body) DESC NULLS FIRST, id LIMIT 3",
        "SELECT count(*) OVER (), id FROM {t} ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 3",
        "SELECT DISTINCT cosine_similarity(%(q)s, body) s FROM {t} ORDER BY s DESC LIMIT 3",
        "SELECT body, count(*) FROM {t} GROUP BY body ORDER BY cosine_similarity(%(q)s, body) DESC LIMIT 3",
        "SELECT id FROM {t}_parts LEFT JOIN {t} USING (part) ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 3",
        "SELECT id FROM {t} WHERE random() < 2 ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 3",
        "SELECT id FROM {t} WHERE cosine_similarity(%(q)s, body) < 0.3"
        " ORDER BY cosine_similarity(%(q)s, body) DESC, id LIMIT 3",
        "SELECT * FROM knn_in(%(q)s, 3, (SELECT body FROM {t} ORDER BY id LIMIT 50))",
    ],
)
def test_a_statement_that_needs_all_rows_gets_them(site, client, table, sql):
    sql, parameters = sql.format(t=table), {"q": QUERIES[0]}
    assert not any("stored values" in line for line in client.plan(sql, parameters))
    assert_same(client.rows(sql, parameters), computed(site, sql, parameters))


def test_a_threshold_for_another_query_is_a_filter(site, client, table):
    sql = f"""SELECT id FROM {table} WHERE cosine_similarity(%s, body) > 0.3
              ORDER BY cosine_similarity(%s, body) DESC, id LIMIT 3"""
    for parameters in (["money", "money"], ["money", "money"], ["money", "war"]):
        assert client.rows(sql, parameters) == computed(site, sql, parameters) != []


def test_a_filter_that_few_rows_pass_is_ranked_by_the_stored_vectors(site, client, table):
    sql = TOP.replace("ORDER", "WHERE part = 3 OR body IS NULL ORDER").format(t=table)
    for limited in (sql, sql.replace("LIMIT 5", "LIMIT 9")):
        assert_same(client.fast(limited, {"q": "money"}), computed(site, limited, {"q": "money"}))
    assert any(FROM_STORED_VECTORS in notice for notice in client.notices)


def test_a_query_without_a_vector_and_a_limit_of_zero_or_null(site, client, table):
    sql = TOP.format(t=table)
    for query in ("", "qqqzzz", None):
        assert_same(client.rows(sql, {"q": query}), computed(site, sql, {"q": query}))
    for limit, count in ((0, 0), (None, 463), (2, 2)):
        assert len(client.rows(sql.replace("LIMIT 5", "LIMIT %(k)s"), {"q": "money", "k": limit})) == count


def test_a_search_for_each_row_of_another_table_is_one_batch(site, client, table):
    sql = f"""SELECT q, best.* FROM unnest(%s::text[]) q, LATERAL (
                SELECT id FROM {table} ORDER BY cosine_similarity(q, body) DESC, id LIMIT 2) best"""
    assert from_the_mirror(client, sql, [[*QUERIES]]) == computed(site, sql, [[*QUERIES]])


def test_a_repeated_search_runs_from_a_cached_plan(site, client, table):
    def cached():
        return next(int(value) for name, value, _ in client.rows("SHOW weproxy.stats") if name == "cached_statements")

    before = cached()
    for query in QUERIES * 2:
        client.fast(TOP.replace("AS s", "AS s, part").format(t=table), {"q": query})
    assert cached() >= before + 4


def test_the_transactions_own_writes_count(client, table):
    sql = TOP.format(t=table)
    with client.connection.transaction(force_rollback=True):
        first, second, *rest = from_the_mirror(client, sql, {"q": "money"})
        new = client.value(f"INSERT INTO {table} (body) VALUES ('money') RETURNING id")
        client.execute(f"UPDATE {table} SET body = 'the old king' WHERE id = %s", [first[0]])
        client.execute(f"DELETE FROM {table} WHERE id = %s", [second[0]])
        assert_same(from_the_mirror(client, sql, {"q": "money"})[:4], [(new, 1.0), *rest])
        assert client.fast(f"SELECT * FROM knn_in('money', 1, (SELECT body FROM {table}))") == [("money", 1)]


def test_each_committed_row_counts_at_once_while_others_write(site, client, texts, rule):
    name, stop = site.stored(texts[:300], **rule), threading.Event()

    def write():
        with site.direct() as writer:
            while not stop.wait(0.003):
                writer.execute(f"UPDATE {name} SET body = body || ' war' WHERE id = 1 + (random() * 250)::integer")

    (thread := threading.Thread(target=write)).start()
    try:
        for text in sentences(["dog", "money", "king", "house", "water", "school"], 40, longest=6):
            new = client.value(f"INSERT INTO {name} (body) VALUES (%s) RETURNING id", [text])
            assert client.rows(TOP.format(t=name), {"q": text})[0] == (new, pytest.approx(1, abs=1e-5))
    finally:
        stop.set()
        thread.join()
    assert client.unhinted <= 5


def test_a_key_of_several_columns(site, client, texts, rule):
    name = site.table(
        texts[:100], "id serial, body text, part integer, tenant text DEFAULT 'a, \"b\"', PRIMARY KEY (tenant, id)"
    )
    sql = TOP.format(t=site.stored((), table=name, **rule))
    client.execute(f"INSERT INTO {name} (body) VALUES ('money')")
    assert_same(from_the_mirror(client, sql, {"q": "money"}), computed(site, sql, {"q": "money"}))


def test_many_queries_search_the_stored_values_as_a_set(site, client, table):
    sql = f"SELECT * FROM knn_join(%s, 2, (SELECT body FROM {table})) ORDER BY 1, 3"
    with client.connection.transaction(force_rollback=True):
        client.execute(f"INSERT INTO {table} (body) VALUES ('money')")
        assert ("money", "money", 1) in client.agreed(sql, [[*QUERIES]])


@pytest.mark.slow
def test_an_index_serves_a_context_with_a_recall(site, client, real_vectors):
    name = site.stored(sentences(real_vectors[0][:4000], 6000), recall=0.9)
    forking.weproxy("index", f"{name}.body", "--database", site.database, check=True)
    site.apply(**{name: {"model": "trigrams", "columns": [f"{name}.body"], "plan": "ivfadc", "recall": 0.9}})
    sql = TOP.format(t=name)
    rig.wait_until(lambda: "accelerated: ivfadc" in str(client.plan(sql, {"q": "money"})))
    queries = sentences(real_vectors[0][:4000], 30, seed=1)
    found = [{row[0] for row in from_the_mirror(client, sql, {"q": query})} for query in queries]
    exact = f"SELECT * FROM knn_in(%s, 5, (SELECT body FROM {name}), plan => 'exact') JOIN {name} ON body = word"
    assert (
        sum(
            len(ids & {row[2] for row in client.rows(exact, [query])})
            for ids, query in zip(found, queries, strict=True)
        )
        >= 120
    )


def test_a_store_of_word_vectors_follows_its_words_and_its_lexicon(site, client, texts):
    name = site.stored(["dog", "cat", "money", *texts[:30]], space="small")
    sql = f"SELECT body FROM {name} ORDER BY cosine_similarity('war', body) DESC LIMIT 1"
    changes = {
        "cat": f"INSERT INTO weproxy.lexicon SELECT '{name}', 'cat', weproxy.embed('war')",
        "dog": """DELETE FROM weproxy.lexicon WHERE value = 'cat';
                  UPDATE weproxy.space_small SET embedding = weproxy.embed('war') WHERE word = 'dog'""",
    }
    site.execute("CREATE TABLE dog AS SELECT embedding FROM weproxy.space_small WHERE word = 'dog'")
    try:
        for value, change in changes.items():
            site.execute(change)
            assert client.rows(sql) == [(value,)]
            site.await_stored(name)
            rig.wait_until(lambda: "stored values: accelerated" in str(client.plan(sql)))
            assert client.rows(sql) == [(value,)]
    finally:
        site.execute("UPDATE weproxy.space_small SET embedding = (TABLE dog) WHERE word = 'dog'")


def test_a_rule_stores_a_large_column_and_attach_and_detach_do_it_by_hand(site, client, texts, monkeypatch):
    def triggers(name):
        return client.value("SELECT count(*) FROM pg_trigger WHERE tgrelid = %s::regclass", [name])

    monkeypatch.setattr(stores, "WORTH_STORING", 100)
    large, little, unruled = site.table(texts[:200]), site.table(texts[:20]), site.table(texts[:20])
    rule = {large: {"space": "small", "columns": [f"{large}.body", f"{little}.body"]}}
    site.apply(**rule)
    assert (triggers(large), triggers(little)) == (3, 0)
    rig.weproxy("detach", f"{large}.body", "--database", site.database, check=True)
    site.apply(**rule)
    assert triggers(large) == 0
    assert 'context "default"' in rig.weproxy("attach", f"{unruled}.body", "--database", site.database).stdout
    assert (
        "default: 20 values embedded from 20 rows; up to date"
        in rig.weproxy("embed", "default", "--database", site.database).stdout
    )
    assert len(from_the_mirror(client, TOP.format(t=unruled), {"q": "money"})) == 5


def test_rows_that_share_a_key_are_told_apart(site, client, texts, rule):
    name = site.table(
        texts[:200], "id serial, body text, part integer, at date DEFAULT '2026-01-01', PRIMARY KEY (id, at)"
    )
    site.stored((), table=name, **rule)
    sql = f"SELECT body FROM {name} WHERE at > '2026-01-15' ORDER BY cosine_similarity(%(q)s, body) DESC LIMIT 1"
    for far in ("xylophone", None):
        site.execute(f"DELETE FROM {name} WHERE at > '2026-01-15'")
        site.execute(f"INSERT INTO {name} SELECT id, %s, 0, '2026-02-01' FROM {name} WHERE id < 150", [far])
        site.execute(f"INSERT INTO {name} VALUES (9000, %s, 0, '2026-02-01')", [near := f"{texts[0]} and more"])
        site.await_stored(name)
        assert client.fast(sql, {"q": texts[0]}) == [(near,)]


def test_a_role_that_may_not_read_the_key_searches_all_the_same(site, texts, rule):
    name = site.stored(texts[:30], **rule)
    site.execute(f"GRANT SELECT (body) ON {name} TO reader")
    with site.client("reader") as reader:
        sql = f"SELECT body FROM {name} ORDER BY cosine_similarity(%s, body) DESC LIMIT 1"
        assert reader.fast(sql, [texts[3]]) == [(texts[3],)]


def test_distinct_keeps_its_meaning_under_a_collation_that_ignores_case(site, client):
    if not client.rows("SELECT FROM pg_collation WHERE collprovider = 'i' LIMIT 1"):
        pytest.skip("this Postgres was built without ICU")
    site.execute("CREATE COLLATION caseless (provider = icu, locale = 'und-u-ks-level2', deterministic = false)")
    bodies = ["zebra fish", "Zebra Fish", "ZEBRA FISH", "zebra FISH", "zebra", "fish", "money", "house"]
    name = site.stored((), table=site.table(bodies, "id serial PRIMARY KEY, body text COLLATE caseless, part integer"))
    assert len(client.rows(f"SELECT * FROM knn_in('zebra fish', 3, (SELECT DISTINCT body FROM {name}))")) == 3


def test_the_largest_limit_with_an_offset(client, table, texts):
    sql = f"SELECT id FROM {table} ORDER BY cosine_similarity('war', body) DESC LIMIT {2**63 - 1} OFFSET 400"
    assert len(client.rows(sql)) == len(texts) - 400


def test_a_serializable_search_scores_only_the_best_rows(site, client, texts):
    sql, query = TOP.format(t=site.stored(texts[:200])), {"q": "money"}
    expected = client.fast(sql, query)
    client.execute("BEGIN ISOLATION LEVEL SERIALIZABLE; SET LOCAL client_min_messages = debug1")
    assert_same(client.rows(sql, query), expected)
    assert any(FROM_STORED_VECTORS in notice for notice in client.notices)
