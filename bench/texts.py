"""A column of 100,000 texts: embedding it, and searching it for free text from a client."""

import statistics
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psycopg

from bench import reference_model, sentences, stored
from bench.attached import new_database
from bench.measure import duration, report, report_speedup, seconds
from tests.support import rig
from weproxy.demo import downloads
from weproxy.index.threads import CORES
from weproxy.models.loading import load_model
from weproxy.models.model import Prompt

ROWS, SEARCHES, WARM_UP = 100_000, 120, 20
TOP = "SELECT id, body FROM {} ORDER BY cosine_similarity(%s, body) DESC LIMIT 10"
OTHERS = {
    "a filter that 10% pass": TOP.format("docs WHERE part < 10"),
    "a filter that 1% pass": TOP.format("docs WHERE part = 1"),
    "knn": "SELECT * FROM knn(%s, 10, context => 'docs')",
    "knn_in over the column": "SELECT * FROM knn_in(%s, 10, (SELECT body FROM docs))",
}


def run(cluster, folder):
    texts, url = sentences.definitions(), new_database(cluster, "texts")
    queries = iter(dict.fromkeys(" ".join(text.split()[:7]) for text in texts[ROWS:]))  # none is stored, or repeated
    rule = {"model": sentences.MODEL, "columns": ["docs.body"]}
    with psycopg.connect(url, autocommit=True) as direct:
        for name, count in (("tenth", ROWS // 10), ("docs", ROWS), ("words", ROWS)):
            stored.create_table(direct, name, texts[:count])
        _embedding(url, folder, rule, texts[:ROWS])
        rig.weproxy("load", downloads.word_vectors(), "--space", "english", "--database", url, check=True)
        stored.apply_rules(url, folder, words={"space": "english", "columns": ["words.body"]})
        report(f"embed {ROWS:,} texts by word vectors", duration(seconds(lambda: stored.embed(url))), "", "")
        direct.execute("VACUUM ANALYZE")
    with rig.proxy(url, Path(folder, "texts-cache")) as proxy, psycopg.connect(proxy.url, autocommit=True) as client:
        _searches(client, queries)
        stored.apply_rules(url, folder, docs=rule | {"recall": 0.95})
        rig.weproxy("index", "docs", "--database", url, check=True)
        _await_plan(client, "docs", "stored values: accelerated: ivfadc")
        _beside_the_model(client, "at a recall of 0.95", TOP.format("docs"), queries, is_target=True)


def _embedding(url, folder, rule, texts):
    """The peer's time is that for every fifth text, half of them before and half after, times five."""
    stored.apply_rules(url, folder, tenth=rule | {"columns": ["tenth.body"]})
    _, small_peak = _embed_and_watch(url)
    stored.apply_rules(url, folder, docs=rule)
    bare = reference_model.Bare().fastest_way(texts[:500])
    before, (ours, peak), after = bare(texts[::10]), _embed_and_watch(url), bare(texts[5::10])
    report_speedup(f"embed {ROWS:,} texts into Postgres", ours, "onnxruntime", 5 * (before + after), at_least=0.8)
    growth = peak / small_peak
    report("its memory", f"{peak:.0f} MB", f"a tenth: {small_peak:.0f} MB", f"{growth:.2f}x", "flat", growth < 1.25)


def _embed_and_watch(url):
    """Seconds, and the peak of its memory in MB."""
    start, peak = time.perf_counter(), 0
    with subprocess.Popen([rig.WEPROXY, "embed", "--database", url], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(IndexError):  # it has just ended
                peak = int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
            time.sleep(0.1)
    assert process.returncode == 0
    return time.perf_counter() - start, peak


def _searches(client, queries):
    def insert(table):
        time.sleep(0.1)
        client.execute(f"INSERT INTO {table} (body) VALUES (%s)", [next(queries)])

    for table in ("docs", "words"):
        _await_plan(client, table, "stored values: accelerated")
    _beside_the_model(client, "exact", TOP.format("docs"), queries, is_target=True)
    _beside_the_model(client, "right after an INSERT", TOP.format("docs"), queries, True, lambda: insert("docs"))
    for label, sql in OTHERS.items():
        _beside_the_model(client, label, sql, queries)
    for label, before in (("", lambda: None), (", right after an INSERT", lambda: insert("words"))):
        times = [_search(client, TOP.format("words"), next(queries), before) for _ in range(SEARCHES)]
        report(f"free text by word vectors{label}", duration(statistics.median(times[WARM_UP:])), "", "")


def _await_plan(client, table, line):
    rig.wait_until(lambda: line in str(client.execute(f"EXPLAIN {TOP.format(table)}", ["dog"]).fetchall()), 180)


def _search(client, sql, query, before):
    before()
    return seconds(lambda: client.execute(sql, [query]).fetchall())


def _beside_the_model(client, label, sql, queries, is_target=False, before=lambda: None):
    """The model reads each query in this process too, right after the search and on all cores."""
    model, times = load_model(sentences.MODEL, {}, None, CORES), []
    for _, query in zip(range(SEARCHES), queries, strict=False):
        ours = _search(client, sql, query, before)
        times.append((ours, seconds(lambda query=query: model.embed([query], Prompt.QUERY))))
    ours, alone = map(statistics.median, zip(*times[WARM_UP:], strict=True))
    over, is_met = f"+{duration(ours - alone)}", not is_target or ours - alone <= 0.003
    report(f"free text, {label}", duration(ours), f"the model: {duration(alone)}", over, "+3 ms" * is_target, is_met)
