"""Segments, their files and their merges, against a dict."""

import asyncio
import random
from contextlib import closing

import numpy as np
import pytest

from tests.support.vectors import normal, units
from weproxy.index.building import quietly
from weproxy.index.keys import Packed
from weproxy.index.quantized import IvfadcIndex
from weproxy.index.threads import SearchThreads
from weproxy.metric import Metric
from weproxy.mirror import history
from weproxy.mirror.base import Base, BaseFolder
from weproxy.mirror.codes import Codes, Model
from weproxy.mirror.history import History
from weproxy.mirror.merging import due_for_merging, merge
from weproxy.mirror.mirror import Mirror
from weproxy.mirror.segment import SegmentWriter
from weproxy.postgres.vectors import Anomaly, DecodedRows, decode_rows, encode_vector

WIDTH = 12
KEYS = ["", "é\U0001f600", 'a "b", {c}', "x" * 3000, *map(str, range(400))]


class Table:
    """It changes at random, and writes each change to a base."""

    def __init__(self, folder, seed):
        self.rows, self.folder, self.chance = {}, BaseFolder(folder), random.Random(seed)

    def change(self, count):
        keys = self.chance.sample(KEYS, count)
        for key in keys:
            vector = normal(1, WIDTH, seed=self.chance.randrange(1 << 30))[0]
            self.rows[key] = self.chance.choices([vector, None, 0 * vector, vector[:5]], [20, 1, 1, 1])[0]
            if self.chance.random() < 0.2:
                del self.rows[key]
        found = [(key, self.rows[key]) for key in keys if key in self.rows]
        return keys, decode_rows(
            [(key, None if one is None else encode_vector(one, False), 1) for key, one in found], WIDTH, False
        )

    def save(self, count):
        (keys, rows), old = self.change(count), self.folder.read()
        with closing(SegmentWriter(self.folder.path, WIDTH)) as writer:
            writer.add(rows)
            kept = [segment.without_keys(Packed.of(keys)) for segment in (old.segments if old else ())]
            self.folder.write(Base([*(one for one in kept if one.size), writer.finish()[0]], "", "", {}, "", 0, 0))

    def check(self, mirror):
        scored = {key: one for key, one in self.rows.items() if one is not None and len(one) == WIDTH and one.any()}
        query, index = normal(1, WIDTH, seed=7), mirror.searchable(Metric.L2)
        nearest = sorted(scored, key=lambda key: np.linalg.norm(scored[key] - query[0]))
        for k in (5, len(scored) + 1):
            assert index.keys_of(index.search(query, k, SearchThreads()).rows) == [[*nearest, None][:k]]
        assert set().union(*(some.keys for some in mirror.unscored.values())) == self.rows.keys() - scored
        assert mirror.unscored[Anomaly.NULL].keys == {key for key, one in self.rows.items() if one is None}
        assert [mirror.vector(key) is not None for key in KEYS] == [key in scored for key in KEYS]
        assert sorted(mirror.sample(1000)) == sorted(scored)


@pytest.mark.parametrize("seed", range(3))
def test_changes_are_saved_while_segments_are_merged(tmp_path, seed):
    async def write_meanwhile(*_):
        table.save(table.chance.choice([1, 30, 300]))

    (table := Table(tmp_path, seed)).save(300)
    for _ in range(25):
        table.save(table.chance.choice([1, 5, 40]))
        asyncio.run(merge(table.folder, write_meanwhile))
        base = BaseFolder(tmp_path).read()  # as another process would
        table.check(Mirror.of(1, base, History.starting_at("")))
        assert {path.stem for path in tmp_path.glob("*.segment")} == {segment.name for segment in base.segments}


def test_a_merge_does_not_hide_rows_that_the_model_does_not_fit(tmp_path):
    def segment_of(vectors, first):
        with closing(SegmentWriter(tmp_path, WIDTH)) as writer:
            writer.add(DecodedRows([*map(str, range(first, first + len(vectors)))], vectors, [], [1] * len(vectors)))
            return writer.finish()[0]

    usual, others = normal(2000, WIDTH, seed=1) + 1, normal(40, WIDTH, seed=2) - 1
    sources, merged = [segment_of(usual, 0), segment_of(others, 2000)], segment_of(np.vstack([usual, others]), 0)
    arrays = IvfadcIndex.train(units(usual), {"lists": 8, "subvectors": 6, "centroids": 16}, quietly)
    most = 1.05 * IvfadcIndex.encode(arrays, units(usual), quietly).mean_residual
    assert IvfadcIndex.encode(arrays, merged.index.coded.units, quietly).mean_residual < most
    codes = Codes(Model("model", IvfadcIndex, arrays, most_residual=most), tmp_path)
    for segment, made_of in ((sources[0], ()), (sources[1], ()), (merged, sources)):
        asyncio.run(codes.add(segment, made_of))
    assert [*codes.serving(Base([*sources, merged], "", "", {}, "", 0, 0))] == [sources[0].file]


def test_the_tail_follows_changes(tmp_path):
    (table := Table(tmp_path, 0)).save(300)
    mirror = Mirror.of(1, table.folder.read(), History.starting_at(""))
    for count in (1, 0, 50, 7, 404):
        table.check(mirror := mirror.advanced(mirror.history, *table.change(count)))


def test_segments_stay_few_and_a_row_is_rewritten_rarely():
    class Sized:
        def __init__(self, size):
            self.size, self.keys = size, range(size)

    segments, written, most = [], 0, 0
    for _ in range(2500):
        segments.append(Sized(2000))
        if due := due_for_merging(segments):
            segments[-len(due) :] = [Sized(sum(one.size for one in due))]
            written += segments[-1].size
        most = max(most, len(segments))
    assert most <= 8
    assert written < 12 * 5_000_000


def test_history_forgets_its_oldest_keys_with_their_versions(monkeypatch):
    monkeypatch.setattr(history, "MOST_REMEMBERED", 100)
    known = History.starting_at("0")
    for number in range(1, 300):
        known = known.advanced(str(number), [f"a{number}", f"b{number // 2}"], None)
        for token in map(int, known.versions):
            later = range(token + 1, number + 1)
            assert set(known.changed_since(str(token))) == {f"a{n}" for n in later} | {f"b{n // 2}" for n in later}
    assert len(known.changed.numbers) <= 100
    assert len(known.versions) > 5
