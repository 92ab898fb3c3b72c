"""Predict an attribute of films from their titles' nearest neighbours, before and after fitting the others."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np

from bench.measure import report

FIELDS = {
    "title": "Title",
    "genre": "Major Genre",
    "creative_type": "Creative Type",
    "rating": "MPAA Rating",
    "source": "Source",
    "director": "Director",
    "distributor": "Distributor",
}


def run(lab):
    if "WEPROXY_MOVIES" not in os.environ:
        return report("retrofit", "skipped", "set WEPROXY_MOVIES to the movies.json of vega-datasets", "")
    films = {
        str(film["Title"]): film for film in json.loads(Path(os.environ["WEPROXY_MOVIES"]).read_text()) if film["Title"]
    }
    lab.create("films", FIELDS, ([film[field] for field in FIELDS.values()] for film in films.values()))
    lab.apply(films=("english", "films.title"))
    before = lab.embedded(films, "films")
    for held_out in ("genre", "creative_type", "rating"):
        fitted = [word for name in FIELDS if name not in ("title", held_out) for word in ("--by", name)]
        lab.weproxy("adapt", "retrofit", "films", *fitted)
        labels = np.array([film[FIELDS[held_out]] or "" for film in films.values()])
        usable = before.any(axis=1) & (labels != "")
        ours, plain = (_accuracy(units[usable], labels[usable]) for units in (lab.embedded(films, "films"), before))
        commonest = Counter(labels[usable]).most_common(1)[0][1] / usable.sum()
        work = f"retrofit: {FIELDS[held_out]} of {usable.sum():,} films, not fitted, by 10 neighbours"
        report(
            work,
            f"{ours:.1%} right",
            f"before: {plain:.1%}; the commonest: {commonest:.1%}",
            "",
            "better",
            ours > plain,
        )
    return None


def _accuracy(units, labels):
    scores = units @ units.T
    np.fill_diagonal(scores, -1)
    votes = labels[np.argsort(-scores, axis=1)[:, :10]]
    return np.mean([Counter(some).most_common(1)[0][0] == label for some, label in zip(votes, labels, strict=True)])
