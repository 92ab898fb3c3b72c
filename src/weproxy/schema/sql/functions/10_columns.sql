-- Attached columns: what can be attached, and how its rows are read.

-- 'vector' or 'halfvec', or NULL for any other type.
CREATE OR REPLACE FUNCTION weproxy.vector_type(relation regclass, vector_column name) RETURNS text
LANGUAGE plpgsql STABLE SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT typname FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON t.oid = atttypid
    WHERE attrelid = relation AND attname = vector_column AND typname IN ('vector', 'halfvec')
      AND typnamespace = (SELECT extnamespace FROM pg_catalog.pg_extension WHERE extname = 'vector'));
END $$;

-- `sent` is the SQL for a row's vector in pgvector's binary form. Parts are NULL where the table no longer fits.
CREATE OR REPLACE FUNCTION weproxy.layout(space weproxy.spaces, OUT key_types text[], OUT vector_type text, OUT sent text)
LANGUAGE plpgsql STABLE @search_path@ AS $$
BEGIN
  key_types := weproxy.key_types(space);
  vector_type := weproxy.vector_type(space.relation, space.vector_column);
  sent := (SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'vector')
    || '.' || vector_type || format('_send(%I)', space.vector_column);
END $$;

-- The declared width of a column, or else the commonest. NULL if it has neither.
CREATE OR REPLACE FUNCTION weproxy.width(relation regclass, vector_column name) RETURNS integer
LANGUAGE plpgsql STABLE @search_path@ AS $$
DECLARE
  width integer := (SELECT nullif(atttypmod, -1) FROM pg_attribute WHERE attrelid = relation AND attname = vector_column);
BEGIN
  IF width IS NULL THEN  -- a size can be had without fetching a large value
    EXECUTE format($sql$
      SELECT vector_dims(%1$I) FROM %2$s WHERE pg_column_size(%1$I) = (
        SELECT pg_column_size(%1$I) FROM %2$s WHERE %1$I IS NOT NULL GROUP BY 1 ORDER BY count(*) DESC, 1 LIMIT 1)
      LIMIT 1
    $sql$, vector_column, relation) INTO width;
  END IF;
  RETURN width;
END $$;

-- As the command line writes it.
CREATE OR REPLACE FUNCTION weproxy.column_name(relation regclass, vector_column name) RETURNS text
LANGUAGE sql STABLE
RETURN (SELECT concat_ws('.', quote_ident(nullif(nspname, 'public')), quote_ident(relname), quote_ident(vector_column))
        FROM pg_catalog.pg_class c JOIN pg_catalog.pg_namespace n ON n.oid = relnamespace WHERE c.oid = relation);

-- Makes a column a space, for a table's owner who need not own this schema. The owner then adds weproxy.triggers.
-- A text column has the width 0.
CREATE OR REPLACE FUNCTION weproxy.register(attached regclass, by_key name[], vectors name, width integer) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  table_owner regrole := (SELECT relowner FROM pg_class WHERE oid = attached);
  space_name text := weproxy.column_name(attached, vectors);
  space weproxy.spaces;
  former weproxy.spaces;
BEGIN
  IF pg_has_role(session_user, table_owner, 'MEMBER') IS NOT TRUE THEN
    RAISE insufficient_privilege USING MESSAGE = format('only the owner of %s can attach its columns', attached);
  END IF;
  PERFORM weproxy.adopt_orphans();
  SELECT * INTO former FROM weproxy.spaces s  -- as it was called before the table or the column was renamed
  WHERE is_attached AND relation = attached AND name <> space_name AND (vector_column = vectors OR dimensions = width
    AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = attached AND (  -- a dropped column keeps its length and width
      attname = vector_column OR attisdropped AND attlen = -1 AND atttypmod IN (width, -1))))
  ORDER BY vector_column <> vectors, id LIMIT 1;
  SELECT * INTO space FROM weproxy.spaces WHERE name = space_name FOR NO KEY UPDATE;
  IF space.id IS NULL AND former.id IS NOT NULL THEN
    PERFORM weproxy.stop_logging(former);
    UPDATE weproxy.spaces SET name = space_name, vector_column = vectors WHERE id = former.id RETURNING * INTO space;
  ELSIF former.vector_column = vectors THEN
    UPDATE weproxy.contexts c SET space = space.id WHERE c.space = former.id;
    PERFORM weproxy.unregister(former.name);
  END IF;
  IF space.id IS NULL THEN
    INSERT INTO weproxy.spaces (name, relation, key_column, more_key_columns, vector_column, dimensions, is_attached)
    VALUES (space_name, attached, by_key[1], by_key[2:], vectors, width, true) RETURNING * INTO space;
  ELSIF (space.relation, weproxy.key_columns(space)) <> (attached, by_key) THEN  -- its context stays
    DELETE FROM weproxy.indexes i WHERE i.space = space.id AND NOT EXISTS (  -- the old table may have been another's
      SELECT FROM pg_class WHERE oid = 'weproxy.spaces'::regclass AND pg_has_role(session_user, relowner, 'MEMBER'));
    PERFORM weproxy.stop_logging(space);
    UPDATE weproxy.spaces SET relation = attached, key_column = by_key[1], more_key_columns = by_key[2:]
    WHERE id = space.id RETURNING * INTO space;
  END IF;
  UPDATE weproxy.spaces SET contents = CASE width WHEN 0 THEN 'texts' ELSE 'vectors' END WHERE id = space.id;
  PERFORM weproxy.write_logger(space);
  EXECUTE format('GRANT EXECUTE ON FUNCTION weproxy.%I TO %s', weproxy.logger(space_name), table_owner);
  PERFORM weproxy.admit_dumpers();
END $$;
-- The proxy's role reads what is attached, and in Postgres a table's owner can have its readers run code.
REVOKE EXECUTE ON FUNCTION weproxy.register FROM PUBLIC;

-- Removes an attached space with its triggers, log and indexes. Returns the contexts that went with it.
CREATE OR REPLACE FUNCTION weproxy.unregister(space_name text) RETURNS text[]
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
  gone weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE name = space_name AND is_attached);
  lost text[];
BEGIN
  IF gone.id IS NULL OR EXISTS (SELECT FROM pg_class WHERE oid = gone.relation) AND NOT EXISTS (
    SELECT FROM pg_class
    WHERE oid IN (gone.relation, 'weproxy.spaces'::regclass) AND pg_has_role(session_user, relowner, 'MEMBER')
  ) THEN
    RAISE insufficient_privilege USING MESSAGE = format('only the owner of its table can detach %s', space_name);
  END IF;
  PERFORM weproxy.stop_logging(gone);
  WITH removed AS (DELETE FROM weproxy.contexts WHERE space = gone.id RETURNING name)
  SELECT coalesce(array_agg(name ORDER BY name), '{}') INTO lost FROM removed;
  DELETE FROM weproxy.spaces WHERE id = gone.id;
  RETURN lost;
END $$;

-- Removes the spaces of dropped tables. A space with a context or an index stays, as its table may be made anew
-- and those were somebody's work. Any role may call it.
CREATE OR REPLACE FUNCTION weproxy.forget_dropped() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  dropped text;
BEGIN
  FOR dropped IN  -- pg_table_is_visible reads the current catalog, and the lock keeps out an attach of a new table
    SELECT name FROM weproxy.spaces s
    WHERE is_attached AND pg_table_is_visible(relation) IS NULL AND NOT EXISTS (SELECT FROM weproxy.contexts WHERE space = s.id)
      AND NOT EXISTS (SELECT FROM weproxy.indexes WHERE space = s.id)
    FOR UPDATE SKIP LOCKED
  LOOP
    PERFORM weproxy.unregister(dropped);
  END LOOP;
  DELETE FROM weproxy.sharded_columns WHERE pg_table_is_visible(relation) IS NULL;
END $$;
