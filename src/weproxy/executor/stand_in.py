"""The statement that runs in place of a client's. It takes its hints as parameters, so Postgres plans it only once."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from weproxy.executor.lifting import Lifting, lift
from weproxy.executor.texts import QueryText
from weproxy.operators.describing import Description
from weproxy.operators.operator import Mirrored, Repeatable
from weproxy.operators.values import Values
from weproxy.protocol.messages import BYTEA, Parameter
from weproxy.schema import release
from weproxy.sql.catalog import short_digest
from weproxy.sql.expansion import Expansion
from weproxy.sql.lexer import Kind, Token, names_a_moment, string_literal
from weproxy.sql.shape import MOST_PARAMETERS
from weproxy.sql.statement import Statement

# Postgres plans each execution anew if that looks cheaper, and it takes the guard's millisecond to be free. This part
# never runs. It costs about that much where the parameter is known, and next to nothing in a generic plan.
_PRICE_OF_PLANNING = """coalesce({}, (
  SELECT pg_catalog.to_jsonb(pg_catalog.count(*)) FROM pg_catalog.generate_series(
    1, CASE WHEN ${} IS NULL THEN 1 ELSE 150000 END)))"""
_TEXT, _JSONB = 25, 3802  # type OIDs
GUARD = "weproxy.guard"  # the function that every stand-in calls


@dataclass(frozen=True, eq=False)
class StandIn:
    text: str
    codec: str
    client_types: Sequence[int]
    tokens: Sequence[Token]  # of the statement that it was made from
    lifting: Lifting
    repeatable: Repeatable
    description: Description
    writes: bool = False
    settled_types: Sequence[int] = ()  # of all its parameters, if Postgres must not choose them anew

    @cached_property
    def has_secrets(self) -> bool:
        return any(mirrored and mirrored.narrowing for mirrored in self.repeatable.mirrored)

    @cached_property
    def types(self) -> tuple[int, ...]:
        """Those of the client's parameters, of the lifted constants, and of the hints."""
        lifted = (constant.type for constant in self.lifting.lifted)
        return (*self.settled_types,) or (*self.client_types, *lifted, *[BYTEA] * len(self.repeatable.mirrored))

    @cached_property
    def name(self) -> bytes:
        """It depends on all that decides what the text means, so that any connection can have it under this name."""
        return f"weproxy_{short_digest(f'{self.types} {self.description.resolution} {self.text}'.encode())}".encode()

    @cached_property
    def resolution(self) -> tuple[Parameter, ...]:
        """The parameters of the statement that confirms that a new Parse of the text would mean the same."""
        names = json.dumps(self.description.names.as_json).encode()
        return Parameter(_JSONB, False, names), Parameter(_TEXT, False, self.description.resolution.encode())

    def read(self, text: QueryText, parameters: Sequence[Parameter]) -> tuple[Values, list[bytes]] | None:
        """The execution's values, and those of the lifted constants. None if this cannot stand in for the text."""
        constants, lifting, tokens, lifted = text.constants, self.lifting, self.tokens, []
        for slot, constant in lifting.fixed:
            if constants[slot] != constant:
                return None
        if lifting.comments and any(constants[slot][0] != "/" for slot in lifting.comments):
            return None
        if lifting.lifted:
            tokens = list(tokens)
            for one in lifting.lifted:
                if (value := one.read(constant := constants[one.slot])) is None:
                    return None
                tokens[one.position] = Token(tokens[one.position].kind, constant, 0, 0)
                lifted.append(value.encode(self.codec))
        return Values(tokens, parameters, self.codec), lifted


def write_stand_in(
    statement: Statement,
    text: QueryText,
    varying: Collection[int],
    types: Sequence[int],
    codec: str,
    repeatable: Repeatable,
    description: Description,
    expansion: Expansion | None,
) -> StandIn | None:
    """`varying` are the slots of the text that have differed from one execution to another."""
    if any(token.kind is Kind.PARAMETER and not 0 < int(token.text[1:]) <= len(types) for token in statement.query):
        return None  # it would name one of ours
    placed = expansion.as_placed_in(statement) if expansion else statement
    statement = expansion.statement if expansion else statement
    arguments = [placeholder.number for placeholder in repeatable.arguments if not placeholder.is_parameter]
    # A query vector is often written again in the select list.
    twins = [
        at for at, token in enumerate(statement.query) if token.text in {statement.query[n].text for n in arguments}
    ]
    lifting = lift(placed, text, types, varying, twins)
    first = len(types) + len(lifting.lifted) + 1
    has_values = first - 1 > len(repeatable.arguments) and (repeatable.can_run_as_written or repeatable.asks)
    hints = [_hint(first + at, mirrored, description, has_values) for at, mirrored in enumerate(repeatable.mirrored)]
    tokens = [token._replace(text=lifting.replacements.get(at, token.text)) for at, token in enumerate(statement.query)]
    edits = repeatable.rewrite(hints, tokens)
    for at, replacement in lifting.replacements.items():
        edits.replace(at, replacement)
    sql = edits.on_text(statement.bare_query() if lifting.comments else statement).text
    if first + len(hints) > MOST_PARAMETERS or names_a_moment(tokens) or not _can_spell(sql, codec):
        return None
    return StandIn(sql, codec, tuple(types), statement.query, lifting, repeatable, description)


def _hint(number: int, mirrored: Mirrored | None, description: Description, has_values: bool) -> str:
    """`has_values`: besides its query vectors, the statement has parameters that may bear on its plan."""
    expected: dict[str, object] = {"names": description.names.as_json, "catalog": description.catalog.digest}
    if mirrored:
        expected |= {"space": mirrored.space, "signature": short_digest(mirrored.signature.encode())}
    written = json.dumps(expected, separators=(",", ":")).replace("$", "\\u0024").replace("#", "\\u0023")
    replaced = description.catalog.relations if description.names.searchers else ()
    named = "".join(f", {string_literal(table)}::pg_catalog.regclass" for table in replaced)
    guard = f"{GUARD}('weproxy.{release.marker()}', $guard${written}$guard${named})"
    given = f"weproxy.decoded(${number})::pg_catalog.jsonb"
    hint = f"weproxy.hint({_PRICE_OF_PLANNING.format(given, number) if has_values else given}, {guard})"
    return hint.join(mirrored.narrowing) if mirrored and mirrored.narrowing else hint


def _can_spell(sql: str, codec: str) -> bool:
    try:
        sql.encode(codec)
    except UnicodeEncodeError:
        return False
    return True
