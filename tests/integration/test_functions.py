"""The plain SQL functions, without the proxy, against numpy."""

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support.helpers import Client, assert_same
from weproxy.schema import installation
from weproxy.sql.functions import FUNCTIONS

ANALOGIES = [("man", "king", "woman"), ("paris", "france", "rome"), ("good", "better", "bad")]


@pytest.fixture(scope="module")
def unit(real_vectors):
    words, vectors = real_vectors
    return dict(zip(words, vectors / np.linalg.norm(vectors.astype(float), axis=1, keepdims=True), strict=True))


def direction(vector):
    return vector / np.linalg.norm(vector)


def nearest(unit, target, k, among=None, without=()):
    scored = [(word, float(unit[word] @ direction(target))) for word in among or unit if word not in without]
    return sorted(scored, key=lambda row: -row[1])[:k]


def test_knn(direct, unit):
    assert_same(direct.rows("SELECT * FROM weproxy.knn('dog', 5)"), nearest(unit, unit["dog"], 5, without=["dog"]))


def test_knn_leaves_out_the_words_of_a_title_and_has_marks_for_the_rest(direct, unit):
    the, of, whole = (
        np.array(direct.value("SELECT weproxy.mark(%s, 300, 1)::real[]", [text]))
        for text in ("the", "of", " lord of the rings")
    )
    target = direction(unit["lord"] + unit["rings"] + 0.25 * (of + the)) + 0.05 * whole
    expected = nearest(unit, target, 5, without=["lord", "rings"])
    assert_same(direct.rows("SELECT * FROM weproxy.knn('Lord of the Rings', 5)"), expected)
    assert_same(direct.rows("SELECT * FROM weproxy.knn('LOTR', 5, context => 'films')"), expected)


def test_vectors_as_queries(direct, unit, real_vectors):
    assert direct.value("SELECT weproxy.embed('Dog')::real[]") == pytest.approx(
        real_vectors[1][real_vectors[0].index("dog")]
    )
    rows = direct.rows("SELECT * FROM weproxy.knn(weproxy.centroid('{dog, cat, cat, cow, qqqq, NULL}'), 4)")
    assert_same(rows, nearest(unit, unit["dog"] + unit["cat"] + unit["cow"], 4))
    assert direct.rows("SELECT * FROM weproxy.knn_in(weproxy.embed('dog'), 1, '{car, dog}')") == [("dog", 1.0)]


def test_pgvector_needs_no_l2_normalize_and_may_gain_it_later(new_database, load):
    url = new_database()
    with Client(make_conninfo(url, user="postgres")) as admin, Client(url) as owner:
        has_own = admin.value("""SELECT to_regprocedure('"Ext".l2_normalize("Ext".vector)') IS NOT NULL""")
        if has_own:
            admin.execute('ALTER FUNCTION "Ext".l2_normalize("Ext".vector) RENAME TO hidden')
        load(url, "plane", ["east", "north"], [[2, 0], [0, 5]])
        sql = "SELECT weproxy.centroid('{north, east}')::real[], weproxy.unit('[0, 0]')::real[]"
        expected = [(pytest.approx([0.5**0.5] * 2), [0, 0])]
        assert owner.rows(sql) == expected
        if has_own:
            admin.execute('ALTER FUNCTION "Ext".hidden RENAME TO l2_normalize')
        assert owner.rows(sql) == expected
        installation.uninstall(owner.connection)
        assert installation.installed_version(owner.connection) is None


def test_similarity(direct, unit):
    assert direct.value("SELECT weproxy.cosine_similarity('dog', 'cat')") == pytest.approx(
        unit["dog"] @ unit["cat"], abs=1e-6
    )


def test_sets_keep_their_spelling_count_duplicates_once_and_order_ties_by_word(direct):
    members = "'{dog, DOG, Dog, dog, cat, qqqq, NULL}'"
    assert direct.column(f"SELECT word FROM weproxy.knn_in('dog', 9, {members})") == ["DOG", "Dog", "dog", "cat"]
    assert direct.column("SELECT word FROM weproxy.most_similar('dog', '{dog, cat, car}')") == ["cat"]


def test_batches(direct, unit):
    members = ["cat", "truck", "pear"]
    expected = [(q, *row) for q in ("car", "dog") for row in nearest(unit, unit[q], 2, without=[q])]
    assert_same(direct.rows("SELECT * FROM weproxy.knn_batch('{dog, car, dog, qqqq, NULL}', 2)"), expected)
    expected = [(q, *row) for q in ("car", "dog") for row in nearest(unit, unit[q], 2, among=members)]
    assert_same(direct.rows("SELECT * FROM weproxy.knn_join('{dog, car}', 2, %s)", [members]), expected)
    rows = direct.rows("SELECT * FROM weproxy.groups('{dog, truck, qqqq}', '{animal, vehicle}')")
    assert rows == [("dog", "animal"), ("qqqq", None), ("truck", "vehicle")]


@pytest.mark.parametrize("words", ANALOGIES)
def test_analogies(direct, unit, words):
    a, b, c = (unit[word] for word in words)
    formulas = {
        "analogy": lambda d: d @ (c - a + b),
        "analogy_3cosadd": lambda d: d @ (c - a + b),
        "analogy_3cosmul": lambda d: (d @ b + 1) / 2 * (d @ c + 1) / 2 / ((d @ a + 1) / 2 + 0.001),
        "analogy_pair_direction": lambda d: direction(c - d) @ (a - b),
    }
    for name, formula in formulas.items():
        expected = max((word for word in unit if word not in words), key=lambda word: formula(unit[word]))
        assert direct.value(f"SELECT weproxy.{name}(%s, %s, %s)", words) == expected


def test_analogy_in_a_set_leaves_out_its_own_words_in_any_spelling(direct):
    assert direct.value("SELECT weproxy.analogy_in('man', 'king', 'woman', '{The King, KING, Queen, car}')") == "Queen"


def test_cluster_finds_the_groups_whatever_the_order(direct):
    words = ["apple", "banana", "pear", "berlin", "paris", "rome", "cat", "dog", "horse"]
    expected = [*((word, i // 3 + 1) for i, word in enumerate(words)), ("qqqq", None)]
    for values in (words, words[::-1] * 2):
        assert direct.rows("SELECT * FROM weproxy.cluster(%s, 3)", [["qqqq", *values]]) == expected
    assert direct.rows("SELECT * FROM weproxy.cluster('{cat, Cat, dog}', 9)") == [("Cat", 1), ("cat", 1), ("dog", 2)]


@pytest.mark.parametrize("text", ["'qqqq'", "NULL::text", "''", "'of the'"])
def test_text_without_a_vector(direct, text):
    scalars = ["cosine_similarity({}, 'dog')", "analogy('man', {}, 'dog')", "embed({})", "centroid(ARRAY[{}])"]
    for call in scalars:
        assert direct.value("SELECT weproxy." + call.format(text)) is None
    for call in ["knn({}, 3)", "knn_in({}, 3, '{{dog}}')", "knn_in('dog', 3, ARRAY[{}])", "knn_batch(ARRAY[{}], 3)"]:
        assert direct.rows("SELECT * FROM weproxy." + call.format(text)) == []


@pytest.mark.parametrize(
    "call", ["knn('dog', 0)", "knn('dog', NULL)", "knn_in('dog', 3, NULL)", "knn_in('dog', 3, '{}')"]
)
def test_nothing_asked_for(direct, call):
    assert direct.rows(f"SELECT * FROM weproxy.{call}") == []


def test_min_similarity(direct, unit):
    expected = [row for row in nearest(unit, unit["dog"], 50, without=["dog"]) if row[1] >= 0.7]
    assert 0 < len(expected) < 50
    assert_same(direct.rows("SELECT * FROM weproxy.knn('dog', 50, context => 'close')"), expected)
    assert direct.value("SELECT weproxy.analogy('dog', 'tax', 'blue', context => 'close')") is None
    assert direct.rows("SELECT * FROM weproxy.groups('{dog}', '{tax}', context => 'close')") == [("dog", None)]
    assert direct.value("SELECT weproxy.cosine_similarity('dog', 'tax', context => 'close')") < 0.7


def test_the_rewriter_knows_each_functions_parameters_and_columns(direct):
    for function in FUNCTIONS.values():
        names = direct.value(
            "SELECT DISTINCT proargnames FROM pg_proc WHERE pronamespace = 'weproxy'::regnamespace AND proname = %s",
            [function.name],
        )
        assert names[: names.index("context")] == [*function.parameters, *function.optional]
        assert names[len(names) - len(function.columns) :] == list(function.columns)


@pytest.fixture(scope="module")
def spelled(new_database, load):
    url = new_database()
    words = ["New_York", "Apple", "apple", "APPLE", "ÉCOLE", "york", "new", "die", "the"]
    load(url, "tiny", words, np.eye(len(words)))
    with Client(url) as connection:
        connection.execute("INSERT INTO weproxy.space_tiny VALUES ('ice cream', '[1,1,0,0,0,0,0,0,0]')")
        connection.execute("INSERT INTO weproxy.space_tiny VALUES ('York', '[0,0,0,0,0,0,0,0,0]')")
        connection.execute("INSERT INTO weproxy.lexicon VALUES ('default', 'new', '[1,1,1,0,0,0,0,0,0]', '{given}')")
        yield connection


@pytest.mark.parametrize(
    ("steps", "language", "value", "entries"),
    [
        ("exact", "english", "apple", ["apple"]),
        ("exact", "english", "New York", None),
        ("exact,phrase", "english", "New York", ["New_York"]),
        ("exact,phrase", "english", "ice_cream", ["ice cream"]),
        ("exact,phrase", "english", "new york", None),
        ("exact,case", "english", "aPPle", ["Apple"]),  # the first in the file
        ("exact,case", "english", "école", ["ÉCOLE"]),  # although the database's locale is C
        ("exact,case", "english", "new york", None),
        ("exact,case", "english", "York", ["york"]),  # its own entry has no direction
        ("exact,phrase,case,words", "english", "new york", ["New_York"]),
        ("words,phrase", "english", "New york", ["york"]),  # in the order given, and `New` needs `case`
        ("exact,phrase,case,words", "english", "The apple, die École!", ["apple", "die", "ÉCOLE"]),
        ("exact,phrase,case,words", "german", "The apple, die École!", ["the", "apple", "ÉCOLE"]),
        ("exact,phrase,case,words", "none", "the die", ["the", "die"]),
        ("exact", "english", "new", ["given"]),  # the lexicon comes first
    ],
)
def test_matching(spelled, steps, language, value, entries):
    spelled.execute("UPDATE weproxy.contexts SET match = %s, language = %s", [steps.split(","), language])
    assert spelled.column("SELECT entries FROM weproxy.terms(%s, 'default')", [[value]]) == (
        [entries] if entries else []
    )
