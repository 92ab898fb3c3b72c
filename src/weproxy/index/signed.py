"""Indexes of signs: those of the axes, all scanned (bits), or those of random hyperplanes, in hash tables (LSH)."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.approximate import ROWS_PER_STEP, ApproximateIndex, Effort, Parameters, Track
from weproxy.index.arrays import Arrays, frozen, slices
from weproxy.index.best import Best
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.signs import Words, probe_buckets, scan_signs
from weproxy.kernels.simd import BLOCK

_ROWS_LEARNT = 20_000
_ROWS_PER_BUCKET = 32
_MOST_PROBES = 128


def are_two_valued(units: Floats) -> NDArray[np.bool_]:
    """Whether each vector is some number with a sign on every axis."""
    sizes = np.abs(units)
    return np.logical_and.reduce(sizes == sizes[:, :1], axis=1)  # type: ignore[no-any-return]


class BitsIndex(ApproximateIndex):
    """The model is the `centre` that signs are taken around."""

    BATCHING: ClassVar[Sequence[bool]] = (True,)

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        return {}

    @classmethod
    def train(cls, units: Floats, usable: Rows, parameters: Parameters, track: Track) -> Arrays:
        sample = units[usable[:_ROWS_LEARNT]]
        return {"centre": np.zeros_like(sample[0]) if are_two_valued(sample).all() else sample.mean(axis=0)}

    @classmethod
    def encode(cls, model: Arrays, units: Floats, track: Track) -> Self:
        signs, is_exact = [_packed(units[:0])], not model["centre"].any()
        for some in track(slices(len(units), ROWS_PER_STEP), "Encoding"):
            signs.append(_packed(units[some] - model["centre"]))
            is_exact = is_exact and bool(are_two_valued(units[some]).all())
        return cls._of_signs(model, np.concatenate(signs), is_exact)

    @classmethod
    def _of_signs(cls, model: Arrays, signs: Words, is_exact: bool) -> Self:
        padding = (0, -len(signs) % BLOCK)
        blocks = np.pad(signs, [padding, (0, 0)]).reshape(-1, BLOCK, signs.shape[1]).transpose(0, 2, 1)
        scales = np.pad(np.ones(len(signs), np.float32), padding, constant_values=np.nan).reshape(-1, BLOCK)
        return cls(model, {"signs": frozen(blocks), "scales": frozen(scales), "is_exact": np.array([is_exact])})

    def candidates(self, queries: Floats, count: int, effort: Effort) -> Best:
        asked = _packed(queries - self.model["centre"])
        return Best(*scan_signs(self.codes["signs"], self.codes["scales"], queries.shape[1], asked, count))

    def subset(self, rows: Rows) -> Self:
        return self._of_signs(self.model, self.codes["signs"][rows // BLOCK, :, rows % BLOCK], self.is_exact)

    def without(self, rows: Rows) -> Self:
        scales = self.codes["scales"].copy()
        scales.ravel()[rows] = np.nan
        return type(self)(self.model, {**self.codes, "scales": frozen(scales)})

    @property
    def is_exact(self) -> bool:
        return bool(self.codes["is_exact"][0])


class LshIndex(ApproximateIndex):
    """The model is a `centre`, and `planes` (tables, bits, d) through it. Candidates are ranked by all their signs."""

    LIMITS: ClassVar[Mapping[str, int]] = {"tables": 128, "bits": 20}
    BATCHING: ClassVar[Sequence[bool]] = (False,)

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        bits = int(np.clip(round(np.log2(rows / _ROWS_PER_BUCKET)), 1, cls.LIMITS["bits"]))
        return {"tables": 32, "bits": bits, **given}

    @classmethod
    def train(cls, units: Floats, usable: Rows, parameters: Parameters, track: Track) -> Arrays:
        random, width = np.random.default_rng(0), units.shape[1]
        count = parameters["tables"] * parameters["bits"]
        # Planes at right angles repeat less of each other than independent ones.
        shapes = [(width, min(width, count - start)) for start in range(0, count, width)]
        planes = np.concatenate([np.linalg.qr(random.standard_normal(shape))[0].T for shape in shapes])
        return {
            "centre": units[usable[:_ROWS_LEARNT]].mean(axis=0),
            "planes": planes.reshape(parameters["tables"], parameters["bits"], width).astype(np.float32, order="C"),
        }

    @classmethod
    def encode(cls, model: Arrays, units: Floats, track: Track) -> Self:
        steps = track(slices(max(len(units), 1), ROWS_PER_STEP), "Encoding")
        return cls._of_signs(model, np.concatenate([_packed(_margins(model, units[some])) for some in steps]))

    @classmethod
    def _of_signs(cls, model: Arrays, signs: Words) -> Self:
        tables, bits, _ = model["planes"].shape
        starts, members = np.zeros((tables, 2**bits + 1), np.int32), np.empty((tables, len(signs)), np.int32)
        for table in range(tables):
            buckets = _bit_field(signs, table * bits, bits)
            members[table] = np.argsort(buckets, kind="stable")
            starts[table, 1:] = np.cumsum(np.bincount(buckets, minlength=2**bits))
        codes = {"signs": signs, "starts": starts, "members": members, "hidden": np.zeros(len(signs), np.bool_)}
        return cls(model, {name: frozen(array) for name, array in codes.items()})

    def candidates(self, queries: Floats, count: int, effort: Effort) -> Best:
        tables, bits, _ = self.model["planes"].shape
        margins = _margins(self.model, queries)
        signs, starts, members, hidden = (self.codes[name] for name in ("signs", "starts", "members", "hidden"))
        asked = margins.reshape(-1, tables, bits), _packed(margins), _flips(bits)[: effort.probes]
        return Best(*probe_buckets(signs, starts, members, hidden, *asked, count))

    def subset(self, rows: Rows) -> Self:
        return self._of_signs(self.model, self.codes["signs"][rows])

    def without(self, rows: Rows) -> Self:
        hidden = self.codes["hidden"].copy()
        hidden[rows] = True
        return type(self)(self.model, {**self.codes, "hidden": frozen(hidden)})

    @property
    def most_probes(self) -> int:
        return min(1 << self.model["planes"].shape[1], _MOST_PROBES)

    @property
    def share_per_probe(self) -> float:
        tables, bits, _ = self.model["planes"].shape
        return float(tables / 2**bits)  # a row counts in each table that it is met in


def _margins(model: Arrays, units: Floats) -> Floats:
    return (units - model["centre"]) @ model["planes"].reshape(-1, units.shape[1]).T


def _packed(values: Floats) -> Words:
    """Bit j of a row says whether values[row, j] is positive."""
    packed = np.zeros((len(values), -(-values.shape[1] // 64) * 8), np.uint8)
    packed[:, : -(-values.shape[1] // 8)] = np.packbits(values > 0, axis=1, bitorder="little")
    return packed.view(np.uint64)


def _bit_field(signs: Words, start: int, bits: int) -> Rows:
    word, shift = divmod(start, 64)
    field = signs[:, word] >> np.uint64(shift)
    if shift + bits > 64:
        field |= signs[:, word + 1] << np.uint64(64 - shift)
    return (field & np.uint64(2**bits - 1)).astype(np.int64)


@cache
def _flips(bits: int) -> Rows:
    """The likeliest sets of planes to lie between a query and its neighbour, by the planes' rank in nearness."""
    masks = np.arange(2 ** min(bits, 14))
    distances = sum((masks >> rank & 1) * (rank + 1) ** 2 for rank in range(bits))
    return np.argsort(distances, kind="stable")[:_MOST_PROBES]
