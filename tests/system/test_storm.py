"""Searches stay exact under writers of every kind, and while the proxy is killed."""

from psycopg.conninfo import make_conninfo

from tests.support import storm
from tests.support.items import find_pgvector


def test_readers_agree_with_postgres_in_a_storm_of_writes(new_database, real_vectors, tmp_path):
    url, (words, vectors) = find_pgvector(new_database()), real_vectors
    storm.prepare(url, words[:2000], vectors[:2000])
    weather = storm.Storm(vectors[:2000], tmp_path)
    weather.run(url, make_conninfo(url, user="postgres"), comparisons=2000, restarts=1, rare_writes=1)
    assert weather.differences == []
    assert weather.counts.keys() >= {*storm.WRITES, *storm.RARE_WRITES, "under a policy"}
    assert weather.counts.keys() & storm.DEFINITIONS.keys()
    assert weather.counts["accelerated"] - weather.counts["unhinted"] > 1000
    assert weather.counts["cached"] > 1000
