"""The three ways to compare vectors."""

from enum import Enum

import numpy as np

from weproxy.kernels.jit import Floats


class Metric(Enum):
    """A member's value is its pgvector operator. The kernels work with scores, where higher is nearer."""

    COSINE = "<=>"  # scores q . v / |v|, which is the cosine for a unit query; zero rows are masked
    INNER_PRODUCT = "<#>"  # q . v
    L2 = "<->"  # (|q|^2 - |q - v|^2) / 2

    def gain_and_offset(self, lengths: Floats) -> tuple[Floats, Floats]:
        if self is Metric.COSINE:
            return np.ones_like(lengths), np.where(lengths > 0, np.float32(0), np.float32(-np.inf))
        return lengths, np.zeros_like(lengths) if self is Metric.INNER_PRODUCT else -lengths * lengths / np.float32(2)


OPERATORS = {metric.value: metric for metric in Metric}
FUNCTIONS = {"cosine_distance": Metric.COSINE, "l2_distance": Metric.L2, "inner_product": Metric.INNER_PRODUCT}
DISTANCES = frozenset({*OPERATORS, *FUNCTIONS})
