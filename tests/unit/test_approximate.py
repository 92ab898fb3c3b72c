"""The approximate indexes in process, against numpy."""

import numpy as np
import pytest

from tests.support.vectors import clustered, normal, units
from weproxy.index.approximate import Effort
from weproxy.index.arrays import aligned
from weproxy.index.building import quietly
from weproxy.index.exact import NO_MASK, ExactIndex
from weproxy.index.keyed import IndexScan, KeyedIndex, Part
from weproxy.index.kinds import KINDS
from weproxy.index.lifted import L2Index, ProductIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels import quantizing, shortlists
from weproxy.kernels.simd import BLOCK

FORMS = {
    "pq": ("pq", {}),
    "ivfadc": ("ivfadc", {}),
    "classic pq": ("pq", {"centroids": 300, "subvectors": 30}),
    "classic ivfadc": ("ivfadc", {"centroids": 64, "subvectors": 43, "lists": 50}),
    "lsh": ("lsh", {}),
    "bits": ("bits", {}),
}
ALL = Effort(probes=10**6, verify=10**6)


def built(rows, kind, options):
    exact, index_type = ExactIndex.of_vectors(rows), KINDS[kind]
    parameters = index_type.parameters(*rows.shape, options)
    model = index_type.train(np.random.default_rng(0).permutation(exact.coded.units), parameters, quietly)
    return index_type.encode(model, exact.coded.units, quietly), exact


@pytest.fixture(scope="module")
def rows(real_vectors):
    return units(real_vectors[1][:5001])


@pytest.fixture(scope="module", params=FORMS)
def pair(request, rows):
    return built(rows, *FORMS[request.param])


def recall(found, table):
    k = found.shape[1]
    return (np.take_along_axis(table, found, axis=1) >= np.sort(table, axis=1)[:, -k, None] - 1e-6).mean()


def test_more_effort_finds_more_and_scores_are_true(pair, rows):
    (index, exact), queries = pair, rows[::50].copy()
    table, recalls = queries @ rows.T, []
    for effort in (Effort(1, 0), Effort(16, 100), ALL):
        best = index.search(exact, queries, 5, effort, SearchThreads(lambda: 2))
        is_found = best.rows >= 0
        true_scores = np.take_along_axis(table, best.rows, axis=1)
        np.testing.assert_allclose(best.scores[is_found], true_scores[is_found], atol=1e-5)
        assert (best.scores[:, :-1] >= best.scores[:, 1:]).all()
        recalls.append(recall(best.rows, table))
    assert 0.3 < recalls[0] < 0.95 < recalls[1] <= recalls[2] == 1


def test_a_batch_finds_what_single_queries_do(pair, rows):
    (index, _), queries = pair, rows[:70].copy()
    together = index.candidates(queries, 20, Effort(4, is_batched=True))
    for query, estimates in zip(queries, together.scores, strict=True):
        alone = index.candidates(query[None], 20, Effort(4, is_batched=False))
        np.testing.assert_allclose(np.sort(alone.scores[0]), np.sort(estimates), atol=1e-5)


def test_subsets_and_masks_keep_the_estimates(pair, rows):
    (index, exact), query = pair, rows[:1].copy()

    def estimates(some, masked=NO_MASK):
        found = some.candidates(query, len(rows), ALL, masked)
        return {row: score for row, score in zip(found.rows[0].tolist(), found.scores[0], strict=True) if row >= 0}

    whole, chosen = estimates(index), np.random.default_rng(0).permutation(len(rows))[:777]
    assert len(whole) == len(rows)
    assert estimates(index.subset(chosen)) == {place: whole[row] for place, row in enumerate(chosen)}
    assert estimates(index, exact.without(chosen).coded.masked) == {
        row: whole[row] for row in whole.keys() - set(chosen)
    }
    merged = index.gather([(index.subset(chosen[:500]), np.arange(500)), (index, chosen[500:])], aligned)
    assert estimates(merged) == estimates(index.subset(chosen))
    assert estimates(index.subset(chosen[:0])) == {}


def lists_probed(index, queries, probes):
    found = index.candidates(queries, len(index.codes["slots"]), Effort(probes)).rows
    labels = np.searchsorted(index.codes["starts"], index.codes["slots"] // BLOCK, "right")
    return np.array([len(set(labels[some[some >= 0]])) for some in found])


def test_a_query_between_clusters_probes_more_lists_and_the_mean_is_as_asked(rows):
    order = np.random.default_rng(0).permutation(len(rows))
    (index, _), queries = built(rows[order[300:]], "ivfadc", {}), rows[order[:300]]
    counts = lists_probed(index, queries, 8)
    assert 4 <= counts.min() < 6 < 12 < counts.max() <= 17
    assert counts.mean() == pytest.approx(8, rel=0.25)
    assert lists_probed(index, units(normal(100, rows.shape[1])), 8).mean() > 1.3 * counts.mean()


def test_a_stored_model_without_gaps_and_a_set_probe_as_their_curves_were_measured(rows):
    index, _ = built(rows, "ivfadc", {})
    stored = type(index)({name: index.model[name] for name in ("centroids", "lengths", "book")}, index.codes)
    for fixed in (stored, index.subset(np.arange(len(rows)))):
        assert set(lists_probed(fixed, rows[::50].copy(), 8)) == {8}


@pytest.mark.parametrize("kind", [ProductIndex, L2Index])
def test_probes_are_the_mean_number_of_lists_where_lengths_count(real_vectors, kind):
    vectors = np.random.default_rng(0).permutation(real_vectors[1][:5300])
    model = kind.train(vectors[300:], kind.parameters(5000, 300, {}), quietly)
    index = kind.encode(model, vectors[300:], quietly)
    assert lists_probed(index, vectors[:300], 8).mean() == pytest.approx(8, rel=0.25)


def test_a_query_probes_the_same_rows_however_they_are_divided_among_segments(rows):
    (index, _), query = built(rows, "ivfadc", {}), rows[:1].copy()
    found = set()
    for some in np.array_split(np.argsort(rows @ rows[0]), 4):
        part = index.encode(index.model, rows[some], quietly).candidates(query, len(rows), Effort(8)).rows[0]
        found.update(some[part[part >= 0]].tolist())
    assert found == set(index.candidates(query, len(rows), Effort(8)).rows[0].tolist()) - {-1}


def test_product_estimates_have_no_bias(rows):
    index, _ = built(rows, "ivfadc", {})
    found = index.candidates(rows[100:101].copy(), len(rows), ALL)
    errors = found.scores[0] - rows[found.rows[0]] @ rows[100]
    assert abs(errors.mean()) < 0.005
    assert errors.std() < 0.02


@pytest.mark.parametrize("width", [1, 3, 65, 4096])
@pytest.mark.parametrize("kind", KINDS)
def test_any_width_with_many_equal_rows(kind, width):
    rows = units(clustered(300, width))
    rows[100:] = rows[0]
    index, exact = built(rows, kind, {})
    table = rows[:40] @ rows.T
    assert recall(index.search(exact, rows[:40].copy(), 3, ALL, SearchThreads()).rows, table) == 1
    assert recall(index.search(exact, rows[:40].copy(), 1, Effort(10**6, 30), SearchThreads()).rows, table) > 0.5


def test_a_query_that_its_lists_cannot_fill_is_searched_exactly(rows):
    index, exact = built(rows, "ivfadc", {})
    scan, keyed = IndexScan({"all": index}, Effort(probes=1)), KeyedIndex([Part(exact, None, "all")])
    assert recall(keyed.search(rows[:9].copy(), 1000, SearchThreads(), scan).rows, rows[:9] @ rows.T) == 1
    assert scan.fallbacks == 9


def test_bits_are_exact_on_two_valued_vectors_only(rows):
    signs = units(np.where(rows > 0, np.float32(1 / 3), np.float32(-1 / 3)))
    index, exact = built(signs, "bits", {})
    assert index.is_exact
    queries = np.concatenate([signs[:50], rows[:7]])
    scan = IndexScan({"all": index}, Effort(), must_be_exact=True)
    best = KeyedIndex([Part(exact, None, "all")]).search(queries, 10, SearchThreads(), scan)
    assert (recall(best.rows, queries @ signs.T), scan.fallbacks) == (1, 7)
    assert not type(index).encode(index.model, np.concatenate([signs, rows[:1]]), quietly).is_exact


@pytest.mark.parametrize("distinct", [1, 7, 10**6])
@pytest.mark.parametrize("length", [1, 50, 5000])
def test_a_shortlist_keeps_the_best_whatever_the_ties(distinct, length):
    estimates = np.floor(np.random.default_rng(0).random(3200, np.float32) * distinct) / np.float32(distinct)
    lists = shortlists.new_shortlists(1, length)
    for block, some in enumerate(estimates.reshape(-1, 32)):
        shortlists.add_block(lists, 0, block, some, int((some > lists.floors[0]) @ (1 << np.arange(32))))
    ((kept,), (places,)), count = shortlists.finished(lists), min(length, 3200)
    assert sorted(kept[:count]) == sorted(estimates)[-count:] == sorted(estimates[places[:count]])
    assert len(set(places[:count])) == count


def test_nearest_codes():
    rows, book = normal(300, 7), normal(3, 3, 20, seed=1)
    codes, agreement = quantizing.nearest_codes(rows, book)
    parts = np.pad(rows, [(0, 0), (0, 2)]).reshape(300, 3, 3, 1)
    np.testing.assert_array_equal(codes, ((parts - book) ** 2).sum(axis=1).argmin(axis=2))
    decoded = book[:, np.arange(3), codes].transpose(1, 0, 2)
    np.testing.assert_allclose(agreement, (parts[..., 0] * decoded).sum(axis=(1, 2)), atol=1e-5)
