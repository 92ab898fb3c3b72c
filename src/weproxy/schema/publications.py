"""Keep new tables from stopping the subscribers of a publication that would take them in."""

from weproxy.errors import UserError
from weproxy.postgres.upstream import Connection

_UNACCEPTED = """
    SELECT string_agg(quote_ident(pubname), ', ' ORDER BY pubname) FROM pg_publication
    WHERE current_setting('weproxy.despite_publication', true) IS DISTINCT FROM 'on' AND (
      puballtables OR oid IN (SELECT pnpubid FROM pg_publication_namespace JOIN pg_namespace n ON n.oid = pnnspid
                              WHERE nspname = 'weproxy'))
"""
_COPY_TABLES = "pg_dump --schema-only --schema=weproxy THIS_DATABASE | psql SUBSCRIBER"


def accept(connection: Connection, is_accepted: bool) -> None:
    """If `is_accepted`, allow new tables despite a publication, for the rest of the command."""
    if is_accepted:
        connection.execute("SET weproxy.despite_publication = on")


def refuse_new_tables(connection: Connection, *, is_upgrade: bool = False) -> None:
    ((names,),) = connection.execute(_UNACCEPTED).fetchall()
    if names:
        steps = (
            "run weproxy status --despite-publication here, and then weproxy status on each subscriber"
            if is_upgrade
            else f"run this again with --despite-publication, and then for each subscriber: {_COPY_TABLES}"
        )
        raise UserError(
            f"the publication {names} would include weproxy's new tables, and a subscriber that lacks them stops"
            f" applying all changes until it has them. Nothing was changed. To go on, {steps}"
        )
