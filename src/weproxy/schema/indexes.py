"""Build, list and drop a space's approximate indexes."""

import io
import re
import shlex
from dataclasses import dataclass

import numpy as np
from psycopg import sql
from psycopg.types.json import Jsonb
from threadpoolctl import threadpool_limits

from weproxy.errors import UserError
from weproxy.index import calibration
from weproxy.index.approximate import Parameters
from weproxy.index.arrays import Arrays, scratch, slices
from weproxy.index.building import Track
from weproxy.index.exact import ExactIndex
from weproxy.index.keyed import KeyedIndex, Part
from weproxy.index.kinds import KINDS
from weproxy.index.threads import CORES, SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.kernels.scores import normalize
from weproxy.planner.curves import Curves
from weproxy.planner.facts import MOST_DRIFT, build_command
from weproxy.postgres.upstream import Connection
from weproxy.postgres.vectors import decode_rows
from weproxy.schema import installation, spaces
from weproxy.schema.installation import scalar

_NAME = re.compile(r"[A-Za-z0-9_][\w-]{0,79}", re.ASCII)
_FEWEST_WORDS = 64
_BATCH_BYTES = 4 << 20
# By its context, unless a space has that name, or by one of its columns.
_STORE = """
    SELECT space FROM weproxy.stores s WHERE context = %s AND context NOT IN (SELECT name FROM weproxy.spaces)
      OR EXISTS (SELECT FROM weproxy.stored_columns c, weproxy.column_name(relation, column_name) name
                 WHERE c.space = s.space AND %s IN (name, 'public.' || name))
"""
_WIDTH = "SELECT coalesce(weproxy.width(relation, vector_column), dimensions) FROM weproxy.spaces WHERE id = %s"


@dataclass(frozen=True)
class BuiltIndex:
    name: str
    words: int
    parameters: Parameters
    curves: Curves
    is_exact: bool


@dataclass(frozen=True)
class IndexStatus:
    space: str
    name: str
    kind: str
    options: Parameters
    parameters: Parameters
    built_at: str
    drift: float

    @property
    def needs_rebuild(self) -> bool:
        return self.drift > MOST_DRIFT

    @property
    def rebuild_command(self) -> str:
        options = [word for name, value in self.options.items() for word in (f"--{name}", str(value))]
        options += ["--name", self.name] * (self.name != _default_name(self.kind, self.options))
        return " ".join([build_command(self.space, self.kind), *map(shlex.quote, options)])


@dataclass(frozen=True)
class _SpaceRows:
    units: Floats
    words: int  # counting rows that have no vector
    witnesses: list[str]  # digests of a sample of the rows, by which drift is measured


def build(
    connection: Connection, space: str, kind: str, options: Parameters, name: str | None, track: Track
) -> BuiltIndex:
    """Train and calibrate an index, and store it in place of any of that name. It locks out no reader or writer."""
    index_type = KINDS[kind]
    for option, value in options.items():
        if option not in index_type.LIMITS:
            takes = ", ".join(f"--{other}" for other in index_type.LIMITS) or "no parameters"
            raise UserError(f"--{option} does not go with --kind {kind}, which takes {takes}")
        if value > index_type.LIMITS[option]:
            raise UserError(f"--{option} can be {index_type.LIMITS[option]:,} at most")
    if not _NAME.fullmatch(name := _default_name(kind, options) if name is None else name):
        raise UserError(f"{name!r} cannot name an index: use up to 80 letters, digits, underscores and hyphens")
    space_id = _own_space(connection, space)
    rows = _read_rows(connection, space_id, track)
    count, width = rows.units.shape
    whole = KeyedIndex([Part(ExactIndex.of_units(rows.units, np.broadcast_to(np.float32(1), count), None, scratch))])
    try:
        if count < _FEWEST_WORDS:
            raise ValueError(f"it has fewer than {_FEWEST_WORDS} vectors, and its exact search takes no time")
        parameters = calibration.parameters_for(index_type, whole, options)
    except ValueError as error:
        raise UserError(f'cannot index space "{space}": {error}') from error
    model, split = calibration.train(index_type, whole, parameters, track)
    index = index_type.encode(model, rows.units, track)
    with threadpool_limits(1):  # our own threads divide the work
        curves = calibration.calibrate([index], whole, split, SearchThreads(lambda: CORES), track)
    with connection.transaction():
        # The lock waits for a load, which may be changing the width.
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('weproxy.load'), hashtext(%s))", (space,))
        if scalar(connection, _WIDTH, space_id) != width:
            raise UserError(f'space "{space}" was dropped or got another width meanwhile')
        query = "UPDATE weproxy.spaces SET dimensions = %(width)s WHERE id = %(id)s AND dimensions <> %(width)s"
        has_widened = bool(connection.execute(query, {"width": width, "id": space_id}).rowcount)
        query = "DELETE FROM weproxy.indexes WHERE space = %s AND (name = %s OR %s)"
        connection.execute(query, (space_id, name, has_widened))
        documents = map(Jsonb, (options, parameters, curves.as_json(), rows.witnesses))
        connection.execute(
            """INSERT INTO weproxy.indexes (space, name, kind, model, words, options, parameters, curves, witnesses)
               VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s)""",
            (space_id, name, kind, _written_model(model), rows.words, *documents),
        )
    return BuiltIndex(name, count, parameters, curves, index.is_exact)


def drop(connection: Connection, space: str, name: str) -> None:
    space_id = _own_space(connection, space)
    query = "DELETE FROM weproxy.indexes WHERE space = %s AND name = %s"
    if not connection.execute(query, (space_id, name)).rowcount:
        query = "SELECT string_agg(name, ', ' ORDER BY name) FROM weproxy.indexes WHERE space = %s"
        raise UserError(
            f'space "{space}" has no index "{name}" (it has: {scalar(connection, query, space_id) or "none"})'
        )


def statuses(connection: Connection) -> list[IndexStatus]:
    rows = connection.execute("""
        SELECT s.name, i.name, kind, options, parameters, to_char(built_at, 'YYYY-MM-DD HH24:MI'),
               weproxy.drift(ROW(i.*)::weproxy.indexes)
        FROM weproxy.readable_indexes i JOIN weproxy.spaces s ON s.id = i.space ORDER BY 1, 2
    """)
    return [IndexStatus(*row) for row in rows]


def built_kinds(connection: Connection) -> list[str]:
    return [kind for (kind,) in connection.execute("SELECT DISTINCT kind FROM weproxy.readable_indexes ORDER BY 1")]


def read_model(stored: bytes) -> Arrays:
    return dict(np.load(io.BytesIO(stored), allow_pickle=False))


def _written_model(model: Arrays) -> bytes:
    np.savez(file := io.BytesIO(), allow_pickle=False, **model)
    return file.getvalue()


def _default_name(kind: str, options: Parameters) -> str:
    return "-".join([kind, *(f"{name}{options[name]}" for name in KINDS[kind].LIMITS if name in options)])


def _own_space(connection: Connection, space: str) -> int:
    installation.require_owner(connection, "change indexes")
    return scalar(connection, _STORE, space, space) or spaces.find(connection, space)[0]


def _read_rows(connection: Connection, space: int, track: Track) -> _SpaceRows:
    with connection.transaction():
        connection.execute("""
            SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SET LOCAL row_security = off;
            SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0;
            SET LOCAL synchronize_seqscans = off
        """)
        query = """SELECT relation::text, sent, vector_type = 'halfvec'
                   FROM weproxy.spaces s, weproxy.layout(s) WHERE id = %s"""
        table, sent, is_half = connection.execute(query, (space,)).fetchall()[0]
        if sent is None:
            raise UserError("the space's table has lost or changed its column of vectors")
        names = {"table": sql.SQL(table), "sent": sql.SQL(sent)}
        width = scalar(connection, _WIDTH, space)
        total = scalar(connection, sql.SQL("SELECT count(*) FROM {table}").format(**names))
        witnesses = scalar(
            connection, "SELECT weproxy.witnesses(s, %s) FROM weproxy.spaces s WHERE id = %s", total, space
        )
        units, count, size = scratch((total, width), np.float32), 0, _BATCH_BYTES // (4 * width + 100)
        with connection.cursor("vectors", binary=True) as cursor:
            cursor.execute(sql.SQL("SELECT ''::text, {sent}, 0 FROM {table}").format(**names))
            for _ in track(slices(total, size), "Reading the vectors"):
                batch = normalize(decode_rows(cursor.fetchmany(size), width, is_half).vectors)[0]
                units[count : count + len(batch)], count = batch, count + len(batch)
    return _SpaceRows(units[:count], total, witnesses)
