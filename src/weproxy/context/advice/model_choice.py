"""Which model the advisor may run."""

from collections.abc import Mapping
from dataclasses import dataclass

from weproxy.index.threads import SearchThreads
from weproxy.models.loading import load_model
from weproxy.models.model import Model, ModelError
from weproxy.models.settings import ModelSettings

USUAL_MODEL = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class ModelChoice:
    named: str | None  # by the operator
    configured: Mapping[str, ModelSettings]
    threads: SearchThreads

    def load(self, own: str | None, revisions: Mapping[str, str]) -> Model:
        """The named model, or else the context's own, or else the usual one. Raises ModelError."""
        name = self.named or own or USUAL_MODEL
        # A trial sends other columns than those that the rule has named.
        if not self.named and name in self.configured and self.configured[name].url:
            raise ModelError(f'model "{name}" is an endpoint, which gets texts only if --model names it')
        return load_model(name, self.configured, revisions.get(name))
