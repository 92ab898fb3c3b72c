"""A rule's `describe`: a text with the names of columns in braces."""

from string import Formatter
from typing import NamedTuple


class Description(NamedTuple):
    template: str  # for Postgres's format()
    fields: list[str]


def read_description(text: str) -> Description:
    """Raises ValueError."""
    template, fields = "", []
    try:
        parts = [*Formatter().parse(text)]
    except ValueError:
        raise ValueError("it has an unmatched brace; write {{ and }} for the characters") from None
    for literal, field, form, conversion in parts:
        if field == "" or form or conversion:
            raise ValueError("braces must hold the name of a column, and nothing else")
        template += literal.replace("%", "%%") + "%s" * (field is not None)
        fields += [field] if field else []
    if not fields:
        raise ValueError("it names no column, so all values would get one vector; write for example {title}")
    return Description(template, fields)
