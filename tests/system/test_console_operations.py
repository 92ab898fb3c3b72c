"""The console as an operator has it: over HTTPS, before two workers and a pgvector application. And its sessions."""

import asyncio
import re
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import trustme
from playwright.sync_api import expect
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support import browsing, injections, rig
from tests.support.browsing import Visitor, assert_all_fits, editor, opened, press, row, run, sign_in, table, visit
from tests.support.helpers import Client
from tests.support.items import attach, create_items, find_pgvector, statistics
from weproxy.console import sessions
from weproxy.console.server import Console
from weproxy.context.applying import apply_rules
from weproxy.context.rules import read_rules
from weproxy.index.building import quietly
from weproxy.postgres.upstream import connect
from weproxy.schema import indexes
from weproxy.settings import Settings

pytestmark = pytest.mark.newest_postgres_only

STATEMENTS = "Statements, the costliest first"
# One row in ten passes the filter, and an HNSW index looks at only 40.
SEARCH = (
    "SELECT id FROM {} WHERE category + 0 = 3"
    " ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = 900) LIMIT 10"
)
TABLES = """
    CREATE TABLE loose AS TABLE items;
    ALTER TABLE loose ADD PRIMARY KEY (id);
    CREATE TABLE keyless AS TABLE items LIMIT 10;
    CREATE INDEX items_hnsw ON items USING hnsw (embedding vector_cosine_ops) WITH (m = 4, ef_construction = 8);
    CREATE INDEX loose_lists ON loose USING ivfflat (embedding vector_cosine_ops) WITH (lists = 100);
    ANALYZE
"""


@pytest.fixture(scope="module")
def shop(new_database, load_small, real_vectors, cluster, tmp_path_factory):
    """The proxy has its own login in its environment too, which no visitor may get."""
    folder, authority = tmp_path_factory.mktemp("shop"), trustme.CA()
    load_small(url := find_pgvector(new_database()))
    create_items(url, *(some[:2000] for some in real_vectors))
    with connect(url) as connection:
        connection.execute(TABLES)
        connection.execute(f"ALTER DATABASE {connection.info.dbname} SET enable_sort = off")  # so small a table's index
    attach(url)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "tls.pem")
    (passwords := folder / "passwords").write_text(f"*:*:*:*:{cluster.password}\n")
    passwords.chmod(0o600)
    holding = partial(injections.hold_the_encoding_of_bits, hold := folder / "hold")
    settings = {"console": "0.0.0.0:0", "tls_certificate": pem, "workers": 2, "always_accelerate": True}
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in {"PGUSER": "owner", "PGPASSWORD": cluster.password, "PGPASSFILE": passwords}.items():
                patch.setenv(name, str(value))
            running = stack.enter_context(browsing.console(url, folder / "cache", inject=[holding], **settings))
        running.hold, running.tls = hold, ssl.create_default_context()
        authority.configure_trust(running.tls)
        yield running


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as running:
        yield running


@pytest.fixture
def page(shop, browser, cluster):
    with opened(shop.console, browser) as page:
        sign_in(page, "owner", cluster.password)
        expect(editor(page)).to_contain_text("knn")
        yield page


@pytest.fixture
def owner(shop):
    with Client(shop.database) as client:
        yield client


@pytest.fixture
def own_console(shop):
    """One in this process, so that a test can get links from it and set its clock."""

    async def serve():
        async with console.serving([listener]):
            await asyncio.to_thread(is_done.wait)

    settings = Settings(console="127.0.0.1:0")
    console = Console(lambda: settings, ("127.0.0.1", shop.port), conninfo_to_dict(shop.database)["dbname"])
    is_done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        serving = pool.submit(asyncio.run, serve())
        try:
            rig.wait_until(lambda: console.url or serving.done())
            yield console
        finally:
            is_done.set()
        serving.result()


def token_of(page):
    return page.evaluate("JSON.parse(localStorage.session).token")


def test_signing_in_over_https_gives_nothing_of_the_proxys_own_login(shop, page, cluster):
    assert page.url.startswith("https://")
    expect(page.get_by_role("banner")).to_contain_text("owner on")
    visitor = Visitor(shop.console, shop.tls)
    assert visitor.refusal("sign-in", role="owner") == "This role needs a password."
    assert visitor.refusal("sign-in") == "Give a role."
    visitor.signed_in(role="reader", password=cluster.password)
    assert visitor.ask("run", sql="SELECT current_user")["rows"] == [["reader"]]


def test_a_link_signs_in_every_open_tab_and_ends_the_session_that_it_replaces(own_console, browser, cluster):
    with opened(own_console.url, browser) as first:
        sign_in(first, "reader", cluster.password)
        expect(first.get_by_role("banner")).to_contain_text("reader on")
        (replaced := Visitor(own_console.url)).token = token_of(first)
        first.context.new_page().goto(link := own_console.link_for("owner", cluster.password))
        expect(first.get_by_role("banner")).to_contain_text("owner on")
        run(first, "SELECT current_user")
        expect(table(first, "Rows").get_by_role("cell")).to_have_text("owner")
        assert replaced.post("catalog")[0] == 401
        first.goto(link)
        expect(first.get_by_role("alert")).to_contain_text("This link has been used.")
        first.goto(own_console.link_for("outsider", cluster.password))
        expect(first.get_by_role("banner")).to_contain_text("outsider on")


def test_a_session_ends_after_12_hours_without_a_request(own_console, browser, cluster, monkeypatch):
    hours, started = 0, time.time()
    monkeypatch.setattr(sessions, "time", SimpleNamespace(time=lambda: started + 3600 * hours))
    with opened(own_console.url, browser) as page:
        sign_in(page, "owner", cluster.password)
        expect(editor(page)).to_contain_text("knn")
        for hours in (11.9, 23.8):
            run(page, f"SELECT {hours}")
            expect(table(page, "Rows").get_by_role("cell")).to_have_text(str(hours))
        hours = 35.9
        press(page, "Run")
        expect(page.get_by_role("alert")).to_have_text("Your session has ended. Sign in again.")
        sign_in(page, "owner", cluster.password)
        expect(editor(page)).to_have_text("SELECT 23.8")


def test_an_unused_session_is_forgotten_without_any_request(shop, cluster, monkeypatch):
    async def outlive():
        database = conninfo_to_dict(shop.database)["dbname"]
        kept = sessions.ConsoleSessions()
        token = await kept.start(
            sessions.Credentials("127.0.0.1", shop.port, database, "owner", cluster.password, True)
        )
        connection = await (session := kept.find(token)).run("job", lambda connection: connection)
        session.used_at -= 12 * 3600 + 1
        expiring = asyncio.create_task(kept.expire())
        await asyncio.to_thread(rig.wait_until, lambda: connection.closed)
        session.used_at = time.time()
        assert kept.find(token) is None
        expiring.cancel()

    monkeypatch.setattr(sessions, "_SWEEP_SECONDS", 0.01)
    with ThreadPoolExecutor() as pool:  # the browser's driver has this thread's event loop
        pool.submit(asyncio.run, outlive()).result()


def test_a_result_says_whose_index_served_it(page):
    for name, server in {
        "items": "weproxy's mirror (exact search)",
        "loose": "Postgres's own IVFFlat index loose_lists",
        "keyless": "Postgres, without a vector index",
    }.items():
        run(page, SEARCH.format(name))
        expect(table(page, "Result")).to_contain_text(f"Served by {server}.")
    run(page, "SELECT 'no <=> search'")
    expect(table(page, "Rows")).to_contain_text("no <=> search")
    expect(table(page, "Result")).not_to_contain_text("Served by")


def test_compare_shows_the_rows_that_postgress_own_index_loses_and_counts_no_call(page, shop, owner):
    before, lossy = statistics(shop.url)["statements"], owner.column(SEARCH.format("items"))
    owner.execute("SET enable_indexscan = off")
    lost = [str(key) for key in owner.column(SEARCH.format("items")) if key not in lossy]
    visit(page, "Compare")
    run(page, SEARCH.format("items"))
    expect(row(page, "Plans", "Postgres alone")).to_contain_text(
        re.compile(f"Postgres's own HNSW index items_hnsw.*×{100 - 10 * len(lost)}%")
    )
    expect(row(page, "Plans", "through weproxy")).to_contain_text(re.compile(r"weproxy's mirror.*\d×100%"))
    page.get_by_text(f"the {len(lost)} of 10 rows that it lost").click()
    expect(table(page, "Rows lost by Postgres alone").get_by_role("cell")).to_have_text(lost)
    assert statistics(shop.url)["statements"] == before


def test_compare_credits_no_speed_to_a_search_that_was_not_accelerated(page):
    visit(page, "Compare")
    for sql, reason in {
        SEARCH.format("loose"): "its distance is not on an attached column",
        SEARCH.format("items").replace("= 3", "< 2 + random() / 2"): "",
    }.items():
        run(page, sql)
        expect(page.get_by_role("group", name="The SQL of Postgres alone", include_hidden=True)).to_contain_text(sql)
        cells = row(page, "Plans", "through weproxy").get_by_role("cell")
        expect(cells.first).to_contain_text(f"not accelerated, because {reason}")
        expect(cells.nth(2)).to_have_text("–")


def test_an_index_that_is_still_loading_is_said_to_be_and_status_follows_it(page, shop):
    shop.hold.touch()
    try:
        with connect(shop.database) as connection:
            indexes.build(connection, "small", "bits", {}, None, quietly)
        with Client(shop.url) as client:
            rig.wait_until(lambda: len(client.rows("SHOW weproxy.mirror_indexes")) == 2)
        visit(page, "Compare")
        run(page, "SELECT word FROM knn('dog', 5)")
        expect(table(page, "Comparison")).to_contain_text("Not run: bits: the proxy is encoding it")
        visit(page, "Status")
        state = row(page, "weproxy's indexes", "bits").get_by_role("cell").last
        expect(state).to_have_text("not ready: the proxy is encoding it")
    finally:
        shop.hold.unlink()
    expect(state).to_have_text("ready")


def test_status_adds_up_all_workers_and_gives_every_reason(page, shop):
    for setting in ("off", "on", "on", "on"):  # the workers take connections in turn
        with Client(shop.url) as client:
            client.execute(f"SET weproxy.accelerate = {setting}")
            client.execute("SELECT word AS mixed FROM knn('dog', 1)")
            client.error("SELECT word::int AS failing FROM knn('dog', 1)")
            client.execute("SELECT id AS embedding FROM loose ORDER BY loose.embedding <=> embed('dog') LIMIT 1")
    visit(page, "Status")
    expect(page.get_by_text("on 2 workers")).to_be_visible()
    expect(row(page, "Spaces", "small")).to_contain_text("4,000 vectors, current as of")
    expect(row(page, STATEMENTS, "mixed").locator(".number")).to_contain_text(["4", "75%", "0"])
    expect(row(page, STATEMENTS, "mixed")).to_contain_text("Earlier: knn: not accelerated, because weproxy.accelerate")
    expect(row(page, STATEMENTS, "failing").locator(".number")).to_contain_text(["4", re.compile("^0%"), "4"])
    expect(row(page, STATEMENTS, "embed(?)")).to_contain_text("none of its tables has an attached column")
    assert_all_fits(page, 320)


def test_status_lists_the_columns_that_its_role_could_attach(page, shop, cluster):
    visit(page, "Status")
    columns = table(page, "Columns that could be attached").locator("tbody tr")
    expect(columns).to_have_text(
        [
            re.compile("public.keyless.embedding10It cannot be attached: it has no key"),
            re.compile("2,000weproxy attach public.loose.embedding.*the index loose_lists", re.DOTALL),
        ]
    )
    seen = Visitor(shop.console, shop.tls).signed_in(role="outsider", password=cluster.password).ask("status")
    assert [part for part, rows in seen.items() if rows] == ["spaces", "stats"]
    assert {space["rows"] for space in seen["spaces"]} == {None}


def test_status_offers_no_column_that_attach_would_refuse(page, owner):
    owner.execute("CREATE TABLE too_wide (id int PRIMARY KEY, embedding vector(5000))")
    try:
        visit(page, "Status")
        expect(row(page, "Columns that could be attached", "too_wide")).to_contain_text(
            "embedding0It cannot be attached: it has 5,000 dimensions"
        )
    finally:
        owner.execute("DROP TABLE too_wide")


def test_status_tells_a_role_which_right_it_lacks_to_attach(shop, cluster):
    with Client(make_conninfo(shop.database, user="postgres")) as admin:
        admin.execute("CREATE TABLE theirs (id int PRIMARY KEY, v vector(3)); ALTER TABLE theirs OWNER TO outsider")
        try:
            seen = Visitor(shop.console, shop.tls).signed_in(role="outsider", password=cluster.password).ask("status")
        finally:
            admin.execute("DROP TABLE theirs")
    ((column, obstacle),) = [(one["column"], one["obstacle"]) for one in seen["attachable"]]
    assert column == "public.theirs.v"
    assert obstacle.endswith("owner must run: GRANT EXECUTE ON FUNCTION weproxy.register TO outsider")


def test_status_outlasts_a_lock_and_a_failed_refresh_and_shows_its_age(page, owner):
    page.clock.install()
    with owner.connection.transaction():
        owner.execute("LOCK TABLE items")
        visit(page, "Status")
        spaces = page.get_by_role("region", name="Spaces").first
        expect(spaces).to_contain_text(f"items is locked by process {owner.connection.info.backend_pid}")
        expect(row(page, "Spaces", "items")).to_contain_text("2,000 vectors")
    page.route("**/api/status", lambda route: route.abort(), times=1)
    press(page, "Refresh")
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    page.clock.fast_forward("05:00")
    expect(row(page, "Spaces", "small")).to_contain_text("as of 5 min ago")
    press(page, "Refresh")
    expect(spaces).not_to_contain_text("locked")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_status_tells_a_superuser_that_an_attached_table_was_dropped(shop, browser, cluster, owner, tmp_path):
    """Its context keeps the proxy from forgetting it."""
    owner.execute("CREATE TABLE gone (id int PRIMARY KEY, embedding vector(3))")
    attach(shop.database, "gone.embedding")
    (tmp_path / "gone.toml").write_text('[context.gone]\ncolumns = ["gone.embedding"]\nrecall = 0.9\n')
    with connect(shop.database) as connection:
        apply_rules(connection, read_rules(tmp_path))
    owner.execute("DROP TABLE gone")
    with opened(shop.console, browser) as page:
        sign_in(page, "postgres", cluster.password)
        visit(page, "Status")
        expect(row(page, "Spaces", "gone")).to_contain_text("its table was dropped")


def test_status_before_the_first_attach_and_in_shadow_mode(new_database, real_vectors, browser, cluster, tmp_path):
    create_items(url := find_pgvector(new_database()), *(some[:500] for some in real_vectors))
    shadowing = browsing.console(url, tmp_path, shadow=1.0, always_accelerate=True)
    with shadowing as site, Client(site.url) as client, opened(site.console, browser) as page:
        sign_in(page, "owner", cluster.password)
        visit(page, "Status")
        expect(table(page, "Columns that could be attached")).to_contain_text("weproxy attach public.items.embedding")
        attach(url)
        search = "SELECT id FROM items ORDER BY embedding <=> (SELECT embedding FROM items WHERE id = 9) LIMIT 7"
        rig.wait_until(lambda: client.rows(search) and client.rows("SHOW weproxy.shadow"))
        press(page, "Refresh")
        expect(table(page, "Shadow mode").locator("td.number")).to_have_text(["1", re.compile("×"), "7", "0", "0"])
