-- How far a space has moved from what an index was built on.

-- Digests of about 2,000 rows of a space that has `rows`. The keys pick the sample, so none need be stored.
CREATE OR REPLACE FUNCTION weproxy.witnesses(space weproxy.spaces, rows bigint) RETURNS jsonb
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  digests jsonb;
BEGIN
  EXECUTE format($sql$
    SELECT jsonb_agg(left(encode(sha256(convert_to(%1$s, 'UTF8') || coalesce(%2$s, '')), 'base64'), 12))
    FROM %3$s sampled WHERE hashtext(%1$s COLLATE "C") & 2147483647 < $1
  $sql$, weproxy.key_sql(space, 'sampled'), (weproxy.layout(space)).sent, space.relation)
  INTO digests USING (2 ^ 31 * 2000 / greatest(rows, 1))::bigint;
  RETURN coalesce(digests, '[]');
END $$;

-- About what share of the rows are new, gone or different.
CREATE OR REPLACE FUNCTION weproxy.drift(built weproxy.indexes) RETURNS float8
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  latest jsonb := (SELECT weproxy.witnesses(s, built.words) FROM weproxy.spaces s WHERE id = built.space);
BEGIN
  RETURN 1 - (SELECT count(*) FROM (SELECT jsonb_array_elements(latest) INTERSECT ALL SELECT jsonb_array_elements(built.witnesses)) same)
    / greatest(jsonb_array_length(latest), jsonb_array_length(built.witnesses), 1)::float8;
END $$;
