"""The rewriter's two entry points, each cached by shape: `examine` a query, then `bind` it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from weproxy.rewrite.binder import Binder
from weproxy.rewrite.calls import Call, find_calls
from weproxy.rewrite.catalog import Catalog, Names
from weproxy.rewrite.functions import Function
from weproxy.rewrite.lexer import tokenize
from weproxy.rewrite.probes import Probes, Unprobeable, write_probes
from weproxy.rewrite.scopes import Scopes
from weproxy.rewrite.shape import Parsed, Shape, parse
from weproxy.rewrite.splice import Edits

_LONGEST_CACHED = 1000  # tokens; a longer query is rarely repeated, and its trees are large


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


def examine(shape: Shape) -> Examined | None:
    """None if the query has no call, or sqlglot cannot read it."""
    return _examine(shape) if len(shape) <= _LONGEST_CACHED else _examine.__wrapped__(shape)


def bind(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> Binding:
    """Bind all calls but `theirs`. Without a hint slot there are no probes."""
    return (_bind if len(query.shape) <= _LONGEST_CACHED else _bind.__wrapped__)(query, catalog, theirs, slot)


@lru_cache(maxsize=512)
def _examine(shape: Shape) -> Examined | None:
    parsed = parse(shape)
    if parsed is None or not (calls := list(find_calls(parsed.tree))):
        return None
    return Examined(shape, parsed, calls, Names.of(tokenize(" ".join(shape)), parsed.tree))


@lru_cache(maxsize=512)
def _bind(query: Examined, catalog: Catalog, theirs: frozenset[Call], slot: int | None) -> Binding:
    calls = [call for call in query.calls if call not in theirs]
    edits = Binder(query.shape, query.parsed, calls, catalog, slot).bind()
    bound = parse(edits.on_shape(query.shape)) if slot is not None and calls else None
    if bound is None:
        return Binding(edits, [BoundCall(call.function, reason="its bound form cannot be read") for call in calls])
    scopes = Scopes(catalog, (call for call in find_calls(bound.tree) if call.is_qualified))
    outcomes = {key: _probes_or_reason(call, scopes) for key, call in scopes.calls.items()}
    stages = _stages({key: outcome.needs for key, outcome in outcomes.items() if isinstance(outcome, Probes)})
    return Binding(
        edits,
        [
            BoundCall(scopes.calls[key].function, outcome, stage=stages[key])
            if isinstance(outcome, Probes)
            else BoundCall(scopes.calls[key].function, reason=outcome)
            for key, outcome in outcomes.items()
        ],
    )


def _probes_or_reason(call: Call, scopes: Scopes) -> Probes | str:
    if call.function.operation is None:
        return "it searches nothing"
    try:
        return write_probes(call, scopes)
    except Unprobeable as reason:
        return str(reason)
    except Exception:  # a probe is only for speed, so a fault in writing one must not fail the statement
        logging.getLogger(__name__).exception("failed to write a probe")
        return "weproxy failed to write its probe"


def _stages(needs: Mapping[int, frozenset[int]]) -> dict[int, int]:
    stages: dict[int, int] = {}

    def stage(key: int) -> int:
        if key not in stages:
            stages[key] = 0  # breaks a circle, whose probes then merely run slower
            stages[key] = max((stage(other) + 1 for other in needs[key] if other in needs), default=0)
        return stages[key]

    return {key: stage(key) for key in needs}
