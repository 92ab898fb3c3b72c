"""Reading the word pairs that two spaces are aligned by."""

import pytest

from weproxy.context.dictionary import read_dictionary
from weproxy.errors import UserError


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("pairs.txt", b"Hund dog\nK\xc3\xa4se  cheese"),
        ("pairs.tsv", b"\xef\xbb\xbfHund\tdog\t\r\n\r\nK\xc3\xa4se\t cheese\r\n"),
        ("pairs.CSV", b'"Hund","dog"\rK\xc3\xa4se, cheese\r,\r'),
        ("pairs.csv", "Hund;dog;0,9\r\n;;\r\nKäse;cheese;0,8\r\n".encode()),
        ("pairs.txt", "Hund; dog\nKäse; cheese\n".encode()),
        ("pairs.txt", 'Hund,dog,"a pet; barks"\nKäse,cheese,\n'.encode()),
        ("pairs.csv", "0\tHund\tdog\tnoun\n1\tKäse\tcheese\tnoun\n".encode()),
        ("pairs.txt", "# de-en, by dict.cc\nHund\tdog\tnoun\t[zool.]\nKäse\tcheese\tnoun\n".encode()),
        ("pairs.txt", "Hund dog 0,9\nKäse cheese 0,8\n".encode()),
        ("pairs.txt", "# German and English\nHund - dog\nKäse - cheese\n".encode()),
        ("pairs.txt", "Hund ||| dog ||| 0.9\nKäse ||| cheese ||| 0.8\n".encode()),
        ("pairs.csv", "Q144,Hund,dog\nQ10943,Käse,cheese\n".encode()),
    ],
)
def test_a_dictionary_as_people_save_it(tmp_path, name, saved):
    (tmp_path / name).write_bytes(saved)
    assert read_dictionary(tmp_path / name) == [["Hund", "dog"], ["Käse", "cheese"]]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"a b\nc;d", "line 2 is not two words"),
        (b"a;b;noun\nc;d;noun\ne;;noun", "line 3 is not two words with a semicolon"),
        (b"a b\nc d\nNew York Nueva York", "line 3 has more than two words"),
        (b"der Hund dog\ndie Katze cat", "line 1 has more than two words"),
        (b"", "it has 0 pairs"),
        ("Käse x".encode("utf-16"), "not UTF-8"),
        ("Kase x".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_dictionary(tmp_path, saved, message):
    (tmp_path / "pairs.txt").write_bytes(saved)
    with pytest.raises(UserError, match=message):
        read_dictionary(tmp_path / "pairs.txt")


def test_quotes_in_a_dictionary_go_only_if_they_are_around_both_words(tmp_path):
    (file := tmp_path / "pairs.txt").write_text('"hund"\t"dog"\n"\t"\nzoll\t1"\n')
    assert read_dictionary(file) == [["hund", "dog"], ['"', '"'], ["zoll", '1"']]


@pytest.mark.parametrize("line", ["der {} {}", "{} {} noun", "{} noun {}", "{}\tnoun\t{}"])
def test_a_column_of_tags_is_left_out(tmp_path, line):
    pairs = [[f"Wort{number}", f"word{number}"] for number in range(50)]
    (file := tmp_path / "pairs.txt").write_text("\n".join(line.format(*pair) for pair in pairs))
    assert read_dictionary(file) == pairs


def test_a_comma_after_a_space_is_part_of_a_word(tmp_path):
    (file := tmp_path / "pairs.txt").write_text("hund dog,hound\nkater cat,tom\nkuh cow\n")
    assert read_dictionary(file) == [["hund", "dog,hound"], ["kater", "cat,tom"], ["kuh", "cow"]]


INFLECTED = [[f"Wort{lemma}{ending}", f"word{lemma}"] for lemma in range(60) for ending in "abcdefghijkl"]


@pytest.mark.parametrize("line", ["{0}\t{1}", "{2}\t{0}\t{1}", "{0}\tnoun\t{1}", "{0}\t{1}\tnoun"])
def test_many_forms_may_share_a_translation(tmp_path, line):
    (file := tmp_path / "pairs.txt").write_text("\n".join(line.format(*pair, at) for at, pair in enumerate(INFLECTED)))
    assert read_dictionary(file) == INFLECTED


def test_a_column_that_may_hold_words_or_tags_is_refused(tmp_path):
    (file := tmp_path / "pairs.txt").write_text("\n".join("{0}\t{1}\tsee {0}".format(*pair) for pair in INFLECTED))
    with pytest.raises(UserError, match="column 2 repeats its values, and may hold words or tags"):
        read_dictionary(file)
