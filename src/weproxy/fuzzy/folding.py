"""Folding away the differences between texts that do not count as spelling."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress

LONGEST = 256  # characters of a text that count, as comparing two takes the square of that


class Folder(dict[int, str]):
    """A table for `str.translate` that fills itself, as all of Unicode would take a second."""

    def __missing__(self, code: int) -> str:
        plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", chr(code)).casefold())
        self[code] = folded = "".join(map(_folded, plain))
        return folded

    def fold(self, texts: Iterable[str]) -> list[str]:
        """Without case and accents, with ASCII digits, round brackets, and spaces for all other punctuation."""
        return [text[:LONGEST].translate(self)[:LONGEST] for text in texts]


def _folded(character: str) -> str:
    category = unicodedata.category(character)
    if unicodedata.combining(character) or category == "Cf":
        return ""
    if character in "([{":
        return "("
    if character in ")]}":
        return ")"
    if category == "Nd":
        return str(unicodedata.decimal(character))
    if category[0] in "PZ" or category in ("Cc", "Cs", "Sk") or character in "$|":
        return " "
    name = unicodedata.name(character, "")
    if name.startswith("LATIN") and " WITH " in name:  # such as ł and ø, which do not decompose
        with suppress(KeyError):
            return unicodedata.lookup(name.partition(" WITH ")[0])
    return character
