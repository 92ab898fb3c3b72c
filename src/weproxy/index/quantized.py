"""Product quantization: of residuals in the nearest lists (IVFADC), or of all rows in a single list (PQ)."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.approximate import (
    MOST_BATCHED,
    ApproximateIndex,
    Effort,
    Parameters,
    Track,
)
from weproxy.index.arrays import Allocate, Arrays, Vectors, aligned, frozen, scratch, slices, steps
from weproxy.index.best import Best
from weproxy.index.exact import NO_MASK, ExactIndex
from weproxy.kernels.codes import rotate_rows
from weproxy.kernels.jit import Floats, Rows, Shorts
from weproxy.kernels.lookups import NIBBLE_CODES, SUBVECTORS_PER_TURN
from weproxy.kernels.products import Lists, search_lists
from weproxy.kernels.quantizing import (
    add_by_label,
    assign_slots,
    get_nibbles,
    move_code_words,
    nearest_codes,
    put_nibbles,
)
from weproxy.kernels.rows import Mask
from weproxy.kernels.scores import normalize
from weproxy.kernels.simd import BLOCK

_MOST_LISTS_BY_DEFAULT = 2048  # filling them takes rows * lists steps, which would grow faster than the data
_ROUNDS = 10  # of k-means
_ROWS_PER_LIST_LEARNT = 64
_ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT = 64, 8192
_ROWS_GATHERED = 8192  # at once
_TABLE_BYTES = 8 << 20  # of a batch


class IvfadcIndex(ApproximateIndex):
    """The model is `centroids`, `lengths` and `book`, as in `kernels.products`."""

    LIMITS: ClassVar[Mapping[str, int]] = {"lists": 65_536, "subvectors": 4096, "centroids": 1024}

    def __init__(self, model: Arrays, codes: Arrays) -> None:
        super().__init__(model, codes)
        radii = np.linalg.norm(model["book"], axis=0).max(axis=1)
        centroids = _searchable(model["centroids"]).coded
        learnt = frozen(model["lengths"]), frozen(model["book"]), frozen(radii)
        self._lists = Lists(centroids, *learnt, **_of_rows(codes))

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        is_classic = given.get("centroids", NIBBLE_CODES) > NIBBLE_CODES
        lists = min(2 ** round(np.log2(4 * np.sqrt(rows))), max(rows // 64, 1), _MOST_LISTS_BY_DEFAULT)
        defaults = {"lists": lists, "subvectors": -(-width // (6 if is_classic else 2)), "centroids": NIBBLE_CODES}
        chosen = {name: given.get(name, defaults[name]) for name in cls.LIMITS}
        if chosen["subvectors"] > width:
            raise ValueError(f"there can be no more subvectors than its {width} dimensions")
        for name in chosen.keys() & {"lists", "centroids"}:
            if chosen[name] > rows:
                raise ValueError(f"it has too few vectors to learn {chosen[name]:,} {name} from")
        return chosen

    @classmethod
    def sample_size(cls, parameters: Parameters) -> int:
        return max(parameters.get("lists", 1) * _ROWS_PER_LIST_LEARNT, _rows_for_book(parameters))

    @classmethod
    def train(cls, sample: Vectors, parameters: Parameters, track: Track) -> Arrays:
        model = _train_lists(sample, parameters.get("lists", 1), track)
        count, width = min(len(sample), _rows_for_book(parameters)), model["centroids"].shape[1]
        directions, centroids = scratch((count, width), np.float32), _searchable(model["centroids"])
        for some in steps(count, width):
            directions[some] = _residuals(model, units := sample[some], _nearest(units, centroids))[0]
        return {**model, "book": _train_book(directions, parameters["subvectors"], parameters["centroids"], track)}

    @classmethod
    def encode(cls, model: Arrays, vectors: Vectors, track: Track) -> Self:
        labels, parts = scratch((len(vectors),), np.int32), steps(len(vectors), model["centroids"].shape[1])
        centroids = _searchable(model["centroids"])
        for some in track(parts, "Filling the lists") if len(model["lengths"]) > 1 else ():
            labels[some] = _nearest(vectors[some], centroids)
        layout = _Layout(model, labels, scratch)
        for some in track(parts, "Encoding"):
            directions, lengths = _residuals(model, vectors[some], labels[some])
            codes, agreement = nearest_codes(directions, frozen(model["book"]))
            unbiased_scales = np.divide(lengths, np.maximum(agreement, 0.05), dtype=np.float32)
            layout.put(some, codes, unbiased_scales)
        return cls(model, layout.codes(layout.sizes))

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Self, Rows]], allocate: Allocate) -> Self:
        layout = _Layout.gathered(pieces, allocate)
        return pieces[0][0]._with(layout.codes(layout.sizes))

    def subset(self, rows: Rows, allocate: Allocate = aligned) -> Self:
        return self._with(_Layout.gathered([(self, rows)], allocate).codes(self.codes["sizes"]))

    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        is_batched = effort.is_batched and len(queries) > 1
        return Best(*search_lists(self._lists, masked, queries, effort.probes, count, is_batched))

    @property
    def mean_residual(self) -> float:
        """About how far the rows are from their lists' centroids. It grows where the model fits them less."""
        scales, count = self.codes["scales"], len(self.codes["slots"])
        return sum(float(np.nansum(scales[some])) for some in steps(*scales.shape)) / max(count, 1)

    def _with(self, codes: Arrays) -> Self:
        """It shares what was derived from the model."""
        other = copy(self)
        other.codes, other._lists = codes, self._lists._replace(**_of_rows(codes))
        return other

    @property
    def most_probes(self) -> int:
        return len(self._lists.lengths)

    @property
    def _most_batched(self) -> int:
        _, subvectors, size = self._lists.book.shape
        return min(MOST_BATCHED, _TABLE_BYTES // (subvectors * size * (1 if size == NIBBLE_CODES else 4)) + 1)


class PqIndex(IvfadcIndex):
    LIMITS: ClassVar[Mapping[str, int]] = {"subvectors": 4096, "centroids": 1024}


class _Layout:
    """Gives each row a slot in its list, and collects the codes."""

    def __init__(self, model: Arrays, labels: NDArray[np.int32], allocate: Allocate) -> None:
        _, subvectors, size = model["book"].shape
        self.sizes = np.zeros(len(model["lengths"]), np.int64)
        np.add.at(self.sizes, labels, 1)
        self._starts = np.cumsum([0, *-(-self.sizes // BLOCK)])
        blocks, self._is_small = int(self._starts[-1]), size == NIBBLE_CODES
        self._slots, self._members = allocate((len(labels),), np.int32), allocate((blocks * BLOCK,), np.int32)
        assign_slots(labels, self._starts[:-1] * BLOCK, self._slots, self._members)
        padded = -(-subvectors // SUBVECTORS_PER_TURN) * SUBVECTORS_PER_TURN
        self._nibbles = allocate((blocks * self._is_small, padded, NIBBLE_CODES), np.uint8)
        self._numbers = allocate((0 if self._is_small else blocks * BLOCK, subvectors), np.uint16)
        self._scales = allocate((blocks, BLOCK), np.float32)
        self._scales[:] = np.nan

    @classmethod
    def gathered(cls, pieces: Sequence[tuple[IvfadcIndex, Rows]], allocate: Allocate) -> Self:
        """With the codes of some rows of each index."""
        model, count, parts = pieces[0][0].model, 0, []
        for index, rows in pieces:
            for some in slices(len(rows), _ROWS_GATHERED):
                parts.append((index.codes, rows[some], slice(count + some.start, count + some.stop)))
            count += len(rows)
        labels = allocate((count,), np.int32)
        for codes, rows, places in parts:
            labels[places] = np.searchsorted(codes["starts"], codes["slots"][rows] // BLOCK, "right") - 1
        layout, subvectors = cls(model, labels, allocate), model["book"].shape[1]
        for codes, rows, places in parts:
            slots, nibbles = codes["slots"][rows], frozen(codes["nibbles"])
            numbers = get_nibbles(nibbles, slots, subvectors) if layout._is_small else codes["numbers"][slots]
            layout.put(places, numbers, codes["scales"].ravel()[slots])
        return layout

    def put(self, rows: slice, codes: Shorts, scales: Floats) -> None:
        slots = self._slots[rows]
        self._scales.ravel()[slots] = scales
        if self._is_small:
            put_nibbles(codes, slots, self._nibbles)
        else:
            self._numbers[slots] = codes

    def codes(self, full_sizes: Rows) -> Arrays:
        """`full_sizes` are those of the lists when they hold the whole space."""
        return {
            "sizes": full_sizes,
            "shares": (self.sizes / np.maximum(full_sizes, 1)).astype(np.float32),
            "starts": self._starts,
            "nibbles": self._nibbles,
            "numbers": self._numbers,
            "scales": self._scales,
            "members": self._members,
            "slots": self._slots,
        }


def _of_rows(codes: Arrays) -> dict[str, Any]:
    return {name: frozen(codes[name]) for name in ("shares", "starts", "nibbles", "numbers", "scales", "members")}


def _rows_for_book(parameters: Parameters) -> int:
    return max(parameters["centroids"] * _ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT)


def _train_lists(sample: Vectors, count: int, track: Track) -> Arrays:
    """k-means on the sphere. A centroid's length is that of its rows' mean."""
    centroids, lengths = sample[:count].copy(), np.ones(count, np.float32)
    for _ in track(range(_ROUNDS), "Learning the lists") if count > 1 else range(1):
        sums, sizes = np.zeros_like(centroids), np.zeros(count, np.int64)
        searchable = _searchable(centroids)
        for some in steps(len(sample), centroids.shape[1]):
            add_by_label(units := sample[some], labels := _nearest(units, searchable), sums)
            sizes += np.bincount(labels, minlength=count)
        moved, totals = normalize(sums)
        centroids[totals > 0] = moved[totals > 0]
        lengths = (totals / np.maximum(sizes, 1)).astype(np.float32)
    return {"centroids": centroids, "lengths": lengths}


def _train_book(sample: Floats, subvectors: int, size: int, track: Track) -> Floats:
    """k-means in every sub-vector. Fewer than 16 code words are padded with repeats."""
    axes = -(-sample.shape[1] // subvectors)
    first = np.pad(sample[:size], [(0, 0), (0, axes * subvectors - sample.shape[1])])
    book = first.T.reshape(axes, subvectors, size).copy()
    for _ in track(range(2 * _ROUNDS if size <= NIBBLE_CODES else _ROUNDS), "Learning the codes"):
        move_code_words(sample, nearest_codes(sample, frozen(book))[0], book)
    return np.pad(book, [(0, 0), (0, 0), (0, max(NIBBLE_CODES - size, 0))], "edge")


def _searchable(centroids: Floats) -> ExactIndex:
    return ExactIndex.of_units(normalize(centroids.copy())[0], np.ones(len(centroids), np.float32))


def _nearest(units: Floats, centroids: ExactIndex) -> Rows:
    """By the codes, which takes a third of the time of a matrix product."""
    best = Best.empty(len(units), 1)
    for some in slices(len(units), 64):
        centroids.improve(Best(best.scores[some], best.rows[some]), 0, np.array(units[some], np.float32))
    return best.rows[:, 0]


def _residuals(model: Arrays, units: Floats, labels: NDArray[Any]) -> tuple[Floats, Floats]:
    """Their rotated directions, and their lengths."""
    residuals = units - model["lengths"][labels, None] * model["centroids"][labels]
    rotate_rows(residuals)
    return normalize(residuals)
