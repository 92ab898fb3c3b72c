"""pgvector's own packages and LangChain, unmodified, are accelerated and get the same rows."""

import asyncio
from contextlib import contextmanager

import asyncpg
import django
import pgvector.asyncpg
import pgvector.django
import pgvector.psycopg
import pgvector.sqlalchemy
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connection as django_connection
from django.db import models
from langchain_core.embeddings import Embeddings
from langchain_postgres import PGEngine, PGVector, PGVectorStore
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import orm

from tests.support.helpers import UNHINTED
from tests.support.items import TOP_10, Searcher, accelerated, attach, open_shop, text_of


@pytest.fixture(scope="module")
def shop(cluster, new_database, real_vectors, tmp_path_factory):
    url = new_database()
    with Searcher(cluster.url()) as admin:
        admin.execute(f"ALTER DATABASE {conninfo_to_dict(url)['dbname']} SET log_min_messages = debug1")
    with open_shop(url, real_vectors, 3000, tmp_path_factory.mktemp("cache")) as running:
        running.server_log = cluster.log
        yield running


@pytest.fixture
def client(shop):
    with Searcher(shop.url) as connection:
        yield connection


@pytest.fixture
def vector(real_vectors):
    return real_vectors[1][-1]


@pytest.fixture
def top_10(client, vector):
    return [key for (key,) in client.plain(TOP_10, [text_of(vector)])]


@contextmanager
def served_by_shortlists(shop, statements):
    """These clients show no notices, so the server's log tells whether Postgres had to search after all."""
    before = shop.server_log.read_text().count(UNHINTED)
    with accelerated(shop.url, statements):
        yield
    assert shop.server_log.read_text().count(UNHINTED) == before


def test_psycopg(client, vector, top_10):
    pgvector.psycopg.register_vector(client.connection)
    for placeholder in ("%s", "%b", "%t"):
        for _ in range(7):  # the sixth is prepared
            rows = client.served(
                f"SELECT id, embedding FROM items ORDER BY embedding <=> {placeholder} LIMIT 10", [vector]
            )
            assert [key for key, _ in rows] == top_10


def test_asyncpg(shop, vector, top_10):
    async def search():
        connection = await asyncpg.connect(shop.url)
        await pgvector.asyncpg.register_vector(connection, schema="Ext")
        sql = "SELECT id FROM items ORDER BY embedding <=> $1 LIMIT $2"
        results = [await connection.fetch(sql, vector, 10) for _ in range(2)]
        async with connection.transaction():
            results.append([row async for row in connection.cursor(sql, vector, 10, prefetch=3)])
        await connection.close()
        return [[row["id"] for row in rows] for rows in results]

    with served_by_shortlists(shop, 3):
        assert asyncio.run(search()) == [top_10] * 3


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy(shop, vector, top_10, driver):
    class Item(orm.declarative_base()):
        __tablename__ = "items"
        id = orm.mapped_column(sqlalchemy.BigInteger, primary_key=True)
        embedding = orm.mapped_column(pgvector.sqlalchemy.Vector(300))

    engine = sqlalchemy.create_engine(shop.url.replace("postgresql", f"postgresql+{driver}"))
    distance = Item.embedding.cosine_distance(vector)
    with orm.Session(engine) as session, served_by_shortlists(shop, 2):
        for order in (distance, (1 - distance).desc()):
            items = session.scalars(sqlalchemy.select(Item).where(distance < 0.9).order_by(order).limit(10))
            assert [item.id for item in items] == top_10
    engine.dispose()


def test_django(shop, vector, top_10):
    login = conninfo_to_dict(shop.url)
    names = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
    database = {"ENGINE": "django.db.backends.postgresql"} | {name: login[key] for name, key in names.items()}
    settings.configure(DATABASES={"default": database})
    django.setup()

    class Item(models.Model):
        embedding = pgvector.django.VectorField(dimensions=300)

        class Meta:
            app_label, db_table = "shop", "items"

    distance = pgvector.django.CosineDistance("embedding", vector)
    with served_by_shortlists(shop, 2):
        assert [item.id for item in Item.objects.order_by(distance)[:10]] == top_10
        assert [item.id for item in Item.objects.annotate(d=distance).filter(d__lt=0.9).order_by("d")[2:10]] == top_10[
            2:
        ]
    django_connection.close()


class Lookup(Embeddings):
    def __init__(self, words, vectors):
        self._vectors = dict(zip(words, vectors, strict=True))

    def embed_documents(self, texts):
        return [*map(self.embed_query, texts)]

    def embed_query(self, text):
        return self._vectors[text].tolist()


def test_langchain_pgvector(shop, client, real_vectors):
    def store(url):
        return PGVector(
            Lookup(*real_vectors), connection=url.replace("postgresql", "postgresql+psycopg"), create_extension=False
        )

    def search(store):
        filters = (None, {"lang": "de"}, {"year": {"$gte": 2005}}, {"lang": {"$in": ["de", "en"]}})
        return [store.similarity_search_with_score(real_vectors[0][-1], 4, filter) for filter in filters]

    proxied = store(shop.url)
    proxied.add_texts(["dog"], [{"lang": "en"}])
    client.execute("""INSERT INTO langchain_pg_embedding SELECT i.id, uuid, embedding, meta->>'word', meta
                      FROM items i, langchain_pg_collection; ANALYZE""")
    attach(shop.database, "langchain_pg_embedding.embedding")
    client.await_mirror(TOP_10.replace("items", "langchain_pg_embedding"), [text_of(real_vectors[1][0])])
    expected = search(store(shop.database))
    with served_by_shortlists(shop, 4):
        assert search(proxied) == expected
    assert all(len(documents) == 4 for documents in expected)


def test_langchain_pgvectorstore(shop, client, real_vectors, request):
    def store(url):
        return PGVectorStore.create_sync(engine(url), Lookup(*real_vectors), "documents")

    def engine(url):
        made = PGEngine.from_connection_string(url.replace("postgresql", "postgresql+asyncpg"))
        request.addfinalizer(lambda: asyncio.run(made.close()))
        return made

    engine(shop.url).init_vectorstore_table("documents", 300)
    client.execute("INSERT INTO documents SELECT gen_random_uuid(), meta->>'word', embedding, meta FROM items; ANALYZE")
    attach(shop.database, "documents.embedding")
    client.await_mirror("SELECT FROM documents ORDER BY embedding <=> %s LIMIT 4", [text_of(real_vectors[1][0])])
    expected = store(shop.database).similarity_search_with_score(real_vectors[0][-1])
    with served_by_shortlists(shop, 1):
        assert store(shop.url).similarity_search_with_score(real_vectors[0][-1]) == expected
    assert len(expected) == 4
