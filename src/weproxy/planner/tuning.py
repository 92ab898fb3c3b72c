"""What a call or a context asks of a search."""

import struct
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, get_args

PlanName = Literal["exact", "pq", "ivfadc", "lsh", "bits"]
PLAN_NAMES: tuple[str, ...] = get_args(PlanName)


@dataclass(frozen=True)
class Tuning:
    recall: float | None = None
    plan: str | None = None
    probes: int | None = None
    verify: int | None = None

    @property
    def is_exact(self) -> bool:
        return self.plan == "exact" or self.recall == 1 or (self.plan is None and self.recall is None)

    @property
    def key(self) -> str:
        """As `weproxy.tuning` writes it. Answers are filed under it, so that no call gets those meant for another."""
        parts = (self.recall and struct.pack(">d", self.recall).hex(), self.plan, self.probes, self.verify)
        return "" if parts.count(None) == 4 else "".join(f"/{'' if part is None else part}" for part in parts)

    def under(self, contexts: Collection["Tuning"]) -> "Tuning":
        """A call's recall or plan replaces its contexts'. Where those disagree, the highest recall alone counts."""
        if self.recall is not None or self.plan is not None:
            return self
        if len(set(contexts)) == 1:
            ruled = next(iter(contexts))
        else:
            ruled = Tuning(max(1.0 if context.plan == "exact" else context.recall or 1.0 for context in contexts))
        return replace(
            ruled, probes=self.probes or ruled.probes, verify=ruled.verify if self.verify is None else self.verify
        )


@lru_cache(maxsize=256)
def read_tuning(key: str) -> Tuning:
    _, recall, plan, probes, verify = (key or "////").split("/")
    return Tuning(
        struct.unpack(">d", bytes.fromhex(recall))[0] if recall else None,
        plan or None,
        *(int(count) if count else None for count in (probes, verify)),
    )
