"""The part of a mirror that is on disk, where all processes that share a cache find it."""

import shutil
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, closing, suppress
from dataclasses import dataclass, fields
from pathlib import Path

from weproxy.index.arrays import frozen
from weproxy.mirror.files import ArrayFile, Draft, remove_unless_in_use, write_lock
from weproxy.mirror.members import Members
from weproxy.mirror.segment import SUFFIX, Segment


@dataclass(frozen=True, eq=False)
class Base:
    """The whole space at one version."""

    segments: Sequence[Segment]  # at least one, and the oldest first. No key is in two, but for masked rows.
    token: str  # see weproxy.record_version
    signature: str
    members: Members
    lineage: str  # the token of the last copy of the whole space
    changes: int  # rows, since then
    irregular: int  # rows, in that copy

    @property
    def width(self) -> int:
        return self.segments[0].index.width

    @property
    def size(self) -> int:
        """The scored rows."""
        return sum(segment.counts[0] for segment in self.segments)

    def is_intact(self) -> bool:
        """Whether nobody has cut or overwritten the mapped files."""
        return all(segment.file and segment.file.is_intact() for segment in self.segments)

    def is_same(self, other: "Base") -> bool:
        return self.token == other.token and [one.name for one in self.segments] == [one.name for one in other.segments]


class BaseFolder:
    """The file `base` lists the segments, and has their masks. Other files begin with the name of their segment."""

    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / "base"
        self._known: Sequence[Segment] = ()  # their files need no second check
        self._stamp: object = None

    @property
    def has_changed(self) -> bool:
        """Since this process last read or wrote it."""
        return self._current_stamp() not in (None, self._stamp)

    @property
    def bytes(self) -> int:
        with suppress(OSError):
            return sum(path.stat().st_size for path in self.path.iterdir())
        return 0

    def lock(self, name: str = "base") -> AbstractAsyncContextManager[None]:
        return write_lock(self.path / name)

    def read(self) -> Base | None:
        self._stamp, segments = self._current_stamp(), []
        if not (file := ArrayFile.read(self._file)):
            return None
        known = {one.name: one for one in self._known if one.file and one.file.is_intact() and one.file.path.exists()}
        for name, masked in file.arrays().items():
            if not (segment := known.get(name)):
                if not (found := ArrayFile.read(self.path / f"{name}{SUFFIX}")):
                    return None
                segment = Segment.of_file(found)
            segments.append(segment.with_mask(frozen(masked.copy()), (*file.notes["counts"][name],)))
        self._known = segments
        return Base(segments, **file.notes["base"])

    def write(self, base: Base) -> None:
        """The caller holds the lock."""
        notes = {
            "base": {field.name: getattr(base, field.name) for field in fields(base)[1:]},
            "counts": {segment.name: segment.counts for segment in base.segments},
        }
        with closing(Draft(self._file)) as draft:
            draft.seal({segment.name: segment.masked for segment in base.segments}, notes)
        self._known, self._stamp = base.segments, self._current_stamp()
        self.sweep(base.segments)

    def sweep(self, kept: Sequence[Segment]) -> None:
        """Remove the other segments with their codes, and what a killed process has left. The caller holds the lock."""
        for path in [*self.path.glob(f"*{SUFFIX}"), *self.path.glob("*.draft")]:
            if path.stem not in (segment.name for segment in kept):
                remove_unless_in_use(path)
        for path in self.path.glob("*.codes"):
            if not path.with_name(path.name.partition(".")[0] + SUFFIX).exists():
                remove_unless_in_use(path)

    def clear(self) -> None:
        """Before a new copy, as the disk may lack room for two. The caller holds the lock."""
        self._file.unlink(missing_ok=True)
        self._known = ()
        self.sweep(())

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _current_stamp(self) -> object:
        with suppress(OSError):
            return (status := self._file.stat()).st_ino, status.st_mtime_ns
        return None
