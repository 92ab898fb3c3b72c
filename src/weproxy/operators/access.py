"""From the planner's choice to the index that serves it."""

from weproxy.index.approximate import Effort
from weproxy.index.keyed import IndexScan
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner.searches import AccessPath


def index_scan(path: AccessPath, snapshot: MirrorSnapshot) -> IndexScan | None:
    """None for the exact scan, and for an index that is no longer there."""
    indexes = snapshot.follower.indexes
    if path.index is None or path.index not in indexes.facts(snapshot.mirror.base).indexes:
        return None
    index = indexes.intact_index(path.index)
    return IndexScan(index, Effort(path.probes, path.verify, path.is_batched)) if index else None
