"""Random statements with word operations, for fuzzing. WEPROXY_FUZZ_SEEDS=100:200 runs other seeds."""

import os

from weproxy.sql.lexer import tokenize

SEEDS = range(*map(int, os.environ.get("WEPROXY_FUZZ_SEEDS", "0:4").split(":")))
FEW = "(SELECT * FROM movies WHERE id < 4)"

# A choice is picked at random, and each <name> in it is expanded in turn. `m` is always a row of movies, and `n` one
# of a call. The first choice leads to no recursion. No query depends on an order that it does not state.
GRAMMAR = {
    "constant": ["'war'", "'ice cream'", "'qqqq'", "$$it's$$", r"E'c\x61t'", "'100%'", "'café'", "NULL::text", "$1"],
    "text": [
        *("m.genre", "m.keyword", "<constant>", "<constant>", "m.keywords[1]", "m.keywords[3 - 1]", "upper(<text>)"),
        *("(<text> || 's')", "CAST(<text> AS varchar)", "coalesce(<text>, 'cat')", "substring(<text> FROM 1 FOR 4)"),
        *("CASE WHEN <condition> THEN <text> ELSE <text> END", "<word>", "trim(BOTH 'w' FROM <text>)"),
        *("(SELECT min(name) FROM fruit)", "(SELECT max(term) FROM <table>)", "split_part(m.director, ' ', 1)"),
        *("(to_jsonb(m.keywords) ->> 0)", "(ARRAY[m.genre, 'tax'])[m.id % 2 + 1]", "concat(<text>, NULL)"),
    ],
    "argument": ["m.title", "m.title", "<text>", "<text>", "<text>"],
    "set": [
        *("'{dog, war, love}'", "m.keywords", "m.keywords[1:2]", "ARRAY['cat', 'army']", "ARRAY[<text>, 'cat']"),
        *("(SELECT name FROM fruit WHERE name < 'c')", "ARRAY(SELECT genre FROM movies WHERE id < m.id + 3)"),
        *("(SELECT 'dog' UNION SELECT 'tax')", "(VALUES ('dog'), ('king'))", "string_to_array('a dog', ' ')"),
    ],
    "k": ["1", "2", "$2", "m.id", "1 + 1"],
    "option": ["", "", "", "", ", context => 'narrow'", ", context := 'films'"],
    "word": ["analogy_in('man', 'king', m.genre, '{dog, war}')", "analogy('man', 'king', <text>, context => 'narrow')"],
    "score": ["cosine_similarity(m.title, 'war')", "cosine_similarity(<argument>, <text><option>)"],
    "condition": [
        *("m.id <> 2", "m.id IN (1, $2)", "m.genre LIKE 'h%'", "<score> > 0.3", "NOT (<condition>)"),
        *("(<condition> OR <condition>)", "<condition> AND <condition>", "<text> IS NOT NULL", "m.genre ~ 'o'"),
        *("EXISTS (SELECT FROM <table> WHERE score > 0.5)", "m.id BETWEEN 2 AND 3", "1 / (m.id - 2) < 5"),
    ],
    "table": [
        *("most_similar(m.genre, '{dog, war}') n", "knn(<text>, <k>, context => 'narrow') n", "knn(m.title, 1) n"),
        *("knn_in(<argument>, <k>, <set><option>) AS n", "knn_in(k => <k>, set => <set>, q => <argument>) n"),
        *("knn_join(<set>, <k>, <set><option>) n", "most_similar(<argument>, <set>) WITH ORDINALITY n"),
    ],
    "movies": [
        *(f"{FEW} m", f"{FEW} m JOIN (VALUES (1), (3)) v (id) USING (id)", f"({FEW} m CROSS JOIN (SELECT 1) one)"),
        *(f"{FEW} m LEFT JOIN fruit f ON f.name = m.keyword", f"(SELECT 2 AS id) two NATURAL FULL JOIN {FEW} m"),
        *("movies m JOIN generate_series(1, 2) g ON g = m.id", "(SELECT * FROM movies ORDER BY id LIMIT 3) m"),
    ],
    "joined": [
        *("<movies>, <table>", "<movies> CROSS JOIN LATERAL <table>", "<movies> LEFT JOIN <table> ON n.score > 0.4"),
        "<movies>, LATERAL (SELECT term, score, squaredistance FROM <table>) n",
    ],
    "rank": [
        *("<score>", "<score>", "cosine_similarity(<constant>, m.genre)", "1 + <score>", "round(<score>::numeric, 2)"),
        *("coalesce(<score>, 0)", "CASE WHEN <condition> THEN <score> END", "(SELECT max(score) FROM <table>)"),
    ],
    "where": ["", "", "WHERE <condition>"],
    "query": [
        "SELECT m.id, <score>, <word> FROM <movies> <where>",
        "SELECT m.id, n.term, (score)::float8, squaredistance FROM <joined> <where>",
        "SELECT m.id FROM <movies> WHERE <score> > 0.2 AND <condition>",
        "SELECT m.id, <score> AS s FROM <movies> <where> ORDER BY m.id DESC LIMIT <limit>",
        "SELECT m.id, <word> FROM <movies> ORDER BY <word> DESC, 1 FETCH FIRST 2 ROWS ONLY",
        "SELECT m.id, round(<score>::numeric, 2) AS s FROM <movies> ORDER BY s DESC, m.id LIMIT 2",
        "SELECT m.id FROM <movies> ORDER BY m.id > 9 DESC, round((<rank>)::numeric, 3) DESC, m.id DESC LIMIT <limit>",
        "SELECT m.id, rank() OVER (ORDER BY round((<rank>)::numeric, 3) DESC) FROM <movies>",
        "SELECT array_agg(m.id ORDER BY round((<rank>)::numeric, 3) DESC, m.id) FROM <movies> <where>",
        "SELECT m.genre, count(*), max(n.score) FROM <joined> GROUP BY 1 HAVING count(term) > 0",
        "SELECT analogy_in('man', 'king', m.genre, array_agg(m.keyword)) FROM <movies> <where> GROUP BY m.genre",
        "SELECT DISTINCT term, rank() OVER (PARTITION BY m.id ORDER BY term DESC) FROM <joined>",
        "SELECT term, groupterm FROM <movies>, grouping(<set>, <set>) <where>",
        "WITH c AS (SELECT m.* FROM <movies> <where>) SELECT m.id, term FROM c m, <table>",
        "WITH c (w) AS MATERIALIZED (SELECT term FROM <joined>), d AS (SELECT * FROM c) "
        "SELECT cosine_similarity(w, 'dog') FROM d",
        "SELECT term FROM <joined> UNION ALL (SELECT <word> FROM <movies> <where>)",
        "SELECT * FROM (<query>) q (first)",
    ],
    "limit": ["2", "$2", "1 OFFSET 1", "ALL"],
    "statement": [
        *("<query>", "<query>", "<query>", "<query>;", "EXPLAIN (COSTS off) <query>", "COPY (<query>) TO STDOUT"),
        *("CREATE VIEW v AS <query>", "PREPARE p (text, int) AS <query>", "DECLARE c CURSOR FOR <query>"),
        "SELECT m.id FROM <movies> ORDER BY <text> DESC, <rank> DESC, <rank> DESC NULLS FIRST LIMIT <limit>",
        *("SELECT 'ü'; <query>; <query>", "UPDATE movies m SET genre = <word> <where> RETURNING <score>"),
        "INSERT INTO fruit SELECT term FROM <joined> ON CONFLICT (name) DO UPDATE SET name = embed(excluded.name)",
        "DELETE FROM movies m USING knn('war', 2) n WHERE genre = term RETURNING score",
        "MERGE INTO fruit USING movies m ON name = <word> WHEN MATCHED THEN UPDATE SET colour = <word>",
    ],
}
STRAY = [
    *("'", '"', "$$", "$a$", "/*", "*/", "--", "-- c\n", "E'\\", "\\", "U&", "U&'a'", 'U&"a"', '""', "$", ";"),
    *(
        "é",
        "日本",
        "\xa0",
        "\u2028",
        "İ",
        "²",
        "😀",
        "$0",
        "$99",
        "$" + "9" * 5000,
        "0",
        "00",
        "0x1F",
        "1e5",
        "1.",
        "1_0",
    ),
    *("(", ")", "()", "[", "]", "{", "}", ",", ".", ".*", "*", "::", ":", ":=", "=>", "<=>", "?", "@", "%", "`", "#"),
    *("DESC", "NULLS", "AS", "ORDER BY", "GROUP BY", "DISTINCT", "ALL", "LATERAL", "JOIN", "ON", "OVER ()", "TABLE"),
    *("VALUES", "SELECT", "FROM", "WITH", "ARRAY", "ROW", "INTERVAL", "COLLATE", "END", "NULL", "LIMIT", "VARIADIC"),
    *("term", "score", '"knn"', "knn", "grouping", "weproxy.", "options =>", "contexts =>", "embed(title)", "a$b"),
]


def generated(chance, symbol, depth=0):
    choices = GRAMMAR[symbol]
    text = chance.choice(choices) if depth < 5 else choices[0]
    for name in GRAMMAR:
        first, *rest = text.split(f"<{name}>")
        text = first + "".join(generated(chance, name, depth + 1) + part for part in rest)
    return text


def spellings(sql):
    return [sql[token.start : token.end] for token in tokenize(sql)]


def mutated(chance, sql):
    words = spellings(sql)
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        at, other = chance.randrange(len(words)), chance.randrange(len(words))
        noise = bytes(chance.choices(range(1, 256), k=3)).decode("latin-1")
        words[at : at + 1] = chance.choice(
            [
                [""],
                [words[at]] * 2,
                [words[other]],
                words[other : other + 4],
                [words[at][: len(words[at]) // 2]],
                [words[at] + noise],
                [chance.choice(STRAY)],
                [chance.choice(STRAY), words[at]],
                [chance.choice(STRAY) + words[at]],
                ["(", words[at], ")"],
            ]
        )
        if chance.random() < 0.1:
            words[at], words[other] = words[other], words[at]
        if chance.random() < 0.05:
            del words[at + 1 :]
    return " ".join(words)


def nested(pattern, times, innermost="a"):
    before, after = pattern.split("@")
    return before * times + innermost + after * times
