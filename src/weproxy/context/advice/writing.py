"""Advice as a report for people, and as a rule file."""

import shlex
from collections.abc import Iterable, Iterator

from weproxy.context.advice.examining import Advice, SpaceReport
from weproxy.context.rules import as_toml, printable
from weproxy.context.words import STEPS
from weproxy.planner.plans import counted

_COHERENT, _LOOSE = 0.85, 0.65  # thresholds of `Coherence.separation`
_WORTH_IMPUTING = 0.02  # as a share of the values


def report(advice: Advice) -> str:
    rows = f"a sample of about {advice.rows:,} rows" if advice.is_sampled else counted(advice.rows, "row")
    context = f', in context "{advice.context}"' if advice.context else ""
    heading = f"{advice.column}: {counted(advice.values, 'distinct value')} in {rows}{context}"
    sections = {heading: [*_coverage(advice)], **findings(advice)}
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def findings(advice: Advice) -> dict[str, list[str]]:
    """The lines under each heading that has any."""
    best = advice.spaces[0]
    sections: dict[str, Iterable[str]] = {
        "Without a vector": [_listed(advice.unmatched) + ", ..." * (best.steps["none"] > len(advice.unmatched))]
        * bool(advice.unmatched),
        "Coherence": _coherence(best),
        "Ambiguous here": (
            f"{as_toml(a.value)}: like {_listed(a.like)}; not like {_listed(a.unlike)}" for a in advice.ambiguous
        ),
        "Outliers, with their similarity to the rest": (
            f"{as_toml(o.value)} {o.similarity:.2f}" for o in advice.outliers
        ),
        "Likely aliases": (f"{as_toml(a.value)} for {as_toml(a.of)}: {a.reason}" for a in advice.aliases),
        "Do the vectors agree with the database?": _relations(best),
        "Suggested": _suggestions(advice),
    }
    return {title: lines for title, found in sections.items() if (lines := [*found])}


def rule_file(advice: Advice) -> str:
    """The file keeps all settings of the column's context. Advice that would change one is commented out."""
    lines = [
        "# Written by weproxy advise. Apply the folder of this file with: weproxy rules apply DIR",
        *(f"# Then: {command}" for command, _ in _adaptations(advice)),
        "",
        f"[context.{advice.name}]",
        *_settings(advice),
        *_aliases(advice),
    ]
    return "\n".join(lines) + "\n"


def _settings(advice: Advice) -> Iterator[str]:
    best, kept = advice.spaces[0], advice.settings
    yield f"columns = {as_toml(kept.get('columns', [advice.column]))}"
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
        yield f"# One unrelated word of {best.name} in twenty reaches this."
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


def _coverage(advice: Advice) -> Iterator[str]:
    width = max(len("space"), *(len(space.name) for space in advice.spaces))
    yield "space".ljust(width) + "".join(f"{name:>10}" for name in (*advice.spaces[0].steps, "coverage", "fit"))
    for space in advice.spaces:
        counts = "".join(f"{count:>10,}" for count in space.steps.values())
        yield f"{space.name:{width}}{counts}{space.coverage:>10.0%}{space.fit:>10.2f}"


def _coherence(space: SpaceReport) -> Iterator[str]:
    if found := space.coherence:
        verdict = (
            "One topic"
            if found.separation >= _COHERENT
            else "Loosely related"
            if found.separation >= _LOOSE
            else "Mixed"
        )
        yield (
            f"{verdict}: two values have a similarity of {found.within:.2f} on average,"
            f" and a value and a common word {found.with_other_words:.2f}."
        )


def _relations(space: SpaceReport) -> Iterator[str]:
    for found in space.relations:
        yield (
            f"{printable(found.name)}: {'yes' if found.agrees else 'no'}. Within its {found.groups:,} groups the"
            f" similarity is {found.within_groups:.3f}, and {found.shuffled:.3f} when shuffled"
            f" ({found.score:.1f} standard deviations)."
        )
        for row in found.contradictions:
            yield f"  {as_toml(row.value)} has {as_toml(row.has)}, but is nearer to {as_toml(row.nearer)}"


def _suggestions(advice: Advice) -> Iterator[str]:
    yield f"space = {as_toml(advice.spaces[0].name)}"
    if advice.min_similarity is not None:
        yield f"min_similarity = {advice.min_similarity}, which one unrelated word in twenty reaches"
    if not advice.context:
        column = printable(shlex.quote(advice.column))
        yield f"weproxy advise {column} --write DIR saves these as a rule; apply that first"
    yield from (f"{command}, as {reason}" for command, reason in _adaptations(advice))


def _adaptations(advice: Advice) -> Iterator[tuple[str, str]]:
    best = advice.spaces[0]
    if advice.ambiguous:
        yield f"weproxy adapt senses {advice.name}", "some values have another sense too"
    if (partial := best.steps["none"] + best.steps["words"]) > _WORTH_IMPUTING * advice.values:
        yield f"weproxy adapt impute {advice.name}", f"the space lacks {counted(partial, 'value')} as a whole"
    if any(relation.separation < _LOOSE for relation in best.relations):
        yield f"weproxy adapt retrofit {advice.name}", "the database has relations that the vectors hardly show"


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(map(as_toml, texts))
