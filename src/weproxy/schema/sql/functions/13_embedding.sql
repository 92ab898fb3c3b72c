-- Making, filling and emptying stores. Only the schema's owner can. context/embedding.py says in which order.

-- A store's table has the columns of a space of words, so that mirrors and indexes need nothing new.
CREATE OR REPLACE FUNCTION weproxy.create_store(context_name text) RETURNS integer
LANGUAGE plpgsql @search_path@ SET client_min_messages = warning AS $$
DECLARE
  space_id integer := nextval('weproxy.spaces_id_seq');
  space weproxy.spaces;
BEGIN
  EXECUTE format($sql$
    CREATE TABLE weproxy.values_%1$s (word text COLLATE "C" PRIMARY KEY, embedding vector, position bigint, value text COLLATE "C" NOT NULL);
    ALTER TABLE weproxy.values_%1$s ALTER embedding SET STORAGE MAIN, ALTER word SET STATISTICS 0, ALTER value SET STATISTICS 0,
      ALTER embedding SET STATISTICS 0;
    CREATE VIEW %2$s WITH (security_barrier) AS
    SELECT word, embedding, value FROM weproxy.values_%1$s WHERE (SELECT weproxy.may_read_store(%1$s));
    GRANT SELECT ON %2$s TO PUBLIC
  $sql$, space_id, weproxy.readable_values(space_id));
  INSERT INTO weproxy.spaces (id, name, relation, key_column, vector_column, dimensions, contents) OVERRIDING SYSTEM VALUE
  VALUES (space_id, 'context:' || context_name, ('weproxy.values_' || space_id)::regclass, 'word', 'embedding', 1, 'values')
  RETURNING * INTO space;
  PERFORM weproxy.track(space);
  INSERT INTO weproxy.stores (space, context, is_outdated) VALUES (space_id, context_name, true);
  RETURN space_id;
END $$;

CREATE OR REPLACE FUNCTION weproxy.drop_store(space_id integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  PERFORM weproxy.stop_logging(s) FROM weproxy.spaces s WHERE id = space_id;
  DELETE FROM weproxy.spaces WHERE id = space_id;
  EXECUTE format('DROP VIEW %s; DROP TABLE weproxy.values_%s', weproxy.readable_values(space_id), space_id);
END $$;

-- Makes a store start over, with its context as that is now. Readers do not wait for it, as they would for TRUNCATE.
CREATE OR REPLACE FUNCTION weproxy.empty_store(space_id integer) RETURNS void
LANGUAGE plpgsql @search_path@ AS $$
DECLARE
  store weproxy.stores;
  words weproxy.spaces;
BEGIN
  SELECT * INTO store FROM weproxy.stores WHERE space = space_id FOR NO KEY UPDATE;
  SELECT s.* INTO words FROM weproxy.contexts c JOIN weproxy.spaces s ON s.id = c.space WHERE c.name = store.context AND model IS NULL;
  DELETE FROM weproxy.mirror_versions WHERE token = store.words_token;
  UPDATE weproxy.stores SET epoch = gen_random_uuid(), is_outdated = false, words_token = weproxy.record_version(words.id, NULL),
    words_signature = CASE WHEN words.id IS NOT NULL THEN weproxy.signature(words) END
  WHERE space = space_id;
  UPDATE weproxy.spaces SET dimensions = coalesce(words.dimensions, (
    SELECT json_array_length(sample::json) FROM weproxy.contexts c JOIN weproxy.models m ON m.name = model WHERE c.name = store.context), 1)
  WHERE id = space_id;
  UPDATE weproxy.stored_columns SET token = NULL, signature = NULL, done = 0, due = 0 WHERE space = space_id;
  UPDATE weproxy.contexts SET chance = NULL WHERE space = space_id AND chance IS NOT NULL;
  DELETE FROM weproxy.stored_rows WHERE source IN (SELECT id FROM weproxy.stored_columns WHERE space = space_id);
  DELETE FROM weproxy.indexes WHERE space = space_id;
  EXECUTE format('DELETE FROM weproxy.values_%s', space_id);
END $$;

-- Makes some values agree with their stored rows: one without rows goes, and one with descriptions gets their mean.
CREATE OR REPLACE FUNCTION weproxy.renew_values(space_id integer, words text[]) RETURNS void
LANGUAGE plpgsql @search_path@ SET enable_seqscan = off SET jit = off AS $$
DECLARE
  sources integer[] := ARRAY(SELECT id FROM weproxy.stored_columns WHERE space = space_id);
BEGIN
  EXECUTE format($sql$
    DELETE FROM weproxy.values_%s v WHERE word = ANY ($1)
      AND NOT EXISTS (SELECT FROM weproxy.stored_rows WHERE word = v.word AND source = ANY ($2) OFFSET 0)
  $sql$, space_id) USING words, sources;
  IF EXISTS (SELECT FROM weproxy.stored_columns WHERE space = space_id AND template IS NOT NULL) THEN
    EXECUTE format($sql$
      UPDATE weproxy.values_%s v SET embedding = (
        SELECT weproxy.unit(sum(embedding)) FROM weproxy.stored_rows WHERE word = v.word AND source = ANY ($2))
      WHERE word = ANY ($1)
    $sql$, space_id) USING words, sources;
  END IF;
END $$;

-- Applies some of a column's differences, from JSON objects with their fields, `embedding` and `is_cut`. Of the rows
-- with one digest, only the first that a store gets needs those two. Without a model, none does.
CREATE OR REPLACE FUNCTION weproxy.apply_differences(source weproxy.stored_columns, differences json) RETURNS void
LANGUAGE plpgsql @search_path@ SET jit = off AS $$
DECLARE
  rule weproxy.contexts := (SELECT c FROM weproxy.stores s JOIN weproxy.contexts c ON c.name = s.context WHERE s.space = source.space);
  outdated text[];
BEGIN
  EXECUTE format($sql$
    WITH given AS MATERIALIZED (
      SELECT key COLLATE "C", decode(digest, 'hex') AS digest, word COLLATE "C", value, is_cut, embedding
      FROM json_to_recordset($1) given (key text, digest text, word text, value text, is_cut boolean, embedding vector)
    ), firsts AS MATERIALIZED (
      SELECT DISTINCT ON (digest) digest, word, value, coalesce(given.is_cut, known.is_cut, false) AS is_cut,
        coalesce(given.embedding, known.embedding) AS embedding, known.is_cut IS NULL AS is_new
      FROM given LEFT JOIN LATERAL (
        SELECT is_cut, embedding FROM weproxy.stored_rows WHERE (word, digest) = (given.word, given.digest) AND source = ANY ($3) LIMIT 1) known ON true
      WHERE value IS NOT NULL ORDER BY digest, given.is_cut IS NULL
    ), removed AS (
      DELETE FROM weproxy.stored_rows WHERE ctid = ANY (ARRAY(
        SELECT (SELECT ctid FROM weproxy.stored_rows r WHERE (source, r.key, r.digest) = (($2).id, given.key, given.digest))
        FROM given WHERE value IS NULL))
    ), added AS (
      INSERT INTO weproxy.stored_rows
      SELECT ($2).id, key, digest, given.word, firsts.is_cut, CASE WHEN ($2).template IS NOT NULL THEN firsts.embedding END
      FROM given JOIN firsts USING (digest) WHERE given.value IS NOT NULL
    ), new_values AS (
      INSERT INTO weproxy.values_%s (word, value, embedding)
      SELECT word, value, %s WHERE is_new ON CONFLICT DO NOTHING RETURNING word
    )
    SELECT ARRAY(  -- a new value with one row has its vector already
      SELECT word FROM given GROUP BY word
      HAVING bool_or(value IS NULL) OR ($2).template IS NOT NULL AND (count(*) > 1 OR word NOT IN (TABLE new_values)))
  $sql$, source.space, CASE WHEN rule.model IS NOT NULL THEN 'embedding FROM firsts' ELSE
    't.embedding FROM firsts LEFT JOIN weproxy.terms(ARRAY(SELECT value FROM firsts WHERE is_new), $4) t USING (value)' END)
  INTO outdated USING differences, source, ARRAY(SELECT id FROM weproxy.stored_columns WHERE space = source.space), rule.name;
  IF outdated <> '{}' THEN
    PERFORM weproxy.renew_values(source.space, outdated);
  END IF;
END $$;

-- Takes a column's rows out of its store. If the column is to stay, those stay too whose text its table has.
CREATE OR REPLACE FUNCTION weproxy.sweep(swept weproxy.stored_columns, stays boolean) RETURNS void
LANGUAGE plpgsql @search_path@ AS $$
DECLARE
  words text[];
BEGIN
  stays := stays AND weproxy.may_read_store(swept.space);
  WITH differing AS MATERIALIZED (SELECT * FROM weproxy.differences(swept, CASE WHEN NOT stays THEN '{}'::text[] END)),
  removed AS (
    DELETE FROM weproxy.stored_rows r WHERE source = swept.id AND (NOT stays OR (key, digest) IN (
      SELECT key COLLATE "C", digest FROM differing gone
      WHERE NOT EXISTS (SELECT FROM differing WHERE digest = gone.digest AND value IS NOT NULL)))
    RETURNING word)
  SELECT array_agg(DISTINCT word) INTO words FROM removed;
  PERFORM weproxy.renew_values(swept.space, words);
  UPDATE weproxy.stores SET epoch = gen_random_uuid() WHERE space = swept.space;
END $$;

-- These functions may give words other vectors than those that they replace.
UPDATE weproxy.stores SET is_outdated = true WHERE words_token IS NOT NULL;
