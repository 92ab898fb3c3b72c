"""Write the queries that fetch, ahead of a bound statement, the arguments that its calls will get.

A probe only ever leads to hints, so it may be printed from sqlglot's tree and may find too much or too little.
A call with an argument that it missed is computed by Postgres.

A `narrow` probe keeps the statement's joins, filters and LIMIT. But Postgres may evaluate a call before a join
removes the row, and one such miss costs as much as hundreds of hints. So a `wide` probe takes only the tables that
the arguments come from, and is used as well where it does not find too many more.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sqlglot import exp

from weproxy.errors import unsupported
from weproxy.sql.calls import Call
from weproxy.sql.constants import read_constant
from weproxy.sql.functions import ARRAY_PARAMETERS, TUNING_PARAMETERS, Operation
from weproxy.sql.lexer import tokenize
from weproxy.sql.limits import aggregates, may_stop_early
from weproxy.sql.printing import Printer
from weproxy.sql.probe_builder import ProbeBuilder, Query, parts, sources_of
from weproxy.sql.scopes import Clause, Scopes
from weproxy.sql.shape import Placeholder, Template

_PLAIN_TYPES = frozenset(  # a cast to one leaves a constant as the proxy reads it
    {"text", "varchar", "smallint", "int", "integer", "bigint", "int2", "int4", "int8", "float8", "double precision"}
)
_ROWS_READ_PER_ROW_FOUND = 10
_MOST_MEMBERS = 5_000_000  # in all the sets of a call whose set differs from row to row


@dataclass(frozen=True)
class Probes:
    """Queries that give one JSON value: at most $0 rows [contexts, k, tuning, is_vector, texts, members, digest].

    A set that is the same for all rows is not in them. `shared_set` then gives its [members, digest].
    """

    narrow: Template
    wide: Template | None
    shared_set: Template | None
    constants: Mapping[str, Placeholder] | None  # by parameter, if every argument is a constant or parameter
    is_filter: bool  # Postgres evaluates a filter as early as it can
    runs_once: bool  # for certain
    needs: frozenset[int]  # the ids of the call nodes that these queries contain


def write_probes(call: Call, scopes: Scopes, printer: Printer) -> Probes:
    arguments, sql = call.arguments, printer.sql
    set_parameter = call.function.set_parameter
    members = _members(call) if set_parameter else None
    shares_set = members is not None and not _is_row_dependent(members, scopes)
    values = {
        "contexts": "weproxy.context_names({}, ({})::text, ({})::text[])".format(
            len(call.function.texts), *(sql(arguments.get(name, exp.Null())) for name in ("context", "contexts"))
        ),
        "k": f"({sql(arguments['k'])})::bigint" if "k" in arguments else "1",
        "tuning": "weproxy.tuning({})".format(
            ", ".join(f"({sql(arguments.get(name, exp.Null()))})::{kind}" for name, kind in TUNING_PARAMETERS.items())
        ),
        "members": "NULL::text[]" if members is None or shares_set else _distinct(sql(members)),
    }
    texts = [parameter for parameter in call.function.texts if parameter != set_parameter]
    values |= {
        name: _distinct(sql(arguments[name])) if name in ARRAY_PARAMETERS else sql(arguments[name]) for name in texts
    }
    used = [arguments[name] for name in (*texts, "k", "context", "contexts", *TUNING_PARAMETERS) if name in arguments]
    used += [members] if members is not None and not shares_set else []

    projection = ", ".join(f"{value} AS {name}" for name, value in values.items())
    is_pair = call.function.operation is Operation.SIMILARITY
    surroundings = ProbeBuilder(call.node, scopes, printer, is_wide=False, is_cheap=is_pair)
    narrow = surroundings.select(projection, used)
    queries = [narrow]
    wide = shared_set = None
    is_limited_pair = is_pair and may_stop_early(call.node, scopes)
    if narrow.reads_rows and not narrow.aggregates and not is_limited_pair:
        candidate = ProbeBuilder(call.node, scopes, printer, is_wide=True).select(projection, used)
        if candidate.sql != narrow.sql:
            queries.append(wide := candidate)
    if members is not None and shares_set:
        queries.append(shared_set := surroundings.select(f"{_distinct(sql(members))} AS members", [members]))

    def rows(query: Query) -> Template:
        return printer.template(_as_rows(query, texts, has_own_sets=members is not None and not shares_set))

    contained = parts((node for query in queries for node in query.used), exp.Anonymous, scopes)
    levels = scopes.levels(call.node)
    return Probes(
        rows(narrow),
        rows(wide) if wide else None,
        printer.template(_SHARED_SET.format(shared_set.sql)) if shared_set else None,
        _constants(call, members, printer),
        any(level.clause is Clause.FILTER for level in levels),
        len(levels) == 1 and not levels[0].sources,
        frozenset(id(node) for node in contained if id(node) in scopes.calls),
    )


_SHARED_SET = "SELECT json_build_array(weproxy.digest(members), array_to_json(members, true)) FROM ({} OFFSET 0) probe"


def _as_rows(query: Query, texts: Sequence[str], has_own_sets: bool) -> str:
    is_batch = texts[0] in ARRAY_PARAMETERS
    is_vector = "weproxy.is_vector(q)" if texts == ["q"] else "false"
    array = texts[0] if is_batch else "ARRAY[{}]".format(", ".join(f'{name}::text COLLATE "C"' for name in texts))
    columns = f"contexts, k, tuning, {is_vector} AS is_vector, {array} AS texts, members"
    rows = f"SELECT {columns} FROM ({query.sql}) probe"
    if query.reads_rows:
        rows = f"SELECT DISTINCT * FROM ({rows} LIMIT {_ROWS_READ_PER_ROW_FOUND} * $0) probe"
    if has_own_sets:
        running = f"SELECT *, sum(cardinality(members)) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM ({rows}) probe"
        rows = f"SELECT * FROM ({running}) probe WHERE total <= {_MOST_MEMBERS}"
    digest = "weproxy.digest(members)" if has_own_sets else "NULL"
    row = f"json_build_array(contexts, k, tuning, is_vector, texts, members, {digest})"
    return f"SELECT json_agg({row}) FROM ({rows} LIMIT $0) probe"


def _constants(call: Call, members: exp.Expr | None, printer: Printer) -> dict[str, Placeholder] | None:
    if "contexts" in call.arguments:
        return None
    placeholders = {}
    for name in call.arguments.keys() & {*call.function.parameters, "context", *TUNING_PARAMETERS}:
        argument = members if members is not None and name == call.function.set_parameter else call.arguments[name]
        words = tuple(token.text for token in tokenize(printer.sql(argument)))
        constant = read_constant(words, range(len(words)))
        if (
            not constant
            or not constant.placeholder
            or constant.is_negated
            or not _PLAIN_TYPES.issuperset(constant.casts)
        ):
            return None
        placeholders[name] = constant.placeholder
    return placeholders


def _members(call: Call) -> exp.Expr:
    """The set of a bound call: weproxy.within's first argument."""
    within = next((node for node in call.arguments["options"].find_all(exp.Anonymous) if node.name == "within"), None)
    if within is None:
        raise unsupported("it has options of its own")
    return within.expressions[0]  # type: ignore[no-any-return]


def _distinct(array: str) -> str:
    return f"weproxy.distinct_values(({array})::text[])"


def _is_row_dependent(node: exp.Expr, scopes: Scopes) -> bool:
    outside = {source for level in scopes.levels(node) for source in level.sources}
    return aggregates(node, scopes) or bool(sources_of([node], scopes) & outside)
