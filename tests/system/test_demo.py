"""`weproxy demo` from an installed wheel, outside the checkout, with all of the real vectors and the model."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path

import pytest

from tests.support.browsing import Visitor
from tests.support.helpers import Client
from weproxy.demo import downloads, films
from weproxy.postgres.upstream import connect

pytestmark = pytest.mark.newest_postgres_only

ROOT = Path(__file__).parents[2]


def reuse_compiled_kernels(installed):
    """numba takes a source with the same size and time for unchanged."""
    for source in installed.rglob("*.py"):
        if (original := ROOT / "src" / source.relative_to(installed)).exists():
            shutil.copystat(original, source)
    for compiled in (ROOT / "src").rglob("*.nb[ic]"):
        shutil.copy(compiled, installed / compiled.relative_to(ROOT / "src"))


@pytest.fixture(scope="module")
def environment():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", folder / "installed", ROOT]
        subprocess.run(pip, check=True)
        reuse_compiled_kernels(folder / "installed")
        (folder / "home").mkdir()
        for downloaded in (downloads.word_vectors(), downloads.postgres_programs().parent):
            (folder / "home" / downloaded.name).symlink_to(downloaded)
        yield os.environ | {"PYTHONPATH": str(folder / "installed"), "WEPROXY_HOME": str(folder / "home")}


@contextmanager
def demo(environment):
    """Yields the link, the psql command and the queries that it prints."""
    command = [Path(environment["PYTHONPATH"], "bin", "weproxy"), "demo", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, cwd="/", stdout=subprocess.PIPE, text=True) as process:
        try:
            link = next(line for line in process.stdout if "http://" in line).strip()
            psql = shlex.split(next(line for line in process.stdout if "postgresql://" in line))
            rest = takewhile(lambda line: "Ctrl-C" not in line, process.stdout)
            yield link, psql, [line for line in rest if "SELECT" in line]
        finally:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
    assert process.returncode == 0
    assert not Path(environment["WEPROXY_HOME"], "demo", "data", "postmaster.pid").exists()


def run_examples(visitor, wanted=lambda example: True):
    """Returns the titles of all that the console offers."""
    offered = visitor.ask("catalog")["examples"]
    assert [one["title"] for one in filter(wanted, offered) if not visitor.ask("run", sql=one["sql"])["rows"]] == []
    return {example["title"] for example in offered}


def assert_changes_would_keep_the_context(url):
    with connect(url) as connection:
        assert films.are_as_shipped(connection)
        for change in (
            "UPDATE weproxy.contexts SET min_similarity = 0.5 WHERE name = 'films'",
            "INSERT INTO weproxy.lexicon (context, value, alias_of) VALUES ('films', 'ET', 'alien')",
            "INSERT INTO weproxy.lexicon (context, value, embedding) SELECT 'films', 'Up', weproxy.embed('balloon')",
        ):
            with connection.transaction(force_rollback=True):
                connection.execute(change)
                assert not films.are_as_shipped(connection), change


def test_the_demo_runs_without_its_model_gets_it_later_keeps_changes_and_answers_as_the_readme_says(
    environment, tmp_path
):
    written = tomllib.loads((ROOT / "src/weproxy/console/examples.toml").read_text())["example"]
    without_hub = environment | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    with demo(without_hub) as (link, psql, queries), Client(psql[-1]) as client:
        visitor = Visitor(link).signed_in(invitation=(invitation := link.partition("=")[2]))
        assert "has been used" in visitor.refusal("sign-in", invitation=invitation)
        assert run_examples(visitor) == {one["title"] for one in written if "model films" not in one["needs"]} | {
            "Neighbours of 20 rows of items"
        }
        assert Path(environment["PYTHONPATH"], "weproxy/console/static/libraries/bundle.js").exists()
        assert [bool(client.rows(query)) for query in queries] == [True] * 2
        assert_changes_would_keep_the_context(psql[-1])
        insert = "INSERT INTO movies (title, genre, keywords) VALUES ('Kept', 'documentary', '{beekeeping}')"
        subprocess.run([*psql, "-Xc", insert], check=True)
    with demo(environment) as (link, psql, queries), Client(psql[-1]) as client:
        assert client.column("SELECT word FROM knn('honey bees', 1, context => 'films')") == ["Kept"]
        visitor = Visitor(link).signed_in(invitation=link.partition("=")[2])
        assert run_examples(visitor, lambda example: "movies" in example["sql"] or "films" in example["sql"]) > {
            example["title"] for example in written
        }
        assert [bool(client.rows(query)) for query in queries] == [True] * 6
        assert len(client.fast("SELECT m.title, t.term, t.score FROM movies m, kNN(m.title, 3) t")) > 900
        readme = (ROOT / "README.md").read_text()
        examples = re.findall(r"^(SELECT [^;]+;)\n-- (.+)", readme, re.MULTILINE)
        assert examples
        for sql, answer in examples:
            assert ", ".join(": ".join(map(str, row)) for row in client.rows(sql)) == answer
        shown = tomllib.loads(re.search(r"```toml\n(.+?)```", readme, re.DOTALL)[1])
        assert shown == tomllib.loads((films.rules_folder() / "films.toml").read_text())
