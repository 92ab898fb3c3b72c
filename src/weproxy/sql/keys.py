"""The key that names an attached column's rows. One of several columns is written as an array of their texts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

_TEXTS = "pg_catalog.text[]"


@dataclass(frozen=True)
class Key:
    columns: tuple[str, ...]
    types: tuple[str, ...]

    @property
    def array_type(self) -> str:
        return f"{self.types[0]}[]" if len(self.types) == 1 else _TEXTS

    def value(self, names: Sequence[str]) -> str:
        """The SQL for an element of `array_type`. `names` are the columns, as a query knows them."""
        if len(names) == 1:
            return names[0]
        return f"pg_catalog.concat(ARRAY[{', '.join(f'pg_catalog.concat({name})' for name in names)}])"

    def is_among(self, names: Sequence[str], keys: str) -> str:
        """The SQL for a condition that an index on the key can serve. `keys` is of `array_type`."""
        if len(names) == 1:
            return f"{names[0]} OPERATOR(pg_catalog.=) ANY ({keys})"
        parts = ", ".join(f"(weproxy_key::{_TEXTS})[{place}]::{kind}" for place, kind in enumerate(self.types, 1))
        rows = f"SELECT {parts} FROM pg_catalog.unnest({keys}) weproxy_key"
        return f"({', '.join(names)}) OPERATOR(pg_catalog.=) ANY ({rows})"

    def walk(self, chunks: str, rows: Callable[[str], str], key: str, skipped: str, needed: str | None) -> str:
        """The SQL for an array of the first keys that have rows, and of those that share a chunk with the last.

        `chunks` gives the texts of arrays, and `rows` makes the FROM and WHERE for one array.
        """
        return f"""ARRAY(
            SELECT weproxy_row FROM {chunks} WITH ORDINALITY weproxy_chunks (weproxy_chunk, weproxy_place),
              LATERAL (SELECT {key} AS weproxy_row {rows(f"weproxy_chunk::{self.array_type}")} OFFSET 0) weproxy_rows
            WHERE NOT weproxy_row OPERATOR(pg_catalog.=) ANY ({skipped})
            ORDER BY weproxy_place {f"FETCH FIRST {needed} ROWS WITH TIES" if needed else ""})"""

    def literal(self, keys: Iterable[str]) -> str:
        """The text of an `array_type`."""
        if self._needs_quotes:
            keys = ('"' + key.replace("\\", "\\\\").replace('"', '\\"') + '"' for key in keys)
        return "{" + ",".join(keys) + "}"

    @cached_property
    def _needs_quotes(self) -> bool:
        return self.array_type.endswith(("text[]", "char[]"))
