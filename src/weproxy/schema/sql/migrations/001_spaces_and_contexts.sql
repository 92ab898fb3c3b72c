CREATE SCHEMA IF NOT EXISTS weproxy;
GRANT USAGE ON SCHEMA weproxy TO PUBLIC;

CREATE TABLE weproxy.schema_version (
  version integer NOT NULL,
  functions_digest text NOT NULL
);
INSERT INTO weproxy.schema_version VALUES (0, '');

CREATE TABLE weproxy.spaces (
  id integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
  name text NOT NULL UNIQUE,
  relation regclass NOT NULL UNIQUE,
  key_column name NOT NULL,
  vector_column name NOT NULL,
  dimensions integer NOT NULL,
  identity uuid NOT NULL DEFAULT gen_random_uuid(),  -- names the space's cache files
  tick bigint NOT NULL DEFAULT 0                     -- counts mirror snapshots; see weproxy.tick
);

-- The spaces of which the current role could read every key and vector.
CREATE VIEW weproxy.readable_spaces AS
SELECT * FROM weproxy.spaces
WHERE has_column_privilege(relation, key_column, 'SELECT')
  AND has_column_privilege(relation, vector_column, 'SELECT')
  AND NOT row_security_active(relation);

-- No foreign key: it would make every writer lock the space's row.
CREATE TABLE weproxy.changes (
  space integer NOT NULL,
  xid xid8 NOT NULL DEFAULT pg_current_xact_id(),
  keys text[],  -- NULL: too many to list
  logged_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX ON weproxy.changes (space, xid);
-- A publication FOR ALL TABLES would otherwise refuse deletes, here and in the tables without a key below.
ALTER TABLE weproxy.changes REPLICA IDENTITY FULL;
ALTER TABLE weproxy.schema_version REPLICA IDENTITY FULL;

CREATE TABLE weproxy.change_horizons (
  space integer PRIMARY KEY REFERENCES weproxy.spaces ON DELETE CASCADE,
  trimmed xid8 NOT NULL DEFAULT '0'  -- the changes of older transactions are gone
);

CREATE TABLE weproxy.contexts (
  name text PRIMARY KEY CHECK (name COLLATE "C" ~ '^[A-Za-z0-9_-]+$'),
  space integer NOT NULL REFERENCES weproxy.spaces,
  match text[] NOT NULL DEFAULT '{exact, phrase, case, words}' CHECK (match <@ '{exact, phrase, case, words}'),
  language text NOT NULL DEFAULT 'english',
  recall float8 NOT NULL DEFAULT 1,
  min_similarity real
);

-- By name, so that a rule outlives a table that is dropped and made again.
CREATE TABLE weproxy.context_columns (
  schema_name name,
  table_name name,
  column_name name,
  context text NOT NULL REFERENCES weproxy.contexts ON DELETE CASCADE,
  PRIMARY KEY (schema_name, table_name, column_name)
);

CREATE TABLE weproxy.lexicon (
  context text REFERENCES weproxy.contexts ON DELETE CASCADE,
  value text COLLATE "C",
  embedding @vector@,                  -- NULL: an alias of something that has no vector
  entries text[] NOT NULL DEFAULT '{}',  -- the space's words that went into the vector
  alias_of text,
  PRIMARY KEY (context, value)
);

-- Replaced whenever a context or the lexicon changes. Not a counter, which would repeat after a rollback.
CREATE TABLE weproxy.rules_version (version uuid NOT NULL);
ALTER TABLE weproxy.rules_version REPLICA IDENTITY FULL;
INSERT INTO weproxy.rules_version VALUES (gen_random_uuid());

CREATE FUNCTION weproxy.renew_rules_version() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  UPDATE weproxy.rules_version SET version = gen_random_uuid() WHERE true;
  RETURN NULL;
END $$;
REVOKE EXECUTE ON FUNCTION weproxy.renew_rules_version FROM PUBLIC;

CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weproxy.contexts
EXECUTE FUNCTION weproxy.renew_rules_version();
CREATE TRIGGER renew_version AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE ON weproxy.lexicon
EXECUTE FUNCTION weproxy.renew_rules_version();
ALTER TABLE weproxy.contexts ENABLE ALWAYS TRIGGER renew_version;
ALTER TABLE weproxy.lexicon ENABLE ALWAYS TRIGGER renew_version;

ALTER TABLE weproxy.changes ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.changes FOR SELECT USING (space IN (SELECT id FROM weproxy.readable_spaces));
ALTER TABLE weproxy.lexicon ENABLE ROW LEVEL SECURITY;
CREATE POLICY readers ON weproxy.lexicon FOR SELECT
USING (context IN (SELECT c.name FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space));
GRANT SELECT ON ALL TABLES IN SCHEMA weproxy TO PUBLIC;

-- A value with its vector, and the space's words that went into it.
CREATE TYPE weproxy.term AS (value text, entries text[], embedding @vector@);
CREATE TYPE weproxy.neighbour AS (word text, similarity real);

-- Indexes depend on the functions below, so they must never change.

-- Whether pgvector's float32 cosine is defined for a vector.
CREATE FUNCTION weproxy.has_direction(embedding @vector@) RETURNS boolean
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN abs(log(@vector_schema@.vector_norm(embedding) + 1e-300)) <= 15;

-- The collation knows Unicode, whatever the database's locale is.
CREATE FUNCTION weproxy.fold(value text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN lower(value COLLATE @letters@) COLLATE "C";

-- What a word has in common with every value that can match it.
CREATE FUNCTION weproxy.spelling(word text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN weproxy.fold(replace(word COLLATE "C", '_', ' '));

CREATE FUNCTION weproxy.split_words(value text) RETURNS text[]
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN array_remove(regexp_split_to_array(value COLLATE @letters@, '[^[:alnum:]]+'), '') COLLATE "C";
