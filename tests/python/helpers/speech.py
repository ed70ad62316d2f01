"""A tiny Whisper with random weights, as Transformers saves it, and sounds for it."""

import io

import numpy as np
import pytest
import torch
from tokenizers import pre_tokenizers
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)

RATE = 16000
LANGUAGES = ["en", "zh", "de", "es"]
_SPECIAL = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startoflm"]
_SPECIAL += ["startofprev", "nocaptions", "notimestamps"]
# The 256 bytes come first, and the 1,501 timestamps last.
IDS = {name: 256 + at for at, name in enumerate(_SPECIAL)}
_SIZES = {"d_model": 36, "encoder_ffn_dim": 53, "decoder_ffn_dim": 47, "max_target_positions": 64}
_SIZES |= {"encoder_layers": 2, "decoder_layers": 2}
_SIZES |= {"encoder_attention_heads": 2, "decoder_attention_heads": 3}


def save_tiny_whisper(folder, multilingual=True, **overrides):
    """With its tokenizer and its feature extractor."""
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {text: at for at, text in enumerate([*letters, "<|endoftext|>"])}
    tokenizer = WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{n}|>" for n in _SPECIAL[1:]]})
    tokenizer.add_tokens([f"<|{at * 0.02:.2f}|>" for at in range(1501)])
    tokenizer.set_prefix_tokens()
    tokenizer.save_pretrained(folder)
    ids = {f"{name}_token_id": IDS["endoftext"] for name in ("bos", "eos", "pad")}
    ids["decoder_start_token_id"] = IDS["startoftranscript"]
    config = WhisperConfig(
        vocab_size=len(tokenizer), begin_suppress_tokens=None, **ids, **_SIZES | overrides
    )
    WhisperFeatureExtractor(feature_size=config.num_mel_bins).save_pretrained(folder)
    torch.manual_seed(0)
    model = WhisperForConditionalGeneration(config)
    # The usual zeros and ones would hide a bias or a norm that is left out.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name != "model.encoder.embed_positions.weight":
                # Answers then depend on the sound and on the place, and do not repeat one token.
                is_strong = "encoder_attn." in name or "positions" in name
                scale = 0.05 if parameter.dim() == 1 else 0.5 if is_strong else 0.15
                parameter.add_(scale * torch.randn_like(parameter))
    own = {
        "lang_to_id": {f"<|{code}|>": IDS[code] for code in LANGUAGES},
        "task_to_id": {task: IDS[task] for task in ("translate", "transcribe")},
    }
    model.generation_config = GenerationConfig(
        **ids,
        **own if multilingual else {},
        is_multilingual=multilingual,
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=50,
        max_length=config.max_target_positions,
        begin_suppress_tokens=[220, IDS["endoftext"]],
        suppress_tokens=[1, 2, 7, *range(IDS["startoftranscript"], IDS["notimestamps"])],
    )
    model.save_pretrained(folder)
    return folder


def sound(seconds, seed=0):
    """Gliding tones in noise, at 16 kHz. A 16-bit file holds them exactly."""
    draw = np.random.default_rng(seed)
    time = np.arange(round(seconds * RATE)) / RATE
    glides = draw.uniform([100, -40], [3000, 40], (3, 2))
    tones = sum(np.sin(2 * np.pi * (hertz + glide * time) * time) for hertz, glide in glides)
    samples = 0.2 * tones + 0.01 * draw.standard_normal(len(time))
    return (np.round(samples * 32768) / 32768).astype(np.float32)


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE):
    """The bytes of a file. `samples` is [time] or [channels, time]."""
    av = pytest.importorskip("av")  # It is too large for the pack of a GPU's host.
    planes = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(planes)]
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, {"strict": "experimental"}, layout=layout)
        output.start_encoding()
        if planes.size:
            frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
            frame.sample_rate, frame.pts = rate, 0
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return file.getvalue()


def write_sound(path, seconds, seed=0):
    """As a WAV file."""
    path.write_bytes(encoded(sound(seconds, seed)))
    return path
