"""A database with the real vectors, and the data that several parts need."""

import sys
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np
import psycopg
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from bench.measure import units_of
from bench.sentences import WORDNET
from tests.support import rig

BERT = "google-bert/bert-base-uncased"


class Lab:
    def __init__(self, url, connection, folder, words, vectors):
        self.url, self.execute, self.folder = url, connection.execute, folder
        self._connection, self.words, self.units = connection, words, units_of(vectors)
        self.ranks = {word: rank for rank, word in enumerate(words)}

    @classmethod
    @contextmanager
    def open(cls, cluster, folder, words, vectors):
        with psycopg.connect(cluster.url(), autocommit=True) as admin:
            admin.execute("CREATE DATABASE quality")
        with psycopg.connect(url := cluster.url("quality"), autocommit=True) as connection:
            lab = cls(url, connection, folder, words, vectors)
            lab.load("english", words, vectors)
            yield lab

    def weproxy(self, *arguments):
        result = rig.weproxy(*arguments, "--database", self.url)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def load(self, name, words, vectors):
        self.weproxy(
            "load", rig.write_word2vec(self.folder / "space.bin", words, vectors, binary=True), "--space", name
        )

    def create(self, table, columns, rows):
        self.execute(f"CREATE TABLE {table} ({', '.join(f'{column} text' for column in columns)})")
        with self._connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)
        self.execute(f"ANALYZE {table}")

    def apply(self, **contexts):
        """Each is a space, and any columns."""
        (rules := self.folder / "rules").mkdir(exist_ok=True)
        texts = (
            f"[context.{name}]\nspace = {space!r}\ncolumns = {columns}\n"
            for name, (space, *columns) in contexts.items()
        )
        (rules / "rules.toml").write_text("".join(texts))
        self.weproxy("rules", "apply", rules, "--prune")

    def embedded(self, values, context):
        """Unit vectors, or zero."""
        query = "SELECT weproxy.embed(value, %s)::real[] FROM unnest(%s::text[]) value"
        found = [vector for (vector,) in self.execute(query, [context, list(values)], binary=True)]
        found = np.array([vector or [0] * self.units.shape[1] for vector in found], np.float32)
        return found / np.maximum(np.linalg.norm(found, axis=1, keepdims=True), 1e-30)

    @cached_property
    def bert(self):
        """The whole words of BERT's table of word pieces, loaded as the space `bert`."""
        pieces = Path(hf_hub_download(BERT, "vocab.txt")).read_text().split("\n")
        with safe_open(hf_hub_download(BERT, "model.safetensors"), "numpy") as model:
            table = model.get_tensor("bert.embeddings.word_embeddings.weight")
        rows = [row for row, piece in enumerate(pieces) if piece.isalpha() and piece.isascii()]
        self.load("bert", words := [pieces[row] for row in rows], table[rows])
        return words, units_of(table[rows])

    @cached_property
    def nouns(self):
        """WordNet's nouns that have one sense, each with the number of its topic, such as animals or food."""
        if not WORDNET.exists():
            sys.exit(f"this part needs WordNet in {WORDNET}")
        topics = {}
        for line in (WORDNET / "data.noun").read_text().splitlines():
            if not line.startswith(" "):
                fields = line.split()
                for noun in fields[4 : 4 + 2 * int(fields[3], 16) : 2]:
                    topics.setdefault(noun.lower().replace("_", " "), []).append(f"topic{fields[1]}")
        return {noun: found[0] for noun, found in topics.items() if len(found) == 1}
