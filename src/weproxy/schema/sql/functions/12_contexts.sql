-- Asking about a context: how a value gets its vector, where it lies on an axis, and what a similarity is worth.

CREATE OR REPLACE FUNCTION weproxy.resolve(value text, context text DEFAULT 'default')
RETURNS TABLE (step text, space text, words text[], note text)
LANGUAGE plpgsql STABLE STRICT @search_path@ SET row_security = on AS $$
DECLARE
  home integer := (weproxy.spaces_of(ARRAY[context]))[1];
  rule weproxy.contexts := (SELECT c FROM weproxy.contexts c WHERE name = context COLLATE "default");
BEGIN
  IF rule.model IS NOT NULL THEN
    RETURN QUERY SELECT CASE WHEN rows = 0 THEN 'model' ELSE 'stored' END, rule.model, '{}'::text[], CASE
      WHEN rows = 0 THEN 'the proxy embeds it for each statement'
      WHEN rule.describe IS NOT NULL THEN format('from the descriptions of %s of its rows', rows) END
    FROM (SELECT count(*) AS rows FROM weproxy.readable_rows WHERE word = (SELECT weproxy.value_key(value))
            AND source IN (SELECT id FROM weproxy.stored_columns c WHERE c.space = home)) counted;
    RETURN;
  END IF;
  SELECT l.kind, l.entries, nullif(concat_ws(': ', 'as ' || nullif(listed_as COLLATE "C", l.value),
    CASE WHEN weproxy.has_direction(l.embedding) THEN l.note ELSE 'it has no vector' END), '')
  INTO step, words, note FROM weproxy.listed(ARRAY[resolve.value], rule) l;
  IF NOT FOUND THEN
    SELECT m.step, m.entries INTO step, words FROM weproxy.matches(ARRAY[value], rule, false) m;
    note := CASE coalesce(step, 'none')
      WHEN 'none' THEN 'no step finds it: ' || array_to_string(rule.match, ', ')
      WHEN 'words' THEN (
        SELECT 'marks for ' || string_agg(token, ', ') FROM unnest(weproxy.split_words(value)) token
        WHERE weproxy.spelling(token) <> ALL (SELECT weproxy.spelling(word) FROM unnest(words) word)) END;
  END IF;
  RETURN QUERY SELECT coalesce(step, 'none'), name, coalesce(words, '{}'), note FROM weproxy.spaces WHERE id = home;
END $$;

CREATE OR REPLACE FUNCTION weproxy.axis_score(value text, axis text, @reading@) RETURNS real
LANGUAGE plpgsql STABLE COST 1000 @search_path@ SET row_security = on AS $$
DECLARE
  context_name text := (@names(1)@)[1];
  home integer := (weproxy.spaces_of(ARRAY[context_name]))[1];
  learnt weproxy.axes := (SELECT ROW(a.*)::weproxy.axes FROM weproxy.readable_axes a WHERE name = axis COLLATE "default");
  in_frame integer := coalesce(
    (SELECT reading FROM weproxy.readings WHERE space = home AND frame = learnt.space),
    (SELECT home FROM weproxy.contexts own JOIN weproxy.contexts other USING (model) WHERE (own.space, other.space) = (home, learnt.space)));
BEGIN
  IF axis IS NULL THEN
    RETURN NULL;
  ELSIF learnt.name IS NULL THEN
    RAISE undefined_object USING MESSAGE = format('axis "%s" does not exist, or the role may not read its space', axis),
      HINT = coalesce('The axes are: ' || (SELECT string_agg(name, ', ' ORDER BY name) FROM weproxy.readable_axes) || '.',
                      'Make one with: weproxy adapt axis NAME --high WORDS --low WORDS');
  ELSIF in_frame IS NULL THEN
    PERFORM weproxy.refuse_mixing(ARRAY[learnt.space, home]);
  END IF;
  RETURN (SELECT learnt.shift - (learnt.weights <#> weproxy.unit(embedding))
          FROM weproxy.terms(ARRAY[value], context_name, true, in_frame, options));
END $$;

-- Fisher's transformation, after which the cosines of unrelated texts are about normally distributed.
CREATE OR REPLACE FUNCTION weproxy.stretched(similarity float8) RETURNS float8
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN atanh(float8larger(float8smaller(nullif(similarity, 'NaN'), 0.999999), -0.999999));

-- The context with its measure of chance: the 50%, 90% and 99% points of the stretched cosines between `samples` and
-- common words of its space. A space with too few words has the samples in their place, or else gets random directions.
CREATE OR REPLACE FUNCTION weproxy.calibrated(context weproxy.contexts, samples @vector@[]) RETURNS weproxy.contexts
LANGUAGE plpgsql STABLE @search_path@ SET jit = off SET max_parallel_workers_per_gather = 0 AS $$
DECLARE
  common CONSTANT text := $sql$
    SELECT word, embedding FROM %1$s WHERE word = ANY (ARRAY(SELECT word FROM (
      SELECT word FROM %1$s WHERE weproxy.has_direction(embedding) %2$s ORDER BY position, word LIMIT 20000
    ) commonest ORDER BY hashtext(word), word LIMIT 200))$sql$;
  space weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE id = context.space);
  trainings regclass[] := ARRAY(
    SELECT relation FROM weproxy.derived_spaces d, unnest(sources) WITH ORDINALITY AS listed (id, place)
    JOIN weproxy.spaces USING (id) WHERE d.space = context.space ORDER BY place);
  words vector[];
  points float8[];
BEGIN
  EXECUTE format('SELECT ARRAY(SELECT embedding FROM (%s) sample), count(*) FROM %s',
                 format(common, space.relation, ''), space.relation) INTO words, context.words;
  IF context.model IS NOT NULL AND cardinality(words) < 10 THEN
    words := samples;
  END IF;
  SELECT percentile_cont('{0.5, 0.9, 0.99}'::float8[]) WITHIN GROUP (ORDER BY weproxy.stretched(1 - (a <=> b))) INTO points
  FROM unnest(CASE WHEN cardinality(samples) >= 10 THEN samples ELSE words END) a, unnest(words) b
  WHERE a <> b AND cardinality(words) >= 10;
  context.chance := CASE WHEN points[1] < points[2] AND points[2] < points[3] THEN points
                         ELSE ARRAY[0, 1.2816 / sqrt(space.dimensions), 2.3263 / sqrt(space.dimensions)] END;
  context.disagreement := NULL;
  IF cardinality(trainings) > 1 THEN  -- the part of a cosine that the second training does not share
    EXECUTE format($sql$
      WITH shared AS MATERIALIZED (
        SELECT word, one.embedding AS one, other.embedding AS other FROM (%s) one JOIN %s other USING (word))
      SELECT $1 * sqrt(1 - least(corr(
        weproxy.stretched(1 - (a.one <=> b.one)), weproxy.stretched(1 - (a.other <=> b.other))) ^ 2, 1))
      FROM shared a JOIN shared b ON a.word < b.word
    $sql$, format(common, trainings[1], format('AND word IN (SELECT word FROM %s)', trainings[2])), trainings[2])
    INTO context.disagreement USING (context.chance[2] - context.chance[1]) / 1.2816;
  END IF;
  RETURN context;
END $$;

-- `texts` are some values of the context's columns.
CREATE OR REPLACE FUNCTION weproxy.calibrate(context_name text, texts text[] DEFAULT '{}') RETURNS void
LANGUAGE plpgsql @search_path@ AS $$
BEGIN
  UPDATE weproxy.contexts c SET (chance, disagreement, words) = (
    SELECT chance, disagreement, words FROM weproxy.calibrated(c, ARRAY(
      SELECT embedding FROM weproxy.terms(texts, context_name) ORDER BY hashtext(value), value LIMIT 200)))
  WHERE name = context_name;
END $$;

-- An alias must keep its target's vector when new functions give the target another.
DO $$
DECLARE
  context_name text;
BEGIN
  FOR context_name IN
    SELECT c.name FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space
    WHERE c.name IN (SELECT context FROM weproxy.lexicon WHERE alias_of IS NOT NULL)
  LOOP
    CALL weproxy.refresh_aliases(context_name);
  END LOOP;
END $$;

SELECT weproxy.calibrate(c.name) FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space
WHERE chance IS NULL AND NOT is_attached AND model IS NULL;

-- How likely it is that so many unrelated candidates all stay below a similarity.
CREATE OR REPLACE FUNCTION weproxy.beats_chance(similarity float8, candidates bigint, context weproxy.contexts)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  -- Where another training might put it: the middles of a normal distribution's fifths.
  shifts CONSTANT float8[] := CASE WHEN context.disagreement > 0 THEN '{-1.2816, -0.5244, 0, 0.5244, 1.2816}'::float8[]
                                   ELSE '{0}' END;
  shift float8;
  score float8;
  tail float8;
  total float8 := 0;
BEGIN
  IF context.chance IS NULL THEN
    RAISE object_not_in_prerequisite_state USING MESSAGE = format('context "%s" is not calibrated', context.name),
      HINT = CASE WHEN context.model IS NULL THEN 'Run: weproxy adapt refresh' ELSE 'It will be once its values are embedded.' END;
  ELSIF candidates < 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = format('candidates must be 1 or more, not %s', candidates);
  END IF;
  FOREACH shift IN ARRAY shifts LOOP
    score := weproxy.stretched(similarity) + shift * coalesce(context.disagreement, 0) - context.chance[2];
    -- In standard deviations of a normal distribution, which has those points at 0, 1.2816 and 2.3263.
    score := 1.2816 + score * CASE WHEN score < 0 THEN 1.2816 / (context.chance[2] - context.chance[1])
                                   ELSE 1.0447 / (context.chance[3] - context.chance[2]) END;
    score := float8larger(float8smaller(score, 30), -30);
    -- Börjesson and Sundberg's form of the normal tail, within 0.3% however far out. erfc came with Postgres 16.
    tail := exp(-(score ^ 2) / 2) / sqrt(2 * pi()) / (0.661 * abs(score) + 0.339 * sqrt(score ^ 2 + 5.51));
    total := total + exp(float8larger(
      coalesce(candidates, greatest(context.words, 1)) * ln(CASE WHEN score > 0 THEN 1 - tail ELSE tail END), -80));
  END LOOP;
  RETURN total / cardinality(shifts);
END $$;

CREATE OR REPLACE FUNCTION weproxy.certainty(similarity float8, candidates bigint DEFAULT NULL, @reading@) RETURNS real
LANGUAGE plpgsql STABLE AS $$
DECLARE
  context_name text := (@names(1)@)[1];
  rule weproxy.contexts := (SELECT c FROM weproxy.contexts c WHERE name = context_name COLLATE "default");
BEGIN
  IF rule.chance IS NULL THEN
    PERFORM weproxy.spaces_of(ARRAY[context_name]);  -- for its errors
  END IF;
  RETURN round(weproxy.beats_chance(similarity, candidates, rule)::numeric, 6);
END $$;

-- The lowest similarity that has this certainty.
CREATE OR REPLACE FUNCTION weproxy.similarity_at(certainty float8, candidates bigint, context weproxy.contexts)
RETURNS float8 LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  similarity float8 := 0;
BEGIN
  FOR halving IN 1 .. 24 LOOP
    similarity := similarity
      + 0.5::float8 ^ halving * CASE WHEN weproxy.beats_chance(similarity, candidates, context) < certainty THEN 1 ELSE -1 END;
  END LOOP;
  RETURN similarity;
END $$;

-- What these contexts' rules ask of a result among so many candidates, or of one in the whole space. NULL if nothing.
CREATE OR REPLACE FUNCTION weproxy.least_similarity(context_names text[], candidates bigint) RETURNS real
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT max(greatest(min_similarity, CASE WHEN min_certainty > 0 AND candidates IS DISTINCT FROM 0
                                        THEN weproxy.similarity_at(min_certainty, candidates, c) END))
    FROM weproxy.contexts c WHERE name = ANY (context_names COLLATE "default"));
END $$;
