"""Compare a statement's rows with the proxy's shortlists, exactly, and by the user's own index, in one snapshot."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import orjson

from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import Hint, left_hint
from weproxy.operators.pgvector.writing import HINT, Writer
from weproxy.operators.probing import guarded_request
from weproxy.operators.values import Values
from weproxy.sql.lexer import Kind
from weproxy.sql.splice import Edits
from weproxy.sql.statement import Statement


@dataclass(frozen=True)
class Comparison:
    missing: int  # rows that only Postgres gave
    extra: int
    rows: int  # of the exact result
    lost: int  # those of them that the user's own index did not give
    plain_seconds: float  # as the client has it today
    accelerated_seconds: float


async def compare(
    statement: Statement,
    hinted: Sequence[tuple[Writer, int, Hint]],
    values: Values,
    own_seconds: float,
    execution: ExecutionContext,
) -> Comparison | None:
    """Equally near rows are put in the order of their keys, as Postgres may return any of them."""
    plain, restricted, unchanged = Edits(), Edits(), Edits()
    marks = {number: f"\0{number}$s" for number in range(1, len(values.parameters) + 1)}  # no SQL has a NUL
    for edits in (plain, restricted, unchanged):
        for at, token in enumerate(values.tokens):
            if token.kind is Kind.PARAMETER:
                edits.replace(at, marks[int(token.text[1:])])
    for writer, ticket, _ in hinted:
        writer.break_ties(plain)
        writer.bypass_index(plain, values.tokens, marks)
        writer.break_ties(restricted)
        writer.restrict(restricted, values.tokens, {HINT: left_hint(ticket)} | marks)
    quote = f"$weproxy{secrets.token_hex()}$"
    forms = [plain, restricted] + [unchanged] * any(writer.search.can_use_an_index for writer, *_ in hinted)
    texts = (quote + edits.on_text(statement.bare_query()).text + quote for edits in forms)
    query = f"SELECT weproxy.compare({', '.join(texts)})".replace("%", "%%").replace("\0", "%")
    request = guarded_request(query, values.parameters)
    *_, (reply,) = await execution.fetch(*(hint.delivery(ticket) for _, ticket, hint in hinted), request)
    if not (found := orjson.loads(reply or b"").get("result")):
        return None
    return Comparison(**found | {"accelerated_seconds": own_seconds + found["accelerated_seconds"]})
