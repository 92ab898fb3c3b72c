"""The guides' commands and SQL, as a role that is no superuser, on a server with TLS."""

import os
import shutil

import psycopg
import pytest
import sqlalchemy
import trustme
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from huggingface_hub.constants import HF_HUB_CACHE

from tests.support import guides, rig
from weproxy.demo import downloads
from weproxy.postgres.upstream import connect

pytestmark = pytest.mark.newest_postgres_only

AUTHORITY = trustme.CA()
ROLE, PASSWORD = "shop", "secret"


def write_certificate(path):
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(path)
    path.chmod(0o600)
    return path


@pytest.fixture(scope="module")
def server():
    with rig.open_folder() as folder:
        certificate = write_certificate(folder / "postgres.pem")
        if os.geteuid() == 0:
            shutil.chown(certificate, "nobody")
        with rig.postgres(fsync="off", ssl="on", ssl_cert_file=certificate, ssl_key_file=certificate) as cluster:
            with connect(cluster.url("template1")) as admin:
                admin.execute(f"""CREATE ROLE {ROLE} LOGIN CREATEDB PASSWORD '{PASSWORD}';
                                  CREATE EXTENSION vector; CREATE EXTENSION postgres_fdw;
                                  GRANT USAGE ON FOREIGN DATA WRAPPER postgres_fdw TO {ROLE}""")
            yield cluster


@pytest.fixture
def reader(server, tmp_path):
    with connect(server.url()) as admin:
        admin.execute("DROP DATABASE IF EXISTS shop (FORCE)")
        admin.execute(f"CREATE DATABASE shop OWNER {ROLE}")
    AUTHORITY.cert_pem.write_to_path(tmp_path / "db-root.crt")
    write_certificate(tmp_path / "proxy.pem")
    login = {"host": "127.0.0.1", "port": str(server.port), "user": ROLE, "password": PASSWORD, "database": "shop"}
    variables = os.environ | {f"PG{name.upper()}": value for name, value in login.items()}
    variables |= {
        "PATH": f"{rig.WEPROXY.parent}:{server.programs}:{os.environ['PATH']}",
        "VECTORS": str(downloads.word_vectors()),
        "XDG_CACHE_HOME": str(tmp_path / "cache"),
        "HF_HUB_CACHE": HF_HUB_CACHE,
    }
    url = "postgresql://{user}:{password}@{host}:{port}/{database}".format_map(login)
    with guides.Reader(url, tmp_path, variables) as following:
        yield following


@pytest.mark.parametrize("guide", sorted({path.name for path in guides.FOLDER.iterdir()} - {"production.md"}))
def test_a_guide_gives_the_results_that_it_shows(reader, guide):
    reader.follow(guide)


@pytest.mark.filterwarnings("ignore:Did not recognize type")
def test_the_production_guide_works_and_keeps_alembic_from_dropping_our_tables(reader):
    def schemas_to_drop_from(**options):
        context = MigrationContext.configure(connection, opts={"include_schemas": True, **options})
        changes = compare_metadata(context, sqlalchemy.MetaData())
        return {change[1].schema for change in changes if change[0] == "remove_table"}

    reader.follow("production.md")
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(reader.url))
    with engine.connect() as connection:
        assert schemas_to_drop_from() == {None, "weproxy"}
        assert schemas_to_drop_from(include_name=reader.names["include_name"]) == {None}
    engine.dispose()
