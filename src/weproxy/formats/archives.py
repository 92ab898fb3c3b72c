"""Compressed streams and archives, recognised by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePosixPath
from tempfile import NamedTemporaryFile
from typing import IO, Any, cast

from weproxy.formats.reader import FormatError

Opener = Callable[[], IO[bytes]]
Members = dict[PurePosixPath, Opener]

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_ZIP = re.compile(rb"PK(\x03\x04|\x05\x06)")
_TAR = re.compile(rb".{257}ustar(\0|  \0)", re.DOTALL)
_MAX_LISTED = 20


def open_file(path: Path, resources: ExitStack) -> IO[bytes]:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise FormatError("is a pipe or a device; save its content to a file first")
    return resources.enter_context(path.open("rb"))


def on_disk(stream: IO[bytes], resources: ExitStack) -> IO[bytes]:
    """A plain file with the stream's content, for formats that are read out of order."""
    if type(stream) is io.BufferedReader:
        return stream
    copy = resources.enter_context(NamedTemporaryFile(prefix="weproxy-"))  # noqa: SIM115
    stream.seek(0)
    shutil.copyfileobj(stream, copy)
    copy.seek(0)
    return copy


def peek(stream: IO[bytes], size: int) -> bytes:
    """Return the start of a stream, and rewind it."""
    head = stream.read(size)
    stream.seek(0)
    return head


def decompressed(stream: IO[bytes], resources: ExitStack) -> IO[bytes]:
    head = peek(stream, 16)
    for signature, decompress in _DECOMPRESSORS.items():
        if re.match(signature, head):
            return cast(IO[bytes], resources.enter_context(decompress(stream)))
    return stream


def members_of(stream: IO[bytes], resources: ExitStack) -> Members | None:
    """Return an archive's files in their stored order, or None if the stream is no archive."""
    head = peek(stream, 512)
    if _ZIP.match(head):
        return _zip_members(stream, resources)
    if _TAR.match(head):
        return _tar_members(stream, resources)
    return None


def choose(members: Members, wanted: str | None) -> Opener:
    """Pick the named member, whose folder may be left out, or else the only one."""
    if wanted is not None and PurePosixPath(wanted) in members:
        return members[PurePosixPath(wanted)]
    # Archives made on macOS carry a hidden twin of every file.
    visible = [path for path in members if not path.name.startswith(".")]
    if not visible:
        raise FormatError("the archive is empty")
    matches = [path for path in visible if wanted in (None, path.name)]
    if len(matches) == 1:
        return members[matches[0]]
    listing = ", ".join(map(str, visible[:_MAX_LISTED])) + (", ..." if len(visible) > _MAX_LISTED else "")
    problem = "holds several files" if matches else "has no such member"
    raise FormatError(f"the archive {problem}; choose one with --member: {listing}")


def extract(members: Members, folder: PurePosixPath, names: Collection[str], destination: Path) -> None:
    """Copy those of a folder's named files that exist, in stored order: seeking back means decompressing anew."""
    for path, open_member in members.items():
        if path.parent == folder and path.name in names:
            with open_member() as source, (destination / path.name).open("wb") as target:
                shutil.copyfileobj(source, target)


def _zip_members(stream: IO[bytes], resources: ExitStack) -> Members:
    def open_member(entry: zipfile.ZipInfo) -> IO[bytes]:
        try:
            return archive.open(entry.filename)
        except (RuntimeError, ValueError) as error:  # a password, or a method such as Deflate64
            raise FormatError(f"cannot unpack {entry.filename} ({error}); unpack the archive first") from error

    try:
        archive = resources.enter_context(zipfile.ZipFile(stream))
    except (NotImplementedError, ValueError) as error:
        raise zipfile.BadZipFile(error) from error
    files = (entry for entry in archive.infolist() if not entry.filename.endswith("/"))
    return {PurePosixPath(entry.filename): partial(open_member, entry) for entry in files}


def _tar_members(stream: IO[bytes], resources: ExitStack) -> Members:
    archive = resources.enter_context(tarfile.TarFile(fileobj=stream))
    files = [entry for entry in archive if entry.isfile()]
    # tarfile stops at its own end mark, short of the checksum that closes a compressed stream.
    while stream.read(1 << 20):
        pass
    return {PurePosixPath(entry.name): cast(Opener, partial(archive.extractfile, entry)) for entry in files}
