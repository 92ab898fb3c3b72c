-- How the calls of a bound statement take their answers from a hint.

-- For each query of a statement that is past the proxy's limits. A few may be all that Postgres gets to.
CREATE OR REPLACE FUNCTION weproxy.count_towards(refusal text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF set_config('weproxy.unhinted', (current_setting('weproxy.unhinted')::integer + 1)::text, true)::integer > 5 THEN
    RAISE program_limit_exceeded USING MESSAGE = refusal,
      HINT = 'Split the statement, or SET weproxy.accelerate = off to have Postgres do it all, slowly.';
  END IF;
END $$;

-- The `options` of a call, from a hint that weproxy.hint has checked. If words have changed, it adds their `spellings`.
-- `guesses` are terms that the proxy worked out without asking: [context, value, entries, unit vector or null].
CREATE OR REPLACE FUNCTION weproxy.options(hint jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  guess jsonb;
  term weproxy.term;
BEGIN
  IF hint ->> 'rules' <> (SELECT version FROM weproxy.rules_seen) THEN
    RETURN weproxy.void(hint, 'the rules, or the role''s rights to them, have changed');
  END IF;
  FOR i IN 0 .. coalesce(jsonb_array_length(hint -> 'guesses'), 0) - 1 LOOP
    guess := hint -> 'guesses' -> i;
    SELECT * INTO term FROM weproxy.terms(ARRAY[guess ->> 1], guess ->> 0);
    IF (CASE WHEN guess ->> 3 IS NULL THEN NOT FOUND
             ELSE to_jsonb(term.entries) @> (guess -> 2) AND to_jsonb(term.entries) <@ (guess -> 2)
               AND weproxy.unit(term.embedding) <-> (guess ->> 3)::vector < 1e-6 END) IS NOT TRUE THEN
      RETURN weproxy.void(hint, 'the proxy guessed the vector of one of its values wrongly');
    END IF;
  END LOOP;
  IF hint ? 'changed' THEN
    RETURN hint - '{stores, is_answered}'::text[] || jsonb_build_object('spellings', (
      SELECT jsonb_object_agg(weproxy.spelling(word), true) FROM jsonb_array_elements_text(hint -> 'changed') word));
  END IF;
  RETURN hint;
END $$;

CREATE OR REPLACE FUNCTION weproxy.digest(sorted_members text[]) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(sorted_members::text, 'UTF8')), 'base64');

-- Options that carry a set along with the hint's answers for exactly that set. Passing it this way lets a statement
-- evaluate and digest the set once, however many rows search it.
CREATE OR REPLACE FUNCTION weproxy.within(members text[], hint jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  sorted text[] := weproxy.distinct_values(members);
  spellings jsonb := hint -> 'spellings';
  options jsonb := jsonb_build_object('members', sorted, 'answers', hint #> ARRAY['sets', weproxy.digest(sorted)],
                                      'refusal', hint -> 'refusal', 'on_miss', hint -> 'on_miss');
BEGIN
  IF hint ?| '{supplied, is_narrowed}' THEN
    options := options || (SELECT jsonb_object_agg(key, hint -> key)
                           FROM unnest('{supplied, is_whole, is_answered, is_strict, is_narrowed}'::text[]) key WHERE hint ? key);
  END IF;
  IF spellings IS NULL THEN
    RETURN options;
  END IF;
  RETURN options || jsonb_build_object('spellings', spellings, 'changed', ARRAY(
    SELECT member FROM unnest(sorted) member WHERE spellings ?| weproxy.spellings(ARRAY[member])));
END $$;

-- A sub-select in the place of an array may give values or arrays of them.
CREATE OR REPLACE FUNCTION weproxy.elements(value text) RETURNS text[] LANGUAGE sql IMMUTABLE RETURN ARRAY[value];
CREATE OR REPLACE FUNCTION weproxy.elements(value text[]) RETURNS text[] LANGUAGE sql IMMUTABLE RETURN value;
