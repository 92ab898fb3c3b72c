"""The approximate indexes, by the name that users give."""

from weproxy.index.approximate import ApproximateIndex
from weproxy.index.quantized import IvfadcIndex, PqIndex
from weproxy.index.signed import BitsIndex, LshIndex

KINDS: dict[str, type[ApproximateIndex]] = {"pq": PqIndex, "ivfadc": IvfadcIndex, "lsh": LshIndex, "bits": BitsIndex}
