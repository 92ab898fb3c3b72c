"""What Postgres's own plan for a search says, and what a sample of the rows says of that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any

Explained = Sequence[Mapping[str, Any]]

SAMPLED_ROWS = 256
FETCH_SECONDS = 0.8e-6  # of a row, by an index

_SECONDS_PER_SCAN_COST = 1.2e-6
_STANDARD_ERRORS = 2


@dataclass(frozen=True)
class Estimate:
    """Of one exact search."""

    rows: float  # that pass its joins and filters
    scan_cost: float = 0  # of its sequential scans
    is_parallel: bool = False

    @classmethod
    def of_explain(cls, explained: Explained) -> "Estimate":
        nodes = _search_nodes(explained)
        return cls(
            nodes[0]["Plan Rows"] if nodes else 0,
            sum(node["Total Cost"] for node in nodes if node["Node Type"] == "Seq Scan"),
            any(node["Parallel Aware"] for node in nodes),
        )

    @property
    def filter_seconds(self) -> float:
        return max(self.scan_cost * _SECONDS_PER_SCAN_COST, self.rows * FETCH_SECONDS / (4 if self.scan_cost else 1))

    @property
    def is_worth_a_sample(self) -> bool:
        """Not if an index finds the rows, and Postgres expects next to none."""
        return self.scan_cost > 0 or self.rows > 2

    def corrected(self, passed: float, sampled: int, rows: int) -> "Estimate":
        """Postgres's estimate stands if the sample does not speak against it, as a right one is more precise."""
        expected = self.rows * sampled / rows
        is_plausible = abs(passed - expected) <= _STANDARD_ERRORS * sqrt(max(passed, expected, 1))
        return self if is_plausible and sampled < rows else replace(self, rows=(passed + 0.5) * rows / sampled)


def ordering_index(explained: Explained) -> str | None:
    """The index that gives a search its order."""
    return next((node["Index Name"] for node in _search_nodes(explained) if "Order By" in node), None)


def _search_nodes(explained: Explained) -> list[Mapping[str, Any]]:
    """The search is the last sub-plan that is a Limit. There is none if Postgres knows that no row passes."""
    for limit in reversed([*plan_nodes(explained[0]["Plan"])]):
        if limit["Node Type"] == "Limit" and limit.get("Subplan Name", "CTE").split()[0] != "CTE":
            return [*plan_nodes(next(node for node in limit["Plans"] if node["Parent Relationship"] == "Outer"))]
    return []


def plan_nodes(plan: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield plan
    for child in plan.get("Plans", ()):
        yield from plan_nodes(child)
