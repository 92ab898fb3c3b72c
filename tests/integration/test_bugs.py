"""A bug in whatever the proxy does only for speed costs time, and never a statement."""

import psycopg
import pytest

from tests.support import rig
from tests.support.helpers import Client
from tests.support.items import EAGER, attach, create_items, find_pgvector

# The place that is named in a file fails. The caches would hide it from a second statement of the same shape.
BREAKABLE = """
import asyncio, pathlib, pkgutil
from weproxy.operators.words import binding
binding._LONGEST_CACHED = 0

def make_breakable(place):
    owner, _, name = place.rpartition(".")
    real = getattr(owner := pkgutil.resolve_name(f"weproxy.{{owner}}"), name)

    def breakable(*arguments, **options):
        broken, _, fault = pathlib.Path("{switch}").read_text().partition(" ")
        if broken == place:
            raise {{"bug": ZeroDivisionError, "cancelled": asyncio.CancelledError}}[fault]
        return real(*arguments, **options)

    setattr(owner, name, breakable)

list(map(make_breakable, {places}))
"""
BARE, QUALIFIED = "SELECT word FROM knn(%s, 2)", "SELECT word FROM weproxy.knn(%s, 2)"
PGVECTOR = f"SELECT id FROM items WHERE meta->>'word' <> %s ORDER BY embedding <=> '{[1] * 300}' LIMIT 3"
PLAIN = "SELECT count(*) FROM (SELECT %s) groups (word)"
PLACES = {
    "executor.reading.read_statements": [QUALIFIED, PGVECTOR, PLAIN],
    "executor.reading.examine": [QUALIFIED, PLAIN],
    "executor.reading.has_distance": [PGVECTOR],
    "operators.bound.read_catalog": [QUALIFIED, PGVECTOR],
    "operators.words.binding._stages": [BARE],
    "operators.words.binding.write_probes": [BARE],
    "operators.words.hints.Hinter.__init__": [BARE],
    "operators.words.hints.probe": [BARE],
    "operators.words.answers.Search.answer": [BARE],
    "operators.pgvector.accelerator.Accelerator.__init__": [PGVECTOR],
    "operators.pgvector.seeker.Seeker.delivery": [PGVECTOR],
    "planner.plans.Plan.summarize": [BARE, PGVECTOR],
}


@pytest.fixture(scope="module")
def breakable(small, real_vectors, tmp_path_factory):
    create_items(find_pgvector(small), *(some[:1000] for some in real_vectors))
    attach(small)
    (switch := tmp_path_factory.mktemp("switch") / "place").write_text("")
    patch = EAGER + BREAKABLE.format(switch=switch, places=[*PLACES])
    with rig.proxy(small, tmp_path_factory.mktemp("cache"), patch=patch) as running:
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
    ("place", "fault"), [*((place, "bug") for place in PLACES), ("operators.words.hints.probe", "cancelled")]
)
def test_a_statement_gives_its_rows_all_the_same(breakable, small, place, fault):
    breakable.switch.write_text(f"{place} {fault}")
    for sql in PLACES[place]:
        logged = breakable.log.read_text().count("Traceback")
        with Client(breakable.url) as client, Client(small) as direct:
            assert outcomes(client, sql) == outcomes(direct, QUALIFIED if sql == BARE else sql)
        assert breakable.log.read_text().count("Traceback") > logged, "the place was not reached"
