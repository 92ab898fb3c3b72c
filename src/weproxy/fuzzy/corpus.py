"""Names in the form that the kernels search, weighted and centred against each other."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from weproxy.fuzzy.folding import Folder
from weproxy.index.arrays import slices
from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.matching import Corpus, add_meanings, centre_meanings
from weproxy.kernels.terms import Letters, Postings, Spellings, Terms, Vocabulary, find_terms, weigh_terms

# The statistics count so many more names, which share nothing. Else what two names have in common would seem
# commonplace in a list of only those two.
UNSEEN_NAMES = 20

_NAMES_PER_FOLD = 256  # which holds the GIL
_NAMES_PER_STEP = 4096


def corpus_of(texts: Sequence[Sequence[str]], units: Sequence[Floats], threads: SearchThreads) -> Corpus:
    """Of some lists of names, which are numbered through."""
    return Corpus(*_indexed(*_folded(texts, threads), threads), _centred(units, threads))


def _folded(lists: Sequence[Sequence[str]], threads: SearchThreads) -> tuple[Letters, Rows]:
    folder, pieces, lengths = Folder(), [], [np.zeros(1, np.int64)]

    def fold(texts: Sequence[str], start: int, stop: int) -> None:
        folded = folder.fold(texts[start:stop])
        pieces.append(np.frombuffer("".join(folded).encode("utf-32-le"), np.uint32))
        lengths.append(np.fromiter(map(len, folded), np.int64))

    for texts in lists:
        _in_order(partial(fold, texts), len(texts), _NAMES_PER_FOLD, threads)
    return np.concatenate(pieces), np.concatenate(lengths).cumsum()


def _indexed(text: Letters, starts: Rows, threads: SearchThreads) -> tuple[Spellings, Postings]:
    # At worst every letter is a word, with two trigrams. Room that is not used is never paged in.
    count, letters = len(starts) - 1, len(text)
    trigrams, words = (
        Terms(np.zeros(count + 1, np.int64), np.empty(room, np.int32), np.empty(room, np.float32))
        for room in (2 * letters, letters)
    )
    spellings = Spellings(text, starts, trigrams, words, np.empty((letters, 2), np.int64))
    room = 3 * letters + 1
    vocabulary = Vocabulary(
        np.zeros(room, np.int32), np.zeros(room, np.int64), np.zeros(room, np.int32), np.zeros(room, np.int64)
    )
    _in_order(partial(find_terms, spellings, vocabulary), count, _NAMES_PER_STEP, threads)

    terms = vocabulary.keys[0] + 1
    counts, is_trigram = vocabulary.counts[:terms], vocabulary.keys[:terms] > 0
    idf = np.log((count + UNSEEN_NAMES) / np.maximum(counts, 1)).astype(np.float32)
    firsts = np.concatenate([[0, 0], (counts * is_trigram).cumsum(dtype=np.int64)])
    postings = Postings(firsts, np.empty(firsts[-1], np.int32), np.empty(firsts[-1], np.float32))
    _in_order(partial(weigh_terms, spellings, idf, postings), count, _NAMES_PER_STEP, threads)
    return spellings, postings


def _centred(lists: Sequence[Floats], threads: SearchThreads) -> Floats:
    """Unit vectors from their mean, which holds what all names share and a model's own bias."""
    width = max(units.shape[1] for units in lists)
    lists = [np.ascontiguousarray(np.broadcast_to(units, (len(units), width))) for units in lists]
    parts = [units[some] for units in lists for some in slices(len(units), _NAMES_PER_STEP)]
    firsts = [0, *accumulate(map(len, parts))]
    sums, known = np.zeros((len(parts), width), np.float32), [0] * len(parts)
    centred = np.empty((firsts[-1], width), np.float32)

    def add(i: int) -> None:
        known[i] = add_meanings(parts[i], sums[i])

    threads.run(partial(add, i) for i in range(len(parts)))
    mean = sums.sum(axis=0) / np.float32(sum(known) + UNSEEN_NAMES)
    threads.run(
        partial(centre_meanings, part, mean, centred[first:]) for part, first in zip(parts, firsts, strict=False)
    )
    return centred


def _in_order(step: Callable[[int, int], None], count: int, size: int, threads: SearchThreads) -> None:
    for some in slices(count, size):
        threads.run([partial(step, some.start, some.stop)])
