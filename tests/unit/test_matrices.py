"""NumPy and safetensors files, with their keys inside or in a file of their own."""

import gzip
import io
import json
import pathlib

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models

from tests.support.vector_files import load, refusal
from weproxy.errors import UserError

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning", "error:unclosed file:ResourceWarning")

KEYS = ["NA", "007", '"', "a,b", " New York", "café\x85"]
VECTORS = np.arange(1, 19, dtype=np.float32).reshape(6, 3) / 4
LINES = "".join(f"{key}\n" for key in KEYS).encode()
ROWS = {key: row for row, key in enumerate(KEYS)}
FRAME = pd.DataFrame({"word": KEYS, "tag": list("abcdef")})


def written(save, *arrays, **named):
    save(content := io.BytesIO(), *arrays, **named)
    return content.getvalue()


def npy(array):
    return written(np.save, array)


def tensors(**named):
    return safetensors.numpy.save(named)


@pytest.fixture
def key_file(tmp_path):
    def save(content=LINES, name="keys.txt"):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return save


MATRICES = {
    **{f"npy-{dtype}": npy(VECTORS.astype(dtype)) for dtype in ("f2", "f4", "f8", ">f4")},
    "npy-from-pandas": npy(np.asfortranarray(VECTORS)),
    "npy-of-batches": npy(VECTORS[:, None]),
    "npz": written(np.savez, VECTORS),
    "npz-with-pickled-keys": written(np.savez, words=np.array(KEYS, object), vectors=VECTORS),
    "npz-compressed-by-column": written(np.savez_compressed, np.asfortranarray(VECTORS)),
    "safetensors": tensors(embeddings=VECTORS, weights=VECTORS[:, 0].copy()),
    "safetensors-f2": tensors(embeddings=VECTORS.astype(np.float16)),
    "safetensors-bfloat16": tensors(embeddings=VECTORS.astype(ml_dtypes.bfloat16)),
}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("form", MATRICES)
def test_every_matrix_gives_the_same_rows(saved, key_file, form, pack):
    loaded = load(saved(pack(MATRICES[form])), keys=key_file())
    assert (loaded.words, loaded.vectors, loaded.anomalies) == (KEYS, VECTORS.tolist(), {})


KEY_FILES = {
    "windows.txt": (b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n") + b"\r\n", None),
    "unfinished.txt": (LINES[:-1], None),
    "packed.txt.gz": (gzip.compress(LINES), None),
    "heading.txt": (b"word\n" + LINES, "word"),
    "counts.tsv": (LINES.replace(b"\n", b"\t7\n"), "1"),
    "bare.csv": (FRAME.word.to_csv(index=False, header=False).encode(), None),
    "pandas.csv": (FRAME.to_csv().encode(), "word"),
    "pandas.tsv": (FRAME.to_csv(sep="\t").encode(), "word"),
    "semicolons.csv": (FRAME.to_csv(sep=";").encode(), "word"),
    "records.jsonl": (FRAME.to_json(orient="records", lines=True).encode(), "word"),
    "table.parquet": (FRAME[["word"]].to_parquet(), None),
    "array.npy": (npy(np.array(KEYS)), None),
    "list.json": (json.dumps(KEYS).encode(), None),
    "vocab.json": (json.dumps(ROWS, sort_keys=True).encode(), None),
    "by-row.json": (json.dumps(dict(enumerate(KEYS))).encode(), None),
    "tokenizer.json": (Tokenizer(models.WordLevel(ROWS, "NA")).to_str().encode(), None),
}


@pytest.mark.parametrize("name", KEY_FILES)
def test_every_file_of_keys_gives_the_same_keys(saved, key_file, name):
    content, column = KEY_FILES[name]
    assert load(saved(npy(VECTORS)), keys=key_file(content, name), key=column).words == KEYS


@pytest.mark.parametrize("keys", [KEYS, [key.encode() for key in KEYS], [5, 4, 90, 2, 1, 0]])
def test_an_npz_may_hold_its_keys(saved, keys):
    loaded = load(saved(written(np.savez, VECTORS, np.array(keys))))
    assert loaded.words == [key.decode() if isinstance(key, bytes) else str(key) for key in keys]
    assert loaded.vectors == VECTORS.tolist()


def test_class_labels_are_not_taken_for_keys(saved):
    path = saved(written(np.savez, features=VECTORS, labels=[0, 1, 1, 0, 1, 0]))
    assert "it is not clear which array has the keys" in refusal(path)


def test_several_arrays_need_a_choice(saved):
    path = saved(written(np.savez, names=KEYS, titles=KEYS[::-1], old=-VECTORS, new=VECTORS))
    assert "choose with --vector NAME. Its arrays are:\n  \"names\": text, such as 'NA'" in refusal(path)
    assert "choose with --key NAME" in refusal(path, vector="new")
    loaded = load(path, key="titles", vector="new")
    assert (loaded.words, loaded.vectors) == (KEYS[::-1], VECTORS.tolist())


@pytest.mark.parametrize("write", [npy, lambda rows: npy(np.asfortranarray(rows)), lambda rows: tensors(v=rows)])
def test_rows_survive_block_boundaries(saved, key_file, write):
    vectors = np.random.default_rng(0).normal(size=(600, 4096)).astype(np.float32)
    loaded = load(saved(write(vectors)), keys=key_file(b"".join(b"%d\n" % row for row in range(600))))
    assert loaded.words == [*map(str, range(600))]
    assert np.array_equal(loaded.vectors, vectors)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("few.txt", LINES[3:], "has 5 keys, but there are 6 vectors"),
        ("heading.txt", b"word\n" + LINES, "If its first line is a column name, add --key 'word'"),
        ("gap.txt", b"\n" + LINES, "empty lines count as keys, and it has 1"),
        ("columns.csv", FRAME.to_csv(header=False).encode(), "has several columns"),
        ("gap.json", json.dumps(ROWS | {"NA": 9}).encode(), "no key for row 0"),
        ("cut.json", json.dumps(KEYS).encode()[:-1], "not valid JSON"),
        ("wide.txt", LINES.decode().encode("utf-16"), "UTF-16"),
        ("objects.npy", npy(np.array(KEYS, object)), "not safe to load"),
        ("matrix.npy", npy(VECTORS), "cannot be the keys"),
    ],
)
def test_bad_keys_are_refused_even_with_a_limit(saved, key_file, name, content, cause):
    with pytest.raises(UserError, match=f"{name}: .*{cause}"):
        load(saved(npy(VECTORS)), keys=key_file(content, name), limit=1)


BAD_MATRICES = [
    (npy(VECTORS)[:-1], "is cut short: its header promises 6 rows"),
    (npy(VECTORS)[:30], "header is cut short or damaged"),
    (npy(VECTORS) * 2, "more data after its array"),
    (npy(VECTORS.ravel()), "shape (18,), but vectors need a matrix"),
    (npy(np.ones((6, 2, 3))), "shape (6, 2, 3)"),
    (npy(VECTORS.astype(complex)), "complex128"),
    (npy(np.ones((6, 4097))), "4,097 dimensions"),
    (npy(VECTORS * np.nan), "zero or non-finite vectors skipped: 6"),
    (written(np.savez, VECTORS)[:-30], "cut short or damaged"),
    (written(np.savez, data=[0.5], indices=[1], indptr=[0, 1], format=b"csr", shape=(6, 3)), "sparse matrix"),
    (tensors(v=VECTORS)[:-1], "safetensors file that is cut short or damaged"),
    (tensors(v=VECTORS.astype(ml_dtypes.float8_e4m3fn)), "F8_E4M3"),
    (tensors(a=VECTORS, b=VECTORS), "choose with --vector"),
    (b"dog 1 2\n", "only those take --keys"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_MATRICES, ids=[cause for _, cause in BAD_MATRICES])
def test_a_bad_matrix_is_refused_with_its_cause(saved, key_file, content, cause):
    assert cause in refusal(saved(content), keys=key_file())


def test_a_space_after_a_key_is_kept_and_reported(saved, key_file):
    loaded = load(saved(npy(VECTORS[:2])), keys=key_file(b"dog\ncat \n"))
    assert (loaded.words, [tally.first for tally in loaded.anomalies.values()]) == (["dog", "cat "], [2])


def test_a_matrix_needs_as_many_keys_as_rows(saved):
    assert "has 6 vectors but no keys; add --keys FILE" in refusal(saved(npy(VECTORS)))
    assert 'array "k" has 5 keys, but array "v" has 6' in refusal(saved(written(np.savez, k=KEYS[1:], v=VECTORS)))


def test_nothing_is_unpickled(saved, tmp_path):
    class LeavesATrace:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "trace",)

    objects = np.array([LeavesATrace()] * 6)
    for content in (npy(objects), written(np.savez, words=objects, counts=np.arange(6), vectors=VECTORS)):
        assert "not safe to load" in refusal(saved(content))
    assert not (tmp_path / "trace").exists()
