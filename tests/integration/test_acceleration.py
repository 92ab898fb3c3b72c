"""Hints change no row, and are really used."""

import random

import pytest
from psycopg.conninfo import make_conninfo

from tests.support.helpers import Client, assert_same

DESIGN_EXAMPLES = [
    """SELECT m.title, t.word, t.squaredistance
       FROM movies AS m, most_similar(m.title, (SELECT title FROM movies)) AS t;""",
    "SELECT keyword FROM keywords ORDER BY cosine_similarity('comedy', keyword) DESC;",
    "SELECT m.title, t.term, t.score FROM movies AS m, kNN(m.title, 3) AS t ORDER BY m.title ASC, t.score DESC;",
    "SELECT analogy_3cosadd('Godfather', 'Francis_Ford_Coppola', m.title) FROM movies AS m;",
    """SELECT DISTINCT title FROM movies WHERE keyword = ANY(
       SELECT term FROM kNN_in('historical fiction', 10, ARRAY(SELECT keyword FROM movies)));""",
    "SELECT term, groupterm FROM grouping((SELECT title FROM movies), '{Europe, America}');",
]

TEXTS = [
    *("dog", "Dog", "DOG", "cat", "king", "woman", "paris", "red wine", "ice_cream", "The Lord of the Rings", "LOTR"),
    *(
        "o'clock",
        'dog\'s "life"',
        "back\\slash",
        "café",
        "CAFÉ",
        "日本語",
        "100%",
        "$1",
        "{a,b}",
        "NULL",
        "'#1'",
        "a;b--c",
    ),
    *("qqqq", "", "of the", None),
]


class Statements:
    """Makes statements over a table t (id, a, b, tags)."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.parameters = {}

    def pick(self, *makers):
        return self.random.choice(makers)()

    def constant(self):
        text = self.random.choice(TEXTS)
        if text is None or "%" in text or self.random.random() < 0.3:
            return self.parameter(text)
        return self.random.choice(["'{}'".format(text.replace("'", "''")), f"$q${text}$q$"])

    def parameter(self, value):
        name = f"p{len(self.parameters)}"
        self.parameters[name] = value
        return f"%({name}){self.random.choice('tb')}"

    def text(self, row, depth=0):
        nested = [lambda: self.word(row, depth + 1)] * (depth < 1)
        return self.pick(lambda: f"{row}.a", lambda: f"{row}.b", lambda: f"upper({row}.a)", self.constant, *nested)

    def array(self, row):
        return self.pick(
            lambda: "(SELECT a FROM t)",
            lambda: "ARRAY(SELECT b FROM t WHERE id > 2)",
            lambda: f"(SELECT s.b FROM t s WHERE s.id <> {row}.id)",
            lambda: f"{row}.tags",
            lambda: f"ARRAY[{self.constant()}, {row}.b, 'cat']",
            lambda: self.parameter(self.random.sample(TEXTS, 9)) + "::text[]",
        )

    def labels(self, row):
        """Each has a vector in every context."""
        return self.pick(
            lambda: "(SELECT unnest('{man, Red House, the car}'::text[]))",
            lambda: f"ARRAY['man', NULL, 'red house ' || {row}.b]",
            lambda: self.parameter(["MAN", "man", "not good"]) + "::text[]",
        )

    def k(self, row):
        return self.pick(lambda: "1", lambda: "3", lambda: f"{row}.id - 1", lambda: self.parameter(4))

    def context(self):
        return self.random.choice(["", "", "", ", context => 'films'", ", context => 'close'", ", context => 'narrow'"])

    def word(self, row, depth=0):
        name = self.random.choice(["analogy", "analogy_3cosmul", "analogy_pair_direction", "analogy_in"])
        members = f", {self.array(row)}" if name == "analogy_in" else ""
        return f"{name}('man', {self.text(row, depth)}, {self.text(row, depth)}{members}{self.context()})"

    def score(self, row):
        return f"cosine_similarity({self.text(row)}, {self.text(row)}{self.context()})"

    def table(self, row):
        """A FROM item n, with a column `term`."""
        call = self.pick(
            lambda: f"knn({self.text(row)}, {self.k(row)}{self.context()})",
            lambda: f"knn(centroid({self.array(row)}), 2)",
            lambda: f"knn_in({self.text(row)}, {self.k(row)}, {self.array(row)}{self.context()})",
            lambda: f"knn_in(embed({self.text(row)}), 2, {self.array(row)})",
            lambda: f"most_similar({self.text(row)}, {self.array(row)}{self.context()})",
            lambda: f"knn_batch({row}.tags, {self.k(row)}{self.context()})",
            lambda: f"knn_join({row}.tags, {self.k(row)}, {self.array(row)}{self.context()})",
            lambda: f"groups({row}.tags, {self.labels(row)}{self.context()})",
        )
        return f"{call} n"

    def query(self):
        return self.pick(
            lambda: f"SELECT id, {self.word('t')}, {self.score('t')} FROM t",
            lambda: f"SELECT id FROM t WHERE {self.score('t')} > 0.3 OR {self.word('t')} < 'm'",
            lambda: f"SELECT id FROM t ORDER BY {self.word('t')} DESC, id LIMIT 4",
            lambda: "SELECT x.id, y.id AS other FROM t x JOIN t y ON cosine_similarity(x.a, y.b) > 0.3",
            lambda: f"SELECT id, n.* FROM t, {self.table('t')} WHERE id <> 3",
            lambda: f"SELECT x.id, n.term FROM t x JOIN t y USING (id) LEFT JOIN LATERAL {self.table('y')} ON true",
            lambda: f"SELECT id, (SELECT min(term) FROM {self.table('t')}) FROM t",
            lambda: f"SELECT id FROM t WHERE EXISTS (SELECT FROM {self.table('t')} WHERE term > t.b)",
            lambda: (
                f"WITH c AS (SELECT id, term AS a, b, tags FROM t, {self.table('t')} WHERE id < 4) "
                f"SELECT id, {self.score('c')} FROM c"
            ),
            lambda: (
                f"SELECT term FROM t, {self.table('t')} {self.random.choice(['UNION ALL', 'EXCEPT', 'INTERSECT'])} "
                f"SELECT {self.word('t')} FROM t"
            ),
            lambda: "SELECT b, analogy_in('man', 'king', b, array_agg(a)) FROM t GROUP BY 1",
        )


def run_as(use, client, query, parameters):
    """The rows of a query, got by way of another statement. Postgres takes no parameters in most of those."""
    if use == "select":
        return client.rows(query, parameters)
    query = client.literal(query, parameters)
    with client.connection.transaction(force_rollback=True):
        if use == "cursor":
            client.execute(f"DECLARE c CURSOR FOR {query}")
            return client.rows("FETCH ALL c")
        if use == "prepare":
            client.execute(f"PREPARE p AS {query}")
            rows = client.rows("EXECUTE p")
            client.execute("DEALLOCATE p")
            return rows
        client.execute(f"CREATE TEMP TABLE result AS {query}" + " WITH NO DATA" * (use != "create"))
        if use == "insert":
            client.execute(f"INSERT INTO result {query}")
        if use == "copy":
            with client.connection.cursor().copy(f"COPY ({query}) TO STDOUT") as copy:
                data = b"".join(copy)
            with client.connection.cursor().copy("COPY result FROM STDIN") as copy:
                copy.write(data)
        return client.rows("TABLE result")


def in_order(rows):
    return sorted(
        rows,
        key=lambda row: ([str(x) for x in row if not isinstance(x, float)], [x for x in row if isinstance(x, float)]),
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_random_statements_give_the_same_rows_with_and_without_hints(client, seed):
    chance = random.Random(seed)
    client.execute("CREATE TEMP TABLE t (id int, a text, b varchar, tags text[])")
    for number in range(1, 7):
        client.execute(
            "INSERT INTO t VALUES (%s, %s, %s, %s)", [number, *chance.choices(TEXTS, k=2), chance.choices(TEXTS, k=3)]
        )
    with_answers = 0
    for _ in range(25):
        statements = Statements(chance.random())
        query, use = (
            statements.query(),
            chance.choice(["select"] * 5 + ["cursor", "prepare", "create", "insert", "copy"]),
        )
        print(use, query, statements.parameters)
        with client.only_hints():
            fast = run_as(use, client, query, statements.parameters)
        client.execute("SET weproxy.accelerate = off")
        before = client.unhinted
        assert_same(in_order(fast), in_order(run_as(use, client, query, statements.parameters)))
        client.execute("RESET weproxy.accelerate")
        with_answers += client.unhinted > before
    assert with_answers >= 15


@pytest.mark.slow
@pytest.mark.parametrize("sql", DESIGN_EXAMPLES)
def test_freddys_examples(client, sql):
    assert client.agreed(sql)


def test_update_and_delete(client, direct):
    client.execute("CREATE TEMP TABLE pets AS SELECT unnest('{dog, cat, car}'::text[]) AS name, '' AS near")
    with client.only_hints():
        client.execute("UPDATE pets p SET near = (SELECT term FROM knn(p.name, 1)) FROM fruit WHERE colour = 'red'")
        client.execute(
            "DELETE FROM pets USING knn('truck', 20) t WHERE name = term AND cosine_similarity(name, 'road') > 0"
        )
    expected = direct.rows("SELECT query, target FROM weproxy.knn_batch('{cat, dog}', 1)")
    assert client.rows("SELECT * FROM pets ORDER BY name") == expected


def test_many_equal_vectors_are_ordered_by_word(client):
    members = ["cat" + " " * count for count in range(200, 0, -1)]
    assert client.agreed("SELECT word FROM knn_in('dog', 2, %s)", [members]) == [("cat ",), ("cat  ",)]


@pytest.mark.parametrize(("context", "rows"), [("default", 6), ("close", 2)])
def test_ties_in_a_join_do_not_unpack_its_set(proxy, context, rows):
    members = ["cat" + " " * count for count in range(200)]
    with Client(make_conninfo(proxy.url, user="postgres")) as admin, admin.connection.transaction():
        admin.execute("SET LOCAL track_functions = 'all'")
        sql = f"SELECT * FROM knn_join('{{dog, cow, car}}', 2, %s, context => '{context}')"
        assert len(admin.fast(sql, [members])) == rows
        calls = dict(admin.rows("SELECT funcname, calls FROM pg_stat_xact_user_functions"))
    assert (calls["rank"], calls.get("members")) == (3, None)


def test_large_k(client, real_vectors):
    assert len(client.agreed("SELECT * FROM knn('dog', 2000)")) == 2000
    assert client.fast("SELECT count(*) FROM knn('dog', 9223372036854775807)") == [(len(real_vectors[0]) - 1,)]


def test_the_limit_on_answers_is_for_all_calls_together(client):
    words = "(SELECT word FROM weproxy.space_english ORDER BY position LIMIT {})".format
    plan = client.plan(f"SELECT * FROM knn_batch({words(150)}, 15000) a, knn_batch({words(100)}, 15000) b")
    assert sorted("past 3,000,000 rows" in line for line in plan) == [False, True]


def test_a_call_for_each_row_is_one_batch(client):
    assert client.plan("SELECT * FROM fruit, knn(name, 3)") == [
        "knn: accelerated: exact search of 20,000 vectors for 45 values"
    ]


@pytest.mark.parametrize(
    ("sql", "values"),
    [
        ("SELECT * FROM big, knn(word, 1) t LIMIT 5", 74),
        ("SELECT * FROM (SELECT term FROM big, knn(word, 1)) s LIMIT 5", 74),
        ("SELECT analogy('man', 'king', word) FROM big ORDER BY position DESC LIMIT 5", 74),
        ("SELECT * FROM big, knn(word, 1) t WHERE position <= 7 AND t.score > 0", 7),
        ("SELECT * FROM big JOIN generate_series(1, 7) position USING (position), knn(word, 1) t", 7),
    ],
)
def test_a_probe_keeps_to_the_rows_that_the_statement_needs(client, sql, values):
    client.execute("CREATE TEMP TABLE big AS SELECT word, row_number() OVER () AS position FROM weproxy.space_english")
    client.execute("ANALYZE big")
    assert client.plan(sql)[0].endswith(f"for {values} values")
    assert client.fast(sql)


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("CREATE MATERIALIZED VIEW v AS SELECT analogy('a', 'b', 'c')", "a view stores it"),
        ("SELECT *, analogy('a', 'b', min(name)) FROM fruit GROUP BY 1, 2", "position"),
        ("SELECT * FROM knn('dog', (random() * 3)::int)", "random"),
        ("SELECT * FROM movies TABLESAMPLE SYSTEM (1), knn(title, 1)", "system"),
        ("WITH d AS (DELETE FROM fruit RETURNING name) SELECT * FROM d, knn(name, 1)", "itself writes"),
        ("WITH RECURSIVE r (w) AS (SELECT 'dog' UNION SELECT word FROM r, knn(w, 1)) SELECT * FROM r", "recursive"),
        ("SELECT * FROM fruit, knn(name, 1 / (length(name) - 5))", "division by zero"),
    ],
)
def test_explain_says_why_not(client, sql, reason):
    (line,) = client.plan(sql)
    assert "not accelerated, because" in line
    assert reason in line


@pytest.mark.parametrize(
    "sql",
    [
        "WITH RECURSIVE r (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) "
        "SELECT analogy('a', 'b', n::text) FROM r WHERE n < 3 LIMIT 2",
        "SELECT a.word FROM big a, big b WHERE cosine_similarity(a.word, b.word) > 0.1 LIMIT 2",
        "SELECT n FROM generate_series(1, 2) n "
        "WHERE EXISTS (SELECT FROM big a, big b WHERE cosine_similarity(a.word, b.word) > 0)",
    ],
)
def test_a_probe_does_not_run_on_where_the_statement_stops(client, sql):
    client.execute("CREATE TEMP TABLE big AS SELECT word FROM weproxy.space_english; SET statement_timeout = '20s'")
    assert all("1,000 pairs" in line or "recursive" in line for line in client.plan(sql))
    assert len(client.rows(sql)) == 2


def test_explain_in_other_formats_and_with_parameters(client):
    sql = "SELECT * FROM knn(%s, 3)"
    expected = client.plan(sql, ["dog"])
    with client.only_hints():
        *planned, actual = client.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", ["dog"])[0]["weproxy"]
    assert planned == expected
    assert actual.startswith("knn:   actual: 1 answered in ")
    assert client.value(f"EXPLAIN (FORMAT XML) {sql}", ["dog"]).endswith("</explain>")
    assert f"weproxy: {expected[0]}" in client.notices
    client.execute("SET weproxy.accelerate = off")
    assert client.plan(sql, ["dog"]) == ["knn: not accelerated, because weproxy.accelerate is off"]


def test_a_probe_runs_nothing_volatile(client):
    client.execute(
        "CREATE TEMP SEQUENCE calls; CREATE TEMP VIEW counted AS SELECT 'dog' AS w, nextval('calls')::int AS n"
    )
    client.execute("PREPARE p AS SELECT * FROM knn('dog', $1)")
    assert len(client.rows("SELECT * FROM knn('dog', nextval('calls'))")) == 1
    assert len(client.rows("SELECT * FROM counted, knn(w, n)")) == 2
    assert len(client.rows("EXECUTE p(nextval('calls'))")) == 3
    assert len(client.fast("SELECT * FROM fruit, knn(name, 1) WHERE name = 'apple' AND nextval('calls') > 0")) == 1
    assert client.value("SELECT currval('calls')") == 4


def test_a_probe_cannot_write_even_through_a_mislabelled_function(client):
    with client.connection.transaction(force_rollback=True):
        client.execute("CREATE SEQUENCE calls")
        client.execute(
            "CREATE FUNCTION sly() RETURNS int STABLE LANGUAGE plpgsql AS 'BEGIN RETURN nextval(''calls''); END'"
        )
        assert len(client.rows("SELECT * FROM knn('dog', sly())")) == 1
        assert client.value("SELECT currval('calls')") == 1


def test_a_failing_probe_does_not_fail_the_statement(client):
    sql = "SELECT CASE WHEN n > 0 THEN analogy('man', 'king', repeat('woman', 1 / n)) END FROM generate_series(0, 1) n"
    with client.connection.transaction():
        assert client.column(sql) == [None, "queen"]


def test_serializable_transactions_get_no_hints(client):
    client.execute("BEGIN ISOLATION LEVEL SERIALIZABLE")
    assert "SERIALIZABLE" in client.plan("SELECT analogy('man', 'king', 'woman')")[0]
    assert client.value("SELECT analogy('man', 'king', 'woman')") == "queen"
    assert not client.rows("SELECT FROM pg_locks WHERE relation = 'weproxy.changes'::regclass AND mode = 'SIReadLock'")


def test_a_set_that_is_read_in_pieces_keeps_every_kind_of_member(client, real_vectors):
    odd = ['dog",\n "cat', "dog\\", "DOG", "hot dog", "qqzzqq", ",\n", "]]}"]
    members = [*real_vectors[0][:3000], *(f"{word}{tail}" for word in real_vectors[0][3000:3300] for tail in odd)]
    sql = "SELECT word FROM knn_in('puppy', 10000, %s) ORDER BY word"
    found = {word for (word,) in client.agreed(sql, [members + odd])}
    assert found & set(odd) == set(odd[:4])
