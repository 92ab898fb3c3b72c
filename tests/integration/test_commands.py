"""The `weproxy` command, against databases of their own."""

import gzip
import subprocess
import unicodedata

import numpy as np
import pandas as pd
import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig
from tests.support.helpers import Client
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect
from weproxy.schema import installation, release

pytestmark = pytest.mark.slow

GLOVE = "dog 1 0 0\ncat 0.9 0.1 0\ndog 0 0 1\ncar 0 1 0\nnothing 0 0 0\nit's\\ 1 1 1\n"


@pytest.fixture
def url(new_database):
    return new_database()


@pytest.fixture
def run(url):
    """Runs a command that must succeed, or else fail with `error` and no traceback."""

    def run_command(*arguments, error=None, database=url):
        result = forking.weproxy(*arguments, "--database", database)
        assert result.returncode == bool(error), result.stderr
        assert (error or "") in result.stderr
        assert "Traceback" not in result.stderr
        return result.stdout

    return run_command


@pytest.fixture
def glove(tmp_path):
    path = tmp_path / "vectors.txt.gz"
    path.write_bytes(gzip.compress(GLOVE.encode()))
    return path


def words(url, space):
    with Client(url) as client:
        return client.rows(f'SELECT word, embedding::text FROM weproxy."space_{space}" ORDER BY position')


def test_load_status_drop_uninstall(run, url, glove):
    report = run("load", glove, "--space", "first")
    assert "4 words x 3 dimensions" in report
    assert "duplicates dropped: 1, the first at line 3" in report
    assert words(url, "first") == [
        ("dog", "[1,0,0]"),
        ("cat", "[0.9,0.1,0]"),
        ("car", "[0,1,0]"),
        ("it's\\", "[1,1,1]"),
    ]
    run("load", glove, "--space", "Second-2", "--limit", 2)
    status = [line.split()[:3] for line in run("status").splitlines()]
    assert ["Second-2", "2", "3"] in status
    assert ["default", "first", "exact,"] in status
    run("drop", "third", error="spaces: Second-2, first")
    run("drop", "Second-2")
    assert "Second-2" not in run("status")
    with Client(url) as client:
        client.execute("CREATE VIEW mine AS SELECT * FROM weproxy.knn('dog', 1)")
        run("uninstall", error="view mine")
        client.execute("DROP VIEW mine; CREATE SEQUENCE weproxy.mine")
        run("uninstall", error="sequence weproxy.mine")
        client.execute("DROP SEQUENCE weproxy.mine")
    run("uninstall")
    assert "not installed" in run("status")


def test_a_bad_file_leaves_the_old_space_whole(run, url, glove, tmp_path):
    bad = tmp_path / "bad.txt"
    bad.write_text("".join(f"w{i} 1 2 3\n" for i in range(200_000)) + "last 1 2\n")
    run("load", bad, "--space", "s", error="line 200001")
    assert "space_s" not in run("status")
    run("load", glove, "--space", "s")
    before = words(url, "s")
    run("load", bad, "--space", "s", error="line 200001")
    run("load", glove, "--space", "s", "--grant", "nobody", error="no such role")
    run("load", glove, "--space", 'a"; DROP', error="cannot name a space")
    assert words(url, "s") == before


def test_load_parquet_and_numpy_and_lose_nothing_to_bad_ones(run, url, tmp_path):
    table = pd.DataFrame({"sku": ["007", "NA"], "title": ["dog", "cat"], "embedding": [[1, 0.5], [0.25, 2]]})
    table.to_parquet(parquet := tmp_path / "items.parquet")
    run("load", parquet, "--space", "s", error="choose with --key NAME")
    assert 'keys from column "sku", vectors from column "embedding"' in run(
        "load", parquet, "--space", "s", "--key", "sku"
    )
    assert words(url, "s") == (stored := [("007", "[1,0.5]"), ("NA", "[0.25,2]")])

    np.save(matrix := tmp_path / "vectors.npy", np.ones((50_000, 30), np.float16))
    (keys := tmp_path / "keys.txt").write_text("".join(f"w{row}\n" for row in range(50_000)))
    (cut := tmp_path / "cut.npy").write_bytes(matrix.read_bytes()[:-1])
    run("load", matrix, "--space", "s", error="add --keys FILE")
    run("load", cut, "--keys", keys, "--space", "s", error="is cut short")
    assert words(url, "s") == stored
    assert "3 words x 30 dimensions" in run("load", matrix, "--keys", keys, "--space", "s", "--limit", 3)


@pytest.mark.parametrize("options", ["FORMAT csv, HEADER", "FORMAT text"])
def test_load_what_postgres_exports(run, url, glove, tmp_path, options):
    run("load", glove, "--space", "s", "--limit", 4)
    with connect(url) as connection:
        connection.execute("""UPDATE weproxy.space_s SET word = '"' WHERE word = 'car'""")
        query = f"COPY (SELECT word, embedding FROM weproxy.space_s ORDER BY position) TO STDOUT ({options})"
        with connection.cursor().copy(query) as copy:
            (export := tmp_path / "export").write_bytes(b"".join(copy))
    run("load", export, "--space", "again")
    assert words(url, "again") == words(url, "s")


def test_status_shows_the_width_that_a_column_has_now(run, url):
    def shown(database=url):
        return next(line.split()[2] for line in run("status", database=database).splitlines() if "items" in line)

    with Client(url) as client:
        client.execute('CREATE TABLE items (id int PRIMARY KEY, embedding "Ext".vector)')
        run("attach", "items.embedding")
        assert shown() == "?"
        client.execute("INSERT INTO items VALUES (1, '[1,2,3]')")
        assert shown() == "3"
        client.execute('ALTER TABLE items ALTER embedding TYPE "Ext".vector(5) USING NULL')
        assert shown() == shown(make_conninfo(url, user="reader")) == "5"
        client.execute("ALTER TABLE items RENAME embedding TO other")
        assert shown() == "?"


def test_a_dictionary_and_its_spaces_may_differ_in_unicode_form(run, url, load, tmp_path):
    composed, vectors = [f"café{row}" for row in range(80)], np.random.default_rng(0).normal(size=(80, 4))
    decomposed = [unicodedata.normalize("NFD", word) for word in composed]
    load(url, "composed", composed, vectors.astype(np.float32))
    load(url, "decomposed", decomposed, vectors[:, ::-1].astype(np.float32))
    (pairs := tmp_path / "pairs.csv").write_text("".join(map("{};{};noun\n".format, decomposed, composed)))
    assert "80 pairs" in run("adapt", "align", "composed", "--to", "decomposed", "--dictionary", pairs)


def test_nothing_of_the_users_is_lost_on_the_way(run, url, glove, load, tmp_path):
    run("load", glove, "--space", "small")
    (tmp_path / "pets.toml").write_text(RULE)
    run("rules", "apply", tmp_path)
    with Client(url) as client:
        client.execute("CREATE TABLE notes (word text REFERENCES weproxy.space_small ON DELETE CASCADE)")
        client.execute(
            "INSERT INTO notes VALUES ('dog'); INSERT INTO weproxy.lexicon VALUES ('pets', 'Rex', '[1,0,0]')"
        )
        run("load", glove, "--space", "small")
        assert client.column("TABLE notes") == ["dog"]
        with pytest.raises(UserError, match="has your rows"):
            load(url, "small", ["dog"], [[1, 0]])
        (tmp_path / "pets.toml").write_text(RULE.replace("pets", "animals"))
        run("rules", "apply", tmp_path, "--prune", error="has your rows")
        assert client.column("SELECT value FROM weproxy.lexicon") == ["Rex"]


def test_a_running_proxy_follows_install_reload_and_uninstall(run, url, glove, load, tmp_path):
    with (
        rig.proxy(url, tmp_path / "cache", always_accelerate=True) as proxy,
        Client(make_conninfo(proxy.url, user="reader")) as client,
    ):
        assert client.error("SELECT knn('dog', 1)").sqlstate == "42883"
        run("load", glove, "--space", "s", "--grant", "reader")
        assert client.agreed("SELECT word FROM knn('dog', 1)") == [("cat",)]
        load(url, "s", ["dog", "wolf"], [[1, 0, 0], [1, 1, 0]])
        assert client.agreed("SELECT word FROM knn('dog', 1)") == [("wolf",)]
        load(url, "s", ["dog", "fox"], [[1] * 4096, [1, -0.5] * 2048])
        assert client.agreed("SELECT word FROM knn('dog', 1)") == [("fox",)]
        run("uninstall")
        with Client(proxy.url) as owner:
            owner.execute("CREATE FUNCTION embed(text) RETURNS int RETURN 7")
            assert owner.value("SELECT embed('dog')") == 7


def test_who_must_do_what(run, url, glove, new_database):
    bare = new_database(with_pgvector=False)
    run("load", glove, "--space", "s", database=bare, error="a superuser must run CREATE EXTENSION vector")
    run("load", glove, "--space", "s", database=make_conninfo(bare, user="postgres"))
    run("load", glove, "--space", "s", database=make_conninfo(url, user="reader"), error="GRANT CREATE ON DATABASE")
    run("status", database=make_conninfo(url, password="wrong"), error="password authentication failed")


def test_dump_and_restore(cluster, run, url, glove, new_database, tmp_path):
    run("load", glove, "--space", "s")
    copy = new_database(with_pgvector=False)
    dump = subprocess.run([cluster.programs / "pg_dump", url], capture_output=True, check=True).stdout
    psql = [cluster.programs / "psql", "-Xv", "ON_ERROR_STOP=1", make_conninfo(copy, user="postgres")]
    subprocess.run(psql, input=dump, check=True, capture_output=True)
    with rig.proxy(copy, tmp_path / "cache") as proxy, Client(proxy.url) as client:
        assert client.agreed("SELECT word FROM knn('Dog', 1)") == [("cat",)]


def test_a_copy_of_a_database_does_not_take_over_its_mirror(cluster, run, url, glove, tmp_path):
    run("load", glove, "--space", "s")
    with Client(cluster.url()) as admin:
        admin.execute(f"CREATE DATABASE twin TEMPLATE {url.rpartition('/')[2]}")
    for database, gone, left in ((url, "cat", "it's\\"), (make_conninfo(url, dbname="twin"), "car", "cat")):
        with Client(database) as direct:
            direct.execute("DELETE FROM weproxy.space_s WHERE word = %s", [gone])
        with rig.proxy(database, tmp_path) as proxy, Client(proxy.url) as client:
            assert client.agreed("SELECT word FROM knn('dog', 1)") == [(left,)]


def test_migrations_run_once_in_order_and_all_or_nothing(url, load, monkeypatch):
    load(url, "s", ["dog", "cat"], [[1, 0], [1, 1]])
    released = {folder: release.scripts(folder) for folder in ("migrations", "functions")}

    def upgrade(*migrations):
        scripts = released | {"migrations": released["migrations"] + migrations}
        monkeypatch.setattr(release, "scripts", scripts.get)
        installation.install(connection)

    steps = ("CREATE TABLE weproxy.added (n int)", "INSERT INTO weproxy.added VALUES (1)")
    with connect(url) as connection:
        with pytest.raises(Exception, match="division by zero"):
            upgrade(*steps, "SELECT 1 / 0")
        upgrade(*steps)
        upgrade(*steps)
        assert connection.execute("TABLE weproxy.added").fetchall() == [(1,)]
        assert installation.scalar(connection, "SELECT word FROM weproxy.knn('dog', 1)") == "cat"
        with pytest.raises(UserError, match="upgrade weproxy"):
            upgrade()


RULE = '[context.pets]\nspace = "small"\n'


@pytest.fixture
def apply(private, tmp_path):
    with connect(private.database) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS \"Pets\" AS SELECT 'Rex' AS name")

        def apply_text(text, encoding="utf-8"):
            (tmp_path / "rules.toml").write_bytes(text.encode(encoding))
            apply_rules(connection, read_rules(tmp_path), prune=True)

        yield apply_text


def test_rules_reach_a_prepared_statement(private, apply):
    with Client(private.url) as client:
        for alias, encoding in (("dog", "utf-8"), ("cat", "utf-8-sig")):
            apply(
                f"{RULE}columns = ['\"Pets\".Name']\naliases = {{ Rex = '{alias}' }}\n".replace("\n", "\r\n"), encoding
            )
            assert client.fast('SELECT cosine_similarity(name, %s) FROM "Pets"', [alias], prepare=True) == [(1.0,)]
        apply("")
        assert client.fast('SELECT cosine_similarity(name, %s) FROM "Pets"', ["cat"], prepare=True) != [(1.0,)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[context.pets]\nspace = "nope"', 'context.pets.space: there is no space "nope"'),
        ("[context.pets]", "context.pets.space: give a space or a model"),
        ('[contexts.pets]\nspace = "small"', "contexts: unknown key"),
        (RULE + "colums = []", "context.pets.colums: unknown key; did you mean columns"),
        ('[context.pets]\nspace = "smal"', "did you mean small"),
        (RULE + "columns = ['\"Pets\".nam']", "did you mean name"),
        (RULE + 'columns = ["Pets.name"]', 'did you mean "Pets"'),
        (RULE + 'columns = ["name"]', "as table.column"),
        (RULE + 'columns = ["a b.c"]', "as table.column"),
        (RULE + 'columns = ["pets.name"]', "there is no column pets.name"),
        (RULE + 'match = ["fuzzy"]', "context.pets.match.0"),
        (RULE + 'language = "klingon"', "Postgres knows only"),
        (RULE + "min_similarity = 40", "context.pets.min_similarity"),
        (RULE + 'aliases = { a = "qqqq" }', "'qqqq' has no vector"),
        (RULE + "match = [", "rules.toml"),
        ((RULE + "columns = ['\"Pets\".name']\n") * 2, "rules.toml"),
        (
            "".join(f"[context.{name}]\nspace = 'small'\ncolumns = ['\"Pets\".name']\n" for name in "ab"),
            "also listed in",
        ),
    ],
)
def test_a_mistake_in_a_rule_changes_nothing(private, apply, text, message):
    apply("[context.kept]\nspace = 'small'")
    with pytest.raises(UserError, match=message):
        apply(text)
    with Client(private.database) as client:
        assert client.column("SELECT name FROM weproxy.contexts ORDER BY 1") == ["default", "kept"]


def test_rules_check_changes_nothing_and_a_used_space_stays(run, glove, tmp_path):
    run("load", glove, "--space", "small")
    (tmp_path / "pets.toml").write_text(RULE)
    run("rules", "check", tmp_path)
    assert "pets" not in run("status")
    run("rules", "apply", tmp_path / "missing", error="not a folder with .toml files")
    run("rules", "apply", tmp_path)
    run("drop", "small", error="the contexts pets use")
