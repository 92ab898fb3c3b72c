-- What the proxy needs to put a function's body in the place of its call. sql/routines.py reads it.

-- The schemas of a search_path that exist and that the role may use, as current_schemas(false) would list them.
CREATE OR REPLACE FUNCTION weproxy.schemas_of(path text) RETURNS name[]
LANGUAGE sql STABLE
RETURN ARRAY(
  SELECT nspname FROM regexp_matches(path, '"((?:[^"]|"")*)"|([^",[:space:]]+)', 'g') WITH ORDINALITY listed (found, place),
    coalesce(replace(found[1], '""', '"'), lower(found[2])) written, pg_catalog.pg_namespace n
  WHERE nspname = CASE written WHEN '$user' THEN current_user ELSE written END AND has_schema_privilege(n.oid, 'USAGE')
    AND NOT (nspname = 'pg_catalog' AND place = 1)
  ORDER BY place);

-- Each function of these names. `obstacle` completes "a function, which".
CREATE OR REPLACE FUNCTION weproxy.describe_routines(names name[]) RETURNS json
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan SET jit = off AS $$
BEGIN
  RETURN (
    SELECT json_agg(json_build_object(
      'name', proname, 'schema', nspname, 'is_visible', pg_function_is_visible(f.oid), 'language', lanname,
      'is_strict', proisstrict, 'is_scalar', typrelid = 0 AND prorettype <> 'pg_catalog.record'::regtype,
      'body', CASE WHEN lanname IN ('sql', 'plpgsql') THEN coalesce(pg_get_function_sqlbody(f.oid), prosrc) ELSE '' END,
      'schemas', CASE WHEN prosqlbody IS NULL THEN nullif(schemas, session_schemas) END,
      'tunes_indexes', settings && '{hnsw., ivfflat., vchordrq., enable}',
      'parameters', parameters.taken,
      'results', CASE
        WHEN typrelid <> 0 THEN (
          SELECT json_agg(json_build_array(attname, format_type(atttypid, atttypmod), nullif(attcollation, 0)::regcollation,
                                           CASE WHEN atttypid IN (1042, 1043) THEN nullif(atttypmod, -1) END) ORDER BY attnum)
          FROM pg_catalog.pg_attribute WHERE attrelid = typrelid AND attnum > 0 AND NOT attisdropped)
        ELSE coalesce(parameters.returned, json_build_array(json_build_array(NULL, format_type(prorettype, -1), nullif(typcollation, 0)::regcollation))) END,
      'obstacle', CASE
        WHEN prosecdef THEN 'is SECURITY DEFINER'
        WHEN lanname NOT IN ('sql', 'plpgsql') THEN 'is not in SQL or PL/pgSQL'
        WHEN NOT proretset THEN 'returns no set of rows'
        WHEN NOT has_function_privilege(f.oid, 'EXECUTE') THEN 'the role may not execute'
        WHEN NOT parameters.are_plain OR typtype = 'p' AND parameters.returned IS NULL OR typtype = 'd'
          THEN 'has variadic, polymorphic, domain or INOUT parameters, or no fixed columns'
        WHEN EXISTS (SELECT FROM pg_catalog.pg_attribute WHERE attrelid = typrelid AND atttypmod > 0 AND atttypid IN (1014, 1015, 1560, 1562))
          THEN 'returns bits, or arrays of text, of a fixed length'
        WHEN NOT settings <@ '{search_path, hnsw., ivfflat., vchordrq., enable, jit, work_mem, plan_cache_mode, statement_timeout}'
          THEN 'has settings of its own'
        WHEN prosqlbody IS NULL AND schemas <> session_schemas[1 : cardinality(schemas)] THEN 'has another search_path than the session'
        WHEN strpos(prosrc, chr(92)) > 0 AND current_setting('standard_conforming_strings') = 'off' THEN 'has a backslash'
        WHEN f.xmax <> '0' AND currtid2('pg_catalog.pg_proc', f.ctid) <> f.ctid THEN 'has changed since the transaction''s snapshot'
      END) ORDER BY f.oid)
    FROM pg_catalog.pg_proc f JOIN pg_catalog.pg_namespace n ON n.oid = pronamespace
    JOIN pg_catalog.pg_language l ON l.oid = prolang JOIN pg_catalog.pg_type t ON t.oid = prorettype,
    array_remove(current_schemas(false), 'pg_catalog') session_schemas,
    LATERAL (
      SELECT coalesce(array_agg(coalesce(substring(setting FROM '^(enable|jit)(?:_[a-z_]*)?='), substring(setting FROM '^[^.=]*[.]?'))), '{}'),
             weproxy.schemas_of(min(substring(setting FROM '^search_path=(.*)')))
      FROM unnest(proconfig) setting) own (settings, listed_schemas),
    LATERAL (SELECT CASE WHEN 'search_path' = ANY (settings) THEN listed_schemas END) path (schemas),
    LATERAL (
      SELECT coalesce(json_agg(json_build_array(nullif(name, ''), format_type(kind, -1), pg_get_function_arg_default(f.oid, place::integer))
                               ORDER BY place) FILTER (WHERE mode IN ('i', 'b', 'v')), '[]'),
             json_agg(json_build_array(coalesce(nullif(name, ''), 'column' || place), format_type(kind, -1), nullif(p.typcollation, 0)::regcollation)
                      ORDER BY place) FILTER (WHERE mode IN ('o', 't')),
             bool_and(mode IN ('i', 'o', 't') AND p.typtype NOT IN ('p', 'd') AND (mode = 'i' OR name <> '')) IS NOT FALSE
      FROM unnest(coalesce(proallargtypes, proargtypes::oid[]), proargmodes, proargnames) WITH ORDINALITY given (kind, given_mode, name, place)
      JOIN pg_catalog.pg_type p ON p.oid = kind, coalesce(given_mode, 'i') mode) parameters (taken, returned, are_plain)
    WHERE proname = ANY (names));
END $$;

-- As in PL/pgSQL's RETURN QUERY, a value of another type is an error and is not cast.
CREATE OR REPLACE FUNCTION weproxy.of_type(value anyelement, example anyelement) RETURNS anyelement
LANGUAGE sql IMMUTABLE PARALLEL SAFE AS 'SELECT value';
