"""From a model's name to the model."""

from collections.abc import Mapping

from weproxy.models.model import Model
from weproxy.models.settings import ModelSettings


def load_model(name: str, configured: Mapping[str, ModelSettings], revision: str | None = None) -> Model:
    """`name` is a key of `configured`, else an absolute folder, else a repository on the hub. Blocks."""
    raise NotImplementedError
