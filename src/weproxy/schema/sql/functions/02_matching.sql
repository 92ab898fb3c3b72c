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

-- The space in which to read each of these contexts, once it is clear that the role may. That is its own, unless the
-- frames differ. operators/describing.py chooses in the same way.
CREATE OR REPLACE FUNCTION weproxy.spaces_of(context_names text[]) RETURNS integer[]
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  context_name text;
  home weproxy.spaces;
  homes integer[] := '{}';
  models text[];
  chosen integer[];
BEGIN
  FOREACH context_name IN ARRAY context_names LOOP
    SELECT s.* INTO home FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space
    WHERE c.name = context_name COLLATE "default";
    IF NOT FOUND THEN
      RAISE undefined_object USING MESSAGE = format('context "%s" does not exist', context_name), HINT = coalesce(
        'Pass one of these as context => ''name'', or define it in a rule file: '
          || (SELECT string_agg(name, ', ' ORDER BY name) FROM weproxy.contexts) || '.',
        'Load word vectors with weproxy load FILE --space NAME, or give a context a model in a rule file.');
    ELSIF home.is_attached THEN
      RAISE invalid_parameter_value USING
        MESSAGE = format('context "%s" is that of the attached column %s, which has no words', context_name, home.name);
    ELSIF home.contents <> 'values' AND NOT has_column_privilege(home.relation, home.vector_column, 'SELECT') THEN
      PERFORM weproxy.refuse_reader(home);
    END IF;
    homes := homes || home.id;
  END LOOP;
  IF homes[1] = ALL (homes) THEN
    RETURN homes;
  END IF;
  models := ARRAY(SELECT model FROM weproxy.contexts WHERE name = ANY (context_names COLLATE "default"));
  IF models[1] = ALL (models) THEN
    RETURN homes;
  ELSIF array_remove(models, NULL) <> '{}' THEN
    RAISE invalid_parameter_value USING
      MESSAGE = format('cannot compare vectors of the contexts "%s", as they do not have the same model',
                       array_to_string(weproxy.distinct_values(context_names), '" and "')),
      HINT = 'Pass context => ''name'' to read every argument in one context.';
  END IF;
  SELECT array_agg(reading ORDER BY place) INTO chosen
  FROM unnest(homes) WITH ORDINALITY AS listed (space, place) JOIN weproxy.readings USING (space)
  GROUP BY frame HAVING count(*) = cardinality(homes) ORDER BY bool_and(reading = space) DESC, frame LIMIT 1;
  IF NOT FOUND THEN
    PERFORM weproxy.refuse_mixing(homes);
  END IF;
  PERFORM weproxy.refuse_reader(s) FROM weproxy.spaces s
  WHERE CASE WHEN id = ANY (chosen) THEN NOT has_column_privilege(relation, vector_column, 'SELECT') END;
  RETURN chosen;
END $$;

CREATE OR REPLACE FUNCTION weproxy.refuse_reader(space weproxy.spaces) RETURNS void
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  origins text := (  -- a derived space takes its rights from these
    SELECT string_agg(DISTINCT s.relation::text, ', ') FROM weproxy.derived_spaces d
    LEFT JOIN weproxy.derived_spaces part ON part.space = ANY (d.sources)
    JOIN weproxy.spaces s ON s.id = ANY (d.sources || d.frame || part.sources)
    WHERE d.space = (refuse_reader.space).id AND s.id NOT IN (SELECT made.space FROM weproxy.derived_spaces made));
BEGIN
  RAISE insufficient_privilege USING MESSAGE = format(
    'permission denied for space "%s": its owner must run GRANT SELECT ON %s TO %I%s', space.name,
    coalesce(origins, space.relation::text), current_user, CASE WHEN origins IS NOT NULL THEN ', and weproxy adapt refresh' END);
END $$;

CREATE OR REPLACE FUNCTION weproxy.refuse_mixing(space_ids integer[]) RETURNS void
LANGUAGE plpgsql STABLE AS $$
DECLARE
  names text[] := ARRAY(
    SELECT name FROM unnest(space_ids) WITH ORDINALITY AS listed (home, place)
    LEFT JOIN weproxy.derived_spaces d ON d.space = home JOIN weproxy.spaces s ON s.id = coalesce(frame, home)
    GROUP BY name ORDER BY min(place));
BEGIN
  RAISE invalid_parameter_value USING
    MESSAGE = format('cannot compare vectors of the spaces "%s" and "%s"', names[1], names[2]),
    HINT = 'Pass context => ''name'' to read every argument in one context' || CASE
      WHEN EXISTS (SELECT FROM weproxy.stores WHERE space = ANY (space_ids)) THEN '.'  -- a model cannot be aligned
      ELSE format(', or run: weproxy adapt align %s --to %s', names[2], names[1]) END;
END $$;

-- A vector of a translation's source, in that translation.
CREATE OR REPLACE FUNCTION weproxy.translated(embedding @vector@, space_id integer) RETURNS @vector@
LANGUAGE plpgsql STABLE @search_path@ SET row_security = on AS $$
DECLARE
  direction vector := weproxy.unit(embedding);
BEGIN
  RETURN (SELECT array_agg(shift - (weights <#> direction) ORDER BY dimension) FROM weproxy.readable_translations WHERE space = space_id);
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
        SELECT value, marked.entries, marked.embedding FROM unnest(texts) value LEFT JOIN LATERAL (
          SELECT array_agg(word COLLATE "default") FILTER (WHERE word IS NOT NULL) AS entries,
                 CASE WHEN min(token) = btrim(value) COLLATE "C" THEN sum(weproxy.unit(embedding))  -- just one word
                 ELSE weproxy.with_marks(sum(weproxy.unit(embedding)), array_agg(token) FILTER (WHERE word IS NULL),
                                         value, context.match, context.language) END AS embedding
          FROM unnest(weproxy.split_words(value)) token LEFT JOIN LATERAL (
            SELECT word, embedding FROM %2$s
            WHERE weproxy.spelling(word) = weproxy.spelling(token) AND weproxy.has_direction(embedding)
              AND (word = token OR 'case' = ANY (context.match))
              AND ts_lexize(stop_words, weproxy.fold(token)) IS DISTINCT FROM '{}'
            ORDER BY word <> token, position, word LIMIT 1) best ON true
          OFFSET 0  -- or the join's condition would compute the marks once more
        ) marked ON marked.embedding IS NOT NULL;
    END $body$
  $matcher$, space.id, space.relation);
END $$;

SELECT weproxy.write_matcher(s) FROM weproxy.spaces s WHERE NOT is_attached AND contents = 'vectors';

-- Those of some distinct values that a step of the context finds, each with the first such step.
CREATE OR REPLACE FUNCTION weproxy.matches(texts text[], context weproxy.contexts, entry_vectors boolean)
RETURNS TABLE (value text, entries text[], embedding @vector@, step text)
LANGUAGE plpgsql STABLE @search_path@ SET jit = off SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  remaining text[] := texts;
  tried text[];
BEGIN
  FOREACH step IN ARRAY context.match LOOP
    EXIT WHEN cardinality(remaining) = 0;
    tried := remaining;
    remaining := '{}';
    FOR value, entries, embedding IN EXECUTE format('SELECT * FROM weproxy.match_%s($1, $2, $3, $4)', context.space)
      USING tried, step, context, entry_vectors
    LOOP
      IF entries IS NULL THEN
        remaining := array_append(remaining, value);
      ELSE
        RETURN NEXT;
      END IF;
    END LOOP;
  END LOOP;
END $$;

-- The distinct values that have a vector, in no order: by the context's model, or by its lexicon and else its steps.
-- `reading` may name a translation of the context's space.
CREATE OR REPLACE FUNCTION weproxy.terms(
  texts text[], context_name text, entry_vectors boolean DEFAULT true, reading integer DEFAULT NULL, options jsonb DEFAULT NULL
) RETURNS SETOF weproxy.term
LANGUAGE plpgsql STABLE @search_path@ SET jit = off SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
DECLARE
  home integer := (weproxy.spaces_of(ARRAY[context_name]))[1];
  context weproxy.contexts;
  distinct_texts text[] := weproxy.distinct_values(texts);
BEGIN
  SELECT * INTO context FROM weproxy.contexts WHERE name = context_name COLLATE "default";
  context.space := coalesce(reading, home);
  IF context.model IS NOT NULL THEN
    RETURN QUERY SELECT * FROM weproxy.model_terms(distinct_texts, context, options);
    RETURN;
  ELSIF NOT EXISTS (SELECT FROM weproxy.contexts_with_lexicon WHERE name = context.name) THEN
    RETURN QUERY SELECT value, entries, embedding FROM weproxy.matches(distinct_texts, context, entry_vectors);
    RETURN;
  END IF;
  RETURN QUERY
    WITH listed AS MATERIALIZED (SELECT value, entries, embedding FROM weproxy.listed(distinct_texts, context))
    SELECT value, entries, CASE context.space WHEN home THEN embedding ELSE weproxy.translated(embedding, reading) END
    FROM listed WHERE weproxy.has_direction(embedding)
    UNION ALL
    SELECT value, entries, embedding FROM weproxy.matches(
      ARRAY(SELECT unnest(distinct_texts) COLLATE "C" EXCEPT SELECT value FROM listed), context, entry_vectors);
END $$;

-- Like weproxy.terms, for vectors that a caller gave in place of texts.
CREATE OR REPLACE FUNCTION weproxy.given_terms(vectors text[], context_name text, reading integer)
RETURNS SETOF weproxy.term
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  home integer := (weproxy.spaces_of(ARRAY[context_name]))[1];
  space weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE id = home);
  given text;
  embedding vector;
BEGIN
  FOREACH given IN ARRAY vectors LOOP
    embedding := given::vector;
    IF vector_dims(embedding) <> space.dimensions AND (space.contents, space.dimensions) <> ('values', 1) THEN  -- 1: not known yet
      RAISE data_exception USING MESSAGE = format(
        'the vector has %s dimensions, and those of space "%s" have %s',
        vector_dims(embedding), space.name, space.dimensions);
    ELSIF weproxy.has_direction(embedding) THEN
      embedding := CASE reading WHEN home THEN embedding ELSE weproxy.translated(embedding, reading) END;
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
