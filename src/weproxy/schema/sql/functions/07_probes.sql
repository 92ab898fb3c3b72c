-- What the proxy asks on a client's connection. Requests and replies are UTF-8 JSON in bytea, which no client
-- encoding can spoil. They see the client's search_path, as its statement will.

CREATE OR REPLACE FUNCTION weproxy.decoded(message bytea) RETURNS text
LANGUAGE sql STABLE RETURN convert_from(message, 'UTF8');

CREATE OR REPLACE FUNCTION weproxy.encoded(reply json) RETURNS bytea
LANGUAGE sql STABLE RETURN convert_to(reply::text, 'UTF8');

-- The indexes that can order a table, or its partitions, by a distance: each one's method, and IVFFlat's lists.
CREATE OR REPLACE FUNCTION weproxy.vector_indexes(relation regclass) RETURNS json
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    WITH RECURSIVE members (member) AS (
      SELECT relation::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN members ON inhparent = member)
    SELECT json_object_agg(relname, json_build_array(amname, coalesce(
      (SELECT option_value::integer FROM pg_options_to_table(reloptions) WHERE option_name = 'lists' AND amname = 'ivfflat'), 100)) ORDER BY c.oid)
    FROM members JOIN pg_index ON indrelid = member JOIN pg_class c ON c.oid = indexrelid JOIN pg_am am ON am.oid = relam
    WHERE am.oid >= 16384 AND indisvalid AND pg_index_column_has_property(c.oid, 1, 'distance_orderable') IS NOT FALSE);
END $$;

-- Empty if the view is dropped while this waits for its lock. The client's statement would go on with a new one of that name.
CREATE OR REPLACE FUNCTION weproxy.view_definition(relation oid) RETURNS text
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RETURN coalesce(pg_catalog.pg_get_viewdef(relation), '');
EXCEPTION WHEN SQLSTATE 'XX000' THEN
  RETURN '';
END $$;

-- What a statement's names mean. `distances` are those of pgvector's operators and functions that it names.
CREATE OR REPLACE FUNCTION weproxy.describe(names jsonb) RETURNS bytea
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  tables json := '{}';
  strays json;
  vector_schema text;
  expands boolean := names -> 'searchers' <> '[]';
BEGIN
  IF names -> 'tables' <> '[]' THEN
    SELECT coalesce(json_object_agg(given, (
      SELECT json_build_object(
        'view', CASE WHEN c.relkind IN ('v', 'm') THEN weproxy.view_definition(c.oid) END,
        'is_materialized', c.relkind = 'm',
        'is_outdated', c.relkind = 'v' AND EXISTS (  -- an old snapshot shows an old definition, and Postgres takes the new
          SELECT FROM pg_catalog.pg_rewrite r
          WHERE ev_class = c.oid AND r.xmax <> '0' AND currtid2('pg_catalog.pg_rewrite', r.ctid) <> r.ctid),
        'unique_keys', ARRAY(
          SELECT to_json(ARRAY(SELECT attname FROM pg_catalog.pg_attribute WHERE attrelid = c.oid AND attnum = ANY (indkey)))
          FROM pg_catalog.pg_index WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL
            AND indexprs IS NULL AND (c.relkind = 'p' OR NOT c.relhassubclass) ORDER BY indexrelid),
        'schema', nspname,
        'is_readable', expands AND has_table_privilege(c.oid, 'SELECT'),
        'has_row_security', expands AND relrowsecurity,
        'has_invokers_rights', reloptions && '{security_invoker=true, security_invoker=on}',
        'is_temporary', c.relpersistence = 't',
        'spaces', (SELECT json_object_agg(id, json_build_array(weproxy.key_columns(s), weproxy.key_types(s)) ORDER BY id)
                   FROM weproxy.spaces s WHERE relation = c.oid AND is_attached AND contents = 'vectors'),
        'stored', (
          SELECT json_object_agg(column_name, json_build_array(
            sc.id, context, weproxy.key_columns(s),
            CASE WHEN s.id IS NOT NULL AND weproxy.may_read_columns(c.oid, weproxy.key_columns(s)) THEN weproxy.key_types(s) END,
            EXISTS (SELECT FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_collation co ON co.oid = attcollation
                    WHERE (attrelid, attname) = (c.oid, column_name) AND atttypid IN ('text'::regtype, 'varchar'::regtype)
                      AND collisdeterministic)) ORDER BY sc.id)
          FROM weproxy.stored_columns sc JOIN weproxy.stores USING (space) LEFT JOIN weproxy.spaces s ON s.id = log
          WHERE sc.relation = c.oid),
        'sharded', ARRAY(SELECT vector_column FROM weproxy.sharded_columns WHERE relation = c.oid AND c.relkind = 'p' ORDER BY 1),
        'vector_indexes', CASE WHEN c.oid IN (SELECT relation FROM weproxy.spaces) THEN weproxy.vector_indexes(c.oid) END,
        'stored_types', (
          SELECT json_object_agg(attname, typname ORDER BY attnum) FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
          WHERE attrelid = c.oid AND attnum > 0 AND attgenerated <> 'v' AND names -> 'distances' <> '[]'
            AND typnamespace = 'pg_catalog'::regnamespace),
        'types', ARRAY(  -- only for the digest: a stand-in's parameters take theirs from these
          SELECT concat_ws(' ', atttypid, atttypmod, attcollation) FROM pg_catalog.pg_attribute
          WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum),
        'columns', (
          SELECT json_object_agg(attname, context ORDER BY attnum)
          FROM pg_catalog.pg_attribute LEFT JOIN weproxy.context_columns
            ON (schema_name, table_name, column_name) = (n.nspname, c.relname, attname)
          WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped))
      FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
      WHERE c.oid = to_regclass(given))), '{}')
    INTO tables FROM jsonb_array_elements_text(names -> 'tables') given;
    -- Each statement asks, and mostly no ruled column has changed its name. This test needs only Postgres's caches.
    IF EXISTS (
      SELECT FROM weproxy.column_pins p
      WHERE (pg_catalog.pg_identify_object_as_address('pg_catalog.pg_class'::regclass, relation, number)).object_names
        IS DISTINCT FROM ARRAY[schema_name, table_name, column_name]::text[]
    ) THEN
      SELECT json_object_agg(given, weproxy.strays(to_regclass(given)))
      INTO strays FROM jsonb_array_elements_text(names -> 'tables') given;
    END IF;
  END IF;
  IF names -> 'distances' <> '[]' THEN  -- NULL if the search path has a namesake before pgvector's
    SELECT home INTO vector_schema FROM pg_catalog.pg_extension, concat(extnamespace::regnamespace) home
    WHERE extname = 'vector' AND NOT EXISTS (
      SELECT FROM jsonb_array_elements_text(names -> 'distances') name, pg_catalog.pg_type t,
        format('%s(%2$s.%3$s,%2$s.%3$s)', name, home, typname) signature
      WHERE typnamespace = extnamespace AND typname IN ('vector', 'halfvec') AND name NOT IN ('<~>', 'hamming_distance') AND CASE
        WHEN NOT has_schema_privilege(extnamespace, 'USAGE') THEN true
        WHEN starts_with(name, '<') THEN to_regoperator(signature) <> to_regoperator(home || '.' || signature)
        ELSE to_regprocedure(signature) <> to_regprocedure(home || '.' || signature) END);
  END IF;
  RETURN (SELECT weproxy.encoded(json_build_object(
    'tables', tables,
    'vector_schema', vector_schema,
    'strays', strays,
    'routines', CASE WHEN expands THEN weproxy.describe_routines(ARRAY(SELECT jsonb_array_elements_text(names -> 'searchers')::name)) END,
    'ruled', ARRAY(SELECT DISTINCT column_name FROM weproxy.context_columns ORDER BY 1),
    'with_model', ARRAY(SELECT name FROM weproxy.contexts WHERE model IS NOT NULL ORDER BY 1),
    'with_certainty', ARRAY(SELECT name FROM weproxy.contexts WHERE min_certainty > 0 ORDER BY 1),
    'users_operators', ARRAY(  -- on Postgres's own types, and not an extension's immutable ones
      SELECT DISTINCT oprname FROM pg_catalog.pg_operator o JOIN pg_catalog.pg_proc f ON f.oid = oprcode
      WHERE o.oid >= 16384 AND oprleft < 16384 AND oprright < 16384 AND (f.provolatile <> 'i' OR f.probin IS NULL)
        AND names -> 'distances' <> '[]' ORDER BY 1),
    'known', array_agg(DISTINCT proname),
    'users', array_agg(DISTINCT proname) FILTER (WHERE oid >= 16384 AND probin IS NULL),
    'mutable', array_agg(DISTINCT proname) FILTER (WHERE provolatile <> 'i'),
    'volatile', array_agg(proname ORDER BY proname) FILTER (WHERE provolatile = 'v'),
    'set_returning', array_agg(proname ORDER BY proname) FILTER (WHERE proretset),
    'visible', array_agg(proname ORDER BY proname) FILTER (WHERE pg_function_is_visible(oid))))
  FROM pg_catalog.pg_proc
  WHERE proname = ANY (ARRAY(SELECT jsonb_array_elements_text(names -> 'functions')::name))
    AND pronamespace <> 'weproxy'::regnamespace);
END $$;

-- What decides about hints on a connection.
CREATE OR REPLACE FUNCTION weproxy.session_state() RETURNS bytea
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
  RETURN weproxy.encoded(json_build_object(
    'takes_hints', weproxy.takes_hints(),
    'isolation', current_setting('transaction_isolation'),
    'enable_indexscan', current_setting('enable_indexscan'),
    'index_settings', weproxy.index_settings(),
    'timeout', current_setting('statement_timeout'),
    'role', current_user,
    'rules', (SELECT version FROM weproxy.rules_seen),
    'contexts', (
      SELECT json_object_agg(name, json_build_array(
        space, min_similarity::float8, min_certainty > 0, match, language,
        name IN (SELECT name FROM weproxy.contexts_with_lexicon), model, (SELECT space FROM weproxy.stores WHERE context = name),
        recall, plan, probes, verify))
      FROM weproxy.contexts),
    'derived', (SELECT json_agg(json_build_array(space, frame, sources)) FROM weproxy.derived_spaces)));
END $$;

-- How the transaction sees a mirror's space; see weproxy.unseen. It locks the table, so that its columns stay as they
-- are until the statement has run. The mirror may have a `table`, which is how the statement names that,
-- and the `views` through which it reads that. They are locked too, and must still be as the `catalog` had them.
CREATE OR REPLACE FUNCTION weproxy.inspect(request bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET row_security = on SET jit = off AS $$
DECLARE
  mirror jsonb := weproxy.decoded(request);
  space weproxy.spaces;
BEGIN
  SELECT * INTO space FROM weproxy.readable_spaces WHERE id = (mirror ->> 'space')::integer;
  IF NOT weproxy.takes_hints() THEN
    RETURN weproxy.encoded('{}');
  ELSIF space.id IS NULL THEN  -- if only a policy is in the way, the proxy gets the table's name
    RETURN weproxy.encoded(coalesce((
      SELECT json_build_object('under_policy', (pg_catalog.pg_identify_object('pg_catalog.pg_class'::regclass, relation, 0)).identity)
      FROM weproxy.spaces s WHERE id = (mirror ->> 'space')::integer AND relation = to_regclass(mirror ->> 'table')
        AND weproxy.may_read_columns(relation, vector_column || weproxy.key_columns(s))), '{}'));
  END IF;
  EXECUTE format('SELECT FROM ONLY %s LIMIT 0', CASE space.contents WHEN 'values' THEN weproxy.readable_values(space.id) ELSE space.relation::text END);
  IF mirror ->> 'table' IS NOT NULL AND to_regclass(mirror ->> 'table') IS DISTINCT FROM space.relation THEN
    RAISE 'it was renamed meanwhile';
  END IF;
  IF mirror ? 'views' THEN
    FOR i IN 0 .. jsonb_array_length(mirror -> 'views') - 1 LOOP
      EXECUTE format('SELECT FROM %s LIMIT 0', (mirror -> 'views' ->> i)::regclass);
    END LOOP;
    IF weproxy.short_digest(weproxy.describe(mirror -> 'names')) <> mirror ->> 'catalog' THEN
      RAISE 'a view was replaced meanwhile';
    END IF;
  END IF;
  RETURN (SELECT weproxy.encoded(json_build_object('token', token, 'keys', keys, 'table', identity))
          FROM weproxy.unseen(mirror), pg_catalog.pg_identify_object('pg_catalog.pg_class'::regclass, space.relation, 0));
EXCEPTION WHEN OTHERS THEN
  RETURN weproxy.encoded(json_build_object('error', SQLERRM));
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
CREATE OR REPLACE FUNCTION weproxy.is_vector(float8[]) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN true;

-- A query as weproxy.answer gets it.
CREATE OR REPLACE FUNCTION weproxy.query_text(q text) RETURNS text LANGUAGE sql IMMUTABLE RETURN q;
CREATE OR REPLACE FUNCTION weproxy.query_text(q @vector@) RETURNS text LANGUAGE sql IMMUTABLE RETURN q::text;
CREATE OR REPLACE FUNCTION weproxy.query_text(q float8[]) RETURNS text LANGUAGE sql IMMUTABLE RETURN q::@vector@::text;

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
