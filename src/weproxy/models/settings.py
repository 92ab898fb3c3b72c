"""One `[models.NAME]` table of the proxy's settings."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, SecretStr, model_validator

_FOR_ANY_MODEL = {"source", "query_prompt", "document_prompt"}


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    query_prompt: str | None = None
    document_prompt: str | None = None

    source: Annotated[str, Field(min_length=1)] | None = None

    url: HttpUrl | None = Field(default=None, repr=False)
    model: str = ""
    key: SecretStr | None = None
    key_variable: str | None = None
    dimensions: Annotated[int, Field(ge=1)] | None = None
    revision: str = ""
    batch_size: Annotated[int, Field(ge=1, le=2048)] = 32  # OpenAI takes 2,048, Text Embeddings Inference 32
    max_characters: Annotated[int, Field(ge=1)] = 32_000  # about OpenAI's 8,192 tokens, in English
    timeout: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 30

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (self.source is None) == (self.url is None):
            raise ValueError("give either source, for a model on the hub or in a folder, or url, for an endpoint")
        if self.source and (others := self.model_fields_set - _FOR_ANY_MODEL):
            raise ValueError(f"only an endpoint takes {', '.join(sorted(others))}")
        if self.url and not self.model:
            raise ValueError("give model, the name that the endpoint has for it")
        if self.url and (self.url.username or self.url.password):
            raise ValueError("url takes no login; give key or key_variable")
        if self.key is not None and self.key_variable is not None:
            raise ValueError("give either key or key_variable")
        return self
