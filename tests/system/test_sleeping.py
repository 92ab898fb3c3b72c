"""While no client is active, the proxy leaves Postgres alone."""

import time
import urllib.request

import pytest

from tests.support.helpers import Client
from tests.support.items import TOP_10, Searcher, open_shop, text_of
from tests.support.rig import wait_until

pytestmark = pytest.mark.newest_postgres_only

OURS = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'weproxy' AND datname = current_database()"
SESSIONS = "SELECT sessions FROM pg_stat_database WHERE datname = current_database()"
ASLEEP = "sleeping, as no client is active"


@pytest.fixture(scope="module")
def shop(new_database, real_vectors, tmp_path_factory):
    settings = {"sleep_after": 1.5, "auto_attach": ["*"], "metrics": "127.0.0.1:0"}
    with open_shop(new_database(), real_vectors, 1000, tmp_path_factory.mktemp("cache"), **settings) as running:
        yield running


def test_it_closes_its_connections_and_opens_none(shop):
    with Client(shop.database) as direct:
        wait_until(lambda: shop.events(ASLEEP) and direct.value(OURS) == 0)
        time.sleep(1)  # for Postgres to count the sessions that have ended
        sessions, port = direct.value(SESSIONS), shop.events("serving metrics")[0]["port"]
        assert b"ok" in urllib.request.urlopen(f"http://127.0.0.1:{port}/health").read()
        assert b"weproxy_asleep 1" in urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
        time.sleep(6)  # longer than any of its pauses
        assert (direct.value(SESSIONS), direct.value(OURS)) == (sessions, 0)


def test_a_client_that_stayed_connected_wakes_it_and_sees_what_was_written(shop, real_vectors):
    query = [text_of(real_vectors[1][5000])]
    with Searcher(shop.url) as client, Client(shop.database) as direct:
        client.same(TOP_10, query)
        naps = len(shop.events(ASLEEP))
        wait_until(lambda: len(shop.events(ASLEEP)) > naps and direct.value(OURS) == 0)
        direct.execute("INSERT INTO items VALUES (-1, 0, NULL, %s)", query)
        assert client.fast(TOP_10, query)[0] == (-1,)
        wait_until(lambda: direct.value(OURS))
        wait_until(lambda: "of 1,001 vectors" in client.verdict(TOP_10, query))
    assert len(shop.events("mirroring")) == 1
