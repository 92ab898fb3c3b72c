"""This release's SQL for the schema `weproxy`, and the queries that tell whether a database has it."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

# All that the proxy adds to a pgvector search. A role that lacks any of it is served by Postgres alone.
SEARCH_FUNCTIONS = (
    *("decoded", "encoded", "describe", "session_state", "resolution", "inspect", "probe", "literal", "compare"),
    *("syntax_fault", "analysis_fault", "may_read_columns", "may_read_all", "logger", "partitions", "log_files"),
    *("key_columns", "key_type", "key_types", "index_settings", "vector_indexes", "describe_routines", "schemas_of"),
    *("of_type", "unseen_by_pass", "named_rows", "narrowed", "require_secrecy", "shards"),
    *("signature", "unseen", "is_accelerating", "takes_hints", "void_by_session"),
    *("leave_hint", "left_hint", "hint", "checked_in_full"),
    *("void", "report_miss", "sent", "shortlist", "miss", "guard", "short_digest", "refuse_stand_in"),
    *("owns_lexicons", "strays", "suspects", "resemble", "column_names", "cluster_id", "view_definition"),
    *("logged_since", "may_read_store", "readable_values"),
)
SEARCH_RELATIONS = (
    *("spaces", "readable_spaces", "readable_changes", "change_logs", "mirror_versions", "current_versions"),
    *("contexts", "context_columns", "contexts_with_lexicon", "derived_spaces", "rules_seen", "rules_version"),
    *("column_pins", "sharded_columns", "live_columns", "renamed_columns", "ruled_columns", "missing_columns"),
    *("versions_current_in_other_columns", "stores", "stored_columns"),
)
OTHER_RELEASE = "another release has installed the schema weproxy; upgrade and restart this proxy"
INSTALL_LOCK = "pg_catalog.hashtext('weproxy.install')"
# What the functions' text depends on: pgvector's schema, and the server's major version.
SURROUNDINGS = """(
    SELECT pg_catalog.format('SELECT %L', nspname || ' ' || current_setting('server_version_num')::integer / 10000)
    FROM pg_catalog.pg_extension JOIN pg_catalog.pg_namespace n ON n.oid = extnamespace WHERE extname = 'vector')"""
IS_INSTALLED = """
    SELECT EXISTS (SELECT FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
                   WHERE nspname = 'weproxy' AND relname = 'schema_version')
"""


@dataclass(frozen=True)
class InstalledSchema:
    """A row of `installed_query()`."""

    version: int
    is_ours: bool  # it has this release's functions
    fits_server: bool


@cache
def scripts(folder: str) -> tuple[str, ...]:
    paths = sorted((files(__package__) / "sql" / folder).iterdir(), key=lambda path: path.name)
    return tuple(path.read_text(encoding="utf-8") for path in paths if path.name.endswith(".sql"))


def version() -> int:
    return len(scripts("migrations"))


@cache
def digest() -> str:
    return hashlib.sha256("".join(scripts("functions")).encode()).hexdigest()


def marker() -> str:
    """The name of a function that only this release installs."""
    return f"release_{version()}_{digest()[:16]}"


def own_names() -> list[str]:
    """Of the objects in the schema that belong to no space."""
    created = re.findall(r"CREATE [A-Z ]+ weproxy\.(\w+)", "".join(scripts("migrations") + scripts("functions")))
    return sorted({*created, "spaces_id_seq", "stored_columns_id_seq", marker()})


def installed_query() -> str:
    """A dump of the schema alone has no rows, and before version 5 no marker either. Its tables then tell."""
    return f"""
        WITH markers AS (
          SELECT proname, prosrc, split_part(proname, '_', 2)::integer AS version FROM pg_proc
          WHERE proname ~ '^release_[0-9]+_' AND pronamespace = 'weproxy'::regnamespace)
        SELECT coalesce(greatest(max(version), (SELECT max(version) FROM markers)),
                        CASE WHEN to_regclass('weproxy.adaptations') IS NULL THEN 1 ELSE 4 END),
               EXISTS (SELECT FROM markers WHERE proname = '{marker()}')
                 AND bool_and(version = {version()} AND functions_digest = '{digest()}') IS NOT FALSE,
               EXISTS (SELECT FROM markers WHERE prosrc = {SURROUNDINGS})
        FROM weproxy.schema_version
    """
