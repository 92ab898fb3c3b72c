"""Merge a base's segments, so that they stay few, and mostly hold rows that are not masked."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from weproxy.index.threads import low_priority_threads
from weproxy.kernels.rows import are_masked
from weproxy.mirror.base import BaseFolder
from weproxy.mirror.segment import Segment, SegmentWriter

_GROWTH = 2  # each segment has more than so many times the rows of all later ones
_MOST_MASKED = 1 / 5  # an exact search reads the masked rows too

_merger = low_priority_threads(1, "weproxy-merger")

Prepare = Callable[[Segment, Sequence[Segment]], Awaitable[None]]
"""Gives a merged segment the index codes of those that it is made of."""


def due_for_merging(segments: Sequence[Segment]) -> Sequence[Segment]:
    """A row is written about once for each time that its segment triples."""
    for place, segment in enumerate(segments):
        later = sum(other.size for other in segments[place + 1 :])
        if (later and segment.size <= _GROWTH * later) or segment.size < (1 - _MOST_MASKED) * len(segment.keys):
            return segments[place:]
    return ()


async def merge(folder: BaseFolder, prepare: Prepare) -> int:
    """Returns the rows merged. Searches go on meanwhile, and later bases can be written."""
    async with folder.lock("merge"):
        if not (base := await asyncio.to_thread(folder.read)) or not (sources := due_for_merging(base.segments)):
            return 0
        with closing(SegmentWriter(folder.path, base.width)) as writer:
            merged = await asyncio.get_running_loop().run_in_executor(_merger, _write, writer, sources)
            await prepare(merged, sources)
            async with folder.lock():
                writer.close()  # a sweep may take its file from here on
                await asyncio.to_thread(_replace, folder, sources, merged, base.lineage)
        return merged.size


def _write(writer: SegmentWriter, sources: Sequence[Segment]) -> Segment:
    for source in sources:
        writer.add_segment(source)
    return writer.finish()[0]


def _replace(folder: BaseFolder, sources: Sequence[Segment], merged: Segment, lineage: str) -> None:
    """In the latest base, which may have masked more of their rows, or all of one."""
    if not (base := folder.read()) or base.lineage != lineage:
        return folder.sweep(base.segments if base else ())
    latest = {segment.name: segment for segment in base.segments}
    for source in sources:
        rows = np.concatenate([source.scored_rows(), source.unscored_rows()])
        if now := latest.get(source.name):
            rows = rows[are_masked(now.masked, rows)]
        merged = merged.without_keys(source.keys.packed(rows))
    names = {source.name for source in sources}
    segments = [*dict.fromkeys(merged if segment.name in names else segment for segment in base.segments)]
    return folder.write(replace(base, segments=segments))
