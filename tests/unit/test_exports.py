"""Tables as pandas, R and spreadsheets save them give the rows of a clean file, or a message that names the cause."""

import csv
import io

import numpy as np
import pytest

from tests.support.vector_files import load, refusal
from weproxy.formats import AnomalyCount

WORDS = ["the", ",", '"', "1984", "New York", "Apollo 11", "café", "3.14", "word", "a;b", 'say "hi"', "0"]
ROWS = "dog 0.1 0.2 0.3\ncat 0.2 0.1 0.3\ncow 0.3 0.1 0.5\n"
VECTORS = np.array([[0.1, 0.2, 0.3], [0.2, 0.1, 0.3], [0.3, 0.1, 0.5]], np.float32).tolist()

# The cells before the numbers, in the heading and in a row, and the names of the numbers' columns.
SHAPES = {
    "bare": (None, ["{word}"], "{}"),
    "index": ([""], ["{word}"], "{}"),
    "named": (["word"], ["{word}"], "{}"),
    "named-dimensions": (["my word"], ["{word}"], "dim {}"),
    "numbered": (None, ["{row}", "{word}"], "{}"),
    "numbered-and-named": (["", "word"], ["{row}", "{word}"], "{}"),
    "saved-twice": (["", "Unnamed: 0", "word"], ["{row}", "{row}", "{word}"], "{}"),
    "filtered": (["", "word"], ["{row}7", "{word}"], "{}"),
    "r-matrix": ([], ["{word}"], "V{}"),
    "r-frame": (["word"], ["{row}", "{word}"], "X{}"),
}


@pytest.fixture
def text(saved):
    return lambda content: saved(content.encode())


@pytest.mark.parametrize("width", [2, 3, 50])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
@pytest.mark.parametrize("separator", " \t,;")
@pytest.mark.parametrize("shape", SHAPES)
def test_an_export_gives_the_rows_of_a_clean_file(text, shape, separator, quoting, width):
    heading, start, name = SHAPES[shape]
    vectors = np.random.default_rng(width).normal(size=(len(WORDS), width)).astype(np.float32).tolist()
    writer = csv.writer(content := io.StringIO(), delimiter=separator, quoting=quoting)
    if heading is not None:
        writer.writerow([*heading, *map(name.format, range(width))])
    for row, (word, vector) in enumerate(zip(WORDS, vectors, strict=True)):
        writer.writerow([*(cell.format(word=word, row=row) for cell in start), *vector])
    loaded = load(text(content.getvalue()))
    assert (loaded.words, loaded.vectors) == (WORDS, vectors)


@pytest.mark.parametrize(
    "content",
    [
        "word 0 1 2\n" + ROWS,
        "0 1 2 3\n" + ROWS,
        "# word 0 1 2\n" + ROWS,
        "word 0.00 1.00 2.00\n" + ROWS,
        "word 0E+00 1E+00 2.0E+00\n" + ROWS,
        "word 4 7 9\n" + ROWS,
        "3 3\nword 0 1 2\n" + ROWS,
        "word x y z\n" + ROWS.replace("cow", "word x y z\ncow"),
        "0 dog .1 .2 .3\n1 cat .2 .1 .3\n2 cow .3 .1 .5\n",
        "     1\tdog .1 .2 .3\n     2\tcat .2 .1 .3\n     3\tcow .3 .1 .5\n",
        "  word    0    1    2\n0  dog  0.1  0.2  0.3\n1  cat  0.2  0.1  0.3\n2  cow  0.3  0.1  0.5\n",
        ROWS.replace(" ", ", "),
        "dog,0.1 0.2 0.3\ncat,0.2 0.1 0.3\ncow,0.3 0.1 0.5\n",
        "dog 0.1,0.2,0.3\ncat 0.2,0.1,0.3\ncow 0.3,0.1,0.5\n",
        ROWS.replace(".", ","),
        ROWS.replace(" ", ";").replace(".", ","),
        'dog,"0,1","0,2","0,3"\ncat,"0,2","0,1","0,3"\ncow,"0,3","0,1","0,5"\n',
        "\ufeff,word,x,y,z,\r\n,,,,,\r\n,dog,.1,.2,.3,\r\n,cat,.2,.1,.3,\r\n,cow,.3,.1,5E-1,\r\n,,,,,\r\n",
        ROWS.replace("0.5", "5e\N{MINUS SIGN}1"),
    ],
)
def test_other_ways_to_save_the_same_rows(text, content):
    loaded = load(text(content))
    assert (loaded.words, loaded.vectors) == (["dog", "cat", "cow"], VECTORS)


def test_what_is_left_out_is_reported_and_the_prefix_applies_to_the_word(text):
    loaded = load(text('"word" "V1" "V2"\n"1" "en/a \\"b\\"" 0.5 1\n"2" "de/en/c" 2 0.5\n'), prefix="en/")
    assert (loaded.words, loaded.vectors, loaded.positions) == (['a "b"'], [[0.5, 1]], [2])
    assert loaded.anomalies == {
        "lines of column names skipped": AnomalyCount(1, 1),
        "row numbers dropped": AnomalyCount(2, 2),
        "quotes around words removed": AnomalyCount(2, 2),
    }


def test_a_word_that_pandas_took_for_missing_is_skipped(text):
    loaded = load(text(" word 0 1\n0 dog .1 .2\n1  .3 .4\n2 cat .5 .6\n"))
    assert (loaded.words, loaded.anomalies["empty words skipped"]) == (["dog", "cat"], AnomalyCount(1, 3))


def test_ids_after_row_numbers_are_the_words(text):
    loaded = load(text(",item,0,1\n0,1001,0.5,1.5\n1,17,2.5,0.5\n"))
    assert (loaded.words, loaded.vectors) == (["1001", "17"], [[0.5, 1.5], [2.5, 0.5]])


@pytest.mark.parametrize(
    "words",
    [
        ["0", "1", "2", "3"],
        ["1 April", "2 April", "3 April"],
        ["1 April", "1 May", "10 Downing Street"],
        ["0 a", "1 b", "2 c", "dog"],
        ["word", "token", "id"],
        ['{"a":', "[1,2]", "{"],
        ["PAR1", "GGUF", "1:2"],
        ['"', '""', '""""', '"a"', '"a b"'],
        ['"a"', "b", '"c"'],
        [",", "1,000", "a;b", ";", "1,2,3"],
    ],
    ids=str,
)
@pytest.mark.parametrize("after_word", " \t")
@pytest.mark.parametrize("is_declared", [False, True])
def test_real_words_are_left_as_they_are(text, words, after_word, is_declared):
    rows = "".join(f"{word}{after_word}0.5 -1.5 2.5\n" for word in words)
    loaded = load(text(f"{len(words)} 3\n" * is_declared + rows))
    assert (loaded.words, loaded.vectors, loaded.anomalies) == (words, [[0.5, -1.5, 2.5]] * len(words), {})


@pytest.mark.parametrize(
    "content",
    [
        "dog 0 1 2\ncat 2 0 1\n",
        "0 0 1\n1 1 0\n",
        "word 1.0 2.0 3.0\ncat 0.5 0.1 0.2\n",
        "2 3\ndog 0 1 2\ncat 0.5 0.1 0.2\n",
        "3 2\n7 dwarfs .5 .1\n2 Fast .1 .2\n10 Years .3 .4\n",
        "3 2\ndog 100 .1\ncat 20 .2\ncow 30 .4\n",
    ],
)
def test_whole_numbers_can_be_a_vector_or_part_of_a_word(text, content):
    assert load(text(content)).anomalies == {}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Wort 0 1 2\n" + ROWS, "line 1 could be a word or the columns' names"),
        ("My vectors\n" + ROWS, "line 1 is neither a word with numbers nor"),
        ("My word vectors\nword 0 1 2\n" + ROWS, "line 1 is neither a word with numbers nor"),
        ("sep=,\n" + ROWS.replace(" ", ","), "line 1 is neither a row nor"),
        ("7 dog .1 .2\n2 cat .2 .1\n9 cow .3 .1\n", "if those are row numbers"),
        ("".join(f"{n},w{n},.1,.2\n" for n in range(30)) + "cow,.1,.2\n", "line 31 lacks the row number"),
        ("0 1001 .1 .2\n1 17 .2 .1\n2 523 .3 .1\n", "looks like a count or an id"),
        ("dog .1 .2 900\ncat .2 .1 41\ncow .3 .1 7\n", "the last number after each word is whole"),
        ("word share V1 V2\n" + ROWS, "its column 'share' is named unlike"),
        ("word tag V1 V2\ndog N .1 .2\ncat N .2 .1\n", "both the columns 'word' and 'tag'"),
        ("dog,N,.1,.2\ncat,N,.2,.1\n", "not clear which column has the keys"),
        (",0,1,2\n0,.1,.2,.3\n1,.2,.1,.3\n", "row numbers but no words"),
        ("dog 0.1;0.2;0.3\ncat 0.2;0.1;0.3\n", "two kinds of separator"),
        ("dog,.1,.2\ncat,.2,.1\ncow,.3,.1,.4\n", "line 3 has 4 columns, but line 1 has 3"),
        ("dog,.1,.2\n" * 30 + "cow,.4\n", "line 31 has 1 number"),
        ("dog,.1,.2\n" * 30 + '"a\ncow",.4,.1\n', "line 31 has a quote that is not closed"),
        ("0,0,dog,.1,.2\n1,1,cat,.2,.1\n2,2,cow,.3,.1\n3,3,hen\n", "line 4 has 3 columns"),
        ("3 2\n0 5 7 9\n1 6 2 3\n2 4 4 1\n", "but the header says 2"),
    ],
)
def test_a_table_that_is_unclear_is_refused_with_its_cause(text, content, cause):
    assert cause in refusal(text(content))
