-- Each case: what it shows, the plan expected, and a statement. Its rows must also be those of Postgres alone.
-- :q and :r are two vectors; :other is the number of a row. Each is sent both as a constant and as a parameter.

-- The plain search, by each distance.
-- => accelerated: exact search of 4,000 vectors for 1 query vector
SELECT id, embedding <=> :q FROM items ORDER BY embedding <=> :q LIMIT 10;

-- => accelerated
SELECT id FROM items ORDER BY embedding <-> :q LIMIT 10;

-- => accelerated
SELECT id, (embedding <#> :q) * -1 AS score FROM items ORDER BY :q <#> embedding LIMIT 10;

-- Django orders by position, and repeats the distance in a threshold.
-- => accelerated
SELECT "items"."id", ("items"."embedding" <=> :q) AS "d" FROM "items" WHERE ("items"."embedding" <=> :q) < 0.4 ORDER BY 2 ASC LIMIT 10;

-- SQLAlchemy
-- => searching first
SELECT items.id FROM items WHERE items.category <> :other::INTEGER ORDER BY items.embedding <=> :q LIMIT :other::INTEGER;

-- LangChain's PGVector
-- => accelerated
SELECT items.id AS items_id, items.embedding AS items_embedding, items.embedding <=> :q AS distance
FROM items JOIN categories ON items.category = categories.id
WHERE items.category = :other AND jsonb_path_match(items.meta, CAST('$.year > $v' AS JSONPATH), CAST('{"v": 2003}' AS JSONB))
ORDER BY distance ASC LIMIT 4;

-- LangChain's PGVectorStore
-- => accelerated
SELECT "id", "embedding", cosine_distance("embedding", :q) as distance FROM "public"."items"
WHERE category = ANY('{1, 2, 3}') ORDER BY "embedding" <=> :q LIMIT 4;

-- LlamaIndex
-- => accelerated
SELECT public.items.id, public.items.embedding <=> :q AS distance FROM public.items
WHERE meta->>'lang' = 'de' AND meta::jsonb->'tags' @> '["a"]' ORDER BY distance asc LIMIT 10;

-- Supabase's vecs
-- => accelerated
SELECT items.id FROM items WHERE (items.meta @> CAST('{"lang":"de"}' AS JSONB)) AND (items.meta -> 'year') >= CAST('2020' AS JSONB)
ORDER BY items.embedding <=> :q LIMIT 10;

-- Rails neighbor
-- => accelerated
SELECT "items"."id", "items"."embedding" <=> :q AS neighbor_distance FROM "items"
WHERE "items"."id" != :other AND "items"."embedding" IS NOT NULL ORDER BY "items"."embedding" <=> :q LIMIT 5;

-- Spring AI, by cosine and by inner product
-- => accelerated
SELECT *, embedding <=> :q AS distance FROM public.items
WHERE embedding <=> :q < 0.5 AND meta::jsonb @@ '$.lang == "de"'::jsonpath ORDER BY distance LIMIT 4;

-- => accelerated
SELECT id, (1 + (embedding <#> :q)) AS distance FROM items WHERE (1 + (embedding <#> :q)) < 1.0 ORDER BY distance LIMIT 4;

-- Prisma
-- => accelerated
SELECT id, embedding::text FROM items WHERE category = :other ORDER BY embedding <=> :q::vector LIMIT 10;

-- Drizzle. The zero vector's NaN passes the threshold, and comes first.
-- => accelerated
select "id", 1 - ("embedding" <=> :q) from "items" where 1 - ("items"."embedding" <=> :q) > 0.5
order by 1 - ("items"."embedding" <=> :q) desc, id limit 50;

-- Haystack. The NULL comes first, then the NaN.
-- => accelerated
SELECT *, 1 - (embedding <=> :q) AS score FROM "public"."items" WHERE meta->>'lang' = 'de' ORDER BY score DESC, id LIMIT 50;

-- => accelerated
SELECT id, (embedding <#> :q) * -1 AS score FROM items ORDER BY score DESC NULLS LAST LIMIT 10;

-- mem0 sends an array.
-- => accelerated
SELECT id, embedding <=> :array::vector AS distance, meta FROM items WHERE meta->>'lang' = 'en' ORDER BY distance LIMIT 5;

-- Open WebUI
-- => for 2 query vectors
SELECT q.n, r.id, r.d FROM (VALUES (0, CAST(:array AS VECTOR(300))), (1, CAST(:r AS VECTOR(300)))) AS q (n, v)
JOIN LATERAL (SELECT items.id AS id, items.embedding <=> q.v AS d FROM items WHERE items.category = 7
              ORDER BY items.embedding <=> q.v LIMIT 10) AS r ON true ORDER BY q.n, r.d;

-- The neighbours of a stored row
-- => accelerated
SELECT id FROM items WHERE id <> :other ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = :other) LIMIT 10;

-- A threshold outside a CTE
-- => accelerated
WITH top AS MATERIALIZED (SELECT id, embedding <=> :q AS d FROM items ORDER BY d LIMIT 10)
SELECT id FROM top WHERE d < 0.4 ORDER BY d + 0;

-- A rank in the search's own order needs no later row.
-- => accelerated
WITH sem AS (SELECT id, rank() OVER (ORDER BY embedding <=> :q) AS r FROM items ORDER BY embedding <=> :q LIMIT 40)
SELECT id, 1.0 / (60 + r) FROM sem ORDER BY r, id;

-- => a window function in it sees all rows
SELECT id, rank() OVER (ORDER BY embedding <=> :r) FROM items ORDER BY embedding <=> :q LIMIT 5;

-- => a window function in it sees all rows
SELECT id, count(*) OVER () FROM items ORDER BY embedding <=> :q LIMIT 5;

-- Rank fusion, ordered by the rank's alias
-- => accelerated
WITH sem AS (SELECT id, row_number() OVER (ORDER BY embedding <#> :q) AS place FROM items ORDER BY place LIMIT least(:other, 30) * 2)
SELECT id, 1.0 / (50 + place) FROM sem ORDER BY place;

-- => accelerated
SELECT id, rank() OVER (ORDER BY 1 - (embedding <=> :q) DESC NULLS LAST, id) FROM items WHERE category < 5 ORDER BY 2 LIMIT 9;

-- => its first sort key is not a distance
SELECT id, row_number() OVER (ORDER BY embedding <=> :q, id) AS place FROM items ORDER BY place DESC LIMIT 5;

-- => its first sort key is not a distance
SELECT id, row_number() OVER (PARTITION BY category ORDER BY embedding <=> :q) AS place FROM items ORDER BY place, id LIMIT 5;

-- The best piece of each parent
-- => accelerated
SELECT * FROM (SELECT DISTINCT ON (meta->>'year') meta->>'year' AS year, id, embedding <=> :q AS d FROM items
               ORDER BY meta->>'year', d, id) best ORDER BY d LIMIT 10;

-- => accelerated
SELECT * FROM (SELECT DISTINCT ON (category) category, embedding <=> :q AS d FROM items ORDER BY category, d) b ORDER BY d LIMIT 3;

-- => accelerated
SELECT category, min(embedding <=> :q) AS d FROM items WHERE id % 2 = 0 GROUP BY category ORDER BY d LIMIT 4;

-- => accelerated
SELECT c.name FROM items i JOIN categories c ON c.id = category GROUP BY 1
ORDER BY max(-(embedding <-> :q)) DESC NULLS LAST, 1 LIMIT 3 OFFSET 1;

-- => accelerated
WITH best AS (SELECT DISTINCT ON (id / 3) id, embedding <=> :q AS d FROM items ORDER BY id / 3, d, id)
SELECT * FROM best ORDER BY d LIMIT 5;

-- => accelerated
SELECT category, max(1 - (embedding <=> :q)) AS near FROM items WHERE id < 4000 GROUP BY category ORDER BY near DESC LIMIT 3;

-- => no SELECT in it orders by a distance
SELECT * FROM ((SELECT DISTINCT ON (id / 2) id, embedding <=> :q AS d FROM items ORDER BY id / 2, d, id) LIMIT 50) b
ORDER BY d LIMIT 3;

-- => DISTINCT and GROUP BY see all rows
SELECT category, count(*), min(embedding <=> :q) AS d FROM items GROUP BY category ORDER BY d LIMIT 4;

-- => other values
SELECT category, min(embedding <=> :r), min(embedding <=> :q) AS d FROM items GROUP BY category ORDER BY d LIMIT 4;

-- => its first sort key is not a distance
SELECT category FROM items WHERE id < 4000 GROUP BY category ORDER BY max(embedding <=> :q) LIMIT 4;

-- => DISTINCT and GROUP BY see all rows
SELECT * FROM (SELECT DISTINCT ON (category) category, embedding <=> :q AS d FROM items ORDER BY category, d) best
WHERE category > 6 ORDER BY d LIMIT 2;

-- => other values
SELECT * FROM (SELECT DISTINCT ON (category) category, id, embedding <=> :q AS d FROM items ORDER BY category, d) best
ORDER BY id LIMIT 2;

-- The next page by its key
-- => accelerated
SELECT id FROM items WHERE (embedding <=> :q, id) > (0.75, :other) ORDER BY embedding <=> :q, id LIMIT 20;

-- A sub-select whose LIMIT changes nothing
-- => accelerated
SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = :other LIMIT 1) LIMIT 10;

-- => a subquery that may pick other rows
SELECT count(*) FROM (SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE category = :other LIMIT 1) LIMIT 10) s;

-- A shortlist by the Hamming distance, as Discourse has it
-- => accelerated
WITH rough AS (SELECT id, embedding FROM items WHERE category < 8
               ORDER BY binary_quantize(embedding)::bit(300) <~> binary_quantize(:q::vector), id LIMIT 40)
SELECT id FROM rough ORDER BY embedding <=> :q LIMIT 20;

-- => accelerated
SELECT hamming_distance(binary_quantize(:q::halfvec), binary_quantize(embedding)) FROM items ORDER BY 1 LIMIT 25;

-- => another number of bits
SELECT id FROM items ORDER BY binary_quantize(embedding)::bit(64) <~> binary_quantize(:q::vector)::bit(64), id LIMIT 5;

-- Values that come through a sub-select, or as PostgREST sends them
-- => accelerated
SELECT hit.* FROM (SELECT :q::vector AS v, :other AS k, 0.7 AS most) given,
  LATERAL (SELECT id FROM items WHERE embedding <=> v < most AND category <> k ORDER BY embedding <=> v LIMIT k + 1) hit;

-- => its LIMIT or OFFSET depends on rows
SELECT hit.* FROM categories c LEFT JOIN (SELECT 3 AS k) given ON c.id = 0,
  LATERAL (SELECT id FROM items WHERE id < 9 ORDER BY embedding <=> :q LIMIT k) hit WHERE c.id < 2;

-- A cast column, and paging
-- => accelerated
SELECT id FROM items ORDER BY embedding::halfvec(300) <=> :q LIMIT 10 OFFSET 30;

-- A halfvec makes Postgres cast the column.
-- => accelerated
SELECT id, embedding <-> :q::halfvec FROM items ORDER BY 2 OFFSET 3 ROWS FETCH NEXT 5 ROWS ONLY;

-- => accelerated
SELECT id FROM items ORDER BY embedding::vector(300) OPERATOR("Ext".<=>) :q FETCH FIRST ROW ONLY;

-- Rows 3990 to 3999 are copies of one another.
-- => accelerated
SELECT count(*) FROM (SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = 3995)
                      FETCH FIRST 2 ROWS WITH TIES) ties;

-- => accelerated
SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = 3995), id DESC LIMIT 2;

-- kNN joins
-- => for 100 query vectors, filtering first
SELECT a.id, b.id FROM items a,
  LATERAL (SELECT id FROM items t WHERE t.category = 2 ORDER BY t.embedding <=> a.embedding LIMIT 3) b
WHERE a.category = 1 AND a.id < 1000 ORDER BY 1, 2;

-- => for 30 query vectors
SELECT a.id, b.id FROM items a LEFT JOIN LATERAL (
  SELECT t.id FROM items t WHERE t.id <> a.id AND t.category = a.category ORDER BY t.embedding <-> a.embedding LIMIT 3) b ON true
WHERE a.id < 30 ORDER BY 1, 2;

-- => for 20 query vectors
SELECT id, ARRAY(SELECT t.id FROM items t WHERE t.id > a.id AND t.meta->>'year' = '2005' ORDER BY t.embedding <=> a.embedding LIMIT 2)
FROM items a WHERE id < 20 ORDER BY id;

-- => for 20 query vectors
SELECT id FROM items a WHERE id < 20 AND category < (
  SELECT category FROM items t WHERE t.id <> a.id ORDER BY t.embedding <=> a.embedding LIMIT 1) ORDER BY id;

-- Radius joins, and the nearest pairs: each row of the narrower side is a search in the other.
-- => for 1 query vector
SELECT a.id, b.id FROM items a JOIN items b ON a.id < b.id WHERE a.id = 5 AND a.embedding <=> b.embedding < 0.4 ORDER BY 2;

-- => for 20 query vectors
SELECT a.id, b.id FROM items a JOIN items b ON a.id < b.id AND a.embedding <=> b.embedding < 0.3 WHERE a.id < 20 ORDER BY 1, 2;

-- => for 20 query vectors
SELECT a.id, b.id FROM items a, (SELECT id, embedding FROM items WHERE id < 20) b WHERE a.id <> b.id
ORDER BY a.embedding <=> b.embedding, 1, 2 LIMIT 30;

-- => accelerated
SELECT a.id, b.id FROM items b CROSS JOIN items a WHERE b.id BETWEEN 100 AND 110 AND a.category <> b.category
ORDER BY b.embedding <-> a.embedding, 1, 2 LIMIT 15;

-- => its vector comes from a table that it joins
SELECT a.id, b.id, c.name FROM items b CROSS JOIN items a INNER JOIN categories c ON c.id = a.category AND c.is_open
WHERE b.id BETWEEN 100 AND 110 AND a.category <> b.category ORDER BY b.embedding <-> a.embedding, 1, 2 LIMIT 15;

-- => its vector comes from a table that it joins
SELECT a.id, b.id FROM items a JOIN items b USING (category) WHERE a.id = 5 ORDER BY a.embedding <=> b.embedding, 2 LIMIT 3;

-- => its vector comes from a table that it joins
SELECT a.id, c.id FROM items a LEFT JOIN (SELECT * FROM items WHERE id < 3) c ON c.category = a.category
ORDER BY a.embedding <=> c.embedding, 1 LIMIT 5;

-- All rows within a radius, however they are then grouped
-- => accelerated
SELECT category, count(*) FROM items WHERE embedding <=> :q <= 0.6 GROUP BY 1 ORDER BY 1;

-- => accelerated
SELECT id FROM items WHERE 0.45 < 1 - cosine_distance(embedding, :q) AND category BETWEEN 2 AND 7 ORDER BY id;

-- => its threshold does not keep just the nearest rows
SELECT count(*) FROM items WHERE embedding <=> :q > 0.6;

-- A threshold on another vector, or one that drops the nearest rows, is a filter like any other.
-- => accelerated
SELECT id FROM items WHERE embedding <=> :r < 0.8 ORDER BY embedding <=> :q LIMIT 10;

-- => accelerated
SELECT id FROM items WHERE embedding <=> :q > 0.5 ORDER BY embedding <=> :q LIMIT 10;

-- => accelerated
SELECT id FROM items WHERE embedding <=> :q < 0.3 OR category = 1 ORDER BY embedding <=> :q LIMIT 10;

-- Fewer rows pass than it asks for.
-- => filtering first
SELECT id FROM items WHERE meta->>'word' IN ('dog', 'tax') ORDER BY embedding <=> :q LIMIT 10;

-- => accelerated
SELECT id FROM items WHERE meta->>'word' = 'no such word' ORDER BY embedding <=> :q LIMIT 10;

-- Joins
-- => accelerated
SELECT i.id, c.name FROM categories c, items AS i WHERE c.id = i.category AND c.is_open ORDER BY i.embedding <-> :q LIMIT 10;

-- => accelerated
SELECT i.id, c.name FROM items i LEFT JOIN categories c ON c.id = i.category ORDER BY embedding <=> :q LIMIT 30;

-- => accelerated
SELECT id, tag FROM items, jsonb_array_elements_text(meta->'tags') tag ORDER BY embedding <=> :q, tag LIMIT 9;

-- => its table is on the outer side of a join
SELECT c.id, i.id FROM categories c LEFT JOIN items i ON i.id = c.id * 1000 ORDER BY i.embedding <=> :q, 1 LIMIT 8;

-- Through subqueries and CTEs
-- => accelerated
SELECT * FROM (SELECT id, category, 1 - (embedding <=> :q) AS similarity FROM items) s
WHERE similarity > 0.3 AND similarity <> 'NaN' AND category > 2 ORDER BY similarity DESC LIMIT 5;

-- => accelerated
WITH even AS (SELECT * FROM items WHERE category % 2 = 0) SELECT id FROM even ORDER BY embedding <=> :q LIMIT 5;

-- => accelerated
WITH wanted AS (SELECT embedding FROM items WHERE id = :other), open AS (SELECT id FROM categories WHERE is_open)
SELECT id FROM items WHERE category IN (SELECT id FROM open) ORDER BY embedding <=> (SELECT embedding FROM wanted) LIMIT 5;

-- Postgres must still compute only the rows of this CTE that are asked for.
-- => accelerated
WITH c AS (SELECT id, 10 / (id - 3) AS w FROM categories)
SELECT i.id, c.w FROM items i JOIN c ON c.id = i.category WHERE c.id <> 3 ORDER BY i.embedding <=> :q LIMIT 10;

-- => does not give the key
SELECT category FROM (SELECT category, embedding <=> :q AS d FROM items) s ORDER BY d LIMIT 5;

-- => a CTE that Postgres computes in full
WITH even AS MATERIALIZED (SELECT * FROM items WHERE category = 2) SELECT id FROM even ORDER BY embedding <=> :q LIMIT 5;

-- => a subquery between it and its table sees all rows
SELECT id FROM (SELECT * FROM items ORDER BY id LIMIT 100) s ORDER BY embedding <=> :q LIMIT 5;

-- Two searches
-- => accelerated
(SELECT id FROM items ORDER BY embedding <=> :q LIMIT 3) UNION (SELECT id FROM items ORDER BY embedding <-> :r LIMIT 3) ORDER BY 1;

-- This LIMIT is the union's.
-- => no SELECT in it orders by a distance
SELECT 0 AS id, 0 AS d UNION ALL SELECT id, embedding <=> :q AS d FROM items ORDER BY d, id LIMIT 3;

-- Other spellings of the order
-- => accelerated
SELECT id FROM items ORDER BY inner_product(embedding, :q) DESC NULLS LAST LIMIT least(:other, 50);

-- => accelerated
SELECT id, -(l2_distance(embedding, :q) / 2)::real AS near FROM items WHERE embedding IS NOT NULL ORDER BY (near) DESC LIMIT 5;

-- => accelerated
SELECT id FROM items ORDER BY :other - (embedding <=> :q) * :other DESC NULLS LAST, id LIMIT 30;

-- => accelerated
SELECT id FROM items ORDER BY embedding <=> :q NULLS FIRST, id LIMIT 30;

-- An alias hides the column of its name.
-- => no SELECT in it orders by a distance
SELECT -id AS d FROM (SELECT id, embedding <=> :q AS d FROM items) s ORDER BY d LIMIT 3;

-- Near misses
-- => it asks for the farthest rows
SELECT id FROM items ORDER BY embedding <=> :q DESC, id LIMIT 50;

-- => it asks for the farthest rows
SELECT id FROM items ORDER BY (embedding <=> :q) * -:other LIMIT 5;

-- => its first sort key is not a distance
SELECT id FROM items ORDER BY (embedding <=> :q) + category LIMIT 5;

-- => its first sort key is not a distance
SELECT id FROM items ORDER BY category, embedding <=> :q LIMIT 5;

-- => its first sort key is not a distance
SELECT id FROM items ORDER BY round((embedding <=> :q)::numeric, 1), id LIMIT 5;

-- => its distance is not on an attached column
SELECT id FROM items ORDER BY embedding + embedding <=> :q LIMIT 5;

-- => it has no LIMIT
SELECT id FROM items WHERE id < 50 ORDER BY embedding <=> :q;

-- => its OFFSET stands outside its brackets
(SELECT id FROM items ORDER BY embedding <=> :q LIMIT 10) OFFSET 30;

-- => it asks for no rows
SELECT id FROM items ORDER BY embedding <=> :q LIMIT 0;

-- => DISTINCT and GROUP BY see all rows
SELECT DISTINCT embedding <=> :q FROM items ORDER BY embedding <=> :q LIMIT 5;

-- => DISTINCT and GROUP BY see all rows
SELECT id, count(*) FROM items GROUP BY id ORDER BY embedding <=> :q LIMIT 5;

-- => jsonb_array_elements may give any number of rows
SELECT id, jsonb_array_elements(meta->'tags') FROM items ORDER BY embedding <=> :q LIMIT 10;

-- => it depends on random
SELECT id FROM items WHERE random() < 2 ORDER BY embedding <=> :q LIMIT 5;

-- => a subquery that may pick other rows
SELECT id FROM items WHERE category IN (SELECT id FROM categories LIMIT 3) ORDER BY embedding <=> :q LIMIT 5;

-- => it locks rows
SELECT id FROM items ORDER BY embedding <=> :q LIMIT 5 FOR UPDATE SKIP LOCKED;

-- => it has no vector to search for
SELECT count(*) FROM (SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = -5) LIMIT 5) s;

-- Through views
-- => accelerated
SELECT id FROM item_view ORDER BY embedding <=> :q LIMIT 5;

-- => accelerated
SELECT number, name FROM named_items WHERE name <> 'c3' ORDER BY v <=> :q LIMIT 5;

-- => does not give the key
SELECT id FROM (SELECT a.id, b.embedding FROM item_view a JOIN item_view b ON b.id = a.id + 1) s ORDER BY embedding <=> :q LIMIT 5;

-- => its distance is not on an attached column
SELECT id FROM frozen_items, categories c (c) WHERE c = 1 AND id IN (SELECT id FROM items) ORDER BY embedding <=> :q LIMIT 5;
