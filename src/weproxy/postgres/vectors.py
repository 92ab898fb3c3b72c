"""A space's rows as Postgres sends them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import compress

import numpy as np
import orjson

from weproxy.kernels.jit import Doubles, Floats

SentRow = tuple[str, bytes | None, int]
"""A key, its vector, and the OID of its table."""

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
    partitions: Sequence[int] = ()  # of the `keys`, and then of the `anomalies`


def decode_vectors(sent: bytes, width: int, is_half: bool = False) -> Floats:
    """Read vectors in pgvector's binary form: four bytes of header, then big-endian floats."""
    kind = np.dtype(">f2" if is_half else ">f4")
    header = _HEADER // kind.itemsize
    return np.frombuffer(sent, kind).reshape(-1, header + width)[:, header:].astype(np.float32, order="C")


def encode_vector(vector: Floats, is_half: bool) -> bytes:
    return len(vector).to_bytes(2) + b"\0\0" + vector.astype(">f2" if is_half else ">f4").tobytes()


def vector_text(vector: Floats) -> str:
    """In pgvector's text form, with just the digits that give the same floats again."""
    return orjson.dumps(np.ascontiguousarray(vector, np.float32), option=orjson.OPT_SERIALIZE_NUMPY).decode()


def sent_size(width: int, is_half: bool) -> int:
    return _HEADER + width * (2 if is_half else 4)


def lengths_of(vectors: Floats) -> Doubles:
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64)))


def has_direction(length: float) -> bool:
    return _SHORTEST <= length <= _LONGEST


def decode_rows(rows: Sequence[SentRow], width: int, is_half: bool) -> DecodedRows:
    size = sent_size(width, is_half)
    fitting = [row for row in rows if row[1] and len(row[1]) == size]
    others = [(row, Anomaly.IRREGULAR if row[1] else Anomaly.NULL) for row in rows if len(row[1] or b"") != size]
    vectors = decode_vectors(b"".join([sent or b"" for _, sent, _ in fitting]), width, is_half)
    lengths = lengths_of(vectors)
    if not (is_regular := (lengths >= _SHORTEST) & (lengths <= _LONGEST)).all():
        others += [
            (fitting[at], Anomaly.IRREGULAR if lengths[at] else Anomaly.ZERO) for at in np.flatnonzero(~is_regular)
        ]
        fitting, vectors = [*compress(fitting, is_regular)], vectors[is_regular]
    partitions = [row[2] for row in fitting] + [row[2] for row, _ in others]
    return DecodedRows([row[0] for row in fitting], vectors, [(row[0], anomaly) for row, anomaly in others], partitions)
