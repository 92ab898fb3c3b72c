"""A text model in weproxy: its vectors against those of sentence-transformers, and a peer for its speed."""

import json
import subprocess
import sys
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

from bench.measure import report, seconds
from weproxy.demo import downloads
from weproxy.index.threads import CORES
from weproxy.models.hub import Repository
from weproxy.models.loading import load_model
from weproxy.models.model import Prompt

EXPORT, ORIGINAL = "Xenova/all-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
REFERENCE = ["torch==2.13.0", "sentence-transformers==6.3.0"]

PROSE = (Path(__file__).parents[1] / "docs/design.md").read_text()
TEXTS = [
    "dog",
    "How do I make a search faster?",
    "Größe, naïve café, İstanbul, ΟΔΟΣ, Привет, 東京都に住んでいます, مرحبا, 한국어 🙂👍🏽",
    "  spaces\tand\r\nbreaks\u00a0\u2003of\u200ball\x0ckinds \n",
    "[CLS] special [SEP] tokens [MASK] in a text",
    "x" * 5000,
    " " * 20_000 + "words after much space",
    "東京" * 3000,
    *(PROSE[start : start + size] for start, size in enumerate([80, 300, 900, 1100, 1400, 5000, 20_000])),
]
PROMPTS = {"prompts": {"query": "Represent this question: ", "document": "passage: "}}
VARIANTS = {  # the same weights with other files
    "CLS pooling and prompts": ({"pooling_mode": "cls"}, 128),
    "mean and max pooling without the prompt": ({"pooling_mode": ["mean", "max"], "include_prompt": False}, 512),
    "last-token and weighted pooling": ({"pooling_mode": ["lasttoken", "weightedmean"]}, 32),
}
ENCODE = """
import json, sys, numpy, sentence_transformers
names, texts = json.load(sys.stdin)
models = (sentence_transformers.SentenceTransformer(name, device="cpu") for name in names)
numpy.savez(sys.argv[1], *(numpy.r_[model.encode_query(texts), model.encode_document(texts)] for model in models))
"""


def run():
    with tempfile.TemporaryDirectory() as scratch:
        folders = {name: _variant(Path(scratch, name), *files) for name, files in VARIANTS.items()}
        compare({EXPORT: (EXPORT, ORIGINAL)} | {f"with {name}": (path, path) for name, path in folders.items()})


def compare(models):
    """Takes, by its label, each model's name for weproxy and for the reference."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        given = json.dumps([[theirs for _, theirs in models.values()], TEXTS])
        subprocess.run([_reference_python(), "-c", ENCODE, file.name], input=given, text=True, check=True)
        references = list(np.load(file.name).values())
    for (label, (ours, _)), reference in zip(models.items(), references, strict=True):
        model = load_model(ours, {})
        units = np.concatenate([model.embed(TEXTS, prompt).units for prompt in (Prompt.QUERY, Prompt.DOCUMENT)])
        least = ((units * reference).sum(axis=1) / np.linalg.norm(reference, axis=1)).min()
        report(f"vectors, {label}", "", "sentence-transformers", f"least cosine {least:.6f}", "0.999", least >= 0.999)


def _reference_python():
    """In an environment of its own, as transformers needs an older tokenizers than weproxy."""
    folder = downloads.home() / "sentence-transformers"
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *REFERENCE], check=True)
    return folder / "bin/python"


def _variant(folder, pooling, limit):
    (folder / "1_Pooling").mkdir(parents=True)
    original = Repository(ORIGINAL, None)
    for name in ("config.json", "modules.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(original.find(name))
    (folder / "model.onnx").symlink_to(Repository(EXPORT, None).find("onnx/model.onnx"))
    (folder / "1_Pooling/config.json").write_text(json.dumps({"embedding_dimension": 384} | pooling))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": limit}))
    (folder / "config_sentence_transformers.json").write_text(json.dumps(PROMPTS))
    return str(folder)


class Bare:
    """onnxruntime alone, on batches sorted by length. It gets its tokens for free."""

    def __init__(self):
        self._files = Repository(EXPORT, None)
        tokenizer = tokenizers.Tokenizer.from_file(self._files.find("tokenizer.json"))
        tokenizer.padding, tokenizer.truncation = tokenizers.Padding(), tokenizers.Truncation(256)
        self._encode = tokenizer.compile().encode_batch
        self._narrow, self._wide = self._session(1), self._session(CORES)

    def fastest_way(self, sample):
        """The best of several batch sizes and of two ways to use the cores, as a function that times texts."""
        ways = [partial(self._time, size, is_wide) for size in (1, 4, 8, 16, 32, 64) for is_wide in (False, True)]
        return min(ways, key=lambda way: min(way(sample) for _ in range(2)))

    def _session(self, threads):
        import onnxruntime  # after weproxy.models, which turns its telemetry off

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or it slows the next contender
        return partial(onnxruntime.InferenceSession(self._files.find("onnx/model.onnx"), options).run, None)

    def _time(self, size, is_wide, texts):
        ordered = sorted(texts, key=lambda text: -len(self._encode([text])[0]))
        batches = [self._inputs(ordered[start : start + size]) for start in range(0, len(texts), size)]
        with ThreadPoolExecutor(1 if is_wide else CORES) as pool:
            return seconds(lambda: deque(pool.map(self._wide if is_wide else self._narrow, batches), 0))

    def _inputs(self, texts):
        encodings = self._encode(texts)
        ids, mask = np.array([one.ids for one in encodings]), np.array([one.attention_mask for one in encodings])
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
