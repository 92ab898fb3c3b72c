"""Product quantization: of residuals in the nearest lists (IVFADC), or of all rows in a single list (PQ)."""

from collections.abc import Mapping
from copy import copy
from typing import Any, ClassVar, Self

import numpy as np

from weproxy.index.approximate import (
    MOST_BATCHED,
    ROWS_PER_STEP,
    ApproximateIndex,
    Effort,
    Parameters,
    Track,
)
from weproxy.index.arrays import Arrays, aligned_bytes, frozen, slices
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex
from weproxy.kernels.codes import rotate_rows
from weproxy.kernels.jit import Floats, Rows, Shorts
from weproxy.kernels.lookups import NIBBLE_CODES, SUBVECTORS_PER_TURN
from weproxy.kernels.products import Lists, search_lists
from weproxy.kernels.quantizing import get_nibbles, move_code_words, nearest_codes, put_nibbles, sums_by_label
from weproxy.kernels.scores import normalize
from weproxy.kernels.simd import BLOCK

_MOST_LISTS_BY_DEFAULT = 2048  # filling them takes rows * lists steps, which would grow faster than the data
_ROUNDS = 10  # of k-means
_ROWS_PER_LIST_LEARNT = 128
_ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT = 64, 8192
_TABLE_BYTES = 8 << 20  # of a batch


class IvfadcIndex(ApproximateIndex):
    """The model is `centroids`, `lengths` and `book`, as in `kernels.products`."""

    LIMITS: ClassVar[Mapping[str, int]] = {"lists": 65_536, "subvectors": 4096, "centroids": 1024}

    def __init__(self, model: Arrays, codes: Arrays) -> None:
        super().__init__(model, codes)
        radii = np.linalg.norm(model["book"], axis=0).max(axis=1)
        centroids = ExactIndex.of_vectors(model["centroids"].copy()).coded
        learnt = frozen(model["lengths"]), frozen(model["book"]), frozen(radii)
        self._lists = Lists(centroids, *learnt, **_of_rows(codes))

    @classmethod
    def parameters(cls, rows: int, width: int, given: Parameters) -> Parameters:
        is_classic = given.get("centroids", NIBBLE_CODES) > NIBBLE_CODES
        lists = min(2 ** round(np.log2(2 * np.sqrt(rows))), max(rows // 64, 1), _MOST_LISTS_BY_DEFAULT)
        defaults = {"lists": lists, "subvectors": -(-width // (6 if is_classic else 2)), "centroids": NIBBLE_CODES}
        chosen = {name: given.get(name, defaults[name]) for name in cls.LIMITS}
        if chosen["subvectors"] > width:
            raise ValueError(f"there can be no more subvectors than its {width} dimensions")
        for name in chosen.keys() & {"lists", "centroids"}:
            if chosen[name] > rows:
                raise ValueError(f"it has too few vectors to learn {chosen[name]:,} {name} from")
        return chosen

    @classmethod
    def train(cls, units: Floats, usable: Rows, parameters: Parameters, track: Track) -> Arrays:
        lists, size = parameters.get("lists", 1), parameters["centroids"]
        sample = units[usable[: max(lists * _ROWS_PER_LIST_LEARNT, _FEWEST_ROWS_LEARNT)]]
        model = _train_lists(sample, lists, track)
        sample = units[usable[-max(size * _ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT) :]]
        directions, _ = _residuals(model, sample, _nearest(sample, model["centroids"]))
        return {**model, "book": _train_book(directions, parameters["subvectors"], size, track)}

    @classmethod
    def encode(cls, model: Arrays, units: Floats, track: Track) -> Self:
        labels, steps = np.zeros(len(units), np.int64), slices(len(units), ROWS_PER_STEP)
        for some in track(steps, "Filling the lists") if len(model["lengths"]) > 1 else ():
            labels[some] = _nearest(units[some], model["centroids"])
        layout = _Layout(model, labels)
        for some in track(steps, "Encoding"):
            directions, lengths = _residuals(model, units[some], labels[some])
            codes, agreement = nearest_codes(directions, frozen(model["book"]))
            unbiased_scales = np.divide(lengths, np.maximum(agreement, 0.05), dtype=np.float32)
            layout.put(some, codes, unbiased_scales)
        return cls(model, layout.codes(layout.sizes))

    def candidates(self, queries: Floats, count: int, effort: Effort) -> Best:
        is_batched = effort.is_batched and len(queries) > 1
        return Best(*search_lists(self._lists, queries, effort.probes, count, is_batched))

    def subset(self, rows: Rows) -> Self:
        lists, slots = self._lists, self.codes["slots"][rows]
        layout = _Layout(self.model, np.searchsorted(lists.starts, slots // BLOCK, "right") - 1)
        in_order, subvectors = np.argsort(slots), len(lists.radii)
        for step in slices(len(rows), ROWS_PER_STEP):
            some = slots[in_order[step]]
            codes = get_nibbles(lists.nibbles, some, subvectors) if len(lists.nibbles) else lists.numbers[some]
            layout.put(in_order[step], codes, lists.scales.ravel()[some])
        return self._with(layout.codes(self.codes["sizes"]))

    def without(self, rows: Rows) -> Self:
        scales = self.codes["scales"].copy()
        scales.ravel()[self.codes["slots"][rows]] = np.nan
        return self._with({**self.codes, "scales": scales})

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

    def __init__(self, model: Arrays, labels: Rows) -> None:
        _, subvectors, size = model["book"].shape
        self.sizes = np.bincount(labels, minlength=len(model["lengths"]))
        self._starts = np.cumsum([0, *-(-self.sizes // BLOCK)])
        blocks, members = int(self._starts[-1]), np.argsort(labels, kind="stable")
        padding_before = self._starts[:-1] * BLOCK - (np.cumsum(self.sizes) - self.sizes)
        self._slots = np.empty(len(labels), np.int64)
        self._slots[members] = np.arange(len(labels)) + np.repeat(padding_before, self.sizes)
        self._is_small = size == NIBBLE_CODES
        padded = -(-subvectors // SUBVECTORS_PER_TURN) * SUBVECTORS_PER_TURN
        self._nibbles = aligned_bytes(blocks * self._is_small, padded, NIBBLE_CODES)
        self._numbers = np.zeros((0 if self._is_small else blocks * BLOCK, subvectors), np.uint16)
        self._scales = np.full((blocks, BLOCK), np.nan, np.float32)

    def put(self, rows: Rows | slice, codes: Shorts, scales: Floats) -> None:
        slots = self._slots[rows]
        self._scales.ravel()[slots] = scales
        if self._is_small:
            put_nibbles(codes, slots, self._nibbles)
        else:
            self._numbers[slots] = codes

    def codes(self, full_sizes: Rows) -> Arrays:
        """`full_sizes` are those of the lists when they hold the whole space."""
        members = np.full(self._scales.size, -1)
        members[self._slots] = np.arange(len(self._slots))
        return {
            "sizes": full_sizes,
            "shares": (self.sizes / np.maximum(full_sizes, 1)).astype(np.float32),
            "starts": self._starts,
            "nibbles": self._nibbles,
            "numbers": self._numbers,
            "scales": self._scales,
            "members": members,
            "slots": self._slots,
        }


def _of_rows(codes: Arrays) -> dict[str, Any]:
    return {name: frozen(codes[name]) for name in ("shares", "starts", "nibbles", "numbers", "scales", "members")}


def _train_lists(sample: Floats, count: int, track: Track) -> Arrays:
    """k-means on the sphere. A centroid's length is that of its rows' mean."""
    centroids, lengths = sample[:count].copy(), np.ones(count, np.float32)
    for _ in track(range(_ROUNDS), "Learning the lists") if count > 1 else range(1):
        labels = _nearest(sample, centroids)
        moved, totals = normalize(sums_by_label(sample, labels, count))
        centroids[totals > 0] = moved[totals > 0]
        lengths = (totals / np.maximum(np.bincount(labels, minlength=count), 1)).astype(np.float32)
    return {"centroids": centroids, "lengths": lengths}


def _train_book(sample: Floats, subvectors: int, size: int, track: Track) -> Floats:
    """k-means in every sub-vector. Fewer than 16 code words are padded with repeats."""
    axes = -(-sample.shape[1] // subvectors)
    first = np.pad(sample[:size], [(0, 0), (0, axes * subvectors - sample.shape[1])])
    book = first.T.reshape(axes, subvectors, size).copy()
    for _ in track(range(2 * _ROUNDS if size <= NIBBLE_CODES else _ROUNDS), "Learning the codes"):
        move_code_words(sample, nearest_codes(sample, frozen(book))[0], book)
    return np.pad(book, [(0, 0), (0, 0), (0, max(NIBBLE_CODES - size, 0))], "edge")


def _nearest(units: Floats, centroids: Floats) -> Rows:
    return np.concatenate([(units[some] @ centroids.T).argmax(axis=1) for some in slices(len(units), 512)])


def _residuals(model: Arrays, units: Floats, labels: Rows) -> tuple[Floats, Floats]:
    """Their rotated directions, and their lengths."""
    residuals = units - model["lengths"][labels, None] * model["centroids"][labels]
    rotate_rows(residuals)
    return normalize(residuals)
