"""Approximate search on one thread: weproxy's indexes beside other libraries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import rabitqlib
import scann
from matplotlib import rc_context
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from bench.measure import duration, in_turns, recall, report, report_speedup, seconds, time_at, trained, units_of
from weproxy.index.approximate import Effort
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads

K = 10
TARGETS = {  # at least so many times as fast as the best of a family, on the words, at recalls of 0.9, 0.95 and 0.99
    ("one query", "faiss"): (1.4, 1.4, 1.1),
    ("batches of 1,000", "faiss"): (1.0, 1.1, 1.1),
    ("one query", "SymphonyQG"): (None, 1.0, None),
}
ON_SENTENCES = {("one query", "SymphonyQG"): (None, 0.67, None)}
MODES, RECALLS = ("one query", "batches of 1,000"), (0.9, 0.95, 0.99)
AIMS = (0.85, 0.9, 0.93, 0.95, 0.97, 0.985, 0.991, 0.996)
CANDIDATES = (16, 24, 36, 54, 80, 130, 250)
PLOT = Path(__file__).parents[1] / "docs" / "recall-speed.svg"


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    tuned: Callable  # from probes and candidates to a function from queries to rows
    most_probes: int
    candidates: Sequence[int] = CANDIDATES


def run(words, sentences):
    _draw({"words": _race("words", words, TARGETS), "sentences": _race("sentences", sentences, ON_SENTENCES)})


def _race(label, vectors, targets):
    """Returns each contender's recalls and times for one query."""
    units = units_of(vectors)
    held_out = np.random.default_rng(1).choice(len(units), 2000, replace=False)
    (tuning, timed), rows = np.split(units[held_out], 2), np.delete(units, held_out, axis=0)
    exact = ExactIndex.of_vectors(rows)
    tuning_truth, truth = (exact.search(queries, K, SearchThreads()).rows for queries in (tuning, timed))
    contenders, curves = [], {}
    for build in (partial(_ours, exact), *(partial(peer, rows) for peer in (_faiss, _scann, _rabitq, _symphony))):
        built = seconds(lambda build=build: contenders.extend(build()))
        report(f"{label}: building {contenders[-1].name.split(',')[0]}, on all cores", duration(built), "", "")
    with threadpool_limits(1):
        settings = {contender: _settings(contender, tuning, tuning_truth) for contender in contenders}
        for mode in MODES:
            search_all = _one_by_one if mode == "one query" else lambda search, queries: search(queries)
            frontier = [
                (contender, _fastest(contender, options, search_all, tuning))
                for contender in contenders
                for options in settings[contender]
            ]
            runs = [partial(_run, contender, setting, search_all, timed) for contender, setting in frontier]
            times = in_turns(5, *(lambda _, run=run: run() for run in runs))
            curves[mode] = points = {contender.name: ([], []) for contender in contenders}
            for (contender, _), run, time in zip(frontier, runs, times, strict=True):
                points[contender.name][0].append(recall(run(), truth))
                points[contender.name][1].append(time / len(timed))
            for place, wanted in enumerate(RECALLS):
                times = {name: time_at(wanted, *curve) for name, curve in points.items()}
                ours = times.pop(contenders[0].name)
                for family in dict.fromkeys(name.split(",")[0] for name in times):
                    best = min(time for name, time in times.items() if name.startswith(family))
                    at_least = targets.get((mode, family), [None] * len(RECALLS))[place]
                    report_speedup(f"{label}: {mode}, recall {wanted}", ours, family, best, at_least)
    return curves[MODES[0]]


def _ours(exact):
    (index, _), threads = trained("ivfadc", exact), SearchThreads()

    def tuned(probes, candidates):
        effort = Effort(probes, candidates)
        return lambda queries: index.search(exact, queries, K, effort, threads).rows

    yield Contender("weproxy ivfadc", tuned, index.most_probes // 2)


def _faiss(rows):
    width, fewer = rows.shape[1], 2 ** round(np.log2(2 * np.sqrt(len(rows))))
    codes = f"PQ{width // 2}x4fs"
    for rotation, lists, residual in (("", fewer, ""), (f"RR{width},", 2 * fewer, "r")):
        index, name = _filled(f"{rotation}IVF{lists},{codes}{residual},RFlat", rows), f"faiss, {lists:,} lists"
        yield Contender(name, partial(_tuned_lists, index), lists // 2)
        # Ranking the centroids in floats is a good part of a short search.
        copy = faiss.clone_index(index)
        inner = faiss.extract_index_ivf(copy)
        quantizer = _filled(f"{codes},RFlat", inner.quantizer.reconstruct_n())
        quantizer.k_factor = 1.5
        quantizer.this.disown()  # the copy frees it
        inner.quantizer = quantizer
        yield Contender(f"{name}, fast quantizer", partial(_tuned_lists, copy), lists // 2)


def _scann(rows):
    leaves = round(3 * np.sqrt(len(rows)))
    builder = scann.scann_ops_pybind.builder(rows, K, "dot_product")
    builder = builder.tree(leaves, 10, training_sample_size=150_000, spherical=True, quantize_centroids=True)
    index = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(100).build()

    def search(probes, candidates, queries):
        if len(queries) == 1:
            return [index.search(queries[0], K, candidates, probes)[0]]
        return index.search_batched(queries, K, candidates, probes)[0]

    yield Contender("ScaNN", lambda *setting: partial(search, *setting), leaves // 2)


def _rabitq(rows):
    """The method of VectorChord's index."""
    lists = round(3 * np.sqrt(len(rows)))
    index = rabitqlib.IvfIndex(rows.shape[1], lists, metric="ip", seed=0)
    index.add(rows, num_threads=0)
    yield Contender(
        "RaBitQ IVF", lambda probes, _: lambda queries: index.search(queries, K, probes)[0], lists // 2, [0]
    )


def _symphony(rows):
    for degree in (32, 64):
        index = rabitqlib.SymqgIndex(rows.shape[1], max_degree=degree, metric="ip", seed=0)
        index.add(rows, num_threads=0)
        yield Contender(f"SymphonyQG, degree {degree}", partial(_tuned_graph, index), 2048, [0])


def _filled(recipe, rows):
    index = faiss.index_factory(rows.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    index.add(rows)
    return index


def _tuned_lists(index, probes, candidates):
    faiss.extract_index_ivf(index).nprobe, index.k_factor = probes, candidates / K
    return lambda queries: index.search(queries, K)[1]


def _tuned_graph(index, probes, _):
    return lambda queries: index.search(queries, K, probes)[0]


def _settings(contender, queries, truth):
    """For each aim that it reaches: each number of candidates with the probes that it needs."""
    probes, options = np.geomspace(4, contender.most_probes, 8).round().astype(int), {}
    for candidates in contender.candidates:
        recalls = [recall(contender.tuned(int(count), candidates)(queries), truth) for count in probes]
        for aim in (aim for aim in AIMS if aim <= max(recalls)):
            options.setdefault(aim, []).append((round(time_at(aim, recalls, probes)), candidates))
    return list(options.values())


def _fastest(contender, options, search_all, queries):
    some = queries[:200] if search_all is _one_by_one else queries
    runs = [partial(_run, contender, setting, search_all, some) for setting in options[:6]]
    return options[np.min([[seconds(run) for run in runs] for _ in range(2)], axis=0).argmin()]


def _run(contender, setting, search_all, queries):
    return search_all(contender.tuned(*setting), queries)


def _one_by_one(search, queries):
    return [search(queries[number : number + 1])[0] for number in range(len(queries))]


def _draw(curves):
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, (label, points) in zip(figure.subplots(1, 2), curves.items(), strict=True):
        for name, (recalls, times) in points.items():
            order, style = np.argsort(recalls), {"color": "black", "lw": 2.2} if "weproxy" in name else {"lw": 1}
            axes.plot(np.array(recalls)[order], 1 / np.array(times)[order], marker=".", label=name, **style)
        axes.set(title=label, xlabel="recall of the top 10", xscale="logit", yscale="log")
        axes.set_xticks(ticks := [0.85, 0.9, 0.95, 0.98, 0.99, 0.995], map(str, ticks))
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.3, which="major")
    figure.axes[0].set_ylabel("single queries a second, on one thread")
    figure.axes[0].legend(fontsize="small", loc="lower left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "weproxy"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
