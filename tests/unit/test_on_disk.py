"""Searches of a table whose floats are expected to be read from disk."""

from dataclasses import replace

import pytest

from tests.support.vectors import normal
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.metric import Metric


@pytest.mark.parametrize("metric", [Metric.COSINE, Metric.L2, Metric.INNER_PRODUCT])
def test_many_queries_take_one_pass(monkeypatch, metric):
    monkeypatch.setattr("weproxy.index.exact._BYTES_PER_STRETCH", 120_000)
    in_memory, queries = ExactIndex.of_vectors(normal(5003, 24, seed=1)).under(metric), normal(150, 24, seed=2)
    expected = in_memory.search(queries, 7, SearchThreads())
    monkeypatch.delattr(ExactIndex, "search_codes")
    on_disk = replace(in_memory, coded=in_memory.coded._replace(is_on_disk=True))
    assert on_disk.search(queries, 7, SearchThreads(lambda: 2)).rows.tolist() == expected.rows.tolist()
