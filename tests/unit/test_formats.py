"""Reading word-vector files: every format gives the same rows, and every bad file a message."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import tracemalloc
import zipfile

import msgpack
import numpy as np
import pytest

from tests.support.vector_files import Loaded, load, refusal
from weproxy.errors import UserError
from weproxy.formats import AnomalyCount, open_vectors
from weproxy.formats.decimals import parse_rows
from weproxy.formats.murmur import murmur64a

# The libraries in earlier tests leave connections for the garbage collector, which may run during any test here.
pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning", "error:unclosed file:ResourceWarning")

WORDS = ["king", "café", "1984"]
VECTORS = [[0.5, -1.25, 2.0], [0.125, 3.0, -0.75], [-4.5, 0.25, 1.5]]
GLOVE = "king 0.5 -1.25 2.0\ncafé 0.125 3.0 -0.75\n1984 -4.5 0.25 1.5\n".encode()
WORD2VEC = b"3 3\n" + GLOVE


def binary(words=WORDS, vectors=VECTORS, end=b"\n"):
    records = (
        word.encode() + b" " + np.array(vector, "<f4").tobytes() + end
        for word, vector in zip(words, vectors, strict=True)
    )
    return b"%d %d\n" % np.shape(vectors) + b"".join(records)


def zipped(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(files):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return content.getvalue()


def random_vectors(rows, dimensions):
    return np.random.default_rng(0).normal(size=(rows, dimensions)).astype(np.float32)


FORMATS = {
    "glove": (GLOVE, "line", [1, 2, 3]),
    "word2vec": (WORD2VEC, "line", [2, 3, 4]),
    "fasttext": (b"3 3\n" + GLOVE.replace(b"\n", b" \n"), "line", [2, 3, 4]),
    "tab-after-key": (b"".join(line.replace(b" ", b"\t", 1) for line in GLOVE.splitlines(True)), "line", [1, 2, 3]),
    "tabs": (WORD2VEC.replace(b" ", b"\t"), "line", [2, 3, 4]),
    "double-spaces": (WORD2VEC.replace(b" ", b"  "), "line", [2, 3, 4]),
    "windows": (b"\xef\xbb\xbf" + WORD2VEC.replace(b"\n", b"\r\n") + b"\r\n\r\n", "line", [2, 3, 4]),
    "bom-before-key": (b"\xef\xbb\xbf" + GLOVE, "line", [1, 2, 3]),
    "blank-lines": (b"\n" + WORD2VEC.replace(b"\n", b"\n \n"), "line", [4, 6, 8]),
    "binary": (binary(), "record", [1, 2, 3]),
    "binary-without-newlines": (binary(end=b""), "record", [1, 2, 3]),
}
PACKINGS = {
    "gzip": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zip": lambda content: zipped({"v/": b"", "v/vectors": content, "__MACOSX/v/._vectors": b"x"}),
    "tar": lambda content: tarred({"vectors": content}),
}


@pytest.mark.parametrize("packing", ["plain", *PACKINGS])
@pytest.mark.parametrize("form", FORMATS)
def test_every_format_gives_the_same_rows(saved, form, packing):
    content, unit, positions = FORMATS[form]
    assert load(saved(PACKINGS.get(packing, bytes)(content))) == Loaded(WORDS, VECTORS, positions, {}, unit)


@pytest.mark.parametrize("form", ["text", "binary"])
@pytest.mark.parametrize(("rows", "dimensions"), [(45_000, 1), (3000, 300), (100, 4096)])
def test_rows_survive_batch_boundaries(saved, form, rows, dimensions):
    words, vectors = [f"w{row}" for row in range(rows)], random_vectors(rows, dimensions).tolist()
    lines = (word + " %.9g" * dimensions % tuple(vector) + "\n" for word, vector in zip(words, vectors, strict=True))
    path = saved("".join(lines).encode() if form == "text" else binary(words, vectors, end=b""))
    progress = []
    loaded = load(path, on_progress=lambda done, total: progress.append((done, total)))
    assert (loaded.words, loaded.vectors, loaded.positions) == (words, vectors, list(range(1, rows + 1)))
    assert len(progress) > 2
    assert progress == sorted(progress)
    assert progress[-1] == (path.stat().st_size, path.stat().st_size)


@pytest.mark.parametrize("spelling", ["%.4f", "%.9g", "%r", "%.18e", "%+.3E", "%.30f"])
def test_decimals_become_the_nearest_float32(spelling):
    values = random_vectors(1, 5000)[0].astype(float) * 10.0 ** np.random.default_rng(1).uniform(-12, 12, 5000)
    fields = [(spelling % value).encode() for value in values.tolist()]
    vectors, failed = parse_rows(fields, 1)
    assert len(failed) < 250  # large round numbers can lie exactly between two float32s
    expected = np.array([float(field) for field in fields], np.float32)
    assert np.delete(vectors[:, 0], failed).tolist() == np.delete(expected, failed).tolist()


def test_binary_values_that_look_like_the_end_of_a_line(saved):
    vectors = np.frombuffer(b"\1 5\n\0\0\x80?" + b"\0\0\0@" * 2, "<f4").reshape(2, 2).tolist()
    assert load(saved(binary(["a", "b"], vectors, end=b""))).vectors == vectors


def test_unusual_spellings_of_numbers(saved):
    loaded = load(saved(b"a .5 5. +1 1e-999 16777217 0.00000000000000000000000000000000000000000001e44\n"))
    assert loaded.vectors == [[0.5, 5, 1, 0, 16777216, 1]]


@pytest.mark.parametrize("field", ["-", ".", "1e", "e5", "1.2.3", "1-2", "1_0", "0x1", "1,5", "--1", "１"])
def test_near_numbers_are_refused(saved, field):
    assert f"line 4 has {field!r} where" in refusal(saved(GLOVE + f"bad 1.0 {field} 2.0\n".encode()))


@pytest.mark.parametrize(
    "key", [". . .", "at name@domain.com", "\x85", "\xa0", "a\u2009b", " lead", "#", "to infinity"]
)
@pytest.mark.parametrize("header", [b"", b"4 3\n"])
def test_odd_keys_are_kept_whole(saved, key, header):
    loaded = load(saved(header + f"{key} 1.0 2.0 3.0\n".encode() + GLOVE))
    assert (loaded.words, loaded.vectors, loaded.anomalies) == ([key, *WORDS], [[1, 2, 3], *VECTORS], {})


def test_a_tab_lets_a_key_end_in_a_number(saved):
    loaded = load(saved(b"ENTITY/Web 2.0\t1 2\nENTITY/Apollo 11\t3 4\n"))
    assert (loaded.words, loaded.vectors) == (["ENTITY/Web 2.0", "ENTITY/Apollo 11"], [[1, 2], [3, 4]])


def test_a_whole_number_after_a_word_is_reported(saved):
    loaded = load(saved(GLOVE + b"Apollo 11 1.0 2.0 3.0\n"))
    assert loaded.words[-1] == "Apollo 11"
    assert loaded.anomalies == {"whole numbers taken as the end of a word with spaces": AnomalyCount(1, 4)}


def test_unusable_rows_are_skipped_and_counted(saved):
    lines = [b"ok 1 2", b"zero 0 -0.0", b"nan nan 1", b"inf 1 -inf", b"over 1e39 1", b"huge 2e15 0", b"tiny 1e-16 0"]
    lines += [b" 1 2", b"  1 2", b"x" * 1001 + b" 1 2", b"y" * 1000 + b" 1 2", b"caf\xc3 3 4", b"a\0b 5 6"]
    loaded = load(saved(b"13 2\n" + b"\n".join(lines) + b"\n"))
    assert loaded.words == ["ok", "y" * 1000, "caf\ufffd", "a\ufffdb"]
    assert loaded.vectors == [[1, 2], [1, 2], [3, 4], [5, 6]]
    assert loaded.positions == [2, 12, 13, 14]
    assert loaded.anomalies == {
        "zero or non-finite vectors skipped": AnomalyCount(6, 3),
        "empty words skipped": AnomalyCount(2, 9),
        "words over 1,000 bytes skipped": AnomalyCount(1, 11),
        "words with broken UTF-8 repaired": AnomalyCount(2, 13),
    }


def test_a_missing_last_line_break_is_reported(saved):
    loaded = load(saved(GLOVE.rstrip()))
    assert loaded.vectors == VECTORS
    assert loaded.anomalies == {"last lines without a line break (the file may be cut short)": AnomalyCount(1, 3)}


def test_limit_counts_kept_rows_and_looks_no_further(saved):
    loaded = load(saved(b"99 2\na 1 2\nzero 0 0\nb 3 4\nzero 0 0\nbroken 5\n"), limit=2)
    assert (loaded.words, loaded.anomalies) == (["a", "b"], {"zero or non-finite vectors skipped": AnomalyCount(1, 3)})


def test_a_limit_beyond_the_end_does_not_hide_a_cut(saved):
    assert "promises 9 vectors" in refusal(saved(b"9 3\n" + GLOVE), limit=5)


@pytest.mark.parametrize(
    "content", [b"3 1\n/c/de/tag 1\n/c/en/day 2\n/c/fr/jour 3\n", binary(["/c/de/tag", "/c/en/day"], [[1], [2]])]
)
def test_prefix_selects_and_is_removed(saved, content):
    loaded = load(saved(content), prefix="/c/en/")
    assert (loaded.words, loaded.vectors, loaded.anomalies) == (["day"], [[2]], {})
    assert "no word starts with '/c/xx/'" in refusal(saved(content), prefix="/c/xx/")


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_member_chooses_among_several_files(saved, pack):
    path = saved(pack({"glove/1d.txt": b"a 1\n", "glove/3d.txt.gz": gzip.compress(GLOVE)}))
    assert "several files; choose one with --member: glove/1d.txt, glove/3d.txt.gz" in refusal(path)
    assert "no such member" in refusal(path, member="2d.txt")
    assert load(path, member="glove/1d.txt").words == ["a"]
    assert load(path, member="3d.txt.gz").vectors == VECTORS
    assert "is not an archive" in refusal(saved(GLOVE), member="1d.txt")


BAD_FILES = [
    (b"", "is empty"),
    (b"\xef\xbb\xbf \r\n", "is empty"),
    (gzip.compress(b""), "is empty"),
    (zipped({}), "archive is empty"),
    (b"3 3\n", "header but no vectors"),
    (b"a 0 0\n", "no usable vectors (zero or non-finite vectors skipped: 1)"),
    (b"4 3\n" + GLOVE, "promises 4 vectors, but the file ends at line 4 with 3"),
    (b"2 3\n" + GLOVE, "promises 2 vectors, but the file ends at line 4 with 3"),
    (b"3 4\n" + GLOVE, "line 2 has 3 numbers, but the header says 4"),
    (b"3 2\n" + GLOVE, "line 2 has 3 numbers, but the header says 2"),
    (b"3 0\n" + GLOVE, "0 dimensions"),
    (b"3 4097\n" + GLOVE, "4,097 dimensions"),
    (b"wide" + b" 1.0" * 4097 + b"\n", "4,097 dimensions"),
    (GLOVE + b"few 1.0 2.0\n", "line 4 has 2 numbers, but line 1 has 3"),
    (b"few 1.0 2.0\n" + GLOVE, "line 1 has 2 numbers, but line 2 has 3"),
    (GLOVE + b"alone\n", "line 4 has 0 numbers"),
    (GLOVE + b"many 1.0 2.0 3.0 4.0\n", "line 4 has 4 numbers"),
    (GLOVE + b"many 1 2 3 4\n", "line 4 has 4 numbers"),
    (GLOVE + b"many 0 2.0 3.0 4.0\n", "line 4 has 4 numbers"),
    (GLOVE + b"many\t1.0 2.0 3.0 4.0\n", "line 4 has 4 numbers"),
    (GLOVE + b"two 1.0 2.0 3.0 rows 4.0 5.0 6.0\n", "line 4 has 6 numbers"),
    (b"2 2\na\t1 2\nApollo 11\t3\n", "line 3 has 1 number,"),
    (GLOVE + b"cut 1.0 2.", "line 4 has 2 numbers, but line 1 has 3: 'cut 1.0 2.'; the file ends there"),
    (b"cut" + b" 0.1234" * 9 + b" 0.12", "line 1 ends in the middle of a number"),
    (GLOVE.replace(b"\n", b"\r"), "line 1 has a carriage return"),
    (GLOVE.replace(b" ", b"/"), "line 1 is not a word followed by numbers"),
    (b"0.5 1.5\n2.5 3.5\n", "no word before them"),
    (binary()[:-3], "record 3 of 3 is incomplete"),
    (binary().replace(b"3 3", b"4 3"), "promises 4 vectors, but the file ends at record 3"),
    (binary().replace(b"3 3", b"3 2"), "record 1 ('king') does not end where it should"),
    (binary(["a", "New York", "b"]), "record 2 ('New') does not end"),
    (binary(["a", "New York", "b"], end=b""), "record 2 ('New') does not end"),
    (binary(["a", "the end", "b"], end=b""), "record 2 ('the') does not end"),
    (pickle.dumps({"king": [1.0]}), "pickle"),
    ((793712314).to_bytes(4, "little") + bytes(60), "fastText model"),
    (GLOVE.decode().encode("utf-16"), "UTF-16"),
    (GLOVE.decode().encode("utf-16-be"), "UTF-16"),
    (b"<!DOCTYPE html>\n<html>", "web page"),
    (gzip.compress(GLOVE)[:-10], "cut short or damaged"),
    (gzip.compress(GLOVE)[:-8] + bytes(8), "CRC check failed"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_FILES, ids=[cause for _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(saved, content, cause):
    assert cause in refusal(saved(content))


def test_paths_that_are_no_vector_file(tmp_path):
    assert "No such file" in refusal(tmp_path / "missing")
    assert "without a spaCy model" in refusal(tmp_path)


@pytest.mark.parametrize("packing", PACKINGS)
def test_damaged_packing_is_refused_or_harmless(saved, packing):
    content = PACKINGS[packing](WORD2VEC)
    cuts = [content[:size] for size in range(len(content))]
    flips = [content[:at] + bytes([content[at] ^ 0x81]) + content[at + 1 :] for at in range(len(content))]
    for damaged in cuts + flips:
        try:
            loaded = load(saved(damaged))
        except UserError:
            continue
        assert (loaded.words, loaded.vectors) == (WORDS, VECTORS)


@pytest.mark.parametrize("content", [binary(end=b""), WORD2VEC[:-3]])
def test_a_file_with_a_header_cannot_be_cut_unnoticed(saved, content):
    for size in range(len(content) - 1):
        refusal(saved(content[:size]))


def test_the_callers_own_errors_are_not_blamed_on_the_file(saved):
    with pytest.raises(ConnectionResetError), open_vectors(saved(GLOVE)) as file:
        for _ in file.batches():
            raise ConnectionResetError


@pytest.mark.parametrize(
    ("start", "piece", "cause"),
    [
        (b"", b"word" + b" 0.12345" * 300 + b"\n", None),
        (b"", b"x" * 2000, "line 1"),
        (GLOVE, b" 0.5" * 500, "line 4 is over 1 MB"),
        (binary(), b"\1" * 2000, "record 4 has no space"),
    ],
    ids=["rows", "no-newline", "endless-line", "endless-key"],
)
def test_memory_does_not_grow_with_the_file(saved, start, piece, cause):
    load(saved(GLOVE))  # compiling the parser is not part of the measure
    path = saved(gzip.compress(start + piece * 30_000, 1))
    tracemalloc.start()
    try:
        if cause:
            assert cause in refusal(path)
        else:
            with open_vectors(path) as file:
                assert sum(len(batch.words) for batch in file.batches()) == 30_000
        assert tracemalloc.get_traced_memory()[1] < 30_000_000
    finally:
        tracemalloc.stop()


def test_murmur_gives_spacys_hashes():
    hashes = murmur64a([b"king", b"coffee", b"the"], 1).tolist()
    assert hashes == [7464393751932445219, 3197928453018144401, 7425985699627899538]


def npy(array):
    content = io.BytesIO()
    np.save(content, array)
    return content.getvalue()


def spacy_model(folder="model/vocab", **replacements):
    rows = {"King": 2, "king": 2, "NASA": 0, "KING": 2, 432: 3, "Number": 3, "monarchical": 2, 445: 1, "Nasa": 0}
    strings = ["", "unused", *sorted(key for key in rows if isinstance(key, str))]
    hashes = dict(zip(strings, murmur64a([string.encode() for string in strings], 1).tolist(), strict=True))
    files = {
        "vectors": npy(np.array([[1, 2], [3, 4], [5, 6], [7, 8], [0, 0]], np.float32)),
        "key2row": msgpack.packb({hashes.get(key, key): row for key, row in rows.items()}),
        "strings.json": json.dumps(strings).encode(),
        "vectors.cfg": b'{"mode": "default"}',
    }
    return {f"{folder}/{name}": data for name, data in (files | replacements).items() if data is not None}


def unpacked(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


SPACY_ROWS = Loaded(
    ["king", "NASA", "number"],
    [[5, 6], [1, 2], [7, 8]],
    [1, 2, 3],
    {
        "words that borrow another word's vector skipped": AnomalyCount(1, 1),
        "vectors without a word skipped": AnomalyCount(1, 4),
    },
    "record",
)


@pytest.mark.parametrize("below", ["", "model", "model/vocab"])
def test_spacy_folder_gives_each_vector_once_commonest_first(tmp_path, below):
    assert load(unpacked(spacy_model(), tmp_path) / below) == SPACY_ROWS


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_spacy_archive(saved, pack):
    path = saved(pack({"README.md": b"A model", **spacy_model()}))
    assert load(path) == SPACY_ROWS
    assert load(path, limit=1).words == ["king"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (spacy_model(**{"vectors.cfg": b'{"mode": "floret"}'}), "floret"),
        (spacy_model(vectors=npy(np.zeros((0, 0), np.float32))), "has no word vectors"),
        (spacy_model(vectors=npy(np.ones((5, 2), np.float32))[:-1]), "cut short after 4 of 5 records"),
        (spacy_model(vectors=npy(np.ones((2, 2), np.float32))), "points outside its 2 vectors"),
        (spacy_model(vectors=npy(np.ones((5, 2), object))), "not a table of floats"),
        (spacy_model(vectors=b""), "vectors file is damaged"),
        (spacy_model(vectors=None), "lacks its file vocab/vectors"),
        (spacy_model(key2row=b"\x82\x01"), "key2row is cut short"),
        (spacy_model(key2row=msgpack.packb({"a": 1})), "does not map hashes to rows"),
        (spacy_model(key2row=msgpack.packb({})), "holds no vectors"),
        (spacy_model(**{"strings.json": b"[1]"}), "not a list of strings"),
        (spacy_model(**{"strings.json": b"[]"}), "no usable vectors"),
        (spacy_model("a/vocab") | spacy_model("b/vocab"), "several spaCy models"),
    ],
)
def test_a_bad_spacy_model_is_refused_with_its_cause(tmp_path, saved, files, cause):
    assert cause in refusal(unpacked(files, tmp_path / "folder"))
    assert cause in refusal(saved(zipped(files)))
