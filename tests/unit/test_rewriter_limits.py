"""No statement is deep or long enough to crash the rewriter or to keep it busy, and those that people write are read.

Nothing here is timed. The sizes are such that exponential or quadratic work would outlast the tests' time limit.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.grammar import nested
from weproxy.errors import NotAccelerated, StatementError
from weproxy.operators.words.binding import bind
from weproxy.sql import capacity
from weproxy.sql.catalog import Catalog, Relation, read_catalog
from weproxy.sql.lexer import TooLong, tokenize
from weproxy.sql.query import parse_query
from weproxy.sql.shape import shape_of
from weproxy.sql.statement import read_statements

CATALOG = Catalog({'"t"': Relation({"a": "films", "b": None})}, frozenset(), frozenset(), frozenset("a"))
MOST_PARAMETERS = 65_535
SMALL_STACK = 2 << 20  # a quarter of what Linux usually gives a thread


def listed(pattern, times, separator=", "):
    return separator.join(pattern.format(n=n, previous=n - 1) for n in range(1, times + 1))


def call_of(argument="a", rest="FROM t"):
    return f"SELECT cosine_similarity('war', {argument}) {rest}"


def over_ctes(pattern, times):
    ctes = listed(f"c{{n}} AS ({pattern})", times)
    return f"WITH c0 AS (SELECT * FROM t), {ctes} {call_of(rest=f'FROM c{times} ORDER BY b DESC')}"


def cases(**by_name):
    return [pytest.param(case, id=name) for name, case in by_name.items()]


@pytest.fixture
def in_thread():
    usual = threading.stack_size(SMALL_STACK)
    with ThreadPoolExecutor(1) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()
    threading.stack_size(usual)


def bound(sql):
    """The bound text, and why each call has no probes."""
    (statement,) = read_statements(sql)
    binding = bind(parse_query(shape_of(statement.query)), CATALOG, frozenset(), 1)
    return binding.edits.on_text(statement).text, [call.reason for call in binding.calls]


NESTS, CHAINS, INTRICATE = "more than 100 deep", "chains more than 5,000 tokens", "too complex to parse"


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    cases(
        brackets=(call_of(nested("(@)", capacity.MOST_NESTING)), NESTS),
        sub_selects=(call_of(rest="FROM " + nested("(SELECT * FROM @) s", 20_000, "t")), NESTS),
        bracketed_joins=(call_of(rest="FROM " + nested("(@ JOIN t ON true)", 20_000, "t")), NESTS),
        case=(call_of(nested("CASE WHEN true THEN @ END", 1000)), NESTS),
        braces=(call_of(nested("{@", 1000)), NESTS),
        negations=(call_of(nested("NOT @", 20_000)), CHAINS),
        sums=(call_of(nested("@ + a", 20_000)), CHAINS),
        casts=(call_of(nested("@::text", 20_000)), CHAINS),
        subscripts=(call_of(nested("@[1]", 20_000)), CHAINS),
        assignments=(call_of(nested("a := a OR @", 20_000)), CHAINS),
        types=(call_of("a::" + nested("map<a, @", 20_000)), CHAINS),
        unions=(call_of() + " UNION SELECT 1" * 20_000, CHAINS),
        joins=(call_of() + " JOIN t, t" * 20_000, CHAINS),
        alternatives=(call_of(nested("@ OR a", 6000)), "more than 5,000 levels deep"),
        joins_without_on=(call_of() + " JOIN t" * 60, INTRICATE),
        functions_named_like_types=(call_of(nested("date(@)", 60)), INTRICATE),
        long_list_read_again=(call_of(nested("date(@)", 60, f"f({listed('{n}', 20_000)})")), INTRICATE),
        limits=(call_of(nested("(SELECT 1 LIMIT @)", 60)), INTRICATE),
        calls_around_a_list=(call_of(nested("embed(@)", 98, f"f({listed('a', 25_000)})")), "too many calls around"),
        syntax_error=(call_of("a a a"), "it cannot be parsed"),
        missing_bracket=("SELECT analogy('a', 'b', trim(BOTH 'w' FROM a, context => 'x')", "it cannot be parsed"),
    ),
)
def test_a_statement_past_a_limit_is_not_read_and_the_reason_is_named(in_thread, case):
    sql, reason = case
    shape = shape_of(tokenize(sql))
    with pytest.raises(NotAccelerated, match=reason):
        in_thread(parse_query, shape)


def test_a_chain_just_within_the_limit_is_bound_or_refused(in_thread):
    """From Python 3.14 on, that depends on the thread's stack, which may be a larger one used again."""
    try:
        assert in_thread(bound, call_of(nested("NOT @", 4900)))[1] == [""]
    except NotAccelerated as refusal:
        assert INTRICATE in str(refusal)


def test_too_many_tokens_are_not_read():
    shape = ("select", "embed", "(", "a", ")", *(",", "a") * (capacity.MOST_TOKENS // 2))
    with pytest.raises(NotAccelerated, match="it has more than 600,000 tokens"):
        parse_query(shape)


@pytest.mark.parametrize("sql", ["SELECT 1", "INSERT INTO groups (a, b) VALUES (1, 2)"])
def test_there_is_no_reason_without_an_unread_call(sql):
    assert parse_query(shape_of(tokenize(sql))).calls == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "sql",
    cases(
        in_list=call_of(rest=f"FROM t WHERE b IN ({listed('${n}', MOST_PARAMETERS)})"),
        values=call_of("a || v", f"FROM t, (VALUES {listed('(${n})', 5000)}) given (v)"),
        brackets=call_of(nested("(@)", capacity.MOST_NESTING - 1)),
        sub_selects=call_of(rest="FROM " + nested("(SELECT * FROM @) s", 90, "t")),
        arrays=call_of(nested("ARRAY[@]", 90)),
        subscripts=call_of(nested("a[@]", 90)),
        functions_named_like_foreign_types=call_of(nested("struct(object(@))", 45)),
        casts=call_of(nested("@::text", 500)),
        arguments_that_sqlglot_copies=call_of(nested("sort_array(a, @)", 60)),
        concatenations=call_of(nested("@ || a", 2400)),
        alternatives=call_of(rest="FROM t WHERE " + listed("b = {n}", 4500, " OR ")),
        branches=call_of(f"CASE {listed('WHEN b = {n} THEN a', 2000, ' ')} END"),
        unions=call_of(rest=f"FROM ({listed('SELECT a FROM t', 500, ' UNION ALL ')}) s"),
        joins=call_of("t.a", "FROM t " + listed("JOIN t t{n} ON t{n}.b = t.b", 300, " ")),
        chained_ctes=over_ctes("SELECT * FROM c{previous}", 400),
        doubled_ctes=over_ctes("SELECT * FROM c{previous} UNION SELECT * FROM c{previous}", 100),
        doubled_columns=over_ctes("SELECT a || a AS a, b + b AS b FROM c{previous}", 100),
        calls=f"SELECT {listed('analogy(a, a, a)', 500)} FROM t",
        keywords_as_names=call_of(f"concat(a, {listed('t.case', 200)})"),
    ),
)
def test_a_large_statement_is_bound_and_probed(in_thread, sql):
    text, reasons = in_thread(bound, sql)
    assert "contexts => ARRAY['films'" in text
    assert set(reasons) == {""}


@pytest.mark.slow
def test_a_call_for_each_row_of_a_long_insert_is_bound():
    text, _ = bound(f"INSERT INTO t VALUES {listed('(embed(${n}))', 10_000)}")
    assert text.count("weproxy.embed(") == 10_000


@pytest.mark.parametrize(
    "sql",
    cases(
        laterals="SELECT FROM t, knn(a, 1) k0, " + listed("knn(k{previous}.word, 1) k{n}", 250),
        count_of_two_values=call_of(nested("count(DISTINCT @, a)", 60)),
        arguments_printed_twice=call_of(nested("strpos(@, a, a)", 60)),
    ),
)
def test_a_statement_too_costly_to_probe_is_still_bound(in_thread, caplog, sql):
    text, reasons = in_thread(bound, sql)
    assert text.count("contexts => ARRAY['films'") == len(reasons)
    assert "too complex" in reasons[-1]
    assert not caplog.records


def test_a_statement_too_costly_to_bind_gets_an_error_whose_advice_works(in_thread):
    sql = over_ctes("SELECT * FROM c{previous} x, c{previous} y", 60)
    with pytest.raises(StatementError) as caught:
        in_thread(bound, sql)
    assert caught.value.sqlstate == "54001"
    assert "weproxy.name(" in caught.value.hint
    assert in_thread(bound, sql.replace("cosine_similarity", "weproxy.cosine_similarity"))[0].count("weproxy.hint") == 1


def test_a_view_past_a_limit_counts_as_one_that_cannot_be_read(in_thread):
    view = "SELECT * FROM " + nested("(SELECT * FROM @) s", 20_000, "t")
    reply = f'{{"tables": {{"v": {{"columns": {{}}, "view": "{view}"}}}}, "volatile": [], "visible": [], "ruled": []}}'
    assert in_thread(read_catalog, reply.encode()).relations["v"].view_query is None


def test_a_run_of_signs_is_split_without_scanning_it_again_for_each():
    assert len(tokenize("+" * 200_000)) == 200_000


def test_a_text_with_too_many_tokens_is_given_up_at_the_limit(monkeypatch):
    monkeypatch.setattr("weproxy.sql.statement.MOST_TOKENS_IN_ALL", 10)
    with pytest.raises(TooLong):
        read_statements("SELECT 1; " * 4 + "'never closed")
