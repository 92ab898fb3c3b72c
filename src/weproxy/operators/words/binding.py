"""The rewriter's two entry points, each cached by shape: `examine` a query, then `bind` it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

from cachetools import LRUCache, cached
from cachetools.keys import hashkey

from weproxy.errors import StatementError
from weproxy.operators.words.binder import Binder
from weproxy.operators.words.probes import Probes, write_probes
from weproxy.sql.calls import Call, find_calls
from weproxy.sql.capacity import Exhausted, Unreadable, WorkBudget
from weproxy.sql.catalog import Catalog, Names
from weproxy.sql.functions import Function
from weproxy.sql.lexer import bracketed, tokenize
from weproxy.sql.printing import Printer
from weproxy.sql.scopes import Scopes
from weproxy.sql.shape import CANNOT_BE_PARSED, Parsed, Shape, parse
from weproxy.sql.splice import Edits
from weproxy.sql.surroundings import Unprobeable

_LONGEST_CACHED = 1000  # tokens; a longer query is rarely repeated, and its trees are large
_SEARCHES_NOTHING = "it searches nothing"
_FAILED = "weproxy failed to write its probe"


@dataclass(frozen=True, eq=False)
class Examined:
    """A query that has what look like word operations. The catalog may yet show them to be the user's functions."""

    shape: Shape
    parsed: Parsed
    calls: Sequence[Call]
    names: Names


@dataclass(frozen=True, eq=False)
class BoundCall:
    function: Function
    probes: Probes | None = None
    reason: str = ""  # why there are no probes
    stage: int = 0  # its probes contain only calls of earlier stages


@dataclass(frozen=True)
class Binding:
    edits: Edits
    calls: Sequence[BoundCall]


_examinations: LRUCache[object, Examined | str] = LRUCache(512)
_bindings: LRUCache[object, Binding] = LRUCache(512)


def examine(shape: Shape) -> Examined | str:
    """If it is no Examined, it completes "not accelerated, because", or is empty if the query simply has no call."""
    return _examine(shape) if len(shape) <= _LONGEST_CACHED else _examine.__wrapped__(shape)


def bind(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> Binding:
    """Bind all calls but `theirs`. Without a hint slot there are no probes."""
    return (_bind if len(query.shape) <= _LONGEST_CACHED else _bind.__wrapped__)(query, catalog, theirs, slot)


def is_examined(shape: Shape) -> bool:
    """Whether `examine` would take no time."""
    return hashkey(shape) in _examinations


def is_bound(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> bool:
    return hashkey(query, catalog, theirs, slot) in _bindings


@cached(_examinations, lock=Lock())
def _examine(shape: Shape) -> Examined | str:
    try:
        parsed = Parsed(shape)
        calls = list(find_calls(parsed.tree))
        _check_brackets(shape, parsed, calls)
    except Unreadable as reason:
        return str(reason)
    return Examined(shape, parsed, calls, Names.of(tokenize(" ".join(shape)), parsed.tree)) if calls else ""


def _check_brackets(shape: Shape, parsed: Parsed, calls: Sequence[Call]) -> None:
    """sqlglot forgives some of what Postgres does not, such as a missing bracket. Edits would then go astray."""
    allowance = WorkBudget(len(shape))
    for call in calls:
        opening = parsed.position(call.name_node) + 1
        written, closing = bracketed(shape, opening)
        if (shape[opening], shape[closing]) != ("(", ")") or len(written) != len(call.arguments):
            raise Unreadable(CANNOT_BE_PARSED)
        try:
            allowance.spend(closing - opening)
        except Exhausted:
            raise Unreadable("it nests too many calls around long arguments") from None


@cached(_bindings, lock=Lock())
def _bind(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> Binding:
    calls = [call for call in query.calls if call not in theirs]
    try:
        edits = Binder(query.shape, query.parsed, calls, catalog, slot).bind()
    except (Exhausted, RecursionError):
        hint = "Split it, or write each call as weproxy.name(..., context => 'name')."
        raise StatementError("54001", "the statement is too complex for weproxy to bind", hint) from None
    if not any(call.function.operation for call in calls):
        return Binding(edits, [BoundCall(call.function, reason=_SEARCHES_NOTHING) for call in calls])
    probed, reason = None, "its bound form cannot be read"
    try:
        probed = _with_probes(edits.on_shape(query.shape), catalog) if slot is not None else None
    except Exception:  # probes are only for speed
        logging.getLogger(__name__).exception("failed to write a probe")
        reason = _FAILED
    return Binding(edits, probed or [BoundCall(call.function, reason=reason) for call in calls])


def _with_probes(words: Shape, catalog: Catalog) -> list[BoundCall] | None:
    """The calls of a bound query, if that can be read."""
    if (bound := parse(words)) is None:
        return None
    allowance = WorkBudget(len(words))
    scopes = Scopes(catalog, (call for call in find_calls(bound.tree) if call.is_qualified), allowance)
    printer = Printer(allowance)
    outcomes = {key: _probes_or_reason(call, scopes, printer) for key, call in scopes.calls.items()}
    stages = _stages({key: outcome.needs for key, outcome in outcomes.items() if isinstance(outcome, Probes)})
    return [
        BoundCall(scopes.calls[key].function, outcome, stage=stages[key])
        if isinstance(outcome, Probes)
        else BoundCall(scopes.calls[key].function, reason=outcome)
        for key, outcome in outcomes.items()
    ]


def _probes_or_reason(call: Call, scopes: Scopes, printer: Printer) -> Probes | str:
    if call.function.operation is None:
        return _SEARCHES_NOTHING
    try:
        scopes.allowance.spend(1)  # once it is used up, no further call gets to start
        return write_probes(call, scopes, printer)
    except Unprobeable as reason:
        return str(reason)
    except (Exhausted, RecursionError):
        return "the statement is too complex to fetch its arguments ahead"
    except Exception:  # a probe is only for speed, so a fault in writing one must not fail the statement
        logging.getLogger(__name__).exception("failed to write a probe")
        return _FAILED


def _stages(needs: Mapping[int, frozenset[int]]) -> dict[int, int]:
    """One more than the latest stage that each call needs. A circle is broken; its probes merely run slower."""
    stages: dict[int, int] = {}
    waiting = [(key, False) for key in reversed([*needs])]
    while waiting:
        key, is_ready = waiting.pop()
        if is_ready:
            stages[key] = max((stages[other] + 1 for other in needs[key] if other in needs), default=0)
        elif key not in stages:
            stages[key] = 0
            waiting += [(key, True), *((other, False) for other in needs[key] if other in needs)]
    return stages
