"""The reports that SHOW weproxy.NAME gives.

Each becomes a query over JSON that the proxy leaves in a setting, so that Postgres serves it in whichever protocol,
format and encoding the client asks for.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson

from weproxy.monitoring.statistics import COUNTERS, MirrorState, ShapeRecord, Snapshot, Tally
from weproxy.operators.backend import Backend, Request
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement

Gather = Callable[[bool], Awaitable[Sequence[Snapshot]]]
"""Every process's snapshot, with or without its shapes."""

Records = Sequence[tuple[tuple[str, str], ShapeRecord]]
WorkersMirrors = Sequence[tuple[int, MirrorState]]

_COLUMNS = {
    "stats": "name text, value numeric, description text",
    "mirrors": "space text, worker integer, vectors bigint, age_seconds numeric(12, 3), fault text,"
    " copied_rows bigint, estimated_rows bigint",
    "mirror_indexes": "space text, worker integer, name text, kind text, obstacle text",
    "last_plan": "accelerated boolean, plan text, last_run timestamptz",
    "statements": "statement text, role text, calls bigint, accelerated bigint, errors bigint, total_ms numeric,"
    " mean_ms numeric, proxy_ms numeric, last_run timestamptz, plan text, missed bigint, last_miss text,"
    " last_reason text",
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


async def delivery_of(report: str, backend: Backend, gather: Gather, last: Tally | None) -> Request:
    """`last` counts the session's latest statement with a search."""
    match report:
        case "stats":
            rows = _stats(await gather(False))
        case "last_plan":
            rows = [_plan(last)] if last else []
        case "mirrors":
            rows = _mirrors(await _readable_mirrors(backend, gather))
        case "mirror_indexes":
            rows = _indexes(await _readable_mirrors(backend, gather))
        case "statements":
            rows = _statements(await _readable_records(backend, gather))
        case _:
            rows = _comparisons(await _readable_records(backend, gather))
    return Request.of(_LEAVE, orjson.dumps(rows))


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


def _plan(tally: Tally) -> dict[str, Any]:
    ran_at = datetime.fromtimestamp(tally.ran_at, UTC)
    return {"accelerated": tally.summary.is_accelerated, "plan": tally.summary.plan, "last_run": ran_at}


async def _readable_mirrors(backend: Backend, gather: Gather) -> WorkersMirrors:
    mirrors = [(worker, mirror) for worker, snapshot in enumerate(await gather(False)) for mirror in snapshot.mirrors]
    if not mirrors:  # the schema may not be there
        return []
    ((names,),) = await backend.fetch(Request.of(_READABLE))
    readable = set(orjson.loads(names or b""))
    return [(worker, mirror) for worker, mirror in mirrors if mirror.space in readable]


def _mirrors(mirrors: WorkersMirrors) -> list[dict[str, Any]]:
    return [
        {
            "space": mirror.space,
            "worker": worker,
            "vectors": mirror.vectors,
            "age_seconds": mirror.seconds_since_check,
            "fault": mirror.fault or None,
            "copied_rows": mirror.copied_rows,
            "estimated_rows": mirror.estimated_rows,
        }
        for worker, mirror in mirrors
    ]


def _indexes(mirrors: WorkersMirrors) -> list[dict[str, Any]]:
    return [
        {"space": mirror.space, "worker": worker, **index._asdict()}
        for worker, mirror in mirrors
        for index in mirror.indexes
    ]


async def _readable_records(backend: Backend, gather: Gather) -> Records:
    """A client can read the setting, so it holds only what pg_stat_activity would show that role."""
    ((held,),) = await backend.fetch(Request.of(_ROLES_HELD))
    roles = set(orjson.loads(held or b""))
    records: dict[tuple[str, str], ShapeRecord] = defaultdict(ShapeRecord)
    for snapshot in await gather(True):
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
            "last_reason": record.last_reason or None,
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
