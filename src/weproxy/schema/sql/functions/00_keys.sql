-- The key that names a space's rows, in the log and in hints. sql/keys.py reads the same form.

CREATE OR REPLACE FUNCTION weproxy.key_columns(space weproxy.spaces) RETURNS name[]
LANGUAGE sql IMMUTABLE
RETURN space.key_column || space.more_key_columns;

-- The name of a key column's type, or NULL if its values cannot be told apart by their text in every session.
CREATE OR REPLACE FUNCTION weproxy.key_type(relation regclass, key_column name) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT 'pg_catalog.' || typname FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
    WHERE attrelid = relation AND attname = key_column AND attnotnull AND typnamespace = 'pg_catalog'::regnamespace
      AND typname IN ('int2', 'int4', 'int8', 'numeric', 'bool', 'uuid', 'text', 'varchar', 'bpchar')
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_constraint
                      WHERE conrelid = relation AND contype = 'n' AND NOT convalidated AND attnum = ANY (conkey))
      AND NOT EXISTS (SELECT FROM pg_catalog.pg_collation c WHERE c.oid = attcollation AND NOT collisdeterministic));
END $$;

-- NULL unless each of the key's columns has one.
CREATE OR REPLACE FUNCTION weproxy.key_types(space weproxy.spaces) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
  key_column name;
  types text[];
BEGIN
  FOREACH key_column IN ARRAY weproxy.key_columns(space) LOOP
    types := types || weproxy.key_type(space.relation, key_column);
  END LOOP;
  RETURN CASE WHEN array_position(types, NULL) IS NULL THEN types END;
END $$;

-- The SQL for a key as text: one column's own, or that of an array of several. Of the `records`, all but one are NULL.
-- The logger runs it as the schema's owner, so it must call none of a user's code: hence concat, and no cast.
CREATE OR REPLACE FUNCTION weproxy.key_sql(space weproxy.spaces, VARIADIC records text[]) RETURNS text
LANGUAGE sql STABLE
RETURN (
  SELECT format(CASE count(*) WHEN 1 THEN '%s' ELSE 'concat(ARRAY[%s])' END, string_agg(part, ', ' ORDER BY place))
  FROM unnest(weproxy.key_columns(space)) WITH ORDINALITY parts (name, place),
    LATERAL (SELECT format('concat(%s)', string_agg(format('%s.%I', record, name), ', ')) FROM unnest(records) record) each (part));
