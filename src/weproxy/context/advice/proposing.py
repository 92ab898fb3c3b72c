"""What follows from the advice: commands, and a rule file."""

import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from weproxy.context.advice.results import Advice
from weproxy.context.lexicons import KINDS
from weproxy.context.rules import FOR_WORD_VECTORS, FOR_WORDS, as_toml, printable
from weproxy.context.words import STEPS
from weproxy.planner.plans import counted


def suggestions(advice: Advice) -> Iterator[str]:
    proposed = advice.model.proposed
    yield from _assignments(proposed)
    if advice.spaces and not proposed and "model" not in advice.settings:
        yield f"space = {as_toml(advice.spaces[0].name)}"
        if advice.min_similarity is not None:
            yield f"min_similarity = {advice.min_similarity}, which only 5% of unrelated words reach"
    if proposed and not advice.spaces and not any(trial.helps for trial in advice.trials):
        yield "The model is suggested because no word vectors are loaded; no gain was measured."
    elif not any(trial.helps for trial in advice.trials):
        yield "No model or adaptation is recommended, as none has shown a gain."
    if proposed and not advice.may_replace:
        yield f"The rule has these as comments, since context {advice.name} has other columns, aliases or adaptations."
    elif proposed or (not advice.context and has_rule(advice)):
        yield f"weproxy advise {printable(shlex.quote(advice.column))} --write DIR saves this as a rule"
    yield from _commands(advice) if not (proposed and advice.may_replace) else ()


def has_rule(advice: Advice) -> bool:
    return bool(advice.spaces or advice.model.proposed or "model" in advice.settings)


def rule_file(advice: Advice) -> str:
    """It keeps all settings of the column's context that still apply. Advice that would lose one is commented out."""
    proposed = advice.model.proposed if advice.may_replace else {}
    has_model = bool(proposed) or "model" in advice.settings
    lines = [
        "# Written by weproxy advise. Apply the folder of this file with: weproxy rules apply DIR",
        *(f"# Then: {command}" for command in (() if has_model else _commands(advice))),
        "",
        f"[context.{advice.name}]",
        f"columns = {as_toml(advice.settings.get('columns', [advice.column]))}",
        *(_model_settings(advice, proposed) if has_model else _word_settings(advice)),
        *(() if advice.may_replace else _withheld(advice)),
        *(() if has_model else _aliases(advice)),
    ]
    return "\n".join(lines) + "\n"


def _commands(advice: Advice) -> Iterator[str]:
    for trial in advice.trials:
        if trial.helps and trial.kind in KINDS:
            by = "".join(f" --by {shlex.quote(name)}" for name in trial.by)
            yield printable(f"weproxy adapt {trial.kind} {advice.name}{by}")


def _model_settings(advice: Advice, proposed: Mapping[str, str]) -> Iterator[str]:
    """Thresholds and descriptions that were chosen for other vectors are left behind in comments."""
    kept = {key: value for key, value in advice.settings.items() if key not in ("columns", *FOR_WORD_VECTORS)}
    former = {key: kept.pop(key) for key in [*kept] if proposed and key in ("model", "describe", *FOR_WORDS)}
    yield from _assignments({**proposed, **kept})
    changed = {key: value for key, value in former.items() if proposed.get(key) != value}
    yield from (f"# Until now: {line}" for line in _assignments(changed))


def _withheld(advice: Advice) -> Iterator[str]:
    if advice.model.proposed:
        yield "# These do better for the examined column. A context with a model has no space, match, language, sense,"
        yield "# aliases or adaptations, and the tables of all its columns need the columns that it describes."
        yield from (f"# {line}" for line in _assignments(advice.model.proposed))


def _assignments(settings: Mapping[str, Any]) -> Iterator[str]:
    return (f"{key} = {as_toml(value)}" for key, value in settings.items())


def _word_settings(advice: Advice) -> Iterator[str]:
    best, kept = advice.spaces[0], advice.settings
    others = ", ".join(f"{space.name} {space.fit:.2f}" for space in advice.spaces[1:])
    yield f"# The fit of {best.name} is {best.fit:.2f}" + (f", against {others}." if others else ".")
    spaces = kept.get("space", [best.name])
    yield f"space = {as_toml(spaces if len(spaces) > 1 else spaces[0])}"
    yield f"# Of {counted(advice.values, 'value')}: " + ", ".join(f"{step} {n:,}" for step, n in best.steps.items())
    yield f"match = {as_toml(kept.get('match', STEPS))}"
    yield f"language = {as_toml(advice.language)}"
    for key, value in kept.items():
        if key not in ("columns", "space", "match", "language", "aliases"):
            yield f"{key} = {as_toml(value)}"
    if advice.min_similarity is not None:
        yield f"# Only 5% of the unrelated words in {best.name} reach this similarity."
        yield "# " * bool(advice.context or "min_similarity" in kept) + f"min_similarity = {advice.min_similarity}"


def _aliases(advice: Advice) -> Iterator[str]:
    kept = advice.settings.get("aliases", {})
    guesses = [alias for alias in advice.aliases if alias.value not in kept]
    if kept or guesses:
        yield from ("", f"[context.{advice.name}.aliases]")
    yield from (f"{as_toml(value)} = {as_toml(target)}" for value, target in kept.items())
    if guesses:
        yield "# These are guesses. Remove the # before those that are right."
    yield from (f"# {as_toml(alias.value)} = {as_toml(alias.of)}  # {alias.reason}" for alias in guesses)
