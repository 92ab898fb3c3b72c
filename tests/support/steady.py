"""The ways to send a search, and the check that each takes one round trip once its plan is cached."""

import itertools
from contextlib import contextmanager

import pgvector.psycopg
from psycopg.conninfo import conninfo_to_dict

from tests.support import rig
from tests.support.items import Searcher, attach, create_items, find_pgvector, statistics, text_of
from tests.support.wiretap import wiretap

TOP = "SELECT id FROM items ORDER BY embedding <=> {} LIMIT 10"
ROWS, WARM_UP, COUNTED = 3000, 4, 3

# Each gives the SQL and the parameters for a vector.
VECTORS = {
    "binary": lambda vector: (TOP.format("%b"), [vector]),
    "text": lambda vector: (TOP.format("%s"), [text_of(vector)]),
    "varchar": lambda vector: (TOP.format("%b::vector"), [text_of(vector)]),
    "float array": lambda vector: (TOP.format("%b::vector"), [vector.tolist()]),
    "float array as text": lambda vector: (TOP.format("CAST(%t AS vector(300))"), [vector.tolist()]),
    "literal": lambda vector: (TOP.format(f"'{text_of(vector)}'"), None),
    "literal after OPERATOR()": lambda vector: (
        TOP.format(f"'{text_of(vector)}'").replace("<=>", 'OPERATOR("Ext".<=>)'),
        None,
    ),
    "ARRAY": lambda vector: (TOP.format(f"ARRAY{vector.tolist()}::vector"), None),
}

# The same for the key of a row, whose vector a subquery fetches.
LIKE_A_ROW = (
    "SELECT id FROM items WHERE id <> {0} ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = {0}) LIMIT 5"
)
ROW_KEYS = {
    "parameter": lambda key: (LIKE_A_ROW.format("%(id)s"), {"id": key}),
    "literal": lambda key: (LIKE_A_ROW.format(key), None),
}


def fill(url, real_vectors):
    create_items(find_pgvector(url), *(some[:ROWS] for some in real_vectors))
    attach(url)
    return url


@contextmanager
def tapped_proxy(url, cache, backend=None, **settings):
    """`backend` is the URL of the clients' server. The proxy's `tap` sees only clients' connections."""
    with (
        wiretap(int(conninfo_to_dict(backend or url)["port"])) as tap,
        rig.proxy(url, cache, backend=f"port={tap.port}", always_accelerate=True, **settings) as proxy,
    ):
        proxy.tap = tap
        yield proxy
        proxy.assert_no_traceback()


def connect(url, **options):
    pgvector.psycopg.register_vector((client := Searcher(url, **options)).connection)
    return client


def steady_traffic(proxy, run, values, is_accelerated=True):
    """Calls `run` for new values until the plan is cached, and returns the traffic of some more calls.

    A poll of the proxy's may yet find what the set-up changed, so it tries a few times for one without a re-check.
    """
    values = itertools.cycle(values)
    for _ in range(3):
        for value in itertools.islice(values, WARM_UP):
            run(value)
        before = statistics(proxy.url)
        with proxy.tap.counting() as traffic:
            for value in itertools.islice(values, COUNTED):
                run(value)
        grown = {name: count - before[name] for name, count in statistics(proxy.url).items()}
        is_bound_anew = any(b"weproxy.describe" in parse.sql for parse in traffic.parses)
        if grown["cached_statements"] == grown["statements"] and not is_bound_anew:
            break
    assert grown["statements"] == grown["cached_statements"] >= COUNTED
    assert grown["accelerated_statements"] == grown["statements"] * is_accelerated
    assert grown["retried_statements"] == 0
    return traffic


def await_cached(proxy, run, times=1):
    """Calls `run` until it has run from a cached plan so many times."""
    goal = statistics(proxy.url)["cached_statements"] + times
    rig.wait_until(lambda: [run()] and statistics(proxy.url)["cached_statements"] >= goal)


def plans_of_stand_ins(client):
    """How often Postgres has used a generic plan for the session's stand-ins, and how often a custom one."""
    sql = "SELECT sum(generic_plans), sum(custom_plans) FROM pg_prepared_statements WHERE statement ~ 'weproxy[.]guard'"
    return client.rows(sql, prepare=False)[0]


def assert_one_trip(traffic, parses=0):
    """For each of the counted calls."""
    assert (traffic.trips, len(traffic.planned)) == (COUNTED, parses * COUNTED), traffic


def search_and_compare(client, direct, make, **options):
    def run(vector):
        sql, parameters = make(vector)
        assert client.rows(sql, parameters, **options) == direct.rows(sql, parameters)

    return run
