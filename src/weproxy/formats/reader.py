"""What the readers of all formats have in common."""

import codecs
import lzma
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
from numpy.typing import NDArray

from weproxy.errors import UserError

MAX_DIMENSIONS = 4096

# No row comes near this size. The cap keeps a file without separators from being read into memory whole.
MAX_ROW_BYTES = 1 << 20

SPARSE_ADVICE = "weproxy needs dense vectors, with a number for every dimension"
UNFINISHED = "last lines without a line break (the file may be cut short)"
MISSING_VECTORS = "rows with a missing or incomplete vector skipped"


class FormatError(Exception):
    """What is wrong with a file. `blaming` adds the file's name."""


@dataclass
class AnomalyCount:
    """How often one kind of anomaly was met, and the position of the first case."""

    count: int
    first: int


@dataclass(frozen=True)
class RawRows:
    """Rows as the file has them: the keys are not decoded and the vectors not checked."""

    keys: list[bytes]
    vectors: NDArray[np.float32]
    positions: list[int]


class FormatReader(ABC):
    """Parses one format, and passes over the rows whose key lacks the prefix."""

    unit = "record"
    columns_read = ""  # for the report, where there was a choice

    def __init__(self, dimensions: int, prefix: bytes) -> None:
        self.dimensions = checked_dimensions(dimensions)
        self.prefix = prefix
        self.position = 0
        self.anomalies: dict[str, AnomalyCount] = {}

    @abstractmethod
    def take(self, count: int) -> RawRows | None:
        """Return up to `count` more rows without judging any later ones, or None at the end."""

    def note(self, anomaly: str, position: int) -> None:
        self.anomalies.setdefault(anomaly, AnomalyCount(0, position)).count += 1

    def check_count(self, promised: int, found: int) -> None:
        if found != promised:
            advice = "it is cut short, or the header is wrong" if found < promised else "correct the header"
            raise FormatError(
                f"the header promises {promised:,} vectors, but the file ends at {self.unit} {self.position} "
                f"with {found:,}; {advice}"
            )


def checked_dimensions(dimensions: int) -> int:
    if not 1 <= dimensions <= MAX_DIMENSIONS:
        raise FormatError(f"its vectors have {dimensions:,} dimensions; 1 to {MAX_DIMENSIONS:,} are supported")
    return dimensions


@contextmanager
def blaming(name: str, reader: FormatReader | None = None) -> Iterator[None]:
    """Turn every way in which reading can fail into a UserError that names the file."""
    try:
        yield
    except FormatError as error:
        raise UserError(f"{name}: {error}") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError) as error:
        where = f" after {reader.unit} {reader.position}" if reader and reader.position else ""
        # gzip and bz2 report bad data as an OSError too, but one without a system error's text.
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{name}: cannot be read{where}: {error.strerror}") from error
        raise UserError(f"{name}: is cut short or damaged{where} ({error}); fetch it again") from error


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    """All lines from the start, with their line breaks and without a byte order mark."""
    stream.seek(0)
    for position, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES), b""), 1):
        if len(line) == MAX_ROW_BYTES:
            raise overlong(position)
        yield position, line.removeprefix(codecs.BOM_UTF8) if position == 1 else line


def overlong(position: int) -> FormatError:
    return FormatError(f"line {position} is over {MAX_ROW_BYTES >> 20} MB long, too long for a vector")


def carriage_return(position: int) -> FormatError:
    return FormatError(f"line {position} has a carriage return inside it; end the lines with LF or CRLF")


def excerpt(content: bytes) -> str:
    """Quote the start of some content for a message."""
    return repr(content[:40].decode(errors="replace")) + ("..." if len(content) > 40 else "")
