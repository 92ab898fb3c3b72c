"""Read rule files, and store their contexts in the database."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

from weproxy.errors import UserError
from weproxy.planner.tuning import PlanName
from weproxy.settings import read_toml, validated
from weproxy.store import schema, spaces
from weproxy.store.attaching import split_column
from weproxy.store.schema import Connection, scalar

Step = Literal["exact", "phrase", "case", "words"]


class Context(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    space: str | None = None  # None: that of its column, which is attached
    columns: list[str] = []
    match: list[Step] = Field(["exact", "phrase", "case", "words"], min_length=1)
    language: str = "english"
    recall: float = Field(1.0, gt=0, le=1)
    plan: PlanName | None = None
    probes: int | None = Field(None, ge=1, lt=2**63)
    verify: int | None = Field(None, ge=0, lt=2**63)
    min_similarity: float | None = Field(None, ge=-1, le=1)
    aliases: dict[str, str] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        is_approximate = self.plan != "exact" and (self.plan is not None or self.recall < 1)
        if not is_approximate and (self.probes is not None or self.verify is not None):
            raise ValueError("probes and verify need a recall below 1, or the plan of an index")
        if self.plan not in (None, "exact") and self.recall == 1 and "recall" in self.model_fields_set:
            raise ValueError(f"the plan {self.plan} cannot promise recall 1; leave out one of the two")
        return self


class RuleFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    context: dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")], Context] = {}


@dataclass(frozen=True)
class Rule:
    file: Path
    name: str
    context: Context

    def error(self, key: str, problem: object) -> UserError:
        return UserError(f"{self.file}: context.{self.name}.{key}: {problem}")


def read_rules(folder: Path) -> list[Rule]:
    files = sorted(path for path in folder.glob("*.[tT][oO][mM][lL]") if not path.name.startswith("."))
    if not files:  # more likely a wrong path than the wish to drop every context
        raise UserError(f"{folder} is not a folder with .toml files")
    rules: dict[str, Rule] = {}
    for file in files:
        for name, context in validated(RuleFile, read_toml(file), str(file)).context.items():
            if name in rules:
                raise UserError(f"{file}: context.{name} is also defined in {rules[name].file}")
            rules[name] = Rule(file, name, context)
    return list(rules.values())


def apply_rules(connection: Connection, rules: list[Rule], *, only_check: bool = False) -> None:
    """Make the database's contexts those of `rules`, all or nothing. If they lack `default`, it stays and is exact."""
    schema.require_installed(connection)
    with connection.transaction(force_rollback=only_check):
        connection.execute("LOCK weproxy.contexts IN EXCLUSIVE MODE")
        kept = ["default", *(rule.name for rule in rules)]
        gone = scalar(connection, "SELECT ARRAY(SELECT name FROM weproxy.contexts WHERE name <> ALL (%s))", kept)
        spaces.refuse_losing_lexicon(connection, gone, "remove a context")
        connection.execute("DELETE FROM weproxy.contexts WHERE name = ANY (%s)", (gone,))
        connection.execute("DELETE FROM weproxy.context_columns")
        connection.execute("UPDATE weproxy.contexts SET (recall, plan, probes, verify) = (1, NULL, NULL, NULL)")
        for rule in rules:
            space, attached_column = _space_of(connection, rule)
            _store_context(connection, rule, space)
            for column in rule.context.columns or filter(None, [attached_column]):
                _store_column(connection, rule, column)
            _store_aliases(connection, rule)


def _space_of(connection: Connection, rule: Rule) -> tuple[int, str | None]:
    """Its id, and its column if it is an attached one."""
    name = rule.context.space
    if name is None and rule.context.columns:
        query = (
            "SELECT name FROM weproxy.spaces WHERE is_attached AND relation = to_regclass(%s) AND vector_column = %s"
        )
        name = scalar(connection, query, *_split(connection, rule, rule.context.columns[0]))
    if name is None:
        raise rule.error("space", "it is required, unless the columns are attached")
    try:
        space, _ = spaces.find(connection, name)
    except UserError as error:
        raise rule.error("space", error) from error
    query = "SELECT relation || '.' || quote_ident(vector_column) FROM weproxy.spaces WHERE id = %s AND is_attached"
    column = scalar(connection, query, space)
    if column and (
        for_words := sorted(rule.context.model_fields_set & {"match", "language", "aliases", "min_similarity"})
    ):
        raise rule.error(for_words[0], f"it is for words, and {name} is an attached column")
    return space, column


def _split(connection: Connection, rule: Rule, column: str) -> tuple[str, str]:
    try:
        return split_column(connection, column)
    except UserError as error:
        raise rule.error("columns", error) from error


def _store_context(connection: Connection, rule: Rule, space: int) -> None:
    context = rule.context
    languages = scalar(
        connection,
        """SELECT array_agg(left(dictname, -5) ORDER BY dictname) || '{none}' FROM pg_ts_dict
           WHERE dictname ~ '_stem$' AND dictnamespace = 'pg_catalog'::regnamespace""",
    )
    if context.language not in languages:
        raise rule.error("language", f"Postgres knows only {', '.join(languages)}")
    old_space = scalar(connection, "SELECT space FROM weproxy.contexts WHERE name = %s", rule.name)
    if old_space != space:
        spaces.refuse_losing_lexicon(connection, [rule.name], "give a context another space")
    connection.execute(
        """INSERT INTO weproxy.contexts VALUES (%(name)s, %(space)s, %(match)s, %(language)s, %(recall)s,
                                                %(min_similarity)s, %(plan)s, %(probes)s, %(verify)s)
           ON CONFLICT (name) DO UPDATE SET (space, match, language, recall, min_similarity, plan, probes, verify)
             = (excluded.space, excluded.match, excluded.language, excluded.recall, excluded.min_similarity,
                excluded.plan, excluded.probes, excluded.verify)""",
        context.model_dump() | {"name": rule.name, "space": space},
    )


def _store_column(connection: Connection, rule: Rule, column: str) -> None:
    found = connection.execute(
        """SELECT nspname, relname, attname
           FROM pg_attribute JOIN pg_class c ON c.oid = attrelid JOIN pg_namespace n ON n.oid = relnamespace
           WHERE attrelid = to_regclass(%s) AND attname = %s AND NOT attisdropped""",
        _split(connection, rule, column),
    ).fetchone()
    if found is None:
        raise rule.error("columns", f"there is no column {column}")
    owner = scalar(
        connection,
        """INSERT INTO weproxy.context_columns AS c VALUES (%s, %s, %s, %s)
           ON CONFLICT (schema_name, table_name, column_name) DO UPDATE SET context = c.context RETURNING context""",
        *found,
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
        raise rule.error("aliases", f"{unknown!r} has no vector in space {rule.context.space}")
