"""The advisor: its outliers, its recommendations, and its time on a million rows."""

import json
import os
import time
import tomllib
from pathlib import Path

import numpy as np

from bench.measure import duration, report, units_of
from bench.quality.retrofitting import FIELDS

ROWS = 1_000_000
INTRUDERS = Path(__file__).parents[1] / "data" / "intruders.toml"


def run(lab):
    outliers(lab)
    recommendations(lab)
    many_rows(lab)


def outliers(lab):
    """Each table also has two columns of chance, the second mostly a copy of the first. Neither may earn a change."""
    random, recommended, tables = np.random.default_rng(0), 0, 0
    for part, columns in tomllib.loads(INTRUDERS.read_text()).items():
        ours, plain, marked, planted, proper = [], [], [], 0, 0
        for name, column in columns.items():
            values, intruders = ([*map(str.strip, column[key].split(","))] for key in ("values", "intruders"))
            states = random.integers(4, size=len(every := values + intruders))
            regions = np.where(random.random(len(every)) < 0.7, states, random.integers(4, size=len(every)))
            rows = zip(every, (f"s{n}" for n in states), (f"r{n}" for n in regions), strict=True)
            lab.create(table := f"odd_{name}", ["name", "state", "region"], rows)
            advice = _advice(lab, f"{table}.name")
            ours += [found["value"] in intruders for found in advice["outliers"]]
            marked += [found["value"] in intruders for found in advice["ambiguous"] if found["may_be_outlier"]]
            plain += [value in intruders for value in _far_from_the_mean(lab, every)]
            planted, proper = planted + len(intruders), proper + len(values)
            recommended, tables = recommended + bool(_helpful(advice).keys() - {"senses"}), tables + 1
        new, old, more = (f"{sum(found)} found, {len(found) - sum(found)} false" for found in (ours, plain, marked))
        work = f"advise: {planted} intruders among {proper} values of {len(columns)} {part} columns"
        report(
            work,
            new,
            f"3 deviations from the mean: {old}",
            f"among the ambiguous: {more}",
            "fewer mistakes",
            _net(ours) > _net(plain),
        )
    work = (
        f"advise: of those {tables} tables, with attributes of chance, those where it would mix one in or use a model"
    )
    report(work, recommended, "", "", "0", not recommended)


def recommendations(lab):
    if "WEPROXY_MOVIES" not in os.environ:
        return report("advise: films", "skipped", "set WEPROXY_MOVIES to the movies.json of vega-datasets", "")
    films = {str(film["Title"]): film for film in json.loads(Path(os.environ["WEPROXY_MOVIES"]).read_text())}
    titles, columns = [*films], [[film[field] for film in films.values()] for field in [*FIELDS.values()][1:]]
    lab.create("true_films", FIELDS, zip(titles, *columns, strict=True))
    started, advice = time.perf_counter(), _advice(lab, "true_films.title")
    report(f"advise: {len(titles):,} films, with a model", duration(time.perf_counter() - started), "", "")
    for trial in advice["trials"]:
        gain, verdict = trial["gain"], "recommended" if trial["kind"] in _helpful(advice) else "not recommended"
        work = f"advise: films' neighbours in their held-out group, with {trial['kind']}"
        report(work, f"{gain['after']:.1%}", f"{trial['rival']}: {gain['before']:.1%}", verdict)
    random = np.random.default_rng(0)
    lab.create("mixed_films", FIELDS, zip(titles, *(random.permutation(np.array(c)) for c in columns), strict=True))
    helpful = _helpful(_advice(lab, "mixed_films.title"))
    return report(
        "advise: the same with each attribute shuffled", ", ".join(helpful) or "nothing", "", "", "nothing", not helpful
    )


def many_rows(lab):
    """WordNet's nouns, each with its true topic and with a shuffled one."""
    random, (nouns, topics) = np.random.default_rng(0), np.array([*lab.nouns.items()]).T
    rows = random.integers(len(nouns), size=ROWS)
    lab.create(
        "stock",
        ["name", "topic", "shuffled"],
        zip(nouns[rows], topics[rows], random.permutation(topics)[rows], strict=True),
    )
    noise = units_of(random.standard_normal(lab.units.shape, np.float32))
    lab.load("blurred", lab.words, lab.units + noise)
    assert lab.bert
    started = time.perf_counter()
    advice = _advice(lab, "stock.name")
    took, (best, *others) = time.perf_counter() - started, advice["spaces"]
    report(f"advise: {ROWS:,} rows, three spaces", duration(took), "", "", "30 s", took < 30)
    fits = ", ".join(f"{space['name']} {space['fit']:.2f}" for space in others)
    report(
        "advise: the best space", f"{best['name']} {best['fit']:.2f}", fits, "", "english", best["name"] == "english"
    )
    true, shuffled = (
        f"{'agrees' if r['agrees'] else 'does not'}, at {r['score']:.1f} deviations" for r in best["relations"]
    )
    is_right = [relation["agrees"] for relation in best["relations"]] == [True, False]
    report("advise: the true topic", true, f"shuffled: {shuffled}", "", "tells them apart", is_right)


def _advice(lab, column):
    return json.loads(lab.weproxy("advise", column, "--json"))


def _helpful(advice):
    return {trial["kind"]: trial for trial in advice["trials"] if trial["gain"] and trial["gain"]["is_clear"]}


def _net(flags):
    return 2 * sum(flags) - len(flags)


def _far_from_the_mean(lab, values):
    units = lab.embedded(values, "default")
    values, units = np.array(values)[units.any(axis=1)], units[units.any(axis=1)]
    fits = np.einsum("ij,ij->i", units, units_of(units.sum(axis=0) - units))
    limit = np.median(fits) - 3 * 1.4826 * np.median(np.abs(fits - np.median(fits)))
    return [values[row] for row in np.argsort(fits)[:10] if fits[row] < limit]
