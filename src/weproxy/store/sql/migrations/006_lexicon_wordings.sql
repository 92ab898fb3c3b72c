-- What a lexicon's value has in common with every text that a step can match to it. Stored columns depend on this
-- function, so it must never change.
CREATE FUNCTION weproxy.wording(value text) RETURNS text
LANGUAGE sql IMMUTABLE PARALLEL SAFE
RETURN btrim(regexp_replace(weproxy.spelling(value) COLLATE @letters@, '[^[:alnum:]]+', ' ', 'g')) COLLATE "C";
GRANT EXECUTE ON FUNCTION weproxy.wording TO PUBLIC;

ALTER TABLE weproxy.lexicon ADD wording text COLLATE "C" GENERATED ALWAYS AS (weproxy.wording(value)) STORED;
ALTER TABLE weproxy.adapted_lexicon ADD wording text COLLATE "C" GENERATED ALWAYS AS (weproxy.wording(value)) STORED;
CREATE INDEX ON weproxy.lexicon (context, wording);
CREATE INDEX ON weproxy.adapted_lexicon (context, wording);
ANALYZE weproxy.lexicon (context, wording), weproxy.adapted_lexicon (context, wording);

CREATE FUNCTION weproxy.owns_lexicons() RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
  RETURN (SELECT pg_has_role(relowner, 'USAGE') FROM pg_class WHERE oid = 'weproxy.adapted_lexicon'::regclass);
END $$;
GRANT EXECUTE ON FUNCTION weproxy.owns_lexicons TO PUBLIC;

-- The contexts whose adapted rows are hidden from the current role.
CREATE OR REPLACE VIEW weproxy.closed_contexts AS
SELECT context FROM weproxy.adapted_from
WHERE NOT (SELECT weproxy.owns_lexicons()) AND NOT weproxy.may_read_all(schema_name, table_name, column_name);

-- The rows of both lexicons that the current role may read. Of those for one value, that with the lowest precedence
-- counts. Only plain comparisons of its columns pass the barrier, and so reach an index.
CREATE OR REPLACE VIEW weproxy.whole_lexicon WITH (security_barrier) AS
SELECT * FROM (
  SELECT context, value, embedding, entries, CASE WHEN alias_of IS NULL THEN 1 ELSE 3 END AS precedence,
         CASE WHEN alias_of IS NULL THEN 'lexicon' ELSE 'alias' END AS kind, 'stands for ' || alias_of AS note, wording
  FROM weproxy.lexicon
  UNION ALL
  SELECT context, value, embedding, entries, 2, kind, note, wording FROM weproxy.adapted_lexicon
  WHERE context NOT IN (SELECT context FROM weproxy.closed_contexts)
) both_lexicons
WHERE context IN (SELECT c.name FROM weproxy.contexts c JOIN weproxy.readable_spaces s ON s.id = c.space)
   OR (SELECT weproxy.owns_lexicons());

-- The contexts that have rows in a lexicon, whoever may read them. min() takes the index where EXISTS would scan.
CREATE VIEW weproxy.contexts_with_lexicon AS
SELECT name FROM weproxy.contexts
WHERE (SELECT min(value) FROM weproxy.lexicon WHERE context = name) IS NOT NULL
   OR (SELECT min(value) FROM weproxy.adapted_lexicon WHERE context = name) IS NOT NULL;
GRANT SELECT ON weproxy.contexts_with_lexicon TO PUBLIC;
