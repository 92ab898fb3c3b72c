-- How a client's transaction sees a space of words, beside a mirror. Messages have the form of those in 07_probes.sql.

-- In one snapshot: how the client's view of a space differs from a mirror, and the terms of some values.
-- `vectors` holds, in order and in pgvector's binary form, the vectors of the terms that have a fingerprint.
-- Most members of a set are a word of the space as they stand, so for a set it lists only the others.
CREATE OR REPLACE FUNCTION weproxy.survey(request bytea, OUT reply bytea, OUT vectors bytea)
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  space_id integer := asked ->> 'space';
  context text := asked ->> 'context';
  texts text[] := ARRAY(SELECT jsonb_array_elements_text(asked -> 'values'));
  is_readable boolean := EXISTS (SELECT FROM weproxy.readable_spaces s WHERE s.id = space_id);
  token uuid;
  unseen text[];
  terms json;
  matched_values text[];
  is_brief boolean := asked ->> 'kind' = 'set';
BEGIN
  IF is_readable AND weproxy.takes_hints() THEN
    SELECT * INTO token, unseen FROM weproxy.unseen(asked -> 'mirror');
  END IF;
  IF unseen IS NOT NULL THEN
    SELECT json_agg(json_build_array(t.value, t.entries, CASE WHEN t.embedding IS NOT NULL THEN weproxy.fingerprint(t) END))
             FILTER (WHERE NOT (is_brief AND t.embedding IS NULL AND t.entries[1] = t.value COLLATE "C")),
           string_agg(vector_send(t.embedding), ''),
           CASE WHEN count(*) < cardinality(texts) THEN coalesce(array_agg(t.value) FILTER (WHERE is_brief), '{}') END
    INTO terms, vectors, matched_values
    FROM (SELECT given FROM weproxy.given_terms(texts, context, space_id) given WHERE asked ->> 'kind' = 'vectors'
          UNION ALL
          SELECT matched FROM weproxy.terms(texts, context, asked ->> 'kind' = 'queries', space_id) matched
          WHERE asked ->> 'kind' <> 'vectors') found (term), LATERAL (SELECT (term).*) t;
  END IF;
  reply := weproxy.encoded(json_build_object('is_readable', is_readable, 'token', token, 'unseen', unseen, 'terms', terms,
    'rules', CASE WHEN is_brief THEN (SELECT version FROM weproxy.rules_seen) END, 'unmatched',
    CASE WHEN is_brief AND matched_values IS NOT NULL
      THEN ARRAY(SELECT unnest(texts) COLLATE "C" EXCEPT SELECT unnest(matched_values) COLLATE "C") END));
EXCEPTION WHEN OTHERS THEN
  reply := weproxy.encoded(json_build_object('error', SQLERRM));
END $$;

-- Confirms what the proxy has taken for granted in place of a survey: that the client sees a space just as the mirror
-- has it, and that the lexicon has nothing like `terms`, which are pairs of a context and a value.
-- It gives the view in which that holds, which may be empty, or NULL if it does not hold.
CREATE OR REPLACE FUNCTION weproxy.confirm(request bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  term jsonb;
  asked_wording text;
  latest text := weproxy.current_view();
BEGIN
  IF NOT weproxy.takes_hints() OR (weproxy.unseen(asked || '{"most": 0}')).keys IS NULL THEN
    RETURN NULL;
  END IF;
  FOR i IN 0 .. jsonb_array_length(asked -> 'terms') - 1 LOOP
    term := asked -> 'terms' -> i;
    asked_wording := weproxy.wording(term ->> 1);
    IF EXISTS (SELECT FROM weproxy.whole_lexicon WHERE context = term ->> 0 AND wording = asked_wording) THEN
      RETURN NULL;
    END IF;
  END LOOP;
  -- The checks hold for this statement's snapshot, which a commit may have overtaken already.
  RETURN convert_to(CASE WHEN starts_with(latest, concat(pg_current_snapshot(), ' ')) THEN latest ELSE '' END, 'UTF8');
EXCEPTION WHEN OTHERS THEN
  RETURN NULL;
END $$;
