"""Who served a statement's searches, and by which plan."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson
import psycopg

from weproxy.console.executing import Failure, execute, records
from weproxy.metric import has_distance
from weproxy.planner.estimates import plan_nodes
from weproxy.postgres.upstream import Connection
from weproxy.sql.lexer import tokenize
from weproxy.sql.splice import Spliced

_OURS, _BOUND = "weproxy: ", "  bound: "
_ONLY_VERBOSE = re.compile(r"\s*(Output|Function Call|Query Identifier):")
_LINE = re.compile(r"(.*?): ( *)(.*)", re.DOTALL)
_KINDS = re.compile(r"accelerated: (?!only for)(.+?) search of")
_METHODS = {"hnsw": "HNSW", "ivfflat": "IVFFlat"}
_INDEXES = """
    SELECT DISTINCT relname, amname FROM pg_catalog.pg_class JOIN pg_catalog.pg_am am ON am.oid = relam
    WHERE relname = ANY (%s) AND relkind = 'i' ORDER BY 1
"""


@dataclass(frozen=True)
class CallPlan:
    name: str  # of the function, or of the column that is searched
    verdict: str
    notes: Sequence[str] = ()  # on the plans that were weighed; one about a part of another is indented

    @property
    def is_accelerated(self) -> bool:
        return self.verdict.startswith("accelerated")

    @property
    def is_declined(self) -> bool:
        """A call that has no search is neither."""
        return self.verdict.startswith(("not accelerated", "refused"))


@dataclass(frozen=True)
class RunPlan:
    calls: Sequence[CallPlan] = ()
    bound: str = ""
    postgres: str = ""
    served_by: str = ""  # empty if it has no search, or has not run
    error: Failure | None = None

    @property
    def is_accelerated(self) -> bool:
        return any(call.is_accelerated for call in self.calls)

    @property
    def kinds(self) -> list[str]:
        """Of weproxy's searches: exact, or the kind of an index."""
        found = (match[1].split(" and ") for call in self.calls if (match := _KINDS.match(call.verdict)))
        return [*dict.fromkeys(kind for kinds in found for kind in kinds)]

    @property
    def reasons(self) -> list[str]:
        return [*dict.fromkeys(call.verdict for call in self.calls if call.is_declined)]


def plan_of(connection: Connection, query: Spliced | None, started: float | None) -> RunPlan:
    """The plan of the statement that has just run, whose result must not be lost if this fails.

    The verdicts are those of the run that `started` then, and EXPLAIN adds details where it agrees. Without that
    time, the verdicts are EXPLAIN's too.
    """
    try:
        ran = _calls_that_ran(connection, started) if started else []
        explained = explain(connection, query) if query else RunPlan()
        if not started:
            return explained
        plan = RunPlan([_with_notes(call, explained.calls) for call in ran], explained.bound)
        if plan.is_accelerated == explained.is_accelerated:  # else a mirror may have become ready meanwhile
            plan = replace(plan, postgres=explained.postgres)
        servers = [*map(_our_server, plan.kinds)] or ["weproxy"] * plan.is_accelerated
        if plan.reasons or (query and not plan.is_accelerated and _has_distance(query)):
            servers.append(postgres_server(connection, query) if query and plan.postgres else "Postgres")
        return replace(plan, served_by=" and ".join(servers))
    except psycopg.Error as error:
        return RunPlan(error=Failure.of(error))


def explain(connection: Connection, query: Spliced) -> RunPlan:
    prefix = "EXPLAIN (VERBOSE) "
    sql = Spliced(prefix + query.text, [(0, 0, False), (len(prefix), 0, True)], query)
    if (result := execute(connection, sql, sys.maxsize)).is_cut:
        return RunPlan(error=Failure("The plan is longer than 8 MB."))
    lines = [line or "" for (line,) in result.rows]
    own = [line.removeprefix(_OURS) for line in lines if line.startswith(_OURS)]
    return RunPlan(
        _calls_in([line for line in own if not line.startswith(_BOUND)]),
        "".join(line.removeprefix(_BOUND) for line in own if line.startswith(_BOUND)),
        "\n".join(line for line in lines if not line.startswith(_OURS) and not _ONLY_VERBOSE.match(line)),
        error=result.error,
    )


def postgres_nodes(connection: Connection, query: Spliced) -> list[Any]:
    """The nodes of Postgres's plan, the topmost first."""
    result = execute(connection, Spliced(f"EXPLAIN (FORMAT JSON) {query.text}", [(0, 0, False)]))
    return [*plan_nodes(orjson.loads(result.rows[0][0] or "")[0]["Plan"])] if result.rows else []


def postgres_server(connection: Connection, query: Spliced) -> str:
    """Only an index that orders by a distance has an "Order By"."""
    if not (nodes := postgres_nodes(connection, query)):
        return "Postgres"
    found = connection.execute(_INDEXES, [[node["Index Name"] for node in nodes if "Order By" in node]])
    indexes = " and ".join(f"{_METHODS.get(method, method)} index {name}" for name, method in found)
    return f"Postgres's own {indexes}" if indexes else "Postgres, without a vector index"


def _has_distance(query: Spliced) -> bool:
    return has_distance(token.text for token in tokenize(query.text))


def _our_server(kind: str) -> str:
    return "weproxy's mirror (exact search)" if kind == "exact" else f"weproxy's {kind} index"


def _calls_that_ran(connection: Connection, started: float) -> list[CallPlan]:
    """The report is about an earlier statement if this one had no search. The proxy has this machine's clock."""
    own = (row for row in records(connection, "SHOW weproxy.last_plan") if row["last_run"].timestamp() >= started)
    return _calls_in([line for row in own for line in row["plan"].splitlines()])


def _calls_in(lines: Sequence[str]) -> list[CallPlan]:
    """The proxy writes a line for each call, and then indented ones with its notes."""
    calls = list[CallPlan]()
    for name, indent, rest in (match.groups() for match in map(_LINE.match, lines) if match):
        if indent and calls:
            calls[-1] = replace(calls[-1], notes=[*calls[-1].notes, indent[2:] + rest])
        else:
            calls.append(CallPlan(name, rest))
    return calls


def _with_notes(call: CallPlan, explained: Sequence[CallPlan]) -> CallPlan:
    return next(
        (other for other in explained if other.name == call.name and other.verdict.startswith(call.verdict)), call
    )
