"""Large changes are followed without a new copy of the table."""

from functools import partial

import numpy as np
import pytest

from tests.support import forking, injections, rig
from tests.support.helpers import LAST_VERSION, Client
from tests.support.items import TOP_10, Searcher, accelerated, attach, copy_rows, create_items, find_pgvector, text_of
from tests.support.rig import wait_until

pytestmark = pytest.mark.slow

ROWS, WIDTH = 12_000, 32
NEAREST = "SELECT id FROM items ORDER BY embedding <=> %s::vector, id LIMIT 20"
TURN = "UPDATE items SET embedding = (embedding::real[])[2:] || (embedding::real[])[1] WHERE {}"
PARTITIONED = """
    ALTER TABLE items RENAME TO original;
    CREATE TABLE items (LIKE original, PRIMARY KEY (id, category)) PARTITION BY RANGE (category);
    CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (5);
    CREATE TABLE high PARTITION OF items FOR VALUES FROM (5) TO (10) PARTITION BY HASH (id);
    CREATE TABLE high_0 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 0);
    CREATE TABLE high_1 PARTITION OF high FOR VALUES WITH (MODULUS 2, REMAINDER 1);
    INSERT INTO items TABLE original; ANALYZE
"""
NEW = """CREATE TABLE new (embedding vector(32), meta jsonb, category int NOT NULL, id bigint NOT NULL);
         INSERT INTO new SELECT embedding, meta, 10, {} FROM original WHERE {};
         ALTER TABLE items ATTACH PARTITION new FOR VALUES FROM (10) TO (11)"""
CHANGES = {  # each with the partitions that must be read again
    "a table's grant": ("GRANT SELECT ON items TO reader", 0),
    "a grant of columns": ("GRANT SELECT (id, embedding, meta) ON items TO reader", 0),
    "a change that is rolled back": ("BEGIN; ALTER TABLE items RENAME embedding TO other; ROLLBACK", 0),
    "an empty partition": ("CREATE TABLE new PARTITION OF items FOR VALUES FROM (10) TO (11)", 1),
    "a full partition": (NEW.format("-id - 1", "true"), 1),
    "a partition that repeats keys": (NEW.format("id + 1", "id < 60"), 1),
    "a dropped partition": ("DROP TABLE high", 0),
    "a truncated partition": ("TRUNCATE low; INSERT INTO low SELECT * FROM original WHERE category = 1", 1),
    "a partition that is changed while detached": (
        f"""ALTER TABLE items DETACH PARTITION low; {TURN.format("true").replace("items", "low")};
            ALTER TABLE items ATTACH PARTITION low FOR VALUES FROM (0) TO (5)""",
        1,
    ),
}


@pytest.fixture(scope="module")
def vectors(real_vectors):
    return real_vectors[1][:, :WIDTH].copy()


@pytest.fixture
def url(new_database, real_vectors, vectors):
    create_items(url := find_pgvector(new_database()), real_vectors[0][:ROWS], vectors[:ROWS])
    return url


@pytest.fixture
def writer(url):
    with Client(url) as connection:
        yield connection


def agree(proxy, vectors, clients=1):
    """Clients go to the workers in turn."""
    for _ in range(clients):
        with Searcher(proxy.url) as client:
            client.await_mirror(NEAREST, [text_of(vectors[0])])
            for vector in vectors[[3, 50, 7000, 15_000]]:
                client.same(NEAREST, [text_of(vector)])


def test_any_number_of_rows_is_followed_and_the_workers_share_the_segments(url, writer, vectors, start_own_proxy):
    attach(url)
    proxy = start_own_proxy(url, always_accelerate=True, workers=2)
    copy_rows(
        writer.connection,
        "items",
        ((ROWS + row, 0, {}, vectors[row % 20_000] + row // 20_000) for row in range(50_000)),
    )
    agree(proxy, vectors, 2)
    for sql in (
        TURN.format("id % 4 = 0"),
        "UPDATE items SET embedding = NULL WHERE id % 3 = 0",
        "DELETE FROM items WHERE id > 9000",
    ):
        writer.execute(sql)
        agree(proxy, vectors, 2)
    rows = writer.value("SELECT count(*) FROM items")
    wait_until(lambda: sum(path.stat().st_size for path in proxy.cache.glob("*/*")) < 1.5 * rows * (5 * WIDTH + 40))
    assert len(proxy.events("mirroring")) == 1


def test_an_update_of_another_column_leaves_the_mirror_alone(url, writer, vectors, start_own_proxy):
    attach(url)
    agree(proxy := start_own_proxy(url, always_accelerate=True), vectors)
    version = writer.value(LAST_VERSION)
    writer.execute("UPDATE items SET category = category + 1")
    agree(proxy, vectors)
    assert writer.value(LAST_VERSION) == version


def test_a_kept_filter_gives_way_while_many_rows_change(url, writer, vectors, start_own_proxy):
    attach(url)
    sql, query = NEAREST.replace("ORDER", "WHERE category = 3 ORDER"), [text_of(vectors[9])]
    with Searcher(start_own_proxy(url, always_accelerate=True).url) as client:
        wait_until(lambda: client.same(sql, query) and "rows kept" in client.verdict(sql, query))
        writer.execute(TURN.format("id BETWEEN 100 AND 700"))
        assert client.same(sql, query)
        assert "rows kept" in client.verdict(sql, query)
        writer.execute("UPDATE items SET meta = NULL WHERE id < 3000")
        wait_until(lambda: client.rows(sql, query) and "rows kept" not in client.verdict(sql, query))
        for _ in range(3):
            writer.execute("UPDATE items SET category = category + 1 WHERE id < 3000")
            assert client.same(sql, query)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_partitions_or_rights_costs_only_those(url, writer, vectors, start_own_proxy, change):
    sql, partitions = CHANGES[change]
    writer.execute(PARTITIONED)
    attach(url, key=["id"])
    agree(proxy := start_own_proxy(url, always_accelerate=True), vectors)
    writer.execute(f"{TURN.format('id % 7 = 3')}; UPDATE items SET category = 9 - category WHERE id = 50")
    writer.execute(sql)
    writer.execute(TURN.format("id % 11 = 6"))
    agree(proxy, vectors)
    assert len(proxy.events("mirroring")) == 1
    assert sum(event["partitions"] for event in proxy.events("mirroring partitions")) == partitions


def test_a_partition_attached_during_the_first_copy_is_read_once(url, writer, vectors, start_own_proxy):
    writer.execute(PARTITIONED)
    attach(url, key=["id"])
    late = [partial(injections.run_before_the_first_copy, url, NEW.format("-id - 1", "true"))]
    agree(start_own_proxy(url, always_accelerate=True, inject=late), vectors)
    assert writer.value("SELECT count(*) FROM new") == ROWS


def test_keys_are_searched_again_when_the_partition_that_repeats_them_is_gone(url, writer, vectors, start_own_proxy):
    writer.execute(PARTITIONED)
    attach(url, key=["id"])
    writer.execute(NEW.format("id", "id < 9000"))
    with Searcher((proxy := start_own_proxy(url, always_accelerate=True)).url) as client:
        wait_until(lambda: "too many candidates" in client.verdict(NEAREST, [text_of(vectors[0])]))
    writer.execute("DROP TABLE new")
    agree(proxy, vectors)
    assert len(proxy.events("mirroring")) == 1


def test_a_write_while_another_column_has_the_name_is_not_missed(url, writer, vectors, start_own_proxy):
    writer.execute(f"ALTER TABLE items ADD spare vector({WIDTH})")
    attach(url)
    agree(proxy := start_own_proxy(url, always_accelerate=True), vectors)
    swap = "; ".join(
        f"ALTER TABLE items RENAME {names}" for names in ("embedding TO t", "spare TO embedding", "t TO spare")
    )
    turn = TURN.format("id < 9000").replace("embedding", "spare")
    writer.execute(f"{swap}; {turn}; {swap}; GRANT SELECT (embedding) ON items TO reader")
    agree(proxy, vectors)


def test_no_search_waits_for_a_mirror(url, writer, vectors, tmp_path):
    attach(url)
    query = [text_of(vectors[9])]
    with rig.proxy(url, tmp_path):  # its files spare the next proxy this copy
        pass
    with rig.proxy(url, tmp_path, inject=[injections.stall_copies]) as proxy, Searcher(proxy.url) as client:
        client.same(TOP_10, query)
        writer.execute(TURN.format("true"))
        client.execute("SET statement_timeout = '1s'")
        wait_until(lambda: client.rows(TOP_10, query) and "catching up" in client.verdict(TOP_10, query))
        assert client.rows(TOP_10, query) == client.plain(TOP_10, query)


@pytest.mark.newest_postgres_only
def test_an_index_gets_the_rows_that_came_after_the_mirror_was_copied(url, writer, start_own_proxy):
    writer.execute("CREATE TABLE late (LIKE items INCLUDING ALL)")
    attach(url, "late.embedding")
    proxy = start_own_proxy(url)
    writer.execute("INSERT INTO late SELECT * FROM items LIMIT 500")
    forking.weproxy("index", "late.embedding", "--database", url, check=True)
    assert wait_until(lambda: proxy.events("index ready"), 100)


def test_the_automatic_index_keeps_its_recall_through_merges_and_another_model(
    url, writer, vectors, start_own_proxy, tmp_path
):
    def recall(queries):
        with accelerated(client.url, len(queries)):
            found = [client.column(TOP_10, [text_of(vector)]) for vector in queries]
        true = [writer.column(TOP_10, [text_of(vector)]) for vector in queries]
        return np.mean([len({*ours} & {*theirs}) / 10 for ours, theirs in zip(found, true, strict=True)])

    def is_indexed():
        return "ivfadc search" in client.verdict(TOP_10, [text_of(vectors[0])])

    attach(url)
    (tmp_path / "rules.toml").write_text('[context.items]\ncolumns = ["items.embedding"]\nrecall = 0.9\n')
    proxy = start_own_proxy(url, always_accelerate=True, rules=tmp_path, inject=[injections.index_small_tables])
    with Searcher(proxy.url) as client:
        wait_until(is_indexed)
        writer.execute("DELETE FROM items WHERE id % 4 = 0")
        wait_until(lambda: is_indexed() and proxy.events("merged a mirror's segments"))
        assert (is_indexed(), len(proxy.events("indexing"))) == (True, 1)
        assert recall(vectors[-300:]) >= 0.9
        others = np.random.default_rng(0).normal(size=(9500, WIDTH)).astype(np.float32)
        copy_rows(writer.connection, "items", ((-row, 0, {}, others[row]) for row in range(1, 9000)))
        client.await_mirror(TOP_10, [text_of(others[0])])
        assert recall(others[-50:]) >= 0.9
        wait_until(lambda: len(proxy.events("index ready")) >= 2 and is_indexed(), 90)
        like_the_rows = [*others[-500:], *vectors[ROWS : ROWS + 500]]
        assert recall(like_the_rows) >= 0.9 - 0.015  # three standard errors of so many queries


@pytest.mark.parametrize(
    ("operator", "sql"),
    [
        *(
            (operator, "UPDATE items SET embedding = embedding * array_fill(1e7, '{32}')::vector WHERE id % 1000 = 1")
            for operator in ("<#>", "<->", "<=>")
        ),
        ("<->", "UPDATE items SET embedding = embedding + array_fill(5000, '{32}')::vector"),
        ("<=>", "UPDATE items SET embedding = embedding + array_fill(20, '{32}')::vector"),
        ("<#>", "UPDATE items SET embedding = embedding + array_fill(300, '{32}')::vector"),
    ],
)
def test_very_long_vectors_and_a_common_offset(url, writer, start_own_proxy, operator, sql):
    writer.execute(sql)
    attach(url)
    with Searcher(start_own_proxy(url, always_accelerate=True).url) as client:
        for query in writer.column("SELECT embedding::text FROM items WHERE id % 1500 = 2"):
            client.same(NEAREST.replace("<=>", operator), [query])
            client.same(
                NEAREST.replace("<=>", operator).replace("ORDER", "WHERE id %% 3 = length(%s) %% 2 ORDER"), [query] * 2
            )


@pytest.mark.newest_postgres_only
def test_attach_predicts_the_files(url, start_own_proxy):
    footprint = attach(url).footprint
    proxy = start_own_proxy(url)
    forking.weproxy("index", "items.embedding", "--database", url)
    wait_until(lambda: proxy.events("index ready"))
    assert 0.9 < sum(path.stat().st_size for path in proxy.cache.glob("*/*")) / footprint.disk < 1.05


@pytest.mark.newest_postgres_only
def test_a_column_that_cannot_fit_is_refused_at_once(url, writer, vectors, start_own_proxy):
    small_machine = [partial(injections.limit_memory, 100_000_000)]
    refusal = rig.weproxy("attach", "items.embedding", "--database", url, env=injections.environment_for(small_machine))
    assert "of memory, and there are 100.0 MB" in refusal.stderr
    assert writer.rows("SELECT FROM pg_trigger WHERE tgrelid = 'items'::regclass") == []
    attach(url)
    with Searcher((proxy := start_own_proxy(url, inject=small_machine)).url) as client:
        assert "would need" in client.verdict(TOP_10, [text_of(vectors[0])])
    assert not proxy.events("mirroring")
