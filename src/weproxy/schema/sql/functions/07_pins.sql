-- Which columns the rules mean. A rule has the column of its name, and the one that had this name when it was pinned.
-- Nothing here depends on the user's tables, so their DDL goes on as it would without us.

CREATE OR REPLACE FUNCTION weproxy.cluster_id() RETURNS bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
  IF NOT pg_catalog.has_function_privilege('pg_catalog.pg_control_system()', 'EXECUTE') THEN
    RETURN NULL;
  END IF;
  RETURN (SELECT system_identifier FROM pg_catalog.pg_control_system());
END $$;

CREATE OR REPLACE VIEW weproxy.live_columns AS
SELECT nspname AS schema_name, relname AS table_name, attname AS column_name, attrelid AS relation, attnum AS number
FROM pg_catalog.pg_namespace n JOIN pg_catalog.pg_class c ON relnamespace = n.oid
JOIN pg_catalog.pg_attribute ON attrelid = c.oid
WHERE attnum > 0 AND NOT attisdropped AND relkind IN ('r', 'p', 'v', 'm', 'f');

-- By their old names. `is_replaced`: another column has that name now.
CREATE OR REPLACE VIEW weproxy.renamed_columns AS
SELECT p.schema_name, p.table_name, p.column_name, relation,
       c.schema_name AS new_schema, c.table_name AS new_table, c.column_name AS new_column,
       EXISTS (SELECT FROM weproxy.live_columns
               WHERE (schema_name, table_name, column_name) = (p.schema_name, p.table_name, p.column_name)) AS is_replaced
FROM weproxy.column_pins p JOIN weproxy.live_columns c USING (relation, number)
WHERE (p.schema_name, p.table_name, p.column_name) <> (c.schema_name, c.table_name, c.column_name)
  AND cluster = (SELECT weproxy.cluster_id());

-- By their present names. A rule for that name wins over one that came with the column.
CREATE OR REPLACE VIEW weproxy.ruled_columns AS
SELECT schema_name, table_name, column_name, relation, context
FROM weproxy.context_columns JOIN weproxy.live_columns USING (schema_name, table_name, column_name)
UNION ALL
SELECT new_schema, new_table, new_column, relation, context
FROM weproxy.context_columns JOIN weproxy.renamed_columns USING (schema_name, table_name, column_name)
WHERE (new_schema, new_table, new_column) NOT IN (SELECT schema_name, table_name, column_name FROM weproxy.context_columns);

-- Listed by a rule, but dropped, or renamed where no pin could follow.
CREATE OR REPLACE VIEW weproxy.missing_columns AS
SELECT schema_name, table_name, column_name, context FROM weproxy.context_columns
LEFT JOIN weproxy.live_columns named USING (schema_name, table_name, column_name)
LEFT JOIN weproxy.renamed_columns renamed USING (schema_name, table_name, column_name)
WHERE named.relation IS NULL AND renamed.relation IS NULL;

GRANT SELECT ON weproxy.live_columns, weproxy.renamed_columns, weproxy.ruled_columns, weproxy.missing_columns TO PUBLIC;

CREATE OR REPLACE FUNCTION weproxy.column_names(relation oid) RETURNS name[]
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN ARRAY(SELECT attname FROM pg_catalog.pg_attribute
               WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attnum);
END $$;

-- Whether two tables share half of their columns.
CREATE OR REPLACE FUNCTION weproxy.resemble(these name[], those name[]) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
  this name;
  shared integer := 0;
BEGIN
  FOREACH this IN ARRAY these LOOP
    shared := shared + (this = ANY (those))::integer;
  END LOOP;
  RETURN 2 * shared >= greatest(cardinality(these), cardinality(those));
END $$;

-- The columns of a table that may be a missing one under a new name, each with its rule's context and name for it.
CREATE OR REPLACE FUNCTION weproxy.suspects(examined oid) RETURNS TABLE (suspect name, context text, listed_as text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  names name[] := weproxy.column_names(examined);
BEGIN
  RETURN QUERY
  SELECT DISTINCT ON (c.column_name) c.column_name, m.context, format('%I.%I.%I', p.schema_name, p.table_name, p.column_name)
  FROM weproxy.missing_columns m JOIN weproxy.column_pins p USING (schema_name, table_name, column_name),
       weproxy.live_columns c
  WHERE c.relation = examined AND format('%I.%I', c.schema_name, c.table_name) <> ALL (lookalikes)
    AND (c.table_name = p.table_name OR weproxy.resemble(names, siblings))
    AND CASE WHEN p.column_name = ANY (names) THEN c.column_name = p.column_name ELSE c.column_name <> ALL (siblings) END
    AND c.column_name NOT IN (SELECT column_name FROM weproxy.ruled_columns WHERE relation = examined)
  ORDER BY 1, 2, 3;
END $$;

-- What the rules' names do not tell of a table's columns, or NULL. Most tables have nothing to do with any rename.
CREATE OR REPLACE FUNCTION weproxy.strays(examined oid) RETURNS json
LANGUAGE plpgsql STABLE STRICT SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  names name[] := weproxy.column_names(examined);
  own_name name := (SELECT relname FROM pg_class WHERE oid = examined);
BEGIN
  IF NOT EXISTS (
    SELECT FROM weproxy.column_pins p WHERE CASE
      WHEN (pg_identify_object_as_address('pg_class'::regclass, relation, number)).object_names
        = ARRAY[schema_name, table_name, column_name]::text[] THEN false
      WHEN relation = examined THEN true
      WHEN table_name = own_name OR weproxy.resemble(names, siblings) THEN (
        SELECT count(*) = 0 FROM weproxy.live_columns c
        WHERE (c.schema_name, c.table_name, c.column_name) = (p.schema_name, p.table_name, p.column_name)) END
  ) THEN
    RETURN NULL;
  END IF;
  RETURN json_build_object(
    'ruled', (SELECT json_object_agg(column_name, context) FROM weproxy.ruled_columns WHERE relation = examined),
    'suspects', (SELECT json_object_agg(suspect, ARRAY[context, listed_as]) FROM weproxy.suspects(examined)));
END $$;

-- Pins each listed name to its column. The pin of a renamed or missing column stays as it is.
CREATE OR REPLACE PROCEDURE weproxy.pin_columns()
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  here bigint := weproxy.cluster_id();
BEGIN
  DELETE FROM weproxy.column_pins WHERE (schema_name, table_name, column_name) NOT IN (
    SELECT schema_name, table_name, column_name FROM weproxy.context_columns
    UNION SELECT schema_name, table_name, column_name FROM weproxy.adapted_from);
  WITH outdated AS MATERIALIZED (
    SELECT * FROM (
      SELECT schema_name, table_name, column_name FROM weproxy.context_columns
      UNION SELECT schema_name, table_name, column_name FROM weproxy.adapted_from
      EXCEPT SELECT schema_name, table_name, column_name FROM weproxy.renamed_columns
    ) listed JOIN weproxy.live_columns USING (schema_name, table_name, column_name), weproxy.column_names(relation) siblings
    EXCEPT SELECT schema_name, table_name, column_name, relation, number, siblings FROM weproxy.column_pins
    WHERE cluster IS NOT DISTINCT FROM here),
  tables AS MATERIALIZED (
    SELECT relation, schema_name, table_name, array_agg(column_name) AS names FROM weproxy.live_columns GROUP BY 1, 2, 3)
  INSERT INTO weproxy.column_pins
  SELECT schema_name, table_name, column_name, here, relation, number, siblings, ARRAY(
    SELECT format('%I.%I', t.schema_name, t.table_name) FROM tables t
    WHERE t.relation <> o.relation AND (t.table_name = o.table_name OR names && siblings AND weproxy.resemble(names, siblings)))
  FROM outdated o
  ON CONFLICT (schema_name, table_name, column_name) DO UPDATE SET (cluster, relation, number, siblings, lookalikes)
    = (excluded.cluster, excluded.relation, excluded.number, excluded.siblings, excluded.lookalikes);
END $$;

-- Lists renamed columns under their new names, which a dump keeps. One that has been replaced is let go if its context
-- is among those `applied`, whose rules then say which column they mean.
CREATE OR REPLACE PROCEDURE weproxy.adopt_new_names(applied text[])
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
  renames weproxy.renamed_columns[] := ARRAY(
    SELECT r FROM weproxy.renamed_columns r LEFT JOIN weproxy.context_columns USING (schema_name, table_name, column_name)
    WHERE NOT is_replaced OR context IS NULL OR context = ANY (applied));
  listing text;
BEGIN
  FOREACH listing IN ARRAY '{context_columns, adapted_from}'::text[] LOOP
    EXECUTE format($sql$
      WITH moved AS (
        DELETE FROM weproxy.%1$I l USING unnest($1) r
        WHERE (l.schema_name, l.table_name, l.column_name) = (r.schema_name, r.table_name, r.column_name) AND NOT is_replaced
        RETURNING new_schema, new_table, new_column, context)
      INSERT INTO weproxy.%1$I (schema_name, table_name, column_name, context) TABLE moved ON CONFLICT DO NOTHING
    $sql$, listing) USING renames;
  END LOOP;
  DELETE FROM weproxy.column_pins
  WHERE (schema_name, table_name, column_name) IN (SELECT schema_name, table_name, column_name FROM unnest(renames));
END $$;

-- Whether the role may read every row of a column, by the name that weproxy.adapted_from has for it.
CREATE OR REPLACE FUNCTION weproxy.may_read_all(schema_name name, table_name name, column_name name) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
#variable_conflict use_variable
DECLARE
  may_read boolean := (
    SELECT has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(attrelid, attnum, 'SELECT')
       AND NOT row_security_active(attrelid) AND relkind IN ('r', 'p', 'm')  -- a view may show each role other rows
    FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid JOIN pg_attribute ON attrelid = c.oid
    WHERE (nspname, relname, attname) = (schema_name, table_name, column_name));
BEGIN
  IF may_read IS NULL THEN
    SELECT weproxy.may_read_all(new_schema, new_table, new_column) INTO may_read FROM weproxy.renamed_columns r
    WHERE (r.schema_name, r.table_name, r.column_name) = (schema_name, table_name, column_name);
  END IF;
  RETURN may_read IS TRUE;
END $$;
