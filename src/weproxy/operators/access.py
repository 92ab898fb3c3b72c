"""From the planner's choice to the index that serves it."""

from weproxy.index.approximate import Effort
from weproxy.index.keyed import IndexScan
from weproxy.operators.snapshot import MirrorSnapshot
from weproxy.planner.searches import AccessPath


def index_scan(path: AccessPath, snapshot: MirrorSnapshot) -> IndexScan | None:
    """None for the exact scan, and for an index that is no longer there."""
    indexes = path.index and snapshot.follower.indexes.serving(path.index, snapshot.mirror.base)
    return IndexScan(indexes, Effort(path.probes, path.verify, path.is_batched)) if indexes else None
