"""The proxy's settings. conf/weproxy.toml explains each."""

import os
import tomllib
from collections.abc import Mapping
from ipaddress import ip_network
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import platformdirs
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyNetwork, ValidationError, model_validator

from weproxy.errors import UserError, did_you_mean
from weproxy.index.threads import CORES
from weproxy.models.settings import ModelSettings
from weproxy.sql.functions import FUNCTIONS

Model = TypeVar("Model", bound=BaseModel)

FIXED_AT_START = (
    "listen",
    "socket_folder",
    "metrics",
    "console",
    "workers",
    "cache",
    "max_own_connections",
    "filter_megabytes",
)
_PATHS = ("rules", "cache", "socket_folder", "tls_certificate", "tls_key")


def host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:6543")
    return host.strip("[]"), int(port)


def _checked_address(address: str) -> str:
    host_and_port(address)
    return address


def _checked_function(name: str) -> str:
    if name.lower() not in FUNCTIONS:
        raise ValueError(f"weproxy has no function {name!r}; it has {', '.join(sorted(FUNCTIONS))}")
    return name.lower()


Address = Annotated[str, AfterValidator(_checked_address)]
FunctionName = Annotated[str, AfterValidator(_checked_function)]
Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    database: str = Field(default="", repr=False)
    backend: str | None = Field(default=None, repr=False)
    rules: Path | None = None
    auto_attach: tuple[str, ...] = ()
    take_over: frozenset[FunctionName] = frozenset()
    shadow: Annotated[float, Field(gt=0, le=1)] | None = None
    models: Mapping[str, ModelSettings] = {}
    always_accelerate: bool = False
    filter_megabytes: Annotated[int, Field(ge=0)] = 256
    cache: Path = Field(default_factory=lambda: platformdirs.user_cache_path("weproxy") / "mirrors")

    listen: Address = "127.0.0.1:6543"
    socket_folder: Path | None = None
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    require_tls: bool = True
    allowed_networks: tuple[IPvAnyNetwork, ...] = (ip_network("0.0.0.0/0"), ip_network("::/0"))
    trust_clients: bool = False
    address_in_application_name: bool = False

    max_clients: Count = 5000
    max_own_connections: Annotated[int, Field(ge=3)] = 8
    login_timeout: Seconds = 60
    drain_timeout: Seconds = 30
    sleep_after: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 60
    workers: Annotated[int, Field(ge=1, le=256)] = 1
    threads: Count = CORES

    metrics: Address | None = None
    console: Address | None = None
    console_hosts: tuple[str, ...] = ()
    log_format: Literal["logfmt", "json"] = "logfmt"
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @model_validator(mode="after")
    def _has_a_certificate_where_needed(self) -> Self:
        if not self.tls_certificate and (self.tls_key or (self.require_tls and "require_tls" in self.model_fields_set)):
            raise ValueError("tls_key and require_tls = true need a tls_certificate")
        return self


def read_settings(file: Path | None, **options: object) -> Settings:
    """Options that are not None win over the file. The file's paths count from its own folder."""
    values = read_toml(file) if file else {}
    for key in _PATHS:
        if file and isinstance(values.get(key), str):
            values[key] = file.parent / os.path.expanduser(values[key])  # noqa: PTH111  (Path's may raise)
    given = {key: value for key, value in options.items() if value is not None}
    return validated(Settings, values | given, str(file or "options"))


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{file}: this is not UTF-8 text; save it as UTF-8") from error
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error


def read_toml(file: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(file))
    except tomllib.TOMLDecodeError as error:
        raise UserError(f"{file}: {error}") from error


def validated(model: type[Model], values: dict[str, Any], source: str) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        complaints = (
            (
                source,
                ".".join(map(str, fault["loc"])),
                _complaint(model, fault),
            )
            for fault in error.errors()
        )
        # Not chained: pydantic's own message quotes the values, and one may hold a password.
        raise UserError("\n".join(": ".join(filter(None, parts)) for parts in complaints)) from None


def _complaint(model: type[BaseModel], fault: Mapping[str, Any]) -> str:
    if fault["type"] != "extra_forbidden":
        return str(fault["msg"]).removeprefix("Value error, ")
    whole = model.model_json_schema()
    tables = whole.get("$defs", {}).values() if len(fault["loc"]) > 1 else [whole]
    return "unknown key" + did_you_mean(fault["loc"][-1], [key for table in tables for key in table["properties"]])
