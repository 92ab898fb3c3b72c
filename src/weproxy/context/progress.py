"""How far each store has got."""

from dataclasses import dataclass

from weproxy.planner.plans import counted
from weproxy.postgres.upstream import Connection

_STORES = """
    SELECT context, model, revision, weproxy.may_read_store(s.space), s.space, fault,
           ARRAY(SELECT coalesce(weproxy.column_name(relation, column_name), column_name || ' (MISSING)')
                 FROM weproxy.stored_columns WHERE space = s.space ORDER BY id)
    FROM weproxy.stores s JOIN weproxy.contexts c ON c.name = context LEFT JOIN weproxy.models m ON m.name = model
    ORDER BY 1
"""
_COUNTS = """
    SELECT (SELECT count(*) FROM weproxy.readable_values_{0}), count(*), count(*) FILTER (WHERE is_cut),
           (SELECT count(DISTINCT (source, key)) FROM weproxy.store_differences({0}, NULL))
    FROM weproxy.readable_rows WHERE source IN (SELECT id FROM weproxy.stored_columns WHERE space = {0})
"""


@dataclass(frozen=True)
class StoreStatus:
    context: str
    model: str | None
    revision: str | None
    columns: list[str]
    fault: str | None
    counts: (
        tuple[int, int, int, int] | None
    )  # values, rows, rows that were cut, rows to do. None: hidden from the role.

    def __str__(self) -> str:
        if self.counts is None:
            return f"waiting, because {self.fault}" if self.fault else "not started, or hidden from this role"
        values, rows, cut, pending = self.counts
        parts = [
            f"{counted(values, 'value')} embedded from {counted(rows, 'row')}",
            f"{counted(cut, 'row')} truncated to the model's length limit" * bool(cut),
            f"{counted(pending, 'row')} pending" if pending else "up to date",
            f"waiting, because {self.fault}" * bool(self.fault),
        ]
        return "; ".join(filter(None, parts))


def store_statuses(connection: Connection) -> list[StoreStatus]:
    def counts(space: int) -> tuple[int, int, int, int]:
        return connection.execute(_COUNTS.format(space).encode()).fetchall()[0]

    return [
        StoreStatus(context, model, revision, columns, fault, counts(space) if is_readable else None)
        for context, model, revision, is_readable, space, fault, columns in connection.execute(_STORES).fetchall()
    ]
