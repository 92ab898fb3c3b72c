"""The advisor and axes where there is a model, and no word vectors."""

import json
import random
import tomllib

import pytest
from psycopg.conninfo import make_conninfo

from tests.support import forking, rig
from tests.support.endpoint import Endpoint
from tests.support.stores import MODEL, Site, model_settings
from weproxy.context.advice import writing
from weproxy.context.advice.examining import advise
from weproxy.context.advice.model_choice import USUAL_MODEL
from weproxy.errors import UserError
from weproxy.postgres.upstream import connect

pytestmark = [pytest.mark.slow, pytest.mark.newest_postgres_only]

KINDS = {"hammer": "workshop", "trousers": "wardrobe", "melon": "kitchen", "violin": "studio"}
HIGH, LOW = ["sunny day", "sunny hill", "sunny mood"], ["gloomy day", "gloomy hill", "gloomy mood"]


@pytest.fixture
def site(new_database, tmp_path):
    """No schema weproxy. Some parts' names tell their kind, which mostly tells their room. The lot is chance."""
    with Endpoint() as endpoint:
        site, chance = Site(new_database(), endpoint, tmp_path / "rules"), random.Random(0)
        site.folder.mkdir()
        with site.direct() as direct:
            direct.execute("CREATE TABLE parts (name text PRIMARY KEY, kind text, code text, room text, lot text)")
            for kind in chance.choices([*KINDS], k=160):
                room = KINDS[kind if chance.random() < 0.8 else chance.choice([*KINDS])]
                name = f"{chance.getrandbits(24):x} {kind * (chance.random() < 0.4)}".strip()
                row = name, kind, kind[:2], room, chance.choice("abc")
                direct.execute("INSERT INTO parts VALUES (%s, %s, %s, %s, %s)", row)
        configure(site)
        yield site


def configure(site, **more):
    (site.folder.parent / "weproxy.toml").write_text(f"models = {rig.as_toml(model_settings(site.endpoint, **more))}")


def run(site, *arguments, error=None, is_configured=True):
    config = ["--config", site.folder.parent / "weproxy.toml"] * is_configured
    result = forking.weproxy(*arguments, *config, "--database", site.database)
    assert (result.returncode, (error or "") in result.stderr) == (bool(error), True), result.stderr
    return result.stdout


def advice_on(site, role="owner"):
    with connect(make_conninfo(site.database, user=role)) as connection:
        return advise(connection, "parts.name")


def test_it_proposes_a_description_that_applies_and_installs_nothing(site):
    report = run(site, "advise", "parts.name", "--model", MODEL, "--write", site.folder)
    assert "describe: helps." in report
    with site.direct() as direct:
        assert direct.value("SELECT to_regnamespace('weproxy')") is None
    assert not [text for text in site.endpoint.texts if "kind:" in text and "room:" in text]  # one is held out
    assert not [text for text in site.endpoint.texts if ("kind:" in text) != ("code:" in text)]  # with its copy
    rule = tomllib.loads((site.folder / "parts_name.toml").read_text())["context"]["parts_name"]
    assert (rule["model"], rule["describe"]) == (MODEL, "{name}. kind: {kind}. code: {code}. room: {room}")
    assert "will store the vectors of parts.name" in run(site, "rules", "apply", site.folder, is_configured=False)


def test_columns_that_only_tell_of_each_other_are_not_described(site):
    site.execute("UPDATE parts SET name = left(md5(name), 8)")
    run(site, "advise", "parts.name", "--model", MODEL, "--write", site.folder)
    rule = tomllib.loads((site.folder / "parts_name.toml").read_text())["context"]["parts_name"]
    assert rule == {"columns": ["parts.name"], "model": MODEL}


def test_stored_vectors_are_judged_only_by_what_they_have_not_read(site):
    site.apply(parts={"columns": ["parts.name"], "model": MODEL, "describe": "{name}, a {kind}"})
    run(site, "embed")
    site.endpoint.texts.clear()
    advice = advice_on(site)
    assert advice.mixed_in == {"describe": ["kind"]}
    assert [(found.name, found.agrees) for found in advice.model.relations] == [("room", True), ("lot", False)]
    assert tomllib.loads(writing.rule_file(advice))["context"]["parts"]["describe"] == "{name}, a {kind}"
    assert "gets texts only if --model names it" in run(site, "advise", "parts.name")
    assert site.endpoint.texts == []
    in_place = json.loads(run(site, "advise", "parts.name", "--model", MODEL, "--json"))["trials"][0]
    assert (in_place["is_in_place"], in_place["gain"]["is_clear"]) == (True, True)
    assert in_place["gain"]["held_out"] == ["lot", "room"]
    site.execute("GRANT SELECT (name, room) ON parts TO reader")
    with pytest.raises(UserError, match="no stored vectors"):
        advice_on(site, "reader")


def test_a_model_that_cannot_be_loaded_is_an_error_only_if_it_was_named(site):
    missing = str(site.folder / "missing")
    (site.folder.parent / "weproxy.toml").write_text(f"models = {rig.as_toml({USUAL_MODEL: {'source': missing}})}")
    assert f'not measured, as model "{USUAL_MODEL}" cannot be loaded' in run(site, "advise", "parts.name")
    run(site, "advise", "parts.name", "--write", site.folder, error="no rule to write")
    run(site, "advise", "parts.name", "--model", missing, error="cannot be loaded")


def test_an_axis_of_a_model_lasts_as_long_as_its_revision(site, start_own_proxy):
    rules = {"parts": {"columns": ["parts.name"], "model": MODEL}, "plain": {"model": MODEL}}
    site.apply(**rules)
    axis = "adapt", "axis", "weather", "--high", ",".join(HIGH), "--low", ",".join(LOW), "--context", "parts"
    run(site, *axis, error="first run: weproxy embed parts")
    run(site, "embed")
    assert "3 high and 3 low examples; cross-validated accuracy 100%" in run(site, *axis)
    configure(site, revision="2")
    run(site, *axis, error="no longer the one that the stored vectors came from")
    run(site, "embed", "--anew")
    assert "run: weproxy adapt refresh weather" in run(site, "adapt", "list", is_configured=False)
    assert "for context parts" in run(site, "adapt", "refresh")
    site.proxy = start_own_proxy(site.database, models=model_settings(site.endpoint, revision="2"))
    mean = "SELECT avg(axis_score(text, 'weather', context => %s))::float8 FROM unnest(%s::text[]) text"
    with site.client() as client:
        assert [client.value(mean, [context, end]) for context in rules for end in (HIGH, LOW)] == pytest.approx(
            [1, -1, 1, -1], abs=1e-4
        )
        assert client.value("SELECT axis_score('sunny street', 'weather', context => 'parts')") > 0
        assert client.value("SELECT count(axis_score(name, 'weather')) FROM parts") == 160
        run(site, "adapt", "undo", "axis", "weather", is_configured=False)
        assert client.error("SELECT axis_score('sunny', 'weather', context => 'parts')").sqlstate == "42704"
