"""Values that are likely to be other names for other values."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rapidfuzz import process
from rapidfuzz.distance import OSA

_WORD = re.compile(r"[^\W_]+")
_SHORTEST_ACRONYM, _SHORTEST_MISSPELT = 3, 6


@dataclass(frozen=True)
class Alias:
    value: str
    of: str
    reason: str


def likely_aliases(values: Sequence[str], unknown_words: Mapping[str, int], has_vector: Collection[str]) -> list[Alias]:
    """`unknown_words` counts each value's words that the space lacks. An alias has more of them than its target."""
    targets = [value for value in values if value in has_vector]
    by_initials, by_letters = defaultdict(set), defaultdict(list)
    for target in targets:
        words = _WORD.findall(target)
        by_letters["".join(words).lower()].append(target)
        for some in (words, words[1:] if words[:1] == ["The"] else (), [word for word in words if word[0].isupper()]):
            by_initials["".join(word[0] for word in some).upper()].add(target)
    found, spellings = [], [*by_letters]
    for value in values:
        letters = "".join(_WORD.findall(value))
        is_acronym = letters.isupper() and letters.isalpha() and len(letters) >= _SHORTEST_ACRONYM and " " not in value
        if is_acronym and len(spelt_out := by_initials.get(letters, set()) - {value}) == 1:
            found.append(Alias(value, spelt_out.pop(), "its initials"))
        elif unknown_words.get(value):
            edits = int(len(letters) >= _SHORTEST_MISSPELT and letters.isalpha())
            near = process.extract(letters.lower(), spellings, scorer=OSA.distance, score_cutoff=edits, limit=5)
            better = [
                t
                for spelling, _, _ in near
                for t in by_letters[spelling]
                if unknown_words.get(t, 0) < unknown_words[value]
            ]
            found += [Alias(value, target, "spelt nearly the same") for target in better[:1]]
    aliased = {alias.value for alias in found}
    return [alias for alias in found if alias.of not in aliased]
