"""A model on the Hugging Face Hub, at one commit. Only the files that are asked for are downloaded."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub as hub
import yaml
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import disable_progress_bars
from pydantic import BaseModel, Field

from weproxy.models.files import Files
from weproxy.models.model import UnusableModel

_NO_ORIGINAL = "none"


class _NoSuchRepository(UnusableModel):
    pass


class _Origin(BaseModel):
    name: str = Field(default="", alias="_name_or_path")


class Repository(Files):
    """Its revision is the commit. An export's is COMMIT+COMMIT, as the original's files decide the vectors too."""

    def __init__(self, name: str, revision: str | None) -> None:
        commit, _, self._original_commit = (revision or "").partition("+")
        self._name = name
        if not sys.stderr.isatty():  # it is a log
            disable_progress_bars()
        with _explained(name):
            self._commit = hub.resolve_revision(name, revision=commit or None).resolved
            self._names = self._listing()

    def find(self, name: str) -> Path | None:
        if name not in self._names:
            return None
        with _explained(self._name):
            return Path(hub.hf_hub_download(self._name, name, revision=self._commit))

    def revision(self) -> str:
        return "+".join(filter(None, (self._commit, self._original_commit)))

    def original(self) -> Files | None:
        if self._original_commit == _NO_ORIGINAL or not (name := self._original_name()):
            return None
        try:
            original = Repository(name, self._original_commit)
        except _NoSuchRepository:  # what looked like a name was a path on the exporter's machine
            if self._original_commit:
                raise
            self._original_commit = _NO_ORIGINAL
            return None
        self._original_commit = original._commit
        return original if original.find("modules.json") else None

    def _listing(self) -> set[str]:
        """The cached listing is what tells, offline, a file that does not exist from one that was never fetched."""
        try:
            files = hub.get_cached_repo_tree(self._name, revision=self._commit)
        except errors.CachedRepoTreeNotFoundError:
            hub.snapshot_download(self._name, revision=self._commit, allow_patterns="config.json")
            files = hub.get_cached_repo_tree(self._name, revision=self._commit)
        return {file.path for file in files}

    def _original_name(self) -> str | None:
        card: dict[str, object] = {}
        if readme := self.find("README.md"):
            with suppress(ValueError, yaml.YAMLError):
                card = hub.metadata_load(readme) or {}
        if card.get("base_model_relation") in ("finetune", "adapter", "merge"):
            return None
        bases = card.get("base_model")
        base = bases[0] if isinstance(bases, list) and len(bases) == 1 else bases
        for name in (base, self.read("config.json", _Origin).name):
            if isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and name != self._name:
                return name
        return None


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise UnusableModel(f"{name} is gated; accept its terms on the hub, and set HF_TOKEN") from error
    except errors.HFValidationError as error:
        raise _NoSuchRepository(
            "it is not in the settings, an absolute folder or a name on the hub such as OWNER/MODEL; check the spelling"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise _NoSuchRepository(
            f"the hub has no {name}; check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UnusableModel(f"the hub no longer has that revision of {name}; embed the texts again") from error
    except (
        errors.RevisionResolutionError,
        errors.CachedRepoTreeNotFoundError,
        errors.LocalEntryNotFoundError,
        errors.OfflineModeIsEnabled,
        errors.HfHubHTTPError,
        httpx2.HTTPError,
    ) as error:
        raise UnusableModel(
            f"{name} is not cached, and the hub cannot be reached or refuses it; "
            "check the name and the network, or copy the model to a folder"
        ) from error
