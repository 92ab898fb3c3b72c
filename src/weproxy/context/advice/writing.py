"""Advice as a report for people."""

from collections.abc import Iterable, Iterator

from weproxy.context.advice.measures import RelationReport
from weproxy.context.advice.proposing import rule_file, suggestions
from weproxy.context.advice.results import Advice, SpaceReport, Trial
from weproxy.context.advice.word_trials import NEAREST_WORDS
from weproxy.context.rules import as_toml, printable
from weproxy.planner.plans import counted

__all__ = ["findings", "report", "rule_file"]

_COHERENT, _LOOSE = 0.85, 0.65  # thresholds of `Coherence.separation`


def report(advice: Advice) -> str:
    rows = f"a sample of about {advice.rows:,} rows" if advice.is_sampled else counted(advice.rows, "row")
    context = f', in context "{advice.context}"' if advice.context else ""
    heading = f"{advice.column}: {counted(advice.values, 'distinct value')} in {rows}{context}"
    sections = {heading: [*_coverage(advice)], **findings(advice)}
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def findings(advice: Advice) -> dict[str, list[str]]:
    """The lines under each heading that has any."""
    best, model = advice.spaces[0] if advice.spaces else None, advice.model
    is_of_words = best and not model.are_vectors_stored
    whose = "word" if is_of_words else "model's"
    unmatched = _listed(advice.unmatched) + ", ..." * bool(best and best.steps["none"] > len(advice.unmatched))
    sections: dict[str, Iterable[str]] = {
        "Without a word vector": [unmatched] * bool(unmatched),
        "Coherence": _coherence(best) if best else (),
        "Ambiguous in this column": (
            f"{as_toml(a.value)}: like {_listed(a.like)}; not like {_listed(a.unlike)}"
            + "; or else an outlier" * a.may_be_outlier
            for a in advice.ambiguous
        ),
        "Outliers": (f"{as_toml(o.value)}: like {_listed(o.like)}" for o in advice.outliers),
        "Likely aliases": (f"{as_toml(a.value)} for {as_toml(a.of)}: {a.reason}" for a in advice.aliases),
        "Columns that the context's vectors were built from": _mixed_in(advice),
        f"Do the {whose} vectors agree with the database?": _relations(
            best.relations if best and is_of_words else model.relations
        ),
        "What helps, on held-out data?": (printable(_trial(advice, trial)) for trial in advice.trials),
        "Suggested": suggestions(advice),
    }
    return {title: lines for title, found in sections.items() if (lines := [*found])}


def _coverage(advice: Advice) -> Iterator[str]:
    if not advice.spaces:
        return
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


def _relations(relations: Iterable[RelationReport]) -> Iterator[str]:
    for found in relations:
        yield (
            f"{printable(found.name)}: {'yes' if found.agrees else 'no'}. Within its {found.groups:,} groups the"
            f" similarity is {found.within_groups:.3f}, and {found.shuffled:.3f} when shuffled"
            f" ({found.score:.1f} standard deviations)."
        )
        for row in found.contradictions:
            yield f"  {as_toml(row.value)} has {as_toml(row.has)}, but is nearer to {as_toml(row.nearer)}"


def _mixed_in(advice: Advice) -> Iterator[str]:
    for kind, names in advice.mixed_in.items():
        unknown = "not known here; the schema's owner sees it in weproxy adapt list"
        yield printable(f"{kind}: {unknown if names is None else ', '.join(names) or 'no other column'}")
    if any(names != [] for names in advice.mixed_in.values()):
        remedy = "they are left out" if "describe" in advice.mixed_in else "the unadapted vectors are judged"
        yield f"The vectors agree with these by construction, so {remedy} below."


def _trial(advice: Advice, trial: Trial) -> str:
    if not (gain := trial.gain):
        return f"{trial.kind}{' (in place)' * trial.is_in_place}: not measured, as {trial.obstacle}."
    name = f"model {advice.model.name}" if trial.kind == "model" and not trial.is_in_place else trial.kind
    verdict = "helps" if gain.is_clear else "no clear gain" if gain.size > 0 else "no gain"
    measure = (
        f"of a value's neighbours are in its group ({', '.join(gain.held_out)})"
        if gain.held_out
        else f"of the other values are among an ambiguous one's {NEAREST_WORDS} nearest words"
    )
    return (
        f"{name}{' (in place)' * trial.is_in_place}: {verdict}. {gain.after:.1%} {measure},"
        f" against {gain.before:.1%} with {trial.rival}."
    )


def _listed(texts: Iterable[str]) -> str:
    return ", ".join(map(as_toml, texts))
