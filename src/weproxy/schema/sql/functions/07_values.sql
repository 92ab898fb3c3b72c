-- The terms of some values, for the proxy. Messages have the form of those in 07_probes.sql.

-- `vectors` holds, in order and in pgvector's binary form, the vectors of the terms that have a fingerprint.
-- Most members of a set are a word of the space as they stand, so for a set it lists only the others.
CREATE OR REPLACE FUNCTION weproxy.match_values(request bytea, OUT reply bytea, OUT vectors bytea)
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  space_id integer := asked ->> 'space';
  context text := asked ->> 'context';
  texts text[] := ARRAY(SELECT jsonb_array_elements_text(asked -> 'values'));
  terms json;
  matched_values text[];
  is_brief boolean := asked ->> 'kind' = 'set';
BEGIN
  SELECT json_agg(json_build_array(t.value, t.entries, CASE WHEN t.embedding IS NOT NULL THEN weproxy.fingerprint(t) END))
           FILTER (WHERE NOT (is_brief AND t.embedding IS NULL AND t.entries[1] = t.value COLLATE "C")),
         string_agg(vector_send(t.embedding), ''),
         CASE WHEN count(*) < cardinality(texts) THEN coalesce(array_agg(t.value) FILTER (WHERE is_brief), '{}') END
  INTO terms, vectors, matched_values
  FROM (SELECT given FROM weproxy.given_terms(texts, context, space_id) given WHERE asked ->> 'kind' = 'vectors'
        UNION ALL
        SELECT matched FROM weproxy.terms(texts, context, asked ->> 'kind' = 'queries', space_id) matched
        WHERE asked ->> 'kind' <> 'vectors') found (term), LATERAL (SELECT (term).*) t;
  reply := weproxy.encoded(json_build_object(
    'terms', terms,
    'rules', (SELECT version FROM weproxy.rules_seen),
    'unmatched', CASE WHEN is_brief AND matched_values IS NOT NULL
      THEN ARRAY(SELECT unnest(texts) COLLATE "C" EXCEPT SELECT unnest(matched_values) COLLATE "C") END));
EXCEPTION WHEN OTHERS THEN
  reply := weproxy.encoded(json_build_object('error', SQLERRM, 'code', SQLSTATE));
END $$;

CREATE OR REPLACE FUNCTION weproxy.commonest_words(space_id integer, most integer) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN QUERY EXECUTE format(  -- the table has no index on position, but was loaded in that order
    'SELECT word::text COLLATE "default" FROM %s WHERE position <= $1 LIMIT $1', (SELECT relation FROM weproxy.spaces WHERE id = space_id))
  USING most;
END $$;
