"""Applying rules adds and changes. Only pruning removes, and whatever goes is listed."""

import signal

import pytest

from tests.support import forking, rig
from tests.support.helpers import Client

pytestmark = pytest.mark.slow

PETS = """
[context.pets]
space = "small"
columns = ["pets.name", "pets.food"]
min_similarity = 0.3
aliases = { Rex = "dog", Tom = "cat" }
"""
CARS = '[context.cars]\nspace = "small"\ncolumns = ["cars.name"]\n'
HOLDINGS = """
    SELECT ARRAY(SELECT c::text FROM weproxy.contexts c WHERE name <> 'cars' ORDER BY 1),
           ARRAY(SELECT c::text FROM weproxy.context_columns c WHERE context <> 'cars' ORDER BY 1),
           ARRAY(SELECT a::text FROM weproxy.adaptations a),
           ARRAY(SELECT l::text FROM weproxy.whole_lexicon l ORDER BY 1)
"""


@pytest.fixture
def client(new_database, load_small):
    load_small(url := new_database())
    with Client(url) as client:
        client.url = url
        client.execute("""
            CREATE TABLE pets (name, food) AS VALUES ('big dog', 'red meat'), ('old cat', 'fresh fish');
            CREATE TABLE cars AS SELECT 'truck' AS name
        """)
        yield client


@pytest.fixture
def rules(client, tmp_path):
    """The context pets is there, and adapted. Runs a command on a folder with only the given text."""

    def run(command, text, *options, error=None):
        (tmp_path / "rules.toml").write_text(text)
        result = forking.weproxy("rules", command, tmp_path, *options, "--database", client.url)
        assert (result.returncode, (error or "") in result.stderr) == (bool(error), True), result.stderr
        return [line.strip() for line in result.stdout.splitlines()]

    assert run("apply", PETS) == ["Applied contexts: pets"]
    forking.weproxy("adapt", "impute", "pets", "--database", client.url, check=True)
    return run


def test_another_folder_leaves_a_context_as_it_is(client, rules):
    rules("apply", '[context.default]\nspace = "small"\nrecall = 0.9\n' + PETS + "[context.rough]\nspace = 'small'")
    before = client.rows(HOLDINGS)
    assert rules("apply", CARS) == [
        "Applied contexts: cars",
        "Kept, though not in these files (--prune removes them): pets, rough",
    ]
    assert client.rows(HOLDINGS) == before


def test_pruning_removes_what_check_has_listed(client, rules):
    client.execute(
        "CREATE VIEW kin AS SELECT weproxy.cosine_similarity('a', 'b', contexts => ARRAY['default', 'pets'])"
    )
    client.execute("CREATE VIEW unharmed AS SELECT weproxy.cosine_similarity('pets', 'b', context => 'default')")
    lost = [
        'context pets; its columns pets.food, pets.name; its aliases "Rex", "Tom"; its adaptations impute',
        "the use of view kin, which names context pets",
    ]
    before = client.rows(HOLDINGS)
    assert rules("check", CARS, "--prune") == [
        "These contexts can be applied: cars",
        "Applying them would remove:",
        *lost,
    ]
    assert client.rows(HOLDINGS) == before
    assert rules("apply", CARS, "--prune") == ["Applied contexts: cars", "Removed:", *lost]
    assert client.column("SELECT name FROM weproxy.contexts ORDER BY 1") == ["cars", "default"]
    assert client.rows("TABLE weproxy.adaptations") == []


@pytest.mark.parametrize("command", ["check", "apply"])
def test_what_a_changed_rule_loses_is_listed(rules, command):
    changed = '[context.pets]\nspace = "small"\ncolumns = ["pets.name"]\naliases = { Rex = "dog" }'
    assert rules(command, changed)[2:] == [
        "of context pets: column pets.food",
        'of context pets: the aliases "Tom"',
        "of context pets: min_similarity = 0.3",
        "of context pets: the vectors that impute gave 2 values",
    ]


def test_a_column_can_go_to_another_context_and_come_back(client, rules):
    adapted = "SELECT value FROM weproxy.adapted_lexicon ORDER BY 1"
    before = client.column(adapted)
    assert rules("apply", CARS.replace("cars.name", "pets.food"))[3:] == [
        "of context pets: column pets.food, which goes to context cars",
        "of context pets: the vectors that impute gave 2 values",
    ]
    assert client.column(adapted) == ["big dog", "old cat"]
    assert rules("apply", PETS)[3:] == ["of context cars: column pets.food, which goes to context pets"]
    assert client.column(adapted) == before


def test_an_alias_does_not_replace_a_row_of_the_users(client, rules):
    client.execute("INSERT INTO weproxy.lexicon VALUES ('pets', 'Fido', weproxy.embed('dog'))")
    rules("apply", PETS.replace("Tom", "Fido"), error="'Fido' has a row of yours")
    assert client.column("SELECT value FROM weproxy.lexicon WHERE alias_of IS NULL") == ["Fido"]


def test_a_proxy_removes_no_context_and_logs_what_a_rule_loses(client, rules, tmp_path):
    (folder := tmp_path / "served").mkdir()
    (folder / "cars.toml").write_text(CARS)
    before = client.rows(HOLDINGS)
    with rig.proxy(client.url, tmp_path / "cache", rules=folder) as proxy:
        assert client.column("SELECT column_name FROM weproxy.context_columns WHERE context = 'cars'") == ["name"]
        (folder / "cars.toml").write_text('[context.cars]\nspace = "small"\n')
        proxy.process.send_signal(signal.SIGHUP)
        rig.wait_until(lambda: proxy.events("reloaded"))
        (event,) = proxy.events("applying the rules took something away")
    assert event["lost"] == "of context cars: column cars.name"
    assert client.rows(HOLDINGS) == before
