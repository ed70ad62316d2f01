"""Trains every part of SmolVLM-256M and of Whisper-tiny at fp32, beside Transformers.

    python benchmarks/media/real_weights.py DATA [--only whisper] [--smallest-ram]

DATA has images/ and speech/librispeech/. The tests do the same on tiny models, with these checks.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import transformers
from headrace.media.audio import SAMPLE_RATE, read_audio
from headrace.media.files import MediaFile
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "python"))
from helpers import reference
from helpers.media_training import KEY_BIAS, load_whisper, token_rows, train_reference
from helpers.steps import RECIPE, assert_same_steps
from helpers.support import read_rows, run_json, smallest_budget, write_rows
from helpers.vision import asking, inputs_of

CAPTIONS = {"chelsea.png": "A tabby cat.", "rocket.jpg": "A rocket on its pad at dusk."}


def smolvlm(data):
    """The model, how Transformers loads it, our rows, its inputs, and the flags of the run."""
    name, rows, inputs = "HuggingFaceTB/SmolVLM-256M-Instruct", [], []
    processor = transformers.AutoProcessor.from_pretrained(name, backend="pil")
    processor.image_processor.do_image_splitting = False
    for file, caption in CAPTIONS.items():
        path = data / "images" / file
        rows.append({"image": str(path), "prompt": "What is it?", "completion": caption})
        chat = [asking(Image.open(path), "What is it?"), {"role": "assistant", "content": caption}]
        inputs.append(inputs_of(processor, chat, prompt=False))
    flags = {"tune": "projector,encoder,llm", "split_images": "off", "batch_tokens": 200}
    return name, reference.load, rows, inputs, flags


def whisper(data):
    name, folder, rows, inputs = "openai/whisper-tiny", data / "speech" / "librispeech", [], []
    processor = transformers.WhisperProcessor.from_pretrained(
        name, language="en", task="transcribe"
    )
    for row in read_rows(folder / "test.jsonl")[:4]:
        rows.append({"audio": str(path := folder / row["audio"]), "text": row["text"]})
        samples = read_audio(MediaFile("audio", path.name, path), 30)
        features = processor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        ids = processor.tokenizer(row["text"], return_tensors="pt").input_ids
        inputs.append({**features, "decoder_input_ids": ids})
    return name, load_whisper, rows, inputs, {"language": "en", "batch_tokens": 3400}


def compare(job, options, folder):
    name, load, rows, inputs, flags = job(options.data.absolute())
    recipe = RECIPE | {"lr": options.lr, "steps": options.steps}
    recipe["batch_tokens"] = flags["batch_tokens"]
    data, config, run = write_rows(folder / "rows.jsonl", rows), folder / "run.yaml", folder / "run"
    config.write_text(json.dumps(recipe | flags | {"precision": "fp32", "save_every": 0}))
    words = ["train", name, data, "--config", config, "--out", run, "--no-shuffle"]
    budget = ["--ram", f"{smallest_budget(*words)}MiB"] if options.smallest_ram else []
    peak_bytes = run_json(*words, *budget)["peak_ram_bytes"]

    labelled, trained = token_rows(name, data, "--config", config), load(name)
    for row, own in zip(labelled, inputs, strict=True):
        assert row["input_ids"] == own.get("decoder_input_ids", own.get("input_ids"))[0].tolist()
    expected = train_reference(trained, inputs, labelled, recipe, 1500 * (job is whisper))
    actual = read_rows(run / "metrics.jsonl")
    ours, start = load(run / "model").state_dict(), load(name).state_dict()
    errors = {
        key: float((ours[key] - wanted).norm() / (wanted - start[key]).norm().clamp(1e-30))
        for key, wanted in trained.state_dict().items()
        if not KEY_BIAS.search(key)
    }
    print(f"\n{name}", *budget, f"with a peak of {peak_bytes / 2**20:.0f} MiB")
    for own, theirs in zip(actual, expected, strict=True):
        figures = (f"{key} {own[key]:.6f} and {theirs[key]:.6f}" for key in ("loss", "grad_norm"))
        print(" ", *figures)
    worst = max(errors, key=errors.get)
    print(f"  The largest error of a tensor is {errors[worst]:.2%} of its change, in {worst}.")
    assert_same_steps(actual, expected)


def main():
    jobs = {"smolvlm": smolvlm, "whisper": whisper}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--steps", type=int, default=10)
    # At ten times that, the rows are learned by heart, and rounding shows in what gradient is left.
    parser.add_argument("--lr", type=float, default=2e-6)
    parser.add_argument("--smallest-ram", action="store_true")
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder:
            compare(jobs[name], options, Path(folder))


if __name__ == "__main__":
    main()
