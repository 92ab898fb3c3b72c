"""What a statement's names mean on one connection, at one moment."""

import hashlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any

import orjson
from sqlglot import exp

from weproxy.metric import DISTANCES
from weproxy.sql.keys import Key
from weproxy.sql.lexer import Token, called_names, quoted, tokenize
from weproxy.sql.routines import Routine
from weproxy.sql.shape import parse, shape_of

_GIVEN_PARTS = (  # of a Relation, which weproxy.describe has in the same form
    *("is_temporary", "is_materialized", "schema", "is_readable", "has_row_security", "has_invokers_rights"),
    *("unique_keys", "vector_indexes", "stored_types", "sharded"),
)


@dataclass(frozen=True)
class Names:
    """The tables and functions that a query mentions, but for weproxy.name(...). Some may be CTEs or keywords."""

    tables: frozenset[str]
    functions: frozenset[str]
    distances: frozenset[str] = frozenset()  # operators and functions that pgvector has too
    searchers: frozenset[str] = frozenset()  # views and functions that may have such a distance inside

    @classmethod
    def of(cls, tokens: Sequence[Token], tree: exp.Expr | None) -> "Names":
        tables = (table_key(table) for table in tree.find_all(exp.Table) if table.name) if tree else ()
        distances = DISTANCES.intersection(token.name or token.text for token in tokens)
        return cls(frozenset(filter(None, tables)), frozenset(called_names(_without_our_names(tokens))), distances)

    def __or__(self, other: "Names") -> "Names":
        return Names(
            self.tables | other.tables,
            self.functions | other.functions,
            self.distances | other.distances,
            self.searchers,
        )

    def with_searchers(self, known: frozenset[str]) -> "Names":
        named = {*self.functions, *(tokenize(key)[-1].name for key in self.tables)} if known else ()
        return replace(self, searchers=known.intersection(named))

    @cached_property
    def as_json(self) -> dict[str, list[str]]:
        """The argument of weproxy.describe."""
        return {part: sorted(getattr(self, part)) for part in ("tables", "functions", "distances", "searchers")}


@dataclass(frozen=True)
class MissingColumn:
    """A column that a rule lists, and that cannot be found."""

    context: str
    name: str


@dataclass(frozen=True)
class StoredColumn:
    source: int  # its id in weproxy.stored_columns
    context: str
    key: Key | None  # None if it has no log, or the role may not read that
    is_bytewise: bool  # only equal texts are equal, unlike in citext


@dataclass(frozen=True)
class Relation:
    columns: Mapping[str, str | None]  # in order, each with the context that a rule gives it
    is_view: bool = False
    view_query: exp.Expr | None = None  # None for a view that sqlglot cannot read
    view_names: Names = Names(frozenset(), frozenset())
    suspects: Mapping[str, MissingColumn] = field(default_factory=dict)  # columns that may be a lost one, renamed
    keys: Mapping[int, Key] = field(default_factory=dict)  # by the space of each attached column
    is_temporary: bool = False
    is_materialized: bool = False
    definition: str = ""  # of a view
    schema: str = ""
    is_readable: bool = False  # this and the next two are known only to a statement that names a searcher
    has_row_security: bool = False
    has_invokers_rights: bool = False
    unique_keys: Sequence[Sequence[str]] = ()
    vector_indexes: Mapping[str, tuple[str, int]] = field(default_factory=dict)  # each one's method, and any lists
    stored_types: Mapping[str, str] = field(default_factory=dict)  # of the stored columns that have one of Postgres's
    sharded: Sequence[str] = ()  # the attached columns, if it has foreign partitions
    stored: Mapping[str, StoredColumn] = field(default_factory=dict)


@dataclass(frozen=True)
class AttachedColumn:
    space: int  # 0 if its table has foreign partitions
    name: str
    table: str  # without its schema
    key: Key
    vector: str
    is_half: bool
    schema: str  # pgvector's, quoted
    vector_type: int  # an OID
    halfvec_type: int | None


@dataclass(frozen=True, eq=False)
class Catalog:
    relations: Mapping[str, Relation]
    volatile: frozenset[str]  # names of functions
    visible: frozenset[str]  # names of functions on the search path that are not weproxy's
    ruled: frozenset[str]  # names of columns that have a rule in some table
    set_returning: frozenset[str] = frozenset()  # names of functions
    vector_schema: str | None = None  # pgvector's, if the query's distances are that extension's
    digest: str = ""
    built_in: frozenset[str] = frozenset()  # names of functions that only Postgres and its extensions in C have
    immutable: frozenset[str] = frozenset()  # those of them that always give the same for the same arguments
    users_operators: frozenset[str] = frozenset()  # that may take the place of one of Postgres's
    routines: Sequence[Routine] = ()  # all that have a searcher's name
    with_model: frozenset[str] = frozenset()  # names of contexts
    with_certainty: frozenset[str] = frozenset()  # names of contexts that have a min_certainty

    def may_have_model(self, contexts: Collection[str] | None) -> bool:
        """None stands for contexts that are not known yet."""
        return bool(self.with_model if contexts is None else self.with_model.intersection(contexts))

    def relation(self, table: exp.Table) -> Relation | None:
        return self.relations.get(table_key(table))

    @cached_property
    def names_in_definitions(self) -> Names:
        names = Names(frozenset(), frozenset())
        for relation in self.relations.values():
            names |= relation.view_names
        for routine in (one for one in self.routines if not one.why_not_inlined):
            defaults = tokenize(" ".join(parameter.default or "" for parameter in routine.parameters))
            names |= Names.of(
                [*routine.query, *defaults], parsed.tree if (parsed := parse(shape_of(routine.query))) else None
            )
        return names

    def view_queries(self, tables: Iterable[str]) -> Iterator[exp.Expr]:
        """Of the views among some tables, and of those behind them."""
        waiting = [*dict.fromkeys(tables)]
        for key in waiting:
            if (relation := self.relations.get(key)) and relation.view_query and not relation.is_materialized:
                waiting += sorted(relation.view_names.tables.difference(waiting))
                yield relation.view_query

    def volatile_parts(self, names: Names) -> Iterator[str]:
        """The volatile functions among `names` or behind their views, and views that cannot be checked."""
        waiting, seen = [names], set[str]()
        while waiting:
            names = waiting.pop()
            yield from sorted(names.functions & (self.volatile | {"bernoulli", "system"}))
            for key in sorted(names.tables - seen):
                seen.add(key)
                if (relation := self.relations.get(key)) and relation.is_view:
                    waiting.append(relation.view_names)
                    if relation.view_query is None:
                        yield key


@lru_cache(maxsize=1024)
def read_catalog(reply: bytes) -> Catalog:
    """Read weproxy.describe's reply. Equal replies give the same object, so it can key a cache."""
    found = orjson.loads(reply)
    relations = {key: _relation(table) for key, table in found["tables"].items() if table}
    for key, strays in (found.get("strays") or {}).items():
        if strays and (relation := relations.get(key)):
            ruled = strays["ruled"] or {}
            suspects = {column: MissingColumn(*missing) for column, missing in (strays["suspects"] or {}).items()}
            relations[key] = replace(relation, columns={**relation.columns, **ruled}, suspects=suspects)
            found["ruled"] += [*ruled, *suspects]

    def names(kind: str) -> frozenset[str]:
        return frozenset(found.get(kind) or ())

    return Catalog(
        relations,
        volatile=names("volatile"),
        visible=names("visible"),
        ruled=names("ruled"),
        set_returning=names("set_returning"),
        vector_schema=found.get("vector_schema"),
        digest=short_digest(reply),
        built_in=names("known") - names("users"),
        immutable=names("known") - names("users") - names("mutable"),
        users_operators=names("users_operators"),
        routines=[*map(Routine.of_json, found.get("routines") or ())],
        with_model=names("with_model"),
        with_certainty=names("with_certainty"),
    )


def short_digest(content: bytes) -> str:
    """The same digest as the SQL function weproxy.short_digest gives."""
    return hashlib.sha256(content).hexdigest()[:24]


def table_key(table: exp.Table) -> str:
    """The table's name as to_regclass reads it, or "" for a function in FROM."""
    if not isinstance(table.this, exp.Identifier):
        return ""
    return ".".join(quoted(part) for part in (table.db, table.name) if part)


def _without_our_names(tokens: Sequence[Token]) -> Sequence[Token]:
    """The catalog goes by name, so a bound call would count as volatile if the user has a volatile namesake."""
    ours, open_calls = set[int](), list[str | None]()
    for at, token in enumerate(tokens[:-1]):
        if token.text == "(":
            is_ours = at >= 3 and tokens[at - 2].text == "." and tokens[at - 3].name == "weproxy"
            open_calls.append(tokens[at - 1].name if is_ours else None)
            if is_ours:
                ours.add(at - 1)
        elif token.text == ")" and open_calls and (name := open_calls.pop()) and tokens[at + 1].name == name:
            ours.add(at + 1)  # Postgres prints a view's call as weproxy.knn(...) knn(word, similarity)
    return [token for at, token in enumerate(tokens) if at not in ours]


def _relation(table: Mapping[str, Any]) -> Relation:
    given = {part: table[part] for part in _GIVEN_PARTS if table.get(part)}
    if (definition := table["view"]) is None:
        spaces = (table.get("spaces") or {}).items()
        keys = {int(space): Key(tuple(names), tuple(types)) for space, (names, types) in spaces if types}
        stored = {
            column: StoredColumn(source, context, Key(tuple(names), tuple(types)) if types else None, is_bytewise)
            for column, (source, context, names, types, is_bytewise) in (table.get("stored") or {}).items()
        }
        return Relation(table["columns"] or {}, keys=keys, stored=stored, **given)
    tokens = tokenize(definition := definition.removesuffix(";"))
    tree = parsed.tree if tokens and not table.get("is_outdated") and (parsed := parse(shape_of(tokens))) else None
    return Relation(table["columns"] or {}, True, tree, Names.of(tokens, tree), definition=definition, **given)
