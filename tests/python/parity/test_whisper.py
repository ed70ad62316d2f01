"""Transcription, against Transformers at fp32."""

import json
import shutil
import zlib

import headrace
import numpy as np
import peft
import pytest
import torch
from headrace.hub import ModelSource
from headrace.media.audio import read_audio
from headrace.media.files import MediaFile
from headrace.speech.errors import word_errors
from headrace.speech.tokens import SpeechTokens, transcript_example
from headrace.speech.transcriber import Transcriber
from helpers.speech import IDS, RATE, encoded, save_tiny_whisper, sound, write_sound
from helpers.support import call_cli, download, edit_json, read_rows, run_cli, smallest_budget
from transformers import WhisperForConditionalGeneration, WhisperProcessor

EXACT = {"precision": "fp32", "no_fallback": True}
SECONDS = [2, 8, 20]


class Reference:
    def __init__(self, folder):
        self.model = WhisperForConditionalGeneration.from_pretrained(folder, dtype=torch.float32)
        self.processor = WhisperProcessor.from_pretrained(folder)
        self._encoded = {}

    @torch.no_grad()
    def encoded(self, samples):
        if (key := samples.tobytes()) not in self._encoded:
            features = self.processor(samples, sampling_rate=RATE, return_tensors="pt")
            self._encoded[key] = self.model.model.encoder(features.input_features)
        return self._encoded[key]

    def language(self, samples):
        token = self.model.detect_language(encoder_outputs=self.encoded(samples))
        return self.processor.tokenizer.decode(token).strip("<|>")

    @torch.no_grad()
    def check(self, samples, asked, timestamps=True, **settings):
        """One window's prompt, its greedy answer, and every log-probability."""
        request, tokens = asked
        made = self.model.generate(
            encoder_outputs=self.encoded(samples),
            return_timestamps=timestamps,
            force_unique_generate_call=True,
            return_dict_in_generate=True,
            output_scores=True,
            **settings,
        )
        ids, count = made.sequences[0], len(made.scores)
        assert request.prompt + [token.id for token in tokens[-count:]] == ids.tolist()
        allowed = torch.cat(made.scores).log_softmax(-1)[range(count), ids[-count:]].tolist()
        first = ids.tolist().index(self.model.config.decoder_start_token_id)
        prompt = ids[None, :-count]
        raw = self.model(encoder_outputs=self.encoded(samples), decoder_input_ids=prompt).logits
        raw = raw[0, first:].log_softmax(-1)
        forced = raw[range(len(raw) - 1), prompt[0, first + 1 :]].tolist()
        assert [token.logprob for token in tokens] == pytest.approx(forced + allowed, abs=2e-4)
        no_speech = self.model.generation_config.no_timestamps_token_id - 1
        silence = raw[0, no_speech].item()
        assert tokens[0].likeliest == [(no_speech, pytest.approx(silence, abs=2e-4))]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def reference(whisper):
    return Reference(whisper)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clips")
    return [write_sound(folder / f"{seed}.wav", time, seed) for seed, time in enumerate(SECONDS)]


@pytest.fixture
def asked(monkeypatch):
    """Each attempt's request with its tokens, by its window's samples. Also the last statistics."""

    class Log(dict):
        statistics = None

    async def logged(model, request):
        tokens = await ask(model, request)
        if request.scores_allowed:
            log.setdefault(request.media[0].width, []).append((request, tokens))
        log.statistics = model.statistics()
        return tokens

    log, ask = Log(), Transcriber._ask
    monkeypatch.setattr(Transcriber, "_ask", logged)
    return log


@pytest.mark.parametrize("timestamps", [True, False])
def test_several_files_at_once_match_transformers(whisper, reference, clips, asked, timestamps):
    results = headrace.transcribe(whisper, clips, no_timestamps=not timestamps, **EXACT)
    for seed, (seconds, result) in enumerate(zip(SECONDS, results, strict=True)):
        samples = sound(seconds, seed)
        assert (result["language"], result["duration"]) == (reference.language(samples), seconds)
        reference.check(samples, asked[len(samples)][0], timestamps, task="transcribe")
    assert len({result["text"] for result in results}) == len(clips)


def test_a_file_that_comes_again_is_not_encoded_again_and_gets_the_same(whisper, clips, asked):
    options = EXACT | {"no_timestamps": True, "max_sequences": 1}
    first, second, other = headrace.transcribe(whisper, [clips[0], *clips[:2]], **options)
    assert first == second
    assert other["text"] != first["text"]
    assert asked.statistics["encoded_media"] == 2


def test_the_smallest_budget_gives_the_same(whisper, clips):
    words = ["transcribe", whisper, *clips[:2], "--precision", "fp32", "--no-fallback", "--json"]
    tight = run_cli(*words, "--ram", f"{smallest_budget(*words)}MiB")
    assert tight.returncode == 0, tight.stderr
    assert tight.stdout == call_cli(*words).stdout


def test_a_window_starts_after_the_last_segment_and_is_told_what_came_before(
    whisper, reference, tmp_path, asked
):
    path, samples = write_sound(tmp_path / "long.wav", 45, 3), sound(45, 3)
    settings = {"language": "de", "task": "translate"}
    [result] = headrace.transcribe(whisper, path, prompt="Hi <|en|>", **settings, **EXACT)
    before = reference.processor.tokenizer.convert_tokens_to_ids(list("ĠHiĠ<|en|>"))
    seeks = sorted({segment["seek"] for segment in result["segments"]})
    assert 0 < seeks[1] < 3000
    for seek in seeks[:2]:
        window = samples[160 * seek :][: 30 * RATE]
        prompt = torch.tensor([IDS["startofprev"], *before[-31:]])
        reference.check(window, asked[len(window)].pop(0), prompt_ids=prompt, **settings)
        own = [segment for segment in result["segments"] if segment["seek"] == seek]
        before += [token for segment in own for token in segment["tokens"]]
        assert own[0]["start"] >= seek / 100


def test_windows_are_joined_by_a_space_and_one_that_is_cut_is_named(whisper, tmp_path, capsys):
    path, options = write_sound(tmp_path / "long.wav", 31, 3), EXACT | {"no_timestamps": True}
    for language, has_space in (("de", True), ("zh", False)):
        [result] = headrace.transcribe(whisper, path, language=language, max_length=12, **options)
        assert result["segments"][1]["text"].startswith(" ") == has_space
        assert "outgrew the context, first in the window from 0 s on" in capsys.readouterr().err


def test_a_window_that_ends_is_not_named_as_cut(whisper, clips, tmp_path, capsys):
    folder = shutil.copytree(whisper, tmp_path / "model")
    size = json.loads((folder / "config.json").read_text())["vocab_size"]
    others = [token for token in range(size) if token != IDS["endoftext"]]
    edit_json(folder / "generation_config.json", suppress_tokens=others, begin_suppress_tokens=[])
    [result] = headrace.transcribe(folder, clips[0], no_timestamps=True, **EXACT)
    assert (result["text"], "outgrew" in capsys.readouterr().err) == ("", False)


def test_an_english_only_model_gets_no_language_and_no_task(tmp_path, clips, asked):
    folder = save_tiny_whisper(tmp_path, multilingual=False)
    [result] = headrace.transcribe(folder, clips[0], **EXACT)
    assert result["language"] == "en"
    Reference(folder).check(sound(2), asked[2 * RATE][0])
    for options in ({"language": "de"}, {"task": "translate"}):
        with pytest.raises(headrace.InputError, match=r"It knows en|only English"):
            headrace.transcribe(folder, clips[0], **options)


def test_an_adapter_matches_peft(whisper, clips, tmp_path, asked):
    reference = Reference(whisper)
    config = peft.LoraConfig(
        r=3, target_modules=["q_proj", "v_proj", "fc1"], init_lora_weights=False
    )
    torch.manual_seed(0)
    peft.get_peft_model(reference.model, config).save_pretrained(tmp_path)
    headrace.transcribe(whisper, clips[0], adapter=tmp_path, language="en", **EXACT)
    reference.check(sound(2), asked[2 * RATE][0], language="en", task="transcribe")


@pytest.mark.parametrize(
    ("rules", "temperatures", "is_skipped"),
    [
        ({"logprob_threshold": -99, "compression_ratio_threshold": 99}, [0], False),
        ({"logprob_threshold": 0}, [0, 0.2, 0.4, 0.6, 0.8, 1], False),
        (
            {"logprob_threshold": -99, "compression_ratio_threshold": 0},
            [0, 0.2, 0.4, 0.6, 0.8, 1],
            0,
        ),
        ({"logprob_threshold": 0, "no_speech_threshold": 0}, [0], True),
        (
            {"logprob_threshold": -99, "compression_ratio_threshold": 99, "no_speech_threshold": 0},
            [0],
            0,
        ),
    ],
)
def test_a_window_is_tried_hotter_until_it_passes_or_skipped_as_silence(
    whisper, clips, tmp_path, asked, rules, temperatures, is_skipped
):
    folder = shutil.copytree(whisper, tmp_path / "model")
    edit_json(folder / "generation_config.json", **rules)
    [result] = headrace.transcribe(folder, clips[0], no_timestamps=True)
    tried = [request.sampling.temperature for request, _ in asked[2 * RATE]]
    assert (tried, asked.statistics["encoded_media"]) == (pytest.approx(temperatures), 1)
    assert len(result["segments"]) == (not is_skipped)
    for segment in result["segments"]:
        text, answer = result["text"].encode(), asked[2 * RATE][-1][1][3:]
        assert segment["temperature"] == temperatures[-1]
        assert segment["compression_ratio"] == len(text) / len(zlib.compress(text))
        assert segment["avg_logprob"] == pytest.approx(np.mean([t.logprob for t in answer]))


def test_a_bad_file_loses_no_other_files_result(whisper, clips, tmp_path):
    (bad := tmp_path / "bad.mp3").write_text("no audio")
    words = [whisper, bad, clips[0], tmp_path / "gone.wav", "--no-fallback"]
    done = call_cli("transcribe", *words, "--json", "--format", "srt", "--out", tmp_path / "out")
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert (done.returncode, ["error" in line for line in lines]) == (2, [True, False, True])
    assert f"error: {bad}: not a whole WAV" in done.stderr
    assert "gone.wav: No such file" in done.stderr
    [written] = (tmp_path / "out").iterdir()
    alone = call_cli("transcribe", whisper, clips[0], "--no-fallback", "--format", "srt")
    assert (written.name, written.read_bytes().decode()) == ("0.srt", alone.stdout)
    assert alone.stdout.count(" --> ") == len(lines[1]["segments"]) > 0


@pytest.mark.parametrize(
    ("file", "change", "flags", "cause"),
    [
        ("generation_config", {"num_beams": 5}, [], "num_beams is 5, which is not supported"),
        ("preprocessor_config", {"hop_length": 80}, [], "hop_length is 80, which is not supported"),
        ("config", {}, ["--language", "germn"], "Did you mean german?"),
    ],
)
def test_what_cannot_be_honoured_is_refused(whisper, clips, tmp_path, file, change, flags, cause):
    folder = shutil.copytree(whisper, tmp_path / "model")
    edit_json(folder / f"{file}.json", **change)
    refusal = call_cli("transcribe", folder, clips[0], *flags)
    assert (refusal.returncode, cause in refusal.stderr) == (2, True), refusal.stderr


def test_a_model_of_text_is_sent_to_its_own_commands(tiny, clips):
    assert "headrace generate" in call_cli("transcribe", tiny, clips[0]).stderr


@pytest.fixture(scope="module")
def real():
    return download("openai/whisper-tiny")


def test_a_transcript_has_the_ids_that_transformers_gives_it(real):
    source, text = ModelSource(real), "Größere Räder, don't they? 水車"
    example = transcript_example(SpeechTokens(source, source.codec(None)), text, "german")
    processor = WhisperProcessor.from_pretrained(real, language="de", task="transcribe")
    assert example.ids == processor.tokenizer(text).input_ids


def test_whisper_tiny_matches_transformers(real, shared, asked):
    path = shared / "speech" / "librispeech" / "1089-134691-0000.flac"
    reference, samples = Reference(real), read_audio(MediaFile("audio", "", path), 30)
    for timestamps in (True, False):
        [result] = headrace.transcribe(real, path, no_timestamps=not timestamps, **EXACT)
        assert result["language"] == reference.language(samples) == "en"
        assert result["text"] == "He could wait no longer."
        reference.check(samples, asked[len(samples)][-1], timestamps, task="transcribe")


@pytest.mark.parametrize("options", [{}, {"split": True, "weights": "int8"}])
def test_whisper_tiny_follows_a_long_passage(real, shared, tmp_path, options):
    rows = read_rows((folder := shared / "speech" / "ljspeech") / "test.jsonl")
    parts = [read_audio(MediaFile("audio", "", folder / row["audio"]), 30) for row in rows]
    (path := tmp_path / "passage.wav").write_bytes(encoded(np.concatenate(parts)))
    [result] = headrace.transcribe(real, path, **options)
    errors, words = word_errors(result["text"], " ".join(row["text"] for row in rows))
    assert errors / words < 0.12
    times = [segment[key] for segment in result["segments"] for key in ("start", "end")]
    assert times == sorted(times)
    assert result["duration"] - 1 < times[-1] <= result["duration"]
