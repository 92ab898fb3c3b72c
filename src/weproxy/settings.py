"""The proxy's settings. conf/weproxy.toml explains each."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, TypeVar

import platformdirs
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from weproxy.errors import UserError
from weproxy.index.crew import CORES

Model = TypeVar("Model", bound=BaseModel)


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    database: str = Field("", repr=False)
    listen: str = "127.0.0.1:6543"
    rules: Path | None = None
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("weproxy") / "mirrors")
    threads: Annotated[int, Field(ge=1)] = CORES
    trust_clients: bool = False

    @field_validator("listen")
    @classmethod
    def _has_host_and_port(cls, listen: str) -> str:
        host, _, port = listen.rpartition(":")
        if not host or not port.isdecimal() or int(port) > 65535:
            raise ValueError("write HOST:PORT, such as 127.0.0.1:6543")
        return listen

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)


def read_settings(file: Path | None, **options: object) -> Settings:
    """Options that are not None win over the file. The file's paths count from its own folder."""
    values = read_toml(file) if file else {}
    for key in ("rules", "cache"):
        if file and isinstance(values.get(key), str):
            values[key] = file.parent / Path(values[key]).expanduser()
    given = {key: value for key, value in options.items() if value is not None}
    return validated(Settings, values | given, str(file or "options"))


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UserError(f"{file}: this is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file}: {error}") from error


def validated(model: type[Model], values: dict[str, Any], source: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        complaints = (
            f"{source}: {'.'.join(map(str, fault['loc']))}: "
            + ("unknown key" if fault["type"] == "extra_forbidden" else fault["msg"].removeprefix("Value error, "))
            for fault in error.errors()
        )
        raise UserError("\n".join(complaints)) from error
