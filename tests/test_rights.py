"""The proxy gives no role more than Postgres does."""

HINTS = "SELECT string_agg(current_setting('weproxy.hint_' || slot, true), '') FROM generate_series(0, 99) slot"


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
    for table in ("changes", "lexicon"):
        with as_role("reader") as reader, as_role("outsider") as outsider:
            assert reader.rows(f"SELECT FROM weproxy.{table}")
            assert not outsider.rows(f"SELECT FROM weproxy.{table}")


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
