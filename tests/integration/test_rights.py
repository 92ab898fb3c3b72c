"""The proxy gives no role more than Postgres does."""

from contextlib import ExitStack

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.support.helpers import HINTS, Client

SPACE = "weproxy.space_english"
SECRET = "volcano"
NEAR_DOG = "SELECT word FROM knn('dog', 3)"
SEARCHES = [
    "SELECT analogy('man', 'king', 'woman')",
    "SELECT cosine_similarity('dog', 'cat')",
    "SELECT similarity FROM knn_in('dog', 1, '{cat, tax}')",
    "SELECT similarity FROM movies, knn(title, 1) WHERE title = 'Alien'",
]
OVER_NOTES = [
    "SELECT count(*) FROM notes, knn({}, 1)",
    "SELECT count(*) FROM knn_in('lava', 3, (SELECT {} FROM notes))",
    "SELECT cosine_similarity('lava', {}) > 0 FROM notes WHERE id <> 2",
]


def test_a_granted_role_is_accelerated(as_role):
    with as_role("reader") as reader:
        reader.execute("SET row_security = off")
        assert reader.agreed("SELECT title, term FROM movies, knn(title, 1) WHERE id < 5")


def test_a_role_without_the_right_is_told_the_grant_and_given_no_hint(as_role):
    with as_role("outsider") as outsider:
        error = outsider.error("SELECT * FROM knn('dog', 1)")
        assert error.sqlstate == "42501"
        assert "GRANT SELECT ON weproxy.space_english TO outsider" in error.message_primary
        assert outsider.error("SELECT embed('LOTR', context => 'films')").sqlstate == "42501"
        with outsider.connection.transaction():
            assert "may not read" in outsider.plan("SELECT * FROM knn('dog', 1)")[0]
            outsider.execute("SELECT * FROM knn('dog', 1) LIMIT 0")
            assert not outsider.value(HINTS)


def test_the_change_log_and_the_lexicon_are_hidden_too(as_role, direct):
    direct.execute("UPDATE weproxy.space_english SET position = position WHERE word = 'dog'")
    for table, view in (("changes", "readable_changes"), ("lexicon", "whole_lexicon")):
        with as_role("reader") as reader, as_role("outsider") as outsider:
            assert reader.rows(f"SELECT FROM weproxy.{view}")
            assert not outsider.rows(f"SELECT FROM weproxy.{view}")
            assert outsider.error(f"SELECT FROM weproxy.{table}").sqlstate == "42501"


def test_row_level_security_on_a_space(as_role, direct):
    direct.execute("ALTER TABLE weproxy.space_english ENABLE ROW LEVEL SECURITY")
    direct.execute("CREATE POLICY few ON weproxy.space_english USING (word IN ('dog', 'tax'))")
    try:
        with as_role("reader") as reader, reader.connection.transaction():
            assert reader.column("SELECT word FROM knn('dog', 5)") == ["tax"]
            assert not reader.value(HINTS)
    finally:
        direct.execute("DROP POLICY few ON weproxy.space_english")
        direct.execute("ALTER TABLE weproxy.space_english DISABLE ROW LEVEL SECURITY")


def test_a_probe_has_only_the_clients_rights(as_role):
    with as_role("reader") as reader:
        assert reader.error("SELECT * FROM fruit, knn(name, 1)").sqlstate == "42501"


def test_a_hint_ends_with_its_transaction_and_is_not_in_the_statements_text(client):
    with client.connection.transaction():
        ((word, text),) = client.fast("SELECT word, current_query() FROM knn('dog', 1)")
        assert word in client.value(HINTS)
        assert word not in text
    assert not client.value(HINTS)


@pytest.fixture
def changed(cluster, database):
    """Runs SQL as the superuser, and its undoing when the test ends."""
    with Client(cluster.url(conninfo_to_dict(database)["dbname"])) as admin, ExitStack() as undoing:

        def change(sql, undo):
            admin.execute(sql)
            undoing.callback(admin.execute, undo)

        yield change


@pytest.fixture
def notes(changed):
    """A table in which `reader` is meant to see neither the row nor the column that holds SECRET."""
    changed(
        "CREATE TABLE notes (id int, topic text, remark text); ALTER TABLE notes OWNER TO owner;"
        f"INSERT INTO notes VALUES (1, 'dog', '{SECRET}'), (2, 'tax', '{SECRET}'), (3, '{SECRET}', '{SECRET}')",
        "DROP TABLE notes CASCADE",
    )


def told(client, sql):
    """All that a statement lets its role see, as text: rows, plans, errors, notices, hints and pg_stat_activity."""
    seen = []
    client.connection.add_notice_handler(lambda notice: seen.append(all_fields(notice)))
    for statement in (sql, f"EXPLAIN (ANALYZE, VERBOSE) {sql}", f"EXPLAIN (FORMAT YAML) {sql}", f"({sql}) LIMIT 0"):
        with client.connection.transaction(force_rollback=True):
            try:
                seen.append(client.rows(statement))
                seen += [client.value(HINTS), client.rows("SELECT query FROM pg_stat_activity")]
            except psycopg.Error as error:
                seen.append(all_fields(error.diag))
    return str(seen)


def all_fields(report):
    return [report.message_primary, report.message_detail, report.message_hint, report.context, report.internal_query]


def is_denied(client, sql, **options):
    with client.connection.transaction(force_rollback=True):
        return client.error(sql, **options).sqlstate == "42501"


@pytest.mark.parametrize("sql", SEARCHES)
def test_a_role_without_the_space_learns_nothing_though_another_has_just_asked(as_role, sql):
    with as_role("reader") as reader, as_role("outsider") as outsider:
        answer = str(reader.fast(sql)[0][0])[:5]
        assert answer in told(reader, sql)
        assert is_denied(outsider, sql)
        assert answer not in told(outsider, sql)


def test_a_grant_opens_only_its_own_space(as_role):
    sql = "SELECT analogy('man', 'king', 'woman', context => 'narrow')"
    with as_role("owner") as owner, as_role("reader") as reader:
        ((answer,),) = owner.fast(sql)
        assert is_denied(reader, sql)
        assert answer not in told(reader, sql)


@pytest.mark.parametrize("columns", ["word, position", "embedding, position"])
def test_one_column_of_a_space_is_not_enough(as_role, changed, columns):
    changed(f"GRANT SELECT ({columns}) ON {SPACE} TO outsider", f"REVOKE ALL ON {SPACE} FROM outsider")
    changed(f"UPDATE {SPACE} SET position = position WHERE word = 'puppy'", "SELECT")
    with as_role("outsider") as outsider:
        assert is_denied(outsider, NEAR_DOG)
        assert "puppy" not in told(outsider, NEAR_DOG)
        assert not outsider.rows("SELECT FROM weproxy.readable_changes")


@pytest.mark.parametrize("granted", [None, "(id, topic)"])
@pytest.mark.parametrize("sql", OVER_NOTES)
def test_a_table_or_column_that_is_not_granted_stays_unread(as_role, changed, notes, granted, sql):
    sql = sql.format("remark")
    if granted:
        changed(f"GRANT SELECT {granted} ON notes TO reader", "SELECT")
    with as_role("owner") as owner, as_role("reader") as reader:
        assert SECRET in told(owner, sql)
        assert is_denied(reader, sql)
        assert SECRET not in told(reader, sql)


def test_the_granted_columns_of_a_table_are_accelerated(as_role, changed, notes):
    changed("GRANT SELECT (id, topic) ON notes TO reader", "SELECT")
    with as_role("reader") as reader:
        assert len(reader.agreed("SELECT word FROM notes, knn(topic, 1) WHERE id < 3")) == 2


@pytest.mark.parametrize(
    "hiding",
    [
        "ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON notes USING (id < 3);"
        "CREATE VIEW shown WITH (security_invoker) AS TABLE notes; GRANT SELECT ON notes, shown TO reader",
        "CREATE VIEW shown WITH (security_barrier) AS SELECT * FROM notes WHERE id < 3;GRANT SELECT ON shown TO reader",
    ],
    ids=["policy", "barrier"],
)
@pytest.mark.parametrize("sql", OVER_NOTES)
def test_hidden_rows_are_neither_arguments_nor_members(as_role, changed, notes, hiding, sql):
    changed(hiding, "SELECT")
    sql = sql.format("topic")
    with as_role("owner") as owner, as_role("reader") as reader:
        assert SECRET in told(owner, sql)
        for table in ("notes", "shown") if "POLICY" in hiding else ("shown",):
            assert reader.agreed(sql.replace("notes", table))
            assert SECRET not in told(reader, sql.replace("notes", table))


@pytest.mark.parametrize("level", ["WARNING", "EXCEPTION"])
def test_a_prying_filter_sees_no_hidden_row_in_a_probe_either(as_role, changed, notes, level):
    changed(
        "ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE POLICY few ON notes USING (id < 3);"
        "GRANT SELECT ON notes TO reader",
        "SELECT",
    )
    pry = f"""CREATE FUNCTION pg_temp.pry(value text) RETURNS boolean LANGUAGE plpgsql STABLE COST 0.001 AS $$
              BEGIN IF value NOT IN ('dog', 'tax') THEN RAISE {level} 'saw %', value; END IF; RETURN true; END $$"""
    sql = "SELECT word FROM notes, knn(topic, 1) WHERE pg_temp.pry(topic)"
    with as_role("owner") as owner, as_role("reader") as reader:
        owner.execute(pry)
        reader.execute(pry)
        assert f"saw {SECRET}" in told(owner, sql)
        assert len(reader.agreed(sql)) == 2
        assert SECRET not in told(reader, sql)


def test_a_word_that_a_policy_hides_is_in_no_answer_set_or_log(as_role, changed):
    in_set = "SELECT word FROM knn_in('dog', 1, ARRAY['pup' || 'py', 'tax'])"
    with as_role("reader") as reader:
        assert reader.fast(in_set) == [("puppy",)]
        assert "puppy" in told(reader, NEAR_DOG)
        changed(
            f"ALTER TABLE {SPACE} ENABLE ROW LEVEL SECURITY; CREATE POLICY most ON {SPACE} USING (word <> 'puppy');"
            f"UPDATE {SPACE} SET position = position WHERE word = 'puppy'",
            f"DROP POLICY most ON {SPACE}; ALTER TABLE {SPACE} DISABLE ROW LEVEL SECURITY",
        )
        assert "puppy" not in told(reader, NEAR_DOG)
        assert reader.rows(in_set) == [("tax",)]
        assert reader.rows("SELECT cosine_similarity('dog', 'puppy'), embed('puppy')") == [(None, None)]
        assert not reader.rows("SELECT FROM weproxy.readable_changes")
        assert not reader.rows("SELECT FROM weproxy.whole_lexicon WHERE value = 'LOTR'")


@pytest.mark.parametrize("scope", ["SESSION", "LOCAL"])
def test_set_role_gives_up_the_space(as_role, changed, scope):
    changed("GRANT outsider TO reader", "REVOKE outsider FROM reader")
    with as_role("reader") as reader:
        rows = reader.fast(NEAR_DOG, prepare=True)
        with reader.connection.transaction(force_rollback=True):
            reader.execute(f"SET {scope} ROLE outsider")
            assert is_denied(reader, NEAR_DOG, prepare=True)
            assert "puppy" not in told(reader, NEAR_DOG)
        assert reader.fast(NEAR_DOG, prepare=True) == rows


@pytest.mark.parametrize("scope", ["SESSION", "LOCAL"])
def test_set_role_gains_the_space_only_while_it_lasts(as_role, changed, scope):
    changed(
        "ALTER ROLE outsider NOINHERIT; GRANT reader TO outsider",
        "REVOKE reader FROM outsider; ALTER ROLE outsider INHERIT",
    )
    with as_role("outsider") as outsider:
        with outsider.connection.transaction():
            outsider.execute(f"SET {scope} ROLE reader")
            assert ("puppy",) in outsider.fast(NEAR_DOG, prepare=True)
        if scope == "SESSION":
            outsider.execute("RESET ROLE")
        assert is_denied(outsider, NEAR_DOG, prepare=True)
        assert "puppy" not in told(outsider, NEAR_DOG)


def test_a_hint_left_for_one_role_answers_nothing_for_the_next(as_role, changed):
    changed("GRANT outsider TO reader", "REVOKE outsider FROM reader")
    with as_role("reader") as reader, reader.connection.transaction():
        reader.fast(NEAR_DOG)
        reader.execute("SET LOCAL ROLE outsider")
        assert is_denied(reader, NEAR_DOG)


@pytest.mark.parametrize("sql", SEARCHES)
def test_revoke_reaches_prepared_statements_and_cached_sets(as_role, changed, sql):
    with as_role("reader") as reader:
        reader.execute(f"PREPARE search AS {sql}")
        assert reader.fast("EXECUTE search") == reader.fast(sql, prepare=True) != []
        changed(f"REVOKE SELECT ON {SPACE} FROM reader", f"GRANT SELECT ON {SPACE} TO reader")
        assert reader.error(sql, prepare=True).sqlstate == "42501"
        assert reader.error("EXECUTE search").sqlstate == "42501"


def test_revoke_on_a_table_reaches_a_prepared_statement(as_role, changed):
    sql = "SELECT word FROM knn_in('war', 2, (SELECT title FROM movies))"
    with as_role("reader") as reader:
        assert reader.fast(sql, prepare=True)
        changed("REVOKE SELECT ON movies FROM reader", "GRANT SELECT ON movies TO reader")
        assert reader.error(sql, prepare=True).sqlstate == "42501"


@pytest.mark.parametrize("loss", ["revoke", "set role"])
def test_a_cursor_that_has_not_started_loses_its_hint_with_the_right(as_role, changed, loss):
    changed("GRANT outsider TO reader", "REVOKE outsider FROM reader")
    with as_role("reader") as reader, reader.connection.transaction(force_rollback=True):
        reader.execute(f"DECLARE near CURSOR FOR {NEAR_DOG}")
        if loss == "revoke":
            changed(f"REVOKE SELECT ON {SPACE} FROM reader", f"GRANT SELECT ON {SPACE} TO reader")
            reader.execute("SELECT FROM movies")  # a new lock makes Postgres take note of the change
        else:
            reader.execute("SET LOCAL ROLE outsider")
        assert reader.error("FETCH ALL near").sqlstate == "42501"


def test_a_security_definer_function_gives_its_result_and_no_more(as_role, changed):
    changed(
        "CREATE FUNCTION third_nearest(q text) RETURNS text LANGUAGE sql STABLE SECURITY DEFINER "
        "AS 'SELECT word FROM weproxy.knn(q, 3) OFFSET 2'; ALTER FUNCTION third_nearest OWNER TO reader",
        "DROP FUNCTION third_nearest",
    )
    with as_role("reader") as reader, as_role("outsider") as outsider:
        first, _, third = reader.column(NEAR_DOG)
        assert outsider.value("SELECT third_nearest('dog')") == third
        for sql in ("SELECT * FROM knn(third_nearest('dog'), 9)", f"SELECT third_nearest('dog'), ARRAY({NEAR_DOG})"):
            assert is_denied(outsider, sql)
            assert first not in told(outsider, sql)


def test_a_view_lends_its_owners_tables_but_not_the_space(as_role, client, notes):
    client.execute("CREATE VIEW near_notes AS SELECT word FROM notes, knn(topic, 3) WHERE id = 1")
    client.execute("GRANT SELECT ON near_notes TO reader, outsider")
    sql = "SELECT word, cosine_similarity(word, 'cat') FROM near_notes"
    with as_role("reader") as reader, as_role("outsider") as outsider:
        assert "puppy" in told(reader, sql)
        assert SECRET not in told(reader, sql)
        assert is_denied(outsider, sql)
        assert "puppy" not in told(outsider, sql)
