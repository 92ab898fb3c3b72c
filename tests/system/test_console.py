"""The console in a real browser, and its requests without one."""

import csv
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
from playwright.sync_api import expect

from tests.support import browsing, injections, rig
from tests.support.browsing import (
    PAUSE,
    Visitor,
    assert_all_fits,
    double_click,
    editor,
    lines_of,
    opened,
    press,
    row,
    run,
    sign_in,
    table,
    type_over,
    visit,
)
from tests.support.endpoint import Endpoint
from tests.support.helpers import Client
from tests.support.items import attach, create_items, find_pgvector
from tests.support.stores import MODEL, Site, model_settings
from weproxy.context import adaptations
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.demo import samples
from weproxy.index.building import quietly
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes

pytestmark = pytest.mark.newest_postgres_only

MARKUP = """<img/src="x"/onerror="document.title='ran'">"""  # without spaces, so that it can be a word
LONG_TITLE = "Alien" + " and more aliens" * 9
SLEEPERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"


@pytest.fixture(scope="module")
def site(new_database, real_vectors, load, tmp_path_factory):
    url, (words, vectors) = find_pgvector(new_database()), real_vectors
    load(url, samples.SPACE, [*words[:8000], MARKUP], [*vectors[:8000], vectors[words.index("river")]], ["reader"])
    create_items(url, words[:1000], vectors[:1000])
    attach(url)
    with connect(url) as connection:
        samples.create_tables(connection)
        connection.execute(f'CREATE TABLE "<b>odd</b>" AS SELECT $${MARKUP}$$ AS "<i>name</i>"')
        indexes.build(connection, samples.SPACE, "ivfadc", {}, None, quietly)
    options = "--rules", samples.rules_folder()
    with browsing.console(url, tmp_path_factory.mktemp("cache"), *options, always_accelerate=True) as running:
        with connect(url) as connection:
            adaptations.add(connection, "senses", "fruit", {})
        yield running


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as running:
        yield running


@pytest.fixture(scope="module")
def wordless(new_database, tmp_path_factory):
    """A database with no word vectors, whose films have a model."""
    with Endpoint() as endpoint:
        site = Site(new_database(), endpoint, tmp_path_factory.mktemp("rules"))
        with connect(site.database) as connection:
            samples.create_tables(connection)
        site.execute("INSERT INTO movies (title) VALUES (%s)", [LONG_TITLE])
        rule = {"columns": ["movies.title"], "model": MODEL, "describe": "{title} by {director}"}
        site.apply(films=rule, bare={"model": MODEL})
        settings = {"models": model_settings(endpoint, timeout=60), "always_accelerate": True}
        with browsing.console(site.database, tmp_path_factory.mktemp("cache"), **settings) as site.proxy:
            site.await_stored("films")
            yield site


@pytest.fixture
def door(site, browser):
    with opened(site.console, browser) as page:
        yield page


@pytest.fixture
def wordless_page(wordless, browser, cluster):
    with opened(wordless.proxy.console, browser) as page:
        sign_in(page, "owner", cluster.password)
        expect(editor(page)).to_contain_text("Inception")
        yield page


@pytest.fixture
def page(door, cluster):
    sign_in(door, "owner", cluster.password)
    expect(editor(door)).to_contain_text("knn")
    return door


@pytest.fixture
def visitor(site, cluster):
    return Visitor(site.console).signed_in(role="owner", password=cluster.password)


@pytest.fixture
def owner(site):
    """A connection around the proxy. With more tables left behind, the page would list them folded."""
    with Client(site.database) as client:
        yield client
        client.execute('DROP TABLE IF EXISTS made, filled, "Orders", more_1, more_2 CASCADE')


@pytest.fixture
def writing_page(owner, page):
    owner.execute("CREATE TABLE made (n int)")
    page.get_by_label("Allow writes").check()
    return page


def saved_csv(page):
    with page.expect_download() as download:
        page.get_by_role("button", name=re.compile("Download.* CSV")).click()
    return download.value.suggested_filename, Path(download.value.path()).read_text(encoding="utf-8-sig")


def test_a_wrong_password_and_signing_out(door, cluster):
    sign_in(door, "owner", "")
    expect(door.get_by_role("alert")).to_have_text("This role needs a password.")
    sign_in(door, "owner", "wrong")
    expect(door.get_by_role("alert")).to_have_text('password authentication failed for user "owner"')
    sign_in(door, "owner", cluster.password)
    run(door, "SELECT 'private'")
    door.route("**/api/sign-out", lambda route: route.abort(), times=1)
    press(door, "Sign out")
    expect(door.get_by_role("alert")).to_contain_text("You are still signed in.")
    press(door, "Sign out")
    expect(door.get_by_label("Password")).to_be_visible()
    assert "private" not in door.evaluate("JSON.stringify([sessionStorage, localStorage])")


@pytest.mark.parametrize("change", ["PASSWORD 'new'", "NOLOGIN"])
def test_a_session_ends_with_its_roles_login_and_keeps_the_text_for_that_role(door, cluster, change):
    restore = f"ALTER ROLE reader LOGIN PASSWORD '{cluster.password}'"
    sign_in(door, "reader", cluster.password)
    run(door, "SELECT 'mine'")
    expect(table(door, "Rows")).to_contain_text("mine")
    door.reload()
    expect(editor(door)).to_have_text("SELECT 'mine'")
    with Client(cluster.url()) as admin:
        try:
            press(door, "Run")
            expect(table(door, "Rows")).to_contain_text("mine")
            admin.execute(f"ALTER ROLE reader {change}")
            press(door, "Run")
            expect(door.get_by_role("alert")).to_contain_text(re.compile("session has ended.*no longer accepts"))
        finally:
            admin.execute(restore)
    is_same_role = change == "NOLOGIN"
    sign_in(door, "reader" if is_same_role else "outsider", cluster.password)
    expect(editor(door)).to_contain_text("mine" if is_same_role else "knn")


def test_a_role_with_one_connection_can_run_again_and_again(site, cluster):
    with Client(cluster.url()) as admin:
        admin.execute(f"CREATE ROLE limited LOGIN CONNECTION LIMIT 1 PASSWORD '{cluster.password}'")
    visitor = Visitor(site.console).signed_in(role="limited", password=cluster.password)
    assert all(visitor.ask("status")["stats"] for _ in range(4))


def test_a_query_by_keyboard_alone(page):
    expect(page.get_by_role("listitem").filter(has_text="title")).to_contain_text("films")
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.ariaLabel") == "SQL":
            break
    page.keyboard.press("Control+a")
    page.keyboard.type("SELECT cosine_sim")
    expect(page.get_by_role("option", name="cosine_similarity")).to_be_visible()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    page.keyboard.type("('dog', 'dog'), NULL")
    expect(page.locator(".tok-string").first).to_have_text("'dog'")
    page.keyboard.press("Control+Enter")
    expect(table(page, "Rows").get_by_role("cell")).to_have_text(["1", "NULL"])
    expect(page.get_by_role("status")).to_have_text(re.compile(r"1 row in [\d.]+ m?s"))
    page.keyboard.press("Tab")
    expect(page.get_by_text("Settings", exact=True)).to_be_focused()


def test_enter_breaks_the_line_whatever_is_offered(page):
    lines = ["SELECT m.title, t.word", "FROM movies m", ", knn(m.title, 1) t", "ORDER BY t.similarity", "LIMIT 2"]
    type_over(page, "\n".join(lines))
    expect(lines_of(page)).to_have_text(lines)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_contain_text("2 rows")


def test_tab_completes_names_with_their_quotes_and_the_columns_of_functions(owner, page):
    owner.execute('CREATE TABLE "Orders" ("Total" int, "order" int)')
    page.reload()
    expect(page.locator(".schema summary", has_text="Orders")).to_be_visible()
    for typed, completed in {
        "TABLE Orde\t": 'TABLE "Orders"',
        'TABLE "Orde\t': 'TABLE "Orders"',
        'SELECT "Tot\t, Tota\t': 'SELECT "Total", "Total"',
        'SELECT FROM "Orders" o WHERE o.ord\t': 'SELECT FROM "Orders" o WHERE o."order"',
        "FROM knn(lower('a'), 1) t WHERE t.wor\t": "FROM knn(lower('a'), 1) t WHERE t.word",
        "ORDER BY simil\t": "ORDER BY similarity",
    }.items():
        type_over(page, typed)
        expect(editor(page)).to_have_text(completed)


def test_a_double_click_or_a_held_key_writes_once(writing_page, owner):
    page, runs = writing_page, []
    page.on("request", lambda request: request.url.endswith("/run") and runs.append(request))
    editor(page).fill("INSERT INTO made VALUES (1)")
    double_click(page, page.get_by_role("button", name="Run"))
    expect(page.get_by_role("status")).to_contain_text("INSERT 0 1")
    editor(page).focus()
    for key in ("Control", "Enter", "Enter", "Enter"):
        page.keyboard.down(key)
        page.wait_for_timeout(PAUSE)
    expect(page.get_by_role("status")).to_contain_text("INSERT 0 1")
    assert (len(runs), owner.value("SELECT count(*) FROM made")) == (2, 2)


def test_statements_that_committed_are_reported_whatever_follows(writing_page, owner):
    page = writing_page
    messages = page.get_by_role("list", name="Messages").get_by_role("listitem")
    run(page, "INSERT INTO made VALUES (1), (2);\nBEGIN;\nDELETE FROM made;\nINSERT INTO nosuch VALUES (1)")
    expect(page.get_by_role("alert")).to_contain_text('"nosuch" does not exist')
    expect(messages).to_have_text(
        ["Line 1: INSERT 0 2, committed", "Line 2: BEGIN", "Line 3: DELETE 2", re.compile("it was rolled back")]
    )
    run(page, "DELETE FROM made WHERE n = 1; SELECT pg_sleep(100)")
    rig.wait_until(lambda: owner.value(SLEEPERS))
    press(page, "Cancel")
    expect(page.get_by_role("status")).to_have_text("Cancelled.")
    expect(messages).to_have_text(["Line 1: DELETE 1, committed"])
    run(page, "DELETE FROM made; SELECT pg_terminate_backend(pg_backend_pid())")
    expect(messages).to_have_text(["Line 1: DELETE 1, committed", re.compile("may or may not have been committed")])
    page.route("**/api/run", lambda route: route.fetch() and route.abort())
    run(page, "INSERT INTO made VALUES (3)")
    expect(page.get_by_role("alert")).to_contain_text("may or may not have been committed")
    assert owner.column("TABLE made") == [3]


def test_the_csv_keeps_values_as_they_are_and_says_where_it_stops(page):
    signed = "interval '-1 day', (-5)::money, '-1'::jsonb, date '-infinity', '-infinity'::float8"
    run(page, f"SELECT '' AS empty, NULL AS nothing, {signed}")
    expect(table(page, "Rows")).to_contain_text("nothing")
    assert saved_csv(page)[1].splitlines()[1] == '"",,-1 days,-$5.00,-1,-infinity,-Infinity'
    run(page, "SELECT generate_series(1, 1500)")
    expect(page.get_by_role("status")).to_contain_text("The first 1,000 of 1,500 rows")
    expect(page.get_by_role("button", name="Download the first 1,000 rows as CSV")).to_be_visible()
    assert saved_csv(page)[0] == "weproxy-first-1000-rows.csv"
    run(page, "SELECT repeat('x', 9000000)")
    expect(page.get_by_role("status")).to_contain_text("The first row is over 8 MB")


def test_the_plan_is_that_of_the_run(writing_page):
    page, result = writing_page, table(writing_page, "Result")
    run(page, "CREATE TEMP TABLE pets AS SELECT 'dog' AS name; SELECT word FROM pets, knn(name, 2)")
    expect(result).to_contain_text("Served by weproxy's mirror (exact search).")
    press(page, "Plan")
    expect(result.get_by_role("heading").first).to_contain_text("knn accelerated: exact search")
    expect(page.get_by_role("group", name="Postgres's plan")).to_contain_text("pets")
    for sql, said in {
        "CREATE TEMP VIEW near AS SELECT * FROM knn('dog', 2)": "ran no query",
        "SELECT * FROM knn('dog', 2); CREATE TABLE filled AS SELECT 1": "found no search",
        "SET weproxy.accelerate = off; SELECT * FROM knn('dog', 2)": "because weproxy.accelerate is off",
        "SELECT 1 INTO more_1": "found no search",
    }.items():
        run(page, sql)
        expect(result).to_contain_text(said)
        expect(page.get_by_role("alert")).to_have_count(0)


def test_choosing_an_example_clears_the_last_outcome_and_editing_it_clears_its_title(page):
    examples = page.get_by_label("Examples")
    run(page, "SELECT nothing")
    expect(page.get_by_role("alert")).to_be_visible()
    examples.select_option(label="Join two lists by meaning")
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(examples.locator(":checked")).to_have_text("Join two lists by meaning")
    press(page, "Run")
    expect(table(page, "Rows").locator("td:not(.number)")).to_have_text(
        ["chef", "restaurant", "doctor", "hospital", "teacher", "school"]
    )
    editor(page).press_sequentially(" -- mine")
    expect(examples.locator(":checked")).to_have_text("Examples…")


def test_the_box_that_filters_the_tables_stays_while_it_filters(writing_page, owner):
    page, tables = writing_page, writing_page.locator(".schema details")
    run(page, "CREATE TABLE more_1 (n int); CREATE TABLE more_2 (n int)")
    page.get_by_label("Find a table").press_sequentially("more_ ")
    expect(tables).to_have_count(2)
    run(page, "DROP TABLE more_1, more_2, made")
    expect(tables).to_have_count(0)
    page.get_by_label("Find a table").clear()
    expect(tables.filter(has_text="movies")).to_be_visible()


def test_settings_out_of_range_are_explained_and_the_analogy_method_renames_no_column(page):
    page.get_by_text("Settings", exact=True).click()
    for label, typed, said in (("Recall", "90", "For 90%, write 0.9."), ("Lists probed", "0", "a whole number from 1")):
        page.get_by_label(label).press_sequentially(typed)
        expect(page.get_by_role("alert")).to_contain_text(said)
        press(page, "Reset")
    page.get_by_label("Analogy method").select_option("3cosmul")
    run(page, "SELECT analogy FROM (SELECT analogy('man', 'king', 'woman')) answer")
    expect(table(page, "Rows")).to_have_text("analogyqueen")


def test_text_stays_text_in_the_page_and_in_the_csv(page):
    run(page, """SELECT *, -1 AS "=n", '=1+1' AS f, E'a,"b"\\né' AS t FROM "<b>odd</b>\"""")
    expect(table(page, "Rows").get_by_role("cell").first).to_have_text(MARKUP)
    lines = csv.reader(saved_csv(page)[1].splitlines(keepends=True))
    assert [*lines] == [["<i>name</i>", "'=n", "f", "t"], [MARKUP, "-1", "'=1+1", 'a,"b"\né']]
    run(page, f"SELECT $${MARKUP}$$::int")
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)


def test_an_error_is_marked_at_its_place_whatever_the_settings_add(page):
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Recall").fill("0.9")
    run(page, "SELECT '😀😀';\nSELECT * FROM knn('dog', 3) WHERE wrod = ''")
    expect(page.get_by_role("alert")).to_contain_text(re.compile('column "wrod" does not exist.*line 2', re.DOTALL))
    expect(page.locator(".cm-lintRange-error")).to_have_text("wrod")


def test_cancelling(page, site):
    run(page, "SELECT pg_sleep(60)")
    with Client(site.database) as watcher:
        rig.wait_until(lambda: watcher.value(SLEEPERS))
        press(page, "Cancel")
        expect(page.get_by_role("status")).to_have_text("Cancelled.")
        run(page, "SELECT pg_sleep(60)")
        rig.wait_until(lambda: watcher.value(SLEEPERS))
        page.reload()
        rig.wait_until(lambda: not watcher.value(SLEEPERS))


def test_writes_must_be_allowed(owner, page):
    run(page, "CREATE TABLE made (n int)")
    expect(page.get_by_role("alert")).to_contain_text("read-only transaction")
    page.get_by_label("Allow writes").check()
    press(page, "Run")
    expect(page.get_by_role("status")).to_contain_text("CREATE TABLE in")
    expect(page.locator(".schema summary", has_text="made")).to_be_visible()


def test_settings_show_as_sql_and_the_plan_shows_what_lost(page):
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Index").select_option("ivfadc")
    page.get_by_label("Lists probed").fill("7")
    run(page, "SELECT word FROM fruit, knn(name, 2) WHERE name = 'apple'")
    shown = page.get_by_role("group", name="The statement with these settings")
    expect(shown).to_contain_text("knn(name, 2, plan => 'ivfadc', probes => 7) WHERE")
    expect(table(page, "Result")).to_contain_text("Served by weproxy's ivfadc index.")
    press(page, "Plan")
    expect(table(page, "The plans for knn").get_by_role("row")).to_contain_text(["", "chosenivfadc, probes 7", "lost"])
    expect(page.get_by_role("group", name="The rewritten SQL")).to_contain_text(
        "probes => 7, contexts => ARRAY['fruit'])"
    )
    expect(page.get_by_role("group", name="Postgres's plan")).to_contain_text("Scan on")


def test_compare(page):
    visit(page, "Compare")
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Lists probed").fill("1")
    run(page, "SELECT name, word, similarity FROM fruit, knn(name, 10)")
    names = ["exact", "ivfadc", "ivfadc, verified", "recall 0.9", "recall 0.99"]
    expect(table(page, "Plans").locator(".plan")).to_have_text(names)
    exact, crude, *_, fine = (
        float(cell[:-1]) for cell in table(page, "Plans").locator("td:last-child").all_inner_texts()
    )
    assert crude < 95 < fine <= exact == 100
    expect(page.get_by_label("Time against precision").locator("circle")).to_have_count(len(names))
    page.get_by_text(re.compile("^ivfadc: its SQL, and the .* that it lost")).click()
    expect(page.get_by_role("group", name="The SQL of ivfadc", exact=True)).to_contain_text("probes => 1, verify => 0")
    expect(table(page, "Rows lost by ivfadc").locator("tbody tr")).to_have_count(20)
    assert_all_fits(page, 320)
    editor(page).press_sequentially("-- ")
    expect(page.get_by_text("changed since the result below")).to_be_visible()


def test_compare_gives_no_figure_that_means_nothing(page):
    visit(page, "Compare")
    precision = row(page, "Plans", "exact").first.get_by_role("cell").last
    for sql, said, figure in (
        ("SELECT * FROM knn('dog', 5) WHERE false", "returns no rows", "–"),
        ("SELECT count(*) FROM knn('dog', 5)", "returns an aggregate", "–"),
        ("SELECT 1 FROM knn('dog', 5)", "all rows look the same", "–"),
        ("SELECT word, now() FROM knn('dog', 5)", "so they are not compared: now.", "100%"),
    ):
        run(page, sql)
        expect(page.get_by_role("status")).to_contain_text(said)
        expect(precision).to_have_text(figure)
    run(page, "SELECT * FORM knn('dog', 5)")
    expect(page.get_by_role("alert")).to_contain_text('syntax error at or near "FORM"')
    expect(page.locator(".cm-lintRange-error")).to_have_text("FORM")


def test_explore(page):
    visit(page, "Explore")
    brands, fruit = (page.get_by_label(f"Words in the context {name}") for name in ("brands", "fruit"))
    expect(brands).to_contain_text("iphone")
    expect(fruit).to_contain_text("lemon")
    page.get_by_label("Word", exact=True).fill("river")
    page.keyboard.press("Enter")
    expect(fruit).to_contain_text(MARKUP)
    press(page, "Neighbours")
    best = page.get_by_role("list", name="Ranking in the context fruit").get_by_role("listitem").first
    expect(best).to_have_text(f"{MARKUP} 1.00")
    page.get_by_label("Word", exact=True).fill("")
    page.keyboard.type("apple \n")
    expect(fruit).to_contain_text("lemon")
    expect(brands).to_contain_text("iphone")
    page.get_by_label("Context").first.select_option("close")
    page.get_by_label("Word", exact=True).fill("amazon")
    page.keyboard.press("Enter")
    expect(page.locator("figure").first).to_contain_text("No answer")
    press(page, "Analogy")
    expect(fruit.locator("[font-weight='700']")).to_have_text(["man", "king", "woman", "queen"])
    page.get_by_label("This", exact=True).fill("qqqq")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").first).to_contain_text("“qqqq” has no vector")
    page.get_by_label("How well").select_option("movies.director")
    press(page, "Advise")
    expect(table(page, "Coverage")).to_contain_text("english")
    expect(page.get_by_role("group", name="The proposed rule")).to_contain_text('columns = ["movies.director"]')
    expect(table(page, "Advisor").get_by_role("heading").first).to_contain_text("movies.director: ")
    page.get_by_label("How well").select_option("fruit.name")
    expect(page.get_by_role("group", name="The proposed rule")).to_have_count(0)


def test_applying_the_advisors_rule_loses_no_alias_and_no_context(page, site, tmp_path):
    visit(page, "Explore")
    page.get_by_label("How well").select_option("movies.title")
    press(page, "Advise")
    rule = page.get_by_role("group", name="The proposed rule").locator("pre").inner_text()
    assert '"LOTR" = "Lord of the Rings"' in rule
    (tmp_path / "films.toml").write_text(rule)
    with connect(site.database) as connection:
        result = apply_rules(connection, read_rules(tmp_path), only_check=True)
    assert (result.applied, result.losses) == (["films"], [])
    assert "brands" in result.left_alone


def test_the_progress_of_a_mirror(site, browser, cluster, tmp_path):
    stalled = browsing.console(site.database, tmp_path, is_awaited=False, inject=[injections.never_finish_a_mirror])
    with stalled as running, opened(running.console, browser) as page:
        sign_in(page, "owner", cluster.password)
        visit(page, "Status")
        english = row(page, "Spaces", "english")
        expect(english).to_contain_text(re.compile(r"copied [1-8],\d+ of about 8,001 rows"))
        expect(english.get_by_role("progressbar")).to_have_attribute("max", "8001")


def test_without_word_vectors_every_example_works_and_a_stored_column_is_no_vector_column(wordless, cluster):
    visitor = Visitor(wordless.proxy.console).signed_in(role="owner", password=cluster.password)
    offered = {example["title"]: example["sql"] for example in visitor.ask("catalog")["examples"]}
    assert "Search movies.title for any text" in offered
    assert [title for title, sql in offered.items() if not visitor.ask("run", sql=sql)["rows"]] == []


def test_queries_with_a_model(wordless_page):
    page = wordless_page
    expect(page.get_by_role("listitem").filter(has_text="title").locator(".tag")).to_have_text(["films"])
    editor(page).fill("")
    page.keyboard.type("SELECT fuzzy")
    expect(page.get_by_role("option", name="fuzzy_join")).to_contain_text("[, one_to_one]")
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Recall").fill("0.9")
    run(page, "SELECT target FROM fuzzy_join('{Godfater}', (SELECT title FROM movies))")
    expect(table(page, "Rows").get_by_role("cell")).to_have_text(["The Godfather"])
    press(page, "Plan")
    expect(table(page, "Result")).to_contain_text("by spelling and meaning")


def test_comparing_with_a_model(wordless_page, wordless):
    page = wordless_page
    visit(page, "Compare")
    run(page, "SELECT title FROM movies ORDER BY cosine_similarity('Godfathers', title) DESC LIMIT 2")
    rows = table(page, "Plans").locator("tbody tr")
    expect(rows).to_have_text([re.compile("acceleration off.*100%"), re.compile(r"through weproxy.*exact.*100%")])
    with connect(wordless.database) as connection:
        indexes.build(connection, "films", "bits", {}, None, quietly)
    with wordless.client() as client:
        explain = "EXPLAIN SELECT knn('Godfathers', 5, context => 'films', plan => 'bits')"
        rig.wait_until(lambda: "chosen: bits" in str(client.rows(explain)))
    run(page, "SELECT word FROM knn('Godfathers', 5, context => 'films')")
    expect(rows.locator(".plan")).to_have_text(["exact", "bits", "bits, verified", "recall 0.9", "recall 0.99"])


def test_exploring_a_model(wordless_page):
    page = wordless_page
    visit(page, "Explore")
    expect(page.get_by_label("Context").first.get_by_role("option")).to_have_text(["films"])
    drawn, caption = page.get_by_label("Words in the context films").first, page.locator("figcaption").first
    expect(caption).to_contain_text("apple: by the model")
    page.get_by_label("Word", exact=True).fill(LONG_TITLE)
    page.keyboard.press("Enter")
    expect(caption).to_contain_text("aliens: stored")
    expect(drawn).to_contain_text(LONG_TITLE[:31] + "…")
    press(page, "Analogy")
    for label, title in {"This": "Jaws", "is to this": "Alien", "as this is to…": "The Godfather"}.items():
        page.get_by_label(label, exact=True).fill(title)
    page.keyboard.press("Enter")
    expect(drawn.locator("[font-weight='700']")).to_have_text(
        ["Jaws", "Alien", "The Godfather", "The Godfather Part II"]
    )


def test_advice_without_word_vectors(wordless_page):
    page = wordless_page
    visit(page, "Explore")
    page.get_by_label("How well").select_option("movies.title")
    press(page, "Advise")
    expect(page.get_by_role("group", name="The proposed rule")).to_contain_text(f'model = "{MODEL}"')


def test_status_follows_the_progress_of_embedding(wordless_page, wordless, monkeypatch):
    page, may_answer = wordless_page, Event()
    monkeypatch.setattr(wordless.endpoint, "refuses", lambda _: not may_answer.wait(60))
    films = row(page, "Embedded columns", "films")
    try:
        wordless.execute("INSERT INTO movies (title) VALUES ('Slow')")
        visit(page, "Status")
        expect(films.get_by_role("progressbar", name="Embedding")).to_have_attribute("max", "310")
        expect(films).to_contain_text("from 309 rows; 1 row pending")
        may_answer.set()
        expect(films).to_contain_text("from 310 rows; up to date")
    finally:
        may_answer.set()
        wordless.execute("DELETE FROM movies WHERE title = 'Slow'")
        wordless.await_stored("films")


def test_the_status_of_a_store(wordless_page, wordless, cluster):
    page = wordless_page
    visit(page, "Status")
    films = table(page, "Embedded columns").get_by_role("row", name="films")
    expect(films).to_contain_text(re.compile(f"movies.title{MODEL}309 values embedded from 309 rows; up to date"))
    expect(table(page, "Spaces")).to_have_text("SpacesNone.")
    outsider = Visitor(wordless.proxy.console).signed_in(role="outsider", password=cluster.password)
    assert [store["counts"] for store in outsider.ask("status")["stores"] if store["columns"]] == [None]
    assert "permission denied" in outsider.refusal("map", words=["Jaws"], context="films")
    wordless.endpoint.status = 401
    try:
        wordless.execute("INSERT INTO movies (title) VALUES ('Unread')")
        with wordless.direct() as direct:
            rig.wait_until(lambda: direct.value("SELECT fault FROM weproxy.stores WHERE context = 'films'"))
        press(page, "Refresh")
        expect(films.locator(".bad")).to_contain_text("1 row pending; waiting, because")
    finally:
        wordless.endpoint.status = None
        wordless.execute("DELETE FROM movies WHERE title = 'Unread'")


def test_a_role_without_rights(door, cluster):
    sign_in(door, "outsider", cluster.password)
    expect(door.get_by_text("outsider on")).to_be_visible()
    expect(door.get_by_text("This role can read none.")).to_be_visible()
    run(door, "TABLE movies")
    expect(door.get_by_role("alert")).to_contain_text("permission denied for table movies")
    visit(door, "Explore")
    expect(door.get_by_role("alert").first).to_contain_text("GRANT SELECT ON weproxy.space_english TO outsider")
    visit(door, "Status")
    expect(table(door, "Spaces").get_by_role("row", name="english")).to_contain_text("this role may not read it")
    statements = table(door, "Statements, the costliest first")
    expect(statements).to_be_visible()
    expect(statements.get_by_role("cell", name="owner", exact=True)).to_have_count(0)
    expect(table(door, "weproxy's indexes")).to_contain_text("None on the spaces that this role may read.")


@pytest.mark.parametrize("view", ["Query", "Compare", "Explore", "Status"])
def test_nothing_sticks_out_of_a_narrow_window(page, view):
    press(page, "Run")
    expect(table(page, "Rows")).to_be_visible()
    visit(page, view)
    expect(page.locator("main :is(.editor, svg, table):visible").first).to_be_visible()
    assert_all_fits(page, 320)


def test_other_sites_and_strangers_are_refused(site, visitor):
    assert visitor.post("catalog", {"Origin": "http://elsewhere.example"})[0] == 403
    assert visitor.post("catalog", {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"})[0] == 403
    assert visitor.post("catalog", {"Host": "localhost:1", "Origin": "http://localhost:1"})[0] == 200
    assert Visitor(site.console).post("run", sql="SELECT")[0] == 401
    visitor.ask("sign-out")
    assert visitor.post("catalog")[0] == 401


def test_the_console_needs_a_certificate_to_serve_other_machines(site):
    result = rig.weproxy("serve", "--database", site.database, "--listen", "127.0.0.1:0", "--console", "0.0.0.0:0")
    assert "needs a tls_certificate" in result.stderr


def test_a_rule_that_trusts_the_machine_admits_no_visitor(tmp_path):
    with rig.open_folder() as folder:
        (rules := folder / "rules").write_text("host all all 127.0.0.1/32 trust\n")
        with rig.postgres(hba_file=rules) as cluster, browsing.console(cluster.url(), tmp_path) as site:
            assert "no password" in Visitor(site.console).refusal("sign-in", role="postgres")


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM fruit",
        "COMMIT; DELETE FROM fruit",
        "SET TRANSACTION READ WRITE; DELETE FROM fruit",
        "DO $$ BEGIN COMMIT; DELETE FROM fruit; END $$",
        "SELECT set_config('transaction_read_only', 'off', true); DELETE FROM fruit",
        "RESET transaction_read_only; DELETE FROM fruit",
        "SET standard_conforming_strings = off; COPY (SELECT 'it\\'s') TO STDOUT",
        "COPY fruit FROM STDIN",
        "SELECT 'a\\'; COMMIT; DELETE FROM fruit; '",
    ],
)
def test_a_read_only_run_changes_nothing(visitor, sql):
    assert visitor.post("run", sql=sql)[1]["error"]
    assert visitor.ask("run", sql="SELECT count(*) FROM fruit")["rows"] == [["45"]]


def test_rows_are_capped_and_a_write_still_runs_to_its_end(owner, visitor):
    endless = visitor.ask("run", sql="SELECT generate_series(1, 1e12::bigint)")
    assert (len(endless["rows"]), endless["is_cut"], endless["error"]) == (1000, True, None)
    assert endless["was_stopped"]
    assert "ProjectSet" in endless["plan"]["postgres"]
    assert len(visitor.ask("run", sql="SELECT repeat('x', 3000000) FROM generate_series(1, 9)")["rows"]) == 2
    script = "CREATE TABLE filled (n int); INSERT INTO filled SELECT generate_series(1, 5000) RETURNING n"
    assert visitor.ask("run", sql=script, may_write=True)["is_cut"]
    assert "rolled back" in visitor.ask("run", sql="BEGIN; DELETE FROM filled", may_write=True)["notices"][0]
    assert visitor.ask("run", sql="SELECT count(*) FROM filled")["rows"] == [["5000"]]


def test_only_its_own_session_cancels_a_run(site, cluster, visitor):
    other = Visitor(site.console).signed_in(role="reader", password=cluster.password)
    with ThreadPoolExecutor() as pool, Client(site.database) as watcher:
        reply = pool.submit(visitor.ask, "run", sql="SELECT pg_sleep(1)", job="j")
        rig.wait_until(lambda: reply.done() or watcher.value(SLEEPERS))
        other.ask("cancel", job="j")
        assert reply.result()["error"] is None


def test_a_cancelled_script_goes_no_further(site, visitor):
    """Its first statement swallows the cancel request."""
    script = "DO $$ BEGIN PERFORM pg_sleep(30); EXCEPTION WHEN query_canceled THEN END $$; DELETE FROM fruit"
    with ThreadPoolExecutor() as pool, Client(site.database) as watcher:
        reply = pool.submit(visitor.post, "run", sql=script, may_write=True, job="j")
        rig.wait_until(lambda: watcher.value(SLEEPERS))
        visitor.ask("cancel", job="j")
        assert reply.result()[1]["error"]["sqlstate"] == "57014"
        assert [done["status"] for done in reply.result()[1]["earlier"]] == ["DO"]
        assert watcher.value("SELECT count(*) FROM fruit") == 45


def test_a_run_leaves_no_lock_and_no_prepared_statement(visitor):
    script = "PREPARE q AS SELECT pg_advisory_lock(1); EXECUTE q"
    assert [visitor.ask("run", sql=script)["error"] for _ in range(2)] == [None, None]
    locks = (
        "SELECT FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND pid = pg_backend_pid()"
    )
    assert visitor.ask("run", sql=locks)["rows"] == []


def test_comparing_a_pgvector_search(visitor):
    (example,) = (found for found in visitor.ask("catalog")["examples"] if found["title"].endswith("rows of items"))
    trials = visitor.ask("compare", sql=example["sql"])["trials"]
    assert [(trial["name"], trial["kind"], trial["precision"]) for trial in trials] == [
        ("Postgres alone", "Postgres", 1),
        ("through weproxy", "exact", 1),
    ]
    assert "no search" in visitor.refusal("compare", sql="SELECT 1")
