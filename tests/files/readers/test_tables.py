"""Quotes and short rows in tables: each row is read as it was meant, or there is a message."""

import csv
import io
import sys
from pathlib import Path

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jitney.files.inputs import InputFile, Quoting
from jitney.files.rows import BadFile, BadRow

SPANNING = ['"Open the door', "It is late", 'He is 6 foot 2"']
AWKWARD = ['"Mind the gap," he said.', "two\nlines", "a\ttab", "a, b", '"Whole"', "plain"]


def texts_of(content, name="a.tsv", **options):
    if name != "-":
        Path(name).write_bytes(content.encode())
    with InputFile(name, column="text", **options).rows() as rows:
        return [f"bad: {v}" if isinstance(v, BadRow) else v for _, v, *_ in rows]


def unquoted(texts, delimiter="\t", row="{n}|{text}"):
    lines = [row.format(n=n, text=text) for n, text in [("id", "text"), *enumerate(texts)]]
    return "".join(f"{line}\n".replace("|", delimiter) for line in lines)


def quoted(texts, delimiter="\t", **options):
    csv.writer(file := io.StringIO(), delimiter=delimiter, **options).writerows(
        [("id", "text"), *enumerate(texts)]
    )
    return file.getvalue()


@pytest.mark.parametrize("row", ["{n}|{text}", "{text}|{n}", "{n}|{text}|x", "{text}"])
@pytest.mark.parametrize(
    "texts",
    [
        ['"Mind the gap," he said.', "plain"],
        [*SPANNING, '"Mind the gap," he said.'],
        ['A 5" disk', *SPANNING],
        ['"Whole"', 'He said "no"'],
        ['"Never closed', "plain"],
    ],
)
def test_unquoted_tsv_gives_each_row_as_it_stands(texts, row):
    assert texts_of(unquoted(texts, row=row)) == texts


@pytest.mark.parametrize("row", ["{n}|{text}", "{text}|{n}", "{n}|{text}|x", "{text}", "|{text}"])
def test_tsv_that_can_be_read_both_ways_stops_the_run(row):
    with pytest.raises(BadFile, match=r"lines 2 to 4 may be a row each.*--quoting none"):
        texts_of(unquoted(SPANNING, row=row))


def test_a_cell_between_quotes_for_no_reason_stops_the_run():
    with pytest.raises(BadFile, match="line 3 has a cell between quotes"):
        texts_of(unquoted(["plain", '"Whole"']))


def test_the_option_settles_the_doubt():
    assert texts_of(unquoted(SPANNING), quoting=Quoting.NONE) == SPANNING
    joined = "Open the door\n1\tIt is late\n2\tHe is 6 foot 2"
    assert texts_of(unquoted(SPANNING), quoting=Quoting.CSV) == [joined]


@pytest.mark.parametrize("text", AWKWARD)
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
def test_tsv_from_pythons_csv_reads_right(text, quoting):
    assert texts_of(quoted(["a", text, "b"], quoting=quoting)) == ["a", text, "b"]


@pytest.mark.parametrize("index", [True, False])
def test_tsv_from_pandas_reads_right(index):
    assert texts_of(pandas.DataFrame({"text": AWKWARD}).to_csv(sep="\t", index=index)) == AWKWARD


@pytest.mark.parametrize("count", [1, 2])
def test_tsv_whose_cells_with_commas_are_quoted_as_by_excel_reads_right(count):
    assert texts_of(unquoted(['"a, b"', "c"] * count)) == ["a, b", "c"] * count


def test_tsv_with_a_comma_outside_quotes_is_not_taken_for_excels():
    with pytest.raises(BadFile, match="line 2 has a cell between quotes"):
        texts_of(unquoted(['"a, b"', "c, d"]))


def test_an_empty_text_in_a_bare_cell_of_json_is_no_sign_of_quoting():
    assert texts_of(unquoted(['"Whole"'], row='{n}|{text}|{{"a":""}}')) == ['"Whole"']


def test_unquoted_tsv_with_a_quote_from_one_cell_to_the_next_gives_each_cell():
    assert texts_of('text\tsize\n"Open\t5"\n') == ['"Open']


def written(texts, header, delimiter):
    rows = [{"id": n, "text": text, "label": "good"} for n, text in enumerate(texts, 1)]
    return pandas.DataFrame(rows)[header.split()].to_csv(sep=delimiter, index=False)


@pytest.mark.parametrize("header", ["id text", "text label", "label text", "id text label"])
@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "text",
    [
        "Hello,\nthanks",
        "Dear Bob, hi\nthanks",
        "Roses are red,\nviolets are blue,\nsugar is sweet",
        "x=1;\ny=2;",
        "if x:\n\treturn 1",
        "func f() {\n\treturn 1\n}",
        '{\n\t"a": 1,\n\t"b": 2\n}',
        "[1,\n2,\n3]",
    ],
)
def test_a_clean_table_whose_one_quoted_cell_is_verse_or_code_reads_right(text, delimiter, header):
    texts = ["plain", text, "end"]
    assert texts_of(written(texts, header, delimiter), "a") == texts


@pytest.mark.parametrize("order", [1, -1])
def test_a_csv_cell_that_holds_rows_reads_right_if_another_cell_is_quoted(order):
    texts = ["log\n2024-01-01,up\n2024-01-02,down", *["plain"] * 300, "a, b"][::order]
    assert texts_of(written(texts, "id text", ","), "a.csv") == texts


def test_a_quoted_cell_that_looks_like_rows_reads_right_if_other_cells_show_the_quoting():
    assert texts_of(quoted(texts := ["a\n1\tb", 'say "c"'])) == texts


def test_quotes_around_a_cell_with_a_tab_are_not_taken_for_bare_ones():
    with pytest.raises(BadFile, match="lines 2 to 3 may be a row each"):
        texts_of('text\tnote\ttag\n"a\tb"\t"c\nd\te"\tx\n')


def test_a_pipe_is_judged_by_lines_far_past_its_head(monkeypatch):
    texts = ["plain"] * 500 + SPANNING + ["plain"] * 3000 + ['"Mind the gap," he said.']
    piped = io.BufferedReader(io.BytesIO(unquoted(texts).encode()))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(piped))
    assert texts_of(None, "-") == texts


def test_a_large_file_in_doubt_is_not_read_to_its_end():
    texts = SPANNING + ["plain"] * 11_000 + ['"Mind the gap," he said.']
    with pytest.raises(BadFile, match="lines 2 to 4 may be a row each"):
        texts_of(unquoted(texts))


@pytest.mark.parametrize("between", [0, 300])
@pytest.mark.parametrize("order", [1, -1])
def test_tsv_that_mixes_both_customs_stops_the_run(between, order):
    texts = ['"two\nlines"', *["plain"] * between, '"Mind the gap," he said.']
    with pytest.raises(BadFile, match=r"seems to be quoted as in CSV, but line \d+ is not"):
        texts_of(unquoted(texts[::order]))


@pytest.mark.parametrize("row", ["{n}|{text}", "{text}|{n}", "x|{text}"])
@pytest.mark.parametrize("delimiter", ",;")
def test_a_stray_quote_in_csv_swallows_no_rows(row, delimiter):
    content = unquoted(["plain"] * 200 + SPANNING, delimiter, row)
    with pytest.raises(BadFile, match="lines 202 to 204 may be a row each"):
        texts_of(content, "a.csv")
    assert texts_of(content, "a.csv", quoting=Quoting.NONE)[200:] == SPANNING


def test_a_stray_quote_that_ends_in_another_column_spoils_only_its_row():
    assert texts_of('id,text,size\n1,"a,x\n2,b,y\n3,c,5"\n', "a.csv") == [
        "bad: a quote in it is not closed, or not doubled",
        "b",
        "c",
    ]


@pytest.mark.parametrize("row", ["{n}|{text}", "{text}|{n}", "x|{text}"])
@pytest.mark.parametrize("text", ["12 Main St\nSpringfield, IL", "Flat 2\n12, High St", "a\nb"])
def test_a_csv_cell_of_several_lines_with_commas_reads_right(row, text):
    assert texts_of(unquoted([f'"{text}"'], ",", row), "a.csv") == [text]


@given(
    st.lists(st.text('ab ,;"\t\n', max_size=8).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",\t"),
)
def test_a_quoted_table_is_never_misread(texts, delimiter):
    try:
        assert texts_of(quoted(texts, delimiter), "a") == texts
    except BadFile:
        assert delimiter == "\t"
        assert texts_of(quoted(texts, delimiter), "a", quoting=Quoting.CSV) == texts


@given(st.lists(st.from_regex(r'"?a( "b")?"?c?', fullmatch=True), min_size=1, max_size=6))
def test_an_unquoted_table_is_never_misread(texts):
    texts = [text.replace('""', '"') for text in texts]  # Doubled quotes are a sign of quoting.
    try:
        assert texts_of(unquoted(texts)) == texts
    except BadFile:
        assert texts_of(unquoted(texts), quoting=Quoting.NONE) == texts


@pytest.mark.parametrize(
    "content",
    [
        "id,text,note,tag\n1,a,x,y\n2,b\n3,c,x\n",
        "id,text,note\n1,a\n2,b\n3,c",
        "name,text,note\nAnn,a,x\nBob Lee,b\nCy,c\n",
        "text\tlabel\na\tx\nb\n\nc\n",
        "id,text,score\n1,a,5\n2,b\n3,c\n",
    ],
)
def test_a_row_without_its_trailing_empty_cells_is_read(content):
    assert texts_of(content, "a.csv") == ["a", "b", "c"]


def test_a_short_row_with_a_quoted_comma_is_read():
    assert texts_of('id,text,note\n1,a,x\n2,"b, c"\n', "a.csv") == ["a", "b, c"]


def test_the_missing_cells_of_a_short_row_are_empty():
    Path("a.csv").write_text("text,title,id\na\n")
    with InputFile("a.csv", column=["text", "title"], keep=["id"]).rows() as rows:
        assert [row[1:3] for row in rows] == [({"text": "a", "title": ""}, {"id": ""})]


@pytest.mark.parametrize(
    ("rows", "reasons"),
    [
        ("2\n", ["it has 1 cells, the header 3"]),
        ("no id,7\n", ["may not be the last"]),
        ("2,7\n", ["may not be the last"]),
        ("2,first half\n\nsecond half,7\n", ["part of a row"] * 2),
        ('2,"a "b"\nand more, of it\n', ["not doubled", "part of a row"]),
    ],
)
def test_a_short_row_whose_cell_is_in_doubt_is_bad(rows, reasons):
    first, *bad, last = texts_of(f"id,text,score\n1,a,5\n{rows}3,c\n", "a.csv")
    assert (first, last) == ("a", "c")
    assert [reason in text for reason, text in zip(reasons, bad, strict=True)] == [True] * len(bad)


def test_a_row_that_a_line_break_has_cut_is_bad_though_the_table_has_no_ids():
    texts = texts_of("name,text,label\n" + "Ann,a,x\n" * 5 + "Bob,one half\nthe rest,x\n", "a.csv")
    assert ["part of a row" in text for text in texts[5:]] == [True, True]
