"""Read a space's words, and match values to them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from psycopg import sql
from psycopg.types.json import Jsonb

from weproxy.context.methods.geometry import Vocabulary, unit
from weproxy.context.methods.imputing import Imputation
from weproxy.errors import UserError, did_you_mean
from weproxy.kernels.jit import Floats
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import decode_vectors
from weproxy.schema import installation, spaces

STEPS = ("exact", "phrase", "case", "words")
USUAL_WORDS = 100_000  # the rest of a vocabulary is mostly noise

_SPACES = """
    SELECT id, name, relation::text, dimensions, coalesce(frame, id), coalesce(sources, '{}')
    FROM weproxy.spaces LEFT JOIN weproxy.derived_spaces ON space = id
    WHERE NOT is_attached AND contents = 'vectors' ORDER BY id
"""


@dataclass(frozen=True)
class Space:
    id: int
    name: str
    table: str
    dimensions: int
    frame: int
    sources: Sequence[int]  # if it is derived


@dataclass(frozen=True)
class Match:
    step: str
    entries: Sequence[str]
    vector: Floats  # of length 1

    @property
    def is_whole(self) -> bool:
        return self.step != "words"


def word_spaces(connection: Connection) -> dict[int, Space]:
    return {row[0]: Space(*row) for row in connection.execute(_SPACES)}


def find_space(connection: Connection, name: str) -> Space:
    if space := word_spaces(connection).get(spaces.find(connection, name)[0]):
        return space
    raise UserError(f"{name} is an attached column, and not a space of word vectors")


def check_language(connection: Connection, language: str) -> None:
    query = """SELECT array_agg(left(dictname, -5) ORDER BY dictname) || '{none}' FROM pg_ts_dict
               WHERE dictname ~ '_stem$' AND dictnamespace = 'pg_catalog'::regnamespace"""
    if language not in (known := installation.scalar(connection, query)):
        raise UserError(f"Postgres knows only the languages {', '.join(known)}{did_you_mean(language, known)}")


def read_vocabulary(connection: Connection, space: Space, most: int | None = None, where: str = "true") -> Vocabulary:
    """`where` is SQL about `word`."""
    query = sql.SQL("""
        SELECT word, coalesce(position, 1e18::bigint), {send}(embedding) FROM {table} own
        WHERE weproxy.has_direction(embedding) AND {where}
          AND coalesce(position <= (SELECT position FROM {table} ORDER BY position OFFSET {most} LIMIT 1), {is_all})
    """)
    count = installation.scalar(connection, sql.SQL("SELECT count(position) FROM {}").format(sql.SQL(space.table)))
    parts = {"send": _send(connection), "table": sql.SQL(space.table), "where": sql.SQL(where)}
    most = min(most or count, count)
    words, positions, units = list[str](), list[int](), [np.empty((0, space.dimensions), np.float32)]
    with connection.transaction(), connection.cursor("vocabulary", binary=True) as cursor:
        cursor.execute(query.format(**parts, most=most, is_all=most == count))
        while rows := cursor.fetchmany(4096):
            words += (row[0] for row in rows)
            positions += (row[1] for row in rows)
            units.append(_units(rows, space))
    if not words and where == "true":
        raise UserError(f'space "{space.name}" has no words')
    order = np.argsort(positions, kind="stable")
    return Vocabulary([words[row] for row in order], np.concatenate(units)[order])


def match(
    connection: Connection,
    space: Space,
    values: Collection[str],
    steps: Sequence[str] = STEPS,
    language: str = "english",
) -> dict[str, Match]:
    """Match values by the space alone, without any lexicon."""
    query = "SELECT value, step, entries, {}(embedding) FROM weproxy.matches(%s, {}, true)"
    rule = sql.SQL("jsonb_populate_record(NULL::weproxy.contexts, %s)")
    given = [*set(values)], Jsonb({"space": space.id, "match": steps, "language": language})
    return _matches(connection.execute(sql.SQL(query).format(_send(connection), rule), given, binary=True), space)


def read_lexicon(connection: Connection, space: Space, context: str, values: Collection[str]) -> dict[str, Match]:
    """Matches for the values that a context's lexicon has. An entry without a vector gets a zero vector."""
    query = sql.SQL("""
        SELECT value, 'lexicon', entries, {send}(CASE WHEN weproxy.has_direction(embedding) THEN embedding
                                                 ELSE array_fill(0, ARRAY[{width}])::{schema}.vector END)
        FROM weproxy.contexts c, weproxy.listed(%s, c) WHERE name = %s
    """).format(send=_send(connection), width=space.dimensions, schema=sql.SQL(installation.vector_schema(connection)))
    try:
        return _matches(connection.execute(query, ([*values], context), binary=True), space)
    except ValueError:
        raise UserError(f'context "{context}" has rows in weproxy.lexicon that are not as wide as its space') from None


def with_marks(connection: Connection, space: Space, context: str, sums: Mapping[str, Imputation]) -> dict[str, Floats]:
    """Each value's unit vector, with the marks that the step `words` gives for all that its sum leaves out."""
    query = sql.SQL("""
        SELECT {send}(weproxy.with_marks(%b::real[]::{schema}.vector, ARRAY(
          SELECT word FROM unnest(weproxy.split_words(value)) word WHERE word <> ALL (%s::text[])
        ), value, match, language)) FROM weproxy.contexts, (SELECT %s::text) given (value) WHERE name = %s
    """).format(send=_send(connection), schema=sql.SQL(installation.vector_schema(connection)))
    given = ((found.total.tolist(), [*found.tokens], value, context) for value, found in sums.items())
    with connection.cursor(binary=True) as cursor:
        cursor.executemany(query, given, returning=True)
        rows = [row for _ in cursor.results() for row in cursor.fetchall()]
    return dict(zip(sums, _units(rows, space), strict=True))


def content_words(connection: Connection, values: Collection[str], language: str) -> dict[str, list[str]]:
    """Each value's words without the stop words, unless it has no others."""
    query = """
        SELECT value, coalesce(nullif(ARRAY(
          SELECT token FROM unnest(weproxy.split_words(value)) token
          WHERE ts_lexize(weproxy.stop_words(%s), weproxy.fold(token)) IS DISTINCT FROM '{}'
        ), '{}'), weproxy.split_words(value)) FROM unnest(%s::text[]) value
    """
    return dict(connection.execute(query, (language, [*values])).fetchall())


def stacked(values: Iterable[str], matches: dict[str, Match], space: Space) -> Floats:
    """The values' vectors as a matrix, with a zero row for a value without a match."""
    zero = np.zeros(space.dimensions, np.float32)
    found = [matches[value].vector if value in matches else zero for value in values]
    return np.array(found, np.float32).reshape(-1, space.dimensions)


def _matches(cursor: Any, space: Space) -> dict[str, Match]:
    rows = sorted(cursor.fetchall())
    return {row[0]: Match(row[1], row[2], vector) for row, vector in zip(rows, _units(rows, space), strict=True)}


def _units(rows: Sequence[Sequence[Any]], space: Space) -> Floats:
    return unit(decode_vectors(b"".join(row[-1] for row in rows), space.dimensions))


def _send(connection: Connection) -> sql.SQL:
    return sql.SQL(f"{installation.vector_schema(connection)}.vector_send")
