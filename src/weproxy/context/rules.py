"""Read rule files, and write their values."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, model_validator

from weproxy.context.descriptions import read_description
from weproxy.errors import UserError
from weproxy.planner.tuning import PlanName
from weproxy.settings import read_toml, validated

FOR_WORDS = frozenset({"match", "language", "aliases", "sense", "min_similarity", "min_certainty"})
FOR_WORD_VECTORS = frozenset({"space", "match", "language", "aliases", "sense"})

_FOLDER = re.compile(r"[/~]|\.\.?(/|$)")

Step = Literal["exact", "phrase", "case", "words"]
OneOrMore = Annotated[list[str], BeforeValidator(lambda given: [given] if isinstance(given, str) else given)]


def _checked_description(text: str) -> str:
    read_description(text)
    return text


class Context(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    space: OneOrMore = []  # if empty, the space of its attached column
    model: str | None = Field(None, min_length=1)
    describe: Annotated[str, AfterValidator(_checked_description)] | None = None
    columns: list[str] = []
    match: list[Step] = Field(["exact", "phrase", "case", "words"], min_length=1)
    language: str = "english"
    recall: float = Field(1.0, gt=0, le=1)
    plan: Literal[PlanName, "postgres"] | None = None
    probes: int | None = Field(None, ge=1, lt=2**63)
    verify: int | None = Field(None, ge=0, lt=2**63)
    min_similarity: float | None = Field(None, ge=-1, le=1)
    min_certainty: float | None = Field(None, ge=0, lt=1)
    sense: OneOrMore = []
    aliases: dict[str, str] = {}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.model and (others := sorted(self.model_fields_set & FOR_WORD_VECTORS)):
            raise ValueError(f"{others[0]} is for word vectors, and this context has a model; leave out one of the two")
        if self.describe and not (self.model and self.columns):
            raise ValueError("describe needs a model, and columns whose rows it describes")
        if self.plan == "postgres" and "recall" in self.model_fields_set:
            raise ValueError("the plan postgres cannot promise a recall; leave out one of the two")
        is_approximate = self.plan not in ("exact", "postgres") and (self.plan is not None or self.recall < 1)
        if not is_approximate and (self.probes is not None or self.verify is not None):
            raise ValueError("probes and verify need a recall below 1, or the plan of an index")
        if self.plan not in (None, "exact") and self.recall == 1 and "recall" in self.model_fields_set:
            raise ValueError(f"the plan {self.plan} cannot promise recall 1; leave out one of the two")
        return self


class RuleFile(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    context: dict[Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")], Context] = {}


@dataclass(frozen=True)
class Rule:
    file: Path
    name: str
    context: Context

    def error(self, key: str, problem: object) -> UserError:
        return UserError(f"{self.file}: context.{self.name}.{key}: {problem}")


def rule_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*.[tT][oO][mM][lL]") if not path.name.startswith("."))


def read_rules(folder: Path) -> list[Rule]:
    if not (files := rule_files(folder)):  # more likely a wrong path than the wish to prune every context
        raise UserError(f"{folder} is not a folder with .toml files")
    rules: dict[str, Rule] = {}
    for file in files:
        for name, context in validated(RuleFile, read_toml(file), str(file)).context.items():
            if name in rules:
                raise UserError(f"{file}: context.{name} is also defined in {rules[name].file}")
            if context.model and _FOLDER.match(context.model):
                context.model = os.path.abspath(file.parent / os.path.expanduser(context.model))  # noqa: PTH100, PTH111
            rules[name] = Rule(file, name, context)
    return list(rules.values())


def as_toml(value: object) -> str:
    """A text, a number or a list of them as TOML, escaped so that a terminal shows it as it is."""
    return printable(json.dumps(value, ensure_ascii=False))


def printable(text: str) -> str:
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in text)
