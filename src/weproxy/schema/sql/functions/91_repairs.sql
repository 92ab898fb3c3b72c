-- Mending what a restore or a migration leaves.

-- The loggers and matchers that belong to no space.
CREATE OR REPLACE FUNCTION weproxy.orphans() RETURNS regproc[]
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
  SELECT ARRAY(
    SELECT oid::regproc FROM pg_proc
    WHERE pronamespace = 'weproxy'::regnamespace AND proname ~ '^(weproxy_[0-9a-f]{10}|match_[0-9]+)$'
      AND proname NOT IN (SELECT unnest(ARRAY[weproxy.logger(name), 'match_' || id]) FROM weproxy.spaces))
$$;

-- A dump of the schema alone has the spaces' tables, loggers and triggers, but not their rows in weproxy.spaces.
-- Those get new rows. A logger must not outlive its row, or it would write to the log of the next space with its number.
CREATE OR REPLACE FUNCTION weproxy.adopt_orphans() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  orphans regproc[];
  adopted weproxy.spaces[];
  orphan regproc;
  unlisted regclass;
BEGIN
  IF weproxy.orphans() = '{}' THEN
    RETURN;
  END IF;
  LOCK weproxy.spaces IN SHARE ROW EXCLUSIVE MODE;
  orphans := weproxy.orphans();
  WITH candidates (name, relation, key_column, more_key_columns, vector_column, is_attached) AS (
    SELECT name, tgrelid, arguments[1], arguments[3 : tgnargs], arguments[2], true
    FROM pg_trigger, LATERAL (SELECT ARRAY(  -- each argument ends with a zero byte
           SELECT convert_from(decode(argument[1], 'hex'), getdatabaseencoding())
           FROM regexp_matches(encode(tgargs, 'hex'), '((?:[1-9a-f].|0[1-9a-f])*)00', 'g') argument)) given (arguments),
         weproxy.column_name(tgrelid, arguments[2]) name
    WHERE tgfoid = ANY (orphans) AND tgparentid = 0 AND tgnargs >= 2 AND tgname = weproxy.logger(name) || '_row'
    UNION
    SELECT substr(relname, 7), c.oid, 'word', '{}', 'embedding', false
    FROM pg_class c JOIN pg_index ON indrelid = c.oid JOIN pg_depend ON classid = 'pg_class'::regclass AND objid = indexrelid
    WHERE relnamespace = 'weproxy'::regnamespace AND starts_with(relname, 'space_') AND refobjid = 'weproxy.spelling'::regproc
      AND NOT EXISTS (SELECT FROM weproxy.spaces WHERE relation = c.oid)
  ), added AS (
    INSERT INTO weproxy.spaces (name, relation, key_column, more_key_columns, vector_column, is_attached, dimensions, contents)
    SELECT candidates.*, CASE WHEN is_text THEN 0 ELSE greatest(atttypmod, 1) END, CASE WHEN is_text THEN 'texts' ELSE 'vectors' END
    FROM candidates JOIN pg_attribute ON attrelid = relation AND attname = vector_column,
      LATERAL (SELECT weproxy.vector_type(relation, vector_column) IS NULL) typed (is_text)
    ORDER BY name ON CONFLICT DO NOTHING RETURNING spaces AS space)
  SELECT array_agg(space) INTO adopted FROM added;
  FOREACH orphan IN ARRAY orphans LOOP
    CONTINUE WHEN orphan IN (SELECT to_regproc('weproxy.' || weproxy.logger(name)) FROM unnest(adopted));
    EXECUTE format('DROP FUNCTION %s CASCADE', orphan);
  END LOOP;
  FOR unlisted IN  -- the tables of stores, which applying the rules makes anew
    SELECT oid FROM pg_class WHERE relnamespace = 'weproxy'::regnamespace AND relname ~ '^values_[0-9]+$'
      AND oid NOT IN (SELECT relation FROM weproxy.spaces)
  LOOP
    EXECUTE format('DROP TABLE %s CASCADE', unlisted);
  END LOOP;
  PERFORM weproxy.write_logger(s) FROM unnest(adopted) s WHERE to_regproc('weproxy.' || weproxy.logger(name)) IS NOT NULL;
  PERFORM weproxy.write_matcher(s) FROM unnest(adopted) s WHERE NOT is_attached;
  DELETE FROM weproxy.changes WHERE space NOT IN (SELECT id FROM weproxy.spaces EXCEPT SELECT id FROM unnest(adopted));
  DELETE FROM weproxy.change_logs WHERE space NOT IN (SELECT id FROM weproxy.spaces EXCEPT SELECT id FROM unnest(adopted));
END $$;

-- Every command that the schema's owner runs starts with this. It writes nothing where nothing is amiss.
CREATE OR REPLACE FUNCTION weproxy.repair() RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT pg_try_advisory_xact_lock(hashtext('weproxy.repair')) THEN  -- another command is at it
    RETURN;
  END IF;
  IF (SELECT array_agg((version, functions_digest)::text) FROM weproxy.schema_version)
    IS DISTINCT FROM ARRAY[(@version@, '@digest@')::text] THEN
    DELETE FROM weproxy.schema_version WHERE true;
    INSERT INTO weproxy.schema_version VALUES (@version@, '@digest@');
  END IF;
  IF (SELECT count(*) FROM weproxy.rules_version) <> 1 THEN
    DELETE FROM weproxy.rules_version WHERE true;
    INSERT INTO weproxy.rules_version VALUES (gen_random_uuid());
  END IF;
  PERFORM weproxy.adopt_orphans();
  -- ENABLE TRIGGER ALL, which pg_restore --disable-triggers ends with, keeps ours from firing for replication.
  PERFORM weproxy.track(s) FROM weproxy.spaces s
  WHERE to_regproc('weproxy.' || weproxy.logger(name)) IS NULL OR EXISTS (
    SELECT FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
    WHERE tgrelid = relation AND tgname = weproxy.logger(name) || '_row' AND tgenabled = 'O' AND pg_has_role(relowner, 'USAGE'));
  CALL weproxy.pin_columns();
  PERFORM weproxy.restore_privileges();
  PERFORM weproxy.admit_dumpers();
END $$;

SELECT weproxy.write_logger(s) FROM weproxy.spaces s WHERE to_regproc('weproxy.' || weproxy.logger(name)) IS NOT NULL;

-- The marker says whose functions these are. Unlike a row, it is in every dump, and every role can see it in the catalog.
-- Its text names the surroundings that they were written for.
DO $$
DECLARE
  marker regproc;
BEGIN
  FOR marker IN SELECT oid FROM pg_catalog.pg_proc WHERE pronamespace = 'weproxy'::regnamespace AND proname ~ '^release_[0-9]+_' LOOP
    EXECUTE format('DROP FUNCTION %s', marker);
  END LOOP;
  EXECUTE format('CREATE FUNCTION weproxy.@marker@() RETURNS text LANGUAGE sql AS %L', @surroundings@);
END $$;
