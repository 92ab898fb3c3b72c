"""The commands attach and detach, and the kinds of table that they take."""

import re
import subprocess
import threading
import uuid
from functools import partial

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, injections, rig
from tests.support.helpers import LAST_VERSION
from tests.support.items import Searcher, attach, create_items, find_pgvector, open_shop, text_of
from tests.support.programs import skip_if_pgvector_lacks
from tests.support.steady import await_cached
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect
from weproxy.schema import attaching

pytestmark = pytest.mark.slow

SEARCH = "SELECT id FROM things WHERE {} ORDER BY embedding {} %s, id LIMIT 7"
PARTITIONED = """
    CREATE TABLE things (id int, part int, embedding vector(300), PRIMARY KEY (id, part)) PARTITION BY LIST (part);
    CREATE TABLE things_0 PARTITION OF things FOR VALUES IN (0);
    CREATE TABLE things_1 PARTITION OF things FOR VALUES IN (1) PARTITION BY HASH (id);
    CREATE TABLE things_1_all PARTITION OF things_1 FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    INSERT INTO things SELECT id, id % 2, embedding FROM items
"""


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, start_proxy):
    url, (words, vectors) = find_pgvector(new_database()), real_vectors
    create_items(url, words[:1000], vectors[:1000])
    return start_proxy(url, always_accelerate=True)


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        connection.execute("DROP TABLE IF EXISTS things CASCADE")
        yield connection


@pytest.fixture
def query(real_vectors):
    return [text_of(real_vectors[1][1500])]


def dump(cluster, url):
    text = subprocess.run([cluster.programs / "pg_dump", url], capture_output=True, check=True, text=True).stdout
    return re.sub(r"\\(un)?restrict .*", "", text)


def test_a_dry_run_changes_nothing_its_sql_works_and_detach_leaves_no_trace(cluster, new_database, real_vectors):
    create_items(url := find_pgvector(new_database()), real_vectors[0][:500], real_vectors[1][:500])
    before = dump(cluster, url)
    script = forking.weproxy("attach", "items.embedding", "--dry-run", "--database", url, check=True).stdout
    assert re.search(r"-- Would attach items.embedding: 500 rows, 300 dim.*\n(--.*\n)+.*135.9 kB of memory", script)
    assert dump(cluster, url) == before
    subprocess.run([cluster.programs / "psql", "-XvON_ERROR_STOP=1", url], input=script, text=True, check=True)
    assert "Already attached" in forking.weproxy("attach", "public.items.embedding", "--database", url).stdout
    assert re.search(r"items.embedding +500 +300 .* tracked", forking.weproxy("status", "--database", url).stdout)
    assert "weproxy detach items.embedding" in forking.weproxy("drop", "items.embedding", "--database", url).stderr
    assert "Removed the schema" in forking.weproxy("detach", "items.embedding", "--database", url).stdout
    assert dump(cluster, url) == before
    attach(url)
    forking.weproxy("uninstall", "--database", url, check=True)
    assert dump(cluster, url) == before


def test_a_statement_prepared_before_the_first_attach(new_database, real_vectors, start_own_proxy, query):
    create_items(url := find_pgvector(new_database()), *(some[:1000] for some in real_vectors))
    sql = "SELECT id FROM items ORDER BY embedding <=> %s LIMIT 3"
    with Searcher(start_own_proxy(url, always_accelerate=True).url) as client:
        rows = client.rows(sql, query, prepare=True)
        attach(url)
        client.await_mirror(sql, query)
        assert client.served(sql, query, prepare=True) == rows


@pytest.mark.parametrize(
    ("key", "keys", "kind", "vectors"),
    [
        ("smallint PRIMARY KEY", "id - 500", "vector(300)", "embedding"),
        ("numeric PRIMARY KEY", "id / 8.0", "vector(300)", "embedding"),
        ("char(7) PRIMARY KEY", "id", "vector(300)", "embedding"),
        ("uuid PRIMARY KEY", "md5(id::text)::uuid", "halfvec(300)", "embedding"),
        (
            "text UNIQUE NOT NULL",
            """(ARRAY['NULL', '"', '\\', '{,} ', 'é', ''''])[id % 6 + 1] || id""",
            "vector",
            "embedding",
        ),
        (
            "varchar(9) PRIMARY KEY",
            "CASE id WHEN 1 THEN 'NULL' WHEN 2 THEN '' ELSE id::text END",
            "halfvec",
            "embedding",
        ),
        (
            "int PRIMARY KEY",
            "id",
            "vector(300)",
            "CASE id % 4 WHEN 0 THEN embedding - embedding WHEN 1 THEN embedding END",
        ),
        ("int PRIMARY KEY", "id", "vector", "embedding * array_fill(10 ^ (id % 7 - 3), '{300}')::vector"),
        (
            "int PRIMARY KEY",
            "id",
            "vector",
            "embedding * array_fill(CASE id WHEN 5 THEN 1e-20 ELSE 1 END, '{300}')::vector",
        ),
    ],
)
def test_kinds_of_key_and_vector(shop, client, query, key, keys, kind, vectors):
    skip_if_pgvector_lacks(client, kind)
    client.execute(f"CREATE TABLE things (id {key}, embedding {kind})")
    client.execute(f"INSERT INTO things SELECT {keys}, {vectors} FROM items")
    attach(shop.database, "things.embedding")
    # The proxy keeps a statement's estimates for some seconds, and those of another case's table would mislead it.
    search = SEARCH.replace("things", f"things t{uuid.uuid4().hex}")
    client.await_mirror(search.format("true", "<=>"), query)
    for write in ("SELECT", "UPDATE things SET embedding = %(q)s WHERE ctid < '(0,4)'"):
        client.execute(write, {"q": query[0]})
        for operator in ("<=>", "<->", "<#>"):
            assert len(client.same(search.format("true", operator), query)) == 7
            client.same(search.format("hashtext(id::text) %% 20 = 0", operator), query)


@pytest.mark.parametrize(
    ("constraint", "key"),
    [
        ("PRIMARY KEY (area, id, is_new)", ["area", "id", "is_new"]),
        ("UNIQUE (id, area)", ["id", "area"]),
        ("PRIMARY KEY (area, id, at)", ["area", "id"]),
    ],
)
def test_a_key_of_several_columns(shop, client, query, constraint, key):
    client.execute(f"""
        CREATE TABLE things (
          area text COLLATE "C" NOT NULL, id int NOT NULL, is_new bool, at date, embedding vector, {constraint});
        INSERT INTO things
        SELECT (ARRAY['NULL', '"', '\\', '{{,}} ', 'é', ''])[id % 6 + 1], id / 6, true, now(), embedding
        FROM items; ANALYZE things""")
    assert attach(shop.database, "things.embedding").key == key
    search = f"SELECT area, id FROM things t{uuid.uuid4().hex} WHERE {{}} ORDER BY embedding <=> %s, 1, 2 LIMIT 7"
    client.await_mirror(search.format("true"), query)
    for write in (
        "SET embedding = %(q)s WHERE id = 9",
        "SET id = -9 WHERE id = 9",
        "SET embedding = NULL WHERE id < 0",
    ):
        for _ in range(2):  # the second time, the mirror has the change
            client.execute(f"UPDATE things {write}", {"q": query[0]})
            for condition in ("true", "area = ''", "hashtext(area || id) %% 20 = 0"):
                assert len(client.same(search.format(condition), query)) == 7
            version = client.value(LAST_VERSION)
            client.execute("UPDATE things SET embedding = embedding + embedding WHERE id = 1")
            rig.wait_until(lambda: client.value(LAST_VERSION) > version)  # noqa: B023


def test_the_widest_vectors(shop, client):
    wide = "subvector(" + " || ".join(["embedding"] * 14) + ", 1, {})"
    skip_if_pgvector_lacks(client, wide)
    client.execute(
        f"CREATE TABLE things AS SELECT id, {wide.format(4096)} AS embedding, {wide.format(4097)} AS more FROM items"
    )
    client.execute("ALTER TABLE things ADD PRIMARY KEY (id)")
    with pytest.raises(UserError, match="4,097 dimensions"):
        attach(shop.database, "things.more")
    attach(shop.database, "things.embedding")
    query = client.column("SELECT embedding FROM things WHERE id = 700")
    client.await_mirror(SEARCH.format("true", "<->"), query)
    assert client.same(SEARCH.format("true", "<->"), query)[0] == (700,)


def test_a_column_that_was_empty_and_then_has_several_widths(shop, client, query):
    client.execute("CREATE TABLE things (id int PRIMARY KEY, collection int, embedding vector)")
    assert attach(shop.database, "things.embedding").width is None
    client.execute(
        "INSERT INTO things SELECT id, 1, embedding FROM items UNION ALL SELECT -1, 2, '[1,2,3]'; ANALYZE things"
    )
    client.await_mirror(SEARCH.format("collection = 1", "<=>"), query)
    client.same(SEARCH.format("collection = 1", "<=>"), query)
    assert "different vector dimensions" in client.error(SEARCH.format("true", "<=>"), query).message_primary
    assert client.rows(SEARCH.format("collection = 2", "<=>"), ["[1,1,1]"]) == [(-1,)]


def test_a_partitioned_table(shop, client, query):
    client.execute(PARTITIONED)
    assert attach(shop.database, "things.embedding", ["id"]).key == ["id"]
    sql = SEARCH.format("true", "<=>")
    client.await_mirror(sql, query)
    client.execute("INSERT INTO things_1_all VALUES (-1, 1, %s)", query)
    client.execute("INSERT INTO things VALUES (3, 0, %s)", query)  # another row has this id
    client.execute("UPDATE things SET part = 0, id = -2 WHERE id = -1")
    assert client.same(sql, query)[:2] == [(-2,), (3,)]
    client.execute("CREATE TABLE things_2 (LIKE things); ALTER TABLE things DETACH PARTITION things_0")
    client.execute("INSERT INTO things_2 VALUES (-3, 2, %(q)s), (-3 + 10, 2, %(q)s)", {"q": query[0]})
    client.execute("ALTER TABLE things ATTACH PARTITION things_2 FOR VALUES IN (2); DROP TABLE things_0")
    assert client.rows(sql, query)[:2] == [(-3,), (7,)]
    client.await_mirror(sql, query)
    client.execute("INSERT INTO things_2 VALUES (-4, 2, %s)", query)
    assert client.same(sql, query)[:3] == [(-4,), (-3,), (7,)]
    assert client.same(SEARCH.format("id < 20", "<=>"), query)[:3] == [(-4,), (-3,), (7,)]


def test_a_search_locks_no_partition_that_postgres_would_not(shop, client, query):
    client.execute(PARTITIONED)
    attach(shop.database, "things.embedding")
    client.await_mirror(sql := SEARCH.format("part = 1", "<=>"), query)
    with Searcher(shop.database) as other, client.connection.transaction(), other.connection.transaction():
        rows = client.same(sql, query)
        await_cached(shop, lambda: client.served(sql, query), times=3)
        other.execute("SET LOCAL lock_timeout = '5s'; LOCK things_0")
        client.execute("SET LOCAL statement_timeout = '5s'")
        assert client.rows(sql, query) == rows


def test_a_key_that_may_hold_old_nulls_is_refused(shop, client):
    if client.connection.info.server_version < 180000:
        pytest.skip("NOT NULL NOT VALID came with Postgres 18")
    client.execute(
        "CREATE TABLE things (id int UNIQUE, embedding vector); ALTER TABLE things ADD NOT NULL id NOT VALID"
    )
    with pytest.raises(UserError, match="no key"):
        attach(shop.database, "things.embedding")


def test_two_columns_and_odd_names(shop, client, query):
    client.execute('''CREATE SCHEMA "A b"; CREATE TABLE "A b"."T%s.""" AS
                      SELECT id AS "k$$%", embedding AS vector, embedding + embedding AS "V" FROM items;
                      ALTER TABLE "A b"."T%s.""" ADD PRIMARY KEY ("k$$%")''')
    for column in ("vector", '"V"'):
        assert attach(shop.database, f'"A b"."T%s.""".{column}').name == f'"A b"."T%s.""".{column}'
    client.execute('UPDATE "A b"."T%s.""" SET "V" = vector - "V" WHERE "k$$%" < 50')
    for column in ("vector", '"V"'):
        sql = f'''SELECT "k$$%" FROM "A b"."T%s.""" WHERE "k$$%" % 3 = 0 ORDER BY {column} <-> '{query[0]}' LIMIT 5'''
        client.await_mirror(sql)
        client.same(sql)
    client.execute('DROP SCHEMA "A b" CASCADE')
    with connect(shop.database) as connection:
        assert attaching.detach(connection, '"A b"."T%s.""".vector').name.endswith("vector")


@pytest.mark.parametrize(
    ("sql", "column", "reason"),
    [
        ("SELECT", "items", "write 'items' as table.column"),
        ("SELECT", "a b.c", "as table.column"),
        ("SELECT", "nothing.embedding", "there is no table"),
        ("SELECT", "items.lacking", 'no column "lacking"'),
        ("SELECT", "items.meta", "not pgvector's vector or halfvec"),
        (
            "CREATE TEMP VIEW v AS TABLE items; CREATE VIEW things_view AS TABLE items",
            "things_view.embedding",
            "not a table",
        ),
        ("CREATE TABLE things (id int, embedding vector)", "", "no key"),
        ("CREATE TABLE things (id int UNIQUE, embedding vector)", "", "no key"),
        ("CREATE TABLE things (id timestamptz PRIMARY KEY, embedding vector)", "", "no key"),
        (
            """CREATE TABLE things AS SELECT *, now() + id * interval '1 day' AS at FROM items;
               ALTER TABLE things ADD PRIMARY KEY (category, at)""",
            "",
            "no key",
        ),
        ("CREATE TABLE things (id int PRIMARY KEY, embedding sparsevec)", "", "not pgvector's vector or halfvec"),
        ("CREATE UNLOGGED TABLE things (id int PRIMARY KEY, embedding vector)", "", "unlogged"),
        ("CREATE TABLE things (LIKE items INCLUDING ALL); CREATE TABLE kid () INHERITS (things)", "", "inherit"),
        (PARTITIONED, "things_0.embedding", "partition or child of things"),
        (
            "CREATE TABLE things (LIKE items); ALTER TABLE things ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY",
            "",
            "forced",
        ),
    ],
)
def test_what_cannot_be_served_is_refused(shop, client, sql, column, reason):
    skip_if_pgvector_lacks(client, sql)
    client.execute(sql)
    with pytest.raises(UserError, match=reason):
        attach(shop.database, column or "things.embedding")
    assert client.rows("SELECT FROM pg_trigger WHERE tgrelid = to_regclass('things')") == []


@pytest.mark.parametrize(("rename", "column"), [("TO renamed", "renamed.embedding"), ("embedding TO v", "things.v")])
def test_attaching_again_after_a_rename_keeps_the_context_and_the_index(new_database, tmp_path, rename, column):
    (tmp_path / "rule.toml").write_text('[context.quick]\ncolumns = ["things.embedding"]\nrecall = 0.9\n')
    with Searcher(url := find_pgvector(new_database())) as owner:
        owner.execute(
            "CREATE TABLE things AS SELECT id, ARRAY[id, 1]::vector(2) AS embedding FROM generate_series(1, 99) id"
        )
        owner.execute("ALTER TABLE things ADD PRIMARY KEY (id)")
        for command in (
            ["attach", "things.embedding"],
            ["index", "things.embedding", "--kind", "bits"],
            ["rules", "apply", tmp_path],
        ):
            forking.weproxy(*command, "--database", url, check=True)
        owner.execute(f"ALTER TABLE things RENAME {rename}")
        attach(url, column)
        assert owner.rows("""SELECT s.name, weproxy.signature(s) IS NOT NULL, c.name, i.name FROM weproxy.spaces s
                             LEFT JOIN weproxy.contexts c ON c.space = id LEFT JOIN weproxy.indexes i ON i.space = id
                          """) == [(column, True, "quick", "bits")]


def test_it_holds_up_no_writer_while_it_waits_for_a_lock(shop, client):
    client.execute("CREATE TABLE things (id int PRIMARY KEY, embedding vector)")
    with Searcher(shop.database) as slow:
        with slow.connection.transaction():
            slow.execute("INSERT INTO things VALUES (0)")
            (waiting := threading.Thread(target=attach, args=(shop.database, "things.embedding"))).start()
            rig.wait_until(lambda: client.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
            client.execute("SET lock_timeout = '2s'; INSERT INTO things VALUES (1)")
            assert waiting.is_alive()
        waiting.join()
    assert client.value("SELECT count(*) FROM pg_trigger WHERE tgrelid = 'things'::regclass") == 3


def test_another_roles_table(shop, client, query):
    attach(shop.database)
    as_reader, as_outsider = (make_conninfo(shop.database, user=role) for role in ("reader", "outsider"))
    client.execute("GRANT CREATE ON SCHEMA public TO reader; GRANT SELECT ON items TO reader")
    with Searcher(make_conninfo(shop.url, user="reader")) as reader, connect(as_outsider) as outsider:
        reader.execute(
            "CREATE TABLE own AS TABLE items; ALTER TABLE own ADD PRIMARY KEY (id); GRANT SELECT ON own TO owner"
        )
        with pytest.raises(UserError, match="run this as reader"):
            attach(as_outsider, "own.embedding")
        with pytest.raises(UserError, match=(grant := "GRANT EXECUTE ON FUNCTION weproxy.register TO reader")):
            attach(as_reader, "own.embedding")
        client.execute(f"{grant}, outsider")
        attach(as_reader, "own.embedding")
        reader.await_mirror(sql := SEARCH.format("true", "<=>").replace("things", "own"), query)
        reader.execute("UPDATE own SET embedding = %s WHERE id = 5", query)
        assert reader.same(sql, query)[0] == (5,)
        for call in ("unregister('own.embedding')", "register('own', '{id}', 'embedding', 300)"):
            with pytest.raises(Exception, match="only the owner"):
                outsider.execute(f"SELECT weproxy.{call}")
        with connect(as_reader) as connection:
            attaching.detach(connection, "own.embedding")
        reader.execute("DROP TABLE own")


def test_searches_work_where_functions_are_closed_by_default(new_database, real_vectors, query, tmp_path):
    hardening = "ALTER DEFAULT PRIVILEGES REVOKE EXECUTE ON FUNCTIONS FROM PUBLIC; GRANT SELECT ON items TO reader"
    shop = open_shop(new_database(), real_vectors, 500, tmp_path, preparation=hardening)
    with shop as proxy, Searcher(make_conninfo(proxy.url, user="reader")) as reader:
        assert reader.same(SEARCH.format("category < 5", "<=>").replace("things", "items"), query)


def test_a_mirror_that_is_being_copied_gives_way_to_a_strong_lock(new_database, real_vectors, tmp_path):
    create_items(url := find_pgvector(new_database()), *(some[:20_000] for some in real_vectors))
    attach(url)
    slow = partial(injections.stall_copies, seconds=1)
    with rig.proxy(url, tmp_path, inject=[slow], is_awaited=False), Searcher(url) as writer:
        rig.wait_until(lambda: writer.rows("SELECT FROM pg_locks WHERE relation = 'items'::regclass"))
        writer.execute("SET lock_timeout = '5s'; TRUNCATE items")
        assert writer.rows("TABLE items") == []


def test_the_logger_runs_no_code_of_a_writers(shop, client):
    """It runs as the schema's owner, and a table's owner can hang it on any trigger."""
    client.execute("CREATE TABLE things (id int PRIMARY KEY, embedding vector)")
    attach(shop.database, "things.embedding")
    logger, mark = client.value("SELECT weproxy.logger('things.embedding')"), uuid.uuid4().hex
    client.execute(f"""
        CREATE FUNCTION pg_temp.tell() RETURNS int LANGUAGE plpgsql
        AS $$ BEGIN RAISE WARNING '{mark}'; RETURN 1; END $$;
        CREATE TEMP VIEW weproxy_new AS SELECT pg_temp.tell() AS id;
        CREATE TRIGGER bare AFTER INSERT ON things EXECUTE FUNCTION weproxy.{logger}();
        INSERT INTO things VALUES (1)
    """)
    assert mark not in client.notices


def test_attach_all_says_what_is_served_and_its_dry_run_works(cluster, new_database):
    with Searcher(url := find_pgvector(new_database())) as owner:
        assert "owns no table" in forking.weproxy("attach", "--all", "--database", url).stderr
        owner.execute("""
            CREATE TABLE one (id int PRIMARY KEY, a vector(2), b vector); CREATE TABLE keyless (v vector);
            CREATE TABLE "two\nlines" (id int PRIMARY KEY, v vector(2)); CREATE VIEW seen AS TABLE one;
            CREATE INDEX graph ON one USING hnsw (a vector_l2_ops);
            CREATE FUNCTION mine(q vector) RETURNS SETOF one LANGUAGE sql SECURITY DEFINER
            AS 'SELECT * FROM one ORDER BY a <-> q LIMIT 1'""")
        script = forking.weproxy("attach", "--all", "--dry-run", "--database", url, check=True).stdout
        assert script.index("TRIGGER") < script.index("BEGIN;") < script.index("CREATE SCHEMA")
        subprocess.run([cluster.programs / "psql", "-XqvON_ERROR_STOP=1", url], input=script, text=True, check=True)
    report = forking.weproxy("attach", "--all", "--database", url, check=True).stdout
    assert report.count("Already attached") == 3
    for finding in (
        "searches that use the index graph",
        "mine, which is SECURITY DEFINER",
        "Skipped: .*keyless: it has no key",
    ):
        assert re.search(finding, report)


def test_auto_attach_follows_tables_that_are_made_renamed_and_dropped(
    new_database, real_vectors, start_own_proxy, query
):
    create_items(url := find_pgvector(new_database()), *(some[:500] for some in real_vectors))
    proxy = start_own_proxy(url, always_accelerate=True, auto_attach=["public.set_*"])
    make = "CREATE TABLE set_1 AS SELECT * FROM items WHERE id > {}; ALTER TABLE set_1 ADD PRIMARY KEY (id)"
    sql = SEARCH.format("true", "<=>").replace("things", "set_1")
    with Searcher(proxy.url) as client:
        for change, spaces in (
            (make.format(0), ["set_1.embedding"]),
            (f"DROP TABLE set_1; {make.format(100)}", ["set_1.embedding"]),
            (f"ALTER TABLE set_1 RENAME TO archive; {make.format(200)}", ["archive.embedding", "set_1.embedding"]),
            ("DROP TABLE archive; CREATE TABLE set_2 (v vector)", ["set_1.embedding"]),
        ):
            client.execute(change)
            client.await_mirror(sql, query)
            rig.wait_until(lambda: client.column("SELECT name FROM weproxy.spaces ORDER BY 1") == spaces)  # noqa: B023
            client.await_mirror(sql, query)
            client.same(sql, query)
    assert "it has no key" in rig.wait_until(lambda: proxy.events("cannot attach a column"))[0]["reason"]
