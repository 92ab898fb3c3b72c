"""Store the contexts of rule files in the database."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from psycopg.types.json import Jsonb

from weproxy.context import adaptations, derived, lexicons, stores
from weproxy.context.columns import TableColumn, find_column
from weproxy.context.losses import losses, snapshot_rules
from weproxy.context.rules import FOR_WORDS, Rule
from weproxy.context.words import check_language
from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import installation, spaces
from weproxy.schema.attaching import split_column
from weproxy.schema.installation import scalar

_SETTINGS = (
    "space, model, describe, match, language, sense, recall, plan, probes, verify, min_similarity, min_certainty"
)
_STORE = f"""
    INSERT INTO weproxy.contexts (name, {_SETTINGS})
    SELECT name, {_SETTINGS} FROM jsonb_populate_record(NULL::weproxy.contexts, %s)
    ON CONFLICT (name) DO UPDATE SET ({_SETTINGS}) = (SELECT {_SETTINGS} FROM (SELECT excluded.*) given)
"""
_STORED_COLUMNS = """
    SELECT format('Context %%s will store the vectors of %%s. To compute them, start the proxy or run: weproxy embed',
                  context, string_agg(weproxy.column_name(relation, column_name), ', ' ORDER BY id))
    FROM weproxy.stores JOIN weproxy.stored_columns USING (space) WHERE context = ANY (%s)
    GROUP BY context ORDER BY context
"""
_NEW_NAME = """
    SELECT weproxy.column_name(relation, new_column) FROM weproxy.renamed_columns
    WHERE column_name = %s AND %s::text[] IN (ARRAY[table_name::text], ARRAY[schema_name, table_name]::text[])
"""


@dataclass(frozen=True)
class ApplyResult:
    applied: Sequence[str]
    left_alone: Sequence[str]  # the contexts that pruning would remove
    losses: Sequence[str]
    notes: Sequence[str]  # on the columns whose values are stored


def apply_rules(
    connection: Connection, rules: Sequence[Rule], *, prune: bool = False, only_check: bool = False
) -> ApplyResult:
    """Add or change the contexts of `rules`, all or nothing. Pruning removes the others but `default`."""
    if installation.installed_version(connection) or not any(rule.context.model for rule in rules):
        installation.require_installed(connection)
    names = [rule.name for rule in rules]
    with connection.transaction(force_rollback=only_check):
        if not installation.installed_version(connection):
            installation.install(connection)
        connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        connection.execute("SET LOCAL statement_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = 0")
        connection.execute("SET LOCAL jit = off")
        before = snapshot_rules(connection)
        columns = {rule.name: [_find_listed(connection, rule, c) for c in rule.context.columns] for rule in rules}
        connection.execute("CALL weproxy.adopt_new_names(%s)", (names,))
        deprived = _prune(connection, names) if prune else set()
        connection.execute("DELETE FROM weproxy.context_columns WHERE context = ANY (%s)", (names,))
        for rule in rules:
            deprived |= _store_rule(connection, rule, columns)
        for context in sorted(deprived):
            _renew_deprived(connection, context)
        if prune:
            derived.drop_unused_unions(connection)
        derived.copy_rights(connection)
        connection.execute("CALL weproxy.pin_columns()")
        stores.sync(connection)
        connection.execute(
            "DELETE FROM weproxy.models m WHERE NOT EXISTS (SELECT FROM weproxy.contexts WHERE model = m.name)"
        )
        connection.execute("SELECT weproxy.admit_dumpers() FROM weproxy.stores LIMIT 1")
        after = snapshot_rules(connection)
        left_alone = sorted(after.contexts.keys() - {"default", *names})
        notes = [note for (note,) in connection.execute(_STORED_COLUMNS, (names,))]
        return ApplyResult(names, left_alone, [*losses(connection, before, after)], notes)


@contextmanager
def _blaming(rule: Rule, key: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise rule.error(key, error) from error


def _find_listed(connection: Connection, rule: Rule, written: str) -> TableColumn:
    with _blaming(rule, "columns"):
        table, name = split_column(connection, written)
        try:
            return find_column(connection, written)
        except UserError as error:
            if new_name := scalar(connection, _NEW_NAME, name, scalar(connection, "SELECT parse_ident(%s)", table)):
                raise UserError(f"{written} has been renamed; write {new_name} instead") from error
            raise


def _prune(connection: Connection, names: list[str]) -> set[str]:
    """Unless a rule defines `default`, it becomes exact and loses its columns. Returns its name if it had any."""
    _remove_all_but(connection, ["default", *names])
    if "default" in names:
        return set()
    connection.execute(
        "UPDATE weproxy.contexts SET (recall, plan, probes, verify) = (1, NULL, NULL, NULL) WHERE name = 'default'"
    )
    query = "DELETE FROM weproxy.context_columns WHERE context = 'default' RETURNING context"
    return {context for (context,) in connection.execute(query)}


def _remove_all_but(connection: Connection, kept: list[str]) -> None:
    gone = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.contexts WHERE name <> ALL (%s))", kept)
    spaces.refuse_losing_lexicon(connection, gone, "remove a context")
    connection.execute("DELETE FROM weproxy.contexts WHERE name = ANY (%s)", (gone,))
    query = "DELETE FROM weproxy.adaptations WHERE subject = ANY (%s) AND kind = ANY (%s)"
    connection.execute(query, (gone, [*lexicons.KINDS]))


def _store_rule(connection: Connection, rule: Rule, columns: Mapping[str, Sequence[TableColumn]]) -> set[str]:
    """`columns` are those of each rule that is being applied. Returns the other contexts that it takes columns from."""
    space, attached_column = _space_of(connection, rule, listed := columns[rule.name])
    _store_context(connection, rule, space)
    if attached_column and not listed:
        listed = [_find_listed(connection, rule, attached_column)]
    deprived = set[str]()
    for column in listed:
        if (owner := _take_column(connection, rule, column)) and owner != rule.name:
            if owner in columns:
                raise rule.error("columns", f"{column} is also listed in context {owner}")
            deprived.add(owner)
    _store_aliases(connection, rule)
    if rule.context.model:
        stores.sync(connection, rule.name)
    elif attached_column is None and _renew_if_changed(connection, rule, space):
        stores.sync(connection, rule.name, stores.large_columns(connection, listed))
    return deprived


def _space_of(connection: Connection, rule: Rule, columns: Sequence[TableColumn]) -> tuple[int, str | None]:
    """The id of the rule's space, and that space's column if it is an attached one."""
    names = rule.context.space
    if rule.context.model:
        return _store_for_model(connection, rule, columns), None
    if not names and columns:
        query = """SELECT array_agg(name) FROM weproxy.spaces
                   WHERE is_attached AND contents = 'vectors' AND (relation, vector_column) = (%s::oid, %s)"""
        names = scalar(connection, query, columns[0].oid, columns[0].name)
    if not names:
        raise rule.error("space", "give a space or a model, unless the columns are attached vector columns")
    with _blaming(rule, "space"):
        if len(names) > 1:
            return derived.union_of(connection, derived.in_one_frame(connection, names)), None
        space, _ = spaces.find(connection, names[0])
        if scalar(connection, "SELECT contents <> 'vectors' FROM weproxy.spaces WHERE id = %s", space):
            raise UserError(f"{names[0]} holds a text column's vectors, and is not a space of word vectors")
    query = "SELECT relation || '.' || quote_ident(vector_column) FROM weproxy.spaces WHERE id = %s AND is_attached"
    column = scalar(connection, query, space)
    if column and (for_words := sorted(rule.context.model_fields_set & FOR_WORDS)):
        raise rule.error(for_words[0], f"it applies only to text, and {names[0]} is an attached column")
    if not column and rule.context.plan == "postgres":
        raise rule.error("plan", f"postgres applies only to attached vector columns, and {names[0]} has word vectors")
    return space, column


def _store_for_model(connection: Connection, rule: Rule, columns: Sequence[TableColumn]) -> int:
    if rule.context.plan == "postgres":
        raise rule.error("plan", "postgres applies only to attached vector columns")
    with _blaming(rule, "columns"):
        for column in columns:
            stores.check_storable(connection, column, rule.context.describe)
    query = "SELECT string_agg(kind, ' and ') FROM weproxy.adaptations WHERE subject = %s AND kind = ANY (%s)"
    if kinds := scalar(connection, query, rule.name, [*lexicons.KINDS]):
        raise rule.error("model", f"the context has adapted word vectors; first run weproxy adapt undo for {kinds}")
    return stores.store_of(connection, rule.name)


def _store_context(connection: Connection, rule: Rule, space: int) -> None:
    context = rule.context
    before = connection.execute("SELECT model, describe FROM weproxy.contexts WHERE name = %s", (rule.name,)).fetchone()
    with _blaming(rule, "language"):
        check_language(connection, context.language)
    keeps_frame = """SELECT count(DISTINCT frame) = 1 FROM weproxy.readings
                     WHERE space = reading AND space IN (%s, (SELECT space FROM weproxy.contexts WHERE name = %s))"""
    if not scalar(connection, keeps_frame, space, rule.name):
        spaces.refuse_losing_lexicon(connection, [rule.name], "give a context another space")
    connection.execute(_STORE.encode(), [Jsonb(context.model_dump() | {"name": rule.name, "space": space})])
    if before != (context.model, context.describe):
        connection.execute("UPDATE weproxy.contexts SET digest = NULL WHERE name = %s", (rule.name,))
        stores.start_over(connection, rule.name, not before or before[0] != context.model)


def _take_column(connection: Connection, rule: Rule, column: TableColumn) -> str | None:
    """Give a column to the rule's context. Returns the context that had it before."""
    query = """DELETE FROM weproxy.context_columns
               WHERE (schema_name, table_name, column_name) = (%s, %s, %s) RETURNING context"""
    owner: str | None = scalar(connection, query, *column.address)
    connection.execute("INSERT INTO weproxy.context_columns VALUES (%s, %s, %s, %s)", (*column.address, rule.name))
    return owner


def _store_aliases(connection: Connection, rule: Rule) -> None:
    aliases = rule.context.aliases
    query = "SELECT value, alias_of FROM weproxy.lexicon WHERE context = %s AND alias_of IS NOT NULL"
    if dict(connection.execute(query, (rule.name,)).fetchall()) != aliases:
        _replace_aliases(connection, rule)
    if aliases:
        connection.execute("CALL weproxy.refresh_aliases(%s)", (rule.name,))
    query = "SELECT alias_of FROM weproxy.lexicon WHERE context = %s AND alias_of IS NOT NULL AND embedding IS NULL"
    if (unknown := scalar(connection, query, rule.name)) is not None:
        raise rule.error("aliases", f"{unknown!r} has no vector in space {', '.join(rule.context.space)}")


def _replace_aliases(connection: Connection, rule: Rule) -> None:
    aliases = rule.context.aliases
    connection.execute("DELETE FROM weproxy.lexicon WHERE context = %s AND alias_of IS NOT NULL", (rule.name,))
    query = "SELECT value FROM weproxy.lexicon WHERE context = %s AND value = ANY (%s)"
    if (taken := scalar(connection, query, rule.name, list(aliases))) is not None:
        raise rule.error("aliases", f"{taken!r} has a row of yours in weproxy.lexicon; delete that, or the alias")
    connection.execute(
        "INSERT INTO weproxy.lexicon (context, value, alias_of) SELECT %s, unnest(%s::text[]), unnest(%s::text[])",
        (rule.name, list(aliases), list(aliases.values())),
    )


def _renew_if_changed(connection: Connection, rule: Rule, space: int) -> bool:
    """Proxies apply their rules at each start, and adaptations take time. Returns whether the rule has changed."""
    decisive = rule.context.model_dump_json(include={"columns", "match", "language", "sense", "aliases"})
    digest = hashlib.sha256(f"{space} {decisive}".encode()).hexdigest()
    query = (
        "UPDATE weproxy.contexts SET digest = %(digest)s WHERE name = %(name)s AND digest IS DISTINCT FROM %(digest)s"
    )
    if has_changed := bool(connection.execute(query, {"digest": digest, "name": rule.name}).rowcount):
        try:
            adaptations.renew_context(connection, rule.name)
        except UserError as error:
            raise UserError(f"{rule.file}: context.{rule.name}: its adaptations no longer fit: {error}") from error
    return has_changed


def _renew_deprived(connection: Connection, context: str) -> None:
    """Renew a context that lost a column. Without its digest, it is renewed again if its rule takes the column back."""
    query = """UPDATE weproxy.contexts c SET digest = NULL FROM weproxy.spaces s
               WHERE c.name = %s AND s.id = space AND NOT is_attached AND model IS NULL"""
    if connection.execute(query, (context,)).rowcount:
        adaptations.renew_what_is_left(connection, context)
