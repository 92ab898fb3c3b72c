"""Each kernel against numpy. The last test runs the others again for older CPUs."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from llvmlite import binding, ir
from numba import njit

from tests.support.vectors import clustered, normal, units
from weproxy.index.best import Best
from weproxy.index.exact import ExactIndex, Metric
from weproxy.index.rounding import rounding
from weproxy.index.threads import SearchCancelled, SearchThreads
from weproxy.kernels import codes, dots, lookups, scores, simd
from weproxy.kernels.dots import TILE

WIDTHS = [1, 2, 7, 8, 50, 300, 1023, 4096]


def assert_best(best, table):
    """`best` lists distinct rows with the highest scores of the (queries, rows) table."""
    k = best.rows.shape[1]
    tolerance = 1e-5 * max(1, np.abs(table[np.isfinite(table)]).max())
    np.testing.assert_allclose(best.scores, -np.sort(-table, axis=1)[:, :k], atol=tolerance)
    np.testing.assert_allclose(best.scores, np.take_along_axis(table, best.rows, axis=1), atol=tolerance)
    assert all(len(set(rows)) == k for rows in best.rows.tolist())


@njit
def tile_sums(packed, block, weights):
    together, alone = np.empty((dots.TILE, simd.BLOCK), np.int32), np.empty((dots.TILE, simd.BLOCK), np.int32)
    dots.dot_block(packed, block, weights, 0, TILE, together)
    for query in range(dots.TILE):
        dots.dot_block(packed, block, weights, query, 1, alone[query:])
    return together, alone


@njit
def upper_bounds(coded, weights, terms, floor):
    sums, bounds = np.empty((1, simd.BLOCK), np.int32), np.empty((len(coded.codes), simd.BLOCK), np.float32)
    masks = np.empty(len(bounds), np.int64)
    for b in range(len(bounds)):
        dots.dot_block(coded.codes, b, weights, 0, 1, sums)
        masks[b] = dots.rows_reaching(
            sums[0], coded.code_terms[b], np.ones(simd.BLOCK, np.float32), terms[0], floor, bounds[b]
        )
    return bounds.ravel(), masks


@pytest.mark.parametrize("groups", [1, 38, 512])
@pytest.mark.parametrize("extreme", [False, True])
def test_dot_block(groups, extreme):
    random = np.random.default_rng(0)
    packed = random.integers(255 * extreme, 256, (2, groups, simd.BLOCK, 4), np.uint8)
    weights = random.integers(-127, -126 if extreme else 128, (dots.TILE, groups * dots.GROUP), np.int8)
    levels = np.concatenate([packed[1] & 15, packed[1] >> 4], axis=2).transpose(1, 0, 2).reshape(simd.BLOCK, -1)
    for sums in tile_sums(packed, 1, weights):
        np.testing.assert_array_equal(sums, weights.astype(int) @ levels.T)


@njit
def looked_up(nibbles, tables):
    out = np.empty(simd.BLOCK, np.float32)
    lookups.look_up_block(nibbles, 1, 0, tables, out)
    return out


@pytest.mark.parametrize(
    ("subvectors", "lowest", "highest"), [(8, 1, 127), (152, 127, 127), (152, 1, 1), (4096, 50, 84)]
)
def test_look_up_block(subvectors, lowest, highest):
    random = np.random.default_rng(0)
    nibbles = random.integers(0, 256, (2, subvectors, 16), np.uint8)
    tables = random.integers(lowest, highest + 1, (subvectors, 16), np.uint8)
    places = np.concatenate([nibbles[1] & 15, nibbles[1] >> 4], axis=1)
    expected = (np.take_along_axis(tables, places, axis=1).astype(int) - lookups.TABLE_ZERO).sum(axis=0)
    np.testing.assert_array_equal(looked_up(nibbles, tables), expected)


@pytest.mark.parametrize(("features", "instructions"), [("+neon", {"tbl"}), ("+neon,+dotprod", {"tbl", "sdot"})])
def test_the_primitives_compile_for_aarch64(features, instructions):
    triple, module = "aarch64-unknown-linux-gnu", ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [simd.I8.as_pointer()] * 4), "both")
    builder = ir.IRBuilder(function.append_basic_block())
    target = simd.Simd(builder, triple, features.split(","))

    def places(kind):
        return [builder.bitcast(argument, kind.as_pointer()) for argument in function.args]

    total, packed, *weights = map(builder.load, words := places(simd.Vector(simd.I32, target.lanes)))
    builder.store(target.multiply_add(total, target.nibbles(packed), weights), words[0])
    octets = places(simd.Vector(simd.I8, target.table_bytes))
    builder.store(target.look_up(*map(builder.load, octets[2:])), octets[1])
    builder.ret_void()
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    assembly = machine.emit_assembly(binding.parse_assembly(str(module)))
    assert {"tbl", "sdot"} & set(assembly.split()) == instructions


def test_the_rotation_is_the_one_that_stored_codebooks_were_learnt_under():
    rows = np.arange(6, dtype=np.float32)[None]
    codes.rotate_rows(rows)
    assert rows[0].tolist() == pytest.approx([0.0, -1.5, -4.25, 4.75, -1.25, -3.25])


@pytest.mark.parametrize("width", WIDTHS)
def test_rotation_keeps_dot_products(width):
    vectors = normal(5, width).astype(np.float64)
    rotated = vectors.copy()
    for row in rotated:
        codes.rotate(row, np.empty(width))
    np.testing.assert_allclose(rotated @ rotated.T, vectors @ vectors.T, atol=1e-9)


@pytest.mark.parametrize("width", WIDTHS)
def test_no_score_exceeds_its_bound(width):
    spikes = np.eye(width, dtype=np.float32)[:50]
    rows = units(np.concatenate([normal(200, width), normal(200, width) + 3, spikes, -spikes]))
    coded = ExactIndex.of_vectors(rows).coded
    for query in rows[::23]:
        weights, terms = codes.encode_queries(coded, query[None], 1)
        bounds, masks = upper_bounds(coded, weights, terms, np.float32(0.2))
        gaps = bounds[: len(rows)] - rows @ query
        assert gaps.min() > 0
        assert np.median(gaps) < 0.25, "a bound this loose would prune nothing"
        np.testing.assert_array_equal((masks[:, None] >> np.arange(simd.BLOCK) & 1).ravel(), bounds >= np.float32(0.2))


@pytest.mark.parametrize("width", WIDTHS[3:])
@pytest.mark.parametrize("count", [1, 2, 3, 70])
def test_code_scan_finds_the_true_best(width, count):
    rows = units(clustered(9001, width))
    queries = rows[:count].copy()
    best, finished = ExactIndex.of_vectors(rows).search_codes(queries, 5, SearchThreads(lambda: 2))
    assert finished.mean() > 0.5, "the float scan would pass for free"
    assert_best(Best(best.scores[finished], best.rows[finished]), (queries @ rows.T)[finished])


@pytest.mark.parametrize("k", [1, 10, 100, 5000])
def test_real_vectors(real_vectors, k):
    rows = units(real_vectors[1])
    queries = rows[::200].copy()
    assert_best(ExactIndex.of_vectors(real_vectors[1]).search(queries, k, SearchThreads(lambda: 2)), queries @ rows.T)


@pytest.mark.parametrize("metric", [Metric.COSINE, Metric.INNER_PRODUCT, Metric.L2])
def test_metrics_with_zero_and_equal_rows(metric):
    rows = clustered(9001, 64)
    rows[5], rows[100:120] = 0, rows[0]
    queries = rows[[0, 1, 2, 3]] + np.float32(0.01)
    products = queries @ rows.T
    table = {
        Metric.COSINE: np.where(rows.any(axis=1), queries @ units(rows).T, -np.inf),
        Metric.INNER_PRODUCT: products + rounding(64) * np.outer(*(np.linalg.norm(x, axis=1) for x in (queries, rows))),
        Metric.L2: -((rows - queries[:, None]) ** 2).sum(axis=2) / 2,
    }[metric]
    index = ExactIndex.of_vectors(rows, metric)
    best, finished = index.search_codes(queries, 25, SearchThreads())
    assert finished.all()
    assert_best(best, table)
    assert_best(index.search(queries, 9000, SearchThreads()), table)


@pytest.mark.parametrize("k", [3, 2000])
def test_subsets_and_masks(k):
    rows = units(clustered(20_000, 40))
    index, queries = ExactIndex.of_vectors(rows), rows[:9].copy()
    chosen = np.random.default_rng(0).permutation(len(rows))[:7001]
    assert_best(index.subset(chosen).search(queries, k, SearchThreads()), queries @ rows[chosen].T)
    table = queries @ rows.T
    table[:, :5000] = -np.inf
    assert_best(index.without(np.arange(5000)).search(queries, k, SearchThreads()), table)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_fewer_rows_than_k(count):
    best = ExactIndex.of_vectors(normal(count, 4)).search(normal(2, 4), 5, SearchThreads())
    assert np.sort(best.rows).tolist() == [[-1] * (5 - count) + list(range(count))] * 2


def test_gives_way_to_the_float_scan_where_nothing_is_pruned():
    rows, queries = units(normal(5000, 2048)), units(normal(9, 2048, seed=1))
    index = ExactIndex.of_vectors(rows)
    assert not index.search_codes(queries, 10, SearchThreads())[1].any()
    for some in (queries, queries[:1]):
        assert_best(index.search(some, 10, SearchThreads()), some @ rows.T)


@pytest.mark.parametrize("width", WIDTHS)
def test_products(width):
    query, rows = normal(1, width, seed=1), units(normal(33, width))
    np.testing.assert_allclose(scores.products(query, rows), query @ rows.T, atol=1e-4)


def test_cosines_and_lengths():
    vectors = normal(50, 300) * np.float32(1e12)
    rows = np.arange(50)
    wide = vectors.astype(np.float64)
    assert (scores.cosines(vectors, rows, vectors, rows) == 1).all()
    expected = (units(wide) * units(wide[::-1])).sum(axis=1)
    np.testing.assert_allclose(scores.cosines(vectors, rows, vectors, rows[::-1].copy()), expected, atol=1e-7)
    np.testing.assert_allclose(scores.normalize(vectors)[0], units(wide), atol=1e-7)
    np.testing.assert_allclose(scores.normalize(vectors)[1], np.linalg.norm(wide, axis=1), rtol=1e-6)


def test_a_threads_shares_work_and_stops_when_cancelled():
    both_working = threading.Barrier(2, timeout=10)
    SearchThreads(lambda: 2).run([both_working.wait] * 2)
    threads, done = SearchThreads(), []
    with pytest.raises(SearchCancelled):
        threads.run([threads.cancelled.set, lambda: done.append(True)])
    assert not done


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_on_older_cpus(features, tmp_path):
    if features and not binding.get_host_cpu_features().get("avx2"):
        pytest.skip("this CPU cannot run AVX2")
    older = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", __file__, "-q", "-k", "not older and not real_vectors"]
    result = subprocess.run(command, env=os.environ | older, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    machine_code = b"".join(path.read_bytes() for path in tmp_path.rglob("scan.scan-*.nbc"))
    assert machine_code
    assert b"vpdpbusd" not in machine_code
    assert (b"avx2.pmadd" in machine_code) == bool(features)
