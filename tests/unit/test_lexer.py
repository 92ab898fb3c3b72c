import pytest

from weproxy.sql.lexer import Unterminated, tokenize
from weproxy.sql.query import parse_query
from weproxy.sql.shape import shape_of
from weproxy.sql.statement import Use, read_statements


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("$1,$2||a$b", ["$1", ",", "$2", "||", "a$b"]),
        ("a<=>-b*-1>=+2", ["a", "<=>", "-", "b", "*", "-", "1", ">=", "+", "2"]),
        ("a@-b+--c\n.5e-3", ["a", "@-", "b", "+", ".5e-3"]),
        ('A/* x /* y */ z */É"B""c"', ["a", "É", '"B""c"']),
        (r"'a\' E'a\'b' 'it''s'", [r"'a\'", r"E'a\'b'", "'it''s'"]),
        ("'a' -- c\n 'b' $x$ $$ ' $x$", ["'a' -- c\n 'b'", "$x$ $$ ' $x$"]),
        ("ARRAY['a]', -1.5, NULL]::t ARRAY[a]", ["ARRAY['a]', -1.5, NULL]", "::", "t", "array", "[", "a", "]"]),
    ],
)
def test_tokens(sql, expected):
    assert [token.text for token in tokenize(sql)] == expected


@pytest.mark.parametrize("sql", ["'a", '"a', "/* /* */", "$x$ a $y$", r"E'a\'"])
def test_unterminated(sql):
    with pytest.raises(Unterminated):
        tokenize(sql)


@pytest.mark.parametrize(
    ("sql", "use", "query"),
    [
        ("EXPLAIN ANALYZE VERBOSE SELECT 1", Use.RUN, "SELECT 1"),
        ("EXPLAIN (SELECT 1)", Use.RUN, "(SELECT 1)"),
        ("DECLARE c NO SCROLL CURSOR WITH HOLD FOR SELECT 1 FOR UPDATE", Use.RUN, "SELECT 1 FOR UPDATE"),
        ("COPY (VALUES (1), (2)) TO STDOUT (FORMAT csv)", Use.RUN, "VALUES (1), (2)"),
        ("CREATE TEMP TABLE t (a) ON COMMIT DROP AS SELECT 1 WITH NO DATA;", Use.RUN, "SELECT 1"),
        ("CREATE OR REPLACE VIEW v WITH (security_barrier) AS SELECT 1 WITH LOCAL CHECK OPTION", Use.STORE, "SELECT 1"),
        ("PREPARE p (numeric(3, 2)) AS SELECT $1", Use.PREPARE, "SELECT $1"),
        ("PREPARE TRANSACTION 'x'", Use.NONE, None),
        ("CREATE TABLE t (a int GENERATED ALWAYS AS (1) STORED)", Use.RUN, None),
        (
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 2; END",
            Use.NONE,
            None,
        ),
        ("EXPLAIN (ANALYZE", Use.NONE, None),
        ("COPY (", Use.RUN, None),
        ("EXECUTE", Use.EXECUTE, None),
    ],
)
def test_the_query_inside_a_statement(sql, use, query):
    (statement,) = read_statements(sql)
    assert (statement.use, statement.bare_query().text if statement.query else None) == (use, query)


def test_new_constants_cost_no_new_parse():
    first, second = (
        parse_query(shape_of(tokenize(f"SELECT * FROM knn_in({q}, {k}, ARRAY[{members}]) ORDER BY 2")))
        for q, k, members in (("'a'", 1, "'b'"), ("$$c$$", 500, "'d', 'e'"))
    )
    assert first is second is not None


def test_a_parameter_is_never_too_long_to_be_a_number():
    assert int(tokenize("$" + "9" * 5000)[0].text[1:]) > 65_535
