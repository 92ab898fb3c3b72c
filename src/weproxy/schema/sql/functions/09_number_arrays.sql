-- Each search that takes a vector also takes an array of numbers. Postgres turns real[] and numeric[] into float8[].
DO $$
DECLARE
  search record;
BEGIN
  FOR search IN
    SELECT oid, proname, proargnames[2:pronargs] AS others FROM pg_catalog.pg_proc
    WHERE pronamespace = 'weproxy'::regnamespace AND proargnames[1:2] = '{q, k}' AND proargtypes[0] = $type$@vector@$type$::regtype
  LOOP
    EXECUTE format('CREATE OR REPLACE FUNCTION weproxy.%I(q float8[], %s) RETURNS %s LANGUAGE sql STABLE COST 1000 ROWS 10 AS %L',
      search.proname, substring(pg_catalog.pg_get_function_arguments(search.oid) FROM ', (k bigint.*)'),
      pg_catalog.pg_get_function_result(search.oid),
      format('SELECT * FROM weproxy.%I(q::%s, %s)', search.proname, $type$@vector@$type$, array_to_string(search.others, ', ')));
  END LOOP;
END $$;
