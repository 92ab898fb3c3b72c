"""Some of a space's rows. They never change: a row that has changed in Postgres is masked, and added to a later one."""

import mmap
import secrets
import tempfile
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from weproxy import machine
from weproxy.index.arrays import scratch, steps
from weproxy.index.exact import NO_MASK, ExactIndex, with_bits
from weproxy.index.hamming import HammingIndex
from weproxy.index.keyed import Part
from weproxy.index.keys import KeyTable, Packed, SomeKeys
from weproxy.index.signed import BitsIndex
from weproxy.kernels.jit import Bytes, Floats, Rows
from weproxy.kernels.rows import Mask, unmasked
from weproxy.kernels.scores import normalize
from weproxy.metric import Metric
from weproxy.mirror.files import ArrayFile, Draft
from weproxy.postgres.vectors import Anomaly, DecodedRows

Oids = NDArray[np.uint32]

KINDS = (None, *Anomaly)  # of rows. None: it has a vector that the kernels can score.
SUFFIX = ".segment"

_SHARE_OF_MEMORY = 1 / 8  # floats that take more are expected to be read from disk


@dataclass(frozen=True, eq=False)
class Segment:
    """The scored rows come first, and have the same numbers in `index`."""

    keys: KeyTable
    index: ExactIndex  # by the cosine
    kinds: Bytes  # each row's place in KINDS
    counts: tuple[int, ...]  # of each kind, without the masked rows
    length_range: tuple[float, float]
    partitions: Oids  # the table that each row is in. Only a file has them.
    file: ArrayFile | None = None
    masked: Mask = field(default_factory=lambda: NO_MASK)
    _signs: dict[None, BitsIndex] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: Collection[str], index: ExactIndex, anomalies: Sequence[tuple[str, Anomaly]]) -> Self:
        table, _ = KeyTable.of(Packed.of([*keys, *(key for key, _ in anomalies)]))
        kinds = np.array([0] * len(keys) + [KINDS.index(anomaly) for _, anomaly in anomalies], np.uint8)
        return cls(table, index, kinds, _counts(kinds), _length_range(index), np.empty(0, np.uint32))

    @classmethod
    def of_file(cls, file: ArrayFile) -> Self:
        arrays, notes = file.arrays(), file.notes
        is_on_disk = arrays["units"].nbytes > _SHARE_OF_MEMORY * machine.memory_limit()
        file.prefer_huge_pages(arrays["units"].nbytes if is_on_disk else 0)
        keys, kinds, partitions = (
            KeyTable(*map(arrays.pop, ("text", "starts", "slots"))),
            *map(arrays.pop, ("kinds", "partitions")),
        )
        index = ExactIndex.of_arrays(notes["reach"], is_on_disk, **arrays)
        return cls(keys, index, kinds, (*notes["counts"],), (notes["shortest"], notes["longest"]), partitions, file)

    @property
    def name(self) -> str:
        assert self.file
        return self.file.path.stem

    @property
    def size(self) -> int:
        return sum(self.counts)

    def rows_of(self, keys: Packed) -> Rows:
        """Those that it has, and that are not masked."""
        rows = self.keys.find(keys, self.masked)
        return rows[rows >= 0]

    def scored_rows_of(self, keys: Packed) -> Rows:
        rows = self.rows_of(keys)
        return rows[rows < len(self.index)]

    def scored_rows(self) -> Rows:
        return unmasked(self.masked, 0, len(self.index))

    def unscored_rows(self) -> Rows:
        return unmasked(self.masked, len(self.index), len(self.keys))

    def anomalies(self, rows: Rows) -> list[tuple[str, Anomaly]]:
        """Of those among the rows that are not scored."""
        rows = rows[rows >= len(self.index)]
        return [
            (key, kind) for key, at in zip(self.keys.at(rows), self.kinds[rows], strict=True) if (kind := KINDS[at])
        ]

    def without(self, rows: Rows) -> Self:
        """None of the rows may be masked already, or listed twice."""
        if not len(rows):
            return self
        counts = (had - lost for had, lost in zip(self.counts, _counts(self.kinds[rows]), strict=True))
        return self.with_mask(with_bits(self.masked, len(self.keys), rows)[0], (*counts,))

    def without_keys(self, keys: Packed) -> Self:
        return self.without(self.rows_of(keys))

    def with_mask(self, masked: Mask, counts: tuple[int, ...]) -> Self:
        return replace(
            self, masked=masked, counts=counts, index=self.index.with_mask(masked, len(self.index) - counts[0])
        )

    def extended(self, rows: DecodedRows) -> "Segment":
        """A new one in memory, without the masked rows."""
        kept = self.scored_rows()
        index = self.index.extended(kept, *normalize(rows.vectors))
        anomalies = [*self.anomalies(self.unscored_rows()), *rows.anomalies]
        return Segment.of([*self.keys.at(kept), *rows.keys], index, anomalies)

    def under(self, metric: Metric) -> ExactIndex:
        if metric is not Metric.HAMMING:
            return self.index if metric is Metric.COSINE else self.index.under(metric)
        bits = self._signs.get(None) or self._signs.setdefault(None, HammingIndex.signs_of(self.index))
        return HammingIndex(self.index.coded, self.index.masked, bits=bits)

    def part(self, metric: Metric, rows: Rows | None = None) -> Part:
        if rows is None:
            return Part(self.under(metric), self.keys, self.file)
        return Part(self.under(metric).subset(rows), SomeKeys(self.keys, rows), self.file)


class SegmentWriter:
    """Takes rows in batches, and holds none of them in memory."""

    def __init__(self, folder: Path, width: int) -> None:
        with ExitStack() as stack:
            self._draft = Draft(folder / f"{secrets.token_hex(8)}{SUFFIX}")
            stack.callback(self._draft.close)
            self._scored, self._unscored = _Spool(stack), _Spool(stack)
            self.close = stack.pop_all().close
        self._draft.append("units", np.empty((0, width), np.float32))
        self._sum = np.zeros(width)

    def add(self, rows: DecodedRows) -> None:
        self.add_units(
            Packed.of(rows.keys), *normalize(rows.vectors), np.array(rows.partitions, np.uint32)[: len(rows.keys)]
        )
        kinds = np.array([KINDS.index(anomaly) for _, anomaly in rows.anomalies], np.uint8)
        partitions = np.array(rows.partitions[len(rows.keys) :], np.uint32)
        self._unscored.add(text=Packed.of([key for key, _ in rows.anomalies]).text, kinds=kinds, partitions=partitions)

    def add_units(self, keys: Packed, units: Floats, lengths: Floats, partitions: Oids) -> None:
        self._draft.append("units", units)
        self._scored.add(text=keys.text, lengths=lengths, kinds=np.zeros(keys.size, np.uint8), partitions=partitions)
        self._sum += units.sum(axis=0)

    def add_segment(self, segment: Segment) -> None:
        """Without its masked rows."""
        coded, keys, scored, unscored = (
            segment.index.coded,
            segment.keys,
            segment.scored_rows(),
            segment.unscored_rows(),
        )
        for rows in (scored[some] for some in steps(len(scored), len(self._sum))):
            self.add_units(keys.packed(rows), coded.units[rows], coded.lengths[rows], segment.partitions[rows])
        for rows in (unscored[some] for some in steps(len(unscored), 16)):
            self._unscored.add(
                text=keys.packed(rows).text, kinds=segment.kinds[rows], partitions=segment.partitions[rows]
            )

    def finish(self) -> tuple[Segment, list[str]]:
        """Also returns the keys that several rows have. Those rows are masked."""
        units, own = self._draft.mapped("units"), dict[str, NDArray[Any]]()
        mean = (self._sum / max(len(units), 1)).astype(np.float32)
        index = ExactIndex.of_units(units, self._scored.array("lengths", np.float32), mean, scratch)
        for name, kind in (("text", np.uint8), ("kinds", np.uint8), ("partitions", np.uint32)):
            self._scored.add(**{name: self._unscored.array(name, kind)})
            own[name] = self._scored.array(name, kind)
        keys, repeated = KeyTable.of(Packed(own["text"], len(own["kinds"])), scratch)
        arrays = {**index.arrays, **own, "starts": keys.starts, "slots": keys.slots}
        del arrays["units"]
        shortest, longest = _length_range(index)
        notes = {"reach": index.coded.reach, "counts": _counts(own["kinds"]), "shortest": shortest, "longest": longest}
        return Segment.of_file(self._draft.seal(arrays, notes)).without(repeated), [*{*keys.at(repeated)}]


class _Spool:
    """Arrays that grow in temporary files."""

    def __init__(self, stack: ExitStack) -> None:
        names = "text", "lengths", "kinds", "partitions"
        self._files = {name: stack.enter_context(tempfile.TemporaryFile()) for name in names}  # noqa: SIM115

    def add(self, **arrays: NDArray[Any]) -> None:
        for name, array in arrays.items():
            self._files[name].write(array.data)

    def array(self, name: str, kind: DTypeLike) -> NDArray[Any]:
        (file := self._files[name]).flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.tell() else b"", kind)


def _counts(kinds: Bytes) -> tuple[int, ...]:
    return (*(int(np.count_nonzero(kinds == place)) for place in range(len(KINDS))),)


def _length_range(index: ExactIndex) -> tuple[float, float]:
    lengths = index.coded.lengths[: len(index)]
    return float(lengths.min(initial=np.finfo(np.float32).max)), float(lengths.max(initial=0))
