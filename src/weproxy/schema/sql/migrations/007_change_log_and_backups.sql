-- Row-level security fails pg_dump for all but a table's owner. So the tables that tell of the user's data are
-- closed to PUBLIC, and other roles read their share of them through views. See 90_rights.sql.
DROP POLICY readers ON weproxy.lexicon;
DROP POLICY readers ON weproxy.adapted_lexicon;
DROP POLICY readers ON weproxy.indexes;
DROP POLICY readers ON weproxy.translations;
DROP POLICY readers ON weproxy.axes;
ALTER TABLE weproxy.lexicon DISABLE ROW LEVEL SECURITY;
ALTER TABLE weproxy.adapted_lexicon DISABLE ROW LEVEL SECURITY;
ALTER TABLE weproxy.indexes DISABLE ROW LEVEL SECURITY;
ALTER TABLE weproxy.translations DISABLE ROW LEVEL SECURITY;
ALTER TABLE weproxy.axes DISABLE ROW LEVEL SECURITY;
REVOKE SELECT ON weproxy.lexicon, weproxy.adapted_lexicon, weproxy.indexes, weproxy.translations, weproxy.axes FROM PUBLIC;
GRANT SELECT ON SEQUENCE weproxy.spaces_id_seq TO PUBLIC;

-- The log serves only mirrors, which are built again. Dropping the old loggers with their triggers locks out the
-- users' readers, so that is left to the last step: under these names, weproxy.repair takes them for orphans.
DO $$
DECLARE
  logger regprocedure;
BEGIN
  FOR logger IN
    SELECT oid FROM pg_catalog.pg_proc WHERE pronamespace = 'weproxy'::regnamespace AND proname ~ '^weproxy_[0-9a-f]{10}$'
  LOOP
    EXECUTE format('ALTER FUNCTION %s RENAME TO weproxy_%s', logger, lpad(to_hex(logger::oid::bigint), 10, '0'));
  END LOOP;
END $$;
DROP FUNCTION IF EXISTS
  weproxy.history, weproxy.hold_changes, weproxy.tick, weproxy.trim_changes, weproxy.unseen, weproxy.fail;
DROP TABLE weproxy.changes, weproxy.change_horizons;
DROP VIEW weproxy.readable_spaces;
ALTER TABLE weproxy.spaces DROP tick;

-- The spaces of which the current role could read every key and vector.
CREATE VIEW weproxy.readable_spaces AS
SELECT * FROM weproxy.spaces
WHERE CASE WHEN is_attached THEN weproxy.may_read(relation, key_column, vector_column)
           ELSE has_column_privilege(relation, key_column, 'SELECT')
            AND has_column_privilege(relation, vector_column, 'SELECT') END
  AND NOT row_security_active(relation);

-- Each space has two logs: one of the rows that came, went or got another vector, and one of the rows in which only
-- other columns changed. None of the three tables has a foreign key, which would make every writer lock the space's
-- row. Truncation by VACUUM would cancel searches on a standby.
CREATE TABLE weproxy.changes (
  space integer NOT NULL,
  of_vectors boolean NOT NULL,
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  keys text  -- JSON strings, between commas. NULL: any row may have changed.
) WITH (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0.05);
CREATE INDEX ON weproxy.changes (space, of_vectors, xid);

-- One row for each log. It has no unique key, as restoring a user's rows can write here before the dump's own rows come.
CREATE TABLE weproxy.change_logs (
  space integer NOT NULL,
  of_vectors boolean NOT NULL,
  trimmed xid8 NOT NULL,  -- entries of transactions up to this one may be gone
  counted xid8 NOT NULL,  -- `bytes` covers the transactions before this one
  bytes bigint NOT NULL,
  most_bytes bigint NOT NULL
) WITH (vacuum_truncate = false);
CREATE INDEX ON weproxy.change_logs (space, of_vectors);

-- A publication FOR ALL TABLES would otherwise refuse the deletes that users' writes make here.
ALTER TABLE weproxy.changes REPLICA IDENTITY FULL;
ALTER TABLE weproxy.change_logs REPLICA IDENTITY FULL;

-- See weproxy.record_version.
CREATE TABLE weproxy.mirror_versions (
  token uuid PRIMARY KEY DEFAULT gen_random_uuid(),
  space integer NOT NULL,
  follower text,  -- whose next version replaces this one. NULL: that of files in a cache, which may be opened much later.
  snapshot pg_snapshot NOT NULL DEFAULT pg_current_snapshot(),
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  recorded_at timestamptz NOT NULL DEFAULT clock_timestamp()
) WITH (vacuum_truncate = false);
CREATE INDEX ON weproxy.mirror_versions (space, xid);

CREATE VIEW weproxy.readable_changes WITH (security_barrier) AS
SELECT * FROM weproxy.changes WHERE space IN (SELECT id FROM weproxy.readable_spaces);
CREATE VIEW weproxy.readable_indexes WITH (security_barrier) AS
SELECT * FROM weproxy.indexes WHERE space IN (SELECT id FROM weproxy.readable_spaces);
CREATE VIEW weproxy.readable_translations WITH (security_barrier) AS
SELECT * FROM weproxy.translations WHERE space IN (SELECT id FROM weproxy.readable_spaces);
CREATE VIEW weproxy.readable_axes WITH (security_barrier) AS
SELECT * FROM weproxy.axes WHERE space IN (SELECT id FROM weproxy.readable_spaces);

GRANT SELECT ON weproxy.change_logs, weproxy.mirror_versions, weproxy.readable_spaces, weproxy.readable_changes,
  weproxy.readable_indexes, weproxy.readable_translations, weproxy.readable_axes TO PUBLIC;

CREATE FUNCTION weproxy.owns_lexicons() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'weproxy.adapted_lexicon'::regclass);
END $$;
GRANT EXECUTE ON FUNCTION weproxy.owns_lexicons TO PUBLIC;

-- The contexts whose adapted rows are hidden from the current role.
CREATE OR REPLACE VIEW weproxy.closed_contexts AS
SELECT context FROM weproxy.adapted_from
WHERE NOT (SELECT weproxy.owns_lexicons()) AND NOT weproxy.may_read_all(schema_name, table_name, column_name);

-- The rows of both lexicons that the current role may read. Of those for one value, that with the lowest precedence
-- counts. Only plain comparisons of its columns pass the barrier, and so reach an index.
CREATE OR REPLACE VIEW weproxy.whole_lexicon WITH (security_barrier) AS
SELECT * FROM (
  SELECT context, value, embedding, entries, CASE WHEN alias_of IS NULL THEN 1 ELSE 3 END AS precedence,
         CASE WHEN alias_of IS NULL THEN 'lexicon' ELSE 'alias' END AS kind, 'stands for ' || alias_of AS note, wording
  FROM weproxy.lexicon
  UNION ALL
  SELECT context, value, embedding, entries, 2, kind, note, wording FROM weproxy.adapted_lexicon
  WHERE context NOT IN (SELECT context FROM weproxy.closed_contexts)
) both_lexicons
WHERE context IN (SELECT c.name FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space)
   OR (SELECT weproxy.owns_lexicons());

-- A restore may leave weproxy.rules_version with no row, or with two.
CREATE OR REPLACE VIEW weproxy.rules_seen AS
SELECT concat((SELECT min(version::text) FROM weproxy.rules_version),
              ARRAY(SELECT DISTINCT context FROM weproxy.closed_contexts ORDER BY 1)) AS version;

CREATE OR REPLACE FUNCTION weproxy.renew_rules_version() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  UPDATE weproxy.rules_version SET version = gen_random_uuid() WHERE true;
  IF NOT FOUND THEN
    INSERT INTO weproxy.rules_version VALUES (gen_random_uuid());
  END IF;
  RETURN NULL;
END $$;
