"""Put the definitions of the views and functions that hold a search in the place of their names.

A call becomes a sub-select of its arguments, with the body joined to it by LATERAL. The body's names then mean what
they do in an SQL function: a column if there is one, and else a parameter. A materialized CTE around that is computed
as a function's result is: whole rows, once for each set of arguments, and without the statement's filters.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise

from sqlglot import exp

from weproxy.errors import NotAccelerated, unsupported
from weproxy.metric import DISTANCES, has_distance
from weproxy.sql.calls import find_calls
from weproxy.sql.capacity import WorkBudget
from weproxy.sql.catalog import Catalog, Names, Relation
from weproxy.sql.clauses import read_select, top_level
from weproxy.sql.lexer import Kind, Token, bracketed, called_names, names_a_moment, quoted, tokenize
from weproxy.sql.query import LONGEST_CACHED, ParsedQuery, parse_query
from weproxy.sql.routines import Routine
from weproxy.sql.scopes import Scopes, from_items
from weproxy.sql.shape import Shape, shape_of
from weproxy.sql.splice import Edits, Spliced
from weproxy.sql.statement import Statement, Use, read_statements

_DEEPEST = 5
_BEFORE_AN_ITEM = frozenset({"from", ",", "join", "lateral"})
_AFTER_AN_ITEM = frozenset({",", "join", "inner", "cross", "left", "right", "full", "natural", "on", "using"})
_CASTS = frozenset({"cast", "vector", "halfvec"})
_NARROWING = frozenset({"where", "limit", "fetch", "join"})


@dataclass(frozen=True)
class Expansion:
    statement: Statement
    query: ParsedQuery
    spliced: Spliced  # from the client's text
    is_exact: bool  # a function has its own settings for indexes, which only exact rows are sure to satisfy

    @classmethod
    def of(cls, spliced: Spliced, earlier: "Expansion | None", is_exact: bool = False) -> "Expansion":
        (statement,) = read_statements(spliced.text)
        if len(statement.query) > LONGEST_CACHED:
            raise unsupported(f"it has more than {LONGEST_CACHED:,} tokens with its definitions")
        spliced, is_exact = (
            replace(spliced, earlier=earlier.spliced if earlier else None),
            is_exact or bool(earlier and earlier.is_exact),
        )
        return cls(statement, parse_query(shape_of(statement.query)), spliced, is_exact)

    def has_calls(self, catalog: Catalog) -> bool:
        """Of word operations that a definition has stored, and that have no hint yet."""
        calls = self.query.calls
        is_stored = all(call.is_qualified for call in calls) and "left_hint" not in self.query.shape
        return is_stored and any(call.function.operation or catalog.with_model for call in calls)

    def as_placed_in(self, client: Statement) -> Statement:
        """The client's statement with this query, whose tokens have their places in the client's text, or none."""
        places = ((token, self.spliced.copied_from(token.start)) for token in self.statement.query)
        tokens = [
            t._replace(start=-1, end=-1) if at is None else t._replace(start=at, end=at + t.end - t.start)
            for t, at in places
        ]
        return replace(client, query=tokens)


@dataclass
class _Step:
    edits: Edits = field(default_factory=Edits)
    count: int = 0
    is_exact: bool = False
    reasons: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Item:
    """A name in a FROM clause."""

    name: range  # with its schema
    arguments: Sequence[range] | None  # None for a table or a view
    stop: int
    alias: str | None
    renaming: range  # the list of columns after that, with its brackets


def expand(
    statement: Statement, query: ParsedQuery, catalog: Catalog, names: frozenset[str], expansion: Expansion | None
) -> tuple[Expansion | None, list[str]]:
    """`names` are those of the views and functions that hold a search. Also returns why any of them was left.

    The statement may be the result of an earlier `expansion`.
    """
    for _ in range(_DEEPEST):
        if not (step := _step(query, catalog, names)).count:
            return expansion, step.reasons
        expansion = Expansion.of(step.edits.on_text(statement), expansion, step.is_exact)
        statement, query = expansion.statement, expansion.query
    raise unsupported("its views and functions are nested too deeply")


def expand_execute(execute: Statement, script: str, types: Sequence[str]) -> Expansion:
    """`script` has the PREPARE. An argument is put in for each of its uses, so it must be a constant."""
    prepares = [one for one in read_statements(script) if (one.use, one.name) == (Use.PREPARE, execute.name)]
    arguments = [tokenize(argument) for argument in execute.arguments]
    if len(prepares) != 1 or not prepares[0].query or len(arguments) != len(types) or "\\" in script + execute.text:
        raise unsupported("its PREPARE cannot be read")
    if any(called_names(tokens) - _CASTS or "select" in (t.text for t in tokens) for tokens in arguments):
        raise unsupported("an argument of its EXECUTE is no constant")
    if names_a_moment((query := prepares[0].bare_query()).query):
        raise unsupported("it has a constant that stands for the moment of its PREPARE")
    tree = parse_query(shape_of(query.query)).parsed.tree
    if any(
        entry.find(exp.Parameter) and isinstance(entry.unnest(), exp.Parameter | exp.Cast | exp.Case)
        for select in tree.find_all(exp.Select)
        for entry in select.expressions
    ):
        raise unsupported("a column of it is a parameter with no name, and its value would give it one")
    filling, edits, start = Edits(), Edits(), [token.text for token in execute.tokens].index("execute")
    for at, token in enumerate(query.query):
        if token.kind is Kind.PARAMETER:
            number = int(token.text[1:]) - 1
            filling.replace(at, f" CAST({execute.arguments[number]} AS {types[number]}) ")
    _replace(edits, range(start, len(execute.tokens)), filling.on_text(query).text)
    return Expansion.of(edits.on_text(replace(execute, query=execute.tokens)), None)


@lru_cache(maxsize=256)
def _step(query: ParsedQuery, catalog: Catalog, names: frozenset[str]) -> _Step:
    step, words, tree, seen = _Step(), query.shape, query.parsed.tree, set[str]()
    ctes = {cte.alias for cte in tree.find_all(exp.CTE)}
    for item in _from_items(words):
        path = [tokenize(words[at])[0].name or "" for at in item.name[::2]]
        if path[-1] not in names or (item.arguments is None and len(path) == 1 and path[0] in ctes):
            continue
        seen.add(path[-1])
        try:
            if item.arguments is not None:
                routine = _routine_for(words, item, path, catalog)
                _check_place(query, item, routine, catalog, ctes)
                _inline_call(step.edits, words, item, routine, catalog)
                step.is_exact |= routine.tunes_indexes
            elif (view := catalog.relations.get(".".join(map(quoted, path)))) and view.is_view:
                _check_view(words, view, catalog, ctes)
                _check_no_whole_row(tree, tokenize(item.alias)[0].name if item.alias else path[-1], view.columns)
                _replace(step.edits, item.name, f"({view.definition})" + f" {quoted(path[-1])}" * (not item.alias))
            else:
                continue
            step.count += 1
        except NotAccelerated as decline:
            step.reasons.append(f"the search is inside {path[-1]}, which {decline.reason}")
    unseen = sorted({routine.name for routine in catalog.routines} & query.names.functions - seen)
    step.reasons += [f"the search is inside {name}, which is not called in a FROM clause" for name in unseen]
    return step


def _from_items(words: Shape) -> Iterator[_Item]:
    selects = (read_select(words, at) for at, word in enumerate(words) if word == "select")
    for span in (select.clauses["from"] for select in selects if "from" in select.clauses):
        for start in (at for at in top_level(words, span) if words[at - 1] in _BEFORE_AN_ITEM):
            name = range(start, start + (3 if words[start + 1 : start + 2] == (".",) else 1))
            arguments, stop = None, name.stop
            if words[stop : stop + 1] == ("(",) and stop in span:
                arguments, closing = bracketed(words, stop)
                stop = closing + 1
            at = stop + (words[stop : stop + 1] == ("as",))
            alias = words[at] if at in span and words[at] not in _AFTER_AN_ITEM else None
            has_list = alias and at + 1 in span and words[at + 1] == "("
            yield _Item(name, arguments, stop, alias, range(at + 1, bracketed(words, at + 1)[1] + 1 if has_list else 0))


def _check_view(words: Shape, view: Relation, catalog: Catalog, ctes: set[str]) -> None:
    if view.is_materialized or not view.view_query:
        raise unsupported("is materialized, or cannot be read")
    tables = [table for key in view.view_names.tables if (table := catalog.relations.get(key))]
    if not all(relation.is_readable for relation in (view, *tables)):
        raise unsupported("the role may not read with all of its tables")
    if not view.has_invokers_rights and any(table.has_row_security for table in tables):
        raise unsupported("reads a table under the policies of its owner")
    _check_names(view.view_names, ctes)
    inner = (select for select in view.view_query.find_all(exp.Select) if select is not view.view_query)
    is_per_row = any(has_distance(token.text for token in tokenize(select.sql("postgres"))) for select in inner)
    calls = (call.node for call in find_calls(view.view_query))
    is_per_row |= any(call.find(exp.Column) for call in calls)
    if is_per_row and not view.view_query.args.get("limit") and _NARROWING.intersection(words):
        raise unsupported("searches for each of its rows, of which the statement may need only some")


def _check_names(names: Names, ctes: set[str]) -> None:
    if names.tables.intersection(map(quoted, ctes)):
        raise unsupported("reads a table that has the name of one of the statement's CTEs")


def _routine_for(words: Shape, item: _Item, path: list[str], catalog: Catalog) -> Routine:
    named = (one for one in catalog.routines if [one.schema, one.name][-len(path) :] == path)
    fitting = [one for one in named if (one.is_visible or len(path) > 1) and _places(words, item, one) is not None]
    if len(fitting) != 1:
        raise unsupported("has several forms that may fit, or none")
    if reason := fitting[0].why_not_inlined:
        raise unsupported(reason)
    return fitting[0]


def _places(words: Shape, item: _Item, routine: Routine) -> list[int] | None:
    """The parameter that each argument is for. None if they do not fit."""
    names, places = [parameter.name for parameter in routine.parameters], []
    for place, span in enumerate(item.arguments or ()):
        name = tokenize(words[span.start])[0].name if _is_named(words, span) else None
        places.append(place if name is None else names.index(name) if name in names else len(names))
    required = {place for place, parameter in enumerate(routine.parameters) if parameter.default is None}
    return places if required <= set(places) <= set(range(len(names))) else None


def _is_named(words: Shape, argument: range) -> bool:
    return len(argument) > 2 and words[argument.start + 1] in (":=", "=>")


def _check_place(query: ParsedQuery, item: _Item, routine: Routine, catalog: Catalog, ctes: set[str]) -> None:
    tree, alias = query.parsed.tree, tokenize(item.alias)[0].name if item.alias else routine.name
    if item.alias == "with":
        raise unsupported("is called WITH ORDINALITY")
    if tree.find(exp.Insert, exp.Update, exp.Delete, exp.Merge, exp.Lock):
        raise unsupported("is called in a statement that writes or locks rows")
    if writers := catalog.volatile - {other.name for other in catalog.routines if not other.why_not_inlined}:
        raise unsupported(f"would see whatever {min(writers)} writes in the same statement")
    _check_no_whole_row(tree, alias, [column.name or alias for column in routine.results])
    _check_names(parse_query(shape_of(routine.query)).names, ctes)


def _check_no_whole_row(tree: exp.Expr, alias: str | None, columns: Collection[str | None]) -> None:
    for column in tree.find_all(exp.Column):
        is_row = column.name == alias and not column.table and alias not in columns
        if is_row or (column.is_star and column.table == alias and not isinstance(column.parent, exp.Select)):
            raise unsupported("gives a whole row of its own type here")


def _inline_call(edits: Edits, words: Shape, item: _Item, routine: Routine, catalog: Catalog) -> None:
    names = [quoted(one.name or f"weproxy_{number}") for number, one in enumerate(routine.parameters, 1)]
    given, body = _body(routine, names)
    _check_body(
        routine, f"SELECT FROM (SELECT {', '.join(f'NULL AS {name}' for name in names)}) {given}", body, catalog
    )
    alias = item.alias or quoted(routine.name)
    renamed = [words[at] for at in item.renaming[1::2]]  # or the alias would look like a call of the function
    labels = renamed + [quoted(one.name) if one.name else alias for one in routine.results[len(renamed) :]]
    results = ", ".join(f"{_result(routine, n)} AS {label}" for n, label in enumerate(labels[: len(routine.results)]))
    _replace(edits, item.renaming, "")
    lateral = "LATERAL " * (words[item.name.start - 1] != "lateral")
    _replace(
        edits,
        range(item.name.start, item.name.stop + 1),
        f"{lateral}(WITH weproxy_result AS MATERIALIZED (SELECT {results} FROM (SELECT ",
    )
    places = _places(words, item, routine) or []
    for place, span in zip(places, item.arguments or (), strict=True):
        _replace(edits, span[: 2 * _is_named(words, span)], "")
        edits.wrap(span, "CAST(", f" AS {routine.parameters[place].type}) AS {names[place]}")
    omitted = ((one, names[place]) for place, one in enumerate(routine.parameters) if place not in places)
    defaults = [""] * bool(places) + [f"CAST({one.default} AS {one.type}) AS {name}" for one, name in omitted]
    # Postgres would copy an argument to each of its uses.
    is_costly = any(words[at] == "(" and words[at - 1] not in _CASTS for span in item.arguments or () for at in span)
    columns = ", ".join(f"column_{number}" for number in range(len(routine.results)))
    strictness = f" WHERE pg_catalog.num_nulls({', '.join(f'{given}.{name}' for name in names)}) = 0"
    ending = f"{', '.join(defaults)}{' OFFSET 0' * is_costly}) {given}, LATERAL ({body}) weproxy_body ({columns})"
    ending += (
        strictness * bool(routine.is_strict and names)
        + ") SELECT * FROM weproxy_result)"
        + f" {alias}" * (not item.alias)
    )
    edits.replace(item.stop - 1, f"{ending} ")


def _body(routine: Routine, names: Sequence[str]) -> tuple[str, str]:
    """The name for the sub-select of the arguments, and the body's text with that in place of $1."""
    tokens, words = routine.query, [token.name or token.text for token in routine.query]
    numbered = [token for token in tokens if token.kind is Kind.PARAMETER]
    is_qualifier = (routine.name, ".") in pairwise(words)
    if (numbered and is_qualifier) or any(not 0 < int(token.text[1:]) <= len(names) for token in numbered):
        raise unsupported("has parameters that cannot be told from columns")
    given = quoted(routine.name) if is_qualifier else "weproxy_arguments"
    text, end = "", tokens[0].start
    for token in numbered:
        text, end = f"{text}{routine.body[end : token.start]} {given}.{names[int(token.text[1:]) - 1]} ", token.end
    return given, text + routine.body[end : tokens[-1].end]


def _check_body(routine: Routine, arguments: str, body: str, catalog: Catalog) -> None:
    """It must mean here what it means in the function, and fail where that does."""
    query = parse_query(shape_of(tokenize(f"{arguments}, LATERAL ({body}) weproxy_body")))
    if routine.schemas is not None:
        _check_search_path(routine.query, routine.schemas, query.names, catalog)
    scopes = Scopes(catalog, (), WorkBudget(len(query.shape)))
    given, result = map(scopes.source, from_items(query.parsed.tree))
    if len(result.outputs) > len(routine.results):
        raise unsupported("returns more columns than it declares")
    if routine.language == "sql":
        return
    inputs, outputs = ({one.name for one in some} for some in (routine.parameters, routine.results))
    for column in query.parsed.tree.find_all(exp.Column):
        select = column.parent_select
        is_alias = isinstance(column.parent, exp.Ordered) and select and column.name in select.named_selects
        if not column.table and column.name in inputs | outputs and not is_alias:
            is_column = (reference := scopes.resolve(column)) is not None and reference.source is not given
            if not routine.prefers_columns if is_column else column.name not in inputs:
                raise unsupported(f"uses {column.name} as a variable, where it may be a column")


def _check_search_path(tokens: Sequence[Token], schemas: Sequence[str], names: Names, catalog: Catalog) -> None:
    """The function's path is the start of the session's. So no name may be found only further on."""
    bare = {token.name or token.text for before, token in pairwise(tokens) if before.text != "."}
    tables = (catalog.relations.get(key) for key in names.tables if '"."' not in key)
    finds_tables = all(table.schema in schemas for table in tables if table)
    finds_distances = DISTANCES.isdisjoint(bare) or tokenize(catalog.vector_schema or "_")[0].name in schemas
    if not (finds_tables and finds_distances) or bare & (catalog.users_operators | catalog.visible - catalog.built_in):
        raise unsupported("has another search_path than the session")


def _result(routine: Routine, number: int) -> str:
    """COALESCE hides which table a column comes from, as a function does."""
    (_, kind, collation, length), value = routine.results[number], f"weproxy_body.column_{number}"
    if routine.language == "plpgsql":
        value = f"weproxy.of_type({value}, NULL::{kind})"
    elif length:  # a cast would cut a longer text short, where the function fails
        name = "varchar" if "varying" in kind else "bpchar"
        value = f'pg_catalog."{name}"(CAST({value} AS pg_catalog."{name}"), {length}, false)'
    collating = f" COLLATE {collation}" if collation else ""
    return f"coalesce(CAST({value} AS {kind})){collating}"


def _replace(edits: Edits, span: range, text: str) -> None:
    for at in span:
        edits.replace(at, f" {text} " if at == span.start and text else "")
