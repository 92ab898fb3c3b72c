"""The similarity of two different names, and upper bounds on it.

    spelling   = 0.99 * cosine of their trigrams
    meaning    = 0.7 * max(cosine of their vectors, 0) ** 2
    similarity = (spelling + (1 - spelling) * meaning) * (1 + agreement of their words) / 2

A quarter is taken off if each has a number that the other lacks. The similarity rises with both cosines and with the
agreement, which is at most 1. So bounds on the cosines give a bound on it.

The agreement scales the meaning too, as summed word vectors are equal for names that differ only in unknown words.
"""

import numpy as np

from weproxy.kernels.jit import Floats, kernel, leaf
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
    """Of names a and b, given their cosines. `scratch` has room for the words of b."""
    text, words, spans = spellings.text, spellings.words, spellings.spans
    first, stop = words.firsts[b], words.firsts[b + 1]
    for j in range(stop - first):
        scratch[j] = 0
    agreeing = total = 0.0
    a_has_other_number = b_has_other_number = False
    for i in range(words.firsts[a], words.firsts[a + 1]):
        word, best = text[spans[i, 0] : spans[i, 1]], 0.0
        for j in range(first, stop):
            likeness = 1.0 if words.ids[i] == words.ids[j] else _likeness(word, text[spans[j, 0] : spans[j, 1]])
            best, scratch[j - first] = max(best, likeness), max(scratch[j - first], likeness)
        agreeing, total = agreeing + best * words.weights[i], total + words.weights[i]
        a_has_other_number |= best == 0 and is_digit(word[0])
    for j in range(first, stop):
        agreeing, total = agreeing + scratch[j - first] * words.weights[j], total + words.weights[j]
        b_has_other_number |= scratch[j - first] == 0 and is_digit(text[spans[j, 0]])
    agreement = agreeing / total if total else 0.0
    score = _combined(trigram_cosine, meaning_cosine) * np.float32((1 + agreement) / 2)
    return score * np.float32(OTHER_NUMBER if a_has_other_number and b_has_other_number else 1)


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
