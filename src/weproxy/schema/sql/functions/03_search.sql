-- What every search means. An operation is one of
--   over the space:  knn, knn_vector, nearest, nearest_vector (which may return the query), 3cosadd, 3cosmul, pair_direction
--   over a set:      knn_in, knn_in_vector, most_similar, 3cosadd_in
--   over nothing:    similarity
-- `context_names` has a name for each of `texts`, and then one for the set.

-- Checks how a call asks to be searched, and gives the key that the proxy files its answers under. Postgres's own
-- search is exact whatever is asked.
CREATE OR REPLACE FUNCTION weproxy.tuning(recall float8, plan text, probes bigint, verify bigint) RETURNS text
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  complaint text := CASE
    WHEN NOT (recall > 0 AND recall <= 1) THEN 'recall must be above 0 and at most 1, not ' || recall
    WHEN plan COLLATE "C" NOT IN ('exact', 'pq', 'ivfadc', 'lsh', 'bits')
      THEN 'plan must be exact, pq, ivfadc, lsh or bits, not ' || quote_literal(plan)
    WHEN probes < 1 THEN 'probes must be 1 or more, not ' || probes
    WHEN verify < 0 THEN 'verify must be 0 or more, not ' || verify
  END;
BEGIN
  IF complaint IS NOT NULL THEN
    RAISE invalid_parameter_value USING MESSAGE = complaint;
  END IF;
  RETURN CASE WHEN num_nonnulls(recall, plan, probes, verify) = 0 THEN ''
              ELSE format('/%s/%s/%s/%s', encode(float8send(recall), 'hex'), plan, probes, verify) END;
END $$;

-- Identifies a term, so that a statement can tell whether the proxy searched for the same thing.
CREATE OR REPLACE FUNCTION weproxy.fingerprint(term weproxy.term) RETURNS text
LANGUAGE sql STABLE
RETURN encode(substr(sha256(
  @vector_schema@.vector_send(term.embedding) || convert_to(term.entries::text, 'UTF8')), 1, 12), 'base64');

-- The best k rows, ranked among `shortlist` if there is one, and else among the whole set or space. Beside a
-- shortlist, `members` only tells whether there is a set.
CREATE OR REPLACE FUNCTION weproxy.rank(
  operation text, terms weproxy.term[], k bigint, members text[], context_names text[], space_ids integer[],
  shortlist text[], options jsonb
) RETURNS TABLE (word text, similarity real, score real)
LANGUAGE plpgsql STABLE @search_path@ SET jit = off AS $$
DECLARE
  a vector := weproxy.unit((terms[1]).embedding);
  b vector := weproxy.unit((terms[2]).embedding);
  c vector := weproxy.unit((terms[3]).embedding);
  target vector := coalesce(c - a + b, (terms[1]).embedding);
  used_entries text[] := CASE operation
    WHEN 'nearest' THEN '{}' ELSE (terms[1]).entries || (terms[2]).entries || (terms[3]).entries END;
  used_values text[] := ARRAY[(terms[1]).value, (terms[2]).value, (terms[3]).value];
  formula text := CASE operation
    WHEN 'pair_direction' THEN $sql$nullif(1 - (($5 - weproxy.unit(embedding)) <=> ($3 - $4)), 'NaN')$sql$
    -- Levy and Goldberg (2014): cosines shifted to [0, 1], and 0.001 against division by zero.
    WHEN '3cosmul' THEN '(1 - (embedding <=> $4) / 2) * (1 - (embedding <=> $5) / 2) / (1.001 - (embedding <=> $3) / 2)'
    ELSE '1 - (embedding <=> $2)'
  END;
  with_model weproxy.contexts := (
    SELECT rule FROM weproxy.contexts rule WHERE name = context_names[cardinality(context_names)] COLLATE "default" AND model IS NOT NULL);
  source text := CASE
    WHEN members IS NULL THEN format(
      '%s WHERE %2$s <> ALL ($6) AND weproxy.has_direction(embedding)' || CASE WHEN shortlist IS NULL THEN '' ELSE ' AND %2$s = ANY ($8)' END,
      CASE WHEN with_model.name IS NULL THEN (SELECT relation::text FROM weproxy.spaces WHERE id = space_ids[cardinality(space_ids)])
           ELSE weproxy.own_values_sql(with_model) END,
      CASE WHEN with_model.name IS NULL THEN 'word' ELSE 'key' END)
    ELSE 'weproxy.terms($8, $9, true, $10, $11) member (word) ' || CASE operation
      WHEN 'most_similar' THEN 'WHERE word <> $7[1]'
      WHEN '3cosadd_in' THEN 'WHERE word <> ALL ($7) AND (cardinality(entries) = 0 OR NOT entries <@ $6)'
      ELSE ''
    END
  END;
BEGIN
  IF weproxy.has_direction(target) THEN
    RETURN QUERY EXECUTE format($sql$
      SELECT word COLLATE "default", (1 - (embedding <=> $2))::real, score FROM (
        SELECT word, embedding, (%s)::real AS score FROM %s ORDER BY score DESC NULLS LAST, word COLLATE "C" LIMIT $1
      ) best WHERE score IS NOT NULL
    $sql$, formula, source)
    USING k, target, a, b, c, used_entries, used_values, coalesce(shortlist, members),
      context_names[cardinality(context_names)], space_ids[cardinality(space_ids)],
      CASE  -- the plan copies its parameters, so it gets no more of the options than it needs
        WHEN with_model.name IS NULL THEN NULL
        WHEN members IS NULL THEN weproxy.supplied(with_model, shortlist, options)
        ELSE weproxy.options_for(with_model, coalesce(shortlist, members), options)
      END;
  END IF;
END $$;

-- A call's set. Unpacking one that weproxy.within has put into the options takes 10 ms for 100,000 members.
CREATE OR REPLACE FUNCTION weproxy.members(given text[], options jsonb) RETURNS text[]
LANGUAGE sql IMMUTABLE
RETURN coalesce(given, ARRAY(SELECT jsonb_array_elements_text(options -> 'members')));

-- Answers one query from the tables. `hinted` may shorten the work, but only where that is provably the same.
-- `is_touched`: a word has changed that could give one of the texts another vector than the proxy searched for.
CREATE OR REPLACE FUNCTION weproxy.compute(
  operation text, texts text[], k bigint, members text[], context_names text[],
  hinted jsonb, options jsonb, is_touched boolean
) RETURNS SETOF weproxy.neighbour
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  space_ids integer[] := weproxy.spaces_of(context_names);
  min_similarity real;
  term weproxy.term;
  terms weproxy.term[] := '{}';
  fingerprint text := '';
  best weproxy.neighbour[];
  is_proven boolean;
  is_narrowed boolean := coalesce(options ? 'is_narrowed', false);  -- see weproxy.narrowed_options
  has_set boolean := cardinality(context_names) > cardinality(texts);
  has_certainty boolean;  -- NULL if no context has a threshold of either kind
  cause CONSTANT text := 'the proxy had no usable answer for one of its values';
BEGIN
  FOR i IN 1 .. cardinality(texts) LOOP
    IF operation IN ('knn_vector', 'knn_in_vector', 'nearest_vector') THEN
      SELECT * INTO term FROM weproxy.given_terms(texts, context_names[i], space_ids[i]);
    ELSE
      SELECT * INTO term FROM weproxy.terms(texts[i:i], context_names[i], true, space_ids[i], options);
    END IF;
    IF NOT FOUND THEN
      RETURN;
    END IF;
    terms := array_append(terms, term);
    fingerprint := fingerprint || weproxy.fingerprint(term);
  END LOOP;

  IF operation = 'similarity' THEN
    IF hinted IS NULL AND NOT is_narrowed THEN  -- else one of its words has changed, which is no fault of the hint
      PERFORM weproxy.report_miss(options -> 'on_miss', operation, cause);
    END IF;
    RETURN NEXT (texts[2], 1 - ((terms[1]).embedding <=> (terms[2]).embedding))::weproxy.neighbour;
    RETURN;
  END IF;

  -- No row outside the shortlist scores above the hint's bound, so k rows above it are the best of all.
  IF hinted IS NOT NULL AND (NOT is_touched OR hinted ->> 0 = fingerprint) THEN
    SELECT array_agg((word, similarity)::weproxy.neighbour ORDER BY ordinality),
           hinted ->> 1 IS NULL OR count(*) FILTER (WHERE score > (hinted ->> 1)::float8) = k
    INTO best, is_proven
    FROM weproxy.rank(operation, terms, k, CASE WHEN has_set THEN '{}'::text[] END, context_names, space_ids,
                      ARRAY(SELECT jsonb_array_elements_text(hinted -> 2 || coalesce(options -> 'changed', '[]'))), options
    ) WITH ORDINALITY;
  END IF;
  IF is_proven IS NOT TRUE THEN
    IF NOT is_narrowed AND weproxy.report_miss(options -> 'on_miss', operation, cause) THEN
      RETURN;
    END IF;
    best := ARRAY(
      SELECT (word, similarity)::weproxy.neighbour
      FROM weproxy.rank(operation, terms, k, CASE WHEN has_set THEN weproxy.members(members, options) END,
                        context_names, space_ids, NULL, options));
  END IF;
  SELECT bool_or(min_certainty IS NOT NULL) INTO has_certainty FROM weproxy.contexts
  WHERE name = ANY (context_names COLLATE "default") AND num_nonnulls(contexts.min_similarity, min_certainty) > 0;
  IF has_certainty IS NOT NULL THEN
    min_similarity := weproxy.least_similarity(context_names, CASE WHEN has_set AND has_certainty
      THEN cardinality(weproxy.distinct_values(weproxy.members(members, options))) END);
  END IF;
  RETURN QUERY SELECT * FROM unnest(best) WHERE similarity >= min_similarity OR min_similarity IS NULL;
END $$;

-- Answers one query, straight from the hint in `options` if that settles it. It runs once a row, so it
-- keeps to expressions that PL/pgSQL evaluates without starting a query.
-- A hinted answer is [fingerprint, bound, shortlist, similarities]. Where the last is there, the order is beyond
-- doubt, and the shortlist's first words are the result.
CREATE OR REPLACE FUNCTION weproxy.answer(
  operation text, texts text[], k bigint, members text[], context_names text[], tuning text, options jsonb
) RETURNS SETOF weproxy.neighbour
LANGUAGE plpgsql STABLE COST 1000 ROWS 10 AS $$
DECLARE
  hinted jsonb := options #> (ARRAY['answers', operation || tuning] || context_names || k::text || texts);
  words jsonb := hinted -> 2;
  similarities real[] := (hinted ->> 3)::real[];
  is_touched boolean := false;
  is_settled boolean := similarities IS NOT NULL;
BEGIN
  IF k < 0 THEN
    RAISE invalid_parameter_value USING MESSAGE = format('k must be 0 or more, not %s', k);
  END IF;
  IF hinted IS NOT NULL AND options ? 'spellings' THEN
    is_touched := options -> 'spellings' ?| weproxy.spellings(texts);
    is_settled := is_settled AND NOT is_touched AND (operation = 'similarity' OR options -> 'changed' = '[]');
  END IF;
  IF operation = 'similarity' AND options ? 'is_narrowed' THEN
    FOR side IN 1 .. 2 LOOP
      hinted := options #> ARRAY['nearest', '', context_names[side], context_names[3 - side], texts[side], 'scores'];
      IF hinted = 'null' THEN  -- the query has no vector
        RETURN;
      ELSIF hinted ? weproxy.value_key(texts[3 - side]) THEN
        RETURN NEXT (texts[2], hinted ->> weproxy.value_key(texts[3 - side]))::weproxy.neighbour;
        RETURN;
      END IF;
    END LOOP;
    hinted := options #> (ARRAY['answers', operation] || context_names || k::text || texts);
  END IF;
  IF is_settled THEN
    FOR i IN 1 .. cardinality(similarities) LOOP
      RETURN NEXT (words ->> i - 1, similarities[i])::weproxy.neighbour;
    END LOOP;
  ELSIF k > 0 AND texts IS NOT NULL AND array_position(texts COLLATE "C", NULL) IS NULL THEN
    IF hinted IS NULL AND options ->> 'refusal' IS NOT NULL AND operation <> 'similarity' THEN
      PERFORM weproxy.count_towards(options ->> 'refusal');
    END IF;
    RETURN QUERY SELECT * FROM weproxy.compute(operation, texts, k, members, context_names, hinted, options, is_touched);
  END IF;
END $$;

-- weproxy.answer for each distinct query.
CREATE OR REPLACE FUNCTION weproxy.answer_each(
  operation text, queries text[], k bigint, members text[], context_names text[], tuning text, options jsonb
) RETURNS TABLE (query text, target text, similarity real)
LANGUAGE sql STABLE AS $$
  -- The added NULL gives no row, but has k checked even if there are no queries.
  SELECT q, found.* FROM unnest(array_prepend(NULL, weproxy.distinct_values(queries))) q,
    weproxy.answer(operation, ARRAY[q], k, members, context_names, tuning, options) found
$$;

-- True, or an error if a label has no vector: its values would go to the other labels unnoticed.
-- A hint's `whole` names the contexts in which the proxy found all of the set.
CREATE OR REPLACE FUNCTION weproxy.check_labels(labels text[], context_name text, options jsonb) RETURNS boolean
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  unknown text[];
BEGIN
  IF options #> '{answers, whole}' ? context_name AND coalesce(options -> 'changed', '[]') = '[]' THEN
    RETURN true;
  END IF;
  labels := weproxy.distinct_values(weproxy.members(labels, options));
  unknown := ARRAY(
    SELECT unnest(labels) COLLATE "C" EXCEPT SELECT value FROM weproxy.terms(labels, context_name, false, NULL, options) ORDER BY 1);
  IF unknown <> '{}' THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('context "%s" has no vector for the %s %s%s', context_name,
        CASE cardinality(unknown) WHEN 1 THEN 'label' ELSE 'labels' END,
        (SELECT string_agg(quote_literal(label), ', ') FROM unnest(unknown[:10]) label),
        CASE WHEN cardinality(unknown) > 10 THEN format(' and %s more', cardinality(unknown) - 10) END),
      HINT = 'Correct the spelling, add an alias to the context''s rule, or keep only the labels whose embed() is not NULL.';
  END IF;
  RETURN true;
END $$;
