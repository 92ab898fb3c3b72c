"""More real vectors: all-MiniLM-L6-v2 over the definitions in Princeton's WordNet (Debian's wordnet-base)."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench.measure import units_of
from weproxy.demo import downloads

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, exported to ONNX
WORDNET = Path("/usr/share/wordnet")
COUNT, BATCH = 102_000, 64


def vectors():
    """Computed once, in some minutes."""
    if not (file := downloads.home() / "sentences.npy").exists():
        np.save(file, _embedded(_definitions()))
    return np.load(file)


def _definitions():
    if not WORDNET.exists():
        sys.exit(f"this part needs WordNet in {WORDNET}")
    lines = (line for file in sorted(WORDNET.glob("data.*")) for line in file.read_text().splitlines())
    texts = sorted({line.partition(" | ")[2].partition('; "')[0].strip() for line in lines if " | " in line})
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:COUNT]]


def _embedded(texts):
    """The unit mean of each text's token vectors. A batch has texts of one length, so nothing is padded."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))
    tokens = [encoding.ids for encoding in tokenizer.compile().encode_batch(texts)]
    lengths, means = np.array([*map(len, tokens)]), np.empty((len(texts), 384), np.float32)
    for length in np.unique(lengths):
        rows = np.flatnonzero(lengths == length)
        for some in np.array_split(rows, -(-len(rows) // BATCH)):
            ids = np.array([tokens[row] for row in some])
            inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            means[some] = model.run(None, inputs)[0].mean(axis=1)
    return units_of(means)
