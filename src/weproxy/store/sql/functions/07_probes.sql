-- What the proxy asks on a client's connection. Requests and replies are UTF-8 JSON in bytea, which no client
-- encoding can spoil. They see the client's search_path, as its statement will.

CREATE OR REPLACE FUNCTION weproxy.decoded(message bytea) RETURNS text
LANGUAGE sql STABLE RETURN convert_from(message, 'UTF8');

CREATE OR REPLACE FUNCTION weproxy.encoded(reply json) RETURNS bytea
LANGUAGE sql STABLE RETURN convert_to(reply::text, 'UTF8');

-- `catalog`: what a statement's names mean. `session`: what decides about hints.
CREATE OR REPLACE FUNCTION weproxy.describe(request bytea, OUT catalog bytea, OUT session bytea)
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  names jsonb := weproxy.decoded(request);
  tables json := '{}';
BEGIN
  IF names -> 'tables' <> '[]' THEN
    SELECT coalesce(json_object_agg(given, (
      SELECT json_build_object(
        'view', CASE WHEN c.relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid) END,
        'columns', (
          SELECT json_object_agg(attname, context ORDER BY attnum)
          FROM pg_catalog.pg_attribute LEFT JOIN weproxy.context_columns
            ON (schema_name, table_name, column_name) = (n.nspname, c.relname, attname)
          WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))
      FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
      WHERE c.oid = to_regclass(given))), '{}')
    INTO tables FROM jsonb_array_elements_text(names -> 'tables') given;
  END IF;
  SELECT weproxy.encoded(json_build_object(
    'tables', tables,
    'ruled', ARRAY(SELECT DISTINCT column_name FROM weproxy.context_columns ORDER BY 1),
    'volatile', array_agg(proname) FILTER (WHERE provolatile = 'v'),
    'set_returning', array_agg(proname) FILTER (WHERE proretset),
    'visible', array_agg(proname) FILTER (WHERE pg_function_is_visible(oid))))
  INTO catalog FROM pg_catalog.pg_proc
  WHERE proname = ANY (ARRAY(SELECT jsonb_array_elements_text(names -> 'functions')::name))
    AND pronamespace <> 'weproxy'::regnamespace;
  SELECT weproxy.encoded(json_build_object(
    'takes_hints', weproxy.takes_hints(),
    'isolation', current_setting('transaction_isolation'),
    'rules', version,
    'contexts', (
      SELECT json_object_agg(name, json_build_array(
        space, min_similarity::float8, min_certainty > 0, match[1] = 'exact', recall, plan, probes, verify))
      FROM weproxy.contexts),
    'derived', (SELECT json_agg(json_build_array(space, frame, sources)) FROM weproxy.derived_spaces)))
  INTO session FROM weproxy.rules_seen;
END $$;

-- Runs a query that gives one JSON value, where it can neither write nor fail the transaction.
-- SAVEPOINT would not do, as a pipeline's implicit transaction refuses it. `query` is a template for format().
CREATE OR REPLACE FUNCTION weproxy.probe(query bytea, parameters text[]) RETURNS bytea
LANGUAGE plpgsql AS $$
DECLARE
  result json;
BEGIN
  -- STABLE would not stop a function from writing. Only a rollback undoes these settings, hence the RAISE.
  PERFORM set_config('transaction_read_only', 'on', true), set_config('client_min_messages', 'error', true);
  EXECUTE format(weproxy.decoded(query), VARIADIC parameters) INTO result;
  RAISE SQLSTATE 'WP000';
EXCEPTION
  WHEN SQLSTATE 'WP000' THEN RETURN weproxy.encoded(json_build_object('result', result));
  WHEN OTHERS THEN RETURN weproxy.encoded(json_build_object('error', SQLERRM));
END $$;

CREATE OR REPLACE FUNCTION weproxy.literal(value anyelement) RETURNS text
LANGUAGE sql STABLE AS $$ SELECT format('(%L::%s)', value, format_type(pg_typeof(value), -1)) $$;

CREATE OR REPLACE FUNCTION weproxy.is_vector(text) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN false;
CREATE OR REPLACE FUNCTION weproxy.is_vector(@vector@) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN true;

-- In one snapshot: how the client's view of a space differs from a mirror, and the terms of some values.
-- `vectors` holds, in order and in pgvector's binary form, the vectors of the terms that have a fingerprint.
-- Most members of a set are a word of the space as they stand, so for a set it lists only the others.
CREATE OR REPLACE FUNCTION weproxy.survey(request bytea, OUT reply bytea, OUT vectors bytea)
LANGUAGE plpgsql STABLE @search_path@ SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  space_id integer := asked ->> 'space';
  context text := asked ->> 'context';
  mirror jsonb := asked -> 'mirror';
  texts text[] := ARRAY(SELECT jsonb_array_elements_text(asked -> 'values'));
  tick bigint := (SELECT s.tick FROM weproxy.readable_spaces s WHERE s.id = space_id);
  unseen text[];
  terms json;
  matched_values text[];
  is_brief boolean := asked ->> 'kind' = 'set';
BEGIN
  IF tick IS NOT NULL AND weproxy.takes_hints() THEN
    unseen := weproxy.unseen(
      space_id, (mirror ->> 'snapshot')::pg_snapshot, 0, mirror ->> 'shape', (mirror ->> 'most')::integer);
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
  reply := weproxy.encoded(json_build_object('tick', tick, 'unseen', unseen, 'terms', terms,
    'rules', CASE WHEN is_brief THEN (SELECT version FROM weproxy.rules_seen) END, 'unmatched',
    CASE WHEN is_brief AND matched_values IS NOT NULL
      THEN ARRAY(SELECT unnest(texts) COLLATE "C" EXCEPT SELECT unnest(matched_values) COLLATE "C") END));
EXCEPTION WHEN OTHERS THEN
  reply := weproxy.encoded(json_build_object('error', SQLERRM));
END $$;

-- Confirms what the proxy has taken for granted in place of a survey: that the client sees a space just as the mirror
-- has it, and that the lexicon has none of `terms`, which are pairs of a context and a value.
-- It gives the view in which that holds, which may be empty, or NULL if it does not hold.
CREATE OR REPLACE FUNCTION weproxy.confirm(request bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
DECLARE
  asked jsonb := weproxy.decoded(request);
  term jsonb;
  latest text := weproxy.current_view();
BEGIN
  IF NOT weproxy.takes_hints() OR weproxy.unseen(
    (asked ->> 'space')::integer, (asked ->> 'snapshot')::pg_snapshot, (asked ->> 'tick')::bigint, asked ->> 'shape', 0
  ) IS NULL THEN
    RETURN NULL;
  END IF;
  FOR i IN 0 .. jsonb_array_length(asked -> 'terms') - 1 LOOP
    term := asked -> 'terms' -> i;
    IF EXISTS (SELECT FROM weproxy.whole_lexicon WHERE context = term ->> 0 AND value = term ->> 1) THEN
      RETURN NULL;
    END IF;
  END LOOP;
  -- The checks hold for this statement's snapshot, which a commit may have overtaken already.
  RETURN convert_to(CASE WHEN starts_with(latest, concat(pg_current_snapshot(), ' ')) THEN latest ELSE '' END, 'UTF8');
EXCEPTION WHEN OTHERS THEN
  RETURN NULL;
END $$;

-- The SQLSTATE that Postgres would give while parsing a script, or while analysing a query; NULL if there is none.
-- Nothing runs: the script is parsed whole, and then its added first statement fails.
CREATE OR REPLACE FUNCTION weproxy.syntax_fault(script bytea) RETURNS text
LANGUAGE plpgsql SET client_min_messages = error AS $$
BEGIN
  EXECUTE 'SHOW weproxy_has_no_such_setting; ' || weproxy.decoded(script);
  RETURN NULL;
EXCEPTION
  WHEN undefined_object THEN RETURN NULL;
  WHEN OTHERS THEN RETURN SQLSTATE;
END $$;

CREATE OR REPLACE FUNCTION weproxy.analysis_fault(query bytea, parameter_types bytea) RETURNS text
LANGUAGE plpgsql SET client_min_messages = error AS $$
BEGIN
  EXECUTE format('PREPARE weproxy_trial %s AS %s', (
    SELECT '(' || string_agg(CASE given WHEN '0' THEN 'unknown' ELSE given::regtype::text END, ', ') || ')'
    FROM json_array_elements_text(weproxy.decoded(parameter_types)::json) given), weproxy.decoded(query));
  DEALLOCATE weproxy_trial;
  RETURN NULL;
EXCEPTION WHEN OTHERS THEN
  RETURN SQLSTATE;
END $$;

-- The proxy's own errors are raised here, so that they abort the transaction like any other.
CREATE OR REPLACE FUNCTION weproxy.fail(sqlstate_code bytea, message bytea, hint bytea) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
  IF hint = '' THEN
    RAISE USING ERRCODE = weproxy.decoded(sqlstate_code), MESSAGE = weproxy.decoded(message);
  END IF;
  RAISE USING ERRCODE = weproxy.decoded(sqlstate_code), MESSAGE = weproxy.decoded(message), HINT = weproxy.decoded(hint);
END $$;
