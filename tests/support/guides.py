"""Follows a guide as its reader would: each code block in turn.

| block | is |
|---|---|
| sh | run by bash. `weproxy serve` stays running. A text block after it has the output. |
| sql | sent to the first proxy, or to Postgres before there is one. Comment lines after a statement have its rows. |
| toml | saved under the name in its first line |
| python | run, and its names are kept |

In what is expected, `...` stands for any text.
"""

import doctest
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.helpers import Client
from weproxy.demo.cluster import free_port

FOLDER = Path(__file__).parents[2] / "docs/guides"
PORTS = PROXY_PORT, _, _ = ("6543", "6544", "9543")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
STATEMENT = re.compile(r"(.+?;)[^\n]*\n((?:-- .*?\n)*)", re.DOTALL)


def fits(expected, printed):
    return doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)


def as_comment(rows):
    return ", ".join(": ".join(map(str, row)) for row in rows)


def await_plan(client, statement, expected):
    """The proxy takes a moment to notice a command's work."""

    def is_shown():
        print(plan := as_comment(client.rows(statement)))
        return fits(expected, plan)

    rig.wait_until(is_shown)


class Reader(ExitStack):
    def __init__(self, url, folder, variables):
        super().__init__()
        self.url, self.names = url, {}
        self._ports = {port: str(free_port()) for port in PORTS}
        self._shell = {"cwd": folder, "env": variables, "text": True, "stdout": subprocess.PIPE}
        self._folder, self._printed = folder, ""

    def follow(self, guide):
        text = re.sub("|".join(PORTS), lambda port: self._ports[port[0]], (FOLDER / guide).read_text())
        for language, code in BLOCK.findall(text.replace("0.0.0.0:", "127.0.0.1:")):
            getattr(self, f"_{language}")(code)

    def _sh(self, code):
        if code.startswith("weproxy serve"):
            self._serve(code.strip())
        else:
            self._printed = subprocess.run(["bash", "-euc", code], check=True, **self._shell).stdout

    def _serve(self, command):
        if "--listen" not in command:
            command += f" --listen 127.0.0.1:{self._ports[PROXY_PORT]}"
            self.url = make_conninfo(self.url, port=self._ports[PROXY_PORT])
        process = self.enter_context(subprocess.Popen(["bash", "-c", f"exec {command}"], **self._shell))
        self.callback(process.terminate)
        assert "weproxy is ready" in process.stdout.readline()

    def _text(self, expected):
        assert fits(expected, self._printed), self._printed

    def _sql(self, code):
        with Client(self.url) as client:
            for statement, comment in STATEMENT.findall(code):
                expected = re.sub(r"(?m)^-- ", "", comment)
                if statement.strip().startswith("EXPLAIN"):
                    await_plan(client, statement, expected)
                elif expected:
                    assert fits(expected, printed := as_comment(client.fast(statement))), printed
                else:
                    client.execute(statement)

    def _toml(self, code):
        path = self._folder / code.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(exist_ok=True)
        path.write_text(code)

    def _python(self, code):
        exec(code, self.names)
