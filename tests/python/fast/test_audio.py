"""Audio files become samples, and Whisper's tokens become segments and subtitles."""

import random
import sys
import tracemalloc
import wave

import numpy as np
import pytest
import torch
from headrace import InputError
from headrace.media.audio import read_audio, stream_audio
from headrace.media.files import MediaFile
from headrace.speech.errors import WordErrorRate, word_errors
from headrace.speech.languages import NAMES
from headrace.speech.transcript import Segment, Transcript
from headrace.speech.windows import spans_of, up_to_pause
from helpers.speech import RATE, encoded, sound
from transformers import WhisperForConditionalGeneration
from transformers.models.whisper.tokenization_whisper import LANGUAGES


def read(content, max_seconds=60):
    return read_audio(MediaFile("audio", "clip", content), max_seconds)


def tone(rate, seconds=1):
    return np.sin(2 * np.pi * 440 * np.arange(rate * seconds) / rate)


@pytest.mark.parametrize(
    ("container", "codec", "rate", "channels", "error"),
    [
        ("wav", "pcm_s16le", 8000, 1, 1e-4),
        ("wav", "pcm_s24le", 96000, 6, 1e-4),
        ("flac", "flac", 44100, 2, 1e-4),
        ("mp3", "libmp3lame", 44100, 2, 0.02),
        ("ogg", "vorbis", 44100, 2, 0.02),
        ("ogg", "libopus", 48000, 2, 0.02),
        ("ipod", "aac", 44100, 2, 0.02),
        ("webm", "libopus", 48000, 1, 0.02),
    ],
)
def test_a_tone_comes_back_at_16_khz_as_the_mean_of_its_channels(
    container, codec, rate, channels, error
):
    loudness = np.linspace(0.2, 0.4, channels)
    samples = read(encoded(loudness[:, None] * tone(rate), container, codec, rate))
    assert (samples.dtype, len(samples)) == (np.float32, pytest.approx(RATE, abs=800))
    wanted = loudness.mean() * tone(RATE)
    assert np.abs(samples[2000:14000] - wanted[2000:14000]).max() < error


def test_samples_at_16_khz_are_left_as_they_are():
    assert np.array_equal(read(encoded(sound(2.5))), sound(2.5))


def test_joined_mp3_files_are_read_whole_though_their_rates_differ():
    parts = [encoded(0.3 * tone(rate), "mp3", "libmp3lame", rate) for rate in (44100, 48000)]
    assert len(read(b"".join(parts))) / RATE == pytest.approx(2, abs=0.1)


def halved(container, codec):
    whole = encoded(sound(4), container, codec)
    return whole[: len(whole) // 2]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "not a whole WAV"),
        (lambda: b"just some text\n" * 99, "not a whole WAV"),
        (lambda: encoded(sound(1), "aiff", "pcm_s16be"), "not a whole WAV"),
        (lambda: encoded(tone(48000), "matroska", "ac3", 48000), "its codec, ac3, is not"),
        (lambda: encoded(sound(0)), "it has no sound"),
        (lambda: encoded(sound(1) * np.nan, "wav", "pcm_f32le"), "it has samples that are not fin"),
        (lambda: encoded(sound(0.001), rate=2), "it has 2 Hz"),
        (lambda: halved("wav", "pcm_s16le"), "it is cut off"),
        (lambda: halved("mp3", "libmp3lame"), "it is cut off"),
        (lambda: halved("flac", "flac"), "(it is cut off|the audio is damaged)"),
        (lambda: halved("ipod", "aac"), "not a whole WAV"),
    ],
)
def test_a_bad_file_is_refused_by_name(make, cause):
    with pytest.raises(InputError, match=f"^clip: {cause}"):
        read(make())


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(encoded(sound(1)))
    with pytest.raises(InputError, match="not a whole WAV"):
        read(b"ffconcat version 1.0\nfile other.wav\n")


def test_the_length_is_checked_before_decoding_and_again_in_case_the_header_lies():
    flac = encoded(sound(4), "flac", "flac")
    with pytest.raises(InputError, match="longer than the limit of 2 seconds"):
        next(stream_audio(MediaFile("audio", "clip", flac), 2))
    lying = flac[:22] + RATE.to_bytes(4, "big") + flac[26:]  # STREAMINFO's count of samples.
    pieces = stream_audio(MediaFile("audio", "clip", lying), 2)
    assert len(next(pieces))
    with pytest.raises(InputError, match="longer than the limit of 2 seconds"):
        list(pieces)


def test_a_long_file_is_streamed(tmp_path):
    with wave.open(str(path := tmp_path / "long.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(bytes(2 * RATE * 120))
    tracemalloc.start()
    count = sum(map(len, stream_audio(MediaFile("audio", "long", path), 120)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak_bytes < 2**20) == (120 * RATE, True)


def test_a_missing_extra_gets_the_line_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(InputError, match=r"pip install 'headrace\[audio\]'"):
        read(b"")


def test_segments_and_the_next_window_are_those_of_transformers():
    draw, first = random.Random(0), 100
    for _ in range(60):
        ids, time = [], first + draw.randrange(50)
        for _ in range(4):
            ids += [time, *[7] * draw.randint(1, 3), time := time + draw.randint(1, 300)]
        ids = ids[: draw.randint(2, len(ids))]
        segments, frames = WhisperForConditionalGeneration._retrieve_segment(
            *(torch.tensor(ids), [None], [0.0], first, [3000], 0.02, 0.01, 2, 0, 0, False),
            torch.zeros(1),
        )
        spans, taken = spans_of(ids, first, 30 * RATE)
        assert taken == 160 * frames
        # With no closed segment, Transformers ends it at its own start, where we take the window.
        if len(spans) > 1 or spans[0][2][-1] >= first:
            times = [float(each[key]) for each in segments for key in ("start", "end")]
            assert [at / RATE for span in spans for at in span[:2]] == pytest.approx(times)


def test_long_audio_is_cut_at_a_pause():
    samples = sound(31)
    samples[27 * RATE : 27 * RATE + 6000] = 0
    assert 27 < len(up_to_pause(samples)) / RATE < 27.375


def test_subtitles_have_their_clocks_and_no_text_that_would_break_a_cue():
    cues = [(0, 1.5, " One <b> &"), (3599.9996, 3725.02, " two\n\n--> 3")]
    transcript = Transcript("en", 4000, [Segment(0, *cue, [], 0, 0, 0, 0) for cue in cues])
    assert transcript.written_as("srt") == (
        "1\n00:00:00,000 --> 00:00:01,500\nOne <b> &\n\n"
        "2\n01:00:00,000 --> 01:02:05,020\ntwo -> 3\n\n"
    )
    assert transcript.written_as("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:00:01.500\nOne &lt;b&gt; &amp;\n\n"
        "01:00:00.000 --> 01:02:05.020\ntwo -&gt; 3\n\n"
    )


def test_languages_have_the_names_that_transformers_gives_them():
    assert NAMES == LANGUAGES


def test_word_errors_are_all_edits_over_all_words():
    assert word_errors(" ".join("sitting"), " ".join("kitten")) == (3, 6)
    assert word_errors("Hello,  WORLD!", "hello world") == (0, 2)
    assert word_errors("水車轉", "水車會轉。") == (1, 4)
    rate = WordErrorRate()
    rate.add("a b", ["a"])
    rate.add("", ["a b c"])
    assert rate.result(2) == {"wer": 1}
