-- From text to vectors in a context that has a model. Only the proxy can run that, so it supplies what the store lacks.
--
-- A call's `options` have under `supplied`, for each context:
--   texts:     the vector of each text that the store lacks, or has outdated; null if it has none
--   replaced:  the store's outdated words, each with its value; null if no row has that any more
-- That may be many megabytes, and `#>` copies its result. So what can run for each row takes only single texts from it.

CREATE OR REPLACE FUNCTION weproxy.has_supplied(rule weproxy.contexts, part jsonb, options jsonb) RETURNS boolean
LANGUAGE sql STABLE
RETURN coalesce(options @> jsonb_build_object('supplied', jsonb_build_object(rule.name, part)), false);

CREATE OR REPLACE FUNCTION weproxy.require_proxy(rule weproxy.contexts, options jsonb) RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF options ? 'supplied' THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('the proxy could not tell ahead which texts the model of context "%s" must embed', rule.name),
      HINT = 'EXPLAIN says why. Put the texts in a temporary table first, or list their column in the context''s rule.';
  END IF;
  RAISE object_not_in_prerequisite_state USING
    MESSAGE = format('context "%s" needs its model for a text that is not embedded yet, and only the weproxy proxy can run that', rule.name),
    HINT = 'Send the statement through the proxy, with the call in the statement itself.';
END $$;

-- A context's `replaced` and their `texts`: from the proxy, or else as far as they need no model. For some words, or for all.
CREATE OR REPLACE FUNCTION weproxy.supplied(rule weproxy.contexts, words text[], options jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  supplied jsonb;
  needs_model boolean;
BEGIN
  IF weproxy.has_supplied(rule, '{"replaced": {}}', options) THEN
    RETURN (SELECT jsonb_build_object('replaced', coalesce(jsonb_object_agg(key, value), '{}'), 'texts', coalesce(
              jsonb_object_agg(value, options #> ARRAY['supplied', rule.name, 'texts', value]) FILTER (WHERE value IS NOT NULL), '{}'))
            FROM jsonb_each_text(options #> ARRAY['supplied', rule.name, 'replaced']) WHERE words IS NULL OR key = ANY (words));
  ELSIF NOT weproxy.may_read_store(rule.space) THEN
    PERFORM weproxy.require_columns(rule.space);
    RETURN '{}';
  END IF;
  SELECT bool_or(descriptions <> '{}'), jsonb_build_object(
           'texts', coalesce(jsonb_object_agg(value, weproxy.unit(total)::text) FILTER (WHERE value IS NOT NULL), '{}'),
           'replaced', coalesce(jsonb_object_agg(word, value), '{}'))
  INTO needs_model, supplied
  FROM weproxy.pending_values(rule.space, ARRAY(SELECT weproxy.store_differences(rule.space, words)));
  IF needs_model THEN
    PERFORM weproxy.require_proxy(rule, options);
  END IF;
  RETURN supplied;
END $$;

-- The terms of some distinct values. If the proxy has found the arguments of every call (`is_whole`), a text that it
-- has not supplied was committed after it looked, or is in a row that the statement drops. Such a text has no vector,
-- unless that could be kept as a result (`is_strict`).
-- `is_answered` says the same of a hint that has answers in place of some texts, for as long as it is not void.
CREATE OR REPLACE FUNCTION weproxy.model_terms(texts text[], rule weproxy.contexts, options jsonb) RETURNS SETOF weproxy.term
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  supplied text[] := ARRAY['supplied', rule.name];
  unaided jsonb := CASE WHEN NOT weproxy.has_supplied(rule, '{}', options)
                        THEN weproxy.supplied(rule, ARRAY(SELECT weproxy.value_key(unnest(texts))), options) END;
  given jsonb;
  others text[] := '{}';
  value text;
  word text;
  embedding vector;
  stored integer := 0;
BEGIN
  FOREACH value IN ARRAY texts LOOP
    given := coalesce(options #> (supplied || ARRAY['texts', value]), unaided #> ARRAY['texts', value]);
    IF given IS NULL THEN
      others := array_append(others, weproxy.value_key(value));
    ELSIF given <> 'null' THEN
      RETURN NEXT (value, ARRAY[weproxy.value_key(value)], given ->> 0)::weproxy.term;
    END IF;
  END LOOP;
  IF others = '{}' THEN
    RETURN;
  END IF;
  FOR value, word, embedding IN EXECUTE format('SELECT value, word, embedding FROM %s WHERE word = ANY ($1)', weproxy.readable_values(rule.space))
    USING others
  LOOP
    CONTINUE WHEN coalesce(options #> (supplied || ARRAY['replaced', word]), unaided #> ARRAY['replaced', word]) IS NOT NULL;
    stored := stored + 1;
    IF weproxy.has_direction(embedding) THEN
      RETURN NEXT (value, ARRAY[word], embedding)::weproxy.term;
    END IF;
  END LOOP;
  IF stored < cardinality(others) AND (options -> 'is_whole' = 'true' OR options ? 'is_answered') IS NOT TRUE THEN
    PERFORM weproxy.require_proxy(rule, options);
  ELSIF stored < cardinality(others) AND options -> 'is_strict' = 'true' THEN
    RAISE serialization_failure USING MESSAGE = format('a text for context "%s" has changed since the proxy read it', rule.name),
      HINT = 'Run the statement again, in a REPEATABLE READ transaction if the texts keep changing.';
  END IF;
END $$;

-- As much of the options as weproxy.model_terms needs for some texts.
CREATE OR REPLACE FUNCTION weproxy.options_for(rule weproxy.contexts, texts text[], options jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF NOT weproxy.has_supplied(rule, '{}', options) THEN
    RETURN options;
  END IF;
  RETURN jsonb_build_object('is_whole', options -> 'is_whole' = 'true' OR options ? 'is_answered',
                            'is_strict', options -> 'is_strict', 'supplied', jsonb_build_object(
    rule.name, jsonb_build_object('replaced', coalesce(options #> ARRAY['supplied', rule.name, 'replaced'], '{}'), 'texts', (
      SELECT jsonb_object_agg(value, given) FROM unnest(texts) value,
        LATERAL (SELECT options #> ARRAY['supplied', rule.name, 'texts', value]) found (given) WHERE given IS NOT NULL))));
END $$;

-- The FROM item for all of a context's own values: `word`, its `key` and its `embedding`. $11 is weproxy.supplied.
CREATE OR REPLACE FUNCTION weproxy.own_values_sql(rule weproxy.contexts) RETURNS text
LANGUAGE plpgsql STABLE @search_path@ AS $$
BEGIN
  IF NOT weproxy.may_read_store(rule.space) THEN
    RAISE insufficient_privilege USING MESSAGE = format(
      'permission denied for the values of context "%s": the role must be able to read every row of %s', rule.name,
      (SELECT string_agg(format('%s (%s)', relation, array_to_string(reads, ', ')), ' and ') FROM weproxy.stored_columns WHERE space = rule.space)),
      HINT = 'knn_in searches the values that a sub-select gives.';
  ELSIF NOT EXISTS (SELECT FROM weproxy.stored_columns WHERE space = rule.space) THEN
    RAISE invalid_parameter_value USING MESSAGE = format('context "%s" has no values of its own to search', rule.name),
      HINT = 'List columns in its rule, or give a set to knn_in or analogy_in.';
  END IF;
  RETURN format($sql$(
    SELECT value AS word, word AS key, embedding FROM %s WHERE NOT $11 -> 'replaced' ? word
    UNION ALL SELECT value, key COLLATE "C", ($11 -> 'texts' ->> value)::vector FROM jsonb_each_text($11 -> 'replaced')
  ) own$sql$, weproxy.readable_values(rule.space));
END $$;
