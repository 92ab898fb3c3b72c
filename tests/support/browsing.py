"""A proxy with its console, and a client of the console's requests."""

import json
import urllib.error
import urllib.request
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support import rig


@contextmanager
def console(database, cache, *options, **settings):
    with rig.proxy(database, cache, *options, **{"console": "127.0.0.1:0"} | settings) as running:
        (served,) = running.events("serving the console")
        running.console = served["url"]
        yield running
        running.assert_no_traceback()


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
