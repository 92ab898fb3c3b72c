-- A search of a stored column gains a condition that keeps only the rows which can be among its results.
-- operators/words/narrowing.py writes that, and the statement then runs on those rows as it would on all.
--
-- A hint has under `nearest`, for each query, the `scores` of the nearest words of the store, and some falling `floors`.
-- No other word comes within rounding of a floor. Under `stores` it has what weproxy.store_state found.

-- The keys of a column's rows that its store may be wrong about. NULL if the store is of no use.
CREATE OR REPLACE FUNCTION weproxy.unstored_keys(source_id integer, context_name text, options jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  seen jsonb := options #> ARRAY['stores', context_name];
  signature text := seen #>> ARRAY['signatures', source_id::text];
  keys text[] := '{}';
  source weproxy.stored_columns;
  store weproxy.stores;
  later text[];
BEGIN
  IF seen -> 'keys' ? source_id::text THEN
    keys := ARRAY(SELECT jsonb_array_elements_text(seen -> 'keys' -> source_id::text));
  END IF;
  IF signature IS NULL THEN
    RETURN NULL;
  -- A standby lists no running transactions, so there two snapshots that read alike may differ.
  ELSIF seen ->> 'snapshot' = pg_current_snapshot()::text AND NOT pg_is_in_recovery() THEN
    RETURN keys;
  END IF;
  SELECT * INTO source FROM weproxy.stored_columns WHERE id = source_id;
  SELECT * INTO store FROM weproxy.stores WHERE space = source.space AND epoch::text = seen ->> 'epoch';
  IF (store.words_token IS NULL OR weproxy.has_current_words(store)) AND store.epoch IS NOT NULL
    AND signature = weproxy.column_signature(source) AND NOT signature ^@ 'unlogged' THEN
    later := weproxy.logged_since(source.log, (seen ->> 'snapshot')::pg_snapshot, source.template IS NOT NULL, 1000);
  END IF;
  RETURN CASE WHEN later IS NOT NULL THEN keys || later END;
END $$;

-- The rows down to a hint's floor number `step`. If enough rows pass that have one of the `sure` words, the results are all
-- among the `keys`. A key alone proves nothing, as rows may share one.
-- `k`, `skipped` and `is_filtered` only tell the proxy how deep to search. Its ROWS are as those of weproxy.miss.
CREATE OR REPLACE FUNCTION weproxy.nearest_rows(
  q text, k bigint, skipped bigint, is_filtered boolean, source_id integer, step integer, @searching@
) RETURNS TABLE (sure text[], keys text[])
LANGUAGE plpgsql STABLE ROWS 1e9 SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET jit = off AS $$
DECLARE
  names text[] := @names(2)@;
  hinted jsonb := options #> (ARRAY['nearest', @tuning@] || names || q);
  floor float8 := hinted -> 'floors' ->> step;
BEGIN
  keys := CASE WHEN floor IS NOT NULL THEN weproxy.unstored_keys(source_id, names[2], options) END;
  IF keys IS NOT NULL THEN
    sure := ARRAY(SELECT key FROM jsonb_each(hinted -> 'scores') WHERE value::float8 >= floor);
    keys := keys || ARRAY(SELECT key FROM weproxy.readable_rows WHERE source = source_id AND word = ANY (ARRAY(SELECT unnest(sure))));
    RETURN NEXT;
  END IF;
END $$;

-- Those of the `passing` keys that can be among the k nearest, by the stored vectors of their `words`. It is for a filter
-- that few rows pass, and where the mirror is of no use. With `keeps_ties`, rows without a vector are all equally near.
CREATE OR REPLACE FUNCTION weproxy.best_rows(
  q text, k bigint, passing text[], words text[], source_id integer, keeps_ties boolean, @reading@
) RETURNS text[] LANGUAGE plpgsql STABLE @search_path@ SET jit = off AS $$
DECLARE
  names text[] := @names(2)@;
  rule weproxy.contexts := (SELECT c FROM weproxy.contexts c WHERE name = names[2] COLLATE "default");
  is_stored boolean := CASE WHEN rule.model IS NULL THEN weproxy.unstored_keys(source_id, names[2], options) IS NOT NULL
                            ELSE weproxy.is_accelerating() AND weproxy.has_supplied(rule, '{"replaced": {}}', options)
                             AND EXISTS (SELECT FROM weproxy.stored_columns WHERE (id, space) = (source_id, rule.space)) END;
  space_ids integer[];
  target vector;
  best text[];
  scored bigint;
BEGIN
  IF (is_stored AND q IS NOT NULL AND cardinality(passing) > k) IS NOT TRUE THEN
    RETURN passing;
  END IF;
  RAISE DEBUG 'weproxy: nearest rows computed from the stored vectors';
  space_ids := weproxy.spaces_of(names);
  SELECT embedding INTO target FROM weproxy.terms(ARRAY[q], names[1], true, space_ids[1], options);
  IF space_ids[2] <> rule.space THEN  -- the store is in another frame
    RETURN passing;
  ELSIF target IS NULL THEN
    RETURN CASE WHEN keeps_ties THEN passing ELSE passing[:k] END;
  END IF;
  EXECUTE format($sql$
    WITH scores AS MATERIALIZED (
      SELECT word, 1 - (embedding <=> $3) AS score FROM %s WHERE word = ANY ($2) AND word NOT IN (SELECT jsonb_object_keys($5)))
    SELECT ARRAY(SELECT key FROM unnest($1, $2) passing (key, word) LEFT JOIN scores ON scores.word = passing.word COLLATE "C"
                 WHERE scores.word IS NULL AND passing.word IS NOT NULL
                    OR score >= (SELECT min(score) - 1e-5 FROM (SELECT score FROM scores ORDER BY score DESC NULLS LAST LIMIT $4) best)),
           (SELECT count(score) FROM scores)
  $sql$, weproxy.readable_values((SELECT space FROM weproxy.stored_columns WHERE id = source_id)))
  INTO best, scored USING passing, words, target, k, coalesce(options #> ARRAY['supplied', names[2], 'replaced'], '{}');
  RETURN CASE WHEN scored >= k THEN best WHEN keeps_ties THEN passing ELSE best || passing[:k] END;
END $$;

-- The options of a call that gets only the rows which that condition keeps. It is no miss if Postgres scores those.
CREATE OR REPLACE FUNCTION weproxy.narrowed_options(options jsonb) RETURNS jsonb
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  RETURN CASE WHEN options ? 'stores' THEN options || '{"is_narrowed": true}' ELSE options END;
END $$;

-- A search for a vector is not narrowed.
CREATE OR REPLACE FUNCTION weproxy.if_text(q text) RETURNS text LANGUAGE sql IMMUTABLE RETURN q;
CREATE OR REPLACE FUNCTION weproxy.if_text(q @vector@) RETURNS text LANGUAGE sql IMMUTABLE RETURN NULL::text;
CREATE OR REPLACE FUNCTION weproxy.if_text(q float8[]) RETURNS text LANGUAGE sql IMMUTABLE RETURN NULL::text;
