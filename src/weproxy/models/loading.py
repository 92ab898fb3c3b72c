"""From a model's name to the model. The libraries are imported late, as most proxies never load one."""

import os
from collections.abc import Mapping
from pathlib import Path

from weproxy.models.model import Model, ModelError, UnusableModel
from weproxy.models.settings import ModelSettings


def load_model(
    name: str, configured: Mapping[str, ModelSettings], revision: str | None = None, threads_per_run: int = 1
) -> Model:
    """`name` is a key of `configured`, else an absolute folder, else a repository on the hub. Blocks.

    A model on the hub is loaded at `revision`, with no network if it is cached. The others ignore that.
    More `threads_per_run` make one text quicker. Many texts are quickest in batches side by side, on a thread each.
    """
    settings = configured.get(name)
    try:
        if settings and settings.url:
            from weproxy.models.endpoint import EndpointModel

            return EndpointModel(name, settings)
        return _onnx_model(name, settings, revision, threads_per_run)
    except UnusableModel as error:
        raise ModelError(f'model "{name}" cannot be loaded: {error}', str(error.__cause__ or "")) from error
    except OSError as error:
        raise ModelError(
            f'model "{name}" cannot be loaded: {error.strerror}; check the rights to its files, and the disk',
            str(error),
        ) from error


def _onnx_model(name: str, settings: ModelSettings | None, revision: str | None, threads_per_run: int) -> Model:
    from weproxy.models.files import Folder
    from weproxy.models.onnx_model import OnnxModel

    source = os.path.expanduser(settings.source) if settings and settings.source else name  # noqa: PTH111  (Path's may raise)
    if Path(source).is_absolute():
        return OnnxModel(name, Folder(Path(source)), settings, threads_per_run)

    from weproxy.models.hub import Repository

    return OnnxModel(name, Repository(source, revision), settings, threads_per_run)
