"""Hide words from the space, or misspell them, and see how many words are nearer to the guess than the truth."""

import random
import string

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from bench.measure import report
from weproxy.context.methods.aligning import ranks

COUNT = 500


def cases(lab, seed):
    """For each kind, rows (value, the true word, a topic)."""
    chance, usual = random.Random(seed), lab.words[2000:100_000]
    compounds = [
        w for w in lab.words if "-" in w and all(part.isalpha() and part in lab.ranks for part in w.split("-"))
    ]
    nouns = [word for word in usual if word in lab.nouns and word.isalpha()]
    hidden = chance.sample(nouns, COUNT)
    plain = sorted({word for word in usual[:40_000] if word.isalpha() and word.islower() and len(word) > 5} - {*hidden})
    misspelt = {
        wrong: word for word in chance.sample(plain, 2 * COUNT) if (wrong := _slip(word, chance)) not in lab.ranks
    }
    return {
        "hidden compounds, such as long-term": [(word, word, None) for word in chance.sample(compounds, COUNT)],
        "words with one slip": [(wrong, word, None) for wrong, word in misspelt.items()][:COUNT],
        "hidden nouns, in a table with their WordNet topic": [(word, word, lab.nouns[word]) for word in hidden],
    }, [(word, lab.nouns[word]) for word in chance.sample(nouns, 10 * COUNT)]


def run(lab):
    kinds, company = cases(lab, seed=1)  # the weights were tuned on seed 0
    hidden = {word for rows in kinds.values() for value, word, _ in rows if value == word}
    kept = [row for row, word in enumerate(lab.words) if word not in hidden]
    lab.load("holed", [lab.words[row] for row in kept], lab.units[kept])
    lab.create("wanting", ["name", "topic"], [*company, *((row[0], row[2]) for rows in kinds.values() for row in rows)])
    lab.apply(plain=("holed",), wanting=("holed", "wanting.name"))
    lab.weproxy("adapt", "impute", "wanting")
    usual = [lab.words[row] for row in kept[:100_000]]
    mean = lab.embedded([word for word, _ in company], "plain").mean(axis=0)
    baselines = {  # the step `words` has no vector for the last two kinds
        "the step `words`": lambda values: lab.embedded(values, "plain"),
        "commonest nearest spelling": lambda values: lab.embedded(
            [process.extractOne(value, usual, scorer=OSA.distance)[0] for value in values], "plain"
        ),
        "the column's mean": lambda values: np.tile(mean, (len(values), 1)),
    }
    for (kind, rows), (name, baseline) in zip(kinds.items(), baselines.items(), strict=True):
        values, answers = [row[0] for row in rows], np.array([lab.ranks[row[1]] for row in rows])
        found = [_ranks(lab, guesses, answers) for guesses in (lab.embedded(values, "wanting"), baseline(values))]
        ours, plain = (f"median {np.median(some):,.0f}; {np.mean(some <= 100):.0%} in the first 100" for some in found)
        work = f"impute: rank of the true vector, {len(rows)} {kind}"
        report(work, ours, f"{name}: {plain}", "", "better", np.log(found[0]).mean() < np.log(found[1]).mean())
    lab.apply(plain=("english",))
    lab.weproxy("drop", "holed")


def _ranks(lab, guesses, answers):
    return np.where(guesses.any(axis=1), 1 + ranks(guesses, answers, lab.units), len(lab.words))


def _slip(word, chance):
    at, letter = chance.randrange(len(word) - 1), chance.choice(string.ascii_lowercase)
    return (
        word[:at]
        + chance.choice([word[at + 1], letter + word[at + 1], letter + word[at : at + 2], word[at + 1] + word[at]])
        + word[at + 2 :]
    )
