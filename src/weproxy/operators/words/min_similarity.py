"""The similarity below which a search's rules drop its results."""

import struct
from collections.abc import Hashable

from cachetools import LRUCache

from weproxy.operators.backend import Backend, Request
from weproxy.operators.describing import SessionState
from weproxy.operators.words.arguments import Batch

_known: LRUCache[Hashable, float] = LRUCache(1024)


async def least_similarity(batch: Batch, session_state: SessionState, backend: Backend) -> float | None:
    """What a certainty amounts to is for Postgres to say."""
    contexts = [session_state.contexts[name] for name in batch.contexts]
    if not any(context.has_min_certainty for context in contexts):
        return max((c.min_similarity for c in contexts if c.min_similarity is not None), default=None)
    if (key := (session_state.rules, batch.contexts, batch.digest)) not in _known:
        candidates = sum(1 for _ in batch.members) if batch.digest else "NULL"
        names = ",".join(f'"{name}"' for name in batch.contexts)  # a constraint keeps them plain
        query = f"SELECT weproxy.least_similarity('{{{names}}}', {candidates}), version FROM weproxy.rules_seen"
        ((floor, rules),) = await backend.fetch(Request.of(query))
        if floor is None or rules != session_state.rules.encode():  # an empty set, or a hint that will be void anyway
            return None
        (_known[key],) = struct.unpack(">f", floor)
    return _known[key]
