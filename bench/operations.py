"""Each word operation from a client, beside the same statement with `weproxy.accelerate` off."""

import numpy as np
import psycopg
from psycopg.conninfo import make_conninfo

from bench.client import fill
from bench.measure import in_turns, report_speedup

SIZES = {"few": 100, "several": 3000, "many": 30_000}  # of the tables; a fifth of their values are phrases
LABELS = "'{animal, food, city, music, war, money, school, illness}'"
# Each statement, with how often the proxy and Postgres alone run it in a round.
STATEMENTS = {
    "`cosine_similarity` of two words": ("SELECT cosine_similarity(%(a)s, %(b)s)", 100, 100),
    "of two phrases": ("SELECT cosine_similarity(%(phrase)s, %(other)s)", 100, 100),
    "of 100 rows": ("SELECT word, cosine_similarity(word, %(a)s) FROM few", 10, 10),
    "of 30,000 rows": ("SELECT word, cosine_similarity(word, %(a)s) FROM many", 1, 1),
    "`knn` of a phrase": ("SELECT word FROM knn(%(phrase)s, 10)", 50, 1),
    "`knn_in` 20 values": ("SELECT word FROM knn_in(%(a)s, 5, %(set)s)", 50, 50),
    "in 30,000 rows": ("SELECT word FROM knn_in(%(a)s, 5, (SELECT word FROM many))", 3, 1),
    "`most_similar` for 100 rows, in 3,000": (
        "SELECT few.word, m.word FROM few, most_similar(few.word, (SELECT word FROM several)) m",
        3,
        1,
    ),
    "`analogy`": ("SELECT analogy(%(a)s, %(b)s, %(c)s)", 50, 1),
    "`analogy_3cosmul`": ("SELECT analogy_3cosmul(%(a)s, %(b)s, %(c)s)", 10, 1),
    "`analogy_pair_direction`": ("SELECT analogy_pair_direction(%(a)s, %(b)s, %(c)s)", 10, 1),
    "`analogy_in` 3,000 rows": ("SELECT analogy_in(%(a)s, %(b)s, %(c)s, (SELECT word FROM several))", 10, 3),
    "`groups` of 100 rows": (f"SELECT * FROM groups((SELECT word FROM few), {LABELS})", 10, 3),
    "of 3,000 rows": (f"SELECT * FROM groups((SELECT word FROM several), {LABELS})", 1, 1),
    "`cluster` of 100 rows": ("SELECT * FROM cluster((SELECT word FROM few), 5)", 3, 3),
    "of 3,000 rows, k = 10": ("SELECT * FROM cluster((SELECT word FROM several), 10)", 1, 1),
    "`embed` of a phrase": ("SELECT embed(%(phrase)s)", 100, 100),
    "`centroid` of 3,000 rows": ("SELECT centroid((SELECT word FROM several))", 1, 1),
}
ROUNDS = 3


def run(database, proxy_url, words):
    random = np.random.default_rng(11)

    def word():
        return words[random.integers(50_000)]

    def text():
        return f"{word()} {word().lower()}" if random.random() < 0.2 else word()

    def arguments():
        phrases = {"phrase": f"{word()} and {word()}", "other": f"the {word()} {word()}"}
        return {"a": word(), "b": word(), "c": word(), "set": [text() for _ in range(20)], **phrases}

    with (
        psycopg.connect(database, autocommit=True) as direct,
        psycopg.connect(proxy_url, autocommit=True) as client,
        psycopg.connect(make_conninfo(proxy_url, options="-c weproxy.accelerate=off"), autocommit=True) as plain,
    ):
        for table, size in SIZES.items():
            fill(direct, table, [text() for _ in range(size)])
        for work, (sql, our_count, their_count) in STATEMENTS.items():
            rounds = [[arguments() for _ in range(our_count)] for _ in range(ROUNDS)]
            for given in (arguments() for _ in range(min(our_count, 10))):
                client.execute(sql, given)
            found = {client: [], plain: []}

            def ask(connection, count, sql=sql, rounds=rounds, found=found):
                return lambda turn: found[connection].append(
                    [connection.execute(sql, given).fetchall() for given in rounds[turn][:count]]
                )

            ours, peer = in_turns(ROUNDS, ask(client, our_count), ask(plain, their_count))
            assert _texts(found[client], their_count) == _texts(found[plain], their_count), work
            report_speedup(work, ours / our_count, "Postgres alone", peer / their_count)


def _texts(rounds, count):
    """Similarities may differ in their last digit."""
    results = (rows for some in rounds for rows in some[:count])
    return [sorted(str([value for value in row if not isinstance(value, float)]) for row in rows) for rows in results]
