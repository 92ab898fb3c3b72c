ALTER TABLE weproxy.spaces ADD more_key_columns name[] NOT NULL DEFAULT '{}';

CREATE FUNCTION weproxy.may_read_columns(relation regclass, columns name[]) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (  -- has_column_privilege fails on a name that is not there
    SELECT count(*) = cardinality(columns) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
    WHERE c.oid = relation AND attname = ANY (columns)
      AND has_schema_privilege(relnamespace, 'USAGE') AND has_column_privilege(attrelid, attnum, 'SELECT'));
END $$;

CREATE OR REPLACE VIEW weproxy.readable_spaces AS
SELECT * FROM weproxy.spaces
WHERE CASE WHEN is_attached THEN weproxy.may_read_columns(relation, ARRAY[key_column, vector_column] || more_key_columns)
           ELSE has_column_privilege(relation, key_column, 'SELECT')
            AND has_column_privilege(relation, vector_column, 'SELECT') END
  AND NOT row_security_active(relation);
DROP FUNCTION weproxy.may_read;
DROP FUNCTION IF EXISTS weproxy.layout;

-- weproxy.register takes several key columns now. Whoever could attach a table still can.
DO $$
DECLARE
  grantees text := (
    SELECT string_agg(CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END, ', ')
    FROM pg_catalog.pg_proc, aclexplode(proacl) WHERE oid = to_regproc('weproxy.register'));
BEGIN
  DROP FUNCTION IF EXISTS weproxy.register;
  CREATE FUNCTION weproxy.register(attached regclass, by_key name[], vectors name, width integer) RETURNS void
  LANGUAGE sql AS '';
  EXECUTE coalesce('GRANT EXECUTE ON FUNCTION weproxy.register TO ' || grantees, '');
END $$;
