"""Which pgvector statements are accelerated, and that each gives what Postgres gives alone."""

import random
import re
from pathlib import Path

import numpy as np
import psycopg
import pytest

from tests.support.helpers import RawClient
from tests.support.items import TOP_10, Searcher, accelerated, open_shop, statistics, text_of
from tests.support.parameters import values_of, with_parameters
from tests.support.programs import skip_if_pgvector_lacks
from weproxy.protocol import messages
from weproxy.protocol.messages import PORTAL, STATEMENT, SYNC, Bind, Parse, message

CASES = re.findall(r"-- => (.+)\n([^;]+);", (Path(__file__).parents[1] / "golden" / "searches.sql").read_text())
ODD_ROWS = """
    UPDATE items SET embedding = (SELECT embedding FROM items WHERE id = 3990) WHERE id > 3990;
    INSERT INTO items SELECT 5000 + n, n % 10, '{"lang": "de"}',
      CASE WHEN n % 2 = 0 THEN array_fill(0, '{300}')::vector END
    FROM generate_series(1, 40) n;
    CREATE VIEW item_view AS TABLE items;
    CREATE VIEW named_items AS
    SELECT i.id AS number, embedding AS v, name FROM item_view i LEFT JOIN categories c ON c.id = category;
    CREATE MATERIALIZED VIEW frozen_items AS SELECT id, embedding + embedding * embedding AS embedding FROM items
"""


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    with open_shop(
        new_database(), real_vectors, 4000, tmp_path_factory.mktemp("cache"), preparation=ODD_ROWS
    ) as running:
        yield running


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        yield connection


@pytest.fixture(scope="module")
def without_kept_rows(shop, start_proxy):
    """A client for the tests of a filter's first plan, which kept rows would replace once the filter repeats."""
    with Searcher(start_proxy(shop.database, always_accelerate=True, filter_megabytes=0).url) as connection:
        yield connection


@pytest.fixture(scope="module")
def values(real_vectors):
    words, vectors = real_vectors
    dog, car = vectors[words.index("dog")], vectors[words.index("car")]
    return {"q": text_of(dog), "r": text_of(car), "array": dog.tolist(), "other": 7}


@pytest.fixture
def dog(values):
    return [values["q"]]


@pytest.mark.parametrize("is_bound", [False, True], ids=["constants", "parameters"])
@pytest.mark.parametrize(("expected", "sql"), CASES, ids=[" ".join(sql.split())[:90] for _, sql in CASES])
def test_a_shape(client, without_kept_rows, values, expected, sql, is_bound):
    if expected.endswith("ing first"):
        client = without_kept_rows
    skip_if_pgvector_lacks(client, sql)
    sql, parameters = re.sub(r"(?<!:):(q|r|array|other)\b", r"%(\1)s", sql.replace("%", "%%")), values
    if not is_bound:
        sql, parameters = client.literal(sql.replace("%(array)s", f"ARRAY{values['array']}"), values), None
    verdict = client.verdict(sql, parameters)
    assert expected in verdict
    if "not accelerated" in verdict:
        assert expected != "accelerated", verdict
        assert repr(client.rows(sql, parameters)) == repr(client.plain(sql, parameters))
    else:
        assert client.same(sql, parameters) or "no such word" in sql


@pytest.mark.slow
@pytest.mark.parametrize("is_bound", [False, True], ids=["constants", "parameters"])
def test_random_searches(client, real_vectors, is_bound):
    chance = random.Random(0)
    filters = ["true", "category = 3", "id % 97 = 0", "meta->>'lang' = 'en'", "id > 3900", "category <> 3"]
    for _ in range(120):
        query = real_vectors[1][chance.randrange(8000)] * np.float32(chance.choice([1e-3, 1, 1, 1e3]))
        distance = f"embedding {chance.choice(['<=>', '<->', '<#>'])} '{text_of(query)}'"
        key = chance.choice([distance, f"1 - ({distance}) DESC", f"({distance}) * -2 DESC NULLS LAST"])
        rows = f"LIMIT {chance.choice([1, 10, 100])} OFFSET {chance.choice([0, 0, 25])}"
        sql = f"SELECT id, {distance} FROM items WHERE {chance.choice(filters)} ORDER BY {key}, id {rows}"
        if is_bound:
            varied, constants = with_parameters(sql)
            with accelerated(client.url):
                bound = psycopg.RawCursor(client.connection).execute(varied, values_of(client, constants))
            assert repr(bound.fetchall()) == repr(client.plain(sql))
        else:
            client.same(sql)


def test_the_result_is_described_as_postgres_would(shop, dog):
    sql = b"SELECT *, embedding <=> $1 AS d FROM items ORDER BY d LIMIT $2"
    sent = Parse(b"", sql, ()), messages.describe(STATEMENT, b""), Bind(b"", b"", (), [dog[0].encode(), b"3"], [1])
    sent += messages.describe(PORTAL, b""), messages.execute(b""), SYNC
    with RawClient(shop.url) as proxied, RawClient(shop.database) as direct, accelerated(shop.url):
        assert proxied.talk(*sent) == direct.talk(*sent)
        assert proxied.unhinted == 0


def test_portals_are_read_piecemeal_and_in_turns(shop, values):
    def fetch(portal):
        return message(b"E", portal, b"\0", (2).to_bytes(4))

    binds = [Bind(name.encode(), b"s", (), [values[name].encode()], ()) for name in "qr"]
    sent = Parse(b"s", TOP_10.replace("%s", "$1").encode(), ()), *binds, *map(fetch, (b"q", b"r", b"q", b"r")), SYNC
    with RawClient(shop.url) as proxied, RawClient(shop.database) as direct:
        with accelerated(shop.url, 2):
            assert proxied.talk(*sent) == direct.talk(*sent)
        assert proxied.unhinted == 0


def test_a_failed_parse_leaves_the_name_to_its_statement(shop, dog):
    first, second = (Parse(b"s", f"SELECT {c} FROM items ORDER BY embedding <=> $1 LIMIT 2".encode(), ()) for c in "12")
    sent = first, SYNC, second, SYNC, Bind(b"", b"s", (), [dog[0].encode()], ()), messages.execute(b""), SYNC
    with RawClient(shop.url) as proxied, RawClient(shop.database) as direct:
        assert proxied.talk(*sent, readies=3) == direct.talk(*sent, readies=3)


def test_a_prepared_statement_whose_columns_change_fails_as_in_postgres(client, dog):
    sql = "SELECT * FROM items ORDER BY embedding <=> %s LIMIT 3"
    with client.connection.transaction(force_rollback=True):
        client.served(sql, dog, prepare=True)
        client.execute("DO $$ BEGIN ALTER TABLE items ADD added int; END $$")
        assert "cached plan must not change" in client.error(sql, dog, prepare=True).message_primary


def test_a_prepared_statement_keeps_the_instant_that_it_was_prepared_with(client, dog):
    sql = "SELECT '2024-01-01'::timestamptz FROM items ORDER BY embedding <=> %s LIMIT 1"
    before = client.served(sql, dog, prepare=True)
    client.execute("SET TimeZone = 'Asia/Tokyo'")
    assert client.rows(sql, dog, prepare=True) == before
    sql = sql.replace("2024-01-01", "now")
    assert client.rows(sql, dog, prepare=True) == client.rows(sql, dog, prepare=True)


def test_a_pipeline(client, values):
    with accelerated(client.url, 2), client.only_hints(), client.connection.pipeline():
        cursors = [client.execute(TOP_10, [values[name]]) for name in "qr"]
    assert [cursor.fetchall() for cursor in cursors] == [client.plain(TOP_10, [values[name]]) for name in "qr"]


def test_a_script_with_a_transaction(client, dog):
    script = f"BEGIN; SET LOCAL ivfflat.probes = 10; {client.literal(TOP_10, dog)}; COMMIT"
    with accelerated(client.url), client.only_hints():
        results = client.execute(script)
    assert results.set_result(2).fetchall() == client.plain(TOP_10, dog)


def test_cursors_copy_and_writes(client, dog):
    search, expected = client.literal(TOP_10, dog), client.plain(TOP_10, dog)
    with client.connection.transaction(force_rollback=True), accelerated(client.url, 5), client.only_hints():
        client.execute(f"DECLARE near CURSOR FOR {search}")
        assert client.rows("FETCH ALL near") == expected
        with client.connection.cursor().copy(f"COPY ({search}) TO STDOUT") as copy:
            assert [(int(key),) for (key,) in copy.rows()] == expected
        client.execute(f"CREATE TEMP TABLE kept AS {search}")
        client.execute(f"INSERT INTO kept {search}")
        assert client.rows("TABLE kept") == 2 * expected
        assert sorted(client.rows(f"DELETE FROM items WHERE id IN ({search}) RETURNING id")) == sorted(expected)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM items ORDER BY embedding <=> '[1,2]' LIMIT 3",
        "SELECT id FROM items ORDER BY embedding <=> 'dog' LIMIT 3",
        "SELECT id, lacking FROM items ORDER BY embedding <=> {} LIMIT 3",
        "SELECT id FROM items WHERE lacking ORDER BY embedding <=> {} LIMIT 3",
        "SELECT id FROM items WHERE category = 'x' ORDER BY embedding <=> {} LIMIT 3",
        "SELECT id FROM items ORDER BY embedding <=> {} LIMIT -1",
        "SELECT id FROM items ORDER BY embedding <=> {} LIMIT $1",
        "SELECT id FROM items ORDER BY embedding <=> {} LIMIT $65537",
        "SELECT id FROM items ORDER BY embedding <=> {}::text LIMIT 3",
        "SELECT id / 0 FROM items ORDER BY embedding <=> {} LIMIT 3",
        "SELECT id FROM items ORDER BY embedding <=> LIMIT 3",
        "SELECT id FROM items WHERE ORDER BY embedding <=> {} LIMIT",
    ],
)
def test_an_error_is_postgres_own(shop, client, dog, sql):
    sql = sql.format(f"'{dog[0]}'")
    with Searcher(shop.database) as direct:
        ours, theirs = client.error(sql), direct.error(sql)
    assert (ours.message_primary, ours.statement_position) == (theirs.message_primary, theirs.statement_position)


def test_a_table_of_the_same_name_is_another(client, dog):
    client.same(TOP_10, dog)
    client.execute("CREATE TEMP TABLE items AS SELECT -id AS id, embedding FROM items WHERE id < 99")
    assert "not on an attached column" in client.verdict(TOP_10, dog)
    assert max(client.column(TOP_10, dog)) <= 0


def test_an_operator_of_the_same_name_is_another(client, dog):
    with client.connection.transaction(force_rollback=True):
        client.execute("CREATE OPERATOR public.<=> (leftarg = vector, rightarg = vector, function = inner_product)")
        assert "another distance of that name" in client.verdict(TOP_10, dog)


def test_jit_is_off_only_while_the_statement_is_planned(client, dog):
    with client.connection.transaction():
        client.execute("SET LOCAL jit = on")
        client.served(TOP_10, dog)
        assert client.value("SHOW jit") == "on"


def test_explain_shows_the_choice_and_no_key(without_kept_rows, dog):
    sql = "SELECT id FROM items WHERE category < 5 ORDER BY embedding <=> %s LIMIT 10"
    (plan,) = without_kept_rows.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", dog)
    assert "chosen: searching first" in plan["weproxy"][1]
    assert any("lost by the_cheapest_wins: Postgres alone" in line for line in plan["weproxy"])
    assert plan["Plan"]["Actual Rows"] == 10
    assert not re.search(r"\{\d+,\d+", str(plan))


def test_serializable_transactions_pass_through(client, dog):
    client.connection.isolation_level = psycopg.IsolationLevel.SERIALIZABLE
    with client.connection.transaction():
        assert "SERIALIZABLE" in client.verdict(TOP_10, dog)
        assert len(client.rows(TOP_10, dog)) == 10
        assert not client.rows("SELECT FROM pg_locks WHERE relation = 'weproxy.changes'::regclass")


def test_a_filter_that_only_unscored_rows_pass_ends_the_search_for_more_candidates(client, dog):
    sql = "SELECT id FROM items WHERE id::text LIKE '500_' ORDER BY embedding <=> %s, id LIMIT 20"
    before = statistics(client.url)["internal_errors"]
    for _ in range(3):
        assert client.rows(sql, dog) == client.plain(sql, dog) != []
    assert statistics(client.url)["internal_errors"] == before
