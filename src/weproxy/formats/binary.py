"""word2vec's binary form: each record is a key, a space, float32 values, and in some files a newline."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import IO

import numpy as np

from weproxy.formats.reader import MAX_ROW_BYTES, FormatError, FormatReader, RawRows, excerpt

_CHUNK_BYTES = 1 << 20
_KEY_BYTES_HELD = 4096  # enough to show that a key is too long to keep
_REST_OF_KEY = re.compile(rb"[!-~]{1,64} ")
_NOT_IN_WORDS = re.compile("[\0-\x1f\N{REPLACEMENT CHARACTER}]")
_IMPLAUSIBLE_VALUE = 1e15


class BinaryReader(FormatReader):
    def __init__(self, stream: IO[bytes], count: int, dimensions: int, prefix: bytes) -> None:
        super().__init__(dimensions, prefix)
        self._promised = count
        self._records = self._wanted_records(stream)

    def take(self, count: int) -> RawRows | None:
        records = list(islice(self._records, count))
        if not records:
            self.check_count(self._promised, self.position)
            return None
        keys, values, positions = zip(*records, strict=True)
        vectors = np.frombuffer(b"".join(values), "<f4").reshape(-1, self.dimensions)
        return RawRows(list(keys), vectors, list(positions))

    def _wanted_records(self, stream: IO[bytes]) -> Iterator[tuple[bytes, bytes, int]]:
        vector_bytes = 4 * self.dimensions
        buffer, start = b"", 0
        previous_key = previous_values = b""
        while True:
            space = buffer.find(b" ", start)
            end = space + 1 + vector_bytes
            if space < 0 or end > len(buffer):
                if space < 0 and len(buffer) - start > MAX_ROW_BYTES:
                    raise FormatError(f"record {self.position + 1} has no space after its word; the file is damaged")
                chunk = stream.read(_CHUNK_BYTES)
                buffer, start = buffer[start:] + chunk, 0
                if chunk:
                    continue
                if buffer.strip():
                    raise FormatError(
                        f"record {self.position + 1} of {self._promised:,} is incomplete; "
                        "the file is cut short, or its header has the wrong width"
                    )
                return

            raw_key, values = buffer[start:space], buffer[space + 1 : end]
            key = raw_key.lstrip(b"\n")
            if self.position and (b"\n" in key or (key == raw_key and _swallowed_a_word(previous_values, key))):
                raise FormatError(
                    f"record {self.position} ({excerpt(previous_key)}) does not end where it should: its word holds "
                    "a space, which only the text format can express, or the header has the wrong width"
                )
            self.position += 1
            previous_key, previous_values, start = key, values, end
            if key.startswith(self.prefix):
                yield key[: len(self.prefix) + _KEY_BYTES_HELD], values, self.position


def _swallowed_a_word(values: bytes, next_key: bytes) -> bool:
    """Tell whether a vector begins with the rest of its key, as in "New York", and has spilled into the next key.

    Without newlines the records fall back into step after such a key, so nothing else would give it away.
    Some true vectors also begin like a word, hence the second sign: a garbled next key, or garbled values.
    """
    rest = _REST_OF_KEY.match(values)
    if not rest:
        return False
    if _NOT_IN_WORDS.search(next_key.decode(errors="replace")[: rest.end()]):
        return True
    return bool((np.abs(np.frombuffer(values, "<f4")) > _IMPLAUSIBLE_VALUE).any())
