"""A million rows of WordNet's nouns, each with its true topic and with a shuffled one."""

import json
import time

import numpy as np

from bench.measure import duration, report, units_of

ROWS = 1_000_000


def run(lab):
    random, (nouns, topics) = np.random.default_rng(0), np.array([*lab.nouns.items()]).T
    rows = random.integers(len(nouns), size=ROWS)
    lab.create(
        "stock",
        ["name", "topic", "shuffled"],
        zip(nouns[rows], topics[rows], random.permutation(topics)[rows], strict=True),
    )
    noise = units_of(random.standard_normal(lab.units.shape, np.float32))
    lab.load("blurred", lab.words, lab.units + noise)
    assert lab.bert
    started = time.perf_counter()
    advice = json.loads(lab.weproxy("advise", "stock.name", "--json"))
    took, (best, *others) = time.perf_counter() - started, advice["spaces"]
    report(f"advise: {ROWS:,} rows, three spaces", duration(took), "", "", "30 s", took < 30)
    fits = ", ".join(f"{space['name']} {space['fit']:.2f}" for space in others)
    report(
        "advise: the best space", f"{best['name']} {best['fit']:.2f}", fits, "", "english", best["name"] == "english"
    )
    true, shuffled = (
        f"{'agrees' if r['agrees'] else 'does not'}, at {r['score']:.1f} deviations" for r in best["relations"]
    )
    is_right = [relation["agrees"] for relation in best["relations"]] == [True, False]
    report("advise: the true topic", true, f"shuffled: {shuffled}", "", "tells them apart", is_right)
