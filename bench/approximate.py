"""Approximate search alone, on one thread, beside faiss. It also draws docs/recall-speed.svg."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import faiss
import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

from bench.measure import in_turns, recall, report_speedup, seconds, time_at, trained, units_of
from weproxy.index.approximate import Effort
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads

K = 10
TARGETS = {"one query": {0.9: 1.4, 0.95: 1.4, 0.99: 1.1}, "batches of 1,000": {0.9: 1.0, 0.95: 1.1, 0.99: 1.1}}
AIMS = (0.85, 0.9, 0.93, 0.95, 0.97, 0.985, 0.991, 0.996)
CANDIDATES = (20, 30, 40, 60, 90, 130, 180, 250, 400)
PLOT = Path(__file__).parents[1] / "docs" / "recall-speed.svg"


@dataclass(frozen=True, eq=False)
class Contender:
    name: str
    tuned: Callable  # from probes and candidates to a function from queries to rows
    most_probes: int
    candidates: Sequence[int] = CANDIDATES


def run(vectors):
    units = units_of(vectors)
    held_out = np.random.default_rng(1).choice(len(units), 2000, replace=False)
    (tuning, timed), rows = np.split(units[held_out], 2), np.delete(units, held_out, axis=0)
    exact = ExactIndex.of_vectors(rows)
    tuning_truth, truth = (exact.search(queries, K, SearchThreads()).rows for queries in (tuning, timed))
    contenders, curves = [_ours(exact), *_peers(rows)], {}
    with threadpool_limits(1):
        settings = {contender: _settings(contender, tuning, tuning_truth) for contender in contenders}
        for mode, targets in TARGETS.items():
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
            for wanted, at_least in targets.items():
                (ours, _), *peers = ((time_at(wanted, *curve), name) for name, curve in points.items())
                report_speedup(f"{mode}, recall {wanted}", ours, *reversed(min(peers)), at_least)
    _draw(curves)


def _ours(exact):
    index, threads = trained("ivfadc", exact.coded.units), SearchThreads()

    def tuned(probes, candidates):
        effort = Effort(probes, candidates)
        return lambda queries: index.search(exact, queries, K, effort, threads).rows

    return Contender("weproxy ivfadc", tuned, index.most_probes)


def _peers(rows):
    for name, rotation, lists, residual in (
        ("1,024 lists", "", 1024, ""),
        ("2,048 lists, residuals", "RR300,", 2048, "r"),
    ):
        index = _filled(f"{rotation}IVF{lists},PQ150x4fs{residual},RFlat", rows)
        yield Contender(f"faiss {name}", partial(_tuned_lists, index), lists)
        # Ranking the centroids in floats is a good part of a short search.
        copy = faiss.clone_index(index)
        inner = faiss.extract_index_ivf(copy)
        quantizer = _filled("PQ150x4fs,RFlat", inner.quantizer.reconstruct_n())
        quantizer.k_factor = 1.5
        quantizer.this.disown()  # the copy frees it
        inner.quantizer = quantizer
        yield Contender(f"faiss {name}, fast quantizer", partial(_tuned_lists, copy), lists)
    graph = faiss.IndexHNSWFlat(rows.shape[1], 32, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efConstruction = 128
    graph.add(rows)
    yield Contender("faiss HNSW", partial(_tuned_graph, graph), 2048, [0])


def _filled(recipe, rows):
    index = faiss.index_factory(rows.shape[1], recipe, faiss.METRIC_INNER_PRODUCT)
    index.train(rows)
    index.add(rows)
    return index


def _tuned_lists(index, probes, candidates):
    faiss.extract_index_ivf(index).nprobe, index.k_factor = probes, candidates / K
    return lambda queries: index.search(queries, K)[1]


def _tuned_graph(index, probes, _):
    index.hnsw.efSearch = probes
    return lambda queries: index.search(queries, K)[1]


def _settings(contender, queries, truth):
    """For each aim that it reaches: each number of candidates with the probes that it needs."""
    probes, options = np.geomspace(8, contender.most_probes, 8).round().astype(int), {}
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
    for axes, (mode, points) in zip(figure.subplots(1, 2, sharey=True), curves.items(), strict=True):
        for name, (recalls, times) in points.items():
            order, style = np.argsort(recalls), {"color": "black", "lw": 2.2} if "weproxy" in name else {"lw": 1}
            axes.plot(np.array(recalls)[order], 1 / np.array(times)[order], marker=".", label=name, **style)
        axes.set(title=mode, xlabel="recall of the top 10", xscale="logit", yscale="log")
        axes.set_xticks(ticks := [0.85, 0.9, 0.95, 0.98, 0.99, 0.995], map(str, ticks))
        axes.tick_params(axis="x", which="minor", bottom=False, labelbottom=False)
        axes.grid(alpha=0.3, which="major")
    figure.axes[0].set_ylabel("queries a second, on one thread")
    figure.axes[0].legend(fontsize="small", loc="lower left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "weproxy"}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
