-- How a statement gets its hint, checks it, and reports that it had to do without. operators/hint.py has its form.

CREATE OR REPLACE FUNCTION weproxy.is_accelerating() RETURNS boolean
LANGUAGE sql STABLE
RETURN lower(coalesce(current_setting('weproxy.accelerate', true), '')) NOT IN ('off', 'false', 'no', '0');

-- Reading the change log would make unrelated SERIALIZABLE transactions conflict.
CREATE OR REPLACE FUNCTION weproxy.takes_hints() RETURNS boolean
LANGUAGE sql STABLE
RETURN weproxy.is_accelerating() AND current_setting('transaction_isolation') <> 'serializable';

-- The session's settings for pgvector's indexes. Until its library is loaded, those at their default are NULL.
CREATE OR REPLACE FUNCTION weproxy.index_settings() RETURNS text
LANGUAGE sql STABLE
RETURN concat_ws(' ', coalesce(nullif(current_setting('hnsw.ef_search', true), ''), '40'),
                      coalesce(nullif(current_setting('ivfflat.probes', true), ''), '1'));

-- Why the session's settings void a hint; NULL if they do not. Turning off enable_indexscan asks for exact rows.
CREATE OR REPLACE FUNCTION weproxy.void_by_session(hint jsonb) RETURNS text
LANGUAGE sql STABLE
RETURN CASE
  WHEN NOT weproxy.takes_hints() THEN 'the transaction is SERIALIZABLE, or weproxy.accelerate is off'
  WHEN hint ->> 'enable_indexscan' <> current_setting('enable_indexscan') THEN 'enable_indexscan has changed'
  WHEN hint ? 'index_settings' AND hint ->> 'index_settings' <> weproxy.index_settings() THEN 'a setting of its index has changed'
END;

CREATE OR REPLACE FUNCTION weproxy.log_files() RETURNS oid[]
LANGUAGE sql STABLE
RETURN ARRAY[pg_relation_filenode('weproxy.changes'), pg_relation_filenode('weproxy.change_logs')];

-- A hint that is no parameter waits in one of 100 settings, which end with the transaction.
CREATE OR REPLACE FUNCTION weproxy.leave_hint(ticket integer, hint bytea) RETURNS boolean
LANGUAGE sql
RETURN set_config('weproxy.hint_' || ticket % 100, convert_from(hint, 'UTF8'), true)
  || set_config('weproxy.unhinted', '0', true) IS NOT NULL;

-- A cursor reads its hint at its first FETCH, by when a later statement may have taken its setting.
CREATE OR REPLACE FUNCTION weproxy.left_hint(ticket integer) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  hint jsonb := nullif(current_setting('weproxy.hint_' || ticket % 100, true), '');
BEGIN
  RETURN CASE WHEN (hint #>> '{on_miss, ticket}')::integer = ticket THEN hint
              WHEN hint IS NOT NULL THEN jsonb_build_object('on_miss', jsonb_build_object(
                'ticket', ticket, 'cause', 'a later statement replaced the proxy''s results for it')) END;
END $$;

-- The hint, if it holds for this statement's snapshot, role and settings. Statements wrap this in a sub-select, so it
-- runs once. With a guard and a mirror that lacks nothing, one query is the whole check.
--
-- That query gives the same result in the same snapshot, so the setting weproxy.checked keeps its last success. Two
-- snapshots that read alike may still differ on a standby, which lists no running transactions, and by one's own writes.
CREATE OR REPLACE FUNCTION weproxy.hint(hint jsonb, guard weproxy.guard DEFAULT NULL) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan
SET enable_seqscan = off SET jit = off AS $$
DECLARE
  inputs text := CASE WHEN pg_current_xact_id_if_assigned() IS NULL AND NOT pg_is_in_recovery() THEN concat_ws(
    ' ', pg_current_snapshot(), hint #>> '{mirrors, 0, tokens, 0}', hint ->> 'rules', guard.triggers, guard.trigger_versions,
    hint #>> '{mirrors, 0, all_columns}') END;
BEGIN
  IF hint -> 'mirrors' = '[]' AND weproxy.takes_hints() THEN  -- weproxy.options checks the rules
    RETURN hint;
  ELSIF weproxy.void_by_session(hint) IS NULL AND (hint ? 'pass' OR NOT row_security_active(guard.relation))
    AND guard.log_files = weproxy.log_files() THEN
    IF inputs = current_setting('weproxy.checked', true) THEN
      RETURN hint;
    END IF;
    IF hint #> '{mirrors, 0, all_columns}' IS NOT NULL THEN
      IF NOT EXISTS (SELECT FROM weproxy.versions_current_in_other_columns WHERE token = (hint #>> '{mirrors, 0, tokens, 0}')::uuid) THEN
        RETURN weproxy.checked_in_full(hint, guard);
      END IF;
    END IF;
    PERFORM set_config('weproxy.checked', coalesce(inputs, ''), false) FROM weproxy.current_versions
    WHERE token = (hint #>> '{mirrors, 0, tokens, 0}')::uuid
      AND guard.trigger_versions = ARRAY(SELECT xmin FROM pg_trigger WHERE oid = ANY (guard.triggers) ORDER BY oid)
      AND hint ->> 'rules' ^@ (SELECT version::text FROM weproxy.rules_version LIMIT 1);
    IF FOUND THEN
      RETURN hint;
    END IF;
  END IF;
  RETURN weproxy.checked_in_full(hint, guard);
END $$;

-- What only the proxy can compute stays.
CREATE OR REPLACE FUNCTION weproxy.void(hint jsonb, cause text) RETURNS jsonb
LANGUAGE sql IMMUTABLE
RETURN CASE WHEN hint ? 'supplied' THEN jsonb_build_object(
    'supplied', hint -> 'supplied', 'is_whole', hint -> 'is_whole', 'is_strict', hint -> 'is_strict', 'fuzzy', hint -> 'fuzzy') ELSE '{}' END
  || jsonb_build_object('on_miss', (hint -> 'on_miss') || jsonb_build_object('cause', cause));

-- Adds to the hint's `changed` the keys on which its mirrors and the statement disagree.
CREATE OR REPLACE FUNCTION weproxy.checked_in_full(hint jsonb, guard weproxy.guard) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  mirror jsonb;
  seen record;
  ahead integer;
  changed text[] := '{}';
  is_guarded boolean := guard.log_files = weproxy.log_files() AND jsonb_array_length(hint -> 'mirrors') = 1
    AND guard.trigger_versions = ARRAY(SELECT xmin FROM pg_trigger WHERE oid = ANY (guard.triggers) ORDER BY oid);
BEGIN
  IF hint ? 'mirrors' IS NOT TRUE THEN
    RETURN hint;
  ELSIF weproxy.void_by_session(hint) IS NOT NULL THEN
    RETURN weproxy.void(hint, weproxy.void_by_session(hint));
  ELSIF hint ->> 'rules' ^@ (SELECT coalesce(min(version::text), '') FROM weproxy.rules_version) IS NOT TRUE THEN
    RETURN weproxy.void(hint, 'the rules have changed');
  END IF;
  FOR i IN 0 .. jsonb_array_length(hint -> 'mirrors') - 1 LOOP
    mirror := hint -> 'mirrors' -> i;
    IF hint ? 'pass' THEN
      seen := weproxy.unseen_by_pass(mirror, hint -> 'pass');
    ELSE
      seen := weproxy.unseen(CASE WHEN is_guarded THEN mirror - 'signature' ELSE mirror END);
    END IF;
    IF seen.token IS NULL THEN
      RETURN weproxy.void(hint, 'its snapshot has none of the mirror''s versions');
    ELSIF seen.keys IS NULL THEN
      RETURN weproxy.void(hint, 'too many rows have changed, or the table itself, or the role''s rights to it');
    END IF;
    changed := changed || seen.keys;
    ahead := mirror #>> ARRAY['ahead_of', seen.token::text];
    IF ahead > 0 THEN
      changed := changed || ARRAY(SELECT json_array_elements_text((mirror ->> 'latest_keys')::json) LIMIT ahead);
    END IF;
    IF hint #>> '{on_miss, ticket}' = '0' AND (guard.relation IS NULL OR cardinality(seen.keys) > 16) THEN
      RAISE INFO USING ERRCODE = CASE WHEN guard.relation IS NULL THEN 'WP002' ELSE 'WP003' END,
        MESSAGE = 'weproxy: the plan''s guard or the mirror is out of date', DETAIL = mirror ->> 'space',
        HINT = cardinality(seen.keys);
    END IF;
  END LOOP;
  IF changed = '{}' THEN
    RETURN hint;
  END IF;
  RETURN hint || jsonb_build_object(
    'changed', ARRAY(SELECT unnest(changed) UNION SELECT jsonb_array_elements_text(hint -> 'changed')));
END $$;

-- Called where Postgres is about to search for itself. An INFO reaches the proxy whatever client_min_messages says.
-- Returns true if the proxy will discard the result and send the statement again, so that there is no need to search.
CREATE OR REPLACE FUNCTION weproxy.report_miss(on_miss jsonb, search text, cause text) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  execution text := concat(extract(epoch FROM statement_timestamp()), ' ', on_miss -> 'ticket');
BEGIN
  IF on_miss ? 'ticket' AND current_setting('weproxy.missed', true) IS DISTINCT FROM execution THEN
    execution := set_config('weproxy.missed', execution, true);
    RAISE INFO USING ERRCODE = 'WP001', MESSAGE = coalesce(on_miss ->> 'cause', cause), DETAIL = on_miss ->> 'ticket';
  END IF;
  IF on_miss -> 'retries' = 'true' THEN
    -- A policy or a function may write, and this execution must keep none of that. The setting ends with the savepoint.
    IF pg_current_xact_id_if_assigned() IS NOT NULL THEN
      PERFORM weproxy.refuse_stand_in();
    END IF;
    RETURN set_config('transaction_read_only', 'on', true) IS NOT NULL;
  END IF;
  RAISE DEBUG 'weproxy: % computed without a hint', search;
  RETURN false;
END $$;
