"""Real clients send word operations with parameters through the proxy, and get the plain functions' rows from hints.

Each test also runs with hints turned off, to show that its client would have reported their absence.
"""

import asyncio
import os
import shutil
import subprocess
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import asyncpg
import psycopg
import psycopg2
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import func, orm, select, true

from tests.support.helpers import UNHINTED, Client
from tests.support.programs import require

PROGRAMS = Path(__file__).parents[1] / "clients"
PGJDBC = Path("/usr/share/java/postgresql.jar")
WORDS = ["dog", "paris", "guitar", "winter", "apple", "king", "river", "bread"]
K = 2
ONE = "SELECT $1::text, term FROM knn($1, $2)"
ALL = "SELECT q, term FROM unnest($1::text[]) q, knn(q, $2)"
ONE_PYFORMAT = "SELECT %(word)s::text, term FROM knn(%(word)s, %(k)s)"
ALL_PYFORMAT = "SELECT q, term FROM unnest(%s::text[]) q, knn(q, %s)"


@dataclass(frozen=True)
class Trial:
    """How a client connects, and what it must then see."""

    url: str
    accelerate: str
    neighbours: tuple[tuple[str, str], ...]

    @property
    def settings(self):
        return {"client_min_messages": "debug1", "weproxy.accelerate": self.accelerate}

    @property
    def options(self):
        return " ".join(f"-c {name}={value}" for name, value in self.settings.items())

    def run(self, *command, script=None):
        login = conninfo_to_dict(self.url) | {"options": self.options}
        login["database"] = login.pop("dbname")
        variables = os.environ | {f"PG{name.upper()}": value for name, value in login.items()}
        result = subprocess.run(list(map(str, command)), input=script, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result

    def check(self, rows, notices):
        """`rows` are each of WORDS with each of its K neighbours."""
        assert tuple(sorted(map(tuple, rows))) == self.neighbours
        assert sum(UNHINTED in notice for notice in notices) == (0 if self.accelerate == "on" else len(WORDS))

    def check_output(self, result):
        self.check([line.split("|") for line in result.stdout.splitlines()], result.stderr.splitlines())


@pytest.fixture(scope="module", params=["on", "off"], ids=["hints", "no hints"])
def trial(request, proxy, database):
    with Client(database) as direct:
        neighbours = direct.rows("SELECT query, target FROM weproxy.knn_batch(%s, %s)", [WORDS, K])
    assert len(neighbours) == len(WORDS) * K
    return Trial(proxy.url, request.param, tuple(sorted(neighbours)))


@pytest.fixture
def found(direct):
    """Reads a table that clients may fill."""
    direct.execute("CREATE TABLE found (q text, word text)")
    yield lambda: direct.rows("TABLE found")
    direct.execute("DROP TABLE found")


PSQL_HABITS = {
    "variables": "\\set word WORD\nSELECT :'word', term FROM knn(:'word', :k);",
    "one message": "SET work_mem = '8MB' \\; SELECT 'WORD', term FROM knn('WORD', :k);",
    "prepare": f"PREPARE of_WORD AS {ONE}; EXECUTE of_WORD ('WORD', :k);",
    "fetch count": "\\set FETCH_COUNT 1\nSELECT 'WORD', term FROM knn('WORD', :k);",
    "bind": f"{ONE} \\bind WORD :k \\g",
}


@pytest.mark.parametrize("habit", PSQL_HABITS)
def test_psql_gets_its_rows(trial, cluster, direct, habit):
    if habit == "bind" and direct.connection.info.server_version < 160_000:
        pytest.skip("\\bind came with psql 16")
    script = "\n".join(PSQL_HABITS[habit].replace("WORD", word) for word in WORDS)
    trial.check_output(trial.run(cluster.programs / "psql", "-XAtq", "-vON_ERROR_STOP=1", f"-vk={K}", script=script))


def test_psql_describes_tables(trial, cluster):
    assert trial.run(cluster.programs / "psql", "-XAtc", "\\dt fruit").stdout == "public|fruit|table|owner\n"


@pytest.mark.parametrize(
    ("mode", "is_pipeline"),
    [("simple", False), ("extended", False), ("prepared", False), ("extended", True), ("prepared", True)],
)
def test_pgbench_stores_its_rows(trial, cluster, found, mode, is_pipeline):
    word = f"(ARRAY{WORDS})[:i]"
    script = 2 * f"\\set i :i + 1\nINSERT INTO found SELECT {word}, term FROM knn({word}, :k);\n"
    if is_pipeline:
        script = f"\\startpipeline\n{script}\\endpipeline\n"
    options = [
        "--no-vacuum",
        "--file=-",
        f"--protocol={mode}",
        f"--transactions={len(WORDS) // 2}",
        "-Di=0",
        f"-Dk={K}",
    ]
    result = trial.run(cluster.programs / "pgbench", *options, script=script)
    trial.check(found(), result.stderr.splitlines())


@pytest.fixture
def psycopg3(trial):
    """A connection, and its notices."""
    with psycopg.connect(trial.url, options=trial.options) as connection:
        notices = []
        connection.add_notice_handler(lambda notice: notices.append(notice.message_primary))
        yield connection, notices


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("prepare", [False, None, True])  # None: from the sixth run on
def test_psycopg_runs_a_statement_many_times(trial, psycopg3, binary, prepare):
    connection, notices = psycopg3
    sql = "SELECT %b, term FROM knn(%b, %b)" if binary else "SELECT %t::text, term FROM knn(%t, %t)"
    rows = [row for word in WORDS for row in connection.execute(sql, [word, word, K], prepare=prepare, binary=binary)]
    trial.check(rows, notices)


def test_psycopg_runs_a_pipeline(trial, psycopg3):
    connection, notices = psycopg3
    with connection.pipeline():
        cursors = [connection.execute(ONE_PYFORMAT, {"word": word, "k": K}) for word in WORDS]
    trial.check([row for cursor in cursors for row in cursor], notices)


def test_psycopg_reads_several_open_cursors_each_with_its_own_hint(trial, psycopg3):
    connection, notices = psycopg3
    cursors = [connection.cursor(word).execute(ONE_PYFORMAT, {"word": word, "k": K}) for word in WORDS]
    trial.check([cursor.fetchone() for _ in range(K) for cursor in cursors], notices)
    for cursor in cursors:
        cursor.close()


def test_psycopg2_merges_values_into_the_text(trial):
    with closing(psycopg2.connect(trial.url, options=trial.options)) as connection, connection.cursor() as cursor:
        rows = []
        for word in WORDS:
            cursor.execute(ONE_PYFORMAT, {"word": word, "k": K})
            rows += cursor.fetchall()
        trial.check(rows, connection.notices)


@pytest.mark.parametrize("withhold", [False, True])
def test_psycopg2_pages_through_a_named_cursor(trial, withhold):
    with closing(psycopg2.connect(trial.url, options=trial.options)) as connection:
        cursor = connection.cursor("pages", withhold=withhold)
        cursor.itersize = 3
        cursor.execute(ALL_PYFORMAT, [WORDS, K])
        if withhold:
            connection.commit()
        trial.check(list(cursor), connection.notices)


async def prepared_statement(connection):
    statement = await connection.prepare(ONE)
    assert [kind.name for kind in statement.get_parameters()] == ["text", "int8"]
    return [row for word in WORDS for row in await statement.fetch(word, K)]


async def many_binds_under_one_sync(connection):
    await connection.execute("CREATE TEMP TABLE found (q text, word text)")
    await connection.executemany(f"INSERT INTO found {ONE}", [(word, K) for word in WORDS])
    return await connection.fetch("TABLE found")


async def paged_cursor(connection):
    async with connection.transaction():
        return [row async for row in connection.cursor(ALL, WORDS, K, prefetch=3)]


async def prepare_in_sql(connection):
    await connection.fetch(f"PREPARE p (text, int) AS {ONE}")
    return [row for word in WORDS for row in await connection.fetch(f"EXECUTE p('{word}', {K})")]


@pytest.mark.parametrize("habit", [prepared_statement, many_binds_under_one_sync, paged_cursor, prepare_in_sql])
def test_asyncpg_gets_its_rows(trial, habit):
    notices = []

    async def run():
        connection = await asyncpg.connect(trial.url, server_settings=trial.settings)
        connection.add_log_listener(lambda _, notice: notices.append(notice.message))
        try:
            return await habit(connection)
        finally:
            await connection.close()

    trial.check(asyncio.run(run()), notices)


def test_asyncpg_keeps_its_statements_when_the_pool_resets_a_connection(trial):
    notices = []

    def note(_, notice):
        notices.append(notice.message)

    async def fetch(pool, word):
        async with pool.acquire() as connection:
            connection.add_log_listener(note)
            rows = await connection.fetch(ONE, word, K)
            connection.remove_log_listener(note)
            return rows

    async def run():
        async with asyncpg.create_pool(trial.url, min_size=2, max_size=2, server_settings=trial.settings) as pool:
            return await asyncio.gather(*(fetch(pool, word) for word in WORDS))

    trial.check([row for rows in asyncio.run(run()) for row in rows], notices)


class Base(orm.DeclarativeBase):
    pass


class Topic(Base):
    __tablename__ = "topics"
    name: orm.Mapped[str] = orm.mapped_column(primary_key=True)


@pytest.fixture(params=["psycopg", "psycopg2"])
def alchemy(request, trial, caplog):
    """A session that is never committed, and a function that gives the notices so far."""
    url = sqlalchemy.make_url(trial.url).set(drivername=f"postgresql+{request.param}")
    engine = sqlalchemy.create_engine(url, connect_args={"options": trial.options})
    caplog.set_level("INFO", "sqlalchemy.dialects.postgresql")  # where it logs notices
    with orm.Session(engine) as session:
        yield session, lambda: caplog.messages
    engine.dispose()


def test_sqlalchemy_core_selects_from_a_table_valued_call(trial, alchemy):
    session, notices = alchemy
    rows = []
    for word in WORDS:
        near = func.knn(word, K).table_valued("word", "similarity")
        rows += session.connection().execute(select(sqlalchemy.literal(word), near.c.word).order_by(near.c.similarity))
    trial.check(rows, notices())


def test_sqlalchemy_orm_joins_a_lateral_call(trial, alchemy):
    session, notices = alchemy
    Base.metadata.create_all(session.connection())
    session.add_all(Topic(name=word) for word in [*WORDS, "tax"])
    near = func.knn(Topic.name, K).table_valued("term", "score").lateral()
    rows = session.execute(
        select(Topic, near.c.term).select_from(Topic).join(near, true()).where(Topic.name.in_(WORDS))
    )
    trial.check([(topic.name, term) for topic, term in rows], notices())


@pytest.mark.parametrize("habit", ["unnamed", "named", "paged"])
def test_node_postgres_gets_its_rows(trial, habit):
    require(shutil.which("node") and (PROGRAMS / "node_modules" / "pg").exists(), "Node.js, and `make node-clients`")
    trial.check_output(trial.run("node", PROGRAMS / "node_postgres.js", habit, K, *WORDS))


@cache
def pgjdbc_output(trial):
    output = trial.run("java", "-XX:TieredStopAtLevel=1", "-cp", PGJDBC, PROGRAMS / "Pgjdbc.java", K, *WORDS).stdout
    return {habit: lines for habit, *lines in map(str.splitlines, output.split("== ")[1:])}


@pytest.mark.parametrize("habit", ["prepare_threshold", "fetch_size", "batch", "autosave"])
def test_pgjdbc_gets_its_rows(trial, habit):
    require(shutil.which("javac") and PGJDBC.exists(), f"a JDK, and pgjdbc as {PGJDBC}")
    lines = pgjdbc_output(trial)[habit]
    trial.check([line.split("|") for line in lines if not line.startswith("!")], lines)
