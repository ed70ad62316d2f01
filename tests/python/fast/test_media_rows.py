"""The ways in which a row may give its images and sounds, and what is refused."""

import base64
import json

import headrace
import pyarrow
import pyarrow.parquet
import pytest
from helpers.media_training import save_composed, token_rows
from helpers.runs import after_step, meddling, train_and_stop
from helpers.speech import write_sound
from helpers.support import call_cli, read_rows, write_rows
from helpers.vision import encoded, picture, save_vision_model

ASKED = {"prompt": "the race", "completion": "It turns"}
ANSWER = {"role": "assistant", "content": "It turns"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With the models `composed`, `llm`, `whisper` and `smolvlm`, and some media."""
    folder = tmp_path_factory.mktemp("media")
    save_composed(folder)
    save_vision_model("smolvlm", folder / "smolvlm")
    picture().save(folder / "a.png")
    (folder / "cut.png").write_bytes(encoded(picture())[:-200])
    write_sound(folder / "a.wav", 0.5)
    write_sound(folder / "long.wav", 30.5)
    return folder


def test_every_way_to_give_a_file_trains_alike(folder, tmp_path):
    image, audio = ((folder / name).read_bytes() for name in ("a.png", "a.wav"))
    url = "data:image/png;base64," + base64.b64encode(image).decode()
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "audio", "path": "a.wav"}]
    text, bare = {"type": "text", "text": "the race"}, [{"type": "image"}, {"type": "audio"}]
    files = {"image": "a.png", "audio": "a.wav"}
    llava = [{"from": "human", "value": "<image><audio>the race"}, ANSWER]
    rows = [
        ASKED | files,
        ASKED | {"images": [url], "audios": [str(folder / "a.wav")]},
        {"prompt": "the race", "text": "It turns"} | files,
        {"messages": [{"role": "user", "content": [*parts, text]}, ANSWER]},
        {"messages": [{"role": "user", "content": [*bare, text]}, ANSWER]} | files,
        {"conversations": llava} | files,
    ]
    table = [ASKED | {"images": [{"bytes": image, "path": "gone.png"}], "clip": audio}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(table), tmp_path / "rows.parquet")
    (folder / "rows.csv").write_text(
        "prompt,completion,images,audio\nthe race,It turns,['a.png'],a.wav"
    )
    data = [write_rows(folder / "rows.jsonl", rows), folder / "rows.csv", tmp_path / "rows.parquet"]
    options = {"batch_tokens": 1, "lr": 0, "columns": "audio=clip", "save_every": 0}
    headrace.train(folder / "composed", data, out=tmp_path / "run", **options)
    losses = [line["loss"] for line in read_rows(tmp_path / "run" / "metrics.jsonl")]
    assert losses == [losses[0]] * 8


def test_data_shows_a_caption_as_the_answer_to_its_file(folder):
    data = write_rows(folder / "rows.jsonl", [{"image": "a.png", "text": "It turns"}])
    shown = call_cli("data", folder / "composed", data).stdout
    assert "user\n[image: a.png, 9 tokens]<|im_end|>\n<|im_start|>assistant\n⟦It turns" in shown
    assert "1 image file" in shown
    assert "<image>" not in call_cli("data", folder / "smolvlm", data).stdout
    assert token_rows(folder / "composed", data)[0]["images"] == ["a.png"]


def test_a_name_with_unusual_spaces_is_a_path(folder):
    picture().save(folder / (name := "9.41\u202fAM\xa0copy.png"))
    data = write_rows(folder / "rows.jsonl", [{"image": name, "text": "It turns"}])
    assert token_rows(folder / "composed", data)[0]["images"] == [name]


def test_only_an_empty_string_teaches_silence_and_a_missing_transcript_drops_its_row(folder):
    rows = [{"audio": "a.wav", "text": text} for text in ("ab", None, "", " ")]
    (table := folder / "rows.csv").write_text("audio,text\na.wav,ab\na.wav,\n")
    for data, lengths in ((write_rows(folder / "rows.jsonl", rows), [7, 5, 5]), (table, [7])):
        assert [len(row["input_ids"]) for row in token_rows(folder / "whisper", data)] == lengths
        assert headrace.evaluate(folder / "whisper", data)["examples"] == len(lengths)


def test_max_length_cuts_before_a_file_and_never_through_it(folder):
    turns = [{"role": "user", "content": [{"type": "image"}]}, ANSWER]
    data = write_rows(folder / "rows.jsonl", [{"messages": turns * 2, "images": ["a.png"] * 2}])
    model = folder / "smolvlm"
    [whole] = token_rows(model, data)
    placeholder = json.loads((model / "config.json").read_text())["image_token_id"]
    places = [at for at, token in enumerate(whole["input_ids"]) if token == placeholder]
    [cut] = token_rows(model, data, "--max-length", places[-1])
    assert cut["input_ids"] == whole["input_ids"][: places[len(places) // 2]]
    assert cut["images"] == ["a.png"]
    assert token_rows(model, data, "--max-length", places[-1] + 1)[0]["images"] == ["a.png"] * 2


@pytest.mark.parametrize(
    ("model", "row", "cause"),
    [
        ("composed", ASKED | {"image": "b.png"}, "b.png: No such file"),
        ("composed", ASKED | {"image": "cut.png"}, "cut.png: this image is damaged"),
        ("composed", ASKED | {"audio": "a.png"}, "a.png: not a whole WAV"),
        ("composed", ASKED | {"audio": {"array": [0.5]}}, "the audio must be a path"),
        ("composed", ASKED | {"video": "a.mp4"}, ".*videos are not supported"),
        ("composed", {"input_ids": [5, 6], "image": "a.png"}, "token ids do not say"),
        ("composed", {"file_name": "a.PNG", "text": "a"}, '"file_name" names an image file'),
        ("composed", ASKED | {"path": "a.wav"}, '"path" names an audio file'),
        ("composed", ASKED | {"image": "data:;base64,iVBO-_-_"}, ".* is not base64"),
        ("llm", ASKED | {"image": "a.png"}, "this model takes no images"),
        ("whisper", {"audio": "long.wav", "text": "a"}, "long.wav: longer than the 30 seconds"),
        ("whisper", {"audio": "a.wav", "text": "a", "language": "xx"}, 'language: "xx"'),
        ("whisper", ASKED | {"audio": "a.wav"}, "Whisper takes no prompt"),
        ("whisper", ASKED, 'a row for Whisper has one "audio"'),
    ],
)
def test_a_bad_row_is_named_before_the_first_step(model, row, cause, folder, tmp_path):
    good = {"audio": "a.wav", "text": "a"} if model == "whisper" else ASKED
    data = write_rows(folder / "rows.jsonl", [good, row])
    with pytest.raises(headrace.InputError, match=f"rows.jsonl:2: {cause}"):
        headrace.train(folder / model, data, out=tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("command", "model", "flags", "cause"),
    [
        ("train", "composed", "--tune head", "expected projector, encoder or llm"),
        ("train", "composed", "--tune llm,llm:lora", "each once"),
        ("train", "composed", "--tune llm:lora", "needs --lora"),
        ("train", "composed", "--tune llm:full --lora 2", "takes no adapter"),
        ("train", "composed", "--tune projector --lora 2", "nothing to adapt"),
        ("train", "composed", "--language en", "--language needs a Whisper model"),
        ("train", "composed", "--objective kto", "kto takes no media"),
        ("train", "whisper", "--tune projector", "has no projector"),
        ("train", "whisper", "--system Listen", "--system needs a model that chats"),
        ("eval", "whisper", "--top-p 0.5", "--top-p needs a model that chats"),
        ("eval", "whisper", "--metrics perplexity", "nothing that the metrics can score"),
        ("eval", "composed", "--raw", "--raw leaves out"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused(command, model, flags, cause, folder, tmp_path):
    data = write_rows(folder / "rows.jsonl", [{"audio": "a.wav", "text": "a"}])
    result = call_cli(command, folder / model, data, "--out", tmp_path, *flags.split())
    assert result.returncode == 2
    assert cause in result.stderr


def test_text_alone_cannot_train_a_projector(folder, tmp_path):
    data = write_rows(folder / "rows.jsonl", [ASKED])
    with pytest.raises(headrace.InputError, match="the projector learns from media"):
        headrace.train(folder / "composed", data, out=tmp_path, tune="projector")


def test_a_run_notices_other_image_flags_and_a_file_that_changes_under_it(folder, tmp_path):
    for seed in range(6):
        picture(seed).save(tmp_path / f"{seed}.png")
    data = write_rows(tmp_path / "rows.jsonl", [ASKED | {"image": f"{n}.png"} for n in range(6)])
    job = {"model": folder / "smolvlm", "data": data, "out": tmp_path / "run", "tune": "encoder"}
    job |= {"batch_tokens": 1, "no_shuffle": True}
    train_and_stop(**job)
    with pytest.raises(headrace.InputError, match="--split-images"):
        headrace.train(**job, split_images="off")
    with (
        meddling((after_step(3), lambda: picture(9).save(tmp_path / "5.png"))),
        pytest.raises(headrace.Error, match=r"rows\.jsonl:6: 5\.png: it has changed"),
    ):
        headrace.train(**job)


def test_the_error_rate_of_a_chat_model_is_edits_over_words(folder):
    options = {"metrics": "wer", "regex": "the Wheel, turns", "max_tokens": 20}
    texts = ["The wheel turns.", "a wheel turns the race"]
    data = write_rows(folder / "rows.jsonl", [{"audio": "a.wav", "text": text} for text in texts])
    assert headrace.evaluate(folder / "composed", data, **options)["metrics"] == {"wer": 3 / 8}


def test_preferences_on_an_image_start_even_and_are_learned(folder, tmp_path):
    pair = {"image": "a.png", "prompt": "the race", "chosen": "It turns", "rejected": "It does"}
    data = write_rows(folder / "rows.jsonl", [pair])
    options = {"objective": "dpo", "steps": 3, "lr": 1e-3, "precision": "fp32"}
    headrace.train(folder / "composed", data, out=tmp_path, **options)
    first, _, last = read_rows(tmp_path / "metrics.jsonl")
    assert first["reward_margin"] == pytest.approx(0, abs=1e-5)
    assert last["reward_margin"] > 1e-3
