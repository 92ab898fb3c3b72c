-- FREDDY's names for the operations, each with its plan fixed. Views store calls to these too.
-- @indexed@ stands for the optional arguments of a search, without plan. @verified(kind)@ is the tuning for a plan of
-- that kind, and @unverified(kind)@ is the same with no verification unless the call asks for it.

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour(q text, k bigint, @reading@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest', ARRAY[q], k, NULL, @names(1)@, @exact@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour(q @vector@, k bigint, @reading@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest_vector', ARRAY[q::text], k, NULL, @names(1)@, @exact@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_pq(q text, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest', ARRAY[q], k, NULL, @names(1)@, @unverified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_pq(q @vector@, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest_vector', ARRAY[q::text], k, NULL, @names(1)@, @unverified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_pq_pv(q text, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest', ARRAY[q], k, NULL, @names(1)@, @verified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_pq_pv(q @vector@, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest_vector', ARRAY[q::text], k, NULL, @names(1)@, @verified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_ivfadc(q text, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest', ARRAY[q], k, NULL, @names(1)@, @unverified(ivfadc)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_ivfadc(q @vector@, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest_vector', ARRAY[q::text], k, NULL, @names(1)@, @unverified(ivfadc)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_ivfadc_pv(q text, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest', ARRAY[q], k, NULL, @names(1)@, @verified(ivfadc)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_ivfadc_pv(q @vector@, k bigint, @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('nearest_vector', ARRAY[q::text], k, NULL, @names(1)@, @verified(ivfadc)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.k_nearest_neighbour_ivfadc_batch(qs text[], k bigint, @indexed@)
RETURNS TABLE (query text, target text, similarity real) LANGUAGE sql STABLE COST 1000 AS $$
  SELECT * FROM weproxy.answer_each('nearest', qs, k, NULL, @names(1)@, @unverified(ivfadc)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in_exact(q text, k bigint, set text[], @reading@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in', ARRAY[q], k, set, @names(2)@, @exact@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in_exact(q @vector@, k bigint, set text[], @reading@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in_vector', ARRAY[q::text], k, set, @names(2)@, @exact@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in_pq(q text, k bigint, set text[], @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in', ARRAY[q], k, set, @names(2)@, @unverified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.knn_in_pq(q @vector@, k bigint, set text[], @indexed@)
RETURNS TABLE (word text, similarity real) LANGUAGE sql STABLE COST 1000 ROWS 10 AS $$
  SELECT * FROM weproxy.answer('knn_in_vector', ARRAY[q::text], k, set, @names(2)@, @unverified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosadd_in(a text, b text, c text, set text[], @reading@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd_in', ARRAY[a COLLATE "C", b, c], 1, set, @names(4)@, @exact@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosadd_pq(a text, b text, c text, @indexed@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @verified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosadd_in_pq(a text, b text, c text, set text[], @indexed@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd_in', ARRAY[a COLLATE "C", b, c], 1, set, @names(4)@, @verified(pq)@, options)
$$;

CREATE OR REPLACE FUNCTION weproxy.analogy_3cosadd_ivfadc(a text, b text, c text, @indexed@) RETURNS text
LANGUAGE sql STABLE COST 1000 AS $$
  SELECT word FROM weproxy.answer('3cosadd', ARRAY[a COLLATE "C", b, c], 1, NULL, @names(3)@, @verified(ivfadc)@, options)
$$;
