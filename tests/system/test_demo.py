"""`weproxy demo` from an installed wheel, outside the checkout, with all of the real vectors."""

import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.browsing import Visitor
from tests.support.helpers import Client
from weproxy.demo import downloads

pytestmark = pytest.mark.newest_postgres_only

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def environment():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "installed", ROOT]
        subprocess.run(pip, check=True)
        (folder / "home").mkdir()
        for downloaded in (downloads.word_vectors(), downloads.postgres_programs().parent):
            (folder / "home" / downloaded.name).symlink_to(downloaded)
        yield os.environ | {"PYTHONPATH": str(folder / "installed"), "WEPROXY_HOME": str(folder / "home")}


@contextmanager
def demo(environment):
    """Yields the link and the psql command that it prints."""
    command = [Path(environment["PYTHONPATH"], "bin", "weproxy"), "demo", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, cwd="/", stdout=subprocess.PIPE, text=True) as process:
        try:
            link = next(line for line in process.stdout if "http://" in line).strip()
            yield link, shlex.split(next(line for line in process.stdout if "postgresql://" in line))
        finally:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
    assert process.returncode == 0
    assert not Path(environment["WEPROXY_HOME"], "demo", "data", "postmaster.pid").exists()


def test_the_demo_answers_as_the_readme_says_and_keeps_changes(environment):
    with demo(environment) as (link, psql), Client(psql[-1]) as client:
        visitor = Visitor(link).signed_in(invitation=(invitation := link.partition("=")[2]))
        assert "has been used" in visitor.refusal("sign-in", invitation=invitation)
        offered = {example["title"]: example["sql"] for example in visitor.ask("catalog")["examples"]}
        assert len(offered) == (ROOT / "src/weproxy/console/examples.toml").read_text().count("[[example]]") + 1
        assert [title for title, sql in offered.items() if not visitor.ask("run", sql=sql)["rows"]] == []
        assert Path(environment["PYTHONPATH"], "weproxy/console/static/libraries/bundle.js").exists()
        assert len(client.fast("SELECT m.title, t.term, t.score FROM movies m, kNN(m.title, 3) t")) > 900
        examples = re.findall(r"^(SELECT [^;]+;)\n-- (.+)", (ROOT / "README.md").read_text(), re.MULTILINE)
        assert examples
        for sql, answer in examples:
            assert ", ".join(": ".join(map(str, row)) for row in client.rows(sql)) == answer
        subprocess.run([*psql, "-Xc", "INSERT INTO fruit VALUES ('kept')"], check=True)
    with demo(environment) as (_, psql), Client(psql[-1]) as client:
        assert client.rows("SELECT FROM fruit WHERE name = 'kept'")
