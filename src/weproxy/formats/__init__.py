"""Streaming readers of word-vector files: word2vec, GloVe, fastText, Wikipedia2Vec and spaCy."""

from weproxy.formats.opening import open_vectors
from weproxy.formats.reader import Tally
from weproxy.formats.vector_file import Batch, VectorFile

__all__ = ["Batch", "Tally", "VectorFile", "open_vectors"]
