-- From text to vectors. This is the only implementation: the proxy asks these functions too.

-- A vector scaled to length 1, as by pgvector's l2_normalize, which came with 0.7. A zero vector stays as it is.
CREATE OR REPLACE FUNCTION weproxy.scaled_to_unit(embedding @vector@) RETURNS @vector@
LANGUAGE plpgsql IMMUTABLE STRICT PARALLEL SAFE AS $$
DECLARE
  norm float8 := coalesce(nullif(@vector_schema@.vector_norm(embedding), 0), 1);
BEGIN
  RETURN ARRAY(SELECT unnest(embedding::real[]) / norm)::@vector@;
END $$;

CREATE OR REPLACE FUNCTION weproxy.unit(embedding @vector@) RETURNS @vector@
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN @normalize@(embedding);

-- The context of each of a call's arguments: the call's own, else the one that binding gave it, else the default.
CREATE OR REPLACE FUNCTION weproxy.context_names(arguments integer, context text, contexts text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
  IF cardinality(contexts) <> arguments THEN
    RAISE invalid_parameter_value USING MESSAGE = format('contexts must list %s names', arguments);
  END IF;
  RETURN CASE WHEN context IS NULL AND contexts IS NOT NULL THEN contexts
              ELSE array_fill(coalesce(context, 'default'), ARRAY[arguments]) END;
END $$;

-- The table of the one space that these contexts share, once it is clear that the role may read it.
CREATE OR REPLACE FUNCTION weproxy.space_table(context_names text[]) RETURNS regclass
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  context_name text;
  space weproxy.spaces;
  first_space weproxy.spaces;
BEGIN
  FOREACH context_name IN ARRAY context_names LOOP
    SELECT s.* INTO space FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space
    WHERE c.name = context_name COLLATE "default";
    IF NOT FOUND THEN
      RAISE undefined_object USING MESSAGE = format('context "%s" does not exist', context_name), HINT = coalesce(
        'Pass one of these as context => ''name'', or define it in a rule file: '
          || (SELECT string_agg(name, ', ' ORDER BY name) FROM weproxy.contexts) || '.',
        'Load word vectors first: weproxy load FILE --space NAME');
    ELSIF space.is_attached THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('context "%s" is that of the attached column %s, which has no words', context_name, space.name);
    ELSIF space.id <> first_space.id THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('cannot compare vectors of the spaces "%s" and "%s"', first_space.name, space.name),
        HINT = 'Pass context => ''name'' to read every argument in one context.';
    ELSIF NOT has_column_privilege(space.relation, space.vector_column, 'SELECT') THEN
      RAISE insufficient_privilege USING MESSAGE = format(
        'permission denied for space "%s": its owner must run GRANT SELECT ON %s TO %I',
        space.name, space.relation, current_user);
    END IF;
    first_space := space;
  END LOOP;
  RETURN space.relation;
END $$;

-- Gives a space the function weproxy.match_<id>, which tries one matching step and returns a term for each value,
-- empty where the step fails. A function for each space keeps its plans; planning would cost more than the look-up.
CREATE OR REPLACE FUNCTION weproxy.write_matcher(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql @search_path@ AS $$
BEGIN
  EXECUTE format($matcher$
    CREATE OR REPLACE FUNCTION weproxy.match_%1$s(texts text[], step text, context weproxy.contexts, entry_vectors boolean)
    RETURNS SETOF weproxy.term LANGUAGE plpgsql STABLE AS $body$
    DECLARE
      stop_words regdictionary;
    BEGIN
      IF step <> 'words' THEN
        RETURN QUERY
          SELECT value, CASE WHEN entry IS NOT NULL THEN ARRAY[entry] END,
                 CASE WHEN entry_vectors THEN (SELECT embedding FROM %2$s WHERE word = entry) END
          FROM unnest(texts) value LEFT JOIN LATERAL (
            SELECT word COLLATE "default" AS entry FROM %2$s
            WHERE weproxy.spelling(word) = weproxy.spelling(value) AND weproxy.has_direction(embedding) AND CASE
              WHEN word = value THEN true
              WHEN step = 'exact' THEN false
              WHEN step = 'phrase' THEN word IN (replace(value, ' ', '_'), replace(value, '_', ' '))
              ELSE 'phrase' = ANY (context.match) OR weproxy.fold(word) = weproxy.fold(value) END
            ORDER BY position, word LIMIT 1) best ON true;
        RETURN;
      END IF;
      stop_words := weproxy.stop_words(context.language);
      RETURN QUERY
        SELECT value, mean.entries, mean.embedding FROM unnest(texts) value LEFT JOIN LATERAL (
          SELECT array_agg(word COLLATE "default") AS entries, weproxy.unit(avg(weproxy.unit(embedding))) AS embedding
          FROM unnest(weproxy.split_words(value)) token, LATERAL (
            SELECT word, embedding FROM %2$s
            WHERE weproxy.spelling(word) = weproxy.spelling(token) AND weproxy.has_direction(embedding)
              AND (word = token OR 'case' = ANY (context.match))
            ORDER BY word <> token, position, word LIMIT 1) best
          WHERE ts_lexize(stop_words, weproxy.fold(token)) IS DISTINCT FROM '{}'
        ) mean ON weproxy.has_direction(mean.embedding);
    END $body$
  $matcher$, space.id, space.relation);
END $$;

SELECT weproxy.write_matcher(s) FROM weproxy.spaces s WHERE NOT is_attached;

-- The distinct values that have a vector, in no order: by the lexicon, else by the context's first step that succeeds.
CREATE OR REPLACE FUNCTION weproxy.terms(texts text[], context_name text, entry_vectors boolean DEFAULT true)
RETURNS SETOF weproxy.term
LANGUAGE plpgsql STABLE @search_path@ SET jit = off SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
DECLARE
  context weproxy.contexts;
  remaining text[] := weproxy.distinct_values(texts);
  tried text[];
  step text;
  term weproxy.term;
BEGIN
  PERFORM weproxy.space_table(ARRAY[context_name]);
  SELECT * INTO context FROM weproxy.contexts WHERE name = context_name COLLATE "default";
  IF EXISTS (SELECT FROM weproxy.lexicon l WHERE l.context = context.name) THEN
    RETURN QUERY
      SELECT l.value, l.entries, l.embedding FROM weproxy.lexicon l
      WHERE l.context = context.name AND l.value = ANY (remaining COLLATE "C") AND weproxy.has_direction(l.embedding);
    remaining := ARRAY(
      SELECT unnest(remaining) COLLATE "C" EXCEPT
      SELECT l.value FROM weproxy.lexicon l WHERE l.context = context.name AND l.value = ANY (remaining COLLATE "C"));
  END IF;
  FOREACH step IN ARRAY context.match LOOP
    EXIT WHEN cardinality(remaining) = 0;
    tried := remaining;
    remaining := '{}';
    FOR term IN EXECUTE format('SELECT * FROM weproxy.match_%s($1, $2, $3, $4)', context.space)
      USING tried, step, context, entry_vectors
    LOOP
      IF term.entries IS NULL THEN
        remaining := array_append(remaining, term.value);
      ELSE
        RETURN NEXT term;
      END IF;
    END LOOP;
  END LOOP;
END $$;

-- Like weproxy.terms, for vectors that a caller gave in place of texts.
CREATE OR REPLACE FUNCTION weproxy.given_terms(vectors text[], context_name text) RETURNS SETOF weproxy.term
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  space_table regclass := weproxy.space_table(ARRAY[context_name]);
  space weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE relation = space_table);
  given text;
  embedding vector;
BEGIN
  FOREACH given IN ARRAY vectors LOOP
    embedding := given::vector;
    IF vector_dims(embedding) <> space.dimensions THEN
      RAISE data_exception USING MESSAGE = format(
        'the vector has %s dimensions, and those of space "%s" have %s',
        vector_dims(embedding), space.name, space.dimensions);
    ELSIF weproxy.has_direction(embedding) THEN
      RETURN NEXT (given, '{}'::text[], embedding)::weproxy.term;
    END IF;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION weproxy.stop_words(language text) RETURNS regdictionary
LANGUAGE sql STABLE
RETURN ('pg_catalog.' || quote_ident(CASE language WHEN 'none' THEN 'simple' ELSE language || '_stem' END))::regdictionary;

-- The values once each, without NULL, in byte order.
CREATE OR REPLACE FUNCTION weproxy.distinct_values(texts text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE @search_path@ SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  IF cardinality(texts) = 1 AND texts[1] IS NOT NULL THEN
    RETURN ARRAY[texts[1]];
  END IF;
  RETURN ARRAY(SELECT DISTINCT value COLLATE "C" FROM unnest(texts) value WHERE value IS NOT NULL ORDER BY 1);
END $$;

-- A change to a word can alter a value's vector only if spelling(word) is among spellings(value).
CREATE OR REPLACE FUNCTION weproxy.spellings(texts text[]) RETURNS text[]
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  value text;
  word text;
  result text[] := '{}';
BEGIN
  FOREACH value IN ARRAY texts LOOP
    FOREACH word IN ARRAY array_append(weproxy.split_words(value), value) LOOP
      result := array_append(result, weproxy.spelling(word));
    END LOOP;
  END LOOP;
  RETURN result;
END $$;

-- Computes the lexicon rows of aliases from the space as it is now.
CREATE OR REPLACE PROCEDURE weproxy.refresh_aliases(context_name text)
LANGUAGE plpgsql @search_path@ AS $$
DECLARE
  aliases weproxy.lexicon[];
BEGIN
  -- Taken out first, so that an alias resolves through the space and not through another alias or itself.
  WITH removed AS (DELETE FROM weproxy.lexicon WHERE context = context_name AND alias_of IS NOT NULL RETURNING lexicon)
  SELECT array_agg(lexicon) INTO aliases FROM removed;
  INSERT INTO weproxy.lexicon (context, value, embedding, entries, alias_of)
  SELECT context_name, a.value, t.embedding, coalesce(t.entries, '{}'), a.alias_of
  FROM unnest(aliases) a
  LEFT JOIN weproxy.terms(ARRAY(SELECT alias_of FROM unnest(aliases)), context_name) t ON t.value = a.alias_of;
END $$;
