"""A mirror's recent versions, and the keys in which they differ."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, takewhile
from typing import Self

MOST_REMEMBERED = 20_000  # keys

_MOST_VERSIONS = 16


@dataclass(frozen=True, eq=False)
class ChangedKeys:
    """All that have changed since some version."""

    first: int  # the number of that version
    numbers: dict[str, int] = field(default_factory=dict)  # of the version that last changed each, in order
    lineage: object = field(default_factory=object)  # it is new whenever the record starts again

    def since(self, number: int) -> Iterator[str]:
        """The latest first."""
        return takewhile(lambda key: self.numbers[key] > number, reversed(self.numbers))

    def advanced(self, number: int, keys: Collection[str] | None) -> "ChangedKeys":
        """The keys are None if they are not known."""
        if keys is None:
            return ChangedKeys(number)
        numbers, first = self.numbers.copy(), self.first
        for key in keys:
            numbers.pop(key, None)
            numbers[key] = number
        if len(numbers) > MOST_REMEMBERED:
            first = next(islice(numbers.values(), len(numbers) - MOST_REMEMBERED // 2, None))
            numbers = {key: later for key, later in numbers.items() if later > first}
        return replace(self, first=first, numbers=numbers)


@dataclass(frozen=True, eq=False)
class History:
    """Older snapshots and replicas see the earlier versions, and after a failover the mirror goes back to one."""

    versions: Mapping[str, int]  # numbers by token, the newest first
    changed: ChangedKeys = field(default_factory=lambda: ChangedKeys(0))
    touched: ChangedKeys = field(default_factory=lambda: ChangedKeys(0))  # in any column; kept sets go by it

    @classmethod
    def starting_at(cls, token: str) -> Self:
        return cls({token: 0})

    @cached_property
    def token(self) -> str:
        return next(iter(self.versions))

    def changed_since(self, token: str) -> list[str]:
        """The keys whose changes may be invisible to a statement that sees only this version."""
        return [*self.changed.since(self.versions[token])]

    def advanced(self, token: str, changed: Collection[str], touched: Collection[str] | None) -> "History":
        """The older the versions, the further apart: a number stays for four times the power of two that divides it."""
        number = self.versions[self.token] + 1
        keys = self.changed.advanced(number, changed)
        known = [(token, old) for token, old in self.versions.items() if old >= keys.first]
        kept = [(token, old) for token, old in known[:-1] if number - old < 4 * (old & -old)][: _MOST_VERSIONS - 1]
        return History(dict([(token, number), *kept, *known[-1:]]), keys, self.touched.advanced(number, touched))

    def without_touched(self) -> Self:
        return replace(self, touched=ChangedKeys(self.versions[self.token]))
