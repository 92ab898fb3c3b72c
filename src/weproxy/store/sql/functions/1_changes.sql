-- The change log, from which mirrors catch up and statements learn what a mirror lacks.

-- Trigger arguments: the space's id and its key column.
CREATE OR REPLACE FUNCTION weproxy.log_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  most CONSTANT integer := 20000;
  changed text[];
BEGIN
  BEGIN  -- A renamed key must not fail the write. This block only reads, so it takes no subtransaction id.
    EXECUTE format('SELECT ARRAY(%s LIMIT $3)', format(CASE
      WHEN TG_LEVEL = 'ROW' THEN 'SELECT k FROM unnest(ARRAY[($1).%1$I, ($2).%1$I]::text[]) k WHERE k IS NOT NULL'
      WHEN TG_OP = 'INSERT' THEN 'SELECT %1$I::text FROM new_rows'
      WHEN TG_OP = 'DELETE' THEN 'SELECT %1$I::text FROM old_rows'
      ELSE 'SELECT %1$I::text FROM old_rows UNION SELECT %1$I::text FROM new_rows'
    END, TG_ARGV[1]))
    INTO changed USING OLD, NEW, most + 1;
  EXCEPTION WHEN OTHERS THEN
    changed := NULL;
  END;
  IF changed IS DISTINCT FROM '{}' THEN
    INSERT INTO weproxy.changes (space, keys)
    VALUES (TG_ARGV[0]::integer, CASE WHEN cardinality(changed) <= most THEN changed END);
    -- Writers trim now and then, so that the log stays bounded while no proxy runs.
    IF hashtext(pg_current_xact_id()::text) % 256 = 0 AND TG_LEVEL = 'STATEMENT' THEN
      PERFORM weproxy.trim_changes(TG_ARGV[0]::integer);
    END IF;
  END IF;
  RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION weproxy.log_change FROM PUBLIC;

-- Forgets all but the newest changes. It never waits, and cannot cause a serialization failure.
CREATE OR REPLACE FUNCTION weproxy.trim_changes(space_id integer, keep integer DEFAULT 10000) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  horizon xid8;
BEGIN
  IF current_setting('transaction_isolation') <> 'read committed' THEN
    RETURN;
  END IF;
  SELECT least(xid, pg_snapshot_xmin(pg_current_snapshot())) INTO horizon
  FROM weproxy.changes WHERE space = space_id ORDER BY xid DESC OFFSET keep LIMIT 1;
  PERFORM FROM weproxy.change_horizons WHERE space = space_id AND trimmed < horizon FOR UPDATE SKIP LOCKED;
  IF FOUND THEN
    DELETE FROM weproxy.changes WHERE space = space_id AND xid < horizon;
    UPDATE weproxy.change_horizons SET trimmed = horizon WHERE space = space_id;
  END IF;
END $$;

-- Starts logging a space's changes.
CREATE OR REPLACE FUNCTION weproxy.track(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  INSERT INTO weproxy.change_horizons VALUES (space.id);
  -- The row trigger is for logical replication, which fires no statement triggers.
  EXECUTE format($sql$
    CREATE TRIGGER weproxy_insert AFTER INSERT ON %1$s REFERENCING NEW TABLE new_rows EXECUTE FUNCTION %2$s;
    CREATE TRIGGER weproxy_update AFTER UPDATE ON %1$s REFERENCING OLD TABLE old_rows NEW TABLE new_rows
      EXECUTE FUNCTION %2$s;
    CREATE TRIGGER weproxy_delete AFTER DELETE ON %1$s REFERENCING OLD TABLE old_rows EXECUTE FUNCTION %2$s;
    CREATE TRIGGER weproxy_replica AFTER INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW EXECUTE FUNCTION %2$s;
    ALTER TABLE %1$s ENABLE REPLICA TRIGGER weproxy_replica
  $sql$, space.relation, format('weproxy.log_change(%L, %L)', space.id, space.key_column));
END $$;

-- Differs whenever rows could have changed without a log entry (TRUNCATE, a rewritten column, a trigger that was off
-- for a while), and is NULL while they still can. pg_relation_filenode reads the current catalog, as the executor
-- does, and xmax and currtid2 show an old snapshot that a catalog row has since been replaced.
CREATE OR REPLACE FUNCTION weproxy.shape(space weproxy.spaces) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT concat_ws(' ', space.identity, c.oid, pg_relation_filenode(c.oid), '')
      || (SELECT string_agg(xmin::text, ',' ORDER BY tgname) FROM pg_catalog.pg_trigger
          WHERE tgrelid = c.oid AND tgname IN ('weproxy_insert', 'weproxy_update', 'weproxy_delete', 'weproxy_replica')
            AND tgenabled = CASE tgname WHEN 'weproxy_replica' THEN 'R' ELSE 'O' END::"char"
          HAVING count(*) = 4)
      || (SELECT string_agg(concat(' ', attnum, ':', xmin, ':', xmax), '' ORDER BY attnum) FROM pg_catalog.pg_attribute
          WHERE attrelid = c.oid AND attname IN (space.key_column, space.vector_column)
          HAVING count(*) = 2)
    FROM pg_catalog.pg_class c
    WHERE c.oid = space.relation AND c.relpersistence = 'p' AND NOT c.relhassubclass AND NOT c.relispartition
      AND (c.xmax = '0' OR currtid2('pg_catalog.pg_class', c.ctid) = c.ctid)
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_inherits WHERE inhrelid = c.oid));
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
  END IF;
  RETURN next_tick;
END $$;
