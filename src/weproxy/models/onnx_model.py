"""A sentence model that runs in this process."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import structlog

from weproxy.index.threads import SearchThreads
from weproxy.kernels.jit import Floats
from weproxy.models.files import Files
from weproxy.models.graph import SENTENCE_OUTPUT, Graph, find_graph
from weproxy.models.model import Embedded, Model, ModelError, Prompt, UnusableModel, units_of
from weproxy.models.pooling import pool
from weproxy.models.recipe import read_recipe
from weproxy.models.settings import ModelSettings
from weproxy.models.tokenizer import Tokenizer, Tokens

log = structlog.get_logger(__name__)

_BATCH_TOKENS = 512  # with padding. Larger batches fall out of the processor's cache, and are slower.
_MOST_PADDING = 32  # tokens in a batch, which cost about as much as another run
_SORTED_TOKENS = 1 << 20  # the most that are held at once
_TOKENIZED_TOGETHER = 64


class OnnxModel(Model):
    def __init__(self, name: str, files: Files, settings: ModelSettings | None, threads_per_run: int) -> None:
        self.name = name
        path = find_graph(files)
        self._recipe = read_recipe(files)
        self._tokenizer = Tokenizer(files, self._recipe)
        self._graph = Graph(path, threads_per_run)
        self.prompts = dict(self._recipe.prompts)
        if settings:
            chosen = {Prompt.QUERY: settings.query_prompt, Prompt.DOCUMENT: settings.document_prompt}
            self.prompts = {prompt: self.prompts[prompt] if text is None else text for prompt, text in chosen.items()}
        self._unpooled = {
            prompt: 0 if self._recipe.pools_prompt else self._tokenizer.prompt_length(text)
            for prompt, text in self.prompts.items()
        }
        self._output = self._chosen_output()
        self._width = self._units(self._tokenizer.encode("", ["a test"]), Prompt.DOCUMENT).shape[1]
        self.revision = files.revision()
        if self._recipe.is_guessed and self._output != SENTENCE_OUTPUT:
            log.warning("no file of the model names its pooling", model=name, assumed=self._recipe.pooling[0])

    def embed(self, texts: Sequence[str], prompt: Prompt, threads: SearchThreads | None = None) -> Embedded:
        units, is_cut = np.zeros((len(texts), self._width), np.float32), np.zeros(len(texts), np.bool_)
        step = max(_SORTED_TOKENS // self._recipe.max_tokens, _TOKENIZED_TOGETHER)
        for start in range(0, len(texts), step):
            some = slice(start, start + step)
            self._fill(Embedded(units[some], is_cut[some]), texts[some], prompt, threads or SearchThreads())
        return Embedded(units, is_cut)

    def _fill(self, result: Embedded, texts: Sequence[str], prompt: Prompt, threads: SearchThreads) -> None:
        tokens: dict[int, Tokens] = {}

        def tokenize(start: int) -> None:
            some = texts[start : start + _TOKENIZED_TOGETHER]
            tokens.update(enumerate(self._tokenizer.encode(self.prompts[prompt], some), start))

        def run(rows: list[int]) -> None:
            result.units[rows] = self._units([tokens[row] for row in rows], prompt)

        threads.run(partial(tokenize, start) for start in range(0, len(texts), _TOKENIZED_TOGETHER))
        result.is_cut[:] = [tokens[row].is_cut for row in range(len(texts))]
        threads.run(partial(run, rows) for rows in _batches([len(tokens[row].ids) for row in range(len(texts))]))

    def _units(self, texts: Sequence[Tokens], prompt: Prompt) -> Floats:
        try:
            vectors = self._graph.run([text.ids for text in texts], self._output)
        except Exception as error:  # onnxruntime's errors share no base class
            raise ModelError(
                f'model "{self.name}" failed in onnxruntime; check its export and its max_seq_length', str(error)
            ) from error
        if self._output != SENTENCE_OUTPUT:
            unpadded = (tokens[: len(text.ids)] for tokens, text in zip(vectors, texts, strict=True))
            vectors = np.array([pool(tokens, self._recipe.pooling, self._unpooled[prompt]) for tokens in unpadded])
        if not np.isfinite(vectors).all():
            raise ModelError(f'model "{self.name}" gives numbers that are not finite; export it in float32')
        return units_of(vectors)

    def _chosen_output(self) -> str:
        """A graph that pools for itself does not know where the prompt ends."""
        graph, others = self._graph, ", ".join(self._recipe.other_modules)
        if graph.has_sentence_output and not any(self._unpooled.values()):
            return SENTENCE_OUTPUT
        if graph.token_output and not others:
            return graph.token_output
        if graph.has_sentence_output:
            raise UnusableModel("its graph cannot leave the prompt out of the pooling; serve it from an endpoint")
        if others:
            raise UnusableModel(
                f"its graph lacks the module {others}; export it with "
                "`optimum-cli export onnx --library-name sentence_transformers`"
            )
        raise UnusableModel("its graph gives no embeddings; export it for feature-extraction")


def _batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Rows of similar length, without the empty ones. The longest come first, so that threads end together."""
    batch: list[int] = []
    padding = 0
    for row in sorted((row for row, length in enumerate(lengths) if length), key=lengths.__getitem__, reverse=True):
        if batch:
            padding += lengths[batch[0]] - lengths[row]
            if padding > _MOST_PADDING or (len(batch) + 1) * lengths[batch[0]] > _BATCH_TOKENS:
                yield batch
                batch, padding = [], 0
        batch.append(row)
    if batch:
        yield batch
