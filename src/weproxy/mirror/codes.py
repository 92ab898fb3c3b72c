"""An approximate index of a mirror: one model, and a file of codes for each large segment."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary

from weproxy.index.approximate import ApproximateIndex
from weproxy.index.arrays import Arrays, Vectors, scratch
from weproxy.index.building import quietly
from weproxy.index.exact import ExactIndex
from weproxy.index.quantized import IvfadcIndex
from weproxy.index.threads import low_priority_threads
from weproxy.kernels.jit import Floats
from weproxy.metric import Metric
from weproxy.mirror.base import Base
from weproxy.mirror.files import ArrayFile, Draft, write_lock
from weproxy.mirror.segment import Segment

_Result = TypeVar("_Result")

_FEWEST_ENCODED = 8192  # rows; a smaller segment is as quick to search exactly

_encoder = low_priority_threads(2, "weproxy-encoder")


@dataclass(frozen=True, eq=False)
class Model:
    identity: str
    kind: type[ApproximateIndex]
    arrays: Arrays
    metric: Metric = Metric.COSINE
    most_residual: float = inf  # a segment whose rows lie further from their centroids is searched exactly


@dataclass(frozen=True, slots=True)
class _Encoded:
    index: ApproximateIndex
    file: ArrayFile
    residual: float


class Codes:
    def __init__(self, model: Model, folder: Path) -> None:
        self.model, self._folder = model, folder
        self._encoded = WeakKeyDictionary[ArrayFile, _Encoded]()  # by the file of their segment

    def of(self, segment: Segment) -> _Encoded | None:
        return self._encoded.get(segment.file) if segment.file else None

    def missing(self, base: Base) -> list[Segment]:
        first = largest(base)
        wanted = (one for one in base.segments if len(one.index) >= (1 if one is first else _FEWEST_ENCODED))
        return [segment for segment in wanted if not self.of(segment)]

    def serving(self, base: Base) -> dict[ArrayFile, ApproximateIndex]:
        """By the file of their segment. Codes that someone has cut or overwritten are forgotten."""
        found = {}
        for segment in base.segments:
            if segment.file and (encoded := self._encoded.get(segment.file)):
                if not encoded.file.is_intact():
                    del self._encoded[segment.file]
                elif encoded.residual <= self.model.most_residual:
                    found[segment.file] = encoded.index
        return found

    def misfits(self, base: Base) -> int:
        """The rows of the segments that the model does not fit."""
        encoded = ((segment, self.of(segment)) for segment in base.segments)
        return sum(segment.counts[0] for segment, one in encoded if one and one.residual > self.model.most_residual)

    async def add(self, segment: Segment, sources: Sequence[Segment] = ()) -> None:
        """The processes that share a cache take turns, and only the first encodes. `sources` were merged into it."""
        path = self._folder / f"{segment.name}.{self.model.identity}.codes"
        async with write_lock(self._folder / self.model.identity):
            if segment.file and not self.of(segment):
                self._encoded[segment.file] = await on_encoder_thread(lambda: self._opened(path, segment, sources))

    async def prepare(self, segment: Segment, sources: Sequence[Segment]) -> None:
        is_wanted = len(segment.index) >= _FEWEST_ENCODED or (len(segment.index) and any(map(self.of, sources)))
        if is_wanted and not self.of(segment):
            await self.add(segment, sources)

    def _opened(self, path: Path, segment: Segment, sources: Sequence[Segment]) -> _Encoded:
        if not (file := ArrayFile.read(path)):
            kind = self.model.kind
            pieces = [(self._index_of(source), source.scored_rows()) for source in sources if source.counts[0]]
            index = kind.gather(pieces, scratch) if pieces else self._index_of(segment)
            # The mean alone would hide a source that the model does not fit.
            residuals = [encoded.residual for source in sources if (encoded := self.of(source)) and source.counts[0]]
            residual = max([index.mean_residual if isinstance(index, IvfadcIndex) else 0, *residuals])
            with closing(Draft(path)) as draft:
                file = draft.seal(index.codes, {"residual": residual})
        file.prefer_huge_pages()
        return _Encoded(self.model.kind(self.model.arrays, file.arrays()), file, file.notes["residual"])

    def _index_of(self, segment: Segment) -> ApproximateIndex:
        if (encoded := self.of(segment)) and encoded.file.is_intact():
            return encoded.index
        units = segment.index.coded.units
        vectors: Vectors = units if self.model.metric is Metric.COSINE else _AtTheirLengths(segment.index)
        return self.model.kind.encode(self.model.arrays, vectors, quietly)


@dataclass(frozen=True)
class _AtTheirLengths:
    index: ExactIndex

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: slice) -> Floats:
        return self.index.coded.units[rows] * self.index.coded.lengths[rows, None]


def largest(base: Base) -> Segment:
    return max(base.segments, key=lambda segment: segment.counts[0])


async def on_encoder_thread(work: Callable[[], _Result]) -> _Result:
    """These threads work for all spaces, and give way to clients."""
    return await asyncio.get_running_loop().run_in_executor(_encoder, work)
