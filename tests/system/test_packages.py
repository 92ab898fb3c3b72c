"""Vector stores from PyPI, unmodified, make their own tables through the proxy and are then accelerated."""

import os
from contextlib import ExitStack

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support import rig
from tests.support.items import accelerated_count, reasons
from weproxy.postgres.upstream import connect

pytestmark = pytest.mark.newest_postgres_only

os.environ["HAYSTACK_TELEMETRY_ENABLED"] = "False"
ROWS, WIDTH = 400, 300


@pytest.fixture(scope="module")
def shop(cluster, new_database, start_proxy):
    """These packages expect pgvector in the schema public, and some a superuser."""
    url = cluster.url(conninfo_to_dict(new_database(with_pgvector=False))["dbname"])
    with connect(url) as admin:
        admin.execute("CREATE EXTENSION vector")
    return start_proxy(url, always_accelerate=True, auto_attach=["*"])


@pytest.fixture
def rows(real_vectors):
    """Each is a word, its vector and its group."""
    words, vectors = real_vectors
    return [(words[row], vectors[row].tolist(), f"g{row % 4}") for row in range(1000, 1000 + ROWS)]


@pytest.fixture
def check(shop, real_vectors, rows):
    """Takes a function from a vector to the five nearest words of group g1."""
    members = [(word, vector) for word, vector, group in rows if group == "g1"]

    def nearest(query):
        def cosine(vector):
            return float(query @ vector) / sum(x * x for x in vector) ** 0.5

        return [word for word, _ in sorted(members, key=lambda member: -cosine(member[1]))[:5]]

    def check_search(search):
        def is_served(query):
            before = accelerated_count(shop.url)
            return search(query.tolist()), accelerated_count(shop.url) > before

        rig.wait_until(lambda: is_served(real_vectors[1][2000])[1], 20)
        queries = real_vectors[1][2001:2009]
        assert [*map(is_served, queries)] == [(nearest(query), True) for query in queries], reasons(shop.url)

    return check_search


def test_llamaindex(shop, rows, check):
    from llama_index.core.schema import TextNode
    from llama_index.core.vector_stores import MetadataFilter, MetadataFilters, VectorStoreQuery
    from llama_index.vector_stores.postgres import PGVectorStore

    login = conninfo_to_dict(shop.url)
    store = PGVectorStore.from_params(database=login.pop("dbname"), table_name="nodes", embed_dim=WIDTH, **login)
    store.add([TextNode(text=word, embedding=vector, metadata={"group": group}) for word, vector, group in rows])
    filters = MetadataFilters(filters=[MetadataFilter(key="group", value="g1")])
    check(lambda q: [node.text for node in store.query(VectorStoreQuery(q, 5, filters=filters)).nodes])


def test_haystack(shop, rows, check):
    from haystack import Document
    from haystack.utils import Secret
    from haystack_integrations.components.retrievers.pgvector import PgvectorEmbeddingRetriever
    from haystack_integrations.document_stores.pgvector import PgvectorDocumentStore

    store = PgvectorDocumentStore(
        connection_string=Secret.from_token(shop.url), embedding_dimension=WIDTH, search_strategy="hnsw"
    )
    store.write_documents([Document(content=word, embedding=v, meta={"group": group}) for word, v, group in rows])
    filters = {"field": "meta.group", "operator": "==", "value": "g1"}
    retriever = PgvectorEmbeddingRetriever(document_store=store, filters=filters, top_k=5)
    check(lambda q: [document.content for document in retriever.run(q)["documents"]])


def test_vecs(shop, rows, check):
    import vecs

    with vecs.create_client(shop.url) as client:
        collection = client.get_or_create_collection("words", dimension=WIDTH)
        collection.upsert([(word, vector, {"group": group}) for word, vector, group in rows])
        collection.create_index()
        check(lambda q: collection.query(q, limit=5, filters={"group": {"$eq": "g1"}}))


def test_langgraph_store(shop, rows, check):
    from langgraph.store.base import PutOp
    from langgraph.store.postgres import PostgresStore

    vectors = {word: vector for word, vector, _ in rows}
    index = {"dims": WIDTH, "fields": ["text"], "embed": lambda texts: [vectors[text] for text in texts]}
    with ExitStack() as stack:
        store = stack.enter_context(PostgresStore.from_conn_string(shop.url, index=index))
        store.setup()
        store.batch([PutOp((group, "notes"), f"key{n}", {"text": word}) for n, (word, _, group) in enumerate(rows)])

        def search(query):
            vectors["asked"] = query
            return [item.value["text"] for item in store.search(("g1",), query="asked", limit=5)]

        check(search)
