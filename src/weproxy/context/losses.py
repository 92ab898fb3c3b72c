"""Tell what applying rules takes away, from the contexts before and after."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from weproxy.context import lexicons
from weproxy.context.rules import Context, as_toml
from weproxy.context.stored import stored_contexts
from weproxy.planner.plans import counted
from weproxy.postgres.upstream import Connection
from weproxy.schema.installation import scalar

_MOST_NAMED = 5
_ADAPTED = """
    SELECT name, ARRAY(SELECT kind FROM weproxy.adaptations WHERE subject = name AND kind = ANY (%s) ORDER BY kind),
           ARRAY(SELECT value FROM weproxy.adapted_lexicon WHERE context = name)
    FROM weproxy.contexts
"""
_UNIONS = """
    SELECT name, ARRAY(SELECT name FROM weproxy.indexes WHERE space = s.id ORDER BY 1)
    FROM weproxy.spaces s JOIN weproxy.derived_spaces ON space = id WHERE cardinality(sources) > 1
"""
_VIEWS_THAT_NAME = r"""
    SELECT ARRAY(
      SELECT ev_class::regclass::text FROM (
        SELECT DISTINCT ev_class FROM pg_rewrite r
        JOIN pg_depend ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
        JOIN pg_proc p ON (refclassid, refobjid) = ('pg_proc'::regclass, p.oid)
        WHERE pronamespace = 'weproxy'::regnamespace AND 'contexts' = ANY (proargnames) OFFSET 0) callers
      WHERE pg_get_viewdef(ev_class) ~ ('contexts? => (ARRAY\[[^]]*)?''' || %s || '''') ORDER BY 1)
"""


@dataclass(frozen=True)
class ContextContents:
    """All that a context could lose when rules are applied."""

    rule: Context
    adaptations: frozenset[str]
    adapted_values: frozenset[str]


@dataclass(frozen=True)
class RulesSnapshot:
    contexts: Mapping[str, ContextContents]
    unions: Mapping[str, list[str]]  # with their indexes


def snapshot_rules(connection: Connection) -> RulesSnapshot:
    rules = stored_contexts(connection)
    adapted = connection.execute(_ADAPTED, ([*lexicons.KINDS],))
    contexts = {
        name: ContextContents(rules[name], frozenset(kinds), frozenset(values)) for name, kinds, values in adapted
    }
    return RulesSnapshot(contexts, dict(connection.execute(_UNIONS).fetchall()))


def losses(connection: Connection, before: RulesSnapshot, after: RulesSnapshot) -> Iterator[str]:
    """A line of text for each loss."""
    owners = {column: name for name, held in after.contexts.items() for column in held.rule.columns}
    for name, old in sorted(before.contexts.items()):
        if new := after.contexts.get(name):
            yield from (f"of context {name}: {loss}" for loss in _taken(old, new, owners))
            continue
        parts = {"columns": old.rule.columns, "aliases": map(as_toml, old.rule.aliases), "adaptations": old.adaptations}
        yield "; ".join(
            [f"context {name}", *(f"its {part} {named}" for part, some in parts.items() if (named := _some(some)))]
        )
        for view in scalar(connection, _VIEWS_THAT_NAME, name):
            yield f"the use of view {view}, which names context {name}"
    for union in sorted(before.unions.keys() - after.unions.keys()):
        yield f"space {union}" + (f"; its indexes {_some(indexes)}" if (indexes := before.unions[union]) else "")


def _taken(old: ContextContents, new: ContextContents, owners: Mapping[str, str]) -> Iterator[str]:
    for column in old.rule.columns:
        if column not in new.rule.columns:
            yield f"column {column}" + (f", which goes to context {owners[column]}" if column in owners else "")
    if aliases := old.rule.aliases.keys() - new.rule.aliases.keys():
        yield f"the aliases {_some(map(as_toml, aliases))}"
    for key, value in old.rule.model_dump(exclude={"columns", "aliases"}, exclude_defaults=True).items():
        if getattr(new.rule, key) != value:
            yield f"{key} = {as_toml(value)}"
    if old.rule.model and (old.rule.model, old.rule.describe) != (new.rule.model, new.rule.describe):
        yield "its stored vectors"
    if values := old.adapted_values - new.adapted_values:
        yield f"the vectors that {_some(old.adaptations)} gave {counted(len(values), 'value')}"


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMED
    return ", ".join(ordered[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
