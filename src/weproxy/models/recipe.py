"""How a model wants to be run, as the files of sentence-transformers and transformers say."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from pydantic import BaseModel, ConfigDict, PositiveInt, RootModel

from weproxy.models.files import Files
from weproxy.models.model import Prompt, UnusableModel
from weproxy.models.pooling import MODES

_PROMPT_NAMES = {Prompt.QUERY: ("query",), Prompt.DOCUMENT: ("document", "passage", "corpus")}
_NO_LIMIT = 1_000_000  # transformers writes 1e30 for none


@dataclass(frozen=True)
class Recipe:
    max_tokens: int
    lower_case: bool
    prompts: dict[Prompt, str]
    pooling: list[str]
    pools_prompt: bool
    other_modules: list[str]  # those that only the graph itself can apply, such as Dense
    is_guessed: bool  # no file names the pooling


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        """The classes have moved between releases. One from another package keeps its whole name."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


class _Modules(RootModel[list[_Module]]):
    root: list[_Module] = []


class _Transformer(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False


class _Pooling(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        flags = {key.removeprefix("pooling_mode_") for key, is_set in (self.model_extra or {}).items() if is_set}
        return [mode for mode in MODES if flags & {mode, f"{mode}_token", f"{mode}_tokens"}] or ["mean"]


class _Prompts(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None

    def text(self, prompt: Prompt) -> str:
        names = [name for name in _PROMPT_NAMES[prompt] if name in self.prompts] or [self.default_prompt_name or ""]
        return next(filter(None, map(self.prompts.get, names)), "")


class _Tokenizer(BaseModel):
    model_max_length: float | None = None
    truncation_side: str = "right"


class _Network(BaseModel):
    max_position_embeddings: int | None = None
    architectures: list[str] | None = None
    is_causal: bool = True

    def usual_pooling(self) -> str:
        is_decoder = self.is_causal and any(name.endswith("ForCausalLM") for name in self.architectures or ())
        return "lasttoken" if is_decoder else "mean"


def read_recipe(own: Files) -> Recipe:
    files = own if own.find("modules.json") else own.original() or own
    modules = {module.kind: module for module in files.read("modules.json", _Modules).root}
    first = modules.get("Transformer", _Module(type="Transformer"))
    transformer = files.read(first.file("sentence_bert_config.json"), _Transformer)
    tokenizer = files.read(first.file("tokenizer_config.json"), _Tokenizer)
    network = own.read("config.json", _Network)
    prompts = files.read("config_sentence_transformers.json", _Prompts)

    pooling_file = modules["Pooling"].file("config.json") if "Pooling" in modules else "1_Pooling/config.json"
    if files.find(pooling_file):
        pooling = files.read(pooling_file, _Pooling)
    elif "Pooling" in modules:
        raise UnusableModel(f"it has no {pooling_file}; copy the whole model")
    else:
        pooling = _Pooling(pooling_mode=network.usual_pooling())
    if unknown := set(pooling.modes()) - MODES.keys():
        raise UnusableModel(f"its pooling, {min(unknown)}, is not supported; serve the model from an endpoint")
    if tokenizer.truncation_side != "right":
        raise UnusableModel("it reads the end of a long text, which is not supported; serve it from an endpoint")

    return Recipe(
        max_tokens=transformer.max_seq_length or _least(tokenizer.model_max_length, network.max_position_embeddings),
        lower_case=transformer.do_lower_case,
        prompts={prompt: prompts.text(prompt) for prompt in Prompt},
        pooling=pooling.modes(),
        pools_prompt=pooling.include_prompt,
        other_modules=[kind for kind in modules if kind not in ("Transformer", "Pooling", "Normalize")],
        is_guessed=not files.find(pooling_file),
    )


def _least(*limits: float | None) -> int:
    if known := [int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT]:
        return min(known)
    raise UnusableModel("no file says how many tokens it reads; set max_seq_length in its sentence_bert_config.json")
