"""Sentiment from 20 words for each end, against the ratings that people gave for Hutto and Gilbert's VADER lexicon."""

import random

import numpy as np
from vaderSentiment.vaderSentiment import SentimentIntensityAnalyzer

from bench.measure import report

EXAMPLES, DRAWS, CLEAR_RATING = 20, 10, 1.5  # ratings go from -4 to 4


def run(lab):
    ratings = {
        word: rating
        for word, rating in SentimentIntensityAnalyzer().lexicon.items()
        if word.isalpha() and word in lab.ranks
    }
    words, rated = [*ratings], np.array([*ratings.values()])
    units, results = lab.units[[lab.ranks[word] for word in words]], []
    for draw in range(DRAWS):
        chance = random.Random(draw)
        high, low = (
            chance.sample([word for word in words if sign * ratings[word] >= 2 and lab.ranks[word] < 20_000], EXAMPLES)
            for sign in (1, -1)
        )
        lab.weproxy("adapt", "axis", "sentiment", "--high", ",".join(high), "--low", ",".join(low))
        scores = lab.execute(
            "SELECT weproxy.axis_score(word, 'sentiment') FROM unnest(%s::text[]) word", [words]
        ).fetchall()
        upper, lower = (lab.units[[lab.ranks[word] for word in end]].mean(axis=0) for end in (high, low))
        guesses = np.ravel(scores), (units - (upper + lower) / 2) @ (upper - lower)
        unseen = ~np.isin(words, high + low)
        sets = unseen & (np.abs(rated) >= CLEAR_RATING), unseen
        results.append([[np.mean((guess > 0)[some] == (rated > 0)[some]) for guess in guesses] for some in sets])
    for title, some, found in zip(("clearly rated", "rated"), sets, np.transpose(results, (1, 2, 0)), strict=True):
        ours, plain = (f"{shares.mean():.3f} right ({shares.min():.3f} to {shares.max():.3f})" for shares in found)
        work = f"axis: all {some.sum():,} other {title} words, {DRAWS} draws of examples"
        report(work, ours, f"difference of the means: {plain}", "", "0.85", found[0].mean() >= 0.85)
