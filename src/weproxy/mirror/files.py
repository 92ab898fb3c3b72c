"""Files of memory-mapped arrays, with a checksum. They are only a cache: whatever is wrong, they are made again."""

import fcntl
import math
import mmap
import os
import secrets
import weakref
import zlib
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
import orjson
import structlog
from filelock import AsyncFileLock
from numpy.typing import NDArray

from weproxy.index.arrays import Arrays, slices

_LAYOUT = 7  # raise it when the files or the codes change. Checksums start from it.
_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20

log = structlog.get_logger(__name__)


class ArrayFile:
    """The arrays, then JSON that describes them and holds the writer's `notes`, its size, and the checksum."""

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._current_stamp()
        self._content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self.notes: dict[str, Any] = orjson.loads(self._content[-8 - int.from_bytes(self._content[-8:-4]) : -8])

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            file = cls(path)
            if zlib.crc32(memoryview(file._content)[:-4], _LAYOUT).to_bytes(4) == file._content[-4:]:
                return file
        except FileNotFoundError:
            return None
        except ValueError:
            pass
        log.warning("a mirror's file is damaged or outdated, and will be built again", file=str(path))
        return None

    def arrays(self) -> dict[str, Any]:
        return {name: _array(self._content, *place) for name, place in self.notes["arrays"].items()}

    def prefer_huge_pages(self, start: int = 0) -> None:
        """Searches then miss the TLB less. But each page that is not in memory takes 2 MB of reading."""
        with suppress(AttributeError, OSError):
            self._content.madvise(mmap.MADV_HUGEPAGE, start // mmap.PAGESIZE * mmap.PAGESIZE)

    def is_intact(self) -> bool:
        """A mapping outlives its file's deletion, but shows whatever is written to it."""
        return self._current_stamp() == self._stamp

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Draft:
    """Takes the place of `path` once it is sealed. Until it is closed, `remove_unless_in_use` spares it."""

    def __init__(self, path: Path) -> None:
        self._path, self._draft = path, path.with_name(f"{secrets.token_hex(8)}.draft")
        self._file = self._draft.open("x+b")
        fcntl.flock(self._file, fcntl.LOCK_SH)
        self._places: dict[str, tuple[int, str, tuple[int, ...]]] = {}
        self._unwritten, self._checksum = bytearray(), _LAYOUT

    def append(self, name: str, array: NDArray[Any]) -> None:
        """Under the last array's name, it adds rows to that."""
        if name not in self._places:
            self._write(bytes(-self._size % _CACHE_LINE))
            self._places[name] = self._size, array.dtype.str, (0, *array.shape[1:])
        offset, kind, (count, *rest) = self._places[name]
        self._places[name] = offset, kind, (count + len(array), *rest)
        content = array.ravel().view(np.uint8)
        for some in slices(len(content), _HUGE_PAGE):
            self._write(content[some].data)

    def mapped(self, name: str) -> NDArray[Any]:
        self._flush(len(self._unwritten))
        return _array(
            mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ) if self._size else b"", *self._places[name]
        )

    def seal(self, arrays: Arrays, notes: Mapping[str, object]) -> ArrayFile:
        for name, array in arrays.items():
            self.append(name, array)
        described = orjson.dumps({**notes, "arrays": self._places})
        self._write(described + len(described).to_bytes(4))
        self._write(self._checksum.to_bytes(4))
        self._flush(len(self._unwritten))
        file = ArrayFile(self._draft)
        file.path = self._draft.rename(self._path)
        return file

    def close(self) -> None:
        self._draft.unlink(missing_ok=True)
        with suppress(OSError):  # it would try again to write what a full disk has refused
            self._file.close()

    @property
    def _size(self) -> int:
        return self._file.tell() + len(self._unwritten)

    def _write(self, data: bytes | memoryview) -> None:
        """Writing whole huge pages lets the system cache, and later map, the file in them."""
        self._unwritten += data
        self._checksum = zlib.crc32(data, self._checksum)
        if (beyond := self._size % _HUGE_PAGE) < len(self._unwritten):
            self._flush(len(self._unwritten) - beyond)

    def _flush(self, size: int) -> None:
        self._file.write(memoryview(self._unwritten)[:size])
        self._file.flush()
        del self._unwritten[:size]


@asynccontextmanager
async def write_lock(path: Path) -> AsyncIterator[None]:
    """Wait until no other process or task writes this file."""
    path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    async with AsyncFileLock(path.with_suffix(".lock"), run_in_executor=False):
        yield


def remove_unless_in_use(path: Path) -> None:
    """Whoever only has it mapped can go on."""
    with suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()


def _array(content: mmap.mmap | bytes, offset: int, kind: str, shape: tuple[int, ...]) -> NDArray[Any]:
    return np.frombuffer(content, kind, math.prod(shape), offset).reshape(shape)
