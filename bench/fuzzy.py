"""`fuzzy_join` from a client, on tasks of the Auto-FuzzyJoin benchmark (Li et al., SIGMOD 2021)."""

import csv
import os
import random
import statistics
import string
from collections import defaultdict
from pathlib import Path

import numpy as np
import psycopg
from rapidfuzz import fuzz, process, utils
from sklearn.feature_extraction.text import TfidfVectorizer

from bench import sentences, stored
from bench.attached import new_database
from bench.measure import duration, in_turns, report, report_speedup
from tests.support import rig
from weproxy.index.threads import CORES

TUNED_ON = {"Amphibian", "Country", "Galaxy", "Monarch", "Race", "Song", "Venue"}
SCORERS = (fuzz.ratio, fuzz.token_sort_ratio, fuzz.token_set_ratio, fuzz.WRatio)
GRAMS = [(analyzer, lengths) for analyzer in ("char", "char_wb") for lengths in ((3, 3), (2, 3), (2, 4))]
TYPOS_PER_TASK, QUERIES, TARGETS = 200, 5000, 100_000
OURS = "fuzzy_join"
JOIN = "SELECT query, target FROM fuzzy_join((SELECT body FROM {}), (SELECT body FROM targets){})"
IN_SQL = {
    OURS: "SELECT query, target FROM fuzzy_join(%(qs)s::text[], %(set)s::text[], context => 'names')",
    "the model alone": "SELECT query, target FROM knn_join(%(qs)s::text[], 1, %(set)s::text[], context => 'names')",
    "pg_trgm": """SELECT q, (SELECT t FROM unnest(%(set)s::text[]) t ORDER BY similarity(q, t) DESC LIMIT 1)
                  FROM unnest(%(qs)s::text[]) q""",
}


def run(cluster, folder):
    if "WEPROXY_JOIN_TASKS" not in os.environ:
        return report("fuzzy_join", "skipped", "set WEPROXY_JOIN_TASKS to a folder of Auto-FuzzyJoin's tasks", "")
    tasks = {path.name: _read(path) for path in sorted(Path(os.environ["WEPROXY_JOIN_TASKS"]).iterdir())}
    lists = _lists(tasks, chance := random.Random(1))
    with psycopg.connect(url := new_database(cluster, "fuzzy"), autocommit=True) as connection:
        connection.execute("CREATE EXTENSION pg_trgm")
        for name, texts in lists.items():
            stored.create_table(connection, name, texts)
    stored.apply_rules(url, folder, names={"model": sentences.MODEL, "columns": [f"{name}.body" for name in lists]})
    stored.embed(url)
    with rig.proxy(url, Path(folder, "fuzzy-cache")) as proxy, psycopg.connect(proxy.url, autocommit=True) as client:
        _accuracy(client, tasks)
        _typos(client, tasks, chance)
        _speed(client, lists)
    return None


def _lists(tasks, chance):
    """The tasks' titles, filled up with WordNet's phrases and then its words."""
    titles, entries = sorted({title for targets, _ in tasks.values() for title in targets}), sentences.entries()
    chance.shuffle(entries)
    names = [*dict.fromkeys(titles + sorted(entries, key=lambda entry: " " not in entry))][: TARGETS + QUERIES]
    chance.shuffle(names)
    misspelt = [_with_a_typo(name, chance) for name in chance.sample(names[QUERIES:], QUERIES)]
    return {"targets": names[QUERIES:], "absent": names[:QUERIES], "misspelt": misspelt}


def _read(task):
    """The titles to choose from, and each query's right one."""
    with (task / "left.csv").open() as left, (task / "gt.csv").open() as truth:
        targets = sorted({row["title"] for row in csv.DictReader(left)})
        return targets, {row["title_r"]: row["title_l"] for row in csv.DictReader(truth)}


def _with_a_typo(text, chance):
    """A letter is added, dropped, replaced or swapped with the next."""
    while True:
        at, letter = chance.randrange(len(text)), chance.choice(string.ascii_lowercase)
        head, own, next_one, tail = text[:at], text[at], text[at + 1 : at + 2], text[at + 2 :]
        changed = head + chance.choice([letter + own + next_one, next_one, letter + next_one, next_one + own]) + tail
        if changed != text:
            return changed


def _shares_right(client, targets, truth):
    """By method."""
    queries, choices = [*truth], {}
    for method, sql in IN_SQL.items():
        choices[method] = dict(client.execute(sql, {"qs": queries, "set": targets}))
    scores = {
        f"rapidfuzz {scorer.__name__}": process.cdist(
            queries, targets, scorer=scorer, processor=utils.default_process, workers=CORES
        )
        for scorer in SCORERS
    }
    for analyzer, lengths in GRAMS:
        grams = TfidfVectorizer(analyzer=analyzer, ngram_range=lengths).fit_transform(queries + targets)
        scores[f"TF-IDF {analyzer} {lengths}"] = (grams[: len(queries)] @ grams[len(queries) :].T).toarray()
    for method, matrix in scores.items():
        choices[method] = {query: targets[best] for query, best in zip(queries, matrix.argmax(axis=1), strict=True)}
    return {
        method: np.mean([chosen.get(query) == truth[query] for query in truth]) for method, chosen in choices.items()
    }


def _means(results):
    return {method: statistics.mean(result[method] for result in results) for method in results[0]}


def _best_peers(means):
    """Each library at its best setting."""
    by_library = defaultdict(list)
    for method, share in means.items():
        by_library[method.split()[0]].append((share, method))
    return sorted((max(shares) for library, shares in by_library.items() if library != OURS), reverse=True)


def _accuracy(client, tasks):
    results = {name: _shares_right(client, *task) for name, task in tasks.items()}
    groups = {"held-back": tasks.keys() - TUNED_ON, "tuned-on": tasks.keys() & TUNED_ON, "all": tasks.keys()}
    for label, names in groups.items():
        if names:
            peers = _best_peers(means := _means([results[name] for name in names]))
            lead, listed = 100 * (means[OURS] - peers[0][0]), "; ".join(f"{name}: {share:.3f}" for share, name in peers)
            work = f"fuzzy_join, top-1 on {len(names)} tasks ({label})"
            report(work, f"{means[OURS]:.3f}", listed, f"{lead:+.1f} points", "+4", lead >= 4)


def _typos(client, tasks, chance):
    results = []
    for targets, _ in (task for name, task in tasks.items() if name not in TUNED_ON):
        chosen = chance.sample(targets, min(TYPOS_PER_TASK, len(targets)))
        results.append(_shares_right(client, targets, {_with_a_typo(name, chance): name for name in chosen}))
    share, name = _best_peers(means := _means(results))[0]
    work = "fuzzy_join, one typo in each name (held-back)"
    report(work, f"{means[OURS]:.3f}", f"{name}: {share:.3f}", "", "0.95", means[OURS] >= 0.95)


def _speed(client, lists):
    """The peer has its fastest scorer, and the lists at hand."""
    for name, label in (("misspelt", "with a typo"), ("absent", "that have no match")):
        client.execute(sql := JOIN.format(name, ""))

        def compare_all(_, name=name):
            process.cdist(lists[name], lists["targets"], scorer=fuzz.ratio, workers=CORES, dtype=np.uint8).argmax(1)

        ours, peer = in_turns(3, lambda _, sql=sql: client.execute(sql).fetchall(), compare_all)
        work = f"fuzzy_join, {QUERIES:,} names {label} x {len(lists['targets']):,}"
        report_speedup(work, ours, "rapidfuzz cdist", peer, at_least=2)
    for work, sql in (
        ("fuzzy_join, the latter one to one", JOIN.format("absent", ", one_to_one => true")),
        (f"duplicates at 0.8 among {TARGETS:,} names", "SELECT * FROM duplicates((SELECT body FROM targets), 0.8)"),
    ):
        report(work, duration(*in_turns(3, lambda _, sql=sql: client.execute(sql).fetchall())), "", "")
