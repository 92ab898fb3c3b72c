"""A model's files, wherever they are kept."""

import hashlib
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from weproxy.models.model import UnusableModel

Config = TypeVar("Config", bound=BaseModel)


class Files(ABC):
    @abstractmethod
    def find(self, name: str) -> Path | None:
        """Where the file is on this machine, if the model has it."""

    @abstractmethod
    def revision(self) -> str:
        """Covers all that has been asked for so far."""

    def original(self) -> "Files | None":
        """The model that this one was exported from, if that has the files of sentence-transformers."""
        return None

    def read(self, name: str, form: type[Config]) -> Config:
        """A JSON file. One that is missing gives the form's defaults."""
        path = self.find(name)
        try:
            return form.model_validate_json(path.read_bytes()) if path else form()
        except ValidationError as error:
            raise UnusableModel(f"its {name} is not valid; repair it, or fetch the model again") from error


class Folder(Files):
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise UnusableModel("its folder does not exist on this machine; copy it there, or correct the path")
        self._path = path
        self._used: set[str] = set()

    def find(self, name: str) -> Path | None:
        path = self._path / name
        if not path.is_relative_to(self._path) or ".." in Path(name).parts or not path.is_file():
            return None
        self._used.add(name)
        return path

    def revision(self) -> str:
        """The same for a copy in another place."""
        digest = hashlib.sha256()
        for name in sorted(self._used):
            with (self._path / name).open("rb") as file:
                digest.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:40]
