"""Cohere's and OpenAI's stock clients, and the search example, on e5, a reranker and Whisper."""

import re
import subprocess
import sys

import cohere
import numpy as np
import openai
import pytest

from support.media import sound_file, speak, tone
from support.programs import needs
from support.rig import ROOT

CONFIG = """
[queues.embed]
handler = "embed"
model = "intfloat/e5-small-v2"

[queues.rerank]
handler = "rerank"

[queues.speech]
handler = "pipeline"
model = "openai/whisper-tiny"
options = { num_beams = 1, max_seconds = 60 }
"""
QUERY = "When does the taxi leave?"
DOCUMENTS = ["Pay in cash.", "The taxi leaves at noon.", "", "Taxis are yellow and leave marks."]
LONG = "Bread is made of flour, water and salt, and is baked in a hot oven. " * 34


@pytest.fixture(scope="module")
def gateway(shared, start_gateway):
    (shared.folder / "jitney.toml").write_text(CONFIG)
    worker = shared.worker("embed=embed", "rerank=rerank", "speech=pipeline", wait=False)
    gateway = start_gateway()
    worker.await_serving(3)
    return gateway


@pytest.fixture(scope="module")
def stock(gateway):
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_embeddings_from_a_rerank_queue_are_refused_with_the_cause(stock):
    with pytest.raises(openai.BadRequestError, match="not return vectors, since it is rerank"):
        stock.embeddings.create(model="rerank", input=QUERY)


def test_a_ranking_from_an_embed_queue_is_refused_with_the_cause(gateway):
    client = cohere.ClientV2(api_key="none", base_url=gateway.url)
    with pytest.raises(cohere.BadRequestError, match="not return rankings, since it is embed"):
        client.rerank(model="embed", query=QUERY, documents=DOCUMENTS)


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
def test_coheres_client_gets_the_python_clients_ranking(shared, gateway, kind):
    task = shared.queue("rerank").submit({"query": QUERY, "documents": DOCUMENTS})
    expected = task.result(60)
    assert (expected[0]["index"], len(task.details["model_version"])) == (1, 12)
    client = kind(api_key="none", base_url=gateway.url)
    answer = client.rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=2)
    assert [(one.index, one.relevance_score) for one in answer.results] == [
        (one["index"], pytest.approx(1 / (1 + np.exp(-one["score"])), rel=1e-4))
        for one in expected[:2]
    ]
    assert answer.meta.tokens.input_tokens == task.details["usage"]["prompt_tokens"]
    with pytest.raises(cohere.NotFoundError):
        client.rerank(model="nowhere", query=QUERY, documents=DOCUMENTS)
    with pytest.raises(cohere.BadRequestError, match="top_n"):
        client.rerank(model="rerank", query=QUERY, documents=DOCUMENTS, top_n=0)


def test_coheres_documents_come_back_with_all_their_fields(gateway):
    client = cohere.Client(api_key="none", base_url=gateway.url)
    objects = [{"text": text, "id": f"doc-{len(text)}"} for text in DOCUMENTS]
    answer = client.rerank(query=QUERY, documents=[*objects, "Plain."], return_documents=True)
    returned = {one.index: one.document.model_dump() for one in answer.results}
    assert returned == dict(enumerate([*objects, {"text": "Plain."}]))


def test_rank_fields_are_read_in_their_order(gateway):
    client = cohere.Client(api_key="none", base_url=gateway.url)
    objects = [{"body": "It goes at noon.", "title": "Taxis", "id": "x"}, {"title": "Bread"}]
    by_fields = client.rerank(query=QUERY, documents=objects, rank_fields=["title", "body"])
    as_texts = client.rerank(query=QUERY, documents=["Taxis\nIt goes at noon.", "Bread"])
    assert by_fields.results == as_texts.results
    with pytest.raises(cohere.BadRequestError, match=r"documents\[0\] has none of the fields"):
        client.rerank(query=QUERY, documents=objects)


def test_a_long_document_counts_whole_unless_its_chunks_are_limited(gateway):
    client = cohere.Client(api_key="none", base_url=gateway.url)
    request = {"query": QUERY, "documents": [LONG, LONG + DOCUMENTS[1]]}
    best, other = client.rerank(**request).results
    assert (best.index, best.relevance_score > 100 * other.relevance_score) == (1, True)
    one, other = client.rerank(**request, max_chunks_per_doc=1).results
    assert one.relevance_score == pytest.approx(other.relevance_score, rel=1e-4)


def test_a_query_that_is_too_long_is_a_bad_request(gateway):
    client = cohere.ClientV2(api_key="none", base_url=gateway.url)
    with pytest.raises(cohere.BadRequestError, match="shorten the query"):
        client.rerank(model="rerank", query=LONG, documents=DOCUMENTS)


def test_max_tokens_per_doc_cuts_each_document(gateway):
    second = cohere.ClientV2(api_key="none", base_url=gateway.url)
    cut = second.rerank(model="rerank", query=QUERY, documents=DOCUMENTS[1:2], max_tokens_per_doc=2)
    head = second.rerank(model="rerank", query=QUERY, documents=["The taxi"])
    assert cut.results == head.results


def test_embeddings_take_a_prompt_and_dimensions(shared, stock):
    whole = shared.queue("embed").submit(f"query: {QUERY}").result(60)
    request = {"model": "embed", "input": [QUERY, QUERY], "extra_body": {"prompt": "query: "}}
    for item in stock.embeddings.create(**request, dimensions=64).data:
        expected = whole[:64] / np.linalg.norm(whole[:64])
        np.testing.assert_allclose(item.embedding, expected, atol=1e-5)
    with pytest.raises(openai.BadRequestError, match="at most the model's 384"):
        stock.embeddings.create(**request, dimensions=385)
    with pytest.raises(openai.BadRequestError, match="no prompt named 'query'"):
        stock.embeddings.create(model="embed", input=QUERY, extra_body={"prompt_name": "query"})
    with pytest.raises(openai.BadRequestError, match="repeated for each text"):
        stock.embeddings.create(model="embed", input=["x"] * 99, extra_body={"prompt": "p" * 50000})


def test_the_search_example(shared, gateway):
    command = [sys.executable, ROOT / "examples/search.py", "can I bring my dog?"]
    done = subprocess.run(command, env=shared.environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ["guide dogs" in line for line in done.stdout.splitlines()] == [True, False, False]


@needs("espeak-ng")
def test_transcriptions(stock):
    request = {"model": "speech", "file": ("words.wav", speak("Good morning, how are you?"))}
    transcribe = stock.audio.transcriptions.create
    plain = transcribe(**request, language="en", prompt="A talk about it.")
    assert "Good morning" in plain.text
    assert "talk" not in plain.text
    verbose = transcribe(**request, response_format="verbose_json")
    assert (verbose.language, verbose.duration) == ("english", plain.usage.seconds)
    assert " ".join(one.text for one in verbose.segments) == verbose.text
    assert 0 == verbose.segments[0].start < verbose.segments[-1].end < 3
    subtitles = transcribe(**request, language="English", response_format="srt")
    assert re.fullmatch(
        r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nGood morning.*\n\n", subtitles, re.DOTALL
    )


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"file": b"not a sound"}, "the sound cannot be read"),
        ({"file": sound_file(np.zeros(61 * 16000, "f4"), "flac", "flac")}, "max_seconds, 60"),
        ({"language": "klingon"}, "knows no language 'klingon'"),
        ({"stream": True}, "stream is not supported"),
        ({"timestamp_granularities": ["word", "segment"]}, "granularities.* is not supported"),
    ],
    ids=["noise", "long", "language", "stream", "words"],
)
def test_a_transcription_that_cannot_be_made_is_a_bad_request(stock, extra, message):
    request = {"model": "speech", "file": sound_file(tone(1), "wav", "pcm_s16le")}
    with pytest.raises(openai.BadRequestError, match=message):
        stock.audio.transcriptions.create(**request | extra)
