"""The schemas and searches of 24 open-source applications, after their sources and with names of our own.

Each table is filled from `source`, whose tenants t0, t1, t2 and t3 hold 50%, 20%, 10% and 1.5% of the rows.
"""

import hashlib
import json
import uuid
from contextlib import contextmanager
from dataclasses import dataclass

import psycopg

from tests.support.items import text_of
from weproxy.postgres.upstream import connect
from weproxy.postgres.vectors import encode_vector

# As PostgREST calls a function: its arguments come as one JSON object.
RPC = """
    WITH pgrst_source AS (
      SELECT "pgrst_call".* FROM (SELECT %(body)s::json AS json_data) pgrst_payload,
      LATERAL (SELECT {names} FROM json_to_record(pgrst_payload.json_data) AS _({definitions}) LIMIT 1) pgrst_body,
      LATERAL "public"."{function}"({arguments}) pgrst_call)
    SELECT null::bigint AS total_result_set, pg_catalog.count(_postgrest_t) AS page_total,
           coalesce(json_agg(_postgrest_t), '[]')::text AS body,
           nullif(current_setting('response.status', true), '') AS response_status
    FROM (SELECT "record".* FROM "pgrst_source" AS "record") _postgrest_t
"""


def rpc(function, **types):
    return RPC.format(
        function=function,
        names=", ".join(f'"{name}"' for name in types),
        definitions=", ".join(f'"{name}" {kind}' for name, kind in types.items()),
        arguments=", ".join(f'"{name}" := pgrst_body."{name}"' for name in types),
    )


def uuid_of(tenant):
    return uuid.UUID(hashlib.md5(tenant.encode()).hexdigest())


@dataclass(frozen=True)
class Application:
    name: str
    schema: str  # {width} is that of the vectors
    search: str
    values: dict | None = None
    before: str = ""  # it runs first, in the same transaction
    is_literal: bool = False  # the client puts the values into the text
    is_approximate: bool = False  # it ships a vector index that its search can use

    def statement(self, connection, vector):
        values = {"q": text_of(vector), **(self.values or {})}
        if "%(body)s" in self.search:
            values = {"body": json.dumps({**values, "q": vector.tolist()})}
        sql = self.search.replace("%(array)s", f"ARRAY{vector.tolist()}").replace("{width}", str(len(vector)))
        return (psycopg.ClientCursor(connection).mogrify(sql, values), None) if self.is_literal else (sql, values)

    @contextmanager
    def session(self, connection):
        if not self.before:
            yield
            return
        with connection.transaction():
            connection.execute(self.before, prepare=False)
            yield

    def run(self, connection, vector):
        with self.session(connection):
            return connection.execute(*self.statement(connection, vector)).fetchall()


APPLICATIONS = [
    Application(
        "Supabase, semantic search",
        """CREATE TABLE articles (id bigint PRIMARY KEY, content text, embedding vector({width}));
           INSERT INTO articles SELECT n, body, v FROM source;
           CREATE FUNCTION match_articles(q vector({width}), threshold float, most int) RETURNS SETOF articles
           LANGUAGE sql AS $$
             SELECT * FROM articles WHERE articles.embedding <=> q < 1 - threshold
             ORDER BY articles.embedding <=> q ASC LIMIT least(most, 200);
           $$""",
        rpc("match_articles", q="vector", threshold="double precision", most="integer"),
        {"threshold": 0.2, "most": 10},
    ),
    Application(
        "Supabase, LangChain template",
        """CREATE TABLE documents (id bigint PRIMARY KEY, content text, metadata jsonb, embedding vector({width}));
           INSERT INTO documents SELECT n, body, attrs, v FROM source;
           CREATE FUNCTION match_documents(q vector({width}), most int DEFAULT NULL, filter jsonb DEFAULT '{{}}')
           RETURNS TABLE (id bigint, content text, metadata jsonb, similarity float) LANGUAGE plpgsql AS $$
           #variable_conflict use_column
           BEGIN
             RETURN QUERY SELECT id, content, metadata, 1 - (documents.embedding <=> q) AS similarity FROM documents
             WHERE metadata @> filter ORDER BY documents.embedding <=> q LIMIT most;
           END; $$""",
        rpc("match_documents", q="vector", most="integer", filter="jsonb"),
        {"most": 4, "filter": {"tenant": "t2"}},
    ),
    Application(
        "Supabase, hybrid search",
        """CREATE TABLE passages (id bigint PRIMARY KEY, content text, embedding vector({width}),
                                  fts tsvector GENERATED ALWAYS AS (to_tsvector('english', content)) STORED);
           INSERT INTO passages SELECT n, body, v FROM source;
           CREATE INDEX ON passages USING gin (fts); CREATE INDEX ON passages USING hnsw (embedding vector_ip_ops);
           CREATE FUNCTION hybrid_search(words text, q vector({width}), most int, smoothing int = 50)
           RETURNS TABLE (id bigint) LANGUAGE sql AS $$
             WITH lexical AS (
               SELECT id, row_number() OVER (ORDER BY ts_rank_cd(fts, websearch_to_tsquery(words)) DESC, id) AS rank_ix
               FROM passages WHERE fts @@ websearch_to_tsquery(words) ORDER BY rank_ix LIMIT least(most, 30) * 2
             ), semantic AS (
               SELECT id, row_number() OVER (ORDER BY embedding <#> q) AS rank_ix
               FROM passages ORDER BY rank_ix LIMIT least(most, 30) * 2)
             SELECT passages.id FROM lexical FULL OUTER JOIN semantic ON lexical.id = semantic.id
             JOIN passages ON coalesce(lexical.id, semantic.id) = passages.id
             ORDER BY coalesce(1.0 / (smoothing + lexical.rank_ix), 0)
                    + coalesce(1.0 / (smoothing + semantic.rank_ix), 0) DESC, 1
             LIMIT least(most, 30)
           $$""",
        rpc("hybrid_search", words="text", q="vector", most="integer"),
        {"words": "w17", "most": 10},
        is_approximate=True,
    ),
    Application(
        "Supabase, RAG with permissions",
        """CREATE TABLE files (id bigint PRIMARY KEY, owner_id text NOT NULL);
           CREATE TABLE sections (id bigint PRIMARY KEY, file_id bigint NOT NULL REFERENCES files, content text,
                                  embedding vector({width}));
           INSERT INTO files SELECT n, tenant FROM source WHERE n < 200;
           INSERT INTO sections SELECT n, n % 200, body, v FROM source;
           ALTER TABLE sections ENABLE ROW LEVEL SECURITY; GRANT SELECT ON files, sections TO reader;
           CREATE POLICY own_files ON sections FOR SELECT TO reader
           USING (file_id IN (SELECT id FROM files WHERE owner_id = current_setting('app.person')))""",
        "SELECT id, content FROM sections WHERE embedding <#> %(q)s < -0.6 ORDER BY embedding <#> %(q)s",
        before="SET LOCAL ROLE reader; SET LOCAL app.person = 't0'",
    ),
    Application(
        "vecs",
        """CREATE TABLE collection (id varchar PRIMARY KEY, vec vector({width}) NOT NULL, metadata jsonb NOT NULL);
           INSERT INTO collection SELECT n, v, attrs FROM source;
           CREATE INDEX ON collection USING gin (metadata jsonb_path_ops)""",
        """SELECT public.collection.id FROM public.collection
           WHERE (public.collection.metadata -> 'tenant') = CAST(%(tenant)s AS JSONB)
           ORDER BY public.collection.vec <=> %(q)s LIMIT 10""",
        {"tenant": '"t1"'},
        before="SET LOCAL ivfflat.probes = 10; SET LOCAL hnsw.ef_search = 40",
        is_literal=True,
    ),
    Application(
        "LlamaIndex",
        """CREATE TABLE data_nodes (id bigserial PRIMARY KEY, text varchar NOT NULL, metadata_ json, node_id varchar,
                                    embedding vector({width}));
           INSERT INTO data_nodes SELECT n, body, attrs::json, n, v FROM source""",
        """SELECT public.data_nodes.id, public.data_nodes.text, public.data_nodes.embedding <=> %(q)s AS distance
           FROM public.data_nodes WHERE metadata_->>'tenant' = 't0' AND (metadata_->>'year')::float >= 2005
           ORDER BY distance asc LIMIT 10""",
        is_literal=True,
    ),
    Application(
        "LangChain PGVector",
        """CREATE TABLE lc_collection (uuid uuid PRIMARY KEY, name varchar);
           CREATE TABLE lc_embedding (id varchar PRIMARY KEY, collection_id uuid REFERENCES lc_collection,
                                      embedding vector, document varchar, cmetadata jsonb);
           INSERT INTO lc_collection SELECT DISTINCT md5(tenant)::uuid, tenant FROM source;
           INSERT INTO lc_embedding SELECT n, md5(tenant)::uuid, v, body, attrs FROM source;
           CREATE INDEX ON lc_embedding USING gin (cmetadata jsonb_path_ops)""",
        """SELECT lc_embedding.id, lc_embedding.document, lc_embedding.embedding <=> %(q)s AS distance
           FROM lc_embedding JOIN lc_collection ON lc_embedding.collection_id = lc_collection.uuid
           WHERE lc_embedding.collection_id = %(collection)s::UUID AND jsonb_path_match(
             lc_embedding.cmetadata, CAST(%(path)s::VARCHAR AS JSONPATH), CAST(%(variables)s::JSONB AS JSONB))
           ORDER BY distance ASC LIMIT %(k)s::INTEGER""",
        {"collection": uuid_of("t3"), "path": "$.year > $value", "variables": '{"value": 2003}', "k": 4},
    ),
    Application(
        "LangChain, old",
        """CREATE TABLE old_collection (uuid uuid PRIMARY KEY, name varchar);
           CREATE TABLE old_embedding (uuid uuid PRIMARY KEY, collection_id uuid REFERENCES old_collection,
                                       embedding vector, document varchar);
           INSERT INTO old_collection SELECT DISTINCT md5(tenant)::uuid, tenant FROM source;
           INSERT INTO old_embedding SELECT md5(n::text)::uuid, md5(tenant)::uuid, v, body FROM source""",
        """SELECT old_embedding.uuid, old_embedding.document, old_embedding.embedding <=> %(q)s AS distance
           FROM old_embedding JOIN old_collection ON old_embedding.collection_id = old_collection.uuid
           WHERE old_embedding.collection_id = %(collection)s::uuid ORDER BY distance ASC LIMIT 4""",
        {"collection": str(uuid_of("t0"))},
        is_literal=True,
    ),
    Application(
        "LangChain PGVectorStore",
        """CREATE TABLE store (langchain_id uuid PRIMARY KEY, content text, embedding vector({width}) NOT NULL);
           INSERT INTO store SELECT md5(n::text)::uuid, body, v FROM source""",
        """SELECT "langchain_id", "content", cosine_distance("embedding", %(q)s) as distance FROM "public"."store"
           ORDER BY "embedding" <=> %(q)s LIMIT %(k)s""",
        {"k": 4},
    ),
    Application(
        "n8n",
        """CREATE TABLE n8n_vectors (id uuid PRIMARY KEY, text text, metadata jsonb, embedding vector);
           INSERT INTO n8n_vectors SELECT md5(n::text)::uuid, body, attrs, v FROM source""",
        """SELECT *, "embedding" <=> %(q)s as "_distance" FROM n8n_vectors WHERE metadata->>'tenant' = %(tenant)s
           ORDER BY "_distance" ASC LIMIT %(k)s""",
        {"tenant": "t0", "k": 4},
    ),
    Application(
        "LangGraph store",
        """CREATE TABLE memories (prefix text, key text, value jsonb NOT NULL, ttl_minutes int, expires_at timestamptz,
                                  PRIMARY KEY (prefix, key));
           CREATE TABLE memory_vectors (prefix text, key text, field_name text, embedding vector({width}),
                                        PRIMARY KEY (prefix, key, field_name),
                                        FOREIGN KEY (prefix, key) REFERENCES memories ON DELETE CASCADE);
           INSERT INTO memories SELECT tenant || '.notes', n, attrs FROM source;
           INSERT INTO memory_vectors SELECT tenant || '.notes', n, 'text', v FROM source;
           CREATE INDEX ON memories (prefix text_pattern_ops);
           CREATE INDEX ON memory_vectors USING hnsw (embedding vector_cosine_ops)""",
        """WITH results AS (
             WITH scored AS (
               SELECT m.prefix, m.key, m.value, mv.embedding <=> %(q)s::vector AS distance
               FROM memories m JOIN memory_vectors mv ON m.prefix = mv.prefix AND m.key = mv.key
               WHERE m.prefix LIKE %(prefix)s ORDER BY mv.embedding <=> %(q)s::vector ASC LIMIT %(wide)s)
             SELECT prefix, key, value, 1 - distance AS score
             FROM (SELECT DISTINCT ON (prefix, key) * FROM scored ORDER BY prefix, key, distance) firsts
             ORDER BY score DESC LIMIT %(k)s OFFSET %(skip)s
           ), refreshed AS (
             UPDATE memories m SET expires_at = now() + m.ttl_minutes * interval '1 minute' FROM results r
             WHERE m.prefix = r.prefix AND m.key = r.key AND m.ttl_minutes IS NOT NULL)
           SELECT * FROM results""",
        {"prefix": "t2.%", "wide": 21, "k": 10, "skip": 0},
        is_approximate=True,
    ),
    Application(
        "Haystack",
        """CREATE TABLE haystack (id varchar(128) PRIMARY KEY, embedding vector({width}), content text, meta jsonb);
           INSERT INTO haystack SELECT n, v, body, attrs FROM source""",
        """SELECT *, 1 - (embedding <=> %(q)s) AS score FROM "public"."haystack" WHERE meta->>'tenant' = %(tenant)s
           ORDER BY embedding <=> %(q)s ASC LIMIT 10""",
        {"tenant": "t1"},
        is_literal=True,
    ),
    Application(
        "Open WebUI",
        """CREATE TABLE chunk (id text PRIMARY KEY, vector vector({width}), collection_name text NOT NULL, text text);
           INSERT INTO chunk SELECT n, v, tenant, body FROM source; CREATE INDEX ON chunk (collection_name);
           CREATE INDEX ON chunk USING ivfflat (vector vector_cosine_ops) WITH (lists = 100)""",
        """SELECT asked.qid, result.id, result.text, result.distance
           FROM (VALUES (0, CAST(%(array)s AS VECTOR({width})))) AS asked (qid, q_vector) JOIN LATERAL (
             SELECT chunk.id AS id, chunk.text AS text, chunk.vector <=> asked.q_vector AS distance FROM chunk
             WHERE chunk.collection_name = %(name)s ORDER BY chunk.vector <=> asked.q_vector LIMIT 10) AS result ON true
           ORDER BY asked.qid, result.distance""",
        {"name": "t2"},
        is_literal=True,
        is_approximate=True,
    ),
    Application(
        "Immich",
        """CREATE TABLE asset (id uuid PRIMARY KEY, "ownerId" uuid NOT NULL, "deletedAt" timestamptz, visible bool);
           CREATE TABLE smart_search ("assetId" uuid PRIMARY KEY REFERENCES asset, embedding vector({width}) NOT NULL);
           INSERT INTO asset SELECT md5(n::text)::uuid, md5(tenant)::uuid, NULL, true FROM source;
           INSERT INTO smart_search SELECT md5(n::text)::uuid, v FROM source; CREATE INDEX ON asset ("ownerId");
           CREATE INDEX ON smart_search USING hnsw (embedding vector_cosine_ops)""",
        """select "asset".* from "asset" inner join "smart_search" on "asset"."id" = "smart_search"."assetId"
           where "asset"."ownerId" = any (%(owners)s::uuid[]) and "asset"."visible" = %(shown)s
             and "asset"."deletedAt" is null
           order by smart_search.embedding <=> %(q)s limit %(k)s offset %(skip)s""",
        {"owners": [uuid_of("t0")], "shown": True, "k": 101, "skip": 0},
        before="set local vchordrq.probes = 1",
        is_approximate=True,
    ),
    Application(
        "Dify",
        """CREATE TABLE embedding_set (id uuid PRIMARY KEY, text text NOT NULL, meta jsonb NOT NULL,
                                       embedding vector({width}) NOT NULL);
           INSERT INTO embedding_set SELECT md5(n::text)::uuid, body, attrs, v FROM source;
           CREATE INDEX ON embedding_set USING hnsw (embedding vector_cosine_ops)""",
        """SELECT meta, text, embedding <=> %(q)s AS distance FROM embedding_set
           WHERE meta->>'tenant' IN ('t1', 't2') ORDER BY distance LIMIT 4""",
        is_literal=True,
        is_approximate=True,
    ),
    Application(
        "mem0",
        """CREATE TABLE mem0 (id uuid PRIMARY KEY, vector vector({width}), payload jsonb);
           INSERT INTO mem0 SELECT md5(n::text)::uuid, v, attrs FROM source;
           CREATE INDEX ON mem0 USING hnsw (vector vector_cosine_ops)""",
        """SELECT id, vector <=> %(q)s::vector AS distance, payload FROM mem0 WHERE payload->>%(field)s = %(user)s
           ORDER BY distance LIMIT %(k)s""",
        {"field": "tenant", "user": "t3", "k": 20},
        is_approximate=True,
    ),
    Application(
        "LightRAG",
        """CREATE TABLE rag_chunks (id varchar(255), workspace varchar(255), content text,
                                    content_vector vector({width}), created timestamp(0) DEFAULT now(),
                                    PRIMARY KEY (workspace, id));
           INSERT INTO rag_chunks SELECT row_number() OVER (PARTITION BY tenant), tenant, body, v FROM source;
           CREATE INDEX ON rag_chunks (id); CREATE INDEX ON rag_chunks USING hnsw (content_vector vector_cosine_ops)""",
        """SELECT c.id, c.content, EXTRACT(EPOCH FROM c.created)::BIGINT AS created_at FROM rag_chunks c
           WHERE c.workspace = %(workspace)s AND c.content_vector <=> %(q)s::vector < %(most)s
           ORDER BY c.content_vector <=> %(q)s::vector LIMIT %(k)s""",
        {"workspace": "t1", "most": 0.8, "k": 20},
        is_approximate=True,
    ),
    Application(
        "Spring AI",
        """CREATE TABLE vector_store (id uuid PRIMARY KEY, content text, metadata json, embedding vector({width}));
           INSERT INTO vector_store SELECT md5(n::text)::uuid, body, attrs::json, v FROM source;
           CREATE INDEX ON vector_store USING hnsw (embedding vector_cosine_ops)""",
        """SELECT id, content, embedding <=> %(q)s AS distance FROM public.vector_store
           WHERE embedding <=> %(q)s < %(most)s AND metadata::jsonb @@ '$.tenant == "t3"'::jsonpath
           ORDER BY distance LIMIT %(k)s""",
        {"most": 1.0, "k": 4},
        is_approximate=True,
    ),
    Application(
        "pgai vectorizer",
        """CREATE TABLE blog (id int PRIMARY KEY, title text);
           CREATE TABLE blog_store (embedding_uuid uuid PRIMARY KEY, id int NOT NULL, chunk_seq int NOT NULL,
                                    chunk text NOT NULL, embedding vector({width}) NOT NULL, UNIQUE (id, chunk_seq));
           INSERT INTO blog SELECT n / 5, body FROM source WHERE n % 5 = 0;
           INSERT INTO blog_store SELECT md5(n::text)::uuid, n / 5, n % 5, body, v FROM source;
           CREATE VIEW blog_embedding AS SELECT t.embedding_uuid, t.chunk_seq, t.chunk, t.embedding, t.id, s.title
           FROM blog_store t LEFT JOIN blog s ON t.id = s.id""",
        "SELECT id, title, chunk, embedding <=> %(q)s AS distance FROM blog_embedding ORDER BY distance LIMIT 10",
    ),
    Application(
        "Rails neighbor",
        """CREATE TABLE products (id bigserial PRIMARY KEY, name text, embedding vector({width}));
           INSERT INTO products SELECT n, body, v FROM source""",
        """SELECT "products"."id", "products"."name", "products"."embedding" <=> %(q)s AS neighbor_distance
           FROM "products" WHERE "products"."id" != 17 AND "products"."embedding" IS NOT NULL
           ORDER BY "products"."embedding" <=> %(q)s LIMIT 5""",
        is_literal=True,
    ),
    Application(
        "Drizzle guide",
        """CREATE TABLE guides (id serial PRIMARY KEY, title text NOT NULL, embedding vector({width}));
           INSERT INTO guides SELECT n, body, v FROM source;
           CREATE INDEX ON guides USING hnsw (embedding vector_cosine_ops)""",
        """select "title", 1 - ("embedding" <=> %(q)s) from "guides"
           where 1 - ("guides"."embedding" <=> %(q)s) > %(least)s
           order by 1 - ("guides"."embedding" <=> %(q)s) desc limit %(k)s""",
        {"least": 0.2, "k": 4},
    ),
    Application(
        "Discourse AI",
        """CREATE TABLE topic_embeddings (topic_id bigint NOT NULL, model_id bigint NOT NULL, strategy_id int NOT NULL,
                                          embeddings halfvec NOT NULL);
           INSERT INTO topic_embeddings SELECT n, 1, 1, v FROM source;
           CREATE UNIQUE INDEX ON topic_embeddings (model_id, strategy_id, topic_id);
           CREATE INDEX ON topic_embeddings USING hnsw ((binary_quantize(embeddings)::bit({width})) bit_hamming_ops)
           WHERE model_id = 1 AND strategy_id = 1""",
        """WITH candidates AS (
             SELECT topic_id, embeddings::halfvec({width}) AS embeddings FROM topic_embeddings
             WHERE model_id = 1 AND strategy_id = 1
             ORDER BY binary_quantize(embeddings)::bit({width}) <~> binary_quantize(%(q)s::halfvec({width})) LIMIT 40)
           SELECT topic_id, embeddings::halfvec({width}) <=> %(q)s::halfvec({width}) AS distance FROM candidates
           ORDER BY embeddings::halfvec({width}) <=> %(q)s::halfvec({width}) LIMIT 20 OFFSET 0""",
        is_literal=True,
        is_approximate=True,
    ),
    Application(
        "Khoj",
        """CREATE TABLE entry (id bigserial PRIMARY KEY, user_id text, agent_id bigint,
                               embeddings vector NOT NULL, raw text);
           INSERT INTO entry SELECT n, tenant, nullif(n % 500, 0) / 499, v, body FROM source;
           CREATE INDEX ON entry (user_id); CREATE INDEX ON entry (agent_id)""",
        """SELECT "entry"."id", "entry"."raw", ("entry"."embeddings" <=> %(q)s) AS "distance" FROM "entry"
           WHERE (("entry"."user_id" = 't2' OR "entry"."agent_id" = 1) AND ("entry"."embeddings" <=> %(q)s) <= 0.9)
           ORDER BY 3 ASC LIMIT 10""",
        is_literal=True,
    ),
    Application(
        "AnythingLLM",
        """CREATE TABLE llm_vectors (id uuid PRIMARY KEY, namespace text, embedding vector({width}), metadata jsonb);
           INSERT INTO llm_vectors SELECT md5(n::text)::uuid, tenant, v, attrs FROM source""",
        """SELECT embedding <=> %(q)s AS _distance, metadata FROM "llm_vectors" WHERE namespace = %(namespace)s
           ORDER BY _distance ASC LIMIT %(k)s""",
        {"namespace": "t3", "k": 4},
    ),
]


def tenant_of(row):
    """Spread evenly over the rows."""
    place = row * 77 % 200
    return next((f"t{n}" for n, end in enumerate((100, 140, 160, 163)) if place < end), f"other{place}")


def create(url, vectors, applications=APPLICATIONS):
    with connect(url) as connection:
        connection.execute("CREATE TABLE source (n int, tenant text, body text, attrs jsonb, v vector)")
        with connection.cursor().copy("COPY source FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["int4", "text", "text", "jsonb", "bytea"])
            for row, vector in enumerate(vectors):
                attrs = {"tenant": tenant_of(row), "year": 2000 + row % 29}
                copy.write_row([row, attrs["tenant"], f"row {row} w{row % 101}", attrs, encode_vector(vector, False)])
        connection.execute("SET maintenance_work_mem = '512MB'")
        for application in applications:
            connection.execute(application.schema.format(width=vectors.shape[1]))
        connection.execute("DROP TABLE source")
        connection.execute("VACUUM ANALYZE")
