"""MurmurHash64A, the hash by which spaCy refers to strings."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

_MULTIPLIER = np.uint64(0xC6A4A7935BD1E995)
_SHIFT = np.uint64(47)


def murmur64a(keys: list[bytes], seed: int) -> NDArray[np.uint64]:
    """Hash many keys. Those of one length take the same steps, so they are hashed as one array."""
    by_length = defaultdict(list)
    for index, key in enumerate(keys):
        by_length[len(key)].append(index)
    hashes = np.empty(len(keys), np.uint64)
    for length, indexes in by_length.items():
        padding = bytes(-length % 8)
        blocks = np.frombuffer(padding.join(keys[index] for index in indexes) + padding, "<u8")
        hashes[indexes] = _hash_blocks(blocks.reshape(len(indexes), -1), length, seed)
    return hashes


def _hash_blocks(blocks: NDArray[np.uint64], length: int, seed: int) -> NDArray[np.uint64]:
    state: NDArray[np.uint64] = (np.full(len(blocks), length, np.uint64) * _MULTIPLIER) ^ np.uint64(seed)
    for block in blocks.T[: length // 8]:
        state = (state ^ _mix(block)) * _MULTIPLIER
    if length % 8:
        state = (state ^ blocks[:, -1]) * _MULTIPLIER
    state = (state ^ (state >> _SHIFT)) * _MULTIPLIER
    return state ^ (state >> _SHIFT)


def _mix(block: NDArray[np.uint64]) -> NDArray[np.uint64]:
    block = block * _MULTIPLIER
    return (block ^ (block >> _SHIFT)) * _MULTIPLIER
