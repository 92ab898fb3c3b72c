"""A space's rows as Postgres sends them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import compress

import numpy as np

from weproxy.kernels.jit import Doubles, Floats

SentRow = tuple[str, bytes | None]

MOST_DIMENSIONS = 4096

_HEADER = 4
_SHORTEST, _LONGEST = 1e-15, 1e15  # as in weproxy.has_direction


class Anomaly(StrEnum):
    """Why a key has no vector that the kernels could score as pgvector does."""

    NULL = "null"
    ZERO = "zero"
    IRREGULAR = "irregular"  # another width, a length that float32 cannot square, or several rows


@dataclass(frozen=True)
class DecodedRows:
    keys: list[str]
    vectors: Floats
    anomalies: list[tuple[str, Anomaly]]


def decode_vectors(sent: bytes, width: int, is_half: bool = False) -> Floats:
    """Read vectors in pgvector's binary form: four bytes of header, then big-endian floats."""
    kind = np.dtype(">f2" if is_half else ">f4")
    header = _HEADER // kind.itemsize
    return np.frombuffer(sent, kind).reshape(-1, header + width)[:, header:].astype(np.float32, order="C")


def encode_vector(vector: Floats, is_half: bool) -> bytes:
    return len(vector).to_bytes(2) + b"\0\0" + vector.astype(">f2" if is_half else ">f4").tobytes()


def sent_size(width: int, is_half: bool) -> int:
    return _HEADER + width * (2 if is_half else 4)


def lengths_of(vectors: Floats) -> Doubles:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)))


def has_direction(length: float) -> bool:
    return _SHORTEST <= length <= _LONGEST


def decode_rows(rows: Sequence[SentRow], width: int, is_half: bool) -> DecodedRows:
    size = sent_size(width, is_half)
    fitting = [(key, sent) for key, sent in rows if sent and len(sent) == size]
    anomalies = [
        (key, Anomaly.IRREGULAR if sent else Anomaly.NULL) for key, sent in rows if not sent or len(sent) != size
    ]
    keys, vectors = [key for key, _ in fitting], decode_vectors(b"".join(sent for _, sent in fitting), width, is_half)
    lengths = lengths_of(vectors).tolist()
    if all(is_regular := list(map(has_direction, lengths))):
        return DecodedRows(keys, vectors, anomalies)
    anomalies += [
        (key, Anomaly.IRREGULAR if length else Anomaly.ZERO)
        for key, length in zip(keys, lengths, strict=True)
        if not has_direction(length)
    ]
    return DecodedRows(list(compress(keys, is_regular)), vectors[is_regular], anomalies)
