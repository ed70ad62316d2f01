"""SmolVLM beside Transformers and PEFT, and a projector through a model that does not fit.

    python benchmarks/media/vlm.py PHOTO [--only lora] [--split-images off] [--epochs 3]

The images are crops of PHOTO, and no two are alike. So in one epoch, keeping a frozen encoder's
output gains nothing. Headrace's training is timed as a whole process, and PEFT's without its
imports and loading. The projector needs about 32 GiB of disk.
"""

import argparse
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import time
import wave
from pathlib import Path
from statistics import median

from headrace._engine import format_size
from headrace.hub import ModelSource
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import budgets
from compare import KEEP_FREED_MEMORY, PEER_PRECISIONS, Side, run_process, verdict
from shapes import SHAPES, miniature_of, write_model

PEER = Path(__file__).with_name("vlm_peer.py")
MALLOCS = {"": None, ", tuned malloc": KEEP_FREED_MEMORY}
CAPTION = "Crop {} of a photograph, with its subject near the middle and a plain background."


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Bench:
    def __init__(self, options, folder):
        self.options, self.folder = options, folder
        photo, rows = Image.open(options.photo).convert("RGB"), []
        for at in range(options.images):
            path = folder / f"{at}.jpg"
            photo.crop((at, at, *photo.size)).resize((640, 480)).save(path)
            rows.append(
                {"image": str(path), "prompt": "Describe it.", "completion": CAPTION.format(at)}
            )
        self.data = write_rows(folder / "captions.jsonl", rows)

    def job(self, precision):
        own = self.options
        return [own.model, self.data, "--precision", precision, "--split-images", own.split_images]

    def lora(self):
        for precision in self.options.precisions:
            job, out = [*self.job(precision), "--epochs", self.options.epochs], self.folder / "run"
            sides = {"Headrace": (ours := Side())}
            for _ in range(self.options.rounds):
                flags = ["--lora", 16, "--batch-tokens", 1, "--out", out, "--save-every", 0]
                start = time.perf_counter()
                run_process(ours, ["-m", "headrace", "train", *job, *flags])
                ours.seconds.append(time.perf_counter() - start)
                shutil.rmtree(out)
                for name, environment in MALLOCS.items():
                    side = sides.setdefault(f"PEFT{name}", Side())
                    lines = run_process(side, [PEER, "train_peft", *job], environment)
                    side.seconds.append(json.loads(lines[-1]))
            count = self.options.images * self.options.epochs
            print(f"\nLoRA of rank 16 in {precision}, {count} steps of one captioned image")
            for name, side in sides.items():
                print(f"  {name:<24}{side.time:8.1f} s  {format_size(side.peak_bytes):>9}")
            peers = list(sides.values())[1:]
            verdict("speed", min(side.time for side in peers) / ours.time, 2)
            verdict("less memory", min(side.peak_bytes for side in peers) / ours.peak_bytes, 2)

    def first_token(self):
        def seconds(side, precision, environment=None):
            """Of each question. The first image only warms up."""
            lines = run_process(Side(), [PEER, side, *self.job(precision)], environment)
            return [median(each) for each in zip(*json.loads(lines[-1])[1:], strict=True)]

        for precision in self.options.precisions:
            first, second = seconds("ask_headrace", precision)
            peer = min(seconds("ask_transformers", precision, own)[0] for own in MALLOCS.values())
            print(f"\nFirst token in {precision}: {first:.2f} s, Transformers {peer:.2f} s")
            verdict("on a new image", peer / first, 1.5)
            verdict(f"a second question, in {second:.3f} s", first / second, 20)

    def projector(self):
        name = miniature_of("Qwen2.5-7B") if self.options.rehearse else "Qwen2.5-7B"
        text = ModelSource("HuggingFaceTB/SmolLM2-135M-Instruct")
        SHAPES[name]["vocab_size"] = max(SHAPES[name]["vocab_size"], text.shape.vocabulary)
        llm, model = self.folder / name, self.folder / "composed"
        # A child's peak memory counts from this process's size, so torch stays out of it.
        writer = multiprocessing.Process(target=write_model, args=(name, llm))
        writer.start()
        writer.join()
        for path in text.folder.glob("tokenizer*"):
            shutil.copy(path, llm)
        parts = ["--llm", llm, "--audio-encoder", "openai/whisper-tiny", "--ram", "3GiB"]
        run_process(Side(), ["-m", "headrace", "compose", *parts, "--out", model])
        shutil.rmtree(llm)
        for at in range(4):
            with wave.open(str(self.folder / f"{at}.wav"), "wb") as file:
                file.setparams((1, 2, 16000, 0, "NONE", ""))
                file.writeframes(random.Random(at).randbytes(2 * 16000 * 5))
        rows = [{"audio": f"{at}.wav", "text": CAPTION.format(at)} for at in range(4)]
        job = [model, write_rows(self.folder / "speech.jsonl", rows), "--batch-tokens", 256]
        title = f"A projector through the shape of {name}, four recordings of 5 s"
        budgets.Bench(self.options, self.folder).fits(title, job, "--tune", "projector", ram_gib=3)


def main():
    parts = ["lora", "first_token", "projector"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16"], default=PEER_PRECISIONS
    )
    parser.add_argument("--images", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--split-images", choices=["on", "off"], default="on")
    parser.add_argument("--rehearse", action="store_true", help="with a miniature of Qwen2.5-7B")
    parser.add_argument("--work", type=Path, default=Path("runs"), help="a folder on a disk")
    options = parser.parse_args()
    options.work.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.work.absolute()) as folder:
        bench = Bench(options, Path(folder))
        for part in options.only:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
