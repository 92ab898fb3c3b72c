"""Ambiguous words, each in two columns. A neighbour counts only if data/neighbours.toml lists it for that column."""

import tomllib
from collections import Counter
from pathlib import Path

import numpy as np

from bench.measure import report, units_of
from tests.support import rig
from tests.support.helpers import Client
from weproxy.context import adaptations
from weproxy.postgres.upstream import connect

DATA = Path(__file__).parents[1] / "data"


def run(lab):
    columns, labels = (
        {name: words.split() for name, words in tomllib.loads((DATA / file).read_text()).items()}
        for file in ("senses.toml", "neighbours.toml")
    )
    times = Counter(word for words in columns.values() for word in words)
    for name, words in columns.items():
        lab.create(name, ["name"], zip(words))
    lab.apply(**{name: ("english", f"{name}.name") for name in columns})
    cases = [(word, name) for name, words in columns.items() for word in words if times[word] > 1]
    with rig.proxy(lab.url, lab.folder / "cache") as proxy, Client(proxy.url) as client:

        def hits():
            sql = " UNION ALL ".join(f"SELECT name, '{name}', word FROM {name}, knn(name, 10)" for name in columns)
            found = Counter((word, name) for word, name, near in client.fast(sql) if near in labels[name])
            return np.array([found[case] for case in cases])

        before = hits()
        with connect(lab.url) as connection:
            for name in columns:
                adaptations.add(connection, "senses", name, {})
        after = hits()
    work = f"senses: {len(cases) // 2} words, each in two columns; 8 of 10 neighbours in the column's sense"
    ours, plain = (f"{np.mean(found >= 8):.0%} of the cases; mean {found.mean():.1f}" for found in (after, before))
    report(work, ours, f"unadapted: {plain}", "", "80%", np.mean(after >= 8) >= 0.8)
    changed = {*lab.execute("SELECT value, context FROM weproxy.adapted_lexicon")}
    others = [(word, name) in changed for name, words in columns.items() for word in words if times[word] == 1]
    report(
        f"senses: the {len(others)} other values",
        f"{np.mean(others):.0%} changed",
        "",
        "",
        "5%",
        np.mean(others) <= 0.05,
    )
    kept = [
        (lab.embedded([word], name)[0], units_of(lab.embedded(columns[name], "default").sum(axis=0, keepdims=True))[0])
        @ lab.embedded([word], "default")[0]
        for word, name in cases
        if (word, name) in changed
    ]
    ours, plain = np.mean(kept, axis=0)
    report("senses: similarity of a changed word to what it was", f"{ours:.2f}", f"the column's mean: {plain:.2f}", "")
