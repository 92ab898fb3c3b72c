"""The ways in which applications send a top-10 search. Each opens a URL, and gives a function from vectors to keys."""

import asyncio
import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import asyncpg
import pgvector.asyncpg
import pgvector.sqlalchemy
import psycopg
import sqlalchemy
from pgvector.psycopg import register_vector
from sqlalchemy import orm

from tests.support.items import text_of

SEARCH = "SELECT id FROM {} ORDER BY embedding <=> {} LIMIT 10"
NODE_CLIENT = Path(__file__).parents[1] / "tests" / "clients" / "node_searches.js"


def timed(search, queries):
    """The seconds for each query, and the keys found."""
    start = time.perf_counter()
    found = [search(query) for query in queries]
    return (time.perf_counter() - start) / len(queries), found


@contextmanager
def prepared(url, table):
    """psycopg, with the vector in binary."""
    with psycopg.connect(url, autocommit=True, prepare_threshold=0) as connection:
        register_vector(connection)
        sql, cursor = SEARCH.format(table, "%b"), connection.cursor()
        yield lambda queries: timed(lambda query: [key for (key,) in cursor.execute(sql, [query])], queries)


@contextmanager
def literal(url, table):
    """psycopg, in the simple protocol. Writing the statement is not timed."""
    with psycopg.connect(url, autocommit=True, prepare_threshold=None) as connection:

        def search(queries):
            statements = [SEARCH.format(table, f"'{text_of(query)}'").encode() for query in queries]
            return timed(lambda sql: [key for (key,) in connection.execute(sql)], statements)

        yield search


@contextmanager
def with_asyncpg(url, table):
    async def search(queries):
        sql, start = SEARCH.format(table, "$1"), time.perf_counter()
        found = [[row[0] for row in await connection.fetch(sql, query)] for query in queries]
        return (time.perf_counter() - start) / len(queries), found

    with asyncio.Runner() as runner:
        connection = runner.run(asyncpg.connect(url))
        runner.run(pgvector.asyncpg.register_vector(connection))
        yield lambda queries: runner.run(search(queries))
        runner.run(connection.close())


@contextmanager
def with_sqlalchemy(url, table):
    """The ORM on psycopg, in the transaction that a session opens."""

    class Item(orm.declarative_base()):
        __tablename__ = table
        id = orm.mapped_column(sqlalchemy.BigInteger, primary_key=True)
        embedding = orm.mapped_column(pgvector.sqlalchemy.Vector())

    def search(query):
        return session.scalars(
            sqlalchemy.select(Item.id).order_by(Item.embedding.cosine_distance(query)).limit(10)
        ).all()

    engine = sqlalchemy.create_engine(url.replace("postgresql", "postgresql+psycopg"))
    with orm.Session(engine) as session:
        yield lambda queries: timed(search, queries)
    engine.dispose()


@contextmanager
def with_node_postgres(url, table):
    """An unnamed statement with the vector as text, as pgvector-node sends it."""
    command = ["node", NODE_CLIENT, url, SEARCH.format(table, "$1")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:

        def search(queries):
            print(json.dumps([*map(text_of, queries)]), file=node.stdin, flush=True)
            return json.loads(node.stdout.readline())

        yield search
        node.stdin.close()


OTHERS = {
    "as a literal": literal,
    "asyncpg": with_asyncpg,
    "SQLAlchemy": with_sqlalchemy,
    "node-postgres": with_node_postgres,
}
