"""A proxy with its console, a browser that uses it as a person does, and a client of its requests."""

import json
import shutil
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support import rig
from tests.support.programs import require

PAUSE = 160  # ms between two gestures, in which a quick request ends and the editor's list of offers opens

expect.set_options(timeout=20_000)


@contextmanager
def console(database, cache, *options, **settings):
    with rig.proxy(database, cache, *options, **{"console": "127.0.0.1:0"} | settings) as running:
        (served,) = rig.wait_until(lambda: running.events("serving the console"))
        running.console = served["url"]
        yield running
        running.assert_no_traceback()


@contextmanager
def chromium():
    require(program := shutil.which("chromium"), "Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program) as browser:
        yield browser


@contextmanager
def opened(url, browser):
    """No test may cause a script error, or a request to another host, or get its markup run."""
    with browser.new_context(ignore_https_errors=True) as context:
        faults = []
        context.on("weberror", lambda error: faults.append(error.error))
        context.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        (page := context.new_page()).goto(url)
        yield page
        assert (faults, page.title(), page.locator("img[src=x], b, main i:not(.null)").count()) == ([], "weproxy", 0)


def sign_in(page, role, password):
    page.get_by_label("Role").fill(role)
    page.get_by_label("Password").fill(password)
    page.keyboard.press("Enter")


def editor(page):
    return page.get_by_role("textbox", name="SQL")


def lines_of(page):
    return editor(page).locator(".cm-line")


def type_over(page, text):
    """Key by key, in place of the editor's text, and with a pause before each Enter or Tab."""
    editor(page).click()
    page.keyboard.press("Control+a")
    for key in text:
        if key in "\n\t":
            page.wait_for_timeout(PAUSE)
        page.keyboard.press({"\n": "Enter", "\t": "Tab"}.get(key, key))


def run(page, sql):
    """Paste it, and press Ctrl+Enter."""
    editor(page).fill(sql)
    page.keyboard.press("Control+Enter")


def double_click(page, target):
    target.hover()
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        page.wait_for_timeout(PAUSE)


def press(page, button):
    page.get_by_role("button", name=button, exact=True).click()


def visit(page, view):
    (link := page.get_by_role("link", name=view)).click()
    expect(link).to_have_attribute("aria-current", "page")


def table(page, name):
    return page.get_by_role("region", name=name, exact=True).last


def row(page, table_name, text):
    return table(page, table_name).get_by_role("row").filter(has_text=text)


def assert_all_fits(page, width):
    """Only a statement's own rows may need scrolling sideways."""
    page.set_viewport_size({"width": width, "height": 700})
    hidden = """() => [document.documentElement, ...document.querySelectorAll('.folds')]
                      .filter((one) => one.scrollWidth > one.clientWidth).map((one) => one.ariaLabel ?? 'the page')"""
    rig.wait_until(lambda: not page.evaluate(hidden), 5)


class Visitor:
    def __init__(self, url, tls=None):
        self.url, self.token = url.partition("#")[0], ""
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )

    def post(self, action, headers=None, **fields):
        """The status, and the reply."""
        origin = "{0.scheme}://{0.netloc}".format(urlsplit(self.url))
        headers = {"Origin": origin, "Authorization": f"Bearer {self.token}"} | (headers or {})
        request = urllib.request.Request(f"{self.url}api/{action}", json.dumps(fields).encode(), headers)
        try:
            response = self._opener.open(request)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            is_json = response.headers["Content-Type"] == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode()

    def ask(self, action, **fields):
        status, reply = self.post(action, **fields)
        assert status == 200, reply
        return reply

    def refusal(self, action, **fields):
        return self.post(action, **fields)[1]["error"]["message"]

    def signed_in(self, **fields):
        self.token = self.ask("sign-in", **fields)["token"]
        return self
