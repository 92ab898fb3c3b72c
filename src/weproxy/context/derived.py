"""Spaces that are made from others: the translation of one into another's frame, and the union of several."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import structlog
from psycopg import sql

from weproxy.context.dictionary import unicode_forms
from weproxy.context.methods.aligning import FEWEST_PAIRS, Alignment, Translation, align
from weproxy.context.methods.geometry import Vocabulary
from weproxy.context.words import Space, find_space, match, read_vocabulary, word_spaces
from weproxy.errors import UserError
from weproxy.formats import VectorBatch
from weproxy.index.arrays import slices
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import encode_vector
from weproxy.schema import spaces
from weproxy.schema.installation import scalar

Pair = Sequence[str]

_MOST_PAIRS = 30_000
_WHOLE = ("exact", "phrase", "case")
# Row-level security cannot be copied, so a source that has it leaves the copy to its owner.
_READERS = """
    WITH sources AS (
      SELECT c.* FROM weproxy.spaces s JOIN pg_class c ON c.oid = relation WHERE s.id = ANY (%(sources)s)),
    roles AS (
      SELECT DISTINCT coalesce(rolname, 'public') AS role
      FROM pg_class c, aclexplode(relacl) LEFT JOIN pg_roles r ON r.oid = grantee
      WHERE (c.oid = %(table)s::regclass OR c.oid IN (SELECT oid FROM sources)) AND grantee <> relowner)
    SELECT role, bool_and(has_table_privilege(role, oid, 'SELECT') AND NOT relrowsecurity)
    FROM roles, sources GROUP BY role
"""

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class _DerivedVectors:
    parts: Sequence[Vocabulary]
    dimensions: int

    def batches(self) -> Iterator[VectorBatch]:
        first = 1
        for part in self.parts:
            for some in slices(len(part.words), 4096):
                words = [*part.words[some]]
                yield VectorBatch(words, part.units[some], [*range(first, first := first + len(words))])


def translation_name(source: str, target: str) -> str:
    return f"{source}@{target}"


def translate(connection: Connection, source: Space, target: Space, dictionary: Sequence[Pair] | None) -> str:
    """Make or renew the translation of a space. Returns a summary."""
    if source == target or (derived := next((space for space in (source, target) if space.sources), None)):
        problem = "they are the same" if source == target else f'"{derived and derived.name}" is itself derived'
        raise UserError(f'cannot align "{source.name}" to "{target.name}": {problem}')
    words, targets = read_vocabulary(connection, source), read_vocabulary(connection, target)
    pairs = _known_pairs(connection, source, target, dictionary or _shared(connection, source, target))
    if len(pairs) < FEWEST_PAIRS:
        what = "pairs of the dictionary are in them" if dictionary else "words are in both; give a --dictionary"
        raise UserError(
            f'aligning "{source.name}" to "{target.name}" takes {FEWEST_PAIRS} pairs, and {len(pairs)} {what}'
        )
    sources = words.units[[words.ranks[word] for word in pairs]]
    alignment = align(sources, np.array([targets.ranks[word] for word in pairs.values()]), targets.units)
    translated = Vocabulary(words.words, alignment.translation(words.units))
    space = _store(connection, translation_name(source.name, target.name), [translated], target, [source])
    _store_map(connection, space, alignment.translation)
    return _summary(alignment, len(pairs), len(targets.words))


def in_one_frame(connection: Connection, names: Sequence[str]) -> list[Space]:
    """Each space, or its translation into the frame of the first."""
    listed, known = [find_space(connection, name) for name in names], word_spaces(connection)
    frame, found = known[listed[0].frame], []
    for space in listed:
        if len(space.sources) > 1:
            raise UserError(f'"{space.name}" is a union; list its spaces instead')
        readings = (other for other in known.values() if other == space or other.sources == [space.id])
        if (reading := next((other for other in readings if other.frame == frame.id), None)) is None:
            raise UserError(
                f'"{space.name}" is not aligned to "{frame.name}";'
                f" run: weproxy adapt align {space.name} --to {frame.name}"
            )
        found.append(reading)
    return [*{space.id: space for space in found}.values()]


def union_of(connection: Connection, parts: Sequence[Space]) -> int:
    """The id of the union of `parts`, which is made if it is not there yet."""
    ids = [part.id for part in parts]
    existing = (space.id for space in word_spaces(connection).values() if space.sources == ids)
    return ids[0] if len(ids) == 1 else next(existing, None) or unite(connection, parts)


def unite(connection: Connection, parts: Sequence[Space]) -> int:
    """A word is left out if an earlier space has one that is spelt like it."""
    earlier = "NOT EXISTS (SELECT FROM {} e WHERE weproxy.spelling(e.word) = weproxy.spelling(own.word))"
    vocabularies = [
        read_vocabulary(
            connection, part, where=" AND ".join(["true", *(earlier.format(e.table) for e in parts[:place])])
        )
        for place, part in enumerate(parts)
    ]
    frame = word_spaces(connection)[parts[0].frame]
    return _store(connection, "+".join(part.name for part in parts), vocabularies, frame, parts)


def drop_unused_unions(connection: Connection) -> None:
    for space in word_spaces(connection).values():
        if len(space.sources) > 1 and not scalar(
            connection, "SELECT true FROM weproxy.contexts WHERE space = %s", space.id
        ):
            spaces.drop(connection, space.name)


def copy_rights(connection: Connection) -> None:
    """Whoever may read all that a derived space was made from may read it, and nobody else."""
    for space in (space for space in word_spaces(connection).values() if space.sources):
        for role, may_read in connection.execute(
            _READERS, {"sources": [*space.sources, space.frame], "table": space.table}
        ).fetchall():
            statement = sql.SQL("GRANT SELECT ON {} TO {}" if may_read else "REVOKE SELECT ON {} FROM {}")
            connection.execute(statement.format(sql.SQL(space.table), sql.Identifier(role)))


def _shared(connection: Connection, source: Space, target: Space) -> list[Pair]:
    query = sql.SQL("""
        SELECT word, word FROM {} own
        WHERE EXISTS (SELECT FROM {} other WHERE weproxy.spelling(other.word) = weproxy.spelling(own.word))
        ORDER BY position, word LIMIT {}
    """)
    return [*connection.execute(query.format(sql.SQL(source.table), sql.SQL(target.table), _MOST_PAIRS))]


def _known_pairs(connection: Connection, source: Space, target: Space, pairs: Sequence[Pair]) -> dict[str, str]:
    """Each word comes once on each side, so that none is both learnt and held out."""
    left = _entries(connection, source, [one for one, _ in pairs])
    right = _entries(connection, target, [other for _, other in pairs])
    found, taken = dict[str, str](), set[str]()
    for one, other in pairs:
        if one in left and other in right and left[one] not in found and right[other] not in taken:
            found[left[one]] = right[other]
            taken.add(right[other])
    return found


def _entries(connection: Connection, space: Space, words: Sequence[str]) -> dict[str, str]:
    """The space's own spelling of each word that it has."""
    forms = [(word, form) for word in words for form in unicode_forms(word)]
    matches = match(connection, space, [form for _, form in forms], _WHOLE)
    return {word: matches[form].entries[0] for word, form in reversed(forms) if form in matches}


def _store(
    connection: Connection, name: str, parts: Sequence[Vocabulary], frame: Space, sources: Sequence[Space]
) -> int:
    if lost := spaces.fill(connection, name, _DerivedVectors(parts, frame.dimensions)).lost_indexes:
        log.warning("dropped indexes that were built for other vectors", space=name, indexes=", ".join(lost))
    space, _ = spaces.find(connection, name)
    query = "INSERT INTO weproxy.derived_spaces VALUES (%s, %s, %s) ON CONFLICT DO NOTHING"
    connection.execute(query, (space, frame.id, [source.id for source in sources]))
    copy_rights(connection)
    return space


def _store_map(connection: Connection, space: int, translation: Translation) -> None:
    connection.execute("DELETE FROM weproxy.translations WHERE space = %s", (space,))
    with connection.cursor().copy("COPY weproxy.translations FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "int4", "bytea", "float4"])
        for dimension, (weights, shift) in enumerate(zip(translation.weights, translation.shift.tolist(), strict=True)):
            copy.write_row([space, dimension, encode_vector(weights, is_half=False), shift])


def _summary(alignment: Alignment, pairs: int, targets: int) -> str:
    return (
        f"{pairs:,} pairs. Precision on {alignment.held_out:,} held-out pairs, among {targets:,} words:"
        f" {alignment.at_1:.0%} at 1, {alignment.at_5:.0%} at 5"
    )
