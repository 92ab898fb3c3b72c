"""Compare a statement's rows with and without the proxy's shortlists, in one snapshot."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

import orjson
from sqlglot import exp

from weproxy.operators.execution import ExecutionContext
from weproxy.operators.pgvector.searches import Sighting
from weproxy.operators.pgvector.seeker import Seeker
from weproxy.operators.pgvector.values import Values
from weproxy.operators.probing import guarded_request
from weproxy.sql.catalog import Catalog
from weproxy.sql.lexer import Kind
from weproxy.sql.splice import Edits
from weproxy.sql.statement import Statement


@dataclass(frozen=True)
class Comparison:
    missing: int  # rows that only Postgres gave
    extra: int
    plain_seconds: float
    accelerated_seconds: float


def can_compare(sighting: Sighting, catalog: Catalog) -> bool:
    """Only a query that writes nothing, and gives the same rows each time."""
    writes = sighting.parsed.tree.find(exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Into)
    return writes is None and next(catalog.volatile_parts(sighting.names), None) is None


async def compare(
    statement: Statement, seekers: Sequence[Seeker], values: Values, own_seconds: float, execution: ExecutionContext
) -> Comparison | None:
    """Equally near rows are put in the order of their keys, as Postgres may return any of them."""
    plain, restricted = Edits(), Edits()
    marks = {number: f"\0{number}$s" for number in range(1, len(values.parameters) + 1)}  # no SQL has a NUL
    for edits in (plain, restricted):
        for at, token in enumerate(values.tokens):
            if token.kind is Kind.PARAMETER:
                edits.replace(at, marks[int(token.text[1:])])
    for seeker in seekers:
        seeker.writer.break_ties(plain)
        seeker.writer.break_ties(restricted)
        seeker.writer.restrict(restricted, values.tokens, seeker.own_values | marks)
    quote = f"$weproxy{secrets.token_hex()}$"
    texts = (quote + edits.on_text(statement.bare_query()).text + quote for edits in (plain, restricted))
    query = f"SELECT weproxy.compare({', '.join(texts)})".replace("%", "%%").replace("\0", "%")
    request = guarded_request(query, values.parameters)
    *_, (reply,) = await execution.fetch(*(seeker.delivery() for seeker in seekers), request)
    if not (found := orjson.loads(reply or b"").get("result")):
        return None
    return Comparison(**found | {"accelerated_seconds": own_seconds + found["accelerated_seconds"]})
