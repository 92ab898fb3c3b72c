"""A store over its life: filled once whoever fills it, never of two revisions, and whole after a restore."""

import subprocess
from collections import Counter

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig
from tests.support.endpoint import Endpoint, trigram_vector
from tests.support.helpers import Client
from tests.support.stores import MODEL, Site, model_settings, sentences, unit
from weproxy.planner.plans import MOST_PENDING_ROWS

pytestmark = pytest.mark.newest_postgres_only

TOP = "SELECT body FROM {} ORDER BY cosine_similarity(%s, body) DESC LIMIT 1"
FIND_THE_APPLE = (
    "SELECT target FROM fuzzy_join('{{red aple}}', (SELECT body FROM {}))",
    "SELECT word FROM knn_in('red aple', 1, (SELECT body FROM {}))",
    "SELECT word FROM knn('red aple', 1, context => '{}')",
    "SELECT target FROM knn_join('{{red aple}}', 1, (SELECT body FROM {}))",
    "SELECT body FROM {} ORDER BY cosine_similarity('red aple', body) DESC LIMIT 1",
    "SELECT body FROM {} JOIN (VALUES ('a red aple')) other (text) ON cosine_similarity(body, text) > 0.6",
)


@pytest.fixture(scope="module")
def texts(real_vectors):
    return sentences(real_vectors[0][100:3000], MOST_PENDING_ROWS + 1, longest=4)


@pytest.fixture(scope="module")
def empty(new_database, tmp_path_factory):
    Site(url := new_database(), None, tmp_path_factory.mktemp("rules")).apply(plain={"model": MODEL})
    return url


@pytest.fixture
def site(copy_database, empty, tmp_path):
    with Endpoint() as endpoint:
        (tmp_path / "rules").mkdir()
        (tmp_path / "weproxy.toml").write_text(f"models = {rig.as_toml(model_settings(endpoint))}")
        yield Site(copy_database(empty), endpoint, tmp_path / "rules")


def embed_command(site, *arguments):
    return "embed", *arguments, "--database", site.database, "--config", str(site.folder.parent / "weproxy.toml")


def stored_rows(site):
    with site.direct() as direct:
        return direct.value("SELECT count(*) FROM weproxy.stored_rows")


def times_embedded(site, texts):
    counts = Counter(site.endpoint.texts)
    return Counter(counts[text] for text in texts)


def test_embedding_goes_on_where_a_killed_process_left_off(site, texts):
    name = site.stored(texts[:5000], is_awaited=False)
    site.endpoint.delay = 0.3
    with subprocess.Popen([rig.WEPROXY, *embed_command(site)], stderr=subprocess.DEVNULL) as first:
        rig.wait_until(lambda: stored_rows(site))
        first.kill()
    site.endpoint.delay = 0
    assert f"{name}: 5,000 values embedded from 5,000 rows; up to date" in forking.weproxy(*embed_command(site)).stdout
    times = times_embedded(site, texts[:5000])
    assert times.keys() <= {1, 2} and times[2] <= 2048  # the batches that were being written and read


def test_two_proxies_embed_each_value_once(site, texts, start_own_proxy):
    proxies = [start_own_proxy(site.database, models=model_settings(site.endpoint)) for _ in range(2)]
    site.endpoint.delay = 0.4
    with Client(proxies[0].url), Client(proxies[1].url):
        site.stored(texts[:3000])
    assert times_embedded(site, texts[:3000]) == {1: 3000}


def test_vectors_of_two_revisions_never_mix(site, texts, start_own_proxy):
    site.proxy = start_own_proxy(site.database, models=model_settings(site.endpoint))
    with site.client() as client:
        name = site.stored(texts[:50])
        assert client.value(TOP.format(name), ["a first text"])
        site.endpoint.embed = lambda text: trigram_vector(text)[::-1]
        assert "weproxy embed --anew" in client.error(TOP.format(name), ["another text"]).message_primary
        site.execute(f"INSERT INTO {name} (body) VALUES ('a new row')")
        rig.wait_until(lambda: client.value("SELECT fault FROM weproxy.stores WHERE context = %s", [name]))
        assert "weproxy embed --anew" in forking.weproxy(*embed_command(site)).stderr
        assert stored_rows(site) == 50
        forking.weproxy(*embed_command(site, "--anew"), check=True)
        assert client.value(TOP.format(name), ["a new ro"]) == "a new row"
        stored = client.value("SELECT embed(%s, context => %s)::real[]", [texts[0], name])
        assert stored == pytest.approx(unit(texts[0])[::-1], abs=1e-6)


def test_a_proxy_that_does_not_own_the_schema_embeds_a_bounded_number_of_rows_for_a_statement(
    site, texts, start_own_proxy
):
    small, large = site.stored(texts[:50], is_awaited=False), site.stored(texts, is_awaited=False)
    forking.weproxy(*embed_command(site, small), check=True)
    site.execute(f"INSERT INTO {small} (body) VALUES ('a new row'); GRANT SELECT ON {small}, {large} TO reader")
    site.proxy = start_own_proxy(make_conninfo(site.database, user="reader"), models=model_settings(site.endpoint))
    with site.client() as client:
        assert client.value(TOP.format(small), ["a new ro"]) == "a new row"
        fault = client.error("SELECT * FROM knn('a row', 1, context => %s)", [large])
        assert fault.sqlstate == "55000" and "weproxy embed" in fault.message_hint
    rig.wait_until(
        lambda: site.proxy.events("cannot embed values, as the proxy's role does not own the schema weproxy")
    )
    assert stored_rows(site) == 50


def test_every_operation_works_before_the_model_has_been_used(site, start_own_proxy):
    name = site.stored(["a red apple", "a green pear", "blue sky"], is_awaited=False)
    with site.direct() as direct:
        direct.execute("BEGIN; LOCK weproxy.contexts IN ROW EXCLUSIVE MODE")  # so that no revision is recorded
        site.proxy = start_own_proxy(site.database, always_accelerate=True, models=model_settings(site.endpoint))
        with site.client() as client:
            assert [client.value(sql.format(name)) for sql in FIND_THE_APPLE] == ["a red apple"] * len(FIND_THE_APPLE)
        assert direct.value("SELECT count(*) FROM weproxy.models") == 0
    assert not site.proxy.events("failed to work out a hint, so Postgres does without")


def test_a_restored_store_is_not_embedded_again_and_follows_its_table(
    cluster, site, texts, new_database, start_own_proxy
):
    name = site.stored(texts[:300], is_awaited=False, describe="{body} of part {part}")
    forking.weproxy(*embed_command(site), check=True)
    site.execute(f"UPDATE {name} SET body = 'changed before the dump' WHERE id = 1")
    dump = rig.run_program(cluster, "pg_dump", "--format", "custom", make_conninfo(site.database, user="postgres"))
    site.database = new_database(with_pgvector=False)
    restore = "--exit-on-error", "--dbname", make_conninfo(site.database, user="postgres")
    rig.run_program(cluster, "pg_restore", *restore, given=dump)
    site.endpoint.texts.clear()
    site.proxy = start_own_proxy(site.database, always_accelerate=True, models=model_settings(site.endpoint))
    with site.client() as client:
        site.await_stored(name)
        assert site.embedded_texts() == ["changed before the dump of part 0"]
        client.execute(f"INSERT INTO {name} (body, part) VALUES ('added after the restore', 1)")
        assert client.fast(TOP.format(name), ["after the restore"]) == [("added after the restore",)]


def test_uninstalling_leaves_a_stored_table_as_it_was(site, texts):
    name = site.stored(texts[:20], is_awaited=False)
    forking.weproxy(*embed_command(site), check=True)
    forking.weproxy("uninstall", "--database", site.database, check=True)
    with site.direct() as direct:
        assert direct.rows("SELECT FROM pg_trigger WHERE NOT tgisinternal") == []
        direct.execute(f"INSERT INTO {name} (body) VALUES ('afterwards')")
        assert direct.value(f"SELECT count(*) FROM {name}") == 21


def test_a_sentence_model_finds_a_text_by_its_meaning_and_counts_what_it_cut(site, start_own_proxy):
    bodies = ["A puppy chews a slipper", "Interest rates rose again", "How to bake bread", "very " * 300 + "long"]
    site.proxy = start_own_proxy(site.database, always_accelerate=True)
    with site.client() as client:
        name = site.stored(bodies, is_awaited=False, model="Xenova/all-MiniLM-L6-v2")
        assert (
            "4 rows; 1 row truncated to the model's length limit" in forking.weproxy(*embed_command(site, name)).stdout
        )
        for query, body in zip(("young dog", "the central bank", "a recipe"), bodies, strict=False):
            assert client.fast(TOP.format(name), [query]) == [(body,)]
