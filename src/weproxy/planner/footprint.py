"""The memory and disk that a column's mirror takes. mirror/segment.py and index/quantized.py have the layouts."""

from dataclasses import dataclass
from pathlib import Path

from rich.filesize import decimal

from weproxy import machine

WORKING_BYTES = 120_000_000  # that a worker allocates while it copies, merges or indexes

_PER_KEY, _PER_VECTOR, _PER_INDEXED = 22, 8, 12  # bytes, beside a key's text and a vector's codes
_WORKING_BYTES_PER_ROW = 16
_TRAINED_ROWS = 2048 * 64


@dataclass(frozen=True)
class Footprint:
    """With one approximate index, which the proxy may build by itself."""

    rows: int
    vectors: int
    width: int
    key_bytes: float

    @property
    def memory(self) -> int:
        """For searches at their speed: all of the files but the floats. The workers share it."""
        codes = self.vectors * (0.75 * self.width + _PER_VECTOR + _PER_INDEXED)
        return int(codes + self.rows * (_PER_KEY + self.key_bytes))

    @property
    def peak_memory(self) -> int:
        return self.memory + WORKING_BYTES + _WORKING_BYTES_PER_ROW * self.rows

    @property
    def disk(self) -> int:
        return self.memory + 4 * self.width * self.vectors

    @property
    def peak_disk(self) -> int:
        """A merge or a new copy writes all of it again, and the codes pass through temporary files."""
        return 2 * self.disk + self.memory + 4 * self.width * min(self.vectors, _TRAINED_ROWS)

    def __str__(self) -> str:
        memory = f"{decimal(self.memory)} of memory ({decimal(self.peak_memory)} at its peak)"
        return f"{memory} and {decimal(self.disk)} of disk ({decimal(self.peak_disk)} at its peak)"

    def shortage(self, cache: Path, reusable: int = 0) -> str | None:
        """What this machine lacks for it. `reusable` bytes of the cache's disk hold an earlier copy."""
        if self.peak_memory > (limit := machine.memory_limit()):
            return f"{decimal(self.peak_memory)} of memory, and there are {decimal(limit)}"
        if (needed := self.disk + self.memory) > (free := machine.free_disk(cache) + reusable):
            return f"{decimal(needed)} of disk, and {decimal(free)} are free"
        return None
