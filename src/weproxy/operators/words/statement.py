"""Bind a statement, asking the client's connection what its names mean."""

import asyncio
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from weproxy.errors import StatementError
from weproxy.operators.backend import Backend
from weproxy.operators.describing import Description, describe, describe_names
from weproxy.operators.execution import ExecutionContext
from weproxy.operators.hint import SETTINGS
from weproxy.operators.probing import analysis_fault
from weproxy.operators.words.binding import Binding, bind, is_bound
from weproxy.sql.calls import Call
from weproxy.sql.catalog import Catalog, Names
from weproxy.sql.query import ParsedQuery
from weproxy.sql.splice import Spliced
from weproxy.sql.statement import Statement, Use

_MOST_TRIALS = 64
_DOES_NOT_FIT = frozenset({b"42883", b"42725", b"22P02"})  # no such function, several, a constant of another type


@dataclass(frozen=True)
class BoundStatement:
    statement: Statement
    query: ParsedQuery
    description: Description
    theirs: frozenset[Call]  # the calls that mean a function of the user's
    binding: Binding
    spliced: Spliced
    ticket: int | None  # None for a view, which takes no hints
    take_over: frozenset[str]
    shown: str  # for EXPLAIN VERBOSE: the query without its means of taking hints


async def bind_statement(
    statement: Statement,
    query: ParsedQuery,
    execution: ExecutionContext,
    types: Sequence[int | str],
    earlier: BoundStatement | None = None,
) -> BoundStatement:
    """`types` are those declared for the parameters. `earlier` is what a prepared statement was bound to before."""
    described, take_over = await describe(query, execution), execution.settings.take_over
    execution.limit(described.session.timeout)  # only now, as that query may have queued behind the client's
    if earlier and earlier.description.catalog is described.catalog and earlier.take_over == take_over:
        return replace(earlier, description=described)
    # A cursor reads its hint at its first FETCH, so different statements should have different tickets.
    names, catalog = [token.text for token in statement.tokens if token.name], described.catalog
    ticket = None if statement.use is Use.STORE else zlib.crc32(" ".join(names).encode()) % SETTINGS
    theirs = await _users_own_calls(statement, query, catalog, execution, types, take_over)
    binding, shown = await _bind(query, catalog, theirs, ticket), ""
    if statement.explain and statement.explain.verbose:
        shown = (await _bind(query, catalog, theirs, None)).edits.on_text(statement.bare_query()).text
    spliced = binding.edits.on_text(statement)
    return BoundStatement(statement, query, described, theirs, binding, spliced, ticket, take_over, shown)


async def any_volatile(functions: Collection[str], backend: Backend) -> bool:
    return bool(
        functions and (await describe_names(Names(frozenset(), frozenset(functions)), backend)).catalog.volatile
    )


async def _bind(query: ParsedQuery, catalog: Catalog, theirs: frozenset[Call], ticket: int | None) -> Binding:
    """In a thread, so that other clients do not wait, unless it is cached."""
    arguments = query, catalog, theirs, ticket
    return bind(*arguments) if is_bound(*arguments) else await asyncio.to_thread(bind, *arguments)


async def _users_own_calls(
    statement: Statement,
    query: ParsedQuery,
    catalog: Catalog,
    backend: Backend,
    types: Sequence[int | str],
    take_over: frozenset[str],
) -> frozenset[Call]:
    """The calls that fit a function of the user's. Only Postgres knows the arguments' types, so it gets to try:
    first with every contested call left as written, then with fewer and fewer.
    """
    contested = [
        call
        for call in query.calls
        if not call.is_qualified and call.name in catalog.visible and call.name not in take_over
    ]
    choices = (frozenset(some) for size in range(len(contested), 0, -1) for some in combinations(contested, size))
    for trial, theirs in enumerate(choices):
        if trial == _MOST_TRIALS:
            message = f"cannot tell which calls of {contested[0].name} mean the database's own function"
            raise StatementError("42725", message, "Put the schema before each of them.")
        try:
            text = (await _bind(query, catalog, theirs, None)).edits.on_text(statement.bare_query()).text
        except StatementError:
            continue
        if await analysis_fault(text, types, backend) not in _DOES_NOT_FIT:
            return theirs
    return frozenset()
