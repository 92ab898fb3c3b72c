"""Add, list, refresh and undo adaptations. Each is all or nothing, and clients go on with the old vectors meanwhile."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import structlog
from psycopg import sql
from psycopg.types.json import Jsonb

from weproxy.context import axes, derived, lexicons
from weproxy.context.axes import Configured
from weproxy.context.columns import columns_of_context, read_values
from weproxy.context.lexicons import LexiconAdapter, Options
from weproxy.context.staleness import value_hash
from weproxy.context.words import find_space, word_spaces
from weproxy.errors import UserError, did_you_mean
from weproxy.index.building import Track, quietly
from weproxy.postgres.upstream import Connection
from weproxy.schema import installation, spaces
from weproxy.schema.installation import scalar

KINDS = ("align", "axis", *lexicons.KINDS)

_CALIBRATION_ROWS = 1000
_ADD = """
    INSERT INTO weproxy.adaptations (kind, subject, options) VALUES (%s, %s, %s)
    ON CONFLICT (kind, subject) DO UPDATE SET options = excluded.options
"""
_RECORD_SOURCES = """
    UPDATE weproxy.adaptations SET options = options || %s, known_values = %b::integer[]
    WHERE (kind, subject) = (%s, %s)
"""

log = structlog.get_logger(__name__)


@dataclass(frozen=True)
class Adaptation:
    kind: str
    subject: str
    options: Options
    summary: str
    computed_at: str
    is_in_effect: bool

    @property
    def mixed_in(self) -> list[str] | None:
        """The relations that went into its vectors. None if an older release computed it."""
        recorded: list[str] | None = self.options.get("mixed_in")
        return recorded if self.is_in_effect and self.kind in ("impute", "retrofit") else []


def listed(connection: Connection) -> list[Adaptation]:
    query = """SELECT kind, subject, options, summary, to_char(computed_at, 'YYYY-MM-DD HH24:MI'),
                      CASE kind WHEN 'axis' THEN subject IN (SELECT name FROM weproxy.axes)
                                ELSE NOT starts_with(summary, 'not in effect') END
               FROM weproxy.adaptations ORDER BY array_position(%s, kind), subject"""
    return [Adaptation(*row) for row in connection.execute(query, ([*KINDS],))]


def add(connection: Connection, kind: str, subject: str, options: Options, track: Track = quietly) -> str:
    """Compute and store an adaptation, in place of any of the same kind and subject. Returns its summary."""
    with _changing(connection):
        if kind in lexicons.KINDS:
            _check_adaptable(connection, subject)
        connection.execute(_ADD, (kind, subject, Jsonb(options)))
        _compute(connection, kind, subject, options, track)
        return next(found.summary for found in listed(connection) if (found.kind, found.subject) == (kind, subject))


def add_model_axis(connection: Connection, name: str, options: Options, configured: Configured) -> str:
    """Like `add`. The model may be slow, so it runs before anything is locked."""
    installation.require_owner(connection, "change adaptations")
    examples = axes.embed_examples(connection, name, options, configured)
    with _changing(connection):
        connection.execute(_ADD, ("axis", name, Jsonb(options)))
        _note(connection, "axis", name, summary := axes.learn_in_context(connection, name, options, examples))
        return summary


def undo(connection: Connection, kind: str, subject: str, track: Track = quietly) -> None:
    with _changing(connection):
        if subject not in (known := [found.subject for found in listed(connection) if found.kind == kind]):
            raise UserError(f"there is no {kind} of {subject} (there is: {', '.join(known) or 'none'})")
        connection.execute("DELETE FROM weproxy.adaptations WHERE (kind, subject) = (%s, %s)", (kind, subject))
        if kind == "align":
            if _word_contexts(connection).get("default") == spaces.find(connection, subject)[0]:
                raise UserError(f'the context default uses space "{subject}"; give it another first')
            spaces.drop(connection, subject)
        elif kind == "axis":
            connection.execute("DELETE FROM weproxy.axes WHERE name = %s", (subject,))
        else:
            renew_what_is_left(connection, subject, track)


def refresh(
    connection: Connection, subject: str | None = None, track: Track = quietly, configured: Configured | None = None
) -> None:
    """Compute all of a context, an axis or a space again, or else everything."""
    _refresh_words(connection, subject, track)
    _relearn_model_axes(connection, subject, configured or {})


def _refresh_words(connection: Connection, subject: str | None, track: Track) -> None:
    with _changing(connection):
        known = {space.name: space for space in word_spaces(connection).values()}
        if subject is None:
            return renew_spaces(connection, [space.id for space in known.values() if not space.sources], track)
        others = [found for found in listed(connection) if found.kind not in lexicons.KINDS]
        contexts = _word_contexts(connection)
        with_models = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.contexts WHERE model IS NOT NULL)")
        if subject not in (names := {*known, *contexts, *with_models, *(found.subject for found in others)}):
            raise UserError(f"{subject} is not a context, an axis or a space{did_you_mean(subject, names)}")
        if subject in known:
            renew_spaces(connection, known[subject].sources or [known[subject].id], track)
        if subject in contexts:
            renew_context(connection, subject, track)
        for axis in (found for found in others if (found.kind, found.subject) == ("axis", subject)):
            if "space" in axis.options:
                _learn_axis(connection, subject, axis.options)
        return None


def follow_load(connection: Connection, space: str) -> None:
    """Vectors that were made from a space's old words would no longer fit its new ones."""
    connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
    try:
        renew_spaces(connection, [spaces.find(connection, space)[0]])
    except UserError as error:
        raise UserError(f"an adaptation does not fit the new words, so undo it first: {error}") from error


def renew_spaces(connection: Connection, changed: Collection[int], track: Track = quietly) -> None:
    """Compute again whatever was made from these spaces' words."""
    stale, adaptations = {*changed}, listed(connection)
    for space in sorted(word_spaces(connection).values(), key=lambda space: len(space.sources)):
        if space.sources and space.id not in stale and not stale.isdisjoint([*space.sources, space.frame]):
            if len(space.sources) > 1:
                derived.unite(connection, [*map(word_spaces(connection).__getitem__, space.sources)])
            else:
                _align(connection, next(a.options for a in adaptations if (a.kind, a.subject) == ("align", space.name)))
            stale.add(space.id)
    for axis in adaptations:
        if (
            axis.kind == "axis"
            and "space" in axis.options
            and find_space(connection, axis.options["space"]).id in stale
        ):
            _learn_axis(connection, axis.subject, axis.options)
    for context, space_id in _word_contexts(connection).items():
        if space_id in stale:
            renew_context(connection, context, track)


def renew_context(connection: Connection, context: str, track: Track = quietly) -> None:
    """Compute a context's aliases, adapted lexicon and calibration again."""
    _forget_adapted(connection, context)
    connection.execute("CALL weproxy.refresh_aliases(%s)", (context,))
    if wanted := [found for found in listed(connection) if found.subject == context and found.kind in lexicons.KINDS]:
        adapter = LexiconAdapter(connection, context, track)
        hashes = sorted(map(value_hash, adapter.values))
        for found in wanted:
            summary, mixed_in = adapter.adapt(found.kind, found.options)
            _note(connection, found.kind, context, summary)
            connection.execute(_RECORD_SOURCES, (Jsonb({"mixed_in": mixed_in}), hashes, found.kind, context))
        adapter.store()
        connection.execute("CALL weproxy.pin_columns()")
    # A view or a policy would run its owner's code as this role, which only an adaptation has asked for.
    is_plain = """SELECT weproxy.may_read_all(%s, %s, %s) AND relispopulated AND NOT relrowsecurity
                  FROM pg_class WHERE oid = %s"""
    values = [
        value
        for column in columns_of_context(connection, context)
        if column.is_text and scalar(connection, is_plain, *column.address, column.oid)
        for value in read_values(connection, column, 2 * _CALIBRATION_ROWS, _CALIBRATION_ROWS)
    ]
    connection.execute("SELECT weproxy.calibrate(%s, %s)", (context, values))


def renew_what_is_left(connection: Connection, context: str, track: Track = quietly) -> None:
    """An adaptation that no longer fits must not keep another from being undone, or a column from leaving."""
    try:
        with connection.transaction():
            renew_context(connection, context, track)
    except UserError as error:
        _forget_adapted(connection, context)
        for kind in lexicons.KINDS:
            _note(connection, kind, context, f"not in effect: {error}")
        log.warning("the context's other adaptations are not in effect", context=context, reason=str(error))


def private_columns(connection: Connection, context: str) -> list[str]:
    """The columns that a role must be able to read in order to get the context's adapted vectors."""
    query = "SELECT format('%%I.%%I', table_name, column_name) FROM weproxy.adapted_from WHERE context = %s ORDER BY 1"
    return [name for (name,) in connection.execute(query, (context,))]


@contextmanager
def _changing(connection: Connection) -> Iterator[None]:
    installation.require_owner(connection, "change adaptations")
    with connection.transaction():
        connection.execute("""
            SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
            LOCK weproxy.contexts IN EXCLUSIVE MODE
        """)
        yield


def _compute(connection: Connection, kind: str, subject: str, options: Options, track: Track) -> None:
    if kind == "align":
        _align(connection, options)
        renew_spaces(connection, [spaces.find(connection, subject)[0]], track)
    elif kind == "axis":
        _learn_axis(connection, subject, options)
    else:
        renew_context(connection, subject, track)


def _forget_adapted(connection: Connection, context: str) -> None:
    """Its stored values were made from those vectors."""
    connection.execute("UPDATE weproxy.stores SET is_outdated = true WHERE context = %s", (context,))
    for table in ("adapted_lexicon", "adapted_from"):
        connection.execute(sql.SQL("DELETE FROM weproxy.{} WHERE context = %s").format(sql.SQL(table)), (context,))


def _align(connection: Connection, options: Options) -> None:
    source, target = (find_space(connection, options[side]) for side in ("space", "to"))
    summary = derived.translate(connection, source, target, options.get("dictionary"))
    _note(connection, "align", derived.translation_name(source.name, target.name), summary)


def _learn_axis(connection: Connection, name: str, options: Options) -> None:
    _note(connection, "axis", name, axes.learn_in_space(connection, name, options))


def _relearn_model_axes(connection: Connection, subject: str | None, configured: Configured) -> None:
    """Those of an axis or a context, or else all that their model's change has removed."""
    for found in listed(connection):
        if "context" in found.options and subject in (found.subject, found.options["context"]):
            add_model_axis(connection, found.subject, found.options, configured)
        elif "context" in found.options and subject is None and not found.is_in_effect:
            try:
                add_model_axis(connection, found.subject, found.options, configured)
            except UserError as error:
                log.warning("an axis is still not in effect", axis=found.subject, reason=str(error))


def _note(connection: Connection, kind: str, subject: str, summary: str) -> None:
    query = "UPDATE weproxy.adaptations SET summary = %s, computed_at = now() WHERE (kind, subject) = (%s, %s)"
    connection.execute(query, (summary, kind, subject))


def _word_contexts(connection: Connection) -> dict[str, int]:
    query = "SELECT c.name, space FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = space WHERE NOT is_attached"
    return dict(connection.execute(f"{query} AND model IS NULL ORDER BY 1".encode()).fetchall())


def _check_adaptable(connection: Connection, context: str) -> None:
    if scalar(connection, "SELECT model FROM weproxy.contexts WHERE name = %s", context):
        raise UserError(f'context "{context}" has a model; to bring in other columns, give its rule a describe')
    if context not in (known := _word_contexts(connection)):
        raise UserError(
            f'there is no context "{context}" with word vectors ({", ".join(known)}){did_you_mean(context, known)}'
        )
    if not columns_of_context(connection, context):
        raise UserError(f'context "{context}" has no columns to adapt to; list some in its rule')
