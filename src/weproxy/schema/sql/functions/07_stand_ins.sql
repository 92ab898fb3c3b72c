-- What lets a stand-in, which Postgres has planned once, run again without a probe from the proxy.

-- It is declared IMMUTABLE so that Postgres runs it once, while planning. Postgres plans again after any change to a
-- table or function that the statement names, and after a change of search_path. The exceptions are triggers, whose
-- changes wait for no reader, and the log, which the statement does not name: the result has those, for weproxy.hint.
--
-- It fails if the statement's names have come to mean something else. The proxy then sends the client's own statement.
-- It is NULL if the table is not as the mirror had it, so that each execution checks that in full.
-- `named` is only there so that Postgres plans again when one of the views or tables changes that the stand-in replaces.
-- `marker` only has to exist: another release's functions may take other arguments.
CREATE OR REPLACE FUNCTION weproxy.guard(marker regproc, expected jsonb, VARIADIC named regclass[] DEFAULT '{}') RETURNS weproxy.guard
LANGUAGE plpgsql IMMUTABLE SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
BEGIN
  IF weproxy.short_digest(weproxy.describe(expected -> 'names')) <> expected ->> 'catalog' THEN
    PERFORM weproxy.refuse_stand_in();
  END IF;
  RETURN (
    SELECT (relation, array_agg(t.oid ORDER BY t.oid), array_agg(t.xmin ORDER BY t.oid), weproxy.log_files())::weproxy.guard
    FROM weproxy.spaces s CROSS JOIN weproxy.partitions(relation) members JOIN pg_catalog.pg_trigger t
      ON tgrelid = ANY (relation::oid || members) AND starts_with(tgname, weproxy.logger(s.name))
    WHERE s.id = (expected ->> 'space')::integer AND members IS NOT NULL
      AND weproxy.may_read_columns(relation, vector_column || weproxy.key_columns(s))
      AND (SELECT weproxy.short_digest(convert_to(weproxy.signature(own), 'UTF8')) FROM weproxy.spaces own
           WHERE own.id = (expected ->> 'space')::integer) = expected ->> 'signature'
    GROUP BY relation);
END $$;

CREATE OR REPLACE FUNCTION weproxy.short_digest(content bytea) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN encode(substr(sha256(content), 1, 12), 'hex');

CREATE OR REPLACE FUNCTION weproxy.refuse_stand_in() RETURNS void
LANGUAGE plpgsql STABLE AS $$
BEGIN
  RAISE SQLSTATE 'WP004' USING MESSAGE = 'weproxy''s form of this statement is out of date',
    HINT = 'The client does not see this error. The proxy sends its statement again.';
END $$;

-- All that decides how Postgres reads a text anew, and whose change does not make it plan a prepared statement again:
-- a new table or function before an old one on the search path, a role without a right to a schema, and some settings.
-- A stand-in does not name the views and functions that it has the definitions of, so those count too, and the rights.
CREATE OR REPLACE FUNCTION weproxy.resolution(names jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
  resolved text := concat(
    current_setting('client_encoding'), current_setting('standard_conforming_strings'), current_setting('TimeZone'),
    current_setting('DateStyle'), current_setting('IntervalStyle'), current_setting('timezone_abbreviations'),
    current_setting('array_nulls'), current_setting('transform_null_equals'), current_setting('lc_monetary'));
BEGIN
  FOR i IN 0 .. jsonb_array_length(names -> 'tables') - 1 LOOP
    resolved := concat(resolved, ' ', to_regclass(names -> 'tables' ->> i)::oid);
  END LOOP;
  FOR i IN 0 .. jsonb_array_length(names -> 'functions') - 1 LOOP
    resolved := concat(resolved, ARRAY(
      SELECT oid FROM pg_catalog.pg_proc
      WHERE proname = (names -> 'functions' ->> i)::name AND has_schema_privilege(pronamespace, 'USAGE') ORDER BY oid));
  END LOOP;
  IF names -> 'searchers' <> '[]' THEN
    FOR i IN 0 .. jsonb_array_length(names -> 'tables') - 1 LOOP
      resolved := concat(resolved, has_table_privilege(to_regclass(names -> 'tables' ->> i), 'SELECT'));
    END LOOP;
    FOR i IN 0 .. jsonb_array_length(names -> 'searchers') - 1 LOOP
      resolved := concat(resolved, ARRAY(
        SELECT concat(has_function_privilege(oid, 'EXECUTE'), pg_get_functiondef(oid)) FROM pg_catalog.pg_proc
        WHERE proname = (names -> 'searchers' ->> i)::name AND prokind = 'f' ORDER BY oid));
    END LOOP;
  END IF;
  RETURN weproxy.short_digest(convert_to(resolved, 'UTF8'));
END $$;
