"""Approximate search through the proxy: recall, plans, changes, FREDDY's functions and the commands."""

import re
import shutil
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, injections, rig
from tests.support.helpers import Client, assert_same
from tests.support.rig import wait_until
from tests.support.vectors import units
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.errors import UserError
from weproxy.index.building import quietly
from weproxy.index.calibration import Split
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, Part
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes, installation
from weproxy.sql.functions import FUNCTIONS

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

SPACE = "weproxy.space_english"
RULES = """
[context.loose]
space = "english"
recall = 0.6
columns = ["pets.name"]
[context.pinned]
space = "english"
plan = "lsh"
probes = 3
verify = 70
"""


def build(url, space, kind, name=None, **options):
    with connect(url) as connection:
        return indexes.build(connection, space, kind, options, name, quietly)


def apply(url, folder, text):
    (folder / "rules.toml").write_text(text)
    with connect(url) as connection:
        apply_rules(connection, read_rules(folder), prune=True)


@pytest.fixture(scope="module")
def url(new_database, real_vectors, load, tmp_path_factory):
    load(url := new_database(), "english", *real_vectors, ["reader"])
    for kind in ("ivfadc", "pq", "bits"):
        build(url, "english", kind)
    build(url, "english", "lsh", tables=16, bits=11)
    with connect(url) as connection:
        connection.execute("CREATE TABLE pets AS SELECT unnest('{dog, cat}'::text[]) AS name")
    apply(url, tmp_path_factory.mktemp("rules"), RULES)
    return url


@pytest.fixture(scope="module")
def proxy(url, start_proxy):
    return start_proxy(url)


@pytest.fixture(scope="module")
def space(real_vectors):
    words, vectors = real_vectors
    return np.array(words, object), units(vectors)


@pytest.fixture(scope="module")
def fresh(space):
    """Rows that calibration did not use."""
    rows = KeyedIndex([Part(ExactIndex.of_vectors(space[1]))])
    return np.random.default_rng(7).permutation(Split.of(rows, len(space[0])).training)


def kinds(client, sql, parameters=None):
    return [
        found[1] for line in client.plan(sql, parameters) if (found := re.search(r"accelerated: (.*) search", line))
    ]


def searched(client, kind, sql, parameters=None):
    assert kinds(client, sql, parameters) == [kind]  # the exact search would meet any recall
    return client.fast(sql, parameters)


def recall_of(rows, queries, targets, table, k):
    found = defaultdict(set)
    for query, target, *_ in rows:
        found[query].add(target)
    assert {len(found[query]) for query in queries} == {k}
    truth = targets[np.argpartition(-table, k - 1, axis=1)[:, :k]]
    return np.mean([len(found[query] & set(true)) / k for query, true in zip(queries, truth, strict=True)])


@pytest.mark.parametrize("k", [1, 10, 100])
@pytest.mark.parametrize(
    ("kind", "recall"), [("ivfadc", 0.8), ("ivfadc", 0.99), ("pq", 0.95), ("lsh", 0.8), ("bits", 0.9)]
)
def test_the_recall_is_met_on_fresh_words(client, space, fresh, kind, recall, k):
    (words, vectors), asked = space, fresh[: 1000 if k < 100 else 200]
    table = vectors[asked] @ vectors.T
    table[np.arange(len(asked)), asked] = -1
    sql = "SELECT * FROM knn_batch(%s::text[], %s, recall => %s, plan => %s)"
    measured = recall_of(searched(client, kind, sql, [[*words[asked]], k, recall, kind]), words[asked], words, table, k)
    assert recall - 0.01 <= measured
    assert measured < 0.97 or recall > 0.8 or k == 1, "it works far harder than was asked"


@pytest.mark.parametrize("kind", ["ivfadc", "pq", "bits"])
def test_the_recall_is_met_for_analogies(client, space, fresh, kind):
    (words, vectors), (a, b, c) = space, fresh[:3000].reshape(3, -1)
    table = (vectors[c] - vectors[a] + vectors[b]) @ vectors.T
    table[np.arange(1000), [a, b, c]] = -9
    sql = """SELECT a, analogy(a, b, c, recall => 0.9, plan => %s)
             FROM unnest(%s::text[], %s::text[], %s::text[]) question (a, b, c)"""
    rows = searched(client, kind, sql, [kind, *([*words[some]] for some in (a, b, c))])
    assert recall_of(rows, words[a], words, table, 1) >= 0.89


@pytest.mark.parametrize("kind", ["ivfadc", "pq"])
@pytest.mark.parametrize("members", ["scattered", "commonest", "about food"])
def test_the_recall_is_met_within_a_set(client, space, fresh, kind, members):
    (words, vectors), asked = space, fresh[:500]
    by_topic = np.argsort(-(vectors @ vectors[[*words].index("soup")]))
    chosen = {"scattered": fresh[-9000:], "commonest": np.arange(6000), "about food": by_topic[:6000]}[members]
    sql = "SELECT * FROM knn_join(%s::text[], 10, %s::text[], recall => 0.9, plan => %s)"
    rows = searched(client, kind, sql, [[*words[asked]], [*words[chosen]], kind])
    assert recall_of(rows, words[asked], words[chosen], vectors[asked] @ vectors[chosen].T, 10) >= 0.89


def test_two_calls_get_their_own_plans_and_answers(client, space):
    sql = """SELECT ARRAY(SELECT word FROM knn(w, 9, plan => 'bits', verify => 0)), ARRAY(SELECT word FROM knn(w, 9))
             FROM unnest(%s::text[]) w"""
    asked = [[*space[0][500:520]]]
    assert sorted(kinds(client, sql, asked)) == ["bits", "exact"]
    rough, exact = zip(*client.fast(sql, asked), strict=True)
    assert exact == tuple(row[1] for row in client.plain(sql, asked)) != rough


def test_a_recall_may_differ_from_row_to_row(client):
    sql = """SELECT r, word FROM unnest('{0.5, 1}'::float8[]) r, knn('tax', 30, recall => r, plan => 'ivfadc')"""
    assert kinds(client, sql) == ["exact and ivfadc"]
    assert [word for r, word in client.fast(sql) if r == 1] == client.column("SELECT word FROM knn('tax', 30)")


@pytest.mark.parametrize("recall", ["0.6", ".6", "6e-1", "'0.6'", "%t", "%b", "%s::real", "3 / 5.0"])
def test_a_recall_in_any_form_is_hinted(client, recall):
    sql = f"SELECT word FROM knn('dog', 1, recall => {recall}, plan => 'ivfadc')"
    assert searched(client, "ivfadc", sql, [0.6] if "%" in recall else None) == [("dogs",)]


@pytest.mark.parametrize("wrong", ["recall => 0", "recall => 1.5", "recall => 'NaN'", "plan => 'x'", "probes => 0"])
def test_a_wrong_tuning_is_an_error(client, wrong):
    assert client.error(f"SELECT * FROM knn('dog', 1, {wrong})").message_primary.startswith(f"{wrong.split()[0]} must")


def test_the_largest_settings_search_everything(client):
    for kind in ("ivfadc", "pq", "bits"):
        sql = f"SELECT * FROM knn('tax', 20, plan => '{kind}', probes => {2**63 - 1}, verify => {2**63 - 1})"
        assert_same(searched(client, kind, sql), client.plain(sql))


def test_rules_give_a_recall_or_pin_a_plan(client):
    assert kinds(client, "SELECT * FROM knn('dog', 3)") == ["exact"]
    assert kinds(client, "SELECT * FROM pets, knn(name, 3)") != ["exact"]
    assert kinds(client, "SELECT * FROM pets, knn(name, 3, recall => 1)") == ["exact"]
    assert kinds(client, "SELECT * FROM pets, k_nearest_neighbour(name, 3)") == ["exact"]
    assert kinds(client, "SELECT analogy_pair_direction(name, 'a', 'b') FROM pets") == ["exact"]
    assert "chosen: lsh (lsh-tables16-bits11), probes 3, verify 70" in client.plan(
        "SELECT * FROM knn('dog', 3, context => 'pinned')"
    )[1]  # fmt: skip


@pytest.mark.parametrize(
    ("lines", "complaint"),
    [
        ('plan = "hnsw"', "plan: Input should be"),
        ("probes = 4", "need a recall below 1"),
        ('plan = "pq"\nrecall = 1.0', "cannot promise recall 1"),
        ("recall = 0.9\nverify = -1", "verify: Input should be greater"),
    ],
)
def test_a_wrong_rule_is_refused(url, tmp_path, lines, complaint):
    with pytest.raises(UserError, match=complaint):
        apply(url, tmp_path, f'[context.x]\nspace = "english"\n{lines}\n')


def test_explain_shows_the_choice_the_losers_and_what_happened(client):
    sql = "SELECT * FROM knn('dog', 100, plan => 'ivfadc', probes => 1, verify => 0)"
    verdict, chosen, *lost, actual = client.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}")[0]["weproxy"]
    assert [verdict, chosen, *lost] == client.plan(sql)
    assert re.fullmatch(r"knn:   chosen: ivfadc, probes 1, no verification: recall 0\.\d+, [\d.]+ ms", chosen)
    assert {line.split(": ")[2].split()[0] for line in lost} == {"exact", "pq", "lsh", "bits"}
    assert re.fullmatch(r"knn:   actual: 1 answered in [\d.]+ ms(, 1 of them by the exact scan instead)?", actual)
    assert len(client.fast(sql)) == 100


@pytest.mark.parametrize("kind", ["ivfadc", "pq", "lsh", "bits"])
def test_changes_count_at_once(url, client, kind):
    sql = f"SELECT word FROM knn('dog', 2, plan => '{kind}')"
    with Client(url) as writer:
        writer.execute(f"CREATE TEMP TABLE gone AS SELECT * FROM {SPACE} WHERE word = 'dogs'")
        assert searched(client, kind, sql) == [("dogs",), ("puppy",)]
        writer.execute(f"INSERT INTO {SPACE} SELECT 'zz', embedding FROM {SPACE} WHERE word = 'dog'")
        writer.execute(f"DELETE FROM {SPACE} WHERE word = 'dogs'")
        assert searched(client, kind, sql) == [("zz",), ("puppy",)]
        writer.execute(f"DELETE FROM {SPACE} WHERE word = 'zz'; INSERT INTO {SPACE} TABLE gone")
    with client.connection.transaction(force_rollback=True):
        client.execute(f"UPDATE {SPACE} SET word = 'zy' WHERE word = 'puppy'")
        assert searched(client, kind, sql) == [("dogs",), ("zy",)]


SET = "'{cat, queen, prince, dog, car}'"
FREDDYS = {
    **{f"k_nearest_neighbour{end}": "'Dog', 2" for end in ("", "_pq", "_pq_pv", "_ivfadc", "_ivfadc_pv")},
    "k_nearest_neighbour_ivfadc_batch": "'{dog}', 2",
    **{f"knn_in_{end}": f"'dog', 2, {SET}" for end in ("exact", "pq")},
    **{f"analogy_3cosadd_{end}": "'man', 'king', 'woman'" for end in ("pq", "ivfadc")},
    **{f"analogy_3cosadd_{end}": f"'man', 'king', 'woman', {SET}" for end in ("in", "in_pq")},
}


@pytest.mark.parametrize("name", [name for name, function in FUNCTIONS.items() if function.plan])
def test_freddys_functions(url, client, name):
    kind = next((kind for kind in ("pq", "ivfadc") if kind in name), "exact")
    rows = searched(client, kind, f"SELECT * FROM {name}({FREDDYS[name]})")
    expected = ["queen"] if "analogy" in name else ["dog", "cat"] if "knn_in" in name else ["dog", "dogs"]
    assert [row[-2:][0] for row in rows] == expected
    with Client(url) as direct:
        assert_same(direct.rows(f"SELECT * FROM weproxy.{name}({FREDDYS[name]})"), rows)


def test_freddys_examples_and_vectors_as_queries(client):
    sql = """SELECT ANN.word FROM k_nearest_neighbour_ivfadc('Dog', 500) AS ANN
             ORDER BY cosine_similarity('Dog', ANN.word) DESC FETCH FIRST 3 ROWS ONLY"""
    assert client.fast(sql) == [("dog",), ("dogs",), ("puppy",)]
    sql = "SELECT word FROM k_nearest_neighbour_ivfadc_batch(ARRAY(SELECT name FROM pets), 1)"
    assert searched(client, "ivfadc", sql) == [("cat",), ("dog",)]
    sql = "SELECT term, squaredistance FROM k_nearest_neighbour_pq_pv(embed('dog'), 1)"
    assert searched(client, "pq", sql) == [("dog", 0)]


def test_only_readers_of_the_space_see_its_indexes(url, proxy):
    with Client(make_conninfo(proxy.url, user="outsider")) as outsider:
        assert outsider.rows("TABLE weproxy.readable_indexes") == []
        assert outsider.error("TABLE weproxy.indexes").sqlstate == "42501"
        for _ in range(2):
            assert outsider.error("SELECT * FROM k_nearest_neighbour_pq('dog', 1)").sqlstate == "42501"
        assert len(outsider.plan("SELECT * FROM knn('dog', 1, recall => 0.9)")) == 1
    with pytest.raises(UserError, match="run this as owner"):
        build(make_conninfo(url, user="reader"), "english", "bits")


def test_a_new_proxy_needs_no_training_nor_to_own_the_schema(url, client, tmp_path):
    sql = "SELECT target FROM knn_batch('{car, tax, blue}', 20, plan => 'ivfadc', probes => 3, verify => 0)"
    with rig.proxy(make_conninfo(url, user="reader"), tmp_path) as other, Client(other.url) as reader:
        assert searched(reader, "ivfadc", sql) == client.fast(sql) != client.plain(sql)


@pytest.fixture
def small(small, copy_database):
    """Each test gets it without indexes, rules or changes."""
    return copy_database(small)


@pytest.fixture
def living(small, start_own_proxy, tmp_path):
    """A proxy on a small space whose indexes come and go. It encodes bits only while `gate` does not exist."""
    gate = tmp_path / "closed"
    running = start_own_proxy(small, inject=[partial(injections.hold_the_encoding_of_bits, while_exists=gate)])
    running.gate = gate
    return running


def command(url, *arguments):
    result = forking.weproxy(*arguments, "--database", url)
    return result.stdout + result.stderr


def test_a_missing_index_names_its_command(small, living):
    with Client(living.url) as client, Client(small) as direct:
        message = client.error("SELECT * FROM k_nearest_neighbour_pq('dog', 1)").message_primary
        assert direct.rows("SELECT word FROM weproxy.k_nearest_neighbour_pq('dog', 1)") == [("dog",)]
        assert searched(client, "exact", "SELECT word FROM knn('dog', 1, plan => 'pq')") == [("dogs",)]
        assert 'Built index "pq"' in command(small, *message.partition("with: weproxy ")[2].split())
        assert client.fast("SELECT word FROM k_nearest_neighbour_pq('dog', 1)") == [("dog",)]
        wait_until(lambda: kinds(client, "SELECT * FROM k_nearest_neighbour_pq('dog', 1)") == ["pq"])
        assert "Dropped" in command(small, "index", "small", "--drop", "pq")
        wait_until(lambda: not [*living.cache.glob("*/*.codes")])
        assert client.error("SELECT * FROM k_nearest_neighbour_pq('dog', 1)").sqlstate == "42704"


def test_clients_are_served_while_an_index_is_encoded_and_after_damage(small, living):
    sql = "SELECT word FROM knn('dog', 1, plan => 'bits')"
    living.gate.touch()
    build(small, "small", "bits")
    with Client(living.url) as client:
        wait_until(lambda: "bits: the proxy is encoding it" in client.plan(sql)[-1] + client.plan(sql)[-2])
        assert searched(client, "exact", sql) == [("dogs",)]
        living.gate.unlink()
        wait_until(lambda: kinds(client, sql) == ["bits"])
        (codes,) = living.cache.glob("*/*.codes")
        codes.write_bytes(b"")
        assert client.fast(sql) == [("dogs",)]
        wait_until(lambda: kinds(client, sql) == ["bits"])
        shutil.rmtree(codes.parent)
        assert searched(client, "bits", sql) == [("dogs",)]


def test_drift_ends_the_promise_until_a_rebuild(small, living):
    sql = "SELECT word FROM knn('dog', 1, plan => 'ivfadc', recall => 0.9)"
    build(small, "small", "ivfadc", "mine", lists=20)
    with Client(living.url) as client:
        wait_until(lambda: kinds(client, sql) == ["ivfadc"])
        assert "Rebuild" not in command(small, "status")
        client.execute("""INSERT INTO weproxy.space_small SELECT word || '!', embed(word || ' tax')
                          FROM weproxy.space_small WHERE position % 5 = 0""")
        wait_until(lambda: re.search(r"drift_voids_the_curves: ivfadc \(mine\): 1[5-8]%", str(client.plan(sql))))
        assert kinds(client, sql) == ["exact"]
        rebuild = "index small --kind ivfadc --lists 20 --name mine"
        assert f"Rebuild it with:\n  weproxy {rebuild}\n" in command(small, "status")
        build(small, "small", "ivfadc", "mine", lists=20)
        wait_until(lambda: kinds(client, sql) == ["ivfadc"])


def test_loading_other_vectors_drops_the_indexes_and_the_same_ones_do_not(small, load, real_vectors):
    words, vectors = real_vectors
    load(small, "reloaded", words[:1000], vectors[:1000])
    build(small, "reloaded", "bits", "kept")
    for start, is_kept in ((100, True), (5000, False)):
        load(small, "reloaded", words[start : start + 1000], vectors[start : start + 1000])
        assert ("kept" in command(small, "status")) is is_kept


def test_a_default_that_no_file_defines_is_exact(small, tmp_path):
    for text, recall in (('[context.default]\nspace = "small"\nrecall = 0.9', 0.9), ("", 1)):
        apply(small, tmp_path, text)
        with connect(small) as connection:
            assert (
                installation.scalar(connection, "SELECT recall FROM weproxy.contexts WHERE name = 'default'") == recall
            )


@pytest.mark.parametrize("kind", ["pq", "ivfadc"])
def test_the_recall_is_met_on_long_phrases(client, space, kind):
    plain = [word for word in space[0][200:] if word.isalpha()]
    phrases = [" ".join(some) for some in np.random.default_rng(3).choice(plain[:5000], (500, 12))]
    sql = "SELECT query, target FROM knn_batch(%s::text[], 10, recall => %s, plan => %s)"
    found, truth = searched(client, kind, sql, [phrases, 0.9, kind]), client.fast(sql, [phrases, 1.0, "exact"])
    assert len(set(found) & set(truth)) / len(truth) >= 0.89


def test_small_sets_keep_no_large_index(proxy, client):
    before = proxy.memory()
    sql = "SELECT count(*) FROM generate_series(1, 1000) i, knn_in('dog', 1, ARRAY['cat', 'w' || i], plan => 'lsh')"
    assert searched(client, "lsh", sql) == [(1000,)]
    assert proxy.memory() - before < 60


def test_two_valued_vectors_get_the_bits_unasked(small, living, load, real_vectors, tmp_path):
    words, vectors = real_vectors
    load(small, "signs", words, np.where(vectors > 0, 1 / 3, -1 / 3))
    apply(small, tmp_path, '[context.signs]\nspace = "signs"\n')
    assert build(small, "signs", "bits").is_exact
    sql = "SELECT * FROM knn(%s, 10, context => 'signs')"
    with Client(living.url) as client:
        wait_until(lambda: kinds(client, sql, ["dog"]) == ["bits"])
        for word in words[1000:1010]:
            client.agreed(sql, [word])
        assert kinds(client, sql, ["red dog"]) == ["exact"]


@pytest.mark.parametrize(
    ("kind", "options", "complaint"),
    [
        ("pq", {"lists": 4}, "--lists does not go with --kind pq"),
        ("ivfadc", {"centroids": 1025}, "1,024 at most"),
        ("ivfadc", {"subvectors": 301}, "no more subvectors than its 300 dimensions"),
        ("ivfadc", {"lists": 9000}, "too few vectors to learn 9,000 lists"),
        ("bits", {"name": "a b"}, "cannot name an index"),
    ],
)
def test_wrong_parameters_are_refused(small, kind, options, complaint):
    with pytest.raises(UserError, match=complaint):
        build(small, "small", kind, **options)


def test_tiny_spaces_and_a_new_width(new_database, load, real_vectors):
    url, (words, vectors) = new_database(), real_vectors
    load(url, "tiny", words[:63], vectors[:63])
    with pytest.raises(UserError, match="fewer than 64 vectors"):
        build(url, "tiny", "pq")
    load(url, "tiny", words[:64], vectors[:64])
    for kind in ("pq", "ivfadc", "lsh", "bits"):
        assert build(url, "tiny", kind).curves.words.max() < 0.8, "eight queries prove little"
    load(url, "tiny", words[:64], vectors[:64, :8])
    with connect(url) as connection:
        assert indexes.statuses(connection) == []
