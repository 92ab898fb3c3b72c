"""Spaces that are aligned, mixed in one call, listed in one context, and loaded again."""

import subprocess

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig
from tests.support.helpers import Client

pytestmark = pytest.mark.slow

RULES = """
[context.other]
columns = ["words.other"]
space = "other"
aliases = { rex = "dog" }
[context.small]
columns = ["words.small"]
space = "small"
"""
UNION = '[context.both]\nspace = ["small", "other"]\nmin_certainty = 0.5\n'
MIXED = "SELECT cosine_similarity(other, small) FROM words ORDER BY other"


@pytest.fixture(scope="module")
def save_other(real_vectors, tmp_path_factory):
    """More words than `small` has, turned at random, narrower and blurred."""

    def save(seed, width=200):
        random, (words, vectors) = np.random.default_rng(seed), real_vectors
        turned = vectors[:6000] @ np.linalg.qr(random.standard_normal((300, width)))[0]
        blurred = (turned + 0.1 * random.standard_normal(turned.shape)).astype(np.float32)
        return rig.write_word2vec(tmp_path_factory.mktemp("other") / "other.bin", words[:6000], blurred, True)

    return save


@pytest.fixture(scope="module")
def unaligned(small, save_other, tmp_path_factory):
    """A database with two spaces, and a column in each."""
    with Client(small) as owner:
        owner.execute("CREATE TABLE words (other text, small text); GRANT SELECT ON words TO reader")
        owner.execute("INSERT INTO words VALUES ('rex', 'dog'), ('red cars', 'car'), ('tax', 'tax')")
    (rules := tmp_path_factory.mktemp("rules")).joinpath("rules.toml").write_text(RULES)
    for command in (["load", save_other(0), "--space", "other"], ["rules", "apply", rules]):
        forking.weproxy(*command, "--database", small, check=True)
    return small


@pytest.fixture
def private(unaligned, copy_database, start_own_proxy):
    return start_own_proxy(copy_database(unaligned), always_accelerate=True)


@pytest.fixture
def run(private, tmp_path_factory):
    rules = tmp_path_factory.mktemp("rules")

    def run_command(*arguments, error=None):
        if arguments[0] == "rules":
            (rules / "rules.toml").write_text(arguments[2])
            arguments = *arguments[:2], rules, "--prune"
        result = forking.weproxy(*arguments, "--database", private.database)
        assert (result.returncode, (error or "") in result.stderr) == (bool(error), True), result.stderr
        return result.stdout

    return run_command


@pytest.fixture
def client(private):
    with Client(private.url) as connection:
        yield connection


@pytest.fixture
def united(run):
    """The spaces are aligned, and the context `both` lists them."""
    run("adapt", "align", "other", "--to", "small")
    run("rules", "apply", RULES + UNION)


@pytest.fixture
def adapted(run, united):
    run("adapt", "axis", "mood", "--high", "good,happy,love", "--low", "bad,sad,hate", "--space", "other")
    run("adapt", "impute", "other")


def test_spaces_that_are_not_aligned_do_not_mix(run, client):
    assert "weproxy adapt align small --to other" in client.error(MIXED).message_hint
    assert client.error("SELECT knn_in(embed('dog'), 1, (SELECT other FROM words))").message_hint.endswith("--to small")
    run("rules", "check", RULES + UNION, error="run: weproxy adapt align other --to small")


def test_aligned_spaces_mix_with_hints_and_without(run, client):
    own = client.agreed(alone := "SELECT word, similarity FROM words, knn(other, 3) ORDER BY 2")
    assert "4,000 pairs. Precision on 400 held-out pairs, among 4,000 words: 100% at 1" in run(
        "adapt", "align", "other", "--to", "small"
    )
    assert client.agreed(alone) == own
    assert [similarity > 0.6 for (similarity,) in client.agreed(MIXED)] == [True] * 3
    for query, members, expected in (
        ("other", "small", ["car", "dog", "tax"]),
        ("small", "other", ["red cars", "rex", "tax"]),
    ):
        sql = (
            f"SELECT target FROM knn_join((SELECT {query} FROM words), 1, (SELECT {members} FROM words)) ORDER BY query"
        )
        assert [word for (word,) in client.agreed(sql)] == expected
    client.agreed("SELECT analogy(other, small, 'cat'), analogy(small, other, 'cat') FROM words")
    client.agreed("SELECT word FROM words, knn_in(embed(other), 2, (SELECT small FROM words)) ORDER BY other, 1")


def test_a_context_reads_the_first_space_that_knows_a_word(united, client, real_vectors):
    only_in_other = next(
        word for word in real_vectors[0][5000:] if word in ("puppy", "kitten", "tiger", "wolf", "lion")
    )
    assert client.value("SELECT weproxy.embed('dog') IS NOT NULL AND weproxy.embed(%s) IS NULL", [only_in_other])
    assert client.value(
        "SELECT weproxy.cosine_similarity('dog', 'dog', contexts => '{both, default}')"
    ) == pytest.approx(1)
    assert client.agreed("SELECT word FROM knn_in(%s, 1, '{cat, tax}', context => 'both')", [only_in_other]) == [
        ("cat",)
    ]
    assert client.value("SELECT words FROM weproxy.contexts WHERE name = 'both'") == 6000


def test_two_trainings_that_disagree_make_it_less_certain(united, client):
    assert 0.01 < client.value("SELECT disagreement FROM weproxy.contexts WHERE name = 'both'") < 0.1
    sql = "SELECT weproxy.certainty(0.5, 10, 'both')"
    with client.connection.transaction(force_rollback=True):
        doubtful = client.value(sql)
        client.execute("UPDATE weproxy.contexts SET disagreement = NULL")
        assert client.value(sql) > doubtful + 0.005


def test_a_derived_space_has_the_readers_that_all_of_its_sources_have(united, private, run, client):
    both = "SELECT word FROM knn('dog', 1, context => 'both')"
    with Client(make_conninfo(private.url, user="reader")) as reader:
        assert "ON weproxy.space_other, weproxy.space_small TO reader, and" in reader.error(both).message_primary
        assert reader.rows("TABLE weproxy.readable_translations") == []
        client.execute("GRANT SELECT ON weproxy.space_other TO reader")
        run("adapt", "refresh", "other")
        assert reader.rows(both) == [("dogs",)]
        assert len(reader.agreed(MIXED)) == 3
        client.execute("REVOKE SELECT ON weproxy.space_other FROM reader")
        assert reader.error(MIXED).sqlstate == "42501"
        run("rules", "apply", RULES + UNION)
        assert reader.error(both).sqlstate == "42501"


def test_loading_a_space_again_renews_all_that_was_made_from_it(adapted, run, client, save_other):
    run("load", save_other(1, width=150), "--space", "other")
    assert [similarity > 0.5 for (similarity,) in client.agreed(MIXED)] == [True] * 3
    assert client.value("SELECT axis_score('great', 'mood', context => 'other') > 0")


def test_a_dump_keeps_it_all(adapted, cluster, private, client):
    dump = subprocess.run([cluster.programs / "pg_dump", private.database], capture_output=True, check=True).stdout
    with Client(cluster.url()) as admin:
        admin.execute("CREATE DATABASE realigned")
    subprocess.run([cluster.programs / "psql", "-qXvON_ERROR_STOP=1", cluster.url("realigned")], input=dump, check=True)
    sql = """SELECT weproxy.cosine_similarity('red cars', 'car', contexts => '{other, both}'),
                    weproxy.axis_score('great', 'mood', 'other'), weproxy.certainty(0.5, 10, 'both')"""
    with Client(cluster.url("realigned")) as restored:
        assert restored.rows(sql) == client.plain(sql)


def test_nothing_goes_while_something_is_made_from_it(adapted, run, client):
    run("adapt", "undo", "align", "other@small", error="the space small+other@small would be lost")
    run("rules", "apply", "")
    run("drop", "other", error="the space other@small, the axis mood would be lost")
    run("rules", "apply", '[context.default]\nspace = "other@small"')
    run("adapt", "undo", "align", "other@small", error="the context default uses")
    run("rules", "apply", '[context.default]\nspace = "small"')
    run("adapt", "undo", "align", "other@small")
    assert client.column("SELECT name FROM weproxy.spaces ORDER BY 1") == ["other", "small"]
    run("uninstall")
