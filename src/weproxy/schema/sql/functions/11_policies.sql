-- How a search under row-level security takes a hint. That names hidden rows, so it must reach no code of the client's:
-- these functions fix the search path, and hand on only what the role can see. pgvector/policies.py has their caller.

-- As weproxy.unseen, for a role that may not read the log. The `pass` is a secret that only a proxy has. It has recorded
-- a version under the secret's digest a short while ago, and its login may read every row.
CREATE OR REPLACE FUNCTION weproxy.unseen_by_pass(mirror jsonb, pass jsonb, OUT token uuid, OUT keys text[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM FROM weproxy.mirror_versions v JOIN weproxy.spaces s ON s.id = v.space
  JOIN pg_roles holder ON follower = encode(sha256(convert_to(pass ->> 'secret', 'UTF8')), 'hex') || ' ' || rolname
  WHERE v.token = (pass ->> 'token')::uuid AND s.id = (mirror ->> 'space')::integer
    AND recorded_at > statement_timestamp() - interval '5 minutes' AND weproxy.reads_whole(holder.oid, ARRAY[relation::oid]);
  IF FOUND THEN
    SELECT * INTO token, keys FROM weproxy.unseen(mirror);
  END IF;
END $$;

-- The chunks of a hint, and its rows that are in no order.
CREATE OR REPLACE FUNCTION weproxy.named_rows(hint jsonb, OUT chunks text[], OUT others text[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  SELECT ARRAY(SELECT jsonb_array_elements_text(value -> 1) FROM jsonb_each(hint -> 'lists')),
         ARRAY(SELECT jsonb_array_elements_text(hint -> 'changed')) || (hint ->> 'unscored')::text[]
  INTO chunks, others;
END $$;

-- The hint with only visible rows. A list's bound was a hidden row's, and becomes that of its last visible one, if any.
CREATE OR REPLACE FUNCTION weproxy.narrowed(hint jsonb, listed text[], others text[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN jsonb_build_object('on_miss', hint -> 'on_miss', 'changed', coalesce(others, '{}'), 'lists', (
    SELECT jsonb_object_agg(digest, jsonb_build_array(
      CASE WHEN entry ->> 0 = 'Infinity' AND (hint -> 'stops_at' = 'null' OR cardinality(listed) < (hint ->> 'stops_at')::integer)
           THEN 'Infinity' ELSE (SELECT coalesce(max((entry -> 3 ->> key)::float8), '-Infinity') FROM unnest(listed) key) END,
      CASE WHEN hint -> 'stops_at' <> 'null' THEN ARRAY[listed::text] ELSE ARRAY(
        SELECT ARRAY(SELECT key FROM unnest(chunk::text[]) key WHERE key = ANY (listed))::text
        FROM jsonb_array_elements_text(entry -> 1) chunk) END))
    FROM jsonb_each(hint -> 'lists') lists (digest, entry)));
END $$;

-- The last statement before such a hint is bound. A client could have prepared its own statement under the stand-in's
-- name, which only SQL's PREPARE does unseen by the proxy. Or its functions could read parameters from their context.
CREATE OR REPLACE FUNCTION weproxy.require_secrecy() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF current_setting('log_parameter_max_length_on_error') <> '0' OR EXISTS (SELECT FROM pg_prepared_statements WHERE from_sql) THEN
    PERFORM weproxy.refuse_stand_in();
  END IF;
  RETURN false;
END $$;
