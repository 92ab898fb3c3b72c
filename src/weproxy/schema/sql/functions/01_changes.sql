-- Writing the change log, and keeping it small. 01_versions.sql reads it.

-- Names a space's triggers, and its function in the schema weproxy.
CREATE OR REPLACE FUNCTION weproxy.logger(space_name text) RETURNS text
LANGUAGE sql STABLE
RETURN 'weproxy_' || left(encode(sha256(convert_to(space_name, 'UTF8')), 'hex'), 10);

-- The SQL for what one changed row adds to the log: 'v' for the log of vectors or 'o' for the other, and then its keys.
-- It runs as the schema's owner, so it must call none of a user's code, such as an `=` for a vector.
CREATE OR REPLACE FUNCTION weproxy.entry_sql(space weproxy.spaces, is_update boolean, old_row text, new_row text)
RETURNS text LANGUAGE sql STABLE
RETURN format(CASE WHEN NOT is_update THEN $sql$'v' || to_json(%6$s)::text$sql$ ELSE $sql$CASE
          WHEN %3$s <> %5$s THEN concat('v', to_json(%3$s), ',')
          WHEN $sql$ || concat(
            -- A word's position decides which of several spellings matches.
            CASE WHEN NOT space.is_attached THEN 'record_image_eq(%1$s, %2$s)' ELSE concat(
              -- From Postgres 17 on, a long vector that has stayed in its place need not be fetched.
              CASE WHEN to_regproc('pg_catalog.pg_column_toast_chunk_id') IS NOT NULL
                THEN 'pg_column_toast_chunk_id(%1$s.%4$I) = pg_column_toast_chunk_id(%2$s.%4$I) OR ' END,
              'record_image_eq(ROW(%1$s.%4$I), ROW(%2$s.%4$I))') END) || $sql$
          THEN 'o' ELSE 'v' END || to_json(%5$s)::text$sql$ END,
  old_row, new_row, weproxy.key_sql(space, old_row), space.vector_column, weproxy.key_sql(space, new_row),
  weproxy.key_sql(space, old_row, new_row));

-- A function for each space keeps its plans, and lets a table's owner write to no other space's log. PL/pgSQL sets up
-- each expression anew in each transaction, so a write of one row pays for their number and size.
--
-- It works row by row, as transition tables would spill whole rows to disk. An insert for each row is slow, so between
-- a statement's first and last trigger the keys gather in a setting, which is '-' while it has none and '.' afterwards.
-- A writer could read or change that setting. So this is only for logins with the TRIGGER privilege, who could add or
-- replace a trigger too.
CREATE OR REPLACE FUNCTION weproxy.write_logger(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  EXECUTE format($logger$
CREATE OR REPLACE FUNCTION weproxy.%1$I() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS %2$L;
REVOKE EXECUTE ON FUNCTION weproxy.%1$I FROM PUBLIC
  $logger$, weproxy.logger(space.name), format($body$
DECLARE
  entry text;
  batch text;
BEGIN
  IF TG_LEVEL = 'ROW' THEN
    -- ALTER TABLE must not fail later writes. These blocks only read, so they take no subtransaction id.
    BEGIN
      IF TG_OP = 'UPDATE' THEN
        entry := %3$s;
      ELSE
        entry := %4$s;
      END IF;
      batch := CASE WHEN has_table_privilege(session_user, TG_RELID, 'TRIGGER') THEN current_setting(%2$L, true) END;
    EXCEPTION WHEN OTHERS THEN
      BEGIN  -- a column has another type than when this session planned the above, or the login has been dropped
        EXECUTE %5$L INTO entry USING TG_OP, OLD, NEW;
      EXCEPTION WHEN OTHERS THEN  -- a column has another name
        entry := 'v';
      END;
    END;
    IF batch = '-' THEN
      batch := set_config(%2$L, entry, true);
      RETURN NULL;
    ELSIF ascii(batch) = ascii(entry) THEN
      IF octet_length(batch) < 1900 THEN  -- so that it needs no TOAST
        batch := set_config(%2$L, batch || ',' || substr(entry, 2), true);
        RETURN NULL;
      END IF;
      PERFORM set_config(%2$L, entry, true);
      entry := batch;
    END IF;
  ELSIF TG_WHEN = 'BEFORE' THEN
    batch := CASE WHEN coalesce(current_setting(%2$L, true), '') IN ('', '.') THEN set_config(%2$L, '-', true) END;
    RETURN NULL;
  ELSE
    entry := current_setting(%2$L, true);
    batch := set_config(%2$L, '.', true);
    IF entry IN ('-', '.') THEN
      RETURN NULL;
    -- It is empty if another trigger has reset all settings.
    ELSIF (entry <> '' AND has_table_privilege(to_regrole(quote_ident(current_setting('session_authorization'))), TG_RELID, 'TRIGGER'))
      IS NOT TRUE THEN
      entry := 'v';
    END IF;
  END IF;
  IF current_setting('weproxy.unlisted', true) <> '' THEN
    IF weproxy.is_unlisted(%1$s, entry ^@ 'v') THEN
      RETURN NULL;
    END IF;
  END IF;
  INSERT INTO weproxy.changes (space, of_vectors, keys) VALUES (%1$s, entry ^@ 'v', nullif(substr(entry, 2), ''));
  -- About once in 32 kB of log. random() would disturb a user's seeded sequence.
  IF hashtext(concat(pg_current_xact_id(), entry) COLLATE "C") & 32767 < weproxy.entry_bytes(entry) THEN
    PERFORM weproxy.limit_log(%1$s, entry ^@ 'v');
  END IF;
  RETURN NULL;
END
$body$, space.id, 'weproxy.batch_' || space.id,
    weproxy.entry_sql(space, true, 'OLD', 'NEW'), weproxy.entry_sql(space, false, 'OLD', 'NEW'),
    format($sql$SELECT CASE $1 WHEN 'UPDATE' THEN %s ELSE %s END$sql$,
           weproxy.entry_sql(space, true, '($2)', '($3)'), weproxy.entry_sql(space, false, '($2)', '($3)'))));
END $$;

-- The statements that start logging a space's changes, for its table's owner to run. The triggers depend on no column,
-- so they hinder no ALTER TABLE. Partitions inherit only the row trigger, and logical replication fires no other; it
-- then logs each row by itself. Its arguments are for weproxy.adopt_orphans.
CREATE OR REPLACE FUNCTION weproxy.triggers(space weproxy.spaces) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN format(
$sql$CREATE OR REPLACE TRIGGER %2$s_begin BEFORE INSERT OR UPDATE OR DELETE ON %1$s EXECUTE FUNCTION weproxy.%2$s();
CREATE OR REPLACE TRIGGER %2$s_end AFTER INSERT OR UPDATE OR DELETE ON %1$s EXECUTE FUNCTION weproxy.%2$s();
CREATE OR REPLACE TRIGGER %2$s_row AFTER INSERT OR UPDATE OR DELETE ON %1$s
  FOR EACH ROW EXECUTE FUNCTION weproxy.%2$s(%3$s);
ALTER TABLE %1$s ENABLE ALWAYS TRIGGER %2$s_begin, ENABLE ALWAYS TRIGGER %2$s_end, ENABLE ALWAYS TRIGGER %2$s_row;$sql$,
    space.relation, weproxy.logger(space.name),
    (SELECT string_agg(quote_literal(name), ', ') FROM unnest(ARRAY[space.key_column, space.vector_column] || space.more_key_columns) name));
END $$;

-- Starts logging a space's changes. On another role's table, that takes its owner's `weproxy attach`.
CREATE OR REPLACE FUNCTION weproxy.track(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weproxy.write_logger(space);
  IF (SELECT pg_has_role(relowner, 'USAGE') AND has_schema_privilege(relnamespace, 'USAGE')
      FROM pg_class WHERE oid = space.relation) THEN
    EXECUTE weproxy.triggers(space);
  END IF;
END $$;

-- Removes a space's logger, triggers and log. Dropping the triggers locks the user's table, so the bulk goes first.
CREATE OR REPLACE FUNCTION weproxy.stop_logging(logged weproxy.spaces) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  running xid8 := pg_snapshot_xmin(pg_current_snapshot());
BEGIN
  DELETE FROM weproxy.mirror_versions WHERE space = logged.id;
  DELETE FROM weproxy.changes WHERE space = logged.id;
  EXECUTE format('DROP FUNCTION IF EXISTS weproxy.%I CASCADE', weproxy.logger(logged.name));
  DELETE FROM weproxy.changes WHERE space = logged.id AND of_vectors IN (false, true) AND xid >= running;
  DELETE FROM weproxy.change_logs WHERE space = logged.id;
END $$;

-- With its row's header and its place in the index.
CREATE OR REPLACE FUNCTION weproxy.entry_bytes(keys text) RETURNS integer
LANGUAGE sql IMMUTABLE
RETURN 80 + coalesce(octet_length(keys), 0);

-- A log may hold the key of every row of its table, and a megabyte more. Past that, a new copy is as quick.
CREATE OR REPLACE FUNCTION weproxy.most_log_bytes(space_id integer) RETURNS bigint
LANGUAGE sql STABLE
RETURN (  -- pg_partition_tree would lock the partitions
  WITH RECURSIVE members (member) AS (
    SELECT relation::oid FROM weproxy.spaces WHERE id = space_id
    UNION ALL SELECT inhrelid FROM pg_catalog.pg_inherits JOIN members ON inhparent = member)
  SELECT 1e6 + 50 * coalesce(sum(greatest(reltuples, 0)), 0)
  FROM members JOIN pg_catalog.pg_class ON oid = member WHERE relkind = 'r');

-- Forgets a log's oldest entries once it is past its size, a few at a time, as a user's write may be paying for it.
-- It never waits or fails. So it leaves out SERIALIZABLE transactions, which reading the log would bring into conflict.
CREATE OR REPLACE FUNCTION weproxy.trim_changes(space_id integer, keep bigint DEFAULT NULL, for_vectors boolean DEFAULT true)
RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
  running xid8 := pg_snapshot_xmin(pg_current_snapshot());
  log weproxy.change_logs;
  freed bigint;
  newest xid8;
BEGIN
  IF current_setting('transaction_isolation') = 'serializable'
    OR NOT pg_try_advisory_xact_lock(hashtext('weproxy.trim ' || for_vectors), space_id) THEN
    RETURN;
  END IF;
  -- A row that names a future transaction was restored from another cluster's dump.
  SELECT * INTO log FROM weproxy.change_logs
  WHERE space = space_id AND of_vectors = for_vectors AND counted <= pg_snapshot_xmax(pg_current_snapshot())
  ORDER BY trimmed DESC LIMIT 1;
  IF NOT FOUND THEN
    log := (space_id, for_vectors, '0'::xid8, '0'::xid8, 0::bigint, 0::bigint);
  ELSIF log.counted >= running AND log.bytes <= coalesce(keep, log.most_bytes) THEN
    RETURN;
  END IF;
  log.bytes := log.bytes + (SELECT coalesce(sum(weproxy.entry_bytes(keys)), 0) FROM weproxy.changes
                            WHERE space = space_id AND of_vectors = for_vectors AND xid >= log.counted AND xid < running);
  log.counted := greatest(log.counted, running);
  IF log.bytes > coalesce(keep, log.most_bytes) THEN
    log.most_bytes := weproxy.most_log_bytes(space_id);
  END IF;
  IF log.bytes > coalesce(keep, log.most_bytes) THEN
    WITH oldest AS (
      SELECT ctid, sum(weproxy.entry_bytes(keys)) OVER (ORDER BY xid ROWS UNBOUNDED PRECEDING) - weproxy.entry_bytes(keys) AS before
      FROM weproxy.changes WHERE space = space_id AND of_vectors = for_vectors AND xid < log.counted ORDER BY xid LIMIT 2000
    ), deleted AS (
      DELETE FROM weproxy.changes
      WHERE ctid = ANY (ARRAY(SELECT ctid FROM oldest WHERE before < log.bytes - coalesce(keep, log.most_bytes - 100000)))
      RETURNING xid, keys)
    SELECT sum(weproxy.entry_bytes(keys)), max(xid) INTO freed, newest FROM deleted;
    log.bytes := coalesce(log.bytes - freed, 0);
    log.trimmed := greatest(log.trimmed, newest);
  END IF;
  DELETE FROM weproxy.change_logs WHERE space = space_id AND of_vectors = for_vectors;
  INSERT INTO weproxy.change_logs VALUES (log.*);
-- Under REPEATABLE READ, another writer may have trimmed meanwhile. Advisory locks may have been revoked.
EXCEPTION WHEN serialization_failure OR insufficient_privilege THEN
END $$;

-- A writer's share of the upkeep. If the log has been trimmed past every mirror, as when no proxy runs, keys are of no
-- use to anyone. The transaction then logs that any row may have changed, and nothing more.
CREATE OR REPLACE FUNCTION weproxy.limit_log(space_id integer, for_vectors boolean) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
  place tid;
BEGIN
  PERFORM weproxy.trim_changes(space_id, NULL, for_vectors);
  INSERT INTO weproxy.changes (space, of_vectors)
  SELECT space, of_vectors FROM weproxy.change_logs log
  WHERE space = space_id AND of_vectors = for_vectors AND trimmed > '0'
    AND NOT EXISTS (SELECT FROM weproxy.mirror_versions v WHERE v.space = space_id AND v.xid > log.trimmed)
  LIMIT 1 RETURNING ctid INTO place;
  IF FOUND THEN
    PERFORM set_config('weproxy.unlisted', concat(current_setting('weproxy.unlisted', true), place, ' '), true);
  END IF;
END $$;

-- Whether the transaction has logged that any row may have changed. The setting only says where to look, as anyone can
-- write it.
CREATE OR REPLACE FUNCTION weproxy.is_unlisted(space_id integer, for_vectors boolean) RETURNS boolean
LANGUAGE plpgsql SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_indexscan = off
SET enable_bitmapscan = off SET enable_tidscan = on SET jit = off AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM weproxy.changes WHERE ctid = ANY (string_to_array(rtrim(current_setting('weproxy.unlisted')), ' ')::tid[])
      AND space = space_id AND of_vectors = for_vectors AND xid = pg_current_xact_id() AND keys IS NULL);
END $$;

-- A proxy's share of the upkeep, for one space or for all. Any role may do it.
CREATE OR REPLACE FUNCTION weproxy.tidy(space_id integer DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  tidied integer;
BEGIN
  FOR tidied IN SELECT id FROM weproxy.spaces WHERE id = space_id OR space_id IS NULL LOOP
    CONTINUE WHEN NOT pg_try_advisory_xact_lock(hashtext('weproxy.tidy'), tidied);
    -- Committed rows that name a future transaction were restored from another cluster's dump.
    DELETE FROM weproxy.changes WHERE space = tidied AND of_vectors IN (false, true)
      AND xid >= (SELECT pg_snapshot_xmax(pg_current_snapshot())) AND xid IS DISTINCT FROM pg_current_xact_id_if_assigned();
    PERFORM weproxy.trim_changes(tidied, NULL, true), weproxy.trim_changes(tidied, NULL, false);
    -- A version that was replaced stays a while, for the searches that are under way.
    DELETE FROM weproxy.mirror_versions WHERE token IN (
      SELECT token FROM (
        SELECT *, xmin, lead(recorded_at) OVER (PARTITION BY follower ORDER BY xid) AS replaced_at
        FROM weproxy.mirror_versions WHERE space = tidied) v
      WHERE follower IS NOT NULL AND replaced_at < now() - interval '5 minutes' OR v.xmin <> xid::xid
        OR xid < (SELECT max(trimmed) FROM weproxy.change_logs WHERE space = tidied AND of_vectors));
  END LOOP;
END $$;
