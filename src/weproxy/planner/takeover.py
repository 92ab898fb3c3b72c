"""Whether to answer in place of the user's own vector index, and at what recall."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

LEAST_RECALL = 0.98
ABOUT_AS_FAST = 1.2
MANY_TIMES_SLOWER = 20

_TYPICAL_SECONDS = 1e-3  # of an index that has not been measured
_STATEMENT_SECONDS = 0.25e-3  # besides Postgres's search
_LIST_MARGIN = 4  # IVFFlat's lists differ in length by about so much
_EF_SEARCH = 40  # pgvector's default


class Measured(NamedTuple):
    recall: float  # of the ten nearest
    seconds: float


@dataclass(frozen=True)
class UserIndex:
    """The one that Postgres would take for a search."""

    name: str
    method: str
    lists: int  # of IVFFlat
    settings: Mapping[str, str]  # the session's
    measured: Measured | None = None

    @property
    def asks_for_approximation(self) -> bool:
        """Other extensions' indexes may be exact, or as fast as the proxy."""
        return self.method in ("hnsw", "ivfflat")

    @property
    def recall_to_match(self) -> float:
        """Only exact rows are sure to be as good as an index that has not been measured."""
        return max(ceil(self.measured.recall * 200) / 200, LEAST_RECALL) if self.measured else 1.0

    @property
    def seconds(self) -> float:
        return _STATEMENT_SECONDS + (self.measured.seconds if self.measured else _TYPICAL_SECONDS)

    def may_be_short(self, needed: int, rows: int, is_filtered: bool) -> bool:
        if is_filtered:
            return True
        if self.method == "hnsw":
            return needed > self._setting("hnsw.ef_search", _EF_SEARCH)
        return _LIST_MARGIN * needed * self.lists > rows * self._setting("ivfflat.probes", 1)

    def _setting(self, name: str, default: int) -> int:
        return int(value) if (value := self.settings.get(name, "")).isdecimal() else default

    def __str__(self) -> str:
        return f"Postgres's own index {self.name}" + (f" (recall {self.measured.recall:.2f})" if self.measured else "")
