"""Servers of Whisper and of an embedding model, through OpenAI's client, and their limits."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import headrace
import numpy as np
import openai
import pytest
import torch
from helpers.sentences import TEXTS, expected, save_tiny_bert
from helpers.serving import serving, validate
from helpers.speech import encoded, save_tiny_whisper, sound
from helpers.support import call_cli, edit_json, smallest_budget, wait_until
from helpers.vision import VISION
from transformers import AutoTokenizer

CLIP = ("clip.wav", encoded(sound(6)))
EMBEDDINGS = "/v1/embeddings"


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """Its first attempt always passes."""
    folder = save_tiny_whisper(tmp_path_factory.mktemp("whisper"))
    rules = {"logprob_threshold": -99, "compression_ratio_threshold": 99}
    edit_json(folder / "generation_config.json", **rules)
    (folder / CLIP[0]).write_bytes(CLIP[1])
    return folder


@pytest.fixture(scope="module")
def listener(whisper):
    with serving(whisper, "--served-model-name", "whisper-1", "--api-key", "key") as server:
        yield server


def transcribe(server, file=CLIP, **fields):
    return server.client.audio.transcriptions.create(file=file, **{"model": "whisper-1"} | fields)


def test_each_format_is_what_the_command_prints(listener, whisper):
    for form in ("text", "srt", "vtt"):
        printed = call_cli("transcribe", whisper, whisper / CLIP[0], "--format", form).stdout
        assert transcribe(listener, response_format=form) == printed
    text = transcribe(listener, response_format="text").strip()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: transcribe(listener), range(4)))
    assert {(answer.text, answer.usage.seconds) for answer in answers} == {(text, 6)}


@pytest.mark.filterwarnings("ignore:deprecated")  # The client's word on translations.
def test_the_fields_of_a_form_are_honoured(listener, whisper):
    fields = {"prompt": "Größe", "temperature": 0.7, "response_format": "verbose_json"}
    own = {"prompt": "Größe", "temperature": 0.7}
    answer = transcribe(listener, language="de", timestamp_granularities=["segment"], **fields)
    [wanted] = headrace.transcribe(whisper, whisper / CLIP[0], language="de", **own)
    assert (answer.language, answer.to_dict()["segments"]) == ("german", wanted["segments"])
    answer = listener.client.audio.translations.create(file=CLIP, model="whisper-1", **fields)
    [wanted] = headrace.transcribe(whisper, whisper / CLIP[0], task="translate", **own)
    assert (answer.language, answer.to_dict()["segments"]) == ("english", wanted["segments"])


def test_transcripts_are_as_the_api_describes_them(listener, shared):
    for form, name in (("json", "Json"), ("verbose_json", "VerboseJson")):
        answer = transcribe(listener, response_format=form).to_dict()
        validate(shared, f"CreateTranscriptionResponse{name}", answer)


def test_an_upload_may_be_larger_than_a_body_of_text(listener):
    large = ("large.wav", encoded(np.zeros((6, 400_000)), rate=192_000))
    assert len(large[1]) > 4 * 2**20
    assert transcribe(listener, large).usage.seconds == pytest.approx(400 / 192, abs=0.01)


def test_bad_forms_are_refused_by_name(listener):
    for fields, status, cause in [
        ({"file": ("cut.wav", CLIP[1][:999])}, 400, "cut.wav: it is cut off"),
        ({"file": ("huge.wav", bytes(33 * 2**20))}, 413, "limit of 32"),
        ({"model": "other"}, 404, "not served here"),
        ({"language": "xx"}, 400, "language: "),
        ({"temperature": 2}, 400, "temperature: "),
        ({"response_format": "diarized_json"}, 400, "response_format: "),
        ({"timestamp_granularities": ["segment", "word"]}, 400, "timestamp_granularities: "),
        ({"chunking_strategy": {"type": "server_vad"}}, 400, "chunking_strategy: "),
        ({"include": ["logprobs"]}, 400, "include: not supported"),
        ({"stream": True}, 400, "stream: "),
        ({"extra_body": {"langauge": "en"}}, 400, "Try language"),
    ]:
        with pytest.raises(openai.APIStatusError, match=cause) as caught:
            transcribe(listener, **fields)
        assert caught.value.status_code == status
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=x"}
    named = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\nclip.wav\r\n--x--\r\n'
    assert "must be an uploaded audio file" in listener.ask(path, named, **form).text
    assert "the form cannot be read" in listener.ask(path, b"nonsense", **form).text
    assert "must be multipart/form-data" in listener.ask(path, {"file": "clip.wav"}).text
    assert f"but {path}" in listener.ask("/v1/chat/completions", {}).text
    assert listener.ask(path, {}, Authorization="").status == 401
    assert listener.metric('responses_total{status="413"}') == 1


def test_a_full_queue_is_429_a_client_that_leaves_frees_it_and_a_drain_ends_with_503(whisper):
    head = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
    hours = head + encoded(np.zeros(10**7), "flac", "flac", 1000) + b"\r\n--x--\r\n"
    path, form = "/v1/audio/transcriptions", {"Content-Type": "multipart/form-data; boundary=x"}
    flags = ["--max-sequences", 1, "--max-queue", 0, "--drain-seconds", 0]
    with serving(whisper, *flags) as server:
        client = server.open(path, hours, **form)
        wait_until(lambda: server.metric("steps_total"), server.process)
        assert server.ask(path, hours, **form).status == 429
        client.close()
        wait_until(lambda: 'status="499"' in server.ask("/metrics").text, server.process)
        assert transcribe(server, model="").text
        steps, client = server.metric("steps_total"), server.open(path, hours, **form)
        wait_until(lambda: server.metric("steps_total") > steps + 1, server.process)
        server.process.send_signal(signal.SIGTERM)
        assert client.getresponse().status == 503
        assert (server.process.wait(), "Traceback" in server.process.stderr.read()) == (0, False)


def test_a_budget_with_no_room_for_large_media_still_serves_text(vision_model):
    model = vision_model(next(iter(VISION)))
    budget = smallest_budget("serve", model, "--port", 0)
    assert budget < 384 + 128
    with serving(model, "--ram", f"{budget}MiB") as server:
        assert server.post("/v1/completions", prompt=[5, 6], max_tokens=1)["choices"]
        assert json.loads(server.ask("/cluster/status").text)["max_body_bytes"] == 4 * 2**20


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_tiny_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def embedder(bert):
    with serving(bert, "--precision", "fp32") as server:
        yield server


def embed(server, given, **fields):
    answer = server.client.embeddings.create(input=given, model="", **fields)
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return torch.tensor([item.embedding for item in answer.data]), answer.usage


def test_texts_and_ids_give_transformers_vectors_in_either_encoding(embedder, bert):
    wanted, ids = expected(bert, TEXTS), AutoTokenizer.from_pretrained(bert)(TEXTS).input_ids
    vectors, usage = embed(embedder, TEXTS)
    torch.testing.assert_close(vectors, wanted)
    assert usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert torch.equal(embed(embedder, ids, encoding_format="float")[0], vectors)
    for one in (TEXTS[0], ids[0]):
        torch.testing.assert_close(embed(embedder, one)[0], wanted[:1])
    shorter = torch.nn.functional.normalize(wanted[:, :7])
    torch.testing.assert_close(embed(embedder, TEXTS, dimensions=7)[0], shorter)


def test_embeddings_are_as_the_api_describes_them(embedder, shared):
    validate(shared, "CreateEmbeddingResponse", embedder.post(EMBEDDINGS, input=TEXTS))


def test_requests_at_once_get_their_own_vectors(embedder, bert):
    wanted = expected(bert, TEXTS)
    orders = [[(start + at) % 3 for at in range(start * 9 + 1)] for start in range(12)]
    with ThreadPoolExecutor(len(orders)) as pool:
        answers = pool.map(lambda order: embed(embedder, [TEXTS[at] for at in order])[0], orders)
    for order, vectors in zip(orders, answers, strict=True):
        torch.testing.assert_close(vectors, wanted[order])
    assert embedder.metric("peak_ram_bytes") > 0


def test_bad_inputs_are_refused_by_name(embedder, bert):
    for fields, cause in [
        ({"input": ["a", "b" * 63]}, "input.1: it is longer than the maximum context length of 64"),
        ({"input": [5] * 65}, "maximum context length"),
        ({"input": ""}, "input.0: it is empty"),
        ({"input": []}, "1 to 2,048 texts"),
        ({"input": ["a"] * 2049}, "1 to 2,048 texts"),
        ({"input": [[10**6]]}, "outside the vocabulary"),
        ({"input": "a", "dimensions": 37}, "dimensions: this model's vectors have 36"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format: "),
        ({"input": "a", "dimension": 3}, "Try dimensions"),
        ({}, "input: "),
    ]:
        response = embedder.ask(EMBEDDINGS, fields)
        message = json.loads(response.text)["error"]["message"]
        assert (response.status, cause in message) == (400, True), message
    assert embedder.post(EMBEDDINGS, input="b" * 63, truncate=True)["usage"]["total_tokens"] == 64
    assert f"but {EMBEDDINGS}" in embedder.ask("/v1/completions", {"prompt": "a"}).text
    refusal = call_cli("serve", bert, "--port", 0, "--system", "x")
    assert "--system needs a model that generates text" in refusal.stderr
