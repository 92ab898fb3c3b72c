CREATE TABLE items AS
SELECT position AS id, word COLLATE "default" AS name, (position % 10)::integer AS category, embedding
FROM weproxy.space_english WHERE position <= 50000;
ALTER TABLE items ADD PRIMARY KEY (id);
ANALYZE items;
