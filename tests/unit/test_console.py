"""The console's measure of precision, and how it writes its settings into a statement."""

import pytest

from weproxy.console.executing import ResultColumn, StatementResult
from weproxy.console.precision import lost_rows
from weproxy.console.running import tuned_text
from weproxy.console.tuning import RunSettings


def test_precision_counts_scores_but_not_their_last_digits():
    columns = [ResultColumn("title", False, False), ResultColumn("score", True, True)]
    truth = StatementResult(columns, [["a", "0.5"], ["a", "0.4"], ["a", "0.3"], ["b", None], ["b", "NaN"]])
    found = StatementResult(columns, [["a", "0.29999998"], ["a", "0.5000001"], ["a", "0.2"], ["b", None], ["b", "0"]])
    assert lost_rows(found, truth, [0, 1]) == [["a", "0.4"], ["b", "NaN"]]
    assert lost_rows(found, truth, [0]) == []


def test_probes_alone_leave_a_call_its_recall():
    tuned = tuned_text("SELECT knn('a', 1, recall => 0.95,probes=>9)", RunSettings(probes=4))
    assert tuned == "SELECT knn('a', 1, recall => 0.95, probes => 4)"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (
            "SELECT knn('a', 1), cosine_similarity('a', 'b')",
            "SELECT knn('a', 1, recall => 0.9), cosine_similarity('a', 'b')",
        ),
        ("SELECT knn(plan=>'pq',q => 'a', k => 1,verify=>2)", "SELECT knn(q => 'a', k => 1, recall => 0.9)"),
        ("SELECT knn(plan=>'pq',verify=>2,q => 'a', k => 1)", "SELECT knn(q => 'a', k => 1, recall => 0.9)"),
        (
            "SELECT 'knn(1, 2)'; -- é\nSELECT analogy(a, b, c);",
            "SELECT 'knn(1, 2)'; -- é\nSELECT analogy_3cosmul(a, b, c, recall => 0.9) AS analogy;",
        ),
        ("SELECT knn_in_pq('a', 1, '{}'), own.knn('a')", "SELECT knn_in_pq('a', 1, '{}', recall => 0.9), own.knn('a')"),
        ("SELECT fuzzy_join('{a}', '{b}'), duplicates('{a}', 0.5)", None),
        ("SELECT knn('a", None),
    ],
)
def test_settings_go_into_the_calls_that_take_them(sql, expected):
    assert tuned_text(sql, RunSettings(recall=0.9, analogy="3cosmul")) == (expected or sql)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT {call}{name}, 1",
        "SELECT DISTINCT 1, (weproxy.{call})::varchar(9){name} FROM t ORDER BY 1",
        "SELECT (SELECT 1), {call}{name} ORDER BY 1",
        "SELECT (SELECT {call}{name}) UNION SELECT ''",
        "SELECT analogy FROM {call}{name}",
        "SELECT * FROM t, LATERAL {call} WITH ORDINALITY{name}",
        "SELECT {call} AS own, upper({call}) FROM {call} t WHERE {call} = ''",
    ],
)
def test_another_analogy_method_keeps_the_columns_name(sql):
    written = sql.format(call="analogy('a', 'b', 'c')", name="")
    expected = sql.format(call="analogy_3cosmul('a', 'b', 'c')", name=" AS analogy")
    assert tuned_text(written, RunSettings(analogy="3cosmul")) == expected
