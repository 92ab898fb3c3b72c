-- What a text has besides the vectors of its words. A mark is a direction made from a hash: the same for the same
-- text, and about at right angles to all else. So it tells texts apart without drawing them toward any word.

-- Random numbers, the same on every platform: enough for the widest vector from each of 4,096 places.
CREATE OR REPLACE FUNCTION weproxy.noise() RETURNS real[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN ARRAY(SELECT (hashint4extended(generate_series(1, 16000 + 4096), 1) / 2::float8 ^ 63)::real);

-- The product of two stretches of the noise, which a session computes once, as a constant of its plan. Hashing each
-- dimension anew would take longer than looking up a word.
CREATE OR REPLACE FUNCTION weproxy.mark(value text, dimensions integer, length float8) RETURNS @vector@
LANGUAGE plpgsql STABLE AS $$
DECLARE
  hash bytea := sha256(convert_to(value, 'UTF8'));
  one integer := get_byte(hash, 0) * 16 + get_byte(hash, 1) % 16;
  other integer := get_byte(hash, 2) * 16 + get_byte(hash, 3) % 16;
BEGIN
  RETURN array_fill(length::real, ARRAY[dimensions])::@vector@ OPERATOR(@vector_schema@.*) weproxy.unit(
    (weproxy.noise())[one + 1 : one + dimensions]::@vector@ OPERATOR(@vector_schema@.*)
    (weproxy.noise())[other + 1 : other + dimensions]::@vector@);
END $$;

-- Texts that differ only in their spacing, or in case where the steps ignore that, are one text.
CREATE OR REPLACE FUNCTION weproxy.as_read(value text, steps text[]) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN btrim(regexp_replace(
  CASE WHEN 'case' = ANY (steps) THEN weproxy.fold(value) ELSE value END COLLATE "C", '[[:space:]_]+', ' ', 'g'));

-- A unit vector, with a slight mark for what no sum of words shows: their order, repetition and punctuation.
CREATE OR REPLACE FUNCTION weproxy.with_text_mark(embedding @vector@, value text, steps text[]) RETURNS @vector@
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN weproxy.unit(weproxy.unit(embedding) OPERATOR(@vector_schema@.+)
    weproxy.mark(' ' || weproxy.as_read(value, steps), @vector_schema@.vector_dims(embedding), 0.05));
END $$;

-- The stop words that turn a text's meaning round.
CREATE OR REPLACE FUNCTION weproxy.negations(language text) RETURNS text[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN CASE language
  WHEN 'english' THEN '{no, nor, not, t, against}'  -- t is what splitting leaves of n't
  WHEN 'dutch' THEN '{niet, niets, geen, zonder, tegen}'
  WHEN 'french' THEN '{ne, n, pas, sans}'
  WHEN 'german' THEN '{nicht, nichts, kein, keine, keinem, keinen, keiner, keines, ohne, gegen}'
  WHEN 'italian' THEN '{non, contro}'
  WHEN 'spanish' THEN '{no, ni, nada, sin, contra}'
  ELSE '{}'
END::text[];

-- A text's unit vector, from the sum of the unit vectors of some of its words, and a mark for each of the `others`.
-- It is NULL if that sum has no direction, as marks alone mean nothing.
CREATE OR REPLACE FUNCTION weproxy.with_marks(total @vector@, others text[], value text, steps text[], language text)
RETURNS @vector@ LANGUAGE plpgsql STABLE AS $$
DECLARE
  dimensions integer := @vector_schema@.vector_dims(total);
  word text;
BEGIN
  IF weproxy.has_direction(total) IS NOT TRUE THEN
    RETURN NULL;
  END IF;
  FOREACH word IN ARRAY coalesce(others, '{}') LOOP
    total := total OPERATOR(@vector_schema@.+) weproxy.mark(weproxy.as_read(word, steps), dimensions, CASE
      WHEN ts_lexize(weproxy.stop_words(language), weproxy.fold(word)) IS DISTINCT FROM '{}' THEN 1
      WHEN weproxy.fold(word) = ANY (weproxy.negations(language)) THEN 0.5
      ELSE 0.25 END);
  END LOOP;
  RETURN weproxy.with_text_mark(total, value, steps);
END $$;
