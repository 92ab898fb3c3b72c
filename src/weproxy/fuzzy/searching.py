"""Running the kernels that search names: in batches, and with bounds on meaning where those pay."""

import threading
from functools import partial

import numpy as np

from weproxy.fuzzy.folding import LONGEST
from weproxy.index.arrays import aligned, frozen, slices, steps
from weproxy.index.exact import ExactIndex
from weproxy.index.threads import SearchThreads
from weproxy.kernels.codes import encode_rows
from weproxy.kernels.dots import GROUP, TILE
from weproxy.kernels.jit import Floats, Rows
from weproxy.kernels.matching import Corpus, Matches, Mode, match_names, meaning_ceilings, pair_names
from weproxy.kernels.rows import Coded
from weproxy.kernels.simd import BLOCK
from weproxy.kernels.similarity import MEANING

_NAMES_PER_BATCH = 8 * TILE
_NAMES_WORTH_CODES = 32  # on either side, as encoding a vector takes about as long as so many products
_FLOOR_FOR_SPELLING = MEANING + 0.05  # from here on, spelling alone rules out nearly every row


class Search:
    """For `count` names of a corpus among its first `rows`. Nothing less similar than `floor` is found."""

    def __init__(self, corpus: Corpus, count: int, rows: int, floor: float, threads: SearchThreads) -> None:
        self._corpus, self._rows, self._floor, self._threads = corpus, rows, floor, threads
        codes_pay = min(count, rows) >= _NAMES_WORTH_CODES and floor < _FLOOR_FOR_SPELLING and corpus.meanings.size
        self._coded = _encoded(corpus.meanings[:rows], threads) if codes_pay else None
        self._rooms: dict[int, Floats] = {}  # by thread, as fresh memory costs page faults

    def match(self, names: Rows, held: Matches, out: Matches, *, claims: bool) -> None:
        """See `match_names`. Names that claim their matches must take turns."""

        def run(names: Rows, floor: float, coded: Coded | None, mode: Mode) -> None:
            batches = (names[some] for some in slices(len(names), _NAMES_PER_BATCH))
            tasks = [partial(self._match, batch, floor, coded, held, mode, out) for batch in batches]
            for group in [[task] for task in tasks] if claims else [tasks]:
                self._threads.run(group)

        if self._coded and not claims:  # a close match is found without the codes, which take most of the time
            run(names, _FLOOR_FOR_SPELLING, None, Mode.TRY)
            names = names[out.partners[names] < 0]
        run(names, self._floor, self._coded, Mode.CLAIM if claims else Mode.FIND)

    def pairs(self, most: int) -> tuple[Rows, Floats] | None:
        """All that reach the floor, as (2, pairs) rows in no order, and their scores. None if there are too many."""
        found: list[tuple[Rows, Floats]] = []
        total, lock = 0, threading.Lock()

        def pair(some: slice) -> None:
            nonlocal total
            if total > most:
                return
            names, room = np.arange(some.start, some.stop), some.stop + _NAMES_PER_BATCH**2
            pairs, scores = np.empty((2, room), np.int64), np.empty(room, np.float32)
            ceilings, scratch = self._prepare(names, some.stop, self._coded)
            while len(names) and total <= most and not self._threads.cancelled.is_set():
                done, count = pair_names(self._corpus, names, ceilings, self._floor, pairs, scores, scratch)
                names, ceilings = names[done:], ceilings[done:]
                with lock:
                    found.append((pairs[:, :count].copy(), scores[:count].copy()))
                    total += count

        self._threads.run(partial(pair, some) for some in slices(self._rows, _NAMES_PER_BATCH))
        if total > most:
            return None
        return np.concatenate([part[0] for part in found], axis=1), np.concatenate([part[1] for part in found])

    def _match(self, names: Rows, floor: float, coded: Coded | None, held: Matches, mode: Mode, out: Matches) -> None:
        ceilings, scratch = self._prepare(names, self._rows, coded)
        while len(names) and not self._threads.cancelled.is_set():
            done = match_names(self._corpus, names, ceilings, floor, held, mode, out, scratch)
            names, ceilings = names[done:], ceilings[done:]

    def _prepare(self, names: Rows, rows: int, coded: Coded | None) -> tuple[Floats, Floats]:
        """The ceilings of a batch for so many rows, and this thread's room for the kernels."""
        if (thread := threading.get_ident()) not in self._rooms:
            self._rooms[thread] = np.empty((3, max(self._rows + BLOCK, 2 * LONGEST)), np.float32)
        meanings, ceilings = self._corpus.meanings[names], np.empty((len(names), -(-rows // BLOCK)), np.float32)
        if coded:
            meaning_ceilings(coded, meanings, ceilings)
        else:
            ceilings[:] = meanings.any(axis=1, keepdims=True)
        return ceilings, self._rooms[thread]


def _encoded(units: Floats, threads: SearchThreads) -> Coded:
    """Like `ExactIndex.of_units`, but in steps. The vectors are centred already."""
    (count, width), blocks = units.shape, -(-len(units) // BLOCK)
    codes = aligned((blocks, -(-width // GROUP), BLOCK, 4), np.uint8)
    code_terms, mean = aligned((blocks, 2, BLOCK), np.uint16), frozen(np.zeros(width, np.float32))
    reaches = []

    def encode(some: slice) -> None:
        reaches.append(encode_rows(frozen(units[: some.stop]), some.start, mean, codes, code_terms))

    threads.run(partial(encode, some) for some in steps(count, width))
    arrays = {"codes": codes, "code_terms": code_terms, "lengths": np.ones(blocks * BLOCK, np.float32)}
    return ExactIndex.of_arrays(max(reaches), False, units=units, mean=mean, **arrays).coded
