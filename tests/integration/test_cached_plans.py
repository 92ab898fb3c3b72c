"""Whatever changes under a cached plan, the client gets what Postgres alone would give, and the statistics say how."""

import itertools
from contextlib import nullcontext
from functools import partial

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support import injections, rig, steady
from tests.support.helpers import Client, RawClient
from tests.support.items import Searcher, attach, await_poll, statistics, text_of
from weproxy.protocol import messages
from weproxy.protocol.messages import FLUSH, STATEMENT, SYNC, Bind, Parse

pytestmark = pytest.mark.slow  # each test attaches a table of its own

SEARCH = "SELECT id FROM items WHERE category >= abs(-1) ORDER BY embedding <=> %s::vector, id LIMIT 5"
ADD = "INSERT INTO items (id, category, embedding) VALUES (-1, 3, %s)"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def proxy(small, real_vectors, start_proxy):
    with Client(steady.fill(small, real_vectors)) as owner:
        owner.execute("CREATE TABLE original AS SELECT * FROM items WHERE id < 1000")
    return start_proxy(small, always_accelerate=True)


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][-1])]


@pytest.fixture
def admin(cluster, proxy, query):
    """It bypasses the proxy, and acts as the owner unless told otherwise. Each test gets the table anew."""
    with Searcher(cluster.url(conninfo_to_dict(proxy.database)["dbname"])) as connection:
        connection.execute("""
            DROP SCHEMA IF EXISTS early CASCADE; DROP TABLE IF EXISTS items, moved CASCADE;
            GRANT EXECUTE ON FUNCTION weproxy.hint, weproxy.shortlist, weproxy.probe TO PUBLIC;
            GRANT USAGE ON SCHEMA weproxy TO PUBLIC;
            ALTER ROLE reader NOBYPASSRLS; GRANT outsider TO reader WITH ADMIN OPTION; SET ROLE owner;
            CREATE SCHEMA early; CREATE TABLE items AS TABLE original; ALTER TABLE items ADD PRIMARY KEY (id);
            ANALYZE items; GRANT SELECT ON items TO reader; GRANT USAGE ON SCHEMA early TO reader;
            SET search_path = early, public, "Ext"
        """)
        attach(proxy.database, "public.items.embedding")
        yield connection
        connection.execute("RESET ROLE; REVOKE outsider FROM reader; ALTER ROLE reader NOBYPASSRLS")


def as_reader(url):
    return make_conninfo(url, user="reader", options='-c search_path=early,public,"Ext" -c client_min_messages=debug1')


@pytest.fixture
def client(proxy, admin, query):
    with Searcher(as_reader(proxy.url), options=conninfo_to_dict(as_reader(proxy.url))["options"]) as connection:
        connection.await_mirror(SEARCH, query)
        await_poll(proxy.url)
        yield connection


@pytest.fixture
def direct(proxy, admin):
    with Client(as_reader(proxy.database), options=conninfo_to_dict(as_reader(proxy.url))["options"]) as connection:
        yield connection


def warm(client, sql, parameters, **options):
    """Until the stand-in runs from a generic plan."""
    generic = "SELECT sum(generic_plans) FROM pg_prepared_statements WHERE statement LIKE '%weproxy.guard%'"

    def count():
        return client.rows(generic, prepare=False)[0][0] or 0

    before = count()
    rig.wait_until(lambda: client.fast(sql, parameters, **options) and count() > before + 1)
    return client.rows(sql, parameters, **options)


def outcome(client, sql, parameters, **options):
    try:
        return client.rows(sql, parameters, **options)
    except psycopg.Error as error:
        return error.sqlstate, error.diag.message_primary


CHANGES = {
    "a trigger is disabled": "ALTER TABLE items DISABLE TRIGGER USER; {add}",
    "a trigger was off for a moment": """
        DO $$ DECLARE name text := weproxy.logger('items.embedding') || '_row'; BEGIN
          EXECUTE 'ALTER TABLE items DISABLE TRIGGER ' || name; {add};
          EXECUTE 'ALTER TABLE items ENABLE ALWAYS TRIGGER ' || name;
        END $$""",
    "the log is truncated": "{add}; TRUNCATE weproxy.changes",
    "the log is trimmed": "{add}; COMMIT; SELECT weproxy.trim_changes(id, 0) FROM weproxy.spaces",
    "a child appears": "CREATE TABLE early.child () INHERITS (items); {add_to_child}",
    "a table shadows it": """
        CREATE TABLE early.items AS SELECT * FROM items WHERE id > 500; GRANT SELECT ON items TO reader""",
    "a function shadows one of its own": "CREATE FUNCTION early.abs(int) RETURNS int IMMUTABLE RETURN 7",
    "an operator shadows its distance": """
        CREATE OPERATOR early.<=> (leftarg = vector, rightarg = vector, function = inner_product)""",
    "a right on our function is revoked": "REVOKE EXECUTE ON FUNCTION weproxy.hint FROM PUBLIC",
    "the right to our schema is revoked": "REVOKE USAGE ON SCHEMA weproxy FROM PUBLIC",
    "the right to the table is revoked": "REVOKE SELECT ON items FROM reader",
}
LOCKING_CHANGES = {  # these wait for a transaction that has read the table
    "it is truncated": "TRUNCATE items; INSERT INTO items SELECT * FROM original WHERE id > 500",
    "it is rewritten": """
        ALTER TABLE items ALTER embedding TYPE vector(300) USING CASE id WHEN 3 THEN {q} ELSE embedding END""",
    "its key is renamed": "ALTER TABLE items RENAME id TO old_id; ALTER TABLE items ADD id int DEFAULT 1",
    "it is swapped": """
        ALTER TABLE items RENAME TO moved; CREATE TABLE public.items AS SELECT * FROM moved WHERE id > 500;
        GRANT SELECT ON items TO reader""",
    "it gets a policy": "ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON items USING (id > 900)",
    "it is dropped": "DROP TABLE items",
}


def change(admin, sql, query):
    add = admin.literal(ADD, query)
    admin.execute(sql.format(add=add, add_to_child=add.replace("items", "child"), q=f"'{query[0]}'"))


@pytest.mark.parametrize("name", [*CHANGES, *LOCKING_CHANGES])
def test_a_change_between_two_executions(client, direct, admin, query, name):
    for session in (client, direct):
        session.execute('SET search_path = early, pg_catalog, public, "Ext"')
    before = warm(client, SEARCH, query, prepare=False)
    change(admin, (CHANGES | LOCKING_CHANGES)[name], query)
    expected = outcome(direct, SEARCH, query, prepare=False)
    assert [outcome(client, SEARCH, query, prepare=False) for _ in range(3)] == [expected] * 3
    assert expected != before or "our" in name


@pytest.mark.parametrize("name", [name for name in CHANGES if "log is truncated" not in name])
def test_a_change_while_the_clients_transaction_holds_its_locks(client, direct, admin, query, name):
    """Postgres looks for changes to its catalog only when it takes a new lock, so the plan may stay."""
    for session in (client, direct):
        session.execute('SET search_path = early, pg_catalog, public, "Ext"')
        session.execute("BEGIN; CREATE TEMP TABLE kept AS SELECT 1")
    warm(client, SEARCH, query, prepare=False)
    direct.rows(SEARCH, query, prepare=False)
    change(admin, CHANGES[name], query)
    if "trigger" not in name and "log" not in name:
        for session in (client, direct):
            session.execute("SELECT FROM pg_am, pg_cast LIMIT 0")
    expected = outcome(direct, SEARCH, query, prepare=False)
    assert outcome(client, SEARCH, query, prepare=False) == expected
    assert outcome(client, "TABLE kept", None) == outcome(direct, "TABLE kept", None)


LIKE_A_ROW = steady.LIKE_A_ROW.format(7)
BEFORE_A_FETCH = CHANGES | {
    "the right to our probe is revoked": "REVOKE EXECUTE ON FUNCTION weproxy.probe FROM PUBLIC",
    "it is dropped": LOCKING_CHANGES["it is dropped"],
}


@pytest.mark.parametrize("is_binary", [False, True], ids=["simple", "extended"])
@pytest.mark.parametrize("name", [name for name in BEFORE_A_FETCH if "right" in name or "dropped" in name])
def test_a_change_before_a_cached_plan_fetches_its_vector(client, direct, admin, query, name, is_binary):
    warm(client, LIKE_A_ROW, None, prepare=False, binary=is_binary)
    change(admin, BEFORE_A_FETCH[name], query)
    expected = outcome(direct, LIKE_A_ROW, None)
    assert [outcome(client, LIKE_A_ROW, None, prepare=False, binary=is_binary) for _ in range(3)] == [expected] * 3


def test_a_role_that_may_not_fetch_the_vector_keeps_its_transaction(client, admin):
    admin.execute("GRANT SELECT ON items TO outsider; GRANT USAGE ON SCHEMA weproxy TO reader")
    admin.execute("REVOKE USAGE ON SCHEMA weproxy FROM PUBLIC")
    try:
        expected = warm(client, LIKE_A_ROW, None, prepare=False)
        client.execute("BEGIN; CREATE TEMP TABLE kept AS SELECT 1; GRANT SELECT ON kept TO outsider; SET ROLE outsider")
        assert client.rows(LIKE_A_ROW, prepare=False) == expected
        assert client.rows("TABLE kept") == [(1,)]
    finally:
        admin.execute("REVOKE USAGE ON SCHEMA weproxy FROM reader")


@pytest.mark.parametrize("is_in_block", [False, True])
def test_a_timeout_while_the_vector_is_fetched(client, admin, is_in_block):
    expected = warm(client, LIKE_A_ROW, None, prepare=False)
    client.execute("SET statement_timeout = '300ms'")
    with admin.connection.transaction():
        admin.execute("LOCK items")
        block = client.connection.transaction() if is_in_block else nullcontext()
        with pytest.raises(psycopg.errors.QueryCanceled, match="statement timeout"), block:
            client.rows(LIKE_A_ROW, prepare=False)
    client.execute("RESET statement_timeout")
    assert client.rows(LIKE_A_ROW, prepare=False) == expected


def test_a_cancel_of_the_fetch_keeps_its_message_in_the_clients_encoding(client, admin):
    admin.execute("""CREATE FUNCTION early.key(n int) RETURNS int STABLE LANGUAGE plpgsql
                     AS $$ BEGIN IF n = 0 THEN RAISE query_canceled USING MESSAGE = 'überschritten'; END IF;
                     RETURN n; END $$""")
    sql = "SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = early.key(%s)) LIMIT 5"
    client.execute("SET client_encoding = LATIN1")
    warm(client, sql, [7])
    assert (error := client.error(sql, [0])).message_primary == "überschritten"
    assert error.sqlstate == "57014"


def test_a_cancel_before_the_fetch_has_its_savepoint(proxy, admin, query, start_own_proxy):
    own = start_own_proxy(proxy.database, always_accelerate=True, inject=[injections.cancel_savepoint_of_fetch])
    with Searcher(own.url) as client:
        steady.await_cached(own, lambda: client.rows(LIKE_A_ROW, prepare=False), times=2)
        expected = client.rows(LIKE_A_ROW, prepare=False)
        client.execute("BEGIN")
        assert client.error(LIKE_A_ROW, prepare=False).sqlstate == "57014"
        client.execute("ROLLBACK")
        assert client.rows(LIKE_A_ROW, prepare=False) == expected


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM items ORDER BY embedding <=> early.costly(%s) LIMIT 50",
        "SELECT id FROM items, (SELECT early.costly(%s) AS v) q ORDER BY embedding <=> q.v LIMIT 50",
    ],
)
def test_a_vector_that_an_expression_gives_is_not_computed_for_each_row(client, admin, query, sql):
    admin.execute("""CREATE FUNCTION early.costly(t text) RETURNS vector IMMUTABLE LANGUAGE plpgsql
                     AS $$ BEGIN RAISE WARNING 'computed'; RETURN t; END $$""")
    for _ in range(12):
        client.fast(sql, query, prepare=False)
    notices = []
    client.connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
    client.fast(sql, query, prepare=False)
    assert 0 < notices.count("computed") < 50


def test_its_own_write_in_a_snapshot_that_was_checked_before(client, admin, query):
    admin.execute("GRANT INSERT ON items TO reader")
    client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    warm(client, SEARCH, query)
    assert client.value("SHOW weproxy.checked")
    client.execute(ADD, query)
    assert client.fast(SEARCH, query)[0] == (-1,)


def test_a_prepared_statement_keeps_the_table_that_it_was_prepared_for(client, direct, admin, query):
    before = warm(client, SEARCH, query, prepare=True)
    direct.rows(SEARCH, query, prepare=True)
    change(admin, CHANGES["a table shadows it"], query)
    assert client.fast(SEARCH, query, prepare=True) == direct.rows(SEARCH, query, prepare=True) == before
    assert client.rows(SEARCH + " ", query, prepare=False) != before


@pytest.mark.parametrize("prepare", [False, True])
def test_set_role(client, direct, admin, query, prepare):
    """Unlike a prepared statement, a new text needs the right to its schema."""
    admin.execute("GRANT SELECT ON items TO outsider; CREATE FUNCTION early.one() RETURNS int IMMUTABLE RETURN 1")
    sql = SEARCH.replace("abs(-1)", "early.one()")
    warm(client, sql, query, prepare=prepare)
    direct.rows(sql, query, prepare=prepare)
    for session in (client, direct):
        session.execute("SET ROLE outsider")
    assert outcome(client, sql, query, prepare=prepare) == outcome(direct, sql, query, prepare=prepare)
    assert outcome(client, sql, query, prepare=False)[0] == "42501"


def test_a_role_that_stops_bypassing_a_policy(client, admin, query):
    change(admin, LOCKING_CHANGES["it gets a policy"], query)
    admin.execute("RESET ROLE; ALTER ROLE reader BYPASSRLS")
    client.await_mirror(SEARCH, query)
    warm(client, SEARCH, query, prepare=False)
    admin.execute("ALTER ROLE reader NOBYPASSRLS")
    rows = client.rows(SEARCH, query, prepare=False)
    assert len(rows) == 5
    assert min(rows) > (900,)


VANISHINGS = ["DEALLOCATE ALL", "DISCARD ALL", "SELECT early.forget()"]


@pytest.mark.parametrize(("sql", "is_in_block"), [*((sql, False) for sql in VANISHINGS), (VANISHINGS[-1], True)])
def test_the_stand_in_vanishes(client, admin, query, sql, is_in_block):
    admin.execute("CREATE FUNCTION early.forget() RETURNS void LANGUAGE plpgsql AS $$ BEGIN DEALLOCATE ALL; END $$")
    before = warm(client, SEARCH, query, prepare=False)
    client.execute("BEGIN" if is_in_block else "SELECT")
    client.execute(sql, prepare=False)
    assert client.served(SEARCH, query, prepare=False) == warm(client, SEARCH, query, prepare=False) == before


def test_a_guard_that_was_false_for_a_passing_reason_is_replaced(client, admin, query, proxy):
    """A snapshot from before a GRANT cannot vouch for the table, and Postgres would keep the plan that it made then."""
    before = warm(client, SEARCH, query)
    prepared_at = "SELECT max(prepare_time) FROM pg_prepared_statements WHERE statement LIKE '%weproxy.guard%'"
    admin.execute("UPDATE weproxy.spaces SET identity = identity")
    with admin.connection.transaction(force_rollback=True):
        admin.execute("ALTER TABLE items DISABLE TRIGGER USER")  # its mark on the trigger's row stays for good
    client.await_mirror(SEARCH, query)
    first = client.value(prepared_at)
    assert warm(client, SEARCH, query) == before
    assert client.value(prepared_at) > first


SHOWINGS = [
    "SET log_parameter_max_length_on_error = -1",
    "SET debug_print_plan = on; SET client_min_messages = log; SET plan_cache_mode = force_custom_plan",
]


@pytest.mark.parametrize("setting", SHOWINGS)
def test_no_setting_shows_the_client_a_hint(client, admin, query, setting):
    admin.execute("""CREATE FUNCTION early.noisy(id bigint) RETURNS bigint STABLE LANGUAGE plpgsql AS $$
                     BEGIN RAISE NOTICE 'seen';
                     PERFORM pg_sleep(current_setting('test.pause')::float8); RETURN id; END $$""")
    sql, told = SEARCH.replace("SELECT id", "SELECT noisy(id)"), []
    client.execute("SET test.pause = 0")
    warm(client, sql, query)
    client.connection.add_notice_handler(lambda notice: told.append(f"{notice.message_detail} {notice.context}"))
    client.execute(setting)
    client.served(sql, query)
    client.execute("SET test.pause = 9; SET statement_timeout = '200ms'")
    error = client.error(sql, query)
    told.append(str(error.context))
    assert error.sqlstate == "57014"
    assert ("$1 = " in told[-1]) is ("parameter" in setting)
    assert not [text for text in told if "$2 = " in text or ":consttype 17 " in text]


def test_a_client_that_calls_the_schemas_functions_itself_learns_no_key(proxy, client, admin, query):
    warm(client, SEARCH, query)
    mirror = admin.value("""
        SELECT jsonb_build_object('space', id, 'signature', weproxy.signature(s), 'most', 1000, 'tokens', ARRAY(
          SELECT token FROM weproxy.mirror_versions WHERE space = id ORDER BY xid))::text
        FROM weproxy.spaces s WHERE is_attached""")
    admin.execute(ADD.replace("-1", "-4242"), query)
    ask = """SELECT weproxy.hint(
               jsonb_build_object('on_miss', '{}'::jsonb, 'rules', version, 'mirrors', ARRAY[%s::jsonb]),
               ('items', '{}', '{}', weproxy.log_files()))::text FROM weproxy.rules_seen"""
    assert "-4242" in client.value(ask, [mirror])
    change(admin, LOCKING_CHANGES["it gets a policy"], query)
    assert "-4242" not in client.value(ask, [mirror])
    admin.execute("ALTER TABLE items DISABLE ROW LEVEL SECURITY; REVOKE SELECT ON items FROM reader")
    assert "-4242" not in client.value(ask, [mirror])


def extended(sql, *values, name=b""):
    return bytes(Parse(name, sql.encode(), ())) + bytes(Bind(b"", name, (), values, ())) + messages.execute(b"")


@pytest.fixture
def search(query):
    """Its text is the test's own, as a stand-in that has failed in earlier tests would get fewer tries."""
    return extended(SEARCH.replace("%s", "$1").replace("items", f"items AS items_{next(_numbers)}"), query[0].encode())


WRITE = extended("INSERT INTO kept VALUES (1)")
FAILURE = extended("SELECT 1 / 0")
CONVERSATIONS = {  # with the tags that end the replies
    "writes follow it": (lambda search: search + WRITE + search + WRITE + SYNC, "Z"),
    "a write comes first": (lambda search: WRITE + search + SYNC, "Z"),
    "writes surround it": (lambda search: WRITE + search + WRITE + SYNC, "Z"),
    "a write comes first, and the batch fails": (lambda search: WRITE + search + FAILURE + SYNC, "Z"),
    "a write fails at its commit": (lambda search: extended("INSERT INTO kept VALUES (0), (0)") + search + SYNC, "Z"),
    "an error comes first": (lambda search: FAILURE + search + SYNC + search + SYNC, "ZZ"),
    "batches follow it": (lambda search: search + SYNC + WRITE + SYNC + search + SYNC, "ZZZ"),
    "it is in a block": (lambda search: extended("BEGIN") + WRITE + search + WRITE + extended("COMMIT") + SYNC, "Z"),
    "its block has failed": (
        lambda search: messages.query(b"BEGIN") + extended("SELECT x") + SYNC + search + SYNC,
        "ZZZ",
    ),
    "its BEGIN is skipped": (lambda search: FAILURE + extended("BEGIN") + SYNC + WRITE + search + SYNC, "ZZ"),
    "its COMMIT is skipped": (
        lambda search: extended("BEGIN") + FAILURE + extended("COMMIT") + SYNC + WRITE + search + SYNC,
        "ZZ",
    ),
    "its BEGIN is a Query": (lambda search: messages.query(b"BEGIN") + WRITE + search + SYNC, "ZZ"),
    "a Query follows a write": (lambda search: WRITE + messages.query(b"TABLE kept") + search + SYNC, "ZZ"),
    "its Sync comes later": (lambda search: search + FLUSH, "C"),
    "a COPY follows it": (
        lambda search: (
            search + extended("COPY kept FROM STDIN") + messages.message(b"d", b"5\n") + messages.message(b"c") + SYNC
        ),
        "Z",
    ),
    "its unnamed statement is used again": (
        lambda search: search + SYNC + messages.describe(STATEMENT, b"") + search[search.index(b"B\0\0") :] + SYNC,
        "ZZ",
    ),
}
# In these, the state of the transaction allows no cached plan.
CHECKED = "its block has failed", "its BEGIN is skipped", "its COMMIT is skipped", "a Query follows a write"


@pytest.mark.parametrize("fails", [False, True], ids=["holds", "fails"])
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_a_stand_in_among_other_messages(proxy, client, admin, search, name, fails):
    (make, until), replies = CONVERSATIONS[name], []
    with RawClient(proxy.url, user="reader") as proxied, RawClient(proxy.database, user="reader") as direct:
        for raw in (proxied, direct):
            raw.talk(
                messages.query(b"CREATE TEMP TABLE kept (n int, EXCLUDE (n WITH =) WHERE (n = 0) INITIALLY DEFERRED)")
            )
        steady.await_cached(proxy, lambda: proxied.talk(search, SYNC), times=2)
        before = statistics(proxy.url)
        admin.execute("REVOKE EXECUTE ON FUNCTION weproxy.shortlist FROM PUBLIC" if fails else "SELECT")
        for raw in (proxied, direct):
            raw.send(make(search))
            replies.append([raw.read(until), raw.talk(SYNC), raw.talk(messages.query(b"ROLLBACK; TABLE kept"))])
    assert replies[0] == replies[1]
    after = statistics(proxy.url)
    retried, cached = (after[counter] - before[counter] for counter in ("retried_statements", "cached_statements"))
    assert bool(retried or cached) == (name not in CHECKED)
    assert retried == (name not in CHECKED and (fails or name == "an error comes first"))


def test_a_write_behind_a_failing_stand_in_is_not_lost_when_the_client_hangs_up(proxy, client, admin, search):
    admin.execute("CREATE TABLE early.kept (n int); GRANT INSERT ON kept TO reader")
    with RawClient(proxy.url, user="reader") as raw:
        steady.await_cached(proxy, lambda: raw.talk(search, SYNC))
        admin.execute("REVOKE EXECUTE ON FUNCTION weproxy.shortlist FROM PUBLIC")
        raw.send(search, extended("INSERT INTO early.kept VALUES (1)"), SYNC)
    assert rig.wait_until(lambda: admin.rows("TABLE kept")) == [(1,)]


def test_a_write_before_a_retry_that_waits_is_not_lost_when_the_client_hangs_up(proxy, client, admin):
    admin.execute("CREATE TABLE early.kept (n int); GRANT INSERT ON kept TO reader")
    search = extended("SELECT word FROM knn($1, 2)", b"dog")
    with RawClient(proxy.url, user="reader") as raw:
        raw.talk(
            messages.query(b"CREATE FUNCTION pg_temp.f() RETURNS void LANGUAGE plpgsql AS 'BEGIN DEALLOCATE ALL; END'")
        )
        steady.await_cached(proxy, lambda: raw.talk(search, SYNC))
        raw.talk(messages.query(b"SELECT pg_temp.f()"))
        admin.execute("BEGIN; LOCK weproxy.space_small")
        raw.send(extended("INSERT INTO early.kept VALUES (1)"), search, SYNC)
    rig.wait_until(lambda: admin.rows("SELECT FROM pg_locks WHERE NOT granted"))
    admin.execute("SELECT pg_sleep(0.5); COMMIT")
    assert rig.wait_until(lambda: admin.rows("TABLE kept")) == [(1,)]


def test_a_portal_outlives_the_failure_of_a_later_stand_in(proxy, client, query):
    sql, replies = SEARCH.replace("%s", "$1"), []
    first, second = (extended(text, query[0].encode()) for text in (sql, f"{sql} OFFSET 1"))
    named = bytes(Parse(b"", sql.encode(), ())) + bytes(Bind(b"p", b"", (), [query[0].encode()], ()))

    def prepared_by_proxy(raw):
        raw.talk(first, second, SYNC)
        listing = messages.query(b"SELECT name FROM pg_prepared_statements WHERE statement LIKE '%5 OFFSET 1'")
        return [reply[1][0] for reply in raw.talk(listing) if reply[0] == "D"]

    for url in (proxy.url, proxy.database):
        with RawClient(url, user="reader") as raw:
            stand_ins = rig.wait_until(partial(prepared_by_proxy, raw)) if url == proxy.url else []
            raw.talk(*(messages.close(STATEMENT, name) for name in stand_ins), SYNC)
            replies.append(raw.talk(named, messages.execute(b"p"), second, messages.execute(b"p"), SYNC))
    assert replies[0] == replies[1]


def test_a_portal_that_may_be_executed_again_has_no_hint_among_its_parameters(proxy, client, search):
    with RawClient(proxy.url, user="reader") as raw:
        limited = search[:-4] + (1).to_bytes(4)
        steady.await_cached(proxy, lambda: raw.talk(limited, SYNC))
        raw.talk(messages.query(b"BEGIN"))
        steady.await_cached(proxy, lambda: raw.talk(search, SYNC))
        before = statistics(proxy.url)["cached_statements"]
        assert "s" in [reply[0] for reply in raw.talk(limited, SYNC)]
        assert statistics(proxy.url)["cached_statements"] == before


@pytest.mark.parametrize(
    "injected",
    [[], [partial(injections.confirm_plans_every, 1), injections.ignore_changes_of_roles]],
    ids=["a poll", "their age"],
)
def test_what_ends_the_hints_for_a_statement_under_the_stand_ins_name(small, start_own_proxy, admin, search, injected):
    proxy = start_own_proxy(small, always_accelerate=True, inject=injected)
    admin.execute("REVOKE SELECT ON items FROM reader; GRANT SELECT ON items TO outsider")
    with RawClient(proxy.url, user="reader") as raw:
        steady.await_cached(proxy, lambda: raw.talk(search, SYNC))
        listing = messages.query(b"SELECT name FROM pg_prepared_statements WHERE statement LIKE '%weproxy.guard%'")
        for name in [reply[1][0] for reply in raw.talk(listing) if reply[0] == "D"]:
            raw.talk(messages.close(STATEMENT, name), Parse(name, b"SELECT $2", (25, 17)), SYNC)
        admin.execute("RESET ROLE; REVOKE outsider FROM reader")
        rig.wait_until(lambda: "42501" in str(raw.talk(search, SYNC)), seconds=20)


@pytest.mark.parametrize("is_in_block", [False, True])
@pytest.mark.parametrize("columns", ["{audited}, {search}", "{search}, {audited}"], ids=["before", "after"])
def test_a_retry_after_a_miss_keeps_no_write_of_the_first_execution(client, admin, query, columns, is_in_block):
    admin.execute("""
        CREATE TABLE early.audit (n int); CREATE TABLE early.notes AS SELECT 1 n; GRANT ALL ON audit, notes TO reader;
        CREATE FUNCTION early.note() RETURNS bool LANGUAGE sql AS 'INSERT INTO early.audit VALUES (1) RETURNING true';
        ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY audited ON notes USING (early.note())""")
    sql = "SELECT " + columns.format(audited="(SELECT n FROM notes)", search=f"ARRAY({SEARCH})")
    expected = warm(client, sql, query, prepare=False)
    client.execute("SET weproxy.accelerate = off" + "; BEGIN" * is_in_block)
    before = client.value("SELECT count(*) FROM audit")
    assert client.rows(sql, query, prepare=False) == expected
    assert client.value("SELECT count(*) FROM audit") - before == 1
    assert client.value("SHOW transaction_read_only") == "off"


@pytest.mark.parametrize("is_literal", [False, True])
def test_a_value_is_read_by_the_present_type_of_its_column(proxy, client, admin, query, is_literal):
    admin.execute("CREATE TABLE early.events AS SELECT date '2024-01-01' AS at; GRANT SELECT ON events TO reader")
    sql, days = f"SELECT at >= %s, ARRAY({SEARCH}) FROM events", itertools.cycle(["2023-01-01", "2023-01-02"])

    def is_later(moment):
        given = [moment, *query]
        return client.rows(*([client.literal(sql, given)] if is_literal else [sql, given]), prepare=False)[0][0]

    steady.await_cached(proxy, lambda: is_later(next(days)), times=5)
    admin.execute("ALTER TABLE events ALTER at TYPE timestamp")
    assert [is_later("2024-01-01 12:00") for _ in range(3)] == [False] * 3


@pytest.mark.parametrize("now", ["'now'::timestamptz", "$$now$$::timestamptz", "lower('[now,)'::tstzrange)"])
def test_a_constant_for_the_present_moment_is_read_anew(client, query, now):
    sql = SEARCH.replace("SELECT id", f"SELECT {now} = now()")
    assert [client.served(sql, query, prepare=False)[0] for _ in range(4)] == [(True,)] * 4


def test_a_parameter_that_the_client_does_not_supply(client):
    assert [outcome(client, "SELECT word, $2 FROM knn('dog', 2)", None)[0] for _ in range(3)] == ["42P02"] * 3


@pytest.mark.parametrize("is_in_pipeline", [False, True])
def test_a_search_that_writes_does_so_once_whatever_befalls_its_stand_in(proxy, client, admin, query, is_in_pipeline):
    admin.execute("""
        CREATE TABLE early.hits (n int, id bigint, UNIQUE (n, id)); CREATE SEQUENCE early.tries;
        ALTER TABLE hits ADD try bigint DEFAULT nextval('tries'); GRANT ALL ON hits, tries TO reader;
        CREATE FUNCTION early.forget() RETURNS void LANGUAGE plpgsql AS
          $$ BEGIN EXECUTE 'DEALL' || 'OCATE ALL'; END $$""")
    sql, numbers = f"WITH near AS ({SEARCH}) INSERT INTO hits SELECT %s::int, id FROM near", itertools.count(1)

    def write():
        with client.connection.pipeline() if is_in_pipeline else nullcontext():
            for _ in range(2):
                client.execute(sql, [*query, next(numbers)], prepare=False)

    for trouble in ("SELECT forget()", "SET weproxy.accelerate = off", "RESET weproxy.accelerate"):
        if "RESET" not in trouble:
            steady.await_cached(proxy, write, times=3)
        client.execute(trouble, prepare=False)
        write()
    written = 5 * (next(numbers) - 1)
    steady.await_cached(proxy, lambda: client.error(sql, [*query, 1], prepare=False))
    assert admin.rows("SELECT count(*), max(try) FROM hits") == [(written, written)]


def test_a_result_too_large_to_hold_back(client, direct, query):
    sql = SEARCH.replace("SELECT id", "SELECT id, repeat('x', 300000)")
    assert warm(client, sql, query) == direct.rows(sql, query)


def last_record(client):
    cursor = client.execute("SHOW weproxy.statements")
    names = [column.name for column in cursor.description]
    return max((dict(zip(names, row, strict=True)) for row in cursor), key=lambda record: record["last_run"])


def test_a_void_hint_that_leads_to_a_scan_is_counted_with_its_cause(proxy, client, admin, query):
    """A later message of the pipeline has gone out, so the statement cannot be sent again."""
    admin.execute("GRANT INSERT ON items TO reader")
    warm(client, SEARCH, query, prepare=True)
    before, unhinted = statistics(proxy.url), client.unhinted
    with client.connection.transaction(force_rollback=True):
        client.rows(SEARCH, query, prepare=True)
        client.execute("SET LOCAL client_min_messages = error")
        client.execute("INSERT INTO items (id, category, embedding) SELECT -generate_series(1, 1001), 3, %s", query)
        with client.connection.pipeline():
            cursor = client.execute(SEARCH, query, prepare=True)
            client.execute("SELECT 1")
    assert cursor.fetchone() == (-1001,)
    grown, record = {name: count - before[name] for name, count in statistics(proxy.url).items()}, last_record(client)
    assert (grown["statements"], grown["accelerated_statements"], grown["missed_statements"]) == (2, 1, 1)
    assert "too many rows have changed" in record["last_miss"]
    assert record["last_miss"] in record["plan"]
    assert client.unhinted == unhinted
    assert not [notice for notice in client.notices if "rows have changed" in notice]


@pytest.mark.parametrize("sql", [SEARCH, "SELECT * FROM knn('dog', 3) WHERE %s::text <> ''"], ids=["pgvector", "words"])
def test_a_cursor_whose_hint_turns_void_is_counted_when_it_scans(proxy, client, query, sql):
    with client.connection.transaction():
        client.execute(f"DECLARE near CURSOR FOR {client.literal(sql, query)}")
        before = statistics(proxy.url)
        client.execute("SET LOCAL weproxy.accelerate = off")
        assert client.rows("FETCH ALL near")
    grown = {name: count - before[name] for name, count in statistics(proxy.url).items()}
    assert (grown["accelerated_statements"], grown["missed_statements"], client.unhinted) == (-1, 1, 1)
    assert "weproxy.accelerate is off" in last_record(client)["last_miss"]


def test_a_wrong_guess_costs_one_retry_and_no_scan(proxy, client, admin):
    """A poll that finds the new entries sends one statement down the checked path, which needs no retry."""
    sql, words, retries = "SELECT word FROM knn(%s, 1)", ["rex", "car", "house"], set()
    entries = "SELECT 'default', unnest(%s::text[]), weproxy.embed('dog')"
    admin.execute(f"INSERT INTO weproxy.lexicon (context, value, embedding) {entries}", [words])
    try:
        for word in words:
            warm(client, sql, ["cat"])
            before = statistics(proxy.url)["retried_statements"]
            assert [client.served(sql, [word]) for _ in range(3)] == [[("dog",)]] * 3
            retries.add(statistics(proxy.url)["retried_statements"] - before)
        assert max(retries) == 1
    finally:
        admin.execute("DELETE FROM weproxy.lexicon WHERE value = ANY (%s)", [words])


def test_a_function_of_the_users_takes_over_from_a_cached_word_operation(client, admin):
    warm(client, "SELECT * FROM knn(%s::text, 1)", ["dog"], prepare=False)
    admin.execute("CREATE FUNCTION early.knn(text, int) RETURNS text IMMUTABLE RETURN 'theirs'")
    assert client.rows("SELECT * FROM knn(%s::text, 1)", ["dog"], prepare=False) == [("theirs",)]


CONSTANTS = [
    (
        "SELECT {}, id FROM items ORDER BY embedding <=> '{q}' LIMIT 2",
        ["1", "2", "3000000000", "1.50", "'a'", "'it''s'", "-2147483648", "1e3"],
    ),
    ("SELECT category, -id FROM items WHERE id < 990 ORDER BY embedding <=> '{q}' + '{q}', {} LIMIT 2", ["1", "2"]),
    (
        "SELECT * FROM (SELECT category, id FROM items ORDER BY embedding <=> '{q}' LIMIT 9) s ORDER BY {}, 2",
        ["1", "2", "(1)", "(2)"],
    ),
    ("SELECT interval {}, id FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["'1 day'", "'2 days'"]),
    ("SELECT {}::interval day, id FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["'1'", "'2'", "('3')"]),
    ("SELECT (ARRAY[{}, 'z'])[1], id FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["'a'", "'b'"]),
    ("SELECT concat({}, id) FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["'a'", "'b'", "7"]),
    ("SELECT id AS \"n {}\" FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["1", "2", "'3'"]),
    (
        "SELECT id -- {}\nFROM items ORDER BY embedding <=> '{q}' LIMIT 2",
        ["/* a */", "/* b */", "'c'", "/* \n, -id --*/", "'\n, 1 --'"],
    ),
    ("SELECT id::numeric(9, {}) FROM items ORDER BY embedding <=> '{q}' LIMIT 2", ["1", "2"]),
    ("SELECT id FROM items ORDER BY embedding <=> '{q}' LIMIT {}", ["1", "3", "0", "2.5", "'4'"]),
    ("SELECT id FROM items ORDER BY (embedding <=> '{q}') * ({}), id LIMIT 2", ["1", "2", "0", "-1", "-2"]),
    (
        "SELECT id FROM items WHERE meta->>'lang' = ANY ({}) ORDER BY embedding <=> '{q}' LIMIT 2",
        ["ARRAY['de']", "ARRAY['en', 'a\"b']", "ARRAY[meta->>'word']"],
    ),
    (
        "SELECT id, pg_typeof({0}) FROM items WHERE category = ANY ({0}) ORDER BY embedding <=> '{q}' LIMIT 2",
        ["ARRAY[1]", "ARRAY[2,3]", "array [ -1, 04 ]", "ARRAY[5, 3000000000]", "ARRAY[6.0]", "ARRAY[7, NULL]"],
    ),
    (
        "SELECT id FROM items WHERE category = ANY ({}) ORDER BY embedding <=> '{q}' LIMIT 2",
        ["ARRAY[1]", "ARRAY[2]", "ARRAY[3]", "ARRAY[4]", "ARRAY\N{NO-BREAK SPACE}[5]"],
    ),
]


@pytest.mark.parametrize(("sql", "constants"), CONSTANTS)
def test_texts_that_differ_only_in_what_looks_like_a_constant(proxy, client, query, sql, constants):
    with RawClient(proxy.url) as proxied, RawClient(proxy.database) as direct:
        for constant in constants * 4:
            sent = messages.query(sql.format(constant, q=query[0]).encode())
            assert proxied.talk(sent) == direct.talk(sent)
