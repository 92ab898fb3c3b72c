"""The ways to compare vectors."""

import re
from collections.abc import Iterable
from enum import Enum

import numpy as np

from weproxy.kernels.jit import Floats


class Metric(Enum):
    """A member's value is its pgvector operator. The kernels work with scores, where higher is nearer."""

    COSINE = "<=>"  # scores q . v / |v|, which is the cosine for a unit query; zero rows are masked
    INNER_PRODUCT = "<#>"  # q . v
    L2 = "<->"  # (|q|^2 - |q - v|^2) / 2
    HAMMING = "<~>"  # 1 - 2h / n, if h of the n signs differ

    def gain_and_offset(self, lengths: Floats) -> tuple[Floats, Floats]:
        if self is Metric.COSINE:
            return np.ones_like(lengths), np.where(lengths > 0, np.float32(0), np.float32(-np.inf))
        return lengths, np.zeros_like(lengths) if self is Metric.INNER_PRODUCT else -lengths * lengths / np.float32(2)


OPERATORS = {metric.value: metric for metric in Metric}
FUNCTIONS = {"cosine_distance": Metric.COSINE, "l2_distance": Metric.L2, "inner_product": Metric.INNER_PRODUCT}
FUNCTIONS |= {"hamming_distance": Metric.HAMMING}
DISTANCES = frozenset({*OPERATORS, *FUNCTIONS})

_DISTANCE_IN_BYTES = re.compile("|".join(sorted(DISTANCES)).encode())


def may_measure(lower_case: bytes) -> bool:
    return _DISTANCE_IN_BYTES.search(lower_case) is not None


def has_distance(words: Iterable[str]) -> bool:
    return not DISTANCES.isdisjoint(words)
