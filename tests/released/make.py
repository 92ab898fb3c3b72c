"""python -m tests.released.make COMMIT VERSION

Has a released commit fill a database, and saves its dump as version_VERSION.sql.gz. Set WEPROXY_TEST_POSTGRES to the
oldest Postgres that the commit runs on, so that later ones can restore it.
The table `answers` in it has what that release gave for each query.
"""

import gzip
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from psycopg.types.json import Jsonb

from tests.support import rig
from tests.support.helpers import Client
from tests.support.items import create_items
from weproxy.demo import downloads
from weproxy.formats import open_vectors

HERE = Path(__file__).parent
WEPROXY = [sys.executable, "-c", "from weproxy.cli import main; main()"]
WORDS, WIDTH = 3000, 24
TABLES = """
    CREATE TABLE pets (name text, kind text);
    INSERT INTO pets VALUES ('Rex', 'land'), ('cat', 'land'), ('horse', 'land'), ('dog', 'land'), ('fish', 'water'),
      ('sea', 'water'), ('boat', 'water'), ('Big River', 'water')
"""
USERS_OBJECTS = """
    CREATE VIEW kin AS SELECT name, word FROM pets, knn(name, 2) WHERE name <> 'Big River';
    CREATE VIEW all_calls AS SELECT cosine_similarity('dog', 'cat')::numeric(4, 3), analogy('man', 'king', 'woman'),
      (SELECT word FROM knn_in('dog', 1, '{cat, car}')) AS nearest,
      (SELECT grouptoken FROM groups('{dog}', '{animal, machine}')),
      (SELECT target FROM knn_join('{car}', 1, '{cat, truck}'));
    CREATE MATERIALIZED VIEW kept AS SELECT * FROM knn_batch('{dog, tax}', 2);
    CREATE FUNCTION nearest(q text) RETURNS text RETURN (SELECT word FROM weproxy.knn(q, 1));
    INSERT INTO weproxy.lexicon (context, value, embedding) VALUES ('default', 'jalopy', weproxy.embed('car'))
"""
QUERIES = ["TABLE kin", "TABLE all_calls", "SELECT query, target FROM kept", "SELECT nearest('jalopy')"]
LATER_QUERIES = [
    "SELECT weproxy.axis_score('happy', 'mood')::numeric(4, 3)",
    "SELECT word FROM weproxy.knn('dog', 3, context => 'both')",
    "SELECT weproxy.embed('Big River', context => 'pets')::text",
    "SELECT name, kind, md5(model), curves FROM weproxy.indexes ORDER BY space, name",
    "SELECT kind, subject, options, summary FROM weproxy.adaptations ORDER BY 1, 2",
]


def answer(client, query):
    return client.value(f"SELECT jsonb_agg(result) FROM ({query}) result")


def make(commit, version, cluster, folder):
    archive = subprocess.run(["git", "archive", commit, "src"], check=True, capture_output=True).stdout
    subprocess.run(["tar", "-xC", folder], input=archive, check=True)
    variables = os.environ | {"PYTHONPATH": str(folder / "src")}
    with Client(cluster.url()) as admin:
        admin.execute("CREATE DATABASE released OWNER owner")
    with Client(cluster.url("released")) as admin:
        admin.execute("CREATE EXTENSION vector")
    url = cluster.url("released", "owner")

    def run(*arguments):
        subprocess.run([*WEPROXY, *arguments, "--database", url], env=variables, check=True)

    with open_vectors(downloads.word_vectors(), limit=WORDS) as source:
        pairs = [pair for batch in source.batches() for pair in zip(batch.words, batch.vectors, strict=True)]
    words, vectors = [word for word, _ in pairs], np.round([vector for _, vector in pairs], 1)
    run(
        "load",
        rig.write_word2vec(folder / "a.txt", words, vectors[:, :WIDTH]),
        "--space",
        "english",
        "--grant",
        "reader",
    )
    with Client(url) as owner:
        owner.execute(TABLES)
        if version > 1:
            run(
                "load",
                rig.write_word2vec(folder / "b.txt", words[:300], vectors[:300, WIDTH - 1 :: -1]),
                "--space",
                "other",
            )
            create_items(url, words[:300], vectors[:300, :WIDTH])
            run("attach", "items.embedding")
            run("adapt", "align", "other", "--to", "english")
        run("rules", "apply", HERE / f"rules_{version}")
        if version > 1:
            run("adapt", "retrofit", "pets")
            run("adapt", "axis", "mood", "--high", "good, happy, love", "--low", "bad, sad, hate", "--space", "english")
            run("index", "english")
            run("index", "items.embedding", "--kind", "bits")
            owner.execute("DELETE FROM items WHERE id = 7")
        port = rig.free_port()
        serve = [*WEPROXY, "serve", "--database", url, "--listen", f"127.0.0.1:{port}", "--cache", folder / "cache"]
        with subprocess.Popen(serve, env=variables, stdout=subprocess.PIPE, text=True) as proxy:
            next(line for line in proxy.stdout if "ready" in line)
            with Client(url, port=port) as client:
                client.execute(USERS_OBJECTS)
            proxy.terminate()
        assert owner.value("SELECT version FROM weproxy.schema_version") == version
        owner.execute("CREATE TABLE answers (query text, answer jsonb)")
        for query in QUERIES + LATER_QUERIES * (version > 1):
            owner.execute("INSERT INTO answers VALUES (%s, %s)", [query, Jsonb(answer(owner, query))])
    dump = re.sub(rb"\\(un)?restrict .*", b"", rig.run_program(cluster, "pg_dump", cluster.url("released")))
    (HERE / f"version_{version}.sql.gz").write_bytes(gzip.compress(dump, mtime=0))


if __name__ == "__main__":
    with rig.postgres_with_roles() as running, rig.open_folder() as scratch:
        make(sys.argv[1], int(sys.argv[2]), running, scratch)
