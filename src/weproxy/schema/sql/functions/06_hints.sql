-- How a bound statement takes its hints. The proxy leaves each in a setting that ends with the transaction.

CREATE OR REPLACE FUNCTION weproxy.leave_hint(slot integer, hint bytea) RETURNS boolean
LANGUAGE sql
RETURN set_config('weproxy.hint_' || slot, convert_from(hint, 'UTF8'), true)
  || set_config('weproxy.unhinted', '0', true) IS NOT NULL;

-- For each question of a statement that is past the proxy's limits. A few may be all that Postgres gets to.
CREATE OR REPLACE FUNCTION weproxy.count_towards(refusal text) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF set_config('weproxy.unhinted', (current_setting('weproxy.unhinted')::integer + 1)::text, true)::integer > 5 THEN
    RAISE program_limit_exceeded USING MESSAGE = refusal,
      HINT = 'Split the statement, or SET weproxy.accelerate = off to have Postgres do it all, slowly.';
  END IF;
END $$;

-- While this stays the same, nobody has committed anything, so no row and no right has changed. VOLATILE, because it
-- needs a new snapshot: a cursor's own would not show a later REVOKE or TRUNCATE. It is NULL where it can have none,
-- after a write of the transaction's own, and on a standby, whose snapshots omit running transactions.
CREATE OR REPLACE FUNCTION weproxy.current_view() RETURNS text
LANGUAGE plpgsql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN CASE
    WHEN current_setting('transaction_isolation') = 'read committed'
      AND pg_current_xact_id_if_assigned() IS NULL AND NOT pg_is_in_recovery()
    THEN concat(pg_current_snapshot(), ' ', current_user)
  END;
END $$;

-- The hint in a slot, if it holds for this statement's snapshot and role. Calls wrap this in a sub-select, so it runs
-- once a statement. If words have changed since the mirror, it lists them as `suspects`, and by spelling as `changed`.
CREATE OR REPLACE FUNCTION weproxy.hint(slot integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  hint jsonb := nullif(current_setting('weproxy.hint_' || slot, true), '');
  mirror jsonb;
  unseen text[];
  changed text[] := '{}';
BEGIN
  IF hint IS NULL OR NOT weproxy.takes_hints() THEN
    RETURN NULL;
  END IF;
  FOR i IN 0 .. jsonb_array_length(hint -> 'mirrors') - 1 LOOP
    mirror := hint -> 'mirrors' -> i;
    -- An older cursor may find the hint of a later statement, so its own snapshot must be that one too.
    CONTINUE WHEN mirror ->> 'current_in' = weproxy.current_view()
      AND starts_with(mirror ->> 'current_in', concat(pg_current_snapshot(), ' '));
    unseen := (weproxy.unseen(mirror)).keys;
    IF unseen IS NULL THEN
      RETURN NULL;
    END IF;
    changed := changed || unseen;
  END LOOP;
  IF hint ->> 'rules' IS DISTINCT FROM (SELECT version FROM weproxy.rules_seen) THEN
    RETURN NULL;
  ELSIF changed = '{}' AND hint -> 'suspects' = '[]' THEN
    RETURN hint;
  END IF;
  RETURN hint || (
    SELECT jsonb_build_object('suspects', jsonb_agg(word), 'changed', jsonb_object_agg(weproxy.spelling(word), true))
    FROM (SELECT unnest(changed) UNION SELECT jsonb_array_elements_text(hint -> 'suspects')) words (word));
END $$;

-- Reading the change log would make unrelated SERIALIZABLE transactions conflict.
CREATE OR REPLACE FUNCTION weproxy.takes_hints() RETURNS boolean
LANGUAGE sql STABLE
RETURN lower(coalesce(current_setting('weproxy.accelerate', true), '')) NOT IN ('off', 'false', 'no', '0')
  AND current_setting('transaction_isolation') <> 'serializable';

CREATE OR REPLACE FUNCTION weproxy.digest(sorted_members text[]) RETURNS text
LANGUAGE sql STABLE
RETURN encode(sha256(convert_to(sorted_members::text, 'UTF8')), 'base64');

-- Options that carry a set along with the hint's answers for exactly that set. Passing it this way lets a statement
-- evaluate and digest the set once, however many rows search it.
CREATE OR REPLACE FUNCTION weproxy.within(members text[], hint jsonb) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
  sorted text[] := weproxy.distinct_values(members);
  changed jsonb := hint -> 'changed';
  options jsonb := jsonb_build_object(
    'members', sorted, 'answers', hint #> ARRAY['sets', weproxy.digest(sorted)], 'refusal', hint -> 'refusal');
BEGIN
  IF changed IS NULL THEN
    RETURN options;
  END IF;
  RETURN options || jsonb_build_object('changed', changed, 'suspects', ARRAY(
    SELECT member FROM unnest(sorted) member WHERE changed ?| weproxy.spellings(ARRAY[member])));
END $$;

-- A sub-select in the place of an array may give values or arrays of them.
CREATE OR REPLACE FUNCTION weproxy.elements(value text) RETURNS text[] LANGUAGE sql IMMUTABLE RETURN ARRAY[value];
CREATE OR REPLACE FUNCTION weproxy.elements(value text[]) RETURNS text[] LANGUAGE sql IMMUTABLE RETURN value;
