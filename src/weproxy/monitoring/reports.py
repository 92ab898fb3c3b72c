"""SHOW weproxy.stats, weproxy.mirrors, weproxy.statements and weproxy.shadow.

Each becomes a query over JSON that the proxy leaves in a setting, so that Postgres serves it in whichever protocol,
format and encoding the client asks for.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from weproxy.monitoring.statistics import COUNTERS, ShapeRecord, Snapshot
from weproxy.operators.backend import Backend, Request
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement

Gather = Callable[[bool], Awaitable[Sequence[Snapshot]]]
"""Every process's snapshot, with or without its shapes."""

Records = Sequence[tuple[tuple[str, str], ShapeRecord]]

_COLUMNS = {
    "stats": "name text, value numeric, description text",
    "mirrors": "space text, worker integer, vectors bigint, age_seconds numeric(12, 3), fault text",
    "statements": "statement text, role text, calls bigint, accelerated bigint, errors bigint, total_ms numeric,"
    " mean_ms numeric, proxy_ms numeric, last_run timestamptz, plan text, missed bigint, last_miss text",
    "shadow": "statement text, role text, compared bigint, differed bigint, missing_rows bigint, extra_rows bigint,"
    " postgres_ms numeric, weproxy_ms numeric, speedup numeric, exact_rows bigint, lost_today bigint",
}
_LEAVE = "SELECT pg_catalog.set_config('weproxy.report', pg_catalog.convert_from($1, 'UTF8'), true) IS NULL"
_READABLE = "SELECT weproxy.encoded(pg_catalog.array_to_json(ARRAY(SELECT name FROM weproxy.readable_spaces)))"
_ROLES_HELD = """
    SELECT pg_catalog.convert_to(pg_catalog.json_agg(rolname)::pg_catalog.text, 'UTF8')
    FROM pg_catalog.pg_roles WHERE pg_catalog.pg_has_role(oid, 'USAGE')
"""


def may_ask_for_report(lower_case: bytes) -> bool:
    return b"weproxy" in lower_case and b"show" in lower_case


def report_in(statement: Statement) -> str | None:
    if len(statement.tokens) > 4 or statement.tokens[0].text != "show":
        return None
    prefix, _, name = "".join(token.name or token.text for token in statement.tokens[1:]).lower().partition(".")
    return name if prefix == "weproxy" and name in _COLUMNS else None


def query_for(report: str, statement: Statement) -> Spliced:
    rows = "pg_catalog.json_to_recordset(pg_catalog.current_setting('weproxy.report')::pg_catalog.json)"
    return Spliced(f"SELECT * FROM {rows} AS {report} ({_COLUMNS[report]})", [(0, statement.offset, False)])


async def delivery_of(report: str, backend: Backend, gather: Gather) -> Request:
    if report == "stats":
        return Request.of(_LEAVE, orjson.dumps(_stats(await gather(False))))
    if report == "mirrors":
        snapshots = await gather(False)
        ((names,),) = await backend.fetch(Request.of(_READABLE)) if any(s.mirrors for s in snapshots) else [[b"[]"]]
        return Request.of(_LEAVE, orjson.dumps(_mirrors(snapshots, orjson.loads(names or b""))))
    ((roles,),) = await backend.fetch(Request.of(_ROLES_HELD))
    records = _records(await gather(True), set(orjson.loads(roles or b"")))
    return Request.of(_LEAVE, orjson.dumps(_statements(records) if report == "statements" else _comparisons(records)))


def _stats(snapshots: Sequence[Snapshot]) -> list[dict[str, Any]]:
    rows = [
        ("workers", len(snapshots), "Processes that serve clients"),
        ("clients", sum(snapshot.clients for snapshot in snapshots), "Clients connected now"),
        *((name, sum(snapshot.counters[name] for snapshot in snapshots), text) for name, text in COUNTERS.items()),
    ]
    return [
        {"name": name, "value": round(value, 3 if name.endswith("seconds") else None), "description": text}
        for name, value, text in rows
    ]


def _mirrors(snapshots: Sequence[Snapshot], readable: Sequence[str]) -> list[dict[str, Any]]:
    return [
        {
            "space": mirror.space,
            "worker": worker,
            "vectors": mirror.vectors,
            "age_seconds": mirror.seconds_since_check,
            "fault": mirror.fault or None,
        }
        for worker, snapshot in enumerate(snapshots)
        for mirror in snapshot.mirrors
        if mirror.space in readable
    ]


def _records(snapshots: Sequence[Snapshot], roles: set[str]) -> Records:
    """A client can read the setting, so it holds only what pg_stat_activity would show that role."""
    records: dict[tuple[str, str], ShapeRecord] = defaultdict(ShapeRecord)
    for snapshot in snapshots:
        for (role, text), record in snapshot.shapes.items():
            if role in roles or "pg_read_all_stats" in roles:
                records[role, text].add(record)
    return sorted(records.items(), key=lambda item: -item[1].seconds)


def _statements(records: Records) -> list[dict[str, Any]]:
    return [
        {
            "statement": text,
            "role": role,
            "calls": record.calls,
            "accelerated": record.accelerated,
            "errors": record.errors,
            "total_ms": round(1000 * record.seconds, 1),
            "mean_ms": round(1000 * record.seconds / max(record.calls, 1), 2),
            "proxy_ms": round(1000 * record.proxy_seconds, 1),
            "missed": record.missed,
            "last_miss": record.last_miss or None,
            "last_run": datetime.fromtimestamp(record.last_at, UTC),
            "plan": record.plan or None,
        }
        for (role, text), record in records
    ]


def _comparisons(records: Records) -> list[dict[str, Any]]:
    return [
        {
            "statement": text,
            "role": role,
            "compared": record.compared,
            "differed": record.differed,
            "missing_rows": record.missing_rows,
            "extra_rows": record.extra_rows,
            "postgres_ms": round(1000 * record.plain_seconds / record.compared, 1),
            "weproxy_ms": round(1000 * record.accelerated_seconds / record.compared, 1),
            "speedup": round(record.plain_seconds / record.accelerated_seconds, 1),
            "exact_rows": record.exact_rows,
            "lost_today": record.lost_rows,
        }
        for (role, text), record in records
        if record.compared
    ]
