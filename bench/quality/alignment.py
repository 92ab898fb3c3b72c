"""From BERT's word pieces to spaCy's vectors, which were trained apart, on other texts and by another method."""

import numpy as np

from bench.measure import report
from weproxy.context.methods.aligning import ranks

HELD_OUT = 2000


def run(lab):
    words, units = lab.bert
    shared = np.random.default_rng(0).permutation([row for row, word in enumerate(words) if word in lab.ranks])
    answers = np.array([lab.ranks.get(word, -1) for word in words])
    tested = shared[:HELD_OUT]
    for learnt in (shared[HELD_OUT:], shared[HELD_OUT : HELD_OUT + 1000]):
        (dictionary := lab.folder / "pairs.txt").write_text("".join(f"{words[row]} {words[row]}\n" for row in learnt))
        lab.weproxy("adapt", "align", "bert", "--to", "english", "--dictionary", dictionary)
        lab.apply(translated=("bert@english",))
        matrix = np.linalg.lstsq(units[learnt], lab.units[answers[learnt]])[0]
        guesses = lab.embedded([words[row] for row in tested], "translated"), units[tested] @ matrix
        found = [ranks(some, answers[tested], lab.units) for some in guesses]
        ours, plain = (f"{np.mean(some < 1):.1%} at 1, {np.mean(some < 5):.1%} at 5" for some in found)
        work = f"align: {HELD_OUT:,} held-out words among {len(lab.words):,}, from {len(learnt):,} pairs"
        report(work, ours, f"least squares: {plain}", "", "better", np.mean(found[0] < 1) > np.mean(found[1] < 1))
