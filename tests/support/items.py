"""A table of real vectors with an attached column, and a client that knows how its searches were served."""

import json
from contextlib import contextmanager

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import namedtuple_row

from tests.support import rig
from tests.support.helpers import Client
from weproxy.postgres.upstream import connect
from weproxy.postgres.vectors import encode_vector
from weproxy.schema import attaching

TOP_10 = "SELECT id FROM items ORDER BY embedding <=> %s::vector LIMIT 10"


def text_of(vector):
    return f"[{','.join(f'{number:.9g}' for number in vector.tolist())}]"


def find_pgvector(url):
    """Put it on the search path, as applications have it."""
    with connect(url) as connection:
        connection.execute(f'ALTER DATABASE {conninfo_to_dict(url)["dbname"]} SET search_path = public, "Ext"')
    return url


def copy_rows(connection, table, rows):
    """Each is (id, category, meta, vector)."""
    with connection.cursor().copy(f"COPY {table} (id, category, meta, embedding) FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int8", "int4", "jsonb", "bytea"])
        for *row, vector in rows:
            copy.write_row([*row, encode_vector(vector, is_half=False)])


def create_items(url, words, vectors):
    with connect(url) as connection:
        connection.execute(f"""
            CREATE TABLE items (id bigint PRIMARY KEY, category int, meta jsonb, embedding vector({vectors.shape[1]}));
            CREATE TABLE categories AS
            SELECT n AS id, 'c' || n AS name, n % 2 = 0 AS is_open FROM generate_series(0, 8) n
        """)
        metas = (
            {"word": word, "lang": "de" if row % 3 else "en", "year": 2000 + row % 30, "tags": ["a", "b"][: row % 3]}
            for row, word in enumerate(words)
        )
        copy_rows(connection, "items", ((row, row % 10, meta, vectors[row]) for row, meta in enumerate(metas)))
        connection.execute("ANALYZE")


def attach(url, column="items.embedding", key=()):
    with connect(url) as connection:
        return attaching.attach(connection, column, key)


@contextmanager
def open_shop(url, real_vectors, rows, cache, preparation="SELECT", always_accelerate=True, **options):
    """A proxy before a database whose table `items` is attached. The planner would leave so few rows to Postgres."""
    create_items(find_pgvector(url), *(some[:rows] for some in real_vectors))
    with connect(url) as connection:
        connection.execute(preparation)
    attach(url)
    with rig.proxy(url, cache, always_accelerate=always_accelerate, **options) as running:
        yield running
        running.assert_no_traceback()


def statistics(url):
    with psycopg.connect(url, autocommit=True) as connection:
        return {name: value for name, value, _ in connection.execute("SHOW weproxy.stats")}


def accelerated_count(url):
    return statistics(url)["accelerated_statements"]


@contextmanager
def accelerated(url, statements=1):
    before = accelerated_count(url)
    yield
    assert accelerated_count(url) - before == statements, json.dumps(reasons(url), indent=1)


def reasons(url):
    with psycopg.connect(url, autocommit=True) as connection:
        records = connection.cursor(row_factory=namedtuple_row).execute("SHOW weproxy.statements")
        return {record.statement: record.plan for record in sorted(records, key=lambda record: record.last_run)[-3:]}


def await_poll(url):
    """The poll that reports a new table or role ends all cached plans, and must not come in the middle of a test."""
    with psycopg.connect(url, autocommit=True) as connection:
        # After a definition that calls a word operation, the proxy polls before the session's next statement.
        connection.execute("""
            CREATE FUNCTION pg_temp.near() RETURNS void LANGUAGE plpgsql AS
              $$ BEGIN PERFORM weproxy.knn('dog', 1); END $$""")
        connection.execute("SELECT")


class Searcher(Client):
    def __init__(self, url, **options):
        super().__init__(url, **options)
        self.url = url

    def served(self, sql, parameters=None, **options):
        """The rows of a statement that must be answered from shortlists alone."""
        with accelerated(self.url):
            return self.fast(sql, parameters, **options)

    def same(self, sql, parameters=None, **options):
        """And they must be those that Postgres gives alone."""
        rows = self.served(sql, parameters, **options)
        assert repr(rows) == repr(self.plain(sql, parameters))  # NaN is not equal to itself
        return rows

    def verdict(self, sql, parameters=None):
        return "\n".join(line for line in self.plan(sql, parameters) if ":   " not in line)

    def await_mirror(self, sql, parameters=None):
        rig.wait_until(lambda: ": accelerated: " in self.verdict(sql, parameters))
