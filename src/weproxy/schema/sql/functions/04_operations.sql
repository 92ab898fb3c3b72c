-- The functions that users call. Views store calls to them, so a signature may never change.
-- @reading@ stands for the optional arguments context, contexts and options, and @searching@ for those and
-- recall, plan, probes and verify. @names(n)@ gives the contexts of n arguments, and @tuning@ checks the other four.

CREATE OR REPLACE FUNCTION weproxy.cosine_similarity(a text, b text, @reading@) RETURNS real
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT similarity FROM weproxy.answer(
    'similarity', ARRAY[a COLLATE "C", b], 1, NULL, @names(2)@, '', options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn(q text, k bigint, @searching@) RETURNS TABLE (word text, similarity real)
LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn', ARRAY[q], k, NULL, @names(1)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn(q @vector@, k bigint, @searching@) RETURNS TABLE (word text, similarity real)
LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_vector', ARRAY[q::text], k, NULL, @names(1)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in(q text, k bigint, set text[], @searching@)
RETURNS TABLE (word text, similarity real)
LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in', ARRAY[q], k, set, @names(2)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in(q @vector@, k bigint, set text[], @searching@)
RETURNS TABLE (word text, similarity real)
LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in_vector', ARRAY[q::text], k, set, @names(2)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.most_similar(q text, set text[], @searching@)
RETURNS TABLE (word text, similarity real)
LANGUAGE sql STABLE COST 1000 ROWS 1 AS $$
  SELECT * FROM weproxy.answer('most_similar', ARRAY[q], 1, set, @names(2)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_batch(qs text[], k bigint, @searching@)
RETURNS TABLE (query text, target text, similarity real)
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT * FROM weproxy.answer_each('knn', qs, k, NULL, @names(1)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_join(qs text[], k bigint, set text[], @searching@)
RETURNS TABLE (query text, target text, similarity real)
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT * FROM weproxy.answer_each('knn_in', qs, k, set, @names(2)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.groups(tokens text[], labels text[], @searching@)
RETURNS TABLE (token text, grouptoken text)
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT value, (SELECT word FROM weproxy.answer('knn_in', ARRAY[value], 1, labels, @names(2)@, @tuning@, options))
  FROM unnest(weproxy.distinct_values(tokens)) value
  WHERE (SELECT weproxy.check_labels(labels, (@names(2)@)[2], options))
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy(a text, b text, c text, @searching@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosadd(a text, b text, c text, @searching@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosmul(a text, b text, c text, @searching@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosmul', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_pair_direction(a text, b text, c text, @searching@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('pair_direction', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_in(a text, b text, c text, set text[], @searching@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd_in', ARRAY[a COLLATE "C", b, c], 1, set, @names(4)@, @tuning@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.embed(value text, @reading@) RETURNS @vector@
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT t.embedding FROM weproxy.terms(ARRAY[value], (@names(1)@)[1], options => options) t
$$;

CREATE OR REPLACE FUNCTION weproxy.centroid(tokens text[], @reading@) RETURNS @vector@
LANGUAGE sql STABLE COST 1000 @search_path@ AS $$
  SELECT weproxy.unit(mean) FROM (
    SELECT avg(weproxy.unit(embedding) ORDER BY value COLLATE "C") AS mean
    FROM weproxy.terms(tokens, (@names(1)@)[1], options => options)
  ) averaged WHERE weproxy.has_direction(mean)
$$;

CREATE OR REPLACE FUNCTION weproxy.cluster(tokens text[], k bigint, @reading@) RETURNS TABLE (word text, cluster integer)
LANGUAGE plpgsql STABLE COST 1000 @search_path@ AS $$
DECLARE
  words text[];
  units vector[];
  labels integer[];
BEGIN
  IF k < 1 THEN
    RAISE invalid_parameter_value USING MESSAGE = format('k must be 1 or more, not %s', k);
  END IF;
  SELECT array_agg(value ORDER BY value COLLATE "C"), array_agg(weproxy.unit(embedding) ORDER BY value COLLATE "C")
  INTO words, units FROM weproxy.terms(tokens, (@names(1)@)[1], options => options);
  labels := weproxy.kmeans(units, k);
  RETURN QUERY
    SELECT value COLLATE "default", numbered.number FROM unnest(weproxy.distinct_values(tokens)) value LEFT JOIN (
      SELECT member, dense_rank() OVER (ORDER BY first_member)::integer AS number FROM (
        SELECT member, min(i) OVER (PARTITION BY label) AS first_member
        FROM unnest(words, labels) WITH ORDINALITY AS labelled (member, label, i)) firsts
    ) numbered ON member = value COLLATE "C"
    WHERE k IS NOT NULL
    ORDER BY numbered.number, value COLLATE "C";
END $$;
