-- How a search under row-level security takes a hint. That names hidden rows, so it must reach no code of the client's:
-- these functions fix the search path or name each schema, and hand on only what the role can see.

-- As weproxy.unseen, for a role that may not read the log. The `pass` is a secret that only a proxy has. It has recorded
-- a version under the secret's digest, and its login may read every row.
CREATE OR REPLACE FUNCTION weproxy.unseen_by_pass(mirror jsonb, pass jsonb, OUT token uuid, OUT keys text[])
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM FROM weproxy.mirror_versions v JOIN weproxy.spaces s ON s.id = v.space
  JOIN pg_roles holder ON follower = encode(sha256(convert_to(pass ->> 'secret', 'UTF8')), 'hex') || ' ' || rolname
  WHERE v.token = (pass ->> 'token')::uuid AND s.id = (mirror ->> 'space')::integer
    AND weproxy.reads_whole(holder.oid, ARRAY[relation::oid]);
  IF FOUND THEN
    SELECT * INTO token, keys FROM weproxy.unseen(mirror);
  END IF;
END $$;

-- Every key that a hint names, and the query that tells which of them the role can see.
CREATE OR REPLACE FUNCTION weproxy.named_rows(hint jsonb, OUT keys text[], OUT query text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  query := hint ->> 'visible';
  keys := ARRAY(SELECT unnest((value ->> 1)::text[]) FROM jsonb_each(hint -> 'lists')
                UNION ALL SELECT jsonb_array_elements_text(hint -> 'changed')) || (hint ->> 'unscored')::text[];
END $$;

-- The hint with only the visible rows. Each list's bound becomes that of its last such row, as it was a hidden one's.
CREATE OR REPLACE FUNCTION weproxy.narrowed(hint jsonb, visible text[]) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN jsonb_build_object(
    'on_miss', hint -> 'on_miss',
    'changed', ARRAY(SELECT key FROM unnest(visible) key WHERE hint -> 'changed' ? key OR key = ANY ((hint ->> 'unscored')::text[])),
    'lists', (
      SELECT jsonb_object_agg(digest, jsonb_build_array(
        CASE WHEN entry ->> 0 = 'Infinity' THEN entry -> 0 ELSE entry -> 3 -> (last::integer - 1) END, keys::text))
      FROM jsonb_each(hint -> 'lists') lists (digest, entry), LATERAL (
        SELECT coalesce(array_agg(key), '{}'), max(place) FILTER (WHERE (hint -> 'changed' ? key) IS NOT TRUE)
        FROM unnest((entry ->> 1)::text[]) WITH ORDINALITY listed (key, place) WHERE key = ANY (visible)) seen (keys, last)));
END $$;

-- It keeps the client's search path, which the functions of a policy may need.
CREATE OR REPLACE FUNCTION weproxy.visible_part(hint jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  named pg_catalog.record := weproxy.named_rows(hint);
  visible pg_catalog.text[];
BEGIN
  IF named.query IS NOT NULL THEN
    EXECUTE named.query INTO visible USING named.keys;
  END IF;
  RETURN weproxy.narrowed(hint, visible);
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
