"""Tables of texts whose values a context stores."""

from pathlib import Path

from tests.support import rig


def create_table(connection, name, texts):
    """Its `part` counts from 0 to 99, over and over."""
    connection.execute(f"CREATE TABLE {name} (id serial PRIMARY KEY, body text, part integer)")
    with connection.cursor().copy(f"COPY {name} (body, part) FROM STDIN") as copy:
        for number, text in enumerate(texts):
            copy.write_row([text, number % 100])
    connection.execute(f"VACUUM ANALYZE {name}")


def apply_rules(url, folder, **contexts):
    (rules := Path(folder, "stored-rules")).mkdir(exist_ok=True)
    (rules / "rules.toml").write_text(f"context = {rig.as_toml(contexts)}")
    rig.weproxy("rules", "apply", rules, "--database", url, check=True)


def embed(url):
    rig.weproxy("embed", "--database", url, check=True)
