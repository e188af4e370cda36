"""Outputs that are held to a JSON schema or a regular expression."""

import json
import re
import threading
from collections import Counter

import jsonschema_rs
import pytest
from structlog.testing import capture_logs
from transformers import LlamaTokenizer

from jitney.base.records import ABORTED
from jitney.models.generation import checkpoint
from jitney.models.generation.structured import grammars
from support.tiny_models import save_language_model

FREE = {"prompt": "Go on", "max_tokens": 40, "temperature": 1, "seed": 5}
WORDS = r"([a-zé]{1,3} ){8}\d\."


def record(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 2}
SCHEMAS = [
    {"enum": ["yes", 'say "no"', "東京", 3, None]},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 70, "multipleOf": 7},
    {"type": "number", "minimum": 0.25, "maximum": 0.5},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{2,3}$"},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    {"prefixItems": [{"const": 1}, {"maxLength": 2, "type": "string"}], "items": False}
    | {"type": "array", "minItems": 2},
    record(a={"type": "string", "minLength": 1, "maxLength": 3}, b={"type": ["null", "boolean"]}),
    {"oneOf": [record(k={"const": "a"}, n={"enum": [1, 2]}), record(k={"const": "b"})]}
    | {"discriminator": {"propertyName": "k"}},
    {"$defs": {"tree": TREE}, "$ref": "#/$defs/tree"},
]


@pytest.fixture(params=["llama", "bloom"], ids=["paged", "fallback"])
def driver(request, tiny, serve):
    return serve(tiny(request.param))


@pytest.fixture
def paged(tiny, serve):
    return serve(tiny("llama"))


def test_200_sampled_answers_over_ten_schemas_validate_or_end_with_length(serve):
    driver = serve("distilbert/distilgpt2", max_batch_size=200, max_cache_tokens=8192)
    base = {"prompt": "JSON:", "max_tokens": 16, "temperature": 1.3}
    requests = [base | {"json_schema": SCHEMAS[n % 10], "seed": n} for n in range(200)]
    ended = Counter()
    for n, output in enumerate(driver.run(requests)):
        if output["finish_reason"] == "length":
            assert output["output_tokens"] == 16
            continue
        jsonschema_rs.validate(SCHEMAS[n % 10], json.loads(output["text"]), validate_formats=True)
        outside_strings = re.sub(r'"(\\.|[^"\\])*"', "", output["text"])
        assert not re.search(r"\s", outside_strings)
        ended[n % 10] += 1
    assert len(ended) == 10
    assert ended.total() >= 150


def test_required_true_is_taken_in_a_property_that_its_object_lists(paged):
    """Pydantic writes such a schema for `Field(required=True)`."""
    [output] = paged.run([FREE | {"json_schema": record(a={"type": "null", "required": True})}])
    assert output["text"] == '{"a":null}'


def test_constrained_and_free_requests_share_a_batch_and_leave_each_other_alone(driver):
    requests = [FREE, FREE | {"regex": WORDS}, FREE | {"json_schema": SCHEMAS[7]}]
    alone = [driver.run([request])[0] for request in requests]
    assert driver.run(requests) == alone
    assert max(report.batch_size for report in driver.reports) == 3
    assert re.fullmatch(WORDS, alone[1]["text"])
    jsonschema_rs.validate(SCHEMAS[7], json.loads(alone[2]["text"]))


def test_a_text_that_is_complete_stops_without_an_end_token(paged):
    values = [{"regex": "abc", "max_tokens": n} for n in (2, 3)] + [{"regex": ""}]
    outputs = paged.run([FREE | value for value in values])
    endings = [(output["text"], output["finish_reason"]) for output in outputs]
    assert endings == [("ab", "length"), ("abc", "stop"), ("", "stop")]


@pytest.mark.parametrize("text", ["a/b", "a\nb", "<end>", "\\", " %json {}"])
def test_a_regex_stays_a_regex(paged, text):
    assert paged.run([FREE | {"regex": re.escape(text)}])[0]["text"] == text


def test_a_sentencepiece_reply_keeps_the_space_and_the_bytes_that_matched(tmp_path, serve):
    folder = save_language_model(tmp_path, "llama", vocab_size=264, eos_token_id=2)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "a", "▁a"]
    tokenizer = LlamaTokenizer({piece: n for n, piece in enumerate(pieces)}, [("▁", "a")])
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    chat = {"messages": [{"role": "user", "content": "a"}], "temperature": 1, "logprobs": True}
    for output in serve(folder).run([chat | {"regex": " a é", "seed": n} for n in range(8)]):
        assert output["text"] == " a é"
        assert b"".join(bytes(entry["bytes"]) for entry in output["logprobs"]) == " a é".encode()


def test_a_constrained_stream_resumes_from_any_chunk(driver):
    request = FREE | {"regex": WORDS, "max_tokens": 70}
    key = driver.add(request, stream=True)
    whole, texts = driver.finish()[key], driver.texts(key)
    states = [chunk.state for chunk in driver.chunks[key]]
    keys = [driver.add(request, stream=True, resume=states[:n]) for n in range(len(states) + 1)]
    driver.finish()
    for n, key in enumerate(keys):
        assert "".join(texts[:n] + driver.texts(key)) == whole["text"]
        assert driver.results[key] | {"cached_tokens": 0} == whole
    assert not any(report.restarts for report in driver.reports)


REFUSED = [
    ({"json_schema": {"type": "colour"}}, "Invalid type: colour"),
    ({"json_schema": {"uniqueItems": True}}, "uniqueItems"),
    ({"json_schema": {"type": "array", "x-guidance": {"lenient": True}}}, "x-guidance"),
    ({"json_schema": record(a={"type": "string", "max_length": 1})}, "write maxLength"),
    ({"json_schema": {"name": "city", "schema": record()}}, "'name' but no type"),
    ({"json_schema": {"properties": {"a": {"required": True}}}}, "required: true"),
    ({"json_schema": {"enum": [1, 2**53 + 1]}}, "would be rounded"),
    ({"json_schema": {"$ref": "other.json"}}, "other.json"),
    ({"json_schema": {"$ref": "#"}}, "no text matches it"),
    ({"regex": "(?=a)b"}, "look-ahead"),
    ({"regex": "C:\\"}, "ends in a backslash"),
    ({"regex": "(" * 5000}, "unclosed group"),
    (
        {"json_schema": {"anyOf": [{"multipleOf": 99991 - 2 * n} for n in range(20)]}},
        "more than 1 s to compile",
    ),
]


def test_a_grammar_that_is_refused_fails_alone(paged):
    [expected] = paged.run([FREE])
    endless = FREE | {"regex": "a{1000000000}"}
    *failures, free, long = paged.run([*(FREE | one for one, _ in REFUSED), FREE, endless])
    assert (free, long["text"]) == (expected, "a" * 40)
    for failure, (_, cause) in zip(failures, REFUSED, strict=True):
        assert (failure.code, cause in failure.error) == ("invalid_input", True), failure.error
        assert len(failure.error) < 500


def test_remarks_and_properties_that_are_named_like_keywords_are_accepted(paged):
    schema = record(max_length={"const": {"Type": 1}, "example": 2, "x-order": 1})
    assert paged.run([FREE | {"json_schema": schema}])[0]["text"] == '{"max_length":{"Type":1}}'


def test_a_grammar_that_grows_too_costly_midway_fails_alone(driver):
    wide = {"type": "object", "properties": {f"k{n}": {} for n in range(600)}}
    schema = {"type": "array", "prefixItems": [{"const": 1}, wide], "minItems": 2}
    bad, good = driver.run([FREE | {"json_schema": schema}, FREE])
    assert (bad.code, "too costly" in bad.error) == ("invalid_input", True)
    assert driver.run([FREE]) == [good]


def test_others_run_while_a_grammar_compiles_and_it_compiles_once(paged, monkeypatch):
    gate, tried = threading.Event(), []
    monkeypatch.setattr(grammars, "compiles_quickly", lambda g: tried.append(g) or gate.wait(60))
    held, aborted = (paged.add(FREE | {"regex": "ab"}) for _ in range(2))
    free = paged.add(FREE)
    while free not in paged.results:
        paged.step()
    paged.engine.abort(aborted)
    assert paged.step().failures == {aborted: ABORTED}
    assert paged.engine.busy
    gate.set()
    assert paged.finish()[held]["text"] == paged.run([FREE | {"regex": "ab"}])[0]["text"] == "ab"
    assert len(tried) == 1


def test_a_fault_of_the_host_is_not_held_against_a_grammar(paged, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("sys.executable", "/no/such/python")
        assert paged.run([FREE | {"regex": "ab"}])[0].code == "handler_error"
    assert paged.run([FREE | {"regex": "ab"}])[0]["text"] == "ab"


def test_a_tokeniser_that_llguidance_cannot_read_still_serves_free_text(tiny, serve, monkeypatch):
    from_tokenizer = checkpoint.from_tokenizer
    monkeypatch.setattr(checkpoint, "from_tokenizer", lambda _, *rest: from_tokenizer(None, *rest))
    with capture_logs() as logs:
        driver = serve(tiny("llama"))
    assert "structured_output_unavailable" in [line["event"] for line in logs]
    held, scored, free = driver.run([FREE | {"regex": "a"}, FREE | {"logprobs": 0}, FREE])
    assert held == scored
    assert "the bytes of each token" in held.error
    assert free["text"]


def test_require_json_fails_an_answer_that_is_not_whole_json(driver):
    asked = FREE | {"json_schema": record(name={"const": "long enough"}), "require_json": True}
    no_json = FREE | {"regex": "yes", "require_json": True}
    whole, cut, other = driver.run([asked, asked | {"max_tokens": 2}, no_json])
    assert whole["text"] == '{"name":"long enough"}'
    assert (cut.code, other.code) == ("cut_off", "bad_answer")
