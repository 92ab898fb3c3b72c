"""Bind a query's word operations and write their probes, cached by the query and the catalog."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from threading import Lock

from cachetools import LRUCache, cached
from cachetools.keys import hashkey

from weproxy.errors import NotAccelerated, StatementError
from weproxy.operators.hint import left_hint
from weproxy.operators.words.binder import Binder
from weproxy.operators.words.probes import Probes, may_use_model, write_probes
from weproxy.sql.calls import Call, find_calls
from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Catalog
from weproxy.sql.functions import FUNCTIONS, INNER_FUNCTIONS, Function
from weproxy.sql.printing import Printer
from weproxy.sql.query import ParsedQuery
from weproxy.sql.scopes import Scopes
from weproxy.sql.shape import Shape, parse
from weproxy.sql.splice import Edits

_LONGEST_CACHED = 1000  # tokens; a longer query is rarely repeated, and its trees are large
_SEARCHES_NOTHING = "it searches nothing"
_FAILED = "weproxy failed to write its probe"
_TOO_COMPLEX = "the statement is too complex to fetch its arguments ahead"


@dataclass(frozen=True, eq=False)
class BoundCall:
    function: Function
    probes: Probes | None = None
    reason: str = ""  # why there are no probes
    stage: int = 0  # its probes contain only calls of earlier stages
    may_use_model: bool = False


@dataclass(frozen=True)
class Binding:
    edits: Edits
    calls: Sequence[BoundCall]


_bindings: LRUCache[object, Binding] = LRUCache(512)


def bind(query: ParsedQuery, catalog: Catalog, theirs: frozenset[Call], ticket: int | None) -> Binding:
    """Bind all calls but `theirs`. Without a hint's ticket there are no probes."""
    return (_bind if len(query.shape) <= _LONGEST_CACHED else _bind.__wrapped__)(query, catalog, theirs, ticket)


def is_bound(query: ParsedQuery, catalog: Catalog, theirs: frozenset[Call], ticket: int | None) -> bool:
    return hashkey(query, catalog, theirs, ticket) in _bindings


@cached(_bindings, lock=Lock())
def _bind(query: ParsedQuery, catalog: Catalog, theirs: frozenset[Call], ticket: int | None) -> Binding:
    calls = [call for call in query.calls if call not in theirs]
    try:
        edits = Binder(
            query, calls, catalog, None if ticket is None else f"(SELECT weproxy.options({left_hint(ticket)}))"
        ).bind()
    except (NotAccelerated, RecursionError):
        hint = "Split it, or write each call as weproxy.name(..., context => 'name')."
        raise StatementError("54001", "the statement is too complex for weproxy to bind", hint) from None
    if not catalog.with_model and not any(call.function.operation for call in calls):
        return Binding(edits, [BoundCall(call.function, reason=_SEARCHES_NOTHING) for call in calls])
    probed, reason = None, "its bound form cannot be read"
    try:
        probed = _with_probes(edits.on_shape(query.shape), catalog) if ticket is not None else None
    except Exception:  # probes are only for speed
        logging.getLogger(__name__).exception("failed to write a probe")
        reason = _FAILED
    return Binding(
        edits, probed or [BoundCall(call.function, None, reason, 0, bool(catalog.with_model)) for call in calls]
    )


def _with_probes(words: Shape, catalog: Catalog) -> list[BoundCall] | None:
    """The calls of a bound query, if that can be read."""
    if (bound := parse(words)) is None:
        return None
    budget = WorkBudget(len(words), _TOO_COMPLEX)
    scopes = Scopes(
        catalog, (call for call in find_calls(bound.tree, FUNCTIONS | INNER_FUNCTIONS) if call.is_qualified), budget
    )
    printer = Printer(budget)
    outcomes = {key: _probes_or_reason(call, scopes, printer) for key, call in scopes.calls.items()}
    stages = _stages({key: outcome.needs for key, outcome in outcomes.items() if isinstance(outcome, Probes)})
    return [
        BoundCall(call.function, outcome, "", stages[key], may_use_model(call, catalog))
        if isinstance(outcome := outcomes[key], Probes)
        else BoundCall(call.function, None, outcome, 0, may_use_model(call, catalog))
        for key, call in scopes.calls.items()
    ]


def _probes_or_reason(call: Call, scopes: Scopes, printer: Printer) -> Probes | str:
    if call.function.operation is None and not may_use_model(call, scopes.catalog):
        return _SEARCHES_NOTHING
    try:
        scopes.budget.spend(1)  # once it is used up, no further call gets to start
        return write_probes(call, scopes, printer)
    except NotAccelerated as decline:
        return decline.reason
    except RecursionError:
        return _TOO_COMPLEX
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
