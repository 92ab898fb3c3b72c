"""Run a query of the proxy's on a client's connection, where it can neither write nor fail the transaction."""

from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from weproxy.errors import NotAccelerated
from weproxy.operators.backend import Backend, Request
from weproxy.protocol.messages import Parameter
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Template

Arguments = Sequence[Parameter | str]
"""A prepared statement's values: as the client bound them, or as the SQL of EXECUTE's list."""


def probe_request(template: Template, tokens: Sequence[Token], arguments: Arguments, own: Mapping[int, str]) -> Request:
    """`own` fills the placeholders that are no parameters of the client's."""
    if any(number > len(arguments) for number in template.parameters):
        raise NotAccelerated("a parameter has no value")
    fillings, passed = dict(own), list[Parameter]()
    for number in template.parameters:
        if isinstance(argument := arguments[number - 1], Parameter):
            passed.append(argument)
        fillings[number] = f"({argument})".replace("%", "%%") if isinstance(argument, str) else f"%{len(passed)}$s"
    return guarded_request(template.fill(tokens, fillings), passed)


def guarded_request(query: str, passed: Sequence[Parameter]) -> Request:
    """The client's parameters go along untouched, and format() gets them as constants of their own type."""
    literals = ", ".join(f"weproxy.literal(${number})" for number in range(2, len(passed) + 2))
    sql = f"SELECT weproxy.probe($1, ARRAY[{literals}]::pg_catalog.text[])"
    return Request(sql, [Parameter.of(query.encode()), *passed])


def probe_result(reply: bytes | None) -> Any:
    outcome = orjson.loads(reply or b"")
    if "error" in outcome:
        raise NotAccelerated("its arguments could not be fetched ahead", detail=outcome["error"])
    return outcome["result"] or []


async def analysis_fault(query: str, types: Sequence[int | str], backend: Backend) -> bytes | None:
    """The SQLSTATE with which preparing the query would fail. A type is an OID or a name."""
    request = Request.of("SELECT weproxy.analysis_fault($1, $2)", query.encode(), orjson.dumps([*map(str, types)]))
    ((fault,),) = await backend.fetch(request)
    return fault
