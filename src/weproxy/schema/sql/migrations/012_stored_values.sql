ALTER TABLE weproxy.contexts ADD model text, ADD describe text;

-- `texts`: an attached text column, which has a log but no mirror. `values`: the table of a store.
ALTER TABLE weproxy.spaces ADD contents text NOT NULL DEFAULT 'vectors' CHECK (contents IN ('vectors', 'texts', 'values'));

-- Hashes of the values that there were when it was computed.
ALTER TABLE weproxy.adaptations ADD known_values integer[];

-- What all stored vectors of a model came from. `sample` is its vector for a fixed text.
CREATE TABLE weproxy.models (
  name text PRIMARY KEY,
  revision text NOT NULL,
  sample text NOT NULL  -- as JSON
);
ALTER TABLE weproxy.models ALTER sample SET STORAGE EXTERNAL;

-- A store has a vector for each value of some of a context's columns, in a space of its own.
CREATE TABLE weproxy.stores (
  space integer PRIMARY KEY REFERENCES weproxy.spaces ON DELETE CASCADE,
  context text NOT NULL UNIQUE,
  epoch uuid NOT NULL DEFAULT gen_random_uuid(),  -- new whenever it is emptied, or its columns change
  is_outdated boolean NOT NULL DEFAULT false,     -- the context has come to give other vectors
  words_token uuid,                               -- without a model: the version of the words that it was made from
  words_signature text,
  fault text                                      -- why the last attempt to fill it failed
);

CREATE TABLE weproxy.stored_columns (
  id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  space integer NOT NULL REFERENCES weproxy.stores ON DELETE CASCADE,
  relation regclass NOT NULL,
  column_name name NOT NULL,
  template text,          -- for format(), with the `fields`. NULL: a value is its own description.
  fields name[] NOT NULL,
  reads name[] NOT NULL,  -- all columns that go into the store, each once
  log integer REFERENCES weproxy.spaces ON DELETE SET NULL,
  token uuid,             -- the store has every row that has not changed since this version of the log
  signature text,
  done bigint NOT NULL DEFAULT 0,  -- rows of the pass that is under way, or of the last one
  due bigint NOT NULL DEFAULT 0
);

CREATE TABLE weproxy.stored_rows (
  source integer REFERENCES weproxy.stored_columns ON DELETE CASCADE,
  key text COLLATE "C",            -- as in the log. Without a log, it is the digest.
  digest bytea,                    -- of the value and its description
  word text COLLATE "C" NOT NULL,  -- see weproxy.value_key
  is_cut boolean NOT NULL,
  embedding @vector@,              -- of the description, if there is one
  PRIMARY KEY (source, key, digest)
);
ALTER TABLE weproxy.stored_rows ALTER embedding SET STORAGE MAIN;
-- EXPLAIN would show any role the estimates that come from statistics.
ALTER TABLE weproxy.stored_rows ALTER key SET STATISTICS 0, ALTER digest SET STATISTICS 0, ALTER word SET STATISTICS 0,
  ALTER embedding SET STATISTICS 0;
CREATE INDEX ON weproxy.stored_rows (word, source, digest);

-- A row of a user's table that a store lacks. If `value` is NULL, it is a stored row that the table lacks.
CREATE TYPE weproxy.difference AS (source integer, key text, digest bytea, word text, value text, description text);

CREATE FUNCTION weproxy.may_read_store(space_id integer) RETURNS boolean LANGUAGE sql STABLE RETURN false;

CREATE OR REPLACE VIEW weproxy.readable_spaces AS
SELECT * FROM weproxy.spaces
WHERE CASE WHEN contents = 'values' THEN weproxy.may_read_store(id)
           WHEN row_security_active(relation) THEN false
           WHEN is_attached THEN weproxy.may_read_columns(relation, ARRAY[key_column, vector_column] || more_key_columns)
           ELSE has_column_privilege(relation, key_column, 'SELECT')
            AND has_column_privilege(relation, vector_column, 'SELECT') END;

CREATE VIEW weproxy.readable_rows WITH (security_barrier) AS
SELECT * FROM weproxy.stored_rows
WHERE source = ANY (ARRAY(SELECT id FROM weproxy.stored_columns WHERE weproxy.may_read_store(space)));

GRANT SELECT ON weproxy.models, weproxy.stores, weproxy.stored_columns, weproxy.stored_columns_id_seq, weproxy.readable_rows
TO PUBLIC;

CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OF relation, column_name, log OR DELETE ON weproxy.stored_columns
FOR EACH ROW EXECUTE FUNCTION weproxy.renew_rules_version();
ALTER TABLE weproxy.stored_columns ENABLE ALWAYS TRIGGER renew_version;

CREATE FUNCTION weproxy.outdate_store() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF TG_OP = 'UPDATE' AND (OLD.context, OLD.value, OLD.embedding::text) IS NOT DISTINCT FROM (NEW.context, NEW.value, NEW.embedding::text) THEN
    RETURN NULL;
  END IF;
  UPDATE weproxy.stores s SET is_outdated = true FROM weproxy.contexts c
  WHERE c.name = s.context AND model IS NULL AND NOT is_outdated AND (TG_LEVEL <> 'ROW' OR c.name IN (OLD.context, NEW.context));
  RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION weproxy.outdate_store FROM PUBLIC;

CREATE TRIGGER outdate_store AFTER INSERT OR UPDATE OR DELETE ON weproxy.lexicon
FOR EACH ROW EXECUTE FUNCTION weproxy.outdate_store();
CREATE TRIGGER outdate_stores AFTER TRUNCATE ON weproxy.lexicon EXECUTE FUNCTION weproxy.outdate_store();

-- Inner functions whose signatures change.
DROP FUNCTION IF EXISTS weproxy.terms, weproxy.rank;
