"""A mirror's base on disk."""

from dataclasses import asdict
from pathlib import Path

import numpy as np
import orjson

from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import keys_array
from weproxy.kernels.jit import Floats
from weproxy.kernels.scan import Coded
from weproxy.kernels.scores import normalize
from weproxy.store.mirror import Base, Version
from weproxy.store.sealed import Draft, MappedFile, Sealed

_HUGE_PAGE = 2 << 20
_ARRAYS = ("codes", "code_terms", "metric_terms", "mean", "units")


class BaseWriter(Draft):
    """Takes a space's rows in batches."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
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
        units = np.frombuffer(MappedFile(self.path / "units").content, np.float32).reshape(-1, width)
        coded = ExactIndex.of_units(units, np.concatenate(self._lengths)).coded
        (self.path / "keys").write_bytes(orjson.dumps(self._keys))
        notes = {"version": asdict(version), "history": history, "reach": coded.reach}
        return _base_of(self.seal({name: getattr(coded, name) for name in _ARRAYS}, notes))

    def _write_units(self, size: int) -> None:
        """Writing whole huge pages lets the system cache, and later map, the file in them."""
        with (self.path / "units").open("ab") as file:
            file.write(self._unwritten[:size])
        del self._unwritten[:size]


def read_base(folder: Path) -> Base | None:
    return _base_of(sealed) if (sealed := Sealed.read(folder)) else None


def _base_of(sealed: Sealed) -> Base:
    manifest, arrays = sealed.manifest, sealed.arrays()
    sources = np.arange(len(arrays["units"]))
    index = ExactIndex.of_coded(Coded(**arrays, is_plain=True, reach=manifest["reach"], sources=sources))
    keys = keys_array(orjson.loads(sealed.files.pop("keys").content[:]))
    digest = "{units:08x}{keys:08x}".format_map(sealed.checksums)
    return Base(Version(**manifest["version"]), manifest["history"], digest, keys, index, sealed.is_intact)
