-- How a pgvector search takes its hint: for each query vector, some keys and a distance that no other row is within.

-- How a client sees the attached columns that its statement may search. See weproxy.survey for the form of messages.
CREATE OR REPLACE FUNCTION weproxy.survey_columns(request bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET row_security = on SET jit = off AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  wanted jsonb;
  space weproxy.spaces;
  found_columns jsonb := '[]';
  latest text := weproxy.current_view();
  is_pgvector boolean := EXISTS (  -- it may have been moved a moment ago
    SELECT FROM pg_catalog.pg_extension WHERE extname = 'vector' AND extnamespace = to_regnamespace(asked ->> 'schema'));
BEGIN
  -- Pairs of signatures, without and with pgvector's schema. The search path may hold a namesake.
  FOR i IN 0 .. jsonb_array_length(asked -> 'routines') - 1 LOOP
    wanted := asked -> 'routines' -> i;
    is_pgvector := is_pgvector AND CASE WHEN starts_with(wanted ->> 0, '<')
      THEN to_regoperator(wanted ->> 0) IS NULL OR to_regoperator(wanted ->> 0) = to_regoperator(wanted ->> 1)
      ELSE to_regprocedure(wanted ->> 0) IS NULL OR to_regprocedure(wanted ->> 0) = to_regprocedure(wanted ->> 1) END;
  END LOOP;
  FOR i IN 0 .. jsonb_array_length(asked -> 'columns') - 1 LOOP
    wanted := asked -> 'columns' -> i;
    SELECT * INTO space FROM weproxy.spaces
    WHERE id = (wanted ->> 'space')::integer AND relation = to_regclass(wanted ->> 'table');
    IF NOT FOUND THEN
      found_columns := found_columns || 'null';
    ELSIF NOT weproxy.takes_hints() OR row_security_active(space.relation)
      OR NOT weproxy.may_read(space.relation, space.key_column, space.vector_column) THEN
      found_columns := found_columns || '{}';
    ELSE
      EXECUTE format('SELECT FROM ONLY %s LIMIT 0', space.relation);  -- locks its columns until the statement has run
      found_columns := found_columns || (
        SELECT jsonb_build_object('token', token, 'unseen', keys) FROM weproxy.unseen(wanted));
    END IF;
  END LOOP;
  RETURN weproxy.encoded(json_build_object(
    'columns', found_columns,
    'current_in', CASE WHEN starts_with(latest, concat(pg_current_snapshot(), ' ')) THEN latest END,
    'allows_indexes', current_setting('enable_indexscan')::boolean,
    'is_pgvector', is_pgvector));
EXCEPTION WHEN OTHERS THEN
  RETURN weproxy.encoded(json_build_object('error', SQLERRM));
END $$;

-- A value in its type's binary form, or empty for NULL. So it tells a vector from a halfvec.
CREATE OR REPLACE FUNCTION weproxy.sent(value anyelement) RETURNS bytea
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN substr(record_send(ROW(value)), 13);
END $$;

CREATE OR REPLACE FUNCTION weproxy.shortlists_setting(ticket integer) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'weproxy.shortlists_' || (ticket % 64)::text;

CREATE OR REPLACE FUNCTION weproxy.leave_shortlists(ticket integer, hint bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN set_config(weproxy.shortlists_setting(ticket), convert_from(hint, 'UTF8'), true) IS NOT NULL;
END $$;

-- A statement holds its original search too, for when the hint fails, and the cost of that must not set off JIT
-- compilation. weproxy.shortlists, which runs after planning, turns it on again.
CREATE OR REPLACE FUNCTION weproxy.suspend_jit() RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
  RETURN CASE WHEN current_setting('jit')::boolean
    THEN set_config('jit', 'off', true) || set_config('weproxy.owes_jit', 'on', true) END IS NOT NULL;
END $$;

-- The hint that was left under a ticket, if it holds for this statement's snapshot and role. The keys that have changed
-- since the mirror join `also`, which are candidates for every query. Searches wrap this in a sub-select.
CREATE OR REPLACE FUNCTION weproxy.shortlists(ticket integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  hint jsonb := nullif(current_setting(weproxy.shortlists_setting(ticket), true), '');
  unseen text[];
  ignored text;
BEGIN
  IF current_setting('weproxy.owes_jit', true) = 'on' THEN
    ignored := set_config('jit', 'on', true) || set_config('weproxy.owes_jit', '', true);
  END IF;
  IF (hint ->> 'ticket')::integer IS DISTINCT FROM ticket OR NOT weproxy.takes_hints() THEN
    RETURN NULL;
  ELSIF hint ->> 'current_in' = weproxy.current_view() THEN
    RETURN hint;
  END IF;
  unseen := (weproxy.unseen(hint)).keys;
  RETURN CASE WHEN unseen = '{}' THEN hint
              WHEN unseen IS NOT NULL THEN jsonb_set(hint, '{also}', to_jsonb(((hint ->> 'also')::text[] || unseen)::text))
         END;
END $$;

-- Adds one query's candidates to `keys`. Every other row is at least `bound` away, and there is none if that is
-- infinite. It is NULL if the hint has nothing for this query.
CREATE OR REPLACE FUNCTION weproxy.shortlist(hint jsonb, sent bytea, INOUT keys anyarray, OUT bound float8)
LANGUAGE plpgsql STABLE AS $$
DECLARE
  entry jsonb := hint #> ARRAY['lists', encode(sha256(sent), 'base64')];
  listed keys%TYPE := entry ->> 1;
  also keys%TYPE := CASE WHEN entry IS NOT NULL THEN hint ->> 'also' END;
BEGIN
  keys := CASE WHEN entry IS NOT NULL THEN listed || also || keys END;
  bound := entry ->> 0;
END $$;

CREATE OR REPLACE FUNCTION weproxy.lacks_hint() RETURNS boolean
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RAISE DEBUG 'weproxy: nearest rows computed without a hint';
  RETURN true;
END $$;

-- Runs two queries in one snapshot. Gives how many rows only one of them has, and the seconds that each took.
CREATE OR REPLACE FUNCTION weproxy.compare(plain text, accelerated text) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
  digests CONSTANT text := 'SELECT ARRAY(SELECT hashtextextended(ROW(result.*)::text, 0) FROM (%s) result)';
  started timestamptz := clock_timestamp();
  halfway timestamptz;
  ours bigint[];
  theirs bigint[];
BEGIN
  PERFORM weproxy.suspend_jit();
  EXECUTE format(digests, accelerated) INTO ours;
  halfway := clock_timestamp();
  EXECUTE format(digests, plain) INTO theirs;
  RETURN json_build_object(
    'plain_seconds', extract(epoch FROM clock_timestamp() - halfway),
    'accelerated_seconds', extract(epoch FROM halfway - started),
    'missing', (SELECT count(*) FROM (SELECT unnest(theirs) EXCEPT ALL SELECT unnest(ours)) missing),
    'extra', (SELECT count(*) FROM (SELECT unnest(ours) EXCEPT ALL SELECT unnest(theirs)) extra));
END $$;
