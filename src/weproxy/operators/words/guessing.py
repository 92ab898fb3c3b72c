"""Guess what `weproxy.terms` will make of a value, so that a new phrase needs no round trip of its own.

The SQL functions stay the definition: the statement checks each guess (`weproxy.options`), and a wrong one costs only
time. So this follows 02_matching.sql and 02_marks.sql in the common cases alone, and knows no lexicon.
"""

import re
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from weproxy.kernels.jit import Doubles, Floats
from weproxy.mirror.mirror import Mirror
from weproxy.operators.backend import Backend
from weproxy.operators.describing import ContextState
from weproxy.operators.probing import guarded_request, probe_result
from weproxy.operators.words.answers import Term
from weproxy.postgres.vectors import vector_text
from weproxy.protocol.messages import Parameter

_WORD, _SPACING = re.compile(r"[^\W_]+"), re.compile(r"[\s_]+", re.ASCII)
_MOST_WORDS = 200  # of a value
# Postgres has no list of a dictionary's stop words, but they are among the commonest words of a space.
_LANGUAGE = """
    SELECT json_build_array(weproxy.noise(), weproxy.negations(language), ARRAY(
      SELECT DISTINCT weproxy.fold(word) FROM weproxy.commonest_words(space, 5000) word
      WHERE ts_lexize(weproxy.stop_words(language), weproxy.fold(word)) = '{}'))
    FROM weproxy.decoded(%1$s) language, CAST(%2$s AS integer) space
"""


class Language(NamedTuple):
    noise: Doubles
    negations: frozenset[str]
    stop_words: frozenset[str]


class Guess(NamedTuple):
    context: str
    value: str
    term: Term | None

    def as_json(self) -> list[object]:
        """For `weproxy.options`."""
        if self.term is None:
            return [self.context, self.value, [], None]
        return [self.context, self.value, self.term.entries, vector_text(_unit(self.term.vector).astype(np.float32))]


_languages: dict[tuple[int, str], Language] = {}


async def learn_language(context: ContextState, backend: Backend) -> None:
    if (key := (context.space, context.language)) not in _languages:
        arguments = [Parameter.of(context.language.encode()), Parameter.of(context.space)]
        ((reply,),) = await backend.fetch(guarded_request(_LANGUAGE, arguments))
        noise, negations, stop_words = probe_result(reply)
        _languages[key] = Language(np.array(noise), frozenset(negations), frozenset(stop_words))


def guess_term(value: str, context: ContextState, mirror: Mirror) -> Term | None:
    for step in context.steps:
        if step == "words":
            term = _of_words(value, context, mirror)
        else:
            word = mirror.first_of(_spellings(value, step, "phrase" in context.steps))
            term = word and Term(value, [word[0]], "", word[1])
        if term:
            return term
    return None


def _spellings(value: str, step: str, joins_phrases: bool) -> list[str]:
    is_joined = step == "phrase" or (step == "case" and joins_phrases)
    forms = [value, value.replace(" ", "_"), value.replace("_", " ")] if is_joined else [value]
    return (
        [case(form) for form in forms for case in (str, str.lower, str.title, str.upper)] if step == "case" else forms
    )


def _of_words(value: str, context: ContextState, mirror: Mirror) -> Term | None:
    tokens, ignores_case = _WORD.findall(value)[:_MOST_WORDS], "case" in context.steps
    if not (language := _languages.get((context.space, context.language))):
        return None
    entries, others, total = [], [], np.zeros(mirror.base.width)
    for token in tokens:
        word = mirror.first_of([token]) or mirror.first_of(_spellings(token, "case", False) * ignores_case)
        if word and token.lower() not in language.stop_words:
            entries.append(word[0])
            total += _unit(word[1])
        else:
            others.append(token)
    if not total.any():
        return None

    def mark(text: str, prefix: str = "") -> Doubles:
        digest = sha256(
            (prefix + _SPACING.sub(" ", text.lower() if ignores_case else text).strip(" ")).encode()
        ).digest()
        one, other = (language.noise[digest[at] * 16 + digest[at + 1] % 16 :][: len(total)] for at in (0, 2))
        return _unit(one * other)

    if tokens != [value.strip(" ")]:
        for token in others:
            is_stop_word = (folded := token.lower()) in language.stop_words
            total += mark(token) * (1 if not is_stop_word else 0.5 if folded in language.negations else 0.25)
        total = _unit(total) + 0.05 * mark(value, " ")
    return Term(value, entries, "", _unit(total).astype(np.float32))


def _unit(vector: Floats | Doubles) -> Doubles:
    wide = vector.astype(np.float64)
    return np.asarray(wide / np.sqrt(wide @ wide))
