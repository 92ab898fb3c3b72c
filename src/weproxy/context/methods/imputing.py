"""A vector for a value that the space does not have as a whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import OSA

from weproxy.context.methods.geometry import Vocabulary, unit
from weproxy.kernels.jit import Floats

_SHORTEST_MISSPELT, _SHORTEST_TWICE_MISSPELT, _SHORTEST_PART = 4, 8, 3
_HALF_TELLING_RANK = 2000
_WEIGHT_OF_FIT, _WEIGHT_OF_RELATED = 8, 0.3
_LENGTH_OF_RELATED = 4  # where related rows are all that is known, the marks of its words must not drown them


@dataclass(frozen=True)
class Word:
    text: str
    vector: Floats


@dataclass(frozen=True)
class Imputation:
    total: Floats  # about as long as the sum of its words' unit vectors
    tokens: Sequence[str]  # the tokens that `total` accounts for
    entries: Sequence[str]
    note: str


class Imputer:
    def __init__(self, vocabulary: Vocabulary, column_mean: Floats) -> None:
        self._vocabulary, self._column_mean = vocabulary, column_mean
        self._ranks: dict[str, int] = {}
        for rank, word in enumerate(vocabulary.words):
            self._ranks.setdefault(word.lower().replace("_", " "), rank)
        self._by_length: dict[int, list[str]] = {}
        for spelling in self._ranks:
            self._by_length.setdefault(len(spelling), []).append(spelling)

    def impute(self, tokens: Sequence[str], known: Mapping[str, Word], related: Floats) -> Imputation | None:
        """`related` is the guess from related rows, or zero if there are none."""
        words, notes = [known[token] for token in tokens if token in known], []
        setting = unit(self._mean(words) + related + self._column_mean)
        unknown = [token for token in tokens if token not in known]
        if len(tokens) > 1 and unknown and (whole := self._near(" ".join(tokens).lower(), setting, 1)):
            return Imputation(whole[0].vector, tokens, [whole[0].text], f"spelt like {whole[0].text}")
        read = [token for token in tokens if token in known]
        for token in unknown:
            spelling = token.lower()
            if found := self._near(spelling, setting, 1) or self._parts(spelling) or self._near(spelling, setting, 2):
                words += found
                read.append(token)
                notes.append(f"{token} as {' + '.join(word.text for word in found)}")
        if len(words) == len(tokens) == 1:
            return Imputation(words[0].vector, tokens, [words[0].text], "".join(notes) or "its only content word")
        if not (vector := unit(self._mean(words) + _WEIGHT_OF_RELATED * related)).any():
            return None
        sources = ["its words, weighted by rarity"] * bool(words) + notes + ["related rows"] * bool(related.any())
        length = np.linalg.norm(sum(word.vector for word in words)) if words else _LENGTH_OF_RELATED
        return Imputation(vector * max(length, 1), read, [word.text for word in words], ", ".join(sources))

    def _mean(self, words: Sequence[Word]) -> Floats:
        """A word's rank stands for its frequency. What all words share would add up, so it is left out."""
        vocabulary = self._vocabulary
        total = np.zeros_like(vocabulary.mean)
        for word in words:
            rank = vocabulary.ranks.get(word.text, len(vocabulary.words)) + 1
            total += rank / (rank + _HALF_TELLING_RANK) * (word.vector - vocabulary.mean)
        return unit(total)

    def _near(self, spelling: str, setting: Floats, edits: int) -> list[Word]:
        """The word within `edits` edits of `spelling` that is commonest and fits `setting` best, if any."""
        if len(spelling) < (_SHORTEST_MISSPELT if edits == 1 else _SHORTEST_TWICE_MISSPELT) or any(
            map(str.isdigit, spelling)
        ):
            return []
        ranks = [
            self._ranks[other]
            for length in range(len(spelling) - edits, len(spelling) + edits + 1)
            for other, _, _ in process.extract(
                spelling, self._by_length.get(length, []), scorer=OSA.distance, score_cutoff=edits, limit=None
            )
        ]
        fits = _WEIGHT_OF_FIT * (self._vocabulary.units[ranks] @ setting) - np.log(np.add(ranks, 100))
        return [self._word(ranks[fits.argmax()])] if ranks else []

    def _parts(self, spelling: str) -> list[Word]:
        """Split a spelling into two common words that were run together, if it is such a pair."""
        cuts = range(_SHORTEST_PART, len(spelling) - _SHORTEST_PART + 1)
        pairs = [(self._ranks.get(spelling[:cut], -1), self._ranks.get(spelling[cut:], -1)) for cut in cuts]
        best = min((pair for pair in pairs if -1 not in pair), key=max, default=())
        return [*map(self._word, best)] if best and max(best) < len(self._vocabulary.common) else []

    def _word(self, rank: int) -> Word:
        return Word(self._vocabulary.words[rank], self._vocabulary.units[rank])
