"""After `attach --all`, real applications get the exact rows from a cached plan, with their schemas as they ship."""

import itertools

import numpy as np
import pytest

from tests.support import applications, forking
from tests.support.applications import APPLICATIONS
from tests.support.helpers import Client
from tests.support.items import find_pgvector, reasons, statistics
from tests.support.steady import plans_of_stand_ins
from weproxy.postgres.upstream import connect

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

ROWS, QUERIES = 2000, 10
TIES_DECIDE = {"Discourse AI"}  # which rows its shortlist has


@pytest.fixture(scope="module")
def units(real_vectors):
    return real_vectors[1] / np.linalg.norm(real_vectors[1], axis=1, keepdims=True)


@pytest.fixture(scope="module")
def shop(cluster, new_database, units, start_proxy):
    applications.create(url := find_pgvector(new_database()), units[:ROWS])
    with connect(cluster.url()) as admin:
        admin.execute("CREATE ROLE application LOGIN PASSWORD 'secret' IN ROLE owner, reader")
    report = forking.weproxy("attach", "--all", "--database", url, check=True).stdout
    assert (report.count("\nAttached ") + 1, "Skipped" in report) == (len(APPLICATIONS), False)
    assert "Accelerated: the function match_documents" in report
    return start_proxy(url, always_accelerate=True)


@pytest.mark.parametrize("application", APPLICATIONS, ids=[one.name for one in APPLICATIONS])
def test_an_application(shop, units, application):
    queries, login = itertools.cycle(units[ROWS : ROWS + QUERIES]), {"user": "application", "password": "secret"}
    with Client(shop.url, **login) as client, Client(shop.database, **login) as direct:
        direct.execute("SET enable_indexscan = off")

        def is_served():
            before = statistics(shop.url)
            for query in itertools.islice(queries, QUERIES):
                rows, exact = (application.run(one.connection, query) for one in (client, direct))
                if application.name in TIES_DECIDE:
                    assert len(set(rows) & set(exact)) >= 0.7 * len(exact) > 0
                else:
                    assert rows == exact
                found.extend(rows)
            grown = {name: count - before[name] for name, count in statistics(shop.url).items()}
            return (grown["accelerated_statements"], grown["cached_statements"]) == (QUERIES, QUERIES)

        found = []
        assert any(is_served() for _ in range(6)), reasons(shop.url)
        assert is_served() or is_served()
        generic, custom = plans_of_stand_ins(client)
        assert generic > 0, f"Postgres planned each of {custom} executions anew"
        assert len({*map(str, found)}) > QUERIES / 2
