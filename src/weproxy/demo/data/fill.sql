INSERT INTO movies (title, year, director, genre, keyword, keywords)
SELECT title, year, director, genre, split_part(keywords, ';', 1), string_to_array(keywords, ';') FROM films;
INSERT INTO keywords SELECT DISTINCT unnest(keywords) FROM movies;
ANALYZE movies, keywords, companies, fruit;
