"""The report of a session's last plan, and the modes in which a session can measure."""

import psycopg
import pytest

from tests.support.helpers import Client
from tests.support.items import statistics
from weproxy.executor.modes import SessionMode

SEARCH = "SELECT word FROM knn(%s, 2)"


def last_plan(client):
    return [row[:2] for row in client.rows("SHOW weproxy.last_plan")]


@pytest.mark.parametrize("prepare", [False, True])
def test_the_last_plan_is_that_of_the_sessions_own_last_search(client, as_role, prepare):
    assert last_plan(client) == []
    times = set()
    for word in ("dog", "cat", "cow"):  # the later ones run from a cached plan
        client.fast(SEARCH, [word], prepare=prepare)
        client.execute("SELECT 1")
        assert last_plan(client) == [(True, "knn: accelerated: exact search of 20,000 vectors for 1 value")]
        times.add(client.rows("SHOW weproxy.last_plan")[0][2])
    assert len(times) == 3
    with as_role("owner") as other:
        assert last_plan(other) == []
    client.plain(SEARCH, ["dog"])
    assert last_plan(client) == [(False, "knn: not accelerated, because weproxy.accelerate is off")]


def test_a_statement_that_fails_is_not_accelerated(client, proxy):
    before = statistics(proxy.url)["accelerated_statements"]
    client.error("SELECT word::int FROM knn('dog', 1)")
    assert last_plan(client) == [(False, "not accelerated, because it ended in an error")]
    assert statistics(proxy.url)["accelerated_statements"] == before


def test_a_session_can_stay_out_of_the_statistics(proxy):
    before = statistics(proxy.url)["statements"]
    with Client(proxy.url, options=f"-c work_mem=7MB {SessionMode.UNCOUNTED}") as client:
        assert client.column(SEARCH, ["dog"])[0] == "dogs"
        assert last_plan(client)[0][0]
        assert client.value("SHOW work_mem") == "7MB"
    assert statistics(proxy.url)["statements"] == before


def test_a_session_can_bypass_the_proxy_but_not_the_login(proxy):
    with Client(proxy.url, options=SessionMode.BYPASS) as client:
        assert client.error(SEARCH, ["dog"]).sqlstate == "42883"
        assert client.error("SHOW weproxy.bypass").sqlstate == "42704"  # a pooler would have refused the option
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        Client(proxy.url, options=SessionMode.BYPASS, password="wrong")
