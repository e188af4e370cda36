"""A template makes a text of a row's cells, and a schema makes a value of the answer."""

import json
import re
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.inputs import Format, InputFile
from jitney.files.outputs import open_output
from jitney.files.prompts import BadAnswer, Schema, Template
from jitney.files.rows import BadFile, BadRow, Row

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "price": {"type": "number"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}},
    },
    "required": ["price"],
    "$defs": {"stop": {"type": "object", "properties": {"late": {"type": ["boolean", "null"]}}}},
}


def texts_of(name, template, **options):
    with InputFile(name, template=Template(template), **options).rows() as rows:
        return [row.value for row in rows]


def filled(template, **cells):
    Path("a.jsonl").write_text(json.dumps(cells))
    return texts_of("a.jsonl", template)[0]


@pytest.mark.parametrize(
    ("template", "cells", "text"),
    [
        ("{a} and {B}, {a}", {"a": "x", "b": "y"}, "x and y, x"),
        ('{{"k": {{{a}}}}}', {"a": "x"}, '{"k": {x}}'),
        ("{a}|{b}", {"a": "{b} {{ %s \\1", "b": "y"}, "{b} {{ %s \\1|y"),
        ("{Q1: why!}", {"Q1: why!": "x"}, "x"),
        ("{meta.text}", {"meta": {"text": "x"}}, "x"),
        ("{a}|{b}|{c}|{d}", {"a": 0, "b": None, "c": ["é", 1], "d": True}, '0||["é",1]|true'),
        ("{a}", {"a": {"a": 1}}, '{"a":1}'),
    ],
)
def test_a_cell_is_only_ever_text(template, cells, text):
    assert filled(template, **cells) == text


def test_a_dot_reaches_no_attribute_of_a_cell():
    with pytest.raises(BadFile, match=r"a key 'a\.__class__'"):
        filled("{a.__class__}", a="x")


def test_a_row_whose_cells_are_all_empty_is_bad():
    assert isinstance(filled("Sum up: {a} {b}", a=" ", b=None), BadRow)


def test_a_cell_of_bytes_is_a_bad_row():
    pq.write_table(pa.table({"a": [b"\xff"]}), "a.parquet")
    assert "holds bytes" in str(texts_of("a.parquet", "{a}")[0])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize("template", ["{text} {titel}", "{titel}"])
def test_an_unknown_column_stops_the_run_before_any_row(name, template):
    Path("a.csv").write_text("title,text\na,b\n")
    Path("a.jsonl").write_text('{"title": "a", "text": "b"}\n')
    Path("a.json").write_text('[{"title": "a", "text": "b"}]')
    pq.write_table(pa.table({"title": ["a"], "text": ["b"]}), "a.parquet")
    with (
        pytest.raises(BadFile, match=r"'titel'.*'title'"),
        InputFile(name, template=Template(template)).rows(),
    ):
        pass


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ('Answer as {"a": 1}: {text}', "write {{ and }}"),
        ("{text", "write {{ and }}"),
        ("{}", "write {{ and }}"),
        ("Hello", "names no column"),
        ("@missing.txt", "cannot read missing.txt"),
    ],
)
def test_a_broken_template_is_refused(template, cause):
    with pytest.raises(BadFile, match=re.escape(cause)):
        Template(template)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_comes_from_a_file_however_it_was_saved(encoding):
    Path("t.txt").write_bytes("Résumé:\r\n{a}\r\n".encode(encoding))
    assert filled("@t.txt", a="x") == "Résumé:\nx"


def test_a_line_or_a_document_is_the_column_text():
    Path("in").mkdir()
    Path("in/a.txt").write_text("one\ntwo")
    assert texts_of("in/a.txt", "<{text}>", format=Format.TEXT) == ["<one>", "<two>"]
    assert texts_of("in", "{name}: {text}", format=Format.TEXT) == ["a.txt: one\ntwo"]


def test_plain_lines_under_a_template_are_told_of_their_format():
    Path("a.txt").write_text("one\ntwo")
    with pytest.raises(BadFile, match="give --format text"):
        texts_of("a.txt", "<{text}>")


def answer(text, finish_reason="stop", schema=SCHEMA):
    return Schema(schema).read_answer({"text": text, "finish_reason": finish_reason})


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_an_answer_whose_json_has_ended_is_its_value(finish_reason):
    assert answer('{"price": 2}', finish_reason) == {"price": 2}


@pytest.mark.parametrize(
    ("text", "schema"), [('{"price": 2', SCHEMA), ("", SCHEMA), ("12", {"type": "integer"})]
)
def test_an_answer_that_was_cut_off_fails(text, schema):
    assert answer(text, "length", schema).code == "cut_off"


@pytest.mark.parametrize(
    ("text", "cause"), [("Sure!", "not JSON"), ('{"price": "2"}', "$.price"), ("{}", "required")]
)
def test_an_answer_from_a_server_that_ignores_the_schema_fails(text, cause):
    assert (type(answer(text)), cause in str(answer(text))) == (BadAnswer, True)


@pytest.mark.parametrize(
    ("content", "cause"), [("{", "not JSON"), ("[]", "a JSON object"), ('{"type": "text"}', "type")]
)
def test_a_broken_schema_is_refused(content, cause):
    Path("s.json").write_text(content)
    with pytest.raises(BadFile, match=cause):
        Schema.from_file("s.json")


def test_parquet_has_the_schemas_types_whatever_the_answers_show_of_them():
    with open_output("out.parquet", "q", None, Schema(SCHEMA)) as output:
        output.add(Row(1, ""), {"text": '{"city": null, "price": 2, "stops": []}'})
        output.save(finished=True)
    stops = pa.list_(pa.struct({"late": pa.bool_()}))
    kind = pa.struct({"city": pa.string(), "price": pa.float64(), "stops": stops})
    assert pq.read_table("out.parquet")["output"].type == kind


def test_a_decimal_has_no_exponent_in_a_prompt():
    pq.write_table(pa.table({"a": [Decimal(0), Decimal("0.00000010")]}), "a.parquet")
    assert texts_of("a.parquet", "{a}") == ["0.00000000", "0.00000010"]
