"""Product quantization: of residuals in the nearest lists (IVFADC), or of all rows in a single list (PQ)."""

from collections.abc import Mapping, Sequence
from copy import copy
from threading import Lock
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from weproxy.index.approximate import MOST_BATCHED, ApproximateIndex, Effort, Parameters
from weproxy.index.arrays import Allocate, Arrays, Vectors, aligned, frozen, scratch, slices, steps
from weproxy.index.best import Best
from weproxy.index.building import Track, in_parallel, quietly
from weproxy.index.exact import NO_MASK, QUERIES_PER_SCAN, ExactIndex
from weproxy.kernels.boxes import boxed
from weproxy.kernels.codes import rotate_rows
from weproxy.kernels.jit import Floats, Rows, Shorts
from weproxy.kernels.lookups import NIBBLE_CODES, SUBVECTORS_PER_TURN
from weproxy.kernels.products import Lists, search_and_verify, search_lists
from weproxy.kernels.quantizing import (
    add_by_label,
    assign_slots,
    get_nibbles,
    move_code_words,
    nearest_codes,
    put_nibbles,
)
from weproxy.kernels.routing import Routing
from weproxy.kernels.rows import COSINE, Mask
from weproxy.kernels.scores import normalize
from weproxy.kernels.simd import BLOCK

_MOST_LISTS_BY_DEFAULT = 2048  # filling them takes rows * lists steps, which would grow faster than the data
_ROUNDS = 10  # of k-means
_ROWS_PER_LIST_LEARNT = 64
_ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT = 64, 8192
_ROWS_FOR_GAPS = 200
# In units of the rows' squared distance from their centroids. On words and sentences, 3 reads a few more rows.
_SHARPNESS, _LEAST_SPREAD = 4.5, 1e-4
_ROWS_GATHERED = 8192  # at once
_TABLE_BYTES = 8 << 20  # of a batch


class IvfadcIndex(ApproximateIndex):
    """The model is `centroids`, `lengths` and `book`, as in `kernels.products`, and `gaps`, as in `kernels.routing`.

    Without `gaps`, as 0.3.0 stored its models, every query probes as many lists.
    """

    LIMITS: ClassVar[Mapping[str, int]] = {"lists": 65_536, "subvectors": 4096, "centroids": 1024}

    def __init__(self, model: Arrays, codes: Arrays) -> None:
        super().__init__(model, codes)
        radii = np.linalg.norm(model["book"], axis=0).max(axis=1)
        gaps = model.get("gaps", np.zeros_like(model["lengths"]))
        sharpness = _sharpness(model["lengths"]) if "gaps" in model else 0.0
        routing = Routing(_searchable(model["centroids"]).coded, frozen(codes["shares"]), frozen(gaps), sharpness)
        self._lists = Lists(routing, frozen(model["lengths"]), frozen(model["book"]), frozen(radii), **_of_rows(codes))
        self._box = boxed(self._lists)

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
        layout, lock = _Layout(model, labels := _labels(vectors, model["centroids"], track), scratch), Lock()

        def encode_some(some: slice) -> None:
            directions, lengths = _residuals(model, vectors[some], labels[some])
            codes, agreement = nearest_codes(directions, frozen(model["book"]))
            unbiased_scales = np.divide(lengths, np.maximum(agreement, 0.05), dtype=np.float32)
            with lock:  # two rows share each byte
                layout.put(some, codes, unbiased_scales)

        in_parallel(encode_some, steps(len(vectors), model["centroids"].shape[1]), track, "Encoding")
        return cls(model, layout.codes(layout.sizes))

    @classmethod
    def gather(cls, pieces: Sequence[tuple[Self, Rows]], allocate: Allocate) -> Self:
        layout = _Layout.gathered(pieces, allocate)
        return pieces[0][0]._with(layout.codes(layout.sizes))

    def subset(self, rows: Rows, allocate: Allocate = aligned) -> Self:
        """A set may lie far from the nearest list, so that no gap tells how many lists a query needs."""
        return self._with(_Layout.gathered([(self, rows)], allocate).codes(self.codes["sizes"]), sharpness=0.0)

    def candidates(self, queries: Floats, count: int, effort: Effort, masked: Mask = NO_MASK) -> Best:
        return Best(*search_lists(self._box, masked, queries, effort.probes, count, effort.is_batched))

    def _verified(self, exact: ExactIndex, queries: Floats, k: int, count: int, effort: Effort) -> Best:
        if self.scores_by_metric or exact.coded.metric != COSINE:
            return super()._verified(exact, queries, k, count, effort)
        return Best(*search_and_verify(self._box, exact.box, queries, effort.probes, count, effort.is_batched, k))

    @property
    def mean_residual(self) -> float:
        """About how far the rows are from their lists' centroids. It grows where the model fits them less."""
        scales, count = self.codes["scales"], len(self.codes["slots"])
        return sum(float(np.nansum(scales[some])) for some in steps(*scales.shape)) / max(count, 1)

    def _with(self, codes: Arrays, **routing: Any) -> Self:
        """It shares what was derived from the model."""
        other, changed = copy(self), self._lists.routing._replace(shares=frozen(codes["shares"]), **routing)
        other.codes, other._lists = codes, self._lists._replace(routing=changed, **_of_rows(codes))
        other._box = boxed(other._lists)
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
        self.sizes, self._is_used = np.zeros(len(model["lengths"]), np.int64), model["lengths"] > 0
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
        """`full_sizes` are those of the lists when they hold the whole segment.

        A list that only other segments have rows for counts too, so that a merge does not change what a query probes.
        """
        return {
            "sizes": full_sizes,
            "shares": np.where(full_sizes, self.sizes / np.maximum(full_sizes, 1), self._is_used).astype(np.float32),
            "starts": self._starts,
            "nibbles": self._nibbles,
            "numbers": self._numbers,
            "scales": self._scales,
            "members": self._members,
            "slots": self._slots,
        }


def _of_rows(codes: Arrays) -> dict[str, Any]:
    return {name: frozen(codes[name]) for name in ("starts", "nibbles", "numbers", "scales", "members")}


def _rows_for_book(parameters: Parameters) -> int:
    return max(parameters["centroids"] * _ROWS_PER_CODE_LEARNT, _FEWEST_ROWS_LEARNT)


def _train_lists(sample: Vectors, count: int, track: Track) -> Arrays:
    """k-means on the sphere. A centroid's length is that of its rows' mean."""
    centroids, lengths = sample[:count].copy(), np.ones(count, np.float32)
    held_out = min(_ROWS_FOR_GAPS, len(sample) // 8)  # a training row is nearer to its centroid than a query is
    for _ in track(range(_ROUNDS), "Learning the lists") if count > 1 else range(1):
        sums = np.zeros_like(centroids)
        labels = _labels(sample, centroids, quietly)[: len(sample) - held_out]
        for some in steps(len(labels), centroids.shape[1]):
            add_by_label(sample[some], labels[some].astype(np.int64), sums)
        moved, totals = normalize(sums)
        centroids[totals > 0] = moved[totals > 0]
        lengths = (totals / np.maximum(np.bincount(labels, minlength=count), 1)).astype(np.float32)
    gaps = _typical_gaps(sample[-max(held_out, 1) :], centroids, _sharpness(lengths))
    return {"centroids": centroids, "lengths": lengths, "gaps": gaps}


def _sharpness(lengths: Floats) -> float:
    return _SHARPNESS / max(1 - float(np.mean(lengths**2)), _LEAST_SPREAD)


def _typical_gaps(queries: Floats, centroids: Floats, sharpness: float) -> Floats:
    """For each number of probes, the gap with which these queries take that many lists on average."""
    distances, ranks = np.sort(-queries @ centroids.T), np.log(np.arange(1, len(centroids) + 1, dtype=np.float32))
    priorities = np.sort(ranks + sharpness * (distances - distances[:, :1]), axis=None)
    return np.asarray((priorities[len(queries) - 1 :: len(queries)] - ranks) / sharpness, np.float32)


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


def _labels(vectors: Vectors, centroids: Floats, track: Track) -> NDArray[np.int32]:
    labels, searchable = scratch((len(vectors),), np.int32), _searchable(centroids)

    def label_some(some: slice) -> None:
        labels[some] = _nearest(vectors[some], searchable)

    if len(centroids) > 1:
        in_parallel(label_some, steps(len(vectors), centroids.shape[1]), track, "Filling the lists")
    return labels


def _nearest(units: Floats, centroids: ExactIndex) -> Rows:
    """By the codes, which takes a third of the time of a matrix product."""
    best = Best.empty(len(units), 1)
    for some in slices(len(units), QUERIES_PER_SCAN):
        centroids.improve(Best(best.scores[some], best.rows[some]), 0, np.array(units[some], np.float32))
    return best.rows[:, 0]


def _residuals(model: Arrays, units: Floats, labels: NDArray[Any]) -> tuple[Floats, Floats]:
    """Their rotated directions, and their lengths."""
    residuals = units - model["lengths"][labels, None] * model["centroids"][labels]
    rotate_rows(residuals)
    return normalize(residuals)
