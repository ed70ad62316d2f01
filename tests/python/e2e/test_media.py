"""Images through `generate`, `chat`, `batch`, `LLM`, the server and the router."""

import base64
import json
import re
import shutil

import headrace
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import reference, speech
from helpers.media_training import Composed, save_composed
from helpers.pool import kv_pool
from helpers.serving import Server, serving
from helpers.support import call_cli, call_json, read_rows, running, write_rows
from helpers.tiny_models import BPE_VOCABULARY, FAMILIES, save_tiny_model, with_bpe
from helpers.vision import asking, encoded, image_url, inputs_of, picture, processor_of
from tokenizers import Tokenizer

CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
FLAGS = ["--temperature", 0, "--max-tokens", 6, "--ignore-eos"]
QUESTION = "Is <image> a tag?"


def openai_chat(seed):
    parts = [image_url(picture(seed)), {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


@pytest.fixture(scope="module")
def model(vision_model):
    return vision_model("smolvlm")


@pytest.fixture(scope="module")
def expected(model):
    """By the seed of the image."""
    with headrace.LLM(model) as llm:
        answers = [llm.chat([asking(picture(seed), QUESTION)], **GREEDY) for seed in range(3)]
    assert len({answer.text for answer in answers}) == 3
    return answers


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "data").mkdir()
    for seed in range(3):
        picture(seed).save(folder / f"{seed}.png")
    (folder / "cut.jpg").write_bytes(encoded(picture(), "JPEG")[:-200])
    return folder


def test_generate_and_chat_take_files(model, expected, folder, monkeypatch):
    answer = call_json("generate", model, QUESTION, "--image", folder / "0.png", *FLAGS)
    assert answer["token_ids"] == expected[0].token_ids
    lines = f"{QUESTION}\n/clear\n/image {folder / '2.png'}\n{QUESTION}\n"
    with (folder / "lines").open("w+") as typed:
        typed.write(lines)
        typed.seek(0)
        monkeypatch.setattr("sys.stdin", typed)
        said = call_cli("chat", model, "--image", folder / "1.png", "--json", *FLAGS).stdout
    assert [json.loads(line)["text"] for line in said.splitlines()] == [
        each.text for each in expected[1:]
    ]


def test_chat_names_the_files_that_go_with_a_refused_question(model, expected, folder, monkeypatch):
    lines = [f"/image {folder / 'cut.jpg'}", QUESTION, f"/image {folder / '2.png'}", QUESTION]
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("builtins.input", lambda _: lines.pop(0) if lines else "/exit")
    chat = call_cli("chat", model, "--json", *FLAGS)
    assert "cut.jpg, which the next question will not have" in " ".join(chat.stderr.split())
    assert json.loads(chat.stdout)["text"] == expected[2].text


def test_generate_refuses_what_it_cannot_show(model, folder, tiny):
    for words, cause in [
        ([model, "--image", folder / "cut.jpg"], "cut.jpg: this image is damaged"),
        ([model, "--image", folder / "none.png"], "none.png: No such file"),
        ([model, "--image", folder / "0.png", "--raw"], "--image needs the chat template"),
        ([model, "--image", folder / "0.png", "--max-length", 64], "80 of them for media"),
        ([model, "--audio", folder / "0.png"], "takes no audio"),
        ([tiny, "--image", folder / "0.png"], "takes no images"),
    ]:
        refusal = call_cli("generate", words[0], "Well?", *words[1:])
        assert (refusal.returncode, cause in refusal.stderr) == (2, True), refusal.stderr


def test_the_library_takes_paths_and_urls_in_the_room_that_it_has(model, expected, folder):
    chats = [[asking(folder / "0.png", QUESTION)], openai_chat(1), [asking(picture(2), QUESTION)]]
    with headrace.LLM(model, media_ram=0) as llm, pytest.raises(headrace.InputError) as refusal:
        llm.chat(chats[0])
    with headrace.LLM(model, media_ram=re.search(r"\d+MiB", str(refusal.value))[0]) as llm:
        answers = llm.chat_many(chats * 30, **GREEDY)
    assert [answer.token_ids for answer in answers] == [each.token_ids for each in expected] * 30
    assert [answer.index for answer in answers] == list(range(90))


def texts_of(path):
    """By custom_id: each answer, or its error's message."""
    return {
        row["custom_id"]: row["error"]["message"]
        if row["error"]
        else row["response"]["body"]["choices"][0]["message"]["content"]
        for row in read_rows(path)
    }


def test_a_batch_takes_rows_and_requests_and_resumes_only_with_the_same_images(
    model, expected, folder, tmp_path
):
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    chat = [{"role": "user", "content": parts}]
    named = [{"role": "user", "content": [{"type": "image", "path": "2.png"}, parts[1]]}]
    rows = [
        {"id": "0", "messages": chat, "image": "0.png"},
        {"custom_id": "1", "url": CHAT, "body": {"messages": openai_chat(1)}},
        {"custom_id": "2", "url": CHAT, "body": {"messages": named}},
        {"id": "cut", "prompt": "Well?", "images": ["cut.jpg"]},
    ]
    out = tmp_path / "out.jsonl"
    headrace.batch(model, write_rows(folder / "in.jsonl", rows), out=out, **GREEDY)
    texts = texts_of(out)
    assert "in.jsonl:4: cut.jpg: this image is damaged" in texts.pop("cut").replace(
        f"{folder}/", ""
    )
    assert texts == {str(seed): each.text for seed, each in enumerate(expected)}

    moved = shutil.move(folder, tmp_path / "moved")
    assert headrace.batch(model, moved / "in.jsonl", out=out, **GREEDY)["resumed"] == 3
    picture(9).save(moved / "0.png")
    with pytest.raises(headrace.InputError, match='"0" has changed'):
        headrace.batch(model, moved / "in.jsonl", out=out, **GREEDY)


def test_a_batch_labels_the_images_of_a_table(model, tmp_path):
    cells = [{"bytes": encoded(picture(seed)), "path": None} for seed in range(3)]
    pq.write_table(pa.table({"image": cells, "tag": ["a tag"] * 3}), tmp_path / "in.parquet")
    options = {"prompt_template": "Is it {tag}?", "choices": "1,2", "precision": "fp32"}
    headrace.batch(model, tmp_path / "in.parquet", out=tmp_path / "out.jsonl", **options)
    rows = sorted(read_rows(tmp_path / "out.jsonl"), key=lambda row: row["custom_id"])
    shares = [row["response"]["body"]["choices"][0]["probabilities"]["1"] for row in rows]
    inputs = [
        inputs_of(processor_of("smolvlm"), [asking(picture(s), "Is it a tag?")]) for s in range(3)
    ]
    labels, theirs = (
        processor_of("smolvlm").tokenizer.convert_tokens_to_ids(["1", "2"]),
        reference.load(model),
    )
    wanted = [theirs(**each).logits[0, -1, labels].softmax(-1)[0].item() for each in inputs]
    assert shares == pytest.approx(wanted, abs=1e-4)


def test_a_template_places_a_rows_image_or_needs_no_field(model, folder, tmp_path):
    (data := folder / "in.csv").write_text("image,tag\n0.png,tag\n")

    def answer(name, template, model=model):
        headrace.batch(model, data, out=tmp_path / name, prompt_template=template, **GREEDY)
        return read_rows(tmp_path / name)[0]["response"]["body"]

    with headrace.LLM(model) as llm:
        first = asking(picture(0), "Is it a tag?")
        last = first | {"content": first["content"][::-1]}
        wanted = [llm.chat([each], **GREEDY).text for each in (first, last)]
    bodies = [answer("first", "Is it a tag?"), answer("last", "Is it a {tag}?{image}")]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == wanted
    assert wanted[0] != wanted[1]
    plain = save_tiny_model(FAMILIES["llama"], tmp_path / "llm", vocab_size=BPE_VOCABULARY)
    with_bpe(plain)
    assert answer("text", "Is it a {tag}?", plain)["usage"]["completion_tokens"] == 6
    with pytest.raises(headrace.InputError, match="nor a file"):
        answer("slip", "promt.txt")


def test_the_server_takes_media_inline_and_opens_nothing(model, expected, folder):
    with serving(model, "--request-ram", "64MiB") as server:
        for seed, wanted in enumerate(expected):
            answer = server.post(CHAT, messages=openai_chat(seed), **GREEDY)
            assert answer["choices"][0]["message"]["content"] == wanted.text
            assert answer["usage"]["prompt_tokens"] == wanted.prompt_tokens
        assert server.post("/tokenize", messages=openai_chat(0))["count"] == wanted.prompt_tokens

        path, own_url = str(folder / "0.png"), f"{server.url}/v1/models"
        for part, cause in [
            ({"type": "image_url", "image_url": {"url": own_url}}, "none is ever fetched"),
            ({"type": "image_url", "image_url": {"url": f"file://{path}"}}, "none is ever fetched"),
            ({"type": "image_url", "image_url": {"url": path}}, "opens no file"),
            ({"type": "image", "image": {"path": path}}, "opens no file"),
            ({"type": "audio", "path": path}, "opens no file"),
            ({"type": "image_url", "image_url": "data:image/png;base64,A"}, "not base64"),
            (image_url(picture(0, (4000, 4000), "L")), "--request-ram"),
        ]:
            for route in (CHAT, "/tokenize")[: 1 if "ram" in cause else 2]:
                refusal = server.ask(route, {"messages": [{"role": "user", "content": [part]}]})
                assert (refusal.status, cause in refusal.text) == (400, True), refusal.text
        assert 'status="200"} 4.0' in server.ask("/metrics").text


def test_a_server_for_text_alone_holds_no_encoder_and_refuses_media(model):
    plans = [headrace.plan(model, task="serve", text_only=own) for own in (False, True)]
    assert plans[1]["media_rows"] == 0 < plans[0]["media_rows"]
    with serving(model, "--text-only") as server:
        answer = server.post(CHAT, messages=[{"role": "user", "content": "the"}], **GREEDY)
        assert answer["usage"]["completion_tokens"] == 6
        refusal = server.ask(CHAT, {"messages": openai_chat(0)})
        assert (refusal.status, "--text-only" in refusal.text) == (400, True)


def test_a_router_hands_an_image_from_prefill_to_decode(model, expected, tmp_path):
    with kv_pool(tmp_path) as pool:
        words = ["serve", model, "--port", 0, "--json", "--kv-pool", pool.url, "--role"]
        with running(*words, "prefill") as first, running(*words, "decode") as second:
            prefill, decode = Server(first), Server(second)
            workers = ["--worker", prefill.url, "--worker", decode.url]
            with running("route", "--port", 0, "--json", *workers) as process:
                router = Server(process)
                # Padding takes the body past the limit for text.
                chats = [openai_chat(seed) for seed in range(3)]
                chats[2][0]["content"][0] = image_url(picture(2), padding_bytes=2**22)
                answers = [router.post(CHAT, messages=chat, **GREEDY) for chat in chats]
            texts = [answer["choices"][0]["message"]["content"] for answer in answers]
            assert texts == [each.text for each in expected]
            assert prefill.metric("generation_tokens") == 3
            assert decode.metric("prefix_cache_hits") == 3 * (expected[0].prompt_tokens // 32 * 32)


def test_a_composed_model_sees_and_hears_a_long_sound_in_windows(tmp_path):
    model = save_composed(tmp_path, max_position_embeddings=512)
    samples = speech.sound(30.5)
    (tmp_path / "sound").write_bytes(speech.encoded(samples))
    (tmp_path / "image").write_bytes(encoded(picture()))
    files = ["--image", tmp_path / "image", "--audio", tmp_path / "sound"]
    said = call_json("generate", model, "the", *files, *FLAGS, "--precision", "fp32")
    data = base64.b64encode((tmp_path / "sound").read_bytes()).decode()
    heard = {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    chat = [{"role": "user", "content": [image_url(picture()), heard, {"text": "the"}]}]
    with serving(model, "--precision", "fp32") as server:
        answer = server.post(CHAT, messages=chat, logprobs=True, **GREEDY)["choices"][0]

    texts = ("<|im_start|>user\n", "the<|im_end|>\n<|im_start|>assistant\n")
    start, end = (Tokenizer.from_file(str(model / "tokenizer.json")).encode(t).ids for t in texts)
    pieces = [start, picture(), samples[:480_000], samples[480_000:], end + said["token_ids"]]
    best = Composed(model)(pieces, False).logits[0, -7:-1].log_softmax(-1).max(-1)
    assert said["token_ids"] == best.indices.tolist()
    served = [token["logprob"] for token in answer["logprobs"]["content"]]
    assert served == pytest.approx(best.values.tolist(), abs=2e-4)
