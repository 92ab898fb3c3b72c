"""Fuzzy joins and duplicates, against a plain statement of their measure."""

import functools
import math
import random
import re
import threading
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from weproxy.fuzzy.folding import Folder
from weproxy.fuzzy.joining import Names, duplicates, fuzzy_join
from weproxy.index.threads import SearchCancelled, SearchThreads

CLOSE = 2e-5
ODD_TEXTS = [
    "",
    " ",
    "?!",
    "\0",
    "a1b2c3",
    "007",
    "7",
    ")(x",
    "東京タワー",
    "Москва́",
    "🙂",
    "ﷺ" * 40,
    "ab" * 50,
    "ab" * 49,
]


def two_threads():
    return SearchThreads(lambda: 2)


def named(texts, units=None):
    assert texts == sorted(set(texts))
    return Names(texts, np.zeros((len(texts), 8), np.float32) if units is None else np.array(units, np.float32))


def random_names(seed, count, width=384, bias=0.0, missing=0.1):
    """Made of few words, some misspelt, so that many are close. A `bias` makes all cosines high."""
    source, numbers = random.Random(0), np.random.default_rng(0)
    words = ["".join(source.choices("abcdefgh", k=source.randint(1, 9))) for _ in range(40)] + ["1", "2", "2008"]
    meanings = dict(zip(words, numbers.normal(size=(len(words), width)) + bias, strict=True))
    source.seed(seed)
    vectors = {text: numbers.normal(size=width) + bias for text in source.sample(ODD_TEXTS, min(6, count))}
    while len(vectors) < count:
        chosen = source.choices(words, k=source.randint(1, 4))
        text = " ".join(source.choice([w, w, w.title(), f"({w})", w[1:], w + "é", "xyz"]) for w in chosen)
        vectors[text] = sum(meanings[word] for word in chosen) * (source.random() >= missing)
    texts = sorted(vectors)
    return named(texts, [vectors[text] / (np.linalg.norm(vectors[text]) or 1) for text in texts])


def words_of(text):
    depth, words = 0, []
    for token in re.findall(r"[0-9]+|[^0-9 ()]+|[()]", Folder().fold([text])[0]):
        if token in ("(", ")"):
            depth = max(depth + (1 if token == "(" else -1), 0)
        else:
            words.append((token, 0.5 if depth else 1))
    return words


def trigrams_of(words):
    padded, trigrams = " " + "".join(word + " " for word, _ in words), Counter()
    weights = [weight for word, weight in words for _ in word + " "]
    for at in range(len(padded) - 2):
        trigrams[padded[at : at + 3]] += weights[at]
    return trigrams


def is_number(word):
    return word[0] in "0123456789"


@functools.cache
def likeness(a, b):
    if a == b or is_number(a) or is_number(b):
        return float(a == b)
    a, b = a[:62], b[:62]
    common = np.zeros((len(a) + 1, len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        common[i + 1, j + 1] = max(common[i, j] + (a[i] == b[j]), common[i, j + 1], common[i + 1, j])
    return max(4 * common[-1, -1] / (len(a) + len(b)) - 1, 0)


def runs_of(words):
    spans = (range(start, stop) for start in range(len(words)) for stop in range(start + 2, len(words) + 1))
    return [(span, "".join(words[at] for at in span)) for span in spans if not is_number(words[span[0]])]


def weighted(lists):
    counts = Counter(term for terms in lists for term in {term for term, _ in terms})
    return [[(term, weight * math.log((len(lists) + 20) / counts[term])) for term, weight in terms] for terms in lists]


def all_similarities(*lists):
    """Of every name in the first list to every name in the last."""
    texts, units = [text for names in lists for text in names.texts], np.vstack([names.units for names in lists])
    known = units.any(axis=1)
    centred = units.astype(np.float64) - units.sum(axis=0) / (known.sum() + 20)
    centred[known] /= np.linalg.norm(centred[known], axis=1, keepdims=True)
    centred[~known] = 0
    written = [words_of(text) for text in texts]
    trigrams = [dict(terms) for terms in weighted([trigrams_of(words).items() for words in written])]
    lengths = [math.hypot(*terms.values()) or 1 for terms in trigrams]
    words = weighted([[(str(int(w)) if is_number(w) else w, weight) for w, weight in some] for some in written])
    numbers = [{word for word, _ in some if is_number(word)} for some in words]

    runs = [runs_of([word for word, _ in some]) for some in words]

    def run_together(a, b):
        """The places of the words of a that are, or are part of, a compound in the other."""
        others = {word for word, _ in words[b]}
        parts = {at for places, run in runs[a] if run in others for at in places}
        return parts | {at for at, (word, _) in enumerate(words[a]) if any(run == word for _, run in runs[b])}

    def similarity(a, b):
        cosine = sum(weight * trigrams[b].get(t, 0) for t, weight in trigrams[a].items()) / lengths[a] / lengths[b]
        agreeing = sum(
            weight * (at in run_together(i, j) or max((likeness(word, other) for other, _ in words[j]), default=0))
            for i, j in ((a, b), (b, a))
            for at, (word, weight) in enumerate(words[i])
        )
        agreement = agreeing / (sum(weight for _, weight in words[a] + words[b]) or 1)
        spelling, meaning = 0.99 * cosine, 0.7 * max(centred[a] @ centred[b], 0) ** 2
        score = (spelling + (1 - spelling) * meaning) * (1 + agreement) / 2
        conflict = numbers[a] - numbers[b] and numbers[b] - numbers[a]
        return 1 if texts[a] == texts[b] else score * (0.75 if conflict else 1)

    columns = range(len(texts) - len(lists[-1].texts), len(texts))
    return np.array([[similarity(a, b) for b in columns] for a in range(len(lists[0].texts))])


@functools.cache
def sample(queries, targets, **options):
    lists = random_names(1, queries, **options), random_names(2, targets, **options)
    return *lists, all_similarities(*lists)


def matched(queries, targets, **options):
    pairs = fuzzy_join(queries, targets, two_threads(), **options)
    return {queries.texts[left]: targets.texts[right] for left, right in zip(pairs.left, pairs.right, strict=True)}


SIZES = [(1, 1), (10, 50), (70, 150), (90, 40)]  # the last two are searched by codes
VECTORS = [{}, {"bias": 2.0, "missing": 0}, {"width": 300, "missing": 0.6}, {"missing": 1}, {"width": 3}]


@pytest.mark.parametrize("floor", [None, 0.3, 0.8])
@pytest.mark.parametrize(("size", "vectors"), [(size, {}) for size in SIZES] + [((50, 70), v) for v in VECTORS[1:]])
def test_join_finds_the_most_similar_target(size, vectors, floor):
    queries, targets, table = sample(*size, **vectors)
    left, right, similarities = fuzzy_join(queries, targets, two_threads(), min_similarity=floor)
    assert left.tolist() == np.flatnonzero(table.max(axis=1) >= (floor or 0)).tolist()
    assert similarities == pytest.approx(table[left, right], abs=CLOSE)
    assert similarities == pytest.approx(table[left].max(axis=1), abs=CLOSE)


@pytest.mark.parametrize("floor", [None, 0.3, 0.8])
@pytest.mark.parametrize("size", SIZES)
def test_one_to_one_takes_the_most_similar_pairs_first(size, floor):
    queries, targets, table = sample(*size)
    expected = {}
    for query, target in sorted(np.ndindex(table.shape), key=lambda pair: -round(table[pair], 9)):
        if table[query, target] >= (floor or 0) and query not in expected and target not in expected.values():
            expected[query] = target
    left, right, similarities = fuzzy_join(queries, targets, two_threads(), one_to_one=True, min_similarity=floor)
    assert dict(zip(left, right, strict=True)) == expected
    assert similarities == pytest.approx(table[left, right], abs=CLOSE)


@pytest.mark.parametrize("vectors", VECTORS[:3])
def test_duplicates_are_all_pairs_that_reach_the_floor(vectors):
    names = random_names(3, 120, **vectors)
    table = all_similarities(names)
    for floor in (0, 0.2, 0.6, 0.8):
        expected = np.argwhere(np.triu(table >= floor, 1))
        left, right, similarities = duplicates(names, floor, len(expected), two_threads())
        assert np.column_stack([left, right]).tolist() == expected.tolist()
        assert similarities == pytest.approx(table[left, right], abs=CLOSE)
        assert duplicates(names, floor, len(expected) - 1, two_threads()) is None


def test_a_similarity_reaches_itself_as_a_floor_and_nothing_higher():
    queries, targets = named(["jon smith"]), named(["john smith"])
    similarity = float(fuzzy_join(queries, targets, two_threads()).similarities[0])
    assert matched(queries, targets, min_similarity=similarity)
    assert not matched(queries, targets, min_similarity=math.nextafter(similarity, 1))


@pytest.mark.parametrize("one_to_one", [False, True])
def test_only_equal_texts_score_one(one_to_one):
    queries, targets = named(["", "?", "PARIS", "paris"]), named(["", "!", "?", "Paris", "paris"])
    assert matched(queries, targets, one_to_one=one_to_one, min_similarity=1) == {"": "", "?": "?", "paris": "paris"}


def test_ties_go_to_the_first():
    queries, targets = named(["rome!", "rome?", "zzz"]), named(["Oslo", "ROME", "Rome"])
    assert matched(queries, targets) == {"rome!": "ROME", "rome?": "ROME", "zzz": "Oslo"}
    assert matched(queries, targets, one_to_one=True) == {"rome!": "ROME", "rome?": "Rome", "zzz": "Oslo"}


def test_meaning_decides_where_spelling_cannot():
    queries, targets = named(["Myanmar", "c #"], [[0, 1], [0, 1]]), named(["Bhutan", "Burma"], [[1, 0], [0, 1]])
    assert matched(queries, targets)["Myanmar"] == "Burma"
    assert matched(queries, named(["C", "C#"], [[1, 0], [0, 1]]))["c #"] == "C#"


def test_equal_vectors_do_not_outweigh_a_close_spelling():
    """The typo is an unknown word, so the query has the vector of "Kingdom" alone."""
    targets = named(["Kingdom", "Kingdom Navarre", "Navarre"], [[1, 0], [0.6, 0.8], [0, 1]])
    assert matched(named(["Kingdom Navare"], [[1, 0]]), targets) == {"Kingdom Navare": "Kingdom Navarre"}


def test_a_name_matches_its_words_run_together():
    targets = named(["Market", "Wal", "Walmart", "supertux", "supertuxkart"])
    found = fuzzy_join(named(["Wal-Mart", "super tux kart"]), targets, SearchThreads())
    assert [targets.texts[row] for row in found.right] == ["Walmart", "supertuxkart"]


def test_names_with_other_numbers_are_no_duplicates():
    names = named([f"The Grand International Championship of {year}" for year in ("02008", "2008", "2009")])
    left, right, _ = duplicates(names, 0.75, 10, two_threads())
    assert (left.tolist(), right.tolist()) == ([0], [1])


@pytest.mark.parametrize(
    ("text", "folded"),
    [
        ("Łódź, Straße", "lodz  strasse"),
        ("ΟΔΌΣ İzmir", "οδοσ izmir"),
        ("Ｘ²\u00ad٣ [a]", "x23 (a)"),
        ("C++\0🙂", "c++ 🙂"),
        ("東京", "東京"),
    ],
)
def test_folding(text, folded):
    assert Folder().fold([text]) == [folded]


def test_empty_lists_give_no_pairs():
    none, one = named([]), named([""])
    assert matched(none, one) == matched(one, none) == matched(none, none) == {}
    assert len(duplicates(none, 0, 0, two_threads()).left) == len(duplicates(one, 0, 0, two_threads()).left) == 0


def test_long_texts_match_by_their_beginnings():
    source = random.Random(0)
    texts = sorted("".join(source.choices("abcdefgh  ", k=20_000)) for _ in range(40))
    queries = named(sorted(text[3:] for text in texts))
    assert matched(queries, named(texts)) == {text[3:]: text for text in texts}


def test_kernels_that_return_early_are_resumed():
    source = random.Random(0)
    names = named(sorted("".join(source.choices("abc ", k=256)) for _ in range(60)))
    assert len(duplicates(names, 0, 10**6, two_threads()).left) == 60 * 59 // 2
    queries = named([text + "!" for text in names.texts])
    assert matched(queries, names) == dict(zip(queries.texts, names.texts, strict=True))


def test_threads_do_not_change_the_result():
    lists = random_names(1, 600, width=32), random_names(2, 500, width=32)
    alone, shared = (fuzzy_join(*lists, threads, one_to_one=True) for threads in (SearchThreads(), two_threads()))
    assert all(map(np.array_equal, alone, shared))


class CancelledAfter(threading.Event):
    def __init__(self, looks):
        super().__init__()
        self.looks = looks

    def is_set(self):
        self.looks -= 1
        return self.looks < 0


@pytest.mark.parametrize(
    "search",
    [
        lambda threads: fuzzy_join(*sample(90, 40)[:2], threads, one_to_one=True),
        lambda threads: duplicates(sample(90, 40)[0], 0.5, 10**6, threads),
    ],
)
def test_cancelling_at_any_step_gives_no_result(search):
    search(SearchThreads(cancelled=(never := CancelledAfter(10**6))))
    for looks in range(10**6 - never.looks):
        with pytest.raises(SearchCancelled):
            search(SearchThreads(cancelled=CancelledAfter(looks)))


def test_memory_is_not_quadratic():
    def peak(count):
        queries, targets = random_names(1, count, width=16), random_names(2, count, width=16)
        tracemalloc.start()
        try:
            fuzzy_join(queries, targets, SearchThreads(), one_to_one=True)
            assert duplicates(targets, 0, 1000, SearchThreads()) is None
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(100)  # the kernels load
    assert peak(4000) < 5 * peak(1000)
