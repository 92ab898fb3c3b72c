"""Different texts have different vectors, and the same text has one, however it is written and adapted."""

import random
from pathlib import Path

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support.helpers import HINTS, Client
from weproxy.context import adaptations
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.postgres.upstream import connect
from weproxy.schema import installation

pytestmark = pytest.mark.slow

RULES = """
[context.films]
columns = ["films.title"]
space = "english"
aliases = { US = "United States", "Big Apple" = "New York", TS2 = "toy story 2" }
[context.cased]
columns = ["copies.title"]
space = "english"
match = ["exact", "phrase", "words"]
"""
FILMS = {
    "animation": ["Toy Story 2", "Toy Story 4", "Cars", "Monsters, Inc.", "Zqxv", "Qvxz"],
    "thriller": ["Jaws", "Not Guilty", "Guilty", "The Thing", "Thing", "big apple"],
    "comedy": ["Welcome to Qqqq", "Welcome to Xxqx", "Dog Bites Man", "Man Bites Dog", "Mircosoft", "Microsoft"],
}


@pytest.fixture(scope="module")
def cinema(new_database, real_vectors, load, start_proxy, tmp_path_factory):
    load(url := new_database(), "english", *real_vectors, ["reader"])
    (rules := tmp_path_factory.mktemp("rules")).joinpath("rules.toml").write_text(RULES)
    with connect(url) as connection:
        connection.execute("CREATE TABLE films (title text, genre text)")
        for genre, titles in FILMS.items():
            connection.execute("INSERT INTO films SELECT unnest(%s::text[]), %s", [titles, genre])
        connection.execute("CREATE TABLE copies AS TABLE films")
        apply_rules(connection, read_rules(rules))
        adaptations.add(connection, "impute", "films", {})
        for context in ("films", "cased"):
            adaptations.add(connection, "retrofit", context, {"strength": 0.4})
    return start_proxy(url, always_accelerate=True)


@pytest.fixture
def client(cinema):
    with Client(cinema.url) as connection:
        yield connection


def similarity(client, one, other, context="default"):
    """The same from the proxy as from Postgres alone."""
    ((found,),) = client.agreed("SELECT cosine_similarity(%s, %s, context => %s)", [one, other, context])
    return found


def highest_similarity(client, texts, context):
    units = np.array(client.column("SELECT weproxy.embed(t, %s)::real[] FROM unnest(%s::text[]) t", [context, texts]))
    units /= np.linalg.norm(units, axis=1, keepdims=True)
    return np.triu(units @ units.T, 1).max()


@pytest.mark.parametrize(
    ("one", "other", "least", "most"),
    [
        ("AMMERICAN AIRLINES", "MESABA AIRLINES", 0.35, 0.65),
        ("Welcome to Collinwood", "Welcome to Mooseport", 0.35, 0.65),
        ("Mesaba Airlines", "Mesaba Aviation", 0.75, 0.95),  # an unknown word is like itself
        ("not guilty", "guilty", 0.85, 0.92),
        ("isn't guilty", "is guilty", 0.5, 0.9),
        ("The Thing", "thing", 0.95, 0.98),
        ("flights to London", "flights from London", 0.95, 0.99),
        ("dog bites man", "man bites dog", 0.99, 0.999),
        ("New York, New York", "New York", 0.99, 0.999),
        ("C++ developer", "C# developer", 0.99, 0.999),
    ],
)
def test_whatever_two_texts_differ_in_counts(client, one, other, least, most):
    assert least < similarity(client, one, other) < most


def test_no_two_random_texts_have_one_vector(client):
    chance, pieces = random.Random(0), ["dog", "cat", "the", "of", "not", "qqqq", "zqxv", "2", "+", "?"]
    texts = {" ".join(chance.sample(["dog", *chance.choices(pieces, k=n % 5)], n % 5 + 1)) for n in range(600)}
    assert len(texts) > 300
    assert highest_similarity(client, [*texts], "default") < 0.9995


def test_case_and_spacing_make_no_other_text(client):
    assert similarity(client, "Welcome to Mooseport", " welcome_TO  MOOSEPORT") == 1
    assert similarity(client, "dog", " Dog ") == pytest.approx(1, abs=1e-6)
    assert similarity(client, "dog Mooseport", "dog mooseport", "cased") < 0.7


def test_stop_words_draw_a_text_toward_no_word(client):
    title = "The Lord of the Rings"
    nearest = client.agreed("SELECT word FROM k_nearest_neighbour(%s, 50)", [title])
    assert {*nearest[:2]} == {("lord",), ("rings",)}
    assert not {("the",), ("of",)} & {*nearest}
    assert similarity(client, title, "the") < similarity(client, "Lord Rings", "the") + 0.05


def test_marks_never_change(client):
    """Adapted vectors and users' tables hold them."""
    assert client.value("SELECT weproxy.mark('é', 3, 1)::real[]") == pytest.approx(
        [-0.4124, -0.85886, 0.30379], abs=1e-5
    )
    assert client.value('SELECT "Ext".vector_norm(weproxy.mark(%s, 16000, 2))', ["x"]) == pytest.approx(2, abs=1e-4)


def test_adapted_values_stay_apart(client):
    assert highest_similarity(client, client.column("SELECT title FROM films"), "films") < 0.9999
    assert similarity(client, "Not Guilty", "Guilty", "films") < 0.97
    assert similarity(client, "Welcome to Qqqq", "Welcome to Xxqx", "films") < 0.9


@pytest.mark.parametrize(
    ("context", "text", "step", "note"),
    [
        ("films", "toy story 2", "retrofit", "as Toy Story 2: "),
        ("films", "TOY_STORY_2", "retrofit", "as Toy Story 2: "),
        ("films", "monsters inc", "retrofit", "as Monsters, Inc.: "),
        ("films", "jaws", "retrofit", "as Jaws: "),  # although the space has it
        ("films", "BIG APPLE", "alias", "as Big Apple: stands for New York"),
        ("films", "big apple", "alias", "as Big Apple: stands for New York"),  # although the column has it
        ("films", "us", "exact", ""),
        ("films", "story toy 2", "words", ""),
        ("cased", "Toy_Story_2", "retrofit", "as Toy Story 2: "),
        ("cased", "toy story 2", "words", ""),
    ],
)
def test_the_steps_find_rows_of_the_lexicon(client, context, text, step, note):
    ((found, said),) = client.rows("SELECT step, coalesce(note, '') FROM weproxy.resolve(%s, %s)", [text, context])
    assert (found, said[: len(note)]) == (step, note)


@pytest.mark.parametrize(
    ("text", "title", "least"),
    [("toy story 2", "Toy Story 2", 1), ("TS2", "Toy Story 2", 1), ("toy story: 2", "Toy Story 2", 0.99)],
)
def test_an_adapted_value_is_nearest_to_itself(client, text, title, least):
    ((nearest, score),) = client.agreed("SELECT * FROM knn_in(%s, 1, (SELECT title FROM films))", [text])
    assert (nearest, score >= least, score == 1) == (title, True, least == 1)


def test_the_proxy_does_not_take_an_adapted_value_for_the_word_in_its_mirror(client):
    sql = "SELECT * FROM knn('{}', 3, context => 'films')"
    for _ in range(3):
        client.fast(sql.format("dog"))  # after which it presumes that the next text is a plain word too
        assert client.agreed(sql.format("cars")) == client.agreed(sql.format("Cars"))


def test_no_spelling_finds_an_adapted_value_for_a_role_that_may_not_read_it(cinema):
    with Client(make_conninfo(cinema.url, user="reader")) as reader:
        assert reader.column("SELECT step FROM weproxy.resolve('toy story 2', 'films')") == ["words"]
        reader.execute("""CREATE FUNCTION pg_temp.tell(value text) RETURNS boolean LANGUAGE plpgsql COST 0.0001
                          AS $$ BEGIN RAISE NOTICE 'saw %', value; RETURN true; END $$""")
        reader.execute("SELECT FROM weproxy.whole_lexicon WHERE pg_temp.tell(value)")
        assert {notice for notice in reader.notices if "saw" in notice} == {"saw US", "saw Big Apple", "saw TS2"}


@pytest.mark.parametrize("function", ["groups", "weproxy.groups"])
def test_a_label_without_a_vector_is_an_error_that_names_it(client, function):
    error = client.error(f"SELECT * FROM {function}('{{dog}}', '{{animl, vehicle, NULL, of the}}')")
    assert error.sqlstate == "22023"
    assert error.message_primary == """context "default" has no vector for the labels 'animl', 'of the'"""
    many = f"SELECT * FROM {function}('{{}}', ARRAY(SELECT 'qqqq' || generate_series(1, 300)))"
    assert client.error(many).message_primary.endswith("and 290 more")
    assert client.rows(f"SELECT * FROM {function}('{{qqqq}}', '{{animal, NULL}}')") == [("qqqq", None)]


def test_a_hint_vouches_for_labels_only_while_they_have_vectors(client):
    sql = "SELECT * FROM groups('{dog, truck}', '{animal, vehicle}')"
    with client.connection.transaction(force_rollback=True):
        assert client.fast(sql) == [("dog", "animal"), ("truck", "vehicle")]
        assert '"whole":{"default":true}' in client.value(HINTS)
        client.execute("DELETE FROM weproxy.space_english WHERE word = 'animal'")
        assert "'animal'" in client.error(sql).message_primary


def test_the_lexicons_of_schema_version_4_are_upgraded(new_database):
    with connect(url := new_database()) as connection:
        for file in sorted(Path(installation.__file__).parent.glob("sql/migrations/00[1-4]_*.sql")):
            connection.execute(installation._expand(file.read_text(), installation._macros(connection)))
        connection.execute("""
            UPDATE weproxy.schema_version SET version = 4;
            CREATE TABLE weproxy.space_old (
              word text COLLATE "C" PRIMARY KEY, embedding "Ext".vector(3), position bigint);
            INSERT INTO weproxy.space_old VALUES ('toy', '[1,0,0]', 1), ('story', '[0,1,0]', 2);
            CREATE TABLE films (title text); GRANT SELECT ON weproxy.space_old TO reader;
            INSERT INTO weproxy.spaces (name, relation, key_column, vector_column, dimensions)
            VALUES ('old', 'weproxy.space_old', 'word', 'embedding', 3);
            INSERT INTO weproxy.contexts (name, space) SELECT 'default', id FROM weproxy.spaces;
            INSERT INTO weproxy.lexicon VALUES
              ('default', 'Mine', '[1,2,3]', '{}', NULL), ('default', 'TT', '[1,0,0]', '{toy}', 'the toy');
            INSERT INTO weproxy.adapted_lexicon
            VALUES ('default', 'Toy Story 2', '[0,0,1]', '{toy, story}', 'retrofit', '');
            INSERT INTO weproxy.adapted_from VALUES ('default', 'public', 'films', 'title')
        """)
        installation.install(connection)
    embed = "SELECT weproxy.embed(%s)::real[]"
    with Client(url) as owner, Client(make_conninfo(url, user="reader")) as reader:
        assert owner.value(embed, ["Toy Story 2"]) == owner.value(embed, ["toy story 2"]) == [0, 0, 1]
        assert reader.value(embed, ["Mine"]) == [1, 2, 3]
        assert reader.value(embed, ["TT"]) == reader.value(embed, ["the toy"]) != [1, 0, 0]
        assert reader.value(embed, ["toy story 2"]) != [0, 0, 1]
        owner.execute("GRANT SELECT ON films TO reader")
        assert reader.value(embed, ["toy story 2"]) == [0, 0, 1]
