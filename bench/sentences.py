"""More real vectors: all-MiniLM-L6-v2 over the definitions in Princeton's WordNet (Debian's wordnet-base)."""

import sys
from pathlib import Path

import numpy as np

from weproxy.demo import downloads
from weproxy.index.threads import CORES, SearchThreads
from weproxy.models.loading import load_model
from weproxy.models.model import Prompt

MODEL = "Xenova/all-MiniLM-L6-v2"  # sentence-transformers/all-MiniLM-L6-v2, exported to ONNX
WORDNET = Path("/usr/share/wordnet")
COUNT = 102_000


def vectors():
    """Computed once, in some minutes."""
    if not (file := downloads.home() / "sentences.npy").exists():
        np.save(file, load_model(MODEL, {}).embed(definitions(), Prompt.DOCUMENT, SearchThreads(lambda: CORES)).units)
    return np.load(file)


def definitions():
    texts = sorted({line.partition(" | ")[2].partition('; "')[0].strip() for line in _lines("data") if " | " in line})
    return [texts[row] for row in np.random.default_rng(0).permutation(len(texts))[:COUNT]]


def entries():
    return sorted({line.split()[0].replace("_", " ") for line in _lines("index") if line[0] != " "})


def _lines(kind):
    if not WORDNET.exists():
        sys.exit(f"this part needs WordNet in {WORDNET}")
    files = (WORDNET / f"{kind}.{part}" for part in ("adj", "adv", "noun", "verb"))
    return (line for file in files for line in file.read_text().splitlines())
