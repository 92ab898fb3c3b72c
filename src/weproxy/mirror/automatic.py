"""The index that the proxy builds by itself from a mirror. It lives in the cache alone, so it needs no right."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weproxy.index.approximate import ApproximateIndex, quietly
from weproxy.index.arrays import Arrays
from weproxy.index.calibration import Split, calibrate
from weproxy.index.lifted import LiftedIndex, Vectors
from weproxy.index.quantized import IvfadcIndex
from weproxy.index.threads import SearchThreads
from weproxy.metric import Metric
from weproxy.mirror.folders import CheckedFolder, DraftFolder
from weproxy.mirror.mirror import Base
from weproxy.planner.curves import Curves
from weproxy.planner.facts import MOST_DRIFT, IndexName

_MODEL = "model_"  # before the names of its arrays, in a folder that has the codes too


@dataclass(frozen=True)
class Training:
    """What carries over from one base to the next, until too many rows have changed."""

    model: Arrays
    curves: Curves
    drift: float

    def after(self, changed_share: float) -> "Training | None":
        drift = self.drift + changed_share
        return replace(self, drift=drift) if drift <= MOST_DRIFT else None


def name_for(metric: Metric) -> IndexName:
    return IndexName("automatic" if metric is Metric.COSINE else f"automatic, for {metric.value}", "ivfadc")


def build(base: Base, metric: Metric, earlier: Training | None, folder: Path) -> CheckedFolder:
    kind, units = _kind(metric), base.index.coded.units
    rows: Any = units if metric is Metric.COSINE else Vectors(units, base.lengths, metric)
    if earlier:
        training, index = earlier, kind.encode(earlier.model, rows, quietly)
    else:
        split = Split.of(len(units))
        model = kind.train(rows, split.training, kind.parameters(len(split.training), base.width, {}), quietly)
        index, lengths = kind.encode(model, rows, quietly), None if metric is Metric.COSINE else base.lengths
        curves = calibrate(index, base.under(metric), split, SearchThreads(), quietly, lengths, for_words=False)
        training = Training(model, curves, 0.0)
    with closing(DraftFolder(folder)) as draft:
        arrays = {**index.codes, **{_MODEL + name: array for name, array in training.model.items()}}
        return draft.seal(arrays, {"curves": training.curves.as_json(), "drift": training.drift})


def read(files: CheckedFolder, metric: Metric) -> tuple[ApproximateIndex, Training]:
    codes = files.arrays()
    model = {name.removeprefix(_MODEL): codes.pop(name).copy() for name in [*codes] if name.startswith(_MODEL)}
    training = Training(model, Curves.of_json(files.manifest["curves"]), files.manifest["drift"])
    return _kind(metric)(model, codes), training


def _kind(metric: Metric) -> type[IvfadcIndex]:
    return IvfadcIndex if metric is Metric.COSINE else LiftedIndex
