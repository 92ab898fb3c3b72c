"""If certainty is calibrated, the best of some unrelated candidates passes 0.9 one time in ten."""

import numpy as np

from bench.measure import report

TRIALS = 2000


def run(lab):
    random = np.random.default_rng(0)
    names = [noun for noun, topic in lab.nouns.items() if topic == "topic13" and noun in lab.ranks]  # food
    lab.create("food", ["name"], zip(names))
    lab.apply(food=("english", "food.name"))
    food = lab.units[[lab.ranks[name] for name in names]]
    unrelated = [
        lab.ranks[n]
        for n, topic in lab.nouns.items()
        if topic not in ("topic05", "topic13", "topic20", "topic27") and lab.ranks.get(n, 1e9) < 20_000
    ]
    for candidates in (1, 10, 100):
        asked = random.integers(len(food), size=TRIALS)
        others = (asked[:, None] + random.integers(1, len(food), (TRIALS, candidates))) % len(food)
        queries = lab.units[random.choice(unrelated, TRIALS)], food[asked]
        bests = [np.take_along_axis(some @ food.T, others, 1).max(axis=1) for some in queries]
        query = "SELECT avg((weproxy.certainty(s, %s, 'food') > 0.9)::int)::float8 FROM unnest(%s::float8[]) s"
        wrong, right = (lab.execute(query, [candidates, best.tolist()]).fetchone()[0] for best in bests)
        work = f"certainty above 0.9 for the best of {candidates} of WordNet's foods"
        plain = f"similarity above 0.3: {np.mean(bests[0] > 0.3):.0%} and {np.mean(bests[1] > 0.3):.0%}"
        report(
            work,
            f"{wrong:.0%} for nouns of other topics, {right:.0%} for foods",
            plain,
            "",
            "others: 20% at most",
            wrong <= 0.2,
        )
