"""What statements mean through the proxy, against SQL that is bound here and sent straight to Postgres.

fruit.colour has the context `narrow`, whose space gives other neighbours than the default one.
"""

import pytest

from tests.support.helpers import assert_same

NARROW = "SELECT word FROM weproxy.knn('red', 3, context => 'narrow')"
DEFAULT = "SELECT word FROM weproxy.knn('red', 3)"
RED = "(SELECT * FROM fruit WHERE colour = 'red' LIMIT 1)"


@pytest.mark.parametrize(
    ("rows", "argument", "expected"),
    [
        ("fruit", "colour", NARROW),
        ("public.fruit", "public.fruit.colour", NARROW),
        ('"fruit" AS "F"', '"F"."colour"', NARROW),
        ("fruit f (n, c)", "c", NARROW),
        ("fruit", "lower(trim(colour))::varchar || ''", NARROW),
        ("fruit", "coalesce(colour, 'x')", NARROW),
        (f"{RED} s", "colour", NARROW),
        ("(SELECT colour AS c FROM fruit UNION SELECT 'blue') s", "s.c", NARROW),
        ("(fruit JOIN (SELECT 1) one ON true)", "colour", NARROW),
        ("(fruit JOIN (SELECT 1) one ON true) j", "j.colour", NARROW),
        ("(fruit JOIN LATERAL (SELECT colour AS c) l ON true) j", "c", NARROW),
        ("fruit, unnest(ARRAY[colour]) u (c)", "c", NARROW),
        ("fruit, LATERAL (SELECT colour AS c) l", "c", NARROW),
        ("(SELECT 1) one", f"(SELECT colour FROM {RED} s)", NARROW),
        ("(WITH f AS (SELECT colour FROM fruit) SELECT * FROM f) s", "colour", NARROW),
        ("(WITH RECURSIVE r (c) AS (SELECT colour FROM fruit UNION SELECT c FROM r) SELECT * FROM r) s", "c", NARROW),
        (
            "(SELECT * FROM (SELECT colour, name FROM fruit) f JOIN fruit g USING (name)) s (n, c, d)",
            "c",
            NARROW,
        ),
        (
            "(SELECT * FROM (SELECT colour, name FROM fruit) f NATURAL JOIN (SELECT 'apple' AS name) g) s (n, c)",
            "c",
            NARROW,
        ),
        ("(SELECT 'red' AS colour) own RIGHT JOIN fruit USING (colour)", "colour", NARROW),
        ('(SELECT colour COLLATE "C" FROM fruit) s', "colour", NARROW),
        ("(SELECT CASE WHEN false THEN '' ELSE colour END FROM fruit) s", "colour", NARROW),
        ("(SELECT trim(colour) FROM fruit) s", "btrim", NARROW),
        ("unnest(ARRAY(SELECT colour FROM fruit))", "unnest", NARROW),
        ("fruit, ROWS FROM (unnest(ARRAY[colour]), generate_series(1, 1)) r (c, n)", "c", NARROW),
        ("painted", "paint", NARROW),
        ("repainted", "paint", NARROW),
        ("(WITH fruit AS (SELECT 'red' AS colour) SELECT * FROM fruit) s", "colour", DEFAULT),
        ("(SELECT 'red' AS colour FROM fruit) s", "colour", DEFAULT),
        ("fruit", "CASE WHEN colour = 'red' THEN 'red' END", DEFAULT),
        ("(SELECT 1) one", "(SELECT 'red' FROM fruit WHERE colour = 'red' LIMIT 1)", DEFAULT),
    ],
)
def test_an_argument_gets_its_columns_context(client, direct, rows, argument, expected):
    assert direct.rows(NARROW) != direct.rows(DEFAULT)
    client.execute("CREATE TEMP VIEW painted AS SELECT name, colour AS paint FROM fruit")
    client.execute("CREATE TEMP VIEW repainted AS SELECT * FROM painted")
    sql = f"SELECT DISTINCT word FROM {rows}, knn({argument}, 3) WHERE {argument} = 'red' ORDER BY 1"
    assert client.fast(sql) == direct.rows(f"{expected} ORDER BY 1")


@pytest.mark.parametrize(
    ("sql", "bound"),
    [
        (
            f"SELECT cosine_similarity('blue', colour) FROM {RED} s",
            "SELECT weproxy.cosine_similarity('blue', 'red', context => 'narrow')",
        ),
        (f"SELECT word FROM {RED} s, knn(colour, 3, context => 'default')", DEFAULT),
        (f"SELECT word FROM {RED} s, weproxy.knn(colour, 3)", DEFAULT),
        (f"SELECT word FROM {RED} s, KNN /* why not */ (k => 3, q => colour)", NARROW),
        ("SELECT word FROM\"knn\"(E'\\x72ed', 3, recall => 0.9, plan => $$exact$$)", DEFAULT),
        (
            f"SELECT b.word FROM {RED} s, knn(colour, 1) a, knn(a.term, 2) b",
            "SELECT b.word FROM weproxy.knn('red', 1, 'narrow') a, weproxy.knn(a.word, 2, 'narrow') b",
        ),
        (  # each argument in its own context: `brands` does not split values into words
            "SELECT cosine_similarity(title, name) FROM movies, (SELECT name || ' inc' FROM companies) c (name) "
            "WHERE title = 'Alien' AND name = 'Apple inc'",
            "SELECT NULL::real WHERE weproxy.cosine_similarity('Alien', 'Apple inc') IS NOT NULL",
        ),
        (
            "SELECT t.term, score, w, squaredistance FROM knn('red', 2) t, knn_in('a', 1, '{b}') renamed (w, s)",
            "SELECT word, similarity, 'b', (2 - 2 * similarity)::real FROM weproxy.knn('red', 2)",
        ),
        (
            "SELECT word FROM knn_in('red', 1, (SELECT array_agg(name) FROM fruit))",
            "SELECT word FROM weproxy.knn_in('red', 1, ARRAY(SELECT name FROM fruit))",
        ),
        (
            "SELECT length(word) / 99 AS score, count(*) FROM knn('red', 9) GROUP BY score",
            "SELECT 0, 9",
        ),
        ("SELECT DISTINCT ON (term) 1 AS term FROM knn('red', 9) ORDER BY term", "SELECT 1"),
        ("SELECT knn('red', 1)::text ~ '^[(]'", "SELECT true"),
        ("SELECT score FROM (SELECT 7 AS score) own, knn('red', 1)", "SELECT 7"),
        ("SELECT word FROM (SELECT '{tax, red}'::text[] AS w) s, knn(w[1 + 1], 3)", DEFAULT),
        ("SELECT word FROM (SELECT 'red' AS a\xa0b) s, knn(a\xa0b, 3)", DEFAULT),
    ],
)
def test_statements(client, direct, sql, bound):
    expected = direct.rows(bound)
    assert expected
    assert_same(client.fast(sql), expected)


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("SELECT * FROM knn('red', 1)", ["word", "similarity"]),
        ("SELECT term, t.score, squaredistance FROM knn('red', 1) t", ["term", "score", "squaredistance"]),
        ("SELECT (term), score::numeric(3, 2), CAST(t.score AS text) FROM knn('red', 1) t", ["term", "score", "score"]),
        ("SELECT word, term AS x, * FROM knn_batch('{red}', 1)", ["word", "x", "query", "target", "similarity"]),
        ("SELECT term, grouping.groupterm FROM grouping('{red}', '{blue}')", ["term", "groupterm"]),
        ("SELECT s.term FROM (SELECT term FROM knn('red', 1) GROUP BY term ORDER BY term) s", ["term"]),
        ("SELECT analogy_3cosadd('a', 'b', 'c'), now(), char_length('a')", ["analogy_3cosadd", "now", "char_length"]),
    ],
)
def test_result_columns_have_the_names_asked_for(client, sql, names):
    assert [column.name for column in client.execute(sql).description] == names


@pytest.mark.parametrize(
    ("tail", "first"),
    [
        ("ORDER BY cosine_similarity('dog', w) DESC", "cat"),
        ("ORDER BY s DESC", "cat"),
        ("ORDER BY 2 DESC", "cat"),
        ("ORDER BY round(cosine_similarity('dog', w)::numeric, 2) DESC, w DESC", "cat"),
        ("UNION SELECT 'tax', -1 ORDER BY s DESC", "cat"),
        ("ORDER BY rank() OVER (ORDER BY cosine_similarity('dog', w) DESC)", "cat"),
        ("ORDER BY power(greatest(cosine_similarity('dog', w), cosine_similarity('cow', w)), 2) DESC", "cat"),
        ("ORDER BY max(cosine_similarity('dog', w)) OVER (PARTITION BY w) DESC", "cat"),
        ("ORDER BY s DESC NULLS FIRST", "qqqq"),
        ("ORDER BY nullif(w, 'qqqq') DESC", "qqqq"),
        ("ORDER BY weproxy.cosine_similarity('dog', w) DESC", "qqqq"),
    ],
)
def test_unknown_words_sort_last(client, tail, first):
    sql = f"SELECT w, cosine_similarity('dog', w) AS s FROM unnest('{{car, qqqq, cat}}'::text[]) w {tail}"
    assert client.fast(sql)[0][0] == first


def test_a_temporary_table_hides_the_one_with_the_rule_even_from_a_prepared_statement(client, direct):
    sql = "SELECT word FROM (SELECT colour FROM fruit WHERE colour = %s LIMIT 1) s, knn(colour, 3)"
    client.execute("PREPARE by_sql AS " + sql.replace("%s", "$1"))
    for expected in (NARROW, DEFAULT):
        assert client.fast(sql, ["red"], prepare=True) == direct.rows(expected)
        assert client.fast("EXECUTE by_sql('red')") == direct.rows(expected)
        client.execute("CREATE TEMP TABLE IF NOT EXISTS fruit AS SELECT * FROM fruit")


@pytest.mark.parametrize("kind", ["VIEW", "MATERIALIZED VIEW"])
def test_a_view_keeps_the_bound_call(client, direct, kind):
    client.execute(f"CREATE {kind} reds AS SELECT term FROM {RED} s, knn(colour, 3)")
    try:
        assert any("plain functions" in notice for notice in client.notices)
        assert direct.rows("SELECT term FROM reds") == direct.rows(NARROW)
        definition = direct.value("SELECT pg_get_viewdef('reds')")
        assert "narrow" in definition
        assert "hint" not in definition
    finally:
        client.execute(f"DROP {kind} reds")


def test_the_users_own_function_wins_where_it_fits(client):
    with client.connection.transaction(force_rollback=True):
        client.execute("CREATE FUNCTION cosine_similarity(float8[], float8[]) RETURNS int RETURN 7")
        client.execute("CREATE FUNCTION embed(text) RETURNS text RETURN 'theirs'")
        sql = "SELECT cosine_similarity(ARRAY[1.0], %s::float8[]), cosine_similarity('dog', 'dog'), embed('dog')"
        assert client.fast(sql, [[1.0]]) == [(7, 1.0, "theirs")]
        sql = "SELECT embed('dog'), current_query()"
        assert client.rows(sql) == [("theirs", sql)]


@pytest.mark.parametrize(
    "sql",
    [
        "select  current_query() -- knn('dog', 1)",
        "SELECT current_query(), 'knn(1, 2)', $x$ analogy(a, b, c) $x$",
        "SELECT current_query(), GROUPING(name, colour) FROM fruit GROUP BY ROLLUP (name, colour)",
        "SELECT current_query(), count(*) OVER (ORDER BY name GROUPS (1) PRECEDING) FROM fruit",
        "WITH groups (a, b) AS (SELECT 1, 2) SELECT current_query() FROM groups cluster (c, d)",
        "CREATE TEMP TABLE groups (a text, b text); INSERT INTO groups (a, b) SELECT current_query(), '' RETURNING a",
    ],
)
def test_other_statements_arrive_byte_for_byte(client, sql):
    cursor = client.execute(sql)
    while cursor.nextset():
        pass
    assert cursor.fetchone()[0] == sql


@pytest.mark.parametrize(
    ("sql", "sqlstate", "says"),
    [
        ("SELECT * FROM knn('dog', -1)", "22023", "k must be 0 or more"),
        ("SELECT * FROM knn_batch('{}', -1)", "22023", "k must be 0 or more"),
        ("SELECT * FROM cluster('{dog}', 0)", "22023", "k must be 1 or more"),
        ("SELECT * FROM knn('dog', 'many')", "22P02", "invalid input syntax"),
        ("SELECT * FROM knn(7, 3)", "42883", "knn(q text, k integer)"),
        ("SELECT * FROM knn('dog')", "42883", "knn(q text, k integer)"),
        ("SELECT * FROM knn('dog', 3, colour => 'red')", "42883", "knn(q text, k integer)"),
        ("SELECT * FROM knn('dog', 3, context => 'nope')", "42704", "brands, close, default, films, narrow"),
        ("SELECT * FROM knn('dog', 3, recall => 2)", "22023", "recall must be"),
        ("SELECT * FROM knn('dog', 3, plan => 'fast')", "22023", "plan must be"),
        ("SELECT * FROM knn('[1,2]'::\"Ext\".vector, 3)", "22000", "2 dimensions"),
        ("SELECT * FROM knn_in('dog', 3, (SELECT * FROM fruit))", "42601", "one column"),
        ("SELECT cosine_similarity(title, colour) FROM movies, fruit LIMIT 1", "22023", "context =>"),
        ("SELECT embed(title || colour) FROM movies, fruit", "42P08", "context =>"),
        ("SELECT embed((f).colour) FROM fruit f", "42P08", "context =>"),
        ("SELECT embed(colour) FROM json_populate_record(NULL::fruit, '{}')", "42P08", "context =>"),
        ("SELECT term FROM knn('dog', 1) a, knn('cat', 1) b", "42702", "ambiguous"),
        ("SELECT * FROM nowhere, knn(nothing, 3)", "42P01", "nowhere"),
        ("SELECT * FROM knn('dog', 3", "42601", "syntax error"),
        ("SELECT * FROM knn('dog, 3)", "42601", "unterminated"),
        ("SELECT * FROM knn('dog', 3,)", "42601", "syntax error"),
        ("SELECT * FROM knn('dog', 3) ORDER BY 1 USING <", "42883", "cannot read"),
        ("SELECT * FROM knn('dog', 3) ORDER BY 9 DESC", "42P10", "not in select list"),
        ("SELECT analogy('a', 'b', min(name)) FROM fruit GROUP BY 5", "42P10", "not in select list"),
        ("SELECT analogy('a', 'b', min(name)) FROM fruit GROUP BY 0", "42P10", "not in select list"),
        ("SELECT \xa0embed('dog')", "42883", "does not exist"),
        ("SELECT cosine_similarity('dog', SELECT 1, 2)", "42601", "syntax error"),
        ("SELECT * FROM movies, knn(title, 1 / (id - id))", "22012", "division by zero"),
    ],
)
@pytest.mark.parametrize("prepare", [False, True])
def test_bad_input(client, sql, sqlstate, says, prepare):
    error = client.error(sql, prepare=prepare)
    assert error.sqlstate == sqlstate
    assert says in f"{error.message_primary} {error.message_hint}"
    assert client.fast("SELECT analogy('man', 'king', 'woman')") == [("queen",)]


def test_an_error_points_into_the_users_text(client):
    sql = "SELECT 'ü'; SELECT term, 'é' FROM knn_in('dog', 3, (SELECT name FROM fruit)) WHERE nonsense"
    assert int(client.error(sql).statement_position) == sql.index("nonsense") + 1


@pytest.mark.parametrize("join", ["CROSS JOIN", "NATURAL JOIN"])
def test_on_conflict_may_follow_a_join_that_has_no_on(client, direct, join):
    client.execute("CREATE TEMP TABLE found (word text PRIMARY KEY)")
    sql = f"INSERT INTO found SELECT term FROM {RED} s {join} knn(colour, 3) ON CONFLICT DO NOTHING RETURNING word"
    assert client.fast(sql) == direct.rows(NARROW)
