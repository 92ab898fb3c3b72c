"""One Postgres and one proxy for all tests, with the commonest of the real vectors and the demo's tables."""

import itertools
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from tests.support import rig
from weproxy.demo import downloads, samples
from weproxy.formats import open_vectors
from weproxy.postgres.upstream import connect
from weproxy.schema import spaces

pytest.register_assert_rewrite("tests.support.helpers", "tests.support.vector_files")

from tests.support.helpers import Client  # noqa: E402

WORDS = 20_000
_numbers = itertools.count()


@pytest.fixture(scope="session")
def cluster():
    with rig.postgres_with_roles() as running:
        yield running


def _create_database(cluster, name, options="", with_pgvector=True):
    """With pgvector off the search path, for a role that is no superuser. Returns that role's URL."""
    with connect(cluster.url()) as admin:
        admin.execute(f"CREATE DATABASE {name} OWNER owner TEMPLATE template0 {options}")
    if with_pgvector:
        with connect(cluster.url(name)) as admin:
            admin.execute('CREATE SCHEMA "Ext"; GRANT USAGE ON SCHEMA "Ext" TO PUBLIC')
            admin.execute('CREATE EXTENSION vector SCHEMA "Ext"')
    return cluster.url(name, "owner")


@pytest.fixture(scope="module")
def new_database(cluster):
    """Makes databases that last for the module. Left behind, they would slow autovacuum and each base backup."""

    def create(*arguments, **options):
        names.append(f"db{next(_numbers)}")
        return _create_database(cluster, names[-1], *arguments, **options)

    names = []
    yield create
    with connect(cluster.url()) as admin:
        for name in names:
            admin.execute(f"DROP DATABASE IF EXISTS {name} (FORCE)")


@pytest.fixture
def copy_database(cluster):
    """Makes copies that one test may change. Takes the owner's URL of a database that is not in use."""

    def copy(url):
        name = f"db{next(_numbers)}"
        admin.execute(f"CREATE DATABASE {name} OWNER owner TEMPLATE {conninfo_to_dict(url)['dbname']}")
        copies.callback(admin.execute, f"DROP DATABASE {name} (FORCE)")
        return cluster.url(name, "owner")

    with connect(cluster.url()) as admin, ExitStack() as copies:
        yield copy


@pytest.fixture(scope="session")
def real_vectors():
    """(words, vectors), commonest first."""
    with open_vectors(downloads.word_vectors(), limit=WORDS) as source:
        batches = list(source.batches())
    return [word for batch in batches for word in batch.words], np.concatenate([batch.vectors for batch in batches])


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    def load_space(url, name, words, vectors, readers=()):
        path = rig.write_word2vec(tmp_path_factory.mktemp("vectors") / "space.bin", words, np.asarray(vectors), True)
        with connect(url) as connection, open_vectors(path) as source:
            spaces.load(connection, name, source, readers)

    return load_space


@pytest.fixture(scope="session")
def database(cluster, real_vectors, load):
    url = _create_database(cluster, "samples")
    words, vectors = real_vectors
    load(url, samples.SPACE, words, vectors, ["reader"])
    load(url, "other", words[:3000], vectors[:3000, :50])
    with connect(url) as connection:
        samples.create_tables(connection)
        connection.execute("GRANT SELECT ON movies TO reader, outsider")
    return url


@pytest.fixture(scope="session")
def proxy(database, tmp_path_factory):
    """It serves small sets too, which the planner would rightly leave to Postgres."""
    rules = tmp_path_factory.mktemp("rules")
    (rules / "samples.toml").write_text((samples.rules_folder() / "samples.toml").read_text())
    (rules / "other.toml").write_text('[context.narrow]\nspace = "other"\ncolumns = ["fruit.colour"]\n')
    with _checked_proxy(
        database, tmp_path_factory.mktemp("cache"), "--rules", rules, always_accelerate=True
    ) as running:
        yield running


@pytest.fixture
def client(proxy):
    with Client(proxy.url) as connection:
        yield connection


@pytest.fixture
def direct(database, proxy):
    """A connection that bypasses the proxy."""
    with Client(database) as connection:
        yield connection


@pytest.fixture
def as_role(proxy):
    return lambda role: Client(make_conninfo(proxy.url, user=role))


@pytest.fixture(scope="session")
def load_small(real_vectors, load):
    """Gives a database the space `small`, of 4,000 words."""
    return lambda url, readers=(): load(url, "small", real_vectors[0][:4000], real_vectors[1][:4000], readers)


@pytest.fixture(scope="module")
def small(new_database, load_small):
    """A database that a module may change."""
    load_small(url := new_database(), ["reader"])
    return url


@pytest.fixture(scope="module")
def private(small, start_proxy):
    return start_proxy(small, always_accelerate=True)


@pytest.fixture(scope="module")
def start_proxy(tmp_path_factory, new_database):
    """Starts proxies, each with a new cache, that last as long as the module's databases. See `rig.proxy`."""
    yield from _proxy_starter(tmp_path_factory)


@pytest.fixture
def start_own_proxy(tmp_path_factory):
    """Like `start_proxy`, for one test."""
    yield from _proxy_starter(tmp_path_factory)


def _proxy_starter(tmp_path_factory):
    with ExitStack() as stack:
        yield lambda url, *options, **settings: stack.enter_context(
            _checked_proxy(url, tmp_path_factory.mktemp("cache"), *options, **settings)
        )


@contextmanager
def _checked_proxy(*arguments, **settings):
    with rig.proxy(*arguments, **settings) as running:
        yield running
        running.assert_no_traceback()
