"""Install, migrate and remove the schema `weproxy`.

Tables and types change only through the numbered files in sql/migrations. The functions in sql/functions hold no
data, so they are simply replaced whenever their text differs from what is installed.
"""

import re
from functools import partial
from typing import Any

import psycopg
from psycopg import sql

from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection
from weproxy.schema import publications, release
from weproxy.schema.locks import with_lock_retries
from weproxy.schema.release import InstalledSchema

FIRST_STEPS = "start with: weproxy load FILE --space NAME, weproxy attach TABLE.COLUMN, or weproxy rules apply DIR"

_OLDEST_POSTGRES = 15
_OLDEST_PGVECTOR = (0, 5)
_READING = "context text DEFAULT NULL, contexts text[] DEFAULT NULL, options jsonb DEFAULT NULL"
_RECALL, _EFFORT = "recall float8 DEFAULT NULL", "probes bigint DEFAULT NULL, verify bigint DEFAULT NULL"
_USERS_OBJECTS = """
    SELECT pg_describe_object(classid, objid, objsubid)
    FROM pg_depend, pg_identify_object(refclassid, refobjid, 0) used,
         pg_identify_object_as_address(classid, objid, 0) dependent
    WHERE deptype = 'n' AND used.schema = 'weproxy' AND split_part(dependent.object_names[1], '.', 1) <> 'weproxy'
      AND NOT EXISTS (SELECT FROM weproxy.spaces WHERE to_regproc('weproxy.' || weproxy.logger(name)) = refobjid)
    UNION
    SELECT pg_describe_object(classid, objid, 0)
    FROM pg_depend, pg_identify_object_as_address(classid, objid, 0) member,
         regexp_replace(member.object_names[cardinality(member.object_names)], '^weproxy[.]', '') AS short_name
    WHERE refclassid = 'pg_namespace'::regclass AND refobjid = 'weproxy'::regnamespace AND short_name <> ALL (%s)
      AND short_name !~ '^readable_values_[0-9]+$'
      AND NOT EXISTS (SELECT FROM weproxy.spaces WHERE relation = objid AND NOT is_attached
                                                    OR member.object_names[2] IN ('match_' || id, weproxy.logger(name)))
    ORDER BY 1
"""
_MAY_REPAIR = """
    SELECT pg_has_role(relowner, 'USAGE') AND NOT current_setting('transaction_read_only')::boolean
    FROM pg_class WHERE oid = 'weproxy.spaces'::regclass
"""


def installed_version(connection: Connection) -> InstalledSchema | None:
    if not scalar(connection, release.IS_INSTALLED):
        return None
    try:
        return InstalledSchema(*connection.execute(release.installed_query().encode()).fetchall()[0])
    except psycopg.errors.InsufficientPrivilege as error:
        remedy = "after a restore without privileges, its owner's weproxy status grants them again"
        raise UserError(f"cannot read the schema weproxy ({error.diag.message_primary}); {remedy}") from error


def is_current(installed: InstalledSchema | None) -> bool:
    return installed is not None and installed.is_ours and installed.fits_server


def install(connection: Connection) -> str:
    """Bring the schema up to date and repair it, all or nothing. Returns the SQL of the upgrade, if any."""
    if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
        return with_lock_retries(connection, partial(install, connection))
    with connection.transaction():
        script = "" if is_current(installed_version(connection)) else _upgrade(connection)
        if scalar(connection, _MAY_REPAIR):
            connection.execute("SELECT weproxy.repair()")
    return script


def _upgrade(connection: Connection) -> str:
    if connection.info.server_version < _OLDEST_POSTGRES * 10_000:
        raise UserError(f"weproxy needs Postgres {_OLDEST_POSTGRES} or later")
    connection.execute(f"SET LOCAL statement_timeout = 0; SELECT pg_advisory_xact_lock({release.INSTALL_LOCK})")
    version = installed.version if (installed := installed_version(connection)) else 0
    if version > (latest := release.version()):
        raise UserError(f"the schema weproxy has version {version}, and this release knows {latest}: upgrade weproxy")
    if version < latest:
        publications.refuse_new_tables(connection, is_upgrade=version > 0)
    macros = _macros(connection)
    scripts = release.scripts("migrations")[version:] + release.scripts("functions")
    steps = [*(_expand(script, macros) for script in scripts), "SELECT weproxy.repair();\n"]
    try:
        for step in steps:
            connection.execute(step.encode())
    except psycopg.errors.InsufficientPrivilege as error:
        database, role = (sql.Identifier(name).as_string() for name in (connection.info.dbname, connection.info.user))
        remedy = "run this as its owner" if version else f"ask for: GRANT CREATE ON DATABASE {database} TO {role}"
        raise UserError(f"cannot set up the schema weproxy ({error.diag.message_primary}); {remedy}") from error
    return "\n".join(steps)


def require_installed(connection: Connection) -> None:
    """Migrate an existing schema, and refuse a database that has none."""
    if installed_version(connection) is None:
        raise UserError(f"this database has no spaces yet; {FIRST_STEPS}")
    install(connection)


def require_owner(connection: Connection, action: str) -> None:
    require_installed(connection)
    query = (
        "SELECT relowner::regrole::text FROM pg_class WHERE oid = %s::regclass AND NOT pg_has_role(relowner, 'USAGE')"
    )
    if owner := scalar(connection, query, "weproxy.spaces"):
        raise UserError(f"only the owner of the schema weproxy can {action}; run this as {owner}")


def uninstall(connection: Connection) -> None:
    """Drop the schema, unless that would take any of the user's own objects with it."""
    with connection.transaction():
        connection.execute(f"SELECT pg_advisory_xact_lock({release.INSTALL_LOCK})")  # waits for clients' searches
        publications.accept(connection, True)  # no new table outlasts this transaction
        install(connection)
        if dependents := connection.execute(_USERS_OBJECTS, (release.own_names(),)).fetchall():
            names = "; ".join(name.removeprefix("rule _RETURN on ") for (name,) in dependents)
            raise UserError(f"these are in the schema weproxy or depend on it; move or drop them first: {names}")
        connection.execute("DROP SCHEMA weproxy CASCADE")


def scalar(connection: Connection, query: str | sql.Composed, *parameters: object) -> Any:
    """The first column of the first row, or None if there is no row."""
    row = connection.execute(query, parameters or None).fetchone()
    return row[0] if row else None


def vector_schema(connection: Connection) -> str:
    """The quoted name of pgvector's schema. Enables pgvector if the role may."""
    query = "SELECT extnamespace::regnamespace::text, extversion FROM pg_extension WHERE extname = 'vector'"
    if not connection.execute(query).fetchone():
        if not scalar(connection, "SELECT true FROM pg_available_extensions WHERE name = 'vector'"):
            raise UserError("pgvector is not installed on this Postgres server; its administrator must install it")
        try:
            connection.execute("CREATE EXTENSION vector")
        except psycopg.errors.InsufficientPrivilege as error:
            raise UserError(
                f'pgvector is not enabled; a superuser must run CREATE EXTENSION vector in "{connection.info.dbname}"'
            ) from error
    schema, version = connection.execute(query).fetchall()[0]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST_PGVECTOR:
        raise UserError(f"weproxy needs pgvector 0.5 or later, not {version}; run ALTER EXTENSION vector UPDATE")
    return str(schema)


def _macros(connection: Connection) -> dict[str, str]:
    schema = vector_schema(connection)
    collations = ("pg_c_utf8", '"und-x-icu"', '"C.utf8"', '"en_US.UTF-8"', '"default"')
    letters = next(name for name in collations if scalar(connection, "SELECT to_regcollation(%s)", name))
    can_normalize = scalar(connection, "SELECT to_regprocedure(%s)", f"{schema}.l2_normalize({schema}.vector)")
    return {
        "version": str(release.version()),
        "digest": release.digest(),
        "marker": release.marker(),
        "surroundings": release.SURROUNDINGS,
        "own_names": f"'{{{', '.join(release.own_names())}}}'",
        "search_functions": ", ".join(f"weproxy.{name}" for name in release.SEARCH_FUNCTIONS),
        "normalize": f"{schema}.l2_normalize" if can_normalize else "weproxy.scaled_to_unit",
        "vector_schema": schema,
        "vector": f"{schema}.vector",
        "search_path": f"SET search_path = pg_catalog, {schema}, pg_temp",
        "letters": letters,
        "reading": _READING,
        "searching": f"{_READING}, {_RECALL}, plan text DEFAULT NULL, {_EFFORT}",
        "indexed": f"{_READING}, {_RECALL}, {_EFFORT}",
        "names": "weproxy.context_names({}, context, contexts)",
        "tuning": "weproxy.tuning(recall, plan, probes, verify)",
        "exact": "weproxy.tuning(NULL, 'exact', NULL, NULL)",
        "verified": "weproxy.tuning(recall, '{}', probes, verify)",
        "unverified": "weproxy.tuning(recall, '{}', probes, coalesce(verify, 0))",
    }


def _expand(script: str, macros: dict[str, str]) -> str:
    """Replace @name@, and @name(argument)@ with the argument in place of the macro's braces."""
    return re.sub(r"@(\w+)(?:\((\w+)\))?@", lambda use: macros[use[1]].replace("{}", use[2] or "{}"), script)
