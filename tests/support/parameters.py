"""Send a statement's constants as parameters, as an application would."""

from itertools import pairwise

from psycopg.types.numeric import Int4

from weproxy.sql.lexer import Kind, tokenize


def with_parameters(sql, is_chosen=lambda: True, first=1):
    """The text with parameters in place of its constants, and those constants as written. Positions stay."""
    tokens, constants, parts, end, depth, keys_at = tokenize(sql), [], [], 0, 0, set()
    for before, token in pairwise(tokens):
        depth += (before.text in ("(", "[")) - (before.text in (")", "]"))
        keys_at = {at for at in keys_at if at <= depth} | ({depth} if before.text == "by" else set())
        is_position = depth in keys_at and before.text in ("by", ",") and token.kind is Kind.NUMBER
        if token.kind in (Kind.STRING, Kind.NUMBER) and not is_position and is_chosen():
            parts += sql[end : token.start], f"${first + len(constants)}"
            constants.append(token.text)
            end = token.end
    return "".join(parts) + sql[end:], constants


def values_of(client, constants):
    """Each has the type of its constant, which for a string is none."""
    (values,) = client.rows(f"SELECT {', '.join(constants)}") if constants else [()]
    return [Int4(value) if isinstance(value, int) else value for value in values]
