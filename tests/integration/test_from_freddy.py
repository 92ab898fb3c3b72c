"""Coming from FREDDY: loading a space from a table, and taking over the names of its functions."""

import signal

import numpy as np
import pytest
from psycopg.conninfo import make_conninfo
from typer.testing import CliRunner

from tests.support import rig
from tests.support.helpers import Client
from weproxy.cli import app
from weproxy.errors import UserError
from weproxy.schema.source_table import SourceTable, open_table

pytestmark = pytest.mark.slow

# With FREDDY's types, and VOLATILE like its PL/pgSQL functions. No call here fits `most_similar` or `analogy_3cosmul`.
THEIR_FUNCTIONS = """
    CREATE FUNCTION knn(varchar, integer) RETURNS TABLE (word varchar, similarity real)
    LANGUAGE sql AS $$ SELECT 'theirs', 0::real $$;
    CREATE FUNCTION analogy(varchar, varchar, varchar) RETURNS varchar LANGUAGE sql RETURN 'theirs';
    CREATE FUNCTION cosine_similarity(varchar, varchar) RETURNS real LANGUAGE sql RETURN 7;
    CREATE FUNCTION analogy_3cosmul(integer, integer, integer) RETURNS text LANGUAGE sql RETURN 'dog';
    CREATE FUNCTION most_similar(integer, integer) RETURNS text LANGUAGE sql RETURN 'theirs';
    CREATE TABLE pets AS SELECT 'dog' AS name;
    CREATE VIEW near_dog AS SELECT word FROM weproxy.knn('dog', 1)
"""
TAKE_OVER = ["kNN", "analogy"]


def packed(*numbers):
    return np.array(numbers, "<f4").tobytes()


@pytest.fixture
def url(new_database):
    """A new one, as the first space to be loaded becomes the default."""
    return new_database()


@pytest.fixture
def owner(url):
    """The owner's connection, with an empty table like FREDDY's."""
    with Client(url) as client:
        client.execute("CREATE TABLE vecs (id serial PRIMARY KEY, word varchar(100), vector bytea)")
        yield client


@pytest.fixture
def run_load(url):
    """The command's report. It runs in this process, which saves starting Python each time."""

    def run(*arguments, space="s", database=url):
        command = ["load", *arguments, "--space", space, "--database", database]
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def insert(client, *rows):
    client.connection.cursor().executemany("INSERT INTO vecs (word, vector) VALUES (%s, %s)", rows)


def content(client, space="s"):
    return client.rows(f"SELECT word, embedding::real[] FROM weproxy.space_{space} ORDER BY position")


def test_a_table_loads_in_the_order_of_its_id_and_odd_rows_are_counted(owner, run_load):
    insert(owner, ("nothing", None), ("DOG", packed(1, 2)), ("Dog", packed(3, 4)), ("DOG", packed(5, 6)))
    insert(owner, (None, packed(1, 1)), ("", packed(1, 1)), ("zero", packed(0, 0)), ("nan", packed(1, np.nan)))
    insert(owner, ("it's ü\\", packed(-1, 0.5)))
    owner.execute("UPDATE vecs SET word = word WHERE id = 2")  # which stores it last
    before = owner.rows("SELECT xmin, * FROM vecs")
    assert run_load("--table", "vecs", "--grant", "reader", space="first").splitlines() == [
        'Loaded space "first": 3 words x 2 dimensions, in weproxy.space_first',
        "  NULL vectors skipped: 1, the first at row 1",
        "  empty words skipped: 2, the first at row 5",
        "  zero or non-finite vectors skipped: 2, the first at row 7",
        "  duplicates dropped: 1, the first at row 4",
    ]
    assert content(owner, "first") == [("DOG", [1, 2]), ("Dog", [3, 4]), ("it's ü\\", [-1, 0.5])]
    assert owner.value("SELECT weproxy.embed('dog')::real[]") == [1, 2]
    assert owner.value("SELECT has_table_privilege('reader', 'weproxy.space_first', 'SELECT')")
    assert owner.rows("SELECT xmin, * FROM vecs") == before


@pytest.mark.parametrize(
    ("key_type", "vector_type", "unusable"),
    [
        ("char(9)", "real[]", "{1, NULL}"),
        ("name", "double precision[]", "{1, 1e300}"),
        ("text", '"Ext".vector', "{0, 0}"),
        ("label", "numbers", "{1, Infinity}"),
    ],
)
def test_other_types_load_in_stored_order(owner, run_load, key_type, vector_type, unusable):
    owner.execute(f"""
        DROP TABLE vecs; DROP DOMAIN IF EXISTS label, numbers;
        CREATE DOMAIN label AS varchar; CREATE DOMAIN numbers AS real[];
        CREATE TABLE vecs (word {key_type} PRIMARY KEY, vector {vector_type});
        INSERT INTO vecs VALUES ('z', '{{1.5, -2}}'::real[]), ('bad', '{unusable}'::float8[]), ('a', '{{3, 4}}'::real[])
    """)
    assert "zero or non-finite vectors skipped: 1, the first at row 2" in run_load("--table", "vecs")
    assert content(owner) == [("z", [1.5, -2]), ("a", [3, 4])]


def test_a_view_with_odd_names_loads_with_a_prefix_and_a_limit(owner, run_load):
    insert(owner, ("de/x", packed(1)), ("en/b", packed(1, 2)), ("en/a", packed(3, 4)), ("en/cut", b"odd"))
    view = '"Old one"."v%s; ""x"'
    owner.execute(f'CREATE SCHEMA "Old one"; CREATE VIEW {view} (id, "K""ey", "%v {{}}") AS TABLE vecs ORDER BY id')
    run_load("--table", view, "--key", 'K"ey', "--vector", "%v {}", "--prefix", "en/", "--limit", "2")
    assert content(owner) == [("b", [1, 2]), ("a", [3, 4])]


def test_a_long_table_is_read_piecemeal(owner, url):
    owner.execute("INSERT INTO vecs (word, vector) SELECT n, %s FROM generate_series(1, 4000) n", [packed(*[1] * 300)])
    owner.execute("ANALYZE vecs; CREATE VIEW spoilt AS SELECT word, substr(vector, 4000 / (4000 - id) * 0) FROM vecs")
    progress = []
    options = {"limit": None, "prefix": "", "on_progress": lambda *amounts: progress.append(amounts)}
    with open_table(url, SourceTable("vecs", "word", "vector"), "s", **options) as source:
        assert [word for batch in source.batches() for word in batch.words] == [str(n + 1) for n in range(4000)]
    assert (progress[0], progress[-1]) == ((1250, 4000), (4000, 4000))
    with open_table(url, SourceTable("spoilt", "word", "substr"), "s", **options) as source:
        batches = source.batches()
        assert len(next(batches).words) == 1250  # so the last row has not been fetched
        with pytest.raises(UserError, match="table spoilt: cannot be read: division by zero"):
            list(batches)


def test_a_space_is_replaced_whole_or_not_at_all(owner, run_load):
    insert(owner, ("old", packed(1, 2)))
    run_load("--table", "vecs")
    owner.execute("TRUNCATE vecs")
    with pytest.raises(UserError, match="table vecs: holds no vectors"):
        run_load("--table", "vecs")
    insert(owner, ("new", packed(1, 2, 3)), ("cat", None))
    for value, fault in [(packed(1), "it has 1 dimensions, and the first vector 3"), (b"12345", "its 5 bytes are no")]:
        owner.execute("UPDATE vecs SET vector = %s WHERE word = 'cat'", [value])
        with pytest.raises(UserError, match=rf"table vecs: row 2 \('cat'\): {fault}"):
            run_load("--table", "vecs")
    owner.execute("CREATE VIEW own AS TABLE weproxy.space_s")
    for table in ("weproxy.space_s", "own"):
        with pytest.raises(UserError, match='those of space "s" itself'):
            run_load("--table", table, "--vector", "embedding")
    owner.execute("DROP VIEW own")
    run_load("--table", "weproxy.space_s", "--vector", "embedding", space="copy")
    assert content(owner) == content(owner, "copy") == [("old", [1, 2])]
    assert "Replaced the words of" in run_load("--table", "vecs", "--limit", "1")
    assert content(owner) == [("new", [1, 2, 3])]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a FILE or --table$"),
        (["file", "--table", "vecs"], "not both"),
        (["--table", "vecs", "--keys", "file"], "--keys goes with a FILE"),
        (["--table", "vecs", "--member", "m"], "--member goes with a FILE"),
        (["--table", "missing"], "table missing: there is no such table or view"),
        (["--table", "vecs_pkey"], "no such table or view"),
        (["--table", "vecs; DROP TABLE vecs"], "no such table or view|invalid name syntax"),
        (["--table", "vecs", "--key", "term"], 'no column "term"; give --key one of: id, word, vector'),
        (["--table", "vecs", "--key", "id"], '"id" has type integer; --key needs a text type'),
        (["--table", "vecs", "--vector", "id"], r'"id" has type integer; --vector needs bytea or real\[\]'),
        (["--table", "odd", "--vector", "nested"], r"row 1 \('a'\): it is an array of arrays"),
        (["--table", "odd", "--vector", "empty"], r"row 1 \('a'\): its vectors have 0 dimensions"),
    ],
)
def test_mistakes_are_explained(owner, run_load, arguments, message):
    owner.execute("CREATE OR REPLACE VIEW odd (word, nested, empty) AS SELECT 'a', '{{1}, {2}}'::real[], '{}'::real[]")
    with pytest.raises(UserError, match=message):
        run_load(*arguments)


def test_loading_needs_the_right_to_read_the_table(owner, run_load, url):
    with pytest.raises(UserError, match='permission denied for table vecs; "outsider" needs SELECT'):
        run_load("--table", "vecs", database=make_conninfo(url, user="outsider"))


@pytest.fixture(scope="module")
def beside_freddy(small, start_proxy):
    with Client(small) as client:
        client.execute(THEIR_FUNCTIONS)
    return start_proxy(small, take_over=TAKE_OVER, always_accelerate=True)


@pytest.fixture
def client(beside_freddy):
    with Client(beside_freddy.url) as connection:
        yield connection


def test_only_bare_calls_of_listed_names_are_taken_over(client):
    sql = """SELECT a.word, b.word, analogy('man', 'men', 'woman'), public.analogy('a', 'b', 'c'),
                    cosine_similarity('a', 'b')
             FROM knn('dog', 1) a, public.knn('dog', 1) b"""
    assert client.agreed(sql) == [("dogs", "theirs", "women", "theirs", 7)]


@pytest.mark.parametrize(
    ("sql", "word"),
    [
        ("SELECT b.word FROM pets, knn(name, 1) a, LATERAL knn(a.word, 1) b", "dog"),
        ("SELECT word FROM knn(analogy('man', 'men', 'woman'), 1)", "men"),
        ("SELECT word FROM knn_in('dog', 1, (SELECT word FROM knn('dog', 3)))", "dogs"),
        ("SELECT word FROM knn_in('girls', 1, ARRAY['car', analogy('man', 'men', 'woman')])", "women"),
        # These two names are not taken over, but their functions do not fit.
        ("SELECT word FROM most_similar(analogy_3cosmul('man', 'men', 'woman'), '{girls, car}')", "girls"),
        ("SELECT k.word FROM pets, most_similar(name, '{dogs, car}') m, knn(m.word, 1) k", "dog"),
    ],
)
def test_volatile_namesakes_do_not_stop_acceleration(client, sql, word):
    assert client.agreed(sql) == [(word,)]


def test_nor_do_they_behind_a_view_or_in_a_set(client):
    (line,) = client.plan("SELECT * FROM near_dog, knn(word, 1)")
    assert line.startswith("knn: accelerated")
    sql = "SELECT current_query() FROM knn_in('dog', 1, ARRAY[analogy('man', 'men', 'woman')])"
    assert "(SELECT weproxy.within(" in client.value(sql)  # so the set is worked out once, not for each row


@pytest.mark.parametrize("argument", ["public.analogy('a', 'b', 'c')", "analogy_3cosmul(1, 2, 3)"])
def test_their_volatile_function_is_still_not_run_ahead(client, argument):
    (line,) = client.plan(f"SELECT * FROM knn({argument}, 1)")
    assert "its arguments depend on analogy" in line


def test_prepared_statements_follow_a_reload(beside_freddy, client):
    def answers_after_reload(take_over):
        seen = len(beside_freddy.events("reloaded"))
        beside_freddy.configure(take_over=take_over, always_accelerate=True)
        beside_freddy.process.send_signal(signal.SIGHUP)
        rig.wait_until(lambda: beside_freddy.events("reloaded")[seen:])
        by_protocol = client.fast("SELECT word FROM knn(%s, 1)", ["dog"], prepare=True)
        return by_protocol + client.fast("EXECUTE nearest('dog')", prepare=False)

    client.execute("PREPARE nearest AS SELECT word FROM knn($1, 1)")
    for take_over, word in [([], "theirs"), (TAKE_OVER, "dogs")] * 2:
        assert answers_after_reload(take_over) == [(word,)] * 2
