"""Timing, and the lines of the report."""

import statistics
import time

import numpy as np

from weproxy.demo import downloads
from weproxy.formats import open_vectors
from weproxy.index import calibration
from weproxy.index.building import quietly
from weproxy.index.keyed import KeyedIndex, Part
from weproxy.index.kinds import KINDS

missed = []


def real_vectors():
    with open_vectors(downloads.word_vectors()) as source:
        batches = list(source.batches())
    return [word for batch in batches for word in batch.words], np.concatenate([batch.vectors for batch in batches])


def units_of(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def in_turns(rounds, *contenders):
    """Each contender's median time. They take turns, so that a noisy spell hits all. Each gets the round's number."""
    times = [[seconds(lambda: contender(turn)) for contender in contenders] for turn in range(rounds)]  # noqa: B023
    return [statistics.median(column) for column in zip(*times, strict=True)]


def report(work, ours, peer, result, target="", is_met=True):
    if not is_met:
        missed.append(work)
    print(f"| {work} | {ours} | {peer} | {result} | {target}{'' if is_met else ' MISSED'} |", flush=True)


def report_speedup(work, ours, peer_name, peer, at_least=None):
    ratio = peer / ours
    target = f"{at_least}x" if at_least else ""
    report(work, duration(ours), f"{peer_name}: {duration(peer)}", f"{ratio:.2f}x", target, ratio >= (at_least or 0))


def duration(time_taken):
    return f"{time_taken:.2f} s" if time_taken >= 1 else f"{time_taken * 1000:.3g} ms"


def trained(kind, exact):
    """One of weproxy's indexes, as `weproxy index` would train and encode it, and the rows that it has not seen."""
    index_type, rows = KINDS[kind], KeyedIndex([Part(exact)])
    model, split = calibration.train(index_type, rows, calibration.parameters_for(index_type, rows, {}), quietly)
    return index_type.encode(model, exact.coded.units, quietly), split


def recall(found, truth):
    return np.mean([len(set(some) & set(true)) / len(true) for some, true in zip(found, truth, strict=True)])


def time_at(wanted, recalls, times):
    """The time at a recall between those measured, on logarithmic scales of time and of misses."""
    order = np.argsort(recalls)
    misses = -np.log(1 - np.minimum(np.array(recalls)[order], 0.9999))
    return float(np.exp(np.interp(-np.log(1 - wanted), misses, np.log(times)[order], right=np.inf)))
