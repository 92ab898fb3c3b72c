"""Where the planner of word searches meets Postgres."""

import pytest

from tests.support import rig
from tests.support.helpers import Client
from weproxy.planner.tuning import Tuning, read_tuning

pytestmark = pytest.mark.newest_postgres_only


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(0.95), Tuning(1e-300, "pq", 2**62, 0), Tuning(verify=0)])
def test_postgres_and_the_proxy_write_the_same_key(direct, tuning):
    assert direct.value("SELECT weproxy.tuning(%s, %s, %s, %s)", list(vars(tuning).values())[:4]) == tuning.key
    assert read_tuning(tuning.key) == tuning


@pytest.mark.slow
def test_one_search_of_a_small_set_is_left_to_postgres(small, tmp_path):
    once = "SELECT * FROM knn_in('dog', 3, ARRAY(SELECT 'cat' UNION SELECT 'w' || generate_series(2, {})))"
    with rig.proxy(small, tmp_path) as proxy, Client(proxy.url) as client:
        assert "not accelerated, because Postgres is faster" in client.plan(once.format(199))[0]
        assert client.column(once.format(199)) == ["cat"]
        assert [word for word, _ in client.fast(once.format(200))] == ["cat"]
        assert client.fast("SELECT analogy_in('man', 'king', 'woman', '{queen, cat}') FROM generate_series(1, 9)")
