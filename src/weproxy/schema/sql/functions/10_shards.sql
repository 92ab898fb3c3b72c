-- Columns whose table has foreign partitions. operators/pgvector/shards.py rewrites their searches.

-- Lists a column, or takes it off the list, for a table's owner who need not own this schema.
CREATE OR REPLACE FUNCTION weproxy.list_as_sharded(attached regclass, vectors name, is_listed boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT EXISTS (SELECT FROM pg_class WHERE oid IN (attached, 'weproxy.spaces'::regclass)
                                        AND pg_has_role(session_user, relowner, 'MEMBER')) THEN
    RAISE insufficient_privilege USING MESSAGE = format('only the owner of %s can attach or detach its columns', attached);
  END IF;
  DELETE FROM weproxy.sharded_columns WHERE (relation, vector_column) = (attached, vectors);
  INSERT INTO weproxy.sharded_columns SELECT attached, vectors WHERE is_listed;
END $$;

-- The partitions that hold a table's rows: each one's own name, its full name, whether naming it gives the role what
-- it would get through the table, and whether it can be sent a distance.
-- They stay locked, so the names keep their meaning until the statement has run.
-- The names come from Postgres's caches, as an old snapshot would lack a new partition.
CREATE OR REPLACE FUNCTION weproxy.shards(named bytea) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
DECLARE
  sharded regclass := to_regclass(weproxy.decoded(named));
BEGIN
  RETURN weproxy.encoded((
    SELECT coalesce(json_agg(json_build_array(
      names[2], format('%I.%I', VARIADIC names),
      has_table_privilege(sharded, 'SELECT') AND NOT row_security_active(sharded)
        AND has_schema_privilege(names[1], 'USAGE') AND has_table_privilege(relid, 'SELECT') AND NOT row_security_active(relid),
      NOT EXISTS (SELECT FROM pg_catalog.pg_foreign_table JOIN pg_catalog.pg_foreign_server s ON s.oid = ftserver
                  WHERE ftrelid = relid AND concat(srvoptions) !~ 'extensions=[^=]*vector'))), '[]')
    FROM pg_catalog.pg_partition_tree(sharded),
         pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::regclass, relid, 0) address (kind, names)
    WHERE isleaf));
END $$;
