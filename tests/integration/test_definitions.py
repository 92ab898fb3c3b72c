"""A search inside a function or a view is accelerated, and its rows, columns, rights and errors stay the same."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import rig, steady
from tests.support.applications import rpc
from tests.support.helpers import RawClient, is_accelerated
from tests.support.items import Searcher, open_shop, text_of
from weproxy.operators.hint import SETTINGS
from weproxy.protocol import messages

pytestmark = pytest.mark.slow

TOP = "SELECT id, category FROM items ORDER BY embedding <=> q LIMIT k"
TABLE = "(q vector, k int) RETURNS TABLE (id bigint, category int)"
PLAIN = "(q vector, k int) RETURNS TABLE (n bigint, c int) LANGUAGE plpgsql AS $$"
CALL = "SELECT * FROM {f}(%(q)s::vector, 4)"
_numbers = itertools.count()

# The definition after the function's name, and a statement that calls it.
SERVED = {
    "SQL": (f"{TABLE} LANGUAGE sql AS $$ {TOP}; -- the end $$", CALL),
    "BEGIN ATOMIC": (f"{TABLE} STABLE BEGIN ATOMIC {TOP}; END", CALL),
    "PL/pgSQL": (f"{PLAIN} BEGIN RETURN QUERY {TOP}; RETURN; END $$", CALL),
    "numbered parameters": (
        "(vector, int) RETURNS SETOF bigint LANGUAGE sql AS 'SELECT id FROM items ORDER BY embedding <-> $1 LIMIT $2'",
        "SELECT hit, hit + 1 FROM public.{f}(%(q)s, 3) AS hit",
    ),
    "a column before a parameter": (
        """(q vector, category int) RETURNS SETOF items LANGUAGE sql
           AS 'SELECT * FROM items WHERE category > {f}.category ORDER BY embedding <=> q LIMIT 3'""",
        "SELECT {f}.id, meta FROM {f}(%(q)s, 7)",
    ),
    "names and defaults": (
        f"(q vector, skip int = 1, k int = 2) RETURNS TABLE (id bigint, c int) LANGUAGE sql AS '{TOP} OFFSET skip'",
        "SELECT * FROM {f}(k => 6, q := %(q)s) hit (a, b) WHERE b > 1 ORDER BY a",
    ),
    "casts and collations": (
        """(q vector, k smallint) RETURNS TABLE (id int, word varchar) LANGUAGE sql
           AS $$ SELECT id, meta->>'word' COLLATE "C" FROM items ORDER BY embedding <=> q LIMIT k $$""",
        "SELECT *, pg_collation_for(word) FROM {f}(%(q)s, '5')",
    ),
    "an empty search path": (
        f"""{TABLE} LANGUAGE sql SET search_path = '' SET enable_seqscan = off
            AS 'SELECT id, category FROM public.items ORDER BY embedding OPERATOR("Ext".<=>) q LIMIT k'""",
        CALL,
    ),
    "for each row": (
        f"{TABLE} LANGUAGE sql STRICT AS '{TOP}'",
        """SELECT i.id, hit.* FROM items i LEFT JOIN {f}(CASE WHEN i.id > 1 THEN i.embedding END, 2) hit ON true
           WHERE i.id < 5""",
    ),
    "a vector from a sub-select": (
        f"{TABLE} LANGUAGE sql AS '{TOP}'",
        "SELECT * FROM {f}((SELECT embedding FROM items WHERE id = 9), 3)",
    ),
    "nested": (
        f"""{TABLE} LANGUAGE sql AS '{TOP}';
            CREATE FUNCTION {{f}}_outer(q vector) RETURNS SETOF int
            LANGUAGE sql AS 'SELECT category FROM {{f}}(q, 5)'""",
        "SELECT array_agg(c) FROM {f}_outer(%(q)s) c",
    ),
    "in a view": (
        f"""{TABLE} LANGUAGE sql AS '{TOP}';
            CREATE VIEW {{f}}_view AS SELECT * FROM {{f}}((SELECT embedding FROM items WHERE id = 9), 5)""",
        "SELECT * FROM {f}_view",
    ),
    "a view that searches": (
        """() RETURNS vector STABLE RETURN (SELECT embedding FROM items WHERE id = 11);
           CREATE VIEW {f}_view (n) AS SELECT id FROM items ORDER BY embedding <=> {f}() LIMIT 6""",
        "SELECT n FROM {f}_view v JOIN categories c ON c.id = n %% 9 ORDER BY 1",
    ),
}
LEFT = {
    "SECURITY DEFINER": (f"{TABLE} LANGUAGE sql SECURITY DEFINER AS '{TOP}'", CALL),
    "more than return one query": (f"{PLAIN} BEGIN k := k + 1; RETURN QUERY {TOP}; END $$", CALL),
    "settings of its own": (f"{TABLE} LANGUAGE sql SET TimeZone = 'Asia/Tokyo' AS '{TOP}'", CALL),
    "another search_path": (f"""{TABLE} LANGUAGE sql SET search_path = "Ext", public AS '{TOP}'""", CALL),
    "search_path than": (f"{PLAIN} BEGIN RETURN QUERY {TOP}; END $$ SET search_path = public", CALL),
    "uses id as a variable": (f"{TABLE} LANGUAGE plpgsql AS $$ BEGIN RETURN QUERY {TOP}; END $$", CALL),
    "more columns": (f"{PLAIN} BEGIN RETURN QUERY {TOP.replace('id,', 'id, 1, ')}; END $$", CALL),
    "reports an error": (f"{PLAIN} BEGIN RETURN QUERY {TOP.replace('id,', 'id::int,')}; END $$", CALL),
    "several forms": (
        f"""{TABLE} LANGUAGE sql AS '{TOP}'; CREATE FUNCTION {{f}}(vector, text) RETURNS int RETURN 1""",
        CALL,
    ),
    "not called in a FROM": (f"{TABLE} LANGUAGE sql AS '{TOP}'", "SELECT {f}(%(q)s, 2)"),
    "WITH ORDINALITY": (f"{TABLE} LANGUAGE sql AS '{TOP}'", f"{CALL} WITH ORDINALITY"),
    "a whole row": (f"{TABLE} LANGUAGE sql AS '{TOP}'", "SELECT hit FROM {f}(%(q)s, 2) hit"),
    "whole row": (f"{TABLE} LANGUAGE sql AS '{TOP}'", "SELECT array_agg(hit.*) FROM {f}(%(q)s, 2) hit"),
    "row of its own type": (
        """() RETURNS int RETURN 1; CREATE VIEW {f}_view AS
           SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = 3) LIMIT 2""",
        "SELECT {f}_view FROM {f}_view",
    ),
    "would need them": (
        f"""{TABLE} LANGUAGE sql SET enable_seqscan = off
            AS '({TOP}) UNION ALL (SELECT id, 0 FROM items ORDER BY embedding <=> q DESC LIMIT 1)'""",
        CALL,
    ),
    "whatever random writes": (f"{TABLE} LANGUAGE sql AS '{TOP}'", f"{CALL} WHERE random() < 2"),
    "domain": (
        f"""() RETURNS int RETURN 1; CREATE DOMAIN {{f}}_count AS int CHECK (VALUE > 5);
            CREATE FUNCTION {{f}}{TABLE.replace("k int", "k int, n {f}_count")} LANGUAGE sql AS '{TOP}'""",
        "SELECT * FROM {f}(%(q)s, 2, 6)",
    ),
    "than it declares": (
        """() RETURNS int RETURN 1; CREATE TABLE {f}_more AS SELECT 1 AS n;
           CREATE FUNCTION {f}(q vector, k int) RETURNS TABLE (id bigint, n int) LANGUAGE sql
           AS 'SELECT id, m.* FROM items, {f}_more m ORDER BY embedding <=> q LIMIT k';
           ALTER TABLE {f}_more ADD x int""",
        CALL,
    ),
    "the statement's CTEs": (f"{TABLE} LANGUAGE sql AS '{TOP}'", f"WITH items AS (TABLE items LIMIT 9) {CALL}"),
    "for each of its rows": (
        """() RETURNS int RETURN 1; CREATE VIEW {f}_view AS SELECT a.id, b.id AS other FROM items a,
           LATERAL (SELECT id FROM items ORDER BY embedding <=> a.embedding LIMIT 2) b""",
        "SELECT * FROM {f}_view WHERE id = 3",
    ),
}


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    grants = "GRANT SELECT ON items TO reader"
    with open_shop(new_database(), real_vectors, 2000, tmp_path_factory.mktemp("cache"), grants) as running:
        yield running


@pytest.fixture
def client(shop):
    with Searcher(shop.url, prepare_threshold=None) as connection:  # the proxy may not yet know of a new function
        yield connection


@pytest.fixture
def query(real_vectors):
    return {"q": text_of(real_vectors[1][2500])}


def define(client, definition, call, query):
    """Returns the function's name and the call, once the proxy knows of them."""
    name = f"f{next(_numbers)}"
    client.execute(f"CREATE FUNCTION {name}{definition.replace('{f}', name)}")
    rig.wait_until(lambda: client.verdict(call.replace("{f}", name), query), 10)
    return name, call.replace("{f}", name)


def assert_answered_as_by_postgres(shop, client, sql, query):
    sent = messages.query(client.literal(sql, query).encode())
    with RawClient(shop.url) as proxied, RawClient(shop.database) as direct:
        assert [proxied.talk(sent) for _ in range(3)] == [direct.talk(sent)] * 3


@pytest.mark.parametrize("case", SERVED)
def test_what_is_served(shop, client, query, case):
    _, sql = define(client, *SERVED[case], query)
    assert ": accelerated" in client.verdict(sql, query), client.verdict(sql, query)
    assert client.same(sql, query)
    assert_answered_as_by_postgres(shop, client, sql, query)
    if "%(q)s" in sql:
        steady.await_cached(shop, lambda: client.served(sql, query))


@pytest.mark.parametrize("reason", LEFT)
def test_what_is_left_says_why(shop, client, query, reason):
    _, sql = define(client, *LEFT[reason], query)
    assert reason in client.verdict(sql, query)
    assert_answered_as_by_postgres(shop, client, sql, query)


@pytest.mark.parametrize("setting", ["plan.tier", "work_space.id", "enable_x.y", "search.tenant"])
def test_a_custom_setting_is_not_taken_for_one_of_the_planners(shop, client, query, setting):
    name, sql = define(client, f"{TABLE} LANGUAGE sql AS '{TOP}'", CALL, query)
    with psycopg.connect(shop.database, user="postgres") as admin:
        admin.execute(f"ALTER FUNCTION {name} SET {setting} = 0")
    assert "has settings of its own" in client.verdict(sql, query)


def test_a_function_fails_where_it_would_and_runs_once_for_its_arguments(shop, client, query):
    client.execute("CREATE TYPE hit AS (id bigint, word varchar(3), share int)")
    body = "SELECT id, left(meta->>'word' || '____', k), 1 / (k - 2) FROM items ORDER BY embedding <=> q LIMIT 2"
    name, _ = define(client, f"(q vector, k int) RETURNS SETOF hit LANGUAGE sql AS $$ {body} $$", CALL, query)
    sql = f"SELECT id FROM {name}(%(q)s, %(k)s::int)"
    assert client.same(sql, query | {"k": 3})
    assert [outcome(client, sql, query | {"k": k}) for k in (4, 2) * 2] == ["22001", "22012"] * 2
    sql = f"SELECT (SELECT word FROM {name}(%(q)s, 3) h WHERE h.id = i.id) FROM items i WHERE id < 300"
    plan = client.column(f"EXPLAIN (ANALYZE, COSTS off, TIMING off) {sql}", query)
    assert ["loops=1)" in line for line in plan if "Function Scan on shortlist" in line] == [True]


def test_postgrest_calls_take_each_field_as_postgres_does(shop, client, real_vectors):
    definition = """(q vector, k int DEFAULT 3, want jsonb DEFAULT '{}') RETURNS TABLE (id bigint) LANGUAGE sql
                    AS 'SELECT id FROM items WHERE meta @> want ORDER BY embedding <=> q LIMIT k'"""
    vector = real_vectors[1][2600].tolist()
    body = {"q": vector, "k": 4, "want": {"lang": "en"}}
    _, sql = define(client, definition, rpc("{f}", q="vector", k="int", want="jsonb"), {"body": json.dumps(body)})
    steady.await_cached(shop, lambda: client.served(sql, {"body": json.dumps(body)}), times=4)
    changes = [{"k": 9}, {"k": "2"}, {"k": None}, {"want": {"lang": "de"}}, {"want": None}, {"q": str(vector)}, {}]
    texts = [json.dumps(body | change) for change in changes] + [json.dumps(body)[:-1] + ', "k": 7}']
    for text in texts * 3:
        assert client.rows(sql, {"body": text}) == client.plain(sql, {"body": text})


def outcome(client, sql, query, **options):
    try:
        return client.rows(sql, query, **options)
    except psycopg.Error as error:
        return error.sqlstate


@pytest.mark.parametrize("prepare", [False, True])
@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("SQL", f"CREATE OR REPLACE FUNCTION {{f}}{TABLE} LANGUAGE sql AS '{TOP} OFFSET 2'"),
        ("SQL", "REVOKE EXECUTE ON FUNCTION {f} FROM PUBLIC"),
        ("SQL", "ALTER FUNCTION {f} SET search_path = ''"),
        ("SQL", "DROP FUNCTION {f}"),
        ("view", "CREATE OR REPLACE VIEW {f}_view AS SELECT id, embedding FROM items WHERE category = 2"),
        (
            "view",
            "CREATE OR REPLACE VIEW {f}_view AS SELECT id, (embedding * embedding)::vector(300) embedding FROM items",
        ),
        ("view", "REVOKE SELECT ON {f}_view FROM reader"),
        ("searching view", "CREATE OR REPLACE VIEW {f}_view AS SELECT id FROM items WHERE id < 3"),
        ("searching view", "REVOKE SELECT ON {f}_view FROM reader"),
    ],
)
def test_a_definition_changes_under_a_cached_plan(shop, client, query, case, change, prepare):
    view = "() RETURNS int RETURN 1; CREATE VIEW {{f}}_view AS {}; GRANT SELECT ON {{f}}_view TO reader"
    searching = f"SELECT id FROM items ORDER BY embedding <=> '{query['q']}' LIMIT 3"
    cases = SERVED | {
        "view": (
            view.format("SELECT id, embedding FROM items"),
            "SELECT id FROM {f}_view ORDER BY embedding <=> %(q)s LIMIT 3",
        ),
        "searching view": (view.format(searching), "SELECT id FROM {f}_view"),
    }
    name, sql = define(client, *cases[case], query)
    client.await_mirror(sql, query)
    with Searcher(make_conninfo(shop.url, user="reader")) as reader, Searcher(shop.database, user="reader") as direct:
        steady.await_cached(shop, lambda: reader.rows(sql, query, prepare=prepare), times=8)
        before = reader.served(sql, query, prepare=prepare)
        client.execute(change.replace("{f}", name))
        expected = outcome(direct, sql, query)
        assert [outcome(reader, sql, query, prepare=prepare) for _ in range(3)] == [expected] * 3 != [before] * 3


def test_an_old_snapshot_runs_the_new_definition(shop, client, query):
    name, sql = define(client, *SERVED["SQL"], query)
    with Searcher(shop.url) as old, old.connection.transaction():
        old.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        client.execute(f"CREATE OR REPLACE FUNCTION {name}{TABLE} LANGUAGE sql AS '{TOP} OFFSET 2'")
        assert old.rows(sql, query) == client.plain(sql, query)


def test_a_search_waits_for_a_view_that_is_dropped_and_made_again(shop, client, query):
    sql = client.literal("SELECT id FROM remade ORDER BY embedding <=> %(q)s LIMIT 3", query)
    client.execute("CREATE VIEW remade AS SELECT id, embedding FROM items")
    client.await_mirror(sql)
    with Searcher(shop.database) as migration, ThreadPoolExecutor() as pool:
        with migration.connection.transaction():
            migration.execute("DROP VIEW remade; CREATE VIEW remade AS SELECT -id AS id, embedding FROM items")
            search = pool.submit(client.rows, sql)
            rig.wait_until(lambda: migration.rows("SELECT FROM pg_locks WHERE NOT granted"))
        assert search.result() == migration.rows(sql)


def test_sqls_prepare_and_execute(client, query):
    client.execute("PREPARE near (vector, int) AS SELECT id FROM items ORDER BY embedding <=> $1 LIMIT $2")
    client.execute("PREPARE untyped AS SELECT id, $2 AS tag FROM items ORDER BY embedding <=> $1 LIMIT 2")
    for sql in ("EXECUTE near (%(q)s, 2 + 1)", "EXECUTE untyped (%(q)s, 'x')"):
        assert "accelerated: exact" in client.verdict(client.literal(sql, query))
        client.same(client.literal(sql, query))
    client.execute(
        "PREPARE dated AS SELECT '2020-01-01 12:00'::timestamptz FROM items ORDER BY embedding <=> $1 LIMIT 1"
    )
    before = client.same(client.literal("EXECUTE dated (%(q)s)", query))
    client.execute("SET TimeZone = 'Asia/Tokyo'")
    assert client.rows(client.literal("EXECUTE dated (%(q)s)", query)) == before
    client.execute("RESET TimeZone")
    assert client.error("EXECUTE near (1, 2)").sqlstate == "42804"
    client.execute("DO $$ BEGIN DEALLOCATE near; PREPARE near (vector, int) AS SELECT $2; END $$")
    assert client.rows(client.literal("EXECUTE near (%(q)s, 8)", query)) == [(8,)]


@pytest.fixture(scope="module")
def words(shop, load_small):
    load_small(shop.database)
    rig.wait_until(lambda: is_accelerated(shop.url))


@pytest.mark.parametrize(
    ("sql", "searches"),
    [
        ("SELECT id FROM items ORDER BY embedding <=> embed(%(word)s) LIMIT 3", ["items.embedding"]),
        (
            """SELECT id, word FROM (SELECT id FROM items ORDER BY embedding <=> %(q)s LIMIT 2) hit, knn(%(word)s, 2)
               ORDER BY 1, 2""",
            ["knn", "items.embedding"],
        ),
        (
            """SELECT id FROM items WHERE meta->>'word' IN (SELECT word FROM knn(%(word)s, 90))
               ORDER BY embedding <=> %(q)s LIMIT 3""",
            ["knn", "items.embedding"],
        ),
    ],
)
def test_a_search_beside_a_word_operation(words, client, query, sql, searches):
    values = query | {"word": "dog"}
    assert all(f"{search}: accelerated" in client.verdict(sql, values) for search in searches), client.verdict(
        sql, values
    )
    expected = client.plain(sql, values)
    for prepare in (False, False, True, True):
        assert client.served(sql, values, prepare=prepare) == client.served(client.literal(sql, values)) == expected


def test_no_search_takes_the_setting_that_holds_the_word_operations_hint(words, client, query):
    sql = "SELECT id, word FROM (SELECT id FROM items ORDER BY embedding <=> %(q)s LIMIT 1) hit, knn('dog', 1)"
    for _ in range(SETTINGS):
        client.served(sql, query)


@pytest.mark.parametrize(
    ("definition", "call"),
    [
        (
            "() RETURNS int RETURN 1; CREATE VIEW {f}_view AS SELECT word FROM weproxy.knn('dog', 4)",
            "SELECT * FROM {f}_view",
        ),
        (
            """() RETURNS int RETURN 1; CREATE VIEW {f}_view AS
               SELECT id, word FROM items, weproxy.knn(meta->>'word', 2) WHERE id BETWEEN 500 AND 520""",
            "SELECT * FROM {f}_view ORDER BY 1, 2",
        ),
        (
            "(w text) RETURNS SETOF text LANGUAGE sql AS 'SELECT word FROM weproxy.knn(w, 3)'",
            "SELECT * FROM {f}('cat')",
        ),
    ],
)
def test_word_operations_in_a_definition(words, client, definition, call):
    _, sql = define(client, definition, call, None)
    assert [client.agreed(sql), client.served(sql, prepare=True), client.served(sql, prepare=True)] == [
        client.plain(sql)
    ] * 3
