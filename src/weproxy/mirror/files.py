"""A mirror's base on disk."""

from collections import Counter
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import numpy as np
import orjson

from weproxy.index.arrays import slices
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import keys_array
from weproxy.kernels.jit import Floats
from weproxy.kernels.scan import Coded
from weproxy.kernels.scores import normalize
from weproxy.mirror.folders import CheckedFolder, DraftFolder, MappedFile
from weproxy.mirror.mirror import Base, Mirror, Version
from weproxy.postgres.vectors import Anomaly, DecodedRows

_HUGE_PAGE = 2 << 20
_ARRAYS = ("codes", "code_terms", "metric_terms", "mean", "units")


class BaseWriter(DraftFolder):
    """Takes a space's rows in batches."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._unwritten = bytearray()
        self._keys: list[str] = []
        self._anomalies: list[tuple[str, Anomaly]] = []
        self._lengths = [np.empty(0, np.float32)]

    def add(self, rows: DecodedRows) -> None:
        self.add_units(rows.keys, *normalize(rows.vectors))
        self._anomalies += rows.anomalies

    def add_units(self, keys: list[str], units: Floats, lengths: Floats) -> None:
        self._unwritten += units.ravel().data
        self._write_units(len(self._unwritten) // _HUGE_PAGE * _HUGE_PAGE)
        self._keys += keys
        self._lengths.append(lengths)

    def finish(self, width: int, version: Version) -> Base:
        self._write_units(len(self._unwritten))
        units = np.frombuffer(MappedFile(self.path / "units").content, np.float32).reshape(-1, width)
        coded = ExactIndex.of_units(units, lengths := np.concatenate(self._lengths)).coded
        counts = Counter([*self._keys, *(key for key, _ in self._anomalies)])
        anomalies = dict(self._anomalies) | {key: Anomaly.IRREGULAR for key, count in counts.items() if count > 1}
        (self.path / "keys").write_bytes(orjson.dumps([self._keys, anomalies]))
        notes = {"version": asdict(version), "reach": coded.reach}
        return _base_of(self.seal({name: getattr(coded, name) for name in _ARRAYS} | {"lengths": lengths}, notes))

    def _write_units(self, size: int) -> None:
        """Writing whole huge pages lets the system cache, and later map, the file in them."""
        with (self.path / "units").open("ab") as file:
            file.write(self._unwritten[:size])
        del self._unwritten[:size]


def read_base(folder: Path) -> Base | None:
    return _base_of(checked) if (checked := CheckedFolder.read(folder)) else None


def merge_changes(mirror: Mirror, folder: Path) -> Base:
    """Write a base that has the mirror's changes in it, without asking Postgres."""
    base, units = mirror.base, mirror.base.index.coded.units
    anomalies = {key: anomaly for anomaly, keys in mirror.unscored.items() for key in keys}
    kept = np.flatnonzero([key not in mirror.changes and key not in anomalies for key in base.keys])
    changed = [(key, change.vector) for key, change in mirror.changes.items() if change.vector is not None]
    vectors = np.array([vector for _, vector in changed], np.float32).reshape(-1, base.width)
    with closing(BaseWriter(folder)) as writer:
        for some in slices(len(kept), _HUGE_PAGE // (4 * base.width)):
            rows = kept[some]
            writer.add_units(base.keys[rows].tolist(), units[rows], base.lengths[rows])
        writer.add(DecodedRows([key for key, _ in changed], vectors, [*anomalies.items()]))
        return writer.finish(base.width, Version(mirror.token, base.version.signature))


def _base_of(checked: CheckedFolder) -> Base:
    manifest, arrays = checked.manifest, checked.arrays()
    lengths = arrays.pop("lengths")
    index = ExactIndex.of_coded(
        Coded(**arrays, is_plain=True, reach=manifest["reach"], sources=np.arange(len(lengths)))
    )
    keys, anomalies = orjson.loads(checked.files.pop("keys").content[:])
    return Base(
        keys_array(keys),
        index,
        lengths,
        Version(**manifest["version"]),
        "{units:08x}{keys:08x}".format_map(checked.checksums),
        {anomaly: frozenset(key for key, other in anomalies.items() if other == anomaly) for anomaly in Anomaly},
        checked.is_intact,
    )
