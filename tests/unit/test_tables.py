"""CSV, JSON Lines and Parquet as their real writers save them give the same rows, or a message that names the cause."""

import csv
import gzip
import io
import json
import random
import subprocess
import sys
import tracemalloc
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.vector_files import load, refusal
from weproxy.errors import UserError
from weproxy.formats import AnomalyCount, open_vectors
from weproxy.formats.reader import MISSING_VECTORS, UNFINISHED

pytestmark = pytest.mark.filterwarnings("error", "ignore::ResourceWarning", "error:unclosed file:ResourceWarning")

KEYS = ["NA", "null", "007", "1e3", "New York", "café", '"', 'say "hi"', "a,b", "a;b", "True", "[1, 2]", "nan", "\\N"]
DIMENSIONS = [f"d{number}" for number in range(12)]


def exact_vectors(rows, width, seed=0):
    """Every writer prints sixteenths in full."""
    return (np.random.default_rng(seed).integers(-400, 400, (rows, width)) * 2 + 1).astype(np.float32) / 16


VECTORS = exact_vectors(len(KEYS), len(DIMENSIONS))
LISTS = pd.DataFrame({"word": KEYS, "embedding": VECTORS.tolist()})
WIDE = pd.DataFrame(VECTORS, columns=DIMENSIONS).assign(word=KEYS)


def as_csv(frame, **options):
    return frame.to_csv(**{"index": False} | options).encode()


def as_json_lines(frame):
    return frame.to_json(orient="records", lines=True).encode()


def as_parquet(table, **options):
    pq.write_table(pa.table(table), content := io.BytesIO(), **options)
    return content.getvalue()


def zipped(name, content=b""):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, content)
    return packed.getvalue()


def rows_of(path, **options):
    loaded = load(path, **options)
    return loaded.words, loaded.vectors


WRITERS = {
    "csv": as_csv,
    "csv-with-index": lambda frame: as_csv(frame, index=True),
    "tsv": lambda frame: as_csv(frame, sep="\t"),
    "spreadsheet": lambda frame: b"\xef\xbb\xbf" + as_csv(frame, sep=";", decimal=",", lineterminator="\r\n"),
    "all-quoted": lambda frame: as_csv(frame, quoting=csv.QUOTE_ALL),
    "json-lines": as_json_lines,
    "parquet": pd.DataFrame.to_parquet,
}
FRAMES = {
    "lists": LISTS,
    "numpy-arrays": LISTS.assign(embedding=list(VECTORS)),
    "vector-first": LISTS[["embedding", "word"]],
    "pgvector": LISTS.assign(embedding=[str(vector).replace(" ", "") for vector in VECTORS.tolist()]),
    "postgres-array": LISTS.assign(embedding=["{" + ",".join(map(str, vector)) + "}" for vector in VECTORS]),
    "numpy-scalars": LISTS.assign(embedding=[str(list(vector)) for vector in VECTORS]),
    "numpy-repr": LISTS.assign(embedding=[*map(repr, VECTORS)]),
    "batch-of-one": LISTS.assign(embedding=VECTORS[:, None].tolist()),
    "spaces": LISTS.assign(embedding=[" ".join(map(str, vector)) for vector in VECTORS]),
    "index-and-score": LISTS.assign(score=0.5).rename(columns={"word": "title"}).reset_index(),
    "key-last": WIDE,
    "count-before-numbers": WIDE.assign(count=range(50, 50 + len(KEYS)))[["word", "count", *DIMENSIONS]],
    "id-after-numbers": WIDE.assign(id=range(len(KEYS)))[["word", *DIMENSIONS, "id"]],
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("frame", FRAMES)
def test_every_table_gives_the_same_rows(saved, frame, writer):
    assert rows_of(saved(WRITERS[writer](FRAMES[frame]))) == (KEYS, VECTORS.tolist())


@pytest.mark.parametrize("pack", [gzip.compress, lambda content: zipped("vectors", content)])
@pytest.mark.parametrize("writer", ["csv", "json-lines", "parquet"])
def test_tables_may_be_packed(saved, writer, pack):
    assert rows_of(saved(pack(WRITERS[writer](LISTS)))) == (KEYS, VECTORS.tolist())


@pytest.mark.parametrize(
    "content",
    [
        b'dog,"[0.5, 1]"\ncat,"[2, -0.25]"\n',
        b"dog,[0.5, 1]\ncat,[2, -0.25]\n",
        b"dog [0.5, 1]\ncat [2, -0.25]\n",
        b"1|dog|[0.5,1]\n2|cat|[2,-0.25]\n",
        b'word, vector\ndog, "(0.5, 1)"\ncat, "(2, -0.25)"\n',
        b'word;vector\ndog;"[0,5; 1]"\ncat;"[2; -0,25]"\n',
        b"word;vector\ndog;0,5 1\ncat;2 -0,25\n",
        b',0\ndog,"tensor([0.5, 1.], grad_fn=<Mean>)"\ncat,"tensor([2., -0.25])"\n',
        b'"word","v"\n"1","dog","[0.5,1]"\n"2","cat","[2,-0.25]"\n',
        b'word,v,\n\ndog,"[0.5,1]",\n,,\nword,v,\ncat,"[2,-0.25]",\n',
        b"d0, d1, word, id\n0.5, 1.0, dog, 0\n2.0, -0.25, cat, 1\n",
        b"dog,5e-1 1\ncat,2.0 -0.25\n",
        b"word,x10,x9\ndog,1.0,0.5\ncat,-0.25,2.0\n",
        b"word,0 1 \ndog,0.5 1\ncat,2 -0.25\n",
        b"0.5,1.0,dog\n2.0,-0.25,cat\n",
        b'["dog", [0.5, 1]]\n["cat", [2, -0.25]]',
        b'\xef\xbb\xbf{"v": [0.5, 1], "meta": {"word": "dog"}}\r\n\r\n{"meta": {"word": "cat"}, "v": [2, -0.25]}\r\n',
        b'{"w": "dog", "x10": 1.0, "x9": 0.5}\n{"w": "cat", "x10": -0.25, "x9": 2}\n',
    ],
)
def test_other_ways_to_save_the_same_rows(saved, content):
    assert rows_of(saved(content)) == (["dog", "cat"], [[0.5, 1], [2, -0.25]])


@pytest.mark.parametrize(
    "type_",
    [pa.list_(pa.float16()), pa.large_list(pa.float64()), pa.list_(pa.float32(), 12)],
    ids=str,
)
def test_parquet_list_types_in_many_row_groups(saved, type_):
    vectors = pa.array(list(VECTORS.astype(type_.value_type.to_pandas_dtype())), type_)
    content = as_parquet({"v": vectors, "k": pa.array(KEYS).dictionary_encode()}, row_group_size=3, compression="zstd")
    assert rows_of(saved(content)) == (KEYS, VECTORS.tolist())


def test_parquet_keys_may_be_in_a_struct(saved):
    table = {"n": [7] * len(KEYS), "meta": [{"inner": {"word": key}} for key in KEYS], "v": VECTORS.tolist()}
    assert rows_of(saved(as_parquet(table)), key="meta.inner.word") == (KEYS, VECTORS.tolist())
    assert '"meta.inner.word": text' in refusal(saved(as_parquet(table)))


@pytest.mark.parametrize("writer", WRITERS)
def test_the_report_names_the_columns(saved, writer):
    with open_vectors(saved(WRITERS[writer](WIDE[["word", *DIMENSIONS]]))) as file:
        assert file.columns_read == 'keys from column "word", vectors from columns "d0" to "d11"'


def test_parquet_keys_may_be_the_pandas_index_or_uuids(saved):
    assert rows_of(saved(pd.DataFrame(VECTORS, index=KEYS).to_parquet())) == (KEYS, VECTORS.tolist())
    ids = [uuid.UUID(int=number) for number in range(len(KEYS))]
    table = {
        "id": pa.array([one.bytes for one in ids], pa.uuid()),
        "v": pa.FixedShapeTensorArray.from_numpy_ndarray(VECTORS),
    }
    assert rows_of(saved(as_parquet(table))) == ([*map(str, ids)], VECTORS.tolist())


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("keys", [["007", "1e3", "1.0", "010"], [17, 2**60 + 1, 0, 5], ["a\nb", " c ", "d\te", "f"]])
def test_keys_stay_as_they_are(saved, writer, keys):
    frame = pd.DataFrame({"id": keys, "v": VECTORS[:4].tolist()})
    assert load(saved(WRITERS[writer](frame))).words == [*map(str, keys)]


def test_postgres_writes_tabs_without_quotes(saved):
    loaded = load(saved(b'"\t[1,2]\nthe\t[3,4]\nnone\t\\N\n"a\t[5,6]\nb"\t[7,8]\n'))
    assert (loaded.words, loaded.anomalies) == (['"', "the", '"a', 'b"'], {MISSING_VECTORS: AnomalyCount(1, 3)})
    assert load(saved(b'"a"\t[1,2]\n"\t[3,4]\nthe\t[5,6]\n"\t[7,8]\n')).words[1:] == ['"', "the", '"']


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("bad_row", [0, 1, 140])
@pytest.mark.parametrize("shape", ["lists", "missing-list", "wide", "key-last"])
def test_a_vector_with_nan_is_skipped_and_counted(saved, writer, bad_row, shape):
    keys, vectors = [f"w{row}" for row in range(150)], exact_vectors(150, 3)
    vectors[bad_row, 1:] = np.nan
    lists = [None if shape == "missing-list" and row == bad_row else one for row, one in enumerate(vectors.tolist())]
    frame = pd.DataFrame(vectors).assign(word=keys, v=lists).rename(columns=str)
    columns = {"wide": ["word", *"012"], "key-last": [*"012", "word"]}.get(shape, ["word", "v"])
    loaded = load(saved(WRITERS[writer](frame[columns])))
    assert (loaded.words, loaded.vectors) == (
        np.delete(keys, bad_row).tolist(),
        np.delete(vectors, bad_row, 0).tolist(),
    )
    assert [tally.count for anomaly, tally in loaded.anomalies.items() if "vector" in anomaly] == [1]


def test_pythons_own_json_may_have_nan(saved):
    lines = (json.dumps({"word": word, "v": [number, 1]}) for word, number in (("a", np.nan), ("b", 2), (np.nan, 3)))
    loaded = load(saved("\n".join(lines).encode()))
    assert (loaded.words, len(loaded.anomalies)) == (["b"], 2)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("frame", "asked_for", "options"),
    [
        (LISTS.assign(note=KEYS[::-1]), "--key", {"key": "word"}),
        (LISTS.rename(columns={"word": "name"}).assign(sku=range(70, 70 + len(KEYS))), "--key", {"key": "name"}),
        (LISTS.rename(columns={"word": "created"}).reset_index(names="id"), "--key", {"key": "created"}),
        (
            WIDE.reset_index(names="id")[["id", "word", *DIMENSIONS]].rename(columns={"word": "label"}),
            "--key",
            {"key": "label"},
        ),
        (
            WIDE.assign(index=range(70, 70 + len(KEYS)))[["index", "word", *DIMENSIONS]].rename(
                columns={"word": "label"}
            ),
            "--key",
            {"key": "label"},
        ),
        (LISTS.assign(tokens=[[4, 5]] * len(KEYS)), "--vector", {"vector": "embedding"}),
        (WIDE.assign(share=0.5), "--vector", {"vector": "d0:d11"}),
        (WIDE.assign(d12=range(90, 90 + len(KEYS)))[[*DIMENSIONS, "d12", "word"]], "--vector", {"vector": "d0:d11"}),
    ],
)
def test_two_readings_need_a_choice(saved, writer, frame, asked_for, options):
    path = saved(WRITERS[writer](frame))
    assert f"choose with {asked_for} NAME" in (message := refusal(path))
    assert all(f'"{name}"' in message for name in frame.columns if name not in DIMENSIONS)
    assert rows_of(path, **options) == (KEYS, VECTORS.tolist())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_range_of_numbered_columns_goes_by_their_numbers(saved, writer):
    path = saved(WRITERS[writer](WIDE[sorted(WIDE.columns)]))
    assert rows_of(path, key="word", vector="d0:d11") == (KEYS, VECTORS.tolist())


def test_columns_without_names_go_by_number(saved):
    path = saved(b"dog N 12 0.5 1.5\ncat V 40 2.5 0.5\n")
    assert rows_of(path, key="1", vector="4:5") == (["dog", "cat"], [[0.5, 1.5], [2.5, 0.5]])


@pytest.mark.parametrize("writer", ["csv", "json-lines", "parquet"])
def test_limit_and_prefix(saved, writer):
    frame = pd.DataFrame({"word": ["de/a", "en/b", "en/c", "en/d"], "v": [[1.5], [2.5, 1], [3.5, 1], [4.5]]})
    assert rows_of(saved(WRITERS[writer](frame)), prefix="en/", limit=2) == (["b", "c"], [[2.5, 1], [3.5, 1]])


GOOD = b'word,v\ndog,"[0.5, 1]"\ncat,"[2, 0.25]"\n'
RECORD = b'{"word": "dog", "v": [0.5, 1]}\n'
RAGGED = pd.DataFrame({"word": ["dog", "cat"], "v": [[0.5, 1], [0.5, 1, 2]]})
BAD_TABLES = [
    (as_csv(RAGGED), "line 3 ('cat'): it has 3 dimensions, and the first vector 2"),
    (as_json_lines(RAGGED), "line 2 ('cat'): it has 3 dimensions"),
    (RAGGED.to_parquet(), "row 2 ('cat'): it has 3 dimensions"),
    (as_csv(pd.DataFrame({"word": ["a"], "v": [np.ones(1536) / 2]})), "shortened with '...'"),
    (GOOD + b'cow,"[0.5, x]"\n', "line 4 ('cow'): it has 'x' where a number should be"),
    (GOOD + b'cow,"[0.5,,1]"\n', "two commas"),
    (GOOD + b'cow,"[[0.5], [1]]"\n', "several lists"),
    (GOOD + b'cow,"[0.5, 1"\n', "no closing bracket"),
    (GOOD + b'cow,"[0.5, 1', "line 4 has a quote that is not closed at the end of its cell, or the file is cut short"),
    (GOOD + b'a,cow,"[0.5, 1]"\n', "line 4 has 3 columns, but line 1 has 2"),
    (b"My vectors\n" + GOOD, "line 1 is neither a row nor"),
    (b"My vectors,\n" + GOOD, "line 1 is neither a row nor"),
    (b"Title,,,\nword,tag,0,1\ndog,N,.5,.1\ncat,V,.2,.1\n", "line 1 is neither a row nor"),
    (b"Wort,Art,0,1\ndog,N,.5,.1\ncat,V,.2,.1\n", "could be a word or the columns' names"),
    (b"word,count,x,y\ndog,12,.5,.1\ncat,40,.2,.1\ncow,7,.3,.1\n", "not clear where the vectors are"),
    (b"word,frequency,x,y\ndog,.01,.5,.1\ncat,.02,.2,.1\n", "not clear where the vectors are"),
    (b'"a"\t[1,2]\n' * 120_000 + b'"\t[1,2]\nthe\t[3,4]\n"\t[5,6]\n', "line 120,001 has a quote that is not closed"),
    (b"d0,d1,d2,word\n,.5,.1,dog\n,.2,.1,cat\n", "not clear where the vectors are"),
    (GOOD.replace(b"\n", b"\r"), "carriage return"),
    (RECORD.replace(b"\n", b"\r") * 3, "carriage return"),
    (b"word,embedding\n", "header but no vectors"),
    (as_csv(LISTS[["embedding"]]), "no column of keys"),
    (b"dog 1:0.5 7:0.25\ncat 2:1\n", "has sparse vectors"),
    (b"2 9\ndog 1:0.5 7:0.25\ncat 2:1\n", "has sparse vectors"),
    (b'word,v\ndog,"{1:0.5,7:0.25}/9"\n', "vector is sparse"),
    (LISTS[["embedding"]].to_parquet(), "no column of keys"),
    (LISTS[["word"]].to_parquet(), "no column holds vectors"),
    (LISTS.assign(word="noun").rename(columns={"word": "tag"}).assign(id=range(len(KEYS))).to_parquet(), "--key"),
    (LISTS.to_parquet()[:-20], "Parquet file that is cut short or damaged"),
    (LISTS[:0].to_parquet(), "holds"),
    (RECORD + b'{"word": "cat", "v": [0.5', "line 2 is not valid JSON"),
    (RECORD + b'{"v": [0.5, 1]}\n', 'line 2 has no field "word"'),
    (RECORD * 2 + b'{"word": 1.5, "v": [0.5, 1]}\n', "neither text nor a whole number"),
    (RECORD + b'{"word": "cat", "v": [0.5, "x"]}\n', "not a list of numbers"),
    (
        b'{"w": "a", "d0": 0.5, "d1": 1.5}\n' * 100 + b'{"w": "b", "d0": 0.5, "d1": 1.5, "d2": 0.5}\n',
        'a number in "d2"',
    ),
    (RECORD + b"7\n", "line 2 is not a JSON object"),
    (LISTS.to_json().encode(), "one JSON document"),
    (LISTS.to_json(orient="records").encode(), "one JSON document"),
    (LISTS.to_json(orient="records", indent=1).encode(), "one JSON document"),
    (json.dumps(dict(zip(KEYS, VECTORS.tolist(), strict=True))).encode(), "one JSON document"),
    (zipped("[Content_Types].xml"), "save the sheet as CSV"),
    (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(500), "save the sheet as CSV"),
    (zipped("model/data.pkl"), "PyTorch file"),
    (b"SQLite format 3\0" + bytes(100), "SQLite"),
    (VECTORS.tobytes(), "binary file in a format that weproxy does not read"),
    (random.Random(0).randbytes(5000), "binary file in a format that weproxy does not read"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_TABLES, ids=[cause for _, cause in BAD_TABLES])
def test_a_bad_table_is_refused_with_its_cause(saved, content, cause):
    assert cause in refusal(saved(content))


def test_feather_is_named(tmp_path):
    LISTS.to_feather(path := tmp_path / "vectors")
    assert "Arrow or Feather" in refusal(path)


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (GOOD, {"key": "Word"}, 'it has no column "Word"; did you mean word'),
        (GOOD, {"vector": "word"}, '--vector cannot use the column "word" (text)'),
        (GOOD, {"key": "v", "vector": "v"}, "both have"),
        (as_csv(WIDE), {"vector": "d0"}, "use --vector FIRST:LAST"),
        (as_csv(WIDE), {"vector": "d3:d0"}, "is empty"),
        (b'a,a,v\nx,y,"[1,2]"\n', {"key": "a"}, '2 columns named "a"'),
        (b"1 2\ndog 1 2\n", {"key": "1"}, "no columns to choose from"),
    ],
)
def test_a_bad_choice_is_refused_with_its_cause(saved, content, options, cause):
    assert cause in refusal(saved(content), **options)


@pytest.mark.parametrize("writer", ["csv", "tsv", "json-lines", "parquet"])
@pytest.mark.parametrize("frame", [LISTS[:4], WIDE[["d2", "d3", "word"]][:4], WIDE[["d5", "word", "d2", "d3"]][:4]])
def test_a_cut_file_never_gives_a_wrong_row_unnoticed(saved, writer, frame):
    content, options = WRITERS[writer](frame), {"key": "word", "vector": "d2:d3" if "d2" in frame else "embedding"}
    whole = [*zip(*rows_of(saved(content), **options), strict=True)]
    for size in range(0, len(content), 1 + len(content) // 150):
        try:
            loaded = load(saved(content[:size]), **options)
        except UserError:
            continue
        rows = [*zip(loaded.words, loaded.vectors, strict=True)]
        assert rows == whole[: len(rows)] or UNFINISHED in loaded.anomalies


def random_table(seed):
    """A file, its keys and vectors, and the options that say where they are."""
    draw = random.Random(seed)
    rows, width = draw.choice([4, 9, 30, 120]), draw.choice([2, 3, 9, 40])
    keys = [draw.choice(KEYS) + f"{row}x" * (row > 0) for row in range(rows)]
    vectors = exact_vectors(rows, width, seed)
    name = draw.choice(["{}", "d{}", "V{}"])
    numbers = {name.format(at): vectors[:, at] for at in range(width)}
    vector = draw.choice([numbers, {"v": vectors.tolist()}, {"v": list(vectors)}])
    extras = [
        {"id": range(rows)},
        {"count": [draw.randrange(10, 9999) for _ in keys]},
        {"tag": [draw.choice(["noun", "verb"]) for _ in keys]},
        {"tokens": [[row, 7, 9] for row in range(rows)]},
    ]
    parts = [{"word": keys}, vector, *draw.sample(extras, draw.randrange(3))]
    draw.shuffle(parts)
    frame = pd.DataFrame({name: values for part in parts for name, values in part.items()})
    if draw.random() < 0.3:
        content = as_csv(frame, header=False, sep=draw.choice(",;\t"))
        names = {name: str(at) for at, name in enumerate(frame.columns, 1)}
    else:
        content, names = draw.choice([*WRITERS.values()])(frame), {name: name for name in frame.columns}
    ends = dict.fromkeys([names[next(iter(vector))], names[next(reversed(vector))]])
    return content, (keys, vectors.tolist()), {"key": names["word"], "vector": ":".join(ends)}


def test_a_random_table_is_read_right_or_asks_for_a_choice(saved):
    found_alone = 0
    for seed in range(250):
        content, expected, options = random_table(seed)
        assert rows_of(path := saved(content), **options) == expected, seed
        try:
            assert rows_of(path) == expected, seed
            found_alone += 1
        except UserError as error:
            assert "choose with --" in str(error), seed
    assert found_alone > 100


@pytest.mark.parametrize("row", [b'w,"[%b]"\n', b'{"w": "w", "v": [%b]}\n'])
def test_memory_does_not_grow_with_the_file(saved, row):
    load(saved(GOOD))  # compiling the parser is not part of the measure
    path = saved(gzip.compress(row % b",".join([b"0.123456789012345678"] * 300) * 4000, 1))
    tracemalloc.start()
    try:
        with open_vectors(path) as file:
            assert sum(len(batch.words) for batch in file.batches()) == 4000
        assert tracemalloc.get_traced_memory()[1] < 15_000_000
    finally:
        tracemalloc.stop()


def test_other_commands_do_not_import_the_readers_libraries():
    code = "import sys, weproxy.cli; print({'pyarrow', 'safetensors', 'ml_dtypes', 'pandas'} & {*sys.modules})"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
