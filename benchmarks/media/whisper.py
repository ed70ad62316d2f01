"""Transcribes one long file and many short ones, beside faster-whisper and whisper.cpp.

    python benchmarks/media/whisper.py SPEECH [--only long] [--precisions float]

SPEECH holds ljspeech/ and librispeech/, each with a test.jsonl, and an4.tar.xz. The long file is
their read sentences, shuffled and joined again and again. The short ones are those and AN4's test
utterances, and no two are alike. All are 16 kHz WAV files.

Every side decodes greedily with its own fallback, is told the language, and is timed as a whole
process. The peers' settings are those that were quickest on a few short files, and without
--every-peer only the quickest peer takes the rest of those. The peers and their models stay in
build/whisper-peers.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tarfile
import tempfile
import time
import wave
from functools import partial
from pathlib import Path

import numpy as np
from headrace import _engine
from headrace.hub import ModelSource
from headrace.media.audio import SAMPLE_RATE, read_audio
from headrace.media.files import MediaFile
from headrace.speech.errors import word_errors
from whisper_peers import FasterWhisper, WhisperCpp

sys.path.insert(0, str(Path(__file__).parents[1]))
from compare import THREADS, Side, verdict

BUILD = Path(__file__).parents[2] / "build"
# Of Headrace, faster-whisper and whisper.cpp.
PRECISIONS = {"float": ("bf16", "float32", "f16"), "8-bit": ("int8", "int8", "q8_0")}
TRIAL_FILES = 6
PAUSE = np.zeros(SAMPLE_RATE // 3, np.float32)


def read_clips(manifest):
    for row in map(json.loads, manifest.read_text().splitlines()):
        path = manifest.parent / row["audio"]
        yield read_audio(MediaFile("audio", str(path), path), 30), row["text"]


def write_wav(path, samples):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return path


def make_works(options, folder):
    """For each, the references by their files. Also the files that are read speech."""
    names = ("ljspeech", "librispeech")
    read = [clip for name in names for clip in read_clips(options.speech / name / "test.jsonl")]
    with tarfile.open(options.speech / "an4.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    clips = [*read, *read_clips(folder / "an4" / "test.jsonl")][: options.files]
    short = {write_wav(folder / f"{at}.wav", clip[0]): clip[1] for at, clip in enumerate(clips)}
    draw, joined, count = random.Random(0), [], 0
    while count < options.minutes * 60 * SAMPLE_RATE:
        if len(joined) % len(read) == 0:
            order = draw.sample(read, len(read))
        joined.append(order.pop())
        count += len(joined[-1][0]) + len(PAUSE)
    samples = np.concatenate([part for sound, _ in joined for part in (sound, PAUSE)])
    long = {write_wav(folder / "long.wav", samples): " ".join(text for _, text in joined)}
    return {"long": long, "short": short}, {*long, *list(short)[: len(read)]}


def run(side, command_of, files):
    """Returns the text of each file."""
    command = list(map(str, command_of(files)))
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
        start = time.monotonic()
        child = subprocess.Popen(command, stdout=out, stderr=errors)
        _, child.returncode, usage = os.wait4(child.pid, 0)
        side.seconds.append(time.monotonic() - start)
        side.peak_bytes = max(side.peak_bytes, usage.ru_maxrss * 1024)
        out.seek(0)
        errors.seek(0)
        if child.returncode:
            sys.exit(f"{' '.join(command[:4])} failed:\n{errors.read()[-4000:]}")
        if "-otxt" in command:
            return [Path(f"{file}.txt").read_text(errors="replace") for file in files]
        return [json.loads(line)["text"] for line in out]


def quickest(commands, files):
    sides = {name: Side() for name in commands}
    for name, command_of in commands.items():
        run(sides[name], command_of, files)
        print(f"  A trial of {len(files)} files: {name}, {sides[name].time:.1f} s")
    name = min(sides, key=lambda name: sides[name].time)
    return {name: commands[name]}


def error_rate(texts, references, files):
    counts = [word_errors(texts[file], references[file]) for file in references if file in files]
    return sum(errors for errors, _ in counts) / sum(words for _, words in counts)


class Bench:
    def __init__(self, options, folder):
        self.options, self.peers = options, BUILD / "whisper-peers"
        source = ModelSource(options.model)
        source.fetch_weights()
        self.model = source.folder
        self.works, self.read_files = make_works(options, folder)
        self.faster, self.cpp = FasterWhisper(self.peers), WhisperCpp(self.peers)
        converted = self.peers / "models" / Path(options.model).name
        self.faster_model = self.faster.convert(self.model, converted / "ctranslate2")
        self.cpp_models = self.cpp.convert(self.model, converted / "ggml")

    def headrace(self, files, weights, flags=()):
        flags = [*flags, "--weights", weights, "--language", "en", "--threads", THREADS, "--json"]
        return [sys.executable, "-m", "headrace", "transcribe", self.model, *files, *flags]

    def commands(self, work, precision):
        """By the side's name, what makes its command of some files."""
        weights, compute_type, ggml_type = PRECISIONS[precision]
        trial = list(self.works["short"])[::-1][:TRIAL_FILES]
        faster = partial(
            self.faster.command, self.faster_model, threads=THREADS, precision=compute_type
        )
        cpp = partial(self.cpp.command, self.cpp_models[ggml_type], threads=THREADS)
        sides = {f"Headrace, {weights}": partial(self.headrace, weights=weights)}
        peers = {f"faster-whisper, {compute_type}": faster}
        peers[f"faster-whisper, {compute_type}, batched"] = partial(faster, batch=8)
        attentions = {", flash attention": True, "": False}
        cpps = {
            f"whisper.cpp, {ggml_type}{k}": partial(cpp, flash=v) for k, v in attentions.items()
        }
        if work == "long":
            split = partial(self.headrace, weights=weights, flags=["--split"])
            sides[f"Headrace, {weights}, --split"] = split
            return sides | peers | quickest(cpps, trial[:1])
        name = f"faster-whisper, {compute_type}, {THREADS} workers"
        peers |= {name: partial(faster, workers=THREADS)} | cpps
        return sides | (peers if self.options.every_peer else quickest(peers, trial))

    def compare(self, work, precision):
        references, commands = self.works[work], self.commands(work, precision)
        seconds = sum(file.stat().st_size - 44 for file in references) / 2 / SAMPLE_RATE
        print(f"\n{len(references)} {work}, {seconds:.0f} s of speech, {precision}")
        sides = {name: Side() for name in commands}
        for turn in range(self.options.rounds):
            for name, side in sides.items():
                texts = dict(zip(references, run(side, commands[name], references), strict=True))
                if turn + 1 == self.options.rounds:
                    rates = [error_rate(texts, references, own) for own in (texts, self.read_files)]
                    memory = _engine.format_size(side.peak_bytes)
                    errors = f"WER {rates[0]:5.1%}, of read speech {rates[1]:5.1%}"
                    print(f"  {name:<40}{side.time:8.1f} s  {memory:>9}  {errors}")
        peer = min(side.time for name, side in sides.items() if not name.startswith("Headrace"))
        for name in (name for name in sides if name.startswith("Headrace")):
            verdict(f"{name} against the faster peer", peer / sides[name].time, 2)


def main():
    works = ["long", "short"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("speech", type=Path)
    parser.add_argument("--only", choices=works, nargs="+", default=works)
    parser.add_argument("--precisions", choices=PRECISIONS, nargs="+", default=list(PRECISIONS))
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--minutes", type=float, default=10, help="of the long file")
    parser.add_argument("--files", type=int, default=100, help="short ones")
    parser.add_argument("--every-peer", action="store_true", help="on all the short files")
    parser.add_argument("--rounds", type=int, default=1, help="turns that each side gets")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{options.model}, {THREADS} threads")
    with tempfile.TemporaryDirectory(prefix="bench-", dir=BUILD) as folder:
        bench = Bench(options, Path(folder))
        for precision in options.precisions:
            for work in options.only:
                bench.compare(work, precision)


if __name__ == "__main__":
    main()
