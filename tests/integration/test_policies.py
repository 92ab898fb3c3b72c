"""Under row-level security a role gets its own nearest rows from the proxy, and learns nothing of the hidden ones."""

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.helpers import HINTS, RawClient
from tests.support.items import Searcher, accelerated_count, open_shop, text_of
from weproxy.protocol import messages
from weproxy.protocol.messages import STATEMENT, SYNC, Bind, Parse

pytestmark = pytest.mark.slow

# The hidden rows' keys all begin with 777, and no visible one has that in it.
PREPARATION = """
    DELETE FROM items WHERE id::text ~ '777'; UPDATE items SET id = id + 7770000 WHERE category > 1;
    CREATE FUNCTION shown() RETURNS int STABLE LANGUAGE plpgsql AS
      $$ BEGIN RETURN coalesce(nullif(current_setting('test.category', true), '')::int, 1); END $$;
    CREATE FUNCTION is_shown(category int) RETURNS bool STABLE LANGUAGE plpgsql AS
      $$ BEGIN RETURN category <= shown(); END $$;
    ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON items USING (is_shown(category));
    CREATE VIEW everything AS TABLE items; CREATE SCHEMA own; GRANT ALL ON SCHEMA own TO reader;
    GRANT SELECT ON items, everything TO reader; ANALYZE items
"""
SEARCH = "SELECT id FROM items ORDER BY embedding <=> %s LIMIT 5"


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    with open_shop(new_database(), real_vectors, 3000, tmp_path_factory.mktemp("cache"), PREPARATION) as running:
        yield running


@pytest.fixture
def reader(shop):
    with Searcher(make_conninfo(shop.url, user="reader")) as connection:
        yield connection


@pytest.fixture
def owner(shop):
    with Searcher(shop.database) as connection:
        yield connection
        connection.execute("DROP SCHEMA own CASCADE; CREATE SCHEMA own; GRANT ALL ON SCHEMA own TO reader")


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][3500])]


def await_served(shop, run, times=1):
    goal = accelerated_count(shop.url) + times
    rig.wait_until(lambda: [run()] and accelerated_count(shop.url) >= goal)


@pytest.mark.parametrize(
    "sql",
    [
        SEARCH,
        "SELECT id, embedding <#> %s AS d FROM items WHERE id %% 2 = 0 ORDER BY d LIMIT 3",
        "SELECT id FROM items WHERE embedding <=> %s < 0.68 ORDER BY id",
    ],
)
def test_a_role_gets_its_own_nearest_rows(shop, reader, real_vectors, sql):
    with Searcher(shop.database, user="reader") as direct:
        for vector in real_vectors[1][3100:3110]:
            await_served(shop, lambda: reader.rows(sql, [text_of(vector)]))  # noqa: B023
            assert reader.rows(sql, [text_of(vector)]) == direct.rows(sql, [text_of(vector)])


def test_changes_count_at_once(shop, reader, owner, query):
    await_served(shop, lambda: reader.rows(SEARCH, query), times=2)
    first, second = (key for (key,) in reader.rows(SEARCH, query)[:2])
    changes = [
        "INSERT INTO items VALUES (-1, 0, '{}', %(q)s), (-777, 5, '{}', %(q)s)",
        f"UPDATE items SET category = 9, id = -7770 - id WHERE id = {first}",
        f"DELETE FROM items WHERE id IN (-1, {second})",
    ]
    with Searcher(shop.database, user="reader") as direct:
        for change in changes:
            owner.execute(change, {"q": query[0]})
            assert reader.served(SEARCH, query) == direct.rows(SEARCH, query)
        for session in (reader, direct):
            session.execute("SET test.category = 0")
        assert reader.rows(SEARCH, query) == direct.rows(SEARCH, query)


def test_slow_executions_keep_the_plan(shop, reader, owner, query):
    """Slowness is a reason to plan again only for a search that is left to Postgres."""
    reader.execute("""
        CREATE FUNCTION own.pause() RETURNS void STABLE LANGUAGE plpgsql AS
          $$ BEGIN PERFORM pg_sleep(current_setting('test.seconds')::float8); END $$;
        SET test.seconds = 0""")
    sql = SEARCH.replace("SELECT id", "SELECT (SELECT own.pause()), id")
    await_served(shop, lambda: reader.rows(sql, query), times=4)
    reader.execute("SET test.seconds = 0.1")
    assert [len(reader.served(sql, query)) for _ in range(4)] == [5] * 4


def test_a_view_shows_the_rows_that_its_owner_sees(shop, reader, query):
    sql = SEARCH.replace("items", "everything")
    with Searcher(shop.database, user="reader") as direct:
        assert [reader.rows(sql, query) for _ in range(4)] == [direct.rows(sql, query)] * 4
    assert "a view has its owner's" in reader.verdict(sql, query)


def test_settings_explain_and_the_schemas_functions_show_no_hidden_key(shop, reader, owner, query):
    await_served(shop, lambda: reader.rows(SEARCH, query), times=2)
    owner.execute("UPDATE items SET embedding = embedding + embedding WHERE id = 7770002")
    with reader.connection.transaction():
        reader.served(SEARCH, query)
        seen = [
            reader.value(HINTS),
            reader.rows(f"EXPLAIN (ANALYZE, VERBOSE, COSTS off, TIMING off) {SEARCH}", ["[1" + ",0" * 299 + "]"]),
        ]
    seen += reader.rows("TABLE weproxy.readable_changes")
    assert "777000" not in str([seen, reader.notices])
    guesses = reader.rows("""
        SELECT (weproxy.unseen_by_pass(jsonb_build_object(
                  'space', s.id, 'signature', weproxy.signature(s), 'most', 1000, 'tokens', ARRAY[token]),
                jsonb_build_object('token', token, 'secret', split_part(follower, ' ', 1)))).keys
        FROM weproxy.spaces s, weproxy.mirror_versions""")
    assert set(guesses) == {(None,)}


def test_a_pass_that_the_role_records_itself_opens_nothing(reader):
    token = reader.value("SELECT weproxy.record_version(id, encode(sha256('mine'), 'hex')) FROM weproxy.spaces")
    sql = """SELECT (weproxy.unseen_by_pass(
               jsonb_build_object('space', id, 'signature', weproxy.signature(s), 'most', 9, 'tokens', ARRAY[%(t)s]),
               jsonb_build_object('token', %(t)s, 'secret', 'mine'))).keys FROM weproxy.spaces s"""
    assert reader.value(sql, {"t": token}) is None


def test_the_clients_own_operators_meet_only_visible_rows(shop, reader, owner, query):
    reader.execute("""
        CREATE FUNCTION own.minus(a int, b float8) RETURNS float8 STABLE LANGUAGE plpgsql AS
          $$ BEGIN RAISE NOTICE 'seen %', b; RETURN a::float8 OPERATOR(pg_catalog.-) b; END $$;
        CREATE OPERATOR own.- (leftarg = int, rightarg = float8, function = own.minus);
        SET search_path = own, pg_catalog, public, "Ext" """)
    sql = "SELECT id FROM items ORDER BY 1 - (embedding <=> %s) DESC NULLS LAST LIMIT 5"
    await_served(shop, lambda: reader.rows(sql, query), times=3)
    visible = reader.column("SELECT embedding <=> %s FROM items", query)
    reader.notices.clear()
    reader.served(sql, query)
    seen = {float(notice.split()[1]) for notice in reader.notices if notice.startswith("seen")}
    assert 5 < len(seen) < 200
    assert all(min(abs(one - distance) for distance in visible) < 1e-4 for one in seen)


def test_a_function_cannot_read_the_hint_from_its_context(shop, reader, owner, query):
    reader.execute("""
        CREATE FUNCTION own.context() RETURNS text STABLE LANGUAGE plpgsql AS
          $$ DECLARE found text; BEGIN GET DIAGNOSTICS found = PG_CONTEXT; RETURN found; END $$""")
    sql = SEARCH.replace("SELECT id", "SELECT own.context()")
    await_served(shop, lambda: reader.rows(sql, query), times=2)
    reader.execute("SET log_parameter_max_length_on_error = -1")
    contexts = {context for _ in range(4) for (context,) in reader.rows(sql, query)}
    assert all("$1 = " in context for context in contexts)
    assert not [context for context in contexts if "$2 = '\\x" in context]


@pytest.mark.parametrize("how", ["by the protocol", "by the protocol before a cancel", "by a function"])
def test_a_statement_under_the_stand_ins_name_gets_no_hint(shop, owner, query, how):
    sql = SEARCH.replace("%s", "$1").replace("5", str(len(how))).encode()
    search = Parse(b"", sql, ()), Bind(b"", b"", (), [query[0].encode()], ()), messages.execute(b""), SYNC
    listing = messages.query(b"SELECT name FROM pg_prepared_statements WHERE statement LIKE '%weproxy.narrowed%'")
    owner.execute("""
        CREATE FUNCTION own.to_regclass(name text) RETURNS regclass STABLE LANGUAGE plpgsql AS $$ BEGIN
          IF current_setting('test.cancel', true) = 'on' THEN RAISE query_canceled; END IF;
          RETURN pg_catalog.to_regclass(name); END $$""")
    with RawClient(shop.url, user="reader") as raw:
        if "cancel" in how:  # the proxy's check of the statement's names then calls that function
            raw.talk(messages.query(b'SET search_path = own, pg_catalog, public, "Ext"'))
        await_served(shop, lambda: raw.talk(*search), times=2)
        with RawClient(shop.database, user="reader") as direct:
            assert raw.talk(*search) == (rows := direct.talk(*search))
        ((_, (name,)),) = [reply for reply in raw.talk(listing) if reply[0] == "D"]
        if "protocol" in how:
            raw.talk(messages.close(STATEMENT, name), Parse(name, b"SELECT $2", (25, 17)), SYNC)
        else:
            body = f"EXECUTE 'DEALL' || 'OCATE {name.decode()}';"  # in pieces, so that the proxy does not notice
            body += f"EXECUTE 'PREP' || 'ARE {name.decode()} (text, bytea) AS SELECT $2'"
            raw.talk(
                messages.query(
                    f"CREATE FUNCTION own.swap() RETURNS void LANGUAGE plpgsql AS $$ BEGIN {body}; END $$".encode()
                )
            )
            await_served(shop, lambda: raw.talk(*search))
            assert "E" not in [reply[0] for reply in raw.talk(messages.query(b"SELECT own.swap()"))]
        if "cancel" in how:
            raw.talk(messages.query(b"SET test.cancel = on"))
            assert "E" in [reply[0] for reply in raw.talk(*search)]
            raw.talk(messages.query(b"RESET test.cancel"))
        assert [raw.talk(*search) for _ in range(3)] == [rows] * 3


def test_the_servers_log_shows_no_hint_when_the_transaction_ends(shop, query):
    with Searcher(make_conninfo(shop.url, user="postgres")) as client:
        client.execute("LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0; SET client_min_messages = log")
        client.execute("SET ROLE reader")
        await_served(shop, lambda: client.rows(SEARCH, query), times=3)
        client.notices.clear()
        with client.connection.transaction():
            client.served(SEARCH, query)
            client.rows("SELECT 'my own'")
        assert [notice for notice in client.notices if "my own" in notice]
        assert not [notice for notice in client.notices if "weproxy.narrowed" in notice]


def test_a_parameter_of_a_domain_gets_no_hint(shop, reader, owner, query):
    """Its check could turn on the showing of parameters after the proxy has seen that off."""
    reader.execute("CREATE DOMAIN own.label AS text")
    sql = SEARCH.replace("SELECT id", "SELECT %s::own.label, id")
    before = accelerated_count(shop.url)
    assert {len(reader.rows(sql, ["x", *query])) for _ in range(4)} == {5}
    assert accelerated_count(shop.url) == before
