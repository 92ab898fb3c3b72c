"""The console in a real browser, and its requests without one."""

import csv
import re
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme
from playwright.sync_api import expect, sync_playwright

from tests.support import browsing, rig
from tests.support.browsing import Visitor
from tests.support.endpoint import Endpoint
from tests.support.helpers import Client
from tests.support.items import attach, create_items, find_pgvector
from tests.support.programs import require
from tests.support.stores import MODEL, Site, model_settings
from weproxy.context import adaptations
from weproxy.demo import samples
from weproxy.index.building import quietly
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes

pytestmark = pytest.mark.newest_postgres_only

MARKUP = """<img/src="x"/onerror="document.title='ran'">"""  # without spaces, so that it can be a word
LONG_TITLE = "Alien" + " and more aliens" * 9
SLEEPERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep' AND datname = current_database()"

expect.set_options(timeout=20_000)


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
    require(chromium := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as running:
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
        settings = {"models": model_settings(endpoint), "always_accelerate": True}
        with browsing.console(site.database, tmp_path_factory.mktemp("cache"), **settings) as site.proxy:
            site.await_stored("films")
            yield site


@pytest.fixture
def door(site, browser):
    with opened(site, browser) as page:
        yield page


@pytest.fixture
def wordless_page(wordless, browser, cluster):
    with opened(wordless.proxy, browser) as page:
        sign_in(page, "owner", cluster.password)
        expect(page.get_by_role("textbox", name="SQL")).to_contain_text("Inception")
        yield page


@contextmanager
def opened(site, browser):
    """No test may cause a script error, or a request to another host, or get its markup run."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(site.console) or faults.append(request.url))
        page.goto(site.console)
        yield page
        assert (faults, page.title(), page.locator("img[src=x], b, main i:not(.null)").count()) == ([], "weproxy", 0)


@pytest.fixture
def page(door, cluster):
    sign_in(door, "owner", cluster.password)
    expect(door.get_by_role("textbox", name="SQL")).to_contain_text("knn")
    return door


@pytest.fixture
def visitor(site, cluster):
    return Visitor(site.console).signed_in(role="owner", password=cluster.password)


@pytest.fixture
def dropping_tables(site):
    """With more tables, the page would list them folded."""
    yield
    with Client(site.database) as owner:
        owner.execute("DROP TABLE IF EXISTS made, filled")


def sign_in(page, role, password):
    page.get_by_label("Role").fill(role)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")


def run(page, sql):
    page.get_by_role("textbox", name="SQL").fill(sql)
    page.keyboard.press("Control+Enter")


def table(page, name):
    return page.get_by_role("region", name=name, exact=True).last


def test_a_wrong_password_and_signing_out(door, cluster):
    sign_in(door, "owner", "wrong")
    expect(door.get_by_role("alert")).to_have_text('password authentication failed for user "owner"')
    sign_in(door, "owner", cluster.password)
    door.get_by_role("button", name="Sign out").click()
    expect(door.get_by_label("Password")).to_be_visible()


def test_a_query_by_keyboard_alone(page):
    expect(page.get_by_role("listitem").filter(has_text="title")).to_contain_text("films")
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.ariaLabel") == "SQL":
            break
    page.keyboard.press("Control+a")
    page.keyboard.type("SELECT cosine_sim")
    expect(page.get_by_role("option", name="cosine_similarity")).to_be_visible()
    page.wait_for_timeout(200)  # the editor ignores a key that comes with the list
    page.keyboard.press("Enter")
    page.keyboard.type("('dog', 'dog'), NULL")
    expect(page.locator(".tok-string").first).to_have_text("'dog'")
    page.keyboard.press("Control+Enter")
    expect(table(page, "Rows").get_by_role("cell")).to_have_text(["1", "NULL"])
    expect(page.get_by_role("status")).to_have_text(re.compile(r"1 row in [\d.]+ m?s"))
    page.keyboard.press("Tab")
    expect(page.get_by_text("Settings", exact=True)).to_be_focused()


def test_text_stays_text_in_the_page_and_in_the_csv(page):
    run(page, """SELECT *, -1 AS "=n", '=1+1' AS f, E'a,"b"\\né' AS t FROM "<b>odd</b>\"""")
    expect(table(page, "Rows").get_by_role("cell").first).to_have_text(MARKUP)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        assert [*csv.reader(file)] == [["<i>name</i>", "'=n", "f", "t"], [MARKUP, "-1", "'=1+1", 'a,"b"\né']]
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
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_role("status")).to_have_text("Cancelled.")
        run(page, "SELECT pg_sleep(60)")
        rig.wait_until(lambda: watcher.value(SLEEPERS))
        page.reload()
        rig.wait_until(lambda: not watcher.value(SLEEPERS))


def test_writes_must_be_allowed(dropping_tables, page):
    run(page, "CREATE TABLE made (n int)")
    expect(page.get_by_role("alert")).to_contain_text("read-only transaction")
    page.get_by_label("Allow writes").check()
    page.get_by_role("button", name="Run").click()
    expect(page.get_by_role("status")).to_contain_text("CREATE TABLE in")
    expect(page.locator(".schema summary", has_text="made")).to_be_visible()


def test_settings_show_as_sql_and_the_plan_shows_what_lost(page):
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Index").select_option("ivfadc")
    page.get_by_label("Lists probed").fill("7")
    run(page, "SELECT word FROM fruit, knn(name, 2) WHERE name = 'apple'")
    shown = page.get_by_role("group", name="The statement with these settings")
    expect(shown).to_contain_text("knn(name, 2, plan => 'ivfadc', probes => 7) WHERE")
    page.get_by_role("button", name="Plan").click()
    expect(table(page, "The plans for knn").get_by_role("row")).to_contain_text(["", "chosenivfadc, probes 7", "lost"])
    expect(page.get_by_role("group", name="Bound SQL")).to_contain_text("probes => 7, contexts => ARRAY['fruit'])")
    expect(page.get_by_role("group", name="Postgres's plan")).to_contain_text("Scan on")


def test_compare(page):
    page.get_by_role("link", name="Compare").click()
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


def test_explore(page):
    page.get_by_role("link", name="Explore").click()
    brands, fruit = (page.get_by_label(f"Words in the context {name}") for name in ("brands", "fruit"))
    expect(brands).to_contain_text("iphone")
    expect(fruit).to_contain_text("lemon")
    page.get_by_label("Word", exact=True).fill("river")
    page.keyboard.press("Enter")
    expect(fruit).to_contain_text(MARKUP)
    page.get_by_role("button", name="Analogy").click()
    expect(fruit.locator("[font-weight='700']")).to_have_text(["man", "king", "woman", "queen"])
    page.get_by_label("This", exact=True).fill("qqqq")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert").first).to_contain_text("“qqqq” has no vector")
    page.get_by_label("How well").select_option("movies.director")
    page.get_by_role("button", name="Advise").click()
    expect(table(page, "Coverage")).to_contain_text("english")
    expect(page.get_by_role("group", name="The proposed rule")).to_contain_text('columns = ["movies.director"]')


def test_status(page, site):
    with Client(site.url) as client:
        client.execute("SELECT * FROM knn('dog' || left('', random()::int), 1) AS volatile")
    page.get_by_role("link", name="Status").click()
    expect(table(page, "Spaces").get_by_role("row", name="english")).to_contain_text(
        re.compile("8,001300.*current as of")
    )
    expect(table(page, "Indexes")).to_contain_text("ivfadc")
    statement = table(page, "Statements, the costliest first").get_by_role("row", name="volatile")
    expect(statement).to_contain_text("not accelerated, because")


def test_without_word_vectors_every_example_works_and_a_stored_column_is_no_vector_column(wordless, cluster):
    visitor = Visitor(wordless.proxy.console).signed_in(role="owner", password=cluster.password)
    offered = {example["title"]: example["sql"] for example in visitor.ask("catalog")["examples"]}
    assert "Search movies.title for any text" in offered
    assert [title for title, sql in offered.items() if not visitor.ask("run", sql=sql)["rows"]] == []


def test_queries_with_a_model(wordless_page):
    page = wordless_page
    expect(page.get_by_role("listitem").filter(has_text="title").locator(".tag")).to_have_text(["films"])
    page.get_by_role("textbox", name="SQL").fill("")
    page.keyboard.type("SELECT fuzzy")
    expect(page.get_by_role("option", name="fuzzy_join")).to_contain_text("[, one_to_one]")
    page.get_by_text("Settings", exact=True).click()
    page.get_by_label("Recall").fill("0.9")
    run(page, "SELECT target FROM fuzzy_join('{Godfater}', (SELECT title FROM movies))")
    expect(table(page, "Rows").get_by_role("cell")).to_have_text(["The Godfather"])
    page.get_by_role("button", name="Plan").click()
    expect(table(page, "Result")).to_contain_text("by spelling and meaning")


def test_comparing_with_a_model(wordless_page, wordless):
    page = wordless_page
    page.get_by_role("link", name="Compare").click()
    run(page, "SELECT title FROM movies ORDER BY cosine_similarity('Godfathers', title) DESC LIMIT 2")
    rows = table(page, "Plans").locator("tbody tr")
    expect(rows).to_have_text([re.compile("Postgres alone.*100%"), re.compile(r"through weproxy\s*exact\d.*100%")])
    with connect(wordless.database) as connection:
        indexes.build(connection, "films", "bits", {}, None, quietly)
    with wordless.client() as client:
        explain = "EXPLAIN SELECT knn('Godfathers', 5, context => 'films', plan => 'bits')"
        rig.wait_until(lambda: "chosen: bits" in str(client.rows(explain)))
    run(page, "SELECT word FROM knn('Godfathers', 5, context => 'films')")
    expect(rows.locator(".plan")).to_have_text(["exact", "bits", "bits, verified", "recall 0.9", "recall 0.99"])


def test_exploring_a_model(wordless_page):
    page = wordless_page
    page.get_by_role("link", name="Explore").click()
    expect(page.get_by_label("Context").first.get_by_role("option")).to_have_text(["films"])
    drawn, caption = page.get_by_label("Words in the context films").first, page.locator("figcaption").first
    expect(caption).to_contain_text("apple: by the model")
    page.get_by_label("Word", exact=True).fill(LONG_TITLE)
    page.keyboard.press("Enter")
    expect(caption).to_contain_text("aliens: stored")
    expect(drawn).to_contain_text(LONG_TITLE[:31] + "…")
    page.get_by_role("button", name="Analogy").click()
    for label, title in {"This": "Jaws", "is to this": "Alien", "as this is to…": "The Godfather"}.items():
        page.get_by_label(label, exact=True).fill(title)
    page.keyboard.press("Enter")
    expect(drawn.locator("[font-weight='700']")).to_have_text(
        ["Jaws", "Alien", "The Godfather", "The Godfather Part II"]
    )


def test_advice_without_word_vectors(wordless_page):
    page = wordless_page
    page.get_by_role("link", name="Explore").click()
    page.get_by_label("How well").select_option("movies.title")
    page.get_by_role("button", name="Advise").click()
    expect(page.get_by_role("group", name="The proposed rule")).to_contain_text(f'model = "{MODEL}"')


def test_the_status_of_a_store(wordless_page, wordless, cluster):
    page = wordless_page
    page.get_by_role("link", name="Status").click()
    films = table(page, "Stored values").get_by_role("row", name="films")
    expect(films).to_contain_text(re.compile(f"movies.title{MODEL}309 values of 309 rows; up to date"))
    expect(table(page, "Spaces")).to_have_text("SpacesNone.")
    outsider = Visitor(wordless.proxy.console).signed_in(role="outsider", password=cluster.password)
    assert [store["counts"] for store in outsider.ask("status")["stores"] if store["columns"]] == [None]
    assert "permission denied" in outsider.refusal("map", words=["Jaws"], context="films")
    wordless.endpoint.status = 401
    try:
        wordless.execute("INSERT INTO movies (title) VALUES ('Unread')")
        with wordless.direct() as direct:
            rig.wait_until(lambda: direct.value("SELECT fault FROM weproxy.stores WHERE context = 'films'"))
        page.get_by_role("button", name="Refresh").click()
        expect(films.locator(".bad")).to_contain_text("1 row to do; waiting, as")
    finally:
        wordless.endpoint.status = None
        wordless.execute("DELETE FROM movies WHERE title = 'Unread'")


def test_a_role_without_rights(door, cluster):
    sign_in(door, "outsider", cluster.password)
    expect(door.get_by_text("outsider on")).to_be_visible()
    expect(door.get_by_text("This role can read none.")).to_be_visible()
    run(door, "TABLE movies")
    expect(door.get_by_role("alert")).to_contain_text("permission denied for table movies")
    door.get_by_role("link", name="Explore").click()
    expect(door.get_by_role("alert").first).to_contain_text("GRANT SELECT ON weproxy.space_english TO outsider")
    door.get_by_role("link", name="Status").click()
    expect(table(door, "Spaces").get_by_role("row", name="english")).to_contain_text("this role may not read it")
    statements = table(door, "Statements, the costliest first")
    expect(statements).to_be_visible()
    expect(statements.get_by_role("cell", name="owner", exact=True)).to_have_count(0)


@pytest.mark.parametrize("view", ["Query", "Compare", "Explore", "Status"])
def test_nothing_sticks_out_of_a_narrow_window(page, view):
    page.set_viewport_size({"width": 375, "height": 700})
    page.get_by_role("button", name="Run").click()
    expect(table(page, "Rows")).to_be_visible()
    page.get_by_role("link", name=view).click()
    expect(page.locator("main :is(.editor, svg, table):visible").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_other_sites_and_strangers_are_refused(site, visitor):
    assert visitor.post("catalog", {"Origin": "http://elsewhere.example"})[0] == 403
    assert visitor.post("catalog", {"Host": "elsewhere.example", "Origin": "http://elsewhere.example"})[0] == 403
    assert visitor.post("catalog", {"Host": "localhost:1", "Origin": "http://localhost:1"})[0] == 200
    assert Visitor(site.console).post("run", sql="SELECT")[0] == 401
    visitor.ask("sign-out")
    assert visitor.post("catalog")[0] == 401


def test_a_visitor_gets_nothing_of_the_proxys_own_login(site, cluster, tmp_path, monkeypatch):
    (passwords := tmp_path / "passwords").write_text(f"*:*:*:*:{cluster.password}\n")
    passwords.chmod(0o600)
    for name, value in {"PGUSER": "owner", "PGPASSWORD": cluster.password, "PGPASSFILE": passwords}.items():
        monkeypatch.setenv(name, str(value))
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate := tmp_path / "tls.pem")
    authority.configure_trust(tls := ssl.create_default_context())
    with browsing.console(site.database, tmp_path, console="0.0.0.0:0", tls_certificate=certificate) as exposed:
        visitor = Visitor(exposed.console, tls)
        assert "no password supplied" in visitor.refusal("sign-in", role="owner")
        assert visitor.refusal("sign-in") == "Give a role."
        assert visitor.signed_in(role="reader", password=cluster.password).ask("catalog")["role"] == "reader"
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


def test_rows_are_capped_and_a_write_still_runs_to_its_end(dropping_tables, visitor):
    endless = visitor.ask("run", sql="SELECT generate_series(1, 1e12::bigint)")
    assert (len(endless["rows"]), endless["is_cut"], endless["error"]) == (1000, True, None)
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
