"""`weproxy advise`."""

import json
import re
import tomllib

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking
from tests.support.helpers import Client
from weproxy.context import adaptations
from weproxy.context.advice import writing
from weproxy.context.advice.examining import advise
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.demo import samples
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

GOODS = {
    "fruit": "banana pear peach cherry grape lemon strawberry pineapple mango melon",
    "tool": "hammer drill wrench knife shovel axe screwdriver scissors saw blade",
    "clothes": "shirt jacket trousers dress skirt sweater coat jeans socks raspberry",
}


@pytest.fixture(scope="module")
def original(new_database, real_vectors, load):
    (words, vectors), url = real_vectors, new_database()
    noise = np.random.default_rng(0).standard_normal(vectors.shape, np.float32) * vectors.std()
    load(url, "blurred", words, vectors + 2 * noise)
    load(url, "english", words, vectors, ["reader"])
    load(url, "few", words[:2000], vectors[:2000])
    with connect(url) as connection:
        samples.create_tables(connection)
        connection.execute("CREATE TABLE kinds (name text PRIMARY KEY)")
        connection.execute("CREATE TABLE goods (name text, kind text REFERENCES kinds, lot text, n int)")
        for kind, names in GOODS.items():
            connection.execute("INSERT INTO kinds VALUES (%s)", [kind])
            query = """INSERT INTO goods SELECT name, %s, 'lot' || i %% 3
                       FROM unnest(%s::text[]) WITH ORDINALITY AS n (name, i)"""
            connection.execute(query, [kind, names.split()])
    return url


@pytest.fixture
def url(original, copy_database):
    """Tests add tables, rules and grants, and each of these changes the advice."""
    return copy_database(original)


def advice_on(url, column):
    with connect(url) as connection:
        return advise(connection, column)


def test_it_picks_the_better_space_and_tells_a_true_relation_from_a_random_one(url):
    best, *others = advice_on(url, "goods.name").spaces
    assert (best.name, {space.name for space in others}) == ("english", {"blurred", "few"})
    assert [(relation.name, relation.agrees) for relation in best.relations] == [("kind", True), ("lot", False)]
    assert vars(best.relations[0].contradictions[0]) == {"value": "raspberry", "has": "clothes", "nearer": "fruit"}


def test_coverage_counts_what_each_step_finds(url):
    with Client(url) as client:
        client.execute(
            "CREATE OR REPLACE VIEW mixed AS SELECT '{dog, Cat, the big dog, qqqq, dog, NULL}'::text[] AS names"
        )
    advice = advice_on(url, "mixed.names")
    assert advice.spaces[0].steps == {"exact": 1, "phrase": 0, "case": 1, "words": 1, "none": 1}
    assert (advice.unmatched, advice.min_similarity) == (["qqqq"], None)


def test_ambiguous_values(url):
    advice = advice_on(url, "fruit.name")
    assert {"apple", "blackberry"} & {found.value for found in advice.ambiguous}
    assert "banana" not in {found.value for found in advice.ambiguous}
    assert [trial.kind for trial in advice.trials if trial.helps] == ["senses"]
    assert advice.spaces[0].coherence.separation > 0.85 > advice_on(url, "movies.title").spaces[0].coherence.separation
    assert 0.15 < advice.min_similarity < 0.55


def test_intruders_are_outliers_and_unknown_names_are_not(url):
    cities = "Paris London Berlin Madrid Rome Vienna Prague Athens Dublin Amsterdam Milan Munich Barcelona Moscow"
    with Client(url) as client:
        names = [*cities.split(), "Plovdiv", "Novi Szeged", "Microsoft", "Tuesday"]
        client.execute("CREATE TABLE cities AS SELECT unnest(%s::text[]) AS name", [names])
    advice = advice_on(url, "cities.name")
    assert [found.value for found in advice.outliers] == ["Tuesday"]
    assert [found.value for found in advice.ambiguous if found.may_be_outlier] == ["Microsoft"]


def test_a_retrofit_is_recommended_for_its_gain_and_its_columns_are_named_afterwards(url, tmp_path):
    with Client(url) as client:
        client.execute("ALTER TABLE movies ADD lot text; UPDATE movies SET lot = 'lot' || id % 4")
    before = advice_on(url, "movies.title")
    command = writing.findings(before)["Suggested"][-1]
    assert (
        command.startswith("weproxy adapt retrofit movies_title --by") and "genre" in command and "lot" not in command
    )
    (tmp_path / "rule.toml").write_text(writing.rule_file(before))
    with connect(url) as connection:
        apply_rules(connection, read_rules(tmp_path))
        adaptations.add(connection, "retrofit", "movies_title", {"by": ["lot"], "strength": 0.9})
    after = advice_on(url, "movies.title")
    assert after.mixed_in == {"retrofit": ["lot"]} and "adapt retrofit" not in writing.report(after)
    assert [found.agrees for found in after.spaces[0].relations if found.name == "lot"] == [False]


def test_nothing_is_recommended_where_no_relation_agrees(url):
    """Each of its two relations tells of the other, and neither of the titles."""
    with Client(url) as client:
        client.execute("""CREATE TABLE copies AS SELECT title, 'r' || n % 6 AS room,
                            'f' || CASE WHEN n % 35 < 7 THEN n % 5 % 3 ELSE n % 3 END AS floor
                          FROM movies, abs(hashtext(title)) n""")
    advice = advice_on(url, "copies.title")
    assert [found.agrees for found in advice.spaces[0].relations] == [False, False]
    assert "weproxy adapt" not in writing.report(advice) + writing.rule_file(advice)
    assert "retrofit: not measured, as no other column correlates" in writing.report(advice)


def test_a_large_table_is_sampled(url):
    with Client(url) as client:
        client.execute("CREATE TABLE many AS SELECT goods.*, i FROM goods, generate_series(1, 3000) i; ANALYZE many")
    advice = advice_on(url, "many.name")
    assert (advice.is_sampled, advice.values) == (True, 30)
    assert [relation.agrees for relation in advice.spaces[0].relations] == [True, False]


def test_the_rule_that_it_writes_can_be_applied_whatever_the_text(url, tmp_path):
    odd = 'Lord of the "Rings"\n\x1b[2J\\ é\x7f'
    with Client(url) as client:
        client.execute('CREATE TABLE "My\nFilms" AS SELECT title AS "T\'%" FROM movies WHERE title !~ \'Rings\'')
        query = 'INSERT INTO "My\nFilms" VALUES (%s), (%s), (%s), (%s), (%s)'
        client.execute(query, [odd, "Lord of the Flies", "LOTF", "Star Wras", "qq\x1bqq"])

    def run(*arguments):
        return forking.weproxy(*arguments, "--database", url)

    report = run("advise", column := '"My\nFilms"."T\'%"', "--no-model", "--write", tmp_path / "rules")
    assert report.returncode == 0, report.stderr
    assert "\x1b" not in report.stdout and re.search(r"english +\d+ +0 +\d+ +\d+ +\d+ +\d+%", report.stdout)
    (file,) = (tmp_path / "rules").iterdir()
    assert "exists" in run("advise", column, "--no-model", "--write", tmp_path / "rules").stderr
    file.write_text(re.sub(r'^# (".*" = )', r"\1", file.read_text(), flags=re.MULTILINE))
    (rule,) = tomllib.loads(file.read_text())["context"].values()
    assert rule["aliases"].items() >= {"LOTF": "Lord of the Flies", "Star Wras": "Star Wars"}.items()
    assert run("rules", "apply", file.parent).returncode == 0
    assert json.loads(run("advise", column, "--no-model", "--json").stdout)["context"] == file.stem


def rule_after_advice(url, folder, column, rules):
    """Applies `rules`, and then only the rule that the advisor writes. Returns that, and the report of applying it."""
    (folder / "own.toml").write_text(rules)
    forking.weproxy("rules", "apply", folder, "--database", url, check=True)
    forking.weproxy("advise", column, "--no-model", "--write", folder / "advised", "--database", url, check=True)
    report = forking.weproxy("rules", "apply", folder / "advised", "--database", url, check=True).stdout
    (file,) = (folder / "advised").iterdir()
    return tomllib.loads(file.read_text())["context"], report


def test_its_rule_keeps_what_the_context_has(url, tmp_path):
    own = """
        [context.wares]
        columns = ["goods.name", "kinds.name"]
        space = "blurred"
        match = ["exact", "words"]
        language = "german"
        sense = ["ORG"]
        min_similarity = 0.3
        min_certainty = 0.5
        recall = 0.9
        probes = 7
        aliases = { "T-\\"shirt\\"" = "shirt" }
    """
    written, report = rule_after_advice(url, tmp_path, "goods.name", own)
    assert written == tomllib.loads(own)["context"]
    assert "gone" not in report
    again = forking.weproxy("advise", "goods.name", "--no-model", "--write", tmp_path, "--database", url)
    assert f"exists in {tmp_path / 'own.toml'}" in again.stderr


def test_a_new_rule_keeps_what_default_gave_and_replaces_no_other_context(url, tmp_path):
    own = """
        [context.default]
        space = "english"
        min_similarity = 0.1
        aliases = { nana = "banana" }
        [context.fruit_name]
        space = "few"
    """
    written, report = rule_after_advice(url, tmp_path, "fruit.name", own)
    assert written.keys() == {"fruit_name_2"}
    assert (written["fruit_name_2"]["min_similarity"], written["fruit_name_2"]["aliases"]) == (0.1, {"nana": "banana"})
    assert "gone" not in report


def test_it_tells_a_role_only_of_what_that_may_read(url):
    with Client(url) as client:
        client.execute("GRANT SELECT (name, lot) ON goods TO reader")
    (only,) = advice_on(as_reader := make_conninfo(url, user="reader"), "goods.name").spaces
    assert (only.name, [relation.name for relation in only.relations]) == ("english", ["lot"])
    with pytest.raises(UserError, match=r"may not read goods\.kind"):
        advice_on(as_reader, "goods.kind")


@pytest.mark.parametrize(
    ("column", "message"),
    [("good.name", "did you mean goods?"), ("goods.nmae", "did you mean name?"), ("goods.n", "holds no text")],
)
def test_a_wrong_column(url, column, message):
    with pytest.raises(UserError, match=message):
        advice_on(url, column)
