"""A word's neighbours, or an analogy, in two dimensions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weproxy.console.executing import read_only
from weproxy.context.methods.geometry import unit
from weproxy.errors import UserError
from weproxy.kernels.jit import Floats
from weproxy.postgres.upstream import Connection

_NEIGHBOURS, _ANSWERS = 20, 6
_MODEL_STEPS = {"stored": "stored", "model": "by the model"}
_READ = """
    SELECT value, weproxy.embed(value, %(context)s)::real[], step, note
    FROM unnest(%(words)s::text[]) WITH ORDINALITY AS given (value, place), weproxy.resolve(value, %(context)s)
    ORDER BY place
"""
_NEAREST = "SELECT word, similarity FROM weproxy.knn({}, %s, context => %s)"
_AS_VECTOR = "coalesce(%s, weproxy.embed(NULL, %s))"  # which names no schema of pgvector's


@dataclass(frozen=True)
class Point:
    word: str
    x: float
    y: float
    similarity: float | None  # None for a word that was given


@dataclass(frozen=True)
class Map:
    points: Sequence[Point]  # the given words, and then the best first
    note: str


def draw(connection: Connection, words: Sequence[str], context: str) -> Map:
    """`words` is one word, or the a, b and c of an analogy."""
    with read_only(connection):
        given = connection.execute(_READ, {"words": [*words], "context": context}).fetchall()
        if unknown := next((row[0] for row in given if row[1] is None), None):
            raise UserError(f"“{unknown}” has no vector in the context {context}.")
        units = unit(np.array([row[1] for row in given]))
        if len(words) == 1:
            found = connection.execute(
                _NEAREST.format("%s::text").encode(), (words[0], _NEIGHBOURS, context)
            ).fetchall()
        else:
            found = _answers(connection, units, words, context)
        others = connection.execute(_READ, {"words": [word for word, _ in found], "context": context}).fetchall()
    vectors = {word: vector for word, vector, *_ in others if vector}
    found = [(word, similarity) for word, similarity in found if word in vectors]
    units = np.concatenate([units, *(unit(np.array([vectors[word]])) for word, _ in found)])
    places = _by_spread(units) if len(words) == 1 else _by_analogy(units)
    labelled = [*((word, None) for word in words), *found]
    points = [Point(word, x, y, score) for (word, score), (x, y) in zip(labelled, places.tolist(), strict=True)]
    return Map(points, "; ".join(_note(word, step, note) for word, _, step, note in given if step != "exact"))


def _note(word: str, step: str, note: str | None) -> str:
    return f"{word}: {_MODEL_STEPS.get(step, f'by {step}')}" + f" ({note})" * bool(note)


def _answers(connection: Connection, units: Floats, words: Sequence[str], context: str) -> list[tuple[str, float]]:
    target = str((units[2] - units[0] + units[1]).tolist())
    query = "SELECT ARRAY(SELECT unnest(words) FROM unnest(%s::text[]) value, weproxy.resolve(value, %s))"
    ((used,),) = connection.execute(query, ([*words], context)).fetchall()
    used = {*used, *words}  # a model's values are made of no words
    found = connection.execute(_NEAREST.format(_AS_VECTOR).encode(), (target, context, _ANSWERS + len(used), context))
    return [(word, similarity) for word, similarity in found if word not in used][:_ANSWERS]


def _by_spread(units: Floats) -> Floats:
    """Project the vectors onto the plane in which they differ most."""
    centred = units - units.mean(axis=0)
    return _in_plane(centred, np.linalg.svd(centred, full_matrices=False)[2][:2])


def _by_analogy(units: Floats) -> Floats:
    """Project the vectors so that x runs from a to b, and y toward c."""
    across = unit(units[1] - units[0])
    up = unit((toward := units[2] - units[0]) - (toward @ across) * across)
    return _in_plane(units - units[0], np.array([across, up]))


def _in_plane(vectors: Floats, axes: Floats) -> Floats:
    return np.pad(vectors @ axes.T, ((0, 0), (0, 2 - len(axes))))
