"""The films' model. They start on word vectors, so that the demo also runs without that download."""

from pathlib import Path

from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.context.stored import stored_contexts
from weproxy.demo import samples
from weproxy.models.loading import load_model
from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import scalar

CONTEXT = "films"

_HAS_ADDITIONS = """
    SELECT EXISTS (SELECT FROM weproxy.adaptations WHERE subject = %s AND kind <> 'axis')
        OR EXISTS (SELECT FROM weproxy.lexicon WHERE context = %s AND alias_of IS NULL)
"""


def rules_folder() -> Path:
    return samples.rules_folder().with_name("model")


def have_model(connection: Connection) -> bool:
    return bool(scalar(connection, "SELECT model IS NOT NULL FROM weproxy.contexts WHERE name = %s", CONTEXT))


def are_as_shipped(connection: Connection) -> bool:
    """Whether the context is still the demo's own on word vectors, so that replacing it loses nothing of the user's."""
    (shipped,) = (rule.context for rule in read_rules(samples.rules_folder()) if rule.name == CONTEXT)
    stored = stored_contexts(connection).get(CONTEXT)
    is_same = stored is not None and stored.model_dump() == shipped.model_dump()
    return is_same and not scalar(connection, _HAS_ADDITIONS, CONTEXT, CONTEXT)


def give_model(connection: Connection) -> None:
    """Raises UserError, with nothing changed, if the model cannot be had or the table no longer fits the rule."""
    (rule,) = read_rules(rules_folder())
    assert rule.context.model
    load_model(rule.context.model, {})
    apply_rules(connection, [rule])
