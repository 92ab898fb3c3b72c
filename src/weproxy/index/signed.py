"""Indexes of signs: those of the axes, all scanned (bits), or those of random hyperplanes, in hash tables (LSH)."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.approximate import ApproximateIndex, Effort, Parameters
from weproxy.index.arrays import Allocate, Arrays, Vectors, frozen, scratch, slices, steps
from weproxy.index.best import Best
from weproxy.index.building import Track
from weproxy.index.exact import NO_MASK
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.rows import Mask
from weproxy.kernels.signs import Words, probe_buckets, scan_signs
from weproxy.kernels.simd import BLOCK

_ROWS_GATHERED = 1 << 16  # at once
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
    def train(cls, sample: Vectors, parameters: Parameters, track: Track) -> Arrays:
        is_two_valued = all(are_two_valued(sample[some]).all() for some in steps(len(sample), sample[:1].size))
        return {"centre": sample[:].mean(axis=0) * np.float32(not is_two_valued)}

    @classmethod
    def encode(cls, model: Arrays, vectors: Vectors, track: Track) -> Self:
        centre = model["centre"]
        signs, is_exact = _blank_signs(len(vectors), len(centre), scratch), not centre.any()
        for some in track(steps(len(vectors), len(centre)), "Encoding"):
            rows = np.r_[some]
            signs[rows // BLOCK, :, rows % BLOCK] = _packed(vectors[some] - centre)
            is_exact = is_exact and bool(are_two_valued(vectors[some]).all())
        return cls._of_signs(model, signs, len(vectors), is_exact)

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Self, Rows]], allocate: Allocate) -> Self:
        model, count = pieces[0][0].model, 0
        signs = _blank_signs(sum(len(rows) for _, rows in pieces), len(model["centre"]), allocate)
        parts = ((index, whole[some]) for index, whole in pieces for some in slices(len(whole), _ROWS_GATHERED))
        for index, rows in parts:
            places, count = np.arange(count, count + len(rows)), count + len(rows)
            signs[places // BLOCK, :, places % BLOCK] = index.codes["signs"][rows // BLOCK, :, rows % BLOCK]
        return cls._of_signs(model, signs, count, all(index.is_exact for index, _ in pieces))

    @classmethod
    def _of_signs(cls, model: Arrays, signs: Words, rows: int, is_exact: bool) -> Self:
        return cls(model, {"signs": frozen(signs), "rows": np.array([rows]), "is_exact": np.array([is_exact])})

    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        asked, rows = _packed(queries - self.model["centre"]), int(self.codes["rows"][0])
        return Best(*scan_signs(self.codes["signs"], rows, masked, queries.shape[1], asked, count))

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
    def train(cls, sample: Vectors, parameters: Parameters, track: Track) -> Arrays:
        random, width = np.random.default_rng(0), sample[:1].size
        count = parameters["tables"] * parameters["bits"]
        # Planes at right angles repeat less of each other than independent ones.
        shapes = [(width, min(width, count - start)) for start in range(0, count, width)]
        planes = np.concatenate([np.linalg.qr(random.standard_normal(shape))[0].T for shape in shapes])
        return {
            "centre": sample[:].mean(axis=0),
            "planes": planes.reshape(parameters["tables"], parameters["bits"], width).astype(np.float32, order="C"),
        }

    @classmethod
    def encode(cls, model: Arrays, vectors: Vectors, track: Track) -> Self:
        tables, bits, width = model["planes"].shape
        signs = scratch((len(vectors), -(-tables * bits // 64)), np.uint64)
        for some in track(steps(len(vectors), max(width, tables * bits)), "Encoding"):
            signs[some] = _packed(_margins(model, vectors[some]))
        return cls._of_signs(model, signs, scratch)

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Self, Rows]], allocate: Allocate) -> Self:
        first, count = pieces[0][0], 0
        signs = allocate((sum(len(rows) for _, rows in pieces), first.codes["signs"].shape[1]), np.uint64)
        for index, rows in pieces:
            np.take(index.codes["signs"], rows, axis=0, out=signs[count : (count := count + len(rows))], mode="clip")
        return cls._of_signs(first.model, signs, allocate)

    @classmethod
    def _of_signs(cls, model: Arrays, signs: Words, allocate: Allocate) -> Self:
        tables, bits, _ = model["planes"].shape
        starts, members = np.zeros((tables, 2**bits + 1), np.int32), allocate((tables, len(signs)), np.int32)
        for table in range(tables):
            buckets = _bit_field(signs, table * bits, bits)
            members[table] = np.argsort(buckets, kind="stable")
            starts[table, 1:] = np.cumsum(np.bincount(buckets, minlength=2**bits))
        codes = {"signs": signs, "starts": starts, "members": members}
        return cls(model, {name: frozen(array) for name, array in codes.items()})

    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        tables, bits, _ = self.model["planes"].shape
        margins = _margins(self.model, queries)
        signs, starts, members = (self.codes[name] for name in ("signs", "starts", "members"))
        asked = margins.reshape(-1, tables, bits), _packed(margins), _flips(bits)[: effort.probes]
        return Best(*probe_buckets(signs, starts, members, masked, *asked, count))

    @property
    def most_probes(self) -> int:
        return min(1 << self.model["planes"].shape[1], _MOST_PROBES)

    @property
    def share_per_probe(self) -> float:
        tables, bits, _ = self.model["planes"].shape
        return float(tables / 2**bits)  # a row counts in each table that it is met in


def _blank_signs(rows: int, width: int, allocate: Allocate) -> Words:
    return allocate((-(-rows // BLOCK), -(-width // 64), BLOCK), np.uint64)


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
