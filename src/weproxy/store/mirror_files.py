"""A mirror's base on disk. The files are only a cache: whatever is wrong with them, they are built again."""

import logging
import mmap
import shutil
import tempfile
import zlib
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import keys_array
from weproxy.kernels.jit import Floats
from weproxy.kernels.scan import Coded
from weproxy.kernels.scores import normalize
from weproxy.store.mirror import Base, Version

_LAYOUT = 1  # raise it when the files or the codes change
_HUGE_PAGE = 2 << 20
_ARRAYS = ("codes", "code_terms", "metric_terms", "mean", "units")
_FILES = ("keys", *_ARRAYS)

log = logging.getLogger(__name__)


class BaseWriter:
    """Takes a space's rows in batches, and then puts the finished files in place of `folder` in one step."""

    def __init__(self, folder: Path, width: int) -> None:
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder, self._width = folder, width
        self._scratch = tempfile.TemporaryDirectory(prefix=f"{folder.name}.", dir=folder.parent)
        self._draft = Path(self._scratch.name, "draft")
        self._draft.mkdir()
        self._unwritten = bytearray()
        self._keys: list[str] = []
        self._lengths = [np.empty(0, np.float32)]

    def add(self, keys: list[str], vectors: Floats) -> None:
        units, lengths = normalize(vectors)
        self._unwritten += units.data
        self._write_units(len(self._unwritten) // _HUGE_PAGE * _HUGE_PAGE)
        self._keys += keys
        self._lengths.append(lengths)

    def finish(self, version: Version, history: str) -> Base:
        self._write_units(len(self._unwritten))
        units = np.frombuffer(_mapped(self._draft / "units"), np.float32).reshape(-1, self._width)
        coded = ExactIndex.of_units(units, np.concatenate(self._lengths)).coded
        (self._draft / "keys").write_bytes(orjson.dumps(self._keys))
        arrays = {name: getattr(coded, name) for name in _ARRAYS}
        for name in arrays.keys() - {"units"}:
            arrays[name].tofile(self._draft / name)
        manifest = {
            "layout": _LAYOUT,
            "version": asdict(version),
            "history": history,
            "reach": coded.reach,
            "arrays": {name: (array.dtype.str, array.shape) for name, array in arrays.items()},
            "checksums": {name: zlib.crc32(_mapped(self._draft / name)) for name in _FILES},
        }
        (self._draft / "manifest").write_bytes(orjson.dumps(manifest))
        base = _map_base(manifest, {name: _mapped(self._draft / name) for name in _FILES})
        try:
            if self._folder.exists():
                self._folder.rename(self._draft.with_name("old"))
            self._draft.rename(self._folder)
        except OSError as error:  # another proxy got there first; the mapped files serve this one all the same
            log.info("not keeping the mirror in %s: %s", self._folder, error)
        return base

    def _write_units(self, size: int) -> None:
        """Writing whole huge pages lets the system cache, and later map, the file in them."""
        with (self._draft / "units").open("ab") as file:
            file.write(self._unwritten[:size])
        del self._unwritten[:size]

    def close(self) -> None:
        self._scratch.cleanup()


def read_base(folder: Path) -> Base | None:
    try:
        manifest = orjson.loads((folder / "manifest").read_bytes())
        contents = {name: _mapped(folder / name) for name in _FILES}
        checksums = {name: zlib.crc32(content) for name, content in contents.items()}
        if manifest["layout"] == _LAYOUT and manifest["checksums"] == checksums:
            return _map_base(manifest, contents)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError):
        pass
    log.warning("the mirror in %s is damaged or outdated, and will be built again", folder)
    return None


def remove_base(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _map_base(manifest: dict[str, Any], contents: dict[str, mmap.mmap | bytes]) -> Base:
    arrays = {
        name: np.frombuffer(contents[name], kind).reshape(shape) for name, (kind, shape) in manifest["arrays"].items()
    }
    sources = np.arange(len(arrays["units"]))
    index = ExactIndex.of_coded(Coded(**arrays, is_plain=True, reach=manifest["reach"], sources=sources))
    return Base(
        Version(**manifest["version"]), manifest["history"], keys_array(orjson.loads(contents["keys"][:])), index
    )


def _mapped(path: Path) -> mmap.mmap | bytes:
    with path.open("rb") as file:
        if path.stat().st_size == 0:
            return b""
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with suppress(AttributeError, OSError):  # where the system has huge pages, re-scoring misses the TLB less
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping
