"""The views and functions through which a statement can reach a search. Only their names are known here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from weproxy.metric import DISTANCES
from weproxy.postgres.pool import Transaction
from weproxy.sql.functions import FUNCTIONS, Operation

_WORD_SEARCHES = sorted({one.name for one in FUNCTIONS.values() if one.operation not in (None, Operation.SIMILARITY)})
# A temporary view or function is one session's, and some applications make them all the time.
_STAMP = """
    SELECT concat((SELECT sum(hashtext(concat(oid, ' ', xmin))) FROM pg_proc
                   WHERE oid >= 16384 AND NOT pg_is_other_temp_schema(pronamespace)), ' ',
                  (SELECT sum(hashtext(concat(r.xmin, relname))) FROM pg_rewrite r JOIN pg_class c ON c.oid = ev_class
                   WHERE r.oid >= 16384 AND relpersistence <> 't'))
"""
_VIEWS = """
    WITH RECURSIVE readers (relation, space) AS (
      SELECT relation::oid, id FROM weproxy.spaces WHERE is_attached AND contents = 'vectors'
      UNION
      SELECT ev_class, space FROM readers
      JOIN pg_depend ON (refclassid, refobjid, classid) = ('pg_class'::regclass, relation, 'pg_rewrite'::regclass)
      JOIN pg_rewrite r ON r.oid = objid JOIN pg_class c ON c.oid = ev_class AND relkind = 'v')
    SELECT relname::text, array_agg(DISTINCT space) FROM readers JOIN pg_class c ON c.oid = relation
    WHERE relkind = 'v' AND relpersistence <> 't' GROUP BY 1
"""
# Postgres records what a view depends on. Of most functions it has only the text.
_SEARCHERS = """
    WITH RECURSIVE routines AS MATERIALIZED (
      SELECT f.oid, proname, f.xmin::text AS version, lower(prosrc) AS source
      FROM pg_proc f JOIN pg_language l ON l.oid = prolang
      WHERE f.oid >= 16384 AND lanname IN ('sql', 'plpgsql') AND pronamespace <> 'weproxy'::regnamespace
        AND NOT pg_is_other_temp_schema(pronamespace) AND prorettype <> 'trigger'::regtype
        AND (proretset OR prosrc ~* 'order\\s+by')
    ), searchers (catalog, id, name, version) AS (
      SELECT 'pg_operator'::regclass, oid, oprname, NULL::text FROM pg_operator
      WHERE oprname = ANY ($1::text[]::name[]) AND oid >= 16384
      UNION
      SELECT 'pg_proc'::regclass, oid, proname, NULL FROM pg_proc WHERE proname = ANY ($1::text[]::name[])
      UNION
      SELECT 'pg_proc'::regclass, oid, ('weproxy.' || proname)::name, NULL FROM pg_proc
      WHERE proname = ANY ($2::text[]::name[]) AND pronamespace = 'weproxy'::regnamespace
      UNION
      SELECT found.* FROM searchers, LATERAL (
        SELECT 'pg_proc'::regclass, oid, proname, version FROM routines
        WHERE strpos(source, lower(name)) > 0 OR oid IN (
          SELECT objid FROM pg_depend WHERE (refclassid, refobjid, classid) = (catalog, id, 'pg_proc'::regclass))
        UNION ALL
        SELECT 'pg_class'::regclass, c.oid, relname, r.xmin::text
        FROM pg_depend JOIN pg_rewrite r ON r.oid = objid JOIN pg_class c ON c.oid = ev_class
        WHERE (refclassid, refobjid, classid) = (catalog, id, 'pg_rewrite'::regclass)
          AND relkind = 'v' AND relpersistence <> 't' AND relnamespace <> 'weproxy'::regnamespace) found)
    SELECT name::text, string_agg(version, ' ' ORDER BY id) FROM searchers WHERE version IS NOT NULL GROUP BY 1
"""


@dataclass(frozen=True)
class Definitions:
    views: Mapping[str, Sequence[int]] = field(default_factory=dict)  # with the spaces whose tables each one reads
    searchers: Mapping[str, str] = field(default_factory=dict)  # those with a search inside, each with a version
    stamp: object = field(default=None, compare=False)

    @cached_property
    def searcher_names(self) -> frozenset[str]:
        return frozenset(self.searchers)

    def may_name_a_searcher(self, lower_case: bytes) -> bool:
        return bool(self.searchers) and self._pattern.search(lower_case) is not None

    @cached_property
    def _pattern(self) -> re.Pattern[bytes]:
        return re.compile(b"|".join(re.escape(name.encode().lower()) for name in self.searchers))


async def read_definitions(
    transaction: Transaction, attached: object, has_stores: bool, before: Definitions
) -> Definitions:
    """Returns `before` itself if no view or function has changed, nor what is `attached`.

    With stores, any word operation may need the proxy, or be narrowed.
    """
    if (stamp := (await transaction.value(_STAMP), attached, has_stores)) == before.stamp:
        return before
    views, searchers = (
        await transaction.fetch(_VIEWS),
        await transaction.fetch(_SEARCHERS, sorted(DISTANCES), sorted(FUNCTIONS) if has_stores else _WORD_SEARCHES),
    )
    return Definitions(dict(views), dict(searchers), stamp)
