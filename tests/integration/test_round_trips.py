"""Once its plan is cached, a search takes one round trip and no Parse, however it is sent."""

import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from psycopg.errors import CardinalityViolation

from tests.support import forking, steady
from tests.support.helpers import Client, RawClient, assert_same
from tests.support.items import attach, text_of
from tests.support.steady import COUNTED, TOP, VECTORS, assert_one_trip, search_and_compare, steady_traffic
from weproxy.protocol import messages
from weproxy.protocol.messages import SYNC, Bind, Parse


@pytest.fixture(scope="module")
def proxy(small, real_vectors, tmp_path_factory):
    with steady.tapped_proxy(steady.fill(small, real_vectors), tmp_path_factory.mktemp("cache")) as running:
        yield running


@pytest.fixture
def client(proxy):
    with steady.connect(proxy.url) as connection, connection.only_hints():
        yield connection


@pytest.fixture
def direct(proxy):
    with steady.connect(proxy.database) as connection:
        yield connection


@pytest.fixture
def vectors(real_vectors):
    return real_vectors[1][-40:]


@pytest.mark.parametrize("form", VECTORS)
def test_each_form_of_a_vector_in_an_unnamed_statement_or_a_query(proxy, client, direct, vectors, form):
    assert_one_trip(steady_traffic(proxy, search_and_compare(client, direct, VECTORS[form], prepare=False), vectors))


@pytest.mark.parametrize("form", ["binary", "text", "float array"])
def test_a_named_statement(proxy, client, direct, vectors, form):
    traffic = steady_traffic(proxy, search_and_compare(client, direct, VECTORS[form], prepare=True), vectors)
    assert_one_trip(traffic)
    assert traffic.executes == COUNTED


@pytest.mark.parametrize("form", ["literal", "ARRAY"])
def test_a_constant_in_the_extended_protocol(proxy, client, direct, vectors, form):
    run = search_and_compare(client, direct, VECTORS[form], prepare=False, binary=True)
    assert_one_trip(steady_traffic(proxy, run, vectors))


def test_postgres_keeps_the_plan(client, vectors):
    for vector in vectors:
        client.rows(*VECTORS["literal"](vector))
    plans = "SELECT custom_plans, generic_plans FROM pg_prepared_statements WHERE statement LIKE 'SELECT id%'"
    ((custom, generic),) = client.rows(plans)
    assert custom == 5 < generic


def test_a_new_connection_needs_no_question(proxy, client, direct, vectors):
    steady_traffic(proxy, search_and_compare(client, direct, VECTORS["binary"], prepare=False), vectors)
    with steady.connect(proxy.url) as newcomer, proxy.tap.counting() as traffic:
        search_and_compare(newcomer, direct, VECTORS["binary"])(vectors[0])
    assert traffic.trips == 1


SHAPES = {
    "a filter": "SELECT id FROM items WHERE category <> {n} ORDER BY embedding <=> '{v}' LIMIT 5",
    "a list of numbers": "SELECT id FROM items WHERE id <> ALL (ARRAY[{n},5]) ORDER BY embedding <=> '{v}' LIMIT 5",
    "a join": """SELECT i.id, name FROM items i JOIN categories c ON c.id = category WHERE name <> 'c{n}'
                 ORDER BY embedding <-> '{v}' LIMIT 5""",
    "the vector twice": "SELECT id, 1 - (embedding <=> '{v}') FROM items ORDER BY embedding <=> '{v}' LIMIT 5",
    "a threshold": "SELECT id FROM items WHERE embedding <=> '{v}' < 0.9{n} ORDER BY embedding <=> '{v}' LIMIT 5",
    "a comment for each request": "SELECT id FROM items ORDER BY embedding <#> '{v}' LIMIT 5 /*traceparent='00-{n}'*/",
    "two searches": """(SELECT id FROM items ORDER BY embedding <=> '{v}' LIMIT 3)
                       UNION (SELECT id FROM items ORDER BY embedding <-> '{v}' LIMIT 3) ORDER BY 1""",
}


@pytest.mark.parametrize("shape", SHAPES)
def test_other_constants_vary_too(proxy, client, direct, vectors, shape):
    numbers = iter(range(100))
    run = search_and_compare(client, direct, lambda v: (SHAPES[shape].format(v=text_of(v), n=next(numbers)), None))
    assert_one_trip(steady_traffic(proxy, run, vectors))


@pytest.mark.parametrize(("form", "prepare"), [("literal", False), ("parameter", True)])
def test_a_vector_from_a_subquery_takes_one_more_trip(proxy, client, direct, form, prepare):
    run = search_and_compare(client, direct, steady.ROW_KEYS[form], prepare=prepare)
    assert steady_traffic(proxy, run, range(1, 40)).trips == 2 * COUNTED


def test_a_vector_from_a_joined_row_takes_one_more_trip(proxy, client, direct):
    sql = "SELECT i.id FROM items i, items q WHERE q.id = %s ORDER BY i.embedding <=> q.embedding LIMIT 5"
    run = search_and_compare(client, direct, lambda key: (sql, [key]), prepare=False)
    assert steady_traffic(proxy, run, range(1, 40)).trips == 2 * COUNTED


def test_a_vector_that_only_postgres_can_read_does_not_slow_the_next(proxy, client, direct, vectors):
    sql = "SELECT id AS odd FROM items ORDER BY embedding <=> %s::vector LIMIT 5"
    run = search_and_compare(client, direct, lambda text: (sql, [text]), prepare=False)
    steady_traffic(proxy, run, texts := [*map(text_of, vectors)])
    run(texts[0].replace("0.", "."))
    assert_one_trip(steady_traffic(proxy, run, texts))


def test_a_constant_that_cannot_be_a_parameter_gets_a_stand_in_only_if_it_repeats(proxy, client, direct, vectors):
    sql = "SELECT id, interval '{} days' FROM items ORDER BY embedding <=> %b LIMIT 5"
    for days in (1, 2):
        client.rows(sql.format(days), [vectors[0]])
    with proxy.tap.counting() as traffic:
        client.rows(sql.format(3), [vectors[0]])
    assert not any(b"weproxy.guard(" in parse.sql for parse in traffic.parses)
    run = search_and_compare(client, direct, lambda vector: (sql.format(3), [vector]), prepare=False)
    assert_one_trip(steady_traffic(proxy, run, vectors))


def test_a_subquerys_vector_may_change_vanish_or_fail(proxy, vectors):
    sql = "SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id BETWEEN %s AND %s) LIMIT 5"
    with steady.connect(proxy.url) as client:
        for low, high in ((7, 7), (-5, -5), (1, 2)):
            steady_traffic(proxy, lambda key: client.rows(sql, [key, key]), range(1, 40))
            outcome = pytest.raises(CardinalityViolation) if low < high else nullcontext()
            with outcome, client.connection.transaction(force_rollback=True):
                client.execute("UPDATE items SET embedding = %b WHERE id = 7", [vectors[0]])
                found = client.rows(sql, [low, high])
                client.execute("SET LOCAL weproxy.accelerate = off")
                assert found == client.rows(sql, [low, high], prepare=False)


@pytest.mark.parametrize("isolation", ["READ COMMITTED", "REPEATABLE READ"])
@pytest.mark.parametrize("prepare", [False, True])
def test_inside_a_transaction_that_has_written(proxy, client, vectors, isolation, prepare):
    def run(vector):
        assert len(client.rows(*VECTORS["binary"](vector), prepare=prepare)) == 10

    with client.connection.transaction(force_rollback=True):
        client.execute(f"SET TRANSACTION ISOLATION LEVEL {isolation}")
        client.execute("INSERT INTO items VALUES (-1, 0, '{}', %b)", [vectors[0]])
        assert_one_trip(steady_traffic(proxy, run, vectors))
        assert client.rows(*VECTORS["binary"](vectors[0]), prepare=prepare)[0] == (-1,)


def extended(sql, *values):
    return bytes(Parse(b"", sql.encode(), ())) + bytes(Bind(b"", b"", (), values, ())) + messages.execute(b"")


def search(vector):
    return extended(TOP.format("$1"), text_of(vector).encode())


WRITE = "UPDATE categories SET is_open = is_open WHERE id = 0"
WRITING = extended(WRITE)
PIPELINES = {  # each with the number of its ReadyForQuery messages
    "searches": (lambda v: search(v) + search(-v) + search(2 * v) + SYNC, 1),
    "a write follows": (lambda v: search(v) + WRITING + SYNC, 1),
    "a write comes first": (lambda v: WRITING + search(v) + SYNC, 1),
    "writes come between": (lambda v: 2 * (search(v) + WRITING) + SYNC, 1),
    "a whole transaction": (lambda v: extended("BEGIN") + WRITING + search(v) + extended("COMMIT") + SYNC, 1),
    "after an unanswered BEGIN": (lambda v: messages.query(b"BEGIN") + search(v) + extended("COMMIT") + SYNC, 2),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_pipeline(proxy, vectors, pipeline):
    make, readies = PIPELINES[pipeline]
    with RawClient(proxy.url) as proxied, RawClient(proxy.database) as direct:

        def run(vector):
            assert proxied.talk(make(vector), readies=readies) == direct.talk(make(vector), readies=readies)

        traffic = steady_traffic(proxy, run, vectors)
        assert proxied.unhinted == 0
    traffic.parses = [parse for parse in traffic.parses if b"weproxy" in parse.sql]
    assert_one_trip(traffic)


@contextmanager
def committing(url, sql):
    def write():
        with Client(url) as writer:
            while not stop.wait(0.002):
                writer.execute(sql)

    stop = threading.Event()
    (thread := threading.Thread(target=write)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    "write", [WRITE, "UPDATE items SET embedding = embedding + embedding - embedding, category = 1 WHERE id = 7"]
)
def test_while_another_session_commits_all_the_time(proxy, client, direct, vectors, write):
    with committing(proxy.database, write):
        search = search_and_compare(client, direct, VECTORS["binary"], prepare=True)
        assert_one_trip(steady_traffic(proxy, search, vectors))
        assert_one_trip(steady_traffic(proxy, word_operation(client, direct, CALLS["knn"], "named"), WORDS))


WORDS = ["dog", "cat", "house", "river", "king", "car", "war", "tax", "music", "water"]
PHRASES = ["red wine", "The Big House", "not a good war", "hot-dog's qqqq", "MUSIC", "ice_water", "of the", "qqqq"]
NON_ASCII = ["café music", "naïve dog", "日本語 water", "Köln", "dog — cat", "ПРИВЕТ king", "é", "🐕 dog"]
CALLS = {
    "knn": "SELECT * FROM knn(%(q)s, 5)",
    "a cast and a context": "SELECT term, score FROM knn(%(q)s::varchar, 5, context => 'default') ORDER BY 2 DESC",
    "cosine_similarity": "SELECT cosine_similarity(%(q)s, 'animal'), cosine_similarity('food', %(q)s)",
    "analogy": "SELECT analogy('man', 'woman', %(q)s), analogy_3cosmul('man', 'woman', %(q)s)",
    "knn_in": "SELECT * FROM knn_in(%(q)s, 2, '{cat, \"red car\", tax, bird}')",
    "knn_batch": "SELECT * FROM knn_batch(%(qs)s, 2) ORDER BY 1, 2",
    "groups": "SELECT * FROM groups(%(qs)s, ARRAY['animal', 'food']) ORDER BY 1",
}


@pytest.mark.parametrize("protocol", ["simple", "unnamed", "named"])
@pytest.mark.parametrize("texts", [WORDS, PHRASES, NON_ASCII], ids=["words", "phrases", "non-ASCII"])
def test_knn_of_ever_new_texts(proxy, client, direct, texts, protocol):
    assert_one_trip(steady_traffic(proxy, word_operation(client, direct, CALLS["knn"], protocol), texts))


@pytest.mark.parametrize("call", CALLS)
def test_each_word_operation(proxy, client, direct, call):
    texts = [text for pair in zip(WORDS, PHRASES, strict=False) for text in pair]
    assert_one_trip(steady_traffic(proxy, word_operation(client, direct, CALLS[call], "unnamed"), texts))


def word_operation(client, direct, sql, protocol):
    def run(text):
        parameters = {"q": text, "qs": [text, "bird"]}
        if protocol == "simple":
            rows = client.rows(client.literal(sql, parameters))
        else:
            rows = client.rows(sql, parameters, prepare=protocol == "named")
        qualified = sql.replace("term, score", "word, similarity")
        assert_same(rows, direct.rows(qualified, parameters))

    direct.execute('SET search_path = public, weproxy, "Ext"')
    return run


def test_a_call_that_searches_nothing(proxy, client, direct):
    def run(text):
        assert np.allclose(
            client.value("SELECT embed(%s)::real[]", [text]), direct.value("SELECT weproxy.embed(%s)::real[]", [text])
        )

    assert_one_trip(steady_traffic(proxy, run, WORDS, is_accelerated=False))


LEFT_ALONE = {
    "an index of its own": ("SELECT id FROM indexed ORDER BY embedding <=> %b LIMIT 10", "SELECT"),
    "a table that is not attached": ("SELECT id FROM unattached ORDER BY embedding <=> %b LIMIT 10", "SELECT"),
    "no LIMIT": ("SELECT id FROM items WHERE id < 9 ORDER BY embedding <=> %b", "SELECT"),
    "a row lock": (TOP.format("%b") + " FOR SHARE", "SELECT"),
    "accelerate is off": (TOP.format("%b"), "SET weproxy.accelerate = off"),
    "SERIALIZABLE": (TOP.format("%b"), "BEGIN ISOLATION LEVEL SERIALIZABLE"),
}


@pytest.fixture(scope="module")
def other_tables(proxy, real_vectors, tmp_path_factory):
    with steady.connect(proxy.url) as client:
        client.execute("""
            CREATE TABLE unattached AS SELECT * FROM items WHERE id < 100;
            CREATE TABLE indexed AS TABLE items; ALTER TABLE indexed ADD PRIMARY KEY (id);
            CREATE INDEX ON indexed USING ivfflat (embedding vector_cosine_ops) WITH (lists = 30); ANALYZE indexed
        """)
        attach(proxy.database, "indexed.embedding")
        rules = tmp_path_factory.mktemp("rules")
        (rules / "own.toml").write_text('[context.own]\ncolumns = ["indexed.embedding"]\nplan = "postgres"')
        forking.weproxy("rules", "apply", rules, "--database", proxy.database, check=True)
        explained = LEFT_ALONE["an index of its own"][0]
        steady.rig.wait_until(lambda: "has plan" in client.verdict(explained, [real_vectors[1][0]]))


@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize("case", LEFT_ALONE)
def test_a_statement_that_is_left_to_postgres_has_no_hidden_query(proxy, other_tables, client, vectors, case, prepare):
    sql, setting = LEFT_ALONE[case]
    client.execute(setting)
    traffic = steady_traffic(proxy, lambda v: client.rows(sql, [v], prepare=prepare), vectors, is_accelerated=False)
    assert_one_trip(traffic, parses=not prepare)
    assert traffic.executes == COUNTED
    assert not any(b"weproxy" in parse.sql for parse in traffic.parses)
