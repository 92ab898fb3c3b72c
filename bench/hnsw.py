"""Building the default index, beside pgvector's HNSW."""

import time

import psycopg
from threadpoolctl import threadpool_limits

from bench.measure import duration, report, report_speedup, seconds, trained
from tests.support import rig
from weproxy.index.exact import ExactIndex


def run(database, vectors):
    exact = ExactIndex.of_vectors(vectors)
    with psycopg.connect(database, autocommit=True) as direct:
        direct.execute("""
            CREATE TABLE graph AS SELECT word, embedding FROM weproxy.space_english;
            ALTER TABLE graph ADD PRIMARY KEY (word), ALTER embedding SET STORAGE MAIN;
            SET maintenance_work_mem = '2GB'; SET max_parallel_maintenance_workers = 0
        """)
        peer = seconds(lambda: direct.execute("CREATE INDEX ON graph USING hnsw (embedding vector_cosine_ops)"))
    with threadpool_limits(1):
        trained("ivfadc", ExactIndex.of_vectors(vectors[:1000]))  # loads the kernels
        started = time.process_time()
        trained("ivfadc", exact)
        ours = time.process_time() - started
    report_speedup("index build, in the time of one core", ours, "pgvector HNSW", peer, 8)
    whole = seconds(lambda: rig.weproxy("index", "english", "--database", database, check=True))
    report("`weproxy index`, with transfer and calibration, on all cores", duration(whole), "", "")
