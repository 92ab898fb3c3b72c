-- How far a space has moved from what an index was built on.

-- Those of `keys` that a space has, each with a digest of its vector.
CREATE OR REPLACE FUNCTION weproxy.witnesses(space weproxy.spaces, keys text[]) RETURNS jsonb
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  found_keys jsonb;
BEGIN
  EXECUTE format($sql$
    SELECT jsonb_object_agg(%1$I, left(encode(sha256(vector_send(%2$I)), 'base64'), 12)) FROM %3$s WHERE %1$I = ANY ($1)
  $sql$, space.key_column, space.vector_column, space.relation) INTO found_keys USING keys;
  RETURN coalesce(found_keys, '{}');
END $$;

-- About what share of the words are new, gone or different.
CREATE OR REPLACE FUNCTION weproxy.drift(built weproxy.indexes) RETURNS float8
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  space weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE id = built.space);
  current_witnesses jsonb := weproxy.witnesses(space, ARRAY(SELECT jsonb_object_keys(built.witnesses)));
  unchanged float8 := (
    SELECT avg(((current_witnesses -> key) IS NOT DISTINCT FROM value)::integer) FROM jsonb_each(built.witnesses));
  words bigint;
BEGIN
  EXECUTE format('SELECT count(*) FROM %s', space.relation) INTO words;
  RETURN 1 - unchanged * built.words / greatest(built.words, words);
END $$;
