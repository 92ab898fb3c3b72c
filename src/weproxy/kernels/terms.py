"""Names as weighted terms, which are their words and their trigrams, and the inverted index of the trigrams.

A text is folded already (see `fuzzy/folding.py`): it has only letters, ASCII digits, spaces and round brackets.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from weproxy.kernels.jit import Floats, Rows, kernel, leaf

Letters = NDArray[np.uint32]
Ids = NDArray[np.int32]

IN_BRACKETS = 0.5  # the weight of a term there, as that is usually a remark on the name

_SPACE, _OPEN, _CLOSE, _ZERO, _NINE = map(ord, " ()09")
_LETTER_BITS = 21
_TRIGRAM_MASK = (1 << 3 * _LETTER_BITS) - 1
_WORD_BIT = -(1 << 63)  # of a key, which no trigram has


class Terms(NamedTuple):
    """Those of name i are at firsts[i] to firsts[i + 1]."""

    firsts: Rows
    ids: Ids
    weights: Floats


class Spellings(NamedTuple):
    text: Letters  # of all names
    starts: Rows  # of each name in the text, and then its end
    trigrams: Terms  # each once for a name
    words: Terms  # in order
    spans: Rows  # (words, 2): where each starts and stops in the text. A number has no leading zeros.


class Vocabulary(NamedTuple):
    """A hash table that numbers terms from 1. It starts as zeros, with more room than there are terms."""

    slots: Ids
    keys: Rows  # by id, as are the next two. keys[0] is the highest id.
    counts: Ids  # of the names that have the term
    ends: Rows  # one past its latest place in `Terms`


class Postings(NamedTuple):
    """The names that have trigram t are at firsts[t] to firsts[t + 1], in order."""

    firsts: Rows
    rows: Ids
    weights: Floats


@leaf
def is_digit(letter: int) -> bool:
    return _ZERO <= letter <= _NINE


@kernel
def find_terms(spellings: Spellings, vocabulary: Vocabulary, start: int, stop: int) -> None:
    """List and count the terms of names start to stop, after those of all earlier names.

    A word is a run of letters or of digits. Trigrams are those of the words, with a space around each.
    A term's weight is how often it occurs, where one in brackets counts IN_BRACKETS.
    """
    text, _, trigrams, words, spans = spellings
    for name in range(start, stop):
        at, end = spellings.starts[name], spellings.starts[name + 1]
        trigrams.firsts[name + 1], words.firsts[name + 1] = trigrams.firsts[name], words.firsts[name]
        depth, recent, previous_weight = 0, _SPACE, 1.0
        while at < end:
            if text[at] <= _CLOSE:
                depth = max(depth + (text[at] == _OPEN) - (text[at] == _CLOSE), 0)
                at += 1
                continue
            first, weight = at, IN_BRACKETS if depth else 1.0
            while at < end and text[at] > _CLOSE and is_digit(text[at]) == is_digit(text[first]):
                at += 1
            for place in range(first, at + 1):
                recent = (recent << _LETTER_BITS | (text[place] if place < at else _SPACE)) & _TRIGRAM_MASK
                if recent >> 2 * _LETTER_BITS:
                    _add_trigram(trigrams, vocabulary, name, recent, previous_weight)
                previous_weight = weight  # a trigram goes by its middle letter
            while text[first] == _ZERO and first + 1 < at:
                first += 1
            spans[words.firsts[name + 1], 0], spans[words.firsts[name + 1], 1] = first, at
            _append(words, vocabulary, name, _id_of(vocabulary, _word_key(text[first:at])), weight)


@leaf
def _add_trigram(trigrams: Terms, vocabulary: Vocabulary, name: int, key: int, weight: float) -> None:
    term = _id_of(vocabulary, key)
    if vocabulary.ends[term] > trigrams.firsts[name]:
        trigrams.weights[vocabulary.ends[term] - 1] += weight
    else:
        _append(trigrams, vocabulary, name, term, weight)


@leaf
def _append(terms: Terms, vocabulary: Vocabulary, name: int, term: int, weight: float) -> None:
    place = terms.firsts[name + 1]
    terms.ids[place], terms.weights[place] = term, weight
    vocabulary.counts[term] += vocabulary.ends[term] <= terms.firsts[name]
    vocabulary.ends[term] = terms.firsts[name + 1] = place + 1


@leaf
def _word_key(word: Letters) -> int:
    """FNV-1a. Words with the same 63 bits of it count as equal."""
    code = np.uint64(0xCBF29CE484222325)
    for letter in word:
        code = (code ^ np.uint64(letter)) * np.uint64(0x100000001B3)
    return int(np.int64(code)) | _WORD_BIT


@leaf
def _id_of(vocabulary: Vocabulary, key: int) -> int:
    slots, keys = vocabulary.slots, vocabulary.keys
    code = np.uint64(key ^ key >> 32) * np.uint64(0x9E3779B97F4A7C15)
    slot = int(np.int64((code >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)))
    while slots[slot] and keys[slots[slot]] != key:
        slot = slot + 1 if slot + 1 < len(slots) else 0
    if not slots[slot]:
        keys[0] += 1
        slots[slot], keys[keys[0]] = keys[0], key
    return int(slots[slot])


@kernel
def weigh_terms(spellings: Spellings, idf: Floats, postings: Postings, start: int, stop: int) -> None:
    """Multiply the weights of names start to stop by idf[id], and post their trigrams, as a unit vector for each.

    Call it for all names in order. postings.firsts[t + 1] is where trigram t goes next, and so ends up as its end.
    """
    trigrams, words = spellings.trigrams, spellings.words
    for place in range(words.firsts[start], words.firsts[stop]):
        words.weights[place] *= idf[words.ids[place]]
    for name in range(start, stop):
        squares = 0.0
        for place in range(trigrams.firsts[name], trigrams.firsts[name + 1]):
            trigrams.weights[place] *= idf[trigrams.ids[place]]
            squares += np.float64(trigrams.weights[place]) ** 2
        for place in range(trigrams.firsts[name], trigrams.firsts[name + 1]):
            trigrams.weights[place] /= np.sqrt(squares)
            posted = postings.firsts[trigrams.ids[place] + 1]
            postings.rows[posted], postings.weights[posted] = name, trigrams.weights[place]
            postings.firsts[trigrams.ids[place] + 1] = posted + 1


@leaf
def add_trigram_cosines(trigrams: Terms, postings: Postings, name: int, out: Floats) -> None:
    """Add to out[i] the cosine of the trigrams of `name` and of name i, for the first len(out) names."""
    for place in range(trigrams.firsts[name], trigrams.firsts[name + 1]):
        term, weight = trigrams.ids[place], trigrams.weights[place]
        first, stop = postings.firsts[term], postings.firsts[term + 1]
        rows, weights = postings.rows[first:stop], postings.weights[first:stop]
        for i in range(len(rows)):
            if rows[i] >= len(out):
                break
            out[np.uint32(rows[i])] += weight * weights[i]  # unsigned, to spare the test for a negative index
