"""The similarity of two different names, and upper bounds on it.

    spelling   = 0.99 * cosine of their trigrams
    meaning    = 0.7 * max(cosine of their vectors, 0) ** 2
    similarity = (spelling + (1 - spelling) * meaning) * (1 + agreement of their words) / 2

A quarter is taken off if each has a number that the other lacks. The similarity rises with both cosines and with the
agreement, which is at most 1. So bounds on the cosines give a bound on it.

The agreement scales the meaning too, as summed word vectors are equal for names that differ only in unknown words.
"""

import numpy as np

from weproxy.kernels.jit import Floats, Rows, kernel, leaf
from weproxy.kernels.simd import count_bits
from weproxy.kernels.terms import Letters, Spellings, is_digit

SPELLING = 0.99  # below 1, so that meaning still decides among names that are spelt alike
MEANING = 0.7
OTHER_NUMBER = 0.75
LONGEST_WORD = 62  # letters that are compared: one for each bit, with room for a carry

_ROUNDING = 1 + 1e-5
_ZERO, _ONE = np.float32(0), np.float32(1)


@leaf
def upper_bound(trigram_cosine: np.float32, meaning_cosine: np.float32) -> np.float32:
    """No names with at most these cosines are more similar."""
    return _combined(trigram_cosine, meaning_cosine) * np.float32(_ROUNDING)


@leaf
def _combined(trigram_cosine: np.float32, meaning_cosine: np.float32) -> np.float32:
    spelling, meaning = trigram_cosine * np.float32(SPELLING), min(max(meaning_cosine, _ZERO), _ONE)
    return spelling + (_ONE - spelling) * np.float32(MEANING) * meaning * meaning


@kernel
def similarity(
    spellings: Spellings, a: int, b: int, trigram_cosine: np.float32, meaning_cosine: np.float32, scratch: Floats
) -> np.float32:
    """Of names a and b, given their cosines. `scratch` has room for the words of both."""
    text, words, spans = spellings.text, spellings.words, spellings.spans
    first, stop, other_first, other_stop = words.firsts[a], words.firsts[a + 1], words.firsts[b], words.firsts[b + 1]
    own, others = scratch[: stop - first], scratch[stop - first : stop - first + other_stop - other_first]
    for i in range(len(own) + len(others)):
        scratch[i] = 0
    for i in range(first, stop):
        word = text[spans[i, 0] : spans[i, 1]]
        for j in range(other_first, other_stop):
            likeness = 1.0 if words.ids[i] == words.ids[j] else _likeness(word, text[spans[j, 0] : spans[j, 1]])
            own[i - first] = max(own[i - first], likeness)
            others[j - other_first] = max(others[j - other_first], likeness)
    _mark_compounds(text, spans[first:stop], spans[other_first:other_stop], own, others)
    _mark_compounds(text, spans[other_first:other_stop], spans[first:stop], others, own)
    agreeing = total = 0.0
    sides_with_other_number = 0
    for start, likenesses in ((first, own), (other_first, others)):
        has_other_number = False
        for i in range(start, start + len(likenesses)):
            agreeing, total = agreeing + likenesses[i - start] * words.weights[i], total + words.weights[i]
            has_other_number |= likenesses[i - start] == 0 and is_digit(text[spans[i, 0]])
        sides_with_other_number += has_other_number
    agreement = agreeing / total if total else 0.0
    score = _combined(trigram_cosine, meaning_cosine) * np.float32((1 + agreement) / 2)
    return score * np.float32(OTHER_NUMBER if sides_with_other_number == 2 else 1)


@leaf
def _mark_compounds(text: Letters, wholes: Rows, parts: Rows, of_wholes: Floats, of_parts: Floats) -> None:
    """Set the likenesses to 1 where a word is some words of the other name run together, as "walmart" is."""
    for i in range(len(wholes)):
        for start in range(0 if is_digit(text[wholes[i, 0]]) else len(parts)):
            rest, stop = text[wholes[i, 0] : wholes[i, 1]], start
            while stop < len(parts) and _starts_with(rest, text[parts[stop, 0] : parts[stop, 1]]):
                rest, stop = rest[parts[stop, 1] - parts[stop, 0] :], stop + 1
            if not len(rest):
                of_wholes[i] = 1
                for j in range(start, stop):
                    of_parts[j] = 1


@leaf
def _starts_with(word: Letters, start: Letters) -> bool:
    same = 0
    while same < min(len(word), len(start)) and word[same] == start[same]:
        same += 1
    return same == len(start)


@leaf
def _likeness(a: Letters, b: Letters) -> float:
    """Of different words: 1 less twice the share of letters outside their longest common subsequence, or else 0."""
    a, b = a[:LONGEST_WORD], b[:LONGEST_WORD]
    if is_digit(a[0]) or is_digit(b[0]) or 4 * min(len(a), len(b)) <= len(a) + len(b):
        return 0.0
    # Bit-parallel: a bit is cleared for each letter of the subsequence.
    unmatched = every = (1 << len(a)) - 1
    for j in range(len(b)):
        equal, i = 0, len(a)
        while i:  # words are too short for a vectorized loop to pay
            i -= 1
            equal = 2 * equal + (a[i] == b[j])
        unmatched = (unmatched + (unmatched & equal) | unmatched & ~equal) & every
    common = len(a) - count_bits(np.uint64(unmatched))
    return float(max(4 * common / (len(a) + len(b)) - 1, 0.0))
