-- Reading a store, and where it lags behind its columns. 13_embedding.sql fills it.

-- What names a value in its store. operators/words/store.py has it too.
CREATE OR REPLACE FUNCTION weproxy.value_key(value text) RETURNS text
LANGUAGE sql STABLE PARALLEL SAFE
RETURN CASE WHEN octet_length(convert_to(value, 'UTF8')) <= 48 AND NOT value COLLATE "C" ^@ '#' THEN value
            ELSE '#' || left(encode(sha256(convert_to(value, 'UTF8')), 'base64'), 22) END COLLATE "C";

-- A store's table is closed to other roles. They read this view of it.
CREATE OR REPLACE FUNCTION weproxy.readable_values(space_id integer) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN 'weproxy.readable_values_' || space_id::text;

-- Whether the role may read every row of all that went into a store.
CREATE OR REPLACE FUNCTION weproxy.may_read_store(space_id integer) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN EXISTS (
    SELECT FROM weproxy.stores s JOIN weproxy.contexts c ON c.name = s.context JOIN weproxy.spaces home ON home.id = c.space
    WHERE s.space = space_id AND NOT is_outdated
      AND NOT EXISTS (SELECT FROM weproxy.stored_columns
                      WHERE space = space_id AND (row_security_active(relation) OR NOT weproxy.may_read_columns(relation, reads)))
      AND CASE WHEN model IS NOT NULL THEN true
               ELSE has_column_privilege(home.relation, home.vector_column, 'SELECT') AND NOT row_security_active(home.relation)
                AND NOT EXISTS (SELECT FROM weproxy.closed_contexts WHERE context = c.name) END);
END $$;

-- Whether the words that a store was made from are still the same. One with a model was made from none.
CREATE OR REPLACE FUNCTION weproxy.has_current_words(store weproxy.stores) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
BEGIN
  RETURN (
    SELECT model IS NOT NULL OR weproxy.takes_hints() AND (weproxy.unseen(jsonb_build_object(
      'space', space, 'tokens', ARRAY[store.words_token], 'signature', store.words_signature, 'most', 0))).keys IS NOT NULL
    FROM weproxy.contexts WHERE name = store.context);
END $$;

-- Differs whenever a column's rows could have changed without an entry in its log. Without a log, that is whenever
-- Postgres has counted a write.
CREATE OR REPLACE FUNCTION weproxy.column_signature(source weproxy.stored_columns) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  logged text := (SELECT weproxy.signature(s) FROM weproxy.spaces s WHERE id = source.log);
  columns text := ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = source.relation AND attname = ANY (source.reads) ORDER BY attnum);
BEGIN
  IF logged IS NOT NULL THEN
    RETURN logged || columns;
  END IF;
  RETURN 'unlogged' || columns || ARRAY(
    WITH RECURSIVE members (member) AS (
      SELECT source.relation::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN members ON inhparent = member)
    SELECT concat_ws(' ', pg_relation_filenode(member), pg_stat_get_tuples_inserted(member), pg_stat_get_tuples_updated(member),
                     pg_stat_get_tuples_deleted(member)) FROM members ORDER BY member)::text;
END $$;

-- The keys of the rows that have changed since a column's store was last complete. NULL if the log cannot tell.
-- Reading the log would make unrelated SERIALIZABLE transactions conflict.
CREATE OR REPLACE FUNCTION weproxy.changed_keys(source weproxy.stored_columns, signature text) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  IF signature = source.signature AND NOT signature ^@ 'unlogged' AND current_setting('transaction_isolation') <> 'serializable' THEN
    RETURN (weproxy.unseen(jsonb_strip_nulls(jsonb_build_object(
      'space', source.log, 'tokens', ARRAY[source.token], 'most', 50000, 'all_columns', source.template)))).keys;
  END IF;
  RETURN NULL;
END $$;

-- The query for a column's rows in the form of weproxy.difference: those with the keys in $1, or else all.
CREATE OR REPLACE FUNCTION weproxy.rows_sql(source weproxy.stored_columns, has_keys boolean) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  log weproxy.spaces := (SELECT s FROM weproxy.spaces s WHERE id = source.log AND weproxy.key_types(s) IS NOT NULL);
  arrays name[] := ARRAY(SELECT attname FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
                         WHERE attrelid = source.relation AND typcategory = 'A');
  fields text := (SELECT string_agg(format(CASE WHEN name = ANY (arrays) THEN $sql$, array_to_string(own.%I, ', ')$sql$ ELSE ', own.%I' END, name),
                                    '' ORDER BY place) FROM unnest(source.fields) WITH ORDINALITY listed (name, place));
  is_listed text := CASE WHEN has_keys THEN (
    SELECT format('WHERE (%s) IN (SELECT %s FROM unnest($1) listed)', string_agg(format('own.%I', name), ', '),
                  string_agg(CASE WHEN log.more_key_columns = '{}' THEN 'listed' ELSE format('(listed::text[])[%s]', place) END || '::' || type, ', '))
    FROM unnest(weproxy.key_columns(log), weproxy.key_types(log)) WITH ORDINALITY parts (name, type, place)) END;
BEGIN
  RETURN format($sql$
    SELECT %s AS source, coalesce(key, encode(digest, 'hex')) COLLATE "C" AS key, digest, weproxy.value_key(value) AS word, value, description
    FROM (SELECT %s::text AS key, %s::text COLLATE "C" AS value, format(%L%s) COLLATE "C" AS description FROM %s own %s) given,
      substr(sha256(convert_to(value, 'UTF8') || '\x00'::bytea || convert_to(coalesce(description, ''), 'UTF8')), 1, 16) digest
    WHERE value IS NOT NULL
  $sql$, source.id, CASE WHEN log.id IS NULL THEN 'NULL' ELSE weproxy.key_sql(log, 'own') END,
    format(CASE WHEN source.column_name = ANY (arrays) THEN 'unnest(own.%I)' ELSE 'own.%I' END, source.column_name),
    source.template, fields, source.relation, is_listed);
END $$;

-- Where a column and its store differ: among some keys, or else among all. No setting may change a description.
CREATE OR REPLACE FUNCTION weproxy.differences(source weproxy.stored_columns, keys text[]) RETURNS SETOF weproxy.difference
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET jit = off SET standard_conforming_strings = on
SET DateStyle = 'ISO' SET IntervalStyle = 'postgres' SET TimeZone = 'UTC' SET extra_float_digits = 1 SET lc_monetary = 'C'
SET bytea_output = 'hex' AS $$
BEGIN
  IF keys = '{}' THEN
    RETURN;
  END IF;
  RETURN QUERY EXECUTE format($sql$
    SELECT DISTINCT ON (key, digest) $2, key COLLATE "default", digest, coalesce(present.word, stored.word) COLLATE "default",
      value COLLATE "default", description COLLATE "default"
    FROM (%s) present FULL JOIN (%s) stored USING (key, digest)
    WHERE present.word IS NULL OR stored.word IS NULL
  $sql$, weproxy.rows_sql(source, keys IS NOT NULL), format(
    CASE WHEN keys IS NULL THEN '%s' ELSE 'SELECT found.* FROM unnest($1) listed, LATERAL (%s AND key = listed OFFSET 0) found' END,
    'SELECT key, digest, word FROM weproxy.readable_rows WHERE source = $2'))
  USING keys, source.id;
END $$;

-- The values to which some differences give another vector than the stored one. That is the direction of `total` plus
-- the model's vectors for the `descriptions`. If `value` is NULL, no row has it any more.
CREATE OR REPLACE FUNCTION weproxy.pending_values(space_id integer, differences weproxy.difference[])
RETURNS TABLE (word text, value text, total @vector@, descriptions text[])
LANGUAGE plpgsql STABLE @search_path@ SET enable_seqscan = off SET jit = off SET plan_cache_mode = force_generic_plan SET enable_nestloop = off AS $$
DECLARE
  sources integer[] := ARRAY(SELECT id FROM weproxy.stored_columns WHERE space = space_id);
  are_described boolean := EXISTS (SELECT FROM weproxy.stored_columns WHERE space = space_id AND template IS NOT NULL);
BEGIN
  RETURN QUERY
    WITH added AS (
      SELECT d.word COLLATE "C", min(d.value COLLATE "C") AS value,
             coalesce(array_agg(coalesce(description, d.value)) FILTER (WHERE d.value IS NOT NULL), '{}') AS texts
      FROM unnest(differences) d GROUP BY 1
    ), stored AS (
      SELECT r.word, bool_or(gone.key IS NULL) AS remains, sum(embedding) FILTER (WHERE gone.key IS NULL) AS total
      FROM weproxy.readable_rows r LEFT JOIN unnest(differences) gone
        ON (gone.source, gone.key COLLATE "C", gone.digest) = (r.source, r.key, r.digest)
      WHERE r.source = ANY (sources) AND r.word = ANY (ARRAY(SELECT added.word FROM added)) GROUP BY 1)
    SELECT added.word COLLATE "default",
           coalesce(added.value, CASE WHEN remains THEN weproxy.stored_value(space_id, added.word) END) COLLATE "default",
           stored.total, CASE WHEN are_described THEN texts ELSE texts[:1] END
    FROM added LEFT JOIN stored USING (word)
    WHERE are_described OR remains IS NULL OR NOT remains AND added.value IS NULL;
END $$;

CREATE OR REPLACE FUNCTION weproxy.stored_value(space_id integer, word text, OUT value text)
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  EXECUTE format('SELECT value FROM %s WHERE word = $1', weproxy.readable_values(space_id)) INTO value USING word;
END $$;

-- Fails if a column that goes into a store is gone. To most roles that would look like a missing right.
CREATE OR REPLACE FUNCTION weproxy.require_columns(space_id integer) RETURNS void
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
  gone record;
BEGIN
  SELECT context, name INTO gone FROM weproxy.stores JOIN weproxy.stored_columns USING (space), unnest(reads) name
  WHERE space = space_id AND name <> ALL (weproxy.column_names(relation)) LIMIT 1;
  IF FOUND THEN
    RAISE object_not_in_prerequisite_state USING
      MESSAGE = format('context "%s" reads the column "%s", which has been dropped or renamed', gone.context, gone.name),
      HINT = 'Correct its rule, and run: weproxy rules apply DIR';
  END IF;
END $$;

-- The differences of all of a store's columns: those of some words, or else all.
CREATE OR REPLACE FUNCTION weproxy.store_differences(space_id integer, words text[]) RETURNS SETOF weproxy.difference
LANGUAGE sql STABLE AS $$
  SELECT d.* FROM weproxy.stored_columns c, weproxy.differences(c, weproxy.changed_keys(c, weproxy.column_signature(c))) d
  WHERE space = space_id AND (words IS NULL OR word IN (SELECT unnest(words)))
$$;

-- While this stays the same, so do weproxy.store_state and weproxy.inspect. Two snapshots that read alike may still
-- differ on a standby, which lists no running transactions, and by one's own writes. It is NULL then.
CREATE OR REPLACE FUNCTION weproxy.store_stamp(space_id integer) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN CASE WHEN pg_current_xact_id_if_assigned() IS NULL AND NOT pg_is_in_recovery() AND weproxy.takes_hints() THEN concat_ws(
    ' ', pg_current_snapshot(), extract(epoch FROM pg_postmaster_start_time()), current_setting('statement_timeout'),
    weproxy.may_read_store(space_id), current_user) END;
END $$;

-- What the proxy asks about a store before a statement. Messages have the form of those in 07_probes.sql.
-- It has no `pending` and no `keys` if the role cannot use the store, or if there are more differences than `most`.
CREATE OR REPLACE FUNCTION weproxy.store_state(request bytea) RETURNS bytea
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
  asked jsonb := convert_from(request, 'UTF8');
  most integer := asked ->> 'most';
  words text[] := CASE WHEN asked ? 'words' THEN ARRAY(SELECT jsonb_array_elements_text(asked -> 'words')) END;
  store weproxy.stores;
  rule weproxy.contexts;
  is_usable boolean;
  source weproxy.stored_columns;
  signature text;
  changed text[];
  signatures jsonb := '{}';
  differences weproxy.difference[] := '{}';
  pending json := '[]';
  keys json := '[]';
BEGIN
  SELECT * INTO store FROM weproxy.stores WHERE space = (asked ->> 'space')::integer;
  SELECT * INTO rule FROM weproxy.contexts WHERE name = store.context;
  is_usable := weproxy.may_read_store(store.space) AND (rule.model IS NOT NULL OR weproxy.has_current_words(store));
  IF NOT is_usable AND rule.model IS NOT NULL THEN
    PERFORM weproxy.require_columns(store.space);
  END IF;
  FOR source IN SELECT * FROM weproxy.stored_columns WHERE space = store.space AND is_usable LOOP
    signature := weproxy.column_signature(source);
    signatures := signatures || jsonb_build_object(source.id, signature);
    changed := weproxy.changed_keys(source, signature);
    CONTINUE WHEN changed = '{}';
    differences := differences || ARRAY(
      SELECT d FROM weproxy.differences(source, changed) d WHERE words IS NULL OR word IN (SELECT unnest(words)) LIMIT most + 1);
  END LOOP;
  IF NOT is_usable OR cardinality(differences) > most THEN
    pending := NULL;
    keys := NULL;
  ELSIF differences <> '{}' THEN
    keys := (SELECT json_agg(json_build_array(d.source, key)) FROM unnest(differences) d);
    pending := (SELECT coalesce(json_agg(json_build_array(word, value, total::real[], descriptions)), '[]')
                FROM weproxy.pending_values(store.space, differences) WHERE rule.model IS NOT NULL);
  END IF;
  RETURN convert_to(json_build_object(
    'rules', (SELECT version FROM weproxy.rules_seen), 'is_usable', is_usable, 'pending', pending, 'keys', keys,
    'stamp', weproxy.store_stamp(store.space),
    -- A model's width is unknown until its revision is recorded.
    'width', (SELECT dimensions FROM weproxy.spaces WHERE id = store.space
              AND (rule.model IS NULL OR rule.model IN (SELECT name FROM weproxy.models))),
    'timeout', extract(epoch FROM current_setting('statement_timeout')::interval),
    'revision', (SELECT json_build_array(revision, sample) FROM weproxy.models WHERE name = rule.model),
    'progress', (SELECT json_build_array(sum(done), sum(due), store.fault) FROM weproxy.stored_columns WHERE space = store.space AND pending IS NULL),
    'seen', json_build_object('epoch', store.epoch, 'snapshot', pg_current_snapshot(), 'signatures', signatures))::text, 'UTF8');
END $$;

-- Those of some words that a store has. `vectors` holds, in order, those of the words that have one.
CREATE OR REPLACE FUNCTION weproxy.stored_vectors(request bytea, OUT reply bytea, OUT vectors bytea)
LANGUAGE plpgsql STABLE @search_path@ SET jit = off AS $$
DECLARE
  asked jsonb := convert_from(request, 'UTF8');
BEGIN
  EXECUTE format($sql$
    SELECT convert_to(coalesce(json_agg(json_build_array(word, embedding IS NOT NULL)), '[]')::text, 'UTF8'), string_agg(vector_send(embedding), '')
    FROM %s WHERE word = ANY ($1)
  $sql$, weproxy.readable_values((asked ->> 'space')::integer))
  INTO reply, vectors USING ARRAY(SELECT jsonb_array_elements_text(asked -> 'words'));
END $$;
