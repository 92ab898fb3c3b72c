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
from weproxy.operators.words.binder import NARROWED
from weproxy.sql.calls import Call
from weproxy.sql.catalog import Catalog
from weproxy.sql.constants import read_constant
from weproxy.sql.functions import ARRAY_PARAMETERS, TUNING_PARAMETERS, Operation
from weproxy.sql.lexer import tokenize
from weproxy.sql.limits import aggregates, may_stop_early, rows_needed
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
class Constants:
    """Those of a call's arguments that need no probe."""

    placeholders: Mapping[str, Placeholder]  # by parameter
    fixed: Mapping[str, str]  # small numbers that binding has written
    contexts: tuple[str, ...] | None  # that binding has written
    others: frozenset[str]  # the parameters whose arguments are neither


@dataclass(frozen=True)
class Probes:
    """Queries that give one JSON value: at most $0 rows [contexts, k, tuning, is_vector, texts, members, digest].

    A set that is the same for all rows is not in them. `shared_set` then gives its [members, digest].
    """

    narrow: Template
    wide: Template | None
    shared_set: Template | None
    constants: Constants
    is_filter: bool  # Postgres evaluates a filter as early as it can
    runs_once: bool  # for certain
    needs: frozenset[int]  # the ids of the call nodes that these queries contain
    is_exhaustive: bool  # `narrow` finds every value that matters. Only a model's calls need to know.
    is_narrowed: bool = False  # it gets only the rows that a call of nearest_rows keeps
    has_filter: bool = False  # of nearest_rows: not all of those may pass
    is_kept: bool = False  # its result is a vector, or is written, so a NULL for a new text would last


def may_use_model(call: Call, catalog: Catalog) -> bool:
    contexts = call.default_contexts or ("context" not in call.arguments and _bound_contexts(call)) or None
    return call.function.name != "certainty" and catalog.may_have_model(contexts)


def write_probes(call: Call, scopes: Scopes, printer: Printer) -> Probes:
    if call.function.operation is Operation.JOIN:
        return _join_probes(call, scopes, printer)
    arguments, sql, with_model = call.arguments, printer.sql, may_use_model(call, scopes.catalog)
    set_parameter = call.function.set_parameter
    members = _members(call) if set_parameter else None
    shares_set = members is not None and not _is_row_dependent(members, scopes)
    values = {
        "contexts": _context_names(call, printer),
        "k": _count(arguments, printer),
        "tuning": "weproxy.tuning({})".format(
            ", ".join(f"({sql(arguments.get(name, exp.Null()))})::{kind}" for name, kind in TUNING_PARAMETERS.items())
        ),
        "members": "NULL::text[]" if members is None or shares_set else _distinct(sql(members)),
    }
    texts = [parameter for parameter in call.function.texts if parameter != set_parameter]
    values |= {
        name: _distinct(sql(arguments[name])) if name in ARRAY_PARAMETERS else sql(arguments[name]) for name in texts
    }
    used = [
        arguments[name]
        for name in (*texts, "k", "skipped", "context", "contexts", *TUNING_PARAMETERS)
        if name in arguments
    ]
    used += [members] if members is not None and not shares_set else []

    projection = ", ".join(f"{value} AS {name}" for name, value in values.items())
    is_pair = call.function.operation is Operation.SIMILARITY
    surroundings = ProbeBuilder(call.node, scopes, printer, is_wide=False, is_cheap=is_pair and not with_model)
    narrow = surroundings.select(projection, used)
    queries = [narrow]
    wide = shared_set = None
    is_search = call.function.operation not in (None, Operation.SIMILARITY)
    is_worth_widening = is_search or (is_pair and not with_model and not may_stop_early(call.node, scopes))
    if narrow.reads_rows and not narrow.aggregates and is_worth_widening:
        candidate = ProbeBuilder(call.node, scopes, printer, is_wide=True).select(projection, used)
        if candidate.sql != narrow.sql:
            queries.append(wide := candidate)
    if members is not None and shares_set:
        queries.append(shared_set := surroundings.select(f"{_distinct(sql(members))} AS members", [members]))

    def rows(query: Query) -> Template:
        return printer.template(_as_rows(query, texts, members is not None and not shares_set, with_model))

    options = arguments.get("options", exp.Null())
    is_filter = any(level.clause is Clause.FILTER for level in scopes.levels(call.node))
    is_kept = with_model and not is_filter and bool(call.function.name == "embed" or call.node.root().find(exp.DML))
    return Probes(
        rows(narrow),
        rows(wide) if wide else None,
        printer.template(_SHARED_SET.format(shared_set.sql)) if shared_set else None,
        _constants(call, members, printer),
        is_filter,
        _runs_once(call, scopes),
        _calls_in(queries, scopes),
        with_model and surroundings.is_exhaustive(narrow),
        any(node.name == NARROWED for node in options.find_all(exp.Anonymous) if _owner(node, scopes) is call),
        bool(arguments.get("is_filtered", exp.false()).this),
        is_kept,
    )


def _join_probes(call: Call, scopes: Scopes, printer: Printer) -> Probes:
    """Its `narrow` gives the rows of `SetPair`, with digests if $0 is true."""
    given = {name: printer.sql(argument) for name, argument in call.arguments.items()}
    qs, members, *_ = *(given[name] for name in call.function.texts), "NULL"
    one_to_one = given.get("one_to_one", "false" if "one_to_one" in call.function.optional else "NULL")
    projection = f"""{_context_names(call, printer)} AS contexts, ({one_to_one})::boolean AS one_to_one,
        ({given.get("min_similarity", "NULL")})::float8 AS floor,
        ({qs})::text[] AS qs, ({members})::text[] AS members"""
    used = [argument for name, argument in call.arguments.items() if name != "options"]
    query = (builder := ProbeBuilder(call.node, scopes, printer, is_wide=False)).select(projection, used)
    rows = f"""SELECT json_agg(json_build_array(
        weproxy.join_key('{call.function.name}', contexts, one_to_one, floor),
        CASE WHEN $0 THEN weproxy.digests(qs, members) ELSE '' END,
        contexts, one_to_one, floor::text, ARRAY(SELECT unnest(qs)), ARRAY(SELECT unnest(members))))
      FROM (SELECT {"DISTINCT" * query.reads_rows} * FROM ({query.sql} OFFSET 0) probe) probe"""
    constants = Constants({}, {}, None, frozenset(call.arguments))
    parts = printer.template(rows), None, None, constants, False, _runs_once(call, scopes), _calls_in([query], scopes)
    return Probes(*parts, builder.is_exhaustive(query))


def _count(arguments: Mapping[str, exp.Expr], printer: Printer) -> str:
    if "skipped" in arguments:
        return rows_needed(printer.sql(arguments["k"]), printer.sql(arguments["skipped"]))
    return f"({printer.sql(arguments['k'])})::bigint" if "k" in arguments else "1"


def _context_names(call: Call, printer: Printer) -> str:
    given = (printer.sql(call.arguments.get(name, exp.Null())) for name in ("context", "contexts"))
    return "weproxy.context_names({}, ({})::text, ({})::text[])".format(call.function.context_count, *given)


def _runs_once(call: Call, scopes: Scopes) -> bool:
    return len(levels := scopes.levels(call.node)) == 1 and not levels[0].sources


def _calls_in(queries: Sequence[Query], scopes: Scopes) -> frozenset[int]:
    contained = parts((node for query in queries for node in query.used), exp.Anonymous, scopes)
    return frozenset(id(node) for node in contained if id(node) in scopes.calls)


def _owner(node: exp.Expr | None, scopes: Scopes) -> Call | None:
    """The innermost call around a node."""
    while node is not None and id(node) not in scopes.calls:
        node = node.parent
    return scopes.calls.get(id(node))


_SHARED_SET = "SELECT json_build_array(weproxy.digest(members), array_to_json(members, true)) FROM ({} OFFSET 0) probe"


def _as_rows(query: Query, texts: Sequence[str], has_own_sets: bool, reads_all: bool) -> str:
    """A model's call fails for a value that is missed, so its probe `reads_all` rows."""
    is_batch = texts[0] in ARRAY_PARAMETERS
    is_vector = "weproxy.is_vector(q)" if texts == ["q"] else "false"
    as_texts = ("weproxy.query_text(q)" if name == "q" else f"{name}::text" for name in texts)
    array = texts[0] if is_batch else "ARRAY[{}]".format(", ".join(f'{text} COLLATE "C"' for text in as_texts))
    columns = f"contexts, k, tuning, {is_vector} AS is_vector, {array} AS texts, members"
    rows = f"SELECT {columns} FROM ({query.sql}) probe"
    if query.reads_rows:
        limit = "" if reads_all else f"LIMIT {_ROWS_READ_PER_ROW_FOUND} * $0"
        rows = f"SELECT DISTINCT * FROM ({rows} {limit}) probe"
    if has_own_sets:
        running = f"SELECT *, sum(cardinality(members)) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM ({rows}) probe"
        rows = f"SELECT * FROM ({running}) probe WHERE total <= {_MOST_MEMBERS}"
    digest = "weproxy.digest(members)" if has_own_sets else "NULL"
    row = f"json_build_array(contexts, k, tuning, is_vector, texts, members, {digest})"
    return f"SELECT json_agg({row}) FROM ({rows} LIMIT $0) probe"


def _constants(call: Call, members: exp.Expr | None, printer: Printer) -> Constants:
    placeholders, fixed, contexts = dict[str, Placeholder](), dict[str, str](), _bound_contexts(call)
    names = call.arguments.keys() & {*call.function.texts, "k", "skipped", "context", *TUNING_PARAMETERS}
    for name in names:
        argument = members if members is not None and name == call.function.set_parameter else call.arguments[name]
        if isinstance(argument, exp.Dot) and argument.expression.name == "if_text":
            argument = argument.expression.expressions[0]
        words = tuple(token.text for token in tokenize(printer.sql(argument)))
        constant = read_constant(words, range(len(words)))
        if constant and not constant.is_negated and _PLAIN_TYPES.issuperset(constant.casts):
            placeholders |= {name: constant.placeholder} if constant.placeholder else {}
            fixed |= {} if constant.placeholder or name not in ("k", "skipped") else {name: constant.spelling}
    unread = {"contexts"} if "contexts" in call.arguments and not contexts else set()
    return Constants(placeholders, fixed, contexts, frozenset(names - placeholders.keys() - fixed.keys() | unread))


def _bound_contexts(call: Call) -> tuple[str, ...] | None:
    """A constant of the client's would be a placeholder here."""
    if not isinstance(array := call.arguments.get("contexts"), exp.Array):
        return None
    are_names = all(name.is_string and name.name[:1] != "#" for name in array.expressions)
    return tuple(name.name for name in array.expressions) if are_names else None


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
