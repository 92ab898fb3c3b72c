"""Seeded fuzzing of the rewriter. WEPROXY_FUZZ_SEEDS=100:200 runs other seeds."""

import os
import random
import re
from collections import Counter

import psycopg
import pytest

from tests.support.helpers import assert_same
from tests.support.parameters import values_of, with_parameters
from weproxy.errors import StatementError
from weproxy.operators.words.binding import Examined, bind, examine
from weproxy.sql.catalog import Catalog, Relation
from weproxy.sql.functions import COLUMN_SYNONYMS, FUNCTIONS
from weproxy.sql.lexer import Kind, Unterminated, tokenize
from weproxy.sql.shape import shape_of
from weproxy.sql.statement import read_statements

SEEDS = range(*map(int, os.environ.get("WEPROXY_FUZZ_SEEDS", "0:4").split(":")))

MOVIES = {"id": None, "title": "films", "year": None, "director": None, "genre": None, "keyword": None}
CATALOG = Catalog(
    {'"movies"': Relation({**MOVIES, "keywords": None}), '"fruit"': Relation({"name": None, "colour": "narrow"})},
    volatile=frozenset({"random"}),
    visible=frozenset(),
    ruled=frozenset({"title", "colour"}),
)
PARAMETERS = ["dog", 2]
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
BLANKS = [" ", "  ", "\t", "\r\n", " /* knn('a', 1) /* ' */ */ ", ' -- " $$\n']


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


def rewritten(sql):
    """(statement, binding, spliced text) for each statement that has calls."""
    for statement in read_statements(sql):
        if statement.query and isinstance(query := examine(shape_of(statement.query)), Examined):
            binding = bind(query, CATALOG, frozenset(), 7)
            yield statement, binding, binding.edits.on_text(statement)


def tokens_to_keep(tokens):
    """All but the names of functions, and synonyms with what qualifies them."""
    kept = []
    for token in tokens:
        if token.name in COLUMN_SYNONYMS:
            while kept[-1:] == ["."]:
                del kept[-2:]
        elif token.name not in FUNCTIONS:
            kept.append(token.text)
    return kept


def assert_faithful(sql, statement, binding, spliced):
    remaining = iter(token.text for token in tokenize(spliced.text))
    assert all(text in remaining for text in tokens_to_keep(statement.tokens)), spliced.text
    token_starts = {token.start for token in statement.tokens}
    for position, character in enumerate(spliced.text):
        source = spliced.source_of(position)
        assert statement.offset <= source < statement.offset + len(statement.text)
        assert sql[source] == character or source in token_starts
    for probes in filter(None, (call.probes for call in binding.calls)):
        for template in filter(None, (probes.narrow, probes.wide, probes.shared_set)):
            assert tokenize(template.fill(statement.query, dict.fromkeys([0, *template.parameters], "1")))


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_text_is_refused_or_rewritten_faithfully(seed, caplog):
    chance, bound = random.Random(seed), 0
    for _ in range(300):
        sql, _ = with_parameters(generated(chance, "statement"), lambda: chance.random() < 0.2)
        print(ascii(sql := mutated(chance, sql)))
        try:
            results = list(rewritten(sql))
        except (Unterminated, StatementError):
            continue
        for result in results:
            assert_faithful(sql, *result)
        bound += bool(results)
        assert not caplog.records
    assert bound > 25


@pytest.mark.parametrize("seed", SEEDS)
def test_blanks_comments_and_case_do_not_change_the_bound_tokens(seed):
    def bound_tokens(sql):
        try:
            return [[token.text for token in tokenize(spliced.text)] for _, _, spliced in rewritten(sql)]
        except StatementError as error:
            return error.message

    chance = random.Random(seed)
    for _ in range(60):
        print(sql := generated(chance, "statement"))
        respelled = "".join(
            (chance.choice([str.upper, str.title])(token.text) if token.kind is Kind.WORD else token.text)
            + chance.choice(BLANKS)
            for token in tokenize(sql)
        )
        assert bound_tokens(respelled) == bound_tokens(sql) != []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_parameter_is_bound_and_probed_like_a_constant(seed, caplog):
    def bound(sql, constants=()):
        def constant(parameter):
            return constants[number - 3] if (number := int(parameter[1])) >= 3 else parameter[0]

        try:
            return [
                (re.sub(r"\$(\d+)", constant, spliced.text), [call.reason for call in binding.calls])
                for _, binding, spliced in rewritten(sql)
            ]
        except StatementError as error:
            return error.message

    chance = random.Random(seed)
    for _ in range(60):
        sql = generated(chance, "statement")
        for is_chosen in (lambda: True, lambda: chance.random() < 0.3):
            varied, constants = with_parameters(sql, is_chosen, first=3)
            print(varied)
            assert bound(varied, constants) == bound(sql) != []
    assert not caplog.records


def outcome(client, sql, more_parameters=()):
    """The sorted rows, or the SQLSTATE."""
    typed = f"WITH typed AS (SELECT $1::text, $2::int) SELECT * FROM ({sql}\n) fuzzed"
    try:
        rows = psycopg.RawCursor(client.connection).execute(typed, [*PARAMETERS, *more_parameters]).fetchall()
    except psycopg.Error as error:
        return error.sqlstate
    return sorted(rows, key=lambda row: [f"{x:.3f}" if isinstance(x, float) else str(x) for x in row])


@pytest.mark.parametrize("seed", SEEDS)
def test_hints_change_neither_rows_nor_errors(client, seed):
    chance, counts = random.Random(seed), Counter()
    for _ in range(20):
        print(sql := generated(chance, "query"))
        start = client.unhinted
        hinted = outcome(client, sql)
        middle = client.unhinted
        client.execute("SET weproxy.accelerate = off")
        plain = outcome(client, sql)
        client.execute("RESET weproxy.accelerate")
        if isinstance(plain, str) or isinstance(hinted, str):
            assert hinted == plain
            assert plain in ("22012", "22023", "42P08")  # division by zero, and contexts that do not go together
        else:
            assert_same(hinted, plain)
            counts["fully hinted" if middle == start < client.unhinted else "other"] += 1
    assert counts["fully hinted"] > 10, counts


@pytest.mark.parametrize("seed", SEEDS)
def test_parameters_give_the_rows_of_constants_and_get_their_hints(client, seed):
    chance, compared = random.Random(seed), 0
    for _ in range(15):
        varied, constants = with_parameters(sql := generated(chance, "query"), first=3)
        print(varied, constants)
        start = client.unhinted
        expected = outcome(client, sql)
        middle = client.unhinted
        found = outcome(client, varied, values_of(client, constants))
        if isinstance(found, str):
            assert found in (expected, "42P18")  # Postgres cannot tell the type of a parameter
        elif not isinstance(expected, str):
            assert_same(found, expected)
            assert middle > start or client.unhinted == middle
            compared += 1
    assert compared > 7


@pytest.mark.parametrize("prepare", [False, True])
def test_the_most_similar_rows_for_a_parameter_come_first(client, prepare):
    sql = "SELECT job FROM unnest('{qqqq, nurse, pilot}'::text[]) job ORDER BY cosine_similarity(%s, job) DESC"
    assert client.fast(sql, ["doctor"], prepare=prepare) == [("nurse",), ("pilot",), ("qqqq",)]


@pytest.mark.parametrize("seed", SEEDS)
def test_mangled_statements_leave_the_connection_usable(client, seed):
    chance = random.Random(seed)
    client.execute("SET statement_timeout = '1s'; SET default_transaction_read_only = on")
    for _ in range(100):
        sql, constants = generated(chance, "query").replace("$1", "'dog'").replace("$2", "2"), []
        if chance.random() < 0.5:
            sql, constants = with_parameters(sql)
        print(ascii(sql := mutated(chance, sql)))
        try:
            psycopg.RawCursor(client.connection).execute(
                sql, values_of(client, constants), prepare=chance.random() < 0.3
            )
        except psycopg.Error as error:
            assert error.sqlstate not in (None, "XX000")
        assert client.value("SELECT 1") == 1
    assert client.fast("SELECT analogy('man', 'king', 'woman')") == [("queen",)]
