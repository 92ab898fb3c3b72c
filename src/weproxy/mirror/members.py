"""When a table's signature has changed: for which of its partitions the log still has every change."""

from typing import TypedDict


class Member(TypedDict):
    """A table, or one of its partitions."""

    storage: str  # its files, our triggers, and which columns are the key and the vector
    ours: dict[str, list[str]]  # by their names, those columns' versions in the catalog, and their privileges
    others: dict[str, list[str]]


Members = dict[str, Member]
"""By OID."""

QUERY = """
    SELECT json_object_agg(c.oid, json_build_object(
      'storage', concat(
        relkind = 'p' AND has_column_privilege(relation, 'tableoid', 'SELECT'),
        weproxy.log_files(), relfilenode, ' ', pg_relation_filenode(c.oid),
        ARRAY(SELECT xmin FROM pg_trigger WHERE tgrelid = c.oid AND tgname ^@ weproxy.logger(s.name) ORDER BY tgname),
        ARRAY(SELECT (attnum, atttypid) FROM pg_attribute WHERE attrelid = c.oid AND attname = ANY (names)
              ORDER BY array_position(names, attname))),
      'ours', ours, 'others', coalesce(others, '{}')))
    FROM weproxy.spaces s, array_prepend(vector_column, weproxy.key_columns(s)) names, pg_class c, LATERAL (
      SELECT json_object_agg(attname, version) FILTER (WHERE attname = ANY (names)),
             json_object_agg(attname, version) FILTER (WHERE attname <> ALL (names))
      FROM pg_attribute a, coalesce(ARRAY[a.xmin::text, concat(attacl)]) version WHERE attrelid = c.oid AND attnum > 0
    ) columns (ours, others)
    WHERE s.id = $1 AND c.oid = ANY (relation::oid || weproxy.partitions(relation))
"""


def still_logged(before: Members, now: Members) -> set[int]:
    return {int(oid) for oid, member in now.items() if oid in before and _is_still_logged(before[oid], member)}


def _is_still_logged(before: Member, now: Member) -> bool:
    """The logger goes by names, so it misses changes while another column has the name of ours.

    That gives both columns a new version. So does a GRANT, but that also shows in their privileges.
    """
    if before["storage"] != now["storage"]:
        return False
    others = ((before["others"].get(name), column) for name, column in now["others"].items())
    return before["ours"] == now["ours"] or all(old and (old[0] == new[0] or old[1] != new[1]) for old, new in others)
