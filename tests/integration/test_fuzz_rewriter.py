"""Seeded fuzzing of the rewriter, with Postgres as the judge."""

import random
from collections import Counter

import psycopg
import pytest

from tests.support.grammar import SEEDS, generated, mutated
from tests.support.helpers import assert_same
from tests.support.parameters import values_of, with_parameters

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

PARAMETERS = ["dog", 2]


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
