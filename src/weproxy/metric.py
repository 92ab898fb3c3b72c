"""The ways to compare vectors."""

import re
from collections.abc import Iterable
from enum import Enum

from weproxy.kernels import rows


class Metric(Enum):
    """A member's value is its pgvector operator. The kernels work with scores, where higher is nearer."""

    COSINE = "<=>"  # scores q . v / |v|, which is the cosine for a unit query
    INNER_PRODUCT = "<#>"  # q . v, and as much more as rounding could add, which is more for a longer row
    L2 = "<->"  # -|q - v|^2 / 2
    HAMMING = "<~>"  # 1 - 2h / n, if h of the n signs differ

    @property
    def for_kernels(self) -> int:
        return {Metric.INNER_PRODUCT: rows.INNER_PRODUCT, Metric.L2: rows.L2}.get(self, rows.COSINE)


OPERATORS = {metric.value: metric for metric in Metric}
FUNCTIONS = {"cosine_distance": Metric.COSINE, "l2_distance": Metric.L2, "inner_product": Metric.INNER_PRODUCT}
FUNCTIONS |= {"hamming_distance": Metric.HAMMING}
DISTANCES = frozenset({*OPERATORS, *FUNCTIONS})

_DISTANCE_IN_BYTES = re.compile("|".join(sorted(DISTANCES)).encode())


def may_measure(lower_case: bytes) -> bool:
    return _DISTANCE_IN_BYTES.search(lower_case) is not None


def has_distance(words: Iterable[str]) -> bool:
    return not DISTANCES.isdisjoint(words)
