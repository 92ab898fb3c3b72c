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

-- The contexts that have rows in a lexicon, whoever may read them. min() takes the index where EXISTS would scan.
CREATE VIEW weproxy.contexts_with_lexicon AS
SELECT name FROM weproxy.contexts
WHERE (SELECT min(value) FROM weproxy.lexicon WHERE context = name) IS NOT NULL
   OR (SELECT min(value) FROM weproxy.adapted_lexicon WHERE context = name) IS NOT NULL;
GRANT SELECT ON weproxy.contexts_with_lexicon TO PUBLIC;
