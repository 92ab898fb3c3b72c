"""The rounding bound holds for the worst order of additions, on vectors that are made to round the same way."""

import numpy as np
import pytest

from weproxy.index.exact import ExactIndex
from weproxy.index.rounding import rounding
from weproxy.index.threads import SearchThreads
from weproxy.kernels.scores import normalize


def cosine_in_sequence(x, y):
    """As pgvector's loop computes it where the compiler does not reorder it."""
    xy, xx, yy = (float(np.add.accumulate(a * b)[-1]) for a, b in ((x, y), (x, x), (y, y)))
    return xy / np.sqrt(xx * yy)


@pytest.mark.parametrize("width", [3, 300, 4096])
def test_postgres_and_the_kernels_stay_within_it(width):
    random, worst = np.random.default_rng(width), 0
    tiny = np.float32(2**-12)  # its square is half a unit in the last place of 1, and is lost in each addition
    swamped = [np.array([1, *[tiny * factor] * (width - 1)], np.float32) for factor in (0.99, -0.99, 1.01, -1.01)]
    vectors = np.array([*swamped, *random.normal(size=(20, width)), *random.random((20, width))], np.float32)
    best = ExactIndex.of_vectors(vectors).search(normalize(vectors)[0], len(vectors), SearchThreads())
    for query, rows, scores in zip(vectors, best.rows, best.scores, strict=True):
        worst = max(
            worst,
            *(abs(cosine_in_sequence(query, vectors[row]) - score) for row, score in zip(rows, scores, strict=True)),
        )
    assert worst <= rounding(width)
    assert worst > rounding(width) / 4 or width == 3, "the bound is far from tight, or these vectors are too kind"
