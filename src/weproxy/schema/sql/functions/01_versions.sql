-- How a statement's view of a space differs from a mirror's. No session setting may change what these functions find.

-- Listing a table's partitions locks them all, so this neither waits for a lock nor keeps one.
-- NULL if it would have to wait.
CREATE OR REPLACE FUNCTION weproxy.partitions(relation regclass) RETURNS oid[]
LANGUAGE plpgsql STABLE SET lock_timeout = '5ms' AS $$
DECLARE
  members oid[];
BEGIN
  BEGIN
    members := ARRAY(SELECT relid FROM pg_catalog.pg_partition_tree(relation) ORDER BY relid::oid);
    RAISE SQLSTATE 'WP000';
  EXCEPTION WHEN SQLSTATE 'WP000' OR lock_not_available THEN
    RETURN members;
  END;
END $$;

-- Differs whenever rows could have changed without a log entry (TRUNCATE, also of the log; a rewritten column; another
-- partition; a trigger that was off for a while), and is NULL while they still can. pg_relation_filenode and
-- pg_partition_tree read the current catalog, as the executor does. xmax and currtid2 show an old snapshot that a catalog
-- row has been replaced.
CREATE OR REPLACE FUNCTION weproxy.signature(space weproxy.spaces) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  logger text := weproxy.logger(space.name);
  is_partitioned boolean := pg_partition_root(space.relation) IS NOT NULL;
  members oid[] := ARRAY[space.relation];
  names name[] := ARRAY[logger || '_begin', logger || '_end', logger || '_row'];
  columns name[] := space.vector_column || weproxy.key_columns(space);
  member oid;
  signature text := concat(space.identity, ' ', array_to_string(weproxy.log_files(), ' '));
BEGIN
  IF is_partitioned THEN
    members := weproxy.partitions(space.relation);
    IF members IS NULL THEN
      RETURN NULL;
    END IF;
  END IF;
  FOREACH member IN ARRAY members LOOP
    signature := signature || (
      SELECT concat(' ', c.oid, ' ', pg_relation_filenode(c.oid))
        || (SELECT string_agg(concat(' ', xmin, ':', xmax), '' ORDER BY tgname) FROM pg_catalog.pg_trigger
            WHERE tgrelid = c.oid AND tgname = ANY (names)
            HAVING string_agg(tgenabled::text, '' ORDER BY tgname) = CASE c.oid WHEN space.relation THEN 'AAA' ELSE 'A' END)
        || (SELECT string_agg(concat(' ', attnum, ':', xmin, ':', xmax), '' ORDER BY attnum) FROM pg_catalog.pg_attribute
            WHERE attrelid = c.oid AND attname = ANY (columns) HAVING count(*) = cardinality(columns))
      FROM pg_catalog.pg_class c
      WHERE c.oid = member AND c.relpersistence = 'p' AND (c.relkind = 'p' OR c.relkind = 'r' AND NOT c.relhassubclass)
        AND (c.xmax = '0' OR currtid2('pg_catalog.pg_class', c.ctid) = c.ctid)
        AND (c.oid <> space.relation OR NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid)));
  END LOOP;
  RETURN CASE WHEN is_partitioned THEN encode(sha256(convert_to(signature, 'UTF8')), 'base64') ELSE signature END;
END $$;

-- A mirror calls this in the REPEATABLE READ transaction in which it has read the space, and gets a random token.
-- Commits become durable and are replayed in order, so whoever sees that token has all that the mirror read. Transaction
-- ids and counters could not prove that: they repeat after a failover, after a crash that loses commits, and in a clone.
CREATE OR REPLACE FUNCTION weproxy.record_version(space_id integer, follower text) RETURNS uuid
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
  INSERT INTO weproxy.mirror_versions (space, follower)
  SELECT id, record_version.follower || ' ' || session_user FROM weproxy.spaces
  WHERE id = space_id AND has_column_privilege(session_user, relation, vector_column, 'SELECT')
  RETURNING token
$$;

-- The keys whose changes the caller sees and a snapshot lacks. NULL if the log cannot tell, or if there are more than `most`.
CREATE OR REPLACE FUNCTION weproxy.logged_since(space_id integer, earlier pg_snapshot, in_all_columns boolean, most integer)
RETURNS text[] LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off AS $$
DECLARE
  logs boolean[] := CASE WHEN in_all_columns THEN '{true, false}' ELSE '{true}' END;
  running xid8[];
  keys text[];
  listed bigint;
BEGIN
  IF EXISTS (SELECT FROM weproxy.change_logs WHERE space = space_id AND of_vectors = ANY (logs) AND trimmed >= pg_snapshot_xmin(earlier)) THEN
    RETURN NULL;
  ELSIF pg_snapshot_xmin(earlier) < pg_snapshot_xmax(earlier) THEN
    running := ARRAY(SELECT pg_snapshot_xip(earlier));
  END IF;
  -- The limit counts repeated keys too, so that a huge change is not read to its end.
  SELECT coalesce(array_agg(DISTINCT key COLLATE "C"), '{}'), count(*) INTO keys, listed FROM (
    SELECT json_array_elements_text(concat('[', coalesce(entries.keys, 'null'), ']')::json) AS key FROM (
      SELECT c.keys FROM weproxy.readable_changes c WHERE space = space_id AND of_vectors = ANY (logs) AND xid >= pg_snapshot_xmax(earlier)
      UNION ALL
      SELECT c.keys FROM weproxy.readable_changes c WHERE space = space_id AND of_vectors = ANY (logs) AND xid = ANY (running)
    ) entries
    LIMIT 4 * most + 1) changed;
  RETURN CASE WHEN listed <= 4 * most AND cardinality(keys) <= most AND array_position(keys, NULL) IS NULL THEN keys END;
END $$;

-- `mirror` has a space, the tokens of some of its versions, newest first, and a signature unless a guard has checked that.
-- `token` is the first that the caller sees, and `keys` are those whose changes the caller sees and that version lacks.
-- They are NULL if the log cannot tell, if there are more than the mirror's `most`, or if the role may not read the
-- whole space. With the mirror's `all_columns`, a change to any column counts. STABLE: it shares the caller's snapshot.
CREATE OR REPLACE FUNCTION weproxy.unseen(mirror jsonb, OUT token uuid, OUT keys text[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off AS $$
DECLARE
  space_id integer := mirror ->> 'space';
  mirrored pg_snapshot;
BEGIN
  FOR i IN 0 .. coalesce(jsonb_array_length(mirror -> 'tokens'), 0) - 1 LOOP
    -- A row that another transaction has written than the one it names is a copy, from a dump or by logical replication.
    SELECT v.token, snapshot INTO token, mirrored FROM weproxy.mirror_versions v
    WHERE v.token = (mirror -> 'tokens' ->> i)::uuid AND space = space_id AND xmin = xid::xid;
    EXIT WHEN FOUND;
  END LOOP;
  PERFORM FROM weproxy.readable_spaces s
  WHERE s.id = space_id AND mirrored IS NOT NULL
    AND (NOT mirror ? 'signature' OR weproxy.signature(ROW(s.*)::weproxy.spaces) = mirror ->> 'signature');
  IF FOUND THEN
    keys := weproxy.logged_since(space_id, mirrored, mirror ? 'all_columns', (mirror ->> 'most')::integer);
  END IF;
END $$;
