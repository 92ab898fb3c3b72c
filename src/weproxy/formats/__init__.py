"""Streaming readers of vector files: word2vec and its kin, spaCy, CSV, JSON Lines, Parquet, NumPy and safetensors."""

from weproxy.formats.opening import open_vectors
from weproxy.formats.reader import AnomalyCount
from weproxy.formats.vector_file import VectorBatch, VectorFile

__all__ = ["AnomalyCount", "VectorBatch", "VectorFile", "open_vectors"]
