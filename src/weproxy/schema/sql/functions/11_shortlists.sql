-- How a pgvector search takes its hint: for each query vector, some keys and a distance that no other row is within.

-- A value in its type's binary form, or empty for NULL. So it tells a vector from a halfvec.
CREATE OR REPLACE FUNCTION weproxy.sent(value anyelement) RETURNS bytea
LANGUAGE sql STABLE AS $$ SELECT pg_catalog.substr(pg_catalog.record_send(ROW(value)), 13) $$;

-- One query's candidates. `chunks` are arrays of keys, and each one's rows are all nearer than the next one's. Every other
-- row is further still and at least `bound` away, and there is none if that is infinite. The bound is NULL if the hint has
-- nothing for this query. The rows of which it says nothing, as they have changed or have no score, are added to `keys`.
-- So are those that rounding could bring as near as the last chunk's.
-- If no row has changed, the kernel's scores may prove that the first chunk holds the result: that is then added too,
-- and `is_final` is true.
CREATE OR REPLACE FUNCTION weproxy.shortlist(
  hint jsonb, sent bytea, INOUT keys anyarray, OUT chunks jsonb, OUT bound float8, OUT is_final boolean, OUT on_miss jsonb
) LANGUAGE plpgsql STABLE AS $$
DECLARE
  entry jsonb := hint #> ARRAY['lists', encode(sha256(sent), 'base64')];
  unscored keys%TYPE := hint ->> 'unscored';
  ties keys%TYPE := entry ->> 4;
  changed keys%TYPE;
BEGIN
  is_final := entry -> 2 = 'true' AND NOT hint ? 'changed';
  IF is_final THEN
    keys := entry #>> '{1, 0}';
    keys := keys || unscored || ties;
    RETURN;
  ELSIF hint ? 'changed' THEN
    changed := ARRAY(SELECT jsonb_array_elements_text(hint -> 'changed'))::text;
  END IF;
  keys := unscored || ties || changed || keys;
  chunks := entry -> 1;
  bound := entry ->> 0;
  on_miss := hint -> 'on_miss';
END $$;

-- Stands before the original search, in a UNION ALL with LIMIT 1. It gives a row only if that search may be skipped.
-- Its ROWS make the planner discount the search, whose cost would otherwise set off JIT compilation at each execution.
CREATE OR REPLACE FUNCTION weproxy.miss(on_miss jsonb, bound float8) RETURNS SETOF boolean
LANGUAGE plpgsql STABLE ROWS 1e12 AS $$
BEGIN
  IF weproxy.report_miss(on_miss, 'nearest rows', CASE
    WHEN bound IS NULL THEN 'the proxy had no candidates for one of its vectors' ELSE 'too few of the candidates passed' END)
  THEN
    RETURN NEXT true;
  END IF;
END $$;

-- Runs a search in several forms, in one snapshot. Gives the rows in which they differ, and the seconds that they took.
-- `as_written` is for a table that has a vector index, which the `plain` form does not use.
CREATE OR REPLACE FUNCTION weproxy.compare(plain text, accelerated text, as_written text DEFAULT NULL) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
  digests CONSTANT text := 'SELECT ARRAY(SELECT hashtextextended(ROW(result.*)::text, 0) FROM (%s) result)';
  started timestamptz := clock_timestamp();
  accelerated_seconds float8;
  ours bigint[];
  exact bigint[];
  today bigint[];
BEGIN
  EXECUTE format(digests, accelerated) INTO ours;
  accelerated_seconds := extract(epoch FROM clock_timestamp() - started);
  IF as_written IS NOT NULL THEN
    EXECUTE format(digests, plain) INTO exact;
  END IF;
  started := clock_timestamp();
  EXECUTE format(digests, coalesce(as_written, plain)) INTO today;
  exact := coalesce(exact, today);
  RETURN json_build_object(
    'plain_seconds', extract(epoch FROM clock_timestamp() - started),
    'accelerated_seconds', accelerated_seconds,
    'rows', cardinality(exact),
    'lost', (SELECT count(*) FROM (SELECT unnest(exact) EXCEPT ALL SELECT unnest(today)) lost),
    'missing', (SELECT count(*) FROM (SELECT unnest(exact) EXCEPT ALL SELECT unnest(ours)) missing),
    'extra', (SELECT count(*) FROM (SELECT unnest(ours) EXCEPT ALL SELECT unnest(exact)) extra));
END $$;
