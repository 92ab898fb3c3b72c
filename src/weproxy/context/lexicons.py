"""Compute a context's adapted lexicon: senses, then imputing, then retrofitting, each on the results before it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from weproxy.context.columns import TableColumn, columns_of_context, find_relations, read_groups, read_values
from weproxy.context.methods.geometry import Grouping, Vocabulary, unit
from weproxy.context.methods.imputing import Imputer, Word
from weproxy.context.methods.retrofitting import LabelledGrouping, guesses, retrofit
from weproxy.context.methods.senses import SenseFinder, pick_senses
from weproxy.context.words import (
    USUAL_WORDS,
    Match,
    Space,
    content_words,
    match,
    read_lexicon,
    read_vocabulary,
    stacked,
    with_marks,
    word_spaces,
)
from weproxy.errors import UserError, did_you_mean
from weproxy.index.building import Track
from weproxy.kernels.jit import Floats
from weproxy.planner.plans import counted
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import encode_vector

KINDS = ("senses", "impute", "retrofit")
MOST_VALUES, MOST_PAIRS = 200_000, 2_000_000

Options = Mapping[str, Any]

_WHOLE = ("exact", "phrase", "case")
_TAGGED = "word ~ '.[|][^|]+$'"
_FOLLOW_TARGETS = """
    INSERT INTO weproxy.adapted_lexicon
    SELECT name, alias.value, target.embedding, target.entries, 'alias', 'stands for ' || alias_of
    FROM weproxy.contexts c JOIN weproxy.lexicon alias ON context = name, weproxy.listed(ARRAY[alias_of], c) target
    WHERE name = %s AND alias_of IS NOT NULL AND kind NOT IN ('lexicon', 'alias')
"""


@dataclass(frozen=True)
class _AdaptedMatch(Match):
    note: str


class LexiconAdapter:
    """Computes and stores the adapted lexicon of one context."""

    def __init__(self, connection: Connection, context: str, track: Track) -> None:
        query = "SELECT space, match, language, coalesce(sense, '{}') FROM weproxy.contexts WHERE name = %s"
        space, self._steps, self._language, self._tags = connection.execute(query, (context,)).fetchall()[0]
        self._connection, self._context, self._track = connection, context, track
        self._space = word_spaces(connection)[space]
        self._columns = columns_of_context(connection, context)
        self.values = self._read_values()
        self._fixed = read_lexicon(connection, self._space, context, self.values)
        self._matches = match(connection, self._space, self.values, self._steps, self._language) | self._fixed
        self._read: set[TableColumn] = set()
        self._private: set[TableColumn] = set()
        self._mixed_in: dict[str, None] = {}

    def adapt(self, kind: str, options: Options) -> tuple[str, list[str]]:
        """Compute one kind of adaptation. Returns a summary, and the relations that it has mixed in."""
        self._read, self._mixed_in = {*self._columns}, {}
        summary = {"senses": self._senses, "impute": self._impute, "retrofit": self._retrofit}[kind](options)
        self._private |= set() if options.get("share") else self._read
        return summary, [*self._mixed_in]

    def store(self) -> None:
        connection, context = self._connection, self._context
        rows = {value: found for value, found in self._matches.items() if isinstance(found, _AdaptedMatch)}
        with connection.cursor().copy("COPY weproxy.adapted_lexicon FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["text", "text", "bytea", "text[]", "text", "text"])
            for value, row in rows.items():
                copy.write_row([context, value, encode_vector(row.vector, False), [*row.entries], row.step, row.note])
        query = "INSERT INTO weproxy.adapted_from VALUES (%s, %s, %s, %s)"
        connection.cursor().executemany(query, [(context, *column.address) for column in self._private])
        connection.execute("ANALYZE weproxy.adapted_lexicon (context, value, wording)")
        connection.execute(_FOLLOW_TARGETS, (context,))

    def _read_values(self) -> list[str]:
        values = {value for column in self._columns for value in read_values(self._connection, column, MOST_VALUES + 1)}
        if len(values) > MOST_VALUES:
            raise UserError(f'the columns of context "{self._context}" have more than {MOST_VALUES:,} distinct values')
        return sorted(values)

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return read_vocabulary(self._connection, self._space, USUAL_WORDS)

    @property
    def _units(self) -> Floats:
        return stacked(self.values, self._matches, self._space)

    def _put(self, value: str, kind: str, vector: Floats, entries: Sequence[str], note: str) -> bool:
        """Give a value its adapted vector. False if the user's lexicon has the value, as that takes precedence."""
        if value not in self._fixed:
            self._matches[value] = _AdaptedMatch(kind, entries, vector, note)
        return value not in self._fixed

    def _senses(self, _: Options) -> str:
        changed = self._tagged_senses()
        if not changed:
            words = {v: m for v in self.values if (m := self._matches.get(v)) and m.is_whole and v not in self._fixed}
            finder = SenseFinder(self._vocabulary, stacked(words, words, self._space))
            if not finder.has_topic:
                return "nothing changed, as the values that are single words have no topic in common"
            for value in self._track([*words], "Looking for senses"):
                if sense := finder.sense_of(words[value].vector):
                    note = f"like {', '.join(sense.like)}; not like {', '.join(sense.unlike)}"
                    changed += [value] * self._put(value, "senses", sense.vector, words[value].entries, note)
        return f"picked the column's sense for {len(changed):,} of {counted(len(self.values), 'value')}"

    def _tagged_senses(self) -> list[str]:
        """Pick senses where the space has keys such as apple|ORG. Returns the values that got one."""
        tagged, by_spelling = read_vocabulary(self._connection, self._space, where=_TAGGED), defaultdict(list)
        for row, word in enumerate(tagged.words):
            by_spelling[_spelling(word.rpartition("|")[0])].append(row)
        tags = [word.rpartition("|")[2] for word in tagged.words]
        if unknown := next((tag for tag in self._tags if tag not in tags), None):
            raise UserError(f'no word of space "{self._space.name}" ends in |{unknown}{did_you_mean(unknown, {*tags})}')
        options: dict[str, list[int]] = {}
        for value in (value for value in self.values if value not in self._fixed):
            rows = by_spelling.get(_spelling(value), [])
            wanted = next(filter(None, ([row for row in rows if tags[row] == tag][:1] for tag in self._tags)), rows)
            options |= {value: wanted} if wanted else {}
        if 10 * len(tagged.words) < len(self._vocabulary.words):  # a few words have a bar by accident
            return []
        others = stacked((value for value in self.values if value not in options), self._matches, self._space)
        picks = pick_senses([tagged.units[rows] for rows in options.values()], others)
        for (value, rows), pick in zip(options.items(), picks, strict=True):
            note = "of " + ", ".join(tagged.words[row] for row in by_spelling[_spelling(value)])
            self._put(value, "senses", tagged.units[rows[pick]], [tagged.words[rows[pick]]], note)
        return [*options]

    def _impute(self, options: Options) -> str:
        connection, units = self._connection, self._units
        missing = {
            v: row for row, v in enumerate(self.values) if v not in self._matches or not self._matches[v].is_whole
        }
        had_none = {value for value in missing if value not in self._matches}
        tokens = content_words(connection, missing, self._language)
        known = known_words(connection, self._space, tokens.values())
        related = guesses(units, [*self._relations(options).values()])
        imputer = Imputer(self._vocabulary, unit(units.sum(axis=0)))
        imputed = {
            value: guess
            for value in self._track([*missing], "Imputing")
            if (guess := imputer.impute(tokens[value], known, related[missing[value]]))
        }
        count = sum(
            self._put(value, "impute", vector, imputed[value].entries, imputed[value].note)
            for value, vector in with_marks(connection, self._space, self._context, imputed).items()
        )
        left = sum(value not in self._matches for value in had_none)
        return (
            f"estimated a vector for {count:,} of {counted(len(self.values), 'value')}."
            f" Values without a vector: {len(had_none):,} before, {left:,} now"
        )

    def _retrofit(self, options: Options) -> str:
        if not (relations := self._relations(options)) and self.values:
            raise UserError(
                f'no column or foreign key groups the rows of context "{self._context}"; name one with --by'
            )
        before = self._units
        after = retrofit(before, [*relations.values()], options["strength"])
        similarities, moved = np.einsum("ij,ij->i", before, after).tolist(), []
        for value, vector, similarity in zip(self.values, after, similarities, strict=True):
            if vector.any() and similarity < 0.99999:
                earlier = self._matches[value]
                note = f"adjusted by {', '.join(relations)}; similarity {similarity:.2f} to its {earlier.step} vector"
                moved += [similarity] * self._put(value, "retrofit", vector, earlier.entries, note)
        return (
            f"adjusted {len(moved):,} of {counted(len(self.values), 'value')} by {', '.join(relations) or 'no column'}."
            f" Mean similarity to their original vectors: {np.mean(moved or 1):.2f}"
        )

    def _relations(self, options: Options) -> dict[str, LabelledGrouping]:
        """The relations named by the option `by`, or else all that put the rows into groups."""
        every = [relation for column in self._columns for relation in find_relations(self._connection, column)]
        names, wanted, found = [relation.name for relation in every], options.get("by") or (), {}
        if self._columns and (unknown := next((name for name in wanted if name not in names), None)):
            raise UserError(
                f"--by {unknown} is unknown (available: {', '.join(names) or 'none'}){did_you_mean(unknown, names)}"
            )
        rows = {value: row for row, value in enumerate(self.values)}
        for relation in (r for r in every if (r.name in wanted if wanted else r.is_categorical)):
            if len(pairs := read_groups(self._connection, relation, MOST_PAIRS + 1)) > MOST_PAIRS:
                raise UserError(
                    f"{relation.name} makes more than {MOST_PAIRS:,} pairs with the values; choose with --by"
                )
            groups = len({key for value, key, _ in pairs if value in rows})
            if groups > 1 and (wanted or len(pairs) >= 2 * groups):
                name = relation.name if len(self._columns) == 1 else f"{relation.name} of {relation.column}"
                given = self._connection, self._space, self._language, self._vocabulary
                found[name] = labelled_grouping(*given, pairs, rows)
                self._read.update(relation.reads)
                self._mixed_in[relation.name] = None
        return found


def known_words(connection: Connection, space: Space, tokens: Iterable[Sequence[str]]) -> dict[str, Word]:
    found = match(connection, space, {token for some in tokens for token in some}, _WHOLE)
    return {token: Word(word.entries[0], word.vector) for token, word in found.items()}


def labelled_grouping(
    connection: Connection,
    space: Space,
    language: str,
    vocabulary: Vocabulary,
    pairs: Sequence[Sequence[str]],
    rows: Mapping[str, int],
) -> LabelledGrouping:
    grouping, labels = grouping_of(pairs, rows)
    texts = {label for value, _, label in pairs if value in rows}
    named = stacked(labels, match(connection, space, texts, language=language), space)
    return LabelledGrouping(grouping, unit(named - vocabulary.mean) * named.any(axis=1, keepdims=True))


def grouping_of(pairs: Sequence[Sequence[str]], rows: Mapping[str, int]) -> tuple[Grouping, list[str]]:
    """Group the values in `rows` by (value, group, label) triples. Also returns each group's label, or else its key."""
    kept = [pair for pair in pairs if pair[0] in rows]
    labels = {key: label or f"#{key}" for _, key, label in kept}
    numbers = {key: number for number, key in enumerate(labels)}
    members, groups = np.array([(rows[value], numbers[key]) for value, key, _ in kept], np.int64).reshape(-1, 2).T
    return Grouping(members, groups), [*labels.values()]


def _spelling(text: str) -> str:
    return text.lower().replace("_", " ")
