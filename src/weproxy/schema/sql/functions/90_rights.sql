-- Who may read this schema's tables. pg_dump needs SELECT on every table, and fails under row-level security.

-- The tables that tell of users' data. Most roles read their share of them through views.
CREATE OR REPLACE FUNCTION weproxy.private_tables() RETURNS SETOF regclass
LANGUAGE sql STABLE AS $$
  SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = 'weproxy'::regnamespace AND (relname ~ '^values_[0-9]+$' OR relname IN (
    'changes', 'lexicon', 'adapted_lexicon', 'adapted_from', 'adaptations', 'indexes', 'translations', 'axes', 'stored_rows'))
$$;

-- The tables that they tell of.
CREATE OR REPLACE FUNCTION weproxy.source_tables() RETURNS SETOF regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT c.oid FROM weproxy.spaces JOIN pg_class c ON c.oid = relation WHERE contents <> 'values'
  UNION
  SELECT c.oid FROM weproxy.stored_columns JOIN pg_class c ON c.oid = relation
  UNION
  SELECT c.oid FROM weproxy.adapted_from JOIN pg_namespace n ON nspname = schema_name
  JOIN pg_class c ON relnamespace = n.oid AND relname = table_name
  UNION
  SELECT relation FROM weproxy.adapted_from JOIN weproxy.renamed_columns USING (schema_name, table_name, column_name)
$$;

-- Whether a role, and each one that inherits its rights, may read every row and column of some tables.
CREATE OR REPLACE FUNCTION weproxy.reads_whole(reader oid, tables oid[]) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT NOT EXISTS (
    SELECT FROM pg_roles heir, pg_class c
    WHERE pg_has_role(heir.oid, reader, 'USAGE') AND NOT rolsuper AND c.oid = ANY (tables) AND NOT (
      has_schema_privilege(heir.oid, relnamespace, 'USAGE') AND has_table_privilege(heir.oid, c.oid, 'SELECT')
      AND (NOT relrowsecurity OR rolbypassrls OR NOT relforcerowsecurity AND pg_has_role(heir.oid, relowner, 'USAGE'))))
$$;

-- What others than their owner hold on the private tables or their columns, and on the log's other two. 0 is PUBLIC.
CREATE OR REPLACE FUNCTION weproxy.private_grants() RETURNS TABLE (relation regclass, grantee oid, privilege text)
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT DISTINCT oid, grantee, privilege_type
  FROM pg_class c, LATERAL (SELECT relacl UNION ALL SELECT attacl FROM pg_attribute WHERE attrelid = c.oid) lists (acl), aclexplode(acl)
  WHERE oid = ANY (ARRAY(SELECT weproxy.private_tables()) || '{weproxy.change_logs, weproxy.mirror_versions}')
    AND grantor = relowner AND grantee <> relowner
    AND NOT (privilege_type = 'SELECT' AND relname IN ('change_logs', 'mirror_versions'))
$$;

CREATE OR REPLACE FUNCTION weproxy.dumpers() RETURNS SETOF regrole
LANGUAGE sql STABLE AS $$
  SELECT DISTINCT grantee FROM weproxy.private_grants() WHERE privilege = 'SELECT' AND grantee <> 0
$$;

-- Without the lock, the second of two concurrent changes to a table's privileges would fail.
CREATE OR REPLACE FUNCTION weproxy.change_rights(command text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM pg_advisory_xact_lock(hashtext('weproxy.rights'));
  EXECUTE command;
END $$;

-- Closes the private tables to those who cannot read all that they tell of, however they came by the right: default
-- privileges give it too. Other rights are only for roles that bypass row-level security, which never let anyone else
-- write here. It grants nothing, so any role may call it, and proxies do.
CREATE OR REPLACE FUNCTION weproxy.review_dumpers() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '50ms' AS $$
DECLARE
  sources oid[] := ARRAY(SELECT weproxy.source_tables());
  entitled oid[] := ARRAY(SELECT role FROM weproxy.dumpers() role WHERE weproxy.reads_whole(role, sources));
  hides_rows boolean;
  private regclass;
BEGIN
  PERFORM weproxy.change_rights(format('REVOKE %s ON %s FROM %s CASCADE', privilege, relation,
                                       CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END))
  FROM weproxy.private_grants() LEFT JOIN pg_roles ON oid = grantee
  WHERE CASE privilege WHEN 'SELECT' THEN grantee <> ALL (entitled) ELSE rolbypassrls IS NOT TRUE END;
  -- Only row-level security keeps out pg_read_all_data. It goes on when a source has it, which ends that role's dumps too.
  hides_rows := EXISTS (SELECT FROM pg_class WHERE oid = ANY (sources) AND relrowsecurity)
    AND NOT EXISTS (SELECT FROM weproxy.dumpers() role JOIN pg_roles ON oid = role WHERE NOT rolbypassrls);
  BEGIN
    FOR private IN
      SELECT oid FROM pg_class WHERE relrowsecurity <> hides_rows
        AND oid = ANY ('{weproxy.changes, weproxy.indexes, weproxy.adapted_lexicon, weproxy.stored_rows}'::regclass[]
                       || ARRAY(SELECT relation FROM weproxy.spaces WHERE contents = 'values'))
    LOOP
      EXECUTE format('ALTER TABLE %s %s ROW LEVEL SECURITY', private, CASE WHEN hides_rows THEN 'ENABLE' ELSE 'DISABLE' END);
    END LOOP;
  EXCEPTION WHEN lock_not_available THEN  -- the next call will try again
  END;
END $$;

-- Lets the roles that could dump the rest of the database dump this schema too.
CREATE OR REPLACE FUNCTION weproxy.admit_dumpers() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  sources oid[] := ARRAY(SELECT weproxy.source_tables());
  dumped oid[];
  dumper regrole;
BEGIN
  FOR dumper IN
    SELECT oid FROM pg_roles WHERE rolname !~ '^pg_' AND NOT rolsuper AND (rolbypassrls AND rolcanlogin OR oid IN (
      SELECT datdba FROM pg_database WHERE datname = current_database()
      UNION SELECT grantee FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner))) WHERE oid = ANY (sources)))
    ORDER BY rolcanlogin, oid
  LOOP
    CONTINUE WHEN EXISTS (
      SELECT FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
      WHERE oid = 'weproxy.changes'::regclass AND privilege_type = 'SELECT'
        AND CASE WHEN grantee <> 0 THEN pg_has_role(dumper, grantee, 'USAGE') END
    ) OR NOT weproxy.reads_whole(dumper, sources);
    dumped := coalesce(dumped, ARRAY(
      SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
      WHERE relkind IN ('r', 'p') AND nspname !~ '^(pg_.*|information_schema|weproxy)$' AND NOT EXISTS (
        SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')));
    CONTINUE WHEN NOT weproxy.reads_whole(dumper, dumped);
    PERFORM weproxy.change_rights(format('GRANT SELECT ON %s TO %s', private, dumper)) FROM weproxy.private_tables() private;
  END LOOP;
  PERFORM weproxy.review_dumpers();
END $$;

-- A dump without privileges leaves each object with Postgres's defaults: tables closed, and functions open.
-- Privileges that someone has chosen stay as they are.
CREATE OR REPLACE FUNCTION weproxy.restore_privileges() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  command text;
BEGIN
  FOR command IN
    SELECT 'GRANT USAGE ON SCHEMA weproxy TO PUBLIC' FROM pg_namespace WHERE nspname = 'weproxy' AND nspacl IS NULL
    UNION ALL
    SELECT format('GRANT SELECT ON %s TO PUBLIC', oid::regclass) FROM pg_class
    WHERE relnamespace = 'weproxy'::regnamespace AND (relname = ANY (@own_names@) OR relname ~ '^readable_values_[0-9]+$')
      AND relkind IN ('r', 'v', 'S')
      AND relacl IS NULL AND oid NOT IN (SELECT weproxy.private_tables())
    UNION ALL
    SELECT format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', oid::regprocedure) FROM pg_proc
    WHERE pronamespace = 'weproxy'::regnamespace AND proacl IS NULL
      AND proname ~ '^(register|renew_rules_version|outdate_store|weproxy_[0-9a-f]{10})$'
  LOOP
    EXECUTE command;
  END LOOP;
END $$;

-- Also where new functions are closed to PUBLIC by default.
GRANT EXECUTE ON FUNCTION @search_functions@, weproxy.record_version, weproxy.tidy, weproxy.review_dumpers,
  weproxy.forget_dropped, weproxy.list_as_sharded TO PUBLIC;
