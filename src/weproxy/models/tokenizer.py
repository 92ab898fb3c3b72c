"""From texts to the token ids that a model reads."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers
from numpy.typing import NDArray

from weproxy.models.files import Files
from weproxy.models.model import UnusableModel
from weproxy.models.recipe import Recipe

# How much of a long text is tokenized, in characters for each token that the model reads: at first, and at most.
_FIRST_LOOK, _LAST_LOOK = 8, 256
_MARGIN = 128  # a cut inside a word changes that word's tokens, so it must lie this many past the limit


class Tokens(NamedTuple):
    ids: NDArray[np.int32]  # none for a blank text
    is_cut: bool


class Tokenizer:
    def __init__(self, files: Files, recipe: Recipe) -> None:
        if not (path := files.find("tokenizer.json")):
            raise UnusableModel("it has no tokenizer.json; save its tokenizer again with transformers")
        tokenizers.set_max_threads(1)  # its own threads would take every core, at full priority
        try:
            tokenizer = tokenizers.Tokenizer.from_file(path)
            tokenizer.padding = tokenizer.truncation = None
            self._compiled = tokenizer.compile()
        except ValueError as error:
            raise UnusableModel("its tokenizer.json is not valid; fetch the model again") from error
        self._limit = recipe.max_tokens
        self._truncation = tokenizers.Truncation(recipe.max_tokens)
        self._lower_case = recipe.lower_case

    def encode(self, prompt: str, texts: Sequence[str]) -> list[Tokens]:
        size = _FIRST_LOOK * (self._limit + _MARGIN)
        encodings = self._compiled.encode_batch([self._input(prompt, text[:size]) for text in texts])
        return [self._tokens(prompt, text, size, encoding) for text, encoding in zip(texts, encodings, strict=True)]

    def prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, but not the one that ends a text."""
        if not prompt or not (ids := self._compiled.encode(self._input(prompt, "")).ids):
            return 0
        last = self._compiled.added_tokens.get(ids[-1])
        return len(ids) - bool(last and last.special)

    def _tokens(self, prompt: str, text: str, size: int, encoding: tokenizers.Encoding) -> Tokens:
        """`encoding` is that of the first `size` characters."""
        enough = self._limit + _MARGIN
        while len(encoding) < enough and size < min(len(text), _LAST_LOOK * enough):
            size = min(4 * size, _LAST_LOOK * enough)
            encoding = self._compiled.encode(self._input(prompt, text[:size]))
        head = text[:size]
        if not head.strip():
            return Tokens(np.empty(0, np.int32), len(text) > size)
        is_too_long = len(encoding) > self._limit
        if is_too_long:  # the tokenizer knows which special tokens to keep
            encoding = self._compiled.encode(self._input(prompt, head), truncation=self._truncation)
        return Tokens(np.array(encoding.ids, np.int32), is_too_long or len(text) > size)

    def _input(self, prompt: str, text: str) -> str:
        return (prompt + text).lower() if self._lower_case else prompt + text
