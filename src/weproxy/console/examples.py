"""The examples that work in a database: those of examples.toml, and some for its own columns."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def offered(tables: Rows, contexts: Rows, axes: Sequence[str]) -> list[dict[str, Any]]:
    there = {table["sql"] for table in tables} | {f"axis {name}" for name in axes}
    for context in contexts:
        there |= {f"context {context['name']}", f"{'model' if context['model'] else 'words'} {context['name']}"}
    written = tomllib.loads((files(__package__) / "examples.toml").read_text(encoding="utf-8"))["example"]
    return [*(example for example in written if there >= {*example["needs"]}), *_for_own_columns(tables, there)]


def _for_own_columns(tables: Rows, there: set[str]) -> Iterator[dict[str, str]]:
    for table in tables:
        for column in table["columns"]:
            if column["key"]:
                yield _vector_search(table["sql"], column["sql"], column["key"])
            elif f"model {column['context']}" in there and not column["type"].endswith("[]"):
                yield _text_search(table["sql"], column["sql"])


def _vector_search(table: str, vector: str, key: str) -> dict[str, str]:
    sql = f"SELECT q.{key} AS query, n.*\nFROM (SELECT {key}, {vector} FROM {table} ORDER BY {key} LIMIT 20) q,\n"
    sql += f"  LATERAL (SELECT {key} FROM {table} ORDER BY {vector} <=> q.{vector} LIMIT 5) n;"
    return {"group": "pgvector", "title": f"Neighbours of 20 rows of {table}", "sql": sql}


def _text_search(table: str, column: str) -> dict[str, str]:
    sql = f"SELECT {column}\nFROM {table}\nORDER BY cosine_similarity('a long journey', {column}) DESC\nLIMIT 5;"
    return {"group": "Columns with a model", "title": f"Search {table}.{column} for any text", "sql": sql}
