"""Joins by similarity, fuzzy_join and duplicates, from a client."""

import pytest

from tests.support.endpoint import Endpoint
from tests.support.helpers import assert_same
from tests.support.stores import Site, model_settings, sentences

CUSTOMERS = ["Müller & Söhne GmbH", "Acme Corporation", "Acme Corp.", "Globex (Europe)", "Initech", 'O\'Brien \\ "Co"']
INVOICED = ["Mueller und Soehne", "ACME Corporatoin", "acme corporation inc", "Globex Europe", "Zzyzx", "O'Brien Co"]
JOIN = "SELECT a.id, b.id FROM {a} a JOIN {b} b ON cosine_similarity(a.body, b.body) > 0.55 ORDER BY 1, 2"


@pytest.fixture(scope="module")
def site(small, start_proxy, tmp_path_factory):
    with Endpoint() as endpoint:
        site = Site(small, endpoint, tmp_path_factory.mktemp("rules"))
        site.proxy = start_proxy(small, always_accelerate=True, models=model_settings(endpoint))
        yield site


@pytest.fixture(scope="module", params=["model", "words", "stored words"])
def tables(request, site, real_vectors):
    """`b` has a context unless it goes by the default's words, and `a` borrows that."""
    texts = sentences(real_vectors[0][200:260], 160, longest=3)
    a, b = site.table([*texts[:40], None, texts[0], "qqqzzz"]), site.table([*texts[30:], None, texts[35]])
    if request.param != "words":
        site.stored((), table=b, **({"space": "small"} if request.param == "stored words" else {}))
    return {"a": a, "b": b}


@pytest.fixture(scope="module")
def names(site):
    customers, invoiced = site.stored([*CUSTOMERS, None, "Initech"]), site.table(INVOICED)
    return f"(SELECT body FROM {invoiced})", f"(SELECT body FROM {customers})"


@pytest.fixture
def client(site):
    with site.client() as connection:
        yield connection


def pair_by_pair(client, sql, parameters=None):
    """A similarity inside an expression is no join condition that the proxy replaces."""
    hidden = sql.replace("cosine_similarity(", "(0::real + cosine_similarity(").replace("b.body)", "b.body))")
    assert not any("join by" in line for line in client.plan(hidden, parameters))
    return client.rows(hidden, parameters)


@pytest.mark.parametrize(
    "sql",
    [
        JOIN,
        JOIN.replace("> 0.55", ">= %(t)s"),
        "SELECT a.id, b.id FROM {a} a, {b} b WHERE 0.6 < cosine_similarity(a.body, b.body)"
        " AND a.part < 9 ORDER BY 1, 2",
        "SELECT a.id, b.id FROM {b} a JOIN {b} b ON a.id < b.id"
        " AND cosine_similarity(a.body, b.body) > 0.8 ORDER BY 1, 2",
        "SELECT a.id, b.id, cosine_similarity(a.body, b.body) FROM {a} a JOIN {b} b"
        " ON cosine_similarity(a.body, b.body) > 0.7 ORDER BY 1, 2",
        "SELECT a.id FROM {a} a LEFT JOIN {b} b ON cosine_similarity(a.body, b.body) > 0.9"
        " WHERE b.id IS NULL ORDER BY 1",
        "SELECT a.id, b.id FROM (SELECT id, body FROM {a} WHERE id < 9) a JOIN {b} AS b"
        " ON cosine_similarity(upper(a.body), b.body) > 0.55 ORDER BY 1, 2",
    ],
)
def test_a_join_by_similarity_is_one_batch_with_the_same_rows(client, tables, sql):
    sql, parameters = sql.format(**tables), {"t": 0.6}
    assert any("join by cosine_similarity: accelerated" in line for line in client.plan(sql, parameters))
    assert_same(rows := client.agreed(sql, parameters), pair_by_pair(client, sql, parameters))
    assert rows


def test_a_join_keeps_the_texts_that_come_from_an_outer_joins_nulls(client, tables):
    ((number, text),) = client.rows("SELECT id, body FROM {b} WHERE embed(body) IS NOT NULL LIMIT 1".format(**tables))
    sql = """SELECT b.id FROM (VALUES (1)) one LEFT JOIN {a} a ON a.id < 0
             JOIN {b} b ON cosine_similarity(coalesce(a.body, '{text}'), b.body) > 0.9999"""
    assert number in client.column(sql.format(text=text, **tables))


def test_a_join_takes_a_threshold_that_is_no_real(client, tables):
    sql = "SELECT count(*) FROM {a} a JOIN {b} b ON cosine_similarity(a.body, b.body) > 1e-50".format(**tables)
    assert client.rows(sql) == pair_by_pair(client, sql)


def test_a_join_that_a_key_narrows_is_left_as_it_is(client, tables):
    sql = JOIN.replace("ON", "ON a.id = b.id AND").replace("0.55", "0").format(**tables)
    assert "pairs in one batch" in client.plan(sql)[0]
    assert client.agreed(sql)


def test_similar_pairs_compares_the_values_that_came_after_its_hint(client):
    """As when a row is committed between the proxy's probe and the statement."""
    key = client.value("SELECT weproxy.join_key('similar_pairs', '{default, default}', NULL, 0.5)")
    hint = f'{{"joins": {{"{key}": {{"other": [["dog"], ["cat"], "{{0.75}}", "[\\"dog\\"]", "[\\"cat\\"]"]}}}}}}'
    sql = "SELECT * FROM weproxy.similar_pairs('{dog, dogs}', '{cat, pet, money}', 0.5, options => %s) ORDER BY 1, 2"
    plain = client.rows(sql, [None])
    assert [row[:2] for row in plain] == [("dog", "cat"), ("dog", "pet"), ("dogs", "cat"), ("dogs", "pet")]
    assert_same(client.rows(sql, [hint]), [("dog", "cat", 0.75), *plain[1:]])


def test_fuzzy_join_gives_each_query_its_match_or_null(client, names):
    sql = "SELECT query, target FROM fuzzy_join({}, {}{})"
    assert dict(client.rows(sql.format(*names, ", min_similarity => 0.25"))) == {
        "Mueller und Soehne": CUSTOMERS[0],
        "ACME Corporatoin": "Acme Corporation",
        "acme corporation inc": "Acme Corporation",
        "Globex Europe": "Globex (Europe)",
        "Zzyzx": None,
        "O'Brien Co": CUSTOMERS[-1],
    }
    assert None not in dict(client.rows(sql.format(*names, ""))).values()
    assert sorted(dict(client.rows(sql.format(*names, ", one_to_one => true"))).values()) == sorted(CUSTOMERS)
    assert "by spelling and meaning, for 6 values among 6" in client.plan(sql.format(*names, ""))[0]


def test_meaning_decides_where_spelling_cannot(client):
    rows = client.rows("SELECT query, target FROM fuzzy_join('{dog, cash}', '{money, pet, war, school, house}')")
    assert rows == [("cash", "money"), ("dog", "pet")]


def test_fuzzy_join_takes_parameters_empty_sets_and_sets_that_differ_by_row(client):
    sql = "SELECT * FROM fuzzy_join(%s::text[], %s::text[], %s, %s)"
    assert client.rows(sql, [["dog", None, "dog"], ["dog"], True, 0.5]) == [("dog", "dog", 1)]
    assert client.rows(sql, [["dog"], [], None, None]) == [("dog", None, None)]
    assert client.rows(sql, [[], ["dog"], False, None]) == client.rows(sql, [None, None, False, None]) == []
    blocks = """SELECT block, target
                FROM (VALUES (1, '{huose}'::text[], '{house, dog}'::text[]), (2, '{huose}', '{hose}'))
                given (block, qs, candidates), fuzzy_join(qs, candidates) ORDER BY 1"""
    assert client.rows(blocks) == [(1, "house"), (2, "hose")]
    two = "SELECT x.target, y.target FROM fuzzy_join('{dgo}', '{dog}') x, fuzzy_join('{cta}', '{cat}') y"
    assert client.rows(two) == [("dog", "cat")]
    assert client.rows("SELECT target FROM fuzzy_join('{house}', '{dgo, huose}')") == [("huose",)]


def test_duplicates_gives_each_pair_once(client, names):
    ((word, other, similarity),) = client.rows(f"SELECT * FROM duplicates({names[1]}, 0.4)")
    assert (word, other) == ("Acme Corp.", "Acme Corporation") and 0.4 < similarity < 1
    assert client.rows(f"SELECT * FROM duplicates({names[1]}, NULL)") == []


def test_both_work_in_any_transaction_and_in_a_write(client, names):
    sql = "SELECT * FROM fuzzy_join({}, {})".format(*names)
    expected = client.rows(sql)
    assert_same(client.plain(sql), expected)
    with client.connection.transaction():
        client.execute(f"SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; CREATE TEMPORARY TABLE matches AS {sql}")
        assert_same(client.rows("TABLE matches"), expected)


def test_their_errors_name_the_cause(site, client):
    faults = {
        "SELECT * FROM fuzzy_join('{a}', '{b}', min_similarity => 50)": "from 0 to 1, not 50",
        "SELECT * FROM duplicates('{a, b}', 0.5, context => 'nowhere')": 'context "nowhere" does not exist',
        "SELECT * FROM fuzzy_join(ARRAY[random()::text], '{b}')": "depend on random",
    }
    for sql, message in faults.items():
        assert message in client.error(sql).message_primary
    with site.direct() as direct:
        assert "only the weproxy proxy" in direct.error("SELECT weproxy.fuzzy_join('{a}', '{b}')").message_primary
    with site.client("outsider") as outsider:
        assert outsider.error("SELECT * FROM fuzzy_join('{a}', '{b}')").sqlstate == "42501"


def test_groups_gives_its_similarity_by_name_only(client):
    call = "groups('{dog, money, qqqzzz}', '{cat, bank}')"
    assert len(client.rows(f"SELECT * FROM {call}")[0]) == 2
    rows = client.rows(f"SELECT token, similarity, certainty(similarity, 2) > 0.5 FROM {call} ORDER BY similarity DESC")
    expected = client.rows("SELECT cosine_similarity('dog', 'cat'), cosine_similarity('money', 'bank')")[0]
    assert_same(rows, [("dog", expected[0], True), ("money", expected[1], True), ("qqqzzz", None, None)])


@pytest.mark.parametrize("cast", ["real[]", "real[]::float8[]"])
def test_an_array_of_numbers_is_a_vector(client, cast):
    expected = client.rows("SELECT * FROM knn(embed('dog'), 3)")
    assert_same(client.agreed(f"SELECT * FROM knn(embed('dog')::{cast}, 3)"), expected)
    numbers = client.value("SELECT embed('dog')::real[]")
    assert_same(client.agreed("SELECT * FROM knn_in(%s, 1, '{dog, war}')", [numbers]), expected[:1])
