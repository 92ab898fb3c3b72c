"""Streaming readers of word-vector files: word2vec, GloVe, fastText, Wikipedia2Vec and spaCy."""

from weproxy.formats.opening import open_vectors
from weproxy.formats.reader import AnomalyCount
from weproxy.formats.vector_file import VectorBatch, VectorFile

__all__ = ["AnomalyCount", "VectorBatch", "VectorFile", "open_vectors"]
