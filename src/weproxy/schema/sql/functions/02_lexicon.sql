-- Finding texts in a context's lexicon, and keeping its aliases current.

-- Those of some distinct texts that the lexicon has, each with its row. `listed_as` is that row's own value.
-- A text finds a row that is written otherwise by the context's steps, but only if it is no word of the space: the alias
-- US must not capture "us". An adapted value is its word in this context, so `phrase` and `case` find it even then.
CREATE OR REPLACE FUNCTION weproxy.listed(texts text[], rule weproxy.contexts)
RETURNS TABLE (value text, entries text[], embedding @vector@, kind text, note text, listed_as text)
LANGUAGE plpgsql STABLE @search_path@ SET jit = off SET plan_cache_mode = force_generic_plan SET row_security = on AS $$
DECLARE
  steps text[] := rule.match;
BEGIN
  rule.match := array_remove(steps, 'words');
  RETURN QUERY
    WITH candidates AS MATERIALIZED (
      SELECT asked, best.* FROM unnest(texts COLLATE "C") asked, LATERAL (
        SELECT l.*, distance, distance = 0 OR distance < 3 AND l.kind NOT IN ('lexicon', 'alias') AS beats_space
        FROM weproxy.whole_lexicon l, LATERAL (SELECT CASE
          WHEN l.value = asked THEN 0
          WHEN 'phrase' = ANY (steps) AND l.value IN (replace(asked, ' ', '_'), replace(asked, '_', ' ')) THEN 1
          WHEN 'case' = ANY (steps) AND weproxy.spelling(l.value) = weproxy.spelling(asked)
            AND ('phrase' = ANY (steps) OR weproxy.fold(l.value) = weproxy.fold(asked)) THEN 2
          WHEN 'words' = ANY (steps) AND l.wording <> ''
            AND ('case' = ANY (steps) OR weproxy.split_words(l.value) = weproxy.split_words(asked)) THEN 3
        END) step (distance)
        -- As a sub-select, the wording is a plain parameter, which passes the view's barrier.
        WHERE l.context = rule.name AND l.wording = (SELECT weproxy.wording(asked)) AND distance IS NOT NULL
        ORDER BY beats_space DESC, distance, precedence, l.value LIMIT 1) best)
    SELECT asked COLLATE "default", c.entries,
           CASE WHEN distance = 3 AND weproxy.has_direction(c.embedding)
                 AND weproxy.as_read(asked, steps) <> weproxy.as_read(c.value, steps)
                THEN weproxy.with_text_mark(c.embedding, asked, steps) ELSE c.embedding END,
           c.kind, c.note, c.value COLLATE "default"
    FROM candidates c WHERE beats_space OR asked NOT IN (
      SELECT m.value FROM weproxy.matches(ARRAY(SELECT asked FROM candidates WHERE NOT beats_space), rule, false) m);
END $$;

-- Computes the lexicon rows of aliases from the space as it is now. They go by no other alias and no adapted row.
CREATE OR REPLACE PROCEDURE weproxy.refresh_aliases(context_name text)
LANGUAGE plpgsql @search_path@ AS $$
BEGIN
  UPDATE weproxy.lexicon alias SET (embedding, entries) = (
    SELECT embedding, entries FROM (
      SELECT 1, embedding, entries FROM weproxy.lexicon
      WHERE context = context_name AND value = alias.alias_of AND alias_of IS NULL
      UNION ALL SELECT 2, embedding, entries FROM weproxy.matches(ARRAY[alias.alias_of], c, true)
      UNION ALL SELECT 3, NULL, '{}'
    ) ways (precedence) ORDER BY precedence LIMIT 1)
  FROM weproxy.contexts c WHERE c.name = context_name AND alias.context = context_name AND alias.alias_of IS NOT NULL;
END $$;
