"""python -m bench [PART ...]

The parts: kernel load client operations analogies relay crowd latency soak peers hnsw regret attached sentences
searches wide words filters applications writes changing shards storm forks senses impute retrofit axis certainty align
advise reference texts fuzzy films. The parts scale and millions run only if they are named.
"""

import sys
import tempfile
from pathlib import Path

from bench import (
    analogies,
    applications,
    approximate,
    attached,
    changing,
    client,
    films,
    filters,
    fuzzy,
    hnsw,
    kernel,
    loading,
    measure,
    millions,
    operations,
    quality,
    reference_model,
    regret,
    relay,
    scale,
    searches,
    sentences,
    shards,
    soak,
    storms,
    texts,
    writes,
)
from tests.support import rig
from weproxy.demo import downloads

THROUGH_THE_PROXY = {"client", "operations", "analogies", "relay", "crowd", "latency", "soak", "hnsw"}
ON_TEXTS = {"texts": texts.run, "fuzzy": fuzzy.run, "films": films.run}
PARTS = {
    "kernel",
    "load",
    "peers",
    "changing",
    "millions",
    "shards",
    "regret",
    "scale",
    "attached",
    "sentences",
    "searches",
    "wide",
    "words",
    "filters",
    "applications",
    "writes",
    "storm",
    "forks",
    "reference",
    *ON_TEXTS,
    *THROUGH_THE_PROXY,
    *quality.PARTS,
}


def main(parts):
    if not parts <= PARTS:
        sys.exit(__doc__)
    words, vectors = measure.real_vectors()
    print("| work | weproxy | peer | result | target |\n|---|---|---|---|---|")
    if "kernel" in parts:
        kernel.run(vectors)
    if "peers" in parts:
        approximate.run(vectors, sentences.vectors())
    if "millions" in parts:
        millions.run(sentences.vectors())
    if "regret" in parts:
        regret.run(vectors)
    if "scale" in parts:
        scale.run(vectors)
    if "reference" in parts:
        reference_model.run()
    # The whole table fits in shared_buffers, which is pgvector's best case.
    with rig.postgres(shared_buffers="2GB", max_connections=1100) as cluster, tempfile.TemporaryDirectory() as folder:
        if "load" in parts:
            loading.run(cluster.url(), Path(folder), words, vectors)
        if "attached" in parts:
            attached.run(cluster, "words", vectors, Path(folder))
        if "sentences" in parts:
            attached.run(cluster, "sentences", sentences.vectors(), Path(folder))
        if "searches" in parts:
            searches.run(cluster, "sentences", sentences.vectors(), folder, searches.on_sentences)
        if "wide" in parts:
            searches.run(cluster, "wide", searches.widened(sentences.vectors()), folder, searches.on_wide_vectors)
        if "words" in parts:
            searches.run(cluster, "words", vectors, folder, searches.on_words, words)
        if "filters" in parts:
            filters.run(cluster, "sentences", sentences.vectors(), folder)
            filters.run(cluster, "wide", searches.widened(sentences.vectors()), folder)
        if "applications" in parts:
            applications.run(cluster, sentences.vectors(), folder)
        if "changing" in parts:
            changing.run(cluster, sentences.vectors(), folder)
        if "shards" in parts:
            shards.run(cluster, sentences.vectors(), Path(folder))
        if "storm" in parts:
            storms.of_writes(cluster, words, vectors, Path(folder))
        if "forks" in parts:
            storms.of_forks(words, vectors, Path(folder))
        if "writes" in parts:
            writes.run(cluster, "words", vectors)
        for part in sorted(parts & ON_TEXTS.keys()):
            ON_TEXTS[part](cluster, folder)
        if parts & quality.PARTS.keys():
            quality.run(cluster, Path(folder), parts, words, vectors)
        if parts & THROUGH_THE_PROXY:
            rig.weproxy("load", downloads.word_vectors(), "--space", "english", "--database", cluster.url(), check=True)
            with rig.proxy(cluster.url(), folder) as proxy:
                if "client" in parts:
                    client.run(cluster.url(), proxy.url, words, vectors)
                if "operations" in parts:
                    operations.run(cluster.url(), proxy.url, words)
                if "analogies" in parts:
                    analogies.run(proxy.url, words, vectors)
                if "relay" in parts:
                    relay.throughput(cluster, proxy)
                if "crowd" in parts:
                    relay.crowd(cluster, proxy, words)
                if "latency" in parts:
                    relay.latency(cluster, proxy, words)
                if "soak" in parts:
                    soak.run(cluster, proxy, words, vectors)
                if "hnsw" in parts:  # last, as the others are measured without any index
                    hnsw.run(cluster.url(), vectors)
    if measure.missed:
        sys.exit(f"missed: {'; '.join(measure.missed)}")


if __name__ == "__main__":
    main(set(sys.argv[1:]) or PARTS - {"scale", "millions"})
