"""Find the sense in which a column uses an ambiguous word.

A word's vector is about the sum of its senses, and a rare one may show in none of its neighbours. So the column's sense
is sought among the words of the column's topic. The neighbours that have nothing to do with it make up the rival sense.
What is left of the word without that must still lean toward the column, and the search is then repeated with it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weproxy.context.methods.geometry import Vocabulary, top, unit
from weproxy.kernels.jit import Floats, Rows

_TOPIC_WORDS, _SUPPORTERS, _NEIGHBOURS, _NEAREST, _SHOWN = 300, 12, 60, 15, 3
_FEWEST_RIVALS = 3  # among the nearest
_ON_TOPIC = 0.6  # of how far a typical value leans toward the others
_FEWEST_VALUES, _MOST_COMPARED = 4, 1000

# Cosines, without what all common words share.
_LEAST_COHERENCE = 0.1  # of a column's values, for it to have a topic
_UNRELATED = 0.25
_ONE_SENSE = 0.4  # two groups of words that are nearer are two sides of one thing, as a brand and its goods are
_LEAST_EVIDENCE = 0.14  # four in five words that do not belong in a column have less
_SAME_WORD = 0.999


@dataclass(frozen=True)
class Sense:
    vector: Floats
    like: Sequence[str]
    unlike: Sequence[str]


def has_topic(column: Floats, vocabulary: Vocabulary) -> bool:
    total, count = unit(column - vocabulary.mean).sum(axis=0), len(column)
    return count >= _FEWEST_VALUES and bool((total @ total - count) / count / (count - 1) >= _LEAST_COHERENCE)


class SenseFinder:
    def __init__(self, vocabulary: Vocabulary, column: Floats) -> None:
        """`column` has the unit vectors of its values that are words of the space."""
        self._vocabulary, self._words = vocabulary, unit(vocabulary.units - vocabulary.mean)
        centred, count = unit(column - vocabulary.mean), len(column)
        total = centred.sum(axis=0)
        self.has_topic = has_topic(column, vocabulary)
        self._column, self._to_column = centred[:: count // _MOST_COMPARED + 1], self._words @ total
        self._values_leaning = self._column @ total - 1

    def sense_of(self, vector: Floats) -> Sense | None:
        """The sense in which the column uses a value. None if the value has one sense, or none that fits."""
        if not self.has_topic:
            return None
        words, mean = self._words, self._vocabulary.mean
        to_word = words @ (word := unit(vector - mean))
        is_other = to_word < _SAME_WORD
        topic = top(leaning := (self._to_column - to_word) * is_other, _TOPIC_WORDS)

        def supporters_of(direction: Floats) -> Rows:
            return topic[top(words[topic] @ direction * leaning[topic], _SUPPORTERS)]

        neighbours = top(to_word * is_other, _NEIGHBOURS)
        is_on_topic = leaning[neighbours] >= _ON_TOPIC * np.median(self._values_leaning - self._column @ word)
        is_rival = (words[neighbours] @ self._middle(supporters_of(word)) < _UNRELATED) & ~is_on_topic
        if is_rival[:_NEAREST].sum() < _FEWEST_RIVALS:
            return None
        rival = self._middle(rivals := neighbours[is_rival])
        rest = unit(word - (word @ rival) * rival)
        to_values = self._column @ rest * (self._column @ word < _SAME_WORD)
        if to_values[top(to_values, max(3, len(to_values) // 7))].mean() < _LEAST_EVIDENCE:
            return None
        supporters = supporters_of(rest)
        if rival @ self._middle(np.concatenate([supporters, neighbours[is_on_topic]])) > _ONE_SENSE:
            return None
        rarity = min(2 * float(is_rival[:_NEAREST].mean()), 1)  # a common sense is clear enough from the word itself
        sense = unit(rest + rarity * self._middle(supporters))
        like, unlike = ([self._vocabulary.words[row] for row in rows[:_SHOWN]] for rows in (supporters, rivals))
        return Sense(unit(mean + np.linalg.norm(vector - mean) * sense), like, unlike)

    def _middle(self, rows: Rows) -> Floats:
        return unit(self._words[rows].sum(axis=0))


def pick_senses(options: Sequence[Floats], others: Floats) -> list[int]:
    """For each value, which of its tagged senses is nearest to the rest of the column. `others` have just one."""
    chosen = [unit(some.mean(axis=0)) for some in options]
    picks = [0] * len(options)
    for _ in range(3):
        total = others.sum(axis=0) + sum(chosen)
        picks = [int((some @ (total - own)).argmax()) for some, own in zip(options, chosen, strict=True)]
        chosen = [some[pick] for some, pick in zip(options, picks, strict=True)]
    return picks
