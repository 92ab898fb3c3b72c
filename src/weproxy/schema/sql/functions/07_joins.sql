-- Operations on two whole sets. A hint has their results under `joins`: by operation, contexts and settings, and then by
-- the digests of the sets. A result is [queries, targets, the text of an array of similarities].

CREATE OR REPLACE FUNCTION weproxy.pairs_of(result jsonb) RETURNS TABLE (query text, target text, similarity real)
LANGUAGE sql IMMUTABLE AS $$
  SELECT * FROM ROWS FROM (jsonb_array_elements_text(result -> 0), jsonb_array_elements_text(result -> 1), unnest((result ->> 2)::real[]))
$$;

CREATE OR REPLACE FUNCTION weproxy.join_key(operation text, context_names text[], one_to_one boolean, min_similarity float8)
RETURNS text LANGUAGE sql STABLE
RETURN concat_ws(' ', operation, context_names::text, one_to_one::text, encode(float8send(min_similarity), 'hex'));

CREATE OR REPLACE FUNCTION weproxy.digests(qs text[], members text[]) RETURNS text
LANGUAGE sql STABLE
RETURN weproxy.digest(weproxy.distinct_values(qs)) || ' ' || weproxy.digest(weproxy.distinct_values(members));

-- No SQL computes these, so a void hint keeps them, under `fuzzy`. If the statement has one such call and runs it once,
-- its result has no digests: it is for the sets as they were just before the statement.
CREATE OR REPLACE FUNCTION weproxy.fuzzy_pairs(operation text, join_key text, qs text[], members text[], options jsonb)
RETURNS TABLE (query text, target text, similarity real) LANGUAGE plpgsql STABLE AS $$
DECLARE
  results jsonb := options #> ARRAY['fuzzy', join_key];
  result jsonb := results -> CASE WHEN results ? '' THEN '' ELSE weproxy.digests(qs, members) END;
BEGIN
  IF result IS NOT NULL THEN
    RETURN QUERY SELECT * FROM weproxy.pairs_of(result);
  ELSIF jsonb_typeof(options -> 'fuzzy') IS DISTINCT FROM 'object' THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = format('only the weproxy proxy can compute %s', operation),
      HINT = 'Send the statement through the proxy, with the call in the statement itself.';
  ELSIF weproxy.distinct_values(qs) <> '{}' THEN
    RAISE serialization_failure USING MESSAGE = format('the sets of %s have changed since the proxy read them', operation),
      HINT = 'Run the statement again, in a REPEATABLE READ transaction if they keep changing.';
  END IF;
END $$;

CREATE OR REPLACE FUNCTION weproxy.fuzzy_join(
  qs text[], set text[], one_to_one boolean DEFAULT false, min_similarity float8 DEFAULT NULL, @reading@
) RETURNS TABLE (query text, target text, similarity real) LANGUAGE sql STABLE COST 1000 AS $$
  SELECT * FROM weproxy.fuzzy_pairs('fuzzy_join', weproxy.join_key('fuzzy_join', @names(2)@, one_to_one, min_similarity), qs, set, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.duplicates(set text[], min_similarity float8, @reading@)
RETURNS TABLE (word text, other text, similarity real) LANGUAGE sql STABLE COST 1000 AS $$
  SELECT * FROM weproxy.fuzzy_pairs('duplicates', weproxy.join_key('duplicates', @names(1)@, NULL, min_similarity), set, NULL, options)
$$;

-- The pairs whose cosine_similarity is at least `min_similarity`, and perhaps some just below. A hint's result also
-- lists the keys of the values that it covers, so that Postgres need only compare those that came later.
CREATE OR REPLACE FUNCTION weproxy.similar_pairs(qs text[], set text[], min_similarity float8, @reading@)
RETURNS TABLE (query text, target text, similarity real)
LANGUAGE plpgsql STABLE COST 1000 @search_path@ SET jit = off AS $$
DECLARE
  names text[] := @names(2)@;
  results jsonb := options #> ARRAY['joins', weproxy.join_key('similar_pairs', names, NULL, min_similarity)];
  result jsonb := results -> CASE WHEN results IS NOT NULL THEN weproxy.digests(qs, set) END;
  spellings jsonb := coalesce(options -> 'spellings', '{}');
  space_ids integer[];
  new_qs text[];
  new_members text[];
BEGIN
  IF result IS NOT NULL AND spellings = '{}' THEN
    RETURN QUERY SELECT * FROM weproxy.pairs_of(result);
    RETURN;
  ELSIF qs = '{}' OR set = '{}' OR min_similarity IS NULL THEN
    RETURN;
  ELSIF results IS NULL THEN
    PERFORM weproxy.report_miss(options -> 'on_miss', 'similar_pairs', 'the proxy had no result for its sets');
  END IF;
  result := coalesce(result, (SELECT value FROM jsonb_each(results) LIMIT 1));
  space_ids := weproxy.spaces_of(names);
  new_qs := weproxy.uncovered(qs, (result ->> 3)::json, spellings);
  new_members := weproxy.uncovered(set, (result ->> 4)::json, spellings);
  RETURN QUERY
    SELECT * FROM weproxy.pairs_of(result) known (q, member, score)
    WHERE q NOT IN (SELECT unnest(new_qs)) AND member NOT IN (SELECT unnest(new_members))
    UNION ALL
    SELECT one.value, other.value, score FROM (VALUES
      (new_qs, set), (ARRAY(SELECT unnest(qs) COLLATE "C" EXCEPT SELECT unnest(new_qs)) COLLATE "default", new_members)) sides (these, those),
      weproxy.terms(CASE WHEN those <> '{}' THEN these END, names[1], true, space_ids[1], options) one,
      weproxy.terms(CASE WHEN these <> '{}' THEN those END, names[2], true, space_ids[2], options) other,
      CAST(1 - (one.embedding <=> other.embedding) AS real) score
    WHERE score >= min_similarity - 1e-6;
END $$;

-- The distinct values whose key is not among the `covered`, or whose words have changed.
CREATE OR REPLACE FUNCTION weproxy.uncovered(texts text[], covered json, spellings jsonb) RETURNS text[]
LANGUAGE sql STABLE AS $$
  SELECT ARRAY(
    SELECT value FROM unnest(weproxy.distinct_values(texts)) value LEFT JOIN json_array_elements_text(covered) keys (key) ON key = weproxy.value_key(value)
    WHERE key IS NULL OR spellings <> '{}' AND spellings ?| weproxy.spellings(ARRAY[value]))
$$;
