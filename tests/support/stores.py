"""A database whose contexts store values, with a stand-in for their model and a reference in numpy."""

import itertools
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from psycopg.conninfo import make_conninfo

from tests.support import rig
from tests.support.endpoint import Endpoint, trigram_vector
from tests.support.helpers import Client
from weproxy.context import stores
from weproxy.context.applying import apply_rules
from weproxy.context.embedding import DUE
from weproxy.context.rules import read_rules
from weproxy.postgres.upstream import connect

MODEL = "trigrams"
FROM_STORED_VECTORS = "computed from the stored vectors"

_numbers = itertools.count()


def unit(*texts):
    """The model's vector for a text, or the mean of those for several."""
    total = sum(trigram_vector(text) / np.linalg.norm(trigram_vector(text)) for text in texts)
    return total / np.linalg.norm(total)


def sentences(words, count, seed=0, longest=14):
    """Distinct. Most are too long to be their own key in a store."""
    chance, found = random.Random(seed), {}
    while len(found) < count:
        found[" ".join(chance.choices(words, k=chance.randint(2, longest)))] = None
    return [*found]


def model_settings(endpoint, **more):
    return {MODEL: {"url": endpoint.url, "model": "trigrams-1", "batch_size": 512, "timeout": 5, **more}}


@dataclass
class Site:
    database: str
    endpoint: Endpoint
    folder: Path
    proxy: rig.RunningProxy | None = None

    def direct(self, role="owner"):
        return Client(make_conninfo(self.database, user=role))

    def client(self, role="owner"):
        return Client(make_conninfo(self.proxy.url, user=role))

    def execute(self, sql, parameters=None):
        with self.direct() as direct:
            direct.execute(sql, parameters)

    def table(self, texts, columns="id serial PRIMARY KEY, body text, part integer"):
        """A new one. Its `part` counts from 0 to 99, over and over."""
        name = f"t{next(_numbers)}"
        with self.direct() as direct:
            direct.execute(f"CREATE TABLE {name} ({columns})")
            with direct.connection.cursor().copy(f"COPY {name} (body, part) FROM STDIN") as copy:
                for number, text in enumerate(texts):
                    copy.write_row([text, number % 100])
            direct.execute(f"ANALYZE {name}")
        return name

    def write_rules(self, **contexts):
        (self.folder / "rules.toml").write_text(f"context = {rig.as_toml(contexts)}")
        return self.folder

    def apply(self, **contexts):
        with connect(self.database) as connection:
            apply_rules(connection, read_rules(self.write_rules(**contexts)))
            return [*stores.log_changes(connection)]

    def stored(self, texts, is_awaited=True, table=None, **rule):
        """A new table, whose column `body` has a context of the same name."""
        name = table or self.table(texts)
        self.apply(**{name: {"columns": [f"{name}.body"], **({} if "space" in rule else {"model": MODEL}), **rule}})
        if "space" in rule:
            with connect(self.database) as connection:
                stores.attach(connection, f"{name}.body")
        if is_awaited:
            self.await_stored(name)
        return name

    def embedded_texts(self):
        """Without the sentence by which the proxy recognises the model."""
        return [text for text in self.endpoint.texts if not text.startswith("Three old maps")]

    def await_stored(self, context):
        with self.direct() as direct:
            rig.wait_until(lambda: context not in [name for _, name in direct.rows(DUE)])
