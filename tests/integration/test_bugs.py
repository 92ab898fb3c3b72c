"""A bug in whatever the proxy does only for speed costs time, and never a statement."""

from functools import partial

import psycopg
import pytest

from tests.support import injections, rig
from tests.support.helpers import Client
from tests.support.items import attach, create_items, find_pgvector

pytestmark = pytest.mark.newest_postgres_only

BARE, QUALIFIED = "SELECT word FROM knn(%s, 2)", "SELECT word FROM weproxy.knn(%s, 2)"
PGVECTOR = f"SELECT id FROM items WHERE meta->>'word' <> %s ORDER BY embedding <=> '{[1] * 300}' LIMIT 3"
PLAIN = "SELECT count(*) FROM (SELECT %s) groups (word)"
PLACES = {
    "reading statements": [QUALIFIED, PGVECTOR, PLAIN],
    "parsing a query": [QUALIFIED, PLAIN],
    "spotting a distance": [PGVECTOR],
    "reading the catalog": [QUALIFIED, PGVECTOR],
    "staging calls": [BARE],
    "writing probes": [BARE],
    "starting a hint": [BARE],
    "reading arguments": [BARE],
    "searching words": [BARE],
    "starting a pgvector search": [PGVECTOR],
    "writing a hint": [BARE, PGVECTOR],
    "writing a stand-in": [BARE, PGVECTOR],
    "summarizing a plan": [BARE, PGVECTOR],
}


@pytest.fixture(scope="module")
def breakable(small, real_vectors, tmp_path_factory):
    create_items(find_pgvector(small), *(some[:1000] for some in real_vectors))
    attach(small)
    (switch := tmp_path_factory.mktemp("switch") / "place").write_text("")
    inject = [partial(injections.break_on_demand, switch)]
    with rig.proxy(small, tmp_path_factory.mktemp("cache"), inject=inject, always_accelerate=True) as running:
        running.switch = switch
        yield running


def outcomes(client, sql):
    """By each way of sending it. The last two also show that the statement left no transaction open."""
    literal = client.literal(sql, ["dog"])
    client.execute(f"PREPARE p (text) AS {sql.replace('%s', '$1')}")
    return [
        client.rows(literal),
        client.execute(f"{literal}; SELECT 1").fetchall(),
        client.rows("EXECUTE p ('dog')"),
        *(client.rows(sql, ["dog"], prepare=prepare) for prepare in (False, True, True)),
        client.connection.info.transaction_status is psycopg.pq.TransactionStatus.IDLE,
        client.value("SELECT now() = statement_timestamp()"),
    ]


@pytest.mark.parametrize(
    ("place", "fault"), [*((place, "bug") for place in injections.BREAKABLE), ("reading arguments", "cancelled")]
)
def test_a_statement_gives_its_rows_all_the_same(breakable, small, place, fault):
    breakable.switch.write_text(f"{place}: {fault}")
    for sql in PLACES[place]:
        logged = breakable.log.read_text().count("Traceback")
        with Client(breakable.url) as client, Client(small) as direct:
            assert outcomes(client, sql) == outcomes(direct, QUALIFIED if sql == BARE else sql)
        assert breakable.log.read_text().count("Traceback") > logged, "the place was not reached"
