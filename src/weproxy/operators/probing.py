"""Run a call's probes, and group the arguments that they find."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import orjson

from weproxy.operators.backend import Backend, Request
from weproxy.operators.words.binding import BoundCall
from weproxy.planner import plans
from weproxy.planner.tuning import PLAN_NAMES, Tuning, read_tuning
from weproxy.protocol.messages import Parameter
from weproxy.sql.functions import ARRAY_PARAMETERS
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Gap, Template

_TEXTS, _INTEGERS, _FLOAT8, _NUMERIC = (25, 1043), (20, 21, 23), 701, 1700  # type OIDs
_PLAIN_CONSTANT = re.compile(r"'([^'\\]+)'|([0-9.]+)")
_PLAIN_OPTIONS = {
    "k": re.compile(r"[1-9][0-9]{0,17}"),
    "recall": re.compile(r"1(\.0*)?|0?\.[0-9]{0,8}[1-9][0-9]*"),
    "plan": re.compile("|".join(PLAN_NAMES)),
    "probes": re.compile(r"[1-9][0-9]{0,17}"),
    "verify": re.compile(r"[0-9]{1,18}"),
}
_SET = re.compile(rb'\{"result" : \["(?P<digest>[^"]+)", \[(?P<members>.*)\]\]\}', re.DOTALL)
_PIECE_BYTES = 10_000

Arguments = Sequence[Parameter | str]
"""A prepared statement's values: as the client bound them, or as the SQL of EXECUTE's list."""


class NoHint(Exception):
    """`reason` completes "not accelerated, because". Only `detail` may quote the statement's values."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.plan = plans.left_to_postgres(reason, detail)


@dataclass(frozen=True)
class Batch:
    """Questions that can be answered in one search."""

    contexts: tuple[str, ...]
    k: int
    tuning: Tuning
    is_vector: bool
    digest: str | None  # of the set
    members: Iterable[str] = field(compare=False)


@dataclass(frozen=True)
class Probed:
    batches: dict[Batch, set[tuple[str, ...]]]
    is_complete: bool


async def probe(call: BoundCall, tokens: Sequence[Token], arguments: Arguments, backend: Backend) -> Probed:
    assert call.probes
    if call.probes.constants and (known := _read_constants(call, call.probes.constants, tokens, arguments)):
        return known

    def request(template: Template, limit: int) -> Request:
        return probe_request(template, tokens, arguments, {0: str(limit)})

    templates = filter(None, (call.probes.narrow, call.probes.shared_set))
    (reply,), *more_replies = await backend.fetch(
        *(request(template, plans.MOST_QUESTIONS + 1) for template in templates)
    )
    rows, shared_set = probe_result(reply), [_read_set(reply) for (reply,) in more_replies]
    if call.probes.wide and len(rows) <= plans.MOST_QUESTIONS:
        allowance = plans.wide_probe_allowance(len(rows), call.probes.is_filter)
        ((reply,),) = await backend.fetch(request(call.probes.wide, allowance + 1))
        # It also reads rows that the statement never gets to, so it may fail where the statement will not.
        more = orjson.loads(reply or b"").get("result") or []
        rows += more if len(more) <= allowance else []

    is_batch = call.function.parameters[0] in ARRAY_PARAMETERS
    batches: dict[Batch, set[tuple[str, ...]]] = defaultdict(set)
    room = plans.MOST_QUESTIONS
    for contexts, k, tuning, is_vector, texts, *own_set in rows:
        members, digest = shared_set[0] if shared_set else own_set
        if k is not None and k > 0 and None not in texts and None not in contexts:
            questions = batches[
                Batch(tuple(contexts), k, _tuning(call, read_tuning(tuning)), is_vector, digest, members)
            ]
            room += len(questions)
            questions.update([(text,) for text in texts[: room + 1]] if is_batch else [tuple(texts)])
            room -= len(questions)
            if room < 0:
                break
    return Probed({batch: questions for batch, questions in batches.items() if questions}, room >= 0)


def _read_constants(
    call: BoundCall, gaps: Mapping[str, Gap], tokens: Sequence[Token], arguments: Arguments
) -> Probed | None:
    """Spares the commonest call a round trip. Whatever needs decoding or unescaping is left to a probe."""
    values = {"k": "1", "context": "default"}
    for name, (is_parameter, number) in gaps.items():
        given = tokens[number] if not is_parameter else arguments[number - 1] if 0 < number <= len(arguments) else None
        value = plain_value(given)
        if value is None or (name in _PLAIN_OPTIONS and not _PLAIN_OPTIONS[name].fullmatch(value)):
            return None
        values[name] = value
    texts = tuple(values[name] for name in call.function.texts)
    counts = (int(values[name]) if name in values else None for name in ("probes", "verify"))
    tuning = _tuning(call, Tuning(float(values["recall"]) if "recall" in values else None, values.get("plan"), *counts))
    return Probed({Batch((values["context"],) * len(texts), int(values["k"]), tuning, False, None, ()): {texts}}, True)


def plain_value(given: Token | Parameter | str | None) -> str | None:
    if isinstance(given, Token) and (plain := _PLAIN_CONSTANT.fullmatch(given.text)):
        return plain[1] or plain[2]
    if not isinstance(given, Parameter) or not given.value:
        return None
    if given.is_binary and given.type in _INTEGERS:
        return str(int.from_bytes(given.value, signed=True))
    if given.is_binary and given.type == _FLOAT8:
        return repr(struct.unpack(">d", given.value)[0]) if len(given.value) == 8 else None
    is_text = given.type in (*_TEXTS, *_INTEGERS, _FLOAT8) or (given.type == _NUMERIC and not given.is_binary)
    return given.value.decode() if is_text and given.value.isascii() else None


def _tuning(call: BoundCall, given: Tuning) -> Tuning:
    """With what the function's name fixes, as its SQL does."""
    function = call.function
    verify = function.verify if given.verify is None else given.verify
    return replace(given, plan=function.plan, verify=verify) if function.plan else given


def probe_request(template: Template, tokens: Sequence[Token], arguments: Arguments, own: Mapping[int, str]) -> Request:
    """`own` fills the gaps that are no parameters of the client's."""
    if any(number > len(arguments) for number in template.parameters):
        raise NoHint("a parameter has no value")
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
    return Request(sql, [Parameter.bytea(query.encode()), *passed])


@dataclass(frozen=True)
class _Lines:
    """JSON strings, one to a line. They are read piecemeal, as a large set would hold up every other client."""

    text: bytes

    def __iter__(self) -> Iterator[str]:
        start = 0
        while start < len(self.text):
            cut = self.text.find(b",\n", start + _PIECE_BYTES)
            stop = cut if cut > 0 else len(self.text)
            yield from orjson.loads(b"[%b]" % self.text[start:stop])
            start = stop + 1


def _read_set(reply: bytes | None) -> Sequence[Any]:
    """Its members and its digest."""
    if found := _SET.fullmatch(reply or b""):
        return _Lines(found["members"]), found["digest"].decode()
    return [*reversed(probe_result(reply))]


def probe_result(reply: bytes | None) -> Any:
    outcome = orjson.loads(reply or b"")
    if "error" in outcome:
        raise NoHint("its arguments could not be fetched ahead", outcome["error"])
    return outcome["result"] or []
