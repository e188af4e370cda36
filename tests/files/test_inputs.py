"""Files as people save them give the rows of a clean one, or a message that names the cause."""

import gzip
import re
from pathlib import Path

import pytest

from jitney.files.inputs import Format, InputFile, Quoting
from jitney.files.rows import BadFile, BadRow

TEXTS = ["The bus is late.", 'Café, "東京"; ok']
CLEAN = {
    "a.txt": 'The bus is late.\nCafé, "東京"; ok\n',
    "a.jsonl": '{"text": "The bus is late."}\n{"text": "Café, \\"東京\\"; ok"}\n',
    "a.csv": 'text,id\nThe bus is late.,1\n"Café, ""東京""; ok",2\n',
}
SAVED = {
    "clean": lambda text: text.encode(),
    "mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16, no mark": lambda text: text.encode("utf-16-le"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}
CELL = '"Café, ""東京""; ok"'


def read(name, content, **options):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    with InputFile(name, **options).rows() as rows:
        return [(n, f"bad: {v}" if isinstance(v, BadRow) else v) for n, v, *_ in rows]


def values(name, content, **options):
    return [value for _, value in read(name, content, **options)]


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_encodings_and_line_ends_make_no_difference(name, saved):
    column = None if name == "a.txt" else "TEXT"
    assert values(name, SAVED[saved](CLEAN[name]), column=column) == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        f"id;Text\n1;The bus is late.\n2;{CELL}\n",
        'id\ttext\n1\tThe bus is late.\n2\tCafé, "東京"; ok\n',
        f"sep=;\nid;text\n1;The bus is late.\n;\n2;{CELL}\n",
        f'"Reviews, May; draft\n\nid,text\n1,The bus is late.\n2,{CELL}\n',
        f'id, "text"\n1, The bus is late.\n2, {CELL}\n',
        f"id,text\n1,The bus is late.,\n2,{CELL},\n",
        f"id,text,,\n1,The bus is late.\n2,{CELL},,\n",
        f"id,text\n1,The bus is late.\n\ufeffid,text\n2,{CELL}\n",
        'Reviews\ntext\nThe bus is late.\nCafé, "東京"; ok\n',
    ],
)
def test_tables_of_other_shapes_give_the_same_cells(content):
    assert values("a.csv", content, column="text") == TEXTS


def test_a_row_is_numbered_by_the_line_on_which_it_starts():
    content = 'Title\r\nid,text\r\n1,"two\r\n\r\nlines"\r\n\r\n2,x\r\n'
    assert read("a.csv", content, column="text") == [(3, "two\r\n\r\nlines"), (7, "x")]


def test_bad_rows_of_a_table_are_reported_and_swallow_no_others():
    content = 'id,text,note\n1,a, b,\n2,"open,x\n3,fine,\n4\n5,"also fine",y\nTotal,,\n'
    assert read("a.csv", content, column="text") == [
        (2, "bad: it has 4 cells, the header 3; quote a cell that holds the delimiter"),
        (3, "bad: a quote in it is not closed, or not doubled"),
        (4, "fine"),
        (5, "bad: it has 1 cells, the header 3"),
        (6, "also fine"),
        (7, "bad: its cell in the column 'text' is empty"),
    ]


def test_a_cell_may_be_long_and_a_table_longer_than_its_head():
    cells = ["x" * 200_000, *(f"a\n{number}" for number in range(150))]
    content = "id,text\n" + "".join(f'1,"{cell}"\n' for cell in cells)
    assert values("a.csv", content, column="text") == cells


def test_bad_json_lines_are_reported_one_by_one():
    got = values("a.jsonl", '{"a": 1}\n{"a": \n[1]\n{"b": 2}\n{"A": null}\n', column="a")
    assert [got[0], got[-1]] == [1, None]
    for value, cause in zip(got[1:4], ("not one JSON", "not an object", "['b']"), strict=True):
        assert cause in value


def test_a_stray_nul_spoils_only_its_row():
    spoiled, other = values("a.txt", "The\0 bus\nis late\n")
    assert (spoiled, other) == ("bad: it holds a NUL byte, which text does not", "is late")


def test_an_older_encoding_is_never_guessed():
    content = "plain\nCafé\n".encode("cp1252")
    plain, accented = values("a.txt", content)
    assert plain == "plain"
    assert re.fullmatch("bad: the byte 0xe9 .* --encoding cp1252", accented)
    assert values("a.txt", content, encoding="cp1252") == ["plain", "Café"]


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.csv", "Title\nid;body\n1;x\n", {"column": "text"}, "line 2 has ['id', 'body']"),
        ("a.csv", "id,text\n1,x\n", {}, "with --column"),
        ("a.csv", "TEXT,Text\nx,y\n", {"column": "text"}, "2 columns named 'text'"),
        ("a.csv", "Text\nid,text\n1,x\n", {"column": "text"}, "line 1 or line 2"),
        ("data", '{"a": 1}\n', {}, "--format jsonl or --format text"),
        ("a.json", '["a", "b"]\n["c"]\n', {}, "--format jsonl"),
        ("a.jsonl", '[\n  "a",\n  "b"\n]\n', {}, "several lines"),
        ("a.tar.gz", gzip.compress(b"a.txt" + bytes(95), mtime=0), {}, "binary"),
        ("a.txt", "x\n", {"encoding": "klingon"}, "not a known text encoding"),
        ("a.txt", "abc\n".encode("utf-16")[:-1], {}, "cannot read the input"),
    ],
)
def test_a_file_in_doubt_stops_the_run_with_its_cause(name, content, options, cause):
    with pytest.raises(BadFile, match=re.escape(cause)):
        read(name, content, **options)


def test_options_settle_the_doubt():
    assert values("a.csv", "Text\nid,text\n1,x\n", column="text", header_line=2) == ["x"]
    assert values("a.csv", "TEXT,Text\nx,y\n", column="Text") == ["y"]
    assert values("data", '{"a": 1}\n', format=Format.JSONL) == [{"a": 1}]
    assert values("data", '{"a": 1}\n', format=Format.TEXT) == ['{"a": 1}']
    assert values("data", '{"a": 1}\n', column="a") == [1]


def test_a_title_with_a_comma_that_names_the_column_is_not_taken_for_the_header():
    table = "Reviews, March 2024\n\nid,Reviews\n1,Great\n"
    with pytest.raises(BadFile, match="line 1 or line 3"):
        read("a.csv", table, column="reviews")
    assert values("a.csv", table, column="reviews", header_line=3) == ["Great"]


def test_a_mistyped_column_that_is_some_rows_cell_drops_no_rows():
    table = "id,body,kind\n1,a,image\n2,b,image\n3,c,text\n4,d,image\n"
    with pytest.raises(BadFile, match="first found on line 4"):
        read("a.csv", table, column="text")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("a.jsonl", {"column": [""]}, "--column is given an empty name"),
        ("a.jsonl", {"quoting": Quoting.NONE}, "--quoting does not apply"),
    ],
)
def test_an_option_that_would_have_no_effect_is_refused(name, options, cause):
    with pytest.raises(BadFile, match=cause):
        read(name, '{"a": 1}', **options)


@pytest.mark.parametrize("shape", ["{}\n", "[{}]"])
@pytest.mark.parametrize(
    ("item", "options", "key"),
    [
        ('{"text": "a", "text": "b"}', {"column": "TEXT"}, "text"),
        ('{"text": "a:b", "id": 1, "id" : 2}', {"column": "text", "keep": ["id"]}, "id"),
        ('{"text": [{"k": 1, "k": 2}]}', {"column": "text"}, "k"),
        ('{"text": "a", "id": 1, "id": 2}', {}, "id"),
    ],
)
def test_a_key_with_two_values_makes_a_bad_row(shape, item, options, key):
    name = "a.json" if "[" in shape else "a.jsonl"
    assert values(name, shape.format(item), **options) == [
        f"bad: it has the key {key!r} twice, with different values"
    ]


@pytest.mark.parametrize("item", ['{"text": "a", "x": 1, "x": 2}', '{"text": "a", "text": "a"}'])
def test_a_repeated_key_that_changes_no_input_is_passed_over(item):
    assert values("a.jsonl", item, column="text") == ["a"]


def test_a_kept_name_that_two_keys_match_makes_a_bad_row():
    (value,) = values("a.jsonl", '{"text": "a", "ID": 1, "Id": 2}', column="text", keep=["id"])
    assert value.startswith("bad: it has 2 keys named 'id'")


def test_a_large_integer_is_read_exactly():
    assert values("a.jsonl", f"{10**30 + 1}\n{2**63 + 1}\n") == [10**30 + 1, 2**63 + 1]
