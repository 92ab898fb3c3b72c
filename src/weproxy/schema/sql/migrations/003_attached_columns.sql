-- An attached space is a column of the user's own table, which may have several.
ALTER TABLE weproxy.spaces
  ADD is_attached boolean NOT NULL DEFAULT false,
  DROP CONSTRAINT spaces_relation_key;

-- A user's table may have lost its columns, and has_column_privilege fails on a name that is not there.
CREATE FUNCTION weproxy.may_read(relation regclass, key_column name, vector_column name) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT count(*) = 2 FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE c.oid = relation AND attname IN (key_column, vector_column)
      AND has_schema_privilege(relnamespace, 'USAGE') AND has_column_privilege(attrelid, attnum, 'SELECT'));
END $$;

CREATE OR REPLACE VIEW weproxy.readable_spaces AS
SELECT * FROM weproxy.spaces
WHERE CASE WHEN is_attached THEN weproxy.may_read(relation, key_column, vector_column)
           ELSE has_column_privilege(relation, key_column, 'SELECT')
            AND has_column_privilege(relation, vector_column, 'SELECT') END
  AND NOT row_security_active(relation);

-- The oldest transaction that was running. A mirror whose snapshot is newer than the entry needs none before that.
ALTER TABLE weproxy.changes ADD oldest xid8 DEFAULT pg_snapshot_xmin(pg_current_snapshot());

-- With their triggers. Each space gets a logger of its own once the functions are installed.
DROP FUNCTION IF EXISTS weproxy.log_change, weproxy.track CASCADE;
