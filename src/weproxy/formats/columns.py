"""Which of a file's columns holds the keys, and which the vectors. Where two readings fit, the user has to choose."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import groupby, pairwise

from weproxy.errors import did_you_mean
from weproxy.formats.reader import FormatError

SAMPLE_ROWS = 100

_NUMBERED = re.compile(r"(\D*)(\d{1,9})\D?")
_UNNAMED = re.compile(r"|Unnamed: [\d.]+|__index_level_\d+__")  # a pandas index
_ROW_NUMBERS = re.compile(r"(?i)index|level_0|row|#|\d+")
_ID = re.compile(r"(?i)(.*[_ ])?(id|idx|index)|row|#")
_WORD = re.compile(r"(?i)(word|token|term|key|vocab|vocabulary)s?")
_MAX_LISTED = 20


class Kind(Enum):
    TEXT = "text"
    WHOLE = "whole numbers"
    NUMBER = "numbers"
    LIST = "lists of numbers"
    EMPTY = "empty"
    OTHER = "neither text nor numbers"


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    sample: Sequence[str] = ()  # the first values of a column that may be the key

    @property
    def is_numeric(self) -> bool:
        return self.kind in (Kind.WHOLE, Kind.NUMBER)

    @property
    def is_index(self) -> bool:
        return self.kind is Kind.WHOLE and _UNNAMED.fullmatch(self.name) is not None

    @property
    def numbering(self) -> tuple[str, int] | None:
        """The stem and the number of a name such as d12."""
        return (found[1], int(found[2])) if (found := _NUMBERED.fullmatch(self.name)) else None

    @property
    def counts_rows(self) -> bool:
        """A column named id may count the rows too, but is as likely to be the key."""
        is_named_so = self.is_index or _ROW_NUMBERS.fullmatch(self.name)
        counts = ([str(number) for number in range(start, start + len(self.sample))] for start in (0, 1))
        return bool(is_named_so and self.sample) and [*self.sample] in counts


@dataclass(frozen=True)
class Wanted:
    """The user's --key and --vector."""

    key: str | None = None
    vector: str | None = None

    def __bool__(self) -> bool:
        return self.key is not None or self.vector is not None


def commonest(kinds: Iterable[Kind]) -> Kind:
    """A column's kind by most of its values, so that a faulty one is blamed and not copied."""
    counts = Counter(kind for kind in kinds if kind is not Kind.EMPTY)
    if counts[Kind.NUMBER]:
        counts[Kind.NUMBER] += counts.pop(Kind.WHOLE, 0)
    return counts.most_common(1)[0][0] if counts else Kind.EMPTY


class Columns(list[Column]):
    """A file's columns, or its arrays. Choices are given as indexes."""

    def __init__(self, columns: Iterable[Column], noun: str = "column") -> None:
        super().__init__(columns)
        self.noun = noun

    def choose(self, wanted: Wanted) -> tuple[int, list[int]]:
        key = None if wanted.key is None else self.choose_key(wanted.key)
        vector = self.choose_vector(wanted.vector, key)
        if key in vector:
            raise FormatError(f'--key and --vector both have the {self.noun} "{wanted.key}"')
        return self.choose_key(None, vector) if key is None else key, vector

    def choose_vector(self, name: str | None, key: int | None = None) -> list[int]:
        """One column of lists, or a column for each number."""
        if name is not None:
            return self._named_vector(name)
        lists = [at for at, column in enumerate(self) if column.kind is Kind.LIST and at != key]
        numeric = [at for at, column in enumerate(self) if column.is_numeric and not column.is_index and at != key]
        series = self._series(numeric)
        if len(lists) == 1 and not any(self[at].kind is Kind.NUMBER for run in series for at in run):
            return lists
        if not lists and len(numeric) < 2:
            raise self._refusal(f"no {self.noun} holds vectors")
        run = self._numbered_run(series, numeric) if series else self._plain_run(numeric)
        if run and not lists and not self._has_stray_dimension(run, key):
            return run
        ranges = f", or --vector FIRST:LAST for a range of {self.noun}s" * (len(numeric) > 1)
        raise self._refusal(f"it is not clear where the vectors are; choose with --vector NAME{ranges}")

    def choose_key(self, name: str | None, vector: Sequence[int] = ()) -> int:
        if name is not None:
            return self._named("--key", name)
        kinds = (Kind.TEXT, Kind.WHOLE, Kind.NUMBER)
        others = [at for at in sorted(set(range(len(self))).difference(vector)) if self[at].kind in kinds]
        if any(self[at].kind is Kind.TEXT for at in others):
            others = [at for at in others if not (self[at].counts_rows or self[at].is_index or self._is_measure(at))]
        elif named := [at for at in others if not self[at].is_index]:
            others = named
        texts = [at for at in others if self[at].kind is Kind.TEXT]
        if len(texts) == 1 and _WORD.fullmatch(self[texts[0]].name):
            return texts[0]
        if not others:
            raise self._refusal(f"it has vectors, but no {self.noun} of keys")
        only = self[others[0]]
        if len(others) == 1 and only.is_index and only.counts_rows:
            raise self._refusal(
                f'it has row numbers but no words; if the numbers are the keys, add --key "{only.name}"'
            )
        is_tag = 2 * len({*only.sample}) <= len(only.sample) > 2
        is_alone = len(self) == len(vector) + 1 and not (is_tag and only.kind is Kind.WHOLE)  # such as class labels
        if len(others) == 1 and (is_alone or not (is_tag or self._is_measure(others[0]))):
            return others[0]
        raise self._refusal(f"it is not clear which {self.noun} has the keys; choose with --key NAME")

    def named(self, indexes: Sequence[int]) -> str:
        first, last = self[indexes[0]].name, self[indexes[-1]].name
        return f'{self.noun} "{first}"' if len(indexes) == 1 else f'{self.noun}s "{first}" to "{last}"'

    def _is_measure(self, at: int) -> bool:
        return self[at].kind is Kind.NUMBER and not (_WORD.fullmatch(self[at].name) or _ID.fullmatch(self[at].name))

    def _series(self, numeric: Sequence[int]) -> list[list[int]]:
        """Runs of columns such as d0, d1, d2, in the order of their numbers: JSON writers may sort 10 before 2."""
        numbered = sorted((*found, at) for at in numeric if (found := self[at].numbering))
        runs = groupby(enumerate(numbered), lambda item: (item[1][0], item[1][1] - item[0]))
        return [run for _, members in runs if len(run := [at for _, (_, _, at) in members]) > 1]

    def _numbered_run(self, series: Sequence[list[int]], numeric: Sequence[int]) -> list[int] | None:
        """The one series, unless a dimension may lie outside it, or an id at one of its ends."""
        fractions = {at for at in numeric if self[at].kind is Kind.NUMBER}
        if not fractions:
            return series[0] if len(series) == 1 else None
        return next((run for run in series if {run[0], run[-1]} <= fractions <= {*run}), None)

    def _plain_run(self, numeric: Sequence[int]) -> list[int] | None:
        """Adjacent columns such as x, y, z, unless one of whole numbers beside them may be a dimension too."""
        run = [at for at in numeric if self[at].kind is Kind.NUMBER]
        if len(run) < 2 or any(one + 1 != other for one, other in pairwise(run)):
            return None
        if len({len(self[at].name) == 1 for at in run}) > 1:  # such as frequency, x, y
            return None
        beside = {run[0] - 1, run[-1] + 1}.intersection(numeric)
        return run if all(_ID.fullmatch(self[at].name) for at in beside) else None

    def _has_stray_dimension(self, run: Sequence[int], key: int | None) -> bool:
        """Whether a column such as d0 is left out for its odd values. R calls its column of words V1, though."""
        stems = [found[0] if (found := column.numbering) else "" for column in self]
        texts = [at for at, column in enumerate(self) if column.kind is Kind.TEXT]
        known = {*run, key, *(texts if key is None and len(texts) == 1 else ())}
        return any(stem and stem == stems[run[0]] and at not in known for at, stem in enumerate(stems))

    def _named_vector(self, name: str) -> list[int]:
        first, colon, last = name.partition(":")
        if not colon or any(column.name == name for column in self):
            first = last = name
        chosen = self._range(self._named("--vector", first), self._named("--vector", last))
        if not chosen:
            raise self._refusal(f'--vector {name} is empty, as "{last}" comes before "{first}"')
        if len(chosen) == 1 and self[chosen[0]].is_numeric and not colon:
            raise self._refusal(f'"{name}" has one number a row; for a range of {self.noun}s, use --vector FIRST:LAST')
        for column in (self[at] for at in chosen):
            if not (column.is_numeric or column.kind is Kind.EMPTY or (column.kind is Kind.LIST and len(chosen) == 1)):
                raise self._refusal(f'--vector cannot use the {self.noun} "{column.name}" ({column.kind.value})')
        return chosen

    def _range(self, first: int, last: int) -> list[int]:
        """Columns such as d0 to d299 go by their numbers, wherever they stand. Others go by their places."""
        numbered = {at: found for at, column in enumerate(self) if (found := column.numbering)}
        if first in numbered and last in numbered and numbered[first][0] == numbered[last][0]:
            within = (at for at in numbered if numbered[first] <= numbered[at] <= numbered[last])
            return sorted(within, key=numbered.__getitem__)
        return [*range(first, last + 1)]

    def _named(self, option: str, name: str) -> int:
        matches = [at for at, column in enumerate(self) if column.name == name]
        if len(matches) > 1:
            raise FormatError(f'{option}: it has {len(matches)} {self.noun}s named "{name}"; rename all but one')
        if not matches:
            hint = did_you_mean(name, (column.name for column in self)).removesuffix("?")
            raise self._refusal(f'{option}: it has no {self.noun} "{name}"{hint}')
        return matches[0]

    def _refusal(self, problem: str) -> FormatError:
        lines = []
        for kind, members in groupby(self, lambda column: column.kind):
            run = [*members]
            if run[0].is_numeric and len(run) > 4:
                lines.append(
                    f'"{run[0].name}", "{run[1].name}" ... "{run[-1].name}": {kind.value}, {len(run):,} in all'
                )
            else:
                lines += [f'"{column.name}": {kind.value}{_example(column)}' for column in run]
        lines[_MAX_LISTED:] = ["..."] * (len(lines) > _MAX_LISTED)
        return FormatError("\n  ".join([f"{problem}. Its {self.noun}s are:", *lines]))


def _example(column: Column) -> str:
    return f", such as {column.sample[0][:40]!r}" if column.sample and column.kind in (Kind.TEXT, Kind.WHOLE) else ""
