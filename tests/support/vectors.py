"""Seeded random vectors."""

import numpy as np


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def clustered(count, width):
    """Rows of any length that lie near a few directions, as embeddings do, so that scores differ enough to prune by."""
    return (normal(count, 16, seed=3) @ normal(16, width, seed=1) / 4 + 0.2 * normal(count, width)) * np.exp(
        normal(count, 1, seed=2) / 4
    )


def units(vectors):
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
