"""Contexts that have a model: what each operation gives, and that their stores follow their tables."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest

from tests.support import rig
from tests.support.endpoint import Endpoint
from tests.support.helpers import assert_same
from tests.support.stores import MODEL, Site, model_settings, sentences, unit
from weproxy.errors import UserError

FILMS = [("Alien", "horror"), ("Aliens", "action"), ("Heat", "crime"), ("Heat", "comedy"), ("Jaws", None)]


@pytest.fixture(scope="module")
def site(new_database, start_proxy, tmp_path_factory):
    """Its database has no word vectors."""
    with Endpoint() as endpoint:
        site = Site(new_database(), endpoint, tmp_path_factory.mktemp("rules"))
        site.apply(plain={"model": MODEL})
        site.proxy = start_proxy(site.database, always_accelerate=True, models=model_settings(endpoint))
        yield site


@pytest.fixture(scope="module")
def texts(real_vectors):
    return sentences(real_vectors[0][100:3000], 600)


@pytest.fixture(scope="module")
def docs(site, texts):
    """No test changes it."""
    name = site.stored(texts)
    site.execute(f"GRANT SELECT ON {name} TO reader")
    return name


@pytest.fixture
def client(site):
    with site.client() as connection:
        yield connection


@pytest.fixture
def films(site):
    name = site.table([], "id serial PRIMARY KEY, body text, part integer, genre text")
    with site.direct() as direct:
        direct.connection.cursor().executemany(f"INSERT INTO {name} (body, genre) VALUES (%s, %s)", FILMS)
    return site.stored((), table=name, describe="{body}, a {genre} film")


def nearest(query, texts, k):
    scores = {text: float(unit(text) @ query) for text in texts}
    return sorted(scores.items(), key=lambda pair: (-pair[1], pair[0]))[:k]


def embedded(client, text, context):
    return np.array(client.value("SELECT embed(%s, context => %s)::real[]", [text, context]))


def test_a_value_has_the_models_vector_and_so_has_any_other_text(client, docs, texts):
    for text in (texts[0], texts[1], "no row has this text", "#", "naïve 'quoted' \\ text"):
        assert embedded(client, text, docs) == pytest.approx(unit(text), abs=1e-6)
    assert client.rows("SELECT embed('', context => %s), embed(NULL, context => %s)", [docs, docs]) == [(None, None)]


def test_a_described_value_has_the_mean_of_its_rows(client, films):
    assert embedded(client, "Alien", films) == pytest.approx(unit("Alien, a horror film"), abs=1e-6)
    assert embedded(client, "Heat", films) == pytest.approx(unit("Heat, a crime film", "Heat, a comedy film"), abs=1e-6)
    assert embedded(client, "Jaws", films) == pytest.approx(unit("Jaws, a  film"), abs=1e-6)


@pytest.mark.parametrize("repeat", range(2))
def test_knn_searches_the_contexts_own_values(client, docs, texts, repeat):
    for query in ("a text of its own", texts[3], texts[4]):
        expected = nearest(unit(query), [text for text in texts if text != query], 5)
        assert_same(client.agreed("SELECT * FROM knn(%s, 5, context => %s)", [query, docs]), expected)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT cosine_similarity('one text', body) FROM {docs} WHERE id < 200 ORDER BY id",
        "SELECT cosine_similarity(body || '!', 'one text') FROM {docs} WHERE id < 200 ORDER BY id",
        "SELECT id, n.* FROM {docs} d, knn(d.body, 2) n WHERE id < 20 ORDER BY 1, 3",
        "SELECT * FROM knn_in('red', 2, '{{reed, bed, blue}}', context => 'plain')",
        "SELECT * FROM knn_in('red', 2, (SELECT body || '.' FROM {docs}))",
        "SELECT * FROM most_similar('reed', '{{reed, bed, blue}}', context => '{docs}')",
        "SELECT * FROM knn_batch('{{one, two}}', 2, context => '{docs}') ORDER BY 1, 3",
        "SELECT * FROM knn_join('{{one, two}}', 2, (SELECT body FROM {docs})) ORDER BY 1, 3",
        "SELECT *, similarity FROM groups('{{reed, glue}}', '{{red, blue}}', context => 'plain') ORDER BY 1",
        "SELECT analogy('walk', 'walking', 'talk', context => '{docs}')",
        "SELECT analogy_3cosmul('walk', 'walking', 'talk', context => '{docs}')",
        "SELECT analogy_pair_direction('walk', 'walking', 'talk', context => '{docs}')",
        "SELECT analogy_in('walk', 'walking', 'talk', '{{talking, talked, talk}}', context => 'plain')",
        "SELECT * FROM k_nearest_neighbour('one text', 3, context => '{docs}')",
        "SELECT * FROM knn(embed('one text', context => 'plain'), 3, context => '{docs}')",
        "SELECT * FROM knn(embed('one text', context => 'plain')::real[], 3, context => '{docs}')",
        "SELECT cosine_similarity('one', body, contexts => '{{plain, {docs}}}') FROM {docs} WHERE id = 7",
    ],
)
def test_each_search_is_accelerated_and_gives_what_postgres_computes(client, docs, sql):
    for _ in range(2):
        assert client.agreed(sql.format(docs=docs))


def test_the_operations_that_search_nothing_work_too(site, client, docs):
    words = "'{reed, reeds, blue, blues}'"
    clusters = client.rows(f"SELECT * FROM cluster({words}, 2, context => 'plain')")
    assert clusters == [("blue", 1), ("blues", 1), ("reed", 2), ("reeds", 2)]
    centroid = client.value(f"SELECT centroid({words}, context => 'plain')::real[]")
    assert centroid == pytest.approx(unit("reed", "reeds", "blue", "blues"), abs=1e-6)
    for context in ("plain", docs):
        site.await_stored(context)
        low, high = client.rows(
            "SELECT certainty(0, 1, context => %s), certainty(0.9, 1, context => %s)", [context] * 2
        )[0]
        assert low < 0.6 < 0.99 < high
    assert client.column("SELECT step FROM weproxy.resolve('new', %s)", [docs]) == ["model"]


def test_embed_fills_a_vector_column_and_is_run_once_to_search_it(site, client, texts):
    name = site.table(texts, 'id serial PRIMARY KEY, body text, part integer, e "Ext".vector(64)')
    client.execute(f"UPDATE {name} SET e = embed(body, context => 'plain')")
    rig.weproxy("attach", f"{name}.e", "--database", site.database, check=True)
    client.execute('SET search_path = public, "Ext"')
    sql = f"SELECT body FROM {name} ORDER BY e <=> embed(%s, context => 'plain') LIMIT 3"
    rig.wait_until(lambda: any(f"{name}.e: accelerated" in line for line in client.plan(sql, ["warm up"])))
    assert [row[0] for row in client.fast(sql, ["one text"])] == [
        text for text, _ in nearest(unit("one text"), texts, 3)
    ]
    assert "InitPlan" in str(client.plain(f"EXPLAIN {sql}", ["one text"]))


def test_a_write_counts_from_the_next_statement_on(site, client, films):
    def values():
        return sorted(client.column("SELECT word FROM knn('film', 10, context => %s)", [films]))

    with client.connection.transaction(force_rollback=True):  # so that the embedder cannot see the rows
        client.execute(f"INSERT INTO {films} (body, genre) VALUES ('Brazil', 'satire'), ('Alien', 'space')")
        client.execute(f"DELETE FROM {films} WHERE body = 'Jaws' OR genre = 'comedy'")
        client.execute(f"UPDATE {films} SET genre = 'war' WHERE body = 'Aliens'")
        assert values() == ["Alien", "Aliens", "Brazil", "Heat"]
        expected = {
            "Alien": unit("Alien, a horror film", "Alien, a space film"),
            "Aliens": unit("Aliens, a war film"),
            "Brazil": unit("Brazil, a satire film"),
            "Heat": unit("Heat, a crime film"),
        }
        for value, vector in (expected | {"Jaws": unit("Jaws")}).items():
            assert embedded(client, value, films) == pytest.approx(vector, abs=1e-6)
        scores = sorted(((value, float(one @ unit("war"))) for value, one in expected.items()), key=lambda p: -p[1])
        assert_same(client.agreed("SELECT * FROM knn('war', 9, context => %s)", [films]), scores)
        ranked = f"SELECT body, cosine_similarity('war', body) s FROM {films} ORDER BY s DESC LIMIT 1"
        assert_same(client.agreed(ranked), scores[:1])
    assert values() == ["Alien", "Aliens", "Heat", "Jaws"]


def test_the_store_follows_and_embeds_only_what_has_changed(site, films):
    del site.endpoint.texts[:]
    site.execute(f"""
        UPDATE {films} SET part = 1; UPDATE {films} SET id = id + 100 WHERE body = 'Alien';
        UPDATE {films} SET genre = 'war' WHERE genre = 'comedy'; DELETE FROM {films} WHERE body = 'Jaws'
    """)
    site.await_stored(films)
    assert site.embedded_texts() == ["Heat, a war film"]
    with site.direct() as direct:
        vector = direct.value("SELECT weproxy.embed('Heat', %s)::real[]", [films])
        assert vector == pytest.approx(unit("Heat, a crime film", "Heat, a war film"), abs=1e-6)
        assert sorted(direct.column("SELECT word FROM weproxy.knn('Heat', 9, %s)", [films])) == ["Alien", "Aliens"]


@pytest.mark.parametrize(
    "change",
    [
        "TRUNCATE {t}; INSERT INTO {t} (body) VALUES ('kept'), ('new')",
        "ALTER TABLE {t} DISABLE TRIGGER USER; UPDATE {t} SET body = 'new' WHERE body = 'old'",
        "UPDATE {t} SET body = 'new' WHERE body = 'old'; ALTER TABLE {t} RENAME body TO text",
        "DROP TABLE {t}; CREATE TABLE {t} (body text PRIMARY KEY); INSERT INTO {t} VALUES ('kept'), ('new')",
    ],
)
def test_the_store_follows_what_no_trigger_sees(site, client, change):
    name = site.stored(["kept", "old"])
    del site.endpoint.texts[:]
    site.execute(change.format(t=name))
    with site.direct() as direct:
        table = direct.value("SELECT weproxy.readable_values(space) FROM weproxy.stores WHERE context = %s", [name])
        rig.wait_until(lambda: direct.column(f"SELECT value FROM {table} ORDER BY 1") == ["kept", "new"])
    assert site.embedded_texts() == ["new"]
    assert client.column("SELECT word FROM knn('kept', 5, context => %s)", [name]) == ["new"]


def test_a_table_without_a_key_and_an_array_column_are_stored_too(site, client):
    name = site.table(["one", "two", "two", None], "body text, part integer, tags text[]")
    site.execute(f"UPDATE {name} SET tags = '{{three, four}}'")
    (note, *_) = site.apply(**{name: {"model": MODEL, "columns": [f"{name}.body", f"{name}.tags"]}})
    assert "checks all its rows for changes: it has no key" in note
    site.await_stored(name)
    client.execute(f"INSERT INTO {name} VALUES ('five')")
    found = client.column("SELECT word FROM knn('six', 9, context => %s)", [name])
    assert sorted(found) == ["five", "four", "one", "three", "two"]
    site.execute(f"DROP TABLE {name}")
    assert "dropped or renamed" in client.error("SELECT * FROM knn('six', 9, context => %s)", [name]).message_primary
    site.apply(**{name: {"model": MODEL}})
    assert "no values of its own" in client.error("SELECT * FROM knn('six', 9, context => %s)", [name]).message_primary


def test_without_the_proxy_stored_values_work_and_other_texts_say_what_they_need(site, docs, texts):
    with site.direct() as direct:
        found = direct.rows("SELECT * FROM weproxy.knn(%s, 3, %s)", [texts[0], docs])
        assert_same(found, nearest(unit(texts[0]), texts[1:], 3))
        assert "only the weproxy proxy" in direct.error("SELECT weproxy.embed('new', %s)", [docs]).message_primary
        with direct.connection.transaction(force_rollback=True):
            direct.execute(f"INSERT INTO {docs} (body) VALUES ('new')")
            assert direct.value("SELECT weproxy.cosine_similarity(%s, %s, %s)", [texts[0], texts[0], docs]) == 1
            assert (
                "only the weproxy proxy"
                in direct.error("SELECT weproxy.knn(%s, 3, %s)", [texts[0], docs]).message_primary
            )


def test_serializable_transactions_cursors_views_and_scripts_get_the_model_too(site, client, docs, texts):
    expected, sql = nearest(unit("one text"), texts, 2), f"SELECT * FROM knn('one text', 2, context => '{docs}')"
    with client.connection.transaction():
        client.execute("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
        assert_same(client.rows(sql), expected)
    with client.connection.transaction(), client.connection.cursor("listing") as cursor:
        assert_same(cursor.execute(sql).fetchall(), expected)
    client.execute(f"PREPARE near (text) AS SELECT * FROM knn($1, 2, context => '{docs}'); SELECT 1")
    assert_same(client.rows("EXECUTE near ('one text')"), expected)
    client.execute(
        f"CREATE VIEW best AS SELECT body FROM {docs} ORDER BY cosine_similarity('one text', body) DESC LIMIT 2"
    )
    assert client.column("SELECT * FROM best") == [text for text, _ in expected]


def test_a_text_that_cannot_be_found_ahead_is_an_error_and_never_a_null(client):
    fault = client.error("SELECT embed(random()::text, context => 'plain')")
    assert (fault.sqlstate, "could not tell ahead" in fault.message_primary) == ("55000", True)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT cosine_similarity(coalesce(t, 'total'), 'a', context => 'plain')"
        " FROM (VALUES ('b')) v (t) GROUP BY ROLLUP (t)",
        "SELECT cosine_similarity('at ' || statement_timestamp(), 'a', context => 'plain')",
    ],
)
def test_a_text_that_only_the_statement_makes_gives_no_null(client, sql):
    assert client.error(sql).sqlstate == "55000"


def test_an_update_that_waited_for_a_new_text_writes_no_null(site, client):
    name = site.table(["old text"], 'id serial PRIMARY KEY, body text, part integer, embedding "Ext".vector')
    update = f"UPDATE {name} SET embedding = embed(body, context => 'plain')"
    with site.direct() as other, site.direct() as watcher, ThreadPoolExecutor() as pool:
        other.execute(f"BEGIN; UPDATE {name} SET body = 'new text'")
        waiting = pool.submit(client.error, update)
        rig.wait_until(lambda: watcher.rows("SELECT FROM pg_locks WHERE locktype = 'transactionid' AND NOT granted"))
        other.execute("COMMIT")
        assert waiting.result().sqlstate == "40001"
    client.execute(update)
    assert client.value(f"SELECT embedding::real[] FROM {name}") == pytest.approx(unit("new text"), abs=1e-6)


@pytest.mark.parametrize("change", ["DROP id", "RENAME id TO number"])
def test_the_store_survives_a_change_to_its_tables_key(site, client, texts, change):
    name = site.stored(texts[:20])
    site.endpoint.texts.clear()
    site.execute(f"ALTER TABLE {name} {change}")
    query = "SELECT 'id' <> ALL (reads) FROM weproxy.stored_columns WHERE relation = %s::regclass"
    rig.wait_until(lambda: client.value(query, [name]))
    site.await_stored(name)
    sql = f"SELECT body FROM {name} ORDER BY cosine_similarity(%s, body) DESC LIMIT 1"
    assert client.rows(sql, [texts[2]]) == [(texts[2],)] and not site.embedded_texts()


def test_estimates_tell_an_outsider_nothing_of_the_stored_values(site):
    name = site.stored(["a frequent secret"] * 50 + [f"secret {number}" for number in range(50)])
    with site.direct() as owner, site.direct("outsider") as outsider:
        space = owner.value("SELECT space FROM weproxy.stores WHERE context = %s", [name])
        owner.execute(f"ANALYZE weproxy.stored_rows, weproxy.values_{space}")
        for view, condition in (("rows", "word ="), (f"values_{space}", "value <"), (f"values_{space}", "word <")):
            sql = f"EXPLAIN SELECT FROM weproxy.readable_{view} WHERE {condition} "
            assert len({outsider.column(sql + text)[0] for text in ("'a frequent secret'", "'secret 3'", "'z'")}) == 1


def test_a_role_gets_stored_vectors_only_if_it_may_read_all_that_went_into_them(site, films):
    site.execute(f"GRANT SELECT (id, body) ON {films} TO reader")
    with site.client("reader") as reader, site.direct("reader") as direct:
        space = direct.value("SELECT space FROM weproxy.stores WHERE context = %s", [films])
        assert embedded(reader, "Alien", films) == pytest.approx(unit("Alien"), abs=1e-6)
        assert reader.error("SELECT * FROM knn('Alien', 3, context => %s)", [films]).sqlstate == "42501"
        ranked = f"SELECT body, cosine_similarity('war', body) s FROM {films} ORDER BY s DESC LIMIT 1"
        assert_same(reader.rows(ranked), nearest(unit("war"), [title for title, _ in FILMS], 1))
        assert direct.error(f"TABLE weproxy.values_{space}").sqlstate == "42501"
        assert direct.error("TABLE weproxy.stored_rows").sqlstate == "42501"
        assert direct.rows(f"TABLE weproxy.readable_values_{space}") == []
        assert direct.rows("SELECT FROM weproxy.readable_rows WHERE word = 'Alien'") == []
        assert direct.rows("SELECT FROM weproxy.readable_changes WHERE space = %s", [space]) == []
        site.execute(f"GRANT SELECT (genre) ON {films} TO reader")
        assert embedded(reader, "Alien", films) == pytest.approx(unit("Alien, a horror film"), abs=1e-6)


def test_a_cached_plan_gives_nothing_to_a_role_that_has_lost_a_right(site, texts):
    name = site.stored(texts[:50])
    site.execute(f"GRANT SELECT ON {name} TO reader")
    with site.client("reader") as reader:
        for _ in range(3):
            assert reader.fast("SELECT * FROM knn(%s, 3, context => %s)", ["one text", name])
        site.execute(f"REVOKE SELECT ON {name} FROM reader")
        assert reader.error("SELECT * FROM knn(%s, 3, context => %s)", ["one text", name]).sqlstate == "42501"


def test_under_a_policy_a_role_searches_the_rows_that_it_sees(site, texts):
    name = site.stored(texts)
    site.execute(f"""
        GRANT SELECT ON {name} TO reader; ALTER TABLE {name} ENABLE ROW LEVEL SECURITY;
        CREATE POLICY halves ON {name} USING (part % 2 = 0)
    """)
    with site.client("reader") as reader:
        for _ in range(3):
            rows = reader.fast(f"SELECT body, cosine_similarity('one', body) s FROM {name} ORDER BY s DESC LIMIT 4")
            assert_same(rows, nearest(unit("one"), texts[::2], 4))
        source = reader.value("SELECT id FROM weproxy.stored_columns WHERE relation = %s::regclass", [name])
        assert reader.rows("SELECT FROM weproxy.readable_rows WHERE source = %s", [source]) == []


def test_a_model_that_is_down_fails_only_what_needs_it_and_the_store_catches_up(site, client, docs, texts):
    name = site.stored(texts[:20])
    site.endpoint.status = 401
    try:
        client.execute(f"UPDATE {name} SET body = 'while it was down' WHERE id = 1")
        fault = client.error("SELECT embed('never seen before', context => 'plain')")
        assert fault.sqlstate == "58000" and MODEL in fault.message_primary and "127.0.0.1" not in fault.message_primary
        assert client.fast("SELECT * FROM knn(%s, 3, context => %s)", [texts[0], docs])
        rig.wait_until(lambda: client.value("SELECT fault FROM weproxy.stores WHERE context = %s", [name]))
        space = client.value("SELECT space FROM weproxy.stores WHERE context = %s", [name])
        assert texts[0] not in client.column(f"SELECT value FROM weproxy.readable_values_{space}")
        assert "1 row pending; waiting, because" in rig.weproxy("status", "--database", site.database).stdout
    finally:
        site.endpoint.status = None
    site.await_stored(name)


def test_a_slow_model_holds_up_no_other_client_and_obeys_the_statement_timeout(site, client, docs, texts):
    site.endpoint.delay = 3
    try:
        for _ in range(2):
            client.execute("SET statement_timeout = '200ms'")
            assert client.error("SELECT embed(%s, context => 'plain')", [f"slow {_}"]).sqlstate == "57014"
            client.execute("SET statement_timeout = '1s'")
            assert client.fast("SELECT * FROM knn(%s, 3, context => %s)", [texts[0], docs])
    finally:
        site.endpoint.delay = 0


def test_a_model_that_the_settings_do_not_name_gets_a_clear_error(site, client, tmp_path):
    site.apply(lost={"model": str(tmp_path / "nowhere")})
    assert "nowhere" in client.error("SELECT embed('text', context => 'lost')").message_primary
    fault = client.error("SELECT cosine_similarity('a', 'b', contexts => '{plain, lost}')")
    assert "nowhere" in fault.message_primary or "same model" in fault.message_primary
    site.apply(lost={"model": MODEL})


def test_a_statement_after_an_error_in_its_transaction_fails_as_in_postgres(client, docs):
    for _ in range(3):
        client.fast("SELECT * FROM knn(%s, 3, context => %s)", ["one text", docs])
    with pytest.raises(psycopg.errors.InFailedSqlTransaction), client.connection.transaction():
        client.error("SELECT 1 / 0")
        client.execute("SELECT * FROM knn(%s, 3, context => %s)", ["one text", docs])
    assert client.fast("SELECT * FROM knn(%s, 3, context => %s)", ["one text", docs])


@pytest.mark.parametrize(
    ("rule", "complaint"),
    [
        ({"model": MODEL, "space": "english"}, "space is for word vectors"),
        ({"model": MODEL, "describe": "{body}"}, "describe needs a model, and columns"),
        ({"model": MODEL, "columns": ["{docs}.body"], "describe": "{bodi}"}, 'names "bodi".*did you mean body'),
        ({"model": MODEL, "columns": ["{docs}.body"], "describe": "{body"}, "an unmatched brace"),
        ({"model": MODEL, "columns": ["{docs}.body"], "describe": "{body!r}"}, "the name of a column, and nothing"),
        ({"model": MODEL, "columns": ["{docs}.body"], "describe": "a film"}, "names no column"),
        ({"model": MODEL, "columns": ["{docs}.part"]}, "holds no text"),
    ],
)
def test_a_bad_rule_is_refused_with_its_cause(site, docs, rule, complaint):
    rule = rule | {"columns": [column.format(docs=docs) for column in rule.get("columns", [])]}
    with pytest.raises(UserError, match=complaint):
        site.apply(bad=rule)
