-- The change log, from which mirrors catch up and statements learn what a mirror lacks.

-- Names a space's triggers, and its function in the schema weproxy.
CREATE OR REPLACE FUNCTION weproxy.logger(space_name text) RETURNS text
LANGUAGE sql STABLE
RETURN 'weproxy_' || left(encode(sha256(convert_to(space_name, 'UTF8')), 'hex'), 10);

-- A function for each space keeps its plans, and lets a table's owner write to no other space's log.
CREATE OR REPLACE FUNCTION weproxy.write_logger(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  EXECUTE format($logger$
CREATE OR REPLACE FUNCTION weproxy.%1$I() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %2$L;
REVOKE EXECUTE ON FUNCTION weproxy.%1$I FROM PUBLIC
  $logger$, weproxy.logger(space.name), format($body$
DECLARE
  most CONSTANT integer := 20000;
  changed text[];
BEGIN
  -- A renamed key must not fail the write. This block only reads, so it takes no subtransaction id.
  -- It must run none of a user's code: hence concat and no cast, and no view in the place of a transition table.
  BEGIN
    IF TG_LEVEL = 'ROW' THEN
      changed := CASE TG_OP WHEN 'INSERT' THEN ARRAY[concat(NEW.%2$I)] WHEN 'DELETE' THEN ARRAY[concat(OLD.%2$I)]
                            ELSE ARRAY[concat(OLD.%2$I), concat(NEW.%2$I)] END;
    ELSIF coalesce(to_regclass('weproxy_old'), to_regclass('weproxy_new')) IS NOT NULL THEN
      changed := NULL;
    ELSIF TG_OP = 'INSERT' THEN
      changed := ARRAY(SELECT concat(weproxy_new.%2$I) FROM weproxy_new LIMIT most + 1);
    ELSIF TG_OP = 'DELETE' THEN
      changed := ARRAY(SELECT concat(weproxy_old.%2$I) FROM weproxy_old LIMIT most + 1);
    ELSE
      changed := ARRAY((SELECT concat(weproxy_old.%2$I) FROM weproxy_old LIMIT most + 1)
                 UNION (SELECT concat(weproxy_new.%2$I) FROM weproxy_new LIMIT most + 1));
    END IF;
  EXCEPTION WHEN OTHERS THEN
    changed := NULL;
  END;
  IF changed IS DISTINCT FROM '{}' THEN
    INSERT INTO weproxy.changes (space, keys) VALUES (%1$s, CASE WHEN cardinality(changed) <= most THEN changed END);
    -- Writers trim now and then, so that the log stays bounded while no proxy runs.
    IF hashtext(concat(pg_current_xact_id(), changed[1]) COLLATE "C") %% 512 = 0 THEN
      PERFORM weproxy.trim_changes(%1$s);
    END IF;
  END IF;
  RETURN NULL;
END
$body$, space.id, space.key_column));
END $$;

-- The statements that start logging a space's changes, for its table's owner to run.
CREATE OR REPLACE FUNCTION weproxy.triggers(space weproxy.spaces) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  -- Partitions inherit only row triggers, and logical replication fires no others.
  RETURN format(CASE WHEN (SELECT relkind FROM pg_class WHERE oid = space.relation) = 'p' THEN
$sql$CREATE OR REPLACE TRIGGER %2$s_row AFTER INSERT OR UPDATE OR DELETE ON %1$s
  FOR EACH ROW EXECUTE FUNCTION weproxy.%2$s();
ALTER TABLE %1$s ENABLE ALWAYS TRIGGER %2$s_row;$sql$
  ELSE
$sql$CREATE OR REPLACE TRIGGER %2$s_insert AFTER INSERT ON %1$s
  REFERENCING NEW TABLE weproxy_new EXECUTE FUNCTION weproxy.%2$s();
CREATE OR REPLACE TRIGGER %2$s_update AFTER UPDATE ON %1$s
  REFERENCING OLD TABLE weproxy_old NEW TABLE weproxy_new EXECUTE FUNCTION weproxy.%2$s();
CREATE OR REPLACE TRIGGER %2$s_delete AFTER DELETE ON %1$s
  REFERENCING OLD TABLE weproxy_old EXECUTE FUNCTION weproxy.%2$s();
CREATE OR REPLACE TRIGGER %2$s_replica AFTER INSERT OR UPDATE OR DELETE ON %1$s
  FOR EACH ROW EXECUTE FUNCTION weproxy.%2$s();
ALTER TABLE %1$s ENABLE REPLICA TRIGGER %2$s_replica;$sql$
  END, space.relation, weproxy.logger(space.name));
END $$;

-- Starts logging a loaded space's changes.
CREATE OR REPLACE FUNCTION weproxy.track(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  INSERT INTO weproxy.change_horizons VALUES (space.id) ON CONFLICT DO NOTHING;
  PERFORM weproxy.write_logger(space);
  EXECUTE weproxy.triggers(space);
END $$;

SELECT weproxy.track(s) FROM weproxy.spaces s JOIN pg_class c ON c.oid = relation
WHERE NOT is_attached AND to_regproc('weproxy.' || weproxy.logger(name)) IS NULL;
SELECT weproxy.write_logger(s) FROM weproxy.spaces s;

-- Forgets all but the newest changes, a few at a time, as a user's write pays for it. It never waits,
-- and cannot cause a serialization failure.
CREATE OR REPLACE FUNCTION weproxy.trim_changes(space_id integer, keep integer DEFAULT 10000) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  horizon xid8;
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    RETURN;
  END IF;
  SELECT least(oldest, pg_snapshot_xmin(pg_current_snapshot())) INTO horizon
  FROM weproxy.changes WHERE space = space_id ORDER BY xid DESC OFFSET keep LIMIT 1;
  PERFORM FROM weproxy.change_horizons WHERE space = space_id AND trimmed <= horizon FOR UPDATE SKIP LOCKED;
  IF FOUND AND pg_try_advisory_xact_lock(hashtext('weproxy.trim'), space_id) THEN
    DELETE FROM weproxy.changes WHERE ctid = ANY (ARRAY(
      SELECT ctid FROM weproxy.changes WHERE space = space_id AND xid < horizon ORDER BY xid LIMIT 4000));
    UPDATE weproxy.change_horizons SET trimmed = horizon WHERE space = space_id;
  END IF;
END $$;

-- Keeps the log whole until the transaction ends, for a mirror that takes long to build.
CREATE OR REPLACE FUNCTION weproxy.hold_changes(space_id integer) RETURNS boolean
LANGUAGE sql
RETURN pg_try_advisory_xact_lock_shared(hashtext('weproxy.trim'), space_id);

-- Listing them locks them all, so this neither waits for a lock nor keeps one. NULL if it would have to wait.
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

-- Differs whenever rows could have changed without a log entry (TRUNCATE, a rewritten column, another partition, a
-- trigger that was off for a while), and is NULL while they still can. pg_relation_filenode and pg_partition_tree read
-- the current catalog, as the executor does. xmax and currtid2 show an old snapshot that a catalog row has been replaced.
CREATE OR REPLACE FUNCTION weproxy.shape(space weproxy.spaces) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  logger text := weproxy.logger(space.name);
  is_partitioned boolean := pg_partition_root(space.relation) IS NOT NULL;
  members oid[] := ARRAY[space.relation];
  names name[] := ARRAY[logger || '_delete', logger || '_insert', logger || '_replica', logger || '_update'];
  modes text := 'OORO';
  member oid;
  shape text := space.identity;
BEGIN
  IF is_partitioned THEN
    members := weproxy.partitions(space.relation);
    IF members IS NULL THEN
      RETURN NULL;
    END IF;
    names := ARRAY[logger || '_row'];
    modes := 'A';
  END IF;
  FOREACH member IN ARRAY members LOOP
    shape := shape || (
      SELECT concat(' ', c.oid, ' ', pg_relation_filenode(c.oid))
        || (SELECT string_agg(concat(' ', xmin, ':', xmax), '' ORDER BY tgname) FROM pg_catalog.pg_trigger
            WHERE tgrelid = c.oid AND tgname = ANY (names) HAVING string_agg(tgenabled::text, '' ORDER BY tgname) = modes)
        || (SELECT string_agg(concat(' ', attnum, ':', xmin, ':', xmax), '' ORDER BY attnum) FROM pg_catalog.pg_attribute
            WHERE attrelid = c.oid AND attname IN (space.key_column, space.vector_column) HAVING count(*) = 2)
      FROM pg_catalog.pg_class c
      WHERE c.oid = member AND c.relpersistence = 'p' AND (c.relkind = 'p' OR c.relkind = 'r' AND NOT c.relhassubclass)
        AND (c.xmax = '0' OR currtid2('pg_catalog.pg_class', c.ctid) = c.ctid)
        AND (c.oid <> space.relation OR NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid)));
  END LOOP;
  RETURN CASE WHEN is_partitioned THEN encode(sha256(convert_to(shape, 'UTF8')), 'base64') ELSE shape END;
END $$;

-- The keys whose changes the caller sees and a mirror taken at `snapshot` does not. NULL if the log cannot tell, if
-- there are more than `most`, or if the role may not read the whole space. STABLE: it shares the caller's snapshot.
-- Its fixed search_path also keeps its plans, which a call under another path would throw away.
CREATE OR REPLACE FUNCTION weproxy.unseen(
  space_id integer, snapshot pg_snapshot, tick_at_least bigint, mirror_shape text, most integer
) RETURNS text[]
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off SET row_security = on AS $$
DECLARE
  changed text[];
BEGIN
  PERFORM FROM weproxy.readable_spaces s JOIN weproxy.change_horizons h ON h.space = s.id
  WHERE s.id = space_id AND s.tick >= tick_at_least AND h.trimmed <= pg_snapshot_xmin(snapshot)
    AND weproxy.shape(ROW(s.*)::weproxy.spaces) = mirror_shape;
  IF NOT FOUND THEN
    RETURN NULL;
  END IF;
  changed := ARRAY(
    SELECT DISTINCT unnest(coalesce(keys, '{NULL}')) FROM (
      SELECT keys FROM weproxy.changes WHERE space = space_id AND xid >= pg_snapshot_xmax(snapshot)
      UNION ALL
      SELECT keys FROM weproxy.changes WHERE space = space_id AND xid = ANY (ARRAY(SELECT pg_snapshot_xip(snapshot)))
    ) entries
    LIMIT most + 1);
  RETURN CASE WHEN cardinality(changed) <= most AND array_position(changed, NULL) IS NULL THEN changed END;
END $$;

-- A digest of the changes that a snapshot had seen. A copy of the database, or one restored to an earlier time, can
-- have the same shape and reuse transaction ids, so a mirror's files count only if this is still what it was.
CREATE OR REPLACE FUNCTION weproxy.history(space_id integer, snapshot pg_snapshot) RETURNS text
LANGUAGE sql STABLE SET row_security = on
RETURN (SELECT coalesce(sum(hashtextextended(concat(xid, keys, extract(epoch FROM logged_at)), 0)), 0)::text FROM weproxy.changes
        WHERE space = space_id AND pg_visible_in_snapshot(xid, snapshot));

-- A mirror commits a tick after taking its snapshot, so whoever sees that tick sees all that the mirror holds.
-- Comparing snapshots would not do: on a standby, pg_current_snapshot() omits running transactions.
CREATE OR REPLACE FUNCTION weproxy.tick(space_id integer) RETURNS bigint
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  next_tick bigint;
BEGIN
  UPDATE weproxy.spaces SET tick = tick + 1
  WHERE id = space_id AND has_column_privilege(session_user, relation, vector_column, 'SELECT')
  RETURNING tick INTO next_tick;
  IF FOUND THEN
    -- A committed row that names a future transaction was restored from another cluster's dump.
    DELETE FROM weproxy.changes WHERE space = space_id AND xid >= (SELECT pg_snapshot_xmax(pg_current_snapshot()));
    UPDATE weproxy.change_horizons SET trimmed = '0'
    WHERE space = space_id AND trimmed > pg_snapshot_xmax(pg_current_snapshot());
    IF next_tick % 64 = 0 THEN  -- the writers may all be stricter than READ COMMITTED
      PERFORM weproxy.trim_changes(space_id);
    END IF;
  END IF;
  RETURN next_tick;
END $$;
