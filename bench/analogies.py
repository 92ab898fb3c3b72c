"""`analogy` beside gensim on the questions of Mikolov et al., which gensim ships."""

import time
from pathlib import Path

import psycopg
from gensim.models import KeyedVectors
from gensim.test.utils import datapath

from bench.measure import duration, report


def run(proxy_url, words, vectors):
    peer = KeyedVectors(vectors.shape[1])
    peer.add_vectors(words, vectors)
    lines = Path(datapath("questions-words.txt")).read_text().lower().splitlines()
    questions = [
        line.split() for line in lines if not line.startswith(":") and all(word in peer for word in line.split())
    ]
    sql = """SELECT analogy(a, b, c) FROM unnest(%s::text[], %s::text[], %s::text[]) WITH ORDINALITY q (a, b, c, n)
             ORDER BY n"""
    with psycopg.connect(proxy_url) as client:
        start = time.perf_counter()
        ours = [word for (word,) in client.execute(sql, [[question[i] for question in questions] for i in range(3)])]
        middle = time.perf_counter()
    theirs = [peer.most_similar([b, c], [a], topn=1)[0][0] for a, b, c, _ in questions]
    end = time.perf_counter()

    def right(answers):
        return sum(answer == question[3] for answer, question in zip(answers, questions, strict=True)) / len(questions)

    def lead(question, word, other):
        scores = dict(peer.most_similar(question[1:3], question[:1], topn=10))
        return scores[word] - scores.get(other, -1)

    leads = [lead(*answers) for answers in zip(questions, theirs, ours, strict=True) if answers[1] != answers[2]]
    report(
        f"`analogy`, {len(questions):,} questions",
        f"{right(ours):.4f} right in {duration(middle - start)}",
        f"gensim: {right(theirs):.4f} in {duration(end - middle)}",
        f"{len(leads)} differ, by at most {max(leads, default=0):.0e} in score",
        "only ties",
        all(gap < 1e-6 for gap in leads),
    )
