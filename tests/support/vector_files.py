"""Read a whole file of vectors, or get the reason why it is refused."""

from dataclasses import dataclass

import numpy as np
import pytest

from weproxy.errors import UserError
from weproxy.formats import open_vectors


@dataclass
class Loaded:
    words: list
    vectors: list
    positions: list
    anomalies: dict
    unit: str


def load(path, **options):
    with open_vectors(path, **options) as file:
        batches = list(file.batches())
    assert all(batch.vectors.shape == (len(batch.words), file.dimensions) for batch in batches)
    assert all(batch.vectors.dtype == np.float32 for batch in batches)
    return Loaded(
        [word for batch in batches for word in batch.words],
        [vector for batch in batches for vector in batch.vectors.tolist()],
        [position for batch in batches for position in batch.positions],
        file.anomalies,
        file.unit,
    )


def refusal(path, **options):
    with pytest.raises(UserError) as raised:
        load(path, **options)
    assert str(raised.value).startswith(str(path))
    return str(raised.value)
