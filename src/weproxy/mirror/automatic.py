"""The index that the proxy builds by itself from a mirror. It lives in the cache alone, so it needs no right."""

import secrets
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import structlog

from weproxy.index import calibration
from weproxy.index.building import quietly
from weproxy.index.keyed import KeyedIndex
from weproxy.index.lifted import L2Index, ProductIndex
from weproxy.index.quantized import IvfadcIndex
from weproxy.index.threads import CORES, SearchThreads
from weproxy.metric import Metric
from weproxy.mirror.base import Base
from weproxy.mirror.codes import Codes, Model, on_encoder_thread
from weproxy.mirror.files import ArrayFile, Draft, remove_unless_in_use, write_lock
from weproxy.planner.curves import Curves
from weproxy.planner.facts import MOST_DRIFT, IndexName

PREFIX = "automatic-"  # of their identities

_KINDS: dict[Metric, type[IvfadcIndex]] = {
    Metric.COSINE: IvfadcIndex,
    Metric.INNER_PRODUCT: ProductIndex,
    Metric.L2: L2Index,
}
_FURTHER = 1.05  # times as far from their centroids as at first, past which rows are of another kind
_MOST_CHANGED = 0.5  # of the rows, even if they are of the same kind

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Training:
    codes: Codes
    curves: Curves
    lineage: str
    changes: int  # as the base had counted them

    def is_outdated(self, base: Base) -> bool:
        is_worn = base.changes - self.changes >= _MOST_CHANGED * base.size
        return base.lineage != self.lineage or is_worn or self.codes.misfits(base) > MOST_DRIFT * base.size


def identity_for(metric: Metric) -> str:
    return PREFIX + metric.name.lower().replace("_", "-")


def name_for(metric: Metric) -> IndexName:
    return IndexName("automatic" if metric is Metric.COSINE else f"automatic, for {metric.value}", "ivfadc")


async def renewed(earlier: Training | None, base: Base, metric: Metric, folder: Path, space: str) -> Training:
    """Another process's, if that has a newer one. Otherwise it is trained."""
    async with write_lock(folder / f"{identity_for(metric)}-training"):
        path = folder / f"{identity_for(metric)}.model"
        stored = await on_encoder_thread(lambda: _read(path, metric))
        is_new = stored and not (earlier and earlier.codes.model.identity == stored.codes.model.identity)
        if stored and is_new and not stored.is_outdated(base):
            return stored
        log.info("indexing", space=space)
        training = await _trained(base, metric, folder)
        await on_encoder_thread(lambda: _write(path, training))
        return training


async def _trained(base: Base, metric: Metric, folder: Path) -> Training:
    kind, segments = _KINDS[metric], [segment for segment in base.segments if segment.counts[0]]
    rows = KeyedIndex([segment.part(metric) for segment in segments])
    parameters = calibration.parameters_for(kind, rows, {})
    arrays, split = await on_encoder_thread(lambda: calibration.train(kind, rows, parameters, quietly))
    codes = Codes(Model(f"{identity_for(metric)}_{secrets.token_hex(4)}", kind, arrays, metric), folder)
    for segment in codes.missing(base):
        await codes.add(segment)
    encoded = [*map(codes.of, segments)]

    def calibrated() -> Training:
        unseen = kind.encode(arrays, rows.vectors(split.any_words), quietly).mean_residual
        residual = max(unseen, *(one.residual for one in encoded if one))
        codes.model = replace(codes.model, most_residual=_FURTHER * residual)
        indexes = [one.index if one else None for one in encoded]
        curves = calibration.calibrate(indexes, rows, split, SearchThreads(lambda: CORES), quietly, for_words=False)
        return Training(codes, curves, base.lineage, base.changes)

    return await on_encoder_thread(calibrated)


def _read(path: Path, metric: Metric) -> Training | None:
    if not (file := ArrayFile.read(path)):
        return None
    notes, arrays = file.notes, {name: array.copy() for name, array in file.arrays().items()}
    model = Model(notes["identity"], _KINDS[metric], arrays, metric, notes["most_residual"])
    return Training(Codes(model, path.parent), Curves.of_json(notes["curves"]), notes["lineage"], notes["changes"])


def _write(path: Path, training: Training) -> None:
    model = training.codes.model
    notes = {"identity": model.identity, "most_residual": model.most_residual, "curves": training.curves.as_json()}
    with closing(Draft(path)) as draft:
        draft.seal(model.arrays, notes | {"lineage": training.lineage, "changes": training.changes})
    for codes in path.parent.glob(f"*{path.stem}_*"):  # with their lock files
        if model.identity not in codes.name and codes.suffix != ".draft":
            remove_unless_in_use(codes)
