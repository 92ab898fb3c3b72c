"""What a model and a description know of the films in vega-datasets' movies.json, beside word vectors.

The description is the demo's, less the keywords that the file lacks. It, the two attributes and the number of
neighbours were fixed before the first run.
"""

import json
import os
import random
from collections import Counter, defaultdict
from pathlib import Path

import psycopg

from bench.measure import report
from tests.support import rig
from weproxy.demo import downloads

MODEL = "Xenova/all-MiniLM-L6-v2"
DESCRIPTION = "{title}, a {genre} film by {director}"
ATTRIBUTES = ("Creative Type", "MPAA Rating")
NEIGHBOURS = 10
CONTEXTS = {
    "described": {"columns": ["films.title"], "model": MODEL, "describe": DESCRIPTION},
    "bare": {"columns": ["films.bare_title"], "model": MODEL},
    "words": {"space": "english"},
}


def run(cluster, folder):
    if "WEPROXY_MOVIES" not in os.environ:
        return report("films", "skipped", "set WEPROXY_MOVIES to the movies.json of vega-datasets", "")
    listed = json.loads(Path(os.environ["WEPROXY_MOVIES"]).read_text())
    films = {str(film["Title"]): film for film in listed if film["Title"]}
    url = _database(cluster, Path(folder), films)
    with rig.proxy(url, Path(folder, "films-cache")) as proxy, psycopg.connect(proxy.url, autocommit=True) as client:
        # Films without a word vector are left out for all, which favours the word vectors.
        query = "SELECT title FROM films WHERE embed(title, context => 'words') IS NOT NULL"
        known = [title for (title,) in client.execute(query)]
        for attribute in ATTRIBUTES:
            _predict(client, attribute, {title: films[title][attribute] for title in known if films[title][attribute]})
        _name_directors(client, {title: film["Director"] for title, film in films.items() if film["Director"]})
    return None


def _database(cluster, folder, films):
    with psycopg.connect(cluster.url(), autocommit=True) as admin:
        admin.execute("CREATE DATABASE films")
    with psycopg.connect(url := cluster.url("films"), autocommit=True) as connection:
        connection.execute("CREATE TABLE films (title text PRIMARY KEY, bare_title text, genre text, director text)")
        with connection.cursor().copy("COPY films FROM STDIN") as copy:
            for title, film in films.items():
                copy.write_row([title, title, film["Major Genre"], film["Director"]])
        connection.execute("ANALYZE films")
    (rules := folder / "films-rules").mkdir()
    (rules / "films.toml").write_text(f"context = {rig.as_toml(CONTEXTS)}")
    for command in (["load", downloads.word_vectors(), "--space", "english"], ["rules", "apply", rules], ["embed"]):
        result = rig.weproxy(*command, "--database", url)
        assert result.returncode == 0, result.stderr
    return url


def _predict(client, attribute, labels):
    """A film's neighbours among the others vote. Of values with as many votes, that of the nearest film wins."""

    def accuracy(context):
        query = f"""SELECT query, target FROM knn_join(%s::text[], {NEIGHBOURS + 1}, %s::text[], context => '{context}')
                    WHERE query <> target ORDER BY similarity DESC, target"""
        votes = defaultdict(list)
        for title, neighbour in client.execute(query, [[*labels], [*labels]]):
            votes[title].append(labels[neighbour])
        winners = {title: Counter(some[:NEIGHBOURS]).most_common(1)[0][0] for title, some in votes.items()}
        return sum(winners.get(title) == label for title, label in labels.items()) / len(labels)

    described, bare, words = map(accuracy, CONTEXTS)
    commonest = Counter(labels.values()).most_common(1)[0][1] / len(labels)
    report(
        f"films: {attribute} of {len(labels):,}, which the description lacks, by {NEIGHBOURS} neighbours",
        f"{described:.1%} right",
        f"word vectors: {words:.1%}; the model on bare titles: {bare:.1%}; the commonest: {commonest:.1%}",
        f"{100 * (described - words):+.1f} points",
        "better than word vectors",
        described > words,
    )


def _name_directors(client, directors):
    """Each film is asked for once, after a random film by someone else, as an analogy never answers with its b."""
    chance = random.Random(0)
    models = [chance.choice([other for other in directors if directors[other] != name]) for name in directors.values()]

    def accuracy(context):
        query = f"""SELECT c, analogy_in(a, b, c, (SELECT director FROM films), context => '{context}')
                    FROM unnest(%s::text[], %s::text[], %s::text[]) question (a, b, c)"""
        answers = client.execute(query, [models, [directors[title] for title in models], [*directors]])
        return sum(answer == directors[title] for title, answer in answers) / len(directors)

    described, bare, words = map(accuracy, CONTEXTS)
    report(
        f"films: the director of {len(directors):,} by analogy, among {len({*directors.values()})}",
        f"{described:.1%} right",
        f"word vectors: {words:.1%}; the model on bare titles: {bare:.1%}",
        "",
        "80%",
        described >= 0.8,
    )
