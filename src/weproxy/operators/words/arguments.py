"""Find the arguments of a call, by reading its constants or by running its probes, and group them in batches."""

import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from typing import Any

import orjson

from weproxy.operators.backend import Backend, Request
from weproxy.operators.probing import Arguments, probe_request, probe_result
from weproxy.operators.values import Values
from weproxy.operators.words.binding import BoundCall
from weproxy.planner import plans
from weproxy.planner.tuning import PLAN_NAMES, Tuning, read_tuning
from weproxy.sql.functions import ARRAY_PARAMETERS
from weproxy.sql.lexer import Token
from weproxy.sql.shape import Template

_PLAIN_OPTIONS = {
    "k": re.compile(r"[1-9][0-9]{0,17}"),
    "skipped": re.compile(r"[0-9]{1,17}"),
    "recall": re.compile(r"1(\.0*)?|0?\.[0-9]{0,8}[1-9][0-9]*"),
    "plan": re.compile("|".join(PLAN_NAMES)),
    "probes": re.compile(r"[1-9][0-9]{0,17}"),
    "verify": re.compile(r"[0-9]{1,18}"),
}
_SET = re.compile(rb'\{"result" : \["(?P<digest>[^"]+)", \[(?P<members>.*)\]\]\}', re.DOTALL)
_NEEDS_QUOTES = re.compile(r'(?ai)\Anull\Z|\A\Z|[{}",\\\s]')
_PIECE_BYTES = 10_000


@dataclass(frozen=True)
class Batch:
    """Queries that can be answered in one search."""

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

    def request(template: Template, limit: int) -> Request:
        return probe_request(template, tokens, arguments, {0: str(limit)})

    templates = filter(None, (call.probes.narrow, call.probes.shared_set))
    (reply,), *more_replies = await backend.fetch(
        *(request(template, plans.MOST_QUERIES + 1) for template in templates)
    )
    rows, shared_set = probe_result(reply), [_read_set(reply) for (reply,) in more_replies]
    if call.probes.wide and len(rows) <= plans.MOST_QUERIES:
        budget = plans.wide_probe_budget(len(rows), call.probes.is_filter)
        ((reply,),) = await backend.fetch(request(call.probes.wide, budget + 1))
        # It also reads rows that the statement never gets to, so it may fail where the statement will not.
        more = orjson.loads(reply or b"").get("result") or []
        rows += more if len(more) <= budget else []

    is_batch = call.function.parameters[0] in ARRAY_PARAMETERS
    batches: dict[Batch, set[tuple[str, ...]]] = defaultdict(set)
    room = plans.MOST_QUERIES
    for contexts, k, tuning, is_vector, texts, *own_set in rows:
        members, digest = shared_set[0] if shared_set else own_set
        if k is not None and k > 0 and None not in texts and None not in contexts:
            queries = batches[
                Batch(tuple(contexts), k, _tuning(call, read_tuning(tuning)), is_vector, digest, members or ())
            ]
            room += len(queries)
            queries.update([(text,) for text in texts[: room + 1]] if is_batch else [tuple(texts)])
            room -= len(queries)
            if room < 0:
                break
    return Probed({batch: queries for batch, queries in batches.items() if queries}, room >= 0)


def read_constants(call: BoundCall, values: Values) -> Probed | None:
    """Spares a call its probe. None unless all of its arguments can be read."""
    if not call.probes or call.probes.constants.others or not (contexts := read_contexts(call, values)):
        return None
    texts, arrays, function = {"k": "1", "skipped": "0", **call.probes.constants.fixed}, {}, call.function
    for name, placeholder in call.probes.constants.placeholders.items():
        if name in ARRAY_PARAMETERS and (array := values.texts(placeholder)):
            arrays[name] = array
        elif (
            name in ARRAY_PARAMETERS
            or (text := values.text(placeholder)) is None
            or (name in _PLAIN_OPTIONS and not _PLAIN_OPTIONS[name].fullmatch(text))
        ):
            return None
        else:
            texts[name] = text
    counts = (int(texts[name]) if name in texts else None for name in ("probes", "verify"))
    tuning = _tuning(call, Tuning(float(texts["recall"]) if "recall" in texts else None, texts.get("plan"), *counts))
    members = sorted(arrays[function.set_parameter]) if function.set_parameter else None
    if not (k := int(texts["k"]) + int(texts["skipped"])):
        return None
    batch = Batch(contexts, k, tuning, False, digest_of(members) if members else None, members or ())
    if (first := function.parameters[0]) in arrays:
        return Probed({batch: {(text,) for text in arrays[first]}}, True)
    return Probed({batch: {tuple(texts[name] for name in function.texts if name in texts)}}, True)


def read_contexts(call: BoundCall, values: Values) -> tuple[str, ...] | None:
    """None if only a probe can tell."""
    if not call.probes or (constants := call.probes.constants).others & {"context", "contexts"}:
        return None
    if not values.has(constants.placeholders.values()):
        return None
    if named := constants.placeholders.get("context"):
        return (name,) * call.function.context_count if (name := values.text(named)) else None
    return constants.contexts or ("default",) * call.function.context_count


def read_narrowed(call: BoundCall, values: Values) -> tuple[str, ...] | None:
    """Of a narrowed call, if its query is a constant: the contexts of that and of the column, and the query."""
    if not (call.probes and call.probes.is_narrowed and (contexts := read_contexts(call, values))):
        return None
    for name, order in (("q", 1), ("a", 1), ("b", -1)):
        if (placeholder := call.probes.constants.placeholders.get(name)) and (text := values.text(placeholder)):
            return *contexts[::order], text
    return None


def digest_of(members: Sequence[str]) -> str:
    """As `weproxy.digest` has it, from the text of an array."""
    escaped = (member.replace("\\", "\\\\").replace('"', '\\"') for member in members)
    text = ",".join(f'"{member}"' if _NEEDS_QUOTES.search(member) else member for member in escaped)
    return b64encode(sha256(f"{{{text}}}".encode()).digest()).decode()


def _tuning(call: BoundCall, given: Tuning) -> Tuning:
    """With what the function's name fixes, as its SQL does."""
    function = call.function
    verify = function.verify if given.verify is None else given.verify
    return replace(given, plan=function.plan, verify=verify) if function.plan else given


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
