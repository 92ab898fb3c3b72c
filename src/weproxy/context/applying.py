"""Store the contexts of rule files in the database."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from psycopg.types.json import Jsonb

from weproxy.context import adaptations, derived, lexicons
from weproxy.context.columns import find_column
from weproxy.context.rules import FOR_WORDS, Rule
from weproxy.context.words import check_language
from weproxy.errors import UserError
from weproxy.store import schema, spaces
from weproxy.store.schema import Connection, scalar

_SETTINGS = "space, match, language, sense, recall, plan, probes, verify, min_similarity, min_certainty"
_STORE = f"""
    INSERT INTO weproxy.contexts (name, {_SETTINGS})
    SELECT name, {_SETTINGS} FROM jsonb_populate_record(NULL::weproxy.contexts, %s)
    ON CONFLICT (name) DO UPDATE SET ({_SETTINGS}) = (SELECT {_SETTINGS} FROM (SELECT excluded.*) given)
"""


def apply_rules(connection: Connection, rules: Sequence[Rule], *, only_check: bool = False) -> None:
    """Make the database's contexts those of `rules`, all or nothing. If they lack `default`, it stays and is exact."""
    schema.require_installed(connection)
    with connection.transaction(force_rollback=only_check):
        connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        connection.execute("SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0")
        _remove_all_but(connection, ["default", *(rule.name for rule in rules)])
        connection.execute("DELETE FROM weproxy.context_columns")
        connection.execute("UPDATE weproxy.contexts SET (recall, plan, probes, verify) = (1, NULL, NULL, NULL)")
        for rule in rules:
            space, attached_column = _space_of(connection, rule)
            _store_context(connection, rule, space)
            for column in rule.context.columns or filter(None, [attached_column]):
                _store_column(connection, rule, column)
            _store_aliases(connection, rule)
            if attached_column is None:
                _renew_if_changed(connection, rule, space)
        derived.drop_unused_unions(connection)
        derived.copy_rights(connection)


@contextmanager
def _blaming(rule: Rule, key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise rule.error(key, error) from error


def _remove_all_but(connection: Connection, kept: list[str]) -> None:
    gone = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.contexts WHERE name <> ALL (%s))", kept)
    spaces.refuse_losing_lexicon(connection, gone, "remove a context")
    connection.execute("DELETE FROM weproxy.contexts WHERE name = ANY (%s)", (gone,))
    query = "DELETE FROM weproxy.adaptations WHERE subject = ANY (%s) AND kind = ANY (%s)"
    connection.execute(query, (gone, [*lexicons.KINDS]))


def _space_of(connection: Connection, rule: Rule) -> tuple[int, str | None]:
    """Its id, and its column if it is an attached one."""
    names = rule.context.space
    if not names and rule.context.columns:
        with _blaming(rule, "columns"):
            first = find_column(connection, rule.context.columns[0])
        query = """SELECT array_agg(name) FROM weproxy.spaces
                   WHERE is_attached AND (relation, vector_column) = (%s::oid, %s)"""
        names = scalar(connection, query, first.oid, first.name)
    if not names:
        raise rule.error("space", "it is required, unless the columns are attached")
    with _blaming(rule, "space"):
        if len(names) > 1:
            return derived.union_of(connection, derived.in_one_frame(connection, names)), None
        space, _ = spaces.find(connection, names[0])
    query = "SELECT relation || '.' || quote_ident(vector_column) FROM weproxy.spaces WHERE id = %s AND is_attached"
    column = scalar(connection, query, space)
    if column and (for_words := sorted(rule.context.model_fields_set & FOR_WORDS)):
        raise rule.error(for_words[0], f"it is for words, and {names[0]} is an attached column")
    return space, column


def _store_context(connection: Connection, rule: Rule, space: int) -> None:
    context = rule.context
    with _blaming(rule, "language"):
        check_language(connection, context.language)
    keeps_frame = """SELECT count(DISTINCT frame) = 1 FROM weproxy.readings
                     WHERE space = reading AND space IN (%s, (SELECT space FROM weproxy.contexts WHERE name = %s))"""
    if not scalar(connection, keeps_frame, space, rule.name):
        spaces.refuse_losing_lexicon(connection, [rule.name], "give a context another space")
    connection.execute(_STORE.encode(), [Jsonb(context.model_dump() | {"name": rule.name, "space": space})])


def _store_column(connection: Connection, rule: Rule, column: str) -> None:
    with _blaming(rule, "columns"):
        found = find_column(connection, column)
    owner = scalar(
        connection,
        """INSERT INTO weproxy.context_columns AS c VALUES (%s, %s, %s, %s)
           ON CONFLICT (schema_name, table_name, column_name) DO UPDATE SET context = c.context RETURNING context""",
        *found.address,
        rule.name,
    )
    if owner != rule.name:
        raise rule.error("columns", f"{column} is also listed in context {owner}")


def _store_aliases(connection: Connection, rule: Rule) -> None:
    aliases = rule.context.aliases
    connection.execute(
        "DELETE FROM weproxy.lexicon WHERE context = %s AND (alias_of IS NOT NULL OR value = ANY (%s))",
        (rule.name, list(aliases)),
    )
    connection.execute(
        "INSERT INTO weproxy.lexicon (context, value, alias_of) SELECT %s, unnest(%s::text[]), unnest(%s::text[])",
        (rule.name, list(aliases), list(aliases.values())),
    )
    if aliases:
        connection.execute("CALL weproxy.refresh_aliases(%s)", (rule.name,))
    query = "SELECT alias_of FROM weproxy.lexicon WHERE context = %s AND alias_of IS NOT NULL AND embedding IS NULL"
    if (unknown := scalar(connection, query, rule.name)) is not None:
        raise rule.error("aliases", f"{unknown!r} has no vector in space {', '.join(rule.context.space)}")


def _renew_if_changed(connection: Connection, rule: Rule, space: int) -> None:
    """Proxies apply their rules at each start, and adaptations take time."""
    decisive = rule.context.model_dump_json(include={"columns", "match", "language", "sense", "aliases"})
    digest = hashlib.sha256(f"{space} {decisive}".encode()).hexdigest()
    query = (
        "UPDATE weproxy.contexts SET digest = %(digest)s WHERE name = %(name)s AND digest IS DISTINCT FROM %(digest)s"
    )
    if connection.execute(query, {"digest": digest, "name": rule.name}).rowcount:
        try:
            adaptations.renew_context(connection, rule.name)
        except UserError as error:
            raise UserError(f"{rule.file}: context.{rule.name}: its adaptations no longer fit: {error}") from error
