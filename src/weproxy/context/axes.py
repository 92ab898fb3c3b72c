"""Learn and store an axis: in a space of words, or for a context's model. Each way returns a summary."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from psycopg.types.json import Jsonb

from weproxy.context.lexicons import Options
from weproxy.context.methods.axes import FEWEST_EXAMPLES, learn_axis
from weproxy.context.words import USUAL_WORDS, find_space, match, read_vocabulary, word_spaces
from weproxy.errors import UserError
from weproxy.kernels.jit import Floats
from weproxy.models.model import Prompt
from weproxy.models.registry import Models, Revision
from weproxy.models.settings import ModelSettings
from weproxy.postgres.upstream import Connection

Configured = Mapping[str, ModelSettings]

_MODEL = """
    SELECT space, model, revision, sample FROM weproxy.contexts c LEFT JOIN weproxy.models m ON m.name = model
    WHERE c.name = %s AND model IS NOT NULL
"""


class _RecordedModel(NamedTuple):
    space: int
    name: str
    revision: str
    sample: str


class EmbeddedExamples(NamedTuple):
    model: _RecordedModel
    vectors: Mapping[str, Floats]


def learn_in_space(connection: Connection, name: str, options: Options) -> str:
    space = find_space(connection, options["space"])
    if len(space.sources) > 1:  # a union goes when no rule lists it any more
        options = {**options, "space": (space := word_spaces(connection)[space.sources[0]]).name}
        connection.execute(
            "UPDATE weproxy.adaptations SET options = %s WHERE (kind, subject) = ('axis', %s)", (Jsonb(options), name)
        )
    vectors = {word: found.vector for word, found in match(connection, space, _examples(name, options)).items()}
    common = read_vocabulary(connection, space, USUAL_WORDS // 5).common
    return _learn(connection, name, options, space.frame, vectors, common, f'space "{space.name}"')


def embed_examples(connection: Connection, name: str, options: Options, configured: Configured) -> EmbeddedExamples:
    """At the revision that the context's stored vectors came from."""
    texts, recorded = _examples(name, options), _recorded_model(connection, name, options)
    revision = Revision.read(recorded.revision, recorded.sample)
    loaded = asyncio.run(Models(lambda: configured).get(recorded.name, revision))
    units = loaded.model.embed(texts, Prompt.DOCUMENT).units
    return EmbeddedExamples(recorded, {text: one for text, one in zip(texts, units, strict=True) if one.any()})


def learn_in_context(connection: Connection, name: str, options: Options, examples: EmbeddedExamples) -> str:
    """The caller has locked weproxy.contexts. Only the examples go into the axis, so new rows do not outdate it."""
    if (model := _recorded_model(connection, name, options)) != examples.model:
        raise UserError(f'the model of context "{options["context"]}" has changed meanwhile; try again')
    no_words = np.empty((0, len(Revision.read(model.revision, model.sample).sample)), np.float32)
    return _learn(connection, name, options, model.space, examples.vectors, no_words, f'model "{model.name}"')


def _recorded_model(connection: Connection, name: str, options: Options) -> _RecordedModel:
    if not (found := connection.execute(_MODEL, (context := options["context"],)).fetchone()):
        raise UserError(
            f'axis "{name}" is for the model of context "{context}", which is gone;'
            f" create the axis again, or run: weproxy adapt undo axis {name}"
        )
    if found[2] is None:
        raise UserError(f'the model of context "{context}" has not run yet; first run: weproxy embed {context}')
    return _RecordedModel(*found)


def _examples(name: str, options: Options) -> list[str]:
    if both := sorted({*options["high"]} & {*options["low"]}):
        raise UserError(f'axis "{name}" has {both[0]!r} at both ends')
    return [*dict.fromkeys([*options["high"], *options["low"]])]


def _learn(
    connection: Connection,
    name: str,
    options: Options,
    space: int,
    vectors: Mapping[str, Floats],
    common: Floats,
    source: str,
) -> str:
    high, low = ([vectors[text] for text in dict.fromkeys(options[end]) if text in vectors] for end in ("high", "low"))
    unknown = ", ".join(repr(text) for text in _examples(name, options) if text not in vectors)
    unknown = unknown and f"; {source} lacks {unknown}"
    if min(len(high), len(low)) < FEWEST_EXAMPLES:
        raise UserError(f'axis "{name}" needs {FEWEST_EXAMPLES} or more examples for each end{unknown}')
    axis, right = learn_axis(np.array(high), np.array(low), common)
    connection.execute("DELETE FROM weproxy.axes WHERE name = %s", (name,))
    query = "INSERT INTO weproxy.axes VALUES (%s, %s, %s::real[], %s)"
    connection.execute(query, (name, space, axis.weights.tolist(), axis.shift))
    return f"{len(high)} high and {len(low)} low examples; cross-validated accuracy {right:.0%}{unknown}"
