"""Senses, imputing, retrofitting, axes and certainty: from the commands to the rows, with and without the proxy."""

import math
import re
from statistics import NormalDist

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking
from tests.support.helpers import Client, assert_same
from weproxy.context import adaptations
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.demo import samples
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect

pytestmark = pytest.mark.slow

RULES = """
[context.brands]
columns = ["companies.name"]
space = "english"
aliases = { AAPL = "Apple" }
[context.fruit]
columns = ["fruit.name"]
space = "english"
[context.films]
columns = ["movies.title"]
space = "english"
[context.wary]
space = "english"
min_certainty = 0.9
[context.tagged]
columns = ["firms.name"]
space = "tagged"
"""
ADAPTED = "SELECT value FROM weproxy.whole_lexicon WHERE precedence = 2"
FRUIT, GADGETS = {"fruit", "apples", "peach", "pear", "strawberry"}, {"iphone", "ipad", "ipod", "samsung", "android"}
HIGH, LOW = "good, happy, love, wonderful, nice, joy", "bad, sad, hate, terrible, nasty, pain"


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, load, start_proxy, tmp_path_factory):
    (words, vectors), url = real_vectors, new_database()
    load(url, "english", words, vectors, ["reader"])
    senses = {
        "Apple|ORG": "microsoft",
        "apple|NOUN": "pear",
        "Sony|ORG": "sony",
        "Dell|ORG": "dell",
        "pear|NOUN": "pear",
    }
    load(url, "tagged", [*senses], vectors[[*map(words.index, senses.values())]])
    with connect(url) as connection:
        samples.create_tables(connection)
        connection.execute("CREATE TABLE firms AS SELECT unnest('{Apple, Sony, Dell}'::text[]) AS name")
    running = start_proxy(url, always_accelerate=True)
    running.rules = tmp_path_factory.mktemp("rules")
    return running


@pytest.fixture
def apply(shop):
    def apply_text(text):
        (shop.rules / "rules.toml").write_text(text)
        with connect(shop.database) as connection:
            apply_rules(connection, read_rules(shop.rules), prune=True)

    return apply_text


@pytest.fixture
def client(shop, apply):
    """Removing the contexts takes their adaptations with them."""
    apply("")
    apply(RULES)
    with Client(shop.url) as connection:
        yield connection


@pytest.fixture
def adapt(shop):
    with connect(shop.database) as connection:
        yield lambda kind, subject, **options: adaptations.add(connection, kind, subject, options)


def run(shop, *arguments, error=None):
    result = forking.weproxy("adapt", *arguments, "--database", shop.database)
    assert (result.returncode, (error or "") in result.stderr) == (bool(error), True), result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout


def resolved(client, value, context):
    (row,) = client.rows("SELECT step, words, note FROM weproxy.resolve(%s, %s)", [value, context])
    return row


def test_both_senses_in_one_statement_and_undone_again(shop, client):
    sql = """SELECT (SELECT array_agg(word) FROM companies, knn(name, 8) WHERE name = 'Apple'),
                    (SELECT array_agg(word) FROM fruit, knn(name, 8) WHERE name = %s)"""
    before = client.fast(sql, ["apple"], prepare=True)
    assert "picked the column's sense" in run(shop, "senses", "brands") + run(shop, "senses", "fruit")
    ((company, fruit),) = client.fast(sql, ["apple"], prepare=True)
    assert [(company, fruit)] == client.plain(sql, ["apple"])
    assert len(GADGETS & {*company}) >= 3 and not FRUIT & {*company}
    assert len(FRUIT & {*fruit}) >= 3 and not GADGETS & {*fruit}
    assert [word for (word,) in client.fast("SELECT word FROM knn('apple', 8, context => 'brands')")] == company
    assert client.agreed("SELECT cosine_similarity(name, 'AAPL') FROM companies WHERE name = 'Apple'") == [(1,)]
    assert resolved(client, "Apple", "brands")[:2] == ("senses", ["apple"])
    assert {resolved(client, name, "brands")[0] for name in ("Microsoft", "Toyota", "Sony", "Intel")} == {"case"}
    assert re.search(r"senses +brands .* of 64 values", run(shop, "list"))
    run(shop, "undo", "senses", "brands"), run(shop, "undo", "senses", "fruit")
    assert client.fast(sql, ["apple"], prepare=True) == before


def test_a_column_without_a_topic_keeps_its_vectors(client, adapt):
    assert "no topic" in adapt("senses", "films")
    assert client.rows("TABLE weproxy.adapted_lexicon") == []


def test_tagged_senses_go_by_the_column_or_by_the_rule(client, adapt, apply):
    adapt("senses", "tagged")
    assert resolved(client, "Apple", "tagged") == ("senses", ["Apple|ORG"], "of Apple|ORG, apple|NOUN")
    apply(RULES + 'sense = "NOUN"')
    assert [resolved(client, name, "tagged")[1] for name in ("Apple", "Sony")] == [["apple|NOUN"], ["Sony|ORG"]]
    with pytest.raises(UserError, match=r"ends in \|ORGS; did you mean ORG"):
        apply(RULES + 'sense = "ORGS"')


def test_imputing_by_spelling_words_and_related_rows(shop, client, adapt):
    with client.connection.transaction():
        client.execute("""INSERT INTO companies VALUES
            ('Mircosoft', NULL, NULL), ('Zqxv', 'cars', NULL), ('Qqqq', NULL, NULL), ('New Violin', NULL, NULL),
            ('Rocketengine', NULL, NULL), ('AAPL', 'cars', NULL)""")
    try:
        violin = "SELECT weproxy.cosine_similarity('New Violin', 'violin', 'brands')"
        before = client.value(violin)
        assert "before, 1 now" in adapt("impute", "brands")
        assert resolved(client, "Mircosoft", "brands") == ("impute", ["microsoft"], "Mircosoft as microsoft")
        assert resolved(client, "Rocketengine", "brands")[1] == ["rocket", "engine"]
        assert [resolved(client, name, "brands")[0] for name in ("Qqqq", "AAPL", "Sony")] == ["none", "alias", "case"]
        assert client.value(violin) > before + 0.1
        nearest = "SELECT word FROM companies, knn_in(name, 1, '{car, bank, food, software}') WHERE name = 'Zqxv'"
        assert client.agreed(nearest) == [("car",)]
        client.execute("UPDATE companies SET industry = 'banking' WHERE name = 'Zqxv'")
        run(shop, "refresh", "brands")
        assert client.agreed(nearest) == [("bank",)]
    finally:
        client.execute("DELETE FROM companies WHERE country IS NULL")


def test_retrofitting_brings_related_rows_together_and_stays_near_the_text(shop, client):
    horror = """SELECT avg((genre = 'horror')::int)::float8 FROM (
                  SELECT genre FROM movies ORDER BY cosine_similarity('horror', title) DESC LIMIT 15) best"""
    before = client.value(horror)
    assert "movies.genre, movies.title" in run(shop, "retrofit", "films", "--by", "genre")
    assert client.agreed(horror)[0][0] > max(before, 0.8)
    kept = 'SELECT min(1 - (embed(title) OPERATOR("Ext".<=>) weproxy.embed(title))) FROM movies'
    assert 0.6 < client.value(kept) < 0.99
    run(shop, "retrofit", "films", "--by", "gnere", error="did you mean genre?")
    assert "values by genre" in run(shop, "list")


def test_status_and_list_count_the_values_that_came_since(shop, client):
    def status(role="owner"):
        return forking.weproxy("status", "--database", make_conninfo(shop.database, user=role), check=True).stdout

    assert "It uses colour" in run(shop, "retrofit", "fruit")
    client.execute("INSERT INTO fruit VALUES ('sloe', 'blue'), ('medlar', 'brown')")
    try:
        assert "context fruit are missing for 2 of its 47 values; run: weproxy adapt refresh fruit" in status()
        assert "are missing" not in status("reader")
        client.execute("UPDATE weproxy.adaptations SET known_values = NULL, options = options - 'mixed_in'")
        assert re.search("unknown until a refresh.*from an older release", run(shop, "list"), re.DOTALL)
        assert re.search(r"colour +.*47 values", listed := run(shop, "refresh", "fruit"))
        assert "cover all of its 47 values" in listed
    finally:
        client.execute("DELETE FROM fruit WHERE name IN ('sloe', 'medlar')")


def test_retrofitting_follows_foreign_keys_and_junction_tables(client, adapt, apply):
    client.execute("""
        CREATE TABLE "Zoo ""s" (id int PRIMARY KEY, "name%" text); CREATE TABLE tags (tag text PRIMARY KEY);
        CREATE TABLE pets (id int PRIMARY KEY, value text, zoo int REFERENCES "Zoo ""s", traits text[]);
        CREATE TABLE pet_tags (pet int REFERENCES pets, tag text REFERENCES tags);
        INSERT INTO "Zoo ""s" VALUES (0, 'desert'), (1, 'ocean'); INSERT INTO tags VALUES ('fast'), ('slow');
        INSERT INTO pets SELECT i, name, i % 2, ARRAY['t' || i % 2]
        FROM unnest('{max, bella, rocky, daisy, rex, lucy}'::text[]) WITH ORDINALITY AS named (name, i);
        INSERT INTO pet_tags SELECT id, CASE WHEN id < 4 THEN 'fast' ELSE 'slow' END FROM pets
    """)
    apply('[context.pets]\ncolumns = ["pets.value"]\nspace = "english"')
    assert "by zoo, traits, pet_tags.tag." in adapt("retrofit", "pets", strength=0.5)
    sql = "SELECT grouptoken FROM groups((SELECT value FROM pets WHERE zoo = 1), '{desert, ocean}')"
    assert client.agreed(sql) == [("ocean",)] * 3


@pytest.fixture
def restored_rights(client):
    yield
    client.execute("""REVOKE ALL ON movies FROM reader; DROP POLICY IF EXISTS everything ON movies;
                      ALTER TABLE movies DISABLE ROW LEVEL SECURITY""")


def test_a_role_gets_adapted_vectors_only_if_it_may_read_what_went_into_them(shop, client, adapt, restored_rights):
    client.execute("GRANT SELECT (title) ON movies TO reader")
    sql = "SELECT * FROM knn_in('horror', 5, (SELECT title FROM movies))"
    plain = client.agreed(sql)
    adapt("retrofit", "films", by=["genre"], strength=0.4)
    adapted = client.agreed(sql)  # which also leaves the set in the proxy's cache
    with Client(make_conninfo(shop.url, user="reader")) as reader:

        def check(expected):
            assert_same(reader.agreed(sql), expected)
            assert bool(reader.rows(ADAPTED)) == (expected is adapted)

        assert adapted != plain
        check(plain)
        client.execute("GRANT SELECT (genre) ON movies TO reader")
        check(adapted)
        client.execute("CREATE POLICY everything ON movies USING (true); ALTER TABLE movies ENABLE ROW LEVEL SECURITY")
        check(plain)
        adapt("retrofit", "films", by=["genre"], strength=0.4, share=True)
        check(adapted)
        assert reader.error("TABLE weproxy.adaptations").sqlstate == "42501"
    result = forking.weproxy("adapt", "impute", "films", "--database", make_conninfo(shop.database, user="reader"))
    assert "run this as owner" in result.stderr


def test_what_a_view_shows_its_owner_reaches_no_other_role(shop, client, adapt, apply):
    client.execute("""CREATE VIEW mine AS SELECT name FROM companies WHERE current_user = 'owner';
                      GRANT SELECT ON mine TO reader; CREATE MATERIALIZED VIEW later AS TABLE fruit WITH NO DATA""")
    apply("".join(f'[context.{name}]\ncolumns = ["{name}.name"]\nspace = "english"\n' for name in ("mine", "later")))
    adapt("senses", "mine")
    with Client(make_conninfo(shop.url, user="reader")) as reader:
        assert reader.rows(ADAPTED) == [] != client.rows(ADAPTED)


def test_adaptations_that_no_longer_fit_can_be_undone(shop, client, adapt):
    client.execute("ALTER TABLE fruit ADD size text")
    adapt("impute", "fruit", by=["size", "colour"]), adapt("retrofit", "fruit", by=["size", "colour"], strength=0.4)
    client.execute("ALTER TABLE fruit DROP size")
    run(shop, "undo", "impute", "fruit")
    assert "not in effect: --by size is unknown" in run(shop, "list")
    assert client.rows("TABLE weproxy.adapted_lexicon") == []


def test_the_users_own_lexicon_row_beats_an_adapted_one_and_outlives_it(client, adapt):
    adapt("senses", "brands")
    client.execute(
        "INSERT INTO weproxy.lexicon (context, value, embedding) VALUES ('brands', 'Apple', weproxy.embed('cat'))"
    )
    try:
        for _ in range(2):
            assert client.fast("SELECT word FROM knn('Apple', 1, context => 'brands')") == [("cat",)]
            adapt("senses", "brands")
    finally:
        client.execute("DELETE FROM weproxy.lexicon WHERE alias_of IS NULL")


def test_applying_the_same_rules_again_recomputes_nothing(client, adapt, apply):
    adapt("senses", "brands")
    computed = "SELECT computed_at FROM weproxy.adaptations WHERE subject = 'brands'"
    first = client.value(computed)
    apply(RULES)
    assert (client.value(computed), resolved(client, "AAPL", "brands")[0]) == (first, "alias")
    assert client.value("SELECT weproxy.cosine_similarity('AAPL', 'Apple', 'brands')") == 1
    apply(RULES.replace("AAPL", "APPL"))
    assert client.value(computed) > first


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["senses", "brand"], "did you mean brands?"),
        (["impute", "wary"], "has no columns"),
        (["undo", "impute", "brands"], "there is no impute of brands"),
        (["refresh", "englsh"], "did you mean english?"),
        (["axis", "mood", "--high", "good, qqqq", "--low", LOW], "lacks 'qqqq'"),
        (["axis", "mood", "--high", HIGH, "--low", "bad, good"], "'good' at both ends"),
    ],
)
def test_a_mistake_changes_nothing(shop, client, arguments, error):
    run(shop, *arguments, error=error)
    assert client.rows("TABLE weproxy.adaptations") == []


def test_an_axis(shop, client):
    assert "6 high and 6 low examples" in run(shop, "axis", "mood", "--high", HIGH, "--low", LOW)
    sql = "SELECT w FROM unnest('{table, awful, qqqq, a lovely gift}'::text[]) w ORDER BY axis_score(w, 'mood') DESC"
    assert client.column(sql) == ["a lovely gift", "table", "awful", "qqqq"]
    means = "SELECT avg(weproxy.axis_score(w, 'mood')) FROM string_to_table(%s, ', ') w"
    assert [client.value(means, [end]) for end in (HIGH, LOW)] == pytest.approx([1, -1], abs=1e-4)
    assert "mood" in client.error("SELECT axis_score('dog', 'moody')").message_hint
    assert "adapt align tagged --to english" in client.error("SELECT axis_score(name, 'mood') FROM firms").message_hint
    with Client(make_conninfo(shop.url, user="outsider")) as outsider:
        assert outsider.rows("TABLE weproxy.readable_axes") == []
    run(shop, "undo", "axis", "mood")
    assert client.error("SELECT axis_score('dog', 'mood')").sqlstate == "42704"


@pytest.mark.parametrize("candidates", [1, 100, None])
def test_certainty_is_what_the_manual_says(client, candidates):
    ((points, words),) = client.rows("SELECT chance, words FROM weproxy.contexts WHERE name = 'default'")
    scores = [NormalDist().inv_cdf(share) for share in (0.5, 0.9, 0.99)]
    for similarity in (-1, 0, 0.2, 0.4, 0.5, 0.6, 0.8, 1):
        side = slice(0, 2) if (stretched := math.atanh(similarity * 0.999999)) < points[1] else slice(1, 3)
        score = np.polyval(np.polyfit(points[side], scores[side], 1), stretched)
        expected = NormalDist().cdf(score) ** (candidates or words)
        assert client.value("SELECT certainty(%s, %s::int)", [similarity, candidates]) == pytest.approx(
            expected, abs=3e-3
        )
    assert client.rows("SELECT certainty(NULL), certainty('NaN')") == [(None, None)]
    assert client.error("SELECT certainty(0.5, 0)").sqlstate == "22023"


def test_certainty_is_calibrated_on_unrelated_words(client, real_vectors):
    units = real_vectors[1] / np.linalg.norm(real_vectors[1], axis=1, keepdims=True)
    one, other = units[np.random.default_rng(0).integers(len(units), size=(2, 2000))]
    certainties = client.column(
        "SELECT weproxy.certainty(s, 1) FROM unnest(%s::float8[]) s", [(one * other).sum(axis=1).tolist()]
    )
    assert [np.mean(np.less(certainties, level)) for level in (0.5, 0.9)] == pytest.approx([0.5, 0.9], abs=0.05)


def test_certainty_takes_the_context_of_its_similarity(client):
    sql = """SELECT certainty(t.score, 5), weproxy.certainty(t.score, 5, %s)
             FROM fruit, knn_in('tree', 1, ARRAY[name]) t LIMIT 1"""
    (ours, in_fruit), (_, in_default) = (client.rows(sql, [context])[0] for context in ("fruit", "default"))
    assert ours == in_fruit != in_default
    assert client.error("SELECT certainty(similarity) FROM knn('dog', 1, context => 'fruit')").sqlstate == "42P08"


def test_min_certainty_asks_more_of_the_best_of_more(client):
    everywhere = client.agreed("SELECT similarity FROM knn('dog', 500, context => 'wary')")
    certain = "SELECT similarity FROM weproxy.knn('dog', 500) WHERE weproxy.certainty(similarity, NULL, 'wary') >= 0.9"
    assert 0 < len(everywhere) == len(client.rows(certain)) < 500
    dropped = client.column("SELECT word FROM knn('dog', 500)")[len(everywhere)]
    among_two = "SELECT word FROM knn_in('dog', 2, ARRAY[%s, 'tax'], context => 'wary')"
    assert client.agreed(among_two, [dropped]) == [(dropped,)]
    assert client.agreed("SELECT grouptoken FROM groups('{dog}', '{tax, violin}', context => 'wary')") == [(None,)]


def test_resolve(client):
    assert resolved(client, "dog", "default") == ("exact", ["dog"], None)
    assert resolved(client, "The Dog qqqq", "default") == ("words", ["dog"], "marks for The, qqqq")
    assert resolved(client, "AAPL", "brands") == ("alias", ["apple"], "stands for Apple")
    assert resolved(client, "qqqq", "default") == ("none", [], "no step finds it: exact, phrase, case, words")
    assert client.rows("SELECT space FROM weproxy.resolve('dog')") == [("english",)]
