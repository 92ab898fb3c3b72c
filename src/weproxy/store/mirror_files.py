"""A mirror's base on disk. The files are only a cache: whatever is wrong with them, they are built again."""

import mmap
import os
import shutil
import weakref
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import structlog
from filelock import AsyncFileLock

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import keys_array
from weproxy.kernels.jit import Floats
from weproxy.kernels.scan import Coded
from weproxy.kernels.scores import normalize
from weproxy.store.mirror import Base, Version

_LAYOUT = 2  # raise it when the files or the codes change
_HUGE_PAGE = 2 << 20
_ARRAYS = ("codes", "code_terms", "metric_terms", "mean", "units")
_FILES = ("manifest", "keys", *_ARRAYS)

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


@asynccontextmanager
async def right_to_write(folder: Path) -> AsyncIterator[None]:
    """Wait until no other process builds this base, and clear away what a killed one left."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    async with AsyncFileLock(folder.with_suffix(".lock"), run_in_executor=False):
        shutil.rmtree(folder.with_suffix(".draft"), ignore_errors=True)
        yield


class BaseWriter:
    """Takes a space's rows in batches, and then puts the finished files in place of `folder`."""

    def __init__(self, folder: Path) -> None:
        """The caller has the `right_to_write`."""
        self._folder, self._draft = folder, folder.with_suffix(".draft")
        shutil.rmtree(folder, ignore_errors=True)  # it is of no more use, and the disk may lack room for two
        self._draft.mkdir(mode=0o700)
        self._unwritten = bytearray()
        self._keys: list[str] = []
        self._lengths = [np.empty(0, np.float32)]

    def add(self, keys: list[str], vectors: Floats) -> None:
        units, lengths = normalize(vectors)
        self._unwritten += units.data
        self._write_units(len(self._unwritten) // _HUGE_PAGE * _HUGE_PAGE)
        self._keys += keys
        self._lengths.append(lengths)

    def finish(self, width: int, version: Version, history: str) -> Base:
        self._write_units(len(self._unwritten))
        units = np.frombuffer(MappedFile(self._draft / "units").content, np.float32).reshape(-1, width)
        coded = ExactIndex.of_units(units, np.concatenate(self._lengths)).coded
        (self._draft / "keys").write_bytes(orjson.dumps(self._keys))
        arrays = {name: getattr(coded, name) for name in _ARRAYS}
        for name in arrays.keys() - {"units"}:
            (self._draft / name).write_bytes(arrays[name].data)
        manifest = {
            "version": asdict(version),
            "history": history,
            "reach": coded.reach,
            "arrays": {name: (array.dtype.str, array.shape) for name, array in arrays.items()},
        }
        (self._draft / "manifest").write_bytes(orjson.dumps(manifest))
        files = _map_files(self._draft)
        (self._draft / "seal").write_bytes(_seal(files))
        self._draft.rename(self._folder)
        return _base_of(files)

    def _write_units(self, size: int) -> None:
        """Writing whole huge pages lets the system cache, and later map, the file in them."""
        with (self._draft / "units").open("ab") as file:
            file.write(self._unwritten[:size])
        del self._unwritten[:size]

    def close(self) -> None:
        shutil.rmtree(self._draft, ignore_errors=True)


def read_base(folder: Path) -> Base | None:
    if not folder.exists():
        return None
    with suppress(OSError):
        if (folder / "seal").read_bytes() == _seal(files := _map_files(folder)):
            return _base_of(files)
    log.warning("a mirror's files are damaged or outdated, and will be built again", folder=str(folder))
    return None


def remove_base(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _map_files(folder: Path) -> dict[str, MappedFile]:
    return {name: MappedFile(folder / name) for name in _FILES}


def _seal(files: Mapping[str, MappedFile]) -> bytes:
    return orjson.dumps({"layout": _LAYOUT} | {name: zlib.crc32(file.content) for name, file in files.items()})


def _base_of(files: Mapping[str, MappedFile]) -> Base:
    manifest: dict[str, Any] = orjson.loads(files["manifest"].content[:])
    arrays = {
        name: np.frombuffer(files[name].content, kind).reshape(shape)
        for name, (kind, shape) in manifest["arrays"].items()
    }
    sources = np.arange(len(arrays["units"]))
    index = ExactIndex.of_coded(Coded(**arrays, is_plain=True, reach=manifest["reach"], sources=sources))
    keys = keys_array(orjson.loads(files["keys"].content[:]))
    in_use = [files[name] for name in _ARRAYS]
    return Base(
        Version(**manifest["version"]), manifest["history"], keys, index, lambda: all(map(MappedFile.is_intact, in_use))
    )
