"""Values that do not belong in a column of one topic.

Being unlike the rest is no sign of that: rare words are unlike everything, and a coyote is much like a bird. An
intruder is clearly something else. It has close neighbours among the space's words, it leans little toward what sets
the column apart from other words, and neither does the part of it that its neighbours leave unexplained.
"""

from collections.abc import Sequence

import numpy as np

from weproxy.context.methods.geometry import Vocabulary, powers, top, unit
from weproxy.context.words import Match
from weproxy.kernels.jit import Floats

_WORDS, _NEIGHBOURS, _SHOWN, _BATCH = 50_000, 15, 3, 128
_SHRINKAGE = 0.3
_RARE_RANK = 40_000
# In robust standard deviations. The vector of a rare word is vague, and a phrase is more than the sum of its words.
_OUTLYING, _USUAL, _DOUBT = 2.25, 1, 2
_VOUCHING = 2  # so many of the column's usual values among its neighbours clear a value
_TYPICAL, _SUSPECTS = 500, 200  # only so many of a long column's values are looked at closely


def find_outliers(matches: Sequence[Match], vocabulary: Vocabulary) -> list[tuple[int, list[str]]]:
    """The outliers' places in `matches`, each with its nearest words, the clearest first."""
    words = unit(vocabulary.units[:_WORDS] - vocabulary.mean)
    units = unit(np.array([found.vector for found in matches]) - vocabulary.mean)
    (precision,) = powers(np.atleast_2d(np.cov(words[: len(vocabulary.common)].T)), _SHRINKAGE, -1)
    toward_others = unit((units.sum(axis=0) - units) @ precision)
    leaning = np.einsum("ij,ij->i", units, toward_others)
    typical = np.arange(0, len(units), len(units) // _TYPICAL + 1)
    rows = np.union1d(typical, top(-leaning, _SUSPECTS))
    ranks = [[vocabulary.ranks.get(entry, _WORDS) for entry in matches[row].entries] for row in rows]
    nearest = []
    for start in range(0, len(rows), _BATCH):
        for scores, own in zip(units[rows[start : start + _BATCH]] @ words.T, ranks[start:], strict=False):
            scores[[rank for rank in own if rank < len(words)]] = -1
            nearest.append(top(scores, _NEIGHBOURS))
    around = words[np.array(nearest)].mean(axis=1)
    closeness = np.einsum("ij,ij->i", units[rows], around)
    unexplained = unit(units[rows] - unit(around) * np.einsum("ij,ij->i", units[rows], unit(around))[:, None])
    own_leaning = np.einsum("ij,ij->i", unexplained, toward_others[rows])

    def standard(figures: Floats) -> Floats:
        middle = np.median(usual := figures[np.isin(rows, typical)])
        return np.asarray((figures - middle) / max(1.4826 * np.median(np.abs(usual - middle)), 1e-3))

    oddness = (standard(closeness) - standard(own_leaning)) / 2 - standard(leaning[rows])
    oddness -= _DOUBT * np.array([max(own, default=_WORDS) > _RARE_RANK for own in ranks])
    oddness -= _DOUBT * np.array([not matches[row].is_whole for row in rows])
    members = {ranks[place][0] for place, row in enumerate(rows) if matches[row].is_whole and oddness[place] < _USUAL}
    return [
        (int(rows[place]), [vocabulary.words[rank] for rank in nearest[place][:_SHOWN]])
        for place in np.argsort(-oddness)
        if oddness[place] > _OUTLYING and len(members.intersection(nearest[place].tolist())) < _VOUCHING
    ]
