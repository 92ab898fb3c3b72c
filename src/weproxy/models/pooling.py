"""From the vectors of a text's tokens to one vector."""

from collections.abc import Callable, Sequence

import numpy as np

from weproxy.kernels.jit import Floats


def _weighted_mean(tokens: Floats, start: int) -> Floats:
    weights = np.arange(start + 1, len(tokens) + 1, dtype=np.float32)
    mean: Floats = np.average(tokens[start:], axis=0, weights=weights)
    return mean


# By sentence-transformers' names, and in the order in which it joins several that are given as flags.
MODES: dict[str, Callable[[Floats, int], Floats]] = {
    "cls": lambda tokens, start: tokens[start],
    "max": lambda tokens, start: tokens[start:].max(axis=0),
    "mean": lambda tokens, start: tokens[start:].sum(axis=0) / (len(tokens) - start),
    "mean_sqrt_len_tokens": lambda tokens, start: tokens[start:].sum(axis=0) / (len(tokens) - start) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda tokens, _: tokens[-1],
}


def pool(tokens: Floats, modes: Sequence[str], start: int) -> Floats:
    """`tokens` is (length, d), with no padding. Those before `start` are a prompt that does not count."""
    return np.concatenate([MODES[mode](tokens, min(start, len(tokens) - 1)) for mode in modes])
