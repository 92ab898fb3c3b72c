"""Folders of memory-mapped arrays, with checksums. They are only a cache: whatever is wrong, they are made again."""

import math
import mmap
import os
import shutil
import weakref
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import structlog
from filelock import AsyncFileLock

from weproxy.index.arrays import Arrays

_LAYOUT = 6  # raise it when the files or the codes change
_CACHE_LINE = 64

log = structlog.get_logger(__name__)


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self.content: mmap.mmap | bytes = b""
        if self._stamp[0]:
            self.content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
            with suppress(AttributeError, OSError):  # where the system has huge pages, re-scoring misses the TLB less
                self.content.madvise(mmap.MADV_HUGEPAGE)

    def is_intact(self) -> bool:
        """A mapping outlives its file's deletion, but shows whatever is written to it."""
        return self._current_stamp() == self._stamp

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class CheckedFolder:
    """A folder's files. `manifest` describes the arrays among them, and holds whatever else its writer added."""

    def __init__(self, folder: Path) -> None:
        self.files = {path.name: MappedFile(path) for path in folder.iterdir() if path.name != "seal"}
        self.checksums = {"layout": _LAYOUT} | {name: zlib.crc32(file.content) for name, file in self.files.items()}

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not folder.exists():
            return None
        with suppress(OSError, orjson.JSONDecodeError):
            if orjson.loads((folder / "seal").read_bytes()) == (checked := cls(folder)).checksums:
                return checked
        log.warning("a mirror's files are damaged or outdated, and will be built again", folder=str(folder))
        return None

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(orjson.loads(self.files["manifest"].content[:]))

    def arrays(self) -> dict[str, Any]:
        return {
            name: np.frombuffer(self.files[file].content, kind, math.prod(shape), offset).reshape(shape)
            for name, (file, offset, kind, shape) in self.manifest["arrays"].items()
        }

    def is_intact(self) -> bool:
        """Whether nobody has cut or overwritten the arrays."""
        return all(map(MappedFile.is_intact, self._array_files))

    @cached_property
    def _array_files(self) -> set[MappedFile]:
        return {self.files[file] for file, *_ in self.manifest["arrays"].values()}


class DraftFolder:
    """Takes the place of `folder` once `seal` has written its checksums. The caller holds the `write_lock`."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.path = folder, folder.with_suffix(".draft")
        shutil.rmtree(folder, ignore_errors=True)  # it is of no more use, and the disk may lack room for two
        self.path.mkdir(mode=0o700)

    def seal(self, arrays: Arrays, notes: Mapping[str, object]) -> CheckedFolder:
        """An array may be in a file of its name already. The others share one, as each search checks its files."""
        places = {name: (name, 0) for name in arrays if (self.path / name).exists()}
        with (self.path / "codes").open("wb") as file:
            for name in sorted(arrays.keys() - places, key=lambda name: -arrays[name].nbytes):
                places[name] = "codes", file.tell()
                file.write(arrays[name].ravel().data)
                file.write(bytes(-arrays[name].nbytes % _CACHE_LINE))
        described = {name: (*places[name], array.dtype.str, array.shape) for name, array in arrays.items()}
        (self.path / "manifest").write_bytes(orjson.dumps({**notes, "arrays": described}))
        checked = CheckedFolder(self.path)
        (self.path / "seal").write_bytes(orjson.dumps(checked.checksums))
        self.path.rename(self._folder)
        return checked

    def close(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


@asynccontextmanager
async def write_lock(folder: Path) -> AsyncIterator[None]:
    """Wait until no other process writes this folder, and clear away what a killed one left."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with AsyncFileLock(folder.with_suffix(".lock"), run_in_executor=False):
        shutil.rmtree(folder.with_suffix(".draft"), ignore_errors=True)
        yield


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()
