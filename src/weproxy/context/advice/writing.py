"""Advice as a report for people, and as a rule file."""

import json
import shlex
from collections.abc import Iterable, Iterator

from weproxy.context.advice.examining import Advice, SpaceReport
from weproxy.planner.plans import counted

_COHERENT, _LOOSE = 0.85, 0.65  # separation
_WORTH_IMPUTING = 0.02  # of the values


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
            f"{_quoted(a.value)}: like {_listed(a.like)}; not like {_listed(a.unlike)}" for a in advice.ambiguous
        ),
        "Outliers, with their similarity to the rest": (
            f"{_quoted(o.value)} {o.similarity:.2f}" for o in advice.outliers
        ),
        "Likely aliases": (f"{_quoted(a.value)} for {_quoted(a.of)}: {a.reason}" for a in advice.aliases),
        "Do the vectors agree with the database?": _relations(best),
        "Suggested": _suggestions(advice),
    }
    return {title: lines for title, found in sections.items() if (lines := [*found])}


def rule_file(advice: Advice) -> str:
    best = advice.spaces[0]
    others = ", ".join(f"{space.name} {space.fit:.2f}" for space in advice.spaces[1:])
    lines = [
        "# Written by weproxy advise. Apply the folder of this file with: weproxy rules apply DIR",
        *(f"# Then: {command}" for command, _ in _adaptations(advice)),
        "",
        f"[context.{advice.name}]",
        f"columns = [{_quoted(advice.column)}]",
        f"# Its fit is {best.fit:.2f}" + (f", against {others}." if others else "."),
        f"space = {_quoted(best.name)}",
        f"# Of {counted(advice.values, 'value')}: "
        + ", ".join(f"{step} {count:,}" for step, count in best.steps.items()),
        'match = ["exact", "phrase", "case", "words"]',
        f"language = {_quoted(advice.language)}",
    ]
    if advice.min_similarity is not None:
        lines += "# One unrelated word in twenty reaches this.", f"min_similarity = {advice.min_similarity}"
    if advice.aliases:
        lines += (
            "",
            "# These are guesses. Remove the # before those that are right.",
            f"[context.{advice.name}.aliases]",
        )
        lines += (f"# {_quoted(alias.value)} = {_quoted(alias.of)}  # {alias.reason}" for alias in advice.aliases)
    return "\n".join(lines) + "\n"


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
            f"{_plain(found.name)}: {'yes' if found.agrees else 'no'}. Within its {found.groups:,} groups the"
            f" similarity is {found.within_groups:.3f}, and {found.shuffled:.3f} when shuffled"
            f" ({found.score:.1f} standard deviations)."
        )
        for row in found.contradictions:
            yield f"  {_quoted(row.value)} has {_quoted(row.has)}, but is nearer to {_quoted(row.nearer)}"


def _suggestions(advice: Advice) -> Iterator[str]:
    yield f"space = {_quoted(advice.spaces[0].name)}"
    if advice.min_similarity is not None:
        yield f"min_similarity = {advice.min_similarity}, which one unrelated word in twenty reaches"
    if not advice.context:
        yield f"weproxy advise {_plain(shlex.quote(advice.column))} --write DIR saves these as a rule; apply that first"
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
    return ", ".join(map(_quoted, texts))


def _quoted(text: str) -> str:
    """As a TOML string, which a terminal shows as it is."""
    return _plain(json.dumps(text, ensure_ascii=False))


def _plain(text: str) -> str:
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
