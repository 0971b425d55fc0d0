"""``--data`` takes a file however it was saved."""

import itertools
import unicodedata

import pytest

from ep_ops.cli import UsageError
from ep_ops.cli.train_options import read_text

FRENCH = (
    "Le café était fermé, et l'élève est déjà reparti à la bibliothèque près de la forêt.\nÇa coûte très cher.\n" * 4
)
RUSSIAN = "Каждый эксперт получает только те слова, которые выбрал для него маршрутизатор этого слоя.\n" * 4
POLISH = "Zażółć gęślą jaźń. Każdy ekspert otrzymuje tylko te słowa, które wybrał dla niego router.\n" * 4
JAPANESE = "それぞれの専門家は、選ばれた単語だけを受け取ります。これは短い例の文章です。\n" * 4


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *[(FRENCH, name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")],
        (RUSSIAN, "cp1251"),
        ("Příliš žluťoučký kůň úpěl ďábelské ódy, a všechny děti ve městě četly krásné příběhy.\n" * 4, "cp1250"),
        ("Każdy ekspert otrzymuje tylko te słowa, które wybrał dla niego router.\n" * 4, "cp1250"),
        (POLISH, "cp1250"),
        (POLISH, "iso8859-2"),
        ("It\u2019s a café \u2013 \u201cthe best\u201d, they say \u2013 and a coffee costs €2.\n" * 4, "cp1252"),
        (JAPANESE, "shift_jis"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_way_of_saving_gives_the_same_bytes(tmp_path, text, encoding):
    lines = zip(text.splitlines(), itertools.cycle(["\r\n", "\r", "\n"]))
    (tmp_path / "a.txt").write_bytes("".join(line + end for line, end in lines).encode(encoding))
    data, source = read_text(tmp_path / "a.txt", None, 10)
    assert data == text.encode()
    assert "detected as" in source


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize(
    ("text", "last", "encoding"),
    [
        (POLISH, "ż", "utf-8"),
        (FRENCH, "\U0001f600", "utf-8"),
        (RUSSIAN, "я", "utf-8-sig"),
        (FRENCH, "\U0001f600", "utf-16"),
        (JAPANESE, "語", "utf-8"),
        (JAPANESE, "語", "shift_jis"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_a_file_cut_inside_its_last_character_gives_the_rest(tmp_path, text, last, encoding, named):
    whole = (text + last).encode(encoding)
    for size in range(len(text.encode(encoding)) + 1, len(whole) + 1):
        (tmp_path / "a.txt").write_bytes(whole[:size])
        data, source = read_text(tmp_path / "a.txt", encoding if named else None, 10)
        assert data.decode() == (text + last if size == len(whole) else text)
        assert ("cut short" in source) == (size < len(whole))


def test_a_stray_nul_decomposed_accents_and_a_named_encoding(tmp_path):
    (tmp_path / "a.txt").write_text(FRENCH + "\0", "utf-8")
    assert read_text(tmp_path / "a.txt", None, 10)[0] == FRENCH.encode() + b"\0"
    (tmp_path / "a.txt").write_text(unicodedata.normalize("NFD", FRENCH), "utf-8")
    assert read_text(tmp_path / "a.txt", None, 10)[0] == FRENCH.encode()
    (tmp_path / "a.txt").write_text(FRENCH, "cp437")
    assert read_text(tmp_path / "a.txt", "cp437", 10)[0] == FRENCH.encode()


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (None, None, "does not exist"),
        (b"", None, "too short: it has 0 bytes"),
        (b"\xef\xbb\xbfshort\r\n", None, "too short: it has 6 bytes of text, and one sequence needs 65"),
        (bytes(range(256)) * 8, None, "does not look like text"),
        (b"caf\xe9 " * 20, "utf-8", "not valid utf-8"),
        (b"text " * 20, "klingon", "not a text encoding"),
        (b"text" * 20, "base64", "not a text encoding"),
    ],
    ids=["missing", "empty", "short", "binary", "wrong encoding", "unknown encoding", "codec for bytes"],
)
def test_a_bad_file_is_named(tmp_path, content, encoding, message):
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_text(tmp_path / "a.txt", encoding, 65)
