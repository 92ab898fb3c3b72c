"""Read the user's columns, and find what relates their rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from psycopg import sql

from weproxy.errors import UserError, did_you_mean
from weproxy.postgres.upstream import Connection
from weproxy.schema.attaching import split_column
from weproxy.schema.installation import scalar

LONGEST_VALUE = 1000  # bytes; a longer one is prose, and too long for the lexicon's key

_BY_PAGES_FROM = 5_000_000  # rows
_COLUMNS = """
    SELECT c.oid, nspname, relname, attname, relkind IN ('r', 'p', 'm'), t.typcategory = 'A',
           coalesce(element.typcategory, t.typcategory) IN ('S', 'E'),
           has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, attnum, 'SELECT')
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
    JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_type element ON element.oid = t.typelem AND t.typcategory = 'A'
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_NAMES = """ARRAY(SELECT attname FROM unnest({}) WITH ORDINALITY AS listed (attnum, place)
                  JOIN pg_attribute USING (attnum) WHERE attrelid = {} ORDER BY place)"""
_FOREIGN_KEYS = f"""
    SELECT conrelid, {_NAMES.format("conkey", "conrelid")}, confrelid, {_NAMES.format("confkey", "confrelid")}
    FROM pg_constraint WHERE contype = 'f' AND conparentid = 0 AND %s IN (conrelid, confrelid) ORDER BY conname, oid
"""


@dataclass(frozen=True)
class TableColumn:
    oid: int  # of its table
    schema: str
    table: str
    name: str
    is_stored: bool  # else it is a view's, or foreign
    is_array: bool
    is_text: bool
    is_readable: bool

    def __str__(self) -> str:
        return f"{self.table}.{self.name}"

    @property
    def address(self) -> tuple[str, str, str]:
        return self.schema, self.table, self.name

    @property
    def relation(self) -> str:
        return sql.Identifier(self.schema, self.table).as_string()

    def of(self, alias: str) -> str:
        return sql.Identifier(alias, self.name).as_string()

    def texts(self, alias: str) -> str:
        """SQL for a select list that gives the column's values as text, an array's one by one."""
        return f"unnest({self.of(alias)})::text" if self.is_array else f"{self.of(alias)}::text"


@dataclass(frozen=True)
class RowRelation:
    """Puts a column's rows into groups. Its SQL calls the column's table `own`."""

    column: TableColumn
    name: str
    is_categorical: bool  # worth trying without being asked for
    joins: str
    group: str
    label: str
    reads: Sequence[TableColumn]


@dataclass(frozen=True)
class _ForeignKey:
    child: Sequence[TableColumn]
    parent: Sequence[TableColumn]

    def condition(self, child: str, parent: str) -> str:
        pairs = zip(self.child, self.parent, strict=True)
        return " AND ".join(f"{one.of(child)} = {other.of(parent)}" for one, other in pairs)


def find_column(connection: Connection, written: str) -> TableColumn:
    table, name = split_column(connection, written)
    if (oid := scalar(connection, "SELECT to_regclass(%s)::oid", table)) is None:
        query = "SELECT ARRAY(SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm', 'f'))"
        hint = did_you_mean(written.rpartition(".")[0], scalar(connection, query))
        raise UserError(f"there is no column {written}, as there is no table {table}{hint}")
    if column := (columns := columns_of(connection, oid)).get(name):
        return column
    quoted = scalar(connection, "SELECT ARRAY(SELECT quote_ident(unnest(%s::text[])))", [*columns])
    raise UserError(f"there is no column {written}{did_you_mean(name, quoted)}")


def columns_of_context(connection: Connection, context: str) -> list[TableColumn]:
    """The context's columns that still exist, under whatever name."""
    query = """SELECT relation, column_name FROM weproxy.ruled_columns
               WHERE context = %s ORDER BY schema_name, table_name, column_name"""
    listed = connection.execute(query, (context,)).fetchall()
    return [column for oid, name in listed if (column := columns_of(connection, oid).get(name))]


def estimated_rows(connection: Connection, column: TableColumn) -> int:
    plan = connection.execute(f"EXPLAIN (FORMAT JSON) SELECT {column.of('own')} FROM {column.relation} own".encode())
    return int(plan.fetchall()[0][0][0]["Plan"]["Plan Rows"])


def read_values(connection: Connection, column: TableColumn, most: int, sample: int | None = None) -> list[str]:
    """The column's distinct values in order, from about `sample` rows or else from all."""
    return [value for (value,) in _read(connection, column, "", [], most, sample)]


def read_groups(connection: Connection, relation: RowRelation, most: int, sample: int | None = None) -> list[Any]:
    """Distinct rows (value, group, the group's label). A sample has the same rows as in `read_values`."""
    return _read(connection, relation.column, relation.joins, [relation.group, relation.label], most, sample)


def find_relations(connection: Connection, column: TableColumn) -> list[RowRelation]:
    """Groupings by the other columns of the table, and of tables that refer to it, as far as the role can read them."""
    found = [*_groupings(connection, column, column.oid, "own", "", "", [column], [column])]
    for key in _foreign_keys(connection, column.oid):
        if key.parent[0].oid == column.oid != (child := key.child[0]).oid:
            join, reads = f"JOIN {child.relation} child ON {key.condition('child', 'own')}", [column, *key.parent]
            found += _groupings(
                connection, column, child.oid, "child", f"{child.table}.", join, [*reads, *key.child], key.child
            )
    return [relation for relation in found if all(read.is_readable for read in relation.reads)]


def _groupings(
    connection: Connection,
    column: TableColumn,
    table: int,
    alias: str,
    prefix: str,
    joins: str,
    reads: Sequence[TableColumn],
    taken: Sequence[TableColumn],
) -> Iterator[RowRelation]:
    keys = [key for key in _foreign_keys(connection, table) if key.child[0].oid == table and key.child != taken]
    for key in keys:
        texts = (c for c in columns_of(connection, key.parent[0].oid).values() if c.is_text and not c.is_array)
        label = min((c for c in texts if c.is_readable), key=lambda c: c in key.parent, default=None)
        label = label if all(c.is_readable for c in key.parent) else None
        yield RowRelation(
            column,
            prefix + "+".join(c.name for c in key.child),
            True,
            joins + (f" JOIN {label.relation} parent ON {key.condition(alias, 'parent')}" if label else ""),
            " || ',' || ".join(f"{c.of(alias)}::text" for c in key.child),
            label.texts("parent") if label else "''",
            [*reads, *key.child, *([label, *key.parent] if label else ())],
        )
    for other in columns_of(connection, table).values():
        if other not in taken and not any(other in key.child for key in keys):
            label_sql = other.texts(alias) if other.is_text else "''"
            yield RowRelation(
                column, prefix + other.name, other.is_text, joins, other.texts(alias), label_sql, [*reads, other]
            )


def _read(
    connection: Connection, column: TableColumn, joins: str, more: Sequence[str], most: int, sample: int | None
) -> list[Any]:
    source, limit = f"{column.relation} own", ""
    if sample and (rows := estimated_rows(connection, column)) > sample:
        method = "SYSTEM" if rows > _BY_PAGES_FROM else "BERNOULLI"
        source += f" TABLESAMPLE {method} ({100 * sample / rows}) REPEATABLE (0)" * column.is_stored
    if sample:
        limit = f"LIMIT {sample * (20 if column.is_stored else 1)}"
    outputs, tests = ["texts.value"], [f"octet_length(texts.value) BETWEEN 1 AND {LONGEST_VALUE}"]
    source += f" {joins}, LATERAL (SELECT {column.texts('own')}) texts (value)"
    if more:
        source += f", LATERAL (SELECT {', '.join(more)}) related (key, label)"
        outputs += "related.key", f"left(coalesce(related.label, ''), {LONGEST_VALUE})"
        tests.append("related.key <> ''")
    found = f"""SELECT {", ".join(f'{output} COLLATE "C"' for output in outputs)} FROM {source}"""
    query = f"SELECT DISTINCT * FROM ({found} WHERE {' AND '.join(tests)} {limit}) found LIMIT {most}"
    return sorted(connection.execute(query.encode()))


def columns_of(connection: Connection, table: int) -> dict[str, TableColumn]:
    return {row[3]: TableColumn(*row) for row in connection.execute(_COLUMNS, (table,))}


def _foreign_keys(connection: Connection, table: int) -> list[_ForeignKey]:
    """The foreign keys from the table and to it."""

    def columns(oid: int, names: Sequence[str]) -> list[TableColumn]:
        return [*map(columns_of(connection, oid).__getitem__, names)]

    rows = connection.execute(_FOREIGN_KEYS, (table,)).fetchall()
    return [_ForeignKey(columns(*row[:2]), columns(*row[2:])) for row in rows]
