"""What `proxy` refuses before it sends anything: of an operator's options, and of a task."""

import json

import pytest

from jitney.base.errors import StartError
from jitney.models.proxy.endpoint import Endpoint
from jitney.models.proxy.requests import RequestReader

URL, DATA = "http://pictures.test/cat.png", "data:image/png;base64,AAAA"


def read(value, allow_media_urls=False, tenant=b"", model=None):
    return RequestReader("q", model, allow_media_urls).read(value, tenant, False)


def chat(part, **fields):
    body = {"messages": [{"role": "user", "content": [part]}], **fields}
    return {"path": "/chat/completions", "body": body}


@pytest.mark.parametrize(
    "path",
    ["/models", "completions", "/completions/", "/completions?x", "/v1/completions", URL, None, []],
)
def test_only_three_paths_can_be_asked_for(path):
    with pytest.raises(ValueError, match="path must be exactly"):
        read({"path": path, "body": {}})


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (7, "not int"),
        ({}, "either prompt or messages"),
        ({"prompt": ["a", "b"]}, "prompt must be a string"),
        ({"prompt": "a", "model": "dear"}, "'model' is unknown"),
        ({"prompt": "a", "regex": "b"}, "does not take regex in this form"),
        ({"prompt": "a", "logprobs": 0}, "does not take logprobs in this form"),
        ({"path": "/embeddings", "body": "a"}, "body must be an object"),
        ({"path": "/embeddings", "body": {}, "url": URL}, "'url' is unknown"),
    ],
)
def test_a_bad_input_names_its_cause(value, cause):
    with pytest.raises(ValueError, match=cause):
        read(value)


@pytest.mark.parametrize(
    ("value", "is_sampled"),
    [
        ("a", False),
        ({"prompt": "a", "temperature": 1}, True),
        ({"prompt": "a", "temperature": 1, "seed": 0}, False),
        ({"prompt": "a", "temperature": 1, "seed": -1}, True),
        ({"path": "/completions", "body": {"prompt": "a"}}, True),
        ({"path": "/completions", "body": {"prompt": "a", "temperature": 0.0}}, False),
        ({"path": "/embeddings", "body": {"input": "a"}}, False),
    ],
)
def test_a_request_counts_as_sampled_unless_it_says_otherwise(value, is_sampled):
    assert read(value).is_sampled == is_sampled


def test_generates_sampling_keys_and_schema_are_passed_on():
    same = {"prompt": "a", "top_k": 5, "repetition_penalty": 1.1, "presence_penalty": 1}
    other = {"logit_bias": {7: -100}, "json_schema": {"type": "null"}, "regex": None}
    body = json.loads(read(same | other | {"logprobs": False}).body)
    assert body.pop("response_format")["json_schema"]["schema"] == {"type": "null"}
    assert body == same | {"logit_bias": {"7": -100}, "max_tokens": 256, "temperature": 0}


@pytest.mark.parametrize(
    "value",
    [
        chat({"image_url": {"url": URL}}),
        chat({"image_url": URL}),
        chat({"Image_URL": {"URL": f" {DATA}"}}),
        chat({"video_url": {"url": "file:///cat.mp4"}}),
        chat({"audio_url": {"url": "/cat"}}),
        chat({"input_audio": {"data": URL}}),
        chat({"file": {"file_data": URL}}),
        chat({"input_audio": {"data": "/etc/passwd"}}),
        chat({"image": "secrets/key"}),
        chat({"audio": "/" * 5000 + "etc/passwd"}),
        chat({"video": [DATA, "cat.png"]}),
        chat({"image": {"source": {"url": URL}}}),
        chat("hello", image_data=[URL]),
        {"path": "/embeddings", "body": {"input": [{"image": URL}]}},
        {"messages": chat({"image_url": {"url": URL}})["body"]["messages"]},
    ],
    ids=range(15),
)
def test_a_media_url_is_refused_unless_the_operator_allows_it(value):
    with pytest.raises(ValueError, match="must hold a data: URL"):
        read(value)
    assert read(value, allow_media_urls=True).body


@pytest.mark.parametrize(
    "value",
    [
        chat({"image_url": {"url": DATA, "detail": "low"}}),
        chat({"input_audio": {"data": "/9j/AA==", "format": "wav"}}),
        chat({"input_audio": {"data": "//uQ" * 2000, "format": "mp3"}}),
        chat({"file": {"filename": "cat.pdf", "file_data": DATA}}),
        chat({"text": URL}, metadata={"url": URL}, tools=[{"url": {"default": URL}, "uri": URL}]),
    ],
    ids=range(5),
)
def test_data_urls_and_urls_that_nothing_fetches_pass(value):
    assert json.loads(read(value).body) == value["body"]


@pytest.mark.parametrize(
    "part", [{"file": {"file_id": "file-1"}}, {"image_url": DATA, "uuid": "a"}]
)
def test_what_the_server_has_stored_cannot_be_named(part):
    with pytest.raises(ValueError, match="names something that the server has stored"):
        read(chat(part))


@pytest.mark.parametrize("fields", [{"model": "dear"}, {"model": "q", "Model": "dear"}])
def test_a_tenant_cannot_pick_the_model(fields):
    with pytest.raises(ValueError, match="only the operator picks the model"):
        read(chat("hello", **fields), tenant=b"acme")


@pytest.mark.parametrize("field", ["models", "fallbacks", "lora_path", "api_base"])
def test_a_tenant_cannot_pick_one_in_a_servers_own_words(field):
    with pytest.raises(ValueError, match=f"may not have {field}"):
        read(chat("hello", **{field: "dear"}), tenant=b"acme", model="cheap")


@pytest.mark.parametrize(
    ("tenant", "setting", "asked", "sent"),
    [(b"acme", None, "q", "q"), (b"acme", "cheap", "dear", "cheap"), (b"", None, "dear", "dear")],
)
def test_the_model_that_is_sent(tenant, setting, asked, sent):
    request = read(chat("hello", model=asked), tenant=tenant, model=setting)
    assert json.loads(request.body)["model"] == sent


def test_no_two_tenants_or_salts_share_the_servers_cache():
    def salt(tenant, **fields):
        return json.loads(read(chat("a", **fields), tenant=tenant).salted().body)["cache_salt"]

    salts = [salt(b"acme"), salt(b"globex"), salt(b"acme", cache_salt="mine")]
    salts.append(salt(b"globex", cache_salt=salts[0]))
    assert len(set(salts)) == 4
    assert salt(b"acme") == salts[0]


@pytest.mark.parametrize(
    ("url", "variable", "cause"),
    [
        (None, None, "--option url="),
        ("localhost:8080/secret", None, "--option url="),
        ("http://[secret", None, "--option url="),
        ("http://me:secret@server.test/v1", None, "api_key_env"),
        ("http://server.test/v1/chat/completions?secret", None, "base URL"),
        ("http://server.test/v1", "NO_SUCH_KEY", "NO_SUCH_KEY is not set"),
        ("http://server.test/v1", "sk-secret", "must name an environment variable"),
        ("http://server.test/v1", "TWO_LINES", "not one word"),
    ],
)
def test_a_bad_option_stops_the_start_and_shows_no_secret(monkeypatch, url, variable, cause):
    monkeypatch.setenv("TWO_LINES", "secret\nsecret")
    with pytest.raises(StartError, match=cause) as caught:
        Endpoint(url, variable)
    assert "secret" not in str(caught.value)


def test_a_key_as_short_as_a_word_is_hidden_in_errors_and_leaves_answers_alone(monkeypatch):
    monkeypatch.setenv("KEY", "and/or")
    hide = Endpoint("http://server.test", "KEY").hide_key
    assert hide(rb"and/or and\/or", is_error=True) == b"[key] [key]"
    assert hide(b"and/or", is_error=False) == b"and/or"
